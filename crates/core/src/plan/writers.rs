//! The right to write: who may take it, and when it is taken back.
//!
//! It is one field of the AzVolume, written by compare-and-swap. A grant names one generation of one record, and
//! a record becomes Primary only by a compare-and-swap of that generation. So once a later generation has been
//! seen not to be Primary, the grant is dead for every controller, however stale its cache, and can be removed.

use std::sync::Arc;

use diskmoor_api::{Role, State, Writer};

use super::{Flow, Planner, Stop, intent::Intent, sight::Seen};
use crate::{
    cloud::Priority,
    safeguard::Safeguard,
    sighting::Depth,
    step::Reread,
    view::{Origin, Record},
    wait::Wait,
};

impl<'a> Planner<'a> {
    pub(super) fn holds_right_to_write(&self, record: &Record) -> bool {
        self.view.writers().any(|writer| writer.uid == record.meta.uid && writer.generation == record.meta.generation)
    }

    /// Whether the node has already been told that it may write, by us or by the driver that ran before.
    pub(super) fn is_writing(&self, record: &Record) -> bool {
        record.acting() == Some(Role::Primary) || self.view.attachments_on(&record.node).any(|va| va.attached)
    }

    /// The same, unless an operator has taken the responsibility by forcing its detach.
    pub(super) fn node_may_write(&self, record: &Record) -> bool {
        self.is_writing(record) && !record.force_detach
    }

    /// The same as [`Self::is_writing`], and not only in an attachment that has since ended: a disk that is attached again is a new writer.
    fn is_adopted_as_writer(&self, record: &Record) -> bool {
        let starts_again = record.status.vm.is_some() && record.state() == Some(State::Pending);
        self.is_writing(record) && !starts_again
    }

    /// Passes once the grant is stored. The caller has checked the disk's holders, where that is needed.
    pub(super) fn take_right_to_write(&mut self, record: &Record) -> Flow {
        if self.holds_right_to_write(record) {
            return Ok(());
        }
        self.volume()?;
        self.check_other_writers(record)?;
        // A Primary may have a mount of its epoch, so a grant that only catches up with it keeps that.
        let epoch = if record.acting() == Some(Role::Primary) { record.status.epoch } else { Some(self.next_epoch()) };
        self.grants.push(Writer {
            node_name: record.node.clone(),
            attachment: record.meta.name.clone(),
            uid: record.meta.uid.clone(),
            // A Primary that waits to be demoted will be in this generation, which has to end its grant.
            generation: record.meta.generation - i64::from(record.role == Role::Replica),
            epoch,
        });
        Err(Stop::Later)
    }

    /// Passes if nothing in Kubernetes shows another node writing to a single-node disk.
    pub(super) fn check_other_writers(&mut self, record: &Record) -> Flow {
        if self.view.is_multi_node() || !Safeguard::SoleWriter.stands() {
            return Ok(());
        }
        let granted = self.view.writers().chain(&self.grants).map(|writer| &writer.node_name);
        let mut rivals: Vec<&String> = granted.collect();
        let is_new = !self.is_adopted_as_writer(record);
        if is_new {
            let acting = self.view.records.iter().filter(|other| other.acting() == Some(Role::Primary));
            rivals.extend(acting.map(|other| &other.node));
            rivals.extend(self.view.attachments.iter().filter(|va| va.attached).map(|va| &va.node));
            // Without roles, a node can use whatever may be attached to it.
            let exposed = self.view.records.iter().filter(|other| other.status.vm.is_some() && !other.is_cut_off());
            rivals.extend(exposed.filter(|_| !self.policy.can.roles).map(|other| &other.node));
            let mut others = self.view.records.iter().filter(|other| other.node != record.node);
            if let Some(other) = others.find(|other| self.may_still_write(other)) {
                return Err(Wait::still_mounted(&other.node).into());
            }
            // Nothing is known of how an attachment that we never confirmed was used, so it has to be gone.
            let unconfirmed = |other: &&Arc<Record>| {
                let leaving = other.origin == Origin::Cleanup || other.detach_has_begun();
                leaving && other.status.detail.is_none() && !other.is_cut_off()
            };
            if let Some(other) = self.view.records.iter().filter(unconfirmed).find(|other| other.node != record.node) {
                return Err(match (other.origin, &other.status.error) {
                    (_, Some(_)) => Wait::held_by_failing_detach(&other.node, &other.meta.name),
                    (Origin::Cleanup, None) => Wait::clearing(&other.node),
                    (_, None) => Wait::disk_busy(&other.node),
                }
                .into());
            }
        }
        let Some(rival) = rivals.into_iter().find(|node| **node != record.node) else {
            let is_due = is_new && !self.holds_right_to_write(record);
            return if is_due { self.check_replicas_unused(record) } else { Ok(()) };
        };
        let going = self.view.record_on(rival).is_some_and(|other| {
            matches!(self.intent(other), Intent::Leave | Intent::Demote(_) | Intent::Keep(Role::Replica))
                && other.status.error.is_none()
        });
        Err(if going { Wait::disk_busy(rival) } else { Wait::other_primary(rival) }.into())
    }

