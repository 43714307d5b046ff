//! What has to hold once faults have stopped: every wait is explained, all that is wanted is there, and nothing else is.

use std::time::Duration;

use diskmoor_api::{State, keys};
use diskmoor_core::names;
use diskmoor_types::quantity;

use super::Promise;
use crate::{
    api::{Kind, Object},
    cloud::FOREIGN_DISK,
    cluster::{App, Wanted},
    world::{CLOUD_TIMEOUT, World},
};

/// Lagging watches and calls in flight have had their time by then.
const SILENCE: Duration = CLOUD_TIMEOUT.saturating_mul(3);
/// An outage of the API server can outlast the other faults. A controller has this long after it to list, lead and write.
const RECOVERY: Duration = Duration::from_secs(30);

impl World {
    pub(crate) fn check_explanations(&mut self, faults_stopped_at: Duration) {
        let (now, mut silent) = (self.now(), std::collections::BTreeMap::new());
        for record in self.api.all(Kind::Record) {
            let served =
                record.is_ready() && record.at("spec.role") == record.at("status.detail.role") && !record.is_deleting();
            if served || record.condition(keys::BLOCKED_CONDITION).is_some() {
                continue;
            }
            let version = record.text("metadata.resourceVersion").to_owned();
            let since = self.history.silent_since.get(&version).copied().unwrap_or(now.max(faults_stopped_at));
            if now > (since + SILENCE).max(self.api.down_until + RECOVERY) {
                self.violate(
                    Promise::WaitsExplainThemselves,
                    format!("record {} waits and does not say why", record.name()),
                );
            }
            silent.insert(version, since);
        }
        self.history.silent_since = silent;
    }

    /// The first thing that is not as it should be in the end.
    pub(crate) fn unfinished(&self) -> Option<String> {
        let busy = self.on_the_way > 0 || self.leaders().len() != 1 || self.cloud.vms.values().any(|vm| vm.is_busy());
        (busy.then(|| "something is still under way".into()))
            .or_else(|| {
                let mut claims = self.apps.iter().flat_map(|app| app.claims.iter().map(move |claim| (app, claim)));
                claims.find_map(|(app, claim)| Some(format!("database {claim} {}", self.defect_of_claim(app, claim)?)))
            })
            .or_else(|| (!self.history.silent_since.is_empty()).then(|| "a record is not served".into()))
            .or_else(|| self.leftover_object())
            .or_else(|| self.leftover_in_cloud())
    }

