//! The node plugin's work on persistent reservations. It runs the real series of commands, and can pause between any two.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use diskmoor_api::{ReservationAction as Action, ReservationRequest};
use diskmoor_core::reservation::{self, Finding, Verdict};
use diskmoor_types::reservation::{Replay, Reply};
use serde_json::{Value, json};

use super::{
    network,
    staging::{Mount, Staging},
};
use crate::{
    api::Kind,
    world::{World, trace},
};

/// How long a replica's probes go unanswered before it says so.
const UNANSWERED: Duration = Duration::from_secs(3);
/// How long a plugin waits before it repeats commands that have not worked.
const RETRY: Duration = Duration::from_secs(2);

/// What a plugin has in memory.
#[derive(Default)]
pub(crate) struct Reservations {
    /// Each disk's request, as the plugin last saw it.
    assignments: BTreeMap<String, Assignment>,
    /// The commands that are under way, by disk.
    pub(crate) series: BTreeMap<String, Series>,
    /// The last finding for each disk, with the request that it answers and its record's uid.
    findings: BTreeMap<String, (String, ReservationRequest, Finding)>,
    not_before: BTreeMap<String, Duration>,
    /// The nodes that have answered this one's probes, and when each last did.
    answers: BTreeMap<String, Duration>,
}

#[derive(Clone, PartialEq)]
struct Assignment {
    record: String,
    request: ReservationRequest,
    is_usable: bool,
}

pub(crate) struct Series {
    record: String,
    request: ReservationRequest,
    /// For the commands before a mount: the action that the record asked for.
    before_mount: Option<Option<Action>>,
    replies: Vec<Reply>,
}

impl Series {
    pub(super) fn before_mount(record: &str, epoch: i64, asked: &Value) -> Self {
        let action = serde_json::from_value(asked["action"].clone()).ok();
        let request = ReservationRequest::new(Action::Observe, epoch);
        Self { record: record.into(), request, before_mount: Some(action), replies: Vec::new() }
    }
}

impl World {
    fn memory(&mut self, name: &str) -> &mut Reservations {
        &mut self.kubelet(name).plugin.reservations
    }

    pub(super) fn is_sending_commands(&self, name: &str, disk: &str) -> bool {
        self.kubelets[name].plugin.reservations.series.contains_key(disk)
    }

    /// Has the plugin begin its request's commands again, as one does that has just restarted and read its record.
    #[cfg(test)]
    pub(crate) fn begin_commands_anew(&mut self, name: &str, disk: &str) {
        let memory = self.memory(name);
        let Some(Assignment { record, request, .. }) = memory.assignments.get(disk).cloned() else { return };
        memory.series.insert(disk.into(), Series { record, request, before_mount: None, replies: Vec::new() });
    }

    /// A node that is cut off goes on with the requests that it has.
    pub(super) fn run_reservations(&mut self, name: &str) {
        if !self.is_running(name) || self.kubelets[name].plugin.is_old || self.plugin_hangs(name) {
            return;
        }
        if !self.kubelets[name].cut_off {
            self.watch_records(name);
        }
        for (disk, assignment) in self.memory(name).assignments.clone() {
            if !self.is_sending_commands(name, &disk) {
                self.check_reservation(name, &disk, assignment);
            }
        }
        for disk in Vec::from_iter(self.memory(name).series.keys().cloned()) {
            self.send_commands(name, &disk);
        }
    }

    fn watch_records(&mut self, name: &str) {
        let records = self.api.iter(Kind::Record).filter(|it| it.node() == name && it.has("status.reservation"));
        let assignments = records.filter_map(|record| {
            let request = serde_json::from_value(record.at("status.reservation").clone()).ok()?;
            let is_usable = record.is_ready() && !record.has("status.fence");
            Some((record.disk().to_owned(), Assignment { record: record.uid().into(), request, is_usable }))
        });
        let assignments = BTreeMap::from_iter(assignments);
        let (api, Some(kubelet)) = (&self.api, self.kubelets.get_mut(name)) else { return };
        let memory = &mut kubelet.plugin.reservations;
        memory.findings.retain(|_, (uid, ..)| api.iter(Kind::Record).any(|record| record.uid() == uid));
        memory.not_before.retain(|disk, _| memory.assignments.get(disk) == assignments.get(disk));
        memory.assignments = assignments;
    }

