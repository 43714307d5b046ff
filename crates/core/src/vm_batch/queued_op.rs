//! Follows one operation through its VM's updates, and says what it needs next.

use std::{
    fmt::Debug,
    time::{Duration, Instant},
};

use diskmoor_types::{CloudError, Code, ErrorKind, FailedDisk, Priority, ProvisioningState, Uid, Update, Vm};

use super::VmFacts;
use crate::{
    ops::{self, AttachmentAction, AttachmentOp, AttachmentResult, Presence},
    safeguard::Safeguard,
};

/// Updates that one operation may take part in, and reads that it may spend waiting for the cloud to catch up with
/// its own answer. After that it fails, and the record's backoff takes over.
const MAX_SENDS: u32 = 16;
const MAX_CONFLICTS: u32 = 3;
const MAX_RECHECKS: u32 = 5;

/// What an update is for. The purposes are served in this order, so the model is repaired before more is added to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Purpose {
    ForceDetach,
    Withdraw,
    Reapply,
    Change,
}

/// Tells an operation from all others that one queue ever has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct OpId(pub(super) u64);

/// An operation in a queue, and what has been tried for it.
#[derive(Clone, Debug, PartialEq)]
pub struct QueuedOp {
    pub op: AttachmentOp,
    /// The record to report to. It is taken when the result is reported.
    pub(super) record: Option<Uid>,
    pub(super) id: OpId,
    /// When the operation fails if it is still waiting.
    pub(super) deadline: Instant,
    progress: Progress,
    sends: u32,
    rechecks: u32,
    /// The VM was seen letting go of the disk, so that applying its model again did not attach it.
    lapsed: bool,
    /// A request to take the disk off the VM got no answer, and no read has shown its effect since.
    detach_may_land: Option<CloudError>,
    /// The size of the last batch that the operation was in.
    batch_len: usize,
    /// The size of the largest batch that the operation may join.
    pub(super) limit: usize,
}

#[derive(Clone, Debug, PartialEq)]
enum Progress {
    Unsent,
    /// The operation's update ended well.
    Applied,
    /// The operation's update failed, with or without effect.
    Failed(CloudError),
    /// The VM's model, which lists the disk, was applied again, and that ended well.
    Reapplied,
    /// Applying the model again failed too.
    ReapplyFailed(CloudError),
    /// The disk was taken back out of the model, where it would have failed every later update.
    Withdrawn(CloudError),
}

/// What one operation needs this round.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Need {
    Nothing(AttachmentResult),
    Time,
    Send(Purpose),
}

impl QueuedOp {
    pub(super) fn new(id: OpId, record: Uid, op: AttachmentOp, deadline: Instant) -> Self {
        Self {
            op,
            record: Some(record),
            id,
            deadline,
            progress: Progress::Unsent,
            sends: 0,
            rechecks: 0,
            lapsed: false,
            detach_may_land: None,
            batch_len: 1,
            limit: usize::MAX,
        }
    }

    /// The error for an operation whose deadline passed while the VM was busy. If it was never sent, nothing shows that
    /// it would hang, so that counts as one failure and not as grounds for force.
    pub(super) fn overdue(&self, timeout: Duration) -> CloudError {
        let error = CloudError::update_deadline(timeout);
        if self.sends == 0 { CloudError { code: Code::Unavailable, ..error } } else { error }
    }

    pub fn id(&self) -> OpId {
        self.id
    }

    /// The record to report to, until the operation's result has been reported.
    pub fn record(&self) -> Option<&Uid> {
        self.record.as_ref()
    }

    /// The outcome to report for an operation that ends with `outcome`.
    pub(super) fn conclude(&self, outcome: AttachmentResult) -> AttachmentResult {
        match outcome {
            AttachmentResult::Failed(error) if self.detach_may_land.is_some() => AttachmentResult::DetachMayLand(error),
            other => other,
        }
    }

    /// Whether deciding on this operation takes a read of its disk.
    pub fn needs_holders(&self, vm: Option<&Vm>) -> bool {
        let listed = self.live(vm).is_some_and(|vm| vm.data_disk(&self.op.disk).is_some());
        match self.op.action {
            AttachmentAction::Attach { .. } => listed && self.progress != Progress::Applied,
            AttachmentAction::Detach { .. } => !listed || self.vm_is_going(),
        }
    }

