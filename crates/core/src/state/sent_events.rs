//! The recurring events that have been published and still hold.

use std::{
    fmt::Debug,
    time::{Duration, Instant},
};

use crate::plan::RecurringEvent;

/// How often an event that still holds is published again. Kubernetes drops an event after an hour.
pub const EVENT_REMINDER: Duration = Duration::from_secs(1200);

#[derive(Clone, Debug, Default)]
pub(super) struct SentEvents(Vec<(Instant, RecurringEvent)>);

impl SentEvents {
    /// The events that are due to be published. They count as published from now on.
    pub(super) fn admit(&mut self, events: &[RecurringEvent], now: Instant) -> Vec<RecurringEvent> {
        self.0.retain(|(sent_at, _)| now.duration_since(*sent_at) < EVENT_REMINDER);
        let due = Vec::from_iter(events.iter().filter(|event| self.0.iter().all(|(_, sent)| sent != *event)).cloned());
        self.0.extend(due.iter().map(|event| (now, event.clone())));
        due
    }

    /// Forgets the events that no longer hold, so that each is published at once if it holds again.
    pub(super) fn keep_only(&mut self, events: &[RecurringEvent]) {
        self.0.retain(|(_, sent)| events.contains(sent));
    }

    /// How long until an event is to be published again.
    pub(super) fn next_reminder(&self, now: Instant) -> Option<Duration> {
        self.0.iter().map(|(sent_at, _)| EVENT_REMINDER.saturating_sub(now.duration_since(*sent_at))).min()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
