//! The AzVolumeAttachment, also called a record: one disk on one node.

use std::fmt::Debug;

use diskmoor_api::{AzVolumeAttachment, AzVolumeAttachmentStatus, FenceStep, Role, State, keys};
use diskmoor_types::{Attributes, NodeName, Uid, VmId};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    Meta, Publication, PublishState,
    meta::{belongs_to, is_true, lookup},
};
use crate::{names, reason::Reason};

/// The driver's annotations that stay in the metadata. In the older layout, its others were there too.
const METADATA_KEYS: [&str; 5] =
    ["volume-attach-request", "apiversion", "request-id", "request-starttime", "requester-name"];
/// The parameter, in the error of an attach that found its VM full, that says how many slots our records had then.
pub(crate) const SLOTS_HELD: &str = "slotsHeld";

/// An AzVolumeAttachment.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AzAttachment {
    pub meta: Meta,
    pub node: NodeName,
    pub handle: String,
    pub volume_name: String,
    pub context: Attributes,
    /// The role that `spec.role` asks for.
    pub role: Role,
    pub origin: RecordOrigin,
    /// The last generation in which we made the record ask for Primary on behalf of a VolumeAttachment or a pod.
    pub promoted_in: Option<i64>,
    pub attach_requested: bool,
    pub detach_requested: bool,
    pub force_detach: bool,
    pub drill: Option<Box<Drill>>,
    pub publication: Option<Box<Publication>>,
    /// The role that the labels give, if the record has all of them.
    pub labelled: Option<Role>,
    /// For a record in the older layout, the annotations that now belong in the status.
    pub older_layout: Option<Attributes>,
    #[serde(with = "super::as_json")]
    pub status: AzVolumeAttachmentStatus,
}

/// An operator's request to fail a pod over although its node is healthy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Drill {
    pub pod: Uid,
    /// The time after which the failover must not begin, since nobody waits for it any more.
    pub until: Timestamp,
}

impl Drill {
    fn parse(text: &str) -> Option<Self> {
        let (pod, until) = text.split_once('@')?;
        Some(Self { pod: pod.into(), until: until.parse().ok()? })
    }

    /// The value of the annotation [`keys::DRILL`].
    pub fn annotation(&self) -> String {
        format!("{}@{}", self.pod, self.until)
    }
}

/// Who made a record, and what for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RecordOrigin {
    /// An operator or the upstream driver made the record.
    External,
    /// We made the record for a VolumeAttachment, or in direct mode for a pod.
    VolumeAttachment,
    /// We made the record as a replica, or kept it as one when its pod had gone.
    Replica,
    /// We made the record to detach a dangling attachment.
    Cleanup,
}

impl AzAttachment {
    pub fn trim(object: AzVolumeAttachment, driver: &str) -> Option<Self> {
        let AzVolumeAttachment { metadata, spec, status } = object;
        if !belongs_to(&metadata, driver) {
            return None;
        }
        let status = status.unwrap_or_default();
        let note = |key: &str| lookup(&metadata.annotations, key);
        let origin = match (note(keys::ATTACH_REQUEST), note(keys::DETACH_REQUEST)) {
            (Some(names::VOLUME_ATTACHMENT_REQUESTER), _) => RecordOrigin::VolumeAttachment,
            (Some(names::REPLICA_REQUESTER), _) => RecordOrigin::Replica,
            (None, Some(names::CLEANUP_REQUESTER)) => RecordOrigin::Cleanup,
            _ => RecordOrigin::External,
        };
        let all_labels = [keys::NODE_LABEL, keys::VOLUME_LABEL, keys::DISK_LABEL]
            .iter()
            .all(|key| lookup(&metadata.labels, key).is_some());
        let labelled = match lookup(&metadata.labels, keys::ROLE_LABEL) {
            Some("Primary") if all_labels => Some(Role::Primary),
            Some("Replica") if all_labels => Some(Role::Replica),
            _ => None,
        };
        let older_layout = (note(keys::API_VERSION) != Some(names::LAYOUT)).then(|| {
            let moved =
                |key: &str| key.strip_prefix("disk.csi.azure.com/").is_some_and(|key| !METADATA_KEYS.contains(&key));
            metadata
                .annotations
                .iter()
                .flatten()
                .filter(|(key, _)| moved(key))
                .map(|(k, v)| (k.clone(), v.clone()))
                .collect()
        });
        Some(Self {
            meta: Meta::of(&metadata),
            node: spec.node_name.into(),
            handle: spec.volume_id,
            volume_name: spec.volume_name,
            context: spec.volume_context.unwrap_or_default(),
            role: spec.role,
            origin,
            promoted_in: note(names::PROMOTED_IN).and_then(|text| names::generation_in(text, metadata.uid.as_ref()?)),
            attach_requested: note(keys::ATTACH_REQUEST).is_some(),
            detach_requested: note(keys::DETACH_REQUEST).is_some()
                || status.annotation.contains_key(keys::DETACH_REQUEST),
            force_detach: note(keys::FORCE_DETACH).is_some_and(is_true),
            drill: note(keys::DRILL).and_then(Drill::parse).map(Box::new),
            publication: Publication::read(&metadata.annotations).map(Box::new),
            labelled,
            older_layout,
            status,
        })
    }

