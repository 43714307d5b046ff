//! Whether another node could run a pod. If none could, taking the pod from a node that still runs it only stops it.

use std::time::Duration;

use super::context::{FailoverContext, FailoverPlan};
use crate::{objects::Pod, plan::Request, planner::disk::replicas::nodes_for_pod, view::DiskObjects};

/// After this long, a pod's peers are listed again.
const PEERS_LIFE: Duration = Duration::from_secs(60);

/// Whether any other node could run the pod. `None` while the pods that it has an affinity to are being listed.
pub(super) fn any_node(failover: &FailoverContext<'_>, out: &mut FailoverPlan<'_>, pod: &Pod) -> Option<bool> {
    let peers = failover.peers.iter().find(|peers| peers.pod == pod.meta.uid);
    if !pod.peer_terms.is_empty() {
        if peers.is_none_or(|peers| failover.now.since(peers.read_at) >= PEERS_LIFE) {
            out.request(Request::ListAffinityPeers(pod.clone().into()));
        }
        peers?;
    }
    Some(nodes_for_pod(pod, &disks_of(failover, pod), peers.filter(|peers| !peers.too_many)).next().is_some())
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
