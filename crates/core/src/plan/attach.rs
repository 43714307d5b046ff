//! Starts an attach, or adopts one that is already there, and stores its result.

use diskmoor_api::{AttachmentDetail, Content, Role, State, VmRef};

use super::{Flow, Planner, Stop, record::Draft, sight::Seen};
use crate::{
    batch::{Job, Outcome, Terms, Work},
    cloud::{Code, Disk, ErrorKind, Health},
    names,
    order::state,
    sighting::{Depth, Presence},
    site::SLOTS_HELD,
    step::Reread,
    view::{Attributes, Record},
    wait::{Reason, Wait},
};

impl<'a> Planner<'a> {
    /// For a record that is wanted and is new, Pending or AttachmentFailed.
    pub(super) fn attach(&mut self, draft: &mut Draft<'a>, role: Role) -> Flow {
        let record = draft.record;
        if record.state() == Some(State::AttachmentFailed) {
            self.await_retry(draft)?;
            return draft.enter(State::Pending);
        }
        self.admit(record)?;
        if let Some(vm) = self.view.nodes.get(&record.node).and_then(|node| node.vm.as_ref()) {
            self.check_sole_record(record, role, vm)?;
        }
        if role == Role::Primary {
            self.check_other_writers(record)?;
        }
        self.await_turn(record)?;
        if self.goes_by_replies() {
            return self.attach_by_call(draft);
        }

        let priority = draft.priority();
        let mut seen = self.look(&record.node, Depth::Glance, priority)?;
        let mut adopted = false;
        if seen.is_held() || self.former_vm(record).is_some() {
            let presence;
            (seen, presence) = self.locate(draft.disk, record, priority)?;
            match (self.former_vm(record), presence) {
                (Some(_), Presence::Absent) => {
                    draft.status.vm = None;
                    return Ok(());
                }
                (Some(old), _) => return Err(Wait::vm_replaced(&record.node, &old).into()),
                (None, Presence::Unsettled) => return Err(Wait::vm_busy().into()),
                (None, presence) => adopted = matches!(presence, Presence::Proven(_)),
            }
        }
        let Some(vm) = seen.machine.vm.as_ref().filter(|vm| vm.health != Health::Deleting) else {
            return Err(Wait::no_vm(&record.node, seen.machine.id.as_ref()).into());
        };
        self.check_sole_record(record, role, &vm.id)?;
        self.await_late_detach(&record.node, &vm.id)?;
        if seen.is_held() && self.is_new_for_foreign_disk(record) {
            return Err(Wait::attached_by_others(&record.node).into());
        }
        if let Some(disk) = seen.disk {
            self.clear_the_way(record, role, disk, seen)?;
        }
        // It may have been attached before, and its grant then lets a stale leader go on with an old AzVolume.
        if record.state() == Some(State::Pending) && self.content_for(record) == Some(Content::Blank) {
            self.fresh(&record.node, Reread::Known)?;
        }

        draft.enter(State::Attaching)?;
        draft.status.detail = None;
        draft.status.annotation.remove(names::LATE_DETACH_NOTE);
        draft.status.vm = Some(VmRef { id: vm.id.to_string(), unique_id: Some(vm.unique_id.clone()) });
        if !seen.is_held() {
            draft.status.annotation.insert(names::UNUSED_NOTE.into(), "true".into());
        }
        let unused = draft.status.annotation.contains_key(names::UNUSED_NOTE);
        // Without a job, recovery finds the disk attached, or missing, and stores that result.
        draft.job = seen.disk.filter(|_| !adopted).map(|disk| Job {
            disk: draft.disk.clone(),
            node: record.node.clone(),
            vm: vm.id.clone(),
            unique_id: Some(vm.unique_id.clone()),
            priority,
            work: Work::Attach { disk: disk.clone(), context: record.context.clone(), unused },
            terms: Terms::default(),
            node_may_write: false,
        });
        Ok(())
    }

    /// The checks that need no cloud call.
    fn admit(&mut self, record: &Record) -> Flow {
        if !record.is_protected() {
            let message =
                "The record is being deleted and has no finalizer of ours. Remove the finalizers that keep it.";
            return Err(Wait::new(Reason::Duplicate, message).into());
        }
        if !self.view.nodes.contains_key(&record.node) {
            self.fresh(&record.node, Reread::Known)?;
            return Err(Wait::no_node(&record.node).into());
        }
        let volume = self.volume()?;
        if volume.state() == state::DELETING {
            let message =
                "The disk is being deleted, as its released PersistentVolume or a CSI call asks. Use another volume.";
            return Err(Wait::new(Reason::VolumeUnavailable, message).into());
        }
        if volume.meta.deleting && !self.pins_volume(record) {
            let message = format!(
                "AzVolume {} is being deleted and takes no new attachments. Detach the disk everywhere to let that finish.",
                volume.meta.name
            );
            return Err(Wait::new(Reason::VolumeUnavailable, message).into());
        }
        Ok(())
    }

