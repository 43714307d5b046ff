//! Nodes that have a single-node disk attached, are not its Primary, and yet show a sign of using it.
//!
//! Mostly a pod is only waiting there: a kubelet lists a volume as in use before it is attached. But after a restore of
//! etcd such a node can have the disk mounted. Only its plugin can tell which, and until it has, nobody else may mount.

use diskmoor_api::{ReleaseOutcome, Role, State};

use super::{Flow, Planner, Stop, release::Asked};
use crate::{
    cloud::Priority,
    safeguard::Safeguard,
    sighting::Depth,
    step::{Change, Kind},
    view::{Origin, Record},
    wait::Wait,
};

impl<'a> Planner<'a> {
    fn has_one_writer(&self) -> bool {
        self.policy.can.roles && !self.view.is_multi_node() && Safeguard::Contention.stands()
    }

    fn shows_use(&self, node: &str) -> bool {
        self.is_in_use(node) || self.is_staged(node)
    }

    /// The Replicas, other than `record`, whose disk may still be attached.
    fn other_replicas(&self, record: &Record) -> Vec<&'a Record> {
        let others = self.view.records.iter().map(AsRef::as_ref).filter(|other| other.node != record.node);
        others.filter(|other| self.has_one_writer() && other.acting() == Some(Role::Replica)).collect()
    }

    /// Whether `replica`'s node may have the disk mounted. `None` while its plugin has time to answer.
    fn may_have_mount(&mut self, replica: &Record) -> Option<bool> {
        let (node, epoch) = (&replica.node, self.latest_epoch());
        if !self.shows_use(node) || (self.has_released(node, epoch) && self.former_vm(replica).is_none()) {
            return Some(false);
        }
        if !self.can_ask(node) || self.former_vm(replica).is_some() {
            return Some(true);
        }
        match self.ask_about(replica, epoch) {
            _ if self.is_staged(node) => Some(true),
            Asked::Pending => None,
            Asked::Silent => Some(true),
            Asked::Answered(_) => Some(self.refusal_of(node).is_some()),
        }
    }

    /// Passes if no Replica's node may have the disk mounted, so that `record` can become Primary.
    pub(super) fn check_replicas_unused(&mut self, record: &Record) -> Flow {
        for replica in self.other_replicas(record) {
            match self.may_have_mount(replica) {
                Some(false) => {}
                Some(true) => return Err(self.contended(&replica.node).into()),
                None => return Err(Wait::awaiting_plugin(&replica.node).into()),
            }
        }
        Ok(())
    }

    /// The same, on a current answer from every plugin that can be asked: what a restored etcd says of a node is old too.
    /// A replica of ours whose plugin stays silent is detached.
    pub(super) fn poll_other_holders(&mut self, record: &Record) -> Flow {
        let mut outcome = self.check_replicas_unused(record);
        for replica in self.other_replicas(record) {
            let node = &replica.node;
            if !self.can_ask(node) || self.former_vm(replica).is_some() {
                continue;
            }
            let wait = match self.ask_about(replica, self.latest_epoch()) {
                Asked::Answered(_) if self.refusal_of(node).is_none() => continue,
                Asked::Answered(_) => self.contended(node),
                Asked::Pending if !self.has_waited_for_plugin(record) => Wait::awaiting_plugin(node),
                Asked::Pending | Asked::Silent => {
                    if self.is_spare(replica) {
                        self.change(Kind::Record, &replica.meta, Change::Delete, None);
                    }
                    Wait::replica_silent(node)
                }
            };
            outcome = outcome.and(Err(wait.into()));
        }
        outcome
    }

    /// The node, if any, that may have the disk mounted although `primary` is its Primary.
    pub(super) fn contender(&mut self, primary: &Record) -> Flow<Option<String>> {
        let noted = primary.status.contended_by.as_ref();
        // A Primary that has released its epoch cannot mount, so a pod that only waits elsewhere need not be checked.
        let cannot_mount = self.has_released_record(primary) && noted.is_none();
        for replica in self.other_replicas(primary) {
            let node = &replica.node;
            if cannot_mount && !self.is_staged(node) && self.has_reporting_plugin(node) {
                continue;
            }
            if self.may_have_mount(replica).unwrap_or(noted == Some(node)) {
                return Ok(Some(node.clone()));
            }
        }
        self.unrecorded_contender(primary)
    }

    /// A node that shows a use and has no attached record counts once the cloud has shown that it holds the disk.
    fn unrecorded_contender(&mut self, primary: &Record) -> Flow<Option<String>> {
        let view = self.view;
        let suspects = view.nodes.keys().filter(|node| {
            let unrecorded = view.record_on(node).is_none_or(|record| record.status.vm.is_none());
            **node != primary.node && unrecorded && self.has_one_writer() && self.shows_use(node)
        });
        for node in suspects.collect::<Vec<_>>() {
            let noted = primary.status.contended_by.as_ref() == Some(node);
            if noted || view.doubts.contains(node) {
                match self.look(node, Depth::Glance, Priority::Primary) {
                    Ok(seen) if seen.is_held() && seen.machine.id != primary.vm() => return Ok(Some(node.clone())),
                    Err(Stop::Wait(_)) if noted => return Ok(Some(node.clone())),
                    Err(Stop::Later) if noted => return Err(Stop::Later),
                    _ => {}
                }
            }
        }
        Ok(None)
    }

    pub(super) fn contended(&self, node: &str) -> Wait {
        let reply = self.disk_report(node).and_then(|report| report.reply.as_ref());
        let sign = match reply.filter(|reply| reply.outcome == ReleaseOutcome::Held) {
            Some(_) => "its plugin finds the device open",
            None if self.is_staged(node) => "its plugin reports it staged",
            None => "it lists it in status.volumesInUse, and its plugin has not said that it is unmounted",
        };
        Wait::contended(node, sign)
    }

    /// A replica of ours that shows a use on a node that is down. Nobody there can answer, so it has to be detached.
    pub(super) fn is_unanswerable_replica(&self, record: &Record) -> bool {
        let node = &record.node;
        let is_down = self.view.nodes.get(node).is_none_or(|node| !node.ready);
        let awaited = self.view.attachments.iter().any(|va| va.node != *node && !va.meta.deleting);
        (record.origin, record.state(), record.acting())
            == (Origin::Replica, Some(State::Attached), Some(Role::Replica))
            && is_down
            && awaited
            && self.shows_use(node)
            && self.live_on(node).is_none()
            && !record.is_published()
    }
}
