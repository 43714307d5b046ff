//! The view of one snapshot.

use std::{collections::BTreeMap, fmt::Debug, sync::Arc};

use diskmoor_types::Uid;

use super::Round;
use crate::{
    objects::{SnapshotClass, SnapshotContent},
    ops::SnapshotCall,
};

/// A VolumeSnapshotContent that has work left, with the objects that decide which.
#[derive(Clone, Debug, PartialEq)]
pub struct SnapshotView {
    pub content: Arc<SnapshotContent>,
    pub class: Option<Arc<SnapshotClass>>,
    /// A claim is being filled from the snapshot.
    pub in_use: bool,
}

/// The last call that this process has made for each VolumeSnapshotContent.
pub type SnapshotCalls = BTreeMap<Uid, SnapshotCall>;

/// The content of a snapshot that was there before, which has no disk of ours.
#[derive(Clone, Debug, PartialEq)]
pub struct SnapshotContentView {
    pub snapshots: Vec<SnapshotView>,
    pub snapshot_calls: SnapshotCalls,
    pub round: Round,
}
