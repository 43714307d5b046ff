//! Snapshots: what is asked of a back end, and what it reports.

use std::fmt::Debug;

use jiff::Timestamp;

use crate::Attributes;

/// All that decides a new snapshot.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SnapshotRequest {
    /// The snapshot's name. No other request has it, and a repeated request has the same.
    pub name: String,
    /// The handle of the disk that the snapshot is taken from.
    pub source: String,
    /// The handle that an earlier call gave. That snapshot is carried on with, and no other is cut in its place.
    pub known: Option<String>,
    /// The VolumeSnapshotClass's parameters, with keys in any case, and without those under `csi.storage.k8s.io/`.
    pub parameters: Attributes,
    /// The VolumeSnapshot's namespace. Like its name and its content's name, it is empty if no VolumeSnapshot is known.
    pub snapshot_namespace: String,
    pub snapshot_name: String,
    pub content_name: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Snapshot {
    pub handle: String,
    /// The handle of the disk that the snapshot was taken from, if the back end says.
    pub source: Option<String>,
    /// A disk can be made from the snapshot.
    pub ready: bool,
    pub taken: Option<Timestamp>,
    /// The least size of a disk made from the snapshot, or 0 if that is unknown.
    pub bytes: i64,
}
