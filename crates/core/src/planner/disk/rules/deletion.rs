//! Whether the disk is to be deleted, and what stands in the way.

use diskmoor_api::State;
use diskmoor_types::NodeName;

use super::{DiskFacts, desired_state::DesiredState};
use crate::{
    names,
    objects::{Pv, ReclaimAction},
    ops::CsiRequest,
    planner::snapshots,
    reason::{Blocked, Reason},
};

impl<'a> DiskFacts<'a> {
    /// A PersistentVolume that asks for the disk's deletion, if this controller is the provisioner.
    pub fn pv_pending_deletion(&self) -> Option<&'a Pv> {
        self.objects
            .pvs
            .iter()
            .map(AsRef::as_ref)
            .find(|pv| self.config.sidecars.provisioner && is_pending_deletion(pv))
    }

    /// Whether a CSI caller asks for the deletion, and whatever is in its way goes by itself.
    pub fn is_deletion_called(&self) -> bool {
        self.pending.csi_calls.iter().any(|call| call.request == CsiRequest::Delete)
            && self.deletion_blocker().is_none_or(|blocked| blocked.reason.code().is_none())
    }

    /// The wait for a snapshot that a resize or a deletion of the disk would spoil.
    pub fn blocked_by_snapshot(&self) -> Option<Blocked> {
        snapshots::blocked_by_snapshot(&self.snapshots, &self.pending.snapshot_calls)
    }

    /// Whatever still needs the disk.
    pub fn deletion_blocker(&self) -> Option<Blocked> {
        if let Some(other) = self.pvs.iter().find(|pv| !is_pending_deletion(pv)) {
            let message = format!(
                "The disk is not deleted, because PersistentVolume {} also names it. Delete that one, or set this \
                 one's reclaim policy to Retain.",
                other.meta.name
            );
            return Some(Blocked::new(Reason::NamedElsewhere, message));
        }
        if let Some(blocked) = self.blocked_by_snapshot() {
            return Some(blocked);
        }
        let recorded = self.records.iter().map(|record| &record.node);
        let using = self
            .nodes
            .iter()
            .filter(|(name, node)| node.in_use && !self.has_refused_inline_on(name))
            .map(|(name, _)| name);
        let is_leaving = |node: &&NodeName| {
            self.record_on(node).is_some_and(|record| {
                let failing = record.status.error.is_some() && record.state() != Some(State::AttachmentFailed);
                (self.desired_state(record) == DesiredState::Detached || self.is_spare(record)) && !failing
            })
        };
        let nodes = self.volume_attachments.iter().map(|attachment| &attachment.node).chain(recorded).chain(using);
        let node = nodes.min_by_key(is_leaving)?;
        if is_leaving(&node) {
            return Some(Blocked::disk_busy(node));
        }
        let message = format!(
            "The disk is not deleted while node {node} has it or asks for it. Stop any pod that uses it there, and \
             delete its AzVolumeAttachment."
        );
        Some(Blocked::new(Reason::AttachmentsRemain, message))
    }
}

/// Whether the PersistentVolume asks for its disk's deletion. One that is deleted and lacks the finalizer is past that.
fn is_pending_deletion(pv: &Pv) -> bool {
    pv.reclaim == ReclaimAction::Delete && (!pv.meta.deleting || pv.meta.has_finalizer(names::PROVISIONER_FINALIZER))
}
