//! Attachments that the cloud has and nothing wants. Each is detached through a record of its own.

use std::{collections::BTreeSet, time::Duration};

use diskmoor_api::{Cleanup, ReleaseOutcome, keys};

use super::{
    Flow, Planner, Stop,
    intent::Intent,
    objects,
    release::{Asked, REPLY_TIMEOUT},
};
use crate::{
    batch,
    capabilities::Sight,
    cloud::Priority,
    ids::DiskId,
    names,
    safeguard::Safeguard,
    sighting::Depth,
    step::{Edit, Kind, Reread},
    view::{Meta, Origin, Record},
    wait::Wait,
};

/// A disk is taken from one node at most this often within the window. More means that something else keeps
/// attaching it, and a tug of war would only spend the VM's call budget.
const MAX_CLEANUPS: usize = 3;
const WINDOW: Duration = Duration::from_secs(600);

impl<'a> Planner<'a> {
    pub(super) fn plan_dangling(&mut self, disk: &DiskId) {
        let view = self.view;
        // A disk that nothing in the cluster names is not ours.
        if !view.is_ours() || self.policy.can.sight == Sight::Replies {
            return;
        }
        let mut suspects: BTreeSet<&str> = BTreeSet::new();
        for node in view.doubts.iter().filter(|node| self.is_unwanted_on(node)).collect::<Vec<_>>() {
            // An entry that is listed but not attached still takes a slot, and can fail the VM's updates.
            let Ok(seen) = self.look(node, Depth::Proof, Priority::Upkeep) else { continue };
            if seen.machine.vm.as_ref().is_some_and(|vm| vm.entry(disk).is_some()) {
                suspects.insert(node);
            }
        }
        let holders = view
            .sighting
            .iter()
            .filter_map(|sighting| sighting.disk.as_ref().ok()?.as_ref())
            .flat_map(|disk| &disk.holders);
        suspects.extend(holders.filter_map(|holder| self.node_of(holder)));
        for node in suspects {
            if self.is_unwanted_on(node) && self.cleanups_on(node).count() < MAX_CLEANUPS {
                let _ = self.check_not_open(disk, node).and_then(|()| self.start_cleanup(disk, node));
            }
        }
        for node in view.doubts.iter().filter(|node| self.is_unwanted_on(node)).collect::<Vec<_>>() {
            if let Some(Wait { reason, message }) = self.open_device_wait(node) {
                let node = Meta { name: node.clone(), ..Meta::default() };
                self.remark(Kind::Node, &node, true, reason.name(), format!("Disk {disk}: {message}"));
            }
        }
    }

    /// Passes once the node's plugin has found nothing that has the disk open, or if there is no plugin to ask.
    fn check_not_open(&mut self, disk: &DiskId, node: &str) -> Flow {
        if !self.can_ask(node) || !Safeguard::OpenDevice.stands() {
            return Ok(());
        }
        // A recent read of the VM can be older than the attach.
        let seen = self.look(node, Depth::Proof, Priority::Upkeep)?;
        let Some(vm) = &seen.machine.vm else {
            // The node is Ready, so its VM runs whatever the cloud says, and the plugin cannot be told where to look.
            self.plan.open_doubts.insert(node.into());
            return Err(Stop::Later);
        };
        // Without an entry the node has no device, and a disk that does not exist cannot be open.
        let Some((entry, found)) = vm.entry(disk).zip(seen.disk) else { return Ok(()) };
        match self.ask_to_release(node, self.latest_epoch(), batch::publish_context(found, entry.lun)) {
            Asked::Answered(reply) if reply.outcome == ReleaseOutcome::Released => Ok(()),
            _ => {
                self.plan.open_doubts.insert(node.into());
                Err(Stop::Later)
            }
        }
    }

