//! The planner: from a view of one disk and a time, the next steps.
//!
//! All of a disk's objects are decided together. The caller carries the steps out and plans again, until a plan
//! is empty. Every write is conditional on the version in the view, so a stale view can only fail; whatever lets
//! go of a disk asks for a fresh read first.

mod alter;
mod attach;
mod bridge;
mod chore;
mod content;
mod contention;
mod dangling;
mod deleting;
mod detach;
mod epochs;
mod failover;
mod failure;
mod inline;
mod intent;
mod late_detach;
mod late_publish;
mod objects;
mod overrides;
mod provision;
mod publishing;
mod reclaim;
mod record;
mod recovery;
mod release;
mod replicas;
mod replies;
mod resizer;
mod roles;
mod same_vm;
mod sight;
mod snapshots;
mod unresolved;
mod volume;
mod writers;

#[cfg(test)]
mod tests;

use std::time::Duration;

use diskmoor_api::{Writer, keys};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};

use crate::{
    alteration::Alteration,
    ids::DiskId,
    names,
    safeguard::Safeguard,
    sighting::Query,
    step::{Change, Edit, Kind, Notice, Plan, Remark, Reread, Step},
    view::{Meta, Policy, Subject, View},
    wait::{Reason, Wait},
};

pub fn plan(view: &View, policy: &Policy, now: Timestamp) -> Plan {
    let view = &*inline::set_aside(view, policy);
    let mut planner = Planner::new(view, policy, now);
    planner.refuse_inline();
    match &view.subject {
        Subject::Disk(disk) => {
            planner.plan_records(disk);
            planner.plan_dangling(disk);
            planner.plan_claim();
            let replicas = planner.plan_replicas(disk);
            planner.plan_volumes(disk, replicas);
            planner.plan_attachments(disk);
            planner.guard_pvs();
        }
        Subject::Order(pv) => {
            planner.plan_order(pv);
            return planner.plan;
        }
        Subject::Snapshot(_) => {}
        Subject::Source(_) => planner.release_source(),
        Subject::Node(_) if !policy.can.roles => {}
        Subject::Node(node) => view.vigil.iter().for_each(|vigil| planner.plan_failover(node, vigil)),
        Subject::BadHandle { cause, .. } => planner.plan_bad_handle(cause),
        Subject::UnknownPv(name) => planner.plan_unknown_pv(name),
    }
    planner.plan_snapshots();
    planner.release_pvs();
    if let Subject::Disk(disk) = &view.subject {
        planner.plan_calls(disk);
    }
    Plan { observe: planner.asked.filter(|_| planner.unanswered), ..planner.plan }
}

struct Planner<'a> {
    view: &'a View,
    policy: &'a Policy,
    now: Timestamp,
    attacher_finalizer: String,
    /// A Primary whose pod has gone stays attached, as a replica.
    keeps_warm: bool,
    plan: Plan,
    /// All that this plan wanted to know from the cloud, and whether the view lacked some of it.
    asked: Option<Query>,
    unanswered: bool,
    /// The rights to write that this plan hands out.
    grants: Vec<Writer>,
    /// The node whose cloud operation is next. A disk has one at a time.
    turn: Option<String>,
    /// The changes to the disk that are wanted now, and whether this plan starts one.
    alterations: Vec<Alteration>,
    altering: bool,
}

/// Why a decision was not reached.
enum Stop {
    /// A read or write that it needs is part of this plan.
    Later,
    Wait(Wait),
}

type Flow<T = ()> = Result<T, Stop>;

impl From<Wait> for Stop {
    fn from(wait: Wait) -> Self {
        Self::Wait(wait)
    }
}

impl<'a> Planner<'a> {
    fn new(view: &'a View, policy: &'a Policy, now: Timestamp) -> Self {
        Self {
            view,
            policy,
            now,
            attacher_finalizer: names::attacher_finalizer(&policy.driver),
            keeps_warm: replicas::keeps_warm(view, policy),
            plan: Plan::default(),
            asked: None,
            unanswered: false,
            grants: Vec::new(),
            turn: None,
            alterations: view.request.iter().map(|(_, alteration)| alteration.clone()).collect(),
            altering: false,
        }
    }
}

