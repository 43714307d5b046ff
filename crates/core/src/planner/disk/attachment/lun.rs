//! Keeps the LUN of a disk that is detached from under a mount.
//!
//! That protects the node as a fence does. An entry in its AzDriverNode keeps the LUN from other disks, which the stale
//! mount could write to, and has the node's planner taint the node until its plugin reports it clean.

use diskmoor_api::{FencedDisk, VmRef, keys};

use crate::{
    objects::AzAttachment,
    plan::Edit,
    planner::{
        builder::{Flow, Stop},
        disk::{disk_plan::DiskPlan, rules::DiskFacts},
        new_objects,
    },
    safeguard::Safeguard,
};

/// Passes once the LUN is reserved for any mount that the plugin has reported only since the detach began. A node
/// that could not be asked to release the disk can mount it until the moment at which the detach is stored.
pub(super) fn reserve_for_late_report(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, record: &AzAttachment) -> Flow {
    let is_due = record.detach_has_begun() && !record.is_cut_off() && disk.is_staged(&record.node);
    if is_due { reserve(disk, out, record, record.status.vm.as_ref()) } else { Ok(()) }
}

/// Passes once the node's AzDriverNode lists the disk, if its detach overrides a use.
pub(super) fn reserve(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, record: &AzAttachment, vm: Option<&VmRef>) -> Flow {
    let name = &record.node;
    let (node, driver_node) = (disk.nodes.get(name), disk.driver_node_of(name));
    let mut list = driver_node.map(|driver_node| driver_node.fenced.clone()).unwrap_or_default();
    let has_device = record.effective_role().is_some() || disk.is_writing(record) || disk.is_staged(name);
    let overrides_use =
        has_device && (disk.is_required_on(name) || disk.is_staged(name)) && !disk.has_released_record(record);
    // A fence has made its own entry. With another driver's plugin, nobody would ever report the node clean.
    let needed = disk.has_roles()
        && Safeguard::ReservedLun.stands()
        && record.status.fence.is_none()
        && overrides_use
        && disk.former_vm(record).is_none()
        && (node.is_some() || disk.is_staged(name));
    if !needed || list.iter().any(|entry| entry.uid == record.meta.uid) {
        return Ok(());
    }
    list.push(FencedDisk {
        uid: record.meta.uid.to_string(),
        volume_id: record.handle.clone(),
        lun: lun_of(disk, record),
        boot_id: node.map(|node| node.boot_id.clone()).unwrap_or_default(),
        vm: vm.cloned(),
    });
    match driver_node {
        Some(driver_node) => out.edit(&driver_node.meta, Edit::FencedDisks(list)),
        // A namespace that is being deleted takes no new object, and goes only once this record has.
        None if disk.round.create_refusal.is_some() && record.meta.deleting => return Ok(()),
        None => out.create(new_objects::driver_node(name, list)),
    }
    out.check_no_create_refused().and(Err(Stop::AfterWrite))
}

/// The slot that the record gives, or for one whose attach we never confirmed, the slot that the cloud showed.
fn lun_of(disk: &DiskFacts<'_>, record: &AzAttachment) -> Option<u8> {
    if let Some(detail) = &record.status.detail {
        return detail.publish_context.get(keys::LUN)?.parse().ok();
    }
    let observed = disk.pending.observation.as_ref()?.vms.get(&record.node)?.as_ref().ok()?;
    Some(observed.vm.as_ref()?.data_disk(&disk.id)?.lun?.number())
}
