//! What the review of pods' protection reads from the cache, and its results.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use diskmoor_api::keys;
use diskmoor_core::{
    objects::{Meta, NodeScheduling, Pod, Sharing},
    protection::GapReason,
    view::{DiskObjects, Key, NodeInfos, Review},
};
use diskmoor_types::{DiskId, NodeName};

use super::Cache;

#[derive(Default)]
pub(super) struct Reviews {
    /// The AzVolumes that ask for failover or for replicas.
    pub(super) watched: BTreeSet<String>,
    pub(super) of_disks: BTreeMap<DiskId, Arc<Review>>,
    /// How many of the pods that ask for failover have each kind of gap.
    unprotected: BTreeMap<GapReason, usize>,
    /// A number that rises with each change that a review could depend on.
    revision: u64,
}

impl Reviews {
    pub(super) fn note_change(&mut self) {
        self.revision += 1;
    }
}

/// The pods on one node that ask for failover or for replicas, with what their claims stand for.
#[derive(Default)]
pub(crate) struct WatchedPods {
    pub(crate) pods: Vec<Arc<Pod>>,
    pub(crate) disks: BTreeMap<String, DiskObjects>,
    /// The claims of other drivers that several nodes can use.
    pub(crate) shared_claims: BTreeMap<String, Sharing>,
}

impl Cache {
    pub(crate) fn revision(&self) -> u64 {
        self.reviews.revision
    }

    pub(crate) fn node_infos(&self) -> &NodeInfos {
        &self.node_infos
    }

    /// The nodes that may have pods to review.
    pub(crate) fn nodes_to_review(&self) -> BTreeSet<NodeName> {
        // With as many watched volumes as nodes, looking up each volume's pods would lock the cache for long and spare few nodes.
        if self.reviews.watched.len() >= self.node_infos.len().max(1) {
            return self.pods_by_node.keys().cloned().collect();
        }
        let pvs =
            self.reviews.watched.iter().filter_map(|name| self.volumes.key_of(name)).flat_map(|key| self.pvs.open(key));
        let claims = pvs.filter_map(|pv| Some(pv.claim.as_ref()?.key()));
        claims.flat_map(|claim| self.pods_named(self.pods_by_claim.get(&claim))).map(|pod| pod.node.clone()).collect()
    }

    pub(crate) fn watched_pods(&self, node: &str) -> WatchedPods {
        let is_watched = |claim: &String| {
            let mut volumes = self.key_of_claim(claim).into_iter().flat_map(|key| self.volumes.names_of(key));
            volumes.any(|name| self.reviews.watched.contains(&**name))
        };
        let mut found = WatchedPods { pods: self.pods_named(self.pods_by_node.get(node)), ..WatchedPods::default() };
        found.pods.retain(|pod| !pod.meta.deleting && pod.claims.iter().any(is_watched));
        for claim in found.pods.iter().flat_map(|pod| &pod.claims) {
            match self.key_of_claim(claim).and_then(Key::disk) {
                Some(disk) => found.disks.extend([(claim.clone(), self.disk(disk))]),
                None => found.shared_claims.extend(self.claims.store.get(claim).map(|it| (claim.clone(), it.sharing))),
            }
        }
        found
    }

    /// Stores the results of a review, and gives the disks for which they have changed.
    pub(crate) fn set_reviews(
        &mut self,
        of_disks: BTreeMap<DiskId, Arc<Review>>,
        unprotected: BTreeMap<GapReason, usize>,
    ) -> Vec<DiskId> {
        let changed = of_disks.iter().filter(|(disk, review)| self.reviews.of_disks.get(disk) != Some(review));
        let changed = changed.map(|(disk, _)| disk.clone()).collect();
        (self.reviews.of_disks, self.reviews.unprotected) = (of_disks, unprotected);
        changed
    }

    pub(crate) fn unprotected_pods(&self, reason: GapReason) -> usize {
        self.reviews.unprotected.get(&reason).copied().unwrap_or_default()
    }

    /// The nodes that have replicas of ours, or that we keep from autoscalers.
    pub(crate) fn nodes_with_replicas(&self) -> Vec<(Meta, Arc<NodeScheduling>)> {
        let nodes = self.node_infos.iter();
        let nodes =
            nodes.filter(|(_, it)| it.spare_slots > 0 || it.scheduling.scale_down.contains_key(keys::HOLDS_REPLICAS));
        nodes.filter_map(|(name, info)| Some((self.nodes.version_of(name)?.into(), info.scheduling.clone()))).collect()
    }
}
