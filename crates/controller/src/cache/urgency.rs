//! How urgent each key's reconcile is, as far as the cache tells.

use diskmoor_core::{urgency::Urgency, view::Key};
use diskmoor_types::DiskId;

use super::Cache;

impl Cache {
    pub(crate) fn urgency(&self, key: &Key) -> Urgency {
        match key {
            Key::Node(_) => Urgency::Fence,
            Key::Disk(_) => {
                let pvs = if self.is_direct() { self.pvs.open(key) } else { Vec::new() };
                let claims = pvs.iter().filter(|pv| !pv.released).filter_map(|pv| pv.claim.as_ref());
                let pods =
                    Vec::from_iter(claims.flat_map(|claim| self.pods_named(self.pods_by_claim.get(&claim.key()))));
                Urgency::of_disk(&self.records.open(key), &self.volume_attachments.open(key), &pods)
            }
            Key::Provisioning(_) | Key::InvalidHandle { .. } | Key::UnknownPv(_) => Urgency::Pod,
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
