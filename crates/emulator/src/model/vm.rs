//! VMs and scale sets: their names, their models, and how they come and go.

use tokio::sync::watch;
use uuid::Uuid;

use super::{Model, OperationId, disk::Owner};
use crate::{
    ArmError, Caching, ListedDisk, MomentKind, Power, ProvisioningState, UniformEtag, Vm, VmKind, VmModel, VmSpec,
    id::Id,
};

pub(super) const SIZES: [(&str, u32); 9] = [
    ("Standard_D2s_v5", 4),
    ("Standard_D4s_v5", 8),
    ("Standard_D8s_v5", 16),
    ("Standard_D16s_v5", 32),
    ("Standard_D2s_v6", 8),
    ("Standard_D4s_v6", 12),
    ("Standard_D8s_v6", 24),
    ("Standard_D16s_v6", 48),
    ("Standard_D32s_v6", 64),
];
const SLOTS_OF_UNKNOWN_SIZE: u32 = 16;

pub(crate) struct ScaleSet {
    pub id: Id,
    pub uniform: bool,
    pub size: String,
}

#[derive(Clone)]
pub(crate) struct VmRow {
    pub id: Id,
    pub spec: VmSpec,
    pub vm_id: Uuid,
    pub scale_set: Option<Id>,
    pub slots: u32,
    pub entries: Vec<Entry>,
    pub power: Power,
    /// Signals each loss of power.
    pub stopped: watch::Sender<()>,
    pub failed: bool,
    pub(super) deleting: bool,
    pub(super) version: u64,
    pub(super) operation: Option<OperationId>,
}

/// A data disk in a VM's model.
#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub disk: Id,
    pub name: String,
    pub lun: u32,
    pub caching: Caching,
    pub write_accelerator: bool,
    pub encryption_set: Option<String>,
    pub delete_with_vm: bool,
    pub to_be_detached: bool,
    pub forced: bool,
}

impl VmRow {
    pub fn is_uniform(&self) -> bool {
        matches!(self.spec.kind, VmKind::Uniform { .. })
    }

    pub fn name(&self) -> String {
        match &self.spec.kind {
            VmKind::Standalone { name } | VmKind::Flexible { name, .. } => name.clone(),
            VmKind::Uniform { scale_set, instance } => format!("{scale_set}_{instance}"),
        }
    }

    pub fn computer_name(&self) -> String {
        self.spec.computer_name.clone().unwrap_or_else(|| match &self.spec.kind {
            VmKind::Uniform { scale_set, instance } => {
                let digit = |place| char::from_digit(instance / 36u32.pow(place) % 36, 36);
                scale_set.chars().chain((0..6).rev().filter_map(digit)).collect()
            }
            _ => self.name(),
        })
    }

    /// How a disk names this VM: for a uniform instance, that is not its resource id.
    pub(super) fn owner(&self) -> Owner {
        let parent = self.id.as_str().strip_suffix(self.id.name()).unwrap_or_default();
        Owner { vm: self.id.clone(), uri: format!("{parent}{}", self.name()) }
    }

    pub fn state(&self) -> ProvisioningState {
        match self {
            Self { deleting: true, .. } => ProvisioningState::Deleting,
            Self { operation: Some(_), .. } => ProvisioningState::Updating,
            Self { failed: true, .. } => ProvisioningState::Failed,
            _ => ProvisioningState::Succeeded,
        }
    }

    pub fn entry(&self, disk: &Id) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.disk == *disk)
    }

    pub fn names(&self) -> Vm {
        Vm {
            id: self.id.to_string(),
            provider_id: format!("azure://{}", self.id),
            computer_name: self.computer_name(),
            vm_id: self.vm_id.to_string(),
            size: self.spec.size.clone(),
            slots: self.slots,
            zone: self.spec.zone.clone(),
        }
    }

    pub fn model(&self) -> VmModel {
        let listed = |entry: &Entry| ListedDisk {
            disk: entry.disk.to_string(),
            lun: entry.lun,
            caching: entry.caching,
            write_accelerator: entry.write_accelerator,
            encryption_set: entry.encryption_set.clone(),
            to_be_detached: entry.to_be_detached,
        };
        VmModel { vm_id: self.vm_id.to_string(), state: self.state(), disks: self.entries.iter().map(listed).collect() }
    }
}

