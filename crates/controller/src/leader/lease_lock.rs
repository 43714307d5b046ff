//! Reading, taking, renewing and releasing one Lease.

use std::{sync::Arc, time::Duration};

use diskmoor_core::objects::LeaderStatus;
use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta},
};
use kube::{Api, ResourceExt, api::PostParams};
use tokio::time::{Instant, timeout};
use tracing::warn;

use super::{error::LeadershipError, pause::PauseAnswer};
use crate::{api_server::ApiError, clock::Clock, relist::Relist};

/// The shortest term of every Lease but our own, which is the one that upstream's components give theirs.
const UPSTREAM_TERM: Duration = Duration::from_secs(15);

/// The value of the annotation with the leader's status, as it now stands.
pub(crate) type LatestStatus = tokio::sync::watch::Receiver<String>;

/// What all of one candidate's Leases share.
pub(super) struct ElectionConfig {
    pub(super) clock: Clock,
    pub(super) relist: Arc<Relist>,
    pub(super) identity: String,
    /// The term of our own Lease.
    pub(super) duration: Duration,
    /// The last holder of our own Lease who let it run out. That holder has no authority once the Lease is ours.
    pub(super) predecessor: Option<String>,
    /// This process reconciles nothing, as a candidate or in a pause.
    pub(super) idle: bool,
}

/// One Lease, as this process has last seen it.
pub(super) struct LeaseLock {
    pub(super) api: Api<Lease>,
    pub(super) name: String,
    /// This is our own Lease, by which our replicas choose their leader. It is taken first.
    pub(super) is_own: bool,
    /// The controller leads without this Lease where RBAC does not allow it.
    pub(super) optional: bool,
    /// An upstream component campaigns for this Lease too. A candidate holds all such Leases or none.
    pub(super) is_upstreams: bool,
    pub(super) pause: PauseAnswer,
    /// The Lease as last seen, and when it was first seen so.
    pub(super) seen: Option<(Lease, Instant)>,
    /// When our last successful write of the Lease was sent.
    pub(super) renewed: Option<Instant>,
    /// The leader's status, if this is the Lease that carries it.
    pub(super) status: Option<LatestStatus>,
    /// The last renewal failed.
    pub(super) is_failing: bool,
}

impl ElectionConfig {
    pub(super) fn renew_period(&self) -> Duration {
        self.duration * 2 / 15
    }

    async fn call<T>(&self, request: impl Future<Output = kube::Result<T>>) -> Result<T, ApiError> {
        Ok(timeout(self.duration / 3, request).await.map_err(|_| ApiError::Timeout)??)
    }
}

impl LeaseLock {
    pub(super) fn new(api: Api<Lease>, name: String) -> Self {
        Self {
            api,
            name,
            is_own: false,
            optional: false,
            is_upstreams: false,
            pause: PauseAnswer::default(),
            seen: None,
            renewed: None,
            status: None,
            is_failing: false,
        }
    }

    fn term(&self, config: &ElectionConfig) -> Duration {
        if self.is_own { config.duration } else { config.duration.max(UPSTREAM_TERM) }
    }

    /// Until when our last write of this Lease lets us act.
    pub(super) fn authority_end(&self, config: &ElectionConfig) -> Option<Instant> {
        Some(self.renewed? + self.term(config) * 2 / 3)
    }

    /// Whether to write the Lease now. It is due a little early, so that it is written together with our own.
    pub(super) fn is_due(&self, config: &ElectionConfig) -> bool {
        let period = self.term(config) * 2 / 15 - config.renew_period() / 4;
        self.renewed.is_none_or(|renewed| renewed.elapsed() >= period)
    }

    /// The error for a Lease that cannot be read, taken or renewed, as `verb` says.
    pub(super) fn error(&self, verb: &'static str, cause: ApiError) -> LeadershipError {
        LeadershipError::Api { lease: self.name.clone(), verb, cause: cause.into() }
    }

    pub(super) fn check_holder(&self, config: &ElectionConfig) -> Result<(), LeadershipError> {
        match self.holder() {
            Some(holder) if holder == config.identity => Ok(()),
            other => Err(LeadershipError::Taken { lease: self.name.clone(), holder: other.unwrap_or("nobody").into() }),
        }
    }

    /// Passes unless the last read showed another holder whose term has not run out.
    pub(super) fn check_free(&self, config: &ElectionConfig) -> Result<(), LeadershipError> {
        let held = |(holder, _): (&str, _)| LeadershipError::Held { lease: self.name.clone(), holder: holder.into() };
        self.rival(config).map(held).map_or(Ok(()), Err)
    }

    pub(super) fn holder(&self) -> Option<&str> {
        self.seen.as_ref()?.0.spec.as_ref()?.holder_identity.as_deref().filter(|holder| !holder.is_empty())
    }

