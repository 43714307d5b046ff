//! How long each node has been silent, and how many are silent together.
//!
//! Every time here is read from the controller's own monotonic clock. A Lease's `renewTime` comes from its node's
//! clock, so it only tells one renewal from the next. Silence counts only while the controller is current: the API
//! server answers, and the watch of Leases has delivered what those answers show.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Debug,
    time::Duration,
};

use jiff::Timestamp;

use super::probes::{Probes, RECENT_ANSWER, Reachability};
use crate::{config::FailoverConfig, safeguard::Safeguard};

/// The longest gap between two moments of being current. A longer one may have kept heartbeats from the API server, or
/// from us.
const LONGEST_GAP: Duration = Duration::from_secs(4);
/// How long the watch may take to deliver a renewal that a read has shown.
const LONGEST_DELIVERY: Duration = Duration::from_millis(1500);
/// Nodes that fall silent within this time count as one outage.
const TOGETHER: Duration = Duration::from_secs(120);

/// The heartbeats of all nodes. Each method takes `now`, the time since any fixed moment.
pub struct Heartbeats {
    config: FailoverConfig,
    beats: BTreeMap<String, Heartbeat>,
    /// The first and the latest moment of the last unbroken period of being current.
    period: Option<(Duration, Duration)>,
    /// The total length of the earlier periods of being current.
    earlier_periods: Duration,
    undelivered: Option<Undelivered>,
    last_mass_outage: Option<Duration>,
    /// The last moment of a mass outage that was not confined to one zone.
    last_wider_outage: Option<Duration>,
    probes: Probes,
}

/// A node's last sign of life.
struct Heartbeat {
    renew_time: Timestamp,
    at: Duration,
    /// How long the controller had been current in all by then. A renewal that arrives after a gap may have been made
    /// at any time in the gap, so gaps do not count when two nodes' silences are compared.
    current_for: Duration,
    /// When the Lease was last seen to be renewed. `None` if it has only been found.
    heard_at: Option<Duration>,
    /// When a read last confirmed that the node is silent.
    confirmed_at: Option<Duration>,
    /// The node has been seen without a failover's taint since its Lease was found.
    was_untainted: bool,
}

/// A renewal that a read has shown, and the watch has not.
struct Undelivered {
    node: String,
    renew_time: Timestamp,
    first_read: Duration,
    last_read: Duration,
}

impl Heartbeats {
    pub fn new(config: FailoverConfig) -> Self {
        Self {
            config,
            beats: BTreeMap::new(),
            period: None,
            earlier_periods: Duration::ZERO,
            undelivered: None,
            last_mass_outage: None,
            last_wider_outage: None,
            probes: Probes::default(),
        }
    }

    /// Takes in the node's Lease, and says whether that is a renewal.
    pub fn note_lease(&mut self, node: &str, renew_time: Timestamp, now: Duration) -> bool {
        if let Some(awaited) = self.undelivered.take_if(|it| it.node == node && it.renew_time == renew_time) {
            self.note_current(awaited.last_read);
        }
        let known = self.beats.get(node).map(|beat| beat.renew_time);
        if known == Some(renew_time) {
            return false;
        }
        self.probes.note_heartbeat(node, now);
        let (current_for, heard_at) = (self.current_for(), known.map(|_| now));
        let beat = Heartbeat {
            renew_time,
            at: now,
            current_for,
            heard_at,
            confirmed_at: None,
            was_untainted: known.is_some(),
        };
        self.beats.insert(node.into(), beat);
        known.is_some()
    }

    /// A Node that has just been made gets the whole time for its first heartbeat, whatever its name's Lease shows.
    pub fn note_new_node(&mut self, node: &str, now: Duration) {
        let current_for = self.current_for();
        if let Some(beat) = self.beats.get_mut(node) {
            (beat.at, beat.current_for, beat.confirmed_at) = (now, current_for, None);
        }
        self.probes.forget(node);
    }

    pub fn forget(&mut self, node: &str) {
        self.beats.remove(node);
        self.probes.forget(node);
    }

    pub fn note_probe(&mut self, node: &str, answered: bool, now: Duration) {
        self.probes.note_result(node, answered, now);
    }

    pub fn reachability(&self, node: &str, now: Duration) -> Reachability {
        self.probes.reachability(node, now)
    }

    /// The nodes whose probes have gone unanswered.
    pub fn unanswered(&self, now: Duration) -> impl Iterator<Item = &String> {
        self.probes.unanswered(now)
    }

