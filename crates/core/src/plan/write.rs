//! Writes to Kubernetes.

use std::fmt::Debug;

use diskmoor_api::{
    AzDriverNode, AzVolumeAttachment, AzVolumeAttachmentStatus, AzVolumeStatus, FencedDisk, ReleaseRequest,
};
use diskmoor_types::Uid;
use k8s_openapi::{
    api::{
        core::v1::{PersistentVolume, Taint},
        storage::v1::VolumeAttachmentStatus,
    },
    apimachinery::pkg::apis::meta::v1::Time,
};

use super::{Event, MetadataPatch};
use crate::{
    objects::{Kind, Meta, PvcStatus, SnapshotStatus},
    ops::Operation,
};

/// A change to one object, and what follows once it is stored.
#[derive(Clone, Debug, PartialEq)]
pub struct Write {
    pub change: Change,
    /// The event to publish on the object once the change is stored.
    pub event: Option<Event>,
    /// The cloud operation to start once the change is stored, and not otherwise.
    pub then: Option<Operation>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    Create(NewObject),
    /// Edits or deletes an object, if it still has the version in the metadata.
    Edit(Box<Meta>, Edit),
}

#[derive(Clone, Debug, PartialEq)]
pub enum NewObject {
    /// An AzVolume under its plain name. If another disk's AzVolume has that name, it takes `spare_name`.
    AzVolume {
        object: Box<diskmoor_api::AzVolume>,
        spare_name: String,
    },
    /// A record under its plain name. If another disk's record has that name, it takes `spare_name`.
    AzAttachment {
        object: Box<AzVolumeAttachment>,
        spare_name: String,
    },
    Pv(Box<PersistentVolume>),
    DriverNode(Box<AzDriverNode>),
}

/// What to do to an object that exists. Each variant but the first two is for one kind of object.
#[derive(Clone, Debug, PartialEq)]
pub enum Edit {
    /// Patches the metadata. Even an empty patch shows that the object is still as it was seen.
    Metadata(Kind, MetadataPatch),
    Delete(Kind),
    /// Deletes a pod whatever its version, and without waiting for its kubelet.
    ForceDeletePod,
    RecordStatus(Box<AzVolumeAttachmentStatus>),
    VolumeStatus(Box<AzVolumeStatus>),
    VolumeAttachmentStatus(Box<VolumeAttachmentStatus>),
    NodeTaints(Vec<Taint>),
    NodeVolumesInUse(Vec<String>),
    /// An AzDriverNode's `spec.fenced`, which is written together with [`MetadataPatch::guarding_fenced`].
    FencedDisks(Vec<FencedDisk>),
    /// An AzDriverNode's `spec.releaseRequests`.
    ReleaseRequests(Vec<ReleaseRequest>),
    /// An AzDriverNode's `spec.protected`.
    Protected(bool),
    PvcStatus(Box<PvcStatus>),
    PvCapacity {
        bytes: i64,
        /// The capacity before, if a node has yet to follow.
        before: Option<i64>,
    },
    PvAttributesClass(String),
    /// A VolumeSnapshotContent's status, with the time for its error.
    ContentStatus(Box<SnapshotStatus>, Time),
}

impl Edit {
    pub fn kind(&self) -> Kind {
        match self {
            Self::Metadata(kind, _) | Self::Delete(kind) => *kind,
            Self::ForceDeletePod => Kind::Pod,
            Self::RecordStatus(_) => Kind::AzAttachment,
            Self::VolumeStatus(_) => Kind::AzVolume,
            Self::VolumeAttachmentStatus(_) => Kind::VolumeAttachment,
            Self::NodeTaints(_) | Self::NodeVolumesInUse(_) => Kind::Node,
            Self::FencedDisks(_) | Self::ReleaseRequests(_) | Self::Protected(_) => Kind::DriverNode,
            Self::PvcStatus(_) => Kind::Pvc,
            Self::PvCapacity { .. } | Self::PvAttributesClass(_) => Kind::Pv,
            Self::ContentStatus(..) => Kind::SnapshotContent,
        }
    }
}

impl Write {
    pub fn create(object: NewObject) -> Self {
        Self { change: Change::Create(object), event: None, then: None }
    }

    pub fn edit(meta: &Meta, edit: Edit) -> Self {
        Self { change: Change::Edit(meta.clone().into(), edit), event: None, then: None }
    }

    #[must_use]
    pub fn with_event(self, event: impl Into<Option<Event>>) -> Self {
        Self { event: event.into(), ..self }
    }

    #[must_use]
    pub fn then(self, operation: impl Into<Option<Operation>>) -> Self {
        Self { then: operation.into(), ..self }
    }

    /// The kind and the name of the object written.
    pub fn target(&self) -> (Kind, &str) {
        match &self.change {
            Change::Create(NewObject::AzVolume { spare_name, .. }) => (Kind::AzVolume, spare_name),
            Change::Create(NewObject::AzAttachment { spare_name, .. }) => (Kind::AzAttachment, spare_name),
            Change::Create(NewObject::Pv(pv)) => (Kind::Pv, pv.metadata.name.as_deref().unwrap_or_default()),
            Change::Create(NewObject::DriverNode(object)) => (Kind::DriverNode, &object.spec.node_name),
            Change::Edit(meta, edit) => (edit.kind(), &meta.name),
        }
    }

    /// The status that this write gives the record with this uid, if it does.
    pub fn status_of(&self, record: &Uid) -> Option<&AzVolumeAttachmentStatus> {
        match &self.change {
            Change::Edit(meta, Edit::RecordStatus(status)) if meta.uid == *record => Some(status),
            _ => None,
        }
    }
}
