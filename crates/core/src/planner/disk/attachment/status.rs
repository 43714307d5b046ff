//! Completes a record's next status with what every status has, and writes it.

use diskmoor_api::{Role, State, keys};
use diskmoor_types::NodeName;

use super::draft::AttachmentDraft;
use crate::{
    backoff, names,
    objects::{Kind, Wait},
    ops::Operation,
    plan::{Edit, Event, Write},
    planner::{
        conditions,
        disk::{
            disk_plan::DiskPlan,
            reservation,
            rules::{DesiredState, DiskFacts},
        },
    },
    reason::Blocked,
};

/// Writes the draft if it differs from the stored status. `blocked` is what its Blocked condition should say.
pub(super) fn store(
    disk: &DiskFacts<'_>,
    out: &mut DiskPlan<'_>,
    mut draft: AttachmentDraft<'_>,
    blocked: Option<Blocked>,
) {
    let (record, now) = (draft.record, disk.now);
    if draft.status.state().is_none() && draft.desired.role().is_some() && draft.enter(State::Pending).is_err() {
        return;
    }
    note_attempt(disk, &mut draft);
    note_volume_attachment(disk, &mut draft);
    note_pods(disk, &mut draft);
    note_contenders_mount(disk, &mut draft);
    draft.status.content = disk.content_for(record);
    draft.status.reservation = reservation::request_for(disk, record, &draft.status, &draft.desired);
    note_io_fault(disk, out, &mut draft);
    let usable = draft.status.usable_as().filter(|_| disk.former_vm(record).is_none());
    let reason = match (usable, draft.status.state()) {
        (Some(role), _) => role.to_string(),
        (None, Some(State::Attached)) => "Unusable".into(),
        (None, state) => state.unwrap_or(State::Pending).to_string(),
    };
    conditions::set(&mut draft.status.conditions, keys::READY_CONDITION, usable.is_some(), &reason, "", now);
    let polled = blocked.as_ref().is_some_and(|blocked| blocked.reason.needs_polling());
    let news = conditions::set_blocked(&mut draft.status.conditions, blocked, now);
    let wait = Wait::of_record(&draft.status);
    conditions::date_blocked(&mut draft.status.conditions, wait);
    if let Some(condition) = draft.status.condition(keys::BLOCKED_CONDITION).filter(|_| polled) {
        out.requeue_after(backoff::after_waiting(now.since(condition.last_transition_time.0)));
    }
    if draft.status != record.status {
        let write = Write::edit(&record.meta, Edit::RecordStatus(draft.status.into())).with_event(draft.event.or(news));
        out.write(write.then(draft.op.map(|op| Operation::Attachment(op.into()))));
    }
}

/// Keeps the note that says which attempt the record waits for.
///
/// Where the cloud cannot be asked how a call went, recovery makes that call again, and it stays the same attempt until one
/// succeeds. Two controllers would otherwise outdate each other's calls without end.
fn note_attempt(disk: &DiskFacts<'_>, draft: &mut AttachmentDraft<'_>) {
    let (record, status) = (draft.record, &mut draft.status);
    let has_succeeded = status.state() == Some(State::Attached) && status.detach.is_none();
    let goes_on = disk.attaches_by_publish() && !has_succeeded;
    if let Some(op) = &mut draft.op {
        op.attempt = record.attempt().filter(|_| goes_on).unwrap_or(op.attempt);
        status.annotation.insert(names::ATTEMPT_NOTE.into(), op.attempt.to_string());
    } else if status.state() != record.state() && !goes_on {
        status.annotation.remove(names::ATTEMPT_NOTE);
    }
}

/// Keeps the note that the contender's plugin has reported a mount, which outlasts that node's AzDriverNode.
fn note_contenders_mount(disk: &DiskFacts<'_>, draft: &mut AttachmentDraft<'_>) {
    let contender = draft.status.contended_by.as_deref().map(NodeName::from);
    match contender.filter(|node| disk.is_staged(node) || disk.has_lost_report(draft.record, node)) {
        Some(node) => draft.status.annotation.insert(names::STAGED_ON_NOTE.into(), node.to_string()),
        None => draft.status.annotation.remove(names::STAGED_ON_NOTE),
    };
}

