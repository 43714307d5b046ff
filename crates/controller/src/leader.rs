//! Leadership, by holding a Lease of our own and those of the upstream components whose jobs we do.
//!
//! Every write is a compare-and-swap, and expiry is judged by our own monotonic clock from the moment that we saw
//! a Lease change, so clocks need not agree. The leader's authority ends a third of the duration before anyone
//! else may take over. It begins again if every Lease is still ours when the API server next answers, since nobody
//! else can then have led.

mod sidecars;

use std::{sync::Arc, time::Duration};

use diskmoor_cloud::Authority;
use diskmoor_core::{handback::Stage, names, report};
use futures::future::join_all;
use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta},
};
use kube::{Api, Client, ResourceExt, api::PostParams};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tracing::{info, warn};

use self::sidecars::Sidecars;
use crate::{
    Clock,
    context::{ApiError, Context},
    handback::Pause,
    resync::Resync,
    telemetry::report::Latest,
};

/// How often a standby looks. It bounds the gap after a handover.
const STANDBY_POLL: Duration = Duration::from_millis(400);
const RESIGN_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) fn identity() -> String {
    let host = std::env::var("HOSTNAME").unwrap_or_else(|_| "diskmoor".into());
    format!("{}_{}", &host[..host.floor_char_boundary(63)], uuid::Uuid::new_v4())
}

pub(crate) struct Election {
    terms: Terms,
    /// Always taken in this order, so that two candidates cannot each hold some and wait for the rest.
    seats: Vec<Seat>,
    sidecars: Sidecars,
}

struct Terms {
    clock: Clock,
    resync: Arc<Resync>,
    identity: String,
    duration: Duration,
    /// This process runs no pass, as a candidate or in a pause.
    idle: bool,
}

struct Seat {
    api: Api<Lease>,
    name: String,
    /// The controller leads without it where RBAC does not allow it.
    optional: bool,
    pause: Pause,
    /// The Lease as last seen, and when it was first seen so.
    seen: Option<(Lease, Instant)>,
    /// When our last successful write of it was sent.
    renewed: Option<Instant>,
    /// Our own Lease carries it.
    report: Option<Latest>,
}

impl Election {
    /// `None` if the settings ask for no election.
    pub(crate) fn new(context: &Context, client: &Client, report: Option<Latest>) -> Option<Self> {
        let (settings, election) = (&context.settings, context.settings.election.as_ref()?);
        let seat = |name| Seat::new(Api::namespaced(client.clone(), &election.namespace), name);
        let mut seats = Vec::from_iter(names::leases(&settings.driver, context.policy.jobs).into_iter().map(seat));
        seats.first_mut()?.report = report;
        let of_records = names::records_lease(&settings.driver, &settings.namespace);
        let of_records = Seat::new(Api::namespaced(client.clone(), names::RECORDS_LEASE_NAMESPACE), of_records);
        seats.insert(1, Seat { optional: true, ..of_records });
        let watched = settings.csi_endpoint.iter().flat_map(|_| sidecars::leases(&settings.driver));
        let terms = Terms {
            clock: context.clock,
            resync: context.resync.clone(),
            identity: context.identity.clone(),
            duration: election.lease_duration,
            idle: true,
        };
        Some(Self { terms, seats, sidecars: Sidecars::new(watched.map(seat).collect()) })
    }

    /// As our own Lease last showed it.
    pub(crate) fn stage(&self) -> Option<Stage> {
        Stage::of(&self.seats.first()?.seen.as_ref()?.0)
    }

    /// While idle, a renewal confirms a pause that has been asked for.
    pub(crate) fn set_idle(&mut self, idle: bool) {
        self.terms.idle = idle;
    }

