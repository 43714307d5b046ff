//! The snapshot API's objects.

use std::fmt::Debug;

use diskmoor_types::{Attributes, SecretRef};
use k8s_openapi::serde_json;

use super::{
    ClaimRef, Meta,
    meta::lookup,
    reserved,
    snapshot_api::{self, VolumeSnapshotClass, VolumeSnapshotContent},
};
use crate::names;

const SECRET_PURPOSES: [&str; 4] = ["snapshotter-", "snapshotter-list-", "snapshotter-get-", "group-snapshotter-"];

/// A VolumeSnapshotContent.
#[derive(Clone, Debug, PartialEq)]
pub struct SnapshotContent {
    pub meta: Meta,
    pub source: SnapshotSource,
    /// The content's VolumeSnapshot. The uid is empty until the two are bound.
    pub owner: ClaimRef,
    pub class: Option<String>,
    /// The snapshot outlives the object.
    pub retained: bool,
    /// Whether a volume made from the snapshot has to be a raw block volume, or must not be.
    pub block: Option<bool>,
    /// A request to create the snapshot may have had an effect that the status does not show.
    pub being_created: bool,
    /// The mark of the latest request to create the snapshot. The answer to another request does not clear
    /// `being_created`.
    pub last_request: Option<String>,
    /// The parameters with which the snapshot was asked for. Every later request repeats them, whatever becomes of the
    /// class.
    pub parameters: Option<Attributes>,
    pub being_deleted: bool,
    /// A group snapshot's controller creates and deletes the snapshot.
    pub in_group: bool,
    pub secret: Option<SecretRef>,
    pub status: SnapshotStatus,
}

/// Where the snapshot of a VolumeSnapshotContent comes from.
#[derive(Clone, Debug, PartialEq)]
pub enum SnapshotSource {
    /// The snapshot is to be taken from the disk with this handle.
    Disk(String),
    /// The snapshot was there before, with this handle.
    Existing(String),
}

/// A VolumeSnapshotContent's status.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SnapshotStatus {
    pub handle: Option<String>,
    pub ready: Option<bool>,
    /// When the snapshot was cut, in nanoseconds since 1970.
    pub taken: Option<i64>,
    pub bytes: Option<i64>,
    pub error: Option<String>,
}

impl SnapshotContent {
    pub fn trim(object: VolumeSnapshotContent, driver: &str) -> Option<Self> {
        let VolumeSnapshotContent { metadata, spec, status } = object;
        let note = |key: &str| lookup(&metadata.annotations, key);
        let (source, owner) = (spec.source, spec.volume_snapshot_ref);
        let source =
            source.snapshot_handle.map(SnapshotSource::Existing).or(source.volume_handle.map(SnapshotSource::Disk));
        let any_mode = note("snapshot.storage.kubernetes.io/allow-volume-mode-change") == Some("true");
        Some(Self {
            source: source.filter(|_| spec.driver == driver)?,
            meta: Meta::of(&metadata),
            owner: ClaimRef {
                namespace: owner.namespace.unwrap_or_default(),
                name: owner.name.unwrap_or_default(),
                uid: owner.uid.unwrap_or_default().into(),
            },
            class: spec.volume_snapshot_class_name,
            retained: spec.deletion_policy != "Delete",
            block: spec.source_volume_mode.filter(|_| !any_mode).map(|mode| mode == "Block"),
            being_created: note(names::BEING_CREATED).is_some(),
            last_request: note(names::LAST_REQUEST).map(Into::into),
            parameters: note(names::SNAPSHOT_PARAMETERS).and_then(|text| serde_json::from_str(text).ok()),
            being_deleted: note("snapshot.storage.kubernetes.io/volumesnapshot-being-deleted").is_some(),
            in_group: status.volume_group_snapshot_handle.is_some()
                || note("groupsnapshot.storage.k8s.io/volumeGroupSnapshotHandle").is_some(),
            secret: SecretRef::new(
                note("snapshot.storage.kubernetes.io/deletion-secret-namespace"),
                note("snapshot.storage.kubernetes.io/deletion-secret-name"),
            ),
            status: SnapshotStatus {
                handle: status.snapshot_handle,
                ready: status.ready_to_use,
                taken: status.creation_time,
                bytes: status.restore_size,
                error: status.error.map(|error| error.message),
            },
        })
    }

    pub fn is_ready(&self) -> bool {
        self.status.ready == Some(true) && self.status.handle.is_some()
    }

    pub fn is_settled(&self) -> bool {
        self.is_ready() && !self.being_created && !self.meta.deleting
    }

    /// Whether the snapshot is to be deleted. Deleting the content is not enough: its VolumeSnapshot has to have let go
    /// of it.
    pub fn is_pending_deletion(&self) -> bool {
        let unbound = matches!(self.source, SnapshotSource::Existing(_)) && self.owner.uid.is_empty();
        self.meta.deleting && (unbound || self.being_deleted)
    }
}

/// A VolumeSnapshotClass.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SnapshotClass {
    pub parameters: Attributes,
    pub reserved: Attributes,
    pub validation_error: Option<String>,
}

impl SnapshotClass {
    pub fn trim(object: VolumeSnapshotClass, driver: &str, takes_secrets: bool) -> Option<Self> {
        let mut class = Self::default();
        for (parameter, value) in object.parameters {
            match reserved::key(&parameter) {
                None => {
                    class.parameters.insert(parameter, value);
                }
                Some(key) if takes_secrets && reserved::is_secret_key(&key, &SECRET_PURPOSES) => {
                    class.reserved.insert(key, value);
                }
                Some(_) => class.validation_error = Some(format!("parameter {parameter} is not supported; remove it")),
            }
        }
        (object.driver == driver).then_some(class)
    }
}

/// A VolumeSnapshot that is bound, of any driver.
#[derive(Clone, Debug, PartialEq)]
pub struct VolumeSnapshot {
    pub meta: Meta,
    pub content: String,
}

impl VolumeSnapshot {
    pub fn trim(object: snapshot_api::VolumeSnapshot) -> Option<Self> {
        let meta = Meta::of_namespaced(&object.metadata);
        Some(Self { meta, content: object.status.bound_volume_snapshot_content_name? })
    }
}