    /// Whether the node has answered no probe for [`RECENT_ANSWER`], in which the controller was current and most other probed
    /// nodes did answer. Leases cannot yet show a mass outage so soon.
    pub fn is_unreachable_alone(&self, node: &str, now: Duration) -> bool {
        matches!(self.reachability(node, now), Reachability::Unanswered(time) if time >= RECENT_ANSWER)
            && self.current_since(now).is_some_and(|start| now.saturating_sub(start) >= RECENT_ANSWER)
            && !self.probes.are_many_failing(now)
    }

    /// The node whose Lease should be read next, to check the watch. It is the one most likely to have a renewal that a
    /// stalled watch holds back. `None` while no node is late, when any read will do.
    pub fn lease_to_read(&self, now: Duration) -> Option<&str> {
        let (late, age) = (self.config.late_after(), |beat: &Heartbeat| now.saturating_sub(beat.at));
        let beats = self.beats.values().any(|beat| age(beat) >= late).then_some(&self.beats).into_iter().flatten();
        let likeliest = || beats.min_by_key(|(_, beat)| (beat.confirmed_at, age(beat).abs_diff(late)));
        self.undelivered.as_ref().map(|it| it.node.as_str()).or_else(|| Some(likeliest()?.0))
    }

    /// Takes in the answer to a read of the node's Lease. `renew_time` is `None` if there is no such Lease.
    pub fn note_read(&mut self, node: &str, renew_time: Option<Timestamp>, now: Duration) {
        let first_read = self.undelivered.take().map_or(now, |earlier| earlier.first_read);
        let beat = self.beats.get_mut(node);
        let unknown = renew_time.filter(|time| beat.as_ref().is_some_and(|beat| beat.renew_time != *time));
        if let Some(renew_time) = unknown.filter(|_| Safeguard::CurrentWatch.stands()) {
            self.undelivered = Some(Undelivered { node: node.into(), renew_time, first_read, last_read: now });
            return;
        }
        if let Some(beat) = beat.filter(|beat| now.saturating_sub(beat.at) >= self.config.suspect_after()) {
            beat.confirmed_at = Some(now);
        }
        self.note_current(now);
    }

    fn note_current(&mut self, now: Duration) {
        let start = self.period_start(now).unwrap_or_else(|| {
            self.earlier_periods = self.current_for();
            now
        });
        self.period = Some((start, now));
    }

    fn period_start(&self, now: Duration) -> Option<Duration> {
        self.period.filter(|(_, latest)| now.saturating_sub(*latest) <= LONGEST_GAP).map(|(start, _)| start)
    }

    fn current_for(&self) -> Duration {
        self.earlier_periods + self.period.map_or(Duration::ZERO, |(start, latest)| latest.saturating_sub(start))
    }

    /// How long the node has been silent. That is zero while the controller is not current, and `None` for a node
    /// without a Lease.
    pub fn silence(&self, node: &str, now: Duration) -> Option<Duration> {
        Some(self.silence_of(self.beats.get(node)?, now))
    }

    fn silence_of(&self, beat: &Heartbeat, now: Duration) -> Duration {
        self.current_since(now).map_or(Duration::ZERO, |start| now.saturating_sub(beat.at.max(start)))
    }

    /// Since when the controller has been current, if it is.
    fn current_since(&self, now: Duration) -> Option<Duration> {
        let behind = self.undelivered.as_ref().is_some_and(|it| now.saturating_sub(it.first_read) > LONGEST_DELIVERY);
        self.period_start(now).filter(|_| !behind)
    }

    pub fn heard_ago(&self, node: &str, now: Duration) -> Option<Duration> {
        Some(now.saturating_sub(self.beats.get(node)?.heard_at?))
    }

    pub fn is_suspect(&self, node: &str, now: Duration) -> bool {
        self.silence(node, now) >= Some(self.config.suspect_after())
    }

