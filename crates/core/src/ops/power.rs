//! Reading whether a node's VM is off or gone.

use std::{collections::BTreeSet, fmt::Debug};

use diskmoor_api::VmRef;
use diskmoor_types::{CloudError, Power, Uid, VmId};
use jiff::Timestamp;

use crate::safeguard::Safeguard;

/// A read of one VM's power state.
#[derive(Clone, Debug, PartialEq)]
pub struct PowerQuery {
    pub vm: VmId,
    pub unique_id: Option<String>,
    /// The uids of the records that had been revoked, or were gone, before this was asked.
    pub after: BTreeSet<Uid>,
    /// The disks to read if the VM turns out to be gone or replaced.
    pub handles: BTreeSet<String>,
}

/// The answer to a [`PowerQuery`].
#[derive(Clone, Debug, PartialEq)]
pub struct PowerReading {
    pub query: PowerQuery,
    /// The VM was told to power off before it was read.
    pub after_power_off: bool,
    pub at: Timestamp,
    /// The VM's power state, or `None` if the VM does not exist.
    pub result: Result<Option<Power>, CloudError>,
    /// Those of the query's handles whose disk was then read, and did not name the VM.
    pub released: BTreeSet<String>,
}

impl PowerReading {
    /// Whether `vm` cannot write to the disk: it is stopped, or it is gone or replaced and the disk agrees. A cloud can
    /// answer "not found" for a VM that is running.
    pub fn shows_off(&self, vm: &VmRef, handle: &str) -> bool {
        let disk_agrees = self.released.contains(handle) || !Safeguard::DiskConfirmsVmGone.stands();
        match &self.result {
            _ if VmId::exact(&vm.id) != self.query.vm => false,
            Ok(Some(power)) => power.off || (power.replaces(vm.unique_id.as_deref()) && disk_agrees),
            Ok(None) => disk_agrees,
            Err(_) => false,
        }
    }

    /// Whether the cloud showed a later VM at the address.
    pub fn shows_successor(&self) -> bool {
        matches!(&self.result, Ok(Some(power)) if power.replaces(self.query.unique_id.as_deref()))
    }
}