/// Passes on the node's report that it cannot read the disk. That is no evidence that the node has stopped writing.
fn note_io_fault(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, draft: &mut AttachmentDraft<'_>) {
    let (record, type_) = (draft.record, keys::IO_FAULT_CONDITION);
    let driver_node = disk.nodes.get(&record.node).and_then(|node| node.driver_node.as_ref());
    let Some(fault) = driver_node.and_then(|driver_node| driver_node.faults.get(&record.meta.uid)) else {
        return draft.status.conditions.retain(|condition| condition.type_ != type_);
    };
    let (node, fault) = (&record.node, &fault[..fault.floor_char_boundary(300)]);
    let message =
        format!("Node {node} cannot read disk {}: {fault}. Drain the node to move the pod.", record.volume_name);
    conditions::set(&mut draft.status.conditions, type_, true, type_, &message, disk.now);
    out.emit(Kind::AzAttachment, &record.meta, Event::warning(type_, &message));
    for pod in disk.pods.iter().filter(|pod| pod.node == *node) {
        out.emit(Kind::Pod, &pod.meta, Event::warning(type_, &message));
    }
}

/// Keeps the note that a VolumeAttachment uses the record. The note outlives that VolumeAttachment.
fn note_volume_attachment(disk: &DiskFacts<'_>, draft: &mut AttachmentDraft<'_>) {
    let node = &draft.record.node;
    let notes = &mut draft.status.annotation;
    let user = match draft.desired {
        DesiredState::Attached(Role::Replica) | DesiredState::Demoted(_) => {
            if draft.status.detail.as_ref().is_some_and(|detail| detail.role == Role::Replica) {
                notes.remove(keys::VOLUME_ATTACHMENT);
                notes.remove(names::USERS_NOTE);
            }
            None
        }
        DesiredState::Idle => None,
        _ => disk.served_attachment_on(node).or_else(|| disk.deleted_attachment_on(node)),
    };
    if let Some(user) = user {
        notes.insert(keys::VOLUME_ATTACHMENT.into(), user.meta.name.clone());
        let uids: Vec<&str> = disk.volume_attachments_on(node).map(|va| va.meta.uid.as_str()).collect();
        notes.insert(names::USERS_NOTE.into(), uids.join(","));
        // A volume that is attached may be mounted, and keeps the setting that it was mounted with.
        if let Some(source) = disk.source_of(user).filter(|_| !user.attached && !user.meta.deleting) {
            draft.status.read_only = source.capability.read_only;
        }
    }
}

/// Keeps the notes that pods have used the record with no VolumeAttachment, and since when none does. They last until the
/// record is a Replica again, its released disk is being detached, or its kubelet lists the disk for a VolumeAttachment.
fn note_pods(disk: &DiskFacts<'_>, draft: &mut AttachmentDraft<'_>) {
    let (record, node, now) = (draft.record, &draft.record.node, disk.now.0.to_string());
    let is_replica = matches!(draft.desired, DesiredState::Attached(Role::Replica) | DesiredState::Demoted(_))
        && draft.status.detail.as_ref().is_some_and(|detail| detail.role == Role::Replica);
    let is_leaving = draft.status.detach.is_some() && disk.has_released_record(record);
    let is_listed = !disk.is_direct && disk.served_attachment_on(node).is_some() && disk.is_in_use(node);
    let notes = &mut draft.status.annotation;
    if is_replica || is_leaving || is_listed {
        notes.retain(|key, _| key != names::DIRECT_NOTE && key != names::PODS_GONE_NOTE);
    } else if let Some(pod) = disk.requesting_pod_on(node).filter(|_| draft.desired != DesiredState::Detached) {
        notes.entry(names::DIRECT_NOTE.into()).or_insert(now);
        notes.remove(names::PODS_GONE_NOTE);
        // A Primary may be mounted, and keeps the setting that it was mounted with.
        if let Some(pv) = disk.pv_used_by(pod).filter(|_| record.effective_role() != Some(Role::Primary)) {
            draft.status.read_only = pv.source.capability.read_only;
        }
    } else if disk.is_requested_on(node) || disk.pod_with_unreported_mount(node).is_some() {
        notes.remove(names::PODS_GONE_NOTE);
    } else if record.is_used_directly() || (disk.awaits_release_on(node) && disk.is_abandoned(record)) {
        // The record may never have seen the pod that left this mount, and has to go on waiting if the mode is turned off.
        if disk.is_staged(node) {
            notes.entry(names::DIRECT_NOTE.into()).or_insert(now.clone());
        }
        notes.entry(names::PODS_GONE_NOTE.into()).or_insert(now);
    }
}
