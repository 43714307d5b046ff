//! Where the disk is unwanted, and how often it has lately been detached from there as dangling.

use std::time::Duration;

use diskmoor_api::Cleanup;
use diskmoor_types::NodeName;

use super::{DiskFacts, desired_state::DesiredState};
use crate::{
    objects::{AzAttachment, RecordOrigin},
    reason::Blocked,
};

/// How often a disk is taken from one node within [`WINDOW`]. More means that something else keeps attaching it, and
/// further detaches would only spend the VM's call budget.
const MAX_CLEANUPS: usize = 3;
const WINDOW: Duration = Duration::from_secs(600);

impl<'a> DiskFacts<'a> {
    /// Whether nothing wants the disk on `node`, so that an attachment there would be dangling.
    pub fn is_unwanted_on(&self, node: &NodeName) -> bool {
        self.nodes.contains_key(node)
            && self.record_on(node).is_none_or(|record| self.desired_state(record) == DesiredState::Idle)
            && self.volume_attachments_on(node).next().is_none()
            && self.requesting_pod_on(node).is_none()
            && self.pod_with_unreported_mount(node).is_none()
            && !self.is_in_use(node)
            && self.other_name_of(node).is_none()
            && (self.can_ask(node) || !self.may_be_used_on_unknown_vm())
    }

    /// Whether the disk is asked for or staged on a node that has neither a Node nor a record with a VM. Any other Node could
    /// then name that node's VM.
    fn may_be_used_on_unknown_vm(&self) -> bool {
        let has_no_vm = |node: &NodeName| {
            !self.nodes.contains_key(node) && self.record_on(node).is_none_or(|record| record.status.vm.is_none())
        };
        let staging = self.driver_nodes_without_node.keys().filter(|node| self.is_staged(node));
        self.requesting_nodes().chain(staging).any(has_no_vm)
    }

    pub fn may_clean_up_again(&self, node: &NodeName) -> bool {
        self.recent_cleanups().filter(|cleanup| cleanup.node_name == *node).count() < MAX_CLEANUPS
    }

    /// What a request that `node` stands in the way of should say, if the disk dangles there.
    pub fn blocked_by_cleanup(&self, node: &NodeName) -> Option<Blocked> {
        match self.record_on(node).filter(|record| self.desired_state(record) != DesiredState::Idle) {
            Some(record) => (record.origin == RecordOrigin::Cleanup && record.status.error.is_none())
                .then(|| Blocked::clearing(node)),
            None if !self.is_unwanted_on(node) || !self.is_ours() => None,
            None if self.may_clean_up_again(node) => {
                self.blocked_by_open_device(node).or_else(|| Some(Blocked::clearing(node)))
            }
            None => Some(Blocked::dangling_recurs(node)),
        }
    }

    /// Whether the AzVolume has counted the clean-up that this record is for.
    pub fn is_cleanup_counted(&self, record: &AzAttachment) -> bool {
        self.recent_cleanups().any(|cleanup| cleanup.uid == record.meta.uid)
    }

    /// The list of clean-ups that the AzVolume should have, if one has yet to be counted.
    pub fn updated_cleanups(&self) -> Option<Vec<Cleanup>> {
        let waiting =
            self.records.iter().filter(|record| record.origin == RecordOrigin::Cleanup && !record.detach_has_begun());
        let new = Vec::from_iter(waiting.filter(|record| !self.is_cleanup_counted(record)).map(|record| Cleanup {
            node_name: record.node.to_string(),
            uid: record.meta.uid.to_string(),
            time: self.now.stamp(),
        }));
        (!new.is_empty()).then(|| self.recent_cleanups().cloned().chain(new).collect())
    }

    fn recent_cleanups(&self) -> impl Iterator<Item = &'a Cleanup> {
        let statuses = self.objects.volumes.iter().filter_map(|volume| volume.status.as_ref());
        statuses.flat_map(|status| &status.cleanups).filter(|cleanup| self.now.since(cleanup.time.0) < WINDOW)
    }
}
