//! VM updates, which run on in the cloud whatever becomes of their sender.

use std::time::Duration;

use diskmoor_types::{CloudError, Code, ErrorKind, FailedDisk, Update};
use tokio::sync::oneshot;

use super::{Vm, error};
use crate::{
    fault_rates::Fault,
    world::{Shared, World, trace},
};

pub(super) type Ending = oneshot::Receiver<Result<(), CloudError>>;

pub(super) struct Operation {
    id: u64,
    /// The update hangs. Only a forced detach or the end of the faults ends it.
    hangs: bool,
    fails: bool,
    ended: oneshot::Sender<Result<(), CloudError>>,
}

impl World {
    pub(super) fn begin_update(&mut self, shared: &Shared, name: &str, update: &Update) -> Result<Ending, CloudError> {
        self.count_update(name)?;
        self.admit(name, update)?;
        let forced = update.detach.iter().any(|detach| detach.force);
        let hangs = !forced && !update.detach.is_empty() && self.strikes(Fault::HangingDetach);
        let (id, fails) = (self.cloud.next_serial(), self.strikes(Fault::FailedOperation));
        let (ended, ending) = oneshot::channel();
        let Some(vm) = self.cloud.vms.get_mut(name) else { return Ok(ending) };
        for attach in &update.attach {
            vm.model.entry(attach.disk.id.to_string()).or_insert((attach.lun.number(), false));
        }
        for detach in &update.detach {
            vm.model.entry(detach.disk.to_string()).and_modify(|(_, leaving)| *leaving = true);
        }
        vm.operation = Some(Operation { id, hangs, fails, ended });
        self.step((name, id));
        let time = self.millis(100..self.cloud.longest_update);
        tokio::spawn(follow(shared.clone(), name.into(), id, time));
        Ok(ending)
    }

    /// An operator's update that changes nothing in the model, and takes no time.
    pub(crate) fn reapply(&mut self, name: &str) {
        if self.cloud.vms.get(name).is_some_and(|vm| vm.failed && !vm.is_busy()) {
            trace!(self, "cloud: VM {name} is reapplied");
            self.end_update(name, Operation { id: 0, hangs: false, fails: false, ended: oneshot::channel().0 });
        }
    }

    fn admit(&self, name: &str, update: &Update) -> Result<(), CloudError> {
        let vm = self.shown_vm(name).filter(|vm| !vm.deleting);
        let vm = vm.ok_or_else(|| error(ErrorKind::VmGone, Code::NotFound, "the VM is gone"))?;
        if vm.is_busy() && !overtakes(vm, update) {
            return Err(error(ErrorKind::Retryable, Code::Aborted, "another update is running"));
        }
        for attach in update.attach.iter().filter(|attach| !vm.model.contains_key(attach.disk.id.as_str())) {
            let refuse = |kind, code, why| {
                Err(error(kind, code, why).with_failed_disk(FailedDisk::Named(attach.disk.id.clone())))
            };
            if !self.cloud.disks.contains_key(attach.disk.id.as_str()) {
                return refuse(ErrorKind::Final, Code::NotFound, "the disk does not exist");
            } else if !self.has_share_for(name, attach.disk.id.as_str()) {
                return refuse(ErrorKind::Held, Code::FailedPrecondition, "other VMs have the disk");
            } else if vm.model.values().any(|(lun, _)| *lun == attach.lun.number()) {
                return refuse(ErrorKind::Retryable, Code::Aborted, "the LUN is taken");
            }
        }
        Ok(())
    }

    pub(crate) fn has_share_for(&self, name: &str, disk: &str) -> bool {
        let others = self.cloud.holders(disk).filter(|holder| *holder != name).count();
        self.cloud.disks.get(disk).is_some_and(|disk| others < disk.max_shares as usize)
    }

    /// Applies the VM's whole model, with whatever earlier updates have left in it.
    fn end_update(&mut self, name: &str, operation: Operation) {
        let mut fails = operation.fails;
        let model = self.cloud.vms.get(name).map(|vm| vm.model.clone()).unwrap_or_default();
        for (disk, (lun, leaving)) in model {
            if operation.fails && self.rng.u8(..4) != 0 {
                continue;
            } else if leaving {
                self.set_attached(name, &disk, None);
                self.cloud.vms.get_mut(name).map(|vm| vm.model.remove(&disk));
            } else if self.cloud.vms[name].attached.contains_key(&disk) || self.has_share_for(name, &disk) {
                self.set_attached(name, &disk, Some(lun));
            } else {
                fails = true;
            }
        }
        trace!(self, "cloud: the update of {name} {}", if fails { "fails" } else { "ends well" });
        self.cloud.vms.get_mut(name).into_iter().for_each(|vm| vm.failed = fails);
        let failure =
            error(ErrorKind::Uncertain, Code::Internal, "the update failed").with_failed_disk(FailedDisk::Unnamed);
        let _ = operation.ended.send(if fails { Err(failure) } else { Ok(()) });
    }
}

/// A forced detach overtakes an update that detaches one of the same disks.
fn overtakes(vm: &Vm, update: &Update) -> bool {
    update.detach.iter().any(|it| it.force && vm.model.get(it.disk.as_str()).is_some_and(|(_, leaving)| *leaving))
}

async fn follow(shared: Shared, name: String, id: u64, time: Duration) {
    loop {
        tokio::time::sleep(time).await;
        let mut world = shared.lock();
        let faults_stopped = world.faults_stopped;
        let Some(vm) = world.cloud.vms.get_mut(&name).filter(|vm| vm.operation.as_ref().is_some_and(|it| it.id == id))
        else {
            return;
        };
        if let Some(operation) = vm.operation.take_if(|operation| faults_stopped || !operation.hangs) {
            return world.end_update(&name, operation);
        }
    }
}
