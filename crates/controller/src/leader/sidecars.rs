//! With `--csi-endpoint` the sidecars hold their own Leases. One that another pod holds belongs to a sidecar that calls
//! another driver, and the two drivers would attach and detach the same disks.

use diskmoor_core::{capabilities::Jobs, names};
use futures::future::join_all;

use super::{Seat, Terms};

pub(super) struct Sidecars {
    /// They are read, and never written.
    seats: Vec<Seat>,
    /// The identity of the sidecars in this pod: its host name, with every character made fit for a Lease's name.
    ours: String,
}

/// The provisioner's is left out, since its identity is random and tells no pod from another.
pub(super) fn leases(driver: &str) -> Vec<String> {
    let mut leases =
        names::leases(driver, Jobs { attacher: true, resizer: true, snapshotter: true, ..Jobs::default() });
    let taken = names::leases(driver, Jobs::default());
    leases.retain(|name| !taken.contains(name));
    leases
}

impl Sidecars {
    pub(super) fn new(seats: Vec<Seat>) -> Self {
        let host = seats.first().and_then(|_| std::fs::read_to_string("/proc/sys/kernel/hostname").ok());
        let host = host.or_else(|| std::env::var("HOSTNAME").ok()).unwrap_or_default();
        Self { seats, ours: names::sanitized_driver(host.trim()) }
    }

    pub(super) async fn read(&mut self, terms: &Terms) -> Result<(), String> {
        let reads = self.seats.iter_mut().map(async |seat| {
            let read = seat.read(terms).await;
            read.map_err(|error| format!("Lease {} cannot be read: {error}", seat.name))
        });
        join_all(reads).await.into_iter().collect()
    }

    /// Passes unless the last read showed a live holder in another pod.
    pub(super) fn check(&self, terms: &Terms) -> Result<(), String> {
        let mut holders = self.seats.iter().filter_map(|seat| Some((&seat.name, seat.rival(terms)?.0)));
        match holders.find(|(_, holder)| names::sanitized_driver(holder) != self.ours) {
            Some((lease, holder)) => Err(format!("Lease {lease} is held by {holder}, which is no sidecar in this pod")),
            None => Ok(()),
        }
    }
}
