//! What all of the controller's tasks share.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use dashmap::DashMap;
use diskmoor_cloud::{Authority, Cloud};
use diskmoor_core::{
    capabilities::Jobs,
    cloud::CloudError,
    order::{Blueprint, Order, Rules},
    view::{Attributes, Policy, Subject},
};
use kube::Client;
use parking_lot::RwLock;
use tokio::sync::{Notify, Semaphore};

use crate::{
    Clock, Settings, Wiring,
    cache::{Cache, Cached},
    desk::Desk,
    events::Outbox,
    failover::Beginning,
    listings::Listings,
    pass_queue::{PASSES, PassQueue},
    peers,
    publish::Calls,
    resync::Resync,
    telemetry::Telemetry,
    vm_queue::VmQueues,
    vm_reads::VmReads,
};

/// How many nodes are reconciled at once, beside the disks.
pub(crate) const NODE_PASSES: usize = 16;
/// How many cloud reads for adoptions are open at once, so that they never fill the call budget's queue.
const ADOPTION_READS: usize = 8;
/// How many calls about snapshots are open at once.
const ERRANDS: usize = 16;
const API_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) struct Context {
    pub(crate) client: Client,
    pub(crate) cloud: Arc<dyn Cloud>,
    pub(crate) authority: Authority,
    pub(crate) settings: Settings,
    pub(crate) policy: Policy,
    pub(crate) identity: String,
    pub(crate) clock: Clock,
    /// Set once the caches are filled and this process leads.
    pub(crate) started: AtomicBool,
    /// A handback has begun or is done, so there are to be no replicas and no steering.
    pub(crate) handing_back: AtomicBool,
    pub(crate) cache: RwLock<Cache>,
    /// Boxed, since the table keeps the size of the largest burst.
    pub(crate) desks: DashMap<Subject, Box<Desk>>,
    pub(crate) queue: parking_lot::Mutex<PassQueue>,
    /// Held during a disk's pass.
    pub(crate) passes: Semaphore,
    pub(crate) adoption_reads: Semaphore,
    pub(crate) listings: Listings,
    pub(crate) resync: Arc<Resync>,
    pub(crate) audit_now: Notify,
    pub(crate) errands: Semaphore,
    pub(crate) failovers: Semaphore,
    pub(crate) beginning: Beginning,
    pub(crate) peer_searches: Semaphore,
    pub(crate) hand_over: Notify,
    pub(crate) queues: VmQueues,
    pub(crate) calls: Calls,
    pub(crate) events: Outbox,
    pub(crate) reads: VmReads,
    pub(crate) telemetry: Arc<Telemetry>,
}

impl Context {
    pub(crate) fn new(Wiring { client, cloud, authority, identity, clock }: Wiring, settings: Settings) -> Arc<Self> {
        let (telemetry, cloud) = Telemetry::around(cloud);
        let policy = Policy {
            rules: Arc::new(CloudRules(cloud.clone())),
            failover: settings.failover.clone(),
            driver: settings.driver.clone(),
            cloud_timeout: settings.cloud_timeout,
            allow_inline_volumes: settings.allow_inline_volumes,
            can: cloud.capabilities(),
            jobs: if settings.csi_endpoint.is_some() { Jobs::default() } else { cloud.capabilities().jobs() },
        };
        Arc::new(Self {
            cache: RwLock::new(Cache::new(cloud.clone(), settings.driver.clone(), settings.failover.clone())),
            reads: VmReads::new(cloud.clone()),
            started: AtomicBool::new(false),
            handing_back: AtomicBool::new(false),
            desks: DashMap::new(),
            queue: parking_lot::Mutex::default(),
            passes: Semaphore::new(PASSES),
            adoption_reads: Semaphore::new(ADOPTION_READS),
            listings: Listings::default(),
            resync: Arc::default(),
            audit_now: Notify::new(),
            errands: Semaphore::new(ERRANDS),
            failovers: Semaphore::new(NODE_PASSES),
            beginning: Beginning::default(),
            peer_searches: Semaphore::new(peers::SEARCHES),
            hand_over: Notify::new(),
            queues: VmQueues::default(),
            calls: Calls::default(),
            events: Outbox::default(),
            client,
            cloud,
            authority,
            settings,
            policy,
            identity,
            clock,
            telemetry,
        })
    }

    pub(crate) fn is_leading(&self) -> bool {
        self.started.load(Ordering::SeqCst) && self.authority.is_held()
    }

    /// Whether it leads, with caches that it can plan from.
    pub(crate) fn may_plan(&self) -> bool {
        self.is_leading() && !self.resync.is_restoring()
    }

    pub(crate) fn api<K: Cached>(&self) -> kube::Api<K> {
        K::api(self.client.clone(), &self.settings.namespace)
    }

    /// Keys come from fields that users write. One that no object can have gives `None`, and so stays out of URLs.
    pub(crate) fn locate<'a, K: Cached>(&self, key: &'a str) -> Option<(kube::Api<K>, &'a str)> {
        K::locate(self.client.clone(), &self.settings.namespace, key)
    }
}

struct CloudRules(Arc<dyn Cloud>);

impl Rules for CloudRules {
    fn design(&self, order: &Order) -> Result<Blueprint, CloudError> {
        self.0.design(order)
    }

    fn sharing_obstacle(&self, attributes: &Attributes) -> Option<String> {
        self.0.sharing_obstacle(attributes)
    }
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum ApiError {
    #[error("{}", describe(.0))]
    Kube(#[from] kube::Error),
    #[error("the API server did not answer in time")]
    Timeout,
    #[error("this controller is not the leader")]
    NotLeading,
    #[error("etcd has been restored, and the caches are being filled again; no action is needed")]
    Restored,
    #[error("{name} cannot be read ({cause}); correct or delete it")]
    Unreadable { name: String, cause: String },
    #[error(
        "the API server dropped part of the status, so the CRDs are not diskmoor's; run `diskmoor crds | kubectl apply -f -`"
    )]
    Pruned,
}

impl ApiError {
    pub(crate) fn status(&self) -> Option<&kube::core::Status> {
        match self {
            Self::Kube(kube::Error::Api(status)) => Some(status),
            _ => None,
        }
    }

    /// Whether the API server is away or overloaded, rather than refusing this request.
    pub(crate) fn is_outage(&self) -> bool {
        match self {
            Self::Kube(error) => crate::client::is_outage(error),
            _ => matches!(self, Self::Timeout),
        }
    }

    pub(crate) fn has_code(&self, code: u16) -> bool {
        self.status().is_some_and(|status| status.code == code)
    }
}

fn describe(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) => status.message.clone(),
        other => other.to_string(),
    }
}

/// Puts a deadline on a call to the API server. The client has none of its own.
pub(crate) async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, ApiError> {
    Ok(tokio::time::timeout(API_TIMEOUT, request).await.map_err(|_| ApiError::Timeout)??)
}
