//! The scheduler's filters that depend on where other pods are: affinity, anti-affinity both ways, and topology spread.

use std::collections::{BTreeMap, BTreeSet};

use super::FilterReason;
use crate::{
    objects::{PeerTerm, Pod, PodId, ScheduledPod, SpreadConstraint},
    view::{NodeInfo, NodeInfos},
};

/// What becomes of the other pods on the pod's own node.
#[derive(Clone, Copy, PartialEq)]
pub enum Neighbours {
    Stay,
    /// They may move too, so an affinity to them alone rules no node out.
    MayMove,
}

/// A topology key, and some of its values.
type Domains<'a> = (&'a str, BTreeSet<&'a str>);

/// Where one pod's successor may go, given all other pods. An anti-affinity by host is checked on each node as it is asked
/// about, since most pods have no other kind and few nodes are asked about.
pub(super) struct PeerRules<'a> {
    pod: &'a Pod,
    id: PodId,
    /// For each affinity, the domains that it allows. `None` allows every node that has the key.
    near: Vec<(&'a str, Option<BTreeSet<&'a str>>)>,
    /// For each anti-affinity of the pod's, the domains that it rules out.
    apart: Vec<Domains<'a>>,
    /// Each topology key with a value that another pod's anti-affinity rules out.
    repelled_from: BTreeSet<(&'a str, &'a str)>,
    /// For each topology spread constraint, the domains that it allows.
    spread: Vec<Domains<'a>>,
}

fn domain<'a>(info: &'a NodeInfo, key: &str) -> Option<&'a str> {
    info.scheduling.labels.get(key).map(String::as_str)
}

fn others(info: &NodeInfo, id: PodId) -> impl Iterator<Item = &ScheduledPod> {
    info.pods.iter().filter(move |other| other.id != id)
}

impl<'a> PeerRules<'a> {
    pub(super) fn new(pod: &'a Pod, nodes: &'a NodeInfos, neighbours: Neighbours) -> Self {
        let id = pod.id();
        let hosts = |term: &'a PeerTerm| {
            nodes.iter().filter(move |(_, info)| others(info, id).any(|other| term.selects(&other.profile)))
        };
        let domains = |term: &'a PeerTerm| -> BTreeSet<&str> {
            hosts(term).filter_map(|(_, info)| domain(info, &term.topology_key)).collect()
        };
        let binds =
            |term: &&'a PeerTerm| neighbours == Neighbours::Stay || hosts(term).any(|(name, _)| *name != pod.node);
        let near = pod.affinity.iter().filter(binds).map(|term| {
            let domains = domains(term);
            let is_first_of_its_kind = domains.is_empty() && term.selects(&pod.profile);
            (term.topology_key.as_str(), (!is_first_of_its_kind).then_some(domains))
        });
        let apart = pod.profile.anti_affinity.iter().filter(|term| !term.is_by_host());

        let mut repelled_from = BTreeSet::new();
        for info in nodes.values() {
            let repellers = info.pods.wide_repellers().iter().filter(|other| other.id != id);
            let terms = repellers.flat_map(|other| &other.profile.anti_affinity);
            let keys = terms.filter(|term| term.selects(&pod.profile)).map(|term| term.topology_key.as_str());
            repelled_from.extend(keys.filter_map(|key| Some((key, domain(info, key)?))));
        }
        Self {
            pod,
            id,
            near: near.collect(),
            apart: apart.map(|term| (term.topology_key.as_str(), domains(term))).collect(),
            repelled_from,
            spread: pod.spread.iter().map(|constraint| spread_domains(pod, constraint, nodes)).collect(),
        }
    }

    pub(super) fn check_affinities(&self, info: &NodeInfo) -> Option<FilterReason> {
        let own = &self.pod.profile;
        let is_near = self.near.iter().all(|(key, allowed)| {
            domain(info, key).is_some_and(|domain| allowed.as_ref().is_none_or(|allowed| allowed.contains(domain)))
        });
        let on_host = |term: &&PeerTerm| term.is_by_host() && domain(info, &term.topology_key).is_some();
        let has_rival = |term: &PeerTerm| others(info, self.id).any(|other| term.selects(&other.profile));
        if !is_near
            || self.apart.iter().any(|it| is_in(info, it))
            || own.anti_affinity.iter().filter(on_host).any(has_rival)
        {
            return Some(FilterReason::PodAffinity);
        }
        let of_others = others(info, self.id).flat_map(|other| &other.profile.anti_affinity);
        let is_repelled = of_others.filter(on_host).any(|term| term.selects(own))
            || self.repelled_from.iter().any(|(key, value)| domain(info, key) == Some(value));
        is_repelled.then_some(FilterReason::OthersAntiAffinity)
    }

    pub(super) fn allows_spread(&self, info: &NodeInfo) -> bool {
        self.spread.iter().all(|allowed| is_in(info, allowed))
    }
}

fn is_in(info: &NodeInfo, (key, values): &Domains<'_>) -> bool {
    domain(info, key).is_some_and(|value| values.contains(value))
}

/// The domains in which the pod's successor would keep the skew within the constraint.
fn spread_domains<'a>(pod: &Pod, constraint: &'a SpreadConstraint, nodes: &'a NodeInfos) -> Domains<'a> {
    let (term, id, mut counts) = (&constraint.peers, pod.id(), BTreeMap::<&str, usize>::new());
    for (name, info) in nodes.iter() {
        let is_counted = pod.spread.iter().all(|it| domain(info, &it.peers.topology_key).is_some())
            && (!constraint.honors_node_affinity || pod.selects_node(name, &info.scheduling.labels))
            && (!constraint.honors_taints || info.scheduling.barring_taints().all(|taint| pod.tolerates(taint)));
        if let Some(domain) = domain(info, &term.topology_key).filter(|_| is_counted) {
            let peers = others(info, id).filter(|other| !other.deleting && term.selects(&other.profile));
            *counts.entry(domain).or_default() += peers.count();
        }
    }
    let fewest = counts.values().copied().min().filter(|_| counts.len() >= constraint.min_domains).unwrap_or(0);
    let own = usize::from(term.selects(&pod.profile));
    counts.retain(|_, count| *count + own <= fewest + constraint.max_skew);
    (&term.topology_key, counts.into_keys().collect())
}
