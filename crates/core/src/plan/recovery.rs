//! A record that is in flight with no task behind it. The cloud is asked; nothing is guessed.

use diskmoor_api::{DetachProgress, FenceStep, State, keys};

use super::{Flow, Planner, detach::confirm_detach, record::Draft};
use crate::{
    batch,
    cloud::{CloudError, Code, ErrorKind},
    sighting::{Depth, Presence},
    wait::{self, Reason, Wait},
};

impl<'a> Planner<'a> {
    pub(super) fn recover_attach(&mut self, draft: &mut Draft<'a>) -> Flow {
        if self.goes_by_replies() {
            self.note_unanswered_publish(draft);
            return restart_attach(draft);
        }
        let (record, priority) = (draft.record, draft.priority());
        let Some(disk) = self.look(&record.node, Depth::Glance, priority)?.disk else {
            let message = format!("disk {} does not exist; check the volume's handle", record.handle);
            return self.fail(
                draft,
                State::AttachmentFailed,
                &CloudError::new(ErrorKind::Final, Code::NotFound, message),
                0,
            );
        };
        match self.locate(draft.disk, record, priority)?.1 {
            // One that the upstream driver began has no VM stored and no grant. It is adopted from Pending.
            Presence::Proven(lun) if record.status.vm.is_some() => {
                self.confirm_attach(draft, batch::publish_context(disk, lun))
            }
            Presence::Unsettled => {
                let error = self.await_settling(draft)?;
                self.fail(draft, State::AttachmentFailed, &error, 0)
            }
            _ => restart_attach(draft),
        }
    }

    pub(super) fn recover_detach(&mut self, draft: &mut Draft<'a>) -> Flow {
        if self.goes_by_replies() {
            return self.recover_unpublish(draft);
        }
        let (seen, presence) = self.prove(draft.disk, draft.record, draft.priority())?;
        let from = draft.status.detach.get_or_insert(DetachProgress { from: None }).from;
        match presence {
            Presence::Absent => {
                self.renew_unanswered_detach(draft);
                confirm_detach(draft)
            }
            Presence::Unsettled => {
                let error = self.await_settling(draft)?;
                self.detach_failed(draft, &error)
            }
            _ if seen.machine.id.is_none() => {
                let message = format!(
                    "no VM was found for node {}, and the disk is attached to a VM that may be it; detach it in the cloud",
                    draft.record.node
                );
                self.detach_failed(draft, &CloudError::new(ErrorKind::VmGone, Code::FailedPrecondition, message))
            }
            _ => {
                self.note_unanswered_detach(draft);
                self.restart_detach(draft, from)
            }
        }
    }

    pub(super) fn restart_detach(&mut self, draft: &mut Draft<'a>, from: Option<State>) -> Flow {
        if from == Some(State::Attached) {
            draft.tell(false, "Recovered", "An interrupted detach is started again.".into());
            return draft.enter(State::Attached);
        }
        let message = "the controller was interrupted; no action is needed";
        self.detach_failed(draft, &CloudError::new(ErrorKind::Retryable, Code::Aborted, message))
    }

    /// Waits for the VM's update until the deadline or a fence, and then gives the error to store.
    fn await_settling(&self, draft: &Draft<'a>) -> Flow<CloudError> {
        let is_forced = draft.status.detach.as_ref().is_some_and(|it| it.from == Some(State::ForceDetachPending));
        if draft.record.fence_step() == Some(FenceStep::Detach) && self.policy.can.force_detach && !is_forced {
            return Ok(wait::overtaken_error());
        }
        let blocked =
            draft.status.condition(keys::BLOCKED_CONDITION).filter(|blocked| blocked.reason == Reason::VmBusy.name());
        if blocked.is_some_and(|blocked| self.since(blocked.last_transition_time.0) >= self.policy.cloud_timeout) {
            return Ok(wait::deadline_error(self.policy.cloud_timeout));
        }
        Err(Wait::vm_busy().into())
    }
}

fn restart_attach(draft: &mut Draft<'_>) -> Flow {
    draft.status.detail = None;
    draft.tell(false, "Recovered", "An interrupted attach is started again.".into());
    draft.enter(State::Pending)
}
