//! Takes each record to the decision that its state calls for, and writes the status that results.

use diskmoor_api::{AzVolumeAttachmentStatus, Retry, Role, State, keys};

use super::{Flow, Planner, Stop, failure, intent::Intent};
use crate::{
    backoff,
    batch::Job,
    call,
    cloud::{CloudError, ErrorKind, Priority},
    ids::DiskId,
    names,
    sighting::Depth,
    step::{Change, Edit, Kind, Notice, Reread},
    view::{Origin, Record, Report, Task},
    wait::{Reason, Wait},
};

/// A record's next status, in the making.
pub(super) struct Draft<'a> {
    pub(super) disk: &'a DiskId,
    pub(super) record: &'a Record,
    pub(super) intent: Intent,
    pub(super) status: AzVolumeAttachmentStatus,
    pub(super) job: Option<Job>,
    pub(super) notice: Option<Notice>,
}

impl Draft<'_> {
    /// The planner asks only for changes that the table has. If it ever did otherwise, nothing would be written.
    pub(super) fn enter(&mut self, state: State) -> Flow {
        let result = self.status.transition(state);
        debug_assert!(result.is_ok(), "{result:?}");
        result.map_err(|_| Stop::Later)
    }

    pub(super) fn tell(&mut self, warning: bool, reason: &'static str, message: String) {
        self.notice = Some(Notice { warning, reason, message });
    }

    /// Work for replicas and work that keeps failing must not use up the calls that pods are waiting for.
    pub(super) fn priority(&self) -> Priority {
        let for_a_writer = [self.intent.role(), self.record.acting()].contains(&Some(Role::Primary));
        let in_the_way = self.intent == Intent::Leave && self.record.acting().is_none();
        let failing = self.status.retry.as_ref().is_some_and(|retry| retry.failures >= 2);
        match self.intent {
            _ if self.status.fence.is_some() => Priority::Fence,
            Intent::Leave if for_a_writer || in_the_way => Priority::Primary,
            _ if for_a_writer && !failing => Priority::Primary,
            _ => Priority::Upkeep,
        }
    }
}

impl<'a> Planner<'a> {
    pub(super) fn plan_records(&mut self, disk: &'a DiskId) {
        let view = self.view;
        let mut drafts: Vec<Draft<'a>> = Vec::new();
        for record in &view.records {
            let (intent, status) = (self.intent(record), record.status.clone());
            drafts.push(Draft { disk, record, intent, status, job: None, notice: None });
        }
        // The order in which they get the right to write and the disk's turn in the cloud.
        drafts.sort_by_key(|Draft { record, intent, .. }| {
            let wanted = intent.role();
            (
                !self.is_writing(record),
                wanted != Some(Role::Primary),
                wanted.is_some(),
                record.meta.created,
                &record.meta.name,
            )
        });
        for mut draft in drafts {
            let flow = self.decide(&mut draft);
            self.store(draft, flow);
        }
    }

    fn decide(&mut self, draft: &mut Draft<'a>) -> Flow {
        let record = draft.record;
        if let Some(first) = self.view.record_on(&record.node).filter(|first| first.meta.uid != record.meta.uid) {
            if record.meta.deleting || record.origin != Origin::Elsewhere {
                return self.discard(record);
            }
            draft.intent = Intent::Idle;
            return Err(Wait::duplicate(&first.meta.name).into());
        }
        if record.state() == Some(State::Detached) {
            return self.finish(record);
        }
        self.vet_cleanup(record)?;
        self.tidy(draft)?;
        let task = self.view.tasks.get(&record.meta.uid);
        match (record.state(), task) {
            (_, Some(Task::Running(wait))) => wait.clone().map_or(Ok(()), |wait| Err(wait.into())),
            (Some(State::Attaching), Some(Task::Ended(outcome))) => self.attach_ended(draft, outcome),
            (Some(State::Detaching), Some(Task::Ended(outcome))) => self.detach_ended(draft, outcome),
            (Some(State::Attaching), None) => self.recover_attach(draft),
            (Some(State::Detaching), None) => self.recover_detach(draft),
            _ => self.pursue(draft),
        }
    }

