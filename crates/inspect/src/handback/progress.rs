//! Takes a handback through its stages.
//!
//! The objects are judged twice. While the controller works, that only tells when a pause is worth asking for. The
//! judgement that counts is made in the pause, when nothing can begin and the upstream driver is still kept out.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use diskmoor_api::keys::AZURE_DRIVER;
use diskmoor_core::{names::V2_LEASE, objects::HandbackStage};
use jiff::Timestamp;
use k8s_openapi::api::{
    coordination::v1::{Lease, LeaseSpec},
    core::v1::Pod,
};
use kube::{
    Api,
    api::{Patch, PatchParams, PostParams},
};
use serde_json::json;

use super::{
    cluster_state::ClusterState,
    plan::{Action, Plan},
    write,
};
use crate::{
    cluster::{Cluster, Failure, Query},
    doctor::workload::is_upstream_controller_from_before,
    leaders::{Leader, live_holder},
    page::{clean, count},
};

const POLL: Duration = Duration::from_millis(300);
const NO_LEADER: &str = "No controller is running, and only it can call the cloud. Start it.";

pub(super) struct Handback<'a> {
    pub(super) cluster: &'a Cluster,
    pub(super) driver: &'a str,
    /// The namespace of the records.
    pub(super) records: &'a str,
    pub(super) leader: &'a Leader,
}

pub(super) enum End {
    Released,
    /// The handback has stopped, and these stood in the way.
    Stopped(Vec<String>),
}

enum Round {
    /// Something was written, so the next round is due at once.
    Moved,
    /// The handback waits, for what this says in a line and in full.
    Waiting(String, Vec<String>),
    Ended(End),
}

/// Tells a dead holder as a standby does: by our own clock, since the Lease was last renewed.
#[derive(Default)]
struct Silence(Option<(Option<LeaseSpec>, Instant)>);

impl Silence {
    fn is_vacant(&mut self, lease: &Lease) -> bool {
        self.0.take_if(|(seen, _)| *seen != lease.spec);
        let (_, since) = self.0.get_or_insert_with(|| (lease.spec.clone(), Instant::now()));
        let holder = lease.spec.as_ref().and_then(|spec| spec.holder_identity.as_ref());
        holder.is_none_or(String::is_empty) || term(lease).is_some_and(|term| since.elapsed() > term)
    }
}

fn term(lease: &Lease) -> Option<Duration> {
    Some(Duration::from_secs(lease.spec.as_ref()?.lease_duration_seconds?.try_into().ok()?))
}

