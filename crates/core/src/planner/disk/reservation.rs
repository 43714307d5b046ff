//! Arms the disk: says in each record what its node is to do about the persistent reservation, and in the AzVolume how
//! that stands.
//!
//! A replica registers a test key, the Primary removes it by preempt-and-abort and then reserves the disk, and the replica
//! reads the Primary's key. The commands themselves are in [`crate::reservation`], and the fence is in the node's planner.

use std::net::SocketAddr;

use diskmoor_api::{
    AzVolumeAttachmentStatus, FenceStep, ReservationAction as Action, ReservationReport, ReservationRequest,
    ReservationState, Role, VolumeReservation,
};
use diskmoor_types::NodeName;

use super::{
    disk_plan::DiskPlan,
    epochs,
    rules::{DesiredState, DiskFacts, REPLY_TIMEOUT, holder},
};
use crate::{
    objects::AzAttachment,
    planner::builder::Flow,
    reason::Blocked,
    safeguard::Safeguard,
    view::options::{self, FailoverMode},
};

/// The request for the record's next status, `next`.
pub(super) fn request_for(
    disk: &DiskFacts<'_>,
    record: &AzAttachment,
    next: &AzVolumeAttachmentStatus,
    desired: &DesiredState,
) -> Option<ReservationRequest> {
    if !disk.config.capabilities.reservations {
        return None;
    }
    // The plugin of a record that is no longer usable sends no command, and goes on reading to see whether it was preempted.
    let Some(role) = next.usable_as() else { return next.detail.as_ref().and(next.reservation.clone()) };
    let is_required = disk.fenced_by_reservation().next().is_some() && Safeguard::KeptReservation.stands();
    let is_wanted =
        disk.wants_reservation() && *desired != DesiredState::Detached && !must_release_for_primary(disk, record);
    match role {
        Role::Primary if is_required => Some(ReservationRequest::new(Action::Require, next.epoch.unwrap_or(0))),
        Role::Primary if is_wanted => Some(ReservationRequest::new(Action::Hold, next.epoch.unwrap_or(0))),
        Role::Replica if is_required || is_wanted => Some(preempt(disk, record).unwrap_or_else(|| observe(disk, next))),
        _ => may_be_held(disk).then(|| release(disk, record)),
    }
}

/// Whether the replica finds an earlier key that the Primary's node has no means to take over.
fn must_release_for_primary(disk: &DiskFacts<'_>, replica: &AzAttachment) -> bool {
    disk.usable_records(Role::Primary).filter(|primary| primary.node != replica.node).any(|primary| {
        disk.reservation_reply(primary).is_some_and(|reply| reply.state == ReservationState::Unsupported)
            && disk.reserved_epoch_seen_by(&replica.node).is_some_and(|epoch| epoch < primary.epoch())
    })
}

/// The request that a fence has for this replica, if one has.
fn preempt(disk: &DiskFacts<'_>, replica: &AzAttachment) -> Option<ReservationRequest> {
    disk.fenced_by_reservation().filter(|fenced| !fenced.is_cut_off()).find_map(|fenced| {
        let preemption = fenced.status.fence.as_ref()?.preemption.as_ref().filter(|it| it.node_name == replica.node)?;
        Some(ReservationRequest {
            victim: Some(fenced.epoch()),
            ..ReservationRequest::new(Action::Preempt, preemption.epoch)
        })
    })
}

fn observe(disk: &DiskFacts<'_>, next: &AzVolumeAttachmentStatus) -> ReservationRequest {
    let Some(primary) = disk.usable_records(Role::Primary).next() else {
        // While the role moves, a new request would only be replaced in a moment.
        let standing =
            next.reservation.clone().filter(|standing| matches!(standing.action, Action::Observe | Action::Preempt));
        return standing.unwrap_or_else(|| ReservationRequest::new(Action::Observe, epochs::latest(disk, &[])));
    };
    let is_fast = options::failover_mode(disk) == Ok(FailoverMode::Fast);
    let address = disk.nodes.get(&primary.node).and_then(|node| node.address).filter(|_| is_fast);
    let probe =
        address.zip(disk.config.failover.probe_port).map(|(ip, port)| SocketAddr::new(ip, port.get()).to_string());
    ReservationRequest { probe, ..ReservationRequest::new(Action::Observe, primary.epoch()) }
}

