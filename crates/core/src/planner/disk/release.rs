//! Asks a node's plugin to release the disk, and reads its answer.

use std::{fmt::Debug, time::Duration};

use diskmoor_api::{ReleaseOutcome, ReleaseReply, ReleaseRequest, Role};
use diskmoor_types::{Attributes, NodeName, Priority, VmId};

use super::{
    disk_plan::DiskPlan,
    epochs,
    observe::{self, NodeObservation},
    rules::{DiskFacts, REPLY_TIMEOUT},
};
use crate::{
    objects::AzAttachment,
    ops::{self, Freshness},
    plan::Edit,
    planner::builder::{Flow, Scope},
    reason::Blocked,
    safeguard::Safeguard,
};

/// How long an answer describes the device. After that the plugin is asked again.
const REPLY_LIFE: Duration = Duration::from_secs(30);
/// Requests this old are dropped whenever the node gets a new one.
const REQUEST_LIFE: Duration = Duration::from_secs(300);

/// How a request to a node's plugin stands.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum PluginReply<'a> {
    /// The plugin still has time to answer.
    Awaited,
    /// The plugin has not answered in time.
    Overdue,
    Given(&'a ReleaseReply),
}

/// Asks the node's plugin to release the disk up to `epoch`, unless such a request stands.
pub(super) fn ask<'a>(
    disk: &DiskFacts<'a>,
    out: &mut DiskPlan<'_>,
    node: &NodeName,
    epoch: i64,
    publish_context: Attributes,
) -> PluginReply<'a> {
    let Some(driver_node) = disk.reporting_plugin(node) else { return PluginReply::Overdue };
    let epoch = epoch.max(disk.disk_report(node).and_then(|report| report.staged_epoch).unwrap_or(0));
    // A refusal stands until the next answer replaces it, so that the wait does not change with each request.
    let refusal = disk.refusal_of(node).map(PluginReply::Given);

    let covers = |it: &&ReleaseRequest| it.epoch >= epoch && it.publish_context == publish_context;
    if let Some(request) = disk.release_request(node).filter(covers) {
        let age = disk.now.0.duration_since(request.time.0).unsigned_abs();
        match disk.last_reply(node).filter(|reply| reply.request_time == request.time) {
            Some(reply) if age < REPLY_LIFE => {
                out.requeue_after(REPLY_LIFE - age);
                return PluginReply::Given(reply);
            }
            Some(_) => {}
            None if age < REPLY_TIMEOUT => {
                out.requeue_after(REPLY_TIMEOUT - age);
                return refusal.unwrap_or(PluginReply::Awaited);
            }
            None => return refusal.unwrap_or(PluginReply::Overdue),
        }
    }

    // A request can end a mount, so it is not made on the cache alone.
    if out.require_fresh(Scope::Node(node)).is_ok() {
        let mut requests = driver_node.requests.clone();
        requests.retain(|other| other.volume_id != disk.id.as_str() && disk.now.since(other.time.0) < REQUEST_LIFE);
        let time = disk.now.micro_stamp_after(Duration::ZERO);
        requests.push(ReleaseRequest { volume_id: disk.id.to_string(), epoch, publish_context, time });
        out.edit(&driver_node.meta, Edit::ReleaseRequests(requests));
        out.requeue_after(REPLY_TIMEOUT);
    }
    refusal.unwrap_or(PluginReply::Awaited)
}

/// Asks the plugin of the record's node about the disk, at the record's slot.
pub(super) fn ask_about<'a>(
    disk: &DiskFacts<'a>,
    out: &mut DiskPlan<'_>,
    record: &AzAttachment,
    epoch: i64,
) -> PluginReply<'a> {
    ask(disk, out, &record.node, epoch, publish_context_of(record))
}

fn publish_context_of(record: &AzAttachment) -> Attributes {
    record.status.detail.as_ref().map(|detail| detail.publish_context.clone()).unwrap_or_default()
}

/// Passes if no other node on the record's VM may have the disk mounted. A mount that is left over there has no Primary whose
/// detach would have it released, so its plugin is asked here.
pub(super) fn await_other_user(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, record: &AzAttachment, vm: &VmId) -> Flow {
    for other in disk.users_on_unknown_vms(&record.node) {
        if observe::on_node(disk, out, other, Freshness::Recent, Priority::Primary)?.vm_id == Some(vm) {
            return Err(Blocked::same_vm(&record.node, other, vm).into());
        }
    }
    let Some(other) = disk.other_user_on(vm, &record.node) else { return Ok(()) };
    let may_write = disk.record_on(other).is_some_and(|own| disk.is_writing(own))
        || disk.volume_attachments_on(other).any(|attachment| attachment.attached);
    if !may_write && disk.is_staged(other) && disk.has_plugin(other) {
        ask(disk, out, other, 0, publish_context_of(record));
    }
    Err(Blocked::same_vm(&record.node, other, vm).into())
}

