//! After the fence: lets the pods go elsewhere, and takes the node back once it is clean.

use std::time::Duration;

use diskmoor_api::{FencedDisk, keys};

use super::{SLOW_POLL, Scene, Stake};
use crate::{
    plan::{Planner, intent::Intent},
    pod::Pod,
    step::{Change, Edit, Kind, Notice, Reread},
    view::Report,
};

/// Kubernetes deletes a released disk's VolumeAttachment at once, unless it has lost track of it.
const ORPHANED_AFTER: Duration = Duration::from_secs(60);
/// How often the VM of a deleted node is read, while the node may still have fenced disks mounted.
const VM_POLL: Duration = Duration::from_secs(30);

impl<'a> Planner<'a> {
    pub(super) fn release(&mut self, scene: &Scene<'a>) {
        for pod in self.view.pods.iter().filter(|pod| scene.is_doomed(pod)) {
            if is_cut_off(scene, pod) && self.fresh(scene.node, Reread::Known).is_ok() {
                let message = format!(
                    "Its disks are fenced from node {}, so it is deleted without the kubelet's word.",
                    scene.node
                );
                let notice = Notice { warning: true, reason: "FailedOver", message };
                self.change(Kind::Pod, &pod.meta, Change::ForceDelete, Some(notice));
            }
        }

        let mut free: Vec<&Stake> = scene.stakes.iter().filter(|stake| stake.is_confirmed()).collect();
        // Such a pod keeps the fenced record, through its VolumeAttachment, until the node is back and clean. Deleting it
        // would only bring its successor here too.
        let is_down = scene.vigil.host.is_some() && scene.vigil.silence >= Some(self.policy.failover.fence_after);
        let mut kept = free.clone();
        kept.retain(|stake| is_down && stake.view.attachments_on(scene.node).any(|it| !it.meta.deleting));
        for pod in self.pods_using(&kept).into_iter().filter(|pod| !scene.is_doomed(pod)) {
            let message = format!(
                "The pod was put on node {} after its disk had been fenced there. Keep it off that node, which has the \
                 taint {}, and force-delete it.",
                scene.node,
                keys::FENCED_TAINT
            );
            self.remark(Kind::Pod, &pod.meta, true, "FailoverBlocked", message);
        }
        free.retain(|stake| self.pods_using(&[stake]).is_empty());
        // A kubelet that is back keeps its own list, and takes the entry out once it has unmounted.
        if scene.alive {
            return;
        }
        if let Some(host) = &scene.vigil.host {
            let mut left = host.in_use.clone();
            left.retain(|(_, disk)| disk.as_ref().is_none_or(|disk| free.iter().all(|stake| !stake.is_disk(disk))));
            if left.len() < host.in_use.len() {
                let names = left.into_iter().map(|(name, _)| name).collect();
                return self.change(Kind::Node, &host.meta, Change::InUse(names), None);
            }
        }
        for stake in free {
            let overdue = stake.fence().is_some_and(|fence| self.since(fence.since.0) >= ORPHANED_AFTER);
            for attachment in stake.view.attachments_on(scene.node).filter(|attachment| !attachment.meta.deleting) {
                if (overdue || scene.vigil.host.is_none()) && self.fresh(scene.node, Reread::Known).is_ok() {
                    self.change(Kind::Attachment, &attachment.meta, Change::Delete, None);
                }
            }
        }
    }

    /// Deletes the AzDriverNode of a Node that is gone. One that lists fenced disks stays, in case its kubelet returns.
    fn forget(&mut self, scene: &Scene<'a>) {
        let Some(report) = scene.vigil.report.as_ref().filter(|it| it.fenced.is_empty() && !it.meta.deleting) else {
            return;
        };
        if !scene.vigil.disks.is_empty() {
            self.wake_at(self.after(SLOW_POLL));
        } else if self.fresh(scene.node, Reread::Known).is_ok() {
            self.change(Kind::Report, &report.meta, Change::Delete, None);
        }
    }