    fn check_reservation(&mut self, name: &str, disk: &str, Assignment { record, request, is_usable }: Assignment) {
        let last =
            self.memory(name).findings.get(disk).filter(|(uid, ..)| *uid == record).map(|(.., last)| last.clone());
        let check = |target: &mut Replay<'_>| reservation::check(target, &request, last.as_ref());
        let checked = Replay::resume(&mut Vec::new(), &mut |read| Some(self.call_disk(name, disk, read)), check);
        let Some((finding, needs_commands)) = checked else { return };
        let (now, holds) = (self.now(), matches!(request.action, Action::Hold | Action::Require));
        // A mount that an older plugin made has no epoch, and counts as of the request's.
        let epoch_of = |epoch: i64| if epoch == 0 { request.epoch } else { epoch };
        let kubelet = self.kubelet(name);
        if let Some(mount) =
            kubelet.mounts.get_mut(disk).filter(|it| it.record == record && finding.supersedes(epoch_of(it.epoch)))
        {
            mount.is_live = false;
        }
        let staged = match (kubelet.mounts.get(disk), kubelet.staging.get(disk)) {
            (_, Some(Staging::Granted(under, epoch, ..))) => Some((under, epoch_of(*epoch))),
            (mount, _) => mount.map(|mount| (&mount.record, epoch_of(mount.epoch))),
        };
        // The record of a node that is not cut off has just been read.
        let may_hold = staged == Some((&record, request.epoch)) && !kubelet.cut_off;
        let is_allowed = is_usable && (!holds || (may_hold && !kubelet.plugin.has_released(disk, request.epoch)));
        let memory = &mut kubelet.plugin.reservations;
        if !(needs_commands && is_allowed) {
            memory.findings.insert(disk.into(), (record, request, finding));
        } else if memory.not_before.get(disk).is_none_or(|time| *time <= now) {
            memory.series.insert(disk.into(), Series { record, request, before_mount: None, replies: Vec::new() });
        } else if memory.not_before[disk] < Duration::MAX {
            self.look_again_in(1);
        }
    }

    fn send_commands(&mut self, name: &str, disk: &str) {
        let Some(Series { record, request, before_mount, mut replies }) = self.memory(name).series.remove(disk) else {
            return;
        };
        let series = |target: &mut Replay<'_>| match before_mount {
            Some(action) => reservation::before_mount(target, request.epoch, action),
            None => (reservation::carry_out(target, &request), Verdict::Mount),
        };
        let mut call = |command| self.chance(0.85).then(|| self.call_disk(name, disk, command));
        let ended = Replay::resume(&mut replies, &mut call, series);
        self.changed.notify_one();
        let Some((finding, verdict)) = ended else {
            return drop(
                self.memory(name).series.insert(disk.into(), Series { record, request, before_mount, replies }),
            );
        };
        trace!(
            self,
            "node {name} ends {:?} of {disk} in epoch {}: {finding:x?}, {verdict:?}",
            before_mount.unwrap_or(Some(request.action)),
            request.epoch
        );
        let is_unsupported = matches!(finding, Finding::Error(diskmoor_types::reservation::Error::Unsupported(_)));
        let retry_at =
            if is_unsupported && !self.cloud.reservations.has_abort_form { Duration::MAX } else { self.now() + RETRY };
        // The plugin unmounts what is left of a device that has gone, and so can release the epoch.
        let is_left_over = |mount: &Mount| !mount.is_live && mount.held_until <= self.now();
        if verdict == Verdict::NeedsEpoch && self.kubelets[name].mounts.get(disk).is_some_and(is_left_over) {
            self.unmount(name, disk);
        }
        let kubelet = self.kubelet(name);
        if verdict != Verdict::Mount {
            kubelet.staging.remove(disk);
        }
        if verdict == Verdict::NeedsEpoch && !kubelet.mounts.contains_key(disk) {
            kubelet.plugin.release(disk, request.epoch);
        }
        let memory = &mut kubelet.plugin.reservations;
        if before_mount.is_none() {
            memory.not_before.insert(disk.into(), retry_at);
        }
        memory.findings.insert(disk.into(), (record, request, finding));
    }

    /// Notes which nodes answer this one's probes.
    pub(super) fn probe_primaries(&mut self, name: &str) {
        let assignments = self.kubelets[name].plugin.reservations.assignments.values();
        let probed = Vec::from_iter(assignments.filter_map(|it| self.probed_node(&it.request)));
        let now = self.now();
        self.memory(name).answers.retain(|node, _| probed.contains(node));
        for node in probed {
            if self.answers_other_nodes(&node) {
                let before = self.memory(name).answers.insert(node, now);
                if before.is_some_and(|before| now > before + UNANSWERED) {
                    self.look_again_in(0);
                }
            } else if self.memory(name).answers.get(&node).is_some_and(|last| now < *last + 2 * UNANSWERED) {
                self.look_again_in(0);
            }
        }
    }

    fn probed_node(&self, request: &ReservationRequest) -> Option<String> {
        let address = request.probe.as_ref()?.parse::<SocketAddr>().ok()?;
        self.kubelets.keys().find(|node| network::address(node) == address.ip()).cloned()
    }

    /// The disks that the plugin has something to say about, each with its `reservation` in the AzDriverNode.
    pub(super) fn reservation_reports(&self, name: &str) -> BTreeMap<&String, Value> {
        let plugin = &self.kubelets[name].plugin;
        let memory = &plugin.reservations;
        let findings = memory.findings.iter().filter(|(disk, (_, request, finding))| {
            memory.assignments.contains_key(*disk)
                || (matches!(finding, Finding::Found(_)) && plugin.has_released(disk, request.epoch))
        });
        let reports = findings.map(|(disk, (_, request, finding))| {
            let mut report = finding.report(request);
            let last_answer = self.probed_node(request).and_then(|node| memory.answers.get(&node));
            report.probes_unanswered = last_answer.is_some_and(|last| self.now() > *last + UNANSWERED);
            (disk, json!(report))
        });
        reports.collect()
    }
}
