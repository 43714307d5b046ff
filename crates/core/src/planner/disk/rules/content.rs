//! What is known of a disk's content, which decides whether a node may format it.
//!
//! A node reports that it is about to use a Blank disk, and waits until its record says Used. The record says so
//! only after the AzVolume does, and any later Primary gets its right to write from a later version of that
//! AzVolume. So no Primary ever reads Blank about a disk that holds data.

use diskmoor_api::{AzVolumeStatus, Content};

use super::DiskFacts;
use crate::objects::{AzAttachment, VolumeState};

impl DiskFacts<'_> {
    /// What `record` should tell its node about the content.
    pub fn content_for(&self, record: &AzAttachment) -> Option<Content> {
        let statuses = self.volumes.iter().filter_map(|volume| volume.status.as_ref());
        let stored = statuses
            .filter(|status| VolumeState::of(status) != VolumeState::Deleted)
            .filter_map(|status| status.content);
        // A stale leader may still see Blank after it was withdrawn, and the node may then have written.
        let stored = stored.filter(|content| *content == Content::Used || !lacks_content_note(record));
        let own = record.status.content.filter(|content| *content == Content::Used);
        stored.chain(own).max_by_key(|content| *content == Content::Used)
    }

    /// What an AzVolume that is about to be stored with `status` should say about the content.
    pub fn next_content(&self, status: &AzVolumeStatus) -> Option<Content> {
        let plugin_of = |node: &str| self.nodes.get(node)?.driver_node.as_ref().filter(|it| it.by_plugin);
        let opened =
            |record: &AzAttachment| plugin_of(&record.node).is_some_and(|it| it.opened.contains(&record.meta.uid));
        if self.records.iter().any(|record| opened(record) || record.status.content == Some(Content::Used)) {
            return Some(Content::Used);
        }
        // Another driver's node plugin, or a VM that we did not attach the disk to, writes without telling us.
        let mut holders = self.observed_disk().into_iter().flat_map(|disk| &disk.attached_to);
        let unwatched = status.writers.iter().any(|writer| plugin_of(&writer.node_name).is_none())
            || self.records.iter().any(|record| lacks_content_note(record) && !record.detach_has_begun())
            || holders.any(|vm| self.records.iter().all(|record| record.vm().as_ref() != Some(vm)));
        status.content.filter(|content| *content == Content::Used || !unwatched)
    }
}

/// Whether the record's attach has begun with no word on the content, so that its node may write before it has
/// reported.
fn lacks_content_note(record: &AzAttachment) -> bool {
    record.status.vm.is_some() && record.status.content.is_none()
}
