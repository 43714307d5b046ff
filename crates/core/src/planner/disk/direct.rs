//! Direct mode: gives each pod's node a record, tells a pod what it waits for, and lets go of the disk after the last pod.

use std::time::Duration;

use diskmoor_api::Role;

use super::{
    disk_plan::DiskPlan,
    release,
    rules::{ASK_AFTER, DiskFacts, MAX_WAIT_FOR_UNMOUNT},
    volume_attachment,
};
use crate::{
    objects::{AzAttachment, Kind, Pod},
    plan::{Edit, Event},
    planner::{builder::Scope, new_objects},
    reason::Reason,
};

/// How long a released disk stays attached in case its pod's successor comes to the same node.
const SUCCESSOR_WAIT: Duration = Duration::from_secs(3);

pub(super) fn plan_all(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>) {
    for pod in disk.requesting_pods() {
        let wait = match disk.record_on(&pod.node) {
            Some(record) if record.status.usable_as() == Some(Role::Primary) => None,
            Some(record) => describe_wait(disk, pod, record),
            None => create_record(disk, out, pod),
        };
        if let Some(wait) = wait {
            out.emit(Kind::Pod, &pod.meta, Event::failed_attach(claim_of(disk, pod), &wait));
        }
    }
    delete_leftover_attachments(disk, out);
}

fn claim_of<'a>(disk: &'a DiskFacts<'_>, pod: &Pod) -> &'a str {
    disk.pv_used_by(pod).and_then(|pv| pv.claim.as_ref()).map_or("", |claim| &claim.name)
}

/// Creates the record for the pod's node, or says why there is none.
fn create_record(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, pod: &Pod) -> Option<String> {
    if let Some(blocked) = disk.obstacle_to_pod(pod) {
        return Some(blocked.message);
    }
    let (driver, source) = (&disk.config.driver, &disk.pv_used_by(pod)?.source);
    out.create_volume(disk);
    let context = source.attributes.clone();
    out.create(new_objects::record_for_volume_attachment(driver, &disk.id, &source.handle, &pod.node, context));
    disk.round.create_refusal.clone()
}

/// The record's wait, if that will not end by itself. It names the pod that has the disk, unless that is another namespace's.
fn describe_wait(disk: &DiskFacts<'_>, pod: &Pod, record: &AzAttachment) -> Option<String> {
    let message = volume_attachment::error_of(record)?.message;
    let writer = disk.records.iter().find(|other| other.effective_role() == Some(Role::Primary));
    let Some(writer) = writer.filter(|_| record.blocked_reason() == Some(Reason::OtherPrimary)) else {
        return Some(message);
    };
    if disk.awaits_only_release(writer) {
        return Some(format!("its last pod has gone. {}", disk.blocked_until_release(writer).message));
    }
    let mut holders = disk.pods.iter().filter(|other| other.node == writer.node);
    Some(match holders.find(|other| other.profile.namespace == pod.profile.namespace) {
        Some(holder) => format!("pod {} has it. {message}", holder.meta.name),
        None => message,
    })
}

/// Kubernetes forgets the VolumeAttachments from before direct mode when its controller manager restarts. One would then keep
/// the disk on its node for ever.
fn delete_leftover_attachments(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>) {
    let live = disk.volume_attachments.iter().filter(|va| disk.is_direct && !va.meta.deleting && va.inline.is_none());
    for attachment in live {
        let node = &attachment.node;
        let is_unused = disk.requesting_pod_on(node).is_none() && (!disk.is_in_use(node) || disk.is_down(node));
        if is_unused && out.require_fresh(Scope::Node(node)).is_ok() {
            out.edit(&attachment.meta, Edit::Delete(Kind::VolumeAttachment));
        }
    }
}

/// Asks the plugin of a record that waits for nothing else, unless the kubelet may be about to unstage the disk. A record whose
/// plugin cannot be asked is looked at again when its node's time is up.
pub(super) fn ask_for_release(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, record: &AzAttachment) {
    let gone_for = record.pods_gone_at().map(|time| disk.now.since(time));
    match gone_for {
        None if record.is_used_directly() => {}
        Some(time) if time < ASK_AFTER => out.requeue_after(ASK_AFTER - time),
        _ if disk.can_ask(&record.node) && disk.awaits_only_release(record) => {
            release::ask_about(disk, out, record, record.epoch());
        }
        Some(time) if time < MAX_WAIT_FOR_UNMOUNT => out.requeue_after(MAX_WAIT_FOR_UNMOUNT - time),
        _ => {}
    }
}

/// Whether the detach of a released record is put off for a moment. A pod that is restarted often comes back to its node, and
/// would wait for a detach and an attach. A pod on any other node ends the wait.
pub(super) fn awaits_next_pod(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, record: &AzAttachment) -> bool {
    let is_unhurried = record.is_used_directly()
        && record.is_staying()
        && record.status.usable_as() == Some(Role::Primary)
        && disk.has_released_record(record)
        && disk.requesting_nodes().next().is_none()
        && disk.held_until().is_none();
    let gone_for = record.pods_gone_at().map_or(Duration::ZERO, |time| disk.now.since(time));
    let left = SUCCESSOR_WAIT.checked_sub(gone_for).filter(|left| is_unhurried && !left.is_zero());
    left.map(|left| out.requeue_after(left)).is_some()
}
