//! How urgent each key's reconcile is, as far as the cache tells.

use diskmoor_core::{urgency::Urgency, view::Key};
use diskmoor_types::DiskId;

use super::Cache;

impl Cache {
    pub(crate) fn urgency(&self, key: &Key) -> Urgency {
        match key {
            Key::Node(_) => Urgency::Fence,
            Key::Disk(_) => {
                Urgency::of_disk(&self.records.open(key), &self.volume_attachments.open(key), &self.direct_pods(key))
            }
            Key::Provisioning(_) | Key::InvalidHandle(_) | Key::UnknownPv(_) => Urgency::Pod,
            Key::SnapshotContent(_) | Key::DataSource(_) => Urgency::Background,
        }
    }

    pub(crate) fn awaiting_adoption(&self) -> Vec<DiskId> {
        let only_recorded = self.records.keys().filter(|key| self.volume_attachments.indexed(key).is_none());
        let all = self.volume_attachments.keys().chain(only_recorded);
        let awaiting = all.filter(|key| self.urgency(key) == Urgency::Adoption);
        awaiting.filter_map(Key::disk).cloned().collect()
    }
}
