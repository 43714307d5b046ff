//! One token bucket that the cloud refills in steps, at moments that we do not know.
//!
//! Counting tokens and adding a step each period would be wrong: the cloud's step may come just before a burst
//! and be lost to the cap. So each spent token is given the latest moment by which it must be back, whatever the
//! cloud's rhythm: one period after its call ended, or after the token `refill` places before it came back. A call
//! that is under way may not have arrived yet, so its token has no such moment.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use diskmoor_types::Priority;

/// A bucket holds up to `capacity` tokens and gains `refill` of them, at once, every `period`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limit {
    capacity: usize,
    refill: usize,
    period: Duration,
    reserve: usize,
    for_fences: usize,
}

impl Limit {
    /// A limit whose last quarter is kept from background work.
    pub const fn new(capacity: usize, refill: usize, period: Duration) -> Self {
        assert!(capacity >= 2 && refill >= 1 && refill <= capacity);
        Self { capacity, refill, period, reserve: capacity.div_ceil(4), for_fences: 0 }
    }

    /// Keeps the last `tokens` for fences alone. For a bucket that refills too seldom for a fence to wait.
    #[must_use]
    pub const fn keeping_for_fences(self, tokens: usize) -> Self {
        assert!(tokens <= self.reserve);
        Self { for_fences: tokens, ..self }
    }

    /// Keeps this many tokens from background work, in place of the last quarter. 0 suits a bucket that only one caller
    /// ever uses.
    #[must_use]
    pub const fn keeping_from_background(self, tokens: usize) -> Self {
        assert!(self.for_fences <= tokens && tokens < self.capacity);
        Self { reserve: tokens, ..self }
    }

    /// The pace that can be kept up for ever.
    pub fn interval(self) -> Duration {
        self.period.div_f64(self.refill as f64)
    }
}

/// What one call did to one bucket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Charge {
    /// The call was never sent, or was turned away before it reached this bucket.
    Nothing,
    /// The call may have taken a token, and nobody said how many are left.
    Assumed,
    /// The cloud said how many tokens are left.
    Leaving(u32),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Level {
    /// The share of its tokens that a bucket still has, from 0 to 1.
    pub left: f64,
    /// What remains of a pause that the cloud asked for.
    pub pause: Duration,
}

/// How many calls had ended when a call began. Any later one may or may not be counted in that call's reply.
#[derive(Clone, Copy, Debug)]
pub(super) struct CallsEnded(usize);

#[derive(Debug)]
pub(super) struct Bucket {
    limit: Limit,
    /// When each spent token is back, earliest first.
    returns: VecDeque<Instant>,
    paused_until: Option<Instant>,
    begun: usize,
    ended: usize,
}

impl Bucket {
    pub(super) fn full(limit: Limit) -> Self {
        Self { limit, returns: VecDeque::new(), paused_until: None, begun: 0, ended: 0 }
    }

    /// When a call can have a token, if `rivals` take theirs first.
    pub(super) fn ready(&self, priority: Priority, rivals: usize, now: Instant) -> Instant {
        let Limit { capacity, refill, period, reserve, for_fences } = self.limit;
        let kept = match priority {
            Priority::Fence => 0,
            Priority::Primary => for_fences,
            Priority::Background => reserve,
        };
        let needed = 1 + self.under_way() + rivals + kept;
        let start = self.paused_until.map_or(now, |until| until.max(now));
        let spent = self.returns.len();
        let Some(awaited) = (spent + needed).checked_sub(capacity + 1) else { return start };
        if let Some(&back) = self.returns.get(awaited) {
            return back.max(start);
        }
        // The awaited token is one whose call has yet to end.
        let steps = (awaited - spent) / refill + 1;
        let base = awaited.checked_sub(steps * refill).map_or(start, |index| self.returns[index].max(start));
        base + period.mul_f64(steps as f64)
    }

    pub(super) fn take(&mut self) -> CallsEnded {
        self.begun += 1;
        CallsEnded(self.ended)
    }

    /// Believes the cloud's count, as far as overlapping calls allow: other clients draw on the same bucket, and
    /// the cloud's step usually comes sooner than we dare assume.
    pub(super) fn settle(&mut self, mark: CallsEnded, charge: Charge, now: Instant) {
        self.ended += 1;
        self.collect(now);
        if charge != Charge::Nothing {
            self.spend(now);
        }
        let Charge::Leaving(remaining) = charge else { return };
        let Limit { capacity, refill, period, .. } = self.limit;
        let overlapping = self.begun.saturating_sub(mark.0 + 1);
        let least_spent = capacity.saturating_sub(remaining as usize + self.under_way());
        let most_spent = capacity.saturating_sub((remaining as usize).saturating_sub(overlapping) + self.under_way());
        while self.returns.len() < least_spent {
            self.spend(now);
        }
        if self.returns.len() > most_spent {
            self.returns.drain(..self.returns.len() - most_spent);
            for (place, back) in self.returns.iter_mut().enumerate() {
                *back = (*back).min(now + period.mul_f64((place / refill + 1) as f64));
            }
        }
    }

    pub(super) fn pause(&mut self, until: Instant, now: Instant) {
        self.collect(now);
        let until = self.paused_until.map_or(until, |earlier| earlier.max(until));
        self.paused_until = Some(until);
        // The cloud has told us when its next step is. The reply to that one call will tell how big it was.
        if self.returns.len() + self.under_way() >= self.limit.capacity
            && let Some(first) = self.returns.front_mut()
        {
            *first = (*first).min(until);
        }
    }

    pub(super) fn level(&self, now: Instant) -> Level {
        let spent = self.returns.len() - self.returns.partition_point(|&back| back <= now) + self.under_way();
        let pause = self.paused_until.map_or(Duration::ZERO, |until| until.saturating_duration_since(now));
        let left = if pause.is_zero() { self.limit.capacity.saturating_sub(spent) } else { 0 };
        Level { left: left as f64 / self.limit.capacity as f64, pause }
    }

    /// Whether forgetting this bucket loses nothing.
    pub(super) fn is_at_rest(&self, now: Instant) -> bool {
        self.under_way() == 0
            && self.returns.back().is_none_or(|&back| back <= now)
            && self.paused_until.is_none_or(|until| until <= now)
    }

    fn under_way(&self) -> usize {
        self.begun - self.ended
    }

    fn collect(&mut self, now: Instant) {
        let back = self.returns.partition_point(|&back| back <= now);
        self.returns.drain(..back);
    }

    fn spend(&mut self, now: Instant) {
        let before = self.returns.len().checked_sub(self.limit.refill).map_or(now, |index| self.returns[index]);
        let back = before + self.limit.period;
        self.returns.push_back(self.returns.back().map_or(back, |&last| last.max(back)));
    }
}
