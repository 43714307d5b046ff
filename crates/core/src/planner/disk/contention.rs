//! Nodes that have a single-node disk attached, are not its Primary, and yet show a sign of using it.
//!
//! Mostly a pod is only waiting there: a kubelet lists a volume as in use before it is attached. But after a restore of
//! etcd such a node can have the disk mounted. Only its plugin can tell which, and until it has, nobody else may mount.

use diskmoor_api::{ReleaseOutcome, ReservationState, Role};
use diskmoor_types::{NodeName, Priority, VmId};

use super::{
    disk_plan::DiskPlan,
    epochs, observe,
    release::{self, PluginReply},
    rules::DiskFacts,
};
use crate::{
    objects::{AzAttachment, Kind},
    ops::Freshness,
    plan::Edit,
    planner::builder::{Flow, Stop},
    reason::Blocked,
    safeguard::Safeguard,
};

fn has_one_writer(disk: &DiskFacts<'_>) -> bool {
    disk.has_roles() && !disk.is_multi_node() && Safeguard::Contention.stands()
}

/// The Replicas, other than `record`, whose disk may still be attached.
fn other_replicas<'a>(disk: &DiskFacts<'a>, record: &AzAttachment) -> Vec<&'a AzAttachment> {
    let others = disk.objects.records.iter().map(AsRef::as_ref).filter(|other| other.node != record.node);
    others.filter(|other| has_one_writer(disk) && other.effective_role() == Some(Role::Replica)).collect()
}

/// Whether `replica`'s node may have the disk mounted. `None` while its plugin has time to answer.
fn may_have_mount(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, replica: &AzAttachment) -> Option<bool> {
    let (node, epoch) = (&replica.node, epochs::latest(disk, &out.grants));
    if !disk.shows_use(node) || (disk.has_released(node, epoch) && disk.former_vm(replica).is_none()) {
        return Some(false);
    }
    if !disk.can_ask(node) || disk.former_vm(replica).is_some() {
        return Some(true);
    }
    match release::ask_about(disk, out, replica, epoch) {
        _ if disk.is_staged(node) => Some(true),
        PluginReply::Awaited => None,
        PluginReply::Overdue => Some(true),
        PluginReply::Given(_) => Some(disk.refusal_of(node).is_some()),
    }
}

/// Passes if no Replica's node may have the disk mounted, so that `record` can become Primary.
pub(super) fn check_replicas_unused(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, record: &AzAttachment) -> Flow {
    for replica in other_replicas(disk, record) {
        match may_have_mount(disk, out, replica) {
            Some(false) => {}
            Some(true) => return Err(blocked_by(disk, &replica.node).into()),
            None => return Err(Blocked::awaiting_plugin(&replica.node).into()),
        }
    }
    Ok(())
}

/// Passes if no Replica's node may have the disk mounted, on a current answer from every plugin that can be asked: what a
/// restored etcd says of a node is old too. A replica of ours whose plugin stays silent is detached.
pub(super) fn ask_all_replicas(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, record: &AzAttachment) -> Flow {
    let mut outcome = check_replicas_unused(disk, out, record);
    // A key that has turned the Primary away may be a writer's. Then a replica that cannot be asked counts as silent.
    let found = disk.reservation_report(&record.node).filter(|report| report.state == ReservationState::Found);
    let has_unknown_holder = found.is_some() && disk.reserved_epoch_seen_by(&record.node) >= Some(record.epoch());
    for replica in other_replicas(disk, record) {
        let (node, epoch) = (&replica.node, epochs::latest(disk, &out.grants));
        let can_ask = disk.can_ask(node) && disk.former_vm(replica).is_none();
        if !can_ask && !has_unknown_holder {
            continue;
        }
        let reply = if can_ask { release::ask_about(disk, out, replica, epoch) } else { PluginReply::Overdue };
        let blocked = match reply {
            PluginReply::Given(_) if disk.refusal_of(node).is_none() => continue,
            PluginReply::Given(_) => blocked_by(disk, node),
            PluginReply::Awaited if !disk.has_waited_for_plugin(record) => Blocked::awaiting_plugin(node),
            PluginReply::Awaited | PluginReply::Overdue => {
                if disk.is_spare(replica) {
                    out.edit(&replica.meta, Edit::Delete(Kind::AzAttachment));
                }
                Blocked::replica_silent(node)
            }
        };
        outcome = outcome.and(Err(blocked.into()));
    }
    outcome
}

