//! Volumes as CSI describes them: how one is asked for, what the back end makes of that, and how it is used.

use std::{
    collections::BTreeMap,
    fmt::{self, Debug},
};

use serde::{Deserialize, Serialize};

use crate::AccessMode;

/// Keys with their values, as in annotations, parameters and publish contexts.
pub type Attributes = BTreeMap<String, String>;

/// The filesystems that the node plugin makes and mounts.
pub const FILESYSTEMS: [&str; 5] = ["ext4", "ext3", "ext2", "xfs", "btrfs"];

/// One place where a node can be, such as a zone, by topology key.
pub type Topology = BTreeMap<String, String>;

/// `text` as a label's value, in the way of OpenStack's cloud provider, which writes the same zone on the Node.
pub fn label_value(text: &str) -> String {
    let parts = text.split(|c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c)).filter(|part| !part.is_empty());
    parts.collect::<Vec<_>>().join("-").trim_matches(['-', '_', '.']).chars().take(63).collect()
}

/// All that decides a new disk. It is stored before the cloud is called, so every attempt makes the same disk.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct VolumeRequest {
    /// The PersistentVolume's name, which no other request has. The disk is marked with it.
    pub pv: String,
    pub claim_namespace: String,
    pub claim_name: String,
    /// The StorageClass's parameters, with keys in any case, and without those under `csi.storage.k8s.io/`.
    pub parameters: Attributes,
    /// The VolumeAttributesClass's parameters, which win over the StorageClass's.
    pub mutable_parameters: Attributes,
    /// What the disk is a copy of.
    pub source: Option<ContentSource>,
    pub required_bytes: i64,
    pub limit_bytes: Option<i64>,
    pub access_modes: Vec<AccessMode>,
    pub block: bool,
    pub fs_type: Option<String>,
    pub mount_flags: Vec<String>,
    /// The Secret for the calls that create and delete the disk.
    pub secret: Option<SecretRef>,
    /// Where the disk may be, best first. Empty if nothing is known.
    pub topology_requirement: Vec<Topology>,
    /// An earlier attempt's request may yet land, so a back end that would then have made two disks only looks for the
    /// disk of that request. This belongs to one attempt, and is not stored.
    pub unsettled: bool,
}

impl VolumeRequest {
    /// The claim, as `namespace/name`.
    pub fn claim_key(&self) -> String {
        format!("{}/{}", self.claim_namespace, self.claim_name)
    }
}

/// What a new disk is filled from, by handle.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ContentSource {
    Disk(String),
    Snapshot(String),
}

/// The disk that a [`VolumeRequest`] yields.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct VolumeSpec {
    /// The disk's handle. Before the disk is made, it is empty if the back end names a disk only as it makes it.
    pub handle: String,
    pub bytes: i64,
    /// The PersistentVolume's `volumeAttributes`.
    pub attributes: Attributes,
    /// The filesystem that the parameters name, if they do.
    pub fs_type: Option<String>,
    /// The disk can be attached in any one of these places. Empty means anywhere.
    pub accessible_topology: Vec<Topology>,
    /// The disk has been made, and the cloud is still copying its source's data to it.
    pub copying: bool,
    /// The disk's data comes from a disk of another type, and the cloud converts it in the background.
    pub migrating: bool,
}

/// The result of applying a VolumeAttributesClass.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Modified {
    /// The disk has a new type, and the cloud converts its data in the background.
    pub migrating: bool,
}

/// A request to grow a disk.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Resize {
    pub required_bytes: i64,
    pub limit_bytes: Option<i64>,
    pub capability: Option<VolumeCapability>,
}

/// The result of growing a disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Resized {
    /// The disk's size, which is at least what was required.
    pub bytes: i64,
    /// The node has yet to rescan the device or grow the filesystem.
    pub node_expansion: bool,
}

/// How a volume is to be used.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct VolumeCapability {
    pub access_mode: AccessMode,
    pub block: bool,
    pub fs_type: Option<String>,
    /// The mount options, which may hold secrets.
    pub mount_flags: Vec<String>,
    pub read_only: bool,
}

impl fmt::Debug for VolumeCapability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { access_mode, block, fs_type, read_only, .. } = self;
        write!(f, "VolumeCapability({access_mode:?}, block: {block}, {fs_type:?}, read_only: {read_only})")
    }
}

/// The name of a Secret. Only references are stored or planned with: a Secret is read just before the call that needs
/// it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SecretRef {
    pub namespace: String,
    pub name: String,
}

impl SecretRef {
    /// A reference, if neither the namespace nor the name is missing or empty.
    pub fn new(namespace: Option<&str>, name: Option<&str>) -> Option<Self> {
        let given = |text: Option<&str>| text.filter(|text| !text.is_empty()).map(Into::into);
        Some(Self { namespace: given(namespace)?, name: given(name)? })
    }
}
