//! The rest of Kubernetes: kubelets with their node plugins, and the controllers that have a part in a volume's life.

mod apps;
mod attach_detach;
mod controllers;
mod direct;
mod kubelet;
mod network;
mod plugin;
mod reserving;
pub(crate) mod staging;

use serde_json::json;

pub(crate) use self::{
    apps::{App, Wanted},
    attach_detach::attachment,
    controllers::Controllers,
    kubelet::Kubelet,
    network::Network,
};
use crate::{
    api::Kind,
    cloud::{Disk, FOREIGN_DISK, OUTSIDER},
    world::{Actor, DRIVER, Shared, World},
};

impl World {
    pub(crate) fn set_up(&mut self, shared: &Shared) {
        if self.starts_direct {
            self.set_direct(true);
        }
        for name in &["a", "b", "c", "d"][..self.rng.usize(3..5)] {
            let mut kubelet = Kubelet::default();
            kubelet.plugin.is_old = self.chance(0.1) && !self.starts_direct;
            kubelet.answers_when_cut_off = self.chance(0.3);
            self.kubelets.insert((*name).into(), kubelet);
            self.add_vm(name);
        }
        self.add_vm(OUTSIDER);
        self.cloud.disks.insert(FOREIGN_DISK.into(), Disk { max_shares: 1, has_data: true, ..Disk::default() });
        self.set_attached("a", FOREIGN_DISK, Some(0));
        for shares in 1..=3 {
            let (name, parameters) = (format!("shares-{shares}"), json!({"maxShares": shares.to_string()}));
            let class = json!({"metadata": {"name": name}, "provisioner": DRIVER, "parameters": parameters});
            let _ = self.create(Actor::Operator, Kind::Class, class);
        }
        (0..self.rng.u8(1..3)).for_each(|_| self.add_app(None));
        self.start_controller(shared);
    }

    /// Each model takes at most one step for each object, and may put that off. With no change since they were last
    /// all done, only their timers matter.
    pub(crate) fn run_cluster(&mut self, changed: bool) {
        let now = self.now();
        let reachable = now >= self.api.down_until;
        let names = Vec::from_iter(self.kubelets.keys().cloned());
        if reachable {
            names.iter().for_each(|name| self.send_heartbeat(name));
        }
        names.iter().for_each(|name| self.probe_primaries(name));
        let due = self.controllers.look_again.take_if(|time| *time <= now).is_some();
        if !reachable {
            return self.look_again_in(0);
        }
        self.mind_nodes();
        if changed || due {
            names.iter().for_each(|name| self.run_reservations(name));
            names.iter().for_each(|name| self.run_kubelet(name));
            self.run_apps();
            self.run_attach_detach();
            self.run_volume_controllers();
        }
    }

    pub(crate) fn look_again_in(&mut self, seconds: u64) {
        let time = self.now() + std::time::Duration::from_secs(seconds);
        self.controllers.look_again = Some(self.controllers.look_again.map_or(time, |earlier| earlier.min(time)));
    }

    /// Whether a model that has something to do does it now.
    fn gets_round_to_it(&mut self) -> bool {
        let now = self.chance(0.7);
        if !now {
            self.changed.notify_one();
        }
        now
    }
}
