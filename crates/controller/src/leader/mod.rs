//! Leadership, by holding a Lease of our own and those of the upstream components whose jobs we do.
//!
//! Every write is a compare-and-swap, and expiry is judged by our own monotonic clock from the moment that we saw
//! a Lease change, so clocks need not agree. The leader's authority ends a third of the duration before anyone
//! else may take over. It begins again if every Lease is still ours when the API server next answers, since nobody
//! else can then have led.
//!
//! Our own Lease has a short term, and the others have upstream's. Nobody of ours has authority without our own, so the
//! candidate that has taken it over takes its last holder's other Leases at once. They pass from one holder to the next
//! without being free, and upstream still has to wait out their whole term.

mod error;
mod handback;
mod lease_lock;
mod pause;
mod sidecars;
#[cfg(test)]
mod tests;

pub use self::error::LeadershipError;
pub(crate) use self::{handback::lead, lease_lock::LatestStatus};

use std::{sync::Arc, time::Duration};

use diskmoor_cloud::Authority;
use diskmoor_core::{names, objects::HandbackStage};
use diskmoor_types::Sidecars;
use futures::future::join_all;
use kube::{Api, Client};
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};
use tracing::{info, warn};

use self::{
    lease_lock::{ElectionConfig, LeaseLock},
    sidecars::SidecarLeases,
};
use crate::{
    api_server::ApiError,
    relist::Relist,
    settings::{Dependencies, Settings},
};

/// How often a standby reads the Leases. It bounds the gap after a leader has resigned.
const STANDBY_POLL: Duration = Duration::from_millis(400);
/// How long after an outage of the API server a standby leaves our own Lease to its holder, who could not renew it.
const AFTER_OUTAGE: Duration = Duration::from_secs(3);
const RESIGN_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) fn identity() -> String {
    let host = std::env::var("HOSTNAME").unwrap_or_else(|_| "diskmoor".into());
    format!("{}_{}", &host[..host.floor_char_boundary(63)], uuid::Uuid::new_v4())
}

pub(crate) struct Election {
    config: ElectionConfig,
    /// The Leases to hold. diskmoor's are taken in this order and before upstream's, so that two candidates cannot each
    /// hold some and wait for the rest.
    locks: Vec<LeaseLock>,
    sidecars: SidecarLeases,
    /// When a campaign last failed to read our own Lease.
    last_outage: Option<Instant>,
}

/// The Leases of a controller that does `jobs`, in the order in which they are taken. The first is our own.
fn locks(client: &Client, namespace: &str, driver: &str, records_namespace: &str, jobs: Sidecars) -> Vec<LeaseLock> {
    let lock = |(place, name)| {
        let mut lock = LeaseLock::new(Api::namespaced(client.clone(), namespace), name);
        (lock.is_own, lock.is_upstreams) = (place == 0, place > 0);
        lock
    };
    let mut locks = Vec::from_iter(names::leases(driver, jobs).into_iter().enumerate().map(lock));
    let of_records = names::records_lease(driver, records_namespace);
    let of_records = LeaseLock::new(Api::namespaced(client.clone(), names::RECORDS_LEASE_NAMESPACE), of_records);
    locks.insert(1, LeaseLock { optional: true, ..of_records });
    locks
}

/// Takes upstream's Leases, given the result of each one's read. They are written together, so that a slow API server does not
/// use up our own Lease's term.
async fn take_all_or_none(
    locks: &mut [LeaseLock],
    reads: impl Iterator<Item = Result<(), ApiError>>,
    config: &ElectionConfig,
) -> Result<(), LeadershipError> {
    let free = locks.iter().zip(reads).try_for_each(|(lock, read)| {
        read.map_err(|cause| lock.error("read", cause))?;
        lock.check_free(config)
    });
    if free.is_err() {
        // With some of upstream's Leases we would keep those sidecars from working, and not work ourselves.
        for lock in locks.iter_mut().filter(|lock| lock.holder() == Some(&config.identity)) {
            lock.release(config).await.map_err(|cause| lock.error("released", cause))?;
        }
        return free;
    }
    let due = locks.iter_mut().filter(|lock| lock.is_due(config));
    let writes = due.map(async |lock| lock.write(config).await.map_err(|cause| lock.error("taken", cause)));
    join_all(writes).await.into_iter().collect()
}

