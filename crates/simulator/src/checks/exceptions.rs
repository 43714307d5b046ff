//! The exceptions under which a disk may be detached from a node that has it mounted.

use std::time::Duration;

use diskmoor_api::keys;
use diskmoor_core::names;
use serde_json::Value;

use super::READ_AND_WRITE;
use crate::{
    actions::vm_of,
    api::{Kind, Object},
    cluster::staging::Staging,
    world::{DRIVER, World},
};

impl World {
    /// Notes the mounts that an exception applies to: a fence, an operator's force, a deleted VolumeAttachment or pod on a
    /// node that is not Ready, or the loss of every object that shows the mount.
    pub(crate) fn note_forfeits(&mut self) {
        let mut kubelets = std::mem::take(&mut self.kubelets);
        for (node, kubelet) in &mut kubelets {
            // A disk that was opened by hand is safe only as a dangling one, and only where a plugin can be asked.
            for (disk, may_be_detached) in &mut kubelet.plugin.opened_by_hand {
                let can_ask = self.api.get(Kind::Node, node).is_some_and(|it| it.is_ready())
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
                let record = self.record_on(node, disk);
                let forced =
                    record.as_ref().is_some_and(|it| it.has("status.fence") || it.note(keys::FORCE_DETACH).is_some());
                let released = || self.lacks_live_attachment(node, disk);
                let is_unnoted = !self.is_direct()
                    && self.history.lost_notes.contains(disk)
                    && record.as_ref().is_none_or(|it| it.at("status.annotation")[names::DIRECT_NOTE].is_null());
                // A VolumeAttachment says nothing of a mount that was made without one, for as long as its pod is there.
                // Outside direct mode nothing tells the two kinds apart without the Node, or without both note and report.
                let can_tell = || {
                    let has_trace = !is_unnoted || self.is_reported_staged(node, disk);
                    self.is_direct() || (self.api.get(Kind::Node, node).is_some() && has_trace)
                };
                let is_kept = || can_tell() && is_direct.get(disk) == Some(&true) && self.has_pod_with(node, disk);
                let is_given_up = || released() && !is_kept();
                // Nothing in the cluster shows a leftover mount once its pod, its record and its node's AzDriverNode have gone.
                // If direct mode ends before a removed record's successor has noted it, it passes for one that a kubelet forgot.
                let is_untraceable = || {
                    (is_unnoted || (self.api.get(Kind::Report, node).is_none() && record.is_none()))
                        && !self.has_pod_with(node, disk)
                        && is_direct.get(disk) == Some(&true)
                        && released()
                };
                *may_be_detached = forced || is_untraceable() || (self.is_down(node) && is_given_up());
            }
        }
        self.kubelets = kubelets;
    }

    /// Notes the records that nothing asks for on a node that is not Ready, whether they have a mount or not.
    pub(super) fn note_given_up_records(&mut self) {
        let is_given_up = |node: &str, disk: &str| {
            let has_direct_mount = || {
                let kubelet = self.kubelets.get(node).filter(|_| self.api.get(Kind::Node, node).is_some());
                kubelet.is_some_and(|it| it.mounts.contains_key(disk) && it.is_direct.get(disk) == Some(&true))
            };
            let is_kept = || (self.is_direct() || has_direct_mount()) && self.has_pod_with(node, disk);
            self.is_down(node) && self.lacks_live_attachment(node, disk) && !is_kept()
        };
        let records = self.api.iter(Kind::Record).filter(|record| is_given_up(record.node(), record.disk()));
        let (now, uids) = (self.now(), Vec::from_iter(records.map(|record| record.uid().to_owned())));
        self.history.given_up_until.values_mut().for_each(|until| *until = now.min(*until));
        self.history.given_up_until.extend(uids.into_iter().map(|uid| (uid, Duration::MAX)));
    }

    /// Notes a mount that began after the read on which its record's detach rests. No plugin is asked on a node that is
    /// down, so only the stored detach keeps it from mounting.
    pub(super) fn note_overtaken_mount(&mut self, record: &Object) {
        let earliest_read = self.now().saturating_sub(READ_AND_WRITE);
        let was_given_up = self.history.given_up_until.get(record.uid()).is_some_and(|until| *until >= earliest_read);
        let is_first_try = !record.has("status.detach");
        let Some(kubelet) = self.kubelets.get_mut(record.node()).filter(|_| was_given_up && is_first_try) else {
            return;
        };
        if let Some(mount) = kubelet.mounts.get_mut(record.disk()) {
            mount.may_be_detached = true;
        }
        if let Some(Staging::Granted(.., may_be_detached)) = kubelet.staging.get_mut(record.disk()) {
            *may_be_detached = true;
        }
    }

    fn is_reported_staged(&self, node: &str, disk: &str) -> bool {
        let is_staged = |entry: &Value| entry["volumeId"] == disk && !entry["stagedEpoch"].is_null();
        self.api.get(Kind::Report, node).is_some_and(|report| report.list("status.disks").iter().any(is_staged))
    }

    fn is_down(&self, node: &str) -> bool {
        self.api.get(Kind::Node, node).is_none_or(|it| !it.is_ready())
    }

    fn lacks_live_attachment(&self, node: &str, disk: &str) -> bool {
        let attachment = self.api.get(Kind::Attachment, &names::volume_attachment(DRIVER, disk, node));
        attachment.is_none_or(|attachment| attachment.is_deleting())
    }
}
