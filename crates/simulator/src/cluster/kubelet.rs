//! A kubelet: its Node, its heartbeat and its pods. One that is cut off keeps them all running.

use std::{collections::BTreeMap, time::Duration};

use jiff::SignedDuration;
use serde_json::{Value, json};

use super::{
    network,
    plugin::Plugin,
    staging::{Mount, Staging},
};
use crate::{
    api::{Kind, Object},
    fault_rates::Fault,
    world::{Actor::Kubernetes, DRIVER, World, trace},
};

const HEARTBEAT: Duration = Duration::from_secs(10);
/// The kubelet's timeout for a heartbeat, and the time that its next one takes.
const LOST_HEARTBEAT: Duration = Duration::from_secs(12);
const FREEZE_NOTICE_STAYS: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(crate) struct Kubelet {
    /// The node's mounts, by disk.
    pub(crate) mounts: BTreeMap<String, Mount>,
    pub(crate) staging: BTreeMap<String, Staging>,
    /// For each disk that it wants or has mounted, whether it treats that as needing no attach.
    pub(crate) is_direct: BTreeMap<String, bool>,
    pub(crate) plugin: Plugin,
    /// The kubelet restarts before its next unstage. It then knows nothing of that mount, which no pod has.
    pub(crate) will_forget: bool,
    pub(crate) cut_off: bool,
    /// What cuts the node off is only on its way to the API server.
    pub(super) answers_when_cut_off: bool,
    /// While a firewall drops the node's probes: how many heartbeats it has sent since that began.
    pub(crate) heartbeats_behind_firewall: Option<u32>,
    /// Until when the cloud pauses the VM. Its notice stays for a while after that.
    pub(crate) frozen_until: Option<Duration>,
    /// A kubelet registers when it starts, and not again if its Node is deleted.
    pub(crate) registered: bool,
    pub(super) last_heartbeat: Option<Duration>,
    /// The kubelet's next request to renew its Lease hangs until it gives that up.
    pub(crate) loses_heartbeat: bool,
    pub(crate) clock_skew: SignedDuration,
    /// Until when the kubelet sends heartbeats and does nothing else.
    idle_until: Duration,
    pub(crate) boots: u32,
}

impl Kubelet {
    /// Whether its probes have begun to fail, and no heartbeat has yet shown that it is alive all the same. If the next one does
    /// not arrive, the node cannot be told from one that died when the probes stopped.
    pub(crate) fn is_newly_behind_firewall(&self) -> bool {
        self.heartbeats_behind_firewall.is_some_and(|sent| sent < 2)
    }

    pub(crate) fn treats_as_direct(&self, disk: &str) -> bool {
        self.is_direct.get(disk) == Some(&true)
    }
}

pub(super) fn unique_name(disk: &str) -> Value {
    json!(format!("kubernetes.io/csi/{DRIVER}^{disk}"))
}

impl World {
    /// Resets the kubelet after its VM has stopped or started.
    pub(crate) fn boot(&mut self, name: &str) {
        let idle_until = self.now() + self.millis(0..if self.processes.is_empty() { 1 } else { 20_000 });
        if let Some(old) = self.kubelets.get_mut(name) {
            let Kubelet { cut_off, answers_when_cut_off, frozen_until, last_heartbeat, boots, .. } = *old;
            let mut plugin = std::mem::take(&mut old.plugin);
            old.mounts.iter().for_each(|(disk, mount)| plugin.release(disk, mount.epoch));
            for (disk, staging) in &old.staging {
                if let Staging::Granted(_, epoch @ 1.., ..) = staging {
                    plugin.release(disk, *epoch);
                }
            }
            plugin.opened_by_hand.clear();
            plugin.reservations = Default::default();
            *old = Kubelet {
                plugin,
                cut_off,
                answers_when_cut_off,
                frozen_until,
                last_heartbeat,
                boots: boots + 1,
                idle_until,
                ..Kubelet::default()
            };
        }
        self.look_again_in(0);
    }

    fn is_connected(&self, name: &str) -> bool {
        !self.kubelets[name].cut_off && self.is_running(name)
    }

    pub(super) fn is_running(&self, name: &str) -> bool {
        self.cloud.vms.get(name).is_some_and(|vm| !vm.off) && self.kubelets[name].frozen_until <= Some(self.now())
    }

