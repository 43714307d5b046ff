//! The record of what clients asked for. It holds no header, form or body, and so no secret.

use std::{collections::VecDeque, time::Instant};

/// One request, recorded when it was acted on.
#[derive(Clone, Debug)]
pub struct Call {
    pub at: Instant,
    pub method: String,
    /// The URL's path, without the query.
    pub path: String,
    pub api_version: Option<String>,
    pub kind: CallKind,
    /// The VM that is read or written, or whose operation is polled. This id and the disks' are spelled as
    /// `add_vm` and `add_disk` gave them, however the client spelled them.
    pub vm: Option<String>,
    /// The disk that is read or written, whose operation is polled, or of which a snapshot is asked for.
    pub disk: Option<String>,
    /// The snapshot that is read or written, or whose operation is polled.
    pub snapshot: Option<String>,
    /// The disks that an update asks to attach, whatever came of it. In a list: those not attached yet.
    pub attached: Vec<String>,
    /// The disks that an update asks to detach. In a list: those flagged or left out.
    pub detached: Vec<String>,
    /// The disks in `detached` whose detach is forced.
    pub forced: Vec<String>,
    /// The HTTP status, or 0 where a fault dropped the connection.
    pub status: u16,
    /// The code of a refusal, or of the failure that a poll reported.
    pub error_code: Option<String>,
    /// The JSON that was exchanged, if [`Options::keep_bodies`](crate::Options::keep_bodies) is set.
    pub bodies: Option<Box<Bodies>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Bodies {
    pub request: Option<serde_json::Value>,
    pub reply: Option<serde_json::Value>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum CallKind {
    Token,
    /// The OpenID configuration and `/metadata/endpoints`.
    Discovery,
    /// A GET of a VM, a disk, a snapshot, a scale set or a list.
    Read,
    /// A PUT or PATCH of a VM, or `attachDetachDataDisks`.
    VmUpdate,
    PowerOff,
    /// A PUT, PATCH or DELETE of a disk.
    DiskWrite,
    /// A PUT or DELETE of a snapshot.
    SnapshotWrite,
    Poll,
    /// Something that the emulator does not serve.
    Unknown,
}

impl Call {
    /// Whether the call asked for a change to the cloud.
    pub fn is_write(&self) -> bool {
        matches!(self.kind, CallKind::VmUpdate | CallKind::PowerOff | CallKind::DiskWrite | CallKind::SnapshotWrite)
    }
}

/// The newest entries of a log, so that a sandbox can run for days.
pub(crate) struct Recent<T>(VecDeque<T>);

impl<T> Default for Recent<T> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<T: Clone> Recent<T> {
    pub const LIMIT: usize = 100_000;

    /// Returns the entry that had to make room.
    pub fn push(&mut self, entry: T) -> Option<T> {
        self.0.push_back(entry);
        if self.0.len() > Self::LIMIT { self.0.pop_front() } else { None }
    }

    pub fn to_vec(&self) -> Vec<T> {
        self.0.iter().cloned().collect()
    }

    pub fn drain(&mut self) -> Vec<T> {
        std::mem::take(&mut self.0).into()
    }
}
