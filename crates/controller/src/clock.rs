//! The time of day. Intervals are measured with tokio's `Instant`, so that a simulation can set the pace of both.

use std::fmt::Debug;

use jiff::Timestamp;
use tokio::time::Instant;

/// A clock for the time of day, which by default is the system's.
#[derive(Clone, Copy, Debug, Default)]
pub struct Clock(Option<(Timestamp, Instant)>);

impl Clock {
    /// A clock that shows `time` now, and from here on follows tokio's.
    pub fn starting_at(time: Timestamp) -> Self {
        Self(Some((time, Instant::now())))
    }

    pub(crate) fn now(&self) -> Timestamp {
        self.0.map_or_else(Timestamp::now, |(time, at)| time + at.elapsed())
    }
}
