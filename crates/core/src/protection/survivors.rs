//! The nodes that a loss leaves, and which of them a pod's volumes can reach.

use std::collections::BTreeSet;

use diskmoor_types::NodeName;

use super::PodVolumes;
use crate::{
    selector::NodeTerms,
    view::{NodeInfo, NodeInfos},
};

pub(super) struct Survivors<'a> {
    pub(super) lost: &'a BTreeSet<&'a str>,
    nodes: Vec<(&'a NodeName, &'a NodeInfo)>,
    /// By the node affinities of a pod's volumes. Thousands of pods share a few of those, one for each zone.
    reaches: Vec<(Vec<&'a NodeTerms>, Reach<'a>)>,
}

/// The surviving nodes that some volumes can all be attached to.
pub(super) struct Reach<'a> {
    pub(super) nodes: Vec<&'a NodeName>,
    /// There are other survivors.
    pub(super) excludes_some: bool,
    /// Some survivors are in zones, and none of those is among `nodes`.
    pub(super) excludes_zones: bool,
}

impl<'a> Survivors<'a> {
    pub(super) fn new(all: &'a NodeInfos, lost: &'a BTreeSet<&'a str>) -> Self {
        let nodes = all.iter().filter(|(name, _)| !lost.contains(name.as_str())).map(|(name, info)| (name, &**info));
        Self { lost, nodes: nodes.collect(), reaches: Vec::new() }
    }

    pub(super) fn reach_of(&mut self, volumes: &PodVolumes<'a>) -> &Reach<'a> {
        let pvs = volumes.disks.iter().flat_map(|disk| &disk.pvs);
        let affinities = Vec::from_iter(pvs.filter_map(|pv| pv.node_affinity.as_ref()));
        let index = self.reaches.iter().position(|(known, _)| *known == affinities).unwrap_or(self.reaches.len());
        if index == self.reaches.len() {
            let (within, beyond): (Vec<_>, Vec<_>) = (self.nodes.iter().copied())
                .partition(|(name, info)| affinities.iter().all(|terms| terms.admit(name, &info.scheduling.labels)));
            let has_zone = |nodes: &[(_, &NodeInfo)]| nodes.iter().any(|(_, info)| !info.zone.is_empty());
            let reach = Reach {
                excludes_some: !beyond.is_empty(),
                excludes_zones: has_zone(&beyond) && !has_zone(&within),
                nodes: within.into_iter().map(|(name, _)| name).collect(),
            };
            self.reaches.push((affinities, reach));
        }
        &self.reaches[index].1
    }
}
