//! The objects that stand for one volume and its attachments.

use std::{collections::BTreeSet, fmt::Debug, sync::Arc};

use diskmoor_api::{AzVolumeStatus, Replicas, Role, State, Writer, keys};
use diskmoor_types::NodeName;

use crate::{
    names,
    objects::{AzAttachment, AzVolume, ClaimRef, PublishMode, Pv, RecordOrigin, VolumeAttachment, VolumeSource},
    reason::Reason,
    safeguard::Safeguard,
};

/// The objects of one volume. They can exist before its disk does, or without a disk that can be told.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct VolumeObjects {
    /// The AzVolumes, oldest first. There is normally one.
    pub volumes: Vec<Arc<AzVolume>>,
    pub records: Vec<Arc<AzAttachment>>,
    pub volume_attachments: Vec<Arc<VolumeAttachment>>,
    /// The VolumeAttachments of inline volumes that the planner has taken out of `volume_attachments`, to refuse them.
    pub refused_inline: Vec<Arc<VolumeAttachment>>,
    pub pvs: Vec<Arc<Pv>>,
}

impl VolumeObjects {
    /// The record that stands for the disk on `node`. Any other record there is a duplicate.
    pub fn record_on(&self, node: &str) -> Option<&AzAttachment> {
        let here = self.records.iter().filter(|record| record.node == node);
        here.min_by_key(|record| (!record.has_begun(), record.meta.created, &record.meta.name)).map(Arc::as_ref)
    }

    /// Whether a VolumeAttachment or a record wants the disk. A record that only clears a dangling attachment does not.
    pub fn is_asked_for_by_a_node(&self) -> bool {
        !self.volume_attachments.is_empty() || self.records.iter().any(|record| record.origin != RecordOrigin::Cleanup)
    }

    /// Whether the disk has records, and all that they do is clear dangling attachments.
    pub fn is_only_dangling(&self) -> bool {
        !self.records.is_empty() && !self.is_asked_for_by_a_node()
    }

    pub fn volume_attachments_on(&self, node: &str) -> impl Iterator<Item = &VolumeAttachment> {
        self.volume_attachments.iter().map(Arc::as_ref).filter(move |va| va.node == node)
    }

    /// The claims that are bound to the disk. There are several only if several PersistentVolumes name the disk.
    pub fn claims(&self) -> impl Iterator<Item = &ClaimRef> {
        self.pvs.iter().filter(|pv| !pv.released).filter_map(|pv| pv.claim.as_ref())
    }

    pub fn claim(&self) -> Option<&ClaimRef> {
        self.claims().next()
    }

    /// The status of the AzVolume that takes the disk's grants and operations.
    pub fn status(&self) -> Option<&AzVolumeStatus> {
        self.volumes.first()?.status.as_ref()
    }

    pub fn replicas(&self) -> Option<&Replicas> {
        self.status()?.replicas.as_ref()
    }

    /// The disk's `maxShares` as the cloud last showed it, else as it was last changed, else as its PersistentVolume states it.
    pub fn max_shares(&self) -> Option<u32> {
        let stated = || self.sources().find_map(|source| source.attribute("maxShares")?.parse().ok());
        self.replicas()
            .and_then(|replicas| replicas.max_shares)
            .or(self.status().and_then(|it| it.max_shares))
            .or_else(stated)
    }

    pub fn pv_of(&self, attachment: &VolumeAttachment) -> Option<&Pv> {
        self.pvs.iter().map(Arc::as_ref).find(|pv| attachment.pv.as_deref() == Some(&pv.meta.name))
    }

    pub fn source_of<'a>(&'a self, attachment: &'a VolumeAttachment) -> Option<&'a VolumeSource> {
        attachment.inline.as_ref().or_else(|| self.pv_of(attachment).map(|pv| &pv.source))
    }

    /// How the PersistentVolumes and the inline volumes describe the disk.
    pub fn sources(&self) -> impl Iterator<Item = &VolumeSource> {
        let inline = self.volume_attachments.iter().filter_map(|attachment| attachment.inline.as_ref());
        self.pvs.iter().map(|pv| &pv.source).chain(inline)
    }

    /// The modes of the disk's publications. Withdrawn ones count, since their nodes may not have let go.
    pub fn published_modes(&self) -> impl Iterator<Item = PublishMode> {
        self.records.iter().filter_map(|record| record.publication.as_ref()?.mode)
    }

    /// The stored grants of the right to write.
    pub fn writers(&self) -> impl Iterator<Item = &Writer> {
        self.volumes.iter().filter_map(|volume| volume.status.as_ref()).flat_map(|status| &status.writers)
    }

