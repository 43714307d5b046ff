//! The right to write: who may take it, and when it is taken back.
//!
//! It is one field of the AzVolume, written by compare-and-swap. A grant names one generation of one record, and
//! a record becomes Primary only by a compare-and-swap of that generation. So once a later generation has been
//! seen not to be Primary, the grant is dead for every controller, however stale its cache, and can be removed.

use std::{cmp::Ordering, sync::Arc, time::Duration};

use diskmoor_api::{Role, State, Writer};
use diskmoor_types::{NodeName, Priority};

use super::{
    contention, dangling,
    disk_plan::DiskPlan,
    epochs,
    observe::{self, NodeObservation},
    reservation,
    rules::{DesiredState, DiskFacts},
};
use crate::{
    backoff,
    objects::{AzAttachment, RecordOrigin},
    ops::Freshness,
    planner::builder::{Flow, Scope, Stop},
    reason::{Blocked, Reason},
    safeguard::Safeguard,
};

/// Passes once the grant is stored. The caller has checked the disk's holders, where that is needed.
pub(super) fn take_right_to_write(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, record: &AzAttachment) -> Flow {
    if disk.holds_right_to_write(record) {
        return Ok(());
    }
    disk.volume_for_grants()?;
    check_other_writers(disk, out, record)?;
    // A Primary may have a mount of its epoch, so a grant that only catches up with it keeps that.
    let is_primary = record.effective_role() == Some(Role::Primary);
    if !disk.is_writing(record) {
        reservation::await_release_for_old_plugin(disk, out, record)?;
    }
    let epoch = if is_primary { record.status.epoch } else { Some(epochs::next(disk, &out.grants)) };
    out.grants.push(Writer {
        node_name: record.node.to_string(),
        attachment: record.meta.name.clone(),
        uid: record.meta.uid.to_string(),
        // A Primary that waits to be demoted will be in this generation, which has to end its grant.
        generation: record.meta.generation - i64::from(record.role == Role::Replica),
        epoch,
    });
    Err(Stop::AfterWrite)
}

/// Passes if nothing in Kubernetes shows another node writing to a single-node disk.
pub(super) fn check_other_writers(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, record: &AzAttachment) -> Flow {
    if disk.is_multi_node() || !Safeguard::SoleWriter.stands() {
        return Ok(());
    }
    let mut rivals = Vec::from_iter(disk.writers().chain(&out.grants).map(|writer| writer.node_name.as_str()));
    let is_new = !disk.is_adopted_as_writer(record);
    if is_new {
        let primaries = disk.records.iter().filter(|other| other.effective_role() == Some(Role::Primary));
        rivals.extend(primaries.map(|other| other.node.as_str()));
        rivals.extend(disk.volume_attachments.iter().filter(|va| va.attached).map(|va| va.node.as_str()));
        // Without roles, a node can use whatever may be attached to it.
        let exposed = disk.records.iter().filter(|other| other.status.vm.is_some() && !other.is_cut_off());
        rivals.extend(exposed.filter(|_| !disk.has_roles()).map(|other| other.node.as_str()));
        check_no_unknown_use(disk, record)?;
    }
    let Some(rival) = rivals.into_iter().find(|node| *node != record.node) else {
        let is_due = is_new && !disk.holds_right_to_write(record);
        return if is_due { contention::check_replicas_unused(disk, out, record) } else { Ok(()) };
    };
    let rival_node = NodeName::from(rival);
    let rival = rival_node.as_str();
    // A grant whose record has gone, as after a handback, ends as soon as the cloud shows the disk elsewhere.
    if disk.record_on(rival).is_none() && !disk.is_requested_on(rival) && !disk.attaches_by_publish() {
        match observe::on_node(disk, out, &rival_node, Freshness::Settled, Priority::Primary) {
            Ok(seen) if is_held_only_elsewhere(disk, seen, &rival_node) => return Err(Blocked::disk_busy(rival).into()),
            Err(Stop::AfterCloudRead) => return Err(Stop::AfterCloudRead),
            _ => {}
        }
    }
    let going = disk.record_on(rival).is_some_and(|other| {
        let is_leaving = match disk.desired_state(other) {
            DesiredState::Detached | DesiredState::Demoted(_) | DesiredState::Attached(Role::Replica) => true,
            DesiredState::Blocked(_, blocked) => blocked.reason == Reason::AwaitingPlugin,
            DesiredState::Idle | DesiredState::Attached(Role::Primary) => false,
        };
        is_leaving && other.status.error.is_none()
    });
    Err(if going { Blocked::disk_busy(rival) } else { Blocked::other_primary(rival) }.into())
}

/// Passes if no other node has an attachment of which we cannot tell how it is used.
fn check_no_unknown_use(disk: &DiskFacts<'_>, record: &AzAttachment) -> Flow {
    let others = || disk.records.iter().filter(|other| other.node != record.node);
    if let Some(other) = others().find(|other| disk.may_still_write(other)) {
        return Err(Blocked::still_mounted(&other.node).into());
    }
    // Nothing is known of how an attachment that we never confirmed was used, so it has to be gone.
    let is_unconfirmed = |other: &&Arc<AzAttachment>| {
        let leaving = other.origin == RecordOrigin::Cleanup || other.detach_has_begun();
        leaving && other.status.detail.is_none() && !other.is_cut_off()
    };
    let Some(other) = others().find(is_unconfirmed) else { return Ok(()) };
    Err(Stop::Blocked(match (other.origin, &other.status.error) {
        (_, Some(_)) => Blocked::held_by_failing_detach(&other.node, &other.meta.name),
        (RecordOrigin::Cleanup, None) => Blocked::clearing(&other.node),
        (_, None) => Blocked::disk_busy(&other.node),
    }))
}

