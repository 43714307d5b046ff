//! Lets one piece of work at a time touch each volume.

use std::collections::HashSet;

use diskmoor_types::DiskId;
use tokio::sync::watch;

use crate::error::{Error, Result};

#[derive(Default)]
struct Running {
    disks: HashSet<DiskId>,
    closed: bool,
}

#[derive(Default)]
pub struct VolumeLocks(watch::Sender<Running>);

/// The right to work on one volume, until it is dropped.
pub struct VolumeLock(watch::Sender<Running>, DiskId);

impl Drop for VolumeLock {
    fn drop(&mut self) {
        self.0.send_modify(|running| drop(running.disks.take(&self.1)));
    }
}

impl VolumeLocks {
    pub fn take(&self, disk: &DiskId) -> Result<VolumeLock> {
        let mut taken = Err(Error::Busy);
        self.0.send_modify(|running| {
            if running.closed {
                taken = Err(Error::Stopping);
            } else if running.disks.insert(disk.clone()) {
                taken = Ok(());
            }
        });
        taken.map(|()| VolumeLock(self.0.clone(), disk.clone()))
    }

    /// Takes the volume's lock as [`Self::take`] does, but waits for the work that has it.
    pub async fn wait(&self, disk: &DiskId) -> Result<VolumeLock> {
        loop {
            match self.take(disk) {
                Err(Error::Busy) => {
                    let _ = self.0.subscribe().wait_for(|running| !running.disks.contains(disk)).await;
                }
                taken => return taken,
            }
        }
    }

    pub fn is_taken(&self, disk: &DiskId) -> bool {
        self.0.borrow().disks.contains(disk)
    }

    /// Refuses new work, and waits for what is running.
    pub async fn drain(&self) {
        self.0.send_modify(|running| running.closed = true);
        let _ = self.0.subscribe().wait_for(|running| running.disks.is_empty()).await;
    }
}
