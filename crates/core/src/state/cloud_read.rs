//! A disk's read of the cloud. An observation serves one reconcile, and only if nothing has changed since it was asked for.

use std::{
    fmt::Debug,
    time::{Duration, Instant},
};

use diskmoor_types::Priority;

use crate::ops::CloudObservation;

/// How long an observation may wait for its reconcile. After that the cloud is read again.
const OBSERVATION_LIFE: Duration = Duration::from_secs(20);

#[derive(Clone, Debug, Default)]
pub(super) struct CloudRead {
    /// The last observation, and when it arrived.
    observation: Option<(Instant, CloudObservation)>,
    /// The reconcile that is running has seen the observation.
    seen: bool,
    running: Option<RunningRead>,
}

#[derive(Clone, Copy, Debug)]
struct RunningRead {
    priority: Priority,
    /// The read began before something that it would have to reflect.
    outdated: bool,
}

impl CloudRead {
    /// Whether a read is running that should give way to one of this priority. A background read can wait a minute for the
    /// call budget.
    pub(super) fn is_less_urgent_than(&self, priority: Priority) -> bool {
        self.running.is_some_and(|running| priority < running.priority)
    }

    /// Notes the start of a read, and says whether one should start. None does while an observation has yet to be seen.
    pub(super) fn begin(&mut self, priority: Priority) -> bool {
        let is_needed = self.running.is_none() && (self.observation.is_none() || self.seen);
        if is_needed {
            self.running = Some(RunningRead { priority, outdated: false });
        }
        is_needed
    }

    pub(super) fn end(&mut self, observation: Option<CloudObservation>, now: Instant) {
        if let (Some(RunningRead { outdated: false, .. }), Some(observation)) = (self.running.take(), observation) {
            (self.observation, self.seen) = (Some((now, observation)), false);
        }
    }

    /// Drops the observation, and the result of the read that is running.
    pub(super) fn outdate(&mut self) {
        self.observation = None;
        if let Some(running) = &mut self.running {
            running.outdated = true;
        }
    }

    pub(super) fn take_for_view(&mut self, now: Instant) -> Option<CloudObservation> {
        self.observation.take_if(|(arrived, _)| now.duration_since(*arrived) >= OBSERVATION_LIFE);
        self.seen = self.observation.is_some();
        self.observation.as_ref().map(|(_, observation)| observation.clone())
    }

    pub(super) fn end_reconcile(&mut self) {
        if std::mem::take(&mut self.seen) {
            self.observation = None;
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.running.is_none() && self.observation.is_none()
    }
}
