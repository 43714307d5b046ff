//! Asks a node's plugin to release a disk, and reads its answer.
//!
//! `status.volumesInUse` is no evidence that a node has stopped writing: a kubelet that restarts between the unpublish
//! and the unstage of a volume forgets the staging mount. The plugin's `releasedEpoch` is, and it never becomes untrue,
//! so a cached copy is as good as a fresh one.

use std::time::Duration;

use diskmoor_api::{DiskReport, ReleaseOutcome, ReleaseReply, ReleaseRequest, Role, keys};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;

use super::{Flow, Planner};
use crate::{
    ids::DiskId,
    safeguard::Safeguard,
    step::{Change, Kind, Reread},
    view::{Attributes, Node, Record, Report, Subject},
    wait::{Reason, Wait},
};

/// How long a plugin has to answer.
pub(super) const REPLY_TIMEOUT: Duration = Duration::from_secs(5);
/// How long an answer describes the device. After that the plugin is asked again.
const REPLY_LIFE: Duration = Duration::from_secs(30);
/// Requests this old are dropped whenever the node gets a new one.
const REQUEST_LIFE: Duration = Duration::from_secs(300);

/// How a request to a node's plugin stands.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Asked<'a> {
    /// The plugin still has time to answer.
    Pending,
    /// It has not answered in time.
    Silent,
    Answered(&'a ReleaseReply),
}

