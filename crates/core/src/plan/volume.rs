//! The AzVolume: making it, storing the grants that the plan decided on, and letting it go.

use std::time::Duration;

use diskmoor_api::{AzVolumeStatus, Replicas, State, VolumeDetail, keys};

use super::{Flow, Planner, Stop, chore::Sheet, intent::Intent, objects};
use crate::{
    ids::DiskId,
    names,
    order::state,
    step::{Change, Edit, Kind},
    view::{Record, Volume},
    wait::{Reason, Wait},
};

/// How long an AzVolume that we made outlives its last use. Until then the disk counts as ours, so that an
/// attach which lands late is still cleared.
const GRACE: Duration = Duration::from_secs(600);
/// How often a disk is read while the cloud copies its data source to it.
const COPY_POLL: Duration = Duration::from_secs(30);

impl<'a> Planner<'a> {
    /// The AzVolume that takes new grants.
    pub(super) fn volume(&self) -> Flow<&'a Volume> {
        match (self.view.volumes.first(), &self.view.refusal) {
            _ if self.has_open_order() => Err(Stop::Later),
            (Some(volume), _) if volume.meta.deleting || volume.meta.has_finalizer(keys::VOLUME_FINALIZER) => {
                Ok(volume)
            }
            (None, Some(refusal)) => Err(Wait::new(Reason::VolumeUnavailable, refusal).into()),
            _ => Err(Stop::Later),
        }
    }

    /// Until it is closed, an order's AzVolume is not ours to write.
    fn has_open_order(&self) -> bool {
        self.view.volumes.iter().any(|volume| volume.order.is_some())
    }

    /// Passes once there is an AzVolume.
    pub(super) fn make_volume(&mut self, disk: &DiskId) -> Flow {
        if !self.view.volumes.is_empty() {
            return Ok(());
        }
        self.push(objects::volume(&self.policy.driver, disk, self.handle(disk), self.view));
        Err(Stop::Later)
    }

    /// Whether the record is one that a deleted AzVolume waits for, rather than one that it refuses.
    pub(super) fn pins_volume(&self, record: &Record) -> bool {
        // By node, so that the successor of a record that was removed by hand can take its grant over.
        record.has_begun() || self.view.writers().any(|writer| writer.node_name == record.node)
    }

    pub(super) fn plan_volumes(&mut self, disk: &DiskId, mut replicas: Option<Replicas>) {
        let view = self.view;
        if self.has_open_order() {
            return;
        }
        let needed = self.condemned().is_some()
            || self.is_deletion_called()
            || !self.alterations.is_empty()
            || view.records.iter().any(|record| !matches!(self.intent(record), Intent::Idle | Intent::Leave));
        if needed {
            let _ = self.make_volume(disk);
        }
        for (index, volume) in view.volumes.iter().enumerate() {
            if needed && !volume.meta.deleting {
                let _ =
                    self.edit(Kind::Volume, &volume.meta, Edit::adding_finalizer(&volume.meta, keys::VOLUME_FINALIZER));
            }
            if volume.borrowed && view.is_ours() {
                let edit = Edit { dropped_annotations: vec![names::BORROWED], ..Edit::default() };
                let _ = self.edit(Kind::Volume, &volume.meta, edit);
            }
            self.plan_volume(disk, volume, index == 0, replicas.take());
        }
    }

    fn plan_volume(&mut self, disk: &DiskId, volume: &'a Volume, first: bool, replicas: Option<Replicas>) {
        let view = self.view;
        let mut sheet = Sheet::new(volume);
        let stored = sheet.status.clone();
        let mut flow = if first { self.alter(disk, &mut sheet) } else { Ok(()) };
        if first && !volume.meta.deleting && !volume.is_altering() && !self.altering {
            flow = self.reclaim(disk, &mut sheet).and(flow);
        }
        let mut wait = match flow {
            Ok(()) => None,
            Err(Stop::Wait(wait)) => Some(wait),
            Err(Stop::Later) => return,
        };
        let status = &mut sheet.status;
        status.writers.retain(|writer| self.keeps_grant(writer));
        if first {
            status.writers.extend(self.grants.iter().cloned());
            status.epoch = self.grants.iter().map(|grant| grant.epoch).fold(status.epoch, Ord::max);
            if let Some(cleanups) = self.updated_cleanups() {
                status.cleanups = cleanups;
            }
            status.late_detaches = self.late_detaches();
            if let Some(until) = status.late_detaches.values().map(|until| until.0).min() {
                self.wake_at(until);
            }
        }
        status.replicas = replicas;
        status.content = self.next_content(status);

        if volume.meta.deleting {
            let pinning = view.records.iter().filter(|record| first && self.pins_volume(record));
            let mut nodes: Vec<&str> = pinning.map(|record| record.node.as_str()).collect();
            nodes.extend(stored.writers.iter().chain(&status.writers).map(|writer| writer.node_name.as_str()));
            nodes.sort_unstable();
            nodes.dedup();
            if !nodes.is_empty() {
                let message = format!(
                    "The deletion waits for the attachments on {}. Stop the pods that use the disk, and delete its AzVolumeAttachments.",
                    nodes.join(", ")
                );
                wait = Some(Wait::new(Reason::AttachmentsRemain, message));
            } else if let Some(until) = status.unsettled_until.as_ref().filter(|until| until.0 > self.now) {
                // It is the only note of that request.
                self.wake_at(until.0);
                wait = Some(Wait::create_may_land(until.0));
            } else if !volume.is_altering() && !self.altering {
                return self.drop_finalizer(Kind::Volume, &volume.meta);
            }
        }

        if status.copying {
            status.copying = self.is_still_copying();
        }

        let unused = !view.names_disk() && status.writers.is_empty() && status.state != state::DELETED;
        if unused && volume.made_by_us && self.alterations.is_empty() {
            let unused_for = self.since(status.unused_since.get_or_insert_with(|| self.stamp()).0);
            match GRACE.checked_sub(unused_for).filter(|left| !left.is_zero()) {
                Some(left) => self.wake_at(self.after(left)),
                None => return self.change(Kind::Volume, &volume.meta, Change::Delete, None),
            }
        } else {
            status.unused_since = None;
        }

        // A new AzVolume's first status waits for its first grant, which saves a write.
        let overdue = view.records.iter().any(|record| record.state().is_some_and(|state| state != State::Detached));
        // Its create has landed late, so no grant will come.
        let forgotten = volume.made_by_us && volume.status.is_none() && view.records.is_empty();
        if *status != stored || overdue || forgotten || wait.is_some() {
            describe(status, self.handle(disk));
        }
        self.store_sheet(sheet, wait);
    }

    /// True until a read of the disk shows its copy complete, or the disk gone.
    fn is_still_copying(&mut self) -> bool {
        self.wake_at(self.after(COPY_POLL));
        !self.look_at_disk().is_ok_and(|disk| disk.is_none_or(|disk| !disk.copying))
    }
}

fn describe(status: &mut AzVolumeStatus, handle: &str) {
    if status.state.is_empty() {
        status.state = state::CREATED.into();
    }
    let detail = status.detail.get_or_insert_with(VolumeDetail::default);
    if detail.volume_id.is_empty() {
        detail.volume_id = handle.into();
    }
}
