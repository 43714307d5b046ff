//! The controller: everything round the planner that does I/O.
//!
//! The modules are layers, and each imports only those in earlier rows:
//!
//! 1. `clock`, `leadership`, `queue` and `relist` are small parts that know nothing of disks.
//! 2. `settings` is what a controller is started with, and `telemetry` measures it.
//! 3. `api_server` makes calls to the API server, and `cache` keeps its objects in memory.
//! 4. `states` has each key's state, and turns whatever happens into a reconcile.
//! 5. `cluster` watches, reads and writes objects. It never calls the cloud.
//! 6. `executor` calls the cloud. It never writes an object.
//! 7. `reconciler` plans one key and carries the plan out. Beside it are the entry points, from which work comes that no
//!    change to an object brings: `audit`, `csi`, `heartbeats`, `late_disks`, `leader`, `misplaced`,
//!    `monitor`, `protection`, `startup_taint` and `webhook`.
//!
//! This file builds the parts and runs them. Internal to diskmoor: nothing here is stable between releases.

mod api_server;
mod audit;
mod cache;
mod clock;
mod cluster;
mod csi;
mod executor;
mod heartbeats;
mod late_disks;
#[cfg(test)]
mod layers;
mod leader;
mod leadership;
mod misplaced;
mod monitor;
mod probes;
mod protection;
mod queue;
mod reconciler;
mod relist;
mod settings;
mod startup_taint;
mod states;
mod telemetry;
mod vm_sizes;
mod webhook;

use std::{fmt::Debug, sync::Arc};

use diskmoor_cloud::{Authority, Cloud};
use diskmoor_core::config::{BackendRules, Config};
use diskmoor_types::{Attributes, CloudError, DiskId, Sidecars, VmId, VolumeRequest, VolumeSpec};
use futures::future::BoxFuture;
use tokio::task::JoinSet;
use tracing::info;

use crate::{
    api_server::{Events, preflight},
    audit::Audit,
    cache::{Cache, IdParser},
    cluster::{Cluster, mistakes::Mistakes, resync, watch},
    executor::Executor,
    late_disks::LateDisks,
    leader::{Election, LatestStatus},
    leadership::Leadership,
    monitor::{Sources, leader_status},
    reconciler::Reconciler,
    relist::Relist,
    states::States,
    telemetry::Telemetry,
};

pub use crate::{
    api_server::{ApiError, connect, is_outage},
    clock::Clock,
    leader::LeadershipError,
    monitor::{Monitor, ProbeFailure, process::register as register_process_metrics},
    settings::{CsiLists, Dependencies, ElectionSettings, Prober, Settings},
    telemetry::ROOT_MARK,
};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot make a Kubernetes client: {0}; check the kubeconfig")]
    Client(#[from] kube::Error),
    #[error("stopped leading because {0}; another replica takes over, and this one should be restarted")]
    LostLeadership(LeadershipError),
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
    let mut without_retries = config.clone();
    without_retries.default_retry = false;
    let dependencies = Dependencies {
        client: connect(config)?,
        plain_client: connect(without_retries)?,
        prober: settings.failover.probe_port.map(|port| Arc::new(probes::TcpProber { port: port.get() }) as _),
        cloud,
        authority,
        identity: leader::identity(),
        clock: Clock::default(),
    };
    let controller = Controller::new(&dependencies, settings, monitor);
    let status = controller.start_monitoring();
    tokio::spawn(misplaced::watch(controller.cluster.clone(), dependencies.cloud.capabilities().roles));
    // The client's own retries would outlast a renewal's deadline.
    let client = dependencies.plain_client.clone();
    let election = controller.election(&Dependencies { client, ..dependencies }, Some(status));
    controller.run_boxed(election, Box::pin(shutdown)).await
}

/// Runs a controller on dependencies of the caller's making. Its course depends on nothing else: it has no randomness, and
/// no order that a hash decides.
pub async fn run_with(
    dependencies: Dependencies,
    settings: Settings,
    shutdown: impl Future<Output = ()> + Send,
) -> Result<(), Error> {
    let controller = Controller::new(&dependencies, settings, Monitor::default());
    let election = controller.election(&dependencies, None);
    controller.run_boxed(election, Box::pin(shutdown)).await
}

/// The parts of one controller.
struct Controller {
    settings: Settings,
    config: Config,
    identity: String,
    clock: Clock,
    monitor: Monitor,
    prober: Option<Arc<dyn Prober>>,
    cluster: Arc<Cluster>,
    executor: Arc<Executor>,
}

impl Controller {
    fn new(dependencies: &Dependencies, settings: Settings, monitor: Monitor) -> Self {
        let (clock, identity) = (dependencies.clock, dependencies.identity.clone());
        let telemetry = Arc::new(Telemetry::new(monitor.is_traced(), clock));
        let cloud = telemetry.measure(dependencies.cloud.clone());
        let (backend, capabilities) = (Arc::new(Backend(cloud.clone())), cloud.capabilities());
        let config = Config {
            driver: settings.driver.clone(),
            cloud_timeout: settings.cloud_timeout,
            capabilities,
            sidecars: if settings.csi_endpoint.is_some() { Sidecars::default() } else { capabilities.sidecars() },
            backend: backend.clone(),
            failover: settings.failover.clone(),
            allow_inline_volumes: settings.allow_inline_volumes,
            has_webhook: settings.webhook.is_some(),
        };
        let cache = cache::SharedCache::new(Cache::new(backend, &config));
        let (leadership, relist) =
            (Arc::new(Leadership::new(dependencies.authority.clone())), Arc::new(Relist::default()));
        let cluster = Arc::new(Cluster {
            client: dependencies.client.clone(),
            plain_client: dependencies.plain_client.clone(),
            namespace: settings.namespace.clone(),
            states: States::new(cache.clone(), leadership.clone(), relist.clone()).into(),
            events: Events::new(dependencies, telemetry.clone()),
            mistakes: Mistakes::default(),
            cache,
            leadership,
            relist,
            telemetry,
        });
        let executor = Executor::new(cloud, settings.cloud_timeout, cluster.clone(), clock).into();
        Self { settings, config, identity, clock, monitor, prober: dependencies.prober.clone(), cluster, executor }
    }

