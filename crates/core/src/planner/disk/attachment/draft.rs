//! A record's next status, and the transitions that it can make.

use std::time::Duration;

use diskmoor_api::{AzVolumeAttachmentStatus, Retry, Role, State, Writer, keys};
use diskmoor_types::{CloudError, ErrorKind, Priority};

use crate::{
    backoff, names,
    objects::{AzAttachment, Kind},
    ops::AttachmentOp,
    plan::{Edit, Event},
    planner::{
        builder::{Flow, Fresh, PlanBuilder, Stop},
        disk::rules::{DesiredState, DiskFacts, Unstaged},
        now::Now,
        retry,
    },
    reason::Reason,
    safeguard::Safeguard,
};

/// How long a failing detach waits at most while another node may be waiting for the disk.
const LONGEST_URGENT_RETRY: Duration = Duration::from_secs(15);

/// A record's next status, in the making.
pub(super) struct AttachmentDraft<'a> {
    pub(super) record: &'a AzAttachment,
    pub(super) desired: DesiredState,
    pub(super) status: AzVolumeAttachmentStatus,
    /// The operation to start once the status is stored.
    pub(super) op: Option<AttachmentOp>,
    /// The event to publish once the status is stored.
    pub(super) event: Option<Event>,
}

impl<'a> AttachmentDraft<'a> {
    pub(super) fn new(record: &'a AzAttachment, desired: DesiredState) -> Self {
        Self { record, desired, status: record.status.clone(), op: None, event: None }
    }

    /// Makes a transition that takes nothing from the node. The others have methods of their own, which take evidence.
    pub(super) fn enter(&mut self, state: State) -> Flow {
        match state {
            State::Detaching | State::ForceDetachPending => bug(state),
            _ => self.transition(state),
        }
    }

    /// Enters Detaching for the first time.
    pub(super) fn begin_detach(&mut self, _: Fresh) -> Flow {
        (self.status.retry, self.status.error) = (None, None);
        self.transition(State::Detaching)
    }

    /// Enters Detaching again, for a detach that a fresh read has justified before.
    pub(super) fn resume_detach(&mut self) -> Flow {
        if self.record.detach_has_begun() { self.transition(State::Detaching) } else { bug(State::Detaching) }
    }

    /// Enters ForceDetachPending, after which the detach is forced.
    pub(super) fn escalate(&mut self, _: Fresh) -> Flow {
        self.transition(State::ForceDetachPending)
    }

    fn transition(&mut self, state: State) -> Flow {
        self.status.transition(state).or_else(|_| bug(state))
    }

    pub(super) fn promote(&mut self, grant: Option<&Writer>) {
        self.set_role(Role::Primary);
        self.status.epoch = grant.and_then(|grant| grant.epoch);
        self.event = Some(Event::normal("Promoted", format!("Node {} is now a Primary.", self.record.node)));
    }

    pub(super) fn demote(&mut self, evidence: Unstaged, _: Fresh) {
        self.set_role(Role::Replica);
        let message = format!("Node {} keeps the disk as a Replica: {}.", self.record.node, evidence.describe());
        self.event = Some(Event::normal("Demoted", message));
    }

    fn set_role(&mut self, role: Role) {
        if let Some(detail) = &mut self.status.detail {
            detail.previous_role = Some(detail.role);
            detail.role = role;
        }
    }

    /// Goes back to Pending, because the cloud no longer has the attachment.
    pub(super) fn drift(&mut self) -> Flow {
        self.enter(State::Pending)?;
        (self.status.detail, self.status.contended_by) = (None, None);
        let message =
            format!("The cloud no longer shows the disk on node {}. It will be attached again.", self.record.node);
        self.event = Some(Event::warning("Drift", message));
        Ok(())
    }

    /// Enters a failed state, and stops the rule until the next attempt is due. `strikes` count towards a forced detach.
    pub(super) fn fail(
        &mut self,
        out: &mut PlanBuilder<'_>,
        state: State,
        error: &CloudError,
        strikes: u32,
        now: Now,
    ) -> Flow {
        self.enter(state)?;
        // Another node is waiting for a fenced disk, and may be for one whose VM is being removed.
        let urgent =
            state == State::DetachmentFailed && (error.kind == ErrorKind::VmGone || self.status.fence.is_some());
        let cap = if urgent { LONGEST_URGENT_RETRY } else { backoff::LONGEST };
        let next = retry::next(self.status.retry.as_ref(), error, cap, &self.record.meta.uid, now);
        self.status.retry = Some(Retry { strikes: next.strikes.saturating_add(strikes), ..next });
        self.status.error = Some(retry::stored_error(error));
        self.await_retry(out, now)
    }

    pub(super) fn await_retry(&self, out: &mut PlanBuilder<'_>, now: Now) -> Flow {
        let failed = match self.status.state() {
            Some(State::DetachmentFailed) => (Reason::DetachFailed, "detach"),
            _ => (Reason::AttachFailed, "attach"),
        };
        retry::await_backoff(out, self.status.retry.as_ref(), self.status.error.as_ref(), failed, now)
    }

    /// Notes that a request to take the disk off the VM got no answer, and may land within the cloud timeout.
    pub(super) fn note_unanswered_detach(&mut self, disk: &DiskFacts<'_>) {
        if Safeguard::LateDetach.stands() {
            let until = disk.now.stamp_after(disk.config.cloud_timeout);
            self.status.annotation.insert(names::LATE_DETACH_NOTE.into(), until.0.to_string());
        }
    }

    /// Starts the wait for an unanswered detach again, if there is one. The effect that ended the latest operation may have
    /// been that of the earlier request.
    pub(super) fn renew_unanswered_detach(&mut self, disk: &DiskFacts<'_>) {
        if self.status.annotation.contains_key(names::LATE_DETACH_NOTE) {
            self.note_unanswered_detach(disk);
        }
    }

    /// The priority of the record's cloud calls. Replicas, and work that keeps failing, must not use up the calls that pods
    /// are waiting for.
    pub(super) fn priority(&self) -> Priority {
        let for_a_writer = [self.desired.role(), self.record.effective_role()].contains(&Some(Role::Primary));
        let in_the_way = self.desired == DesiredState::Detached && self.record.effective_role().is_none();
        let failing = self.status.retry.as_ref().is_some_and(|retry| retry.failures >= 2);
        match self.desired {
            _ if self.status.fence.is_some() => Priority::Fence,
            DesiredState::Detached if for_a_writer || in_the_way => Priority::Primary,
            _ if for_a_writer && !failing => Priority::Primary,
            _ => Priority::Background,
        }
    }

    /// Removes the record without a word to the cloud.
    pub(super) fn discard(&self, out: &mut PlanBuilder<'_>) -> Stop {
        let meta = &self.record.meta;
        if self.record.is_protected() {
            out.remove_finalizer(Kind::AzAttachment, meta, keys::ATTACHMENT_FINALIZER);
        } else if !meta.deleting {
            out.edit(meta, Edit::Delete(Kind::AzAttachment));
        }
        Stop::AfterWrite
    }
}

/// Stops a rule that has asked for a transition which it never should.
fn bug(state: State) -> Flow {
    debug_assert!(false, "a rule has asked for {state} where it may not");
    Err(Stop::Bug)
}
