//! Takes a fenced node back once it is clean, and forgets a node that is gone.

use std::time::Duration;

use diskmoor_api::{FailoverCause, FencedDisk, keys};

use super::{
    context::{FailoverContext, FailoverPlan, SLOW_POLL},
    power::{self, PowerStep},
    release::ORPHANED_AFTER,
};
use crate::{
    objects::{DriverNode, Kind},
    plan::{Edit, Event, MetadataPatch, Write},
    planner::{builder::Scope, disk::rules::DesiredState},
};

/// How often the VM of a deleted node is read, while the node may still have fenced disks mounted.
const VM_POLL: Duration = Duration::from_secs(30);

pub(super) fn readmit(failover: &FailoverContext<'_>, out: &mut FailoverPlan<'_>) {
    let objects = failover.objects;
    if let Some(driver_node) = &objects.driver_node {
        let left = still_fenced(failover, out, driver_node);
        if left.len() < driver_node.fenced.len() {
            return out.edit(&driver_node.meta, Edit::FencedDisks(left));
        }
        // Each of our own writes of the list sets the finalizer too, but someone else may have written the list.
        out.patch(Kind::DriverNode, &driver_node.meta, MetadataPatch::guarding_fenced(&driver_node.meta, &left));
    }
    if objects.node.is_none() {
        return delete_driver_node(failover, out);
    }
    let under_way = failover.fenced().any(|(disk, ..)| !disk.is_confirmed())
        || objects.pods.iter().any(|pod| failover.is_failing_over(pod));
    if under_way || objects.driver_node.as_ref().is_some_and(|driver_node| !driver_node.fenced.is_empty()) {
        // The taint is also put back if someone has taken it off.
        if !failover.add_taint(out, false) && failover.silent {
            remove_taints(failover, out, &[keys::DRILL], None);
        }
        if failover.alive && !under_way {
            let message = format!(
                "Node {} is back, and keeps the taint {} until its plugin reports the fenced disks unmounted. If that \
                 does not happen, reboot it.",
                failover.name,
                keys::FENCED_TAINT
            );
            failover.warn(out, &[], "AwaitingCleanup", &message);
        }
        return;
    }
    if failover.alive && !awaits_kubernetes(failover) {
        let event = Event::normal("NodeReadmitted", "It is back, and has unmounted the disks that were fenced.");
        remove_taints(failover, out, &[keys::FENCED_TAINT, keys::DRILL], Some(event));
    }
}

/// Whether Kubernetes has yet to delete a VolumeAttachment that a drill has left without a pod. A healthy node is clean before
/// its kubelet's next report, and without its taint it would be given that disk again, ahead of the pod's successor.
fn awaits_kubernetes(failover: &FailoverContext<'_>) -> bool {
    failover.disks.iter().any(|disk| {
        let drill =
            disk.fence().filter(|it| it.start.as_ref().is_some_and(|start| start.cause == FailoverCause::Drill));
        drill.is_some_and(|fence| failover.now.since(fence.since.0) < ORPHANED_AFTER)
            && failover.pods_using(&[disk]).is_empty()
            && disk.objects.volume_attachments_on(failover.name).any(|attachment| !attachment.meta.deleting)
    })
}

fn remove_taints(failover: &FailoverContext<'_>, out: &mut FailoverPlan<'_>, keys: &[&str], event: Option<Event>) {
    let Some(node) = &failover.objects.node else { return };
    let mut taints = node.scheduling.taints.clone();
    // Another driver's controller may have set a taint with the same key.
    taints.retain(|taint| !keys.contains(&taint.key.as_str()) || taint.value.as_ref() != Some(&failover.config.driver));
    if taints.len() < node.scheduling.taints.len() {
        out.write(Write::edit(&node.meta, Edit::NodeTaints(taints)).with_event(event));
    }
}

/// The entries of the node's list of fenced disks that have to stay.
fn still_fenced(
    failover: &FailoverContext<'_>,
    out: &mut FailoverPlan<'_>,
    driver_node: &DriverNode,
) -> Vec<FencedDisk> {
    let ended = ended_with_their_vm(failover, out, driver_node);
    let boot_id = failover.objects.node.as_ref().map(|node| node.boot_id.as_str());
    let stays = |entry: &&FencedDisk| {
        let clean = ended.contains(&&entry.uid) || driver_node.is_clean(entry, boot_id);
        let mut records = failover.objects.disks.iter().filter_map(|disk| Some((disk, disk.record_on(failover.name)?)));
        match records.find(|(_, record)| record.meta.uid == entry.uid) {
            // The node came back between the listing and the revocation, or the request to detach was withdrawn.
            Some((disk, record)) if failover.facts_of(disk).desired_state(record) != DesiredState::Detached => {
                !failover.alive
            }
            Some((_, record)) => !(clean && record.is_cut_off()),
            None => !clean,
        }
    };
    driver_node.fenced.iter().filter(stays).cloned().collect()
}

/// The uids of the entries whose VM the cloud has shown stopped or gone, so that it has no mount left. The cloud is
/// asked only once the Node or the AzDriverNode has been deleted. Until then the node is expected to boot again.
fn ended_with_their_vm<'d>(
    failover: &FailoverContext<'_>,
    out: &mut FailoverPlan<'_>,
    driver_node: &'d DriverNode,
) -> Vec<&'d String> {
    let node_exists = failover.objects.node.is_some();
    if node_exists && !driver_node.meta.deleting {
        return Vec::new();
    }
    // With no VM to ask about, only an operator who has deleted both objects can know.
    let is_given_up = !node_exists && driver_node.meta.deleting;
    let without_vm = driver_node.fenced.iter().filter(|it| it.vm.is_none() && is_given_up).map(|it| &it.uid);
    let entries =
        || driver_node.fenced.iter().filter_map(|it| Some((&it.uid, (it.vm.as_ref()?, it.volume_id.as_str()))));
    power::poll(failover, out, &Vec::from_iter(entries().map(|(_, disk)| disk)), VM_POLL * 4, PowerStep::Read);
    let Some(reading) = failover.power else { return without_vm.collect() };
    let ended =
        entries().filter(|(uid, (vm, disk))| reading.query.after.contains(uid.as_str()) && reading.shows_off(vm, disk));
    ended.map(|(uid, _)| uid).chain(without_vm).collect()
}

/// Deletes the AzDriverNode of a Node that is gone. One that lists fenced disks stays, in case its kubelet returns.
fn delete_driver_node(failover: &FailoverContext<'_>, out: &mut FailoverPlan<'_>) {
    let Some(driver_node) =
        failover.objects.driver_node.as_ref().filter(|it| it.fenced.is_empty() && !it.meta.deleting)
    else {
        return;
    };
    if !failover.objects.disks.is_empty() {
        out.requeue_after(SLOW_POLL);
    } else if out.require_fresh(Scope::Node(failover.name)).is_ok() {
        out.edit(&driver_node.meta, Edit::Delete(Kind::DriverNode));
    }
}