    /// Returns once every Lease is ours and `authority` has begun. `seen` is told of the handback meanwhile.
    pub(crate) async fn win(&mut self, authority: &Authority, seen: impl Fn(Option<Stage>)) {
        let mut reported = String::new();
        loop {
            let obstacle = self.campaign().await.err();
            seen(self.stage());
            if let Some(end) = self.term_end().filter(|end| obstacle.is_none() && *end > Instant::now()) {
                return authority.extend(end);
            }
            if let Some(obstacle) = obstacle.filter(|obstacle| *obstacle != reported) {
                info!("standing by: {obstacle}");
                reported = obstacle;
            }
            let ends = self.seats.iter().filter_map(|seat| Some(seat.rival(&self.terms)?.1));
            sleep(ends.fold(STANDBY_POLL, Duration::min)).await;
        }
    }

    async fn campaign(&mut self) -> Result<(), String> {
        // All are read each time, so that they run out together when their holder dies.
        let reads = join_all(self.seats.iter_mut().map(|seat| seat.read(&self.terms)));
        let (reads, sidecars) = tokio::join!(biased; reads, self.sidecars.read(&self.terms));
        if self.stage() == Some(Stage::Released) {
            if self.seats.iter().any(|seat| seat.holder() == Some(&self.terms.identity)) {
                self.resign().await;
            }
            return Err("the volumes have been handed back; `diskmoor handback --undo` takes them over again".into());
        }
        sidecars?;
        let (terms, mut forbidden) = (&self.terms, None);
        self.sidecars.check(terms)?;
        for (index, (seat, read)) in self.seats.iter_mut().zip(reads).enumerate() {
            if let Some((rival, _)) = seat.rival(terms).filter(|_| read.is_ok()) {
                return Err(format!("Lease {} is held by {rival}", seat.name));
            }
            let due = seat.renewed.is_none_or(|renewed| renewed.elapsed() >= terms.renew_period());
            let (verb, result) = if read.is_ok() && due { ("taken", seat.write(terms).await) } else { ("read", read) };
            match result {
                Err(error) if seat.optional && error.has_code(403) => forbidden = Some((index, error)),
                result => result.map_err(|error| format!("Lease {} cannot be {verb}: {error}", seat.name))?,
            }
        }
        if let Some((index, error)) = forbidden {
            let lease = self.seats.remove(index).name;
            warn!(lease, %error, "leading without this Lease, so a controller with another --leader-election-namespace could lead too; grant it in RBAC");
        }
        Ok(())
    }

    /// Keeps the Leases and `authority` alive until the handback's stage changes, or `authority` runs out. The error
    /// says why they are lost for good.
    pub(crate) async fn hold(&mut self, authority: &Authority) -> Result<(), String> {
        let stage = self.stage();
        while self.stage() == stage {
            let end = self.term_end().unwrap_or_else(Instant::now);
            let terms = &self.terms;
            let renewal = async {
                sleep(terms.renew_period()).await;
                let renewals = join_all(self.seats.iter_mut().map(|seat| seat.renew(terms)));
                tokio::join!(biased; renewals, self.sidecars.read(terms)).0
            };
            let Ok(results) = timeout_at(end, renewal).await else { break };
            results.into_iter().collect::<Result<(), _>>()?;
            self.sidecars.check(terms)?;
            self.term_end().inspect(|end| authority.extend(*end));
            if !authority.is_held() {
                break;
            }
        }
        Ok(())
    }

    /// After `authority` has run out, waits for the API server and begins it again. To exit instead would leave the
    /// work to a restart that the kubelet may put off for minutes.
    pub(crate) async fn regain(&mut self, authority: &Authority) -> Result<(), String> {
        warn!("the Leases could not be renewed in time, so nothing is sent until they are; check the API server");
        loop {
            if let Some(end) = self.renew_in_order().await?.filter(|end| *end > Instant::now()) {
                info!("the Leases are still ours, so work goes on");
                authority.resume(end);
                return authority.check().map_err(|_| "it has been told to stop".into());
            }
            sleep(STANDBY_POLL).await;
        }
    }

