//! What the plugins have reported of the disk's persistent reservation, and what follows from that.

use diskmoor_api::{FenceStep, ReservationAction as Action, ReservationReport, ReservationState, Role, State};
use diskmoor_types::{NodeName, reservation::Key};

use super::DiskFacts;
use crate::{objects::AzAttachment, view::options};

/// The key that holds the reservation, as the report has it.
pub(in crate::planner) fn holder(report: &ReservationReport) -> Option<Key> {
    report.key.as_ref()?.parse().ok()
}

impl<'a> DiskFacts<'a> {
    pub fn reservation_report(&self, node: &NodeName) -> Option<&'a ReservationReport> {
        self.disk_report(node)?.reservation.as_ref()
    }

    /// The plugin's answer to the request that the record has now.
    pub fn reservation_reply(&self, record: &AzAttachment) -> Option<&'a ReservationReport> {
        let request = record.status.reservation.as_ref().filter(|_| self.former_vm(record).is_none())?;
        self.reservation_report(&record.node).filter(|it| it.answers(request))
    }

    /// The epoch of the key that the node has last seen holding the reservation.
    pub fn reserved_epoch_seen_by(&self, node: &NodeName) -> Option<i64> {
        holder(self.reservation_report(node)?)?.epoch()
    }

    /// Whether the disk is to be armed: it is shared, has one writer, and asks for failover.
    pub fn wants_reservation(&self) -> bool {
        self.config.capabilities.reservations
            && options::failover(self) == Ok(true)
            && !self.is_multi_node()
            && !self.round.handing_back
            && (self.keeps_warm || self.usable_records(Role::Replica).next().is_some())
            && self.primary_with_old_plugin().is_none()
    }

    /// Whether the node's plugin knows no reservations, and so could not write to a disk that has one.
    pub fn has_old_plugin(&self, node: &NodeName) -> bool {
        self.driver_node_of(node).is_some_and(|it| it.by_plugin && !it.reserves_disks)
    }

    /// A record that is or wants to be Primary, on a node with such a plugin.
    pub fn primary_with_old_plugin(&self) -> Option<&'a AzAttachment> {
        let mut on_old =
            self.objects.records.iter().map(AsRef::as_ref).filter(|record| self.has_old_plugin(&record.node));
        on_old.find(|record| {
            record.status.usable_as() == Some(Role::Primary) || self.desired_state(record).wants_primary()
        })
    }

    pub fn usable_records(&self, role: Role) -> impl Iterator<Item = &'a AzAttachment> + use<'a> {
        self.objects.records.iter().map(AsRef::as_ref).filter(move |record| record.status.usable_as() == Some(role))
    }

    /// The fenced records whose VMs still have the disk, and which the reservation alone may be keeping from writing.
    pub fn fenced_by_reservation(&self) -> impl Iterator<Item = &'a AzAttachment> + use<'a> {
        self.objects.records.iter().map(AsRef::as_ref).filter(|record| {
            let fence = record.status.fence.as_ref().filter(|_| record.state() != Some(State::Detached));
            fence.is_some_and(|fence| fence.preemption.is_some() && fence.step != FenceStep::VmOff)
        })
    }

    /// Whether the Primary's plugin holds the reservation in the record's epoch, as it was asked to.
    pub fn holds_reservation(&self, primary: &AzAttachment) -> bool {
        let is_asked = primary.status.reservation.as_ref().is_some_and(|request| {
            matches!(request.action, Action::Hold | Action::Require) && request.epoch == primary.epoch()
        });
        is_asked
            && primary.effective_role() == Some(Role::Primary)
            && self.reservation_report(&primary.node).is_some_and(|report| report.state == ReservationState::Held)
            && self.reserved_epoch_seen_by(&primary.node) == Some(primary.epoch())
    }

    /// The replicas that could take the reservation from the Primary. The disk is armed if there is one.
    pub fn replicas_able_to_preempt(&self, primary: &AzAttachment) -> Vec<&'a AzAttachment> {
        let is_able = |replica: &&AzAttachment| {
            replica.is_staying()
                && self.can_ask(&replica.node)
                && self.former_vm(replica).is_none()
                // A node that was fenced may still report the key as its earlier attachment found it.
                && self.reservation_reply(replica).and_then(holder) == Some(Key::of_epoch(primary.epoch()))
        };
        let is_held = self.holds_reservation(primary);
        self.usable_records(Role::Replica).filter(|_| is_held).filter(is_able).collect()
    }

    /// Whether the replica that the record's fence has asked confirms that the disk refuses the record's node.
    pub fn is_preemption_confirmed(&self, fenced: &AzAttachment) -> bool {
        let Some(preemption) = fenced.status.fence.as_ref().and_then(|fence| fence.preemption.as_ref()) else {
            return false;
        };
        // The reservation may go with its holder's attachment.
        let replica = self.record_on(&preemption.node_name).filter(|it| it.status.usable_as() == Some(Role::Replica));
        replica.and_then(|replica| self.reservation_reply(replica)).is_some_and(|reply| {
            reply.state == ReservationState::Preempted && holder(reply) == Some(Key::of_epoch(preemption.epoch))
        })
    }
}
