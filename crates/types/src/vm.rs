//! Disks and VMs as a cloud shows them, and the updates that attach and detach disks.

use std::fmt::Debug;

use crate::{Attributes, DiskId, Lun, VmId};

/// A disk as the cloud shows it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Disk {
    pub id: DiskId,
    /// The VMs that the disk itself names as its holders.
    pub attached_to: Vec<VmId>,
    pub max_shares: u32,
    /// What the node is told about the disk beside its LUN.
    pub publish_context: Attributes,
    /// Whatever else the back end needs to attach this disk. Nothing else reads it.
    pub backend_properties: Attributes,
    /// How far the cloud has come, while it copies a source's data to the disk or converts it. The disk can be used.
    pub copy_percent: Option<u8>,
}

impl Disk {
    /// A disk of which only its holders are known.
    pub fn new(id: DiskId, attached_to: Vec<VmId>) -> Self {
        let (publish_context, backend_properties) = Default::default();
        Self { id, attached_to, max_shares: 1, publish_context, backend_properties, copy_percent: None }
    }
}

/// A VM as the cloud shows it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Vm {
    pub id: VmId,
    /// The id that differs between two VMs that had the same `id` one after the other.
    pub unique_id: String,
    pub provisioning_state: ProvisioningState,
    /// The data disks in the VM's model. They are intent, not proof.
    pub data_disks: Vec<DataDisk>,
    /// The machine type, from which the back end knows the number of slots.
    pub size: Option<String>,
    /// The cloud has deleted its record of the VM, and nothing shows that the VM's host has stopped it. The VM is then
    /// [`ProvisioningState::Deleting`], and may still write to the disks that it had.
    pub deletion_unconfirmed: bool,
    /// Whatever else the back end needs to attach a disk to this VM. Nothing else reads it.
    pub backend_properties: Attributes,
}

impl Vm {
    pub fn data_disk(&self, disk: &DiskId) -> Option<&DataDisk> {
        self.data_disks.iter().find(|listed| listed.disk.as_ref() == Some(disk))
    }

    /// Whether this is a later VM at the address of the one with `unique_id`.
    pub fn replaces(&self, unique_id: Option<&str>) -> bool {
        unique_id.is_some_and(|id| !id.eq_ignore_ascii_case(&self.unique_id))
    }
}

/// What the cloud allows a VM of one size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SizeLimits {
    pub slots: u32,
    /// The IOPS of all its uncached disks together, where the cloud states them.
    pub iops: Option<u32>,
    /// The throughput of all its uncached disks together, where the cloud states it.
    pub mib_per_second: Option<u32>,
}

impl SizeLimits {
    pub fn of_slots(slots: u32) -> Self {
        Self { slots, iops: None, mib_per_second: None }
    }
}

/// A VM's power state.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Power {
    pub unique_id: String,
    /// The VM is stopped and its memory is lost, so it can write again only after a boot. A VM that is stopping,
    /// hibernated, paused or suspended is not off, and nor is one whose state is unknown.
    pub off: bool,
}

impl Power {
    /// Whether this is a later VM at the address of the one with `unique_id`.
    pub fn replaces(&self, unique_id: Option<&str>) -> bool {
        unique_id.is_some_and(|id| !id.eq_ignore_ascii_case(&self.unique_id))
    }
}

/// How a VM's last update stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProvisioningState {
    /// The update ended well, so the VM's model matches the machine.
    Succeeded,
    /// The update is still running, or the cloud reports a state that we do not know.
    Updating,
    /// The update ended badly, so a listed disk may not be attached.
    Failed,
    Deleting,
}

/// One data disk in a VM's model.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DataDisk {
    /// The disk's id, or `None` for a disk without a handle, such as an unmanaged one. That disk still takes a slot.
    pub disk: Option<DiskId>,
    /// The slot, or `None` where the node finds a disk by its serial.
    pub lun: Option<Lun>,
    /// A detach has been requested and has not ended.
    pub leaving: bool,
}

/// One write to one VM. An empty update makes the cloud apply the VM's model again.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Update {
    pub attach: Vec<Attach>,
    pub detach: Vec<Detach>,
    /// Listed disks that no longer exist. They are left out of the VM's model.
    pub deleted: Vec<DiskId>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attach {
    pub disk: Disk,
    /// A free slot. A back end whose data disks have no LUNs ignores it.
    pub lun: Lun,
    /// The volume's attributes, with keys in any case.
    pub context: Attributes,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Detach {
    pub disk: DiskId,
    pub force: bool,
}

/// Which cloud call is served first when calls are scarce. The most urgent sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Priority {
    Fence,
    Primary,
    /// Work that no pod waits for. It never spends the last tokens of a bucket.
    Background,
}
