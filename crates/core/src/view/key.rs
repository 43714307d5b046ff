//! The units of work.

use std::{
    fmt::{self, Debug},
    sync::Arc,
};

use diskmoor_types::{DiskId, NodeName, PvName};

use crate::objects::DataSource;

/// What is reconciled as one unit. One key never has two reconciles at once.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Key {
    Disk(DiskId),
    /// The making of a disk for a claim, and of the PersistentVolume of this name.
    Provisioning(PvName),
    /// The failover of a node.
    Node(NodeName),
    /// The VolumeSnapshotContent of this name, for a snapshot that was there before. Other contents belong to their disks.
    SnapshotContent(Arc<str>),
    /// The finalizer on what a claim is filled from.
    DataSource(DataSource),
    /// The objects with a handle that the back end cannot read.
    InvalidHandle(Arc<InvalidHandle>),
    /// The VolumeAttachments that name this PersistentVolume, which is missing or not one of our driver's.
    UnknownPv(PvName),
}

/// A volume handle that the back end cannot read, and why.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct InvalidHandle {
    pub handle: Box<str>,
    pub cause: Arc<str>,
}

impl Key {
    pub fn disk(&self) -> Option<&DiskId> {
        if let Self::Disk(disk) = self { Some(disk) } else { None }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Disk(disk) => write!(f, "{disk}"),
            Self::Node(name) => write!(f, "node/{name}"),
            Self::SnapshotContent(name) => write!(f, "volumesnapshotcontent/{name}"),
            Self::DataSource(source) => write!(f, "{source}"),
            Self::InvalidHandle(_) => f.write_str("(invalid handle)"),
            Self::Provisioning(name) | Self::UnknownPv(name) => write!(f, "pv/{name}"),
        }
    }
}
