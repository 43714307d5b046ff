//! Whether another node could run a pod. If none could, taking the pod from a node that still runs it only stops it.

use std::time::Duration;

use super::context::{FailoverContext, FailoverPlan};
use crate::{
    objects::{Peers, Pod},
    plan::Request,
    planner::{
        builder::{Flow, Stop},
        disk::replicas::nodes_for_pod,
    },
    view::DiskObjects,
};

/// After this long, a pod's peers are listed again.
const PEERS_LIFE: Duration = Duration::from_secs(60);

/// What becomes of the other pods on the node.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Neighbours {
    Stay,
    /// They may move too, so an affinity to them alone rules no node out.
    MayMove,
}

/// The pods that `pod` has an affinity or anti-affinity to, as last listed. It asks for a new list when one is due.
pub(super) fn peers<'a>(
    failover: &FailoverContext<'a>,
    out: &mut FailoverPlan<'_>,
    pod: &Pod,
) -> Flow<Option<&'a Peers>> {
    if pod.peer_terms.is_empty() {
        return Ok(None);
    }
    let peers = failover.peers.iter().find(|peers| peers.pod == pod.meta.uid);
    if peers.is_none_or(|peers| failover.now.since(peers.read_at) >= PEERS_LIFE) {
        out.request(Request::ListAffinityPeers(pod.clone().into()));
    }
    Ok(Some(peers.ok_or(Stop::AfterApiRead)?).filter(|peers| !peers.too_many))
}

/// Whether any other node could run the pod. Without `peers`, its affinities to other pods are left out.
pub(super) fn any_node(
    failover: &FailoverContext<'_>,
    pod: &Pod,
    peers: Option<&Peers>,
    neighbours: Neighbours,
) -> bool {
    let listed = pod.peer_terms.iter().cloned().zip(peers.iter().flat_map(|peers| peers.nodes.iter().cloned()));
    let binding = listed.filter(|(term, nodes)| {
        term.anti || neighbours == Neighbours::Stay || nodes.iter().any(|node| node != failover.name.as_str())
    });
    let (peer_terms, nodes) = binding.unzip();
    let (pod, peers) = (Pod { peer_terms, ..pod.clone() }, peers.map(|peers| Peers { nodes, ..peers.clone() }));
    nodes_for_pod(&pod, &disks_of(failover, &pod), peers.as_ref()).next().is_some()
}

/// Whether a node outside the pod's zone could run it, which takes disks that reach there.
pub(super) fn another_zone(failover: &FailoverContext<'_>, pod: &Pod) -> bool {
    let disks = disks_of(failover, pod);
    let own = disks.first().and_then(|disk| disk.node_infos.get(failover.name)).map(|info| &info.zone);
    nodes_for_pod(pod, &disks, None).any(|info| Some(&info.zone) != own)
}

fn disks_of<'a>(failover: &FailoverContext<'a>, pod: &Pod) -> Vec<&'a DiskObjects> {
    failover.disks_of(pod).map(|disk| disk.objects).collect()
}
