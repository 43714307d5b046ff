//! Which pods cannot be failed over: those that could still write to a volume after their disks are fenced, and those
//! that would gain nothing.

use std::{collections::BTreeMap, time::Duration};

use diskmoor_api::keys;
use diskmoor_types::{AccessMode, Uid};

use super::{
    context::{AffectedDisk, FailoverContext, FailoverPlan},
    detect::{self, Outage},
    elsewhere::{self, Neighbours},
};
use crate::{
    objects::{Pod, Sharing},
    planner::builder::{Flow, Scope},
    view::{
        DiskObjects, MAX_OTHER_CLAIMS, ReadExtent,
        options::{self, FailoverMode},
    },
};

/// How long a failover that is due waits for the list of a pod's peers.
const PEERS_WAIT: Duration = Duration::from_secs(5);

/// Why a pod is not failed over.
#[derive(Clone)]
pub(super) enum Blocker {
    /// One of the pod's disks is about to get its record, or its peers are being listed. That needs nobody's attention.
    Passing,
    /// Nothing but that one of the pod's volumes asks only to be observed.
    Observed,
    /// The cause and its remedy.
    Lasting(String),
}

/// The blocked pods among those that have our disks. With `vm_off`, shared volumes block none, since a VM that is
/// off writes to nothing.
pub(super) fn blocked_pods(
    failover: &FailoverContext<'_>,
    out: &mut FailoverPlan<'_>,
    vm_off: bool,
) -> Flow<BTreeMap<Uid, Blocker>> {
    let pods = failover.pods_using(&Vec::from_iter(&failover.disks));
    let mut blocked = BTreeMap::new();
    for pod in &pods {
        blocked.extend(pod_blocker(failover, out, pod, vm_off)?.map(|blocker| (pod.meta.uid.clone(), blocker)));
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
            _ => Blocker::Lasting(format!(
                "it shares a disk with pod {}, which cannot be; see that pod's events",
                other.meta.name
            )),
        };
        blocked.insert(pod.meta.uid.clone(), blocker);
    }
}

fn pod_blocker(
    failover: &FailoverContext<'_>,
    out: &mut FailoverPlan<'_>,
    pod: &Pod,
    vm_off: bool,
) -> Flow<Option<Blocker>> {
    if let Some(blocker) = failover.disks_of(pod).find_map(|disk| disk_blocker(failover, disk)) {
        return Ok(Some(blocker));
    }
    let lasting = |cause: String| Ok(Some(Blocker::Lasting(cause)));
    if let Some(volume) = &pod.inline_disk {
        return lasting(format!("its inline volume {volume} cannot be fenced; give it a claim"));
    }
    if let Some(volume) = pod.inline_share.as_ref().filter(|_| !vm_off) {
        return lasting(format!(
            "it could go on writing to its inline volume {volume}; mount that read-only, or give it a claim with the \
                 annotation {}=true",
            keys::FAILOVER
        ));
    }
    let writes = |key: &String| !vm_off && !pod.read_only_claims.contains(key);
    for shared in failover.objects.disks.iter().filter(|shared| has_several_writers(shared)) {
        let mut keys = shared.claims().map(|claim| claim.key()).filter(|key| pod.claims.contains(key));
        if let Some(key) = keys.find(writes).filter(|_| options::failover(shared) != Ok(true)) {
            return lasting(still_writable(&key));
        }
    }
    let others = failover.objects.other_claims(pod);
    if others.len() > MAX_OTHER_CLAIMS {
        return lasting(format!("it has more than {MAX_OTHER_CLAIMS} claims of other drivers; use fewer"));
    }
    for key in others {
        out.require_fresh(Scope::Node(failover.name))?;
        match failover.round.fresh.claims.get(key) {
            Some(Sharing::OneWriter) => {
                let driver = &failover.config.driver;
                return lasting(format!(
                    "claim {key} allows one writer and is not of driver {driver}, so it cannot be fenced"
                ));
            }
            Some(Sharing::Writers { opted_in: false }) if writes(key) => return lasting(still_writable(key)),
            Some(Sharing::Writers { .. } | Sharing::Readers) => {}
            // The pod came after the read.
            None => return Err(out.read_again(ReadExtent::Known)),
        }
    }
    let is_observed = failover.disks_of(pod).any(|disk| disk.mode == FailoverMode::Observe);
    let pointless = if vm_off { None } else { lack_of_nodes(failover, out, pod) };
    Ok(pointless.or(is_observed.then_some(Blocker::Observed)))
}

/// Blocks a pod that may still be running, or whose whole zone is lost, if it has nowhere to go.
fn lack_of_nodes(failover: &FailoverContext<'_>, out: &mut FailoverPlan<'_>, pod: &Pod) -> Option<Blocker> {
    let cause = if detect::still_answers(failover) {
        let wait_left =
            (failover.config.failover.fence_after + PEERS_WAIT).saturating_sub(failover.objects.liveness.silence?);
        let peers = match elsewhere::peers(failover, out, pod) {
            Err(_) if !wait_left.is_zero() => {
                out.requeue_after(wait_left);
                return Some(Blocker::Passing);
            }
            peers => peers.unwrap_or_default(),
        };
        (!elsewhere::any_node(failover, pod, peers, Neighbours::MayMove)).then_some(
            "the node still answers probes, so the pod may be running, and no other node could run it; add or uncordon \
             a node that its volumes, selectors, affinities and tolerations allow",
        )
    } else {
        (detect::outage(failover) == Outage::Zone && !elsewhere::another_zone(failover, pod)).then_some(
            "its whole zone is lost, and no node in another zone could run it; that takes ZRS disks, and a node that its \
             selectors and tolerations allow",
        )
    };
    cause.map(|cause| Blocker::Lasting(cause.into()))
}

fn disk_blocker(failover: &FailoverContext<'_>, disk: &AffectedDisk<'_>) -> Option<Blocker> {
    let name = &disk.name;
    let cause = if disk.mode == FailoverMode::Off {
        format!("claim {name} lacks the annotation {}=true; add it", keys::FAILOVER)
    } else if disk.inline {
        format!("the disk of claim {name} is also used as an inline volume; stop that pod")
    } else if disk.required && disk.record.is_none() {
        // A VolumeAttachment that cannot get a record is given an error.
        if disk.objects.volume_attachments_on(failover.name).all(|it| it.meta.deleting || it.attach_error.is_none()) {
            return Some(Blocker::Passing);
        }
        format!("the disk of claim {name} has no AzVolumeAttachment to fence it by; see its VolumeAttachment's error")
    } else {
        return None;
    };
    Some(Blocker::Lasting(cause))
}

fn has_several_writers(shared: &DiskObjects) -> bool {
    let read_only = AccessMode::MultiNodeReaderOnly;
    shared.is_multi_node()
        && shared.sources().any(|it| it.capability.access_mode != read_only && !it.capability.read_only)
}

fn still_writable(claim: &str) -> String {
    format!(
        "it could go on writing to claim {claim}, which allows several writers and is not fenced; mount that read-only, \
         or give it the annotation {}=true if the old pod and its successor may both write",
        keys::FAILOVER
    )
}
