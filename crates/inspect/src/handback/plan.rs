//! What a handback has left to do, and what stands in its way. It is a pure function of the cluster's state.
//!
//! The upstream driver knows only VolumeAttachments. So a record's finalizer may go where the attacher's finalizer on a
//! VolumeAttachment takes over its job, or where the cloud was never called, and nowhere else.

use std::collections::{BTreeMap, BTreeSet};

use diskmoor_api::{Content, Role, State, keys};
use diskmoor_core::{
    names,
    objects::{AzAttachment, AzVolume, Meta, PublishState, RecordOrigin, VolumeState},
};
use jiff::Timestamp;
use k8s_openapi::api::{core::v1::Taint, storage::v1::CSIDriver};
use serde::Serialize;

use super::cluster_state::ClusterState;

/// What is done with an object. The actions are shown in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Action {
    /// The object needs a person, or a failover's end.
    Refuse,
    /// The CSIDriver is made again with `attachRequired: true`, before anything else is done.
    RequireAttach,
    /// The controller is at work on it.
    Wait,
    /// The controller does that.
    Detach,
    Untaint,
    Release,
    Keep,
    /// The object is deleted when a handback is undone.
    Delete,
}

#[derive(Debug, Serialize)]
pub(super) struct Step {
    pub(super) action: Action,
    /// The object, as kubectl names it.
    pub(super) object: String,
    /// The claim of the object's disk, as `namespace/name`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) claim: Option<String>,
    pub(super) reason: String,
    #[serde(skip)]
    pub(super) write: Option<Write>,
}

