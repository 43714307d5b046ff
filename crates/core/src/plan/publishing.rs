//! The CSI Controller service's publications: marking them on records, and telling each caller how its call stands.

use diskmoor_api::{Role, State, keys};

use super::{
    Flow, Planner, Stop,
    bridge::{Complaint, blockage, last_error},
    inline,
    intent::Intent,
    objects,
};
use crate::{
    call::{Answer, Call, Mode, Publication, Standing, Target, Wish},
    cloud::Code,
    ids::DiskId,
    step::{Change, Edit, Kind, Reread},
    view::{Attributes, Origin, Record},
    wait::Wait,
};

impl<'a> Planner<'a> {
    /// Comes last, since an answer depends on whether the rest of the plan has anything left to do.
    pub(super) fn plan_calls(&mut self, disk: &DiskId) {
        self.follow_attachments();
        for call in &self.view.calls {
            let answer = match &call.wish {
                Wish::Publish { to, .. } if self.has_refused_inline_on(&to.node) => {
                    Ok(Answer::Refused(Code::PermissionDenied, inline::REFUSAL.into()))
                }
                // Nothing was attached for it, and a disk that the node has anyway is not its to detach.
                Wish::Unpublish(from) if self.has_refused_inline_on(&from.node) => Ok(Answer::Done(Attributes::new())),
                Wish::Publish { to, mode, context } => self.publish(disk, call, to, *mode, context),
                Wish::Retract(target) => self.retract(target),
                Wish::Unpublish(from) => self.unpublish(disk, call, from),
                Wish::Delete => self.answer_deletion(),
            };
            let answer = match answer {
                Ok(answer) => answer,
                Err(Stop::Wait(wait)) => Answer::Waiting(wait.message),
                Err(Stop::Later) => continue,
            };
            self.plan.answers.push((call.id, answer));
        }
    }

    fn publish(&mut self, disk: &DiskId, call: &Call, to: &Target, mode: Mode, context: &Attributes) -> Flow<Answer> {
        let standing = if self.live_on(&to.node).is_some() { Standing::ForAttachment } else { Standing::ForCaller };
        let wanted = Publication { standing, mode: Some(mode), node_id: Some(to.id.clone()) };
        let Some(record) = self.view.record_on(&to.node) else {
            // The call can come before the watch shows its VolumeAttachment, which may be that of an inline volume.
            if standing == Standing::ForCaller && !self.policy.allow_inline_volumes {
                self.fresh(&to.node, Reread::Known)?;
            }
            return self.make_published_record(disk, call, to, context.clone(), &wanted);
        };
        if self.is_past_saving(record) {
            // The failure of its detach is no verdict on the attach that will follow.
            return self.refuse_or_wait(record, blockage(record));
        }
        let earlier = record.publication.as_ref().filter(|_| record.is_published()).and_then(|it| it.mode);
        if record.acting() == Some(Role::Primary) && earlier.is_some_and(|earlier| !earlier.agrees_with(mode)) {
            let message =
                format!("The volume is published to node {} with another capability. Unpublish it first.", to.node);
            return Ok(Answer::Refused(Code::AlreadyExists, message));
        }
        if record.publication.as_deref() != Some(&wanted) {
            return self.annotate(record, wanted.annotations());
        }
        match self.writable(record) {
            Some(detail) => Ok(Answer::Done(detail.publish_context.clone())),
            None => self.refuse_or_wait(record, blockage(record).or(failure(record, State::AttachmentFailed))),
        }
    }

    /// A new record has to wait until this one is gone.
    fn is_past_saving(&self, record: &Record) -> bool {
        let asked = record.meta.deleting || record.detach_requested || record.force_detach;
        let doomed = asked || record.detach_has_begun() || record.status.fence.is_some();
        record.origin == Origin::Cleanup || (doomed && self.intent(record) == Intent::Leave)
    }

    /// An attacher unpublishes after a failure by itself, and a Primary may be in use after an earlier call.
    fn retract(&mut self, target: &Target) -> Flow<Answer> {
        let unmet = |record: &&Record| record.is_published() && record.acting() != Some(Role::Primary);
        match self.view.record_on(&target.node).filter(unmet).filter(|_| self.user_of(&target.node).is_none()) {
            Some(record) => self.annotate(record, Standing::Withdrawn.annotations()),
            None => Ok(Answer::Done(Attributes::new())),
        }
    }

