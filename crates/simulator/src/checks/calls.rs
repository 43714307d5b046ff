//! Checks of what a controller asks of the cloud.

use std::time::Duration;

use diskmoor_api::keys;
use diskmoor_core::names;
use diskmoor_types::Update;

use super::Promise;
use crate::{
    actions::vm_of,
    api::{Kind, Object},
    cloud::{FOREIGN_DISK, OUTSIDER},
    cluster::staging::Staging,
    world::{DRIVER, World},
};

impl World {
    pub(crate) fn check_update(&mut self, node: &str, update: &Update) {
        for attach in &update.attach {
            let disk = attach.disk.id.as_str();
            if !self.history.may_attach.contains(&(node.into(), disk.into())) {
                self.violate(
                    Promise::RecordOutlivesAttach,
                    format!("{disk} is attached to {node} with no intent stored"),
                );
            }
        }
        for detach in &update.detach {
            let disk = detach.disk.as_str();
            let mount = self.kubelets.get(node).and_then(|kubelet| kubelet.mounts.get(disk));
            let key = (node.to_owned(), disk.to_owned());
            let defect = if disk == FOREIGN_DISK || node == OUTSIDER {
                "which is none of our business"
            } else if mount.is_some_and(|mount| mount.is_live && !mount.may_be_detached) {
                "which has it mounted"
            } else if self.kubelets.get(node).is_some_and(|it| it.plugin.opened_by_hand.get(disk) == Some(&false)) {
                "whose plugin finds it open"
            } else if !self.history.may_detach.contains(&key) && !self.history.may_attach.contains(&key) {
                "with no intent stored"
            } else {
                continue;
            };
            self.violate(Promise::NothingDestructiveOnACache, format!("{disk} is detached from {node}, {defect}"));
        }
    }

    /// An update that `process` sent at `sent_at` has reached the VM. Only a controller that leads alone can keep a disk
    /// off a VM until then.
    pub(crate) fn check_landing(&mut self, node: &str, update: &Update, process: usize, sent_at: Duration) {
        let Some(vm) = self.cloud.vms.get(node).filter(|_| self.processes.len() == 1 && self.leads(process)) else {
            return;
        };
        let is_pulled = |disk: &&str| {
            let mount = self.kubelets.get(node).and_then(|kubelet| kubelet.mounts.get(*disk));
            let has_returned = self.history.changed.get(&(vm.unique_id.clone(), (*disk).into())) > Some(&sent_at);
            let is_noted = !self.history.lost_notes.iter().any(|lost| lost == disk);
            has_returned && is_noted && mount.is_some_and(|mount| mount.is_live && !mount.may_be_detached)
        };
        if let Some(disk) = update.detach.iter().map(|detach| detach.disk.as_str()).find(is_pulled) {
            let detail = format!("a late request detaches {disk} from {node}, which has it mounted again");
            self.violate(Promise::NothingDestructiveOnACache, detail);
        }
    }

    pub(crate) fn check_power_off(&mut self, node: &str) {
        if !self.history.may_power_off.contains(node) {
            self.violate(
                Promise::NothingDestructiveOnACache,
                format!("VM {node} is stopped with no such fence stored"),
            );
        }
    }

    /// Checks that a resize races no attach or detach. Only a single leader can keep a disk's operations apart.
    pub(crate) fn check_resize(&mut self, disk: &str) {
        let filling = self.api.iter(Kind::Content).any(|content| {
            let snapshot =
                self.snapshot(&format!("/snapshots/snapshot-{}", content.text("spec.volumeSnapshotRef.uid")));
            content.text("spec.source.volumeHandle") == disk
                && !content.is_deleting()
                && snapshot.is_some_and(|it| !it.ready)
        });
        let racing = self.history.updating.get(disk).is_some_and(|update| update.strong_count() > 0);
        if (filling || racing) && self.processes.len() == 1 {
            let other = if filling { "a snapshot of it is being filled" } else { "it is being attached or detached" };
            self.violate(Promise::NothingDestructiveOnACache, format!("{disk} is resized while {other}"));
        }
    }

