//! What the rules of one node's failover read, and the plan that they add to.

use std::{
    ops::{Deref, DerefMut},
    time::Duration,
};

use diskmoor_api::{Fence, keys};
use diskmoor_types::NodeName;
use k8s_openapi::api::core::v1::Taint;

use crate::{
    config::Config,
    objects::{AzAttachment, Kind, Pod},
    ops::PowerReading,
    plan::{Edit, Event, Write},
    planner::{builder::PlanBuilder, disk::rules::DiskFacts, now::Now},
    view::{
        DiskObjects, NodeObjects, NodeView, Reachability, Round,
        options::{self, FailoverMode},
    },
};

/// How often to look at a failover that waits for other nodes.
pub(super) const POLL: Duration = Duration::from_secs(1);
/// How often to look at a failover that waits for an operator or for Kubernetes. That can take reads from the API server.
pub(super) const SLOW_POLL: Duration = Duration::from_secs(10);
/// A fence that takes longer than this is reported even if nothing has failed, and other nodes stop waiting for it.
pub(super) const FENCE_OVERDUE: Duration = Duration::from_secs(20);

/// One node, and the single-node disks that a failover of it concerns.
pub(super) struct FailoverContext<'a> {
    pub(super) name: &'a NodeName,
    pub(super) objects: &'a NodeObjects,
    pub(super) power: Option<&'a PowerReading>,
    pub(super) round: &'a Round,
    pub(super) config: &'a Config,
    pub(super) now: Now,
    pub(super) disks: Vec<AffectedDisk<'a>>,
    /// The node is sending heartbeats.
    pub(super) alive: bool,
    /// The node is known to have stopped sending heartbeats. While the controller is not current, a node is neither alive nor
    /// silent.
    pub(super) silent: bool,
}

/// A single-node disk that is on the node, or that one of the node's pods uses.
#[derive(Clone)]
pub(super) struct AffectedDisk<'a> {
    pub(super) objects: &'a DiskObjects,
    /// The disk's record on the node.
    pub(super) record: Option<&'a AzAttachment>,
    /// The disk's claim as `namespace/name`, or the disk's id if it has no claim.
    pub(super) name: String,
    /// The node requires the disk.
    pub(super) required: bool,
    /// A pod names the disk itself. Such pods are not known, so the disk cannot be shown to be free of them.
    pub(super) inline: bool,
    pub(super) mode: FailoverMode,
}

impl<'a> AffectedDisk<'a> {
    pub(super) fn fence(&self) -> Option<&'a Fence> {
        self.record?.status.fence.as_ref()
    }

    pub(super) fn is_used_by(&self, pod: &Pod) -> bool {
        self.objects.is_used_by(pod)
    }

    /// Whether the disk's fence is confirmed.
    pub(super) fn is_confirmed(&self) -> bool {
        self.record.is_some_and(AzAttachment::is_fenced_off)
    }
}

impl<'a> FailoverContext<'a> {
    pub(super) fn new(NodeView { objects, power, round }: &'a NodeView, config: &'a Config, now: Now) -> Self {
        let (name, liveness) = (&objects.name, &objects.liveness);
        let disks = objects.disks.iter().filter(|disk| !disk.is_multi_node()).map(|disk| AffectedDisk {
            objects: disk,
            record: disk.record_on(name),
            name: disk.name(),
            required: disk.is_required_on(name),
            inline: disk.volume_attachments_on(name).any(|attachment| attachment.inline.is_some()),
            mode: options::failover_mode(disk).unwrap_or(FailoverMode::Off),
        });
        let suspect_after = config.failover.suspect_after();
        let disks = Vec::from_iter(disks);
        // A fast failover begins before the last heartbeat is old. A new one ends the count of unanswered probes.
        let is_lost = matches!(liveness.reachability, Reachability::Unanswered(_))
            && disks.iter().any(|disk| disk.mode == FailoverMode::Fast);
        let alive = liveness.heard_ago.is_some_and(|ago| ago < suspect_after) && !is_lost;
        let silent = !alive && liveness.silence.is_none_or(|silence| silence >= suspect_after);
        Self { name, objects, power: power.as_ref(), round, config, now, disks, alive, silent }
    }

    /// The disks that have a fence, each with its record and that fence.
    pub(super) fn fenced(&self) -> impl Iterator<Item = (&AffectedDisk<'a>, &'a AzAttachment, &'a Fence)> {
        self.disks.iter().filter_map(|disk| Some((disk, disk.record?, disk.fence()?)))
    }

    /// Whether a fence has been begun for this pod, which is then to be deleted.
    pub(super) fn is_failing_over(&self, pod: &Pod) -> bool {
        self.fenced().any(|(_, _, fence)| fence.pods.iter().any(|uid| *uid == pod.meta.uid))
    }

    pub(super) fn pods_using(&self, disks: &[&AffectedDisk<'a>]) -> Vec<&'a Pod> {
        let pods = self.objects.pods.iter().map(AsRef::as_ref);
        pods.filter(|pod| disks.iter().any(|disk| disk.is_used_by(pod))).collect()
    }

    pub(super) fn disks_of(&self, pod: &Pod) -> impl Iterator<Item = &AffectedDisk<'a>> {
        self.disks.iter().filter(|disk| disk.is_used_by(pod))
    }

    /// The read-only rules of one of the node's disks, to learn what that disk's planner would decide.
    pub(super) fn facts_of(&self, disk: &'a DiskObjects) -> DiskFacts<'a> {
        DiskFacts::of_objects(disk, self.config, self.now)
    }

    pub(super) fn is_own_node(&self) -> bool {
        self.config.failover.own_node.as_deref() == Some(self.name)
    }

    /// Adds a warning on the Node and on each of `pods`.
    pub(super) fn warn(&self, out: &mut FailoverPlan<'_>, pods: &[&Pod], reason: &'static str, message: &str) {
        out.emit_on_node(self.name, Event::warning(reason, message));
        for pod in pods {
            out.emit(Kind::Pod, &pod.meta, Event::warning(reason, message));
        }
    }

    /// Taints the Node if it exists and lacks the taint, and says whether it did. A drill adds a taint of its own too.
    pub(super) fn add_taint(&self, out: &mut FailoverPlan<'_>, is_drill: bool) -> bool {
        let Some(node) = self.objects.node.as_ref().filter(|node| !node.scheduling.is_fenced()) else { return false };
        let taint = |key: &str| {
            let value = Some(self.config.driver.clone());
            Taint { key: key.into(), value, effect: "NoSchedule".into(), time_added: None }
        };
        let mut taints = node.scheduling.taints.clone();
        taints.push(taint(keys::FENCED_TAINT));
        taints.extend((is_drill && !node.scheduling.is_drilled()).then(|| taint(keys::DRILL)));
        let message = "It takes no new pods until it is back and has unmounted the disks that were fenced.";
        out.write(Write::edit(&node.meta, Edit::NodeTaints(taints)).with_event(Event::warning("NodeTainted", message)));
        true
    }
}

/// A [`PlanBuilder`] for one node.
pub(super) struct FailoverPlan<'a> {
    pub(super) builder: PlanBuilder<'a>,
    /// A rule has already seen to the next reading of the VM's power state.
    pub(super) polls_power: bool,
}

impl<'a> FailoverPlan<'a> {
    pub(super) fn new(builder: PlanBuilder<'a>) -> Self {
        Self { builder, polls_power: false }
    }
}

impl<'a> Deref for FailoverPlan<'a> {
    type Target = PlanBuilder<'a>;

    fn deref(&self) -> &Self::Target {
        &self.builder
    }
}

impl DerefMut for FailoverPlan<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.builder
    }
}
