//! All that is known about one node's health and stakes, which is all that a failover may use.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use diskmoor_api::VmRef;
use jiff::Timestamp;

use crate::{
    cloud::{CloudError, Power},
    heartbeats::Census,
    ids::{DiskId, VmId},
    pod::Pod,
    safeguard::Safeguard,
    site::Standing,
    view::{Meta, Report, View},
};

/// A kubelet renews its Lease every 10 s and gives a request up after 10 s, so one lost heartbeat is a silence of more
/// than 20 s.
pub const DEFAULT_FENCE_AFTER: Duration = Duration::from_secs(35);
/// How many claims of other drivers a pod may have and still be failed over. Each is read before a fence.
pub const MAX_OTHER_CLAIMS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FenceMethod {
    Detach,
    PowerOff,
}

#[derive(Clone, Debug)]
pub struct FailoverPolicy {
    pub fence_after: Duration,
    pub method: FenceMethod,
    /// How many nodes may be between their taint and a confirmed fence at once, not counting fences that are overdue.
    pub at_once: usize,
    /// Where this controller runs.
    pub own_node: Option<String>,
}

impl FailoverPolicy {
    /// The silence after which a node is suspect. A kubelet renews its Lease every 10 s.
    pub fn suspect_after(&self) -> Duration {
        (self.fence_after * 3 / 5).min(Duration::from_secs(12))
    }

    /// The silence that a node has reached if it failed together with one that is due, since their last heartbeats
    /// were up to 10 s apart. A healthy node can reach it too, for a moment.
    pub fn late_after(&self) -> Duration {
        (self.fence_after / 2).min(Duration::from_secs(10))
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Vigil {
    /// `None` if the Node does not exist.
    pub host: Option<Host>,
    /// Since its last heartbeat, by our own clock, and only while we could have heard one. `None` without a Lease.
    pub silence: Option<Duration>,
    /// Since we last saw its Lease renewed, rather than just found it.
    pub heard_ago: Option<Duration>,
    pub census: Census,
    /// Since the last moment of a mass outage, if there has been one.
    pub calm_for: Option<Duration>,
    /// For each other node whose fence has yet to be confirmed, when it began.
    pub other_fences: Vec<Timestamp>,
    pub report: Option<Arc<Report>>,
    /// The disks that are on the node, or that its pods use.
    pub disks: Vec<View>,
    pub power: Option<PowerReading>,
}

impl Vigil {
    /// The pod's claims that are not bound to a disk of our driver.
    pub fn other_claims<'a>(&self, pod: &'a Pod) -> Vec<&'a String> {
        let ours: BTreeSet<String> = self.disks.iter().flat_map(View::claims).map(|claim| claim.key()).collect();
        pod.claims.iter().filter(|key| !ours.contains(*key)).collect()
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Host {
    pub meta: Meta,
    pub standing: Arc<Standing>,
    pub boot_id: String,
    /// `status.volumesInUse`, with our disks' ids. It is kept only while the node has our taint.
    pub in_use: Vec<(String, Option<DiskId>)>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PowerQuery {
    pub vm: VmId,
    pub unique_id: Option<String>,
    /// Power the VM off first.
    pub stop: bool,
    /// The uids of the records that had been revoked, or were gone, before this was asked.
    pub after: BTreeSet<String>,
    /// The disks to read if the VM turns out to be gone or replaced.
    pub handles: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PowerReading {
    pub query: PowerQuery,
    pub at: Timestamp,
    /// `None` if the VM does not exist.
    pub result: Result<Option<Power>, CloudError>,
    /// Those of the query's handles whose disk was then read, and did not name the VM.
    pub released: BTreeSet<String>,
}

impl Power {
    /// Whether this is a later VM at the address of the one with `unique_id`.
    pub fn replaces(&self, unique_id: Option<&str>) -> bool {
        unique_id.is_some_and(|id| !id.eq_ignore_ascii_case(&self.unique_id))
    }
}

impl PowerReading {
    /// Whether `vm` cannot write to the disk: it is stopped, or it is gone or replaced and the disk agrees. A cloud can
    /// answer "not found" for a VM that is running.
    pub fn shows_off(&self, vm: &VmRef, handle: &str) -> bool {
        let disk_agrees = self.released.contains(handle) || !Safeguard::DiskConfirmsVmGone.stands();
        match &self.result {
            _ if VmId::exact(&vm.id) != self.query.vm => false,
            Ok(Some(power)) => power.off || (power.replaces(vm.unique_id.as_deref()) && disk_agrees),
            Ok(None) => disk_agrees,
            Err(_) => false,
        }
    }

    /// Whether the cloud showed a later VM at the address.
    pub fn shows_successor(&self) -> bool {
        matches!(&self.result, Ok(Some(power)) if power.replaces(self.query.unique_id.as_deref()))
    }
}
