//! The search for a disk that an unanswered request has made, as an AzVolume asks for it.

use jiff::Timestamp;

use super::{AzVolume, VolumeState};

/// What to look for after an unanswered request to create a disk.
#[derive(Clone, Debug, PartialEq)]
pub struct LateDiskSearch<'a> {
    /// The PersistentVolume's name, with which each disk that its request makes is marked.
    pub pv: &'a str,
    /// The request's handle. It is empty where the back end names disks itself and no disk is kept.
    pub handle: &'a str,
    /// The disk at `handle` is the volume's own.
    pub keeps_one: bool,
}

/// The search that is due for the AzVolume. There is none while the planner is still making or deleting the disk, or
/// once the time for late disks is over.
pub fn late_disk_search(volume: &AzVolume, now: Timestamp) -> Option<LateDiskSearch<'_>> {
    // The planner leaves the disk of a deleted AzVolume as it is, unless its request is still open.
    let is_at_rest = [VolumeState::Created, VolumeState::Deleted].contains(&volume.state())
        || (volume.meta.deleting && volume.provisioning.is_none());
    let is_due = is_at_rest && now < volume.late_disks_until()?;
    let handle = volume.handle.as_deref().or(volume.provisioning.as_ref().map(|stored| stored.handle.as_str()))?;
    let pv = volume.made_for.as_deref().filter(|_| is_due)?;
    Some(LateDiskSearch { pv, handle, keeps_one: volume.state() != VolumeState::Deleted })
}
