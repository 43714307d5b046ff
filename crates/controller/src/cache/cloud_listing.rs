//! What list calls have shown of the cloud, which proves many existing attachments for their adoption.
//!
//! A listing covers only the disks that awaited adoption before it began. Each disk's entry serves once, and is dropped
//! as soon as anything else is asked of that disk. It can only show that a disk is attached: whatever it does not prove
//! is read singly.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use diskmoor_core::ops::{CloudObservation, CloudQuery, ObservedVm, Presence, VmLookup};
use diskmoor_types::{Disk, DiskId, NodeName, Vm, VmId};
use tokio::time::Instant;

/// How long a list of VMs counts as recent.
const VMS_LAST: Duration = Duration::from_secs(20);

#[derive(Default)]
pub(crate) struct CloudListing {
    /// The disks that the listing covers. Each is `None` while the list is being read.
    disks: HashMap<DiskId, Option<Disk>>,
    vms: HashMap<VmId, Vm>,
    vms_read: Option<Instant>,
    /// The disks to reconcile when the next list of VMs has been read.
    waiting: BTreeSet<DiskId>,
    running: bool,
    next_listing: Option<Instant>,
}

/// What the listing says to a read of the cloud.
pub(crate) enum Listed {
    Proven(Box<CloudObservation>),
    /// A list is being read, and its end brings another reconcile.
    Later,
    Unproven,
}

impl CloudListing {
    pub(crate) fn is_due(&self) -> bool {
        !self.running && self.next_listing.is_none_or(|next| next <= Instant::now())
    }

    pub(crate) fn begin(&mut self, disks: &[DiskId]) {
        *self =
            Self { disks: disks.iter().map(|disk| (disk.clone(), None)).collect(), running: true, ..Self::default() };
    }

    pub(crate) fn set_disks(&mut self, listed: Vec<Disk>, next_listing: Instant) {
        self.next_listing = Some(next_listing);
        for disk in listed {
            self.disks.entry(disk.id.clone()).and_modify(|entry| *entry = Some(disk));
        }
        self.disks.retain(|_, disk| disk.is_some());
    }

    /// Stores a list of VMs, and gives the disks that were waiting for it.
    pub(crate) fn set_vms(&mut self, vms: HashMap<VmId, Vm>) -> BTreeSet<DiskId> {
        (self.vms, self.vms_read) = (vms, Some(Instant::now()));
        std::mem::take(&mut self.waiting)
    }

    pub(crate) fn has_disks(&self) -> bool {
        !self.disks.is_empty()
    }

    /// Ends the listing, and gives the disks that were waiting for it.
    pub(crate) fn end(&mut self) -> BTreeSet<DiskId> {
        std::mem::replace(self, Self { next_listing: self.next_listing, ..Self::default() }).waiting
    }

    pub(crate) fn forget(&mut self, disk: &DiskId) {
        self.disks.remove(disk);
    }

    /// Drops what has been listed, and lets the next adoption list again.
    pub(crate) fn clear(&mut self) {
        (self.disks, self.next_listing) = (HashMap::new(), None);
    }

    pub(crate) fn answer(&mut self, id: &DiskId, query: &CloudQuery) -> Listed {
        if self.disks.contains_key(id) && self.vms_read.is_none_or(|read| read.elapsed() >= VMS_LAST) {
            self.waiting.insert(id.clone());
            return Listed::Later;
        }
        let observation = self.disks.remove(id).flatten().and_then(|disk| prove(disk, &self.vms, query));
        observation.map_or(Listed::Unproven, |observation| Listed::Proven(observation.into()))
    }
}

/// The answer to `query`, if the disk is proven to be on every VM that it asks about.
fn prove(disk: Disk, vms: &HashMap<VmId, Vm>, query: &CloudQuery) -> Option<CloudObservation> {
    let observe = |(node, lookup): (&NodeName, &VmLookup)| {
        let VmLookup::Known(id) = lookup else { return None };
        let vm = vms.get(id)?;
        let presence = Presence::judge(&disk.id, disk.attached_to.contains(id), Some(vm), None);
        let observed = ObservedVm { id: Some(id.clone()), vm: Some(vm.clone()) };
        matches!(presence, Presence::Proven(_)).then(|| (node.clone(), Ok(observed)))
    };
    let vms = query.lookups.iter().map(observe).collect::<Option<_>>()?;
    Some(CloudObservation { query: query.clone(), disk: Ok(Some(disk)), vms })
}

#[cfg(test)]
mod tests {
    use diskmoor_core::ops::Freshness;
    use diskmoor_types::{
        DataDisk, Lun, Priority,
        ProvisioningState::{Failed, Succeeded, Updating},
    };

    use super::*;

    #[test]
    fn a_list_proves_an_attachment_only_if_a_settled_vm_and_the_disk_name_each_other() {
        let (disk, id) = (DiskId::new("d"), VmId::new("vm"));
        let lookups = [("node".into(), VmLookup::Known(id.clone()))].into();
        let query = CloudQuery {
            freshness: Freshness::Recent,
            priority: Priority::Background,
            lookups,
            leaving: BTreeSet::new(),
        };
        let proves = |provisioning_state, listed: bool, held: bool| {
            let entry = DataDisk { disk: Some(disk.clone()), lun: Some(Lun::new(3)), leaving: false };
            let data_disks = Vec::from_iter(listed.then_some(entry));
            let vm = Vm {
                id: id.clone(),
                unique_id: "1".into(),
                provisioning_state,
                data_disks,
                size: None,
                deletion_unconfirmed: false,
                backend_properties: Default::default(),
            };
            let disk = Disk::new(disk.clone(), Vec::from_iter(held.then(|| id.clone())));
            prove(disk, &[(id.clone(), vm)].into(), &query).is_some()
        };
        assert!(proves(Succeeded, true, true));
        assert!(!proves(Succeeded, true, false) && !proves(Succeeded, false, true));
        assert!(!proves(Updating, true, true) && !proves(Failed, true, true));
    }
}