    /// Gives the new term's end, or `None` if that has to be tried again.
    async fn renew_in_order(&mut self) -> Result<Option<Instant>, String> {
        let terms = &self.terms;
        let reads = join_all(self.seats.iter_mut().map(|seat| seat.read(terms)));
        let (reads, sidecars) = tokio::join!(biased; reads, self.sidecars.read(terms));
        self.seats.iter().try_for_each(|seat| seat.check_holder(terms))?;
        // An API server that is starting refuses even what RBAC allows.
        if sidecars.is_err() || reads.iter().any(Result::is_err) {
            return Ok(None);
        }
        self.sidecars.check(terms)?;
        for seat in &mut self.seats {
            match seat.write(terms).await {
                Ok(()) => {}
                Err(error) if error.is_outage() || error.has_code(409) || error.has_code(404) => return Ok(None),
                Err(error) => return Err(format!("Lease {} could not be renewed: {error}", seat.name)),
            }
        }
        Ok(self.term_end())
    }

    /// Frees the Leases that are ours. The caller has stopped acting.
    pub(crate) async fn resign(&mut self) {
        let terms = &self.terms;
        let release = async {
            for seat in self.seats.iter_mut().rev() {
                if let Err(error) = seat.release(terms).await {
                    warn!(lease = seat.name, %error, "cannot release the Lease, so it has to run out");
                }
            }
        };
        let _ = timeout(RESIGN_TIMEOUT, release).await;
    }

    fn term_end(&self) -> Option<Instant> {
        let oldest = self.seats.iter().map(|seat| seat.renewed).min()??;
        Some(oldest + self.terms.duration * 2 / 3)
    }
}

impl Terms {
    fn renew_period(&self) -> Duration {
        self.duration * 2 / 15
    }

    async fn call<T>(&self, request: impl Future<Output = kube::Result<T>>) -> Result<T, ApiError> {
        Ok(timeout(self.duration / 3, request).await.map_err(|_| ApiError::Timeout)??)
    }
}

impl Seat {
    fn new(api: Api<Lease>, name: String) -> Self {
        Self { api, name, optional: false, pause: Pause::default(), seen: None, renewed: None, report: None }
    }

    fn check_holder(&self, terms: &Terms) -> Result<(), String> {
        match self.holder() {
            Some(holder) if holder == terms.identity => Ok(()),
            other => Err(format!("Lease {} went to {}", self.name, other.unwrap_or("nobody"))),
        }
    }

    fn holder(&self) -> Option<&str> {
        self.seen.as_ref()?.0.spec.as_ref()?.holder_identity.as_deref().filter(|holder| !holder.is_empty())
    }

    /// Someone else whose term has not run out, and what is left of it.
    fn rival(&self, terms: &Terms) -> Option<(&str, Duration)> {
        let (lease, since) = self.seen.as_ref()?;
        let seconds = lease.spec.as_ref()?.lease_duration_seconds.and_then(|seconds| u64::try_from(seconds).ok());
        let left = seconds.map_or(terms.duration, Duration::from_secs).saturating_sub(since.elapsed());
        Some((self.holder().filter(|holder| *holder != terms.identity && !left.is_zero())?, left))
    }

