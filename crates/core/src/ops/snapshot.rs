//! Creating, reading and deleting a snapshot.

use std::{fmt::Debug, mem::discriminant};

use diskmoor_types::{CloudError, SecretRef, Snapshot, SnapshotRequest};
use jiff::Timestamp;

/// One call about a snapshot.
#[derive(Clone, Debug, PartialEq)]
pub struct SnapshotOp {
    pub action: SnapshotAction,
    pub secret: Option<SecretRef>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum SnapshotAction {
    Create {
        request: SnapshotRequest,
        /// No earlier request can have had an effect.
        first: bool,
        /// The text that tells this request from a later one, which may be another leader's.
        mark: String,
    },
    Read(String),
    Delete(String),
}

/// The snapshot, if there is one after the call.
pub type SnapshotResult = Result<Option<Snapshot>, CloudError>;

/// The last call that this process has made for one VolumeSnapshotContent.
#[derive(Clone, Debug, PartialEq)]
pub struct SnapshotCall {
    pub action: SnapshotAction,
    /// How many calls of this kind have failed in a row.
    pub failures: u32,
    /// When the first of those failed.
    pub failing_since: Option<Timestamp>,
    /// When the call ended, and how. `None` while it runs.
    pub end: Option<(Timestamp, SnapshotResult)>,
}

impl SnapshotCall {
    pub fn begin(action: SnapshotAction, last: Option<&Self>) -> Self {
        let last = last.filter(|last| last.is_like(&action));
        let (failures, failing_since) = last.map_or((0, None), |last| (last.failures, last.failing_since));
        Self { action, failures, failing_since, end: None }
    }

    pub fn finish(&mut self, now: Timestamp, result: SnapshotResult) {
        self.failures = if result.is_ok() { 0 } else { self.failures.saturating_add(1) };
        self.failing_since = self.failing_since.or(Some(now)).filter(|_| result.is_err());
        self.end = Some((now, result));
    }

    pub fn is_like(&self, action: &SnapshotAction) -> bool {
        discriminant(&self.action) == discriminant(action)
    }
}
