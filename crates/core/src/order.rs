//! A disk's life: what a claim asks for, what the back end makes of that, and the work of creating and deleting it.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{
    alteration::Alteration,
    cloud::{CloudError, Priority},
    usage::{SecretRef, Usage},
    view::Attributes,
};

/// For how long after an unanswered request to create a disk the cloud is searched for a disk that it has made.
pub const LATE_DISK_WINDOW: Duration = Duration::from_secs(24 * 3600);

/// One place where a node can be, by topology key.
pub type Segments = BTreeMap<String, String>;

/// All that decides a new disk. It is stored before the cloud is called, so every attempt makes the same disk.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Order {
    /// The PersistentVolume's name, which no other order has. The disk is marked with it.
    pub pv: String,
    pub claim_namespace: String,
    pub claim_name: String,
    /// The StorageClass's, with keys in any case, and without those under `csi.storage.k8s.io/`.
    pub parameters: Attributes,
    /// The VolumeAttributesClass's, which win over those.
    pub mutable_parameters: Attributes,
    /// What the disk is a copy of.
    pub source: Option<Original>,
    pub required_bytes: i64,
    pub limit_bytes: Option<i64>,
    /// The CSI access modes' numbers.
    pub access_modes: Vec<i32>,
    pub block: bool,
    pub fs_type: Option<String>,
    pub mount_flags: Vec<String>,
    /// For the calls that create and delete the disk.
    pub secret: Option<SecretRef>,
    /// Where the disk may be, best first. Empty if nothing is known.
    pub places: Vec<Segments>,
    /// Of one attempt, and not stored: an earlier request may yet land. A back end that would then have made two
    /// disks only looks for that request's.
    pub unsettled: bool,
}

/// What a new disk is filled from, by handle.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Original {
    Disk(String),
    Snapshot(String),
}

impl Order {
    /// The claim, as `namespace/name`.
    pub fn claim_key(&self) -> String {
        format!("{}/{}", self.claim_namespace, self.claim_name)
    }
}

/// The disk that an order yields.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Blueprint {
    /// In a design, empty if the back end names a disk only as it makes it.
    pub handle: String,
    pub bytes: i64,
    /// The PersistentVolume's `volumeAttributes`.
    pub attributes: Attributes,
    /// The filesystem that the parameters name, if they do.
    pub fs_type: Option<String>,
    /// Where it can be attached: any one of these. Empty means anywhere.
    pub reach: Vec<Segments>,
    /// Of a disk that has been made: see [`crate::cloud::Disk::copying`].
    pub copying: bool,
}

/// A request for more room.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Resize {
    pub required_bytes: i64,
    pub limit_bytes: Option<i64>,
    pub usage: Option<Usage>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Resized {
    /// At least what was required.
    pub bytes: i64,
    /// The node has yet to rescan the device or grow the filesystem.
    pub node_expansion: bool,
}

/// What a back end can say without a call.
pub trait Rules: Send + Sync {
    fn design(&self, order: &Order) -> Result<Blueprint, CloudError>;

    /// Why a volume with these attributes cannot have replicas.
    fn sharing_obstacle(&self, attributes: &Attributes) -> Option<String>;
}

/// Cloud work on a disk itself, rather than on a VM.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chore {
    pub handle: String,
    pub priority: Priority,
    pub secret: Option<SecretRef>,
    pub work: DiskWork,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DiskWork {
    Create(Box<Order>),
    Alter(Alteration),
    /// With a PersistentVolume's name, only a disk that was made for it is deleted.
    Delete {
        made_for: Option<String>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Progress {
    Running,
    Ended(Result<Done, CloudError>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Done {
    Created(Box<Blueprint>),
    Resized(Resized),
    Modified,
    Deleted,
}

/// The states of an AzVolume. All but `DELETION_PENDING` are the upstream driver's.
pub mod state {
    pub const CREATING: &str = "Creating";
    pub const CREATION_FAILED: &str = "CreationFailed";
    pub const CREATED: &str = "Created";
    pub const DELETING: &str = "Deleting";
    pub const DELETION_FAILED: &str = "DeletionFailed";
    /// The disk is gone, but a request to create it may yet land.
    pub const DELETION_PENDING: &str = "DeletionPending";
    pub const DELETED: &str = "Deleted";

    pub fn is_in_flight(state: &str) -> bool {
        matches!(state, CREATING | DELETING)
    }

    pub fn deletion_has_begun(state: &str) -> bool {
        matches!(state, DELETING | DELETION_FAILED | DELETION_PENDING | DELETED)
    }
}
