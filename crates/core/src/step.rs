//! What the planner asks for. Whoever carries a step out makes no choice of its own.

use std::collections::BTreeSet;

use diskmoor_api::{
    AzDriverNode, AzVolume, AzVolumeAttachment, AzVolumeAttachmentStatus, AzVolumeStatus, FencedDisk, ReleaseRequest,
    Role, keys,
};
use jiff::Timestamp;
use k8s_openapi::{
    api::{
        core::v1::{PersistentVolume, Taint},
        storage::v1::VolumeAttachmentStatus,
    },
    apimachinery::pkg::apis::meta::v1::Time,
};

use crate::{
    batch::Job,
    bound::ClaimStatus,
    call::Answer,
    order::Chore,
    pod::Pod,
    sighting::Query,
    snapshot::{Errand, objects},
    view::{Attributes, Meta},
    vigil::PowerQuery,
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    /// At most one for each object. Each is safe by itself, so they may run in any order or fail.
    pub steps: Vec<Step>,
    /// What holds now. Each becomes an event when it is new, and again now and then for as long as it is made.
    pub remarks: Vec<Remark>,
    /// Read the disk's objects from the API server, after the steps, and plan again.
    pub reread: Option<Reread>,
    /// Read the cloud, and plan again.
    pub observe: Option<Query>,
    /// Find the pods that this one has an affinity to, and plan again.
    pub find_peers: Option<Box<Pod>>,
    /// Ask the cloud, unless an earlier question is still open, and plan again.
    pub ask_power: Option<PowerQuery>,
    /// Give up the chore that is running, which may be waiting for the call budget.
    pub abandon_chore: bool,
    /// Stop leading: the node to be fenced is this controller's own.
    pub hand_over: bool,
    /// The steps begin a node's failover, which counts against the limit of those at once.
    pub begins_failover: bool,
    /// The nodes whose doubts the cloud has not resolved. A plan with nothing to do settles the others.
    pub open_doubts: BTreeSet<String>,
    /// How calls to the CSI Controller service stand, by their ids.
    pub answers: Vec<(u64, Answer)>,
    /// Plan again at this time, even if nothing has changed.
    pub wake_at: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reread {
    /// The objects that the view has or refers to.
    Known,
    /// Those, and a list of the disk's records.
    Listed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    Volume,
    Record,
    Attachment,
    Pv,
    Claim,
    Pod,
    Node,
    /// An AzDriverNode.
    Report,
    /// A VolumeSnapshot.
    Snapshot,
    /// A VolumeSnapshotContent.
    Content,
}

/// A write to Kubernetes.
#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// The object bears its plain name. If another disk's object has that, it takes the spare one.
    Create { object: New, spare_name: String },
    /// Applies only to the version that `meta` gives.
    Change { kind: Kind, meta: Box<Meta>, change: Change, notice: Option<Notice> },
}

#[derive(Clone, Debug, PartialEq)]
pub enum New {
    Volume(Box<AzVolume>),
    Record(Box<AzVolumeAttachment>),
    /// This and the next have one name only.
    Pv(Box<PersistentVolume>),
    Report(Box<AzDriverNode>),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    Edit(Edit),
    Delete,
    /// The job starts once the status is stored, and not otherwise.
    RecordStatus(Box<AzVolumeAttachmentStatus>, Option<Box<Job>>),
    /// So does the chore.
    VolumeStatus(Box<AzVolumeStatus>, Option<Box<Chore>>),
    AttachmentStatus(Box<VolumeAttachmentStatus>),
    /// Of a pod, whatever its version, and without waiting for its kubelet.
    ForceDelete,
    Taints(Vec<Taint>),
    /// A Node's `status.volumesInUse`.
    InUse(Vec<String>),
    /// An AzDriverNode's `spec.fenced`, written together with [`Edit::guarding_fenced`].
    Fenced(Vec<FencedDisk>),
    /// An AzDriverNode's `spec.releaseRequests`.
    ReleaseRequests(Vec<ReleaseRequest>),
    ClaimStatus(Box<ClaimStatus>),
    /// A PersistentVolume's, and what it was before if a node has yet to follow.
    Capacity {
        bytes: i64,
        before: Option<i64>,
    },
    /// A PersistentVolume's.
    AttributesClass(String),
    /// With the time for its error.
    ContentStatus(Box<objects::Status>, Time),
    /// The errand starts once the edit is stored. Even an empty one shows that the content is still as it was seen.
    Send(Edit, Box<Errand>),
}

/// Labels and annotations are added to those that are there.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Edit {
    pub finalizers: Option<Vec<String>>,
    pub labels: Attributes,
    pub annotations: Attributes,
    pub dropped_annotations: Vec<&'static str>,
    pub role: Option<Role>,
}

/// An event on the object, published once the change is stored.
#[derive(Clone, Debug, PartialEq)]
pub struct Notice {
    pub warning: bool,
    pub reason: &'static str,
    pub message: String,
}

/// A notice about an object that has no condition of ours to hold it.
#[derive(Clone, Debug, PartialEq)]
pub struct Remark {
    pub kind: Kind,
    pub name: String,
    pub uid: String,
    pub notice: Notice,
}

impl Edit {
    pub fn adding_finalizer(meta: &Meta, name: &str) -> Self {
        let finalizers = (!meta.has_finalizer(name)).then(|| [meta.finalizers.as_slice(), &[name.into()]].concat());
        Self { finalizers, ..Self::default() }
    }

    pub fn removing_finalizer(meta: &Meta, name: &str) -> Self {
        let others = meta.finalizers.iter().filter(|finalizer| *finalizer != name).cloned().collect();
        Self { finalizers: meta.has_finalizer(name).then_some(others), ..Self::default() }
    }

    /// Keeps an AzDriverNode from being deleted for as long as it lists a fenced disk.
    pub fn guarding_fenced(meta: &Meta, fenced: &[FencedDisk]) -> Self {
        match fenced {
            [] => Self::removing_finalizer(meta, keys::FENCED_FINALIZER),
            // The API server refuses a new finalizer on an object that is being deleted.
            _ if meta.deleting => Self::default(),
            _ => Self::adding_finalizer(meta, keys::FENCED_FINALIZER),
        }
    }
}

impl Step {
    /// The kind and name of the object written.
    pub fn target(&self) -> (Kind, &str) {
        match self {
            Self::Create { object: New::Volume(_), spare_name } => (Kind::Volume, spare_name),
            Self::Create { object: New::Record(_), spare_name } => (Kind::Record, spare_name),
            Self::Create { object: New::Pv(_), spare_name } => (Kind::Pv, spare_name),
            Self::Create { object: New::Report(_), spare_name } => (Kind::Report, spare_name),
            Self::Change { kind, meta, .. } => (*kind, &meta.name),
        }
    }
}
