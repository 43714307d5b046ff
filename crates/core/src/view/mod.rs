//! All that is known about one [`Key`], which is all that the planner may use. Views answer questions and decide nothing.
//!
//! A view has up to three parts: objects from the cache, what this process has under way, and the [`Round`].

mod data_source;
mod direct;
mod disk;
mod heartbeats;
mod key;
mod node;
mod node_info;
pub mod options;
mod probes;
mod provisioning;
mod read_set;
mod round;
mod snapshot;
mod volume_objects;

use std::{fmt::Debug, sync::Arc};

use diskmoor_types::PvName;

use crate::objects::Pod;

pub use self::{
    data_source::*, disk::*, heartbeats::*, key::*, node::*, node_info::*, probes::*, provisioning::*, read_set::*,
    round::*, snapshot::*, volume_objects::*,
};

/// The view of one key.
#[derive(Clone, Debug, PartialEq)]
pub enum View {
    Disk(Box<DiskView>),
    Provisioning(Box<ProvisioningView>),
    Node(Box<NodeView>),
    /// The VolumeSnapshotContent of a snapshot that was there before.
    SnapshotContent(Box<SnapshotContentView>),
    /// A data source, if no claim waits to be filled from it any more.
    DataSource(Option<ResolvedDataSource>),
    Unresolved(Box<UnresolvedView>),
}

/// The part of a [`View`] that comes from the cache.
#[derive(Clone, Debug, PartialEq)]
pub enum CachedObjects {
    Disk(Box<DiskObjects>),
    Provisioning(Box<ProvisioningObjects>),
    Node(Box<NodeObjects>),
    SnapshotContent(Vec<SnapshotView>),
    DataSource(Option<ResolvedDataSource>),
    Unresolved(Box<UnresolvedObjects>),
}

impl CachedObjects {
    /// The objects that stand for a volume, if the key has any.
    pub fn volume_objects(&self) -> Option<&VolumeObjects> {
        match self {
            Self::Disk(disk) => Some(&disk.volume),
            Self::Provisioning(provisioning) => Some(&provisioning.volume),
            Self::Unresolved(unresolved) => Some(&unresolved.volume),
            Self::Node(_) | Self::SnapshotContent(_) | Self::DataSource(_) => None,
        }
    }

    pub fn snapshots(&self) -> &[SnapshotView] {
        match self {
            Self::Disk(disk) => &disk.snapshots,
            Self::Unresolved(unresolved) => &unresolved.snapshots,
            Self::SnapshotContent(snapshots) => snapshots,
            Self::Provisioning(_) | Self::Node(_) | Self::DataSource(_) => &[],
        }
    }
}

/// The objects of a volume whose disk cannot be told.
#[derive(Clone, Debug, PartialEq)]
pub struct UnresolvedObjects {
    pub cause: Unresolved,
    pub volume: VolumeObjects,
    /// The pods that ask for the volume themselves, in direct mode.
    pub pods: Vec<Arc<Pod>>,
    pub snapshots: Vec<SnapshotView>,
}

/// Why a volume's disk cannot be told.
#[derive(Clone, Debug, PartialEq)]
pub enum Unresolved {
    /// The back end cannot read the handle, for this reason.
    InvalidHandle(Arc<str>),
    UnknownPv(PvName),
}

#[derive(Clone, Debug, PartialEq)]
pub struct UnresolvedView {
    pub objects: UnresolvedObjects,
    pub snapshot_calls: SnapshotCalls,
    pub round: Round,
}
