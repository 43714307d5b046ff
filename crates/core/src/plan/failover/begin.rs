//! Whether a failover starts and for which disks, and its first steps: the taint and the revocation.

use std::collections::BTreeMap;

use diskmoor_api::{Fence, FenceStep, FencedDisk, keys};
use k8s_openapi::api::core::v1::Taint;

use super::{PATIENCE, POLL, SLOW_POLL, Scene, Stake, blockers::Blocker, power::places};
use crate::{
    plan::{Flow, Planner, Stop, objects},
    step::{Change, Kind, Notice, Reread},
    view::Record,
};

impl<'a> Planner<'a> {
    /// Passes if nothing is being begun.
    pub(super) fn begin(&mut self, scene: &Scene<'a>) -> Flow {
        let (vigil, policy) = (scene.vigil, &self.policy.failover);
        let silence = vigil.silence.filter(|_| vigil.host.is_some()).unwrap_or_default();
        if (vigil.host.is_some() && silence < policy.suspect_after()) || !scene.stakes.iter().any(is_open) {
            return Ok(());
        }
        let due = silence >= policy.fence_after;
        let left = policy.fence_after.checked_sub(silence).filter(|_| !due && vigil.host.is_some());
        self.wake_at(self.after(left.unwrap_or(SLOW_POLL)));

        let blocked_if_off = self.blocked_pods(scene, true)?;
        let candidates = self.unblocked(scene, &blocked_if_off);
        let places = places(&Vec::from_iter(candidates.iter().filter_map(|stake| stake.record)));
        let hint = vigil.power.as_ref().filter(|reading| self.since(reading.at) < SLOW_POLL && !places.is_empty());
        let off = hint.is_some_and(|reading| places.iter().all(|(vm, handle)| reading.shows_off(vm, handle)));

        let blocked = if off { blocked_if_off } else { self.blocked_pods(scene, false)? };
        for pod in self.view.pods.iter().filter(|_| due) {
            let Some(Blocker::Lasting(cause)) = blocked.get(&pod.meta.uid) else { continue };
            let message = format!(
                "Node {} has stopped sending heartbeats, and this pod is not failed over: {cause}. Otherwise its disks \
                 move once the node is back, or once you have stopped its VM and deleted the Node.",
                scene.node
            );
            self.remark(Kind::Pod, &pod.meta, true, "FailoverBlocked", message);
        }
        // A VM that is off is no guess, and its fence asks nothing of the cloud. So it waits neither for the time nor for
        // other nodes, and needs no consent for a disk that no pod uses any more.
        let mut chosen = self.unblocked(scene, &blocked);
        chosen.retain(|stake| off || (stake.opted_in && due));
        if chosen.is_empty() || (!off && self.waits_for_others(scene, &chosen)) {
            let waited = if vigil.host.is_some() { silence } else { policy.fence_after };
            self.poll_power(scene, &places, waited, false);
            return Ok(());
        }
        // This reads the Lease too, so a watch that has stalled cannot start a failover.
        self.fresh(scene.node, Reread::Known)?;
        if policy.own_node.as_deref() == Some(scene.node) {
            self.plan.hand_over = true;
            return Err(Stop::Later);
        }
        // The webhook's Service would go on sending the pods' successors to it, and they would not be steered.
        for controller in &self.view.fresh.controllers {
            self.change(Kind::Pod, controller, Change::Delete, None);
        }
        self.plan.begins_failover = true;
        self.revoke(scene, &chosen)
    }

