//! What breaks at a moment of its own: controllers, watches, the API server, nodes and VMs.

use std::time::Duration;

use super::Action;
use crate::{
    api::Kind,
    cloud::{FOREIGN_DISK, OUTSIDER},
    world::{CLOUD_TIMEOUT, Shared, World, land_later, trace},
};

pub(super) const ACTIONS: &[Action] = &[
    ("the controller crashes between two steps", 5, |world, _| {
        let (process, steps) = (world.pick(world.leaders())?, world.rng.u32(0..16));
        world.processes[process].fuse = Some(steps);
        Some(())
    }),
    ("the controller crashes at once", 2, |world, _| world.pick(world.leaders()).map(|process| world.kill(process))),
    ("two controllers lead at once", 2, |world, shared| {
        let (&[old], 0) = (&world.leaders()[..], world.candidates) else { return None };
        world.processes[old].ends_at = Some(world.now() + world.millis(1_000..90_000));
        world.start_controller(shared);
        Some(())
    }),
    ("watches stall", 4, |world, _| world.hold_watches(false)),
    ("one kind's watch stays behind", 2, |world, _| {
        let ((kind, _), lag) = (world.pick(Kind::ALL)?, world.millis(0..20_000));
        trace!(world, "the watch of each {kind:?} is {:.1} s behind", lag.as_secs_f64());
        world.api.lags[kind as usize] = lag;
        Some(())
    }),
    ("watches skip events", 2, |world, _| world.hold_watches(true)),
    ("the API server restarts", 1, |world, _| {
        let time = world.millis(500..30_000);
        world.stop_api_server(time, false);
        Some(())
    }),
    ("the API server is down for long", 1, |world, _| {
        let (time, hangs) = (world.millis(30_000..120_000), world.rng.bool());
        world.stop_api_server(time, hangs);
        Some(())
    }),
    ("a node is cut off and goes on writing", 5, |world, _| {
        let name = world.any_node()?;
        trace!(world, "node {name} is cut off");
        world.note_trouble(&name);
        world.kubelets.get_mut(&name).map(|kubelet| kubelet.cut_off = true)
    }),
    ("a node that was cut off returns", 3, |world, _| {
        let name =
            world.pick(Vec::from_iter(world.kubelets.iter().filter(|it| it.1.cut_off).map(|it| it.0.clone())))?;
        trace!(world, "node {name} returns");
        world.note_trouble(&name);
        world.kubelets.get_mut(&name).map(|kubelet| kubelet.cut_off = false)
    }),
    ("every node is cut off", 1, |world, _| {
        let names = world.are_all_healthy().then(|| Vec::from_iter(world.kubelets.keys().cloned()))?;
        // A node that has yet to register is no member of the cluster.
        names.iter().all(|name| world.api.get(Kind::Lease, name).is_some()).then_some(())?;
        names.iter().for_each(|name| world.note_trouble(name));
        world.kubelets.values_mut().for_each(|kubelet| kubelet.cut_off = true);
        world.history.cut_off_together =
            names.into_iter().filter(|name| !world.kubelets[name].is_newly_behind_firewall()).collect();
        Some(())
    }),
    ("the cloud does not find a running VM", 1, |world, _| {
        let (name, until) = (world.any_node()?, world.now() + world.millis(1_000..90_000));
        trace!(world, "cloud: VM {name} is not found until {:.1} s", until.as_secs_f64());
        // With a late heartbeat and a disk that has left the VM, every source says that the node is gone.
        world.note_trouble(&name);
        // A disk names a VM only once it is attached, so an update that is running would have no second witness.
        world.cloud.vms.get_mut(&name).filter(|vm| !vm.is_busy()).map(|vm| vm.not_found_until = until)
    }),
    ("a VM stops", 2, |world, _| world.any_node().map(|name| world.set_power(&name, false))),
    ("a VM restarts", 2, |world, _| {
        let stopped = world.kubelets.keys().find(|name| world.cloud.vms.get(*name).is_some_and(|vm| vm.off)).cloned();
        let name = stopped
            .or_else(|| world.any_node())
            .filter(|name| world.cloud.vms.get(name).is_some_and(|vm| !vm.deleting))?;
        world.set_power(&name, false);
        world.set_power(&name, true);
        Some(())
    }),
    ("a VM fails", 1, |world, _| {
        world.any_node().and_then(|name| world.cloud.vms.get_mut(&name)).map(|vm| vm.failed = true)
    }),
    ("a VM is deleted", 1, |world, shared| world.delete_vm(shared)),
    ("a VM is replaced under its name", 1, |world, _| {
        let name = world.any_node()?;
        world.remove_vm(&name);
        if world.rng.bool() {
            world.delete_node(&name);
        }
        world.add_vm(&name);
        Some(())
    }),
    ("a Node is deleted", 1, |world, _| world.any_node().map(|name| world.delete_node(&name))),
    ("a Node is made again", 1, |world, _| {
        let name = world.any_node()?;
        world.delete_node(&name);
        world.kubelets.get_mut(&name).map(|kubelet| kubelet.registered = false)
    }),
    ("a disk is detached out of band", 1, |world, _| {
        let name = world.any_node()?;
        let disks = world.cloud.vms.get(&name).filter(|vm| !vm.is_busy())?.attached.clone();
        world
            .pick(disks.into_keys().filter(|disk| disk != FOREIGN_DISK))
            .map(|disk| world.set_attached(&name, &disk, None))
    }),
    ("a disk is attached out of band", 1, |world, _| world.attach_out_of_band(|_, _, _| true).map(drop)),
];