    /// For a record with no cloud work in flight.
    fn pursue(&mut self, draft: &mut Draft<'a>) -> Flow {
        let attached = draft.record.state() == Some(State::Attached);
        match draft.intent.clone() {
            Intent::Idle => return Err(Wait::not_requested().into()),
            Intent::Leave => return self.detach(draft),
            _ if attached => self.keep_attached(draft)?,
            Intent::Keep(role) | Intent::Held(Some(role), _) => return self.attach(draft, role),
            Intent::Held(None, _) | Intent::Demote(_) if self.goes_by_replies() => {}
            // A disk that no longer exists is not claimed, and only the cloud can tell.
            Intent::Held(None, _) | Intent::Demote(_) => {
                self.look(&draft.record.node, Depth::Glance, Priority::Upkeep)?;
            }
        }
        match &draft.intent {
            Intent::Held(_, wait) => Err(wait.clone().into()),
            _ => Ok(()),
        }
    }

    /// Brings the metadata and the requested role in line, before anything else is done for a record.
    fn tidy(&mut self, draft: &mut Draft<'a>) -> Flow {
        let record = draft.record;
        // The status goes first: the marker in the metadata says that the upgrade is complete.
        let moved =
            record.older_layout.iter().flatten().filter(|(key, _)| !record.status.annotation.contains_key(*key));
        draft.status.annotation.extend(moved.map(|(key, value)| (key.clone(), value.clone())));
        if draft.status != record.status {
            self.change(Kind::Record, &record.meta, Change::RecordStatus(draft.status.clone().into(), None), None);
            return Err(Stop::Later);
        }

        let mut edit = Edit::default();
        if draft.intent != Intent::Idle && !record.meta.deleting {
            edit = Edit::adding_finalizer(&record.meta, keys::ATTACHMENT_FINALIZER);
        }
        let role = match draft.intent {
            Intent::Demote(_) => Role::Replica,
            // An operator's demotion stands as a request for as long as it waits.
            _ if record.acting() == Some(Role::Primary) => record.role,
            _ => draft.intent.role().unwrap_or(record.role),
        };
        edit.role = Some(role).filter(|role| *role != record.role);
        // The edit may land after its VolumeAttachment has gone, and must not then pass for an operator's.
        if edit.role == Some(Role::Primary) && self.user_of(&record.node).is_some() {
            edit.annotations
                .insert(names::PROMOTED_IN.into(), names::version(&record.meta.uid, record.meta.generation + 1));
        }
        if record.labelled != Some(role) {
            edit.labels =
                names::record_labels(&self.policy.driver, draft.disk, &record.volume_name, &record.node, role);
            if record.labelled.is_some() {
                let change = if role == Role::Primary { "promoted" } else { "demoted" };
                edit.labels.insert(keys::ROLE_CHANGE_LABEL.into(), change.into());
            }
        }
        if record.publication.is_some() && draft.intent == Intent::Keep(Role::Replica) {
            edit.dropped_annotations = call::ANNOTATIONS.into();
        }
        if record.older_layout.is_some() {
            edit.annotations.insert(keys::API_VERSION.into(), names::LAYOUT.into());
        }
        let has_been_replica = record.may_have_asked_to_be_replica()
            && record.status.detail.as_ref().is_some_and(|detail| {
                detail.previous_role.is_some() || (detail.role == Role::Replica && record.origin == Origin::Elsewhere)
            });
        if edit.role == Some(Role::Replica) && self.keeps_warm && !has_been_replica {
            // Nobody made it a replica by hand, so it is ours to release.
            edit.annotations.insert(keys::ATTACH_REQUEST.into(), names::REPLICA_REQUESTER.into());
        } else if !record.attach_requested && draft.intent.role().is_some() {
            edit.annotations.insert(keys::ATTACH_REQUEST.into(), names::CONTROLLER_REQUESTER.into());
        }
        self.edit(Kind::Record, &record.meta, edit)
    }

