//! Direct mode: what a pod's request is met with, and what a disk waits for once its pods have gone.

use std::time::Duration;

use diskmoor_api::ReleaseOutcome;

use super::{DiskFacts, REPLY_TIMEOUT};
use crate::{
    objects::{AzAttachment, Pod},
    reason::Blocked,
};

/// How long a kubelet is given to unstage a disk by itself, before its plugin is asked to.
pub(in crate::planner) const ASK_AFTER: Duration = Duration::from_secs(2);
/// How long a node that is not Ready keeps a disk that no pod asks for. Kubernetes waits as long to delete a VolumeAttachment.
pub(in crate::planner) const MAX_WAIT_FOR_UNMOUNT: Duration = Duration::from_secs(6 * 60);

impl DiskFacts<'_> {
    /// Why the pod's node is given no record.
    pub fn obstacle_to_pod(&self, pod: &Pod) -> Option<Blocked> {
        let pv = self.pv_used_by(pod)?;
        Blocked::unusable_pv(&pv.meta.name, pv.source.validation_error.as_deref(), pv.meta.deleting).or_else(|| {
            match self.nodes.get(&pod.node) {
                None => Some(Blocked::no_node(&pod.node)),
                Some(node) => node.csi_id.is_none().then(|| Blocked::unregistered(&pod.node, &self.config.driver)),
            }
        })
    }

    /// A pod that may have the disk mounted with no object to show it. It keeps the disk on its node, but asks for nothing.
    pub fn pod_with_unreported_mount(&self, node: &str) -> Option<&Pod> {
        self.pod_on(node).filter(|_| self.has_roles() && self.may_have_unreported_mount(node))
    }

    /// A pod on the node that has the disk's claim, in either mode.
    pub fn pod_on(&self, node: &str) -> Option<&Pod> {
        self.pods.iter().map(AsRef::as_ref).find(|pod| pod.node == node && self.pv_used_by(pod).is_some())
    }

    /// Whether nothing keeps the disk on the record's node but that its plugin has not released it.
    pub fn awaits_only_release(&self, record: &AzAttachment) -> bool {
        let node = &record.node;
        self.awaits_release_on(node) && !(self.is_requested_on(node) || self.is_in_use(node) || record.is_published())
    }

    /// Whether nothing asks for the disk on the record's node any more, although something has used it or asks for its detach.
    pub fn is_abandoned(&self, record: &AzAttachment) -> bool {
        let is_asked_to_detach = record.meta.deleting || record.detach_requested;
        self.is_released(record)
            || (is_asked_to_detach && !self.is_requested_on(&record.node) && !record.is_published())
    }

    /// Whether the record's plugin cannot answer, and the node has had its time or has been declared shut down. A plugin
    /// cannot answer from a node that is down, or once the namespace of the records is being deleted and has taken its
    /// AzDriverNode.
    pub fn is_release_overdue(&self, record: &AzAttachment) -> bool {
        let (node, is_down) = (&record.node, self.is_down(&record.node));
        let cannot_answer = is_down || (record.meta.deleting && !self.has_plugin_status(node));
        (is_down && self.node_infos.get(node).is_some_and(|info| info.scheduling.is_out_of_service()))
            || (cannot_answer && record.pods_gone_at().is_some_and(|time| self.now.since(time) >= MAX_WAIT_FOR_UNMOUNT))
    }

    /// What a record says while it waits for its plugin's release.
    pub fn blocked_until_release(&self, record: &AzAttachment) -> Blocked {
        let node = &record.node;
        if self.is_down(node) {
            return Blocked::unreleased_on_down_node(node);
        }
        let request = self.release_request(node).filter(|request| request.epoch >= record.epoch());
        let reply = self.last_reply(node).filter(|it| request.is_some() && it.outcome != ReleaseOutcome::Released);
        let is_overdue = request.is_some_and(|request| self.now.since(request.time.0) >= REPLY_TIMEOUT);
        match reply {
            Some(reply) => Blocked::held_open(node, &reply.message),
            None if is_overdue || !self.can_ask(node) => Blocked::plugin_silent(node),
            None => Blocked::awaiting_plugin(node),
        }
    }
}