/// Whether a detach from the record's VM has failed halfway, and the plugin has released the disk. Such a detach has to be
/// finished before an attach can work. It may be anyone's, so only the plugin can say that nothing uses the disk.
pub(super) fn is_half_detached_and_released(
    disk: &DiskFacts<'_>,
    out: &mut DiskPlan<'_>,
    record: &AzAttachment,
    seen: NodeObservation<'_>,
) -> Flow<bool> {
    let data_disk = seen.vm.and_then(|vm| vm.data_disk(&disk.id)).filter(|data_disk| data_disk.leaving);
    let can_be_finished = disk.config.capabilities.reapply && disk.has_plugin(&record.node);
    let Some((data_disk, found)) = data_disk.zip(seen.disk).filter(|_| can_be_finished) else { return Ok(false) };
    seen.vm_id.map_or(Ok(()), |vm| await_other_user(disk, out, record, vm))?;
    // The attach goes on past a refusal, so the read that a new request needs is made first.
    out.require_fresh(Scope::Node(&record.node))?;
    // The record's own epoch is for the mount that follows the attach.
    let own = disk.grant_of(record).and_then(|grant| grant.epoch);
    let epoch = own.map_or_else(|| epochs::latest(disk, &out.grants), |own| own.saturating_sub(1));
    match ask(disk, out, &record.node, epoch, ops::publish_context(found, data_disk.lun)) {
        PluginReply::Given(reply) => Ok(reply.outcome == ReleaseOutcome::Released),
        PluginReply::Awaited if !disk.has_waited_for_plugin(record) => {
            Err(Blocked::awaiting_plugin(&record.node).into())
        }
        PluginReply::Awaited | PluginReply::Overdue => Ok(false),
    }
}

/// Gives the plugin its chance to unmount in order before the record's detach begins. Its word may also turn that
/// detach into a demotion. The rule passes without the word too, unless the plugin names a user that must not be cut off.
pub(super) fn await_release(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, record: &AzAttachment) -> Flow {
    let node = &record.node;
    let may_be_mounted =
        disk.is_staged(node) || (record.effective_role() == Some(Role::Primary) && disk.is_released(record));
    let overridden = record.force_detach || record.status.fence.is_some() || disk.former_vm(record).is_some();
    if !overridden && disk.has_roles() && disk.leaves_without_report(record) && disk.pod_on(node).is_some() {
        return Err(Blocked::plugin_silent(node).into());
    }
    if !may_be_mounted || overridden || !disk.has_plugin(node) || disk.has_released_record(record) {
        return Ok(());
    }
    match ask_about(disk, out, record, record.epoch()) {
        PluginReply::Awaited if !disk.has_waited_for_plugin(record) => Err(Blocked::awaiting_plugin(node).into()),
        PluginReply::Given(_) if !Safeguard::OpenDevice.stands() || disk.refusal_of(node).is_none() => Ok(()),
        // Something lingers on a staging mount that no pod has. It gets the same time as a silent plugin.
        PluginReply::Given(reply) if disk.is_staged(node) && reply.outcome == ReleaseOutcome::Held => {
            match REPLY_TIMEOUT.checked_sub(disk.now.since(reply.request_time.0)).filter(|left| !left.is_zero()) {
                Some(left) if !disk.has_waited_for_plugin(record) => {
                    out.requeue_after(left);
                    Err(Blocked::awaiting_plugin(node).into())
                }
                _ => Ok(()),
            }
        }
        PluginReply::Given(reply) => Err(Blocked::held_open(node, &reply.message).into()),
        // A kubelet that first saw its pod in direct mode does not list the mount, so only the plugin could tell of it.
        PluginReply::Awaited | PluginReply::Overdue if disk.pod_on(node).is_some() && !disk.is_in_use(node) => {
            Err(Blocked::plugin_silent(node).into())
        }
        PluginReply::Awaited | PluginReply::Overdue => Ok(()),
    }
}