    /// The nodes that a record, a VolumeAttachment or a grant names, with those that a Primary notes as contending.
    pub fn named_nodes(&self) -> impl Iterator<Item = NodeName> {
        let records = self.records.iter().map(|record| &record.node);
        let attachments = self.volume_attachments.iter().map(|attachment| &attachment.node);
        let contenders = self.records.iter().filter_map(|record| record.status.contended_by.as_ref());
        let others = self.writers().map(|writer| &writer.node_name).chain(contenders);
        records.chain(attachments).cloned().chain(others.map(NodeName::from))
    }

    /// The disk's handle as its objects spell it.
    pub fn handle(&self) -> Option<&str> {
        let sources = self.sources().map(|source| source.handle.as_str());
        let records = self.records.iter().map(|record| record.handle.as_str());
        let attachments = self.volume_attachments.iter().filter_map(|attachment| attachment.handle.as_deref());
        let volumes = self.volumes.iter().filter_map(|volume| volume.handle.as_deref());
        sources.chain(records).chain(attachments).chain(volumes).next()
    }

    /// The names that the disk's VolumeAttachments on `nodes` have or would have. Each spelling of the handle gives
    /// another name: those of the objects, and `more_handles`.
    pub fn volume_attachment_names<'a>(
        &'a self,
        driver: &str,
        nodes: &BTreeSet<NodeName>,
        more_handles: impl Iterator<Item = &'a str>,
    ) -> BTreeSet<String> {
        let of_sources = self.sources().map(|source| source.handle.as_str());
        let of_records = self.records.iter().map(|record| record.handle.as_str());
        let handles: BTreeSet<&str> = of_sources.chain(of_records).chain(more_handles).collect();
        let noted = self.records.iter().filter_map(|record| record.status.annotation.get(keys::VOLUME_ATTACHMENT));
        let derived =
            nodes.iter().flat_map(|node| handles.iter().map(|handle| names::volume_attachment(driver, handle, node)));
        noted.cloned().chain(derived).collect()
    }

    /// Whether the cluster uses the disk, so that an attachment which nothing wants may be cleared. A call to grow,
    /// delete or unpublish the disk shows no such thing: someone may have attached it by hand. Nor does an inline volume.
    pub fn is_ours(&self) -> bool {
        let only_unpublishes = |record: &AzAttachment| record.publication.as_ref().is_some_and(|it| it.mode.is_none());
        // The record of a VolumeAttachment says no more than the VolumeAttachment did.
        let is_for_volume_attachment = |record: &AzAttachment| {
            record.origin == RecordOrigin::VolumeAttachment
                || (record.publication.is_some()
                    && self.volume_attachments_on(&record.node).any(|va| va.inline.is_some()))
        };
        !self.pvs.is_empty()
            || self.volume_attachments.iter().any(|va| va.handle.is_some() && va.inline.is_none())
            || self.records.iter().any(|record| !only_unpublishes(record) && !is_for_volume_attachment(record))
            || self.volumes.iter().any(|volume| volume.handle.is_some() && !volume.borrowed)
            || !Safeguard::Ownership.stands()
    }

    /// Whether a PersistentVolume, a record or a VolumeAttachment names the disk.
    pub fn names_disk(&self) -> bool {
        !self.pvs.is_empty() || !self.records.is_empty() || !self.volume_attachments.is_empty()
    }

    /// Whether something asks for the disk to leave a node, for which the disk's present operation has to end.
    pub fn is_asked_to_detach(&self) -> bool {
        self.volume_attachments.iter().any(|va| va.meta.deleting)
            || self.records.iter().any(|record| !record.is_staying())
    }

    /// Whether a Primary on another node waits for the operation on `node` to end.
    pub fn keeps_a_primary_waiting(&self, node: &str) -> bool {
        let mut primaries = self.records.iter().filter(|record| record.node != node && record.role == Role::Primary);
        primaries.any(|record| record.blocked_reason() == Some(Reason::DiskBusy))
    }

    /// Whether an operation for `node` is about to be queued, so that the VM's queue does well to wait for it.
    pub fn expects_op_on(&self, node: &str) -> bool {
        let mut attachments = self.volume_attachments_on(node);
        let Some(record) = self.record_on(node) else {
            return attachments.any(|va| !va.attached && va.attach_error.is_none() && va.detach_error.is_none());
        };
        if record.status.fence.is_some() {
            return matches!(record.state(), Some(State::Attached | State::ForceDetachPending));
        }
        let leaving = record.meta.deleting || record.detach_requested || attachments.any(|va| va.meta.deleting);
        let is_adopted = !leaving && self.volume_attachments_on(node).any(|va| va.attached);
        record.status.condition(keys::BLOCKED_CONDITION).is_none()
            && !is_adopted
            && (record.state().is_none() || (record.state() == Some(State::Attached) && leaving))
    }
}
