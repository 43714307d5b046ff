//! Which pods cannot be failed over: those that could still write to a volume after their disks are fenced.

use std::collections::BTreeMap;

use diskmoor_api::keys;

use super::{Scene, Stake};
use crate::{
    claim::Sharing,
    plan::{Flow, Planner, Stop},
    pod::Pod,
    step::Reread,
    trim,
    view::View,
    vigil::MAX_OTHER_CLAIMS,
    wishes,
};

/// Why a pod is not failed over.
#[derive(Clone)]
pub(super) enum Blocker {
    /// One of its disks is about to get its record. That needs nobody's attention.
    NoRecordYet,
    /// The cause and its remedy.
    Lasting(String),
}

impl<'a> Planner<'a> {
    /// By uid, among the pods that have our disks. A VM that is off writes to no shared volume.
    pub(super) fn blocked_pods(&mut self, scene: &Scene<'a>, vm_off: bool) -> Flow<BTreeMap<String, Blocker>> {
        let pods = self.pods_using(&Vec::from_iter(&scene.stakes));
        let mut blocked = BTreeMap::new();
        for pod in &pods {
            blocked.extend(self.blocker(scene, pod, vm_off)?.map(|blocker| (pod.meta.uid.clone(), blocker)));
        }
        // Pods that share a disk go together or not at all.
        loop {
            let (stuck, free): (Vec<&Pod>, Vec<&Pod>) =
                pods.iter().partition(|pod| blocked.contains_key(&pod.meta.uid));
            let shares =
                |one: &Pod, other: &Pod| scene.stakes.iter().any(|it| it.is_used_by(one) && it.is_used_by(other));
            let found = free.iter().find_map(|pod| Some((pod, stuck.iter().find(|other| shares(pod, other))?)));
            let Some((pod, other)) = found else { return Ok(blocked) };
            let blocker = match blocked.get(&other.meta.uid) {
                Some(Blocker::NoRecordYet) => Blocker::NoRecordYet,
                _ => Blocker::Lasting(format!(
                    "it shares a disk with pod {}, which cannot be; see that pod's events",
                    other.meta.name
                )),
            };
            blocked.insert(pod.meta.uid.clone(), blocker);
        }
    }

    fn blocker(&mut self, scene: &Scene<'a>, pod: &Pod, vm_off: bool) -> Flow<Option<Blocker>> {
        let mut stakes = scene.stakes.iter().filter(|stake| stake.is_used_by(pod));
        if let Some(blocker) = stakes.find_map(|stake| disk_blocker(scene, stake)) {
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
        for view in scene.vigil.disks.iter().filter(|view| has_several_writers(view)) {
            let mut keys = view.claims().map(|claim| claim.key()).filter(|key| pod.claims.contains(key));
            if let Some(key) = keys.find(writes).filter(|_| wishes::failover(view) != Ok(true)) {
                return lasting(still_writable(&key));
            }
        }
        let others = scene.vigil.other_claims(pod);
        if others.len() > MAX_OTHER_CLAIMS {
            return lasting(format!("it has more than {MAX_OTHER_CLAIMS} claims of other drivers; use fewer"));
        }
        for key in others {
            self.fresh(scene.node, Reread::Known)?;
            match self.view.fresh.claims.get(key) {
                Some(Sharing::OneWriter) => {
                    let driver = &self.policy.driver;
                    return lasting(format!(
                        "claim {key} allows one writer and is not of driver {driver}, so it cannot be fenced"
                    ));
                }
                Some(Sharing::Writers { opted_in: false }) if writes(key) => return lasting(still_writable(key)),
                Some(Sharing::Writers { .. } | Sharing::Readers) => {}
                // The pod came after the read.
                None => {
                    self.plan.reread = self.plan.reread.max(Some(Reread::Known));
                    return Err(Stop::Later);
                }
            }
        }
        Ok(None)
    }
}

fn disk_blocker(scene: &Scene<'_>, stake: &Stake<'_>) -> Option<Blocker> {
    let name = &stake.name;
    let cause = if !stake.opted_in {
        format!("claim {name} lacks the annotation {}=true; add it", keys::FAILOVER)
    } else if stake.inline {
        format!("the disk of claim {name} is also used as an inline volume; stop that pod")
    } else if stake.claimed && stake.record.is_none() {
        // A VolumeAttachment that cannot get a record is given an error.
        if stake.view.attachments_on(scene.node).all(|it| it.meta.deleting || it.attach_error.is_none()) {
            return Some(Blocker::NoRecordYet);
        }
        format!("the disk of claim {name} has no AzVolumeAttachment to fence it by; see its VolumeAttachment's error")
    } else {
        return None;
    };
    Some(Blocker::Lasting(cause))
}

fn has_several_writers(view: &View) -> bool {
    let read_only = trim::access_mode("ReadOnlyMany");
    view.is_multi_node() && view.sources().any(|it| it.usage.access_mode != read_only && !it.usage.read_only)
}

fn still_writable(claim: &str) -> String {
    format!(
        "it could go on writing to claim {claim}, which allows several writers and is not fenced; mount that read-only, \
         or give it the annotation {}=true if the old pod and its successor may both write",
        keys::FAILOVER
    )
}
