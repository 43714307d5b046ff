//! Plays the loss of some nodes through: which of their pods are failed over, and where each of those then runs.

use std::{collections::BTreeSet, sync::Arc};

use diskmoor_api::{Role, keys};
use diskmoor_types::NodeName;

use super::{Gap, GapReason, PodVolumes, obstacles, survivors::Survivors};
use crate::{
    objects::{Pod, ScheduledPod},
    scheduling::{FilterReason, Neighbours, NodeFilter, describe_filtered},
    view::{DiskObjects, NodeInfo, NodeInfos, options},
};

/// What would become of one pod.
#[derive(Clone, Debug, PartialEq)]
pub struct Outcome {
    /// Why the pod would not be failed over, or not be replaced.
    pub obstacle: Option<Gap>,
    /// Where the pod's successor could run.
    pub destination: Result<Destination, Gap>,
    /// Why the replicas that the pod's volumes ask for would not spare it an attach.
    pub replica_gap: Option<Gap>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Destination {
    pub node: NodeName,
    /// The node has a replica of each of the pod's single-node disks.
    pub is_warm: bool,
}

impl Outcome {
    /// Why the pod would not survive.
    pub fn fatal_gap(&self) -> Option<&Gap> {
        self.obstacle.as_ref().or(self.destination.as_ref().err())
    }