    fn live<'a>(&self, vm: Option<&'a Vm>) -> Option<&'a Vm> {
        vm.filter(|vm| {
            vm.provisioning_state != ProvisioningState::Deleting && !vm.replaces(self.op.unique_id.as_deref())
        })
    }

    fn was_refused(&self) -> bool {
        matches!(&self.progress, Progress::Failed(error) if error.kind == ErrorKind::Retryable)
    }

    /// Whether this is the forced detach of a fence.
    pub(super) fn is_fence(&self) -> bool {
        self.op.priority == Priority::Fence && self.op.action == AttachmentAction::Detach { force: true }
    }

    fn vm_is_going(&self) -> bool {
        matches!(&self.progress, Progress::Failed(error) if error.kind == ErrorKind::VmGone)
    }

    pub(super) fn need(&mut self, facts: VmFacts<'_>) -> Need {
        let held = match facts.held.get(&self.op.disk) {
            Some(Ok(held)) => *held,
            Some(Err(error)) => return fail(error.clone()),
            // Not asked for, so it does not matter. If it did, this would be the cautious answer.
            None => matches!(self.op.action, AttachmentAction::Detach { .. }),
        };
        let busy = facts.vm.is_some_and(|vm| vm.provisioning_state == ProvisioningState::Updating);
        if facts.vm.is_some_and(|vm| vm.data_disk(&self.op.disk).is_none()) {
            self.detach_may_land = None;
        }
        // The record has to note the request before anything else is sent, whose effect would look the same.
        if let Some(error) = self.detach_may_land.clone().filter(|_| !busy) {
            return fail(error);
        }
        let need = match self.op.action {
            AttachmentAction::Attach { .. } => self.attach_need(facts.vm, held, facts.reapply),
            AttachmentAction::Detach { force } => self.detach_need(facts.vm, held, force),
        };
        match need {
            Need::Send(_) | Need::Nothing(AttachmentResult::Attached(_)) if self.detach_may_land.is_some() => {
                Need::Time
            }
            Need::Send(_) if self.sends >= MAX_SENDS => fail(self.last_error()),
            // A second write would be refused, or would cancel the first. Only a forced detach may overtake, and it
            // tries once: each refusal costs one of the VM's few updates.
            Need::Send(purpose) if busy && (purpose != Purpose::ForceDetach || self.was_refused()) => Need::Time,
            need => need,
        }
    }

    fn attach_need(&mut self, vm: Option<&Vm>, held: bool, reapply: bool) -> Need {
        let Some(vm) = self.live(vm) else {
            let message = format!("VM {} is gone, replaced or being deleted; use another node", self.op.vm);
            return fail(CloudError::new(ErrorKind::VmGone, Code::NotFound, message));
        };
        let entry = vm.data_disk(&self.op.disk);
        self.lapsed |= entry.map_or(self.progress == Progress::Reapplied, |entry| entry.leaving);
        let Some(entry) = entry else {
            return match self.progress {
                Progress::Unsent => Need::Send(Purpose::Change),
                Progress::Applied | Progress::Reapplied => self.recheck(),
                _ => self.retry_now(Purpose::Change),
            };
        };
        let ended_well = match self.progress {
            Progress::Applied => true,
            // A running update is someone else's, and may be what lists the disk.
            Progress::Reapplied if !self.lapsed => held && vm.provisioning_state != ProvisioningState::Updating,
            _ => held && vm.provisioning_state == ProvisioningState::Succeeded,
        };
        if (ended_well || !Safeguard::ProofOfAttach.stands()) && !entry.leaving {
            let AttachmentAction::Attach { disk, .. } = &self.op.action else { return fail(self.last_error()) };
            return Need::Nothing(AttachmentResult::Attached(ops::publish_context(disk, entry.lun)));
        }
        match self.progress {
            _ if vm.provisioning_state == ProvisioningState::Updating => Need::Time,
            Progress::Withdrawn(_) | Progress::Applied => fail(self.last_error()),
            Progress::Unsent if !reapply => Need::Send(Purpose::Change),
            _ if !reapply => self.retry_now(Purpose::Change),
            // Taking the disk out has failed halfway, and nothing uses it.
            _ if entry.leaving && held && matches!(self.op.action, AttachmentAction::Attach { unused: true, .. }) => {
                Need::Send(Purpose::Withdraw)
            }
            // The disk may be in use, so this detach is not for us to finish.
            _ if entry.leaving && held => {
                let message = format!(
                    "a detach of the disk from VM {} was begun and has not ended, and the node may still use the disk; \
                     stop that use, or finish the detach in the cloud",
                    vm.id
                );
                fail(CloudError::new(ErrorKind::Retryable, Code::Aborted, message))
            }
            // While a bad disk is sought by halving the batch, applying the model again would only spend updates.
            Progress::Failed(_) if !held && self.limit != usize::MAX => Need::Send(Purpose::Withdraw),
            Progress::Unsent | Progress::Failed(_) => Need::Send(Purpose::Reapply),
            Progress::Reapplied if self.rechecks < MAX_RECHECKS => self.recheck(),
            // A disk that the VM holds may be mounted.
            Progress::ReapplyFailed(_) | Progress::Reapplied if held => self.recheck(),
            Progress::ReapplyFailed(_) | Progress::Reapplied => Need::Send(Purpose::Withdraw),
        }
    }

    fn detach_need(&mut self, vm: Option<&Vm>, held: bool, force: bool) -> Need {
        let purpose = if force { Purpose::ForceDetach } else { Purpose::Change };
        if vm.is_some_and(|vm| vm.deletion_unconfirmed) && self.op.node_may_write {
            return fail(CloudError::deletion_unconfirmed(&self.op.vm));
        }
        let Some(vm) = self.live(vm) else {
            if Presence::judge(&self.op.disk, held, vm, self.op.unique_id.as_deref()) == Presence::Absent
                || (!held && vm.is_none_or(|vm| vm.provisioning_state != ProvisioningState::Updating))
            {
                return Need::Nothing(AttachmentResult::Detached);
            }
            let message = format!(
                "VM {} is gone or going, and the cloud has yet to release the disk; no action is needed",
                self.op.vm
            );
            return fail(CloudError::new(ErrorKind::VmGone, Code::Unavailable, message));
        };
        let listed = vm.data_disk(&self.op.disk).is_some();
        let presumed = self.sends > 0 && !Safeguard::ProofOfDetach.stands();
        if presumed || (!held && (!listed || self.vm_is_going())) {
            return Need::Nothing(AttachmentResult::Detached);
        }
        match self.progress {
            Progress::Unsent if listed || force => Need::Send(purpose),
            // An update that left the disk out of the model has failed.
            Progress::Unsent if vm.provisioning_state == ProvisioningState::Failed => Need::Send(Purpose::Reapply),
            _ if vm.provisioning_state == ProvisioningState::Updating && !force => Need::Time,
            Progress::Failed(_) if listed => self.retry_now(purpose),
            _ => self.recheck(),
        }
    }

    /// Records how an update that the operation was in has ended.
    pub(super) fn note(&mut self, update: &Update, purpose: Purpose, batch_len: usize, result: Result<(), CloudError>) {
        self.sends += 1;
        self.rechecks = 0;
        if update.detach.iter().any(|detach| detach.disk == self.op.disk) {
            self.detach_may_land = result.clone().err().filter(CloudError::is_unanswered);
        }
        if purpose != Purpose::Withdraw {
            self.batch_len = batch_len;
        }
        self.progress = match (purpose, result) {
            (Purpose::Change | Purpose::ForceDetach, Ok(())) => Progress::Applied,
            (Purpose::Change | Purpose::ForceDetach, Err(error)) => Progress::Failed(error),
            (_, Err(error)) if error.kind == ErrorKind::Retryable && self.sends < MAX_CONFLICTS => return,
            (Purpose::Reapply, Ok(())) => Progress::Reapplied,
            (Purpose::Reapply, Err(error)) => Progress::ReapplyFailed(error),
            // It has finished an earlier attempt's withdrawal, and has not had a try of its own.
            (Purpose::Withdraw, result) if self.progress == Progress::Unsent => {
                let message = "an earlier attempt had to be taken out of the VM first; no action is needed";
                Progress::Withdrawn(result.err().unwrap_or(CloudError::new(
                    ErrorKind::Retryable,
                    Code::Aborted,
                    message,
                )))
            }
            (Purpose::Withdraw, _) => Progress::Withdrawn(self.last_error()),
        };
    }

    fn recheck(&mut self) -> Need {
        self.rechecks += 1;
        if self.rechecks > MAX_RECHECKS { fail(self.last_error()) } else { Need::Time }
    }

    /// Tries again at once after an update that did not do this operation's work, if the fault may lie elsewhere.
    fn retry_now(&mut self, purpose: Purpose) -> Need {
        let error = self.last_error();
        let shared = self.batch_len > 1;
        match &error.failed_disk {
            FailedDisk::Named(disk) if *disk != self.op.disk => {}
            _ if error.kind == ErrorKind::Retryable && self.sends < MAX_CONFLICTS => {}
            FailedDisk::Unnamed if shared => self.limit = self.batch_len.div_ceil(2),
            FailedDisk::None if shared && matches!(self.progress, Progress::Withdrawn(_)) => {
                self.limit = self.batch_len.div_ceil(2)
            }
            _ => return fail(error),
        }
        Need::Send(purpose)
    }

    fn last_error(&self) -> CloudError {
        match &self.progress {
            Progress::Failed(error) | Progress::ReapplyFailed(error) | Progress::Withdrawn(error) => error.clone(),
            Progress::Unsent | Progress::Applied | Progress::Reapplied => {
                let message = format!(
                    "the disk and VM {} do not show the change that was asked for; see the VM's activity log",
                    self.op.vm
                );
                CloudError::new(ErrorKind::Uncertain, Code::Unavailable, message)
            }
        }
    }
}

fn fail(error: CloudError) -> Need {
    Need::Nothing(AttachmentResult::Failed(error))
}
