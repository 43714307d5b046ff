//! Grows and modifies a disk, between its attaches and detaches. Each attempt is stored in the AzVolume.

use std::time::Duration;

use diskmoor_api::{Attempt, AttemptPhase, AzVolumeStatus, VolumeDetail};
use diskmoor_types::{CloudError, Code, ErrorKind, Expansion};

use super::{disk_plan::DiskPlan, rules::DiskFacts};
use crate::{
    backoff,
    objects::{AzVolume, RecordOrigin},
    ops::{self, DiskOutput, DiskResult, OpState, VolumeChange},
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
    (draft.status.resize, draft.status.modify) = (kept.resize, kept.modify);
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
    if expands && attached && disk.config.capabilities.expansion == Expansion::Offline {
        let error =
            CloudError::new(ErrorKind::Final, Code::FailedPrecondition, "the driver grows volumes only offline");
        (attempt.phase, attempt.error, attempt.needs_detach) =
            (AttemptPhase::Refused, Some(retry::stored_error(&error)), true);
        return Err(blocked_by_failure(disk, change.attempt_field(&mut draft.status).insert(attempt)).into());
    }
    let interrupted = last.is_some_and(is_running);
    let due = attempt.retry.as_ref().map(|retry| retry.not_before.0).filter(|due| disk.now.is_before(*due));
    if let Some(due) = due.filter(|_| !interrupted && (attached || !attempt.needs_detach)) {
        out.requeue_at(due);
        return Err(blocked_by_failure(disk, &attempt).into());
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
    (attempt.phase, attempt.needs_detach) = (AttemptPhase::Running, attempt.needs_detach && attached);
    *change.attempt_field(&mut draft.status) = Some(attempt);
    draft.start_change(disk.spelled_handle(), change, secret.cloned());
    out.starts_change = true;
    Ok(())
}

/// Whether any node may have the disk. Without an attach step there are no records, and a pod is the only sign of use.
fn is_attached(disk: &DiskFacts<'_>) -> bool {
    !disk.records.is_empty() || (!disk.config.capabilities.attach && !disk.pods.is_empty())
}

/// The wait for whatever goes before a new change: a fence, the disk's deletion, or for an expansion, a snapshot.
fn goes_first(disk: &DiskFacts<'_>, volume: &AzVolume, expands: bool) -> Option<Blocked> {
    let fenced = disk.records.iter().find(|record| record.status.fence.is_some() && !record.is_cut_off());
    let deleted = volume.state().deletion_has_begun().then(Blocked::disk_changing);
    fenced.map(|record| Blocked::disk_busy(&record.node)).or(deleted).or(disk.blocked_by_snapshot().filter(|_| expands))
}

fn store_result(disk: &DiskFacts<'_>, draft: &mut VolumeDraft<'_>, result: &DiskResult) {
    let status = &mut draft.status;
    let Some(attempt) = status.resize.iter_mut().chain(&mut status.modify).find(|it| is_running(it)) else { return };
    match result {
        Ok(output) => {
            *attempt = Attempt::new(attempt.target.clone());
            attempt.phase = AttemptPhase::Done;
            match output {
                DiskOutput::Resized(resized) => {
                    let detail = status.detail.get_or_insert_with(VolumeDetail::default);
                    (detail.capacity_bytes, detail.node_expansion_required) = (resized.bytes, resized.node_expansion);
                }
                DiskOutput::Modified(modified) if modified.migrating => {
                    status.migration.get_or_insert_default();
                }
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

/// Whether one of `changes` can be made only once the disk is detached everywhere.
pub(super) fn needs_detach(disk: &DiskFacts<'_>, changes: &[VolumeChange]) -> bool {
    changes.iter().filter_map(|change| change.attempt(&disk.volumes)).any(|attempt| attempt.needs_detach)
}

/// Why an attempt that has failed is not through yet, and what to do about it.
pub(super) fn blocked_by_failure(disk: &DiskFacts<'_>, attempt: &Attempt) -> Blocked {
    let cause = attempt.error.as_ref().map_or("", |error| error.message.trim_end_matches('.'));
    if !attempt.needs_detach {
        let next = match ops::is_infeasible(attempt) {
            true => "Ask for something else, or remove the cause: it is tried again every 5 minutes",
            false => "It is tried again",
        };
        return Blocked::new(Reason::ChangeFailed, format!("The disk was not changed: {cause}. {next}."));
    }
    let pods: Vec<&str> = disk.pods.iter().map(|pod| pod.meta.name.as_str()).collect();
    let by_hand = disk.records.iter().filter(|it| it.origin == RecordOrigin::External && it.is_staying());
    let by_hand = by_hand.filter(|it| !disk.is_required_on(&it.node) && !disk.is_released(it));
    let by_hand: Vec<&str> = by_hand.map(|record| record.meta.name.as_str()).collect();
    let mut steps = Vec::new();
    if !pods.is_empty() {
        steps.push(format!(
            "Stop pod {}, by scaling its workload to 0, until the change is made: a restart is not enough.",
            pods.join(", ")
        ));
    }
    if !by_hand.is_empty() {
        steps.push(format!("Delete AzVolumeAttachment {}.", by_hand.join(", ")));
    }
    if disk.records.iter().any(|record| record.origin == RecordOrigin::Replica) {
        steps.push("The replicas are released once no pod uses the disk, and come back with the pod.".into());
    }
    let message = format!("The disk can be changed only while it is detached ({cause}). {}", steps.join(" "));
    Blocked::new(Reason::NeedsDetach, message.trim_end())
}

fn is_running(attempt: &Attempt) -> bool {
    attempt.phase == AttemptPhase::Running
}
