//! The snapshot API's objects, reduced to the fields that decisions use. Another driver's give `None`.

use k8s_openapi::serde_json;

use crate::{
    foreign::{VolumeSnapshot, VolumeSnapshotClass, VolumeSnapshotContent},
    names, reserved, trim,
    usage::SecretRef,
    view::{Attributes, ClaimRef, Meta},
};

const SECRET_PURPOSES: [&str; 4] = ["snapshotter-", "snapshotter-list-", "snapshotter-get-", "group-snapshotter-"];

/// A VolumeSnapshotContent.
#[derive(Clone, Debug, PartialEq)]
pub struct Content {
    pub meta: Meta,
    pub origin: Origin,
    /// Its VolumeSnapshot. The uid is empty until they are bound.
    pub owner: ClaimRef,
    pub class: Option<String>,
    /// The snapshot outlives the object.
    pub retained: bool,
    /// Whether a volume made from it has to be a raw block volume, or must not be.
    pub block: Option<bool>,
    /// A request to create the snapshot may have had an effect that the status does not show.
    pub being_created: bool,
    /// The mark of the latest such request. The answer to another does not settle that.
    pub last_request: Option<String>,
    /// Those with which the snapshot was asked for. Every later request repeats them, whatever becomes of the class.
    pub parameters: Option<Attributes>,
    pub being_deleted: bool,
    /// A group snapshot's controller creates and deletes it.
    pub in_group: bool,
    pub secret: Option<SecretRef>,
    pub status: Status,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Origin {
    /// It is to be taken from the disk with this handle.
    Disk(String),
    /// It was there before, with this handle.
    Existing(String),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Status {
    pub handle: Option<String>,
    pub ready: Option<bool>,
    /// In nanoseconds.
    pub taken: Option<i64>,
    pub bytes: Option<i64>,
    pub error: Option<String>,
}

impl Content {
    pub fn is_ready(&self) -> bool {
        self.status.ready == Some(true) && self.status.handle.is_some()
    }

    pub fn is_settled(&self) -> bool {
        self.is_ready() && !self.being_created && !self.meta.deleting
    }

    /// Deleting the object is not enough: its VolumeSnapshot has to have let go of it.
    pub fn is_doomed(&self) -> bool {
        let unbound = matches!(self.origin, Origin::Existing(_)) && self.owner.uid.is_empty();
        self.meta.deleting && (unbound || self.being_deleted)
    }
}

/// A VolumeSnapshotClass.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Class {
    pub parameters: Attributes,
    pub reserved: Attributes,
    pub flaw: Option<String>,
}

/// A VolumeSnapshot that is bound, of any driver.
#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    /// Its name is `namespace/name`.
    pub meta: Meta,
    pub content: String,
}

pub fn content(object: VolumeSnapshotContent, driver: &str) -> Option<Content> {
    let VolumeSnapshotContent { metadata, spec, status } = object;
    let note = |key: &str| trim::get(&metadata.annotations, key);
    let (source, owner) = (spec.source, spec.volume_snapshot_ref);
    let origin = source.snapshot_handle.map(Origin::Existing).or(source.volume_handle.map(Origin::Disk));
    let any_mode = note("snapshot.storage.kubernetes.io/allow-volume-mode-change") == Some("true");
    Some(Content {
        origin: origin.filter(|_| spec.driver == driver)?,
        meta: trim::meta(&metadata),
        owner: ClaimRef {
            namespace: owner.namespace.unwrap_or_default(),
            name: owner.name.unwrap_or_default(),
            uid: owner.uid.unwrap_or_default(),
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
        status: Status {
            handle: status.snapshot_handle,
            ready: status.ready_to_use,
            taken: status.creation_time,
            bytes: status.restore_size,
            error: status.error.map(|error| error.message),
        },
    })
}

pub fn class(object: VolumeSnapshotClass, driver: &str, takes_secrets: bool) -> Option<Class> {
    let mut class = Class::default();
    for (parameter, value) in object.parameters {
        match reserved::key(&parameter) {
            None => drop(class.parameters.insert(parameter, value)),
            Some(key) if takes_secrets && reserved::is_secret_key(&key, &SECRET_PURPOSES) => {
                class.reserved.insert(key, value);
            }
            Some(_) => class.flaw = Some(format!("parameter {parameter} is not supported; remove it")),
        }
    }
    (object.driver == driver).then_some(class)
}

pub fn request(object: VolumeSnapshot) -> Option<Request> {
    let meta = Meta { name: names::key(&object.metadata), ..trim::meta(&object.metadata) };
    Some(Request { meta, content: object.status.bound_volume_snapshot_content_name? })
}