    /// A Detached record is the proof on which VolumeAttachments and the right to write are released, so it goes last.
    fn finish(&mut self, record: &Record) -> Flow {
        // A request to force-delete the pod can land late, so that pod must never have the disk again.
        let mut doomed = record.status.fence.iter().flat_map(|fence| &fence.pods);
        if doomed.any(|uid| self.view.pods.iter().any(|pod| pod.meta.uid == *uid)) {
            return Err(Wait::fenced(&record.node).into());
        }
        // Its VolumeAttachment would otherwise get a new record, and the stale writer its disk back.
        if record.status.fence.is_some() && self.live_on(&record.node).is_some() {
            if self.view.sites.get(record.node.as_str()).is_none_or(|site| site.standing.is_fenced())
                || self.report_of(record).is_some_and(|it| it.fenced.iter().any(|entry| entry.uid == record.meta.uid))
            {
                return Err(Wait::fenced(&record.node).into());
            }
            self.fresh(&record.node, Reread::Known)?;
        }
        let granted = self.view.writers().any(|writer| writer.node_name == record.node);
        let is_needed = granted || self.departing_on(&record.node).is_some() || self.is_attached_by_other(record) || self.has_unsaved_late_detach(record);
        if is_needed { Err(Stop::Later) } else { self.discard(record) }
    }

    /// Removes a record without a word to the cloud.
    pub(super) fn discard(&mut self, record: &Record) -> Flow {
        if record.is_protected() {
            self.drop_finalizer(Kind::Record, &record.meta);
        } else if !record.meta.deleting {
            self.change(Kind::Record, &record.meta, Change::Delete, None);
        }
        Err(Stop::Later)
    }

    /// Passes if nothing else of this disk has cloud work in flight or is about to.
    pub(super) fn await_turn(&self, record: &Record) -> Flow {
        let mut others = self.view.records.iter().filter(|other| other.node != record.node);
        let in_flight = others.find(|other| matches!(other.state(), Some(State::Attaching | State::Detaching)));
        // A job outlives its record if someone removes the finalizer.
        let stray_job = (!self.view.tasks.is_empty()).then_some(&record.node);
        let mut ahead = in_flight.map(|other| &other.node).or(self.turn.as_ref()).or(stray_job);
        // Calls for the many nodes of a shared volume concern no common VM, and one may hang.
        if self.goes_by_replies() && self.view.is_multi_node() {
            let is_stray = |uid: &String| self.view.records.iter().all(|other| other.meta.uid != *uid);
            ahead = stray_job.filter(|_| self.view.tasks.keys().any(is_stray));
        }
        match ahead {
            Some(node) => Err(Wait::disk_busy(node).into()),
            None if !self.view.chores.is_empty() || self.view.volumes.iter().any(|volume| volume.is_altering()) => {
                Err(Wait::disk_at_work().into())
            }
            None => Ok(()),
        }
    }

    /// Stores a failure and when to try again.
    pub(super) fn fail(&mut self, draft: &mut Draft<'a>, state: State, error: &CloudError, strikes: u32) -> Flow {
        draft.enter(state)?;
        // Another node is waiting for a fenced disk, and may be for one whose VM is being removed.
        let urgent = error.kind == ErrorKind::VmGone || draft.status.fence.is_some();
        let releasing = state == State::DetachmentFailed && urgent;
        let cap = if releasing { std::time::Duration::from_secs(15) } else { backoff::LONGEST };
        let retry = self.next_retry(draft.status.retry.as_ref(), error, cap, &draft.record.meta.uid);
        draft.status.retry = Some(Retry { strikes: retry.strikes.saturating_add(strikes), ..retry });
        draft.status.error = Some(failure::stored(error));
        self.await_retry(draft)
    }

    pub(super) fn await_retry(&mut self, draft: &Draft<'a>) -> Flow {
        let (reason, work) = match draft.status.state() {
            Some(State::DetachmentFailed) => (Reason::DetachFailed, "detach"),
            _ => (Reason::AttachFailed, "attach"),
        };
        self.await_backoff(draft.status.retry.as_ref(), draft.status.error.as_ref(), reason, work)
    }