impl Election {
    /// A candidate, or `None` if the settings ask for no election. Our own Lease carries `status`.
    pub(crate) fn new(
        dependencies: &Dependencies,
        settings: &Settings,
        jobs: Sidecars,
        relist: Arc<Relist>,
        status: Option<LatestStatus>,
    ) -> Option<Self> {
        let (client, election) = (&dependencies.client, settings.election.as_ref()?);
        let lock = |name| LeaseLock::new(Api::namespaced(client.clone(), &election.namespace), name);
        let mut locks = locks(client, &election.namespace, &settings.driver, &settings.namespace, jobs);
        locks.first_mut()?.status = status;
        let watched = settings.csi_endpoint.iter().flat_map(|_| sidecars::leases(&settings.driver));
        let config = ElectionConfig {
            clock: dependencies.clock,
            relist,
            identity: dependencies.identity.clone(),
            duration: election.lease_duration,
            predecessor: None,
            idle: true,
        };
        let sidecars = SidecarLeases::new(watched.map(lock).collect(), &settings.driver);
        Some(Self { config, locks, sidecars, last_outage: None })
    }

    /// The handback's stage, as our own Lease last showed it.
    pub(crate) fn stage(&self) -> Option<HandbackStage> {
        HandbackStage::of(&self.locks.first()?.seen.as_ref()?.0)
    }

    /// Says whether this process reconciles nothing. While that is so, a renewal confirms a pause that has been asked
    /// for.
    pub(crate) fn set_idle(&mut self, idle: bool) {
        self.config.idle = idle;
    }

    /// Returns once every Lease is ours and `authority` has begun. `seen` is told of the handback meanwhile.
    pub(crate) async fn win(&mut self, authority: &Authority, seen: impl Fn(Option<HandbackStage>)) {
        let mut reported = String::new();
        loop {
            let obstacle = self.campaign().await.err();
            seen(self.stage());
            if let Some(end) = self.term_end().filter(|end| obstacle.is_none() && *end > Instant::now()) {
                self.sidecars.free_expired(&self.config).await;
                return authority.extend(end);
            }
            if let Some(obstacle) =
                obstacle.map(|obstacle| obstacle.to_string()).filter(|obstacle| *obstacle != reported)
            {
                info!("standing by: {obstacle}");
                reported = obstacle;
            }
            let ends = self.locks.iter().filter_map(|lock| Some(lock.rival(&self.config)?.1));
            sleep(ends.fold(STANDBY_POLL, Duration::min)).await;
        }
    }

    async fn campaign(&mut self) -> Result<(), LeadershipError> {
        // All are read each time, so that they run out together when their holder dies.
        let reads = join_all(self.locks.iter_mut().map(|lock| lock.read(&self.config)));
        let (reads, sidecars) = tokio::join!(biased; reads, self.sidecars.read(&self.config));
        if self.stage() == Some(HandbackStage::Released) {
            if self.locks.iter().any(|lock| lock.holder() == Some(&self.config.identity)) {
                self.resign().await;
            }
            return Err(LeadershipError::HandedBack);
        }
        self.judge_holder(reads.first().is_some_and(Result::is_ok))?;
        sidecars?;
        let (config, mut forbidden) = (&self.config, None);
        self.sidecars.check(config)?;
        let ours = self.locks.partition_point(|lock| !lock.is_upstreams);
        let ((ours, upstreams), mut reads) = (self.locks.split_at_mut(ours), reads.into_iter());
        for (index, (lock, read)) in ours.iter_mut().zip(&mut reads).enumerate() {
            if read.is_ok() {
                lock.check_free(config)?;
            }
            let due = lock.is_due(config);
            let (verb, result) = if read.is_ok() && due { ("taken", lock.write(config).await) } else { ("read", read) };
            match result {
                Err(error) if lock.optional && error.has_code(403) => forbidden = Some((index, error)),
                result => result.map_err(|cause| lock.error(verb, cause))?,
            }
        }
        let taken = take_all_or_none(upstreams, reads, config).await;
        if let Some((index, error)) = forbidden {
            let lease = self.locks.remove(index).name;
            warn!(lease, %error, "leading without this Lease, so a controller with another --leader-election-namespace could lead too; grant it in RBAC");
        }
        taken
    }

    /// Makes a holder who has let our own Lease run out the predecessor, unless an outage may be the cause. `was_read` says
    /// whether this campaign could read that Lease.
    fn judge_holder(&mut self, was_read: bool) -> Result<(), LeadershipError> {
        if !was_read {
            self.last_outage = Some(Instant::now());
            return Ok(());
        }
        let own = &self.locks[0];
        let has_run_out = |holder: &&str| *holder != self.config.identity && own.rival(&self.config).is_none();
        let Some(holder) = own.holder().filter(has_run_out) else { return Ok(()) };
        if self.last_outage.is_some_and(|outage| outage.elapsed() < AFTER_OUTAGE) {
            return Err(LeadershipError::Held { lease: own.name.clone(), holder: holder.into() });
        }
        self.config.predecessor = Some(holder.into());
        Ok(())
    }

