//! Releases the replicas that have to go, whatever the Primary is doing.

use std::time::Duration;

use diskmoor_api::Role;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::replica_set::{ReplicaSet, records_where};
use crate::{
    objects::AzAttachment,
    planner::disk::{
        change,
        disk_plan::DiskPlan,
        rules::{DesiredState, DiskFacts},
    },
    reason::Reason,
};

/// How long replicas stay while the disk has no Primary.
const IDLE: Duration = Duration::from_secs(300);
/// How long a disk that has to be detached for a change must be idle first. A pod that is only moving takes less.
const STOPPED: Duration = Duration::from_secs(5);
/// How long a node is passed over after a replica has failed there.
const AFTER_FAILURE: Duration = Duration::from_secs(600);
/// The same after an eviction, which is long enough for the Primary to take the slot.
const AFTER_EVICTION: Duration = Duration::from_secs(30);
/// The failed attaches after which a replica is placed elsewhere.
const ATTEMPTS: u32 = 3;

/// `awaited` is whether some record wants to be Primary, and `may_place` whether the disk may have replicas at all.
pub(super) fn shed(
    disk: &DiskFacts<'_>,
    out: &mut DiskPlan<'_>,
    set: &mut ReplicaSet<'_>,
    awaited: bool,
    may_place: bool,
) {
    // Until the Primary has let go, its node may yet fail and need them.
    let is_held =
        disk.held_until().is_some() && disk.records.iter().all(|it| it.effective_role() != Some(Role::Primary));
    if has_been_idle(disk, out, set, awaited) || is_held || (set.status.wanted == 0 && !disk.keeps_warm) || !may_place {
        return set.release(out, |_| true);
    }
    let is_evicted =
        |it: &AzAttachment| disk.node_infos.get(&it.node).is_some_and(|info| info.evicted.contains(&it.meta.uid));
    for record in set.kept.clone().into_iter().filter(|record| is_evicted(record) || has_failed(record)) {
        let avoidance = if has_failed(record) { AFTER_FAILURE } else { AFTER_EVICTION };
        set.status.avoided.insert(record.node.to_string(), disk.now.stamp_after(avoidance));
        if is_evicted(record) {
            let message = format!("The replica on node {} is released, because a Primary needs its slot.", record.node);
            out.warn_owner(disk, "ReplicaEvicted", message);
        }
        set.release(out, |other| other.node == record.node);
    }
    set.release(out, |record| !disk.node_infos.contains_key(&record.node));
    free_shares(disk, out, set, awaited);
}

/// Keeps the deadline of a disk that has no Primary, and says whether it has passed.
fn has_been_idle(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, set: &mut ReplicaSet<'_>, awaited: bool) -> bool {
    let in_use = awaited
        || disk.requesting_nodes().next().is_some()
        || disk.records.iter().any(|record| record.effective_role() == Some(Role::Primary));
    let deadline = set.status.idle_deadline.take().unwrap_or_else(|| disk.now.stamp_after(IDLE));
    set.status.idle_deadline = (!in_use && !set.kept.is_empty()).then_some(deadline);
    let Some(Time(deadline)) = set.status.idle_deadline else { return false };
    let stopped = disk.pods.is_empty() && disk.records.iter().all(|record| record.status.fence.is_none());
    let early = if stopped && change::needs_detach(disk, &out.changes) { IDLE - STOPPED } else { Duration::ZERO };
    let deadline = deadline.saturating_sub(early).unwrap_or(deadline);
    if disk.now.is_before(deadline) {
        out.requeue_at(deadline);
    }
    !disk.now.is_before(deadline)
}

/// Releases the replicas whose shares the disk's other records need.
fn free_shares(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, set: &mut ReplicaSet<'_>, awaited: bool) {
    let others = records_where(disk, |record, desired| {
        !matches!(desired, DesiredState::Idle | DesiredState::Detached) && record.is_staying() && !disk.is_spare(record)
    });
    // A Primary on its way counts even before it has a record.
    let taken = others.len().max(usize::from(awaited));
    let room = set.status.max_shares.map_or(usize::MAX, |shares| (shares as usize).saturating_sub(taken));
    let usable = |record: &AzAttachment| {
        disk.node_infos.get(&record.node).is_some_and(|it| it.scheduling.ready && !it.scheduling.cordoned)
    };
    let was_primary =
        |record: &AzAttachment| record.status.detail.as_ref().is_some_and(|it| it.previous_role.is_some());
    set.kept
        .sort_by_key(|record| (record.effective_role().is_none(), !usable(record), was_primary(record), &record.node));
    for record in set.kept.iter().skip(room) {
        let message = format!("The replica on node {} is released, because its share is needed.", record.node);
        out.warn_owner(disk, "ReplicaEvicted", message);
    }
    set.release_beyond(out, room);
}

fn has_failed(record: &AzAttachment) -> bool {
    matches!(record.blocked_reason(), Some(Reason::VmNotFound | Reason::VmReplaced | Reason::DuplicateNode))
        || record.status.retry.as_ref().is_some_and(|retry| retry.failures >= ATTEMPTS)
}
