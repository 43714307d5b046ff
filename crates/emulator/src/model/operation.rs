//! Long-running operations. Each has two steps in time: its work takes effect, and then it ends.

use std::time::{Duration, Instant};

use uuid::Uuid;

use super::{Leaving, Model};
use crate::{ArmError, BadDisk, DiskSpec, MomentKind, fault::FaultId, id::Id};

pub(crate) type OperationId = Uuid;

/// The guest sees a new device when this share of an attach has passed. Disks leave only at the end.
const DEVICE_APPEARS: f64 = 0.8;

pub(crate) enum Work {
    /// The difference between the VM's model and its real attachments, whichever call made it.
    Vm {
        attach: Vec<Id>,
        detach: Vec<Leaving>,
    },
    PowerOff,
    WriteDisk,
    /// The disk takes this spec.
    ChangeDisk(DiskSpec),
    DeleteDisk,
    WriteSnapshot,
    DeleteSnapshot,
}

impl Work {
    pub(super) fn moves(&self, disk: &Id) -> bool {
        matches!(self, Self::Vm { attach, detach } if attach.contains(disk) || detach.iter().any(|one| one.disk == *disk))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Status {
    InProgress,
    Succeeded,
    Failed(ArmError),
    Canceled(ArmError),
}

pub(crate) struct Operation {
    pub id: OperationId,
    /// The VM, the disk or the snapshot.
    pub target: Id,
    pub work: Work,
    pub status: Status,
    pub started: Instant,
    /// Planned, until it has ended.
    pub ends: Instant,
    /// When the work takes effect, or `None` once it is done.
    takes_effect: Option<Instant>,
    hangs: bool,
    work_held_by: Option<FaultId>,
    end_held_by: Option<FaultId>,
    error: Option<ArmError>,
    undone: WorkLeft,
}

/// The work that a failing operation leaves.
enum WorkLeft {
    Nothing,
    Disk(Id),
    Everything,
}

impl Operation {
    fn next_step(&self) -> Option<Instant> {
        match self.takes_effect {
            Some(at) => (!self.hangs && self.work_held_by.is_none()).then_some(at),
            None => self.end_held_by.is_none().then_some(self.ends),
        }
    }

    fn skips(&self, disk: &Id) -> bool {
        match &self.undone {
            WorkLeft::Nothing => false,
            WorkLeft::Disk(bad) => bad == disk,
            WorkLeft::Everything => true,
        }
    }
}

impl Model {
    pub fn operation(&self, id: OperationId) -> Option<&Operation> {
        let lifetime = self.options.switches.operation_lifetime;
        let readable = |ended: &&Operation| lifetime.is_none_or(|lifetime| self.now < ended.ends + lifetime);
        self.running.get(&id).or_else(|| self.ended.get(&id).filter(readable))
    }

    /// Plays out, in order, every step that is due by `now`.
    pub fn advance(&mut self, now: Instant) {
        let now = now.max(self.now);
        while let Some((at, id)) = self.running.values().filter_map(|op| Some((op.next_step()?, op.id))).min()
            && at <= now
            && let Some(mut operation) = self.running.remove(&id)
        {
            self.now = self.now.max(at);
            if operation.takes_effect.take().is_some() {
                self.carry_out(&mut operation);
                self.running.insert(id, operation);
            } else {
                let status = operation.error.take().map_or(Status::Succeeded, Status::Failed);
                self.end(operation, status);
            }
        }
        self.now = now;
    }

    /// Starts to make the VM's attachments match its model. With an `error`, it does that and then fails.
    pub(super) fn start_vm_operation(&mut self, id: &Id, error: Option<ArmError>) -> Result<OperationId, ArmError> {
        let vm = self.vm(id)?;
        let (leaving, staying): (Vec<_>, Vec<_>) = vm.entries.iter().partition(|entry| entry.to_be_detached);
        let detach: Vec<_> = leaving.iter().map(|e| Leaving { disk: e.disk.clone(), forced: e.forced }).collect();
        let attach: Vec<_> = staying.iter().map(|e| e.disk.clone()).filter(|d| !self.fabric.connects(id, d)).collect();
        let id = vm.id.clone();

        let latencies = self.options.profile.latencies();
        let jitter = latencies.jitter.mul_f64(self.roll());
        let gentle_detach = detach.iter().any(|leaving| !leaving.forced);
        let parts = [
            (!attach.is_empty(), latencies.attach + jitter),
            (gentle_detach, latencies.detach + jitter),
            // Also the time of an update with nothing to do.
            (!gentle_detach && attach.is_empty(), latencies.force_detach),
        ];
        let duration = parts.iter().filter(|(applies, _)| *applies).map(|(_, time)| *time).max().unwrap_or_default();
        let effect = if detach.is_empty() { duration.mul_f64(DEVICE_APPEARS) } else { duration };

        let mut operation = self.new_operation(&id, Work::Vm { attach, detach }, effect, duration);
        operation.hangs = gentle_detach && self.roll() < latencies.hanging_detaches;
        operation.error = error;
        let started = operation.id;
        self.vm_mut(&id)?.operation = Some(started);
        self.running.insert(started, operation);
        Ok(started)
    }

    /// `disk` may be a snapshot.
    pub(super) fn start_disk_operation(&mut self, disk: &Id, work: Work) -> OperationId {
        let duration = self.options.profile.latencies().disk_write;
        let operation = self.new_operation(disk, work, duration, duration);
        let id = operation.id;
        self.running.insert(id, operation);
        if let Some(disk) = self.disks.get_mut(disk) {
            disk.operation = Some(id);
        }
        if let Some(snapshot) = self.snapshots.get_mut(disk) {
            snapshot.operation = Some(id);
        }
        id
    }

    pub(super) fn new_operation(&self, target: &Id, work: Work, effect: Duration, duration: Duration) -> Operation {
        Operation {
            id: Uuid::new_v4(),
            target: target.clone(),
            work,
            status: Status::InProgress,
            started: self.now,
            ends: self.now + duration,
            takes_effect: Some(self.now + effect),
            hangs: false,
            work_held_by: None,
            end_held_by: None,
            error: None,
            undone: WorkLeft::Nothing,
        }
    }

    fn carry_out(&mut self, operation: &mut Operation) {
        let target = &operation.target;
        let mut errors = Vec::new();
        match &operation.work {
            Work::Vm { attach, detach } => {
                for leaving in detach.iter().filter(|leaving| !operation.skips(&leaving.disk)) {
                    self.finish_detach(target, leaving);
                }
                for disk in attach.iter().filter(|disk| !operation.skips(disk)) {
                    errors.extend(self.finish_attach(target, disk).err());
                }
            }
            Work::PowerOff if !operation.skips(target) => errors.extend(self.finish_power_off(target).err()),
            Work::DeleteDisk if !operation.skips(target) => errors.extend(self.remove_disk(target).err()),
            Work::ChangeDisk(spec) if !operation.skips(target) => self.finish_change(target, spec),
            Work::DeleteSnapshot if !operation.skips(target) => self.remove_snapshot(target),
            Work::PowerOff | Work::DeleteDisk | Work::ChangeDisk(_) | Work::DeleteSnapshot => {}
            Work::WriteDisk | Work::WriteSnapshot => {}
        }
        operation.error = operation.error.take().or(errors.into_iter().next());
    }

    fn finish_detach(&mut self, id: &Id, leaving: &Leaving) {
        let Some(vm) = self.vms.get_mut(id) else { return };
        let Some(index) = vm.entries.iter().position(|e| e.disk == leaving.disk && e.to_be_detached) else { return };
        vm.entries.remove(index);
        vm.version += 1;
        let kind = if leaving.forced { MomentKind::ForceDetached } else { MomentKind::Detached };
        self.fabric.disconnect(id, &leaving.disk, kind, self.now);
    }

    /// Checks again, because the disk can have gone, or found another holder, since it was listed.
    fn finish_attach(&mut self, id: &Id, disk: &Id) -> Result<(), ArmError> {
        let vm = self.vm(id)?;
        let Some(entry) = vm.entry(disk).filter(|_| !self.fabric.connects(id, disk)) else { return Ok(()) };
        let lun = entry.lun;
        self.check_share_is_free(vm, self.disk(disk)?)?;
        if vm.entries.iter().any(|other| other.lun == lun && self.fabric.connects(id, &other.disk)) {
            return Err(ArmError::lun_taken(lun));
        }
        self.fabric.connect(id, disk, lun, self.now);
        Ok(())
    }

    fn end(&mut self, mut operation: Operation, status: Status) {
        if let Some(vm) = self.vms.get_mut(&operation.target) {
            vm.operation = None;
            // A power-off does not make up for the update that failed, or that it overtook.
            vm.failed = status != Status::Succeeded || (vm.failed && matches!(operation.work, Work::PowerOff));
        }
        if let Some(disk) = self.disks.get_mut(&operation.target) {
            disk.operation = None;
            if matches!(operation.work, Work::WriteDisk | Work::ChangeDisk(_)) {
                disk.failed = status != Status::Succeeded;
            }
        }
        if let Some(snapshot) = self.snapshots.get_mut(&operation.target) {
            snapshot.operation = None;
            if matches!(operation.work, Work::WriteSnapshot) {
                snapshot.failed = status != Status::Succeeded;
            }
        }
        operation.status = status;
        operation.ends = self.now;
        if let Some(forgotten) = self.ended_order.push(operation.id) {
            self.ended.remove(&forgotten);
        }
        self.ended.insert(operation.id, operation);
    }

    /// Cancels the VM's running operation, if it has one. The model keeps what that operation changed.
    pub(super) fn preempt(&mut self, vm: &Id) {
        if let Some(operation) = self.vms.get(vm).and_then(|vm| self.running.remove(&vm.operation?)) {
            self.end(operation, Status::Canceled(ArmError::preempted()));
        }
    }

    /// Makes the operation fail. The other disks suffer with a named `culprit` unless it fails alone.
    pub fn make_fail(&mut self, id: OperationId, error: ArmError, culprit: Option<Id>) {
        let alone = self.options.switches.bad_disk == BadDisk::FailsAlone;
        if let Some(operation) = self.running.get_mut(&id) {
            operation.error = Some(error);
            operation.undone = culprit.filter(|_| alone).map_or(WorkLeft::Everything, WorkLeft::Disk);
        }
    }

    pub fn hold(&mut self, id: OperationId, work: Option<FaultId>, end: Option<FaultId>) {
        if let Some(operation) = self.running.get_mut(&id) {
            (operation.work_held_by, operation.end_held_by) = (work, end);
        }
    }

    /// Steps that fell due while they were held happen now.
    pub fn release(&mut self, fault: FaultId) {
        for operation in self.running.values_mut() {
            operation.work_held_by.take_if(|holder| *holder == fault);
            operation.end_held_by.take_if(|holder| *holder == fault);
        }
        self.advance(self.now);
    }
}
