//! What a controller is started with.

use std::{
    fmt::Debug,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use diskmoor_cloud::{Authority, Cloud};
use diskmoor_core::config::FailoverConfig;
use futures::future::BoxFuture;

use crate::clock::Clock;

#[derive(Clone, Debug)]
pub struct Settings {
    pub driver: String,
    /// Where the AzVolumes and AzVolumeAttachments are.
    pub namespace: String,
    /// How to elect a leader. `None` runs without an election.
    pub election: Option<ElectionSettings>,
    /// Where to serve the webhook that steers pods, if anywhere.
    pub webhook: Option<SocketAddr>,
    /// Where to serve the CSI Controller service. With an endpoint, the sidecars' jobs are left to them.
    pub csi_endpoint: Option<PathBuf>,
    pub csi_lists: CsiLists,
    pub cloud_timeout: Duration,
    pub audit_interval: Duration,
    pub failover: FailoverConfig,
    pub allow_inline_volumes: bool,
}

#[derive(Clone, Debug)]
pub struct ElectionSettings {
    pub namespace: String,
    /// How long a standby waits for a silent leader.
    pub lease_duration: Duration,
}

impl ElectionSettings {
    /// The shortest duration, in whole seconds, under which authority outlasts an outage of the API server of 3 s.
    pub const DEFAULT_LEASE_DURATION: Duration = Duration::from_secs(6);
}

/// All that the controller takes from its surroundings.
pub struct Dependencies {
    pub client: kube::Client,
    /// A client that repeats no request, for calls whose refusal is an answer or whose deadline is short.
    pub plain_client: kube::Client,
    /// `None` sends no probes.
    pub prober: Option<Arc<dyn Prober>>,
    pub cloud: Arc<dyn Cloud>,
    /// The authority that `cloud` checks before each request.
    pub authority: Authority,
    /// This process's name in Leases and events.
    pub identity: String,
    pub clock: Clock,
}

/// Finds out whether a node's kernel is running.
pub trait Prober: Send + Sync {
    /// Whether the node has answered, or `None` if the probe could not be sent. The caller sets the deadline.
    fn probe(&self, address: IpAddr) -> BoxFuture<'static, Option<bool>>;
}

/// Which of its list calls the CSI Controller service offers. Sidecars repeat them, and each lists the cloud.
#[derive(Clone, Copy, Debug, Default)]
pub struct CsiLists {
    pub volumes: bool,
    pub snapshots: bool,
}