    /// The upstream driver demotes without evidence, so a replica that it left can still have the disk mounted.
    pub(super) fn may_still_write(&self, record: &Record) -> bool {
        let detail = record.status.detail.as_ref().filter(|_| record.acting() == Some(Role::Replica));
        detail.is_some_and(|detail| detail.previous_role == Some(Role::Primary))
            && (record.status.vm.is_none() || record.detach_has_begun())
            && self.is_in_use(&record.node)
    }

    /// Passes if every other holder of a single-node disk is one whose role we control.
    pub(super) fn check_holders(&self, record: &Record, seen: Seen<'a>) -> Flow {
        if self.view.is_multi_node() {
            return Ok(());
        }
        for holder in seen.holders().iter().filter(|holder| seen.machine.id.as_ref() != Some(holder)) {
            let node = self.node_of(holder).filter(|node| *node != record.node);
            let Some(node) = node else { return Err(Wait::held_outside(holder).into()) };
            if let Some(wait) = self.cleanup_wait(node) {
                return Err(wait.into());
            }
            let controlled = |other: &Record| other.acting().is_some() || other.vm().as_ref() == Some(holder);
            if !self.view.record_on(node).is_some_and(controlled) {
                return Err(Wait::held_by_node(node).into());
            }
        }
        Ok(())
    }

    /// Whether an existing grant stays.
    pub(super) fn keeps_grant(&mut self, writer: &Writer) -> bool {
        if self.grants.iter().any(|new| new.node_name == writer.node_name) {
            return false;
        }
        let Some(record) = self.view.records.iter().find(|record| record.meta.uid == writer.uid) else {
            return self.release_orphan(writer).is_err();
        };
        let gave_it_up = record.meta.generation > writer.generation
            && record.acting() != Some(Role::Primary)
            && !record.detach_has_begun()
            && self.intent(record).role() != Some(Role::Primary);
        !(gave_it_up || record.is_cut_off())
    }

    /// Passes if a grant whose record has vanished, its finalizer removed by hand, protects nothing any more.
    fn release_orphan(&mut self, writer: &Writer) -> Flow {
        let node = &writer.node_name;
        let volume_is_going = self.view.volumes.iter().all(|volume| volume.meta.deleting);
        let harmless = match self.view.record_on(node) {
            Some(successor) if successor.state() == Some(State::Detached) => true,
            Some(successor) => {
                self.policy.can.roles && successor.status.usable_as() == Some(Role::Replica) && !self.is_claimed(node)
            }
            // A namespace that is being deleted takes no new record, and goes only once the AzVolume has. Until the
            // record can be made again, the disk's holders and the node's claim are what keeps other writers out.
            None if self.view.refusal.is_some() && volume_is_going && !self.goes_by_replies() => true,
            None if self.live_on(node).is_some() => false,
            None if self.goes_by_replies() => self.clear_after_orphan(node).is_ok(),
            None => {
                self.wake_at(self.after(crate::backoff::after_waiting(std::time::Duration::MAX)));
                let seen = self.look(node, Depth::Proof, Priority::Primary)?;
                seen.holders().iter().all(|holder| self.node_of(holder).is_some_and(|other| other != node))
            }
        };
        if !harmless {
            return Err(Stop::Later);
        }
        if !self.view.fresh.writers.contains(&writer.uid) {
            self.plan.reread = self.plan.reread.max(Some(Reread::Known));
            return Err(Stop::Later);
        }
        Ok(())
    }
}
