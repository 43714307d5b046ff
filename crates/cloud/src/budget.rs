//! The call budget: our model of the cloud's rate limits, and the queue of calls that wait for it.
//!
//! A call takes one token from each of several buckets, all at once or not at all. Calls are served by
//! priority, then by arrival. One that waits for a bucket of its own does not hold up those that can go.
//! The back end names the buckets and their limits; time is passed in.

mod bucket;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, HashMap},
    hash::Hash,
    time::{Duration, Instant},
};

use self::bucket::{Bucket, CallsEnded};
use diskmoor_types::Priority;

pub use self::bucket::{Charge, Level, Limit};

/// How often buckets that have filled up again are forgotten.
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);

/// The name of one bucket.
pub trait BucketKey: Clone + Eq + Hash {
    fn limit(&self) -> Limit;
}

/// A place in the queue. Places sort in the order of service.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QueuePlace {
    priority: Priority,
    arrival: u64,
}

/// The right to make one call. Hand it back with [`Budget::settle`], whatever became of the call.
#[derive(Debug)]
pub struct Permit<K>(Vec<(K, CallsEnded)>);

#[derive(Debug)]
pub enum Answer<K> {
    Go(Permit<K>),
    /// The call would be served after its deadline. It has spent nothing.
    TooLate {
        wait: Duration,
    },
}

/// What one run through the queue decided.
#[derive(Debug)]
pub struct Admissions<K> {
    pub answers: Vec<(QueuePlace, Answer<K>)>,
    /// When to serve again if nothing else happens. `None` when the queue is empty.
    pub next: Option<Instant>,
}

#[derive(Debug)]
struct Waiter<K> {
    keys: Vec<K>,
    deadline: Option<Instant>,
}

#[derive(Debug)]
pub struct Budget<K> {
    /// A bucket that is not here is full.
    buckets: HashMap<K, Bucket>,
    queue: BTreeMap<QueuePlace, Waiter<K>>,
    arrivals: u64,
    next_sweep: Option<Instant>,
}

impl<K> Default for Budget<K> {
    fn default() -> Self {
        Self { buckets: HashMap::new(), queue: BTreeMap::new(), arrivals: 0, next_sweep: None }
    }
}

impl<K: BucketKey> Budget<K> {
    /// Queues a call that needs a token from each of `keys`. [`Self::serve`] answers it.
    pub fn request(&mut self, keys: Vec<K>, priority: Priority, deadline: Option<Instant>) -> QueuePlace {
        self.arrivals += 1;
        let queue_place = QueuePlace { priority, arrival: self.arrivals };
        self.queue.insert(queue_place, Waiter { keys, deadline });
        queue_place
    }

    pub fn withdraw(&mut self, queue_place: QueuePlace) {
        self.queue.remove(&queue_place);
    }

    /// Lets every call go that can, and turns away those that would wait too long.
    pub fn serve(&mut self, now: Instant) -> Admissions<K> {
        self.sweep(now);
        let mut round = Admissions { answers: Vec::new(), next: None };
        let mut ahead: HashMap<&K, usize> = HashMap::new();
        for (&queue_place, waiter) in &self.queue {
            let free = turn(&self.buckets, &waiter.keys, queue_place.priority, |_| 0, now);
            if free <= now {
                let marks = waiter.keys.iter().map(|key| (key.clone(), open(&mut self.buckets, key).take()));
                round.answers.push((queue_place, Answer::Go(Permit(marks.collect()))));
                continue;
            }
            let rivals = |key: &K| ahead.get(key).copied().unwrap_or(0);
            let expected = turn(&self.buckets, &waiter.keys, queue_place.priority, rivals, now);
            if waiter.deadline.is_some_and(|deadline| expected > deadline) {
                round.answers.push((queue_place, Answer::TooLate { wait: expected - now }));
                continue;
            }
            round.next = Some(round.next.map_or(free, |next| next.min(free)));
            for key in &waiter.keys {
                *ahead.entry(key).or_default() += 1;
            }
        }
        for (queue_place, _) in &round.answers {
            self.queue.remove(queue_place);
        }
        round
    }

    /// Ends a call, with what is known of its effect on each bucket.
    pub fn settle(&mut self, permit: Permit<K>, charge: impl Fn(&K) -> Charge, now: Instant) {
        for (key, mark) in permit.0 {
            open(&mut self.buckets, &key).settle(mark, charge(&key), now);
        }
    }

    /// The cloud refused a call and said when to come back. Nobody draws on that bucket until then.
    pub fn pause(&mut self, key: &K, until: Instant, now: Instant) {
        open(&mut self.buckets, key).pause(until, now);
    }

    /// How long a new call would wait. Spends nothing.
    pub fn delay(&self, keys: &[K], priority: Priority, now: Instant) -> Duration {
        if turn(&self.buckets, keys, priority, |_| 0, now) <= now {
            return Duration::ZERO;
        }
        let earlier = || self.queue.iter().take_while(|(queue_place, _)| queue_place.priority <= priority);
        let rivals = |key: &K| earlier().filter(|(_, waiter)| waiter.keys.contains(key)).count();
        turn(&self.buckets, keys, priority, rivals, now) - now
    }

    /// How each bucket stands, in no order. One that is left out is full.
    pub fn levels(&self, now: Instant) -> impl Iterator<Item = (&K, Level)> {
        self.buckets.iter().map(move |(key, bucket)| (key, bucket.level(now)))
    }

    pub fn waiting(&self) -> usize {
        self.queue.len()
    }

    fn sweep(&mut self, now: Instant) {
        if self.next_sweep.is_none_or(|due| due <= now) {
            self.buckets.retain(|_, bucket| !bucket.is_at_rest(now));
            self.next_sweep = Some(now + SWEEP_INTERVAL);
        }
    }
}

fn open<'a, K: BucketKey>(buckets: &'a mut HashMap<K, Bucket>, key: &K) -> &'a mut Bucket {
    buckets.entry(key.clone()).or_insert_with(|| Bucket::full(key.limit()))
}

/// When every one of `keys` has a token for a call that lets its `rivals` for that bucket go first.
fn turn<K: BucketKey>(
    buckets: &HashMap<K, Bucket>,
    keys: &[K],
    priority: Priority,
    rivals: impl Fn(&K) -> usize,
    now: Instant,
) -> Instant {
    let ready = |key: &K| match buckets.get(key) {
        Some(bucket) => bucket.ready(priority, rivals(key), now),
        None => Bucket::full(key.limit()).ready(priority, rivals(key), now),
    };
    keys.iter().map(ready).fold(now, Instant::max)
}
