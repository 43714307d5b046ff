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
    /// The sidecars' Leases, which are never taken.
    locks: Vec<LeaseLock>,
    /// The identity of the sidecars in this pod: its host name, with every character made fit for a Lease's name.
    ours: String,
    /// The name of the provisioner's Lease. Its holder's identity is random, and tells no pod from another.
    provisioners: String,
}

/// The names of the sidecars' Leases.
pub(super) fn leases(driver: &str) -> Vec<String> {
    let mut leases =
        names::leases(driver, Sidecars { attacher: true, resizer: true, snapshotter: true, provisioner: true });
    let taken = names::leases(driver, Sidecars::default());
    leases.retain(|name| !taken.contains(name));
    leases
}

impl SidecarLeases {
    pub(super) fn new(locks: Vec<LeaseLock>, driver: &str) -> Self {
        let host = locks.first().and_then(|_| std::fs::read_to_string("/proc/sys/kernel/hostname").ok());
        let host = host.or_else(|| std::env::var("HOSTNAME").ok()).unwrap_or_default();
        Self { locks, provisioners: names::sanitized_driver(driver), ours: names::sanitized_driver(host.trim()) }
    }

    pub(super) async fn read(&mut self, config: &ElectionConfig) -> Result<(), LeadershipError> {
        let reads = self.locks.iter_mut().map(async |lock| {
            let read = lock.read(config).await;
            read.map_err(|cause| lock.error("read", cause)).or_else(|error| match lock.name == self.provisioners {
                true => Ok(()),
                false => Err(error),
            })
        });
        join_all(reads).await.into_iter().collect()
    }

    /// Frees the Leases that we have seen run out. The sidecars in this pod campaign only once it leads, and would then
    /// watch each Lease for a whole term again.
    pub(super) async fn free_expired(&mut self, config: &ElectionConfig) {
        let expired = self.locks.iter_mut().filter(|lock| lock.holder().is_some() && lock.rival(config).is_none());
        let writes = expired.map(async |lock| {
            if let Err(error) = lock.vacate(config).await {
                tracing::debug!(lease = lock.name, %error, "a sidecar's Lease is left to run out again");
            }
        });
        join_all(writes).await;
    }

    /// Passes unless the last read showed a live holder in another pod.
    pub(super) fn check(&self, config: &ElectionConfig) -> Result<(), LeadershipError> {
        let named = self.locks.iter().filter(|lock| lock.name != self.provisioners);
        let mut holders = named.filter_map(|lock| Some((&lock.name, lock.rival(config)?.0)));
        match holders.find(|(_, holder)| names::sanitized_driver(holder) != self.ours) {
            Some((lease, holder)) => {
                Err(LeadershipError::ForeignSidecar { lease: lease.clone(), holder: holder.into() })
            }
            None => Ok(()),
        }
    }
}