impl Handback<'_> {
    pub(super) async fn lease(&self) -> Result<Lease> {
        let lease = self.cluster.get(Some(&self.leader.namespace), &self.leader.lease).await?;
        lease
            .with_context(|| format!("Lease {} was deleted; run this again once a controller leads", self.leader.lease))
    }

    pub(super) async fn cluster_state(&self) -> Result<ClusterState> {
        Ok(ClusterState::take(self.cluster, self.driver, self.records).await?)
    }

    pub(super) async fn plan(&self) -> Result<Plan> {
        let cluster_state = ClusterState {
            v2_leader: self.v2_leader().await?,
            stale_controllers: self.stale_controllers().await?,
            ..self.cluster_state().await?
        };
        Ok(Plan::handing_back(&cluster_state, self.cluster.now().await?))
    }

    /// Upstream's driver reads a VM once, and then writes the VM's disk list from memory.
    async fn stale_controllers(&self) -> Result<Vec<String>> {
        let term = self.lease().await?.spec.and_then(|spec| spec.acquire_time).map_or(Timestamp::MAX, |time| time.0);
        let stale = |pod: Pod| {
            let name = format!("{}/{}", pod.metadata.namespace.as_deref()?, pod.metadata.name.as_deref()?);
            is_upstream_controller_from_before(&pod, self.driver, term).then_some(name)
        };
        Ok(self.cluster.gather(Query::within(&self.leader.namespace), stale).await?)
    }

    /// Our own leader holds that Lease too.
    async fn v2_leader(&self) -> Result<Option<String>> {
        if self.driver != AZURE_DRIVER {
            return Ok(None);
        }
        let holder = |lease: Lease| lease.spec?.holder_identity;
        // Before and after, since our leader can change in between.
        let before = holder(self.lease().await?);
        let Some(lease) = self.cluster.get(Some(&self.leader.namespace), V2_LEASE).await? else { return Ok(None) };
        let ours = [before, holder(self.lease().await?)];
        Ok(live_holder(&lease, self.cluster.now().await?).filter(|it| !ours.iter().flatten().any(|own| own == it)))
    }

    pub(super) async fn undo(&self, plan: &Plan, stage: Option<HandbackStage>) -> Result<()> {
        write::carry_out(self.cluster, self.records, plan).await?;
        if stage.is_some() && !self.advance(stage, None).await? {
            bail!("another handback is running; stop it, and run this again");
        }
        Ok(())
    }

    pub(super) async fn hand_back(&self, timeout: Duration) -> Result<End> {
        self.advance(None, Some(HandbackStage::Draining)).await?;
        let end = self.pursue(timeout).await;
        if !matches!(end, Ok(End::Released)) {
            // Sooner than the controller would by itself.
            for stage in [HandbackStage::Pausing, HandbackStage::Paused] {
                if self.advance(Some(stage), Some(HandbackStage::Draining)).await.is_err() {
                    break;
                }
            }
        }
        end
    }

    async fn pursue(&self, timeout: Duration) -> Result<End> {
        let (start, mut silence, mut said) = (Instant::now(), Silence::default(), String::new());
        let mut obstacles = Vec::new();
        loop {
            let began = Instant::now();
            match self.round(&mut silence).await? {
                Round::Ended(end) => return Ok(end),
                Round::Moved => obstacles.clear(),
                Round::Waiting(line, all) => {
                    if line != said {
                        eprintln!("Waiting for {}", clean(&line));
                    }
                    obstacles = if all.is_empty() { vec![format!("It was waiting for {line}")] } else { all };
                    said = line;
                    // A large cluster is listed for a third of the time at most.
                    tokio::time::sleep(POLL.max(began.elapsed() * 2)).await;
                }
            }
            if start.elapsed() > timeout {
                obstacles.insert(0, format!("The --timeout of {} has passed.", humantime::format_duration(timeout)));
                return Ok(End::Stopped(obstacles));
            }
        }
    }

    async fn round(&self, silence: &mut Silence) -> Result<Round> {
        let mut lease = self.lease().await?;
        let (stage, vacant) = (HandbackStage::of(&lease), silence.is_vacant(&lease));
        let waiting = |line: &str| Ok(Round::Waiting(line.into(), Vec::new()));
        let next = match stage.context("the handback was called off by someone else")? {
            HandbackStage::Draining => {
                let plan = self.plan().await?;
                if plan.is_refused() {
                    return Ok(Round::Ended(End::Stopped(
                        plan.with(Action::Refuse).map(|it| it.to_string()).collect(),
                    )));
                }
                if plan.obstacles().next().is_some() {
                    return Ok(held_up(&plan, live_holder(&lease, self.cluster.now().await?).is_some()));
                }
                HandbackStage::Pausing
            }
            HandbackStage::Pausing if vacant => {
                // Only on this very version: a controller that has come since must answer for itself.
                self.store(&mut lease, Some(HandbackStage::Paused)).await?;
                return Ok(Round::Moved);
            }
            HandbackStage::Pausing => return waiting("the controller to pause, or its Lease to run out."),
            HandbackStage::Paused => {
                let next = tokio::select! {
                    next = self.use_pause() => next?,
                    over = self.keep_paused(&lease) => over.map(|()| None)?,
                };
                let Some(next) = next else { return Ok(Round::Moved) };
                next
            }
            HandbackStage::Released if vacant => return Ok(Round::Ended(End::Released)),
            HandbackStage::Released => return waiting("the controller to free its Leases."),
        };
        self.advance(stage, Some(next)).await?;
        Ok(Round::Moved)
    }

    /// Gives the next stage, once there is nothing left to write.
    async fn use_pause(&self) -> Result<Option<HandbackStage>> {
        let plan = self.plan().await?;
        if plan.obstacles().next().is_some() {
            return Ok(Some(HandbackStage::Draining));
        }
        write::carry_out(self.cluster, self.records, &plan).await?;
        Ok(plan.writes().next().is_none().then_some(HandbackStage::Released))
    }

    /// Shows the controller that this command is still at work. Returns if the pause has ended all the same.
    async fn keep_paused(&self, lease: &Lease) -> Result<(), Failure> {
        let Leader { lease: name, namespace, .. } = self.leader;
        let (api, params) = (Api::<Lease>::namespaced(self.cluster.client(), namespace), PatchParams::default());
        loop {
            let heartbeat = Patch::Merge(
                json!({"metadata": {"annotations": {(HandbackStage::HEARTBEAT): Timestamp::now().to_string()}}}),
            );
            let action = format!("patch Lease {namespace}/{name}");
            if HandbackStage::of(&self.cluster.call(&action, api.patch(name, &params, &heartbeat)).await?)
                != Some(HandbackStage::Paused)
            {
                return Ok(());
            }
            tokio::time::sleep(POLL.max(term(lease).unwrap_or_default() / 4)).await;
        }
    }

    /// Says whether the stage was still `from`.
    async fn advance(&self, from: Option<HandbackStage>, to: Option<HandbackStage>) -> Result<bool> {
        loop {
            let mut lease = self.lease().await?;
            if HandbackStage::of(&lease) != from {
                return Ok(false);
            }
            if self.store(&mut lease, to).await? {
                return Ok(true);
            }
        }
    }

    /// Says whether the Lease was unchanged.
    async fn store(&self, lease: &mut Lease, stage: Option<HandbackStage>) -> Result<bool> {
        HandbackStage::store(stage, lease);
        let Leader { lease: name, namespace, .. } = self.leader;
        let (api, action) =
            (Api::namespaced(self.cluster.client(), namespace), format!("update Lease {namespace}/{name}"));
        match self.cluster.call(&action, api.replace(name, &PostParams::default(), &*lease)).await {
            Err(Failure::Refused { code: 409, .. }) => Ok(false),
            result => Ok(result.map(|_| true)?),
        }
    }
}

fn held_up(plan: &Plan, led: bool) -> Round {
    let counts = [(Action::Detach, "replica"), (Action::Wait, "operation")];
    let counts = counts.map(|(action, noun)| (plan.with(action).count(), noun));
    let parts: Vec<String> = counts.iter().filter(|(number, _)| *number > 0).map(|(n, noun)| count(*n, noun)).collect();
    let absent = (!led).then_some(NO_LEADER);
    let line = format!("{}. {}", parts.join(" and "), absent.unwrap_or_default());
    let all = absent.map(String::from).into_iter().chain(plan.obstacles().map(|step| step.to_string()));
    Round::Waiting(line.trim_end().into(), all.collect())
}
