//! Evicts a node's protected pods before the cloud reboots, moves or takes back its VM, and ends the node's protection once
//! it has no use for it.

use std::time::Duration;

use diskmoor_api::{EventType, keys};
use k8s_openapi::api::core::v1::Taint;

use super::{
    blockers::{self, Blocker},
    context::{FailoverContext, FailoverPlan, SLOW_POLL},
    elsewhere,
};
use crate::{
    objects::{Kind, Pod},
    plan::{Edit, Event, Request, Write},
    planner::builder::Scope,
    protection::obstacles::Vm,
    scheduling::Neighbours,
    view::options,
};

/// How long before an event its pods are evicted. Azure announces most 10 or 15 minutes ahead, and some by days.
const LEAD_TIME: Duration = Duration::from_secs(16 * 60);
/// How often an eviction is tried again. A Spot VM has 30 s.
const RETRY: Duration = Duration::from_secs(2);

pub(super) fn evict_pods(failover: &FailoverContext<'_>, out: &mut FailoverPlan<'_>) {
    let Some(node) = &failover.objects.node else { return };
    let (mut taints, ours) = (node.scheduling.taints.clone(), taint(failover));
    let Some(event_type) = imminent_event(failover, out).filter(|_| !failover.round.handing_back) else {
        taints.retain(|taint| (&taint.key, &taint.value) != (&ours.key, &ours.value));
        if taints.len() < node.scheduling.taints.len() {
            let event = Event::normal("MaintenanceEnded", "It takes new pods again.");
            out.write(Write::edit(&node.meta, Edit::NodeTaints(taints)).with_event(event));
        }
        return;
    };
    // A new pod, or a new place for one, causes no event for this node.
    out.requeue_after(SLOW_POLL);
    // An evicted pod writes nothing more, just like one whose VM is off.
    let Ok(mut blocked) = blockers::blocked_pods(failover, out, Vm::Off) else { return };
    let mut pods = failover.pods_using(&Vec::from_iter(&failover.disks));
    pods.retain(|pod| failover.alive && !pod.meta.deleting && !blocked.contains_key(&pod.meta.uid));
    let tainted_at = taints.iter().find(|taint| taint.key == ours.key).and_then(|taint| taint.time_added.as_ref());
    for pod in &pods {
        // A pod that has come in spite of the taint names this node, and its successor would too.
        if tainted_at.is_some_and(|time| pod.meta.created > time.0) || !can_move(failover, pod) {
            blocked.insert(pod.meta.uid.clone(), Blocker::Passing);
        }
    }
    blockers::block_sharers(failover, &mut blocked);
    pods.retain(|pod| !blocked.contains_key(&pod.meta.uid));
    if pods.is_empty() {
        return;
    }
    let notice = format!("The cloud has announced a {event_type:?} of node {}.", failover.name);
    if !node.scheduling.awaits_maintenance() {
        // Without the taint, the scheduler could put a pod's successor on this same node.
        taints.push(ours);
        let event =
            Event::warning("MaintenanceAnnounced", format!("{notice} It takes no new pods until that is over."));
        return out.write(Write::edit(&node.meta, Edit::NodeTaints(taints)).with_event(event));
    }
    out.requeue_after(RETRY);
    if out.require_fresh(Scope::Node(failover.name)).is_ok() {
        for pod in pods {
            let message = format!("{notice} This pod is evicted, so that it can stop in good order.");
            out.emit(Kind::Pod, &pod.meta, Event::normal("EvictingForMaintenance", message));
            out.request(Request::Evict(pod.meta.clone().into()));
        }
    }
}

fn taint(failover: &FailoverContext<'_>) -> Taint {
    let value = Some(failover.config.driver.clone());
    Taint {
        key: keys::MAINTENANCE_TAINT.into(),
        value,
        effect: "NoSchedule".into(),
        time_added: Some(failover.now.stamp()),
    }
}

/// An event that will soon end the VM's processes, or has begun to.
fn imminent_event(failover: &FailoverContext<'_>, out: &mut FailoverPlan<'_>) -> Option<EventType> {
    let events = failover.objects.driver_node.iter().flat_map(|driver_node| &driver_node.scheduled_events);
    let first = events.filter(|it| it.event_type != EventType::Freeze).min_by_key(|it| it.not_before.as_ref())?;
    let start = first.not_before.as_ref().and_then(|time| time.0.checked_sub(LEAD_TIME).ok());
    if let Some(start) = start.filter(|start| failover.now.is_before(*start)) {
        out.requeue_at(start);
        return None;
    }
    Some(first.event_type)
}

/// Whether the pod would be replaced, and has another node to run on.
fn can_move(failover: &FailoverContext<'_>, pod: &Pod) -> bool {
    pod.owner.is_some()
        // A pod that tolerates the taint could come straight back, and be evicted again.
        && !pod.tolerates(&taint(failover))
        && elsewhere::any_node(failover, pod, Neighbours::Stay)
}

/// Takes off the mark that a disk's planner has set. A node's key is planned for this only now and then.
pub(super) fn end_protection(failover: &FailoverContext<'_>, out: &mut FailoverPlan<'_>) {
    let Some(driver_node) = failover.objects.driver_node.as_ref().filter(|it| it.protected) else { return };
    // A silent node's probes go on confirming the loss of its zone.
    let is_silent = failover.objects.liveness.silence >= Some(failover.config.failover.suspect_after());
    // The plugin would stop reporting an event for which the pods have just been evicted.
    if !is_silent && driver_node.scheduled_events.is_empty() && !failover.objects.disks.iter().any(options::is_watched)
    {
        out.edit(&driver_node.meta, Edit::Protected(false));
    }
}
