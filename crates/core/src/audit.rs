//! Compares what the cloud lists with the records. It only suspects drift: the planner settles each suspicion with
//! fresh reads.

use std::{collections::BTreeSet, fmt::Debug, time::Duration};

use diskmoor_api::{State, keys};
use diskmoor_types::{DiskId, NodeName, ProvisioningState, Vm, VmId};
use jiff::Timestamp;

use crate::{
    objects::{AzAttachment, AzVolume, Wait},
    plan::{Edit, Write},
    reason::Reason,
    view::VolumeObjects,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finding {
    /// The record and the cloud disagree, or the disk may be dangling.
    SuspectedDrift,
    /// The VM has a disk that nothing in the cluster names. It is reported and left alone.
    Foreign,
}

/// Compares one VM with the disk's record on `node`. `vm` is the VM at `id`, which is or was that of `node`, or `None`
/// if it does not exist.
pub fn examine(objects: &VolumeObjects, disk: &DiskId, node: &str, id: &VmId, vm: Option<&Vm>) -> Option<Finding> {
    if let Some(record) = live_record(objects, node) {
        return examine_record(record, disk, id, vm);
    }
    // A VolumeAttachment is about to get its record, and that work reads the cloud.
    vm?.data_disk(disk).filter(|_| objects.volume_attachments_on(node).next().is_none())?;
    Some(if objects.is_ours() { Finding::SuspectedDrift } else { Finding::Foreign })
}

/// As [`examine`], for a disk that has this [`live_record`] on the node. None of its other objects then matters.
pub fn examine_record(record: &AzAttachment, disk: &DiskId, id: &VmId, vm: Option<&Vm>) -> Option<Finding> {
    if record.vm().is_some_and(|stored| stored != *id) {
        return None;
    }
    // Records in other states are being worked on, and that work reads the cloud.
    let detail = record.status.detail.as_ref().filter(|_| record.state() == Some(State::Attached))?;
    let unique_id = record.status.vm.as_ref().and_then(|vm| vm.unique_id.as_deref());
    let agrees = vm.and_then(|vm| Some((vm, vm.data_disk(disk)?))).is_some_and(|(vm, entry)| {
        !vm.replaces(unique_id)
            && matches!(vm.provisioning_state, ProvisioningState::Succeeded | ProvisioningState::Updating)
            && entry.lun.is_none_or(|lun| detail.publish_context.get(keys::LUN) == Some(&lun.to_string()))
    });
    (!agrees).then_some(Finding::SuspectedDrift)
}

/// The nodes on which drift is suspected, given all of the disk's holders, each with the node that it is known to be.
pub fn examine_holders(objects: &VolumeObjects, holders: &[(VmId, Option<&str>)]) -> BTreeSet<NodeName> {
    let attached = objects.records.iter().filter(|record| record.state() == Some(State::Attached));
    let lost = attached.filter(|record| holders.iter().all(|(holder, _)| record.vm().as_ref() != Some(holder)));
    let unrecorded = holders.iter().filter_map(|(_, node)| *node).filter(|node| live_record(objects, node).is_none());
    lost.map(|record| record.node.as_str()).chain(unrecorded).map(Into::into).collect()
}

/// The write that lets a deleted AzVolume go after its last search for disks from unanswered requests. There is none while
/// the AzVolume waits for something else, or such a request could still land within `cloud_timeout`.
pub fn end_of_late_disk_search(volume: &AzVolume, now: Timestamp, cloud_timeout: Duration) -> Option<Write> {
    let mut status = volume.status.clone().filter(|_| volume.meta.deleting)?;
    let is_awaited = Wait::of_volume(&status).is_some_and(|wait| wait.reason == Reason::CreateMayLand);
    let settled_at = status.unanswered_at.take()?.0.checked_add(cloud_timeout).ok()?;
    (is_awaited && now >= settled_at).then(|| Write::edit(&volume.meta, Edit::VolumeStatus(status.into())))
}

/// The record on `node`, if an attach has been begun or asked for through it.
pub fn live_record<'a>(objects: &'a VolumeObjects, node: &str) -> Option<&'a AzAttachment> {
    objects.record_on(node).filter(|record| record.state().is_some() || record.attach_requested)
}