    /// Passes once the disk has a share for this record and, for a Primary, the right to write is stored.
    fn clear_the_way(&mut self, record: &Record, role: Role, disk: &Disk, seen: Seen<'a>) -> Flow {
        if !seen.is_held() {
            self.check_holders(record, seen)?;
            self.check_shares(record, role, disk)?;
        } else if role == Role::Replica && !record.has_begun() && self.is_in_use(&record.node) {
            return Err(Wait::still_mounted(&record.node).into());
        } else if role == Role::Primary && !self.is_writing(record) {
            self.check_holders(record, seen)?;
        }
        self.turn = Some(record.node.clone());
        if role == Role::Primary { self.take_right_to_write(record) } else { Ok(()) }
    }

    fn check_shares(&self, record: &Record, role: Role, disk: &Disk) -> Flow {
        let name = |vm| self.node_of(vm).map_or_else(|| format!("VM {vm}"), |node| format!("node {node}"));
        let mut takers: Vec<String> = disk.holders.iter().map(name).collect();
        if role == Role::Replica {
            let primaries = self.view.records.iter().filter(|other| self.intent(other).role() == Some(Role::Primary));
            let waiting =
                primaries.filter(|other| other.node != record.node).map(|other| format!("node {}", other.node));
            // One Primary at a time can use a single-node disk, so one share is enough for all that wait.
            let room = if self.view.is_multi_node() {
                usize::MAX
            } else {
                usize::from(self.view.records.iter().all(|other| other.acting() != Some(Role::Primary)))
            };
            let reserved: Vec<String> = waiting.filter(|node| !takers.contains(node)).take(room).collect();
            takers.extend(reserved);
        }
        if takers.len() < disk.max_shares as usize {
            return Ok(());
        }
        takers.sort();
        let leaving = disk.holders.iter().filter_map(|vm| self.node_of(vm)).find_map(|node| self.cleanup_wait(node));
        Err(leaving.unwrap_or_else(|| Wait::no_share(disk.max_shares, &takers, self.policy.can.more_shares)).into())
    }

    pub(super) fn attach_ended(&mut self, draft: &mut Draft<'a>, outcome: &Outcome) -> Flow {
        match outcome {
            Outcome::Attached(publish_context) => self.confirm_attach(draft, publish_context.clone()),
            Outcome::DetachMayLand(error) => {
                self.note_unanswered_detach(draft);
                self.fail(draft, State::AttachmentFailed, error, 0)
            }
            Outcome::Failed(error) => {
                if error.is_unanswered() {
                    self.note_unanswered_publish(draft);
                }
                let flow = self.fail(draft, State::AttachmentFailed, error, 0);
                let full = (error.kind, error.code) == (ErrorKind::Final, Code::ResourceExhausted);
                let site = self.view.sites.get(draft.record.node.as_str()).filter(|_| full);
                if let Some((stored, site)) = draft.status.error.as_mut().zip(site) {
                    stored.parameters.insert(SLOTS_HELD.into(), site.holding.saturating_sub(1).to_string());
                }
                flow
            }
            Outcome::Detached => self.recover_attach(draft),
        }
    }

    /// Stores an attach that the cloud has confirmed. It is a Primary only on a grant to this very generation.
    pub(super) fn confirm_attach(&mut self, draft: &mut Draft<'a>, publish_context: Attributes) -> Flow {
        let record = draft.record;
        let granted = self.view.writers().any(|writer| writer.uid == record.meta.uid);
        if granted
            && draft.intent.role() == Some(Role::Primary)
            && matches!(self.take_right_to_write(record), Err(Stop::Later))
        {
            return Err(Stop::Later);
        }
        // Another node may be Primary as soon as a fence is confirmed.
        let role =
            if self.holds_right_to_write(record) && !record.is_fenced_off() { Role::Primary } else { Role::Replica };
        draft.enter(State::Attached)?;
        if role == Role::Primary {
            draft.status.epoch = self.grant_of(record).and_then(|grant| grant.epoch);
        }
        draft.status.detail = Some(AttachmentDetail { role, previous_role: None, publish_context });
        draft.status.annotation.remove(names::UNUSED_NOTE);
        draft.status.annotation.remove(names::LATE_PUBLISH_NOTE);
        draft.status.error = None;
        draft.status.retry = None;
        Ok(())
    }
}