    /// Why the pod would not survive, or else why it would be slower than it asks to be.
    pub fn gap(&self) -> Option<&Gap> {
        self.fatal_gap().or(self.replica_gap.as_ref())
    }
}

/// The outcome for each of `pods`, which are on the `lost` nodes, and the nodes as they are once the survivors have moved. The
/// pods move one after another, so that no two count on the same room.
pub fn lose_nodes(
    nodes: &NodeInfos,
    lost: &BTreeSet<&str>,
    pods: &[PodVolumes<'_>],
    driver: &str,
) -> (Vec<Outcome>, NodeInfos) {
    let (mut after, mut survivors) = (nodes.clone(), Survivors::new(nodes, lost));
    let outcomes = pods.iter().zip(obstacles_of(pods, driver)).map(|(volumes, obstacle)| {
        let (destination, replica_gap) = find_destination(volumes, &after, &mut survivors);
        let obstacle = obstacle
            .or_else(|| obstacles::of_successor(volumes.pod, driver, destination.as_ref().is_ok_and(|it| it.is_warm)));
        if let Some(destination) = destination.as_ref().ok().filter(|_| obstacle.is_none()) {
            move_pod(&mut after, volumes, &destination.node);
        }
        Outcome { obstacle, destination, replica_gap }
    });
    (outcomes.collect(), after)
}

/// Pods that share a disk are failed over together or not at all. One that nothing would replace holds no other back.
fn obstacles_of(pods: &[PodVolumes<'_>], driver: &str) -> Vec<Option<Gap>> {
    let mut gaps = Vec::from_iter(pods.iter().map(|volumes| obstacles::of_pod(volumes, driver)));
    let blocks = |gap: &Option<Gap>| gap.as_ref().is_some_and(|gap| gap.reason != GapReason::NoOwner);
    let mut blocked = Vec::from_iter((0..pods.len()).filter(|index| blocks(&gaps[*index])));
    while let Some(index) = blocked.pop() {
        let sharers = pods[index].single_node_disks().flat_map(|disk| &disk.pods);
        for sharer in sharers.filter(|sharer| sharer.meta.uid != pods[index].pod.meta.uid) {
            let found = pods.iter().position(|other| other.pod.meta.uid == sharer.meta.uid);
            if let Some(other) = found.filter(|other| !blocks(&gaps[*other])) {
                gaps[other] = Some(obstacles::of_shared_disk(pods[index].pod));
                blocked.push(other);
            }
        }
    }
    gaps
}

fn has_replica_on(disk: &DiskObjects, node: &str) -> bool {
    disk.record_on(node).is_some_and(|record| record.is_sound() && record.status.usable_as() == Some(Role::Replica))
}

/// Where the pod would run, which is the node of its replicas if it can be, and what is wrong with those replicas.
fn find_destination<'a>(
    volumes: &PodVolumes<'a>,
    nodes: &NodeInfos,
    survivors: &mut Survivors<'a>,
) -> (Result<Destination, Gap>, Option<Gap>) {
    let pvs = volumes.disks.iter().flat_map(|disk| &disk.pvs).map(AsRef::as_ref);
    let filter = NodeFilter::new(Some(volumes.pod), pvs, nodes, Neighbours::Stay);
    let check = |name: &str, info: &NodeInfo| {
        let lacks_slots = || info.free_slots.is_some_and(|free| free + info.spare_slots < absent_disks(volumes, name));
        filter.check(name, info).or_else(|| lacks_slots().then_some(FilterReason::NoSlot))
    };
    let destination = |node: &NodeName| Destination {
        is_warm: volumes.single_node_disks().all(|disk| has_replica_on(disk, node)),
        node: node.clone(),
    };
    let holders = volumes.single_node_disks().flat_map(|disk| &disk.records).map(|record| &record.node);
    let holders = BTreeSet::from_iter(holders.filter(|node| nodes.contains_key(*node) && **node != volumes.pod.node));

    let replicated = Vec::from_iter(volumes.single_node_disks().filter(|disk| options::wants_replicas(disk)));
    let has_all = |node: &&NodeName| replicated.iter().all(|disk| has_replica_on(disk, node));
    let mut misplaced = None;
    for node in holders.iter().copied().filter(|node| has_all(node) && !survivors.lost.contains(node.as_str())) {
        match check(node, &nodes[node]) {
            None => return (Ok(destination(node)), None),
            Some(reason) => misplaced = Some((node, reason)),
        }
    }

    let loses_several = survivors.lost.len() > 1;
    let (mut reasons, reach) = (BTreeSet::new(), survivors.reach_of(volumes));
    let found = reach.nodes.iter().find(|name| check(name, &nodes[**name]).map(|it| reasons.insert(it)).is_none());
    reasons.extend(reach.excludes_some.then_some(FilterReason::OutOfReach));
    let found =
        found.map(|name| destination(name)).ok_or_else(|| no_node(&reasons, loses_several && reach.excludes_zones));
    let lacking = replicated.iter().find(|disk| !holders.iter().any(|node| has_replica_on(disk, node)));
    let replica_gap = match (lacking, misplaced) {
        _ if replicated.is_empty() => None,
        (Some(disk), _) => Some(missing_replica(disk)),
        (_, Some((node, reason))) => Some(Gap::new(
            GapReason::ReplicaMisplaced,
            format!("it could not run on node {node}, which has its replica and is {reason}"),
            reason.remedy(),
        )),
        // The replicas are lost together with the pod's node.
        _ if holders.iter().any(has_all) => None,
        _ => Some(Gap::new(
            GapReason::ReplicasSplit,
            "the replicas of its disks are on different nodes",
            "give its claims the same replica annotations, and leave one node the slots for all of them",
        )),
    };
    (found, replica_gap)
}

/// How many of the pod's disks the node would need slots for.
fn absent_disks(volumes: &PodVolumes<'_>, node: &str) -> usize {
    volumes.disks.iter().filter(|disk| disk.record_on(node).is_none()).count()
}

/// `is_zonal`: a zone is lost, and the pod's volumes reach no other.
fn no_node(reasons: &BTreeSet<FilterReason>, is_zonal: bool) -> Gap {
    let (cause, remedy) = describe_filtered(reasons);
    let remedy = if is_zonal { "move its data to disks that reach another zone, such as ZRS disks" } else { remedy };
    Gap::new(GapReason::NoNode, format!("no other node could run it: {cause}"), remedy)
}

fn missing_replica(disk: &DiskObjects) -> Gap {
    let name = disk.name();
    let remedy = match (disk.max_shares(), options::max_shares(disk)) {
        (Some(1), Ok(Some(_))) => "restart the pod, which makes its disk shared".into(),
        (Some(1), _) => format!("set {}=2 on it, and restart the pod", keys::MAX_SHARES),
        _ => "give one that is being attached some seconds, and then see the events of that claim".into(),
    };
    Gap::new(GapReason::ReplicaMissing, format!("claim {name} has no replica"), remedy)
}

fn move_pod(nodes: &mut NodeInfos, volumes: &PodVolumes<'_>, to: &NodeName) {
    let (nodes, pod): (_, &Pod) = (Arc::make_mut(nodes), volumes.pod);
    if let Some(from) = nodes.get_mut(&pod.node).map(Arc::make_mut) {
        let id = pod.id();
        from.pods = from.pods.iter().filter(|other| other.id != id).cloned().collect();
    }
    if let Some(info) = nodes.get_mut(to).map(Arc::make_mut) {
        let moved = ScheduledPod::new(pod.id(), false, pod.profile.clone().into());
        info.pods = info.pods.iter().cloned().chain([moved]).collect();
        // A replica that the pod promotes is spare no more, and a disk that finds no free slot takes a spare one.
        let absent = absent_disks(volumes, to);
        let beyond_free = info.free_slots.map_or(0, |free| absent.saturating_sub(free));
        info.free_slots = info.free_slots.map(|free| free.saturating_sub(absent));
        info.spare_slots = info.spare_slots.saturating_sub(volumes.disks.len() - absent + beyond_free);
    }
}
