//! How urgent each subject's pass is, as far as the cache tells.

use diskmoor_core::{ids::DiskId, urgency::Urgency, view::Subject};

use super::Cache;

impl Cache {
    pub(crate) fn urgency(&self, subject: &Subject) -> Urgency {
        match subject {
            Subject::Node(_) => Urgency::Fence,
            Subject::Disk(_) => Urgency::of_disk(&self.records.open(subject), &self.attachments.open(subject)),
            Subject::Order(_) | Subject::BadHandle { .. } | Subject::UnknownPv(_) => Urgency::Pod,
            Subject::Snapshot(_) | Subject::Source(_) => Urgency::Upkeep,
        }
    }

    pub(crate) fn awaiting_adoption(&self) -> Vec<DiskId> {
        let only_recorded = self.records.subjects().filter(|subject| self.attachments.filed(subject).is_none());
        let all = self.attachments.subjects().chain(only_recorded);
        let awaiting = all.filter(|subject| self.urgency(subject) == Urgency::Adoption);
        awaiting
            .filter_map(|subject| if let Subject::Disk(disk) = subject { Some(disk.clone()) } else { None })
            .collect()
    }
}
