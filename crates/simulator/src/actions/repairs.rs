//! What operators do once the faults have stopped: repair the machines, and follow the remedies that the docs give for
//! waits that need a person. They never touch the controller, its finalizers or its taints.

use std::time::Duration;

use diskmoor_api::keys;
use jiff::Timestamp;

use super::operator::BY_HAND;
use crate::{
    api::{Kind, Namespace, Object},
    cloud::OUTSIDER,
    cluster::{App, Wanted},
    fault_rates::FaultRates,
    world::{Actor::Operator, World},
};

impl World {
    /// Stops the faults. In every other run all that was made is deleted too, which shows what leaks.
    pub(crate) fn end_storm(&mut self) {
        (self.faults_stopped, self.fault_rates) = (true, FaultRates::default());
        self.processes.iter_mut().for_each(|process| process.fuse = None);
        self.api.lags = Default::default();
        self.history.patient = self.chance(0.1);
        if self.rng.bool() {
            self.apps.iter_mut().for_each(|app| app.wanted = Wanted::Deleted);
            self.api.all(Kind::Content).iter().for_each(|content| self.drop_snapshot(content.name()));
        }
        self.changed.notify_one();
    }

    pub(crate) fn repair(&mut self) {
        for name in Vec::from_iter(self.kubelets.keys().cloned()) {
            self.repair_node(&name);
        }
        self.tidy_nodes();
        for disk in self.cloud.vms[OUTSIDER].attached.clone().keys() {
            self.set_attached(OUTSIDER, disk, None);
        }
        for record in Vec::from_iter(self.api.iter(Kind::Record).filter(|record| self.is_operators(record)).cloned()) {
            self.delete(Operator, Kind::Record, record.name());
        }
        self.finish_abandoned_detaches();
        self.reapply_failed_vms();
        for index in 0..self.apps.len() {
            self.repair_app(index);
        }
    }

    /// Finishes the detaches that an operator has interfered with, where the plugin cannot release the disk. The controller
    /// then asks a person.
    fn finish_abandoned_detaches(&mut self) {
        let records = self.api.iter(Kind::Record);
        let asking = records.filter(|it| it.text("status.error.message").ends_with("finish the detach in the cloud"));
        for place in Vec::from_iter(asking.map(|it| (it.node().to_owned(), it.disk().to_owned()))) {
            let is_unreleased = self.kubelets.get(&place.0).is_none_or(|kubelet| {
                let is_published = kubelet.mounts.get(&place.1).is_some_and(|mount| !mount.is_forgotten);
                is_published || kubelet.plugin.is_old || kubelet.plugin.opened_by_hand.contains_key(&place.1)
            });
            if is_unreleased && self.history.abandoned.remove(&place) {
                self.set_attached(&place.0, &place.1, None);
            }
        }
    }

    /// The remedy for a wait with the reason `Unproven` that lasts.
    fn reapply_failed_vms(&mut self) {
        let long_ago = self.timestamp() - Duration::from_secs(600);
        let has_lasted = |blocked: &serde_json::Value| {
            let since = blocked["lastTransitionTime"].as_str().and_then(|time| time.parse::<Timestamp>().ok());
            blocked["reason"] == "Unproven" && since.is_some_and(|since| since < long_ago)
        };
        for record in self.api.all(Kind::Record) {
            if record.condition(keys::BLOCKED_CONDITION).is_some_and(has_lasted) {
                self.reapply(record.node());
            }
        }
    }

    fn is_operators(&self, record: &Object) -> bool {
        let by_hand = record.note(keys::ATTACH_REQUEST) == Some(BY_HAND) || self.history.edited.contains(record.uid());
        by_hand && !record.is_deleting()
    }

    fn repair_node(&mut self, name: &str) {
        let (has_node, vm) = (self.api.get(Kind::Node, name).is_some(), self.cloud.vms.get(name));
        let (exists, stopped) = (vm.is_some(), vm.is_some_and(|vm| vm.off && !vm.deleting));
        let Some(kubelet) = self.kubelets.get_mut(name) else { return };
        let troubled = !exists || stopped || kubelet.cut_off || (kubelet.registered && !has_node);
        if !troubled || self.rng.u8(..4) != 0 {
            return;
        }
        (kubelet.cut_off, kubelet.registered) = (false, kubelet.registered && has_node);
        self.note_trouble(name);
        if exists {
            self.set_power(name, true)
        } else {
            self.add_vm(name)
        }
        self.changed.notify_one();
    }

    fn repair_app(&mut self, index: usize) {
        let App { name, claims, wanted } = &self.apps[index];
        let claims = Vec::from_iter(claims.iter().filter_map(|claim| self.api.get(Kind::Claim, claim)));
        if *wanted == Wanted::Deleted {
            return;
        }
        let stop_it =
            |condition: &serde_json::Value| condition["message"].as_str().is_some_and(|it| it.contains("only while"));
        let must_stop = claims.iter().any(|claim| claim.condition("ControllerResizeError").is_some_and(stop_it));
        // A deleted AzVolume takes no new attachment until every pod that shares its disk has stopped.
        let is_deleted = |claim: &str| self.api.get(Kind::Volume, claim).is_some_and(|volume| volume.is_deleting());
        let must_stop =
            must_stop || claims.iter().any(|it| it.text("spec.volumeMode") == "Block" && is_deleted(it.name()));
        let wanted = match () {
            () if claims.iter().any(|claim| self.has_lost_its_source(claim)) => Wanted::Deleted,
            () if must_stop || self.api.namespace == Namespace::Terminating => Wanted::Stopped,
            () => Wanted::Running,
        };
        let pod = self.api.get(Kind::Pod, name);
        if std::mem::replace(&mut self.apps[index].wanted, wanted) != wanted {
            self.changed.notify_one();
        }
        if let Some(pod) = pod.filter(|pod| self.pvs_of(pod).any(|pv| self.has_lost(pod, &pv))) {
            self.delete(Operator, Kind::Pod, pod.name());
        }
    }

    fn has_lost_its_source(&self, claim: &Object) -> bool {
        let kind = if claim.text("spec.dataSource.kind") == "VolumeSnapshot" { Kind::Snapshot } else { Kind::Claim };
        let source = self.api.get(kind, claim.text("spec.dataSource.name")).filter(|source| !source.is_deleting());
        let orphaned = claim.has("spec.dataSource") && source.is_none_or(|it| self.is_of_lost_disk(it.name()));
        orphaned && claim.text("status.phase") == "Pending"
    }

    /// A pod whose disk was taken from under it, or whose VolumeAttachment was deleted, has to be restarted.
    fn has_lost(&self, pod: &Object, pv: &Object) -> bool {
        let mount = self.kubelets[pod.node()].mounts.get(pv.disk());
        let dead = mount.is_some_and(|mount| !mount.is_live && mount.pod == pod.uid());
        let mut attachments =
            self.api.iter(Kind::Attachment).filter(|it| it.text("spec.source.persistentVolumeName") == pv.name());
        let cut = attachments.any(|it| it.is_deleting() && it.node() == pod.node());
        dead || (cut && pod.text("status.phase") == "Running")
    }

    /// Whether this snapshot was asked of a disk that was deleted first.
    pub(crate) fn is_of_lost_disk(&self, name: &str) -> bool {
        self.api.get(Kind::Content, name).is_some_and(|content| {
            !content.has("status.snapshotHandle")
                && !self.cloud.disks.contains_key(content.text("spec.source.volumeHandle"))
        })
    }
}
