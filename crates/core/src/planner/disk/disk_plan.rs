//! A disk's plan in the making, with what its rules have decided so far.

use std::ops::{Deref, DerefMut};

use diskmoor_api::Writer;
use diskmoor_types::{NodeName, Uid};

use super::rules::DiskFacts;
use crate::{
    config::Config,
    objects::{AzAttachment, Kind, Meta},
    ops::{CloudQuery, CsiRequest, VolumeChange},
    plan::{Event, Plan, Request},
    planner::{
        builder::{Flow, PlanBuilder},
        new_objects,
        now::Now,
    },
    reason::Blocked,
    view::{DiskView, ReadSet},
};

/// A [`PlanBuilder`], which it dereferences to, and the decisions that one rule leaves for a later one.
pub(super) struct DiskPlan<'a> {
    builder: PlanBuilder<'a>,
    /// All that the rules have wanted to know from the cloud.
    pub(super) query: Option<CloudQuery>,
    /// The view lacks some of the answer to `query`.
    pub(super) needs_cloud_read: bool,
    /// The rights to write that this plan hands out. The AzVolume's rule stores them.
    pub(super) grants: Vec<Writer>,
    /// The node that has the disk's operation slot. A disk has one cloud operation at a time.
    slot: Option<NodeName>,
    /// The changes to the disk that are wanted now.
    pub(super) changes: Vec<VolumeChange>,
    /// This plan starts one of `changes`.
    pub(super) starts_change: bool,
}

impl<'a> DiskPlan<'a> {
    pub(super) fn new(view: &'a DiskView, config: &Config, now: Now) -> Self {
        let requested = view.pending.csi_calls.iter().filter_map(|call| match &call.request {
            CsiRequest::Change(change) => Some(change.clone()),
            _ => None,
        });
        let mut builder = PlanBuilder::new(&view.round, now);
        builder.needs_fresh_pods = view.objects.depends_on_pods(config);
        Self {
            builder,
            query: None,
            needs_cloud_read: false,
            grants: Vec::new(),
            slot: None,
            changes: requested.collect(),
            starts_change: false,
        }
    }

    pub(super) fn finish(mut self, view: &DiskView, config: &Config) -> Plan {
        if let Some(query) = self.query.filter(|_| self.needs_cloud_read) {
            self.builder.request(Request::ReadCloud(query));
        }
        self.builder.finish(|extent| ReadSet::of_disk(view, config, extent))
    }

    /// Whether the rules so far have found nothing to write, and nothing to ask of the cloud.
    pub(super) fn is_at_rest(&self) -> bool {
        self.writes().is_empty() && !self.needs_cloud_read
    }

    /// Keeps the operation slot for `node`, whose operation starts in this round or a later one.
    pub(super) fn take_slot(&mut self, node: &NodeName) {
        self.slot = Some(node.clone());
    }

    /// Passes if the operation slot is free for `record`: nothing else of this disk has cloud work in flight or is about to.
    pub(super) fn await_slot(&self, disk: &DiskFacts<'_>, record: &AzAttachment) -> Flow {
        let ops = &disk.pending.attachment_ops;
        let in_flight = disk.records.iter().find(|other| other.node != record.node && other.is_in_flight());
        // An operation outlives its record if someone removes the finalizer.
        let orphaned = (!ops.is_empty()).then_some(&record.node);
        let mut ahead = in_flight.map(|other| &other.node).or(self.slot.as_ref()).or(orphaned);
        // Calls for the many nodes of a shared volume concern no common VM, and one may hang.
        if disk.attaches_by_publish() && disk.is_multi_node() {
            let is_orphaned = |uid: &Uid| disk.records.iter().all(|other| other.meta.uid != *uid);
            ahead = orphaned.filter(|_| ops.keys().any(is_orphaned));
        }
        match ahead {
            Some(node) => Err(Blocked::disk_busy(node).into()),
            None if !disk.pending.disk_ops.is_empty() => Err(Blocked::disk_changing().into()),
            None => disk.check_not_changing(),
        }
    }

    /// Passes if the disk has no cloud work in flight, and this plan starts none.
    pub(super) fn await_idle_disk(&self, disk: &DiskFacts<'_>) -> Flow {
        let in_flight = disk.records.iter().find(|record| record.is_in_flight());
        let has_ops = !disk.pending.disk_ops.is_empty() || !disk.pending.attachment_ops.is_empty();
        match in_flight.map(|record| &record.node).or(self.slot.as_ref()) {
            Some(node) => Err(Blocked::disk_busy(node).into()),
            None if self.starts_change || has_ops => Err(Blocked::disk_changing().into()),
            None => Ok(()),
        }
    }

    /// Adds an event on the disk's claim, else on its PersistentVolume, else on its AzVolume.
    pub(super) fn emit_on_owner(&mut self, disk: &DiskFacts<'_>, event: Event) {
        let claim = disk.claim().map(|claim| (Kind::Pvc, Meta::named(&claim.key(), claim.uid.clone())));
        let pv = || Some((Kind::Pv, disk.pvs.first()?.meta.clone()));
        let volume = || Some((Kind::AzVolume, disk.volumes.first()?.meta.clone()));
        if let Some((kind, meta)) = claim.or_else(pv).or_else(volume) {
            self.emit(kind, &meta, event);
        }
    }

    pub(super) fn warn_owner(&mut self, disk: &DiskFacts<'_>, reason: &'static str, message: String) {
        self.emit_on_owner(disk, Event::warning(reason, message));
    }

    /// Creates the disk's AzVolume if it has none, and says whether it did.
    pub(super) fn create_volume(&mut self, disk: &DiskFacts<'_>) -> bool {
        if disk.volumes.is_empty() {
            self.create(new_objects::volume(&disk.config.driver, &disk.id, disk.spelled_handle(), disk));
        }
        disk.volumes.is_empty()
    }
}

impl<'a> Deref for DiskPlan<'a> {
    type Target = PlanBuilder<'a>;

    fn deref(&self) -> &Self::Target {
        &self.builder
    }
}

impl DerefMut for DiskPlan<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.builder
    }
}
