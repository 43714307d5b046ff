//! Accepting a change to a VM's data disks. Acceptance edits only the model; an operation then makes it so.

use super::{Entry, Model, OperationId, VmRow, vm::scale_set_of};
use crate::{ArmError, BadDisk, Caching, Concurrent, MomentKind, id::Id};

/// A disk that the caller wants on the VM.
#[derive(Clone, Debug)]
pub(crate) struct Wanted {
    pub disk: Id,
    pub name: Option<String>,
    pub lun: Option<u32>,
    pub caching: Option<Caching>,
    pub write_accelerator: bool,
    pub encryption_set: Option<String>,
    pub delete_with_vm: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Leaving {
    pub disk: Id,
    pub forced: bool,
}

/// A write to a VM. The default changes nothing, which still re-drives the model.
#[derive(Clone, Debug, Default)]
pub(crate) struct Change {
    pub wanted: Vec<Wanted>,
    pub leaving: Vec<Leaving>,
    /// The write has the VM's whole list, so a disk that it does not name leaves too.
    pub whole_list: bool,
    pub if_match: Option<String>,
}

impl Change {
    /// The named leavers, and those that a whole list leaves out.
    pub fn all_leaving(&self, vm: Option<&VmRow>) -> Vec<Leaving> {
        let named = |disk: &Id| self.disks().any(|named| named == disk);
        let entries = vm.into_iter().flat_map(|vm| &vm.entries);
        let omitted = entries.filter(|entry| self.whole_list && !named(&entry.disk));
        let omitted = omitted.map(|entry| Leaving { disk: entry.disk.clone(), forced: false });
        self.leaving.iter().cloned().chain(omitted).collect()
    }

    pub(super) fn disks(&self) -> impl Iterator<Item = &Id> {
        self.wanted.iter().map(|wanted| &wanted.disk).chain(self.leaving.iter().map(|leaving| &leaving.disk))
    }
}

impl Model {
    pub fn update_vm(&mut self, id: &Id, change: &Change) -> Result<OperationId, ArmError> {
        let vm = self.updatable_vm(id)?;
        if change.if_match.as_ref().is_some_and(|tag| tag != "*" && *tag != self.etag(vm)) {
            return Err(ArmError::precondition_failed());
        }
        if vm.operation.is_some() && self.options.switches.concurrent_update == Concurrent::Conflict {
            let overtakes = |leaving: &Leaving| {
                leaving.forced && vm.entry(&leaving.disk).is_some_and(|entry| entry.to_be_detached && !entry.forced)
            };
            if !change.leaving.iter().any(overtakes) {
                return Err(ArmError::conflict());
            }
        }
        // Azure looks up every disk of the new list, also one that is to be detached.
        let stays_listed = |entry: &&Entry| !change.whole_list || change.disks().any(|named| *named == entry.disk);
        let is_deleted = |entry: &Entry| !self.disks.contains_key(&entry.disk);
        if let Some(deleted) = vm.entries.iter().filter(stays_listed).find(|entry| is_deleted(entry)) {
            return Err(ArmError::listed_disk_not_found(deleted.disk.as_str()));
        }
        let mut pruned = VmRow::clone(vm);
        pruned.entries.retain(|entry| !is_deleted(entry));
        let (entries, mut refusals) = self.apply_rules(&pruned, change)?;
        let refusal = refusals.drain(..).next();
        if let Some(refusal) = &refusal
            && self.options.switches.bad_disk == BadDisk::RejectsBatch
        {
            return Err(refusal.clone());
        }

        self.preempt(id);
        let vm = self.vm_mut(id)?;
        vm.entries = entries;
        vm.version += 1;
        self.start_vm_operation(id, refusal)
    }

    pub(super) fn updatable_vm(&self, id: &Id) -> Result<&VmRow, ArmError> {
        let in_live_scale_set = scale_set_of(id).is_some_and(|set| self.scale_sets.contains_key(&set));
        match self.vms.get(id) {
            None | Some(VmRow { deleting: true, .. }) if in_live_scale_set => {
                Err(ArmError::inactive_instance(id.name()))
            }
            None => Err(self.not_found(id)),
            Some(VmRow { deleting: true, .. }) => Err(ArmError::marked_for_deletion()),
            Some(vm) if vm.power.is_deallocated() && self.options.switches.deallocated_vm_refuses_updates => {
                Err(ArmError::not_allowed("The operation is not allowed on the VM since the VM is deallocated."))
            }
            Some(vm) => Ok(vm),
        }
    }

    pub fn attach_out_of_band(&mut self, id: &Id, disk: &Id, lun: Option<u32>) -> Result<u32, ArmError> {
        let vm = self.updatable_vm(id)?;
        if vm.entry(disk).is_some() {
            return Err(ArmError::already_attached(disk.as_str(), id.as_str()));
        }
        let wanted = Wanted {
            disk: disk.clone(),
            name: None,
            lun,
            caching: Some(Caching::None),
            write_accelerator: false,
            encryption_set: None,
            delete_with_vm: false,
        };
        let entry = self.admit(vm, &wanted, &vm.entries.iter().collect::<Vec<_>>())?;
        let (id, lun) = (vm.id.clone(), entry.lun);
        self.fabric.connect(&id, &entry.disk, lun, self.now);
        let vm = self.vm_mut(&id)?;
        vm.entries.push(entry);
        vm.version += 1;
        Ok(lun)
    }

    /// The end of an attach during which the disk was deleted.
    pub fn delete_disk_while_attaching(&mut self, id: &Id, disk: &Id) -> Result<(), ArmError> {
        self.check_unheld(self.disk(disk)?)?;
        self.attach_out_of_band(id, disk, None)?;
        self.fabric.disconnect(id, disk, MomentKind::Detached, self.now);
        self.destroy_disk(disk);
        self.vm_mut(id)?.failed = true;
        Ok(())
    }

    pub fn detach_out_of_band(&mut self, id: &Id, disk: &Id) -> Result<(), ArmError> {
        let vm = self.vm_mut(id)?;
        let index = vm.entries.iter().position(|entry| entry.disk == *disk);
        let Entry { disk, .. } = vm.entries.remove(index.ok_or_else(|| ArmError::detach_unattached(disk.as_str()))?);
        vm.version += 1;
        self.fabric.disconnect(id, &disk, MomentKind::Detached, self.now);
        Ok(())
    }
}