    /// Takes a freeze's notice down when its time is over. A freeze whose notice has been lost, or that adds to a lost
    /// heartbeat, is like any other outage.
    fn mind_freeze(&mut self, name: &str) {
        let Some(until) = self.kubelets[name].frozen_until else { return };
        let is_announced = self.api.get(Kind::Report, name).is_some_and(|it| it.has("status.scheduledEvents"));
        if !is_announced || (self.kubelets[name].loses_heartbeat && self.now() < until) {
            self.note_trouble(name);
        }
        if self.now() <= until + HEARTBEAT {
            self.look_again_in(1);
        } else if self.now() > until + FREEZE_NOTICE_STAYS && self.is_connected(name) {
            self.kubelet(name).frozen_until = None;
            self.patch(Kubernetes, Kind::Report, name, &json!({"status": {"scheduledEvents": null}}));
        }
    }

    pub(super) fn kubelet(&mut self, name: &str) -> &mut Kubelet {
        self.kubelets.get_mut(name).expect("every node has a kubelet")
    }

    pub(super) fn send_heartbeat(&mut self, name: &str) {
        self.mind_freeze(name);
        if self.kubelets[name].loses_heartbeat && self.kubelets[name].is_newly_behind_firewall() {
            self.note_trouble(name);
        }
        let (now, kubelet) = (self.now(), &self.kubelets[name]);
        let interval = HEARTBEAT + if kubelet.loses_heartbeat { LOST_HEARTBEAT } else { Duration::ZERO };
        let due =
            kubelet.registered && kubelet.last_heartbeat.is_none_or(|last| last + interval <= now + HEARTBEAT / 10);
        if due && self.is_connected(name) && self.api.get(Kind::Node, name).is_some() {
            let time = self.timestamp() + kubelet.clock_skew;
            (self.kubelet(name).last_heartbeat, self.kubelet(name).loses_heartbeat) = (Some(now), false);
            if let Some(sent) = &mut self.kubelet(name).heartbeats_behind_firewall {
                *sent += 1;
            }
            let lease = json!({"metadata": {"name": name}, "spec": {"renewTime": format!("{time:.6}")}});
            self.apply(Kind::Lease, name, lease);
        }
    }

    fn apply(&mut self, kind: Kind, name: &str, object: Value) {
        match self.api.get(kind, name) {
            Some(_) => self.patch(Kubernetes, kind, name, &object),
            None => {
                let _ = self.create(Kubernetes, kind, object);
            }
        }
    }

    /// Whether it would act at once, with a plugin that reports on disks.
    pub(crate) fn is_responsive(&self, name: &str) -> bool {
        let Kubelet { plugin, idle_until, registered, .. } = &self.kubelets[name];
        self.is_connected(name) && *registered && !plugin.is_old && plugin.hangs_until.max(*idle_until) <= self.now()
    }

    pub(crate) fn run_kubelet(&mut self, name: &str) {
        if !self.is_connected(name) {
            return;
        }
        if self.kubelets[name].idle_until > self.now() {
            return self.look_again_in(1);
        }
        let mut pods = self.api.all(Kind::Pod);
        pods.retain(|pod| pod.node() == name);
        let live = pods.iter().filter(|pod| !pod.is_deleting());
        let wanted =
            BTreeMap::from_iter(live.flat_map(|pod| self.pvs_of(pod).map(|pv| (pv.disk().to_owned(), pod.clone()))));
        let steps = self.coverage.steps;
        self.note_direct_volumes(name, wanted.keys());
        self.report_status(name, wanted.keys());
        self.report_as_plugin(name);

        self.kubelet(name).staging.retain(|disk, _| wanted.contains_key(disk));
        self.kubelet(name).plugin.needs_epoch.retain(|disk| wanted.contains_key(disk));
        for (disk, mount) in self.kubelets[name].mounts.clone() {
            let used = wanted.get(&disk).is_some_and(|pod| pod.uid() == mount.pod || mount.is_live);
            if !used && mount.pod_ends_at > self.now() {
                self.look_again_in(1);
            } else if !used
                && !mount.is_forgotten
                && !self.is_sending_commands(name, &disk)
                && !self.plugin_hangs(name)
                && self.gets_round_to_it()
            {
                self.unstage(name, &disk);
            }
        }
        for (disk, pod) in &wanted {
            self.run_pod(name, disk, pod);
        }
        // A pod goes once its own mount has, and the disk is unstaged after that.
        for pod in pods.iter().filter(|pod| pod.is_deleting()) {
            if self.gets_round_to_it() {
                self.delete_within(Kubernetes, Kind::Pod, pod.name(), 0);
            }
        }
        if self.coverage.steps > steps && self.strikes(Fault::SlowKubelet) {
            self.kubelet(name).idle_until = self.now() + self.millis(500..30_000);
        }
    }