    /// Keeps the Leases and `authority` alive until the handback's stage changes, or `authority` runs out. The error
    /// says why they are lost for good.
    pub(crate) async fn hold(&mut self, authority: &Authority) -> Result<(), LeadershipError> {
        let stage = self.stage();
        while self.stage() == stage {
            let end = self.term_end().unwrap_or_else(Instant::now);
            let (config, next) = (&self.config, self.next_renewal());
            let renewal = async {
                sleep_until(next).await;
                let due = self.locks.iter_mut().filter(|lock| lock.is_own || lock.is_due(config));
                let renewals = join_all(due.map(|lock| lock.renew(config)));
                let sidecars = async {
                    if self.sidecars.read(config).await.is_ok() {
                        self.sidecars.free_expired(config).await;
                    }
                };
                tokio::join!(biased; renewals, sidecars).0
            };
            let Ok(results) = timeout_at(end, renewal).await else { break };
            results.into_iter().collect::<Result<(), _>>()?;
            self.sidecars.check(config)?;
            if let Some(end) = self.term_end() {
                authority.extend(end);
            }
            if !authority.is_held() {
                break;
            }
        }
        Ok(())
    }

    /// When to renew our own Lease. A renewal that failed is soon tried again, so that authority outlasts any outage that
    /// ends in time.
    fn next_renewal(&self) -> Instant {
        let (period, now) = (self.config.renew_period(), Instant::now());
        self.locks[0].renewed.map_or(now, |renewed| renewed + period).max(now + period / 8)
    }

    /// Waits for the API server after `authority` has run out, and begins it again. To exit instead would leave the
    /// work to a restart that the kubelet may put off for minutes.
    pub(crate) async fn regain(&mut self, authority: &Authority) -> Result<(), LeadershipError> {
        warn!("the Leases could not be renewed in time, so nothing is sent until they are; check the API server");
        loop {
            if let Some(end) = self.renew_all().await?.filter(|end| *end > Instant::now()) {
                info!("the Leases are still ours, so work goes on");
                authority.resume(end);
                return authority.check().map_err(|_| LeadershipError::Stopped);
            }
            sleep(STANDBY_POLL).await;
        }
    }

    /// Renews every Lease. Gives the new term's end, or `None` if that has to be tried again.
    async fn renew_all(&mut self) -> Result<Option<Instant>, LeadershipError> {
        let config = &self.config;
        let reads = join_all(self.locks.iter_mut().map(|lock| lock.read(config)));
        let (reads, sidecars) = tokio::join!(biased; reads, self.sidecars.read(config));
        self.locks.iter().try_for_each(|lock| lock.check_holder(config))?;
        // An API server that is starting refuses even what RBAC allows.
        if sidecars.is_err() || reads.iter().any(Result::is_err) {
            return Ok(None);
        }
        self.sidecars.check(config)?;
        let writes = join_all(self.locks.iter_mut().map(|lock| lock.write(config))).await;
        for (lock, written) in self.locks.iter().zip(writes) {
            match written {
                Ok(()) => {}
                Err(error) if error.is_outage() || error.has_code(409) || error.has_code(404) => return Ok(None),
                Err(error) => return Err(lock.error("renewed", error)),
            }
        }
        Ok(self.term_end())
    }

    /// Frees the Leases that are ours. The caller has stopped acting.
    pub(crate) async fn resign(&mut self) {
        let config = &self.config;
        let release = async |lock: &mut LeaseLock| {
            if let Err(error) = lock.release(config).await {
                warn!(lease = lock.name, %error, "cannot release the Lease, so it has to run out");
            }
        };
        // Our own goes last, so that the candidate that takes it finds the others free.
        let Some((own, others)) = self.locks.split_first_mut() else { return };
        let release_all = async {
            join_all(others.iter_mut().map(release)).await;
            release(own).await;
        };
        if timeout(RESIGN_TIMEOUT, release_all).await.is_err() {
            warn!("the API server is too slow to release the Leases in {RESIGN_TIMEOUT:?}, so they have to run out");
        }
    }

    fn term_end(&self) -> Option<Instant> {
        self.locks.iter().map(|lock| lock.authority_end(&self.config)).min()?
    }
}