    /// The uids of the entries whose VM the cloud has shown stopped or gone, so that it has no mount left. The cloud is
    /// asked only once the Node or the AzDriverNode has been deleted. Until then the node is expected to boot again.
    fn ended_with_their_vm(&mut self, scene: &Scene<'a>, report: &'a Report) -> Vec<&'a String> {
        if scene.vigil.host.is_some() && !report.meta.deleting {
            return Vec::new();
        }
        // With no VM to ask about, only an operator who has deleted both objects can know.
        let is_given_up = scene.vigil.host.is_none() && report.meta.deleting;
        let without_vm = report.fenced.iter().filter(|it| it.vm.is_none() && is_given_up).map(|it| &it.uid);
        let entries =
            || report.fenced.iter().filter_map(|it| Some((&it.uid, (it.vm.as_ref()?, it.volume_id.as_str()))));
        self.poll_power(scene, &Vec::from_iter(entries().map(|(_, place)| place)), VM_POLL * 4, false);
        let Some(reading) = &scene.vigil.power else { return without_vm.collect() };
        let ended =
            entries().filter(|(uid, (vm, disk))| reading.query.after.contains(*uid) && reading.shows_off(vm, disk));
        ended.map(|(uid, _)| uid).chain(without_vm).collect()
    }

    pub(super) fn readmit(&mut self, scene: &Scene<'a>) {
        let under_way = scene.fenced().any(|(stake, ..)| !stake.is_confirmed())
            || self.view.pods.iter().any(|pod| scene.is_doomed(pod));
        let (host, report) = (scene.vigil.host.as_ref(), scene.vigil.report.as_deref());
        let listed = report.map_or(&[][..], |report| &report.fenced);
        let ended = report.map(|report| self.ended_with_their_vm(scene, report)).unwrap_or_default();
        let stands = |entry: &&FencedDisk| {
            let boot_id = host.map(|host| host.boot_id.as_str());
            let clean = ended.contains(&&entry.uid) || report.is_some_and(|it| it.is_clean(entry, boot_id));
            let mut records = scene.vigil.disks.iter().filter_map(|view| Some((view, view.record_on(scene.node)?)));
            match records.find(|(_, record)| record.meta.uid == entry.uid) {
                // The node came back between the listing and the revocation, or the request to detach was withdrawn.
                Some((view, record)) if self.for_disk(view).intent(record) != Intent::Leave => !scene.alive,
                Some((_, record)) => !(clean && record.is_cut_off()),
                None => !clean,
            }
        };
        let left: Vec<FencedDisk> = listed.iter().filter(stands).cloned().collect();
        if let Some(report) = report {
            if left.len() < listed.len() {
                return self.change(Kind::Report, &report.meta, Change::Fenced(left), None);
            }
            // Each of our own writes of the list does this too, but someone else may have written it.
            let _ = self.edit(Kind::Report, &report.meta, Edit::guarding_fenced(&report.meta, listed));
        }
        let Some(host) = host else { return self.forget(scene) };
        if under_way || !left.is_empty() {
            // Also if someone has taken it off.
            let _ = self.taint(scene);
            if scene.alive && !under_way {
                let message = format!(
                    "Node {} is back, and keeps the taint {} until its plugin reports the fenced disks unmounted. If that \
                     does not happen, reboot it.",
                    scene.node,
                    keys::FENCED_TAINT
                );
                self.announce(scene, &[], "AwaitingCleanup", &message);
            }
            return;
        }
        // Another driver's controller may have set it.
        let mut taints = host.standing.taints.clone();
        taints.retain(|taint| taint.key != keys::FENCED_TAINT || taint.value.as_ref() != Some(&self.policy.driver));
        if scene.alive && taints.len() < host.standing.taints.len() {
            let notice = Notice { warning: false, reason: "NodeReadmitted", message: "It is back and clean.".into() };
            self.change(Kind::Node, &host.meta, Change::Taints(taints), Some(notice));
        }
    }
}

/// Whether the pod can write to none of its single-writer disks.
fn is_cut_off(scene: &Scene<'_>, pod: &Pod) -> bool {
    let mut stakes = scene.stakes.iter().filter(|stake| stake.is_used_by(pod));
    stakes.all(|stake| stake.is_confirmed() || (stake.record.is_none() && !stake.claimed))
}