    /// Checks the deletion of a disk or a snapshot.
    pub(crate) fn check_deletion(&mut self, handle: &str) {
        let history = &self.history;
        if handle == FOREIGN_DISK || (history.owned.contains(handle) && !history.pending_deletion.contains(handle)) {
            self.violate(
                Promise::NothingDestructiveOnACache,
                format!("{handle} is deleted, and nobody asked for that"),
            );
        }
    }

    /// Notes the mounts that an exception applies to: a fence, an operator's force, a deleted VolumeAttachment or pod on a
    /// node that is not Ready, or the loss of every object that shows the mount.
    pub(crate) fn note_forfeits(&mut self) {
        let mut kubelets = std::mem::take(&mut self.kubelets);
        for (node, kubelet) in &mut kubelets {
            // A disk that was opened by hand is safe only as a dangling one, and only where a plugin can be asked.
            for (disk, may_be_detached) in &mut kubelet.plugin.opened_by_hand {
                let can_ask = self.api.get(Kind::Node, node).is_some_and(|it| it.is_ready())
                    && self.api.get(Kind::CsiNode, node).is_some()
                    && self.api.get(Kind::Report, node).is_some_and(|it| it.has("status.reportsDisksSince"));
                let is_cleanup = |it: &Object| it.note(keys::DETACH_REQUEST) == Some(names::CLEANUP_REQUESTER);
                let mut records =
                    self.api.iter(Kind::Record).filter(|it| (vm_of(it.node()), it.disk()) == (node, disk));
                *may_be_detached |= !can_ask || records.any(|it| !is_cleanup(it));
            }
            let is_direct = &kubelet.is_direct;
            let live = kubelet.mounts.iter_mut().filter(|(_, mount)| mount.is_live);
            let under_way = kubelet.staging.iter_mut().filter_map(|(disk, staging)| match staging {
                Staging::Granted(.., may_be_detached) => Some((disk, may_be_detached)),
                Staging::Called => None,
            });
            let mounts = live.map(|(disk, mount)| (disk, &mut mount.may_be_detached)).chain(under_way);
            for (disk, may_be_detached) in mounts.filter(|(_, may_be_detached)| !**may_be_detached) {
                let forced = self
                    .record_on(node, disk)
                    .is_some_and(|it| it.has("status.fence") || it.note(keys::FORCE_DETACH).is_some());
                let released = || {
                    let attachment = self.api.get(Kind::Attachment, &names::volume_attachment(DRIVER, disk, node));
                    attachment.is_none_or(|attachment| attachment.is_deleting())
                };
                // A VolumeAttachment says nothing of a mount that was made without one, for as long as its pod is there.
                // Outside direct mode a deleted Node gives up every mount, since nothing then tells the two kinds apart.
                let can_tell = self.is_direct() || self.api.get(Kind::Node, node).is_some();
                let is_kept = || can_tell && is_direct.get(disk) == Some(&true) && self.has_pod_with(node, disk);
                let is_given_up = || released() && !is_kept();
                // Nothing in the cluster shows a leftover mount once its pod, its record and its node's AzDriverNode have gone.
                // If direct mode ends before a removed record's successor has noted it, it passes for one that a kubelet forgot.
                let is_untraceable = || {
                    let record = self.record_on(node, disk);
                    let is_unnoted = !self.is_direct()
                        && self.history.lost_notes.contains(disk)
                        && record.as_ref().is_none_or(|it| it.at("status.annotation")[names::DIRECT_NOTE].is_null());
                    (is_unnoted || (self.api.get(Kind::Report, node).is_none() && record.is_none()))
                        && !self.has_pod_with(node, disk)
                        && is_direct.get(disk) == Some(&true)
                        && released()
                };
                *may_be_detached = forced
                    || is_untraceable()
                    || (self.api.get(Kind::Node, node).is_none_or(|it| !it.is_ready()) && is_given_up());
            }
        }
        self.kubelets = kubelets;
    }
}