    /// Why a dangling disk stays on a node, if its plugin has refused to release it or has not answered in time.
    fn open_device_wait(&self, node: &str) -> Option<Wait> {
        let request = self.release_request(node).filter(|_| self.can_ask(node))?;
        match self.disk_report(node).and_then(|report| report.reply.as_ref()) {
            Some(reply) if reply.outcome != ReleaseOutcome::Released => Some(Wait::held_open(node, &reply.message)),
            Some(reply) if reply.request_time == request.time => None,
            _ => (self.since(request.time.0) >= REPLY_TIMEOUT).then(|| Wait::plugin_silent(node)),
        }
    }

    pub(super) fn start_cleanup(&mut self, disk: &DiskId, node: &str) -> Flow {
        self.make_volume(disk)?;
        self.fresh(node, Reread::Listed)?;
        if let Some(idle) = self.view.record_on(node) {
            let annotations = [(keys::DETACH_REQUEST.into(), names::CLEANUP_REQUESTER.into())].into();
            return self.edit(Kind::Record, &idle.meta, Edit { annotations, ..Edit::default() });
        }
        self.push(objects::cleanup_record(&self.policy.driver, disk, self.handle(disk), node));
        Ok(())
    }

    pub(super) fn is_unwanted_on(&self, node: &str) -> bool {
        self.view.nodes.contains_key(node)
            && self.view.record_on(node).is_none_or(|record| self.intent(record) == Intent::Idle)
            && self.view.attachments_on(node).next().is_none()
            && !self.is_in_use(node)
            && self.other_name_of(node).is_none()
    }

    /// What a request that `node` stands in the way of should say, if the disk dangles there.
    pub(super) fn cleanup_wait(&self, node: &str) -> Option<Wait> {
        match self.view.record_on(node).filter(|record| self.intent(record) != Intent::Idle) {
            Some(record) => {
                (record.origin == Origin::Cleanup && record.status.error.is_none()).then(|| Wait::clearing(node))
            }
            None if !self.is_unwanted_on(node) || !self.view.is_ours() => None,
            None if self.cleanups_on(node).count() < MAX_CLEANUPS => {
                self.open_device_wait(node).or_else(|| Some(Wait::clearing(node)))
            }
            None => Some(Wait::dangling_recurs(node)),
        }
    }

    /// Holds a clean-up back until it has been counted, and calls it off if the node has come to want the disk.
    pub(super) fn vet_cleanup(&mut self, record: &Record) -> Flow {
        if record.origin != Origin::Cleanup || record.detach_has_begun() {
            return Ok(());
        }
        if self.is_claimed(&record.node) || self.other_name_of(&record.node).is_some() {
            return self.discard(record);
        }
        let counted = self.recent_cleanups().any(|cleanup| cleanup.uid == record.meta.uid);
        if counted || self.view.volumes.is_empty() { Ok(()) } else { Err(Stop::Later) }
    }

    /// The list that the AzVolume should have, if a clean-up has yet to be counted.
    pub(super) fn updated_cleanups(&self) -> Option<Vec<Cleanup>> {
        let waiting =
            self.view.records.iter().filter(|record| record.origin == Origin::Cleanup && !record.detach_has_begun());
        let uncounted = waiting.filter(|record| self.recent_cleanups().all(|cleanup| cleanup.uid != record.meta.uid));
        let new: Vec<Cleanup> = uncounted
            .map(|record| Cleanup { node_name: record.node.clone(), uid: record.meta.uid.clone(), time: self.stamp() })
            .collect();
        (!new.is_empty()).then(|| self.recent_cleanups().cloned().chain(new).collect())
    }

    fn cleanups_on(&self, node: &str) -> impl Iterator<Item = &'a Cleanup> {
        self.recent_cleanups().filter(move |cleanup| cleanup.node_name == node)
    }

    fn recent_cleanups(&self) -> impl Iterator<Item = &'a Cleanup> {
        let statuses = self.view.volumes.iter().filter_map(|volume| volume.status.as_ref());
        statuses.flat_map(|status| &status.cleanups).filter(|cleanup| self.since(cleanup.time.0) < WINDOW)
    }
}
