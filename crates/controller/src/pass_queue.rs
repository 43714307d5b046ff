//! The subjects that wait for a pass, most urgent first. It knows nothing of what a pass does.

use std::collections::{BTreeMap, HashMap};

use diskmoor_core::{urgency::Urgency, view::Subject};

/// How many disks are reconciled at once. A pass waits only for the API server.
pub(crate) const PASSES: usize = 24;
/// How many of those may be passes that no pod waits for, so that a pod's never queues.
const BACKGROUND: usize = 16;
/// How many adoptions run beside a pass that a pod waits for. They compete for the API server.
const ADOPTIONS_BESIDE_A_POD: usize = 2;

#[derive(Default)]
pub(crate) struct PassQueue {
    waiting: BTreeMap<Place, Subject>,
    places: HashMap<Subject, Place>,
    running: HashMap<Subject, Running>,
    arrivals: u64,
}

type Place = (Urgency, u64);

struct Running {
    urgency: Urgency,
    /// Another pass has been asked for since this one last read the cache.
    again: Option<Urgency>,
}

impl PassQueue {
    /// A subject that is waiting keeps its place, unless it has become more urgent.
    pub(crate) fn push(&mut self, subject: Subject, urgency: Urgency) {
        if let Some(running) = self.running.get_mut(&subject) {
            running.again = Some(running.again.map_or(urgency, |earlier| earlier.min(urgency)));
            return;
        }
        if self.places.get(&subject).is_some_and(|(earlier, _)| *earlier <= urgency) {
            return;
        }
        self.arrivals += 1;
        let place = (urgency, self.arrivals);
        self.places.insert(subject.clone(), place).and_then(|earlier| self.waiting.remove(&earlier));
        self.waiting.insert(place, subject);
    }

    /// The next subject, if there is room for its pass. The caller reports that pass's end with [`Self::finish`].
    pub(crate) fn pop(&mut self) -> Option<Subject> {
        let (&(urgency, _), _) = self.waiting.first_key_value()?;
        let at_most = |limit, urgency| self.running.values().filter(|it| it.urgency >= urgency).count() < limit;
        let serves_a_pod = || self.running.values().any(|it| it.urgency <= Urgency::Pod);
        let has_room = match urgency {
            Urgency::Fence => true,
            Urgency::Pod => at_most(PASSES, Urgency::Pod),
            Urgency::Adoption if serves_a_pod() => at_most(ADOPTIONS_BESIDE_A_POD, Urgency::Adoption),
            Urgency::Upkeep | Urgency::Adoption => {
                at_most(BACKGROUND, Urgency::Upkeep) && at_most(PASSES, Urgency::Pod)
            }
        };
        let (_, subject) = has_room.then(|| self.waiting.pop_first())??;
        self.places.remove(&subject);
        if self.places.is_empty() {
            self.places.shrink_to(64);
        }
        self.running.insert(subject.clone(), Running { urgency, again: None });
        Some(subject)
    }

    /// The subject's pass is about to read the cache, and so covers every request until now.
    pub(crate) fn note_read(&mut self, subject: &Subject) {
        if let Some(running) = self.running.get_mut(subject) {
            running.urgency = running.again.take().map_or(running.urgency, |again| again.min(running.urgency));
        }
    }

    pub(crate) fn finish(&mut self, subject: Subject) {
        if let Some(urgency) = self.running.remove(&subject).and_then(|running| running.again) {
            self.push(subject, urgency);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::iter::from_fn;

    use diskmoor_core::urgency::Urgency::*;

    use super::*;

    fn subject(name: impl ToString) -> Subject {
        Subject::Order(name.to_string().into())
    }

    fn start_all(queue: &mut PassQueue) -> Vec<Subject> {
        from_fn(|| queue.pop()).collect()
    }

    #[test]
    fn fences_go_first_then_pods_then_upkeep_and_adoption_last() {
        let mut queue = PassQueue::default();
        for (name, urgency) in [("d", Adoption), ("c", Upkeep), ("b", Adoption), ("b", Pod), ("a", Fence)] {
            queue.push(subject(name), urgency);
        }
        assert_eq!(start_all(&mut queue), ["a", "b", "c", "d"].map(subject));
    }

    #[test]
    fn a_pod_starts_at_once_among_a_thousand_adoptions_which_then_give_way() {
        let mut queue = PassQueue::default();
        (0..1000).for_each(|number| queue.push(subject(number), Adoption));
        let adoptions = start_all(&mut queue);
        queue.push(subject("pod"), Pod);
        assert_eq!((adoptions.len(), start_all(&mut queue)), (BACKGROUND, vec![subject("pod")]));
        adoptions.into_iter().for_each(|subject| queue.finish(subject));
        assert_eq!(start_all(&mut queue).len(), ADOPTIONS_BESIDE_A_POD);
    }

    #[test]
    fn a_change_during_a_pass_brings_another_unless_the_pass_has_read_it() {
        let mut queue = PassQueue::default();
        queue.push(subject("a"), Pod);
        for (read, next) in [(false, 1), (true, 0)] {
            start_all(&mut queue);
            queue.push(subject("a"), Pod);
            assert_eq!(queue.pop(), None);
            if read {
                queue.note_read(&subject("a"));
            }
            queue.finish(subject("a"));
            assert_eq!(queue.waiting.len(), next);
        }
    }
}
