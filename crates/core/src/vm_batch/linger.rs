//! How long a VM's queue waits for more operations before its first update.
//!
//! A VM allows only a dozen updates in a burst, and an operation that misses one waits for its end. So the queue lingers:
//! briefly for a lone operation, and longer once there are several, since Kubernetes creates VolumeAttachments one by one.

use std::{
    fmt::Debug,
    time::{Duration, Instant},
};

use diskmoor_types::Priority;

/// The quiet after which a lone operation is sent.
const QUIET_ALONE: Duration = Duration::from_millis(50);
/// The quiet after which several operations are sent. Other VMs that got an operation this lately count as busy.
pub const QUIET: Duration = Duration::from_millis(250);
/// How long to linger while other VMs keep getting operations, as when a node's pods are spread over the rest.
const WHILE_OTHERS_ARE_BUSY: Duration = Duration::from_millis(1500);
/// How long to linger for operations that are known to be coming. An update takes about as long.
const LONGEST: Duration = Duration::from_secs(8);
const LONGEST_FOR_A_FENCE: Duration = Duration::from_secs(3);

/// One wait for more operations, made of spells of waiting for the next arrival.
#[derive(Debug)]
pub struct Linger {
    began: Instant,
    quiet: Duration,
    /// The queue had a fence when the present spell began.
    has_fence: bool,
}

impl Linger {
    /// Begins the wait of a queue that has `queued` operations.
    pub fn begin(queued: usize, now: Instant) -> Self {
        Self { began: now, quiet: if queued > 1 { QUIET } else { QUIET_ALONE }, has_fence: false }
    }

    /// Until when to wait for the next arrival, given the priority of the queue's most urgent operation.
    pub fn next_spell(&mut self, priority: Priority, now: Instant) -> Instant {
        self.has_fence = priority == Priority::Fence;
        self.latest().min(now + std::mem::replace(&mut self.quiet, QUIET))
    }

    /// Whether to wait for another spell. `expects_more` says whether the cache shows an operation on its way to this VM, and
    /// `others_are_busy` whether another VM has got one within [`QUIET`].
    pub fn goes_on(
        &self,
        arrived: bool,
        expects_more: impl FnOnce() -> bool,
        others_are_busy: impl FnOnce() -> bool,
        now: Instant,
    ) -> bool {
        let may_get_more = || !self.has_fence && now < self.began + WHILE_OTHERS_ARE_BUSY && others_are_busy();
        now < self.latest() && (arrived || expects_more() || may_get_more())
    }

    fn latest(&self) -> Instant {
        self.began + if self.has_fence { LONGEST_FOR_A_FENCE } else { LONGEST }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many milliseconds a queue lingers if nothing arrives.
    fn lingers(queued: usize, priority: Priority, expects_more: bool, others_are_busy: bool) -> u128 {
        let began = Instant::now();
        let (mut linger, mut now) = (Linger::begin(queued, began), began);
        loop {
            now = linger.next_spell(priority, now);
            if !linger.goes_on(false, || expects_more, || others_are_busy, now) {
                return (now - began).as_millis();
            }
        }
    }

    #[test]
    fn a_lone_operation_waits_less_than_several() {
        assert_eq!([1, 2].map(|queued| lingers(queued, Priority::Primary, false, false)), [50, 250]);
    }

    #[test]
    fn an_operation_that_is_known_to_be_coming_is_waited_for_less_long_by_a_fence() {
        assert_eq!(
            [Priority::Primary, Priority::Fence].map(|priority| lingers(1, priority, true, false)),
            [8000, 3000]
        );
    }

    #[test]
    fn busy_vms_nearby_prolong_the_wait_of_all_but_a_fence() {
        assert_eq!([Priority::Primary, Priority::Fence].map(|priority| lingers(2, priority, false, true)), [1500, 250]);
    }
}
