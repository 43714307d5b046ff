//! Whether the loss of a node starts a failover, and for which disks.

use std::collections::BTreeMap;

use diskmoor_api::{FailoverCause, keys};
use diskmoor_types::Uid;

use super::{
    blockers::{self, Blocker},
    context::{AffectedDisk, FailoverContext, FailoverPlan, POLL, SLOW_POLL},
    detect::{self, Outage},
    power::{self, PowerStep},
    revoke,
};
use crate::{
    objects::Kind,
    plan::{Edit, Event, Request},
    planner::builder::{Flow, Scope, Stop},
    protection::obstacles::Vm,
    reason::SILENT_NODE_REMEDY,
    view::{Reachability, options::FailoverMode},
};

/// Begins a failover if one is due. It passes if none is.
pub(super) fn begin(failover: &FailoverContext<'_>, out: &mut FailoverPlan<'_>) -> Flow {
    begin_fast(failover, out)?;
    let (settings, exists) = (&failover.config.failover, failover.objects.node.is_some());
    let silence = failover.objects.liveness.silence.filter(|_| exists).unwrap_or_default();
    if (exists && silence < settings.suspect_after()) || !failover.disks.iter().any(is_unfenced) {
        return Ok(());
    }
    let time_left = exists.then(|| detect::time_left(failover, silence));
    let due = time_left.is_some_and(|left| left.is_zero());
    out.requeue_after(time_left.filter(|_| !due).unwrap_or(SLOW_POLL));

    let blocked_if_off = blockers::blocked_pods(failover, out, Vm::Off)?;
    let candidates = power::disks_on_vms(unblocked(failover, &blocked_if_off).iter().filter_map(|disk| disk.record));
    let hint = failover.power.filter(|reading| failover.now.since(reading.at) < SLOW_POLL && !candidates.is_empty());
    let off = hint.is_some_and(|reading| candidates.iter().all(|(vm, handle)| reading.shows_off(vm, handle)));

    let blocked = if off { blocked_if_off } else { blockers::blocked_pods(failover, out, Vm::MayRun)? };
    if due && !blocked.is_empty() && may_report(failover, out) {
        explain_blocked_pods(failover, out, &blocked);
    }
    // A VM that is off is no guess, and its fence asks nothing of the cloud. So it waits neither for the time nor for
    // other nodes, and needs no consent for a disk that no pod uses any more.
    let mut chosen = unblocked(failover, &blocked);
    chosen.retain(|disk| off || (disk.mode.fences() && due));
    if chosen.is_empty() || (!off && waits_for_other_nodes(failover, out, &chosen)) {
        power::poll(failover, out, &candidates, if exists { silence } else { settings.fence_after }, PowerStep::Read);
        return Ok(());
    }
    let cause = match (exists, off) {
        (false, _) => FailoverCause::NodeDeleted,
        (_, true) => FailoverCause::VmOff,
        _ if detect::is_unreachable(failover) => FailoverCause::Unreachable,
        _ => FailoverCause::Silent,
    };
    start(failover, out, &chosen, cause)
}

/// Begins a failover of the pods whose disks are all due by probes alone. Whatever stands in its way is left for the node's
/// silence to explain.
fn begin_fast(failover: &FailoverContext<'_>, out: &mut FailoverPlan<'_>) -> Flow {
    let is_fast = |disk: &AffectedDisk<'_>| is_unfenced(disk) && disk.mode == FailoverMode::Fast;
    let liveness = &failover.objects.liveness;
    let is_early = liveness.silence < Some(failover.config.failover.fence_after);
    if is_early && matches!(liveness.reachability, Reachability::Unanswered(_)) && failover.disks.iter().any(is_fast) {
        out.requeue_after(POLL);
    }
    let is_due = |disk| is_unfenced(disk) && detect::is_due_fast(failover, disk);
    if !failover.disks.iter().any(is_due) || detect::outage(failover) != Outage::Isolated || detect::is_queued(failover)
    {
        return Ok(());
    }
    let mut blocked = blockers::blocked_pods(failover, out, Vm::MayRun)?;
    for pod in failover.objects.pods.iter().filter(|pod| !failover.disks_of(pod).all(is_due)) {
        blocked.insert(pod.meta.uid.clone(), Blocker::Passing);
    }
    blockers::block_sharers(failover, &mut blocked);
    let mut chosen = unblocked(failover, &blocked);
    chosen.retain(|disk| is_due(disk));
    if chosen.is_empty() { Ok(()) } else { start(failover, out, &chosen, FailoverCause::ProbesUnanswered) }
}

