//! Fails one pod over from a healthy node, at an operator's request. From the revocation on it is a failover like any other.

use diskmoor_api::FailoverCause;

use super::{
    blockers::{self, Blocker},
    context::{FailoverContext, FailoverPlan, POLL},
    detect::{self, Outage},
    elsewhere, revoke,
};
use crate::{
    objects::{Kind, Pod},
    plan::Event,
    planner::builder::{Flow, Scope, Stop},
    protection::obstacles::Vm,
    scheduling::Neighbours,
};

/// Begins the drill that a record asks for. It passes if there is none, or if that has to wait or is refused.
pub(super) fn begin(failover: &FailoverContext<'_>, out: &mut FailoverPlan<'_>) -> Flow {
    let Some(pod) = requested_pod(failover) else { return Ok(()) };
    out.requeue_after(POLL);
    // A controller that has just started has yet to hear from the node.
    if !failover.alive || detect::outage(failover) != Outage::Isolated || detect::is_queued(failover) {
        return Ok(());
    }
    let disks = Vec::from_iter(failover.disks_of(pod));
    let refusal = match blockers::blocked_pods(failover, out, Vm::MayRun)?.remove(&pod.meta.uid) {
        Some(Blocker::Passing) => return Ok(()),
        Some(Blocker::Lasting(cause)) => Some(cause),
        Some(Blocker::Observed) => Some("one of its volumes has diskmoor.io/failover=observe".into()),
        None if failover.round.handing_back => Some("the volumes are being handed back".into()),
        None if failover.pods_using(&disks).len() > 1 => Some("another pod uses one of its disks".into()),
        None if pod.owner.is_none() => Some("no controller would replace it".into()),
        None if pod.too_many_peer_terms => {
            Some("it has too many affinity or topology spread terms to tell where it could run".into())
        }
        None if !elsewhere::any_node(failover, pod, Neighbours::Stay) => Some("no other node could run it".into()),
        None => None,
    };
    if let Some(cause) = refusal {
        out.emit(Kind::Pod, &pod.meta, Event::warning("DrillRefused", format!("The pod is not failed over: {cause}.")));
        return Ok(());
    }
    let fresh = out.require_fresh(Scope::Node(failover.name))?;
    revoke::begin(failover, out, &disks, FailoverCause::Drill, fresh);
    Err(Stop::AfterWrite)
}

/// The pod that one of its own disks' records names in a request that is still current, unless its failover has begun.
fn requested_pod<'a>(failover: &FailoverContext<'a>) -> Option<&'a Pod> {
    failover.disks.iter().find_map(|disk| {
        let drill = disk.record?.drill.as_ref().filter(|drill| failover.now.is_before(drill.until))?;
        let pod =
            failover.pods_using(&[disk]).into_iter().find(|pod| pod.meta.uid == drill.pod && !pod.meta.deleting)?;
        failover.disks_of(pod).all(|disk| disk.fence().is_none()).then_some(pod)
    })
}
