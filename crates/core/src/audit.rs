//! Compares what the cloud lists with the records. It only raises doubts: the planner settles each with fresh reads.

use std::collections::BTreeSet;

use diskmoor_api::{State, keys};
use jiff::Timestamp;

use crate::{
    cloud::{Health, Vm},
    ids::{DiskId, VmId},
    order::state,
    view::{Record, View, Volume},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finding {
    /// The record and the cloud disagree, or the disk may be dangling.
    Doubt,
    /// The VM has a disk that nothing in the cluster names. It is reported and left alone.
    Foreign,
}

/// `vm` is the VM at `id`, which is or was that of `node`, or `None` if it does not exist.
pub fn examine(view: &View, disk: &DiskId, node: &str, id: &VmId, vm: Option<&Vm>) -> Option<Finding> {
    let entry = vm.and_then(|vm| vm.entry(disk));
    let Some(record) = live_record(view, node) else {
        // A VolumeAttachment is about to get its record, and that work reads the cloud.
        entry.filter(|_| view.attachments_on(node).next().is_none())?;
        return Some(if view.is_ours() { Finding::Doubt } else { Finding::Foreign });
    };
    if record.vm().is_some_and(|stored| stored != *id) {
        return None;
    }
    // Records in other states are being worked on, and that work reads the cloud.
    let detail = record.status.detail.as_ref().filter(|_| record.state() == Some(State::Attached))?;
    let unique_id = record.status.vm.as_ref().and_then(|vm| vm.unique_id.as_deref());
    let agrees = vm.zip(entry).is_some_and(|(vm, entry)| {
        !vm.replaces(unique_id)
            && matches!(vm.health, Health::Settled | Health::Busy)
            && entry.lun.is_none_or(|lun| detail.publish_context.get(keys::LUN) == Some(&lun.to_string()))
    });
    (!agrees).then_some(Finding::Doubt)
}

/// The nodes to doubt, given all of the disk's holders, each with the node that it is known to be.
pub fn examine_holders(view: &View, holders: &[(VmId, Option<&str>)]) -> BTreeSet<String> {
    let attached = view.records.iter().filter(|record| record.state() == Some(State::Attached));
    let lost = attached.filter(|record| holders.iter().all(|(holder, _)| record.vm().as_ref() != Some(holder)));
    let unrecorded = holders.iter().filter_map(|(_, node)| *node).filter(|node| live_record(view, node).is_none());
    lost.map(|record| record.node.as_str()).chain(unrecorded).map(Into::into).collect()
}

/// What to look for after an unanswered request to create a disk.
#[derive(Clone, Debug, PartialEq)]
pub struct LateDiskSearch<'a> {
    /// The PersistentVolume's name, with which each of the order's disks is marked.
    pub pv: &'a str,
    /// Empty where the back end names disks itself and none is kept.
    pub handle: &'a str,
    /// The disk at `handle` is the volume's own.
    pub keeps_one: bool,
}

/// `None` while the planner is still making or deleting the disk, and once the time for late disks is over.
pub fn late_disk_search(volume: &Volume, now: Timestamp) -> Option<LateDiskSearch<'_>> {
    let is_due = [state::CREATED, state::DELETED].contains(&volume.state()) && now < volume.late_disks_until()?;
    let handle = volume.handle.as_deref().or(volume.order.as_ref().map(|placed| placed.handle.as_str()))?;
    let pv = volume.made_for.as_deref().filter(|_| is_due)?;
    Some(LateDiskSearch { pv, handle, keeps_one: volume.state() == state::CREATED })
}

fn live_record<'a>(view: &'a View, node: &str) -> Option<&'a Record> {
    view.record_on(node).filter(|record| record.state().is_some() || record.attach_requested)
}
