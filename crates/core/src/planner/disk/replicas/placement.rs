//! Which nodes can have a disk's replicas, and which of those are best.

use std::{
    cmp::Reverse,
    collections::BTreeSet,
    fmt::{self, Debug},
    sync::LazyLock,
};

use diskmoor_api::keys;
use sha2::{Digest, Sha256};

use crate::{
    objects::{Peers, Pod},
    view::{DiskObjects, NodeInfo, Sibling, options::ReplicaRequest},
};

/// Why a node cannot have a replica. The reasons up to `Tainted` may pass by themselves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum FilterReason {
    NoSlot,
    Faulty,
    Avoided,
    NotReady,
    Cordoned,
    NoPlugin,
    Tainted,
    Untolerated,
    PodAffinity,
    NodeAffinity,
    OutOfReach,
    NotChosen,
}

impl FilterReason {
    pub(super) fn lasts(self) -> bool {
        self > Self::Tainted
    }
}

impl fmt::Display for FilterReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NoSlot => "without free slots",
            Self::Faulty => "with I/O faults",
            Self::Avoided => "where a replica lately failed or was evicted",
            Self::NotReady => "not Ready",
            Self::Cordoned => "cordoned",
            Self::NoPlugin => "without the node plugin",
            Self::Tainted | Self::Untolerated => "tainted",
            Self::PodAffinity => "ruled out by the pod's affinity to other pods",
            Self::NodeAffinity => "outside the pod's node selector or affinity",
            Self::OutOfReach => "outside the zones of the pod's volumes",
            Self::NotChosen => "outside the replica annotations",
        })
    }
}

/// The other nodes on which `pod` could run with all of `disks`, as far as labels, taints and `peers` decide that.
pub(in crate::planner) fn nodes_for_pod<'a>(
    pod: &'a Pod,
    disks: &[&'a DiskObjects],
    peers: Option<&Peers>,
) -> impl Iterator<Item = &'a NodeInfo> {
    static ANYWHERE: LazyLock<ReplicaRequest> = LazyLock::new(Default::default);
    let placers = Vec::from_iter(disks.iter().map(|disk| Placer::new(disk, &ANYWHERE, &pod.node, Some(pod), peers)));
    let others = disks
        .first()
        .copied()
        .into_iter()
        .flat_map(|disk| disk.node_infos.iter())
        .filter(|(name, _)| **name != pod.node);
    others
        .filter(move |(name, info)| placers.iter().all(|placer| placer.filter(name, info).is_none()))
        .map(|(_, info)| &**info)
}

/// Filters and ranks nodes for one disk's replicas, as the scheduler would for its pod.
pub(super) struct Placer<'a> {
    disk: &'a DiskObjects,
    request: &'a ReplicaRequest,
    /// The pod on the Primary's node. Without one, only the disk's own limits apply.
    pod: Option<&'a Pod>,
    /// For each of the pod's terms, the values of its topology key where its peers are.
    domains: Vec<BTreeSet<&'a str>>,
    /// The pod's other disk whose nodes this one follows.
    leader: Option<&'a Sibling>,
}

impl<'a> Placer<'a> {
    pub(super) fn new(
        disk: &'a DiskObjects,
        request: &'a ReplicaRequest,
        primary: &str,
        pod: Option<&'a Pod>,
        peers: Option<&Peers>,
    ) -> Self {
        let terms = pod.iter().flat_map(|pod| &pod.peer_terms).zip(peers.iter().flat_map(|peers| &peers.nodes));
        let domains = terms.map(|(term, nodes)| {
            let node_infos = nodes.iter().filter_map(|node| disk.node_infos.get(node.as_str()));
            node_infos.filter_map(|info| info.scheduling.labels.get(&term.topology_key)).map(String::as_str).collect()
        });
        // The disk that wants most replicas leads, so that its nodes are enough for all the others.
        let own = (request.count(Some(primary)), Reverse(disk.claim().map(|claim| claim.key()).unwrap_or_default()));
        let rank = |sibling: &Sibling| (sibling.wanted, Reverse(sibling.claim.clone()));
        let leader = disk.siblings.iter().max_by_key(|sibling| rank(sibling));
        let leader = leader.filter(|leader| rank(leader) > own && leader.nodes.contains(primary));
        Self { disk, request, pod, domains: domains.collect(), leader }
    }

