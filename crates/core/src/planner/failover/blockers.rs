//! Which pods cannot be failed over: those that could still write to a volume after their disks are fenced, and those
//! that would gain nothing.

use std::collections::BTreeMap;

use diskmoor_types::Uid;

use super::{
    context::{AffectedDisk, FailoverContext, FailoverPlan},
    detect::{self, Outage},
    elsewhere,
};
use crate::{
    objects::Pod,
    planner::{
        builder::{Flow, Scope},
        disk::rules::DiskFacts,
    },
    protection::obstacles::{self, Vm},
    scheduling::Neighbours,
    view::{ReadExtent, options::FailoverMode},
};

/// Why a pod is not failed over.
#[derive(Clone)]
pub(super) enum Blocker {
    /// One of the pod's disks is about to get its record. That needs nobody's attention.
    Passing,
    /// Nothing but that one of the pod's volumes asks only to be observed.
    Observed,
    /// The cause and its remedy.
    Lasting(String),
}

/// The blocked pods among those that have our disks.
pub(super) fn blocked_pods(
    failover: &FailoverContext<'_>,
    out: &mut FailoverPlan<'_>,
    vm: Vm,
) -> Flow<BTreeMap<Uid, Blocker>> {
    let pods = failover.pods_using(&Vec::from_iter(&failover.disks));
    let mut blocked = BTreeMap::new();
    for pod in &pods {
        blocked.extend(pod_blocker(failover, out, pod, vm)?.map(|blocker| (pod.meta.uid.clone(), blocker)));
    }
    block_sharers(failover, &mut blocked);
    Ok(blocked)
}

/// Blocks each pod that shares a disk with a blocked one, since they go together or not at all.
pub(super) fn block_sharers(failover: &FailoverContext<'_>, blocked: &mut BTreeMap<Uid, Blocker>) {
    let pods = failover.pods_using(&Vec::from_iter(&failover.disks));
    loop {
        let (stuck, free): (Vec<&Pod>, Vec<&Pod>) = pods.iter().partition(|pod| blocked.contains_key(&pod.meta.uid));
        let shares =
            |one: &Pod, other: &Pod| failover.disks.iter().any(|it| it.is_used_by(one) && it.is_used_by(other));
        let found = free.iter().find_map(|pod| Some((pod, stuck.iter().find(|other| shares(pod, other))?)));
        let Some((pod, other)) = found else { return };
        let blocker = match blocked.get(&other.meta.uid) {
            Some(same @ (Blocker::Passing | Blocker::Observed)) => same.clone(),
            _ => Blocker::Lasting(obstacles::of_shared_disk(other).to_string()),
        };
        blocked.insert(pod.meta.uid.clone(), blocker);
    }
}

fn pod_blocker(failover: &FailoverContext<'_>, out: &mut FailoverPlan<'_>, pod: &Pod, vm: Vm) -> Flow<Option<Blocker>> {
    let disks = Vec::from_iter(failover.objects.disks.iter().filter(|disk| disk.is_used_by(pod)));
    let others = failover.objects.other_claims(pod);
    if let Some(gap) = obstacles::of_own_volumes(pod, &disks, vm).or_else(|| obstacles::of_claim_count(others.len())) {
        return Ok(Some(Blocker::Lasting(gap.to_string())));
    }
    if let Some(blocker) = failover.disks_of(pod).find_map(|disk| lack_of_record(failover, disk)) {
        return Ok(Some(blocker));
    }
    for claim in others {
        out.require_fresh(Scope::Node(failover.name))?;
        // A claim that was not read is that of a pod which came after the read.
        let sharing = *failover.round.fresh.claims.get(claim).ok_or_else(|| out.read_again(ReadExtent::Known))?;
        if let Some(gap) = obstacles::of_other_claim(pod, claim, sharing, &failover.config.driver, vm) {
            return Ok(Some(Blocker::Lasting(gap.to_string())));
        }
    }
    let is_observed = failover.disks_of(pod).any(|disk| disk.mode == FailoverMode::Observe);
    let pointless = if vm == Vm::Off { None } else { lack_of_nodes(failover, pod) };
    Ok(pointless.or(is_observed.then_some(Blocker::Observed)))
}

/// Blocks a pod that may still be running, or whose whole zone is lost, if it has nowhere to go.
fn lack_of_nodes(failover: &FailoverContext<'_>, pod: &Pod) -> Option<Blocker> {
    let cause = if detect::still_answers(failover) {
        (!elsewhere::any_node(failover, pod, Neighbours::MayMove)).then_some(
            "the node still answers probes, so the pod may be running, and no other node could run it; add or uncordon \
             a node that its volumes, requests, selectors, affinities and tolerations allow",
        )
    } else {
        (detect::outage(failover) == Outage::Zone && !elsewhere::another_zone(failover, pod)).then_some(
            "its whole zone is lost, and no node in another zone could run it; that takes ZRS disks, and a node that its \
             requests, selectors, affinities and tolerations allow",
        )
    };
    cause.map(|cause| Blocker::Lasting(cause.into()))
}

fn lack_of_record(failover: &FailoverContext<'_>, disk: &AffectedDisk<'_>) -> Option<Blocker> {
    if !disk.required || disk.record.is_some() {
        return None;
    }
    let facts = DiskFacts::of_objects(disk.objects, failover.config, failover.now);
    if facts.requesting_pod_on(failover.name).is_some_and(|pod| facts.obstacle_to_pod(pod).is_some()) {
        return Some(Blocker::Lasting(format!(
            "the disk of claim {} has no AzVolumeAttachment to fence it by; see the pod's other events",
            disk.name
        )));
    }
    // A VolumeAttachment that cannot get a record is given an error.
    if disk.objects.volume_attachments_on(failover.name).all(|it| it.meta.deleting || it.attach_error.is_none()) {
        return Some(Blocker::Passing);
    }
    Some(Blocker::Lasting(format!(
        "the disk of claim {} has no AzVolumeAttachment to fence it by; see its VolumeAttachment's error",
        disk.name
    )))
}
