//! Direct attach: with `attachRequired: false` on the CSIDriver, Kubernetes makes no VolumeAttachment and the kubelet lists
//! nothing in `status.volumesInUse`. A pod that is bound to a node takes the place of the first, and a Primary that its plugin
//! has not released takes that of the second.

use diskmoor_api::{Role, Writer};

use super::{DiskObjects, Node};
use crate::{
    config::Config,
    objects::{AzAttachment, Pod, Pv, RecordOrigin},
    safeguard::Safeguard,
};

impl DiskObjects {
    /// The pods that ask for the disk themselves. A pod that has it mounted goes on asking after the cluster has left direct
    /// mode, since Kubernetes can take minutes to make its VolumeAttachment and its kubelet does not list the mount.
    pub fn requesting_pods(&self) -> impl Iterator<Item = &Pod> {
        let has_mount = |pod: &Pod| {
            self.record_on(&pod.node).is_some_and(|it| it.is_used_directly() || self.has_unlisted_mount(it))
                && self.is_staged_on(&pod.node)
        };
        let pods = self.pods.iter().map(AsRef::as_ref);
        pods.filter(move |pod| (self.is_direct || has_mount(pod)) && self.pv_used_by(pod).is_some())
    }

    pub fn requesting_pod_on(&self, node: &str) -> Option<&Pod> {
        self.requesting_pods().find(|pod| pod.node == node)
    }

    /// The PersistentVolume through which the pod has the disk. One that is only reserved for a claim names no uid.
    pub fn pv_used_by(&self, pod: &Pod) -> Option<&Pv> {
        let mut bound = self.pvs.iter().map(AsRef::as_ref).filter(|pv| !pv.released);
        bound.find(|pv| pv.claim.as_ref().is_some_and(|it| !it.uid.is_empty() && pod.claims.contains(&it.key())))
    }

    /// Whether pods decide anything for this disk, so that a fresh read has to cover them.
    pub fn depends_on_pods(&self, config: &Config) -> bool {
        self.is_direct
            || self.records.iter().any(|record| record.is_used_directly() || self.has_unlisted_mount(record))
            || self.volume_attachments.iter().any(|attachment| self.may_be_orphaned(attachment))
            || self.writers().any(|writer| self.may_have_unreported_mount(&writer.node_name))
            // Another driver's plugin never reports, and its ordinary detaches must not each cost a list of pods.
            || (config.capabilities.roles && self.records.iter().any(|record| self.leaves_without_report(record)))
            || self.nodes_with_unmet_release().next().is_some()
    }

    /// Whether the node may have a mount from direct mode that its Node does not list, and that its plugin cannot report. A
    /// record that was removed by force has taken its notes with it, so its grant is reason enough.
    pub fn may_have_unreported_mount(&self, name: &str) -> bool {
        let is_unreported = |node: &Node| !(node.in_use || (node.ready && self.has_plugin_status(name)));
        let may_have_mount =
            |it: &AzAttachment| it.is_used_directly() && !it.is_cut_off() && it.effective_role() != Some(Role::Replica);
        let has_lost_record = |writer: &Writer| !self.records.iter().any(|record| record.meta.uid == writer.uid);
        self.nodes.get(name).is_some_and(is_unreported)
            && (self.record_on(name).is_some_and(may_have_mount)
                || self.writers().any(|writer| writer.node_name == name && has_lost_record(writer)))
    }

    /// Whether the record is to take the disk from a Ready node whose plugin's report is missing. It may have taken the place of
    /// a record that was removed by force, and then only a pod there hints at a mount from direct mode.
    pub fn leaves_without_report(&self, record: &AzAttachment) -> bool {
        let node = &record.node;
        let has_deleted_attachment = || self.volume_attachments_on(node).any(|attachment| attachment.meta.deleting);
        (record.meta.deleting || record.origin == RecordOrigin::Cleanup || has_deleted_attachment())
            && record.effective_role() != Some(Role::Replica)
            && !record.detach_has_begun()
            && self.nodes.get(node).is_some_and(|it| it.ready && it.csi_id.is_some() && !it.in_use)
            && !self.has_plugin_status(node)
    }

    /// Whether the node has an AzDriverNode in which its plugin has described itself.
    pub fn has_plugin_status(&self, node: &str) -> bool {
        self.driver_node_of(node).is_some_and(|driver_node| driver_node.reports_disks || driver_node.has_heartbeat)
    }

    fn is_staged_on(&self, node: &str) -> bool {
        self.plugin_report(node).is_some_and(|report| report.staged_epoch.is_some())
    }

    /// Whether the plugin reports a mount of this Primary that the Node does not list. A kubelet that first saw its pod in
    /// direct mode makes such a mount, even if the mode has changed by then.
    fn has_unlisted_mount(&self, record: &AzAttachment) -> bool {
        self.stands_for_primary(record)
            && self.nodes.get(&record.node).is_some_and(|node| !node.in_use)
            && self.is_staged_on(&record.node)
    }

    /// Whether the record is a Primary, or may take the place of one that was removed. Such a record has no role yet, and only
    /// the plugin's report tells whether it has a mount.
    fn stands_for_primary(&self, record: &AzAttachment) -> bool {
        let node = &record.node;
        let may_have_mount = || !record.is_cut_off() && (self.is_staged_on(node) || !self.has_plugin_status(node));
        record.effective_role().map_or_else(may_have_mount, |role| role == Role::Primary)
    }

    /// Whether the node may have a mount that no kubelet lists, and its plugin has not said otherwise. In direct mode that is
    /// true of every Primary, since a pod can come, mount the disk and be force-deleted before a controller has seen it.
    pub fn awaits_release_on(&self, name: &str) -> bool {
        let Some((record, node)) = self.record_on(name).zip(self.nodes.get(name)) else { return false };
        let is_leftover = node.csi_id.is_none() && self.volume_attachments.iter().any(|it| it.node == name);
        let may_serve_pods = (record.origin == RecordOrigin::VolumeAttachment && !is_leftover)
            || node.driver_node.as_ref().is_some_and(|driver_node| driver_node.by_plugin);
        let is_on_another_vm = record.vm().zip(node.vm.as_ref()).is_some_and(|(stored, current)| stored != *current);
        (record.is_used_directly() || (self.is_direct && may_serve_pods))
            && self.stands_for_primary(record)
            && !is_on_another_vm
            && !self.has_released(name, record.epoch())
            && Safeguard::DirectRelease.stands()
    }
}
