//! Follows one job through its VM's updates, and says what it needs next.

use std::time::Duration;

use diskmoor_api::keys;

use super::{Batch, Facts, Job, Outcome, Purpose, Work};
use crate::{
    cloud::{Blame, CloudError, Code, Disk, ErrorKind, Health, Priority, Vm},
    ids::Lun,
    safeguard::Safeguard,
    sighting::Presence,
    view::Attributes,
    wait,
};

/// Updates that one job may take part in, and reads that it may spend waiting for the cloud to catch up with
/// its own answer. After that it fails, and the record's backoff takes over.
const MAX_SENDS: u32 = 16;
const MAX_CONFLICTS: u32 = 3;
const MAX_RECHECKS: u32 = 5;

/// A job in a queue, and what has been tried for it.
#[derive(Clone, Debug, PartialEq)]
pub struct Ticket {
    pub job: Job,
    stage: Stage,
    sends: u32,
    rechecks: u32,
    /// The VM was seen letting go of the disk, so that applying its model again did not attach it.
    lapsed: bool,
    /// A request to take the disk off the VM got no answer, and no read has shown its effect since.
    detach_may_land: Option<CloudError>,
    /// The size of the last batch that it was in, and of the largest that it may join.
    company: usize,
    pub(super) limit: usize,
}

#[derive(Clone, Debug, PartialEq)]
enum Stage {
    Fresh,
    /// Its update ended well.
    Landed,
    /// Its update failed, with or without effect.
    Failed(CloudError),
    /// The VM's model, which lists it, was applied again, and that ended well.
    Redriven,
    /// Applying the model again failed too.
    Stuck(CloudError),
    /// It was taken back out of the model, where it would have failed every later update.
    Withdrawn(CloudError),
}

/// What one ticket needs this round.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Need {
    Nothing(Outcome),
    Time,
    Send(Purpose),
}

impl Ticket {
    pub fn new(job: Job) -> Self {
        Self { job, stage: Stage::Fresh, sends: 0, rechecks: 0, lapsed: false, detach_may_land: None, company: 1, limit: usize::MAX }
    }

    /// The error for a job whose deadline passed while the VM was busy. If it was never sent, nothing shows that
    /// it would hang, so that counts as one failure and not as grounds for force.
    pub fn overdue(&self, timeout: Duration) -> CloudError {
        let error = wait::deadline_error(timeout);
        if self.sends == 0 { CloudError { code: Code::Unavailable, ..error } } else { error }
    }

    /// The outcome to report for a job that ends with `outcome`.
    pub fn conclude(&self, outcome: Outcome) -> Outcome {
        match outcome {
            Outcome::Failed(error) if self.detach_may_land.is_some() => Outcome::DetachMayLand(error),
            other => other,
        }
    }

    /// Whether deciding on this ticket takes a read of its disk.
    pub fn needs_holders(&self, vm: Option<&Vm>) -> bool {
        let listed = self.live(vm).is_some_and(|vm| vm.entry(&self.job.disk).is_some());
        match self.job.work {
            Work::Attach { .. } => listed && self.stage != Stage::Landed,
            Work::Detach { .. } => !listed || self.vm_is_going(),
        }
    }

