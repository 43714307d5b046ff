//! Numbers the grants of Primary.
//!
//! A plugin never mounts an epoch that it has released, and never reuses a mount of another epoch. So a Primary that
//! has unstaged its disk needs a new epoch before it can stage it again, and gets one only if no other node has used
//! the disk since. That is also what stops a Primary that a restore of etcd has brought back.

use diskmoor_api::{Role, Writer};

use super::{Flow, Planner, Stop, record::Draft};
use crate::{cloud::Priority, sighting::Depth, view::Record, wait::Wait};

/// How far past the stored epoch a node's report is believed. One node must not be able to use up all the numbers.
const LARGEST_LEAP: i64 = 1_000_000;

impl<'a> Planner<'a> {
    /// The highest epoch that our own objects have.
    pub(super) fn latest_epoch(&self) -> i64 {
        let of_volumes = self.view.volumes.iter().filter_map(|volume| volume.status.as_ref()?.epoch);
        let of_records = self.view.records.iter().map(|record| record.epoch());
        of_volumes.chain(of_records).chain(self.grants.iter().filter_map(|grant| grant.epoch)).max().unwrap_or(0)
    }

    /// An epoch that no node is known to have seen. Nodes remember epochs that a restored or deleted AzVolume does not.
    pub(super) fn next_epoch(&self) -> i64 {
        let latest = self.latest_epoch();
        let on_nodes = self.view.nodes.keys().flat_map(|node| {
            let (report, request) = (self.disk_report(node), self.release_request(node));
            [report.and_then(|it| it.staged_epoch), report.and_then(|it| it.released_epoch), request.map(|it| it.epoch)]
        });
        let believed = on_nodes.flatten().filter(|epoch| *epoch <= latest.saturating_add(LARGEST_LEAP));
        believed.fold(latest, i64::max).saturating_add(1)
    }

    pub(super) fn grant_of(&self, record: &Record) -> Option<&'a Writer> {
        self.view.writers().find(|writer| writer.uid == record.meta.uid)
    }

    /// After a restore of etcd, a Primary's own mount can be of a later epoch than its record. The plugin would take that
    /// mount for stale, and publish it to no further pod.
    fn catch_up_with_mount(&mut self, draft: &mut Draft<'a>) -> Flow {
        let record = draft.record;
        let staged = self.disk_report(&record.node).and_then(|report| report.staged_epoch);
        let is_later =
            |epoch: &i64| *epoch > record.epoch() && *epoch <= self.latest_epoch().saturating_add(LARGEST_LEAP);
        let Some((epoch, grant)) = staged.filter(is_later).zip(self.grant_of(record)) else { return Ok(()) };
        if grant.epoch >= Some(epoch) {
            draft.status.epoch = grant.epoch;
            return Ok(());
        }
        self.volume()?;
        self.grants.push(Writer { epoch: Some(epoch), ..grant.clone() });
        Err(Stop::Later)
    }

    /// Gives a Primary a new epoch if its plugin has released the present one and is asked to stage the disk again.
    pub(super) fn renew_epoch(&mut self, draft: &mut Draft<'a>) -> Flow {
        self.catch_up_with_mount(draft)?;
        let record = draft.record;
        let asked = self.disk_report(&record.node).is_some_and(|report| report.needs_epoch);
        if !asked || draft.intent.role() != Some(Role::Primary) || !self.has_released_record(record) {
            return Ok(());
        }
        let Some(grant) = self.grant_of(record) else { return Ok(()) };
        if grant.epoch.is_some_and(|epoch| !self.has_released(&record.node, epoch)) {
            draft.status.epoch = grant.epoch;
            return Ok(());
        }
        self.volume()?;
        self.poll_other_holders(record)?;
        // A cloud that cannot be read does not keep a pod from restarting where it is.
        match self.look(&record.node, Depth::Glance, Priority::Primary) {
            Ok(seen) if !seen.is_held() => {
                let changed = self.compare_with_cloud(draft, true)?;
                return if changed { Ok(()) } else { Err(Wait::unproven(&record.node).into()) };
            }
            Ok(seen) => self.check_holders(record, seen)?,
            Err(Stop::Later) => return Err(Stop::Later),
            Err(Stop::Wait(_)) => {}
        }
        self.grants.push(Writer { epoch: Some(self.next_epoch()), ..grant.clone() });
        Err(Stop::Later)
    }
}
