//! The node plugin's side of a hand-over: the epochs that it has released, its answers, and its AzDriverNode.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde_json::{Value, json};

use super::{reserving::Reservations, staging::Staging};
use crate::{
    api::{Kind, Object},
    world::{Actor::Kubernetes, World},
};

const STARTED: &str = "2027-01-01T00:00:00Z";

#[derive(Default)]
pub(crate) struct Plugin {
    /// The highest released epoch, by disk. It outlives a reboot.
    pub(super) released: BTreeMap<String, i64>,
    pub(super) needs_epoch: BTreeSet<String>,
    replies: BTreeMap<String, Value>,
    /// The disks that someone has opened by hand, and whether the controller has since been unable to ask about each.
    pub(crate) opened_by_hand: BTreeMap<String, bool>,
    /// The plugin is of the release that knows no epochs.
    pub(crate) is_old: bool,
    pub(crate) hangs_until: Duration,
    pub(crate) reservations: Reservations,
}

impl Plugin {
    pub(super) fn release(&mut self, disk: &str, epoch: i64) {
        if !self.is_old {
            let released = self.released.entry(disk.into()).or_insert(epoch);
            *released = epoch.max(*released);
        }
    }

    pub(super) fn has_released(&self, disk: &str, epoch: i64) -> bool {
        self.released.get(disk).is_some_and(|released| *released >= epoch)
    }
}

impl World {
    pub(super) fn plugin_hangs(&mut self, name: &str) -> bool {
        let hangs = self.kubelets[name].plugin.hangs_until > self.now();
        if hangs {
            self.look_again_in(1);
        }
        hangs
    }

    pub(super) fn report_as_plugin(&mut self, name: &str) {
        if self.plugin_hangs(name) {
            return;
        }
        let Some(report) = self.api.get(Kind::Report, name) else {
            let report = json!({"metadata": {"name": name}, "spec": {"nodeName": name}, "status": {}});
            return drop(self.create(Kubernetes, Kind::Report, report));
        };
        let cleaned = self.clean_fenced(name, &report);
        let is_old = self.kubelets[name].plugin.is_old;
        let requests = report.list("spec.releaseRequests").iter().filter(|_| !is_old);
        requests.for_each(|request| self.answer(name, request));
        let disks = if is_old { Vec::new() } else { self.disk_reports(name) };
        let is_current = report.has("status.lastHeartbeatTime")
            && report.has("status.reportsDisksSince") != is_old
            && cleaned == report.list("status.cleaned")
            && disks == report.list("status.disks");
        if !is_current {
            let since = (!is_old).then_some(STARTED);
            let status = json!({"cleaned": cleaned, "lastHeartbeatTime": STARTED, "reportsDisksSince": since, "reservesDisksSince": since, "knowsScheduledEvents": (!is_old).then_some(true), "disks": disks});
            self.patch(Kubernetes, Kind::Report, name, &json!({"status": status}));
        }
    }

    /// The uids in `spec.fenced` of which the node has nothing left.
    fn clean_fenced(&mut self, name: &str, report: &Object) -> Vec<Value> {
        let mut cleaned = Vec::new();
        for entry in report.list("spec.fenced") {
            let (uid, disk) = (&entry["uid"], entry["volumeId"].as_str().unwrap_or_default());
            let is_revoked = |record: &Object| record.has("status.fence") || record.has("status.detach");
            let revoked = self.api.iter(Kind::Record).all(|it| *uid != it.uid() || is_revoked(it));
            // The real plugin takes a disk whose record has gone for lost, and kills its users.
            let is_gone = self.api.iter(Kind::Record).all(|it| *uid != it.uid());
            let kubelet = &self.kubelets[name];
            match kubelet.mounts.get(disk).filter(|mount| *uid == mount.record) {
                _ if self.is_sending_commands(name, disk) => {}
                Some(mount) if is_gone || (revoked && !mount.is_live) => self.unmount(name, disk),
                None if revoked && !matches!(kubelet.staging.get(disk), Some(Staging::Granted(..))) => {
                    cleaned.push(uid.clone());
                }
                _ => {}
            }
        }
        cleaned
    }

    fn answer(&mut self, name: &str, request: &Value) {
        let (disk, epoch) = (request["volumeId"].as_str().unwrap_or_default(), request["epoch"].as_i64().unwrap_or(0));
        let (now, kubelet) = (self.now(), &self.kubelets[name]);
        let earlier = kubelet.plugin.replies.get(disk).filter(|reply| reply["requestTime"] == request["time"]);
        // It waits for a call that is in flight.
        if earlier.is_some_and(|reply| reply["outcome"] == "Released")
            || matches!(kubelet.staging.get(disk), Some(Staging::Granted(..)))
            || self.is_sending_commands(name, disk)
        {
            return;
        }
        let outcome = match kubelet.mounts.get(disk) {
            Some(mount) if !mount.is_forgotten || mount.epoch > epoch => "Published",
            Some(mount) if mount.held_until > now => "Held",
            _ if kubelet.plugin.opened_by_hand.contains_key(disk) => "Held",
            _ => "Released",
        };
        match outcome {
            "Released" if kubelet.mounts.contains_key(disk) => self.unmount(name, disk),
            "Held" => self.look_again_in(2),
            _ => {}
        }
        let plugin = &mut self.kubelet(name).plugin;
        if outcome == "Released" {
            plugin.release(disk, epoch);
        }
        plugin.replies.insert(disk.into(), json!({"requestTime": request["time"], "outcome": outcome}));
    }

    fn disk_reports(&self, name: &str) -> Vec<Value> {
        let (mounts, plugin) = (&self.kubelets[name].mounts, &self.kubelets[name].plugin);
        let reservations = self.reservation_reports(name);
        let asked = plugin.replies.keys().chain(reservations.keys().copied());
        let disks = BTreeSet::from_iter(mounts.keys().chain(plugin.released.keys()).chain(asked));
        let describe = |disk: &String| {
            let fields = [
                ("volumeId", Some(json!(disk))),
                ("stagedEpoch", mounts.get(disk).map(|mount| json!(mount.epoch))),
                ("releasedEpoch", plugin.released.get(disk).map(|epoch| json!(epoch))),
                ("needsEpoch", plugin.needs_epoch.contains(disk).then_some(Value::Bool(true))),
                ("reply", plugin.replies.get(disk).cloned()),
                ("reservation", reservations.get(disk).cloned()),
            ];
            Value::Object(fields.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect())
        };
        disks.into_iter().map(describe).collect()
    }
}
