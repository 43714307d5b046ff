//! The calls to the CSI Controller service: marking publications on records, and telling each caller how its call stands.

use diskmoor_api::{Role, State, keys};
use diskmoor_types::{Attributes, Code, NodeName};

use super::{
    disk_plan::DiskPlan,
    rules::{DesiredState, DiskFacts},
    volume_attachment,
};
use crate::{
    objects::{AzAttachment, Kind, Publication, PublishMode, PublishState, RecordOrigin, VolumeState},
    ops::{CsiCall, CsiNodeRef, CsiOutput, CsiReply, CsiRequest, OpState, VolumeChange},
    plan::{Edit, MetadataPatch, Request, Write},
    planner::{
        builder::{Flow, Scope, Stop},
        inline, new_objects,
        volume_attachment_status::VolumeError,
    },
    reason::Blocked,
};

pub(super) fn plan_all(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>) {
    follow_volume_attachments(disk, out);
    for call in &disk.pending.csi_calls {
        let reply = match &call.request {
            CsiRequest::Publish { to, .. } if disk.has_refused_inline_on(&to.node) => {
                Ok(CsiReply::Refused(Code::PermissionDenied, inline::REFUSAL.into()))
            }
            // Nothing was attached for the inline volume, and a disk that the node has anyway is not its to detach.
            CsiRequest::Unpublish(from) if disk.has_refused_inline_on(&from.node) => Ok(CsiReply::DONE),
            CsiRequest::Publish { to, mode, context } => publish(disk, out, call, to, *mode, context),
            CsiRequest::Retract(target) => Ok(retract(disk, out, target)),
            CsiRequest::Unpublish(from) => unpublish(disk, out, call, from),
            CsiRequest::Change(change) => reply_to_change(disk, out, change),
            CsiRequest::Delete => reply_to_deletion(disk, out),
        };
        match reply {
            Ok(reply) => out.request(Request::Reply(call.id, reply)),
            Err(Stop::Blocked(blocked)) => out.request(Request::Reply(call.id, CsiReply::Waiting(blocked.message))),
            Err(_) => {}
        }
    }
}

fn publish(
    disk: &DiskFacts<'_>,
    out: &mut DiskPlan<'_>,
    call: &CsiCall,
    to: &CsiNodeRef,
    mode: PublishMode,
    context: &Attributes,
) -> Flow<CsiReply> {
    let state =
        if disk.live_attachment_on(&to.node).is_some() { PublishState::ForAttachment } else { PublishState::ForCaller };
    let wanted = Publication { state, mode: Some(mode), node_id: Some(to.id.clone()) };
    let Some(record) = disk.record_on(&to.node) else {
        // The call can come before the watch shows its VolumeAttachment, which may be that of an inline volume.
        if state == PublishState::ForCaller && !disk.config.allow_inline_volumes {
            out.require_fresh(Scope::Node(&to.node))?;
        }
        return create_record(disk, out, call, &to.node, context.clone(), &wanted);
    };
    if is_leaving_for_good(disk, record) {
        // The failure of the record's detach is no verdict on the attach that will follow.
        return refuse_or_wait(out, record, VolumeError::of_blocked(record));
    }
    let earlier = record.publication.as_ref().filter(|_| record.is_published()).and_then(|it| it.mode);
    if record.effective_role() == Some(Role::Primary) && earlier.is_some_and(|earlier| !earlier.agrees_with(mode)) {
        let message =
            format!("The volume is published to node {} with another capability. Unpublish it first.", to.node);
        return Ok(CsiReply::Refused(Code::AlreadyExists, message));
    }
    if record.publication.as_deref() != Some(&wanted) {
        return Ok(annotate(out, record, wanted.annotations()));
    }
    match volume_attachment::writable(disk, out, record) {
        Some(detail) => Ok(CsiReply::Done(CsiOutput::PublishContext(detail.publish_context.clone()))),
        None => {
            refuse_or_wait(out, record, VolumeError::of_blocked(record).or(failure_in(record, State::AttachmentFailed)))
        }
    }
}