impl World {
    /// Attaches some disk to some VM, if `suits` accepts their names, and returns those.
    pub(super) fn attach_out_of_band(&mut self, suits: fn(&Self, &str, &str) -> bool) -> Option<(String, String)> {
        let name = self.pick(Vec::from_iter(self.kubelets.keys().cloned().chain([OUTSIDER.into()])))?;
        let pv = self.any(Kind::Pv).filter(|pv| self.has_share_for(&name, pv.disk()))?;
        let vm = self.cloud.vms.get(&name).filter(|vm| !vm.is_busy() && !vm.model.contains_key(pv.disk()))?;
        let lun = (0..self.cloud.slots).rfind(|lun| vm.model.values().all(|(taken, _)| taken != lun))?;
        suits(self, &name, pv.disk()).then(|| self.set_attached(&name, pv.disk(), Some(lun)))?;
        let place = (name, pv.disk().to_owned());
        let sent_at = self.history.detach_sent_at.get(&place);
        if self.on_the_way > 0 && sent_at.is_some_and(|time| self.now() < *time + CLOUD_TIMEOUT) {
            self.history.abandoned.insert(place.clone());
        }
        Some(place)
    }

    /// Mostly one that has a pod.
    pub(super) fn any_node(&mut self) -> Option<String> {
        let busy = self.any(Kind::Pod).filter(|_| self.chance(0.75)).map(|pod| pod.node().to_owned());
        busy.or_else(|| self.pick(Vec::from_iter(self.kubelets.keys().cloned())))
    }

    pub(crate) fn stop_api_server(&mut self, time: Duration, hangs: bool) {
        trace!(self, "the API server {} for {:.1} s", if hangs { "hangs" } else { "is down" }, time.as_secs_f64());
        (self.api.down_until, self.api.hangs) = (self.api.down_until.max(self.now() + time), hangs);
        if hangs { self.api.silence_watches() } else { self.api.break_watches() }
    }

    fn hold_watches(&mut self, skip: bool) -> Option<()> {
        let time = self.millis(100..40_000);
        self.stall_watches(time, skip);
        Some(())
    }

    fn delete_vm(&mut self, shared: &Shared) -> Option<()> {
        let name = self.any_node()?;
        self.cloud.vms.get_mut(&name).filter(|vm| !vm.deleting)?.deleting = true;
        trace!(self, "cloud: VM {name} is being deleted");
        let time = self.millis(1_000..40_000);
        land_later(shared, self, time, move |world| {
            if world.cloud.vms.get(&name).is_some_and(|vm| vm.deleting) {
                world.remove_vm(&name);
            }
        });
        Some(())
    }
}