/// Passes if every other holder of a single-node disk is one whose role we control.
pub(super) fn check_holders(
    disk: &DiskFacts<'_>,
    out: &mut DiskPlan<'_>,
    record: &AzAttachment,
    seen: NodeObservation<'_>,
) -> Flow {
    if disk.is_multi_node() {
        return Ok(());
    }
    for holder in seen.holders().iter().filter(|holder| seen.vm_id != Some(holder)) {
        let node = disk.node_of(holder).filter(|node| **node != record.node);
        let Some(node) = node else { return Err(Blocked::held_outside(holder).into()) };
        if let Some(blocked) = disk.blocked_by_cleanup(node) {
            return Err(blocked.into());
        }
        let controlled = |other: &AzAttachment| other.effective_role().is_some() || other.vm().as_ref() == Some(holder);
        if !disk.record_on(node).is_some_and(controlled) {
            return Err(Blocked::held_by_node(node).into());
        }
        // After a restore of etcd, a record can still be attaching a disk that its node has long had mounted.
        let users = contention::unconfirmed_users(disk, record);
        if users.contains(&node) {
            return Err(contention::blocked_by(disk, node).into());
        }
        // The record can be a stale Node's, on the VM of a node whose mount has lost both its record and its grant.
        let has_lost_grant = |user: &&NodeName| disk.driver_node_of(user).is_some_and(|it| disk.has_lost_epoch_of(it));
        for user in users.into_iter().filter(has_lost_grant).filter(|_| !disk.can_ask(node)) {
            if observe::on_node(disk, out, user, Freshness::Recent, Priority::Primary)?.vm_id == Some(holder) {
                return Err(contention::blocked_by(disk, user).into());
            }
        }
    }
    Ok(())
}

/// Whether an existing grant stays.
pub(super) fn keeps_grant(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, writer: &Writer) -> bool {
    if out.grants.iter().any(|new| new.node_name == writer.node_name) {
        return false;
    }
    let Some(record) = disk.records.iter().find(|record| record.meta.uid == writer.uid) else {
        let is_harmless = is_harmless_orphan(disk, out, &NodeName::from(&writer.node_name));
        return !(is_harmless && out.require_fresh(Scope::Writer(writer)).is_ok());
    };
    if record.is_cut_off() {
        return false;
    }
    let may_write = record.effective_role() == Some(Role::Primary)
        || record.detach_has_begun()
        || disk.desired_state(record).wants_primary();
    match record.meta.generation.cmp(&writer.generation) {
        _ if may_write => true,
        Ordering::Equal => true,
        Ordering::Greater => false,
        // Either the cache is behind, or a restore of etcd has taken the record back to before the grant.
        Ordering::Less => out.require_fresh(Scope::Writer(writer)).is_err(),
    }
}

/// Whether a grant on `node` whose record has vanished, its finalizer removed by hand, protects nothing any more.
fn is_harmless_orphan(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, node: &NodeName) -> bool {
    let volume_is_going = disk.volumes.iter().all(|volume| volume.meta.deleting);
    match disk.record_on(node) {
        Some(successor) if successor.state() == Some(State::Detached) || disk.grant_of(successor).is_some() => true,
        Some(successor) => {
            disk.has_roles() && successor.status.usable_as() == Some(Role::Replica) && !disk.is_required_on(node)
        }
        // A namespace that is being deleted takes no new record, and goes only once the AzVolume has. Until the record can
        // be made again, the disk's holders and the node's signs of use are what keeps other writers out. A promotion need
        // not read the holders, so the grant stays for as long as another node may have the disk as a replica.
        None if disk.round.create_refusal.is_some() && volume_is_going && !disk.attaches_by_publish() => {
            !disk.records.iter().any(|other| other.has_begun())
        }
        None if disk.is_requested_on(node) => false,
        // Only an unpublish can show the disk gone, unless the Node has vanished too, and its id with it.
        None if disk.attaches_by_publish() => {
            if disk.is_unwanted_on(node) {
                dangling::start_cleanup(disk, out, node);
            }
            !disk.nodes.contains_key(node) && disk.deleted_attachment_on(node).is_none()
        }
        None => {
            out.requeue_after(backoff::after_waiting(Duration::MAX));
            observe::on_node(disk, out, node, Freshness::Settled, Priority::Primary)
                .is_ok_and(|seen| is_held_only_elsewhere(disk, seen, node))
        }
    }
}

/// Whether every holder of the disk is known to be another node than `node`. Another Node can name `node`'s own VM, so where
/// that VM is unknown, a holder counts only if it has a record or a plugin that would report a mount.
fn is_held_only_elsewhere(disk: &DiskFacts<'_>, seen: NodeObservation<'_>, node: &NodeName) -> bool {
    seen.holders().iter().all(|holder| {
        let Some(other) = disk.node_of(holder).filter(|other| *other != node) else { return false };
        let is_accounted_for = || disk.other_record_on(holder, node).is_some() || disk.can_ask(other);
        seen.vm_id.map_or_else(is_accounted_for, |own| own != holder)
    })
}
