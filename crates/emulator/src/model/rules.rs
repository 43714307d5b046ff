//! What Azure checks before it lets a disk into a VM's model, or out of it.

use std::collections::BTreeSet;

use super::{Change, Disk, Entry, Leaving, Model, VmRow, Wanted};
use crate::{ArmError, Caching, DiskSku, Repeat, id::Id};

const LUNS: u32 = 64;

impl Model {
    /// The VM's list after the change, and an error for each disk that had to be passed over.
    pub(super) fn apply_rules(&self, vm: &VmRow, change: &Change) -> Result<(Vec<Entry>, Vec<ArmError>), ArmError> {
        let mut seen = BTreeSet::new();
        if let Some(twice) = change.disks().find(|disk| !seen.insert(*disk)) {
            return Err(ArmError::invalid("dataDisks", format!("Disk '{twice}' is named more than once.")));
        }
        let (mut entries, mut refusals) = (vm.entries.clone(), Vec::new());
        for leaving in change.all_leaving(Some(vm)) {
            refusals.extend(self.flag(vm, &leaving, change, &mut entries).err());
        }
        // Disks that name a LUN go first, so that one which names none cannot take it.
        let mut wanted: Vec<_> = change.wanted.iter().collect();
        wanted.sort_by_key(|wanted| wanted.lun.is_none());
        for wanted in wanted {
            let outcome = match entries.iter_mut().find(|entry| entry.disk == wanted.disk) {
                Some(entry) => self.keep(vm, wanted, change, entry),
                None => self.add(vm, wanted, &mut entries),
            };
            refusals.extend(outcome.err());
        }
        Ok((entries, refusals))
    }

    fn flag(&self, vm: &VmRow, leaving: &Leaving, change: &Change, entries: &mut [Entry]) -> Result<(), ArmError> {
        let Some(entry) = entries.iter_mut().find(|entry| entry.disk == leaving.disk) else {
            let tolerated = !change.whole_list && self.options.switches.repeated_detach == Repeat::Succeeds;
            return if tolerated { Ok(()) } else { Err(ArmError::detach_unattached(leaving.disk.as_str())) };
        };
        if !leaving.forced && self.disks.get(&entry.disk).is_some_and(Disk::is_shared) {
            self.check_no_overlap(vm, &entry.disk)?;
        }
        entry.to_be_detached = true;
        entry.forced |= leaving.forced;
        Ok(())
    }

    fn keep(&self, vm: &VmRow, wanted: &Wanted, change: &Change, entry: &mut Entry) -> Result<(), ArmError> {
        if entry.to_be_detached {
            return Err(ArmError::being_detached(entry.disk.as_str()));
        }
        if !change.whole_list && self.options.switches.repeated_attach == Repeat::Rejected {
            return Err(ArmError::already_attached(entry.disk.as_str(), &vm.owner().uri));
        }
        let disk = self.disk(&entry.disk)?;
        if wanted.lun.is_some_and(|lun| lun != entry.lun) {
            let message = format!("Changing property 'dataDisk.lun' of disk '{}' is not allowed.", entry.name);
            return Err(ArmError::new(409, "PropertyChangeNotAllowed", message).target("dataDisk.lun"));
        }
        if change.whole_list {
            let caching = wanted.caching.unwrap_or(entry.caching);
            check_host_features(vm, disk, caching, wanted.write_accelerator)?;
            entry.caching = caching;
            entry.write_accelerator = wanted.write_accelerator;
            entry.delete_with_vm = wanted.delete_with_vm;
        }
        Ok(())
    }

    fn add(&self, vm: &VmRow, wanted: &Wanted, entries: &mut Vec<Entry>) -> Result<(), ArmError> {
        let switches = &self.options.switches;
        if let Some(stuck) = vm.entries.iter().find(|entry| entry.to_be_detached && switches.detach_blocks_attaches) {
            return Err(ArmError::being_detached(stuck.disk.as_str()));
        }
        let freed_by_this_call =
            |entry: &Entry| entry.to_be_detached && vm.entry(&entry.disk).is_some_and(|before| !before.to_be_detached);
        let occupants: Vec<_> =
            entries.iter().filter(|entry| !(switches.lun_reuse_in_one_call && freed_by_this_call(entry))).collect();
        let entry = self.admit(vm, wanted, &occupants)?;
        entries.push(entry);
        Ok(())
    }

