//! A restore of etcd to before a pod's move, while its successor goes on writing.

use std::collections::BTreeSet;

use super::Action;
use crate::{
    api::{Backup, Kind, Namespace, Object},
    world::{Actor::Operator, World, land_later, trace},
};

pub(super) const ACTIONS: &[Action] = &[("etcd is restored to before a move", 1, |world, shared| {
    let (pod, backup, delay) = (world.any(Kind::Pod)?, world.api.back_up(), world.millis(1_000..40_000));
    world.delete(Operator, Kind::Pod, pod.name())?;
    // A plugin of release 0.1.0 does not know which grants it has given up, so the manual has every VM stopped for such a backup.
    if world.kubelets.values().all(|kubelet| !kubelet.plugin.is_old) {
        land_later(shared, world, delay, |world| world.restore(backup));
    }
    Some(())
})];

/// What a restore takes from these is lost for good, whatever a controller does.
const KEPT_KINDS: [Kind; 5] = [Kind::CsiDriver, Kind::Pv, Kind::Claim, Kind::Snapshot, Kind::Content];

impl World {
    /// Restores etcd as the manual says: with every node up, and each kubelet reporting before a controller acts.
    fn restore(&mut self, backup: Backup) {
        let nodes = Vec::from_iter(self.kubelets.keys().cloned());
        if !self.loses_only_moves(&backup) || !nodes.iter().all(|node| self.is_responsive(node)) || self.on_the_way > 0
        {
            return;
        }
        let bump_revision = self.rng.bool();
        trace!(self, "etcd is restored, and its revision is {}", if bump_revision { "bumped" } else { "not bumped" });
        self.api.restore(backup, bump_revision);
        self.controllers.forget();
        self.forget_records();
        let pods = BTreeSet::from_iter(self.api.iter(Kind::Pod).map(|pod| pod.uid().to_owned()));
        let stopped_at = self.now() + self.millis(0..30_000);
        let replicas = self.api.iter(Kind::Record).filter(|record| record.text("status.detail.role") != "Primary");
        let replicas = BTreeSet::from_iter(replicas.map(|record| record.uid().to_owned()));
        for mount in self.kubelets.values_mut().flat_map(|kubelet| kubelet.mounts.values_mut()) {
            // The restored records may ask for a detach that was right at their time.
            (mount.may_be_detached, mount.listed_by) = (true, None);
            mount.outlived_promotion |= replicas.contains(&mount.record);
            mount.pod_ends_at = if pods.contains(&mount.pod) { mount.pod_ends_at } else { stopped_at };
        }
        nodes.iter().for_each(|node| self.run_kubelet(node));
        self.step("restore");
    }

    fn loses_only_moves(&self, backup: &Backup) -> bool {
        let version = |object: &std::sync::Arc<Object>| object.text("metadata.resourceVersion").to_owned();
        let is_unchanged = |kind| self.api.iter(kind).map(version).eq(backup.iter(kind).map(version));
        let is_at_rest = |volume: &std::sync::Arc<Object>| {
            !volume.is_deleting()
                && volume.text("status.state") == "Created"
                && volume.text("status.content") != "Blank"
        };
        KEPT_KINDS.into_iter().all(is_unchanged)
            && self.api.iter(Kind::Volume).chain(backup.iter(Kind::Volume)).all(is_at_rest)
            && self.are_all_healthy()
            && self.api.namespace == Namespace::Active
            && self.now() >= self.api.down_until
    }
}