/// Whether a new record has to wait until this one is gone.
fn is_leaving_for_good(disk: &DiskFacts<'_>, record: &AzAttachment) -> bool {
    let asked = record.meta.deleting || record.detach_requested || record.force_detach;
    let leaving = asked || record.detach_has_begun() || record.status.fence.is_some();
    record.origin == RecordOrigin::Cleanup || (leaving && disk.desired_state(record) == DesiredState::Detached)
}

/// Withdraws a publication that was never met. An attacher unpublishes after a failure by itself, and a Primary may be in
/// use after an earlier call, so those are left.
fn retract(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, target: &CsiNodeRef) -> CsiReply {
    let is_unmet = |record: &&AzAttachment| record.is_published() && record.effective_role() != Some(Role::Primary);
    match disk.record_on(&target.node).filter(is_unmet).filter(|_| disk.served_attachment_on(&target.node).is_none()) {
        Some(record) => annotate(out, record, PublishState::Withdrawn.annotations()),
        None => CsiReply::DONE,
    }
}

fn unpublish(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, call: &CsiCall, from: &CsiNodeRef) -> Flow<CsiReply> {
    let node = &from.node;
    // Only the cloud knows that the disk is not there, and a record is how it is asked.
    let Some(record) = disk.record_on(node) else {
        let withdrawn = Publication { state: PublishState::Withdrawn, mode: None, node_id: Some(from.id.clone()) };
        return create_record(disk, out, call, node, Attributes::new(), &withdrawn);
    };
    let desired = disk.desired_state(record);
    let is_replica = desired == DesiredState::REPLICA
        && record.effective_role().map_or(!disk.is_required_on(node), |role| role == Role::Replica)
        && !disk.may_still_write(record);
    if record.is_cut_off() || is_replica {
        return if disk.has_grant_on(node) { Err(Stop::AfterOtherRule) } else { Ok(CsiReply::DONE) };
    }
    if record.publication.as_ref().is_none_or(|it| it.state != PublishState::Withdrawn) {
        return Ok(annotate(out, record, PublishState::Withdrawn.annotations()));
    }
    // The last VolumeAttachment releases the record, and Kubernetes makes no new one while the old one stays.
    if disk.deleted_attachment_on(node).is_some()
        && (disk.served_attachment_on(node).is_some() || volume_attachment::is_awaited_again(disk, out, record)?)
    {
        return Ok(CsiReply::DONE);
    }
    let required = disk.live_attachment_on(node).filter(|_| desired != DesiredState::Detached).map(|attachment| {
        VolumeError::new(
            Code::FailedPrecondition,
            Blocked::required_on_node("detach", node, Some(&attachment.meta.name)).message,
        )
    });
    let mut error = required.or(VolumeError::of_blocked(record)).or(failure_in(record, State::DetachmentFailed));
    // A caller may take NotFound to mean that the disk is detached.
    if let Some(error) = error.as_mut().filter(|error| error.code == Code::NotFound) {
        error.code = Code::Internal;
    }
    refuse_or_wait(out, record, error)
}

/// Gives the outcome of the last attempt, once this plan has shown that it starts no other.
fn reply_to_change(disk: &DiskFacts<'_>, out: &DiskPlan<'_>, change: &VolumeChange) -> Flow<CsiReply> {
    match change.outcome(&disk.volumes) {
        _ if !out.writes().is_empty() => Err(Stop::AfterWrite),
        Some(Ok(resized)) => Ok(CsiReply::Done(resized.map_or(CsiOutput::Nothing, CsiOutput::Resized))),
        Some(Err(error)) => Ok(CsiReply::Refused(error.status_code(), error.message)),
        None => Ok(CsiReply::Waiting("The change waits for the cloud, or for another operation on the disk.".into())),
    }
}

