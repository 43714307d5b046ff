//! Takes each record to the decision that its state calls for, and writes the status that results.

mod attach;
mod detach;
mod draft;
mod lun;
mod metadata;
mod publish;
mod recovery;
mod result;
mod role;
mod status;
mod verify;

use diskmoor_api::{Role, State};
use diskmoor_types::Priority;

use self::draft::AttachmentDraft;
use super::{
    direct,
    disk_plan::DiskPlan,
    observe,
    rules::{DesiredState, DiskFacts},
};
use crate::{
    objects::{AzAttachment, RecordOrigin},
    ops::{Freshness, OpState},
    planner::builder::{Flow, Scope, Stop, blocked_or_done},
    reason::Blocked,
};

pub(super) fn plan_all(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>) {
    let mut drafts =
        Vec::from_iter(disk.records.iter().map(|record| AttachmentDraft::new(record, disk.desired_state(record))));
    // This is the order in which the records get the right to write and the disk's operation slot.
    drafts.sort_by_key(|AttachmentDraft { record, desired, .. }| {
        let wanted = desired.role();
        (
            !disk.is_writing(record),
            wanted != Some(Role::Primary),
            wanted.is_some(),
            record.meta.created,
            &record.meta.name,
        )
    });
    for mut draft in drafts {
        if let Ok(blocked) = blocked_or_done(decide(disk, out, &mut draft)) {
            status::store(disk, out, draft, blocked);
        }
    }
}

fn decide(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, draft: &mut AttachmentDraft<'_>) -> Flow {
    let record = draft.record;
    if let Some(first) = disk.record_on(&record.node).filter(|first| first.meta.uid != record.meta.uid) {
        if record.meta.deleting || record.origin != RecordOrigin::External {
            return Err(draft.discard(out));
        }
        draft.desired = DesiredState::Idle;
        return Err(Blocked::duplicate(&first.meta.name).into());
    }
    if record.state() == Some(State::Detached) {
        await_unneeded(disk, out, record)?;
        return Err(draft.discard(out));
    }
    if record.origin == RecordOrigin::Cleanup && !record.detach_has_begun() {
        // A clean-up is called off if the node has come to want the disk, and waits until the AzVolume has counted it.
        if disk.is_required_on(&record.node) || disk.other_name_of(&record.node).is_some() {
            return Err(draft.discard(out));
        }
        if !disk.is_cleanup_counted(record) && !disk.volumes.is_empty() {
            return Err(Stop::AfterOtherRule);
        }
    }
    metadata::sync(disk, out, draft)?;
    lun::reserve_for_late_report(disk, out, record)?;
    match (record.state(), disk.pending.attachment_ops.get(&record.meta.uid)) {
        (_, Some(OpState::Running(blocked))) => blocked.clone().map_or(Ok(()), |blocked| Err(blocked.into())),
        (Some(State::Attaching), Some(OpState::Done(result))) => attach::store_result(disk, out, draft, result),
        (Some(State::Detaching), Some(OpState::Done(result))) => detach::store_result(disk, out, draft, result),
        (Some(State::Attaching), None) => recovery::recover_attach(disk, out, draft),
        (Some(State::Detaching), None) => recovery::recover_detach(disk, out, draft),
        _ => pursue_desired_state(disk, out, draft),
    }
}

/// Takes a record that has no cloud work in flight one step towards its desired state.
fn pursue_desired_state(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, draft: &mut AttachmentDraft<'_>) -> Flow {
    let attached = draft.record.state() == Some(State::Attached);
    if matches!(draft.desired, DesiredState::Blocked(..)) && disk.awaits_release_on(&draft.record.node) {
        direct::ask_for_release(disk, out, draft.record);
    }
    match draft.desired.clone() {
        DesiredState::Idle => return Err(Blocked::not_requested().into()),
        DesiredState::Detached if direct::awaits_next_pod(disk, out, draft.record) => {}
        DesiredState::Detached => return detach::detach(disk, out, draft),
        _ if attached => role::keep_attached(disk, out, draft)?,
        DesiredState::Attached(role) | DesiredState::Blocked(Some(role), _) => {
            return attach::attach(disk, out, draft, role);
        }
        DesiredState::Blocked(None, _) | DesiredState::Demoted(_) if disk.attaches_by_publish() => {}
        // No node requires a disk that no longer exists, and only the cloud can tell whether it does.
        DesiredState::Blocked(None, _) | DesiredState::Demoted(_) => {
            observe::on_node(disk, out, &draft.record.node, Freshness::Recent, Priority::Background)?;
        }
    }
    match &draft.desired {
        DesiredState::Blocked(_, blocked) => Err(blocked.clone().into()),
        _ => Ok(()),
    }
}

/// Passes once a Detached record can go. It is the proof on which VolumeAttachments and the right to write are released, so
/// it goes last.
fn await_unneeded(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, record: &AzAttachment) -> Flow {
    let node = &record.node;
    // A request to force-delete the pod can land late, so that pod must never have the disk again.
    let mut fenced_pods = record.status.fence.iter().flat_map(|fence| &fence.pods);
    if fenced_pods.any(|uid| disk.pods.iter().any(|pod| pod.meta.uid == *uid)) {
        return Err(Blocked::fenced(node).into());
    }
    // The node's VolumeAttachment or pod would otherwise get a new record, and the stale writer its disk back.
    if record.status.fence.is_some() && disk.is_requested_on(node) {
        let driver_node = disk.nodes.get(node).and_then(|node| node.driver_node.as_ref());
        if disk.node_infos.get(node).is_none_or(|info| info.scheduling.is_fenced())
            || driver_node.is_some_and(|it| it.fenced.iter().any(|entry| entry.uid == record.meta.uid))
        {
            return Err(Blocked::fenced(node).into());
        }
        out.require_fresh(Scope::Node(node))?;
    }
    if disk.has_grant_on(node) || disk.deleted_attachment_on(node).is_some() || disk.is_attached_by_other(record) {
        return Err(Stop::AfterOtherRule);
    }
    if let Some(until) = disk.unsaved_late_detach(record) {
        out.requeue_at(until);
        return Err(Stop::AfterOtherRule);
    }
    Ok(())
}
