//! What the nodes' plugins have reported about the disk.
//!
//! `status.volumesInUse` is no evidence that a node has stopped writing: a kubelet that restarts between the unpublish
//! and the unstage of a volume forgets the staging mount. The plugin's `releasedEpoch` is, and it never becomes untrue,
//! so a cached copy is as good as a fresh one.

use std::time::Duration;

use diskmoor_api::{DiskReport, ReleaseOutcome, ReleaseReply, ReleaseRequest, keys};
use diskmoor_types::NodeName;

use super::DiskFacts;
use crate::{
    names,
    objects::{AzAttachment, DriverNode},
    reason::{Blocked, Reason},
};

impl<'a> DiskFacts<'a> {
    /// The node's AzDriverNode, if its plugin reports on disks.
    pub fn reporting_plugin(&self, node: &NodeName) -> Option<&'a DriverNode> {
        self.objects.nodes.get(node)?.driver_node.as_deref().filter(|it| it.reports_disks && self.has_roles())
    }

    /// Whether the node is up and has a plugin that answers requests, or will once it has restarted.
    pub fn has_plugin(&self, node: &NodeName) -> bool {
        self.reporting_plugin(node).is_some() && self.nodes.get(node).is_some_and(|it| it.ready)
    }

    /// Whether the node's plugin can be expected to answer now. A plugin is unregistered while it restarts, and its
    /// refusal holds meanwhile.
    pub fn can_ask(&self, node: &NodeName) -> bool {
        let is_registered = self.nodes.get(node).is_some_and(|it| it.csi_id.is_some());
        self.has_plugin(node) && (is_registered || self.refusal_of(node).is_some())
    }

    /// The plugin's last answer, if that names a user of the disk.
    pub fn refusal_of(&self, node: &NodeName) -> Option<&'a ReleaseReply> {
        self.last_reply(node).filter(|reply| matches!(reply.outcome, ReleaseOutcome::Published | ReleaseOutcome::Held))
    }

    pub fn last_reply(&self, node: &NodeName) -> Option<&'a ReleaseReply> {
        self.disk_report(node)?.reply.as_ref()
    }

    pub fn disk_report(&self, node: &NodeName) -> Option<&'a DiskReport> {
        self.objects.plugin_report(node).filter(|_| self.has_roles())
    }

    /// The request to release the disk that stands in the node's AzDriverNode.
    pub fn release_request(&self, node: &NodeName) -> Option<&'a ReleaseRequest> {
        self.objects.driver_node_of(node)?.requests.iter().find(|request| request.volume_id == self.id.as_str())
    }

    /// Whether the node's plugin reports a mount of the disk.
    pub fn is_staged(&self, node: &NodeName) -> bool {
        self.disk_report(node).is_some_and(|report| report.staged_epoch.is_some())
    }

    /// Whether the node's kubelet or its plugin shows any sign of using the disk.
    pub fn shows_use(&self, node: &NodeName) -> bool {
        self.is_in_use(node) || self.is_staged(node)
    }

    /// Whether `primary` has noted a mount on the node, whose report has since been deleted. That has not ended the mount.
    pub fn has_lost_report(&self, primary: &AzAttachment, node: &NodeName) -> bool {
        primary.status.annotation.get(names::STAGED_ON_NOTE).is_some_and(|noted| node == noted)
            && !self.has_plugin_status(node)
    }

    /// Whether the plugin has released the record's epoch. A plugin speaks only for the VM that it runs on.
    pub fn has_released_record(&self, record: &AzAttachment) -> bool {
        self.has_roles() && self.former_vm(record).is_none() && self.has_released(&record.node, record.epoch())
    }

    /// Whether the record has waited its time for some plugin. This ends the wait for a request that cannot be written.
    pub fn has_waited_for_plugin(&self, record: &AzAttachment) -> bool {
        let blocked = record.status.condition(keys::BLOCKED_CONDITION);
        let waiting = blocked.filter(|blocked| blocked.reason == Reason::AwaitingPlugin.name());
        waiting.is_some_and(|blocked| self.now.since(blocked.last_transition_time.0) > REPLY_TIMEOUT)
    }

    /// Why a dangling disk stays on a node, if its plugin has refused to release it or has not answered in time.
    pub fn blocked_by_open_device(&self, node: &NodeName) -> Option<Blocked> {
        let request = self.release_request(node).filter(|_| self.has_plugin(node))?;
        match self.last_reply(node) {
            Some(reply) if reply.outcome != ReleaseOutcome::Released => Some(Blocked::held_open(node, &reply.message)),
            Some(reply) if reply.request_time == request.time => None,
            _ => (self.now.since(request.time.0) >= REPLY_TIMEOUT).then(|| Blocked::plugin_silent(node)),
        }
    }
}

/// How long a plugin has to answer.
pub(in crate::planner) const REPLY_TIMEOUT: Duration = Duration::from_secs(5);