/// Takes the first step of the failover of `disks`, after a fresh read.
fn start<'a>(
    failover: &FailoverContext<'a>,
    out: &mut FailoverPlan<'_>,
    disks: &[&AffectedDisk<'a>],
    cause: FailoverCause,
) -> Flow {
    // This reads the Lease too, so a watch that has stalled cannot start a failover.
    let fresh = out.require_fresh(Scope::Node(failover.name))?;
    if failover.is_own_node() {
        out.request(Request::StepDown);
        // The next leader fences this node.
        return Err(Stop::AfterOtherRule);
    }
    // The webhook's Service would go on sending the pods' successors to a controller there, and they would not be steered.
    for controller in &failover.round.fresh.controllers {
        out.edit(controller, Edit::Delete(Kind::Pod));
    }
    revoke::begin(failover, out, disks, cause, fresh);
    Err(Stop::AfterWrite)
}

/// Whether the node requires the disk, and no fence of it has begun.
fn is_unfenced(disk: &AffectedDisk<'_>) -> bool {
    disk.required && disk.fence().is_none()
}

/// The disks that have yet to be fenced, and that no blocked pod uses.
fn unblocked<'f, 'a>(failover: &'f FailoverContext<'a>, blocked: &BTreeMap<Uid, Blocker>) -> Vec<&'f AffectedDisk<'a>> {
    let is_free =
        |disk: &AffectedDisk<'a>| failover.pods_using(&[disk]).iter().all(|pod| !blocked.contains_key(&pod.meta.uid));
    failover
        .disks
        .iter()
        .filter(|disk| is_unfenced(disk) && disk.record.is_some() && !disk.inline && is_free(disk))
        .collect()
}

/// Whether an event may call the node due. Probes make it due before the watches have had to catch up, so until
/// `--fence-after` that takes a fresh read. In a mass outage those reads would be too many, and the event waits.
fn may_report(failover: &FailoverContext<'_>, out: &mut FailoverPlan<'_>) -> bool {
    let is_many = matches!(detect::outage(failover), Outage::Mass | Outage::Undecided);
    failover.objects.liveness.silence >= Some(failover.config.failover.fence_after)
        || (!is_many && out.require_fresh(Scope::Node(failover.name)).is_ok())
}

fn explain_blocked_pods(failover: &FailoverContext<'_>, out: &mut FailoverPlan<'_>, blocked: &BTreeMap<Uid, Blocker>) {
    for pod in &failover.objects.pods {
        let node = failover.name;
        let (reason, message) = match blocked.get(&pod.meta.uid) {
            Some(Blocker::Lasting(cause)) => (
                "FailoverBlocked",
                format!(
                    "Node {node} has stopped sending heartbeats, and this pod is not failed over: {cause}. Otherwise \
                     {SILENT_NODE_REMEDY}"
                ),
            ),
            Some(Blocker::Observed) if matches!(detect::outage(failover), Outage::Isolated | Outage::Zone) => (
                "FailoverObserved",
                format!(
                    "Node {node} would be fenced now, and this pod failed over. Nothing is done, since a volume has {}=observe. \
                     Set that to true to allow it.",
                    keys::FAILOVER
                ),
            ),
            _ => continue,
        };
        out.emit(Kind::Pod, &pod.meta, Event::warning(reason, message));
    }
}

/// Whether the state of other nodes holds this one back. If that may last, the pods are told.
fn waits_for_other_nodes<'a>(
    failover: &FailoverContext<'a>,
    out: &mut FailoverPlan<'_>,
    chosen: &[&AffectedDisk<'a>],
) -> bool {
    let node = failover.name;
    let stats = &failover.objects.liveness.outage_stats;
    let (reason, message) = match detect::outage(failover) {
        Outage::Mass if stats.is_zone_lost() && !stats.zone_is_unreachable => (
            "FailoverSuspended",
            format!(
                "Node {node} is silent, and so is its zone, which has half or more of the nodes. Nothing is fenced until \
                 probes confirm the zone's loss, which takes a node there that has answered them before. Restore the nodes, \
                 stop their VMs, or delete the Nodes that are gone for good."
            ),
        ),
        Outage::Mass => (
            "FailoverSuspended",
            format!(
                "Node {node} is silent, but so are half or more of the nodes. That points to the network or the control \
                 plane, so nothing is fenced. Restore them, or delete the Nodes that are gone for good."
            ),
        ),
        _ if detect::is_queued(failover) => (
            "FailoverQueued",
            format!("Node {node} is silent, and waits for other failovers to end. See their Nodes' events."),
        ),
        Outage::Undecided => {
            out.requeue_after(POLL / 4);
            return true;
        }
        Outage::Isolated | Outage::Zone => return false,
    };
    out.requeue_after(POLL);
    if may_report(failover, out) {
        failover.warn(out, &failover.pods_using(chosen), reason, &message);
    }
    true
}
