//! Checks of what a controller asks of the cloud.

use std::time::Duration;

use diskmoor_types::Update;

use super::Promise;
use crate::{
    api::Kind,
    cloud::{FOREIGN_DISK, OUTSIDER},
    world::World,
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
            let (key, now) = ((node.to_owned(), disk.to_owned()), self.now());
            self.history.detach_sent_at.insert(key.clone(), now);
            let mount = self.kubelets.get(node).and_then(|kubelet| kubelet.mounts.get(disk));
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
}
