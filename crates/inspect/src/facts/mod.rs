//! What was read from the cluster, arranged by disk as the controller arranges it.
//!
//! `status` reads everything ([`cluster_state`]) and `explain` only what one object leads to ([`trace`]). Both then draw their
//! conclusions in the same way. What could not be read is never taken for absent: see [`Facts::saw`].

pub mod cluster_state;
mod ingest;
mod objects;
mod reader;
mod silence;
pub mod snapshot;
pub mod trace;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use diskmoor_api::{Failover, Protection, Role, keys};
use diskmoor_core::{
    objects::{AzAttachment, AzVolume, ClaimRef, HandbackStage, Meta, SnapshotContent},
    view::DiskObjects,
};
use diskmoor_types::{DiskId, Uid};
use jiff::Timestamp;

use crate::{
    finding::{Kind, Object},
    leaders::Leader,
};

pub use self::{
    objects::{Claim, Class, Event, Node, Pod, StatefulSet},
    snapshot::Snapshot,
};

/// A driver's name, and one of its disks.
pub type DiskKey = (String, DiskId);

#[derive(Default)]
pub struct Facts {
    pub now: Timestamp,
    pub leaders: Vec<Leader>,
    /// The drivers that have records, which shows that diskmoor serves them even if it takes no Lease.
    pub served: BTreeSet<String>,
    /// The drivers whose CSIDriver has `attachRequired: false`, as far as the caller may read that.
    pub direct: BTreeSet<String>,
    /// Pods and claims go by `namespace/name`.
    pub pods: BTreeMap<String, Pod>,
    pub claims: BTreeMap<String, Claim>,
    pub classes: BTreeMap<String, Class>,
    pub pvs: BTreeMap<String, Pv>,
    pub disks: BTreeMap<DiskKey, Disk>,
    /// The AzVolumes through which disks are being made, with their namespaces, by PersistentVolume.
    pub provisionings: BTreeMap<String, (String, Arc<AzVolume>)>,
    pub nodes: BTreeMap<String, Node>,
    /// StatefulSets and VolumeSnapshots go by `namespace/name`.
    pub stateful_sets: BTreeMap<String, StatefulSet>,
    pub snapshots: BTreeMap<String, Snapshot>,
    /// The VolumeSnapshotContents, each with its driver.
    pub snapshot_contents: BTreeMap<String, (String, SnapshotContent)>,
    /// By its handle in lower case, the node that each disk was fenced from, until that node is clean.
    pub fenced_from: BTreeMap<String, String>,
    /// By `namespace/name`, the records and AzVolumes that their controller does not read, with the namespace that it does.
    pub misplaced: BTreeMap<String, String>,
    /// Each object's events, oldest first.
    pub events: BTreeMap<Object, Vec<Event>>,
    /// By uid, when each object that is being deleted was asked to go.
    pub deleted: BTreeMap<Uid, Timestamp>,
    /// By uid, when each record or AzVolume was last written.
    pub touched: BTreeMap<String, Timestamp>,
    /// For each claim, the pods that name it.
    users: BTreeMap<String, BTreeSet<String>>,
    /// The namespaces whose pods were all read.
    searched: BTreeSet<String>,
    unseen: BTreeSet<String>,
}

pub struct Pv {
    pub meta: Meta,
    pub phase: String,
    pub claim: Option<ClaimRef>,
    /// The volume's disk, or `None` for a volume that is no CSI driver's, such as a host path.
    pub disk: Option<DiskKey>,
    /// The zones that its node affinity names.
    pub zones: BTreeSet<String>,
}

pub struct Disk {
    pub driver: String,
    /// Where its records are.
    pub namespace: String,
    pub view: DiskObjects,
}

impl Disk {
    pub fn handle(&self) -> &str {
        self.view.handle().unwrap_or_default()
    }

    /// What its users know it by: its claim, else its PersistentVolume, else the disk itself.
    pub fn object(&self) -> Object {
        let claim = self.view.claim().map(|claim| Kind::PersistentVolumeClaim.keyed(&claim.key()));
        let pv = || self.view.pvs.first().map(|pv| Kind::PersistentVolume.named(&pv.meta.name));
        claim.or_else(pv).unwrap_or_else(|| Kind::Disk.named(short_name(self.handle())))
    }

    /// What the controller last found about the protection of its pod.
    pub fn protection(&self) -> Option<&Protection> {
        self.view.volumes.iter().find_map(|volume| volume.status.as_ref()?.protection.as_ref())
    }

