//! Which key runs next: the most urgent first, and among equals the one that came first.

use std::{
    collections::{BTreeMap, HashMap},
    hash::Hash,
};

use diskmoor_core::urgency::Urgency;

/// How many keys run at once, beside fences.
pub(super) const WORKERS: usize = 24;
/// How many of the workers may do what no pod waits for, so that a pod's work never queues.
const BACKGROUND: usize = 16;
/// How many adoptions run beside work that a pod waits for. They compete for the API server.
const ADOPTIONS_BESIDE_A_POD: usize = 2;

pub(super) struct Order<K> {
    waiting: BTreeMap<Place, K>,
    places: HashMap<K, Place>,
    running: HashMap<K, RunningKey>,
    arrivals: u64,
}

type Place = (Urgency, u64);

struct RunningKey {
    urgency: Urgency,
    /// Another run has been asked for since this one last read its inputs, with this urgency.
    again: Option<Urgency>,
}

impl<K: Clone + Eq + Hash> Order<K> {
    pub(super) fn new() -> Self {
        Self { waiting: BTreeMap::new(), places: HashMap::new(), running: HashMap::new(), arrivals: 0 }
    }

    /// Adds a key. One that is waiting keeps its place, unless it has become more urgent.
    pub(super) fn push(&mut self, key: K, urgency: Urgency) {
        if let Some(running) = self.running.get_mut(&key) {
            running.again = Some(running.again.map_or(urgency, |earlier| earlier.min(urgency)));
            return;
        }
        if self.places.get(&key).is_some_and(|(earlier, _)| *earlier <= urgency) {
            return;
        }
        self.arrivals += 1;
        let place = (urgency, self.arrivals);
        if let Some(earlier) = self.places.insert(key.clone(), place) {
            self.waiting.remove(&earlier);
        }
        self.waiting.insert(place, key);
    }

    /// The next key, if there is room for it. The caller reports the end of its run with [`Self::finish`].
    pub(super) fn pop(&mut self) -> Option<K> {
        let (&(urgency, _), _) = self.waiting.first_key_value()?;
        let at_most = |limit, urgency| self.running.values().filter(|it| it.urgency >= urgency).count() < limit;
        let serves_a_pod = || self.running.values().any(|it| it.urgency <= Urgency::Pod);
        let has_room = match urgency {
            Urgency::Fence => true,
            Urgency::Pod => at_most(WORKERS, Urgency::Pod),
            Urgency::Adoption if serves_a_pod() => at_most(ADOPTIONS_BESIDE_A_POD, Urgency::Adoption),
            Urgency::Background | Urgency::Adoption => {
                at_most(BACKGROUND, Urgency::Background) && at_most(WORKERS, Urgency::Pod)
            }
        };
        let (_, key) = has_room.then(|| self.waiting.pop_first())??;
        self.places.remove(&key);
        if self.places.is_empty() {
            self.places.shrink_to(64);
        }
        self.running.insert(key.clone(), RunningKey { urgency, again: None });
        Some(key)
    }

    /// Notes that the key's run is about to read its inputs, and so covers every request until now.
    pub(super) fn note_read(&mut self, key: &K) {
        if let Some(running) = self.running.get_mut(key) {
            running.urgency = running.again.take().map_or(running.urgency, |again| again.min(running.urgency));
        }
    }

    pub(super) fn finish(&mut self, key: K) {
        if let Some(urgency) = self.running.remove(&key).and_then(|running| running.again) {
            self.push(key, urgency);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::iter::from_fn;

    use diskmoor_core::urgency::Urgency::*;

    use super::*;

    fn key(name: impl ToString) -> String {
        name.to_string()
    }

    fn start_all(queue: &mut Order<String>) -> Vec<String> {
        from_fn(|| queue.pop()).collect()
    }

    #[test]
    fn fences_go_first_then_pods_then_background_work_and_adoption_last() {
        let mut queue = Order::new();
        for (name, urgency) in [("d", Adoption), ("c", Background), ("b", Adoption), ("b", Pod), ("a", Fence)] {
            queue.push(key(name), urgency);
        }
        assert_eq!(start_all(&mut queue), ["a", "b", "c", "d"].map(key));
    }

    #[test]
    fn a_pod_starts_at_once_among_a_thousand_adoptions_which_then_give_way() {
        let mut queue = Order::new();
        (0..1000).for_each(|number| queue.push(key(number), Adoption));
        let adoptions = start_all(&mut queue);
        queue.push(key("pod"), Pod);
        assert_eq!((adoptions.len(), start_all(&mut queue)), (BACKGROUND, vec![key("pod")]));
        adoptions.into_iter().for_each(|key| queue.finish(key));
        assert_eq!(start_all(&mut queue).len(), ADOPTIONS_BESIDE_A_POD);
    }

    #[test]
    fn a_change_during_a_run_brings_another_unless_the_run_has_read_it() {
        let mut queue = Order::new();
        queue.push(key("a"), Pod);
        for (read, next) in [(false, 1), (true, 0)] {
            start_all(&mut queue);
            queue.push(key("a"), Pod);
            assert_eq!(queue.pop(), None);
            if read {
                queue.note_read(&key("a"));
            }
            queue.finish(key("a"));
            assert_eq!(queue.waiting.len(), next);
        }
    }
}
