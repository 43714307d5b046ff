//! A request to take a disk off a VM that got no answer. It may land after the detach has been repeated, and would then
//! pull the disk from a pod that has come back to that VM.
//!
//! The record notes until when the request may land, and the AzVolume keeps the note after the record has gone.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{Flow, Planner, record::Draft};
use crate::{ids::VmId, names::LATE_DETACH_NOTE, safeguard::Safeguard, view::Record, wait::Wait};

/// The record's VM, and until when a detach from it may land.
fn note_of(record: &Record) -> Option<(&str, Timestamp)> {
    Some((&record.status.vm.as_ref()?.id, record.status.annotation.get(LATE_DETACH_NOTE)?.parse().ok()?))
}

impl<'a> Planner<'a> {
    pub(super) fn note_unanswered_detach(&self, draft: &mut Draft<'a>) {
        if Safeguard::LateDetach.stands() {
            let until = self.stamp_after(self.policy.cloud_timeout);
            draft.status.annotation.insert(LATE_DETACH_NOTE.into(), until.0.to_string());
        }
    }

    /// Starts a noted wait again. The effect that ended the latest job may have been that of the earlier request.
    pub(super) fn renew_unanswered_detach(&self, draft: &mut Draft<'a>) {
        if draft.status.annotation.contains_key(LATE_DETACH_NOTE) {
            self.note_unanswered_detach(draft);
        }
    }

    /// By VM, until when a detach may still land, as the AzVolumes and the records note it.
    pub(super) fn late_detaches(&self) -> BTreeMap<String, Time> {
        let statuses = self.view.volumes.iter().filter_map(|volume| volume.status.as_ref());
        let stored = statuses.flat_map(|status| &status.late_detaches).map(|(vm, until)| (vm.as_str(), until.0));
        let noted = self.view.records.iter().filter_map(|record| note_of(record));
        let mut notes = Vec::from_iter(stored.chain(noted).filter(|(_, until)| *until > self.now));
        notes.sort_unstable();
        notes.into_iter().map(|(vm, until)| (vm.into(), Time(until))).collect()
    }

    /// Passes if no detach from `vm` can still land.
    pub(super) fn await_late_detach(&mut self, node: &str, vm: &VmId) -> Flow {
        let Some(Time(until)) = self.late_detaches().remove(vm.as_str()) else { return Ok(()) };
        self.wake_at(until);
        Err(Wait::detach_may_land(node, until).into())
    }

    /// Whether the record has a note that the AzVolume has yet to take over.
    pub(super) fn has_unsaved_late_detach(&mut self, record: &Record) -> bool {
        let volume = self.view.volumes.first().filter(|volume| !volume.meta.deleting && volume.order.is_none());
        let Some(((vm, until), volume)) = note_of(record).zip(volume) else { return false };
        let saved = volume.status.as_ref().and_then(|status| status.late_detaches.get(vm));
        let is_unsaved = until > self.now && saved.is_none_or(|saved| saved.0 < until);
        if is_unsaved {
            self.wake_at(until);
        }
        is_unsaved
    }
}
