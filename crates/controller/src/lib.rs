//! The controller: everything around the planner that does I/O.
//!
//! Watches fill a [`cache`]. A change to it starts a pass over one disk in [`reconcile`], which carries out the
//! planner's steps. Cloud work runs apart from the passes, in [`observe`], [`vm_queue`], [`publish`] and [`chores`], and
//! reports back through the disk's [`desk`].
//!
//! Internal to diskmoor: nothing here is stable between releases.

mod alter;
mod audit;
mod cache;
mod calls;
mod chores;
mod client;
mod clock;
mod context;
mod deleted_disks;
mod desk;
mod duplicate_nodes;
mod errands;
mod events;
mod failover;
mod handback;
mod late_disks;
mod leader;
mod listings;
mod observe;
mod pass_queue;
mod peers;
mod pods;
mod preflight;
mod publish;
mod reconcile;
mod reread;
mod resync;
mod rewording;
mod secrets;
mod service;
mod telemetry;
mod vm_queue;
mod vm_reads;
mod watch;
mod webhook;
mod write;

use std::{
    net::SocketAddr,
    path::PathBuf,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use diskmoor_cloud::{Authority, Cloud};
use diskmoor_core::vigil::FailoverPolicy;
use futures::future::BoxFuture;
use tokio::task::JoinSet;
use tracing::info;

pub use crate::{
    client::{connect, is_outage},
    clock::Clock,
    telemetry::{Monitor, ROOT_MARK},
};
use crate::{context::Context, leader::Election};

#[derive(Clone, Debug)]
pub struct Settings {
    pub driver: String,
    /// Where the AzVolumes and AzVolumeAttachments are.
    pub namespace: String,
    /// `None` runs without leader election.
    pub election: Option<ElectionSettings>,
    /// Where to serve the webhook that steers pods, if anywhere.
    pub webhook: Option<SocketAddr>,
    /// Where to serve the CSI Controller service. With one, the sidecars' jobs are left to them.
    pub csi_endpoint: Option<PathBuf>,
    pub cloud_timeout: Duration,
    pub audit_interval: Duration,
    pub failover: FailoverPolicy,
    pub allow_inline_volumes: bool,
}

#[derive(Clone, Debug)]
pub struct ElectionSettings {
    pub namespace: String,
    pub lease_duration: Duration,
}

/// All that the controller takes from its surroundings.
pub struct Wiring {
    pub client: kube::Client,
    pub cloud: Arc<dyn Cloud>,
    /// The one that `cloud` checks.
    pub authority: Authority,
    /// This process's name in Leases and events.
    pub identity: String,
    pub clock: Clock,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot make a Kubernetes client: {0}; check the kubeconfig")]
    Client(#[from] kube::Error),
    #[error("stopped leading because {0}; another replica takes over, and this one should be restarted")]
    LostLeadership(String),
    #[error("{0}; check --csi-endpoint")]
    Socket(#[from] diskmoor_csi::socket::Error),
    #[error("a background task ended unexpectedly; restart the controller")]
    TaskEnded,
}

/// Runs until `shutdown` completes, leadership is lost or the volumes are handed back. `authority` is the one that
/// `cloud` checks. The process must exit afterwards: work that is under way is left for the next leader to recover.
pub async fn run(
    config: kube::Config,
    cloud: Arc<dyn Cloud>,
    authority: Authority,
    settings: Settings,
    monitor: Monitor,
    shutdown: impl Future<Output = ()> + Send,
) -> Result<(), Error> {
    let (client, identity) = (connect(config.clone())?, leader::identity());
    let context = Context::new(Wiring { client, cloud, authority, identity, clock: Clock::default() }, settings);
    monitor.observe(&context);
    let report = telemetry::report::start(&context, &monitor);
    // The client's own retries would outlast a renewal's deadline.
    let mut config = config;
    config.default_retry = false;
    let election = Election::new(&context, &connect(config)?, Some(report));
    start(context, election, monitor, Box::pin(shutdown)).await
}

/// The same in surroundings of the caller's making. Its course depends on nothing else: it has no
/// randomness, and no order that a hash decides.
pub async fn run_wired(
    wiring: Wiring,
    settings: Settings,
    shutdown: impl Future<Output = ()> + Send,
) -> Result<(), Error> {
    let context = Context::new(wiring, settings);
    let election = Election::new(&context, &context.client, None);
    start(context, election, Monitor::default(), Box::pin(shutdown)).await
}

/// An async function is compiled into each crate that awaits it, with all that it calls. Behind a box, it is compiled once.
#[inline(never)]
fn start<'a>(
    context: Arc<Context>,
    election: Option<Election>,
    monitor: Monitor,
    shutdown: BoxFuture<'a, ()>,
) -> BoxFuture<'a, Result<(), Error>> {
    Box::pin(control(context, election, monitor, shutdown))
}

async fn control(
    context: Arc<Context>,
    mut election: Option<Election>,
    monitor: Monitor,
    shutdown: BoxFuture<'_, ()>,
) -> Result<(), Error> {
    let authority = &context.authority;
    let work = async {
        preflight::await_crds(&context.client).await;
        let mut tasks = JoinSet::new();
        // The first lists can hang in an outage too.
        tasks.spawn(resync::run(context.clone()));
        // A standby keeps its caches filled, so that it can work the moment that it leads.
        watch::start(&context, &mut tasks).await;
        let _webhook = webhook::start(&context);
        if context.policy.can.roles {
            tasks.spawn(failover::keep_watch(context.clone()));
        }
        monitor.set_ready();
        if let Some(election) = &mut election {
            election.win(authority, |stage| context.handing_back.store(stage.is_some(), Ordering::SeqCst)).await;
        }
        info!("leading");
        if election.is_none() {
            handback::begin_work(&context);
        }
        tasks.spawn(audit::run(context.clone()));
        tasks.spawn(late_disks::run(context.clone()));
        let lead = async {
            match &mut election {
                Some(election) => handback::lead(&context, election).await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            biased;
            end = lead => end.map_err(Error::LostLeadership),
            () = context.hand_over.notified() => Err(Error::LostLeadership("its own node has to be fenced".into())),
            _ = tasks.join_next() => Err(Error::TaskEnded),
        }
    };
    let result = tokio::select! {
        biased;
        error = service::serve(&context) => Err(error.into()),
        end = work => end,
        () = shutdown => Ok(()),
    };
    authority.revoke();
    if let Some(election) = &mut election {
        election.resign().await;
    }
    result
}