    /// Its last few failovers, oldest first.
    pub fn failovers(&self) -> impl Iterator<Item = &Failover> {
        self.view.volumes.iter().filter_map(|volume| volume.status.as_ref()).flat_map(|status| &status.failovers)
    }

    pub fn record_object(&self, record: &AzAttachment) -> Object {
        Kind::AzVolumeAttachment.within(&self.namespace, &record.meta.name)
    }

    pub fn nodes_as(&self, role: Role) -> Vec<&str> {
        let records = self.view.records.iter().filter(|record| record.status.usable_as() == Some(role));
        records.map(|record| record.node.as_str()).collect()
    }

    /// The nodes that have it or have asked for it.
    pub fn nodes(&self) -> BTreeSet<&str> {
        let records = self.view.records.iter().map(|record| record.node.as_str());
        records.chain(self.view.volume_attachments.iter().map(|attachment| attachment.node.as_str())).collect()
    }
}

/// Whether `name` is the disk's handle, or the last part of that, by which a disk without a volume is shown.
pub fn names_disk(name: &str, handle: &str) -> bool {
    handle.eq_ignore_ascii_case(name) || short_name(handle).eq_ignore_ascii_case(name)
}

fn short_name(handle: &str) -> &str {
    handle.rsplit('/').next().filter(|last| !last.is_empty()).unwrap_or(handle)
}

