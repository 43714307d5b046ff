//! Grows, modifies and shares a disk, between its attaches and detaches. Each attempt is stored in the AzVolume.

use std::time::Duration;

use diskmoor_api::{Attempt, AttemptPhase, AzVolumeStatus, VolumeDetail};
use diskmoor_types::{CloudError, Code, ErrorKind, Expansion};

use super::{
    disk_plan::DiskPlan,
    rules::{DiskFacts, LONGEST_HOLD},
};
use crate::{
    backoff,
    objects::AzVolume,
    ops::{self, DiskOutput, DiskResult, OpState, VolumeChange},
    plan::Event,
    planner::{builder::Flow, retry, volume_draft::VolumeDraft},
    reason::{Blocked, Reason},
};

/// How often an infeasible request is repeated, in case a quota has been raised.
pub(super) const SLOW_RETRY: Duration = backoff::LONGEST;

/// Takes the changes that the plan wants one step on.
pub(super) fn pursue_all(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, draft: &mut VolumeDraft<'_>) -> Flow {
    match draft.running.filter(|_| draft.volume.is_changing()) {
        Some(OpState::Running(_)) => return Ok(()),
        Some(OpState::Done(result)) => {
            store_result(disk, draft, result);
            return Ok(());
        }
        None => {}
    }
    let mut wanted = out.changes.clone();
    let mut kept = AzVolumeStatus::default();
    for change in &wanted {
        *change.attempt_field(&mut kept) = change.attempt(&disk.volumes).cloned();
    }
    (draft.status.resize, draft.status.modify, draft.status.share) = (kept.resize, kept.modify, kept.share);
    // A change that was interrupted holds the disk until it has been repeated.
    wanted.sort_by_key(|change| !change.attempt(&disk.volumes).is_some_and(is_running));
    let flows: Vec<Flow> = wanted.into_iter().map(|change| pursue(disk, out, draft, change)).collect();
    flows.into_iter().collect()
}

fn pursue(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, draft: &mut VolumeDraft<'_>, change: VolumeChange) -> Flow {
    let last = change.attempt(&disk.volumes);
    if last.is_some_and(|last| last.phase == AttemptPhase::Done) {
        return Ok(());
    }
    let expands = matches!(change, VolumeChange::Expand(_));
    let mut attempt = last.cloned().unwrap_or_else(|| Attempt::new(change.target()));
    let attached = is_attached(disk);
    let is_offline = match change {
        VolumeChange::Expand(_) => disk.config.capabilities.expansion == Expansion::Offline,
        VolumeChange::Modify(_) => false,
        VolumeChange::Share(_) => true,
    };
    if is_offline && attached {
        // What was refused for a detached disk is not worth holding another pod for.
        if attempt.phase == AttemptPhase::Running || !ops::is_infeasible(&attempt) {
            let error =
                CloudError::new(ErrorKind::Final, Code::FailedPrecondition, "the disk has to be detached first");
            (attempt.phase, attempt.error, attempt.needs_detach) =
                (AttemptPhase::Refused, Some(retry::stored_error(&error)), true);
        }
        let blocked = blocked_by_failure(disk, &change, &attempt);
        *change.attempt_field(&mut draft.status) = Some(attempt);
        return Err(blocked.into());
    }
    let interrupted = last.is_some_and(is_running);
    let due = attempt.retry.as_ref().map(|retry| retry.not_before.0).filter(|due| disk.now.is_before(*due));
    if let Some(due) = due.filter(|_| !interrupted && (attached || !attempt.needs_detach)) {
        out.requeue_at(due);
        return Err(blocked_by_failure(disk, &change, &attempt).into());
    }
    if !interrupted && attached && attempt.needs_detach && disk.held_until().is_some() {
        return Err(blocked_by_failure(disk, &change, &attempt).into());
    }
    if draft.starts_op() || (!interrupted && draft.volume.is_changing()) {
        return Ok(());
    }
    out.await_idle_disk(disk)?;
    if let Some(blocked) = goes_first(disk, draft.volume, expands).filter(|_| !interrupted) {
        return Err(blocked.into());
    }

    let secrets = disk.sources().next().map(|source| &source.secrets);
    let secret = secrets.and_then(|it| it.modify.as_deref().filter(|_| !expands).or(it.expand.as_deref()));
    // The failures on the attached disk say nothing about an attempt on the detached one.
    if attempt.needs_detach && !attached {
        attempt = Attempt::new(change.target());
    }
    attempt.phase = AttemptPhase::Running;
    *change.attempt_field(&mut draft.status) = Some(attempt);
    draft.start_change(disk.spelled_handle(), change, secret.cloned());
    out.starts_change = true;
    Ok(())
}

/// Whether any node may have the disk. Without an attach step there are no records, and a pod is the only sign of use.
fn is_attached(disk: &DiskFacts<'_>) -> bool {
    disk.records.iter().any(|record| disk.holds_attach_until(record).is_none())
        || disk.volume_attachments.iter().any(|attachment| attachment.attached)
        || (!disk.config.capabilities.attach && !disk.pods.is_empty())
}

/// The wait for whatever goes before a new change: a fence, the disk's deletion, or for an expansion, a snapshot.
fn goes_first(disk: &DiskFacts<'_>, volume: &AzVolume, expands: bool) -> Option<Blocked> {
    let fenced = disk.records.iter().find(|record| record.status.fence.is_some() && !record.is_cut_off());
    let deleted = volume.state().deletion_has_begun().then(Blocked::disk_changing);
    fenced.map(|record| Blocked::disk_busy(&record.node)).or(deleted).or(disk.blocked_by_snapshot().filter(|_| expands))
}