    /// Lets the monitor see this controller, and gives the status for the leader's Lease.
    fn start_monitoring(&self) -> LatestStatus {
        let sources = Sources {
            driver: self.settings.driver.clone(),
            cache: self.cluster.cache.clone(),
            cloud: self.executor.cloud.clone(),
            telemetry: self.cluster.telemetry.clone(),
            leadership: self.cluster.leadership.clone(),
            clock: self.clock,
        };
        self.monitor.observe(sources.clone());
        leader_status::start(
            sources,
            leader_status::of(&self.settings, &self.config, &*self.executor.cloud, self.monitor.backend()),
        )
    }

    fn election(&self, dependencies: &Dependencies, status: Option<LatestStatus>) -> Option<Election> {
        Election::new(dependencies, &self.settings, self.config.sidecars, self.cluster.relist.clone(), status)
    }

    /// An async function is compiled into each crate that awaits it, with all that it calls. Behind a box, it is compiled once.
    #[inline(never)]
    fn run_boxed<'a>(
        self,
        mut election: Option<Election>,
        shutdown: BoxFuture<'a, ()>,
    ) -> BoxFuture<'a, Result<(), Error>> {
        Box::pin(async move {
            let (cluster, executor) = (&self.cluster, &self.executor);
            let _reconciler = Reconciler::start(cluster.clone(), executor.clone(), self.config.clone(), self.clock);
            let result = tokio::select! {
                biased;
                error = csi::serve(&self.settings, cluster.clone(), executor.clone()) => Err(error.into()),
                end = self.work(election.as_mut()) => end,
                () = shutdown => Ok(()),
            };
            cluster.leadership.authority.revoke();
            if let Some(election) = &mut election {
                election.resign().await;
            }
            result
        })
    }

    /// Fills the caches, wins the election, and leads.
    async fn work(&self, mut election: Option<&mut Election>) -> Result<(), Error> {
        let (cluster, executor, interval) = (&self.cluster, &self.executor, self.settings.audit_interval);
        let Cluster { states, leadership, .. } = &**cluster;
        preflight::await_crds(&cluster.client).await;
        let mut tasks = JoinSet::new();
        // The first lists can hang in an outage too.
        tasks.spawn(resync::run(cluster.clone(), self.config.capabilities.roles));
        // A standby keeps its caches filled, so that it can work the moment that it leads.
        watch::start(cluster, &self.config, &self.identity, &mut tasks).await;
        let _webhook = webhook::start(cluster, self.settings.webhook, self.clock);
        if self.config.capabilities.roles {
            tasks.spawn(heartbeats::monitor(cluster.clone()));
            if let Some(prober) = &self.prober {
                tasks.spawn(probes::probe_nodes(cluster.clone(), prober.clone()));
            }
        }
        self.monitor.set_ready();

        if let Some(election) = &mut election {
            election.win(&leadership.authority, |stage| leadership.set_handing_back(stage.is_some())).await;
        }
        info!("leading");
        if election.is_none() {
            leadership.set_started(true);
            states.enqueue_all();
        }
        tasks.spawn(Audit::new(cluster.clone(), executor.clone()).run(interval));
        tasks
            .spawn(LateDisks { cluster: cluster.clone(), executor: executor.clone(), clock: self.clock }.run(interval));
        tasks.spawn(protection::run(cluster.clone(), self.clock));
        if self.config.capabilities.roles {
            tasks.spawn(startup_taint::remove_from_ready_nodes(cluster.clone()));
            tasks.spawn(probes::review_protected_nodes(cluster.clone()));
            tasks.spawn(vm_sizes::write_limits(cluster.clone(), executor.clone()));
        }
        let lead = async {
            match election {
                Some(election) => leader::lead(states, leadership, election).await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            biased;
            end = lead => end.map_err(Error::LostLeadership),
            () = leadership.asked_to_step_down() => Err(Error::LostLeadership(LeadershipError::OwnNodeFenced)),
            _ = tasks.join_next() => Err(Error::TaskEnded),
        }
    }
}

/// What the planner and the cache may ask of a back end, none of which makes a call.
struct Backend(Arc<dyn Cloud>);

impl BackendRules for Backend {
    fn resolve_volume(&self, request: &VolumeRequest) -> Result<VolumeSpec, CloudError> {
        self.0.resolve_volume(request)
    }

    fn sharing_obstacle(&self, attributes: &Attributes) -> Option<String> {
        self.0.sharing_obstacle(attributes)
    }
}

impl IdParser for Backend {
    fn disk_id(&self, handle: &str) -> Result<DiskId, CloudError> {
        self.0.disk_id(handle)
    }

    fn vm_id(&self, provider_id: &str) -> Result<VmId, CloudError> {
        self.0.vm_id(provider_id)
    }
}
