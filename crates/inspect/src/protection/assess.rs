//! What becomes of each pod when its node is lost, and when its zone is.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use diskmoor_api::keys;
use diskmoor_core::{
    objects::{AccessState, Pod, Sharing},
    protection::{Gap, GapReason, Outcome, PodVolumes, lose_nodes},
    view::{DiskObjects, NodeInfos, options},
};
use diskmoor_types::{DiskId, Uid};
use serde::Serialize;

use super::{
    estimate::{self, Cost, Fence},
    snapshot::{Controller, Snapshot},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(crate) enum Verdict {
    /// The pod would not survive the loss of its node.
    Unprotected,
    /// It would, but not on a node that has the replicas which it asks for.
    Degraded,
    Protected,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct PodReport {
    pub(crate) namespace: String,
    pub(crate) name: String,
    pub(crate) node: String,
    zone: String,
    pub(crate) verdict: Verdict,
    asks_for_failover: bool,
    pub(crate) node_loss: Loss,
    /// Absent for a pod on a node that `--without` names.
    pub(super) zone_loss: Option<Loss>,
    /// For a pod that lacks only diskmoor or the annotation: the same with both.
    pub(super) with_failover: Option<Losses>,
    /// How the pod's disks would be fenced, if it is failed over.
    pub(crate) fence: Option<Fence>,
    /// From the loss of the node until the pod's disks are usable on another.
    pub(crate) expected_seconds: Option<u64>,
    #[serde(flatten)]
    pub(super) cost: Cost,
    #[serde(skip)]
    owner: Option<Uid>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Losses {
    pub(super) node_loss: Loss,
    pub(super) zone_loss: Option<Loss>,
}

/// What becomes of a pod after one loss.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Loss {
    pub(crate) survives: bool,
    /// A node that could run the pod. The scheduler may choose another, unless this one has its replicas.
    pub(crate) to_node: Option<String>,
    /// That node has a replica of each of the pod's disks.
    pub(crate) warm: bool,
    /// Why the pod would not survive, or else why its replicas would not serve.
    #[serde(flatten)]
    pub(crate) finding: Option<Finding>,
}

#[derive(Clone, Serialize)]
pub(crate) struct Finding {
    pub(crate) reason: &'static str,
    pub(crate) cause: String,
    /// The one step that would change that.
    pub(crate) next: String,
}

impl Finding {
    fn new(reason: &'static str, cause: &str, next: &str) -> Self {
        Self { reason, cause: cause.into(), next: next.into() }
    }

    fn of(gap: &Gap) -> Self {
        Self::new(gap.reason.name(), &gap.cause, &gap.remedy)
    }
}

/// One way for the cluster to be: as it is, or with failover on for every disk.
struct Scenario<'a> {
    snapshot: &'a Snapshot,
    disks: &'a HashMap<DiskId, DiskObjects>,
    controller: Controller,
}

/// A report for each of the snapshot's pods, in their order, once the nodes `without` have gone.
pub(crate) fn assess(snapshot: &Snapshot, without: &BTreeSet<&str>) -> Vec<PodReport> {
    let present = Scenario { snapshot, disks: &snapshot.disks, controller: snapshot.controller };
    let mut losses = present.losses(without);
    let lacks_failover = |losses: &Losses| {
        let reason = losses.node_loss.finding.as_ref().map(|finding| finding.reason);
        snapshot.controller == Controller::NotInstalled || reason == Some(GapReason::FailoverOff.name())
    };
    let opted_in = losses.values().any(lacks_failover).then(|| opt_in(&snapshot.disks));
    let possible = opted_in.as_ref().map(|disks| Scenario { snapshot, disks, controller: Controller::Running });
    let mut possible_losses = possible.map(|scenario| scenario.losses(without)).unwrap_or_default();

    let report = |pod: &Arc<Pod>| {
        let (volumes, losses) = (present.volumes(pod), losses.remove(pod.meta.name.as_str())?);
        let with_failover = possible_losses.remove(pod.meta.name.as_str()).filter(|_| lacks_failover(&losses));
        let best = with_failover.as_ref().map_or(&losses.node_loss, |possible| &possible.node_loss);
        let estimate = best.survives.then(|| estimate::failover(snapshot, &volumes, best.warm));
        let (namespace, name) = pod.meta.name.split_once('/')?;
        Some(PodReport {
            namespace: namespace.into(),
            name: name.into(),
            node: pod.node.to_string(),
            zone: snapshot.nodes.get(&pod.node).map(|info| info.zone.clone()).unwrap_or_default(),
            verdict: match &losses.node_loss {
                Loss { survives: false, .. } => Verdict::Unprotected,
                Loss { finding: Some(_), .. } => Verdict::Degraded,
                Loss { .. } => Verdict::Protected,
            },
            asks_for_failover: volumes.asks_for_failover(),
            node_loss: losses.node_loss,
            zone_loss: losses.zone_loss,
            with_failover,
            fence: estimate.map(|(fence, _)| fence),
            expected_seconds: estimate.map(|(_, time)| time.as_secs()),
            cost: estimate::cost(snapshot, &volumes),
            owner: pod.owner.clone(),
        })
    };
    snapshot.pods.iter().filter_map(report).collect()
}

fn opt_in(disks: &HashMap<DiskId, DiskObjects>) -> HashMap<DiskId, DiskObjects> {
    let mut disks = disks.clone();
    for disk in disks.values_mut().filter(|disk| !disk.is_multi_node() && options::failover(disk) != Ok(true)) {
        disk.pvc_options.insert(keys::FAILOVER.into(), "true".into());
    }
    disks
}

impl<'a> Scenario<'a> {
    fn volumes(&self, pod: &'a Pod) -> PodVolumes<'a> {
        let disk_of = |claim: &str| self.disks.get(self.snapshot.disk_of_claim.get(claim)?);
        PodVolumes::new(pod, disk_of, |claim| self.snapshot.claims.get(claim).map_or(Sharing::OneWriter, |it| it.1))
    }

    /// By the pod's `namespace/name`.
    fn losses(&self, without: &BTreeSet<&'a str>) -> HashMap<&'a str, Losses> {
        let mut by_node = BTreeMap::<&str, Vec<&Pod>>::new();
        self.snapshot.pods.iter().for_each(|pod| by_node.entry(&pod.node).or_default().push(pod));
        let (gone, mut nodes) = self.lose(&self.snapshot.nodes, without, &by_node);
        Arc::make_mut(&mut nodes).retain(|name, _| !without.contains(name.as_str()));
        let mut all =
            HashMap::from_iter(gone.into_iter().map(|(pod, loss)| (pod, Losses { node_loss: loss, zone_loss: None })));

        let mut zones = BTreeMap::<&str, BTreeSet<&str>>::new();
        for (name, info) in self.snapshot.nodes.iter().filter(|(name, _)| !without.contains(name.as_str())) {
            zones.entry(&info.zone).or_default().insert(name);
        }
        let mut of_zones =
            HashMap::<_, _>::from_iter(zones.values().flat_map(|lost| self.lose(&nodes, lost, &by_node).0));
        for node in by_node.keys().filter(|node| !without.contains(*node)) {
            for (pod, node_loss) in self.lose(&nodes, &[*node].into(), &by_node).0 {
                all.insert(pod, Losses { node_loss, zone_loss: of_zones.remove(pod) });
            }
        }
        all
    }

    /// What becomes of the pods on the `lost` nodes, and the nodes afterwards.
    fn lose(
        &self,
        nodes: &NodeInfos,
        lost: &BTreeSet<&str>,
        by_node: &BTreeMap<&str, Vec<&'a Pod>>,
    ) -> (Vec<(&'a str, Loss)>, NodeInfos) {
        let pods =
            Vec::from_iter(lost.iter().filter_map(|node| by_node.get(node)).flatten().map(|pod| self.volumes(pod)));
        let (outcomes, after) = lose_nodes(nodes, lost, &pods, &self.snapshot.driver);
        let (for_all, for_survivors) = (self.lack_of_controller(), self.suspension(nodes, lost));
        let loss = |(volumes, outcome): (&PodVolumes<'a>, Outcome)| {
            let warm = outcome.destination.as_ref().is_ok_and(|destination| destination.is_warm);
            let fatal = (for_all.clone())
                .or_else(|| outcome.fatal_gap().map(Finding::of))
                .or_else(|| for_survivors.clone())
                .or_else(|| self.present_fault(volumes, warm));
            let loss = Loss {
                survives: fatal.is_none(),
                finding: fatal.or_else(|| outcome.replica_gap.as_ref().map(Finding::of)),
                warm,
                to_node: outcome.destination.ok().map(|destination| destination.node.to_string()),
            };
            (volumes.pod.meta.name.as_str(), loss)
        };
        (pods.iter().zip(outcomes).map(loss).collect(), after)
    }

    /// What is wrong at this moment, for a pod that would otherwise survive.
    fn present_fault(&self, volumes: &PodVolumes<'_>, is_warm: bool) -> Option<Finding> {
        let (snapshot, node) = (self.snapshot, &volumes.pod.node);
        if snapshot.controller != Controller::Running {
            return None;
        }
        let is_fenced =
            volumes.disks.iter().filter_map(|disk| disk.record_on(node)).any(|it| it.status.fence.is_some());
        if is_fenced || snapshot.nodes.get(node).is_none_or(|info| !info.scheduling.ready) {
            let cause = "its node is lost already, and it has not been replaced";
            return Some(Finding::new("NodeLost", cause, "run `diskmoor status`"));
        }
        let needs_cloud = || !is_warm || !estimate::failover(snapshot, volumes, is_warm).0.is_by_reservation();
        let cause = "its failover would need the cloud, and the controller's calls there fail";
        (snapshot.settings.access.state == AccessState::Failing && needs_cloud())
            .then(|| Finding::new("NoCloudAccess", cause, "run `diskmoor doctor`"))
    }

    fn lack_of_controller(&self) -> Option<Finding> {
        match self.controller {
            Controller::Running => None,
            Controller::Stopped => {
                Some(Finding::new("NoController", "no controller is running", "run `diskmoor doctor`"))
            }
            Controller::NotInstalled => {
                Some(Finding::new("NotInstalled", "diskmoor does not serve its disks", "install it"))
            }
            Controller::NoPlugin => Some(Finding::new(
                "NoPlugin",
                "its disks are mounted by another driver's node plugin, which cannot be fenced",
                "use the azure or cinder back end",
            )),
        }
    }

    /// Why no failover would begin after this loss, although a controller is at work now.
    fn suspension(&self, nodes: &NodeInfos, lost: &BTreeSet<&str>) -> Option<Finding> {
        let controllers = &self.snapshot.controller_nodes;
        let is_lost = |node: &String| lost.contains(node.as_str()) || !nodes.contains_key(node.as_str());
        if !controllers.is_empty() && controllers.iter().all(is_lost) {
            let next = "run two replicas of the controller, in different zones";
            return Some(Finding::new("ControllerLost", "every replica of the controller would be lost with it", next));
        }
        if !self.snapshot.settings.sends_no_probes {
            return None;
        }
        let members = nodes.iter().filter(|(_, info)| info.registered);
        let silent = members.clone().filter(|(name, _)| lost.contains(name.as_str())).count();
        let cause = "half or more of the nodes would be silent, and without probes that suspends every failover";
        (silent >= 2 && 2 * silent >= members.count()).then(|| Finding::new("NoProbes", cause, "set --probe-port"))
    }
}

/// A note for each node that has the replicas of several pods of one set.
pub(super) fn shared_destinations(pods: &[PodReport]) -> Vec<String> {
    let mut sets = BTreeMap::<_, Vec<&str>>::new();
    for pod in pods.iter().filter(|pod| pod.node_loss.warm && pod.owner.is_some()) {
        sets.entry((&pod.namespace, &pod.owner, pod.node_loss.to_node.as_deref())).or_default().push(&pod.name);
    }
    let notes = sets.into_iter().filter(|(_, names)| names.len() > 1).map(|((namespace, _, node), names)| {
        let (names, node) = (names.join(", "), node.unwrap_or_default());
        format!(
            "Pods {names} in {namespace} have one owner, and would all go to node {node}. Add a node to spread them."
        )
    });
    notes.collect()
}
