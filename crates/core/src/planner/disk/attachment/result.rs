//! The statuses that end an attach or a detach, whether its own result or recovery has shown how it went.

use diskmoor_api::{AttachmentDetail, Role, State};
use diskmoor_types::{Attributes, CloudError, Code, ErrorKind};

use super::draft::AttachmentDraft;
use crate::{
    names,
    plan::Event,
    planner::{
        builder::{Flow, blocked_or_done},
        disk::{contention, disk_plan::DiskPlan, grants, rules::DiskFacts},
    },
};

/// The failures after which a detach is forced. One missed deadline counts for all of them.
pub(super) const STRIKES: u32 = 3;

/// Stores an attach that the cloud has confirmed. The record becomes a Primary only on a grant to this very generation.
pub(super) fn confirm_attach(
    disk: &DiskFacts<'_>,
    out: &mut DiskPlan<'_>,
    draft: &mut AttachmentDraft<'_>,
    publish_context: Attributes,
) -> Flow {
    let record = draft.record;
    if disk.grant_of(record).is_some() && draft.desired.wants_primary() {
        // A record that is blocked from writing is still attached, as a Replica.
        blocked_or_done(grants::take_right_to_write(disk, out, record))?;
    }
    // Another node may be Primary as soon as a fence is confirmed.
    let role = if disk.holds_right_to_write(record) && !record.is_fenced_off() { Role::Primary } else { Role::Replica };
    draft.enter(State::Attached)?;
    if role == Role::Primary {
        draft.status.epoch = disk.grant_of(record).and_then(|grant| grant.epoch);
        draft.status.contended_by = contention::later_mount(disk, record, draft.status.epoch);
    }
    draft.status.detail = Some(AttachmentDetail { role, previous_role: None, publish_context });
    draft.status.annotation.remove(names::UNUSED_NOTE);
    draft.status.annotation.remove(names::LATE_PUBLISH_NOTE);
    (draft.status.error, draft.status.retry) = (None, None);
    Ok(())
}

pub(super) fn fail_attach(
    disk: &DiskFacts<'_>,
    out: &mut DiskPlan<'_>,
    draft: &mut AttachmentDraft<'_>,
    error: &CloudError,
) -> Flow {
    draft.fail(out, State::AttachmentFailed, error, 0, disk.now)
}

/// Stores a detach that the cloud has confirmed.
pub(super) fn confirm_detach(draft: &mut AttachmentDraft<'_>) -> Flow {
    draft.enter(State::Detached)?;
    (draft.status.error, draft.status.retry) = (None, None);
    if draft.status.fence.as_ref().is_some_and(|fence| !fence.step.is_confirmed()) {
        let message = format!("The cloud shows the disk detached from node {}.", draft.record.node);
        draft.event = Some(Event::normal("Fenced", message));
    }
    Ok(())
}

pub(super) fn fail_detach(
    disk: &DiskFacts<'_>,
    out: &mut DiskPlan<'_>,
    draft: &mut AttachmentDraft<'_>,
    error: &CloudError,
) -> Flow {
    // Force can lose writes, so only failures that it could cure count towards it.
    let strikes = match (error.kind, error.code) {
        (ErrorKind::Throttled { .. } | ErrorKind::VmGone | ErrorKind::Retryable, _) => 0,
        (_, Code::PermissionDenied | Code::Unauthenticated) => 0,
        (_, Code::DeadlineExceeded) => STRIKES,
        _ => 1,
    };
    draft.fail(out, State::DetachmentFailed, error, strikes, disk.now)
}