    fn live<'a>(&self, vm: Option<&'a Vm>) -> Option<&'a Vm> {
        vm.filter(|vm| vm.health != Health::Deleting && !vm.replaces(self.job.unique_id.as_deref()))
    }

    fn was_refused(&self) -> bool {
        matches!(&self.stage, Stage::Failed(error) if error.kind == ErrorKind::Retryable)
    }

    pub fn is_fence(&self) -> bool {
        self.job.priority == Priority::Fence && self.job.work == Work::Detach { force: true }
    }

    fn vm_is_going(&self) -> bool {
        matches!(&self.stage, Stage::Failed(error) if error.kind == ErrorKind::VmGone)
    }

    pub(super) fn need(&mut self, facts: Facts<'_>) -> Need {
        let held = match facts.held.get(&self.job.disk) {
            Some(Ok(held)) => *held,
            Some(Err(error)) => return fail(error.clone()),
            // Not asked for, so it does not matter. If it did, this would be the cautious answer.
            None => matches!(self.job.work, Work::Detach { .. }),
        };
        let busy = facts.vm.is_some_and(|vm| vm.health == Health::Busy);
        if facts.vm.is_some_and(|vm| vm.entry(&self.job.disk).is_none()) {
            self.detach_may_land = None;
        }
        // The record has to note the request before anything else is sent, whose effect would look the same.
        if let Some(error) = self.detach_may_land.clone().filter(|_| !busy) {
            return fail(error);
        }
        let need = match self.job.work {
            Work::Attach { .. } => self.attach_need(facts.vm, held, facts.reapply),
            Work::Detach { force } => self.detach_need(facts.vm, held, force),
        };
        match need {
            Need::Send(_) | Need::Nothing(Outcome::Attached(_)) if self.detach_may_land.is_some() => Need::Time,
            Need::Send(_) if self.sends >= MAX_SENDS => fail(self.last_error()),
            // A second write would be refused, or would cancel the first. Only a forced detach may overtake, and it
            // tries once: each refusal costs one of the VM's few updates.
            Need::Send(purpose) if busy && (purpose != Purpose::ForceDetach || self.was_refused()) => Need::Time,
            need => need,
        }
    }

    fn attach_need(&mut self, vm: Option<&Vm>, held: bool, reapply: bool) -> Need {
        let Some(vm) = self.live(vm) else {
            let message = format!("VM {} is gone, replaced or being deleted; use another node", self.job.vm);
            return fail(CloudError::new(ErrorKind::VmGone, Code::NotFound, message));
        };
        let entry = vm.entry(&self.job.disk);
        self.lapsed |= entry.map_or(self.stage == Stage::Redriven, |entry| entry.leaving);
        let Some(entry) = entry else {
            return match self.stage {
                Stage::Fresh => Need::Send(Purpose::Change),
                Stage::Landed | Stage::Redriven => self.recheck(),
                _ => self.second_chance(Purpose::Change),
            };
        };
        let ended_well = match self.stage {
            Stage::Landed => true,
            // A running update is someone else's, and may be what lists the disk.
            Stage::Redriven if !self.lapsed => held && vm.health != Health::Busy,
            _ => held && vm.health == Health::Settled,
        };
        if (ended_well || !Safeguard::ProofOfAttach.stands()) && !entry.leaving {
            let Work::Attach { disk, .. } = &self.job.work else { return fail(self.last_error()) };
            return Need::Nothing(Outcome::Attached(publish_context(disk, entry.lun)));
        }
        match self.stage {
            _ if vm.health == Health::Busy => Need::Time,
            Stage::Withdrawn(_) | Stage::Landed => fail(self.last_error()),
            Stage::Fresh if !reapply => Need::Send(Purpose::Change),
            _ if !reapply => self.second_chance(Purpose::Change),
            // An earlier attempt gave up, and taking the disk back out failed halfway.
            _ if entry.leaving && held && matches!(self.job.work, Work::Attach { unused: true, .. }) => {
                Need::Send(Purpose::Withdraw)
            }
            // Someone else's detach. The disk may be in use, so it is not for us to finish.
            _ if entry.leaving && held => {
                let message = format!(
                    "a detach of the disk from VM {} was begun and has not ended; finish it in the cloud",
                    vm.id
                );
                fail(CloudError::new(ErrorKind::Retryable, Code::Aborted, message))
            }
            // While a bad disk is sought by halving the batch, applying the model again would only spend updates.
            Stage::Failed(_) if !held && self.limit != usize::MAX => Need::Send(Purpose::Withdraw),
            Stage::Fresh | Stage::Failed(_) => Need::Send(Purpose::Redrive),
            Stage::Redriven if self.rechecks < MAX_RECHECKS => self.recheck(),
            // A disk that the VM holds may be mounted.
            Stage::Stuck(_) | Stage::Redriven if held => self.recheck(),
            Stage::Stuck(_) | Stage::Redriven => Need::Send(Purpose::Withdraw),
        }
    }

    fn detach_need(&mut self, vm: Option<&Vm>, held: bool, force: bool) -> Need {
        let purpose = if force { Purpose::ForceDetach } else { Purpose::Change };
        if vm.is_some_and(|vm| vm.deletion_unconfirmed) && self.job.node_may_write {
            return fail(wait::deletion_unconfirmed_error(&self.job.vm));
        }
        let Some(vm) = self.live(vm) else {
            if Presence::judge(&self.job.disk, held, vm, self.job.unique_id.as_deref()) == Presence::Absent
                || (!held && vm.is_none_or(|vm| vm.health != Health::Busy))
            {
                return Need::Nothing(Outcome::Detached);
            }
            let message = format!(
                "VM {} is gone or going, and the cloud has yet to release the disk; no action is needed",
                self.job.vm
            );
            return fail(CloudError::new(ErrorKind::VmGone, Code::Unavailable, message));
        };
        let listed = vm.entry(&self.job.disk).is_some();
        let presumed = self.sends > 0 && !Safeguard::ProofOfDetach.stands();
        if presumed || (!held && (!listed || self.vm_is_going())) {
            return Need::Nothing(Outcome::Detached);
        }
        match self.stage {
            Stage::Fresh if listed || force => Need::Send(purpose),
            // An update that left the disk out of the model has failed.
            Stage::Fresh if vm.health == Health::Failed => Need::Send(Purpose::Redrive),
            _ if vm.health == Health::Busy && !force => Need::Time,
            Stage::Failed(_) if listed => self.second_chance(purpose),
            _ => self.recheck(),
        }
    }

    /// Records how an update that it was in ended.
    pub(super) fn note(&mut self, batch: &Batch, result: Result<(), CloudError>) {
        self.sends += 1;
        self.rechecks = 0;
        if batch.update.detach.iter().any(|detach| detach.disk == self.job.disk) {
            self.detach_may_land = result.clone().err().filter(CloudError::is_unanswered);
        }
        if batch.purpose != Purpose::Withdraw {
            self.company = batch.members.len();
        }
        self.stage = match (batch.purpose, result) {
            (Purpose::Change | Purpose::ForceDetach, Ok(())) => Stage::Landed,
            (Purpose::Change | Purpose::ForceDetach, Err(error)) => Stage::Failed(error),
            (_, Err(error)) if error.kind == ErrorKind::Retryable && self.sends < MAX_CONFLICTS => return,
            (Purpose::Redrive, Ok(())) => Stage::Redriven,
            (Purpose::Redrive, Err(error)) => Stage::Stuck(error),
            // It has finished an earlier attempt's withdrawal, and has not had a try of its own.
            (Purpose::Withdraw, result) if self.stage == Stage::Fresh => {
                let message = "an earlier attempt had to be taken out of the VM first; no action is needed";
                Stage::Withdrawn(result.err().unwrap_or(CloudError::new(ErrorKind::Retryable, Code::Aborted, message)))
            }
            (Purpose::Withdraw, _) => Stage::Withdrawn(self.last_error()),
        };
    }

    fn recheck(&mut self) -> Need {
        self.rechecks += 1;
        if self.rechecks > MAX_RECHECKS { fail(self.last_error()) } else { Need::Time }
    }

    /// After an update that did not do this job's work: tries again at once if the fault may lie elsewhere.
    fn second_chance(&mut self, purpose: Purpose) -> Need {
        let error = self.last_error();
        let shared = self.company > 1;
        match &error.blame {
            Blame::Disk(disk) if *disk != self.job.disk => {}
            _ if error.kind == ErrorKind::Retryable && self.sends < MAX_CONFLICTS => {}
            Blame::SomeDisk if shared => self.limit = self.company.div_ceil(2),
            Blame::NoDisk if shared && matches!(self.stage, Stage::Withdrawn(_)) => {
                self.limit = self.company.div_ceil(2)
            }
            _ => return fail(error),
        }
        Need::Send(purpose)
    }

    fn last_error(&self) -> CloudError {
        match &self.stage {
            Stage::Failed(error) | Stage::Stuck(error) | Stage::Withdrawn(error) => error.clone(),
            Stage::Fresh | Stage::Landed | Stage::Redriven => {
                let message = format!(
                    "the disk and VM {} do not show the change that was asked for; see the VM's activity log",
                    self.job.vm
                );
                CloudError::new(ErrorKind::Uncertain, Code::Unavailable, message)
            }
        }
    }
}

fn fail(error: CloudError) -> Need {
    Need::Nothing(Outcome::Failed(error))
}

pub(crate) fn publish_context(disk: &Disk, lun: Option<Lun>) -> Attributes {
    let mut context = disk.publish_context.clone();
    context.extend(lun.map(|lun| (keys::LUN.into(), lun.to_string())));
    context
}
