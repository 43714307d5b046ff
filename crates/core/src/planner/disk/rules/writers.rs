//! Who has the right to write, and who may be writing without it.

use diskmoor_api::{Role, State, Writer};
use diskmoor_types::NodeName;

use super::DiskFacts;
use crate::objects::{AzAttachment, RecordOrigin};

impl<'a> DiskFacts<'a> {
    /// The stored grant that names the record, in any generation.
    pub fn grant_of(&self, record: &AzAttachment) -> Option<&'a Writer> {
        self.objects.writers().find(|writer| writer.uid == record.meta.uid)
    }

    /// Whether a stored grant names the node, through whichever record.
    pub fn has_grant_on(&self, node: &NodeName) -> bool {
        self.writers().any(|writer| writer.node_name == *node)
    }

    /// Whether a stored grant names this very generation of the record.
    pub fn holds_right_to_write(&self, record: &AzAttachment) -> bool {
        self.writers().any(|writer| writer.uid == record.meta.uid && writer.generation == record.meta.generation)
    }

    /// Whether the node has already been told that it may write, by us or by the driver that ran before.
    pub fn is_writing(&self, record: &AzAttachment) -> bool {
        record.effective_role() == Some(Role::Primary) || self.volume_attachments_on(&record.node).any(|va| va.attached)
    }

    /// Whether the node has been told that it may write, and no operator has taken the responsibility by forcing its detach.
    pub fn node_may_write(&self, record: &AzAttachment) -> bool {
        self.is_writing(record) && !record.force_detach
    }

    /// Whether the node has been told that it may write in its present attachment. A disk that is attached again is a new
    /// writer.
    pub fn is_adopted_as_writer(&self, record: &AzAttachment) -> bool {
        let starts_again = record.status.vm.is_some() && record.state() == Some(State::Pending);
        self.is_writing(record) && !starts_again
    }

    /// Whether a Replica may still have the disk mounted, because the upstream driver demoted it, which needs no evidence.
    pub fn may_still_write(&self, record: &AzAttachment) -> bool {
        let detail = record.status.detail.as_ref().filter(|_| record.effective_role() == Some(Role::Replica));
        detail.is_some_and(|detail| detail.previous_role == Some(Role::Primary))
            && (record.status.vm.is_none() || record.detach_has_begun())
            && self.is_in_use(&record.node)
    }

    /// Whether no call was made for the record, and its node was never told that it may write.
    fn is_untouched(&self, record: &AzAttachment) -> bool {
        !record.has_begun() && !self.is_writing(record) && self.grant_of(record).is_none()
    }

    /// Whether the record is an inline volume's, for a disk that is not ours, and nothing has been done for it yet.
    pub fn is_new_for_foreign_disk(&self, record: &AzAttachment) -> bool {
        self.is_untouched(record)
            && record.origin == RecordOrigin::VolumeAttachment
            && !self.is_ours()
            && !self.attaches_by_publish()
    }

    /// Whether no call was made for the record, and any attachment that its node has is not the record's to end.
    pub fn has_nothing_to_detach(&self, record: &AzAttachment) -> bool {
        let vm = self.nodes.get(&record.node).and_then(|node| node.vm.as_ref());
        let is_anothers = vm.is_some_and(|vm| self.other_record_on(vm, &record.node).is_some());
        // The other record waits for the node's mount, which only a fence or an operator's force can end.
        let ends_mount = (record.status.fence.is_some() || record.force_detach) && self.is_staged(&record.node);
        record.publication.is_none()
            && ((self.is_untouched(record) && is_anothers && !ends_mount) || self.is_new_for_foreign_disk(record))
    }

    /// Whether the record is one that a deleted AzVolume waits for, rather than one that it refuses. A grant counts by node,
    /// so that the successor of a record that was removed by hand can take its grant over.
    pub fn pins_volume(&self, record: &AzAttachment) -> bool {
        record.has_begun() || self.has_grant_on(&record.node)
    }
}
