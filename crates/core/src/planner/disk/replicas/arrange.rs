//! Places the replicas that are missing, and moves those that could be better placed.

use std::{collections::BTreeSet, time::Duration};

use diskmoor_api::State;
use diskmoor_types::{NodeName, Priority};

use super::replica_set::ReplicaSet;
use crate::{
    objects::{AzAttachment, MAX_PEER_TERMS, MAX_SELECTOR_SIZE},
    ops::Freshness,
    planner::{
        disk::{
            disk_plan::DiskPlan,
            observe,
            rules::{DesiredState, DiskFacts},
        },
        new_objects,
    },
    scheduling::{FilterReason, Placer, describe_filtered},
    view::options::ReplicaRequest,
};

/// How often a disk looks for room while it lacks replicas, or could place them better. A slot that comes free on some node
/// causes no event for this disk.
const POLL: Duration = Duration::from_secs(15);
/// How long a replica stays on a node whose plugin is not registered. A plugin is unregistered while it or its kubelet restarts.
const PLUGIN_RESTART: Duration = Duration::from_secs(120);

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
        out.requeue_after(POLL);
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
    let room = (shares.saturating_sub(1) as usize).saturating_sub(by_hand);
    let target = (set.status.wanted as usize).saturating_sub(by_hand).min(room);
    if target == 0 {
        return set.release_beyond(out, 0);
    }
    if let Some(pod) = pod.filter(|pod| pod.too_many_peer_terms) {
        let message = format!(
            "No replica is placed: pod {} has more than {MAX_PEER_TERMS} terms of required affinity or topology spread, or one \
             with more than {MAX_PEER_TERMS} namespaces or {MAX_SELECTOR_SIZE} keys and values. Narrow them, or make them preferred.",
            pod.meta.name
        );
        return out.warn_owner(disk, "InvalidReplicaRequest", message);
    }
    let mut placer = Placer::new(disk, request, primary, pod, disk.now.0);
    if set.kept.iter().any(|record| placer.filter_kept(&record.node) == Some(FilterReason::NoPlugin)) {
        let noted = disk.replicas().and_then(|replicas| replicas.plugin_deadline.clone());
        let deadline = set.status.plugin_deadline.insert(noted.unwrap_or_else(|| disk.now.stamp_after(PLUGIN_RESTART)));
        placer.awaits_plugins = disk.now.is_before(deadline.0);
        out.requeue_after(POLL);
    }
    let is_settled = set.kept.len() == target && set.kept.iter().all(|record| placer.is_well_placed(&record.node));
    if !is_settled || set.kept.iter().any(|record| placer.is_crowded(&record.node)) {
        out.requeue_after(POLL);
    }
    if is_settled {
        return;
    }

    let (candidates, filtered) = find_candidates(disk, set, &placer);
    let others = disk.records.iter().filter(|it| it.is_staying() && set.kept.iter().all(|kept| kept.node != it.node));
    let chosen = placer.choose(target, &set.kept, &candidates, others.map(|record| record.node.as_str()).collect());
    if chosen.len() < target {
        report_shortfall(disk, out, set, target - chosen.len(), &filtered);
    }
    release_replaced(disk, out, set, &chosen, room);

    let present = disk.records.iter();
    let present =
        present.filter(|it| it.state() != Some(State::Detached) && disk.desired_state(it) != DesiredState::Idle);
    let free_shares = (shares as usize).saturating_sub(present.count());
    for node in chosen.into_iter().filter(|node| candidates.contains(node)).take(free_shares) {
        let context = disk.record_on(primary).map(|record| record.context.clone()).unwrap_or_default();
        out.create(new_objects::replica_record(&disk.config.driver, &disk.id, disk.spelled_handle(), node, context));
    }
}

/// The nodes that could take a new replica, and why the others could not.
fn find_candidates<'a>(
    disk: &DiskFacts<'a>,
    set: &ReplicaSet<'_>,
    placer: &Placer<'_>,
) -> (BTreeSet<&'a str>, BTreeSet<FilterReason>) {
    let (mut candidates, mut filtered) = (BTreeSet::new(), BTreeSet::new());
    for (name, info) in disk.objects.node_infos.iter() {
        let record = disk.record_on(name);
        let is_kept = set.kept.iter().any(|kept| kept.node == *name);
        let reason = match record {
            Some(_) if is_kept => placer.filter_kept(name),
            Some(record) if !record.is_staying() => placer.filter_new(name, info).or(Some(FilterReason::Detaching)),
            Some(_) => None,
            None if disk.is_required_on(name) => continue,
            None if set.status.avoided.contains_key(name.as_str()) => {
                placer.filter_new(name, info).or(Some(FilterReason::Avoided))
            }
            None => placer.filter_new(name, info),
        };
        filtered.extend(reason);
        candidates.extend((record.is_none() && reason.is_none()).then_some(name.as_str()));
    }
    (candidates, filtered)
}

/// Releases the replicas on other nodes than the `chosen` ones. One that is attached stays until its replacement is, as far as
/// the disk has `room` for both.
fn release_replaced(
    disk: &DiskFacts<'_>,
    out: &mut DiskPlan<'_>,
    set: &mut ReplicaSet<'_>,
    chosen: &[&str],
    room: usize,
) {
    let is_usable = |record: &AzAttachment| record.status.usable_as().is_some();
    let is_replaced = |record: &AzAttachment| !chosen.contains(&record.node.as_str());
    let awaited = chosen.iter().filter(|node| !disk.record_on(node).is_some_and(is_usable)).count();
    let attached = set.kept.iter().filter(|record| is_replaced(record) && is_usable(record));
    let lingering = Vec::from_iter(attached.take(awaited.min(room - chosen.len())).map(|record| record.node.clone()));
    set.release(out, |record| is_replaced(record) && !lingering.contains(&record.node));
}

fn report_shortfall(
    disk: &DiskFacts<'_>,
    out: &mut DiskPlan<'_>,
    set: &ReplicaSet<'_>,
    short: usize,
    filtered: &BTreeSet<FilterReason>,
) {
    let (cause, remedy) = describe_filtered(filtered);
    let avoided = set.status.avoided.values().chain(disk.siblings.iter().flat_map(|sibling| sibling.avoided.values()));
    let ends = avoided.map(|until| until.0).filter(|until| disk.now.is_before(*until)).min();
    let remedy = match ends.filter(|_| filtered.first() == Some(&FilterReason::Avoided)) {
        Some(until) => format!("wait until {until}, when that node is tried again"),
        None => remedy.into(),
    };
    let message = format!(
        "No node can take {short} of the {} replicas wanted, so a move may need a full attach: {cause}. To change that, {remedy}.",
        set.status.wanted
    );
    out.warn_owner(disk, "ReplicaShortfall", message);
}
