//! How long the last operations of one kind took, so that a poll can be timed for when the next is likely to have ended.
//!
//! `Retry-After` is the least time between two polls, so a poll can be put off and never brought forward. Where durations
//! are spread over a whole `Retry-After`, an end is noticed half of that late on average whatever the timing. So polls
//! are put off only while most durations lie close together.

use std::{collections::VecDeque, time::Duration};

use parking_lot::Mutex;

const KEPT: usize = 32;
/// How long after the usual end the poll is sent.
const MARGIN: Duration = Duration::from_millis(50);
/// The longest that a poll is put off, which is what it can cost an operation that ends early.
const LONGEST_DELAY: Duration = Duration::from_secs(4);

#[derive(Default)]
pub(crate) struct Durations(Mutex<VecDeque<Duration>>);

impl Durations {
    /// Notes an operation that took `reported` by Azure's clock, and that a poll found running at age `seen_running` by
    /// ours. The longer counts, since the moment at which Azure began is known only roughly.
    pub(super) fn note(&self, reported: Duration, seen_running: Duration) {
        let mut durations = self.0.lock();
        durations.truncate(KEPT - 1);
        durations.push_front(reported.max(seen_running));
    }

    /// How long to put off a poll that is allowed now, for an operation of this `age` whose polls are `period` apart.
    pub(super) fn delay(&self, age: Duration, period: Duration) -> Duration {
        let left = self.usual_end(period / 2).map(|end| (end + MARGIN).saturating_sub(age));
        left.filter(|left| *left < (period * 2).min(LONGEST_DELAY)).unwrap_or_default()
    }

    /// The longest of the durations that lie within `spread` of each other, if three quarters of all do.
    fn usual_end(&self, spread: Duration) -> Option<Duration> {
        let mut sorted = Vec::from_iter(self.0.lock().iter().copied());
        sorted.sort();
        let close_to = |first: usize| &sorted[first..sorted.partition_point(|it| *it <= sorted[first] + spread)];
        let most = (0..sorted.len()).map(close_to).max_by_key(|close| close.len())?;
        most.last().copied().filter(|_| most.len() * 4 >= sorted.len() * 3)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The ages in milliseconds at which an operation of 8.5 s is polled, after others of these durations. `Retry-After` is
    /// 4 s and then 2 s.
    fn polls(earlier: &[u64]) -> Vec<u128> {
        let durations = Durations::default();
        earlier.iter().for_each(|took| durations.note(Duration::from_millis(*took), Duration::ZERO));
        let (mut ages, mut age, mut period) = (Vec::new(), Duration::ZERO, Duration::from_secs(4));
        while age < Duration::from_millis(8500) {
            age += period;
            age += durations.delay(age, period);
            ages.push(age.as_millis());
            period = Duration::from_secs(2);
        }
        ages
    }

    #[test]
    fn a_poll_is_put_off_until_the_usual_end_whatever_a_few_operations_took() {
        assert_eq!(polls(&[8500]), [4000, 8550]);
        assert_eq!(polls(&[8300, 60_000, 8600, 8400]), [4000, 8650]);
    }

    #[test]
    fn polls_follow_retry_after_alone_while_there_is_no_usual_end_or_it_has_passed() {
        for earlier in [&[][..], &[5000, 7500, 9000, 11_500], &[3000]] {
            assert_eq!(polls(earlier), [4000, 6000, 8000, 10_000], "{earlier:?}");
        }
    }
}
