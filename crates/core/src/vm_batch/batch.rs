//! Decides one round of a VM's queue: which operations are over, and which go into the next update at which LUN.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Debug,
};

use diskmoor_types::{
    Attach, CloudError, Code, Detach, DiskId, ErrorKind, FailedDisk, Lun, Priority, ProvisioningState, Update, Vm,
};

use super::{
    QueuedOp,
    queued_op::{Need, Purpose},
};
use crate::{
    ops::{AttachmentAction, AttachmentResult},
    reason::Blocked,
};

/// One update of the VM, and the operations that it serves.
#[derive(Clone, Debug, PartialEq)]
pub struct Batch {
    pub update: Update,
    pub priority: Priority,
    /// The places in the queue of the operations that the update serves.
    pub members: Vec<usize>,
    purpose: Purpose,
}

/// What one round of the queue comes to.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct BatchDecision {
    /// The operations that are over, by their place in the queue.
    pub outcomes: BTreeMap<usize, AttachmentResult>,
    pub batch: Option<Batch>,
    /// Why there is no batch although operations remain.
    pub blocked: Option<Blocked>,
}

/// What the queue has just read.
#[derive(Clone, Copy, Debug)]
pub struct VmFacts<'a> {
    /// The VM, or `None` if it does not exist.
    pub vm: Option<&'a Vm>,
    /// Whether each disk that was asked for names this VM.
    pub held: &'a BTreeMap<DiskId, Result<bool, CloudError>>,
    pub slots: Option<u32>,
    /// The LUNs of fenced disks, which the node may still have mounted.
    pub reserved: &'a [Lun],
    pub batch_size: usize,
    /// See [`diskmoor_types::Capabilities::reapply`].
    pub reapply: bool,
}

pub(super) fn decide(ops: &mut [QueuedOp], facts: VmFacts<'_>) -> BatchDecision {
    let mut decision = BatchDecision::default();
    let (mut senders, mut waiting) = (Vec::new(), Vec::new());
    for (index, queued) in ops.iter_mut().enumerate() {
        match queued.need(facts) {
            Need::Nothing(outcome) => {
                decision.outcomes.insert(index, outcome);
            }
            Need::Time => waiting.push(index),
            Need::Send(purpose) => senders.push((purpose, index)),
        }
    }
    // A forced detach overtakes only an update that detaches the same disk. So a fence takes with it those of our
    // detaches that hang on the VM. Their disks were let go of, or those detaches would not have begun.
    if senders.iter().any(|&(_, index)| ops[index].is_fence()) {
        let hanging = waiting.into_iter().filter(|&index| {
            let op = &ops[index].op;
            matches!(op.action, AttachmentAction::Detach { .. })
                && facts.vm.and_then(|vm| vm.data_disk(&op.disk)).is_some_and(|entry| entry.leaving)
        });
        senders.extend(hanging.map(|index| (Purpose::ForceDetach, index)));
    }
    // Detaches go first among equals, since they free slots.
    senders.sort_by_key(|&(purpose, index)| {
        let op = &ops[index].op;
        (purpose, op.priority, matches!(op.action, AttachmentAction::Attach { .. }), index)
    });
    if let (Some(vm), Some(&(purpose, _))) = (facts.vm, senders.first()) {
        let candidates = senders.iter().filter(|sender| sender.0 == purpose).map(|sender| sender.1);
        decision.batch = fill(ops, candidates, purpose, vm, facts, &mut decision.outcomes);
    }
    if decision.batch.is_none() && facts.vm.is_some_and(|vm| vm.provisioning_state == ProvisioningState::Updating) {
        decision.blocked = Some(Blocked::vm_busy());
    }
    decision
}

fn fill(
    ops: &[QueuedOp],
    candidates: impl Iterator<Item = usize>,
    purpose: Purpose,
    vm: &Vm,
    facts: VmFacts<'_>,
    outcomes: &mut BTreeMap<usize, AttachmentResult>,
) -> Option<Batch> {
    // A LUN that this update frees is not reused in it: no source says that Azure allows that.
    let taken: BTreeSet<Lun> =
        vm.data_disks.iter().filter_map(|entry| entry.lun).chain(facts.reserved.iter().copied()).collect();
    let room = facts.slots.map_or(usize::MAX, |slots| (slots as usize).saturating_sub(vm.data_disks.len()));
    let mut free = Lun::all().filter(|lun| !taken.contains(lun)).take(room);
    let freeing = ops.iter().enumerate().any(|(index, queued)| {
        matches!(queued.op.action, AttachmentAction::Detach { .. })
            && !outcomes.contains_key(&index)
            && vm.data_disk(&queued.op.disk).is_some()
    });
    let mut batch = Batch { update: Update::default(), priority: Priority::Background, members: Vec::new(), purpose };
    let mut limit = if purpose == Purpose::Reapply { usize::MAX } else { facts.batch_size };
    for index in candidates {
        let QueuedOp { op, limit: own_limit, .. } = &ops[index];
        let within = if purpose == Purpose::Change { limit.min(*own_limit) } else { limit };
        if batch.members.len() >= within {
            continue;
        }
        match (&op.action, purpose) {
            (_, Purpose::Reapply) => {}
            (AttachmentAction::Attach { disk, context, .. }, Purpose::Change) => match free.next() {
                Some(lun) => batch.update.attach.push(Attach { disk: disk.clone(), lun, context: context.clone() }),
                None if freeing || !batch.members.is_empty() => continue,
                None => {
                    outcomes.insert(index, AttachmentResult::Failed(full(vm)));
                    continue;
                }
            },
            _ => batch.update.detach.push(Detach { disk: op.disk.clone(), force: purpose == Purpose::ForceDetach }),
        }
        limit = within;
        batch.priority = batch.priority.min(op.priority);
        batch.members.push(index);
    }
    (!batch.members.is_empty()).then_some(batch)
}

fn full(vm: &Vm) -> CloudError {
    let message = format!(
        "all {} data-disk slots of VM {} are taken; detach a disk or use another node",
        vm.data_disks.len(),
        vm.id
    );
    CloudError::new(ErrorKind::Final, Code::ResourceExhausted, message)
}

/// Records how a batch's update ended.
pub(super) fn note_result(ops: &mut [QueuedOp], batch: &Batch, mut result: Result<(), CloudError>) {
    if let Err(error) = &mut result {
        if matches!(error.kind, ErrorKind::Throttled { .. }) {
            return;
        }
        if matches!(&error.failed_disk, FailedDisk::Named(disk) if batch.members.iter().all(|&index| ops[index].op.disk != *disk))
        {
            error.failed_disk = FailedDisk::None;
        }
    }
    for &index in &batch.members {
        ops[index].note(&batch.update, batch.purpose, batch.members.len(), result.clone());
    }
}

#[cfg(test)]
mod tests;