    async fn read(&mut self, terms: &Terms) -> Result<(), ApiError> {
        let lease = terms.call(self.api.get_opt(&self.name)).await?;
        // A Lease is written every few seconds, so any restore of etcd takes it back.
        let version = |lease: &Lease| lease.metadata.resource_version.as_ref()?.parse::<u64>().ok();
        let known = self.seen.as_ref().and_then(|(seen, _)| version(seen));
        if lease.as_ref().and_then(version).is_some_and(|found| Some(found) < known) {
            terms.resync.note_restore();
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
        if self.holder() != Some(&terms.identity) {
            self.renewed = None;
        }
        Ok(())
    }

    /// A report that the API server refuses, by an admission policy or for the annotations' size, is left out.
    async fn write(&mut self, terms: &Terms) -> Result<(), ApiError> {
        let report = self.report.as_ref().map(|latest| latest.borrow().clone());
        match self.store(terms, report).await {
            Err(error) if self.report.is_some() && [400, 403, 413, 422].iter().any(|code| error.has_code(*code)) => {
                self.store(terms, None).await
            }
            result => result,
        }
    }

    async fn store(&mut self, terms: &Terms, report: Option<String>) -> Result<(), ApiError> {
        let (sent, now) = (Instant::now(), Some(MicroTime(terms.clock.now())));
        let mut lease = self.seen.as_ref().map(|(lease, _)| lease.clone()).unwrap_or_default();
        lease.metadata.name = Some(self.name.clone());
        if terms.idle {
            self.pause.answer(&mut lease, terms.duration);
        }
        lease.annotations_mut().remove(report::ANNOTATION);
        lease.annotations_mut().extend(report.map(|report| (report::ANNOTATION.into(), report)));
        let spec = lease.spec.get_or_insert_with(LeaseSpec::default);
        if self.holder() != Some(&terms.identity) {
            spec.holder_identity = Some(terms.identity.clone());
            spec.acquire_time.clone_from(&now);
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        spec.renew_time = now;
        spec.lease_duration_seconds = Some(terms.duration.as_secs_f64().ceil() as i32);
        let stored = match lease.metadata.resource_version {
            Some(_) => terms.call(self.api.replace(&self.name, &PostParams::default(), &lease)).await?,
            None => terms.call(self.api.create(&PostParams::default(), &lease)).await?,
        };
        self.seen = Some((stored, Instant::now()));
        self.renewed = Some(sent);
        Ok(())
    }

    /// Fails only if the Lease is someone else's. A renewal that merely failed is tried again.
    async fn renew(&mut self, terms: &Terms) -> Result<(), String> {
        let Err(mut error) = self.write(terms).await else { return Ok(()) };
        if (error.has_code(409) || error.has_code(404)) && self.read(terms).await.is_ok() {
            self.check_holder(terms)?;
            // Someone has edited it, as a handback does. That must not cost a renewal.
            let Err(again) = self.write(terms).await else { return Ok(()) };
            error = again;
        }
        warn!(lease = self.name, %error, "cannot renew the Lease");
        Ok(())
    }

    async fn release(&mut self, terms: &Terms) -> Result<(), ApiError> {
        // A renewal that was cut short may have landed.
        self.read(terms).await?;
        if let Some((lease, _)) = self.seen.as_ref().filter(|_| self.holder() == Some(&terms.identity)) {
            let spec = lease.spec.clone().map(|spec| LeaseSpec {
                holder_identity: None,
                lease_duration_seconds: Some(1),
                ..spec
            });
            let lease = Lease { metadata: lease.metadata.clone(), spec };
            terms.call(self.api.replace(&self.name, &PostParams::default(), &lease)).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use diskmoor_api::keys;
    use diskmoor_core::capabilities::Jobs;

    use super::*;

    #[test]
    fn the_leases_are_our_own_and_those_of_the_jobs_that_we_do() {
        let all = Jobs { attacher: true, provisioner: true, resizer: true, snapshotter: true };
        let upstream = [
            "external-attacher-leader-disk-csi-azure-com",
            "disk-csi-azure-com",
            "external-resizer-disk-csi-azure-com",
            "external-snapshotter-leader-disk-csi-azure-com",
            "csi-azuredisk-controller",
        ];
        assert_eq!(names::leases(keys::AZURE_DRIVER, all)[1..], upstream);
        let resizer = Jobs { resizer: true, ..Jobs::default() };
        assert_eq!(names::leases("a.b", resizer), ["diskmoor-a-b", "external-resizer-a-b"]);
        assert_eq!(names::leases("a.b", Jobs::default()), ["diskmoor-a-b"]);
    }
}