    /// The entry for a disk that the VM does not list yet.
    pub(super) fn admit(&self, vm: &VmRow, wanted: &Wanted, occupants: &[&Entry]) -> Result<Entry, ArmError> {
        let disk = self.disk(&wanted.disk)?;
        if !disk.spec.sku.is_zone_redundant() && disk.spec.zone != vm.spec.zone {
            return Err(ArmError::wrong_zone(disk.id.as_str()));
        }
        if disk.spec.sku == DiskSku::UltraSsdLrs && !vm.spec.ultra_ssd {
            return Err(ArmError::ultra_not_enabled());
        }
        // The default follows the SKU alone, so it is refused for a shared Premium disk.
        let default = if disk.spec.sku.is_premium_ssd() { Caching::ReadOnly } else { Caching::None };
        let caching = wanted.caching.unwrap_or(default);
        check_host_features(vm, disk, caching, wanted.write_accelerator)?;

        if occupants.len() >= vm.slots as usize {
            return Err(ArmError::too_many_disks(vm.slots));
        }
        let is_free = |lun: &u32| occupants.iter().all(|entry| entry.lun != *lun);
        let lun = match wanted.lun {
            None => (0..LUNS).find(is_free).ok_or_else(|| ArmError::too_many_disks(LUNS))?,
            Some(LUNS..) => return Err(ArmError::invalid("dataDisk.lun", "The LUN must be between 0 and 63.")),
            Some(lun) if !is_free(&lun) => return Err(ArmError::lun_taken(lun)),
            Some(lun) => lun,
        };

        if disk.operation.is_some() {
            return Err(ArmError::operation_in_progress());
        }
        self.check_share_is_free(vm, disk)?;
        self.check_no_overlap(vm, &disk.id)?;
        Ok(Entry {
            disk: disk.id.clone(),
            name: wanted.name.clone().unwrap_or_else(|| disk.id.name().to_owned()),
            lun,
            caching,
            write_accelerator: wanted.write_accelerator,
            encryption_set: wanted.encryption_set.clone(),
            delete_with_vm: wanted.delete_with_vm,
            to_be_detached: false,
            forced: false,
        })
    }

    pub(super) fn check_share_is_free(&self, vm: &VmRow, disk: &Disk) -> Result<(), ArmError> {
        let mut others = self.owners(disk);
        // A deleted VM of the same name is another holder.
        if let Some(own) = others.iter().rposition(|owner| owner.vm == vm.id)
            && own >= disk.departed_owners.len()
        {
            others.remove(own);
        }
        match others.first() {
            Some(holder) if !disk.is_shared() => Err(ArmError::already_attached(disk.id.as_str(), &holder.uri)),
            _ if others.len() >= disk.spec.max_shares as usize => {
                Err(ArmError::shares_used_up(disk.id.as_str(), disk.spec.max_shares))
            }
            _ => Ok(()),
        }
    }

    /// Refuses while another VM's operation is attaching or detaching the disk.
    fn check_no_overlap(&self, vm: &VmRow, disk: &Id) -> Result<(), ArmError> {
        let rival = self.running.values().find(|operation| operation.target != vm.id && operation.work.moves(disk));
        let Some(rival) = rival.and_then(|operation| self.vms.get(&operation.target)) else { return Ok(()) };
        if !self.disks.get(disk).is_some_and(Disk::is_shared) {
            Err(ArmError::already_attached(disk.as_str(), &rival.owner().uri))
        } else if self.options.switches.shared_disk_overlap {
            Ok(())
        } else {
            Err(ArmError::disk_in_use(disk.as_str()))
        }
    }
}

fn check_host_features(vm: &VmRow, disk: &Disk, caching: Caching, accelerated: bool) -> Result<(), ArmError> {
    if caching != Caching::None && !disk.allows_host_caching() {
        return Err(ArmError::caching_not_supported(disk.id.as_str()));
    }
    let can_accelerate = vm.spec.size.starts_with("Standard_M")
        && disk.spec.sku.is_premium_ssd()
        && !disk.is_shared()
        && caching != Caching::ReadWrite;
    if accelerated && !can_accelerate {
        let message = "Write Accelerator needs an M-series VM and an unshared Premium SSD with no write caching.";
        return Err(ArmError::invalid("dataDisk.writeAcceleratorEnabled", message));
    }
    Ok(())
}