/// A reservation can be released, taken and released again in one epoch. So each request to release is named after the version
/// of the record that it was first written to, and an answer to an earlier one does not count.
fn release(disk: &DiskFacts<'_>, record: &AzAttachment) -> ReservationRequest {
    let new = ReservationRequest::new(Action::Release, releasable_epoch(disk, record));
    let standing = record.status.reservation.clone().filter(|it| (it.action, it.epoch) == (new.action, new.epoch));
    standing.unwrap_or_else(|| ReservationRequest { id: Some(record.meta.version.clone()), ..new })
}

/// The latest epoch whose key the record's node may clear. Another node's grant keeps its own, as every later grant does.
fn releasable_epoch(disk: &DiskFacts<'_>, record: &AzAttachment) -> i64 {
    let granted = disk.writers().filter(|writer| writer.uid != record.meta.uid).map(|writer| writer.epoch.unwrap_or(0));
    granted.min().map_or_else(|| epochs::latest(disk, &[]), |epoch| epoch - 1)
}

/// The requests that the plugins of the usable records have.
fn requests<'a>(disk: &'a DiskFacts<'_>) -> impl Iterator<Item = &'a ReservationRequest> {
    let usable = disk.records.iter().filter(|record| record.status.usable_as().is_some());
    usable.filter_map(|record| record.status.reservation.as_ref())
}

fn is_asked_to_hold(disk: &DiskFacts<'_>) -> bool {
    requests(disk).any(|request| matches!(request.action, Action::Hold | Action::Require | Action::Preempt))
}

/// Whether a release up to `epoch` leaves no key that a node could hold.
fn covers_all(disk: &DiskFacts<'_>, epoch: i64) -> bool {
    epoch >= epochs::latest(disk, &[]) || disk.primary_with_old_plugin().is_some()
}

/// Whether a key of ours may hold the reservation. A release that is under way shows that too, if the AzVolume has been removed.
fn may_be_held(disk: &DiskFacts<'_>) -> bool {
    let mut stored = disk.volumes.iter().filter_map(|volume| volume.status.as_ref()?.reservation.as_ref());
    let is_releasing = requests(disk).any(|it| it.action == Action::Release && covers_all(disk, it.epoch));
    is_asked_to_hold(disk) || stored.any(|reservation| reservation.may_be_held) || (is_releasing && !is_released(disk))
}

/// Whether a plugin has found the disk without a key of ours, at a time when no node could still be given one.
fn is_released(disk: &DiskFacts<'_>) -> bool {
    let shows_none = |reply: &ReservationReport| {
        reply.state != ReservationState::Failed && holder(reply).is_none_or(|key| key.epoch().is_none())
    };
    let mut replies = disk.records.iter().filter_map(|record| disk.reservation_reply(record));
    !is_asked_to_hold(disk)
        && replies.any(|it| it.action == Action::Release && covers_all(disk, it.epoch) && shows_none(it))
}

/// Passes once the record's detach can do the reservation no harm, and leaves none behind that could have been released.
pub(super) fn await_detachable(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, record: &AzAttachment) -> Flow {
    if record.force_detach || !disk.config.capabilities.reservations {
        return Ok(());
    }
    // The cloud does not say whether a reservation outlives its holder's attachment. So the VMs that it fences go first.
    let is_preempted = |it: &AzAttachment| it.fence_step() == Some(FenceStep::Preempted);
    let goes_first = |fenced: &&AzAttachment| match record.status.fence {
        Some(_) => is_preempted(fenced) && !is_preempted(record),
        None => record.effective_role().is_some(),
    };
    if let Some(fenced) = disk.fenced_by_reservation().find(goes_first).filter(|_| Safeguard::KeptReservation.stands())
    {
        return Err(Blocked::disk_busy(&fenced.node).into());
    }
    let is_last_chance = may_be_held(disk) && disk.writers().all(|writer| writer.uid == record.meta.uid);
    let has_answered = disk.reservation_reply(record).is_some_and(|reply| {
        (reply.action, reply.epoch) == (Action::Release, releasable_epoch(disk, record))
            && reply.state != ReservationState::Failed
    });
    match is_last_chance && can_release(disk, record) && !has_answered {
        true => await_plugin(disk, out, record, &record.node),
        false => Ok(()),
    }
}

/// Passes once the record's node can write to the disk, if its plugin knows no reservations.
pub(super) fn await_release_for_old_plugin(
    disk: &DiskFacts<'_>,
    out: &mut DiskPlan<'_>,
    record: &AzAttachment,
) -> Flow {
    if !disk.has_old_plugin(&record.node) || !may_be_held(disk) {
        return Ok(());
    }
    if let Some(fenced) = disk.fenced_by_reservation().next() {
        return Err(Blocked::disk_busy(&fenced.node).into());
    }
    let releaser = disk.usable_records(Role::Replica).find(|replica| can_release(disk, replica));
    releaser.map_or(Ok(()), |releaser| await_plugin(disk, out, record, &releaser.node))
}

