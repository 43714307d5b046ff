//! The AzVolume: making it, storing what the disk's other rules have decided, and letting it go.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use diskmoor_api::{AzVolumeStatus, Replicas, State, VolumeDetail, keys};

use super::{
    change,
    disk_plan::DiskPlan,
    epochs, grants, history, migration, observe, protection, reclaim, reservation,
    rules::{DesiredState, DiskFacts},
};
use crate::{
    names,
    objects::{AzAttachment, AzVolume, ClaimRef, Kind, VolumeState},
    plan::{Edit, MetadataPatch},
    planner::{
        builder::{Flow, Stop, blocked_or_done},
        volume_draft::{VolumeDraft, await_last_search},
    },
    reason::{Blocked, Reason},
};

/// How long an AzVolume that we made outlives its last use. Until then the disk counts as ours, so that an
/// attach which lands late is still cleared.
const GRACE: Duration = Duration::from_secs(600);
/// How often a disk is read while the cloud copies its data source to it.
const COPY_POLL: Duration = Duration::from_secs(30);

/// `replicas` is what the first AzVolume should say of the disk's replicas.
pub(super) fn plan_all(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, mut replicas: Option<Replicas>) {
    if disk.is_being_provisioned() {
        return;
    }
    let is_wanted =
        |record: &Arc<AzAttachment>| !matches!(disk.desired_state(record), DesiredState::Idle | DesiredState::Detached);
    let needed = disk.pv_pending_deletion().is_some()
        || disk.is_deletion_called()
        || !out.changes.is_empty()
        || migration::is_labelled(disk)
        || disk.records.iter().any(is_wanted);
    if needed {
        out.create_volume(disk);
    }
    for (index, volume) in disk.volumes.iter().enumerate() {
        if needed && !volume.meta.deleting {
            out.patch(
                Kind::AzVolume,
                &volume.meta,
                MetadataPatch::adding_finalizer(&volume.meta, keys::VOLUME_FINALIZER),
            );
        }
        if volume.borrowed && disk.is_ours() {
            out.patch(Kind::AzVolume, &volume.meta, MetadataPatch::dropping_annotation(names::BORROWED));
        }
        let mut draft = VolumeDraft::new(volume, &disk.pending.disk_ops, disk.config, disk.now);
        if let Ok(blocked) = decide(disk, out, &mut draft, index == 0, replicas.take()) {
            draft.store(out, blocked);
        }
    }
}

/// Fills in the draft, and gives what its Blocked condition should say. Only the `first` of a disk's AzVolumes takes grants
/// and operations.
fn decide(
    disk: &DiskFacts<'_>,
    out: &mut DiskPlan<'_>,
    draft: &mut VolumeDraft<'_>,
    first: bool,
    replicas: Option<Replicas>,
) -> Flow<Option<Blocked>> {
    let volume = draft.volume;
    let stored = draft.status.clone();
    let mut flow = Ok(());
    if first {
        flow = change::pursue_all(disk, out, draft);
    } else if !draft.is_op_running() {
        // A restore of etcd can bring back an older AzVolume. That one repeats whatever change is still wanted.
        (draft.status.resize, draft.status.modify, draft.status.share) = (None, None, None);
    }
    if first && !volume.meta.deleting && !volume.is_changing() && !out.starts_change {
        flow = reclaim::pursue(disk, out, draft).and(flow);
    }
    let mut blocked = blocked_or_done(flow)?;

    let status = &mut draft.status;
    status.writers.retain(|writer| grants::keeps_grant(disk, out, writer));
    if first {
        status.writers.extend(out.grants.iter().cloned());
        let epoch = status.epoch.max(epochs::of_preemptions(disk));
        status.epoch = out.grants.iter().map(|grant| grant.epoch).fold(epoch, Ord::max);
        if let Some(cleanups) = disk.updated_cleanups() {
            status.cleanups = cleanups;
        }
        status.late_detaches = disk.late_detaches();
    }
    status.late_detaches.retain(|_, until| disk.now.is_before(until.0));
    if let Some(until) = status.late_detaches.values().map(|until| until.0).min() {
        out.requeue_at(until);
    }
    status.replicas = replicas;
    if let Some(found) = disk.observed_disk().filter(|_| status.max_shares.is_some() && !volume.is_changing()) {
        status.max_shares = Some(found.max_shares);
    }
    // A change that was made while the disk was detached may have been to its shares.
    if let Some(replicas) = status.replicas.as_mut().filter(|_| volume.is_changing())
        && !disk.records.iter().any(|record| record.keeps_disk())
    {
        replicas.max_shares = None;
    }
    // A new AzVolume's first status waits for its first grant.
    let is_described = volume.status.is_some() || !status.writers.is_empty();
    status.reservation = reservation::status(disk).filter(|_| first && is_described);
    status.protection = protection::status(disk).filter(|_| first && is_described);
    if first {
        change::store_hold(disk, out, status);
        history::update(disk, &mut status.failovers);
    }
    status.content = disk.next_content(status);
    if volume.meta.deleting {
        blocked = release_deleted(disk, out, volume, status, first)?.or(blocked);
    }
    if status.copying {
        // The copy counts as running until a read of the disk shows it complete, or the disk gone.
        out.requeue_after(COPY_POLL);
        status.copying =
            !observe::disk_alone(disk, out).is_ok_and(|found| found.is_none_or(|found| found.copy_percent.is_none()));
    }
    if first {
        migration::report(disk, out, status);
    }
    if !volume.meta.deleting {
        delete_if_unused(disk, out, volume, status)?;
    }

    // A new AzVolume's first status waits for its first grant, which saves a write.
    let overdue = disk.records.iter().any(|record| record.state().is_some_and(|state| state != State::Detached));
    // The AzVolume's create has landed late, so no grant will come.
    let forgotten = volume.made_by_us && volume.status.is_none() && disk.records.is_empty();
    if *status != stored || overdue || forgotten || blocked.is_some() {
        describe(status, disk.spelled_handle());
    }
    // The claim is only for people to read, so it waits for a write that is made anyway.
    if *status != stored {
        status.claim = disk.claim().map(ClaimRef::key);
    }
    Ok(blocked)
}