/// A write of the handback's. Each is conditional on the version in its `Meta`.
#[derive(Debug)]
pub(super) enum Write {
    /// Removes our finalizer, and before it these fields of the status, which the upstream driver will outdate.
    ReleaseRecord(Meta, Vec<&'static str>),
    ReleaseVolume(Meta, Vec<&'static str>),
    /// Empties `spec.fenced`, and removes the finalizer that guards it.
    ReleaseReport(Meta),
    Taints(Meta, Vec<Taint>),
    DeleteRecord(Meta),
    DeleteVolume(Meta),
    RequireAttach(Box<CSIDriver>),
}

#[derive(Debug, Default, Serialize)]
pub(super) struct Plan {
    pub(super) driver: String,
    pub(super) steps: Vec<Step>,
    pub(super) notes: Vec<String>,
}

impl Plan {
    pub(super) fn empty(driver: &str) -> Self {
        Self { driver: driver.into(), ..Self::default() }
    }

    pub(super) fn handing_back(cluster_state: &ClusterState, now: Timestamp) -> Self {
        let mut plan = Self::empty(&cluster_state.driver);
        for cause in &cluster_state.unreadable {
            plan.add(Action::Refuse, String::new(), format!("{cause} Correct or delete it."), None);
        }
        if cluster_state.direct_driver.is_some() {
            let reason = "It has been given attachRequired: false again, which upstream cannot serve. Run this again.";
            plan.add(Action::Refuse, format!("csidriver/{}", cluster_state.driver), reason, None);
        }
        if let Some(holder) = &cluster_state.v2_leader {
            let reason = format!("It is held by {holder}, so upstream's V2 is running and the records are its own.");
            plan.add(Action::Refuse, format!("lease/{}", names::V2_LEASE), reason, None);
        }
        for pod in &cluster_state.stale_controllers {
            let reason = format!(
                "It has run upstream's controller since before diskmoor led, and would detach disks by the VMs' lists \
                 that it remembers. Delete pod {pod}; a new one starts with none."
            );
            plan.add(Action::Refuse, format!("pod/{}", pod.rsplit('/').next().unwrap_or(pod)), reason, None);
        }
        let kept = plan.judge_records(cluster_state);
        for volume in &cluster_state.volumes {
            if !plan.judge_reservation(volume, cluster_state) {
                plan.judge_volume(volume, &kept, now);
            }
        }
        plan.judge_nodes(cluster_state);
        for content in cluster_state.snapshots.iter().filter(|it| it.being_created && it.status.handle.is_none()) {
            let reason = "The snapshot is being taken. If that keeps failing, delete its VolumeSnapshot.";
            plan.add(Action::Wait, format!("volumesnapshotcontent/{}", content.meta.name), reason, None);
        }
        plan.notes.extend(cluster_state.v2_classes.iter().map(|name| {
            format!("Upstream's V1 makes no volume of StorageClass {name}. Make it again without maxMountReplicaCount.")
        }));
        for volume in &cluster_state.volumes {
            if let Some(reason) = caching_conflict(cluster_state, volume) {
                plan.add(Action::Refuse, format!("azvolume/{}", volume.meta.name), reason, None);
            }
        }
        plan.name_claims(cluster_state);
        plan.steps.sort_by(|one, other| (one.action, &one.claim).cmp(&(other.action, &other.claim)));
        plan
    }

    /// The step that has to come before a handback of a cluster in direct mode.
    pub(super) fn leaving_direct_mode(driver: &str, object: CSIDriver) -> Self {
        let mut plan = Self::empty(driver);
        let reason =
            "Upstream attaches only for VolumeAttachments. No disk is detached by this, and no pod is stopped.";
        plan.add(
            Action::RequireAttach,
            format!("csidriver/{driver}"),
            reason,
            Some(Write::RequireAttach(object.into())),
        );
        plan
    }

    /// Forgets what the upstream driver has detached or deleted since. Such objects would make a disk count as ours.
    pub(super) fn taking_over(cluster_state: &ClusterState) -> Self {
        let mut plan = Self::empty(&cluster_state.driver);
        let mut named = cluster_state.known_to_kubernetes();
        for record in &cluster_state.records {
            if record.is_protected() || is_by_hand(record) || cluster_state.attachments_of(record).next().is_some() {
                named.insert(record.handle.to_lowercase());
            } else {
                let write = Write::DeleteRecord(record.meta.clone());
                plan.add(Action::Delete, name_of(record), "Its VolumeAttachment has gone since.", Some(write));
            }
        }
        for volume in
            cluster_state.volumes.iter().filter(|volume| volume.made_by_us && volume.meta.finalizers.is_empty())
        {
            if volume.handle.as_ref().is_some_and(|handle| !named.contains(&handle.to_lowercase())) {
                let (object, write) =
                    (format!("azvolume/{}", volume.meta.name), Write::DeleteVolume(volume.meta.clone()));
                plan.add(Action::Delete, object, "Nothing names its disk any more.", Some(write));
            }
        }
        plan.name_claims(cluster_state);
        plan
    }

    /// Gives each step about a record or an AzVolume its claim. Those objects are named after a PersistentVolume.
    fn name_claims(&mut self, cluster_state: &ClusterState) {
        let records = cluster_state
            .records
            .iter()
            .map(|record| (name_of(record), cluster_state.claim_of(&record.handle).cloned()));
        let volumes = cluster_state.volumes.iter().map(|volume| {
            let bound = volume.handle.as_ref().and_then(|handle| cluster_state.claim_of(handle).cloned());
            let pending = volume.provisioning.as_ref().map(|stored| stored.request.claim_key());
            (format!("azvolume/{}", volume.meta.name), bound.or(pending))
        });
        let claims: BTreeMap<_, _> = records.chain(volumes).collect();
        self.steps.iter_mut().for_each(|step| step.claim = claims.get(&step.object).cloned().flatten());
    }

    pub(super) fn with(&self, action: Action) -> impl Iterator<Item = &Step> {
        self.steps.iter().filter(move |step| step.action == action)
    }

    pub(super) fn is_refused(&self) -> bool {
        self.with(Action::Refuse).next().is_some()
    }

    /// Whatever has to end before any finalizer may go.
    pub(super) fn obstacles(&self) -> impl Iterator<Item = &Step> {
        self.steps.iter().filter(|step| matches!(step.action, Action::Refuse | Action::Wait | Action::Detach))
    }

    pub(super) fn writes(&self) -> impl Iterator<Item = &Write> {
        self.steps.iter().filter_map(|step| step.write.as_ref())
    }

    fn add(&mut self, action: Action, object: String, reason: impl Into<String>, write: Option<Write>) {
        self.steps.push(Step { action, object, claim: None, reason: reason.into(), write });
    }

    /// Returns the disks whose records keep their finalizers.
    fn judge_records(&mut self, cluster_state: &ClusterState) -> BTreeSet<String> {
        let (known, mut kept) = (cluster_state.known_to_kubernetes(), BTreeSet::new());
        let mut begun: BTreeMap<String, &str> = BTreeMap::new();
        for record in cluster_state.records.iter().filter(|it| it.has_begun() && it.role == Role::Primary) {
            begun.insert(record.handle.to_lowercase(), &record.node);
        }
        for record in &cluster_state.records {
            let disk = record.handle.to_lowercase();
            let (action, reason) = judge(cluster_state, record, known.contains(&disk), begun.get(&disk).copied());
            let stale =
                [("vm", record.status.vm.is_some()), ("content", record.status.content == Some(Content::Blank))];
            let stale: Vec<_> = stale.into_iter().filter_map(|(field, set)| set.then_some(field)).collect();
            if action == Action::Keep {
                kept.insert(disk);
            }
            if action != Action::Release {
                self.add(action, name_of(record), reason, None);
            } else if record.is_protected() || !stale.is_empty() {
                self.add(action, name_of(record), reason, Some(Write::ReleaseRecord(record.meta.clone(), stale)));
            }
        }
        kept
    }

    /// Says whether the disk may have a persistent reservation, under which upstream's other nodes could not write to it.
    fn judge_reservation(&mut self, volume: &AzVolume, cluster_state: &ClusterState) -> bool {
        let reservation = volume.status.as_ref().and_then(|status| status.reservation.as_ref());
        let Some(handle) = volume.handle.as_ref().filter(|_| reservation.is_some_and(|it| it.may_be_held)) else {
            return false;
        };
        let mut records = cluster_state.records.iter().filter(|record| record.handle.eq_ignore_ascii_case(handle));
        let (action, reason) = match records.find(|record| record.status.usable_as().is_some()) {
            Some(record) => (
                Action::Wait,
                format!("Its disk's reservation is released first. If that lasts, see the plugin on node {}.", record.node),
            ),
            None => (
                Action::Refuse,
                "Its disk may still have a reservation, and no node has it attached to release that. Run a pod with its \
                 claim once, and stop it again."
                    .into(),
            ),
        };
        self.add(action, format!("azvolume/{}", volume.meta.name), reason, None);
        true
    }

    fn judge_volume(&mut self, volume: &AzVolume, kept: &BTreeSet<String>, now: Timestamp) {
        let (object, status) = (format!("azvolume/{}", volume.meta.name), volume.status.as_ref());
        let unsettled = status.and_then(|it| it.unsettled_until.as_ref()).filter(|until| until.0 > now);
        let is_withdrawn = volume.state() == VolumeState::Deleted;
        let work = if volume.meta.has_finalizer(names::PROVISIONING_FINALIZER) && !is_withdrawn {
            Some("Its disk is being made for a claim. If that keeps failing, delete the claim.".into())
        } else if let Some(until) = unsettled {
            Some(format!("A request to create its disk may still land, until {}.", until.0))
        } else if status.is_some_and(|it| it.copying) {
            Some("The cloud is still copying its data source to its disk.".into())
        } else if volume.is_changing() {
            Some("Its disk is being resized or modified.".into())
        } else {
            [VolumeState::Creating, VolumeState::Deleting]
                .contains(&volume.state())
                .then(|| format!("It is {}.", volume.state().name()))
        };
        if let Some(work) = work {
            return self.add(Action::Wait, object, work, None);
        }
        if let Some(pv) = volume.made_for.as_ref().filter(|_| is_withdrawn && volume.late_disks_until() > Some(now)) {
            self.notes
                .push(format!("A request to create a disk for {pv} got no answer. If such a disk appears, delete it."));
        }
        if volume.handle.as_ref().is_some_and(|handle| kept.contains(&handle.to_lowercase())) {
            return;
        }
        // Upstream's plugin writes without telling us, and ours may format a Blank disk whatever it reads there.
        let stale = Vec::from_iter((status.and_then(|it| it.content) == Some(Content::Blank)).then_some("content"));
        if volume.meta.has_finalizer(keys::VOLUME_FINALIZER) || !stale.is_empty() {
            let write = Write::ReleaseVolume(volume.meta.clone(), stale);
            self.add(Action::Release, object, "No work on its disk is under way.", Some(write));
        }
    }

    fn judge_nodes(&mut self, cluster_state: &ClusterState) {
        let mut unclean = BTreeSet::new();
        for report in &cluster_state.reports {
            let (name, host) = (&report.meta.name, cluster_state.hosts.get(&report.meta.name));
            // Deleting both is how an operator says that the VM is stopped.
            let is_given_up = host.is_none() && report.meta.deleting;
            let boot_id = host.map(|host| host.boot_id.as_str());
            if let Some(entry) = report.fenced.iter().find(|entry| !is_given_up && !report.is_clean(entry, boot_id)) {
                let own_name = entry.volume_id.rsplit('/').next().unwrap_or_default();
                let disk = cluster_state.claim_of(&entry.volume_id).map_or(own_name, String::as_str);
                let reason = format!(
                    "Disk {disk} was fenced from it, and it may still have that mounted. Upstream would give the slot to \
                     another disk, which the old mount could then write to. Reboot the node; or, once its VM is \
                     stopped or deleted, delete the Node and AzDriverNode {name}."
                );
                self.add(Action::Refuse, format!("node/{name}"), reason, None);
                unclean.insert(name);
            } else if !report.fenced.is_empty() || report.meta.has_finalizer(keys::FENCED_FINALIZER) {
                let write = Write::ReleaseReport(report.meta.clone());
                self.add(
                    Action::Release,
                    format!("azdrivernode/{name}"),
                    "Its node has no fenced disk left.",
                    Some(write),
                );
            }
        }
        for (name, host) in cluster_state.hosts.iter().filter(|(name, _)| !unclean.contains(name)) {
            let mut left = host.taints.clone();
            left.retain(|taint| {
                ![keys::FENCED_TAINT, keys::MAINTENANCE_TAINT, keys::DRILL].contains(&&*taint.key)
                    || taint.value.as_ref() != Some(&cluster_state.driver)
            });
            if left.len() < host.taints.len() {
                let write = Write::Taints(host.meta.clone(), left);
                self.add(Action::Untaint, format!("node/{name}"), "It has no fenced disk left.", Some(write));
            }
        }
    }
}

/// `known`: Kubernetes has a volume for the disk. `primary`: a node that may have the disk as a Primary.
fn judge(cluster_state: &ClusterState, record: &AzAttachment, known: bool, primary: Option<&str>) -> (Action, String) {
    let claim = cluster_state.claim_of(&record.handle).and_then(|key| key.rsplit('/').next());
    let (disk, node, status) = (claim.unwrap_or(&record.volume_name), &record.node, &record.status);
    let blocked = status.condition(keys::BLOCKED_CONDITION).map(|blocked| &blocked.message);
    let cause = blocked.or(status.error.as_ref().map(|error| &error.message));
    let because = |text: String| cause.map_or(text.clone(), |cause| format!("{text} {cause}"));
    let finalizer = names::attacher_finalizer(&cluster_state.driver);
    let wanted = cluster_state.attachments_of(record).any(|attachment| !attachment.meta.deleting);
    let guarded = cluster_state.attachments_of(record).any(|attachment| attachment.meta.has_finalizer(&finalizer));
    let is_primary = record.effective_role() == Some(Role::Primary);

    if status.fence.is_some() {
        let reason = format!("Disk {disk} is being failed over from node {node}. Let that finish.");
        return (Action::Refuse, because(reason));
    }
    if record.is_used_directly() && is_primary && record.pods_gone_at().is_none() && !cluster_state.is_in_use(record) {
        let reason = format!(
            "Node {node} has mounted disk {disk} by direct attach, so its kubelet does not list it as in use, and upstream \
             could detach it before it is unmounted. Restart that kubelet, which stops no pod, or restart the pod."
        );
        return (Action::Refuse, reason);
    }
    if record.role == Role::Replica && !is_primary && !wanted {
        return match record.has_begun() || record.is_protected() {
            true if cluster_state.is_in_use(record) => (
                Action::Wait,
                format!("Node {node} lists its replica of disk {disk} as in use. If that lasts, stop the pod."),
            ),
            true => (Action::Detach, because(format!("Node {node} has a replica of disk {disk}."))),
            false => (Action::Release, "Nothing was asked of the cloud for it.".into()),
        };
    }
    if !record.has_begun() {
        return match primary.filter(|_| wanted) {
            Some(other) => (Action::Wait, because(format!("Node {node} waits for disk {disk}, which {other} has."))),
            None => (Action::Release, "Nothing was asked of the cloud for it.".into()),
        };
    }
    // Upstream would take a blocked record's VolumeAttachment at its word.
    let settled = status.usable_as() == Some(Role::Primary) && !record.force_detach && blocked.is_none();
    let staying = record.is_staying() && record.role == Role::Primary;
    // Upstream detaches for a deleted VolumeAttachment at once, even if the node still has the disk mounted.
    if settled && guarded && wanted {
        (Action::Release, format!("Disk {disk} stays on node {node}, which has a VolumeAttachment for it."))
    } else if !(settled && staying && is_by_hand(record)) || wanted {
        let state = record.state().unwrap_or(State::Pending);
        (Action::Wait, because(format!("Disk {disk} is {state} on node {node}, and that operation has yet to end.")))
    } else if known {
        let reason = format!(
            "Node {node} is a Primary of disk {disk} without a VolumeAttachment, so upstream could give the disk to a \
             pod elsewhere. Unmount it, and delete this AzVolumeAttachment."
        );
        (Action::Refuse, reason)
    } else {
        let reason = format!(
            "Disk {disk} stays on node {node}, and keeps its finalizer: it has no VolumeAttachment, so upstream will \
             never detach it."
        );
        (Action::Keep, reason)
    }
}

/// Why upstream could not attach a disk that was made shared in place. It goes by the PersistentVolume, which still asks for a
/// host cache, and Azure attaches no shared disk with one.
fn caching_conflict(cluster_state: &ClusterState, volume: &AzVolume) -> Option<String> {
    let (handle, status) = (volume.handle.as_ref()?, volume.status.as_ref()?);
    let shares = status.max_shares?;
    let claim = cluster_state
        .claim_of(handle)
        .filter(|_| shares > 1 && cluster_state.cached.contains(&handle.to_lowercase()))?;
    Some(format!(
        "The disk of claim {claim} is shared, and upstream would attach it with a host cache, which Azure refuses. Before \
         the handback, give the claim the annotations {}=1 and {}=0, and restart its pod.",
        keys::MAX_SHARES,
        keys::REPLICAS
    ))
}

/// Whether no VolumeAttachment and no pod has ever stood for the record.
fn is_by_hand(record: &AzAttachment) -> bool {
    record.origin != RecordOrigin::VolumeAttachment
        && !record.is_used_directly()
        && !record.status.annotation.contains_key(keys::VOLUME_ATTACHMENT)
        && record.publication.as_ref().is_none_or(|publication| publication.state == PublishState::ForCaller)
}

fn name_of(record: &AzAttachment) -> String {
    format!("azvolumeattachment/{}", record.meta.name)
}

impl std::fmt::Display for Step {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { object, claim, reason, .. } = self;
        match claim {
            Some(claim) => write!(f, "claim {claim}: {reason} ({object})"),
            None => write!(f, "{object}{}{reason}", if object.is_empty() { "" } else { ": " }),
        }
    }
}