/// The node, if any, that may have the disk mounted although `primary` is its Primary.
pub(super) fn contender<'a>(
    disk: &DiskFacts<'a>,
    out: &mut DiskPlan<'_>,
    primary: &AzAttachment,
) -> Flow<Option<&'a NodeName>> {
    let noted = primary.status.contended_by.as_deref();
    // A Primary that has released its epoch cannot mount, so a pod that only waits elsewhere need not be checked.
    let cannot_mount = disk.has_released_record(primary) && noted.is_none();
    for replica in other_replicas(disk, primary) {
        let node = &replica.node;
        if disk.has_lost_report(primary, node) {
            return Ok(Some(node));
        }
        if cannot_mount && !disk.is_staged(node) && disk.reporting_plugin(node).is_some() {
            continue;
        }
        if may_have_mount(disk, out, replica).unwrap_or(noted == Some(node)) {
            return Ok(Some(node));
        }
    }
    unrecorded_contender(disk, out, primary)
}

/// A node that shows a use and has no attached record contends once the cloud has shown that it holds the disk.
fn unrecorded_contender<'a>(
    disk: &DiskFacts<'a>,
    out: &mut DiskPlan<'_>,
    primary: &AzAttachment,
) -> Flow<Option<&'a NodeName>> {
    // A holder that no record names may be the VM of a node for which the cloud finds none.
    let is_unrecorded_vm = |vm: &VmId| disk.records.iter().all(|record| record.vm().as_ref() != Some(vm));
    for node in unconfirmed_users(disk, primary) {
        let noted = primary.status.contended_by.as_deref() == Some(node);
        let is_unrecorded = disk.record_on(node).is_none_or(|record| record.status.vm.is_none());
        if noted || (is_unrecorded && disk.suspects_drift_on(node)) {
            match observe::on_node(disk, out, node, Freshness::Recent, Priority::Primary) {
                Ok(seen) if seen.is_held() && seen.vm_id != primary.vm().as_ref() => return Ok(Some(node)),
                Ok(seen) if noted && seen.vm_id.is_none() && seen.holders().iter().any(is_unrecorded_vm) => {
                    return Ok(Some(node));
                }
                Err(Stop::Blocked(_)) if noted => return Ok(Some(node)),
                Err(deferred) if noted => return Err(deferred),
                _ => {}
            }
        }
    }
    Ok(None)
}

/// The nodes, other than `record`'s, that show a use of the disk and have no record with a role to account for it. Only the
/// cloud can tell whether such a node has the disk.
pub(super) fn unconfirmed_users<'a>(disk: &DiskFacts<'a>, record: &AzAttachment) -> Vec<&'a NodeName> {
    let is_unconfirmed = |node: &NodeName| {
        disk.record_on(node).is_none_or(|other| other.effective_role().is_none() && !other.is_cut_off())
    };
    let others = disk.objects.reporting_nodes().filter(|node| **node != record.node && has_one_writer(disk));
    others.filter(|node| (disk.shows_use(node) || disk.has_lost_report(record, node)) && is_unconfirmed(node)).collect()
}

/// Another node whose plugin reports a mount of `epoch` or a later one. A grant that a restore of etcd has brought back was
/// checked before that mount, so its record has to begin as a contended Primary. A record that a VolumeAttachment already
/// calls attached has its grant unchecked, so for it a mount of any epoch counts.
pub(super) fn later_mount(disk: &DiskFacts<'_>, record: &AzAttachment, epoch: Option<i64>) -> Option<String> {
    let epoch = if disk.is_writing(record) { Some(0) } else { epoch };
    let staged = |node: &NodeName| disk.disk_report(node).and_then(|report| report.staged_epoch);
    let mut others = disk.reporting_nodes().filter(|node| **node != record.node && has_one_writer(disk));
    others.find(|node| epoch.is_some() && staged(node) >= epoch).map(ToString::to_string)
}

/// The wait of a record that `node` contends with.
pub(super) fn blocked_by(disk: &DiskFacts<'_>, node: &NodeName) -> Blocked {
    let sign = match disk.last_reply(node).filter(|reply| reply.outcome == ReleaseOutcome::Held) {
        Some(_) => "its plugin finds the device open",
        None if disk.is_staged(node) => "its plugin reports it staged",
        None if !disk.is_in_use(node) => "its plugin reported it staged, and has not said that it is unmounted",
        None => "it lists it in status.volumesInUse, and its plugin has not said that it is unmounted",
    };
    Blocked::contended(node, sign)
}
