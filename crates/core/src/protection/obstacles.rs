//! Why a pod cannot be failed over: one of its volumes has not opted in, or it could still write to one after the fence.

use diskmoor_api::keys;
use diskmoor_types::AccessMode;
use k8s_openapi::api::core::v1::Taint;

use super::{Gap, GapReason, PodVolumes};
use crate::{
    objects::{Pod, Sharing},
    view::{
        DiskObjects, MAX_OTHER_CLAIMS,
        options::{self, FailoverMode, OptionError},
    },
};

/// Whether the pod's node can still write to anything. A VM that is off writes to no shared volume.
#[derive(Clone, Copy, PartialEq)]
pub enum Vm {
    MayRun,
    Off,
}

fn cannot_fence(cause: String, remedy: impl Into<String>) -> Option<Gap> {
    Some(Gap::new(GapReason::CannotFence, cause, remedy))
}

/// The first obstacle among the pod's inline volumes and its `disks` of our driver.
pub fn of_own_volumes(pod: &Pod, disks: &[&DiskObjects], vm: Vm) -> Option<Gap> {
    if let Some(gap) = disks.iter().filter(|disk| !disk.is_multi_node()).find_map(|disk| of_disk(pod, disk)) {
        return Some(gap);
    }
    if let Some(volume) = &pod.inline_disk {
        return cannot_fence(format!("its inline volume {volume} cannot be fenced"), "give it a claim");
    }
    if let Some(volume) = pod.inline_share.as_ref().filter(|_| vm == Vm::MayRun) {
        let remedy = format!("mount that read-only, or give it a claim with the annotation {}=true", keys::FAILOVER);
        return cannot_fence(format!("it could go on writing to its inline volume {volume}"), remedy);
    }
    let shared = disks.iter().filter(|disk| has_several_writers(disk) && !options::allows_second_writer(disk));
    let mut claims = shared.flat_map(|disk| disk.claims()).map(|claim| claim.key());
    let written = claims.find(|claim| pod.claims.contains(claim) && may_write(pod, claim, vm));
    written.and_then(|claim| still_writable(&claim))
}

fn of_disk(pod: &Pod, disk: &DiskObjects) -> Option<Gap> {
    let name = disk.name();
    let off = |cause: String, remedy: &str| Some(Gap::new(GapReason::FailoverOff, cause, remedy));
    match options::failover_mode(disk) {
        Ok(FailoverMode::Off) => off(
            format!("claim {name} lacks the annotation {}=true", keys::FAILOVER),
            "add it there, or to its StorageClass",
        ),
        Err(OptionError { key, object, fault }) => off(format!("{key} of {object} {fault}"), fault.remedy()),
        Ok(_) if disk.volume_attachments_on(&pod.node).any(|attachment| attachment.inline.is_some()) => {
            cannot_fence(format!("the disk of claim {name} is also used as an inline volume"), "stop that pod")
        }
        Ok(_) => None,
    }
}

/// The obstacle of a pod that has more claims of other drivers than are read before a fence.
pub fn of_claim_count(other_claims: usize) -> Option<Gap> {
    let cause = format!("it has more than {MAX_OTHER_CLAIMS} claims of other drivers");
    cannot_fence(cause, "use fewer").filter(|_| other_claims > MAX_OTHER_CLAIMS)
}

/// The obstacle that a claim of another driver than `driver` is.
pub fn of_other_claim(pod: &Pod, claim: &str, sharing: Sharing, driver: &str, vm: Vm) -> Option<Gap> {
    match sharing {
        Sharing::OneWriter => cannot_fence(
            format!("claim {claim} allows one writer and is not of driver {driver}, so it cannot be fenced"),
            "move its data to a disk of that driver",
        ),
        Sharing::Writers { opted_in: false } if may_write(pod, claim, vm) => still_writable(claim),
        Sharing::Writers { .. } | Sharing::Readers => None,
    }
}

/// The first thing that would keep the pod from being failed over and replaced, wherever it could then run.
pub(super) fn of_pod(volumes: &PodVolumes<'_>, driver: &str) -> Option<Gap> {
    let PodVolumes { pod, disks, other_claims } = volumes;
    if volumes.single_node_disks().next().is_none() {
        return cannot_fence(
            "it has only multi-node volumes, which are never fenced".into(),
            "run it on several nodes",
        );
    }
    let observed = || {
        let disk =
            volumes.single_node_disks().find(|disk| options::failover_mode(disk) == Ok(FailoverMode::Observe))?;
        let cause = format!("claim {} has {}=observe", disk.name(), keys::FAILOVER);
        Some(Gap::new(GapReason::FailoverOff, cause, "set that to true"))
    };
    let ownerless = Gap::new(GapReason::NoOwner, "no controller would replace it", "run it from a StatefulSet");
    of_own_volumes(pod, disks, Vm::MayRun)
        .or_else(|| of_claim_count(other_claims.len()))
        .or_else(|| other_claims.iter().find_map(|(claim, it)| of_other_claim(pod, claim, *it, driver, Vm::MayRun)))
        .or_else(observed)
        .or(pod.owner.is_none().then_some(ownerless))
}

/// Why the pod's successor might not start although the pod is failed over. One that `is_warm` is steered to its replicas.
pub fn of_successor(pod: &Pod, driver: &str, is_warm: bool) -> Option<Gap> {
    if pod.too_many_peer_terms {
        let cause = "it has too many terms of required affinity or topology spread to tell where it could run";
        return Some(Gap::new(GapReason::TooManyTerms, cause, "narrow them, or make them preferred"));
    }
    let (key, value) = (keys::FENCED_TAINT.into(), Some(driver.into()));
    let may_return = !is_warm && pod.tolerates(&Taint { key, value, effect: "NoSchedule".into(), time_added: None });
    let cause =
        format!("it tolerates the taint {}, so its successor could be put on the lost node", keys::FENCED_TAINT);
    may_return.then(|| Gap::new(GapReason::ToleratesFence, cause, "narrow its tolerations"))
}

/// The obstacle of a pod that shares a disk with `other`, which cannot be failed over.
pub fn of_shared_disk(other: &Pod) -> Gap {
    let cause = format!("it shares a disk with pod {}, which cannot be failed over", other.meta.name);
    Gap::new(GapReason::SharedWithOtherPod, cause, "protect that pod too")
}

fn may_write(pod: &Pod, claim: &str, vm: Vm) -> bool {
    vm == Vm::MayRun && !pod.read_only_claims.iter().any(|read_only| read_only == claim)
}

fn has_several_writers(disk: &DiskObjects) -> bool {
    let read_only = AccessMode::MultiNodeReaderOnly;
    disk.is_multi_node() && disk.sources().any(|it| it.capability.access_mode != read_only && !it.capability.read_only)
}

fn still_writable(claim: &str) -> Option<Gap> {
    cannot_fence(
        format!("it could go on writing to claim {claim}, which allows several writers and is not fenced"),
        format!(
            "mount that read-only, or give it the annotation {}=true if the old pod and its successor may both write",
            keys::FAILOVER
        ),
    )
}
