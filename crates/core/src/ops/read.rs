//! One read of the cloud about one disk: what is asked, what comes back, and what it proves.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Debug,
};

use diskmoor_types::{CloudError, Disk, DiskId, Lun, NodeName, Priority, ProvisioningState, Uid, Vm, VmId};

/// How current the VMs in a read have to be. The disk itself is always read afresh.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Freshness {
    /// A read from the last few seconds, so that many disks share one. It is enough to learn which VM a node has, or to
    /// confirm an attachment that the disk also shows.
    Recent,
    /// A new read, after a running update has had some time to end. Only this can show that a disk is not there.
    Settled,
}

/// A read of one disk, and of the VMs of some nodes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CloudQuery {
    pub freshness: Freshness,
    pub priority: Priority,
    pub lookups: BTreeMap<NodeName, VmLookup>,
    /// The uids of the records whose detach had begun before this was asked.
    pub leaving: BTreeSet<Uid>,
}

/// How to find a node's VM.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum VmLookup {
    Known(VmId),
    ByNodeId(String),
    /// Nothing ties the name to the cluster, so no VM that happens to bear it may be touched.
    Nowhere,
}

/// The answer to a [`CloudQuery`].
#[derive(Clone, Debug, PartialEq)]
pub struct CloudObservation {
    pub query: CloudQuery,
    pub disk: Result<Option<Disk>, CloudError>,
    pub vms: BTreeMap<NodeName, Result<ObservedVm, CloudError>>,
}

impl CloudObservation {
    /// The disk, if it was read and exists.
    pub fn found_disk(&self) -> Option<&Disk> {
        self.disk.as_ref().ok()?.as_ref()
    }
}

/// What the cloud showed of one node's VM.
#[derive(Clone, Debug, PartialEq)]
pub struct ObservedVm {
    /// The VM's address, or `None` if no VM could be found for the node.
    pub id: Option<VmId>,
    /// The VM, or `None` if it does not exist.
    pub vm: Option<Vm>,
}

/// Whether a disk is on a VM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    /// The VM is settled and lists the disk, and the disk names the VM.
    Proven(Option<Lun>),
    /// Neither the VM nor the disk names the other.
    Absent,
    /// The VM is in the middle of an update.
    Unsettled,
    /// There is some sign of an attachment, short of proof. `held` is whether the disk names the VM.
    Partial { held: bool },
}

impl Presence {
    /// Judges by a read of `vm`. `unique_id` is that of the VM meant, if known, and `held` is whether the disk names
    /// that VM's address.
    pub fn judge(disk: &DiskId, held: bool, vm: Option<&Vm>, unique_id: Option<&str>) -> Self {
        let lingering = if held { Self::Partial { held } } else { Self::Absent };
        let Some(vm) = vm else { return lingering };
        let entry = vm.data_disk(disk);
        if vm.replaces(unique_id) {
            // If the new VM lists the disk, it is the new VM that the disk names.
            return if entry.is_some() { Self::Absent } else { lingering };
        }
        match (vm.provisioning_state, entry) {
            (ProvisioningState::Updating, _) => Self::Unsettled,
            (ProvisioningState::Deleting, _) | (_, None) => lingering,
            (ProvisioningState::Succeeded, Some(entry)) if held && !entry.leaving => Self::Proven(entry.lun),
            (_, Some(_)) => Self::Partial { held },
        }
    }
}
