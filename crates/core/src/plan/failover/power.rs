//! Asks the cloud whether a node's VM is off or gone.

use std::time::Duration;

use diskmoor_api::VmRef;

use super::Scene;
use crate::{ids::VmId, plan::Planner, step::Reread, view::Record, vigil::PowerQuery};

/// The VM and the handle of each record that has named a VM.
pub(super) fn places<'a>(records: &[&'a Record]) -> Vec<(&'a VmRef, &'a str)> {
    records.iter().filter_map(|record| Some((record.status.vm.as_ref()?, record.handle.as_str()))).collect()
}

impl<'a> Planner<'a> {
    /// Asks about the VM of the first of `places`, less often the longer this has gone on: a VM allows 12 reads a
    /// minute. Only the first call in a plan counts, since two questions would keep displacing each other's answers.
    pub(super) fn poll_power(&mut self, scene: &Scene<'a>, places: &[(&VmRef, &str)], waited: Duration, stop: bool) {
        let Some((vm, _)) = places.first().filter(|_| !scene.polls_power.replace(true)) else { return };
        let listed = scene.vigil.report.iter().flat_map(|report| &report.fenced).map(|entry| &entry.uid);
        let ended = listed.filter(|uid| scene.stakes.iter().all(|it| it.record.is_none_or(|it| it.meta.uid != **uid)));
        let query = PowerQuery {
            vm: VmId::exact(&vm.id),
            unique_id: vm.unique_id.clone(),
            stop,
            after: scene.fenced().map(|(_, record, _)| &record.meta.uid).chain(ended).cloned().collect(),
            handles: places.iter().map(|(_, handle)| (*handle).into()).collect(),
        };
        let interval = (waited / 4).clamp(Duration::from_secs(3), Duration::from_secs(30));
        let last = scene.vigil.power.as_ref().filter(|reading| reading.query == query);
        match last.and_then(|reading| interval.checked_sub(self.since(reading.at))).filter(|left| !left.is_zero()) {
            Some(left) => self.wake_at(self.after(left)),
            None if stop && self.fresh(scene.node, Reread::Known).is_err() => {}
            None => self.plan.ask_power = Some(query),
        }
    }
}