fn reply_to_deletion(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>) -> Flow<CsiReply> {
    let deleting = disk.volumes.first().filter(|volume| volume.state() == VolumeState::Deleting);
    match (deleting.and_then(|volume| disk.pending.disk_ops.get(&volume.meta.uid)), disk.deletion_blocker()) {
        (Some(OpState::Done(Ok(_))), _) => Ok(CsiReply::DONE),
        (Some(OpState::Done(Err(error))), _) => Ok(CsiReply::Refused(error.status_code(), error.message.clone())),
        (Some(OpState::Running(_)), _) => Ok(CsiReply::Waiting("The cloud is deleting the disk.".into())),
        (None, Some(blocked)) => match blocked.reason.code() {
            Some(code) => out.require_fresh(Scope::AllRecords).map(|_| CsiReply::Refused(code, blocked.message)),
            None => Err(blocked.into()),
        },
        (None, None) => refuse_if_create_refused(disk),
    }
}

fn create_record(
    disk: &DiskFacts<'_>,
    out: &mut DiskPlan<'_>,
    call: &CsiCall,
    node: &NodeName,
    context: Attributes,
    publication: &Publication,
) -> Flow<CsiReply> {
    out.create(new_objects::published_record(&disk.config.driver, &disk.id, &call.handle, node, context, publication));
    refuse_if_create_refused(disk)
}

/// Refuses the call if the API server will not create an object that it needs. Otherwise the call goes on.
fn refuse_if_create_refused(disk: &DiskFacts<'_>) -> Flow<CsiReply> {
    disk.round
        .create_refusal
        .clone()
        .map(|refusal| CsiReply::Refused(Code::Unavailable, refusal))
        .ok_or(Stop::AfterWrite)
}

/// Writes the record's annotations. That outranks any other write to the record, such as the start of a detach that is no
/// longer wanted.
fn annotate(out: &mut DiskPlan<'_>, record: &AzAttachment, annotations: Attributes) -> CsiReply {
    out.write_first(Write::edit(
        &record.meta,
        Edit::Metadata(Kind::AzAttachment, MetadataPatch::annotating(annotations)),
    ));
    CsiReply::Waiting(format!("AzVolumeAttachment {} has yet to be written. See its events.", record.meta.name))
}

/// An error is final only once nothing is left to try, and the API server has confirmed the view.
fn refuse_or_wait(out: &mut DiskPlan<'_>, record: &AzAttachment, error: Option<VolumeError>) -> Flow<CsiReply> {
    if let Some(VolumeError { code, message }) = error.filter(|_| out.is_at_rest()) {
        out.require_fresh(Scope::Node(&record.node))?;
        return Ok(CsiReply::Refused(code, message));
    }
    let (name, state) = (&record.meta.name, record.state().unwrap_or(State::Pending));
    let cause = match record.status.condition(keys::BLOCKED_CONDITION) {
        Some(blocked) => &blocked.message,
        None if record.is_in_flight() => "It waits for the cloud.",
        None => "Its next step is under way.",
    };
    Ok(CsiReply::Waiting(format!("AzVolumeAttachment {name} is {state}. {cause}")))
}

/// Ties a publication to its VolumeAttachment, which the watch may show only after the call. Nobody will
/// unpublish for one whose finalizer was removed by hand, or that we now serve ourselves.
fn follow_volume_attachments(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>) {
    for record in &disk.records {
        let node = &record.node;
        let Some(publication) = &record.publication else { continue };
        let (present, ours) = (disk.volume_attachments_on(node).next().is_some(), disk.attacher.is_ours);
        let next = match publication.state {
            _ if disk.pending.csi_calls.iter().any(|call| call.request.node() == Some(node)) => continue,
            PublishState::ForCaller if disk.live_attachment_on(node).is_some() || (present && ours) => {
                PublishState::ForAttachment
            }
            PublishState::ForAttachment if ours || !present => PublishState::Withdrawn,
            _ => continue,
        };
        if out.require_fresh(Scope::Node(node)).is_ok() {
            annotate(out, record, next.annotations());
        }
    }
}

/// The last attempt's error, while the record is in the failed state that it led to.
fn failure_in(record: &AzAttachment, state: State) -> Option<VolumeError> {
    VolumeError::of_failure(record).filter(|_| record.state() == Some(state))
}