    /// The suspect nodes. This also notes a mass outage among `members`, and so has to be called often.
    pub fn suspects<'a>(
        &mut self,
        members: impl Iterator<Item = Member<'a>> + Clone,
        now: Duration,
    ) -> BTreeSet<String> {
        if self.beats.values().any(|beat| !beat.was_untainted) {
            for member in members.clone().filter(|member| !member.fenced) {
                self.beats.get_mut(member.name).into_iter().for_each(|beat| beat.was_untainted = true);
            }
        }
        let suspect = |(_, beat): &(&String, &Heartbeat)| self.silence_of(beat, now) >= self.config.suspect_after();
        let names: BTreeSet<String> = self.beats.iter().filter(suspect).map(|(node, _)| node.clone()).collect();
        // There is no mass outage if the members outnumber twice the suspects, and the first few of thousands show that.
        let mut with_leases = members.clone().filter(|member| self.beats.contains_key(member.name));
        if names.is_empty() || with_leases.nth(names.len() * 2).is_some() {
            return names;
        }
        // Nodes without the plugin have Leases too, and say nothing of when or where the members fell silent.
        let silent = members.clone().filter(|member| names.contains(member.name));
        let latest = silent.max_by_key(|member| self.beats.get(member.name).map(Heartbeat::moment));
        let outage_stats = latest.map(|member| self.outage_stats(member.name, members, now));
        if let Some(outage_stats) = outage_stats.filter(OutageStats::is_mass_outage) {
            self.last_mass_outage = Some(now);
            if !outage_stats.is_confined_to_zone() {
                self.last_wider_outage = Some(now);
            }
        }
        names
    }

    /// The time since the last moment of a mass outage, if there has been one.
    pub fn since_mass_outage(&self, now: Duration) -> Option<Duration> {
        Some(now.saturating_sub(self.last_mass_outage?))
    }

    /// The same for a mass outage that was not confined to one zone.
    pub fn since_wider_outage(&self, now: Duration) -> Option<Duration> {
        Some(now.saturating_sub(self.last_wider_outage?))
    }

    /// Counts the members, without those that fell silent long before `node`.
    ///
    /// A controller cannot know when the nodes that it has never heard fell silent. They count as having done so when
    /// it started, except the others that had a failover's taint already. One that gets the taint later may be part of this outage.
    pub fn outage_stats<'a>(
        &self,
        node: &str,
        members: impl Iterator<Item = Member<'a>> + Clone,
        now: Duration,
    ) -> OutageStats {
        let mut outage_stats = OutageStats::default();
        let Some(own) = self.beats.get(node) else { return outage_stats };
        let zone = members.clone().find(|member| member.name == node).map(|it| it.zone).filter(|zone| !zone.is_empty());
        for member in members {
            let Some(beat) = self.beats.get(member.name) else { continue };
            let silence = self.silence_of(beat, now);
            let suspect = silence >= self.config.suspect_after();
            let was_fenced = member.fenced && !beat.was_untainted && member.name != node;
            let long_before = beat.moment() + TOGETHER <= own.moment() || was_fenced;
            if !suspect || !long_before {
                let in_zone = zone == Some(member.zone);
                let counts = if in_zone { &mut outage_stats.zone } else { &mut outage_stats.others };
                counts.nodes += 1;
                counts.late += usize::from(silence >= self.config.late_after());
                counts.suspect += usize::from(suspect);
                match self.reachability(member.name, now) {
                    Reachability::Answers => outage_stats.zone_answers |= in_zone,
                    Reachability::Unanswered(time) if time >= self.config.suspect_after() => {
                        outage_stats.zone_is_unreachable |= in_zone;
                    }
                    _ => {}
                }
            }
        }
        outage_stats
    }
}

impl Heartbeat {
    /// The heartbeat's place in time among those of other nodes.
    fn moment(&self) -> Duration {
        if Safeguard::OwnClock.stands() { self.current_for } else { self.renew_time.as_duration().unsigned_abs() }
    }
}

/// A node that runs the driver's plugin.
#[derive(Clone, Copy)]
pub struct Member<'a> {
    pub name: &'a str,
    /// Empty for a node in no zone.
    pub zone: &'a str,
    /// The node has a failover's taint.
    pub fenced: bool,
}

/// How many of the driver's nodes are silent together with one node.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct OutageStats {
    /// The nodes in that node's zone, if it is in one.
    pub(crate) zone: NodeCounts,
    pub(crate) others: NodeCounts,
    /// A node in the zone answers probes.
    pub(crate) zone_answers: bool,
    /// A node in the zone that used to answer probes has answered none for long enough to count as lost.
    pub(crate) zone_is_unreachable: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct NodeCounts {
    pub(crate) nodes: usize,
    pub(crate) late: usize,
    pub(crate) suspect: usize,
}

impl OutageStats {
    /// Whether so many nodes are silent that the fault is more likely in the network or the control plane.
    pub fn is_mass_outage(&self) -> bool {
        self.are_many(self.zone.suspect + self.others.suspect)
    }

    /// Whether so many nodes are late that the next few seconds may show a mass outage.
    pub fn may_be_mass_outage(&self) -> bool {
        self.are_many(self.zone.late + self.others.late)
    }

    /// Whether every node of the zone is late and none answers a probe, while most other nodes send heartbeats.
    pub fn is_zone_lost(&self) -> bool {
        let Self { zone, others, zone_answers, .. } = self;
        zone.nodes > 0 && zone.late == zone.nodes && !zone_answers && others.late * 2 < others.nodes
    }

    fn is_confined_to_zone(&self) -> bool {
        self.zone.nodes > 0 && self.others.suspect * 2 < self.others.nodes
    }

    fn are_many(&self, silent: usize) -> bool {
        silent >= 2 && silent * 2 >= self.zone.nodes + self.others.nodes
    }
}

#[cfg(test)]
mod tests;
