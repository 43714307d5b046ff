//! The cloud: its reads, its attaches and detaches, and the audit of it.

use diskmoor_api::keys;
use diskmoor_types::{AttachModel, CloudError, Code, DataDisk, Disk, DiskId, ErrorKind, Lun, ProvisioningState, Vm};

use super::{HANDLE, NODES, World, builders::vm_id};
use crate::{
    audit,
    ops::{AttachmentAction, AttachmentResult, CloudObservation, CloudQuery, ObservedVm, OpState, Operation, VmLookup},
    state::Input,
};

impl World {
    pub(crate) fn run_attachment_ops(&mut self) {
        self.end_operations(|world, running, record| {
            let Operation::Attachment(op) = &running.operation else { return None };
            let result = match (&world.failure, &op.action) {
                (Some(error), action) if *action != (AttachmentAction::Detach { force: true }) => {
                    AttachmentResult::Failed(error.clone())
                }
                (_, AttachmentAction::Attach { unused: false, .. }) if world.half_detached.contains(op.vm.name()) => {
                    AttachmentResult::Failed(CloudError::new(
                        ErrorKind::Retryable,
                        Code::Aborted,
                        "it is half detached",
                    ))
                }
                (_, AttachmentAction::Attach { .. }) => {
                    world.half_detached.remove(op.vm.name());
                    world.holders.insert(op.vm.name().into());
                    AttachmentResult::Attached([(keys::LUN.into(), "0".into())].into())
                }
                (_, AttachmentAction::Detach { .. }) => {
                    world.detach_in_cloud(op.vm.name());
                    AttachmentResult::Detached
                }
            };
            Some(Input::AttachmentOp(record, OpState::Done(result)))
        });
    }

    pub(crate) fn detach_in_cloud(&mut self, vm: &str) {
        self.holders.remove(vm);
        if let Some(plugin) = self.plugins.get_mut(vm) {
            plugin.can_write = false;
        }
    }

    pub(crate) fn audit(&mut self) {
        let holders: Vec<_> = self.holders.iter().map(|node| (vm_id(node), Some(node.as_str()))).collect();
        let by_holders = audit::examine_holders(&self.disk, &holders);
        for node in NODES {
            let is_suspect = match self.config.capabilities.attach_model {
                AttachModel::VmUpdate => {
                    audit::examine(&self.disk, &self.disk.id, node, &vm_id(node), Some(&self.vm(node))).is_some()
                }
                AttachModel::PublishAndList => by_holders.contains(node),
                AttachModel::PublishOnly => false,
            };
            if is_suspect {
                self.send(Input::SuspectDrift(node.into()));
            }
        }
    }

    pub(crate) fn observe(&mut self, query: CloudQuery) -> CloudObservation {
        let attach_model = self.config.capabilities.attach_model;
        assert_ne!(attach_model, AttachModel::PublishOnly, "there is nothing to read");
        self.observations += 1;
        let attached_to = self.holders.iter().map(|node| vm_id(node)).collect();
        let disk = Disk { max_shares: self.max_shares, ..Disk::new(DiskId::new(HANDLE), attached_to) };
        let vms = query.lookups.iter().map(|(node, lookup)| {
            let vm = match lookup {
                VmLookup::Known(id) => Some(self.vm(id.name())),
                VmLookup::ByNodeId(_) => (!self.unknown_names.contains(node)).then(|| self.vm(node)),
                VmLookup::Nowhere => None,
            };
            let id = vm.as_ref().map(|vm| vm.id.clone());
            (node.clone(), Ok(ObservedVm { id, vm: vm.filter(|_| attach_model == AttachModel::VmUpdate) }))
        });
        CloudObservation { vms: vms.collect(), disk: self.read_failure.clone().map_or(Ok(Some(disk)), Err), query }
    }

    fn vm(&self, node: &str) -> Vm {
        let leaving = self.half_detached.contains(node);
        let entry = DataDisk { disk: Some(DiskId::new(HANDLE)), lun: Some(Lun::new(0)), leaving };
        Vm {
            id: vm_id(node),
            unique_id: node.into(),
            provisioning_state: if self.busy.contains(node) {
                ProvisioningState::Updating
            } else {
                ProvisioningState::Succeeded
            },
            data_disks: self.holders.contains(node).then_some(entry).into_iter().collect(),
            size: None,
            deletion_unconfirmed: false,
            backend_properties: Default::default(),
        }
    }
}
