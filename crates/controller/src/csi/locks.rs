//! One call at a time on each name, disk and snapshot.

use std::{collections::HashSet, sync::Arc};

use diskmoor_types::DiskId;
use parking_lot::Mutex;
use tonic::Status;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum LockKey {
    VolumeName(String),
    SnapshotName(String),
    Disk(DiskId),
    Snapshot(String),
}

#[derive(Default)]
pub(super) struct VolumeLocks(Arc<Mutex<HashSet<LockKey>>>);

pub(super) struct LockGuard {
    taken: Arc<Mutex<HashSet<LockKey>>>,
    keys: Vec<LockKey>,
}

impl VolumeLocks {
    pub(super) fn take(&self, keys: Vec<LockKey>) -> Result<LockGuard, Status> {
        let mut taken = self.0.lock();
        if keys.iter().any(|key| taken.contains(key)) {
            return Err(Status::aborted("another call about this volume or snapshot is under way; try again"));
        }
        taken.extend(keys.iter().cloned());
        Ok(LockGuard { taken: self.0.clone(), keys })
    }
}

impl Drop for LockGuard {
    fn drop(&mut self) {
        let mut taken = self.taken.lock();
        for key in &self.keys {
            taken.remove(key);
        }
    }
}
