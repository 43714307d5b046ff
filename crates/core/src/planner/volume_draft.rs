//! An AzVolume's next status, and the operations on the disk itself that it notes: storing the intent, backing off, and
//! deleting a disk so that it stays deleted. Provisioning and a disk's own planner share these rules.

use diskmoor_api::AzVolumeStatus;
use diskmoor_types::{CloudError, Priority, SecretRef, VolumeRequest};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{
    builder::{Flow, Fresh, PlanBuilder, Scope},
    conditions,
    now::Now,
    retry,
};
use crate::{
    backoff,
    config::Config,
    objects::{AzVolume, StoredRequest, VolumeState, Wait, late_disk_search},
    ops::{DiskAction, DiskOp, DiskResult, OpState, Operation, VolumeChange},
    plan::{Edit, Write},
    reason::{Blocked, Reason},
    safeguard::Safeguard,
    view::{DiskOps, Round, VolumeObjects},
};

/// An AzVolume's next status, in the making.
pub(super) struct VolumeDraft<'a> {
    pub(super) volume: &'a AzVolume,
    pub(super) status: AzVolumeStatus,
    /// How the operation that this process has started for the AzVolume stands.
    pub(super) running: Option<&'a OpState<DiskResult>>,
    /// The operation to start once the status is stored.
    op: Option<DiskOp>,
    config: &'a Config,
    now: Now,
}

/// The disk to delete, and why.
pub(super) struct Deletion<'a> {
    pub(super) handle: &'a str,
    /// The PersistentVolume whose release, or whose absence, justifies the deletion.
    pub(super) pv: &'a str,
    /// Only a disk that was made for that PersistentVolume may be deleted.
    pub(super) only_its_own: bool,
    pub(super) secret: Option<SecretRef>,
}

impl<'a> VolumeDraft<'a> {
    pub(super) fn new(volume: &'a AzVolume, ops: &'a DiskOps, config: &'a Config, now: Now) -> Self {
        let (status, running) = (volume.status.clone().unwrap_or_default(), ops.get(&volume.meta.uid));
        Self { volume, status, running, op: None, config, now }
    }

    pub(super) fn state(&self) -> VolumeState {
        VolumeState::of(&self.status)
    }

    pub(super) fn is_op_running(&self) -> bool {
        self.running.is_some_and(OpState::is_running)
    }

    pub(super) fn starts_op(&self) -> bool {
        self.op.is_some()
    }

    /// Enters a state in which no failure is outstanding.
    pub(super) fn settle(&mut self, state: VolumeState) {
        self.status.state = state.name().into();
        (self.status.error, self.status.retry) = (None, None);
    }

    pub(super) fn start_creation(&mut self, StoredRequest { request, handle }: &StoredRequest) {
        let failing = self.status.retry.as_ref().is_some_and(|retry| retry.failures >= 2);
        let priority = if failing { Priority::Background } else { Priority::Primary };
        let unsettled = self.status.unsettled_until.as_ref().is_some_and(|until| self.now.is_before(until.0));
        let action = DiskAction::Create(VolumeRequest { unsettled, ..request.clone() }.into());
        self.status.state = VolumeState::Creating.name().into();
        self.op = Some(DiskOp { handle: handle.clone(), priority, secret: request.secret.clone(), action });
    }

    pub(super) fn start_change(&mut self, handle: &str, change: VolumeChange, secret: Option<SecretRef>) {
        // The change holds the disk's operation slot, so it must not wait for the call budget longer than an attach would.
        let (priority, action) = (Priority::Primary, DiskAction::Change(change));
        self.op = Some(DiskOp { handle: handle.into(), priority, secret, action });
    }

    /// With `made_for`, only a disk that was made for that PersistentVolume is deleted.
    pub(super) fn start_deletion(&mut self, handle: &str, made_for: Option<&str>, secret: Option<SecretRef>, _: Fresh) {
        let action = DiskAction::Delete { made_for: made_for.map(Into::into) };
        self.status.state = VolumeState::Deleting.name().into();
        self.op = Some(DiskOp { handle: handle.into(), priority: Priority::Background, secret, action });
    }

    /// Notes that a request to create the disk may be on its way, whatever the cloud now shows.
    pub(super) fn note_unanswered_create(&mut self) {
        self.status.unsettled_until =
            Safeguard::LateCreate.stands().then(|| self.now.stamp_after(self.config.cloud_timeout));
        // A CSI driver answers for its earlier calls itself.
        if !self.config.capabilities.attaches_by_publish()
            && Safeguard::LateCreate.stands()
            && Safeguard::LateDiskSearch.stands()
        {
            self.status.unanswered_at = Some(self.now.stamp());
        }
    }