/// The scale set in the id of a uniform instance.
pub(super) fn scale_set_of(vm: &Id) -> Option<Id> {
    let end = vm.folded().rfind("/virtualmachines/")?;
    vm.folded()[..end].contains("/virtualmachinescalesets/").then(|| Id::new(&vm.as_str()[..end]))
}

impl Model {
    pub fn vm(&self, id: &Id) -> Result<&VmRow, ArmError> {
        self.vms.get(id).ok_or_else(|| self.not_found(id))
    }

    pub fn vm_mut(&mut self, id: &Id) -> Result<&mut VmRow, ArmError> {
        self.vms.get_mut(id).ok_or_else(|| ArmError::not_found(id.as_str()))
    }

    pub fn etag(&self, vm: &VmRow) -> String {
        let stuck = vm.is_uniform() && self.options.switches.uniform_etag == UniformEtag::Stuck;
        format!("\"{}\"", if stuck { 1 } else { vm.version })
    }

    pub fn add_vm(&mut self, spec: VmSpec) -> Vm {
        let (path, set) = match &spec.kind {
            VmKind::Standalone { name } => (format!("virtualMachines/{name}"), None),
            VmKind::Flexible { scale_set, name } => (format!("virtualMachines/{name}"), Some(scale_set)),
            VmKind::Uniform { scale_set, instance } => {
                (format!("virtualMachineScaleSets/{scale_set}/virtualMachines/{instance}"), Some(scale_set))
            }
        };
        let id = Id::compute(&spec.resource_group, &path);
        if self.remove_vm(&id).is_ok() {
            self.release_disks(&id);
        }
        self.groups.insert(spec.resource_group.to_ascii_lowercase());
        if let Some(slots) = spec.slots {
            self.sizes.insert(spec.size.clone(), slots);
        }
        let vm = VmRow {
            id: id.clone(),
            vm_id: Uuid::new_v4(),
            scale_set: set.map(|name| Id::compute(&spec.resource_group, &format!("virtualMachineScaleSets/{name}"))),
            slots: self.sizes.get(&spec.size).copied().unwrap_or(SLOTS_OF_UNKNOWN_SIZE),
            entries: Vec::new(),
            power: Power::Running,
            stopped: watch::Sender::new(()),
            failed: false,
            deleting: false,
            version: 1,
            operation: None,
            spec,
        };
        if let Some(set) = &vm.scale_set {
            let first = ScaleSet { id: set.clone(), uniform: vm.is_uniform(), size: vm.spec.size.clone() };
            self.scale_sets.entry(set.clone()).or_insert(first);
        }
        if let Some(backing) = &mut self.fabric.backing {
            backing.add_vm(&id);
        }
        let names = vm.names();
        self.vms.insert(id, vm);
        names
    }

    pub fn begin_deleting_vm(&mut self, id: &Id) -> Result<(), ArmError> {
        self.preempt(id);
        self.vm_mut(id)?.deleting = true;
        Ok(())
    }

    /// The VM goes, but its disks name it until [`Self::release_disks`].
    pub fn remove_vm(&mut self, id: &Id) -> Result<(), ArmError> {
        self.preempt(id);
        let vm = self.vms.remove(id).ok_or_else(|| self.not_found(id))?;
        for entry in &vm.entries {
            if !self.fabric.connects(id, &entry.disk) {
                continue;
            }
            self.fabric.disconnect(id, &entry.disk, MomentKind::Detached, self.now);
            if entry.delete_with_vm && self.fabric.vms_of(&entry.disk).next().is_none() {
                self.destroy_disk(&entry.disk);
            } else if let Some(disk) = self.disks.get_mut(&entry.disk) {
                disk.departed_owners.push(vm.owner());
            }
        }
        self.fabric.set_off(id, false);
        Ok(())
    }

    pub fn release_disks(&mut self, vm: &Id) {
        for disk in self.disks.values_mut() {
            disk.departed_owners.retain(|owner| owner.vm != *vm);
        }
    }
}