fn can_release(disk: &DiskFacts<'_>, record: &AzAttachment) -> bool {
    record.status.usable_as().is_some()
        && disk.can_ask(&record.node)
        && !disk.has_old_plugin(&record.node)
        && disk.former_vm(record).is_none()
}

/// Makes the record wait for the plugin on `node`, for as long as a plugin has to answer.
fn await_plugin(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, record: &AzAttachment, node: &NodeName) -> Flow {
    if disk.has_waited_for_plugin(record) {
        return Ok(());
    }
    out.requeue_after(REPLY_TIMEOUT / 2);
    Err(Blocked::awaiting_plugin(node).into())
}

/// What the AzVolume should say. That is nothing for a disk that neither asks for failover nor may have a key of ours.
pub(super) fn status(disk: &DiskFacts<'_>) -> Option<VolumeReservation> {
    let mut status = VolumeReservation::default();
    status.may_be_held = may_be_held(disk) && !is_released(disk);
    let asks =
        options::failover(disk) == Ok(true) && disk.has_roles() && !disk.is_multi_node() && !disk.round.handing_back;
    match obstacle(disk, asks) {
        Some((reason, message)) => (status.reason, status.message) = (reason.into(), message),
        None => status.armed = true,
    }
    (asks || status.may_be_held).then_some(status)
}

/// Why the disk is not armed, as a reason and a message.
fn obstacle(disk: &DiskFacts<'_>, asks: bool) -> Option<(&'static str, String)> {
    let plain = |reason, message: &str| Some((reason, message.to_owned()));
    if !asks {
        return plain("Releasing", "A node that has the disk attached clears the reservation.");
    }
    if !disk.config.capabilities.reservations {
        return plain("NotOnThisCloud", "This cloud's disks have no persistent reservations.");
    }
    if let Some(old) = disk.primary_with_old_plugin() {
        return Some((
            "OldPlugin",
            format!("The plugin on node {} is too old for reservations; upgrade it.", old.node),
        ));
    }
    if !disk.wants_reservation() {
        return plain("NoReplica", "Only a shared disk with a replica can be armed; ask for one.");
    }
    let Some(primary) = disk.usable_records(Role::Primary).next() else {
        return plain("NoPrimary", "No node writes to the disk.");
    };
    if !disk.replicas_able_to_preempt(primary).is_empty() {
        return None;
    }
    let mut usable = std::iter::once(primary).chain(disk.usable_records(Role::Replica));
    if let Some(fault) = usable.find_map(|record| reported_obstacle(disk, record, primary)) {
        return Some(fault);
    }
    let staged = disk.disk_report(&primary.node).and_then(|report| report.staged_epoch);
    if staged.is_some_and(|epoch| epoch > 0 && epoch < primary.epoch()) {
        return plain("EarlierMount", "The disk's mount is older than its AzVolumeAttachment; restart the pod.");
    }
    match disk.usable_records(Role::Replica).any(|replica| disk.can_ask(&replica.node)) {
        true => plain(
            "Arming",
            "The Primary's node reserves the disk once it has staged it, and a replica then reads its key.",
        ),
        false => plain("NoReplica", "No replica is attached on a node that is Ready; see the claim's events."),
    }
}

/// The obstacle that the plugin of the record's node has met, if any.
fn reported_obstacle(
    disk: &DiskFacts<'_>,
    record: &AzAttachment,
    primary: &AzAttachment,
) -> Option<(&'static str, String)> {
    let (node, reply) = (&record.node, disk.reservation_reply(record)?);
    let cause = &reply.message[..reply.message.floor_char_boundary(300)];
    match (reply.state, holder(reply)) {
        (ReservationState::Unsupported, _) => {
            Some(("Unsupported", format!("On node {node} the disk lacks a command that the fence needs: {cause}.")))
        }
        (ReservationState::Failed, _) => Some((
            "CommandFailed",
            format!("On node {node} a reservation command has failed, and is tried again: {cause}."),
        )),
        (ReservationState::Found, Some(key)) if key.epoch().is_none() => Some((
            "ForeignKey",
            format!(
                "Another program holds the reservation with key {key}; have it release that, or turn failover off."
            ),
        )),
        (ReservationState::Found, Some(key)) if key.epoch() > Some(primary.epoch()) => Some((
            "LaterKey",
            format!("The key {key} is of a later epoch than the Primary's, so the disk refuses node {}.", primary.node),
        )),
        _ => None,
    }
}
