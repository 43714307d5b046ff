//! Kubernetes objects as a view has them: only the fields that decisions use.
//!
//! They are serialised only to be packed in the cache. That form may hold secrets, and is never stored or shown.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use diskmoor_api::{
    AttemptPhase, AzVolumeAttachmentStatus, AzVolumeStatus, DiskReport, FenceStep, FencedDisk, ReleaseRequest, Role,
    State, keys,
};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Attributes;
use crate::{
    call::{Publication, Standing},
    ids::{DiskId, VmId},
    order::{LATE_DISK_WINDOW, Order, Original, state},
    selector::NodeTerms,
    site::SLOTS_HELD,
    usage::{SecretRefs, Usage},
    wait::Reason,
};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Meta {
    pub name: String,
    pub uid: String,
    /// The resourceVersion, on which every write is conditional.
    pub version: String,
    pub generation: i64,
    pub created: Timestamp,
    pub deleting: bool,
    pub finalizers: Vec<String>,
}

impl Meta {
    pub fn has_finalizer(&self, name: &str) -> bool {
        self.finalizers.iter().any(|finalizer| finalizer == name)
    }
}

/// An AzVolumeAttachment.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub meta: Meta,
    pub node: String,
    pub handle: String,
    pub volume_name: String,
    pub context: Attributes,
    /// The role asked for.
    pub role: Role,
    pub origin: Origin,
    /// The last generation in which we made it ask for Primary on behalf of a VolumeAttachment.
    pub promoted_in: Option<i64>,
    pub attach_requested: bool,
    pub detach_requested: bool,
    pub force_detach: bool,
    pub publication: Option<Box<Publication>>,
    /// The role that the labels give, if the record has all of them.
    pub labelled: Option<Role>,
    /// For a record in the older layout, the annotations that now belong in the status.
    pub older_layout: Option<Attributes>,
    #[serde(with = "crate::as_json")]
    pub status: AzVolumeAttachmentStatus,
}

/// Who made a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Origin {
    /// An operator, or the upstream driver.
    Elsewhere,
    /// We did, for a VolumeAttachment.
    Bridge,
    /// We did, as a replica, or we kept it as one when its pod had gone.
    Replica,
    /// We did, to detach a dangling attachment.
    Cleanup,
}

impl Record {
    pub fn state(&self) -> Option<State> {
        self.status.state()
    }

    /// The role last granted. It stands until the cloud confirms that the disk is gone or the VM is off.
    pub fn acting(&self) -> Option<Role> {
        self.status.detail.as_ref().filter(|_| !self.is_cut_off()).map(|detail| detail.role)
    }

    /// The epoch in which it is, or last was, a Primary.
    pub fn epoch(&self) -> i64 {
        self.status.epoch.unwrap_or(0)
    }

    /// The cloud has confirmed that the node can no longer write through it.
    pub fn is_cut_off(&self) -> bool {
        self.state() == Some(State::Detached) || self.fence_step() == Some(FenceStep::VmOff)
    }

    pub fn fence_step(&self) -> Option<FenceStep> {
        self.status.fence.as_ref().map(|fence| fence.step)
    }

    pub fn is_fenced_off(&self) -> bool {
        self.status.fence.is_some() && self.is_cut_off()
    }

    /// It has or asks for a slot, and nothing in it asks to give that up.
    pub fn is_staying(&self) -> bool {
        let leaving = self.meta.deleting || self.detach_requested || self.force_detach || self.detach_has_begun();
        (self.attach_requested || self.has_begun()) && !leaving && self.status.fence.is_none()
    }

    pub fn vm(&self) -> Option<VmId> {
        self.status.vm.as_ref().map(|vm| VmId::exact(&vm.id))
    }

    pub fn is_published(&self) -> bool {
        self.publication.as_ref().is_some_and(|publication| publication.standing != Standing::Withdrawn)
    }

    pub fn is_protected(&self) -> bool {
        self.meta.has_finalizer(keys::ATTACHMENT_FINALIZER)
    }

    /// One that was made as a Primary and never edited has not, though it is a Replica while it lacks a grant.
    pub fn may_have_asked_to_be_replica(&self) -> bool {
        self.role == Role::Replica || self.meta.generation > 1
    }

    /// It has or asks for a slot. A request to give that up frees nothing while a claim holds it back.
    pub fn takes_slot(&self) -> bool {
        let blocked = self.status.condition(keys::BLOCKED_CONDITION);
        let held = self.acting().is_some() && blocked.is_some_and(|it| it.reason == Reason::Claimed.name());
        // Only a claim keeps the attach of such a record going. Without one, its detach begins at once.
        let found_full = self.status.error.as_ref().is_some_and(|error| error.parameters.contains_key(SLOTS_HELD));
        self.is_staying() || held || (found_full && self.role == Role::Primary && !self.detach_has_begun())
    }

    /// A cloud call may have been made for it.
    pub fn has_begun(&self) -> bool {
        self.status.vm.is_some() || !matches!(self.state(), None | Some(State::Pending))
    }

    /// The states alone cover records that the upstream driver left in mid-detach.
    pub fn detach_has_begun(&self) -> bool {
        use State::{Detached, Detaching, DetachmentFailed, ForceDetachPending};
        self.status.detach.is_some()
            || matches!(self.state(), Some(Detaching | DetachmentFailed | ForceDetachPending | Detached))
    }
}