/// Takes the finalizer off a deleted AzVolume, or gives what that waits for. `status` is the AzVolume's next status.
fn release_deleted(
    disk: &DiskFacts<'_>,
    out: &mut DiskPlan<'_>,
    volume: &AzVolume,
    status: &AzVolumeStatus,
    first: bool,
) -> Flow<Option<Blocked>> {
    let pinning = disk.records.iter().filter(|record| first && disk.pins_volume(record));
    let writers = volume.status.iter().chain([status]).flat_map(|status| &status.writers);
    let nodes =
        BTreeSet::from_iter(pinning.map(|record| record.node.as_str()).chain(writers.map(|it| it.node_name.as_str())));
    if !nodes.is_empty() {
        let message = format!(
            "The deletion waits for the attachments on {}. Stop the pods that use the disk, and delete its AzVolumeAttachments.",
            Vec::from_iter(nodes).join(", ")
        );
        return Ok(Some(Blocked::new(Reason::AttachmentsRemain, message)));
    }
    // The AzVolume is the only note of an unanswered request to create the disk.
    if let Some(until) = status.unsettled_until.as_ref().filter(|until| disk.now.is_before(until.0)) {
        out.requeue_at(until.0);
        return Ok(Some(Blocked::create_may_land(until.0)));
    }
    // It is the only note of an unanswered detach too, after which the disk must not return to that VM.
    if let Some((vm, until)) = status.late_detaches.iter().max_by_key(|(_, until)| until.0) {
        return Ok(Some(Blocked::deletion_awaits_detach(vm, until.0)));
    }
    if volume.is_changing() || out.starts_change {
        return Ok(None);
    }
    let is_wanted_again = volume.state() == VolumeState::Deleted && disk.is_asked_for_by_a_node();
    if !is_wanted_again && let Some(blocked) = blocked_or_done(await_last_search(out, volume, disk.round, disk.now))? {
        return Ok(Some(blocked));
    }
    out.remove_finalizer(Kind::AzVolume, &volume.meta, keys::VOLUME_FINALIZER);
    Err(Stop::AfterWrite)
}

/// Deletes an AzVolume of ours that nothing has named for [`GRACE`], and passes for any other.
fn delete_if_unused(
    disk: &DiskFacts<'_>,
    out: &mut DiskPlan<'_>,
    volume: &AzVolume,
    status: &mut AzVolumeStatus,
) -> Flow {
    let unused = !disk.names_disk() && status.writers.is_empty() && VolumeState::of(status) != VolumeState::Deleted;
    if !(unused && volume.made_by_us && out.changes.is_empty()) {
        status.unused_since = None;
        return Ok(());
    }
    let unused_for = disk.now.since(status.unused_since.get_or_insert_with(|| disk.now.stamp()).0);
    if unused_for < GRACE {
        out.requeue_after(GRACE - unused_for);
        return Ok(());
    }
    out.edit(&volume.meta, Edit::Delete(Kind::AzVolume));
    Err(Stop::AfterWrite)
}

/// Fills in the state and the handle, which every stored status has.
fn describe(status: &mut AzVolumeStatus, handle: &str) {
    if VolumeState::of(status) == VolumeState::Unset {
        status.state = VolumeState::Created.name().into();
    }
    let detail = status.detail.get_or_insert_with(VolumeDetail::default);
    if detail.volume_id.is_empty() {
        detail.volume_id = handle.into();
    }
}