    /// Another holder whose term has not run out, and what is left of that term. The predecessor's other terms end with
    /// that of our own Lease.
    pub(super) fn rival(&self, config: &ElectionConfig) -> Option<(&str, Duration)> {
        let (lease, since) = self.seen.as_ref()?;
        let seconds = lease.spec.as_ref()?.lease_duration_seconds.and_then(|seconds| u64::try_from(seconds).ok());
        let left = seconds.map_or(self.term(config), Duration::from_secs).saturating_sub(since.elapsed());
        let holder = self.holder().filter(|holder| *holder != config.identity && !left.is_zero())?;
        (self.is_own || config.predecessor.as_deref() != Some(holder)).then_some((holder, left))
    }

    pub(super) async fn read(&mut self, config: &ElectionConfig) -> Result<(), ApiError> {
        let lease = config.call(self.api.get_opt(&self.name)).await?;
        // A Lease is written every few seconds, so any restore of etcd takes it back.
        let version = |lease: &Lease| lease.metadata.resource_version.as_ref()?.parse::<u64>().ok();
        let known = self.seen.as_ref().and_then(|(seen, _)| version(seen));
        if lease.as_ref().and_then(version).is_some_and(|found| Some(found) < known) {
            config.relist.note_restore();
        }
        match lease {
            Some(lease)
                if self
                    .seen
                    .as_ref()
                    .is_none_or(|(seen, _)| seen.metadata.resource_version != lease.metadata.resource_version) =>
            {
                self.seen = Some((lease, Instant::now()));
            }
            Some(_) => {}
            // Deleting a Lease does not stop its holder, whose term is still honoured.
            None => self.seen.iter_mut().for_each(|(seen, _)| seen.metadata = ObjectMeta::default()),
        }
        if self.holder() != Some(&config.identity) {
            self.renewed = None;
        }
        Ok(())
    }

    /// Takes or renews the Lease. A status that the API server refuses, by an admission policy or for the annotations'
    /// size, is left out.
    pub(super) async fn write(&mut self, config: &ElectionConfig) -> Result<(), ApiError> {
        let status = self.status.as_ref().map(|latest| latest.borrow().clone());
        match self.store(config, status).await {
            Err(error) if self.status.is_some() && [400, 403, 413, 422].iter().any(|code| error.has_code(*code)) => {
                self.store(config, None).await
            }
            result => result,
        }
    }

    async fn store(&mut self, config: &ElectionConfig, status: Option<String>) -> Result<(), ApiError> {
        let (sent, now) = (Instant::now(), Some(MicroTime(config.clock.now())));
        let mut lease = self.seen.as_ref().map(|(lease, _)| lease.clone()).unwrap_or_default();
        lease.metadata.name = Some(self.name.clone());
        if config.idle {
            self.pause.answer(&mut lease, config.duration);
        }
        lease.annotations_mut().remove(LeaderStatus::ANNOTATION);
        lease.annotations_mut().extend(status.map(|status| (LeaderStatus::ANNOTATION.into(), status)));
        let spec = lease.spec.get_or_insert_with(LeaseSpec::default);
        if self.holder() != Some(&config.identity) {
            spec.holder_identity = Some(config.identity.clone());
            spec.acquire_time.clone_from(&now);
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        spec.renew_time = now;
        spec.lease_duration_seconds = Some(self.term(config).as_secs_f64().ceil() as i32);
        let stored = match lease.metadata.resource_version {
            Some(_) => config.call(self.api.replace(&self.name, &PostParams::default(), &lease)).await?,
            None => config.call(self.api.create(&PostParams::default(), &lease)).await?,
        };
        self.seen = Some((stored, Instant::now()));
        (self.renewed, self.is_failing) = (Some(sent), false);
        Ok(())
    }

    /// Renews the Lease. This fails only if the Lease is someone else's: a renewal that merely failed is tried again.
    pub(super) async fn renew(&mut self, config: &ElectionConfig) -> Result<(), LeadershipError> {
        let Err(mut error) = self.write(config).await else { return Ok(()) };
        if (error.has_code(409) || error.has_code(404)) && self.read(config).await.is_ok() {
            self.check_holder(config)?;
            // Someone has edited it, as a handback does. That must not cost a renewal.
            let Err(again) = self.write(config).await else { return Ok(()) };
            error = again;
        }
        if !std::mem::replace(&mut self.is_failing, true) {
            warn!(lease = self.name, %error, "cannot renew the Lease");
        }
        Ok(())
    }

    pub(super) async fn release(&mut self, config: &ElectionConfig) -> Result<(), ApiError> {
        // A renewal that was cut short may have landed.
        self.read(config).await?;
        if self.holder() == Some(&config.identity) { self.vacate(config).await } else { Ok(()) }
    }

    /// Leaves the Lease without a holder, if it is still as it was last seen.
    pub(super) async fn vacate(&mut self, config: &ElectionConfig) -> Result<(), ApiError> {
        let Some((lease, _)) = &self.seen else { return Ok(()) };
        let spec =
            lease.spec.clone().map(|spec| LeaseSpec { holder_identity: None, lease_duration_seconds: Some(1), ..spec });
        let lease = Lease { metadata: lease.metadata.clone(), spec };
        let stored = config.call(self.api.replace(&self.name, &PostParams::default(), &lease)).await?;
        (self.seen, self.renewed) = (Some((stored, Instant::now())), None);
        Ok(())
    }
}
