//! With `--csi-endpoint` the sidecars hold their own Leases. One that another pod holds belongs to a sidecar that calls
//! another driver, and the two drivers would attach and detach the same disks.

use diskmoor_core::names;
use diskmoor_types::Sidecars;
use futures::future::join_all;

use super::{
    error::LeadershipError,
    lease_lock::{ElectionConfig, LeaseLock},
};

pub(super) struct SidecarLeases {
    /// The sidecars' Leases, which are read and never written.
    locks: Vec<LeaseLock>,
    /// The identity of the sidecars in this pod: its host name, with every character made fit for a Lease's name.
    ours: String,
}

/// The names of the sidecars' Leases. The provisioner's is left out, since its identity is random and tells no pod from
/// another.
pub(super) fn leases(driver: &str) -> Vec<String> {
    let mut leases =
        names::leases(driver, Sidecars { attacher: true, resizer: true, snapshotter: true, ..Sidecars::default() });
    let taken = names::leases(driver, Sidecars::default());
    leases.retain(|name| !taken.contains(name));
    leases
}

impl SidecarLeases {
    pub(super) fn new(locks: Vec<LeaseLock>) -> Self {
        let host = locks.first().and_then(|_| std::fs::read_to_string("/proc/sys/kernel/hostname").ok());
        let host = host.or_else(|| std::env::var("HOSTNAME").ok()).unwrap_or_default();
        Self { locks, ours: names::sanitized_driver(host.trim()) }
    }

    pub(super) async fn read(&mut self, config: &ElectionConfig) -> Result<(), LeadershipError> {
        let reads = self.locks.iter_mut().map(async |lock| {
            let read = lock.read(config).await;
            read.map_err(|cause| lock.error("read", cause))
        });
        join_all(reads).await.into_iter().collect()
    }

    /// Passes unless the last read showed a live holder in another pod.
    pub(super) fn check(&self, config: &ElectionConfig) -> Result<(), LeadershipError> {
        let mut holders = self.locks.iter().filter_map(|lock| Some((&lock.name, lock.rival(config)?.0)));
        match holders.find(|(_, holder)| names::sanitized_driver(holder) != self.ours) {
            Some((lease, holder)) => {
                Err(LeadershipError::ForeignSidecar { lease: lease.clone(), holder: holder.into() })
            }
            None => Ok(()),
        }
    }
}
