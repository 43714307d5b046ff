//! Places the replicas that are missing, and moves those that could be better placed.

use std::{collections::BTreeSet, time::Duration};

use diskmoor_api::State;
use diskmoor_types::{NodeName, Priority};

use super::{
    placement::{FilterReason, Placer},
    replica_set::{ReplicaSet, warn_owner},
};
use crate::{
    objects::{AzAttachment, MAX_PEER_TERMS, MAX_PEERS, Peers, Pod},
    ops::Freshness,
    plan::Request,
    planner::{
        builder::{Flow, Stop},
        disk::{
            disk_plan::DiskPlan,
            observe,
            rules::{DesiredState, DiskFacts},
        },
        new_objects,
    },
    view::options::ReplicaRequest,
};

/// How often a disk that lacks replicas looks for room. A slot that comes free on some node causes no event for this disk.
const SHORTFALL_POLL: Duration = Duration::from_secs(15);
/// How long a list of a pod's peers may be used. The move of a peer causes no event for this disk.
const PEERS_LIFE: Duration = Duration::from_secs(60);
const PEERS_POLL: Duration = Duration::from_secs(300);

/// Arranges the replicas round a Primary that is usable. `by_hand` replicas are not ours, and count towards the request.
pub(super) fn arrange(
    disk: &DiskFacts<'_>,
    out: &mut DiskPlan<'_>,
    set: &mut ReplicaSet<'_>,
    request: &ReplicaRequest,
    primary: &NodeName,
    by_hand: usize,
) {
    let Some(shares) = set.status.max_shares else {
        out.requeue_after(SHORTFALL_POLL);
        // The answer reaches the status in the next round, and a failure is tried again at the next poll.
        observe::on_node(disk, out, primary, Freshness::Recent, Priority::Primary).ok();
        return;
    };
    let pod = disk.pods.iter().find(|pod| pod.node == *primary && !pod.meta.deleting).map(AsRef::as_ref);
    // Once the pod is leaving, so is the Primary.
    if pod.is_none() && (set.status.pod.is_some() || disk.pods.iter().any(|pod| pod.node == *primary)) {
        return;
    }
    set.status.pod = pod.map(|pod| pod.meta.name.clone());
    let target = (set.status.wanted.min(shares.saturating_sub(1)) as usize).saturating_sub(by_hand);
    if target == 0 {
        return set.release_beyond(out, 0);
    }
    let Ok(peers) = peers_of(disk, out, pod) else { return };
    let placer = Placer::new(disk, request, primary, pod, peers);

    let (mut filtered, mut candidates) = (BTreeSet::new(), BTreeSet::new());
    for (name, info) in
        disk.node_infos.iter().filter(|(name, _)| disk.record_on(name).is_none() && !disk.is_required_on(name))
    {
        match placer.filter_new(name, info).or(set
            .status
            .avoided
            .contains_key(name.as_str())
            .then_some(FilterReason::Avoided))
        {
            Some(reason) => filtered.insert(reason),
            None => candidates.insert(name.as_str()),
        };
    }
    let missing = release_misplaced(disk, out, set, &placer, &candidates, target);
    if candidates.len() < missing {
        report_shortfall(disk, out, set.status.wanted, missing - candidates.len(), &filtered);
    }

    let present = disk
        .records
        .iter()
        .filter(|it| it.state() != Some(State::Detached) && disk.desired_state(it) != DesiredState::Idle);
    let free_shares = (shares as usize).saturating_sub(present.count());
    let mut taken =
        Vec::from_iter(disk.records.iter().filter(|record| record.is_staying()).map(|record| record.node.as_str()));
    for _ in 0..missing.min(free_shares) {
        let Some(node) = placer.best(&candidates, &taken) else { break };
        let context = disk.record_on(primary).map(|record| record.context.clone()).unwrap_or_default();
        out.create(new_objects::replica_record(&disk.config.driver, &disk.id, disk.spelled_handle(), node, context));
        candidates.remove(node);
        taken.push(node);
    }
}

/// Releases the replicas that are surplus or on the wrong node, and gives how many were missing from `target` before any
/// was released only for a better place.
fn release_misplaced(
    disk: &DiskFacts<'_>,
    out: &mut DiskPlan<'_>,
    set: &mut ReplicaSet<'_>,
    placer: &Placer<'_>,
    candidates: &BTreeSet<&str>,
    target: usize,
) -> usize {
    let filter = |record: &AzAttachment| placer.filter(&record.node, disk.node_infos.get(&record.node)?);
    set.release(out, |record| filter(record).is_some_and(FilterReason::lasts));
    set.kept.sort_by_key(|record| (filter(record).is_some(), placer.leader_is_on(&record.node) == Some(false)));
    set.release_beyond(out, target);
    // A replica that could be better placed goes only if there is such a place, beyond those that a shortfall needs.
    let missing = target - set.kept.len();
    let beside_leader = candidates.iter().filter(|name| placer.leader_is_on(name) == Some(true)).count();
    if let Some(last) = set.kept.last().copied() {
        let apart = placer.leader_is_on(&last.node) == Some(false) && beside_leader > missing;
        let replaceable = filter(last).is_some() && candidates.len() > missing;
        set.release(out, |record| record.node == last.node && (apart || replaceable));
    }
    missing
}

/// Where the pods are that `pod` has an affinity to. It gives `None` if the pod has no such affinity.
fn peers_of<'a>(disk: &DiskFacts<'a>, out: &mut DiskPlan<'_>, pod: Option<&Pod>) -> Flow<Option<&'a Peers>> {
    let Some(pod) = pod.filter(|pod| pod.too_many_peer_terms || !pod.peer_terms.is_empty()) else { return Ok(None) };
    let excess = if pod.too_many_peer_terms {
        format!("has more than {MAX_PEER_TERMS} terms, or a term with more than {MAX_PEER_TERMS} namespaces")
    } else {
        out.requeue_after(PEERS_POLL);
        let known = disk.pending.peers.as_ref().filter(|peers| peers.pod == pod.meta.uid);
        let recent = known.filter(|peers| disk.now.since(peers.read_at) < PEERS_LIFE);
        if recent.is_none() {
            out.request(Request::ListAffinityPeers(pod.clone().into()));
        }
        if !known.is_some_and(|peers| peers.too_many) {
            return recent.map(Some).ok_or(Stop::AfterApiRead);
        }
        format!("selects more than {MAX_PEERS} pods")
    };
    let message = format!(
        "No replica is placed: the required affinity of pod {} to other pods {excess}. Narrow it, or make it preferred.",
        pod.meta.name
    );
    warn_owner(disk, out, "InvalidReplicaRequest", message);
    Err(Stop::AfterOtherRule)
}

fn report_shortfall(
    disk: &DiskFacts<'_>,
    out: &mut DiskPlan<'_>,
    wanted: u32,
    short: usize,
    filtered: &BTreeSet<FilterReason>,
) {
    out.requeue_after(SHORTFALL_POLL);
    // The causes have no counts, or every node that joins would make a new event.
    let causes: Vec<String> = filtered.iter().map(FilterReason::to_string).collect();
    let causes = match causes.is_empty() {
        true => "There is no other node".into(),
        false => format!("The other nodes are {}", causes.join(", or ")),
    };
    let message = format!(
        "No node can take {short} of the {wanted} replicas wanted, so a move may need a full attach. {causes}. Add a \
         node, or ask for fewer."
    );
    warn_owner(disk, out, "ReplicaShortfall", message);
}
