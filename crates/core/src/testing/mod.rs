//! The harness of the planner's tests: one volume's objects, its cloud and its nodes, in virtual time.
//!
//! [`driver`] runs the real planner with the real [`KeyState`](crate::state::KeyState) and
//! [`ReadSet`](crate::view::ReadSet), as the controller does. [`api`] stores its writes, [`cloud`] runs its operations,
//! [`plugins`] answers for the nodes, and [`invariants`] fails a test at the first write or reply that breaks a promise.

pub(crate) mod api;
mod builders;
mod cloud;
pub(crate) mod cluster;
pub(crate) mod direct;
mod driver;
mod invariants;
mod plugins;
mod reservations;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use diskmoor_types::{CloudError, NodeName, reservation::Table};
use jiff::Timestamp;

use self::plugins::Plugin;
use crate::{
    config::Config,
    objects::SnapshotContent,
    ops::AttachmentOp,
    view::{DiskObjects, ProvisioningInput},
};

pub(crate) use self::{
    builders::{config, record_name, volume_attachment_name},
    driver::{Controller, give_observation},
};

pub(crate) const NODES: [&str; 3] = ["a", "b", "c"];
pub(crate) const TIMEOUT: Duration = Duration::from_secs(200);
pub(crate) const HANDLE: &str = "/disks/data";
/// The argument of [`World::round`] with which every write reaches the API server.
pub(crate) const ALL_LAND: u8 = u8::MAX;

pub(crate) struct World {
    pub(crate) now: Timestamp,
    pub(crate) config: Config,
    /// What the API server has of the disk.
    pub(crate) disk: DiskObjects,
    /// The claim that waits for the disk to be made, if any.
    pub(crate) pending_claim: Option<ProvisioningInput>,
    pub(crate) content: Option<SnapshotContent>,
    /// The cache has no PersistentVolume for a provisioning, until a fresh read names it.
    pub(crate) cache_lacks_pv: bool,
    /// The API server is from before Kubernetes 1.32, and drops a claim's resize status and allocated size.
    pub(crate) drops_resize_status: bool,
    /// The nodes on which a fresh read finds a pod that has not started and that needs the disk.
    pub(crate) awaited_on: BTreeSet<NodeName>,
    pub(crate) controller: Controller,
    /// The VMs that really have the disk. Each is named as its node is.
    pub(crate) holders: BTreeSet<String>,
    /// The node names by which the cloud finds no VM.
    pub(crate) unknown_names: BTreeSet<NodeName>,
    pub(crate) max_shares: u32,
    /// The nodes whose VM is in the middle of an update.
    pub(crate) busy: BTreeSet<String>,
    /// The VMs that still have the disk after a detach that failed halfway.
    pub(crate) half_detached: BTreeSet<String>,
    /// The error with which attaches and detaches fail, changing nothing, while it is set.
    pub(crate) failure: Option<CloudError>,
    /// The error with which every read of the cloud fails, while it is set.
    pub(crate) read_failure: Option<CloudError>,
    pub(crate) plugins: BTreeMap<String, Plugin>,
    pub(crate) reservation: Table<&'static str>,
    /// Every attach and detach so far, and when it was started.
    pub(crate) started: Vec<(Timestamp, AttachmentOp)>,
    pub(crate) writes: usize,
    /// How many of the writes have asked a plugin to release the disk.
    pub(crate) requests: usize,
    pub(crate) observations: usize,
    /// The AzVolume as it was created, from which it is trimmed again after each write.
    created_volume: Option<diskmoor_api::AzVolume>,
    serial: u64,
    /// The time of day and the monotonic time at which the world began.
    began: (Timestamp, Instant),
}