    /// Enters a failed state, and stops the rule until the next attempt is due.
    pub(super) fn fail(&mut self, out: &mut PlanBuilder<'_>, state: VolumeState, error: &CloudError) -> Flow {
        self.status.state = state.name().into();
        let earlier = self.status.retry.as_ref();
        self.status.retry = Some(retry::next(earlier, error, backoff::LONGEST, &self.volume.meta.uid, self.now));
        self.status.error = Some(retry::stored_error(error));
        self.await_retry(out)
    }

    pub(super) fn await_retry(&self, out: &mut PlanBuilder<'_>) -> Flow {
        let failed = match self.state() {
            VolumeState::CreationFailed => (Reason::CreateFailed, "creation"),
            _ => (Reason::DeleteFailed, "deletion"),
        };
        retry::await_backoff(out, self.status.retry.as_ref(), self.status.error.as_ref(), failed, self.now)
    }

    /// Takes the disk's deletion one step on, towards the state Deleted. Each attempt follows a fresh read.
    pub(super) fn delete_disk(&mut self, out: &mut PlanBuilder<'_>, deletion: Deletion<'_>) -> Flow {
        match (self.state(), self.running) {
            (_, Some(OpState::Running(_))) => return Ok(()),
            (VolumeState::Deleting, Some(OpState::Done(Err(error)))) => {
                return self.fail(out, VolumeState::DeletionFailed, error);
            }
            (VolumeState::Deleting, Some(OpState::Done(Ok(_)))) => {
                self.status.copying = false;
                let for_good = self.status.unsettled_until.is_none();
                self.settle(if for_good { VolumeState::Deleted } else { VolumeState::DeletionPending });
                return Ok(());
            }
            (VolumeState::DeletionFailed, _) => self.await_retry(out)?,
            _ => {}
        }
        let unsettled = self.status.unsettled_until.clone().filter(|until| self.now.is_before(until.0));
        if let Some(Time(until)) = unsettled.clone().filter(|_| self.state() == VolumeState::DeletionPending) {
            out.requeue_at(until);
            return Err(Blocked::create_may_land(until).into());
        }
        let fresh = out.require_fresh(Scope::Pv(deletion.pv))?;
        if self.state() == VolumeState::Creating {
            self.note_unanswered_create();
        } else {
            self.status.unsettled_until = unsettled;
        }
        if !self.state().deletion_has_begun() {
            self.settle(VolumeState::Deleting);
        }
        self.start_deletion(deletion.handle, deletion.only_its_own.then_some(deletion.pv), deletion.secret, fresh);
        Ok(())
    }

    /// Whether an AzVolume whose disk is gone stays, as the only note of a request that may yet make the disk again.
    /// `is_asked_for` is whether a claim or a PersistentVolume asks for a disk of that name.
    pub(super) fn outlives_its_disk(
        &self,
        out: &mut PlanBuilder<'_>,
        objects: &VolumeObjects,
        round: &Round,
        is_asked_for: bool,
    ) -> Flow<bool> {
        let is_open = |until: &Timestamp| self.now.is_before(*until) && !round.handing_back;
        let Some(until) = self.volume.late_disks_until().filter(is_open) else {
            return Ok(false);
        };
        if is_asked_for || objects.is_asked_for_by_a_node() {
            // A claim that has been deleted can still be in the cache.
            return out.require_fresh(Scope::AllRecords).map(|_| false);
        }
        if self.volume.meta.deleting {
            return await_last_search(out, self.volume, round, self.now).map(|()| false);
        }
        out.requeue_at(until);
        Ok(true)
    }

    /// Writes the status if it has changed, or if an operation is to start.
    pub(super) fn store(mut self, out: &mut PlanBuilder<'_>, blocked: Option<Blocked>) {
        let event = conditions::set_blocked(&mut self.status.conditions, blocked, self.now);
        let wait = Wait::of_volume(&self.status);
        conditions::date_blocked(&mut self.status.conditions, wait);
        if self.op.is_some() || self.status != self.volume.status.clone().unwrap_or_default() {
            let write = Write::edit(&self.volume.meta, Edit::VolumeStatus(self.status.into()));
            out.write(write.with_event(event).then(self.op.map(|op| Operation::Disk(op.into()))));
        }
    }
}

/// Passes once a deleted AzVolume need not wait for the audit to search for late disks a last time. Where the cloud names its
/// disks itself, nothing else finds the disk of an unanswered request, even one that lands in time.
pub(super) fn await_last_search(out: &mut PlanBuilder<'_>, volume: &AzVolume, round: &Round, now: Now) -> Flow {
    let is_due = late_disk_search(volume, now.0).is_some() && !round.handing_back;
    let Some(until) = volume.late_disks_until().filter(|_| is_due) else { return Ok(()) };
    out.requeue_at(until);
    Err(Blocked::last_search().into())
}