    fn unpublish(&mut self, disk: &DiskId, call: &Call, from: &Target) -> Flow<Answer> {
        let node = &from.node;
        // Only the cloud knows that the disk is not there, and a record is how it is asked.
        let Some(record) = self.view.record_on(node) else {
            let withdrawn = Publication { standing: Standing::Withdrawn, mode: None, node_id: Some(from.id.clone()) };
            return self.make_published_record(disk, call, from, Attributes::new(), &withdrawn);
        };
        let done = Ok(Answer::Done(Attributes::new()));
        let a_replica = self.intent(record) == Intent::Keep(Role::Replica)
            && record.acting().map_or(!self.is_claimed(node), |role| role == Role::Replica)
            && !self.may_still_write(record);
        if record.is_cut_off() || a_replica {
            let granted = self.view.writers().any(|writer| writer.node_name == *node);
            return if granted { Err(Stop::Later) } else { done };
        }
        if record.publication.as_ref().is_none_or(|it| it.standing != Standing::Withdrawn) {
            return self.annotate(record, Standing::Withdrawn.annotations());
        }
        // As in the bridge: the last VolumeAttachment releases the record, and none is made while the old one stays.
        if self.departing_on(node).is_some() && (self.user_of(node).is_some() || self.is_awaited_again(record).is_ok())
        {
            return done;
        }
        let claim = self.live_on(node).filter(|_| self.intent(record) != Intent::Leave).map(|attachment| {
            Complaint(Code::FailedPrecondition, Wait::claimed("detach", node, Some(&attachment.meta.name)).message)
        });
        let complaint = claim.or(blockage(record)).or(failure(record, State::DetachmentFailed));
        // A caller may take NotFound to mean that the disk is detached.
        let recoded =
            |Complaint(code, text)| Complaint(if code == Code::NotFound { Code::Internal } else { code }, text);
        self.refuse_or_wait(record, complaint.map(recoded))
    }

    fn make_published_record(
        &mut self,
        disk: &DiskId,
        call: &Call,
        target: &Target,
        context: Attributes,
        publication: &Publication,
    ) -> Flow<Answer> {
        let step =
            objects::published_record(&self.policy.driver, disk, &call.handle, &target.node, context, publication);
        self.push(step);
        self.view.refusal.clone().map(Answer::unavailable).ok_or(Stop::Later)
    }

    /// Takes the place of any other step for the record, such as starting a detach that is no longer wanted.
    fn annotate(&mut self, record: &Record, annotations: Attributes) -> Flow<Answer> {
        self.plan.steps.retain(|step| step.target() != (Kind::Record, &record.meta.name));
        self.change(Kind::Record, &record.meta, Change::Edit(Edit { annotations, ..Edit::default() }), None);
        let message = format!("AzVolumeAttachment {} has yet to be written. See its events.", record.meta.name);
        Ok(Answer::Waiting(message))
    }

    /// A complaint is final only once nothing is left to try, and the API server has confirmed the view.
    fn refuse_or_wait(&mut self, record: &Record, complaint: Option<Complaint>) -> Flow<Answer> {
        if let Some(Complaint(code, message)) = complaint.filter(|_| self.is_at_rest()) {
            self.fresh(&record.node, Reread::Known)?;
            return Ok(Answer::Refused(code, message));
        }
        let (name, state) = (&record.meta.name, record.state().unwrap_or(State::Pending));
        let cause = match record.status.condition(keys::BLOCKED_CONDITION) {
            Some(blocked) => &blocked.message,
            None if matches!(state, State::Attaching | State::Detaching) => "It waits for the cloud.",
            None => "Its next step is under way.",
        };
        Ok(Answer::Waiting(format!("AzVolumeAttachment {name} is {state}. {cause}")))
    }

    fn is_at_rest(&self) -> bool {
        self.plan.steps.is_empty() && !self.unanswered
    }

    /// Ties a publication to its VolumeAttachment, which the watch may show only after the call. Nobody will
    /// unpublish for one whose finalizer was removed by hand, or that we now serve ourselves.
    fn follow_attachments(&mut self) {
        let view = self.view;
        for record in &view.records {
            let node = record.node.as_str();
            let Some(publication) = &record.publication else { continue };
            let (present, ours) = (view.attachments_on(node).next().is_some(), self.policy.jobs.attacher);
            let next = match publication.standing {
                _ if view.calls.iter().any(|call| call.wish.node() == Some(node)) => continue,
                Standing::ForCaller if self.live_on(node).is_some() || (present && ours) => Standing::ForAttachment,
                Standing::ForAttachment if ours || !present => Standing::Withdrawn,
                _ => continue,
            };
            if self.fresh(node, Reread::Known).is_ok() {
                let _ = self.annotate(record, next.annotations());
            }
        }
    }
}

/// The last attempt's error, until the next attempt begins.
fn failure(record: &Record, state: State) -> Option<Complaint> {
    last_error(record).filter(|_| record.state() == Some(state))
}