    fn defect_of_claim(&self, app: &App, name: &str) -> Option<&'static str> {
        let claim = self.api.get(Kind::Claim, name)?;
        if app.wanted != Wanted::Running {
            return Some("is being stopped or deleted");
        }
        let (Some(pod), Some(pv)) = (self.api.get(Kind::Pod, &app.name), self.pv_of(name)) else {
            return Some("has no pod or no volume");
        };
        let Some(disk) = self.cloud.disks.get(pv.disk()) else { return Some("has lost its disk") };
        let bytes = |path: &str| quantity::bytes(claim.text(path));
        let records = Vec::from_iter(self.api.iter(Kind::Record).filter(|record| record.disk() == pv.disk()));
        let asked: usize = claim.note(keys::REPLICAS)?.parse().ok()?;
        let wanted = match self.is_multi_node(pv.disk()) {
            true => {
                records.iter().filter(|record| self.api.iter(Kind::Pod).any(|pod| pod.node() == record.node())).count()
            }
            false => 1 + asked.min(disk.max_shares as usize - 1),
        };
        // A node that has failed or evicted a replica is avoided for ten minutes.
        let going = self.api.iter(Kind::Volume).any(|volume| volume.is_deleting());
        let roomy = self.history.patient
            && !going
            && usize::from(self.cloud.slots) > self.api.iter(Kind::Claim).count().max(self.apps.len());
        let mount = self.kubelets[pod.node()].mounts.get(pv.disk());
        let asks_for_failover = claim.note(keys::FAILOVER).is_some_and(|option| option != "false");
        // A mount whose record was removed by force is armed only once its pod has restarted.
        let has_its_record = mount.is_some_and(|mount| records.iter().any(|record| record.uid() == mount.record));
        let can_be_armed = self.cloud.reservations.exist && self.cloud.reservations.has_abort_form && has_its_record;
        let volumes = || self.api.iter(Kind::Volume).filter(|it| it.text("status.detail.volume_id") == pv.disk());
        let is_armed = volumes().any(|volume| *volume.at("status.reservation.armed") == true);
        // Nothing shows that no other node wrote in the time that a restore took back, so such a mount gets no later epoch.
        let asks_for_restart = mount.is_some_and(|mount| mount.outlived_promotion)
            && volumes().any(|volume| volume.text("status.reservation.reason") == "EarlierMount");
        let flaws = [
            (mount.is_none_or(|mount| !self.can_write(pod.node(), pv.disk(), mount)), "cannot write"),
            (
                !asks_for_failover && disk.max_shares > 1 && disk.reservation.holder().is_some(),
                "is reserved without failover",
            ),
            (asks_for_failover && records.len() > 1 && can_be_armed && !is_armed && !asks_for_restart, "is not armed"),
            (is_armed && disk.reservation.holder().is_none(), "is shown as armed without a reservation"),
            (bytes("status.capacity.storage") < bytes("spec.resources.requests.storage"), "has not grown"),
            (bytes("status.capacity.storage") != Some(disk.bytes), "is wrong about its size"),
            (records.len() > wanted, "has too many replicas"),
            (roomy && records.len() < wanted, "lacks a replica"),
        ];
        flaws.into_iter().find(|(holds, _)| *holds).map(|(_, defect)| defect)
    }

    fn leftover_object(&self) -> Option<String> {
        Kind::ALL.into_iter().find_map(|(kind, _)| {
            let object = self.api.iter(kind).find(|object| self.is_unsettled(kind, object))?;
            Some(format!("{kind:?} {} has not come to rest", object.name()))
        })
    }

    fn is_unsettled(&self, kind: Kind, object: &Object) -> bool {
        let has_pv = |disk: &str| self.api.iter(Kind::Pv).any(|pv| pv.disk() == disk);
        let is_used =
            |disk: &str| self.api.iter(Kind::Pod).flat_map(|pod| self.pvs_of(pod)).any(|pv| pv.disk() == disk);
        match kind {
            Kind::Record => {
                let lun = self.cloud.vms.get(object.node()).and_then(|vm| vm.attached.get(object.disk()));
                let agrees = lun.is_some_and(|lun| lun.to_string() == object.text("status.detail.publish_context.LUN"));
                // A replica outlives its pod by five minutes.
                let idle = self.history.patient && !is_used(object.disk());
                idle || !agrees || object.state() != Some(State::Attached) || !object.is_ready()
            }
            Kind::Volume => {
                let disk = object.text("status.detail.volume_id");
                let writers = object.list("status.writers");
                let orphaned =
                    writers.iter().any(|writer| self.api.iter(Kind::Record).all(|it| writer["uid"] != it.uid()));
                let unused = (self.history.patient && !has_pv(disk)) || (object.is_deleting() && !is_used(disk));
                // After an unanswered request to create its disk, it stays for a day.
                let is_tombstone = object.text("status.state") == "Deleted" && object.has("status.unansweredAt");
                (orphaned || unused || object.has_finalizer(names::PROVISIONING_FINALIZER))
                    && (!is_tombstone || object.is_deleting())
            }
            Kind::Attachment => {
                // One that was made by hand can outlive its PersistentVolume, and then keeps its error.
                let pv = self.api.get(Kind::Pv, object.text("spec.source.persistentVolumeName"));
                let is_refused = pv.is_none() && object.has("status.attachError");
                let is_unserved = *object.at("status.attached") != true && !is_refused;
                let is_left = self.controllers.orphaned.contains(object.uid())
                    && pv.is_none_or(|pv| !self.has_pod_with(object.node(), pv.disk()));
                object.is_deleting() || is_unserved || is_left
            }
            Kind::Report => !object.list("spec.fenced").is_empty(),
            Kind::Node => !object.list("spec.taints").is_empty() || !object.is_ready(),
            Kind::Pv => {
                let doomed = object.text("spec.persistentVolumeReclaimPolicy") == "Delete";
                object.is_deleting() || (doomed && object.text("status.phase") != "Bound")
            }
            Kind::Claim => object.has_finalizer(names::CLONING_FINALIZER),
            Kind::Snapshot => object.finalizers().next().is_some(),
            Kind::Content => {
                let ready = *object.at("status.readyToUse") == true && object.note(names::BEING_CREATED).is_none();
                object.is_deleting() || !(ready || self.is_of_lost_disk(object.name()))
            }
            Kind::Class
            | Kind::CsiNode
            | Kind::CsiDriver
            | Kind::Lease
            | Kind::Election
            | Kind::Pod
            | Kind::SnapshotClass => false,
        }
    }

    fn leftover_in_cloud(&self) -> Option<String> {
        let mut listed = self.cloud.vms.iter().flat_map(|(name, vm)| vm.model.keys().map(move |disk| (name, disk)));
        let stray = listed.find(|(node, disk)| *disk != FOREIGN_DISK && self.record_on(node, disk).is_none());
        let named = |kind, path: &str, handle: &str| self.api.iter(kind).any(|object| object.text(path) == handle);
        // The search for a late disk ends when someone deletes its AzVolume, whether or not it has found the disk by then.
        let is_given_up = |handle: &str| {
            let made_for = self.cloud.disks[handle].made_for.as_ref();
            self.history.made_very_late.contains(handle)
                && made_for.is_some_and(|pv| self.history.unwatched.contains(pv))
        };
        let mut disks = self.cloud.disks.keys().filter(|it| *it != FOREIGN_DISK && !is_given_up(it));
        let disk = disks.find(|it| !named(Kind::Pv, "spec.csi.volumeHandle", it));
        let mut snapshots = self.cloud.snapshots.keys().filter(|handle| !self.history.retained.contains(*handle));
        let leaked = disk.or_else(|| snapshots.find(|handle| !named(Kind::Content, "status.snapshotHandle", handle)));
        (stray.map(|(node, disk)| format!("{disk} is on {node} with no record")))
            .or_else(|| leaked.map(|handle| format!("{handle} is leaked")))
    }
}