    fn store(&mut self, mut draft: Draft<'a>, flow: Flow) {
        let record = draft.record;
        let wait = match flow {
            Ok(()) => None,
            Err(Stop::Wait(wait)) => Some(wait),
            Err(Stop::Later) => return,
        };
        if draft.status.state().is_none() && draft.intent.role().is_some() && draft.enter(State::Pending).is_err() {
            return;
        }
        self.note_user(&mut draft);
        draft.status.content = self.content_for(record);
        self.note_fault(&mut draft);
        let usable = draft.status.usable_as().filter(|_| self.former_vm(record).is_none());
        let standing = match (usable, draft.status.state()) {
            (Some(role), _) => role.to_string(),
            (None, Some(State::Attached)) => "Unusable".into(),
            (None, state) => state.unwrap_or(State::Pending).to_string(),
        };
        self.set_condition(&mut draft.status.conditions, keys::READY_CONDITION, usable.is_some(), &standing, "");
        let polled = wait.as_ref().is_some_and(|wait| wait.reason.needs_polling());
        let news = self.explain(&mut draft.status.conditions, wait);
        if let Some(blocked) = draft.status.condition(keys::BLOCKED_CONDITION).filter(|_| polled) {
            self.wake_at(self.after(backoff::after_waiting(self.since(blocked.last_transition_time.0))));
        }
        if draft.status != record.status {
            let change = Change::RecordStatus(draft.status.into(), draft.job.map(Box::new));
            self.change(Kind::Record, &record.meta, change, draft.notice.or(news));
        }
    }

    fn report_of(&self, record: &Record) -> Option<&'a Report> {
        self.view.nodes.get(&record.node)?.report.as_deref()
    }

    /// Passes on the node's report that it cannot read the disk. It is no evidence that the node has stopped writing.
    fn note_fault(&mut self, draft: &mut Draft<'a>) {
        let (record, type_) = (draft.record, keys::IO_FAULT_CONDITION);
        let Some(fault) = self.report_of(record).and_then(|report| report.faults.get(&record.meta.uid)) else {
            return draft.status.conditions.retain(|condition| condition.type_ != type_);
        };
        let (node, fault) = (&record.node, &fault[..fault.floor_char_boundary(300)]);
        let message =
            format!("Node {node} cannot read disk {}: {fault}. Drain the node to move the pod.", record.volume_name);
        self.set_condition(&mut draft.status.conditions, type_, true, type_, &message);
        self.remark(Kind::Record, &record.meta, true, type_, message.clone());
        for pod in self.view.pods.iter().filter(|pod| pod.node == *node) {
            self.remark(Kind::Pod, &pod.meta, true, type_, message.clone());
        }
    }

    /// Keeps the note that a VolumeAttachment uses the record, which outlives that VolumeAttachment.
    fn note_user(&self, draft: &mut Draft<'a>) {
        let node = &draft.record.node;
        let notes = &mut draft.status.annotation;
        let user = match draft.intent {
            Intent::Keep(Role::Replica) | Intent::Demote(_) => {
                if draft.status.detail.as_ref().is_some_and(|detail| detail.role == Role::Replica) {
                    notes.remove(keys::VOLUME_ATTACHMENT);
                    notes.remove(names::USERS_NOTE);
                }
                None
            }
            Intent::Idle => None,
            _ => self.user_of(node).or_else(|| self.departing_on(node)),
        };
        if let Some(user) = user {
            notes.insert(keys::VOLUME_ATTACHMENT.into(), user.meta.name.clone());
            let uids: Vec<&str> = self.view.attachments_on(node).map(|va| va.meta.uid.as_str()).collect();
            notes.insert(names::USERS_NOTE.into(), uids.join(","));
            // A volume that is attached may be mounted, and keeps the setting that it was mounted with.
            if let Some(source) = self.view.source_of(user).filter(|_| !user.attached && !user.meta.deleting) {
                draft.status.read_only = source.usage.read_only;
            }
        }
    }
}