impl Planner<'_> {
    fn push(&mut self, step: Step) {
        if !self.policy.jobs.attacher && self.is_the_attachers(&step) {
            return;
        }
        if self.plan.steps.iter().all(|planned| planned.target() != step.target()) {
            self.plan.steps.push(step);
        }
    }

    /// Another attacher's VolumeAttachments are read as ours are. Only a failover deletes one, and only a disk's move
    /// to another slot is written to one: the attacher would not ask again, and a node might use the old slot.
    fn is_the_attachers(&self, step: &Step) -> bool {
        match step {
            Step::Change { change: Change::AttachmentStatus(status), meta, .. } => {
                let mut attached = self.view.attachments.iter().filter(|va| va.meta.uid == meta.uid && va.attached);
                let moved =
                    attached.any(|va| status.attachment_metadata.as_ref().is_some_and(|new| *new != va.metadata));
                !(status.attached && moved)
            }
            Step::Change { kind: Kind::Attachment, change, .. } => *change != Change::Delete,
            Step::Change {
                kind: Kind::Pv, meta, change: Change::Edit(Edit { finalizers: Some(left), .. }), ..
            } => meta.has_finalizer(&self.attacher_finalizer) != left.contains(&self.attacher_finalizer),
            _ => false,
        }
    }

    fn change(&mut self, kind: Kind, meta: &Meta, change: Change, notice: Option<Notice>) {
        self.push(Step::Change { kind, meta: meta.clone().into(), change, notice });
    }

    fn remark(&mut self, kind: Kind, meta: &Meta, warning: bool, reason: &'static str, message: String) {
        let notice = Notice { warning, reason, message };
        self.plan.remarks.push(Remark { kind, name: meta.name.clone(), uid: meta.uid.clone(), notice });
    }

    /// Passes unless the API server has just refused to create one of the view's objects.
    fn refusal(&self) -> Flow {
        self.view.refusal.as_ref().map_or(Ok(()), |refusal| Err(Wait::new(Reason::VolumeUnavailable, refusal).into()))
    }

    /// Passes if there is nothing to edit.
    fn edit(&mut self, kind: Kind, meta: &Meta, edit: Edit) -> Flow {
        if edit == Edit::default() {
            return Ok(());
        }
        self.change(kind, meta, Change::Edit(edit), None);
        Err(Stop::Later)
    }

    fn drop_finalizer(&mut self, kind: Kind, meta: &Meta) {
        let name = match kind {
            Kind::Record => keys::ATTACHMENT_FINALIZER,
            Kind::Volume => keys::VOLUME_FINALIZER,
            Kind::Attachment | Kind::Pv => &self.attacher_finalizer,
            Kind::Claim | Kind::Pod | Kind::Node | Kind::Report | Kind::Snapshot | Kind::Content => return,
        };
        let _ = self.edit(kind, meta, Edit::removing_finalizer(meta, name));
    }

    /// Passes only if what the view says about `node` has just been read from the API server.
    fn fresh(&mut self, node: &str, extent: Reread) -> Flow {
        let fresh = &self.view.fresh;
        if (fresh.nodes.contains(node) && (fresh.listed || extent == Reread::Known)) || !Safeguard::FreshRead.stands() {
            return Ok(());
        }
        self.plan.reread = self.plan.reread.max(Some(extent));
        Err(Stop::Later)
    }

    fn wake_at(&mut self, time: Timestamp) {
        self.plan.wake_at = Some(self.plan.wake_at.map_or(time, |earlier| earlier.min(time)));
    }

    fn after(&self, delay: Duration) -> Timestamp {
        self.now.saturating_add(delay).unwrap_or(self.now)
    }

    fn since(&self, time: Timestamp) -> Duration {
        self.now.duration_since(time).max(SignedDuration::ZERO).unsigned_abs()
    }

    /// The time as the API server will store it.
    fn stamp(&self) -> Time {
        Time(Timestamp::from_second(self.now.as_second()).unwrap_or(self.now))
    }

    fn stamp_after(&self, delay: Duration) -> Time {
        Time(self.stamp().0.saturating_add(delay).unwrap_or(self.now))
    }

    /// Sets a condition. Its time moves only when its status or its reason does.
    fn set_condition(&self, conditions: &mut Vec<Condition>, type_: &str, holds: bool, reason: &str, message: &str) {
        let mut new = Condition {
            type_: type_.into(),
            status: if holds { "True" } else { "False" }.into(),
            reason: reason.into(),
            message: message.into(),
            last_transition_time: self.stamp(),
            observed_generation: None,
        };
        match conditions.iter_mut().find(|condition| condition.type_ == type_) {
            Some(old) => {
                if (&old.status, &old.reason) == (&new.status, &new.reason) {
                    new.last_transition_time = old.last_transition_time.clone();
                }
                *old = new;
            }
            None => conditions.push(new),
        }
    }

    /// Sets or removes the Blocked condition, and gives the event for a wait that is news.
    fn explain(&self, conditions: &mut Vec<Condition>, wait: Option<Wait>) -> Option<Notice> {
        let Some(Wait { reason, message }) = wait.filter(|_| Safeguard::Explanation.stands()) else {
            conditions.retain(|condition| condition.type_ != keys::BLOCKED_CONDITION);
            return None;
        };
        let known = conditions.iter().any(|old| old.type_ == keys::BLOCKED_CONDITION && old.message == message);
        self.set_condition(conditions, keys::BLOCKED_CONDITION, true, reason.name(), &message);
        (!known).then(|| Notice { warning: reason.is_warning(), reason: reason.name(), message })
    }

    fn handle<'a>(&'a self, disk: &'a DiskId) -> &'a str {
        self.view.handle().unwrap_or(disk.as_str())
    }
}