/// An AzVolume.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Volume {
    pub meta: Meta,
    /// `None` until an AzVolume made by hand is first used, or until an order's disk is known to be its own.
    pub handle: Option<String>,
    /// Each CSI access mode, and whether it is for a raw block volume.
    pub modes: Vec<(i32, bool)>,
    pub made_by_us: bool,
    /// See [`crate::names::BORROWED`].
    pub borrowed: bool,
    pub wishes: Attributes,
    pub replica_count: u32,
    /// The PersistentVolume for which we made the disk.
    pub made_for: Option<String>,
    /// The data source, for as long as a request to create the disk or the cloud's copy may still read it.
    pub copied_from: Option<Original>,
    /// While the order is open.
    #[serde(skip)]
    pub order: Option<Box<Placed>>,
    #[serde(with = "crate::as_json")]
    pub status: Option<AzVolumeStatus>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Placed {
    pub order: Order,
    /// Empty until the back end has named the disk.
    pub handle: String,
}

impl Volume {
    pub fn state(&self) -> &str {
        self.status.as_ref().map_or("", |status| &status.state)
    }

    pub fn is_altering(&self) -> bool {
        let mut attempts = self.status.iter().flat_map(|status| status.resize.iter().chain(&status.modify));
        attempts.any(|attempt| attempt.phase == AttemptPhase::Running)
    }

    /// Until when the cloud is searched for a disk that an unanswered request has made.
    pub fn late_disks_until(&self) -> Option<Timestamp> {
        self.status.as_ref()?.unanswered_at.as_ref()?.0.checked_add(LATE_DISK_WINDOW).ok()
    }

    /// The outcome of a chore has yet to be stored.
    pub fn is_in_flight(&self) -> bool {
        state::is_in_flight(self.state()) || self.is_altering()
    }
}

/// A VolumeAttachment.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attachment {
    pub meta: Meta,
    pub node: String,
    pub pv: Option<String>,
    pub inline: Option<Source>,
    /// From its annotations, once it has been taken on.
    pub node_id: Option<String>,
    pub handle: Option<String>,
    pub attached: bool,
    /// The publish context that it shows.
    pub metadata: Attributes,
    pub attach_error: Option<String>,
    pub detach_error: Option<String>,
}

/// A PersistentVolume of our driver.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pv {
    pub meta: Meta,
    pub source: Source,
    pub bytes: i64,
    /// It notes its size before a resize that a node has yet to follow.
    pub awaits_node: bool,
    /// Its VolumeAttributesClass.
    pub class: Option<String>,
    /// Its StorageClass, unless its own annotations say which Secret its deletion needs.
    pub secret_class: Option<String>,
    pub claim: Option<ClaimRef>,
    /// That claim has been deleted.
    pub released: bool,
    pub fate: Fate,
    pub wishes: Attributes,
    /// Its node affinity.
    pub reach: Option<NodeTerms>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClaimRef {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

impl ClaimRef {
    pub fn key(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }
}

/// What a PersistentVolume's reclaim policy and phase mean for its disk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fate {
    #[default]
    Keep,
    /// Its policy is Delete, but it has no claim whose end could set that off.
    Unclaimed,
    DeleteOnRelease,
    Delete,
    /// Its deletion is another provisioner's business.
    Foreign,
}

/// The volume that a PersistentVolume or an inline spec describes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Source {
    pub handle: String,
    pub attributes: Attributes,
    pub usage: Usage,
    pub secrets: SecretRefs,
    /// Why it cannot be attached.
    pub flaw: Option<String>,
}

/// A Node, as far as it concerns one disk.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    pub ready: bool,
    pub vm: Option<VmId>,
    /// The id under which the driver's node plugin registered.
    pub csi_id: Option<String>,
    /// `status.volumesInUse` names the disk.
    pub in_use: bool,
    pub boot_id: String,
    pub report: Option<Arc<Report>>,
}

/// An AzDriverNode.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Report {
    pub meta: Meta,
    /// A plugin has written it. Otherwise we made it, to list fenced disks.
    pub by_plugin: bool,
    pub fenced: Vec<FencedDisk>,
    pub cleaned: BTreeSet<String>,
    /// By record uid.
    pub faults: BTreeMap<String, String>,
    /// The uids of the records whose disks the node is about to use, or has.
    pub opened: BTreeSet<String>,
    /// The plugin keeps `disks` and answers `requests`.
    pub reports_disks: bool,
    /// Their `volume_id` is left empty.
    pub disks: BTreeMap<DiskId, DiskReport>,
    pub requests: Vec<ReleaseRequest>,
}

impl Report {
    /// Whether the node has nothing left of a fenced disk: its plugin says so, or the Node has another `boot_id`. An entry
    /// that was made while the Node did not exist has no boot id to compare.
    pub fn is_clean(&self, entry: &FencedDisk, boot_id: Option<&str>) -> bool {
        let has_booted =
            boot_id.is_some_and(|now| !now.is_empty() && !entry.boot_id.is_empty() && now != entry.boot_id);
        has_booted || self.cleaned.contains(&entry.uid)
    }

    /// Whether the two are the same but for `disks`, `requests` and their versions.
    pub fn differs_only_by_disks(&self, other: &Self) -> bool {
        let Self { meta, by_plugin, fenced, cleaned, faults, opened, reports_disks, disks: _, requests: _ } = self;
        (&meta.uid, meta.deleting, by_plugin, reports_disks)
            == (&other.meta.uid, other.meta.deleting, &other.by_plugin, &other.reports_disks)
            && (fenced, cleaned, faults, opened) == (&other.fenced, &other.cleaned, &other.faults, &other.opened)
    }
}
