//! Attachments that the cloud has and nothing wants. Each is detached through a record of its own.

use std::collections::BTreeSet;

use diskmoor_api::{ReleaseOutcome, keys};
use diskmoor_types::{AttachModel, NodeName, Priority};

use super::{
    disk_plan::DiskPlan,
    epochs, observe,
    release::{self, PluginReply},
    rules::DiskFacts,
};
use crate::{
    names,
    objects::Kind,
    ops::{self, Freshness},
    plan::{Event, MetadataPatch},
    planner::{builder::Scope, new_objects},
    reason::Blocked,
    safeguard::Safeguard,
};

pub(super) fn clear(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>) {
    // A disk that nothing in the cluster names is not ours.
    if !disk.is_ours() || disk.config.capabilities.attach_model == AttachModel::PublishOnly {
        return;
    }
    let suspected = Vec::from_iter(disk.pending.suspected_drift.iter().filter(|node| disk.is_unwanted_on(node)));
    let mut dangling: BTreeSet<&NodeName> = BTreeSet::new();
    for node in &suspected {
        // A data disk that is listed but not attached still takes a slot, and can fail the VM's updates.
        let seen = observe::on_node(disk, out, node, Freshness::Settled, Priority::Background);
        if seen.is_ok_and(|seen| seen.vm.is_some_and(|vm| vm.data_disk(&disk.id).is_some())) {
            dangling.insert(node);
        }
    }
    let holders = disk.observed_disk().into_iter().flat_map(|found| &found.attached_to);
    dangling.extend(holders.filter_map(|holder| disk.node_of(holder)));
    for node in dangling {
        if disk.is_unwanted_on(node) && disk.may_clean_up_again(node) && is_known_closed(disk, out, node) {
            start_cleanup(disk, out, node);
        }
    }
    for node in suspected {
        if let Some(Blocked { reason, message }) = disk.blocked_by_open_device(node) {
            out.emit_on_node(node, Event::warning(reason.name(), format!("Disk {}: {message}", disk.id)));
        }
    }
}

/// Whether the node's plugin has found nothing that has the disk open, or there is no plugin to ask.
fn is_known_closed(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, node: &NodeName) -> bool {
    if !disk.has_plugin(node) || !Safeguard::OpenDevice.stands() {
        return true;
    }
    // A recent read of the VM can be older than the attach.
    let Ok(seen) = observe::on_node(disk, out, node, Freshness::Settled, Priority::Background) else { return false };
    let is_closed = match seen.vm.map(|vm| vm.data_disk(&disk.id).zip(seen.disk)) {
        // The node is Ready, so its VM runs whatever the cloud says, and the plugin cannot be told where to look.
        None => false,
        // Without a data disk the node has no device, and a disk that does not exist cannot be open.
        Some(None) => true,
        Some(Some((data_disk, found))) => {
            let epoch = epochs::latest(disk, &out.grants);
            let reply = release::ask(disk, out, node, epoch, ops::publish_context(found, data_disk.lun));
            matches!(reply, PluginReply::Given(reply) if reply.outcome == ReleaseOutcome::Released)
        }
    };
    if !is_closed {
        out.keep_suspecting(node);
    }
    is_closed
}

/// Takes the next step towards a record that detaches the disk from `node`.
pub(super) fn start_cleanup(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, node: &NodeName) {
    if out.create_volume(disk) || out.require_fresh(Scope::NodeAndAllRecords(node)).is_err() {
        return;
    }
    match disk.record_on(node) {
        Some(idle) => {
            let request = [(keys::DETACH_REQUEST.into(), names::CLEANUP_REQUESTER.into())].into();
            out.patch(Kind::AzAttachment, &idle.meta, MetadataPatch::annotating(request));
        }
        None => out.create(new_objects::cleanup_record(&disk.config.driver, &disk.id, disk.spelled_handle(), node)),
    }
}
