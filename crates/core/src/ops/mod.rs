//! What is asked of the cloud or by a CSI caller, and what comes of it. These are data only.

mod attachment;
mod csi;
mod disk;
mod power;
mod read;
mod snapshot;

use std::fmt::Debug;

use crate::reason::Blocked;

pub use self::{attachment::*, csi::*, disk::*, power::*, read::*, snapshot::*};

/// Cloud work that changes something. It starts only once the write that notes it has been stored.
#[derive(Clone, Debug, PartialEq)]
pub enum Operation {
    Attachment(Box<AttachmentOp>),
    Disk(Box<DiskOp>),
    Snapshot(Box<SnapshotOp>),
}

/// How an operation that this process has started stands.
#[derive(Clone, Debug, PartialEq)]
pub enum OpState<T> {
    /// The operation has not ended. It may say what it waits for.
    Running(Option<Blocked>),
    Done(T),
}

impl<T> OpState<T> {
    pub fn is_running(&self) -> bool {
        matches!(self, Self::Running(_))
    }
}