impl<'a> Planner<'a> {
    /// The node's AzDriverNode, if its plugin reports on disks.
    fn reporting_plugin(&self, node: &str) -> Option<&'a Report> {
        self.view.nodes.get(node)?.report.as_deref().filter(|report| report.reports_disks && self.policy.can.roles)
    }

    /// Whether the node is up and has a plugin that answers requests. A plugin is unregistered while it restarts, and
    /// its refusal holds meanwhile.
    pub(super) fn can_ask(&self, node: &str) -> bool {
        let is_present = |it: &Node| it.ready && (it.csi_id.is_some() || self.refusal_of(node).is_some());
        self.reporting_plugin(node).is_some() && self.view.nodes.get(node).is_some_and(is_present)
    }

    /// The plugin's last answer, if that names a user of the disk.
    pub(super) fn refusal_of(&self, node: &str) -> Option<&'a ReleaseReply> {
        let reply = self.disk_report(node)?.reply.as_ref();
        reply.filter(|reply| matches!(reply.outcome, ReleaseOutcome::Published | ReleaseOutcome::Held))
    }

    pub(super) fn has_reporting_plugin(&self, node: &str) -> bool {
        self.reporting_plugin(node).is_some()
    }

    pub(super) fn disk(&self) -> Option<&'a DiskId> {
        if let Subject::Disk(disk) = &self.view.subject { Some(disk) } else { None }
    }

    pub(super) fn disk_report(&self, node: &str) -> Option<&'a DiskReport> {
        self.view.report_of(node).filter(|_| self.policy.can.roles)?.disks.get(self.disk()?)
    }

    pub(super) fn release_request(&self, node: &str) -> Option<&'a ReleaseRequest> {
        let disk = self.disk()?;
        self.view.report_of(node)?.requests.iter().find(|request| request.volume_id == disk.as_str())
    }

    /// Whether the node's plugin reports a mount of the disk.
    pub(super) fn is_staged(&self, node: &str) -> bool {
        self.disk_report(node).is_some_and(|report| report.staged_epoch.is_some())
    }

    /// Whether the node's plugin has said that it has no mount of `epoch`, and will never make one.
    pub(super) fn has_released(&self, node: &str, epoch: i64) -> bool {
        self.view.nodes.contains_key(node)
            && self.disk_report(node).is_some_and(|it| it.staged_epoch.is_none() && it.released_epoch >= Some(epoch))
    }

    /// The same for the record's epoch. A plugin speaks only for the VM that it runs on.
    pub(super) fn has_released_record(&self, record: &Record) -> bool {
        self.former_vm(record).is_none() && self.has_released(&record.node, record.epoch())
    }

    /// Asks the node's plugin to release the disk up to `epoch`, unless such a request stands.
    pub(super) fn ask_to_release(&mut self, node: &str, epoch: i64, publish_context: Attributes) -> Asked<'a> {
        let (Some(disk), Some(report)) = (self.disk(), self.reporting_plugin(node)) else { return Asked::Silent };
        let epoch = epoch.max(self.disk_report(node).and_then(|report| report.staged_epoch).unwrap_or(0));
        let reply = self.disk_report(node).and_then(|report| report.reply.as_ref());
        // A refusal stands until the next answer replaces it, so that the wait does not change with each request.
        let refusal = self.refusal_of(node).map(Asked::Answered);

        let covers = |it: &&ReleaseRequest| it.epoch >= epoch && it.publish_context == publish_context;
        if let Some(request) = self.release_request(node).filter(covers) {
            let age = self.now.duration_since(request.time.0).unsigned_abs();
            match reply.filter(|reply| reply.request_time == request.time) {
                Some(reply) if age < REPLY_LIFE => {
                    self.wake_at(self.after(REPLY_LIFE - age));
                    return Asked::Answered(reply);
                }
                Some(_) => {}
                None if age < REPLY_TIMEOUT => {
                    self.wake_at(self.after(REPLY_TIMEOUT - age));
                    return refusal.unwrap_or(Asked::Pending);
                }
                None => return refusal.unwrap_or(Asked::Silent),
            }
        }

        // A request can end a mount, so it is not made on the cache alone.
        if self.fresh(node, Reread::Known).is_err() {
            return refusal.unwrap_or(Asked::Pending);
        }
        let mut requests = report.requests.clone();
        requests.retain(|other| other.volume_id != disk.as_str() && self.since(other.time.0) < REQUEST_LIFE);
        let time = jiff::Timestamp::from_microsecond(self.now.as_microsecond()).unwrap_or(self.now);
        requests.push(ReleaseRequest { volume_id: disk.to_string(), epoch, publish_context, time: MicroTime(time) });
        self.change(Kind::Report, &report.meta, Change::ReleaseRequests(requests), None);
        self.wake_at(self.after(REPLY_TIMEOUT));
        refusal.unwrap_or(Asked::Pending)
    }

    /// Asks about a record's disk, at the record's slot.
    pub(super) fn ask_about(&mut self, record: &Record, epoch: i64) -> Asked<'a> {
        let context = record.status.detail.as_ref().map(|detail| detail.publish_context.clone());
        self.ask_to_release(&record.node, epoch, context.unwrap_or_default())
    }

    /// Whether the record has waited its time for some plugin. This ends the wait for a request that cannot be written.
    pub(super) fn has_waited_for_plugin(&self, record: &Record) -> bool {
        let blocked = record.status.condition(keys::BLOCKED_CONDITION);
        let waiting = blocked.filter(|blocked| blocked.reason == Reason::AwaitingPlugin.name());
        waiting.is_some_and(|blocked| self.since(blocked.last_transition_time.0) > REPLY_TIMEOUT)
    }

    /// Gives the plugin its chance to unmount in order before the record's detach begins. Its word may also turn that
    /// detach into a demotion. Passes without the word too, unless the plugin names a user that must not be cut off.
    pub(super) fn await_release(&mut self, record: &Record) -> Flow {
        let node = &record.node;
        let may_be_mounted =
            self.is_staged(node) || (record.acting() == Some(Role::Primary) && self.is_released(record));
        let overridden = record.force_detach || record.status.fence.is_some() || self.former_vm(record).is_some();
        if !may_be_mounted || overridden || !self.can_ask(node) || self.has_released_record(record) {
            return Ok(());
        }
        let is_ours = self.is_staged(node);
        match self.ask_about(record, record.epoch()) {
            Asked::Pending if !self.has_waited_for_plugin(record) => Err(Wait::awaiting_plugin(node).into()),
            Asked::Answered(_) if !Safeguard::OpenDevice.stands() || self.refusal_of(node).is_none() => Ok(()),
            // Something lingers on a staging mount that no pod has. It gets the same time as a silent plugin.
            Asked::Answered(reply) if is_ours && reply.outcome == ReleaseOutcome::Held => {
                let age = self.since(reply.request_time.0);
                match REPLY_TIMEOUT.checked_sub(age).filter(|left| !left.is_zero()) {
                    Some(left) if !self.has_waited_for_plugin(record) => {
                        self.wake_at(self.after(left));
                        Err(Wait::awaiting_plugin(node).into())
                    }
                    _ => Ok(()),
                }
            }
            Asked::Answered(reply) => Err(Wait::held_open(node, &reply.message).into()),
            Asked::Pending | Asked::Silent => Ok(()),
        }
    }
}
