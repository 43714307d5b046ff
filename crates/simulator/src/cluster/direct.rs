//! Direct attach, as Kubernetes has it: the CSIDriver's `attachRequired`, which is changed by making the object again.

use serde_json::json;

use crate::{
    api::Kind,
    world::{Actor::Operator, DRIVER, World},
};

impl World {
    pub(crate) fn is_direct(&self) -> bool {
        self.api.get(Kind::CsiDriver, DRIVER).is_some_and(|driver| *driver.at("spec.attachRequired") == false)
    }

    pub(crate) fn set_direct(&mut self, is_direct: bool) {
        self.delete(Operator, Kind::CsiDriver, DRIVER);
        let driver = json!({"metadata": {"name": DRIVER}, "spec": {"attachRequired": !is_direct}});
        let _ = self.create(Operator, Kind::CsiDriver, driver);
        self.controllers.has_forgotten_attachments = is_direct && self.rng.bool();
    }

    /// Whether a pod on the node has the disk among its volumes.
    pub(crate) fn has_pod_with(&self, node: &str, disk: &str) -> bool {
        let pods = self.api.iter(Kind::Pod).filter(|pod| pod.node() == node);
        pods.flat_map(|pod| self.pvs_of(pod)).any(|pv| pv.disk() == disk)
    }

    /// A kubelet decides whether a volume is attachable when it first meets it, and then never lists one that was not.
    pub(super) fn note_direct_volumes<'a>(&mut self, name: &str, wanted: impl Iterator<Item = &'a String>) {
        let (is_direct, wanted) = (self.is_direct(), Vec::from_iter(wanted));
        let kubelet = self.kubelet(name);
        let mounts = &kubelet.mounts;
        kubelet
            .is_direct
            .retain(|disk, _| wanted.contains(&disk) || mounts.get(disk).is_some_and(|it| !it.is_forgotten));
        for disk in wanted {
            let was_direct = kubelet.is_direct.entry(disk.clone()).or_insert(is_direct);
            *was_direct |= is_direct && !mounts.contains_key(disk) && !kubelet.staging.contains_key(disk);
        }
    }
}