    /// What speaks against keeping a replica on the node. Lasting causes come first.
    pub(super) fn filter(&self, name: &str, info: &NodeInfo) -> Option<FilterReason> {
        let (scheduling, labels) = (&info.scheduling, &info.scheduling.labels);
        let chosen = self.request.nodes.as_ref().is_none_or(|nodes| nodes.contains(name))
            && self.request.selector.as_ref().is_none_or(|selector| selector.matches_in_any_case(labels));
        let pvs = self.disk.pvs.iter().chain(self.disk.siblings.iter().flat_map(|sibling| &sibling.pvs));
        let in_reach =
            pvs.filter_map(|pv| pv.node_affinity.as_ref()).all(|node_affinity| node_affinity.admit(name, labels));
        let selected = self.pod.is_none_or(|pod| {
            pod.node_selector.matches(labels) && pod.node_terms.as_ref().is_none_or(|terms| terms.admit(name, labels))
        });
        let taints = || {
            let barring = scheduling.taints.iter().filter(|taint| taint.effect != "PreferNoSchedule");
            barring.filter(|taint| self.pod.is_none_or(|pod| !pod.tolerates(taint)))
        };
        let is_condition = |key: &str| {
            key.starts_with("node.kubernetes.io/") || [keys::FENCED_TAINT, keys::MAINTENANCE_TAINT].contains(&key)
        };
        let checks = [
            (!chosen, FilterReason::NotChosen),
            (!in_reach, FilterReason::OutOfReach),
            (!selected, FilterReason::NodeAffinity),
            (!self.suits_peers(info), FilterReason::PodAffinity),
            (self.pod.is_some() && taints().any(|taint| !is_condition(&taint.key)), FilterReason::Untolerated),
            (!scheduling.ready, FilterReason::NotReady),
            (scheduling.cordoned, FilterReason::Cordoned),
            (!info.registered, FilterReason::NoPlugin),
            (taints().next().is_some() || scheduling.is_fenced(), FilterReason::Tainted),
        ];
        checks.into_iter().find_map(|(fails, filter)| fails.then_some(filter))
    }

    /// What speaks against a new replica on the node, which needs room for the pod's other replicas too.
    pub(super) fn filter_new(&self, name: &str, info: &NodeInfo) -> Option<FilterReason> {
        let to_come = self.disk.siblings.iter().filter(|it| it.wanted > 0 && !it.nodes.contains(name)).count();
        self.filter(name, info)
            .or(info.faulty.then_some(FilterReason::Faulty))
            .or(info.free_slots.is_some_and(|free| free <= to_come).then_some(FilterReason::NoSlot))
    }

    fn suits_peers(&self, info: &NodeInfo) -> bool {
        self.pod.iter().flat_map(|pod| &pod.peer_terms).zip(&self.domains).all(|(term, domains)| {
            let domain = info.scheduling.labels.get(&term.topology_key);
            let beside_a_peer = domain.is_some_and(|domain| domains.contains(domain.as_str()));
            let first_of_its_kind = domains.is_empty() && term.matches_own_pod && domain.is_some();
            if term.anti { !beside_a_peer } else { beside_a_peer || first_of_its_kind }
        })
    }

    /// Whether the disk that this one follows is on the node. `None` if it follows none.
    pub(super) fn leader_is_on(&self, name: &str) -> Option<bool> {
        self.leader.map(|leader| leader.nodes.contains(name))
    }

    /// The best of `candidates` to add to `taken`: beside the pod's other disks, else in the emptiest zone. Ties go by
    /// a digest that all of the pod's disks share, so that they choose alike and different pods do not.
    pub(super) fn best<'n>(&self, candidates: &BTreeSet<&'n str>, taken: &[&str]) -> Option<&'n str> {
        let zone = |name: &str| self.disk.node_infos.get(name).map(|info| &info.zone);
        let seed = self.pod.and_then(|pod| pod.claims.first().cloned()).unwrap_or_else(|| self.disk.id.to_string());
        candidates.iter().copied().max_by_key(|name| {
            (
                self.leader_is_on(name),
                self.disk.siblings.iter().filter(|sibling| sibling.nodes.contains(*name)).count(),
                Reverse(taken.iter().filter(|other| zone(other) == zone(name)).count()),
                Sha256::new().chain_update(&seed).chain_update(name).finalize(),
            )
        })
    }
}
