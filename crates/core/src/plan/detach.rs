//! Starts, retries and escalates a detach, and stores its result.

use diskmoor_api::{DetachProgress, FenceStep, State, VmRef};

use super::{Flow, Planner, Stop, record::Draft};
use crate::{
    batch::{Job, Outcome, Work},
    cloud::{CloudError, Code, ErrorKind},
    ids::VmId,
    safeguard::Safeguard,
    sighting::Depth,
    step::{Change, Kind, Reread},
    view::{Origin, Record},
    wait::Wait,
};

/// Failures after which a detach is forced. One missed deadline counts for all of them.
const STRIKES: u32 = 3;

impl<'a> Planner<'a> {
    /// For a record that is leaving and has no cloud work in flight.
    pub(super) fn detach(&mut self, draft: &mut Draft<'a>) -> Flow {
        let record = draft.record;
        let begun = record.detach_has_begun();
        let fence = record.fence_step();
        let spared = matches!(fence, Some(FenceStep::Revoked | FenceStep::PowerOff)) && !begun && !record.force_detach;
        if spared || (!Safeguard::Fence.stands() && fence.is_some()) {
            return Err(Wait::fencing(&record.node).into());
        }
        if self.has_nothing_to_detach(record) {
            self.fresh(&record.node, Reread::Known)?;
            return match self.departing_on(&record.node) {
                Some(_) => Err(Stop::Later),
                None if record.meta.deleting => self.discard(record),
                // The finalizer would be put back on a record that is not being deleted.
                None => {
                    self.change(Kind::Record, &record.meta, Change::Delete, None);
                    Err(Stop::Later)
                }
            };
        }
        if record.state() == Some(State::DetachmentFailed) {
            self.await_retry(draft)?;
        }
        if !begun {
            self.await_release(record)?;
        }
        if fence.is_none() {
            self.await_turn(record)?;
        }
        let priority = draft.priority();
        let vm = match &record.status.vm {
            Some(vm) => Some(vm.clone()),
            None if self.goes_by_replies() => self.node_id(record),
            None => {
                let machine = self.look(&record.node, Depth::Glance, priority)?.machine;
                let unique_id = machine.vm.as_ref().map(|vm| vm.unique_id.clone());
                machine.id.as_ref().map(|id| VmRef { id: id.to_string(), unique_id })
            }
        };

        if let Some(vm) = &vm {
            self.check_no_other_user(record, &VmId::exact(&vm.id))?;
        }

        // A claim that appears once the detach has begun does not stop it: the node was never told that it could
        // mount again, and the new request can be served only when this record is gone. It does stop force.
        let struck_out = begun && record.status.retry.as_ref().is_some_and(|retry| retry.strikes >= STRIKES);
        let due = self.policy.can.force_detach && (struck_out || fence == Some(FenceStep::Detach));
        if !begun || due {
            let extent = if record.origin == Origin::Cleanup { Reread::Listed } else { Reread::Known };
            self.turn = Some(record.node.clone());
            self.fresh(&record.node, extent)?;
        }
        if !begun {
            self.list_override(record, vm.as_ref())?;
        }
        let may_force = due && (!self.is_claimed(&record.node) || self.overrides_claim(record));
        if may_force && fence.is_some() && matches!(record.state(), Some(State::Attached | State::DetachmentFailed)) {
            return draft.enter(State::ForceDetachPending);
        }
        if may_force && record.state() == Some(State::DetachmentFailed) {
            let message = format!("The detach from node {} keeps failing, so it is now forced.", record.node);
            draft.tell(true, "ForceDetach", message);
            return draft.enter(State::ForceDetachPending);
        }

        draft.enter(State::Detaching)?;
        self.note_unpublish(draft);
        draft.status.detach = Some(DetachProgress { from: record.state() });
        if !begun {
            draft.status.retry = None;
            draft.status.error = None;
            if record.origin == Origin::Cleanup {
                let message =
                    format!("The disk is attached to node {}, where nothing claims it. Detaching it.", record.node);
                draft.tell(true, "DanglingAttachment", message);
            } else if (self.is_claimed(&record.node) || self.is_staged(&record.node)) && fence.is_none() {
                let cause = match self.view.nodes.get(&record.node) {
                    _ if record.force_detach => "an operator forced it",
                    Some(node) if node.ready => "no pod has it there, and its plugin has not released it",
                    _ => "its VolumeAttachment was deleted and it is not Ready",
                };
                draft.tell(
                    true,
                    "ClaimOverridden",
                    format!("Detaching from node {}, which claims the disk: {cause}.", record.node),
                );
            }
        }
        self.turn = Some(record.node.clone());
        // Without a VM there is nothing to send, and recovery judges by the disk's holders.
        draft.job = vm.as_ref().map(|vm| Job {
            disk: draft.disk.clone(),
            node: record.node.clone(),
            vm: VmId::exact(&vm.id),
            unique_id: vm.unique_id.clone(),
            priority,
            work: Work::Detach { force: may_force && record.state() == Some(State::ForceDetachPending) },
            terms: self.terms(record),
            node_may_write: self.node_may_write(record),
        });
        draft.status.vm = vm;
        Ok(())
    }

    /// Whether no call was made for the record, and any attachment that its node has is not its own to end.
    pub(super) fn has_nothing_to_detach(&self, record: &Record) -> bool {
        let vm = self.view.nodes.get(&record.node).and_then(|node| node.vm.as_ref());
        let is_new = !record.has_begun() && !self.is_writing(record) && self.grant_of(record).is_none();
        let is_anothers = vm.is_some_and(|vm| self.other_record_on(vm, &record.node).is_some());
        record.publication.is_none() && ((is_new && is_anothers) || self.is_new_for_foreign_disk(record))
    }

    pub(super) fn detach_ended(&mut self, draft: &mut Draft<'a>, outcome: &Outcome) -> Flow {
        self.renew_unanswered_detach(draft);
        match outcome {
            Outcome::DetachMayLand(error) => {
                self.note_unanswered_detach(draft);
                self.detach_failed(draft, error)
            }
            Outcome::Detached => self.check_no_late_publish(draft).and_then(|()| confirm_detach(draft)),
            Outcome::Failed(error) if self.goes_by_replies() && error.code == Code::NotFound => {
                self.not_found(draft, error)
            }
            Outcome::Failed(error) => self.detach_failed(draft, error),
            Outcome::Attached(_) => self.recover_detach(draft),
        }
    }

    pub(super) fn detach_failed(&mut self, draft: &mut Draft<'a>, error: &CloudError) -> Flow {
        // Force can lose writes, so only failures that it could cure count towards it.
        let strikes = match (error.kind, error.code) {
            (ErrorKind::Throttled { .. } | ErrorKind::VmGone | ErrorKind::Retryable, _) => 0,
            (_, Code::PermissionDenied | Code::Unauthenticated) => 0,
            (_, Code::DeadlineExceeded) => STRIKES,
            _ => 1,
        };
        self.fail(draft, State::DetachmentFailed, error, strikes)
    }
}

pub(super) fn confirm_detach(draft: &mut Draft<'_>) -> Flow {
    draft.enter(State::Detached)?;
    draft.status.error = None;
    draft.status.retry = None;
    if draft.status.fence.as_ref().is_some_and(|fence| fence.step != FenceStep::VmOff) {
        draft.tell(false, "Fenced", format!("The cloud shows the disk detached from node {}.", draft.record.node));
    }
    Ok(())
}