    pub fn state(&self) -> Option<State> {
        self.status.state()
    }

    /// The role last granted. It stands until the node is cut off.
    pub fn effective_role(&self) -> Option<Role> {
        self.status.detail.as_ref().filter(|_| !self.is_cut_off()).map(|detail| detail.role)
    }

    /// The epoch in which the record is, or last was, a Primary.
    pub fn epoch(&self) -> i64 {
        self.status.epoch.unwrap_or(0)
    }

    /// Whether the cloud or the disk's reservation has confirmed that the node can no longer write through this attachment.
    pub fn is_cut_off(&self) -> bool {
        self.state() == Some(State::Detached) || self.fence_step().is_some_and(FenceStep::is_confirmed)
    }

    /// Whether the record waits for the result of an attach or a detach.
    pub fn is_in_flight(&self) -> bool {
        matches!(self.state(), Some(State::Attaching | State::Detaching))
    }

    /// When the attach or the detach that the record waits for was decided on, which tells it from any other.
    pub fn attempt(&self) -> Option<Timestamp> {
        self.status.annotation.get(names::ATTEMPT_NOTE)?.parse().ok()
    }

    /// The reason of the record's Blocked condition, if it is one of ours.
    pub fn blocked_reason(&self) -> Option<Reason> {
        Reason::named(&self.status.condition(keys::BLOCKED_CONDITION)?.reason)
    }

    pub fn fence_step(&self) -> Option<FenceStep> {
        self.status.fence.as_ref().map(|fence| fence.step)
    }

    pub fn is_fenced_off(&self) -> bool {
        self.status.fence.is_some() && self.is_cut_off()
    }

    /// Whether the record has or asks for a slot, and nothing in it asks to give that up.
    pub fn is_staying(&self) -> bool {
        let leaving = self.meta.deleting || self.detach_requested || self.force_detach || self.detach_has_begun();
        (self.attach_requested || self.has_begun()) && !leaving && self.status.fence.is_none()
    }

    /// Whether a pod on the record's node could have the disk without a cloud call.
    pub fn is_sound(&self) -> bool {
        self.status.usable_as().is_some()
            && !(self.meta.deleting || self.detach_requested || self.force_detach)
            && self.status.condition(keys::IO_FAULT_CONDITION).is_none()
    }

    /// Whether the disk is on the record's node, or on its way there, and has not begun to leave.
    pub fn keeps_disk(&self) -> bool {
        self.has_begun() && !self.detach_has_begun()
    }

    pub fn vm(&self) -> Option<VmId> {
        self.status.vm.as_ref().map(|vm| VmId::exact(&vm.id))
    }

    pub fn is_published(&self) -> bool {
        self.publication.as_ref().is_some_and(|publication| publication.state != PublishState::Withdrawn)
    }

    /// Since when pods have asked for the disk through this record with no VolumeAttachment, if they have.
    pub fn direct_since(&self) -> Option<Timestamp> {
        self.status.annotation.get(names::DIRECT_NOTE)?.parse().ok()
    }

    pub fn is_used_directly(&self) -> bool {
        self.status.annotation.contains_key(names::DIRECT_NOTE)
    }

    /// When the last pod that used the record directly was seen to have gone.
    pub fn pods_gone_at(&self) -> Option<Timestamp> {
        self.status.annotation.get(names::PODS_GONE_NOTE)?.parse().ok()
    }

    pub fn is_protected(&self) -> bool {
        self.meta.has_finalizer(keys::ATTACHMENT_FINALIZER)
    }

    /// Whether `spec.role` may ever have been Replica. A record that was made as a Primary and never edited has not
    /// asked for that, though it is a Replica while it lacks a grant.
    pub fn may_have_asked_to_be_replica(&self) -> bool {
        self.role == Role::Replica || self.meta.generation > 1
    }

    /// Whether the record counts against its node's slots. A request to detach frees nothing while the node requires
    /// the disk.
    pub fn takes_slot(&self) -> bool {
        let blocked = self.status.condition(keys::BLOCKED_CONDITION);
        let held = self.effective_role().is_some() && blocked.is_some_and(|it| it.reason == Reason::Claimed.name());
        // The attach of such a record goes on only while its node requires the disk. Otherwise its detach begins at
        // once.
        let found_full = self.status.error.as_ref().is_some_and(|error| error.parameters.contains_key(SLOTS_HELD));
        self.is_staying() || held || (found_full && self.role == Role::Primary && !self.detach_has_begun())
    }

    /// Whether a cloud call may have been made for the record.
    pub fn has_begun(&self) -> bool {
        self.status.vm.is_some() || !matches!(self.state(), None | Some(State::Pending))
    }

    /// Whether the record's detach has begun. The states alone cover records that the upstream driver left in
    /// mid-detach.
    pub fn detach_has_begun(&self) -> bool {
        use State::{Detached, Detaching, DetachmentFailed, ForceDetachPending};
        self.status.detach.is_some()
            || matches!(self.state(), Some(Detaching | DetachmentFailed | ForceDetachPending | Detached))
    }
}
