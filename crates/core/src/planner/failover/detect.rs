//! When a node is taken for lost, and whether the state of other nodes holds its failover back.

use std::time::Duration;

use super::context::{AffectedDisk, FENCE_OVERDUE, FailoverContext};
use crate::{
    safeguard::Safeguard,
    view::{RECENT_ANSWER, Reachability, options::FailoverMode},
};

/// How long it takes at least until a suspect node is due to be fenced. Zero if it is due.
pub(super) fn time_left(failover: &FailoverContext<'_>, silence: Duration) -> Duration {
    let settings = &failover.config.failover;
    let by_probes = match reachability(failover) {
        Reachability::Unknown => Duration::MAX,
        Reachability::Answers => settings.suspect_after().saturating_sub(RECENT_ANSWER).max(Duration::from_secs(1)),
        Reachability::Unanswered(unanswered) => settings.suspect_after().saturating_sub(unanswered),
    };
    settings.fence_after.saturating_sub(silence).min(by_probes)
}

/// Whether the disk's node is due to be fenced by probes alone. That takes `"fast"`, an armed disk, and a replica's plugin as
/// the second observer.
pub(super) fn is_due_fast<'a>(failover: &FailoverContext<'a>, disk: &AffectedDisk<'a>) -> bool {
    let is_unanswered =
        failover.objects.liveness.is_unreachable_alone && reachability(failover) != Reachability::Unknown;
    let Some(primary) = disk.record.filter(|_| disk.mode == FailoverMode::Fast && is_unanswered) else { return false };
    let facts = failover.facts_of(disk.objects);
    let mut replies = facts.replicas_able_to_preempt(primary).into_iter().filter_map(|it| facts.reservation_reply(it));
    replies.any(|it| it.epoch == primary.epoch() && (it.probes_unanswered || !Safeguard::SecondObserver.stands()))
}

/// Whether the node has answered no probe for long enough to count as lost.
pub(super) fn is_unreachable(failover: &FailoverContext<'_>) -> bool {
    matches!(reachability(failover), Reachability::Unanswered(time) if time >= failover.config.failover.suspect_after())
}

/// Whether the node answers probes, but for a few that may have been lost.
pub(super) fn still_answers(failover: &FailoverContext<'_>) -> bool {
    match failover.objects.liveness.reachability {
        Reachability::Unknown => false,
        Reachability::Answers => true,
        Reachability::Unanswered(time) => time < failover.config.failover.suspect_after(),
    }
}

/// A frozen VM answers nothing and is not lost. So unanswered probes say nothing unless the plugin rules a freeze out.
fn reachability(failover: &FailoverContext<'_>) -> Reachability {
    let may_be_frozen = failover.objects.driver_node.as_ref().is_none_or(|it| it.may_be_frozen());
    match failover.objects.liveness.reachability {
        Reachability::Unanswered(_) if may_be_frozen && Safeguard::AnnouncedFreeze.stands() => Reachability::Unknown,
        other => other,
    }
}

/// What the other nodes mean for this one's failover.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Outage {
    /// Few nodes are silent.
    Isolated,
    /// So many are late that the next few seconds may show a mass outage.
    Undecided,
    /// Many are silent, or were until a moment ago.
    Mass,
    /// Many are silent, since this node's whole zone is lost.
    Zone,
}

pub(super) fn outage(failover: &FailoverContext<'_>) -> Outage {
    let (liveness, settings) = (&failover.objects.liveness, &failover.config.failover);
    // When a mass outage ends the kubelets come back one by one, and the last must not be taken for dead.
    let is_recent = |since: Option<Duration>| since.is_some_and(|since| since < settings.fence_after);
    let by_count = if liveness.outage_stats.is_mass_outage() || is_recent(liveness.since_mass_outage) {
        Outage::Mass
    } else if liveness.outage_stats.may_be_mass_outage() {
        Outage::Undecided
    } else {
        return Outage::Isolated;
    };
    let is_zone_alone = liveness.outage_stats.is_zone_lost() && !is_recent(liveness.since_wider_outage);
    // A successor can land on a node of the lost zone that was never probed. Its neighbours' probes then stand in for its own.
    let is_confirmed_by_zone =
        liveness.outage_stats.zone_is_unreachable && liveness.silence >= Some(settings.fence_after);
    if is_zone_alone && (is_unreachable(failover) || is_confirmed_by_zone) { Outage::Zone } else { by_count }
}

/// Whether as many other nodes are being fenced as may be at once.
pub(super) fn is_queued(failover: &FailoverContext<'_>) -> bool {
    let others = failover.objects.other_fences.iter().filter(|began| failover.now.since(**began) < FENCE_OVERDUE);
    failover.fenced().next().is_none() && others.count() >= failover.config.failover.at_once
}
