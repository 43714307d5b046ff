//! Takes each revoked record to a confirmed fence, or says why it has none.

use diskmoor_api::{Fence, FenceStep, Role, keys};

use super::{PATIENCE, Scene, Stake, power::places};
use crate::{
    plan::Planner,
    safeguard::Safeguard,
    step::{Change, Kind, Notice},
    view::Record,
    vigil::{FenceMethod, PowerReading},
    wait, wishes,
};

impl<'a> Planner<'a> {
    pub(super) fn confirm(&mut self, scene: &Scene<'a>) {
        let reading = scene.vigil.power.as_ref();
        let mut waiting: Vec<(&Stake, &Record, &Fence)> = Vec::new();
        for (stake, record, fence) in scene.fenced().filter(|(stake, ..)| !stake.is_confirmed()) {
            let vm = record.status.vm.as_ref();
            let off = reading.filter(|reading| vm.is_some_and(|vm| reading.shows_off(vm, &record.handle)));
            // Stopping a VM ends all of its pods, so it needs an administrator's consent, and a node that is not back, not
            // our own and not running under another name. A VM that has been replaced cannot be stopped.
            let policy = &self.policy.failover;
            let would_stop = policy.method == FenceMethod::PowerOff
                && stake.opted_in
                && vm.is_some()
                && !scene.alive
                && policy.own_node.as_deref() != Some(scene.node)
                && self.for_disk(stake.view).other_name_of(scene.node).is_none()
                && !reading.is_some_and(PowerReading::shows_successor);
            let may_stop = would_stop && wishes::allows_power_off(stake.view);
            let step = match (off, fence.step) {
                _ if !Safeguard::Fence.stands() => FenceStep::VmOff,
                // A VM that was off before the revocation may have started and staged the disk since.
                (Some(reading), _) if reading.query.after.contains(&record.meta.uid) => FenceStep::VmOff,
                (None, FenceStep::Revoked | FenceStep::PowerOff) if may_stop => FenceStep::PowerOff,
                (None, _) => FenceStep::Detach,
                (Some(_), step) => step,
            };
            if step == fence.step {
                waiting.push((stake, record, fence));
                continue;
            }
            let mut status = record.status.clone();
            status.fence = Some(Fence { step, ..fence.clone() });
            status.retry = None;
            // From here on another node may be Primary.
            if let Some(detail) = status.detail.as_mut().filter(|_| step == FenceStep::VmOff) {
                (detail.previous_role, detail.role) = (Some(detail.role), Role::Replica);
            }
            let notice = match step {
                FenceStep::VmOff => {
                    let message = format!("The cloud shows the VM of node {} stopped or gone.", scene.node);
                    Some(Notice { warning: false, reason: "Fenced", message })
                }
                FenceStep::Detach if would_stop && !may_stop => {
                    let message = format!(
                        "Node {} is fenced by a detach and not by a power-off, because neither the PersistentVolume nor \
                         the StorageClass of claim {} has the annotation {}=true.",
                        scene.node,
                        stake.name,
                        keys::FAILOVER
                    );
                    Some(Notice { warning: true, reason: "PowerOffNotAllowed", message })
                }
                _ => None,
            };
            self.change(Kind::Record, &record.meta, Change::RecordStatus(status.into(), None), notice);
        }
        let Some(waited) = waiting.iter().map(|(_, _, fence)| self.since(fence.since.0)).max() else { return };

        let stop = waiting.iter().any(|(_, _, fence)| fence.step == FenceStep::PowerOff);
        let records: Vec<&Record> = waiting.iter().map(|(_, record, _)| *record).collect();
        self.poll_power(scene, &places(&records), waited, stop && scene.silent);

        let power_error = reading.and_then(|reading| reading.result.as_ref().err()).filter(|_| stop);
        let delay = match reading.map(|reading| &reading.result) {
            Some(Ok(None)) => "the cloud does not find its VM, but a disk still names that VM",
            _ => "the cloud has not finished",
        };
        // The error of a job that the fence has overtaken is no obstacle to the fence.
        let overtaken = wait::overtaken_error();
        let mut errors = records.iter().filter_map(|record| Some(&record.status.error.as_ref()?.message));
        let cause = (power_error.map(|error| &error.message))
            .or_else(|| errors.find(|message| **message != overtaken.message))
            .map(String::as_str)
            .or((waited >= PATIENCE).then_some(delay));
        if let Some(cause) = cause {
            let message = format!(
                "The fence of node {} is not confirmed, so its pods stay where they are: {cause}. It is tried again; \
                 stopping the VM also confirms it.",
                scene.node
            );
            let pods = self.pods_using(&Vec::from_iter(waiting.iter().map(|(stake, ..)| *stake)));
            self.announce(scene, &pods, "FenceUnconfirmed", &message);
        }
    }
}
