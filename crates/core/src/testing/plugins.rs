//! The node plugins: their mounts, their reports and their answers.

use std::{fmt::Debug, sync::Arc};

use diskmoor_api::{DiskReport, ReleaseOutcome, ReleaseReply, Role};
use diskmoor_types::DiskId;

use super::{HANDLE, NODES, World};
use crate::objects::{DriverNode, Meta};

/// What one node has of the disk.
#[derive(Clone, Debug, Default)]
pub(crate) struct Plugin {
    /// The plugin answers no request.
    pub(crate) hangs: bool,
    /// Writes through a mount reach the disk. Once the device has gone, they never do again.
    pub(crate) can_write: bool,
    /// What has the device in use beyond the staging mount.
    pub(crate) user: Option<ReleaseOutcome>,
    pub(crate) finding: Option<crate::reservation::Finding>,
}

impl World {
    /// The same world, in which every node runs a plugin that reports on disks.
    pub(crate) fn with_plugins(mut self) -> Self {
        for node in NODES {
            let meta = self.new_meta(Meta { name: node.into(), ..Meta::default() });
            self.node(node).driver_node =
                Some(DriverNode { meta, by_plugin: true, reports_disks: true, ..DriverNode::default() }.into());
            self.plugins.insert(node.into(), Plugin::default());
        }
        self
    }

    pub(crate) fn plugin(&mut self, node: &str) -> &mut Plugin {
        self.plugins.get_mut(node).unwrap()
    }

    pub(crate) fn driver_node(&mut self, node: &str) -> &mut DriverNode {
        Arc::make_mut(self.node(node).driver_node.as_mut().unwrap())
    }

    /// Deletes the Node. Its AzDriverNode stays, and its VM goes on running.
    pub(crate) fn delete_node(&mut self, node: &str) {
        let driver_node = self.disk.nodes.remove(node).unwrap().driver_node.unwrap();
        self.disk.driver_nodes_without_node.insert(node.into(), driver_node);
    }

    pub(crate) fn disk_report(&mut self, node: &str) -> &mut DiskReport {
        self.driver_node(node).disks.entry(DiskId::new(HANDLE)).or_default()
    }

    /// The kubelet lists the disk, and has it staged and published if the node may use it. Says whether it may.
    pub(crate) fn mount(&mut self, node: &str) -> bool {
        self.set_in_use(node, !self.disk.is_direct);
        let is_attached =
            self.disk.is_direct || self.attachment(node).is_some_and(|it| it.attached && !it.meta.deleting);
        if !is_attached || self.role(node) != Some(Role::Primary) || !self.holders.contains(node) {
            return false;
        }
        let epoch = self.record(node).unwrap().epoch();
        let report = self.disk_report(node);
        report.needs_epoch = report.released_epoch >= Some(epoch);
        if report.needs_epoch || report.staged_epoch.is_some_and(|staged| staged != epoch) {
            return false;
        }
        report.staged_epoch = Some(epoch);
        let plugin = self.plugin(node);
        (plugin.can_write, plugin.user) = (true, Some(ReleaseOutcome::Published));
        assert!(self.plugins.values().filter(|it| it.can_write).count() == 1, "two mounts: {:#?}", self.disk);
        true
    }

    pub(crate) fn unmount(&mut self, node: &str) {
        self.forget_mount(node, None);
        self.unstage(node);
    }

    /// The kubelet restarts between the unpublish and the unstage.
    pub(crate) fn forget_mount(&mut self, node: &str, user: Option<ReleaseOutcome>) {
        self.set_in_use(node, false);
        self.plugin(node).user = user;
        self.disk_report(node).needs_epoch = false;
    }

    fn unstage(&mut self, node: &str) {
        let report = self.disk_report(node);
        report.released_epoch = report.released_epoch.max(report.staged_epoch.take());
        self.plugin(node).can_write = false;
    }

    /// Has each plugin answer its request, and says whether any had something new to say.
    pub(super) fn answer_requests(&mut self) -> bool {
        let mut answered = self.config.capabilities.reservations && self.answer_reservations();
        for (node, plugin) in self.plugins.clone().into_iter().filter(|(_, plugin)| !plugin.hangs) {
            if !self.disk.nodes.contains_key(node.as_str()) {
                continue;
            }
            let Some(request) = self.driver_node(&node).requests.first().cloned() else { continue };
            let report = self.disk_report(&node).clone();
            let user = (report.staged_epoch > Some(request.epoch)).then_some(ReleaseOutcome::Published).or(plugin.user);
            let outcome = user.unwrap_or(ReleaseOutcome::Released);
            let earlier = report.reply.filter(|reply| reply.request_time == request.time).map(|reply| reply.outcome);
            // The plugin tries a refused request again for a minute.
            let has_given_up = earlier.is_some() && self.now.duration_since(request.time.0).as_secs() > 60;
            if earlier == Some(outcome) || earlier == Some(ReleaseOutcome::Released) || has_given_up {
                continue;
            }
            if user.is_none() {
                self.unstage(&node);
                self.disk_report(&node).released_epoch = report.released_epoch.max(Some(request.epoch));
            }
            let message = user.map(|_| "fsck has it open".into()).unwrap_or_default();
            self.disk_report(&node).reply = Some(ReleaseReply { request_time: request.time, outcome, message });
            answered = true;
        }
        answered
    }
}
