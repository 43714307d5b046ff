//! Follows a drill from its request until the old node takes pods again.

use std::time::Duration;

use anyhow::bail;
use diskmoor_api::{AzVolume, Failover, keys};
use diskmoor_core::objects;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Event, Node, Pod};
use tokio::time::sleep;

use super::plan::Plan;
use crate::{
    cluster::{Cluster, Failure, Query},
    failovers::{self, Stage},
    page::{self, clean},
};

const POLL: Duration = Duration::from_millis(250);
/// How long after a request has lapsed a failover that began just in time may take to show.
const LEEWAY: SignedDuration = SignedDuration::from_secs(5);

pub(super) struct Progress<'a> {
    plan: &'a Plan,
    /// When the request lapses.
    until: Timestamp,
    /// Each stage is printed as it is reached.
    prints: bool,
    pub(super) stages: Vec<Stage>,
}

impl<'a> Progress<'a> {
    pub(super) fn new(plan: &'a Plan, until: Timestamp, prints: bool) -> Self {
        Self { plan, until, prints, stages: Vec::new() }
    }

    pub(super) async fn follow(&mut self, cluster: &Cluster) -> anyhow::Result<()> {
        let failover = loop {
            let failovers = self.failovers(cluster).await?;
            let of_disks =
                Vec::from_iter(failovers.iter().map(|it| it.as_ref().map(failovers::stages).unwrap_or_default()));
            // The pod has reached a stage when the last of its disks has.
            for index in self.stages.len()..of_disks.iter().map(Vec::len).min().unwrap_or_default() {
                let last = of_disks.iter().map(|stages| &stages[index]).max_by_key(|stage| stage.time);
                last.into_iter().for_each(|stage| self.reach(stage.clone()));
            }
            match Vec::from_iter(failovers.into_iter().flatten()) {
                begun if begun.is_empty() => self.check_pending(cluster).await?,
                begun if begun.len() < self.plan.disks.len() || begun.iter().any(|it| it.usable_at.is_none()) => {}
                mut ended => break ended.swap_remove(0),
            }
            sleep(POLL).await;
        };
        let (began, to_node) = (failover.began_at().0, failover.to_node.unwrap_or_default());
        while !self.is_ready_on(cluster, &to_node).await? {
            sleep(POLL).await;
        }
        self.reach(Stage::new(
            "Ready",
            cluster.now().await?,
            began,
            format!("The successor is Ready on node {to_node}."),
        ));
        let node = &self.plan.pod.node;
        let is_fenced =
            |node: Node| node.spec.and_then(|it| it.taints).iter().flatten().any(|it| it.key == keys::FENCED_TAINT);
        while cluster.get(None, node).await?.is_some_and(is_fenced) {
            sleep(POLL).await;
        }
        self.reach(Stage::new(
            "Readmitted",
            cluster.now().await?,
            began,
            format!("Node {node} has cleaned up, and takes pods again."),
        ));
        Ok(())
    }

    fn reach(&mut self, stage: Stage) {
        if self.prints {
            // A reader that has gone does not stop the drill.
            let _ = page::print(&format!("{:>8}  {:10}  {}\n", stage.elapsed(), stage.name, clean(&stage.message)));
        }
        self.stages.push(stage);
    }

    /// For each disk, the failover that has fenced its record.
    async fn failovers(&self, cluster: &Cluster) -> Result<Vec<Option<Failover>>, Failure> {
        let reads = self.plan.disks.iter().map(async |disk| {
            let volume = cluster.get::<AzVolume>(Some(&self.plan.namespace), &disk.volume).await?;
            let mut failovers = volume.and_then(|volume| volume.status).into_iter().flat_map(|status| status.failovers);
            Ok(failovers.find(|failover| disk.record.uid == failover.uid))
        });
        futures::future::try_join_all(reads).await
    }

    /// Passes while the controller may still begin.
    async fn check_pending(&self, cluster: &Cluster) -> anyhow::Result<()> {
        let query =
            Query::within(&self.plan.pod.profile.namespace).field("involvedObject.uid", &self.plan.pod.meta.uid);
        let events = cluster.optional(cluster.list::<Event>(query.field("reason", "DrillRefused")).await)?;
        let asked_at = self.until - super::TIME_TO_BEGIN - SignedDuration::from_secs(1);
        let is_recent = |event: &Event| event.last_timestamp.as_ref().is_some_and(|time| time.0 >= asked_at);
        if let Some(refusal) = events.into_iter().flatten().filter(is_recent).find_map(|event| event.message) {
            bail!("the controller has refused it. {}", clean(&refusal));
        }
        if cluster.now().await? > self.until + LEEWAY {
            bail!("the controller has not begun it, as happens while nodes are silent; run `diskmoor status`");
        }
        Ok(())
    }

    /// Whether a pod on the node is Ready with the old pod's claims.
    async fn is_ready_on(&self, cluster: &Cluster, node: &str) -> Result<bool, Failure> {
        let old = &self.plan.pod;
        let successor = |pod: Pod| {
            let conditions = pod.status.as_ref()?.conditions.as_ref()?;
            conditions.iter().find(|it| it.type_ == "Ready" && it.status == "True")?;
            objects::Pod::trim(pod)
                .filter(|pod| pod.claims.iter().any(|claim| old.claims.contains(claim)) && pod.owner == old.owner)
        };
        Ok(!cluster
            .gather(Query::within(&old.profile.namespace).field("spec.nodeName", node), successor)
            .await?
            .is_empty())
    }
}
