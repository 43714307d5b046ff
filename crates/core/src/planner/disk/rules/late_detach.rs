//! A request to take a disk off a VM that got no answer. It may land after the detach has been repeated, and would then
//! pull the disk from a pod that has come back to that VM.
//!
//! The record notes until when the request may land, and the AzVolume keeps the note after the record has gone.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::DiskFacts;
use crate::{names, objects::AzAttachment};

/// The record's VM, and until when a detach from it may land.
fn note_of(record: &AzAttachment) -> Option<(&str, Timestamp)> {
    Some((&record.status.vm.as_ref()?.id, record.status.annotation.get(names::LATE_DETACH_NOTE)?.parse().ok()?))
}

impl DiskFacts<'_> {
    /// By VM, until when a detach may still land, as the AzVolumes and the records note it.
    pub fn late_detaches(&self) -> BTreeMap<String, Time> {
        let statuses = self.volumes.iter().filter_map(|volume| volume.status.as_ref());
        let stored = statuses.flat_map(|status| &status.late_detaches).map(|(vm, until)| (vm.as_str(), until.0));
        let noted = self.records.iter().filter_map(|record| note_of(record));
        let mut notes = Vec::from_iter(stored.chain(noted).filter(|(_, until)| self.now.is_before(*until)));
        notes.sort_unstable();
        notes.into_iter().map(|(vm, until)| (vm.into(), Time(until))).collect()
    }

    /// The time in the record's note, if the AzVolume has yet to take that note over.
    pub fn unsaved_late_detach(&self, record: &AzAttachment) -> Option<Timestamp> {
        let volume = self.volumes.first().filter(|volume| volume.provisioning.is_none())?;
        let (vm, until) = note_of(record)?;
        let saved = volume.status.as_ref().and_then(|status| status.late_detaches.get(vm));
        (self.now.is_before(until) && saved.is_none_or(|saved| saved.0 < until)).then_some(until)
    }
}
