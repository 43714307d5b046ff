//! Starts, retries and escalates a detach, and stores its result.

use diskmoor_api::{DetachProgress, FenceStep, State, VmRef};
use diskmoor_types::{Code, Priority, VmId};

use super::{draft::AttachmentDraft, lun, publish, recovery, result};
use crate::{
    objects::{AzAttachment, Kind, RecordOrigin},
    ops::{AttachmentAction, AttachmentOp, AttachmentResult, Freshness},
    plan::{Edit, Event},
    planner::{
        builder::{Flow, Scope, Stop},
        disk::{disk_plan::DiskPlan, observe, release, reservation, rules::DiskFacts},
    },
    reason::Blocked,
    safeguard::Safeguard,
    view::ReadExtent,
};

/// Takes a record that is to be detached, and has no cloud work in flight, one step on.
pub(super) fn detach(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, draft: &mut AttachmentDraft<'_>) -> Flow {
    let (record, node) = (draft.record, &draft.record.node);
    let (begun, fence) = (record.detach_has_begun(), record.fence_step());
    let spared = matches!(fence, Some(FenceStep::Revoked | FenceStep::Preempt | FenceStep::PowerOff))
        && !begun
        && !record.force_detach;
    if spared || (!Safeguard::Fence.stands() && fence.is_some()) {
        return Err(Blocked::fencing(node).into());
    }
    if disk.has_nothing_to_detach(record) {
        return remove_unused_record(disk, out, draft);
    }
    if record.state() == Some(State::DetachmentFailed) {
        draft.await_retry(out, disk.now)?;
    }
    if !begun {
        release::await_release(disk, out, record)?;
        reservation::await_detachable(disk, out, record)?;
    }
    if fence.is_none() {
        out.await_slot(disk, record)?;
    }
    let priority = draft.priority();
    let vm = find_vm(disk, out, record, priority)?;
    if let Some(vm) = &vm {
        release::await_other_user(disk, out, record, &VmId::exact(&vm.id))?;
    }
    out.take_slot(node);

    // A node that comes to require the disk once the detach has begun does not stop it: the node was never told that it
    // could mount again, and the new request can be served only when this record is gone. It does stop force.
    let struck_out = begun && record.status.retry.as_ref().is_some_and(|retry| retry.strikes >= result::STRIKES);
    let is_fence = fence.is_some_and(FenceStep::detaches);
    let force_is_due = disk.config.capabilities.force_detach && (struck_out || is_fence);
    let scope = if record.origin == RecordOrigin::Cleanup { Scope::NodeAndAllRecords(node) } else { Scope::Node(node) };
    let fresh = (!begun || force_is_due).then(|| out.require_fresh(scope)).transpose()?;
    if !begun {
        // The node may have become Ready before its request ended, unless it was read after that.
        if disk.is_down(node) && disk.round.fresh.requested_on.contains(node) && !disk.is_requested_on(node) {
            return Err(out.read_again(ReadExtent::Known));
        }
        lun::reserve(disk, out, record, vm.as_ref())?;
    }
    let force = fresh.filter(|_| force_is_due && (!disk.is_required_on(node) || disk.overrides_requirement(record)));
    match (force, record.state()) {
        (Some(fresh), Some(State::Attached | State::DetachmentFailed)) if fence.is_some() => {
            return draft.escalate(fresh);
        }
        (Some(fresh), Some(State::DetachmentFailed)) => {
            let message = format!("The detach from node {node} keeps failing, so it is now forced.");
            draft.event = Some(Event::warning("ForceDetach", message));
            return draft.escalate(fresh);
        }
        _ => {}
    }

    match fresh.filter(|_| !begun) {
        Some(fresh) => {
            draft.begin_detach(fresh)?;
            draft.event = warning_for(disk, record);
        }
        None => draft.resume_detach()?,
    }
    publish::note_unpublish(draft, disk.now);
    draft.status.detach = Some(DetachProgress { from: record.state() });
    // Without a VM there is nothing to send, and recovery judges by the disk's holders.
    draft.op = vm.as_ref().map(|vm| AttachmentOp {
        attempt: disk.now.0,
        disk: disk.id.clone(),
        node: node.clone(),
        vm: VmId::exact(&vm.id),
        unique_id: vm.unique_id.clone(),
        priority,
        action: AttachmentAction::Detach {
            force: force.is_some() && record.state() == Some(State::ForceDetachPending),
        },
        publish_params: publish::params(disk, record),
        node_may_write: disk.node_may_write(record),
    });
    draft.status.vm = vm;
    Ok(())
}