/// Who looks after a driver's volumes.
#[derive(Clone, Copy)]
pub enum ManagedBy<'a> {
    Running(&'a Leader),
    Stopped(&'a Leader),
    /// diskmoor, with no Lease to show whether it runs.
    Unelected,
    /// Another attacher, which diskmoor has made way for or has never replaced.
    Other,
    /// The caller may not read enough to tell.
    Unknown,
}

impl Facts {
    /// The facts when the very first object, of this kind, could not be read.
    pub fn without(kind: Kind, now: Timestamp) -> Self {
        Self { now, unseen: [format!("{kind:?}")].into(), ..Self::default() }
    }

    /// Whether an object of this kind that is not here is known not to exist.
    pub fn saw(&self, kind: Kind) -> bool {
        !self.unseen.contains(&format!("{kind:?}"))
    }

    pub fn leader(&self, driver: &str) -> Option<&Leader> {
        self.leaders.iter().find(|leader| leader.serves(driver))
    }

    pub fn managed_by(&self, driver: &str) -> ManagedBy<'_> {
        match self.leader(driver) {
            Some(leader) if leader.successor.is_some() => ManagedBy::Other,
            Some(leader) if leader.holder.is_none() || leader.handback == Some(HandbackStage::Paused) => {
                ManagedBy::Stopped(leader)
            }
            Some(leader) => ManagedBy::Running(leader),
            None if !self.saw(Kind::Lease) => ManagedBy::Unknown,
            None if self.served.contains(driver) => ManagedBy::Unelected,
            None if !self.saw(Kind::AzVolume) => ManagedBy::Unknown,
            None => ManagedBy::Other,
        }
    }

    pub fn is_ours(&self, driver: &str) -> bool {
        !matches!(self.managed_by(driver), ManagedBy::Other)
    }

    /// Whether the driver is served through another CSI driver, whose handles and volumes follow that driver's rules.
    pub fn is_relayed(&self, driver: &str) -> bool {
        self.leader(driver).and_then(|leader| leader.report.as_ref()).is_some_and(|report| report.backend == "csi")
    }

    pub fn key(&self, driver: &str, handle: &str) -> DiskKey {
        (driver.into(), if self.is_relayed(driver) { DiskId::exact(handle) } else { DiskId::new(handle) })
    }

    pub fn pv_of(&self, claim: &Claim) -> Option<&Pv> {
        self.pvs.get(claim.volume.as_ref()?)
    }

    pub fn disk_of(&self, claim: &Claim) -> Option<&Disk> {
        self.disks.get(self.pv_of(claim)?.disk.as_ref()?)
    }

    pub fn inline_disks<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = &'a Disk> {
        pod.inline.iter().filter_map(|(driver, handle)| self.disks.get(&self.key(driver, handle)))
    }

    pub fn disks_of<'a>(&'a self, pod: &'a Pod) -> Vec<&'a Disk> {
        let claims = pod.claims.iter().filter_map(|key| self.claims.get(key)).filter(|claim| !claim.is_pending());
        claims.filter_map(|claim| self.disk_of(claim)).chain(self.inline_disks(pod)).collect()
    }

    /// The disks that `object` stands for, which is a disk, a record, an AzVolume or a VolumeAttachment. Ours come first.
    /// Only a disk's short name can fit several.
    pub fn disks_named(&self, object: &Object) -> Vec<&Disk> {
        let is_named = |meta: &Meta| meta.name == object.name;
        let fits = |disk: &&Disk| match object.kind {
            Kind::Disk => names_disk(&object.name, disk.handle()),
            Kind::VolumeAttachment => disk.view.volume_attachments.iter().any(|it| is_named(&it.meta)),
            _ if object.namespace.as_ref() != Some(&disk.namespace) => false,
            Kind::AzVolumeAttachment => disk.view.records.iter().any(|it| is_named(&it.meta)),
            Kind::AzVolume => disk.view.volumes.iter().any(|it| is_named(&it.meta)),
            _ => false,
        };
        let mut disks: Vec<_> = self.disks.values().filter(fits).collect();
        disks.sort_by_key(|disk| !self.is_ours(&disk.driver));
        disks
    }

    /// The AzVolume of this name, if a disk is being made through it.
    pub fn provisioning_named(&self, object: &Object) -> Option<&(String, Arc<AzVolume>)> {
        self.provisionings.values().find(|(namespace, it)| Kind::AzVolume.within(namespace, &it.meta.name) == *object)
    }

    pub fn pods_of<'a>(&'a self, set: &'a StatefulSet) -> impl Iterator<Item = &'a Pod> {
        self.pods.values().filter(|pod| pod.owner.as_ref().is_some_and(|owner| set.meta.uid == owner.uid))
    }

    /// The pods that were read which name this claim and have not ended.
    pub fn users<'a>(&'a self, claim: &str) -> impl Iterator<Item = &'a Pod> + use<'a> {
        let pods = self.users.get(claim).into_iter().flatten().filter_map(|key| self.pods.get(key));
        pods.filter(|pod| !pod.has_ended())
    }

    /// Whether [`Self::users`] gives all of them for each claim of this disk.
    pub fn knows_users(&self, disk: &Disk) -> bool {
        disk.view.claim().is_some() && disk.view.claims().all(|claim| self.searched.contains(&claim.namespace))
    }

    /// The latest event with one of these reasons.
    pub fn event(&self, object: &Object, reasons: &[&str]) -> Option<&Event> {
        self.events.get(object)?.iter().rfind(|event| reasons.contains(&event.reason.as_str()))
    }

    /// The disks that each node has or has asked for.
    pub fn disks_by_node(&self) -> BTreeMap<&str, Vec<&Disk>> {
        let mut by_node = BTreeMap::<_, Vec<_>>::new();
        for disk in self.disks.values() {
            disk.nodes().into_iter().for_each(|node| by_node.entry(node).or_default().push(disk));
        }
        by_node
    }

    /// Where the records may be, for a caller who may not look in every namespace.
    fn record_namespaces(&self) -> BTreeSet<String> {
        let reported = self.leaders.iter().filter_map(|leader| Some(leader.report.as_ref()?.namespace.clone()));
        let reported: BTreeSet<_> = reported.filter(|namespace| !namespace.is_empty()).collect();
        if reported.is_empty() { [keys::DEFAULT_NAMESPACE.into()].into() } else { reported }
    }

    /// The namespaces in which it matters which pods use a claim: a disk has to leave a node, its node may be
    /// lost, or a claim has to go.
    fn contested(&self) -> BTreeSet<String> {
        let mut claims = Vec::new();
        for pod in self.pods.values().filter(|pod| pod.is_starting()) {
            let is_elsewhere = |disk: &Disk| disk.nodes().into_iter().any(|node| Some(node) != pod.node.as_deref());
            let contested = |claim: &&Claim| !claim.is_pending() && self.disk_of(claim).is_none_or(is_elsewhere);
            claims.extend(pod.claims.iter().filter_map(|key| self.claims.get(key)).filter(contested));
        }
        claims.extend(self.claims.values().filter(|claim| claim.meta.deleting));
        let is_blocked = |record: &Arc<AzAttachment>| record.status.condition(keys::BLOCKED_CONDITION).is_some();
        let may_be_lost = |name: &str| self.nodes.get(name).is_some_and(|node| self.may_be_lost(node));
        let is_held_up =
            |disk: &&Disk| disk.view.records.iter().any(is_blocked) || disk.nodes().into_iter().any(may_be_lost);
        let blocked = self.disks.values().filter(is_held_up);
        let blocked = blocked.flat_map(|disk| disk.view.claims().map(|claim| claim.namespace.clone()));
        claims.into_iter().filter_map(|claim| claim.object.namespace.clone()).chain(blocked).collect()
    }
}
