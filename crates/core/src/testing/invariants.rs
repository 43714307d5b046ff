//! The promises that every write, operation and CSI reply is checked against.

use diskmoor_api::{Role, State, keys};
use diskmoor_types::NodeName;

use super::World;
use crate::{
    objects::{AzAttachment, RecordOrigin},
    ops::{CsiCall, CsiReply, CsiRequest, DiskAction, Operation, VolumeChange},
};

impl World {
    pub(super) fn check_one_writer(&self) {
        let primaries = self.disk.records.iter().filter(|record| record.effective_role() == Some(Role::Primary));
        assert!(primaries.count() <= 1 && self.disk.writers().count() <= 1, "two writers: {:#?}", self.disk);
    }

    pub(super) fn check_start(&self, operation: &Operation) {
        let changes_disk = |operation: &Operation| match operation {
            Operation::Attachment(_) => true,
            Operation::Disk(op) => matches!(op.action, DiskAction::Change(_)),
            Operation::Snapshot(_) => false,
        };
        let is_busy = self.controller.running.iter().any(|running| changes_disk(&running.operation));
        assert!(!changes_disk(operation) || !is_busy, "two operations on one disk");
        if let Operation::Disk(op) = operation
            && let (DiskAction::Change(VolumeChange::Expand(resize)), Some(pvc)) = (&op.action, &self.disk.pvc)
        {
            assert!(
                self.drops_resize_status || pvc.status.allocated_bytes == Some(resize.required_bytes),
                "the claim was not told"
            );
        }
        if let Operation::Attachment(op) = operation {
            let holds = |it: &AzAttachment| {
                self.holders.contains(it.node.as_str()) && it.status.vm.is_some() && !it.is_cut_off()
            };
            let is_elsewhere = self.disk.records.iter().any(|it| it.node != op.node && holds(it));
            assert!(
                self.config.capabilities.roles || !op.is_attach() || !is_elsewhere,
                "attached twice: {:#?}",
                self.disk
            );
        }
    }

    /// Checks that a reply to a CSI call is true as it is given.
    pub(super) fn check_reply(&self, call: &CsiCall, reply: &CsiReply) {
        let Some(node) = call.request.node().filter(|_| reply.is_final()).map(NodeName::as_str) else { return };
        let record = self.record(node).filter(|record| record.state() != Some(State::Detached));
        let (writes, published) = (self.role(node) == Some(Role::Primary), record.is_some_and(|it| it.is_published()));
        let is_true = match (&call.request, reply) {
            (CsiRequest::Publish { .. }, CsiReply::Done(_)) => writes && published && self.holders.contains(node),
            (CsiRequest::Retract(_), _) => {
                !published
                    || record.is_some_and(|it| it.detach_has_begun() || it.effective_role() == Some(Role::Primary))
            }
            (CsiRequest::Unpublish(_), CsiReply::Done(_)) => {
                let replica =
                    record.is_some_and(|it| it.role == Role::Replica || it.effective_role() == Some(Role::Replica));
                !writes && !published && (replica || !self.holders.contains(node))
            }
            _ => true,
        };
        assert!(is_true, "{reply:?} to {call:?}: {:#?}", self.disk);
    }

    /// Checks a record's new status against the record as it was `before`.
    pub(super) fn check_record(&self, before: &AzAttachment, current: bool) {
        let after = self.record(&before.node).unwrap();
        assert!(after.state().is_none_or(|state| state.may_follow(before.state())));
        assert!(!before.detach_has_begun() || after.status.usable_as().is_none(), "a detach was taken back");

        let (node, attachment) =
            (self.disk.nodes.get(&after.node).cloned().unwrap_or_default(), self.attachment(&after.node));
        let live = attachment.is_some_and(|attachment| !attachment.meta.deleting)
            || after.is_published()
            || self.disk.requesting_pod_on(&after.node).is_some();
        let was_used = attachment.is_some()
            || before.publication.is_some()
            || before.is_used_directly()
            || before.origin == RecordOrigin::VolumeAttachment
            || before.status.annotation.contains_key(keys::VOLUME_ATTACHMENT);
        let excused = after.force_detach
            || after.status.fence.is_some()
            || (!node.ready && !live && (was_used || before.origin == RecordOrigin::Replica));
        let detaches = after.detach_has_begun() && !before.detach_has_begun();
        let forces = after.state() == Some(State::ForceDetachPending) && before.state() != after.state();
        let demotes = (before.effective_role(), after.effective_role()) == (Some(Role::Primary), Some(Role::Replica));
        assert!(!(detaches || forces) || !(live || node.in_use) || excused, "detached while required: {before:#?}");
        assert!(!demotes || !(live || node.in_use), "demoted while required");
        let released = node.driver_node.as_ref().and_then(|report| report.disks.values().next()?.released_epoch);
        assert!(
            !demotes
                || !was_used
                || before.origin == RecordOrigin::VolumeAttachment
                || released >= Some(before.epoch()),
            "demoted without proof"
        );
        if current && after.state() == Some(State::Detached) && before.state() != after.state() {
            assert!(!self.holders.contains(after.node.as_str()), "Detached while the cloud has it");
        }
    }
}