    /// A volume is listed as in use before it is mounted, and until it is unmounted or forgotten.
    fn report_status<'a>(&mut self, name: &str, wanted: impl Iterator<Item = &'a String>) {
        let kubelet = &self.kubelets[name];
        let mut disks = Vec::from_iter(wanted.map(String::as_str));
        disks.extend(kubelet.mounts.iter().filter(|(_, mount)| !mount.is_forgotten).map(|(disk, _)| disk.as_str()));
        disks.retain(|disk| !kubelet.treats_as_direct(disk));
        disks.sort_unstable();
        disks.dedup();
        let in_use = Vec::from_iter(disks.into_iter().map(unique_name));
        let current = |node: &Object| node.is_ready() && node.list("status.volumesInUse") == in_use;
        if kubelet.registered && self.api.get(Kind::Node, name).is_none_or(|node| current(&node)) {
            return;
        }
        let info = json!({"bootID": format!("boot-{}", kubelet.boots)});
        let status = json!({
            "conditions": [{"type": "Ready", "status": "True"}],
            "addresses": [{"type": "InternalIP", "address": network::address(name)}],
            "volumesInUse": in_use,
            "nodeInfo": info,
        });
        let node =
            json!({"metadata": {"name": name}, "spec": {"providerID": format!("/vms/{name}")}, "status": status});
        self.apply(Kind::Node, name, node);
        if !std::mem::replace(&mut self.kubelet(name).registered, true) {
            let driver = json!({"name": DRIVER, "nodeID": name, "allocatable": {"count": self.cloud.slots}});
            self.apply(Kind::CsiNode, name, json!({"metadata": {"name": name}, "spec": {"drivers": [driver]}}));
            self.kubelet(name).last_heartbeat = None;
        }
        self.send_heartbeat(name);
    }

    fn run_pod(&mut self, name: &str, disk: &str, pod: &Object) {
        let is_outdated = self.is_outdated_for(name, disk, pod);
        let Some(mount) = self.kubelet(name).mounts.get_mut(disk).filter(|it| !it.is_forgotten && !is_outdated) else {
            return self.stage(name, disk, pod);
        };
        if !mount.is_live {
            return;
        }
        mount.pod = pod.uid().into();
        let pvs = Vec::from_iter(self.pvs_of(pod));
        let mounted = pvs.iter().all(|pv| self.kubelets[name].mounts.get(pv.disk()).is_some_and(|mount| mount.is_live));
        if mounted && pod.text("status.phase") != "Running" {
            self.patch(Kubernetes, Kind::Pod, pod.name(), &json!({"status": {"phase": "Running"}}));
        }
        let Some(pv) = pvs.iter().find(|pv| pv.disk() == disk) else { return };
        let claim = pv.text("spec.claimRef.name");
        let grows = |claim: &Object| claim.text("status.allocatedResourceStatuses.storage") == "NodeResizePending";
        if self.api.get(Kind::Claim, claim).is_some_and(|claim| grows(&claim)) {
            let status =
                json!({"capacity": pv.at("spec.capacity"), "allocatedResourceStatuses": null, "conditions": null});
            self.patch(Kubernetes, Kind::Claim, claim, &json!({"status": status}));
        }
    }

    fn unstage(&mut self, name: &str, disk: &str) {
        if !std::mem::take(&mut self.kubelet(name).will_forget) {
            return self.unmount(name, disk);
        }
        let held_until = self.now() + if self.rng.bool() { self.millis(0..60_000) } else { Duration::ZERO };
        if let Some(mount) = self.kubelet(name).mounts.get_mut(disk) {
            (mount.is_forgotten, mount.may_be_detached, mount.held_until) = (true, true, held_until);
            (mount.pod, mount.listed_by) = Default::default();
        }
        trace!(self, "node {name} forgets its mount of {disk}, which is held until {:.1} s", held_until.as_secs_f64());
        self.step((name, disk));
    }

    pub(crate) fn unmount(&mut self, name: &str, disk: &str) {
        let kubelet = self.kubelet(name);
        if let Some(mount) = kubelet.mounts.remove(disk).filter(|mount| mount.epoch > 0) {
            kubelet.plugin.release(disk, mount.epoch);
        }
        trace!(self, "node {name} unmounts {disk}");
        self.step((name, disk));
    }
}