/// Removes a record that has no attachment of its own to end.
fn remove_unused_record(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, draft: &AttachmentDraft<'_>) -> Flow {
    let record = draft.record;
    out.require_fresh(Scope::Node(&record.node))?;
    Err(match disk.deleted_attachment_on(&record.node) {
        Some(_) => Stop::AfterOtherRule,
        None if record.meta.deleting => draft.discard(out),
        // The finalizer would be put back on a record that is not being deleted.
        None => {
            out.edit(&record.meta, Edit::Delete(Kind::AzAttachment));
            Stop::AfterWrite
        }
    })
}

/// The VM to detach the disk from, if one can be found.
fn find_vm(
    disk: &DiskFacts<'_>,
    out: &mut DiskPlan<'_>,
    record: &AzAttachment,
    priority: Priority,
) -> Flow<Option<VmRef>> {
    if record.status.vm.is_some() || disk.attaches_by_publish() {
        return Ok(record.status.vm.clone().or_else(|| publish::node_id(disk, record)));
    }
    let seen = observe::on_node(disk, out, &record.node, Freshness::Recent, priority)?;
    Ok(seen.vm_id.map(|id| VmRef { id: id.to_string(), unique_id: seen.vm.map(|vm| vm.unique_id.clone()) }))
}

/// The event for a detach that nobody asked for, or that takes the disk from a node which shows a use of it.
fn warning_for(disk: &DiskFacts<'_>, record: &AzAttachment) -> Option<Event> {
    let node = &record.node;
    if record.origin == RecordOrigin::Cleanup {
        let message = format!("The disk is attached to node {node}, where nothing uses it, so it is being detached.");
        return Some(Event::warning("DanglingAttachment", message));
    }
    let cause = match disk.nodes.get(node) {
        _ if record.force_detach => "an operator forced it",
        Some(node) if node.ready => "no pod has it there, and its plugin has not released it",
        _ => "its VolumeAttachment was deleted and it is not Ready",
    };
    let overrides_use = (disk.is_required_on(node) || disk.is_staged(node)) && record.status.fence.is_none();
    overrides_use.then(|| {
        Event::warning(
            "ClaimOverridden",
            format!("The disk is being detached from node {node}, which may still be using it: {cause}."),
        )
    })
}

pub(super) fn store_result(
    disk: &DiskFacts<'_>,
    out: &mut DiskPlan<'_>,
    draft: &mut AttachmentDraft<'_>,
    ended: &AttachmentResult,
) -> Flow {
    draft.renew_unanswered_detach(disk);
    match ended {
        AttachmentResult::DetachMayLand(error) => {
            draft.note_unanswered_detach(disk);
            result::fail_detach(disk, out, draft, error)
        }
        AttachmentResult::Detached => {
            publish::check_no_late_publish(disk, out, draft).and_then(|()| result::confirm_detach(draft))
        }
        AttachmentResult::Failed(error) if disk.attaches_by_publish() && error.code == Code::NotFound => {
            publish::store_not_found(disk, out, draft, error)
        }
        AttachmentResult::Failed(error) => result::fail_detach(disk, out, draft, error),
        AttachmentResult::Attached(_) => recovery::recover_detach(disk, out, draft),
    }
}