    /// The disks that have yet to be fenced, and that no blocked pod uses.
    fn unblocked<'s>(&self, scene: &'s Scene<'a>, blocked: &BTreeMap<String, Blocker>) -> Vec<&'s Stake<'a>> {
        let is_free =
            |stake: &Stake<'a>| self.pods_using(&[stake]).iter().all(|it| !blocked.contains_key(&it.meta.uid));
        scene.stakes.iter().filter(|it| is_open(it) && it.record.is_some() && !it.inline && is_free(it)).collect()
    }

    /// Revokes what a crash or a lost write has left of a pod's disks, and says whether there was any.
    pub(super) fn finish_revoking(&mut self, scene: &Scene<'a>) -> bool {
        let left = scene.stakes.iter().filter(|stake| {
            let for_a_doomed_pod = self.pods_using(&[stake]).iter().any(|pod| scene.is_doomed(pod));
            for_a_doomed_pod && stake.record.is_some() && stake.fence().is_none()
        });
        let left: Vec<&Stake> = left.collect();
        !left.is_empty() && self.revoke(scene, &left).is_err()
    }

    /// Whether the state of other nodes holds this one back. If it does, the pods are told.
    fn waits_for_others(&mut self, scene: &Scene<'a>, chosen: &[&Stake<'a>]) -> bool {
        if let Some((reason, message)) = self.veto(scene) {
            self.wake_at(self.after(POLL));
            let pods = self.pods_using(chosen);
            self.announce(scene, &pods, reason, &message);
            return true;
        }
        let undecided = scene.vigil.census.may_be_mass_outage();
        if undecided {
            self.wake_at(self.after(POLL / 4));
        }
        undecided
    }

    fn veto(&self, scene: &Scene<'a>) -> Option<(&'static str, String)> {
        let (vigil, node) = (scene.vigil, scene.node);
        // When one ends the kubelets come back one by one, and the last must not be taken for dead.
        if vigil.census.is_mass_outage() || vigil.calm_for.is_some_and(|calm| calm < self.policy.failover.fence_after) {
            let message = format!(
                "Node {node} is silent, but so are half or more of the nodes. That points to the network or the control \
                 plane, so nothing is fenced. Restore them, or delete the Nodes that are gone for good."
            );
            return Some(("FailoverSuspended", message));
        }
        let under_way = scene.fenced().next().is_some();
        let others = vigil.other_fences.iter().filter(|began| self.since(**began) < PATIENCE).count();
        (!under_way && others >= self.policy.failover.at_once).then(|| {
            (
                "FailoverQueued",
                format!("Node {node} is silent, and waits for other failovers to end. See their Nodes' events."),
            )
        })
    }

    /// Never passes: there is always something to store.
    fn revoke(&mut self, scene: &Scene<'a>, stakes: &[&Stake<'a>]) -> Flow {
        let records = || stakes.iter().filter_map(|stake| stake.record);
        if let Some(host) = &scene.vigil.host {
            self.taint(scene)?;
            let mut list = scene.vigil.report.as_ref().map(|report| report.fenced.clone()).unwrap_or_default();
            let unlisted: Vec<&Record> =
                records().filter(|it| list.iter().all(|entry| entry.uid != it.meta.uid)).collect();
            list.extend(unlisted.iter().map(|record| FencedDisk {
                uid: record.meta.uid.clone(),
                volume_id: record.handle.clone(),
                lun: record.status.detail.as_ref().and_then(|it| it.publish_context.get(keys::LUN)?.parse().ok()),
                boot_id: host.boot_id.clone(),
                vm: record.status.vm.clone(),
            }));
            if !unlisted.is_empty() {
                match &scene.vigil.report {
                    Some(report) => self.change(Kind::Report, &report.meta, Change::Fenced(list), None),
                    None => self.push(objects::report(scene.node, list)),
                }
                if let Some(refusal) = &self.view.refusal {
                    let pods = self.pods_using(stakes);
                    self.announce(scene, &pods, "FailoverBlocked", refusal);
                }
                return Err(Stop::Later);
            }
        }
        for (stake, record) in stakes.iter().zip(records()) {
            let pods = self.pods_using(&[stake]).iter().map(|pod| pod.meta.uid.clone()).collect();
            let mut status = record.status.clone();
            status.fence = Some(Fence { since: self.stamp(), step: FenceStep::Revoked, pods });
            self.change(Kind::Record, &record.meta, Change::RecordStatus(status.into(), None), None);
        }
        let message =
            format!("Node {} is silent or gone. Its disks are being fenced, so that they can move.", scene.node);
        let pods = self.pods_using(stakes);
        self.announce(scene, &pods, "FailoverStarted", &message);
        Err(Stop::Later)
    }

    /// Passes once the Node, if there is one, has the taint.
    pub(super) fn taint(&mut self, scene: &Scene<'a>) -> Flow {
        let Some(host) = scene.vigil.host.as_ref().filter(|host| !host.standing.is_fenced()) else { return Ok(()) };
        let mut taints = host.standing.taints.clone();
        let value = Some(self.policy.driver.clone());
        taints.push(Taint { key: keys::FENCED_TAINT.into(), value, effect: "NoSchedule".into(), time_added: None });
        let message = "It takes no new pods until it is back and has let go of the disks that were fenced.".into();
        let notice = Notice { warning: true, reason: "NodeTainted", message };
        self.change(Kind::Node, &host.meta, Change::Taints(taints), Some(notice));
        Err(Stop::Later)
    }
}

/// Whether the node uses the disk, and no fence of it has begun.
fn is_open(stake: &Stake<'_>) -> bool {
    stake.claimed && stake.fence().is_none()
}