fn store_result(disk: &DiskFacts<'_>, draft: &mut VolumeDraft<'_>, result: &DiskResult) {
    let status = &mut draft.status;
    let Some(attempt) =
        [&mut status.resize, &mut status.modify, &mut status.share].into_iter().flatten().find(|it| is_running(it))
    else {
        return;
    };
    match result {
        Ok(output) => {
            *attempt = Attempt::new(attempt.target.clone());
            attempt.phase = AttemptPhase::Done;
            match output {
                DiskOutput::Resized(resized) => {
                    let detail = status.detail.get_or_insert_with(VolumeDetail::default);
                    (detail.capacity_bytes, detail.node_expansion_required) = (resized.bytes, resized.node_expansion);
                }
                DiskOutput::Modified(modified) => {
                    status.max_shares = shares_in(&attempt.target).or(status.max_shares);
                    status.migration = status.migration.or(modified.migrating.then(Default::default));
                }
                DiskOutput::Shared(shares) => status.max_shares = Some(*shares),
                _ => {}
            }
        }
        Err(error) => {
            // A later request that was not even sent says nothing about an earlier one.
            let refused = matches!(error.kind, ErrorKind::Final | ErrorKind::Held);
            attempt.phase = if refused { AttemptPhase::Refused } else { AttemptPhase::Uncertain };
            attempt.needs_detach = error.code == Code::FailedPrecondition && is_attached(disk);
            attempt.error = Some(retry::stored_error(error));
            let mut next =
                retry::next(attempt.retry.as_ref(), error, backoff::LONGEST, &draft.volume.meta.uid, disk.now);
            if ops::is_infeasible(attempt) {
                next.not_before.0 = disk.now.stamp_after(SLOW_RETRY).0;
            }
            attempt.retry = Some(next);
        }
    }
}

/// The `maxShares` in the target of a [`VolumeChange::Modify`].
fn shares_in(target: &str) -> Option<u32> {
    let mut parameters = target.split(',').filter_map(|parameter| parameter.split_once('='));
    parameters.find(|(key, _)| key.eq_ignore_ascii_case("maxShares"))?.1.trim().parse().ok()
}

/// Whether one of `changes` can be made only once the disk is detached everywhere.
pub(super) fn needs_detach(disk: &DiskFacts<'_>, changes: &[VolumeChange]) -> bool {
    changes.iter().filter_map(|change| change.attempt(&disk.volumes)).any(|attempt| attempt.needs_detach)
}

/// Why an attempt that has failed is not through yet, and what to do about it.
pub(super) fn blocked_by_failure(disk: &DiskFacts<'_>, change: &VolumeChange, attempt: &Attempt) -> Blocked {
    let cause = attempt.error.as_ref().map_or("", |error| error.message.trim_end_matches('.'));
    if !attempt.needs_detach {
        let next = match ops::is_infeasible(attempt) {
            true => "Ask for something else, or remove the cause: it is tried again every 5 minutes",
            false => "It is tried again",
        };
        return Blocked::new(Reason::ChangeFailed, format!("The disk was not changed: {cause}. {next}."));
    }
    let cause = match change {
        VolumeChange::Expand(_) if disk.max_shares() > Some(1) => {
            "The disk is shared, so it can grow only while it is detached."
        }
        VolumeChange::Expand(_) => "The disk can grow to this size only while it is detached.",
        VolumeChange::Modify(_) => "The disk can change to this class only while it is detached.",
        VolumeChange::Share(_) => "The disk's maxShares can change only while it is detached.",
    };
    let by_hand = Vec::from_iter(disk.records_kept_by_hand().map(|record| record.meta.name.as_str())).join(", ");
    let pods = Vec::from_iter(disk.pods.iter().map(|pod| pod.meta.name.as_str())).join(", ");
    let can_hold = disk.config.has_webhook && disk.config.sidecars.attacher && !disk.is_multi_node();
    let next = match disk.held_until() {
        _ if !by_hand.is_empty() => format!("Delete AzVolumeAttachment {by_hand}, which was made by hand."),
        Some(until) => {
            format!("That is under way, and its next pod is held until then, or until {until} at the latest.")
        }
        None if pods.is_empty() => "That happens once nothing uses it.".into(),
        None if can_hold => format!(
            "Restart pod {pods}, as with kubectl rollout restart. Its successor is then held for up to {} s, while the disk is \
             detached and changed.",
            LONGEST_HOLD.as_secs()
        ),
        None => format!("Stop pod {pods}, by scaling its workload to 0, until the change is made."),
    };
    Blocked::new(Reason::NeedsDetach, format!("{cause} {next}"))
}

/// Stores the hold, and says on the claim when one has run out.
pub(super) fn store_hold(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, status: &mut AzVolumeStatus) {
    status.hold = disk.hold();
    match disk.held_until() {
        Some(until) => out.requeue_at(until),
        None if status.hold.is_some() => {
            let message = "The change to the disk has not been made, and its next pod goes on without it.";
            out.emit_on_owner(disk, Event::normal("HoldEnded", message));
        }
        None => {}
    }
}

fn is_running(attempt: &Attempt) -> bool {
    attempt.phase == AttemptPhase::Running
}
