//! The budget against a model of the cloud's side, in virtual time.

use proptest::prelude::*;

use super::*;
use diskmoor_types::Priority::{Background, Fence, Primary};

const MINUTE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Key {
    Vm(u32),
    Subscription,
}

impl BucketKey for Key {
    fn limit(&self) -> Limit {
        match self {
            Self::Vm(_) => Limit::new(12, 4, MINUTE),
            Self::Subscription => Limit::new(30, 10, MINUTE),
        }
    }
}

const VM: Key = Key::Vm(0);

struct TestBudget {
    budget: Budget<Key>,
    now: Instant,
}

impl TestBudget {
    fn new() -> Self {
        Self { budget: Budget::default(), now: Instant::now() }
    }

    fn begin(&mut self, keys: &[Key], priority: Priority) -> Option<Permit<Key>> {
        self.budget.request(keys.to_vec(), priority, Some(self.now));
        match self.budget.serve(self.now).answers.pop() {
            Some((_, Answer::Go(permit))) => Some(permit),
            _ => None,
        }
    }

    fn end(&mut self, permit: Permit<Key>, remaining: Option<u32>) {
        self.budget.settle(permit, |_| remaining.map_or(Charge::Assumed, Charge::Leaving), self.now);
    }

    /// Calls until the budget says no.
    fn drain(&mut self, keys: &[Key], priority: Priority) -> usize {
        let mut calls = 0;
        while let Some(permit) = self.begin(keys, priority) {
            self.end(permit, None);
            calls += 1;
        }
        calls
    }

    fn served(&mut self) -> Vec<QueuePlace> {
        let answers = self.budget.serve(self.now).answers.into_iter();
        answers.filter(|(_, answer)| matches!(answer, Answer::Go(_))).map(|(queue_place, _)| queue_place).collect()
    }
}

#[test]
fn an_empty_bucket_gains_one_step_each_period() {
    let mut fixture = TestBudget::new();
    assert_eq!(fixture.drain(&[VM], Primary), 12);
    fixture.now += MINUTE / 2;
    assert_eq!(fixture.budget.delay(&[VM], Primary, fixture.now), MINUTE / 2);
    fixture.now += MINUTE / 2;
    assert_eq!(fixture.drain(&[VM], Primary), 4);
    fixture.now += MINUTE * 10;
    assert_eq!(fixture.drain(&[VM], Primary), 12);
}

#[test]
fn upkeep_leaves_the_last_tokens_to_others() {
    let mut fixture = TestBudget::new();
    assert_eq!(fixture.drain(&[VM], Background), 9);
    assert_eq!(fixture.drain(&[VM], Primary), 3);
}

#[test]
fn a_fence_overtakes_primaries_which_overtake_upkeep() {
    let mut fixture = TestBudget::new();
    fixture.drain(&[VM], Primary);
    let tickets =
        [Background, Primary, Primary, Primary, Primary, Fence].map(|p| fixture.budget.request(vec![VM], p, None));
    assert_eq!(fixture.budget.serve(fixture.now).next, Some(fixture.now + MINUTE));
    fixture.now += MINUTE;
    assert_eq!(fixture.served(), [tickets[5], tickets[1], tickets[2], tickets[3]]);
    fixture.now += MINUTE;
    assert_eq!(fixture.served(), [tickets[4]]);
    fixture.now += MINUTE;
    assert_eq!(fixture.served(), [tickets[0]]);
}

#[test]
fn a_call_waiting_for_its_own_vm_spends_nothing_and_holds_up_nobody() {
    let mut fixture = TestBudget::new();
    fixture.drain(&[VM], Primary);
    fixture.budget.request(vec![Key::Subscription, VM], Fence, None);
    assert_eq!(fixture.drain(&[Key::Subscription], Primary), 30);
}

#[test]
fn a_call_whose_turn_comes_after_its_deadline_is_turned_away_at_once() {
    let mut fixture = TestBudget::new();
    fixture.drain(&[VM], Primary);
    let deadline = Some(fixture.now + Duration::from_secs(75));
    let tickets = [Primary; 5].map(|priority| fixture.budget.request(vec![VM], priority, deadline));
    let answers = fixture.budget.serve(fixture.now).answers;
    assert!(matches!(answers[..], [(fifth, Answer::TooLate { wait })] if fifth == tickets[4] && wait == MINUTE * 2));
    assert_eq!(fixture.budget.delay(&[VM], Primary, fixture.now), MINUTE * 2);
    assert_eq!(fixture.budget.delay(&[VM], Fence, fixture.now), MINUTE);
    fixture.budget.withdraw(tickets[0]);
    assert_eq!(fixture.budget.delay(&[VM], Primary, fixture.now), MINUTE);
}

#[test]
fn the_wait_behind_more_calls_than_the_bucket_holds_is_foreseen() {
    let mut fixture = TestBudget::new();
    fixture.drain(&[VM], Primary);
    for _ in 0..20 {
        fixture.budget.request(vec![VM], Primary, None);
    }
    assert_eq!(fixture.budget.delay(&[VM], Primary, fixture.now), MINUTE * 6);
}

#[test]
fn the_clouds_count_corrects_ours_in_both_directions() {
    let mut fixture = TestBudget::new();
    let permit = fixture.begin(&[VM], Primary).unwrap();
    fixture.end(permit, Some(1));
    let last = fixture.begin(&[VM], Primary).unwrap();
    assert!(fixture.begin(&[VM], Primary).is_none());
    fixture.end(last, Some(4));
    assert_eq!(fixture.drain(&[VM], Primary), 4);
}

#[test]
fn a_token_is_held_while_its_call_is_under_way_and_comes_back_if_the_call_is_never_sent() {
    let mut fixture = TestBudget::new();
    let permit = fixture.begin(&[VM], Primary).unwrap();
    fixture.now += MINUTE * 10;
    assert_eq!(fixture.drain(&[VM], Primary), 11);
    fixture.budget.settle(permit, |_| Charge::Nothing, fixture.now);
    assert_eq!(fixture.drain(&[VM], Primary), 1);
}

#[test]
fn a_late_reply_does_not_bring_back_tokens_spent_since() {
    let mut fixture = TestBudget::new();
    let slow = fixture.begin(&[VM], Primary).unwrap();
    assert_eq!(fixture.drain(&[VM], Primary), 11);
    fixture.end(slow, Some(11));
    assert_eq!(fixture.drain(&[VM], Primary), 0);
}

#[test]
fn a_pause_stops_one_bucket_for_everyone_and_is_never_shortened() {
    let mut fixture = TestBudget::new();
    fixture.budget.pause(&VM, fixture.now + MINUTE * 20, fixture.now);
    fixture.budget.pause(&VM, fixture.now + MINUTE, fixture.now);
    assert_eq!(fixture.budget.delay(&[VM], Fence, fixture.now), MINUTE * 20);
    fixture.now += MINUTE * 19;
    assert_eq!(fixture.drain(&[Key::Vm(1)], Primary), 12);
    assert_eq!(fixture.drain(&[VM], Fence), 0);
    fixture.now += MINUTE;
    assert_eq!(fixture.drain(&[VM], Fence), 12);
}

#[test]
fn a_short_pause_of_an_empty_bucket_ends_with_one_call() {
    let mut fixture = TestBudget::new();
    fixture.drain(&[VM], Primary);
    fixture.budget.pause(&VM, fixture.now + Duration::from_secs(3), fixture.now);
    fixture.now += Duration::from_secs(3);
    assert_eq!(fixture.drain(&[VM], Primary), 1);
}

#[test]
fn full_buckets_are_forgotten() {
    let mut fixture = TestBudget::new();
    for vm in 1..=1000 {
        fixture.drain(&[Key::Vm(vm)], Primary);
    }
    let _in_flight = fixture.begin(&[VM], Primary);
    fixture.now += MINUTE * 3;
    fixture.budget.serve(fixture.now);
    assert_eq!(fixture.budget.buckets.keys().collect::<Vec<_>>(), [&VM]);
}

/// The cloud's side: plain counters, all refilled at a moment of the minute that the budget is not told.
struct Cloud {
    tokens: HashMap<Key, usize>,
    next_step: Instant,
}

impl Cloud {
    const fn shape(key: Key) -> (usize, usize) {
        if matches!(key, Key::Subscription) { (30, 10) } else { (12, 4) }
    }

    fn level(&mut self, key: Key, now: Instant) -> &mut usize {
        while self.next_step <= now {
            self.next_step += MINUTE;
            for (&key, tokens) in &mut self.tokens {
                let (capacity, refill) = Self::shape(key);
                *tokens = capacity.min(*tokens + refill);
            }
        }
        self.tokens.entry(key).or_insert(Self::shape(key).0)
    }

    /// The tokens left, or `None` for a refusal.
    fn call(&mut self, key: Key, now: Instant) -> Option<u32> {
        let tokens = self.level(key, now);
        *tokens = tokens.checked_sub(1)?;
        u32::try_from(*tokens).ok()
    }
}

#[derive(Clone, Debug)]
enum Event {
    Burst {
        vm: u32,
        priority: Priority,
        calls: usize,
    },
    Pass {
        seconds: u64,
    },
    /// Moves one call on: its request reaches the cloud, or its reply reaches us.
    Deliver {
        which: prop::sample::Index,
        with_counts: bool,
    },
}

fn events() -> impl Strategy<Value = Vec<Event>> {
    let priority = prop::sample::select(vec![Fence, Primary, Background]);
    let event = prop_oneof![
        1 => (0..3u32, priority, 1..14usize).prop_map(|(vm, priority, calls)| Event::Burst { vm, priority, calls }),
        3 => (0..70u64).prop_map(|seconds| Event::Pass { seconds }),
        16 => any::<(prop::sample::Index, bool)>().prop_map(|(which, with_counts)| Event::Deliver { which, with_counts }),
    ];
    prop::collection::vec(event, 1..400)
}

struct OpenCall {
    permit: Permit<Key>,
    vm: Key,
    /// What the subscription and the VM had left, once the request has arrived.
    left: Option<[u32; 2]>,
}

struct Simulation {
    fixture: TestBudget,
    cloud: Cloud,
    waiting: BTreeMap<QueuePlace, Key>,
    flights: Vec<OpenCall>,
}

impl Simulation {
    fn deliver(&mut self, which: usize, with_counts: bool) {
        let OpenCall { permit, vm, left } = self.flights.swap_remove(which);
        let now = self.fixture.now;
        match left {
            Some(left) => {
                let counted = |key: &Key| Charge::Leaving(left[usize::from(*key == vm)]);
                self.fixture.budget.settle(permit, |key| if with_counts { counted(key) } else { Charge::Assumed }, now);
            }
            None => {
                let left = [Key::Subscription, vm].map(|key| self.cloud.call(key, now).expect("the cloud refused"));
                self.flights.push(OpenCall { permit, vm, left: Some(left) });
            }
        }
    }

    fn serve(&mut self) -> Option<Instant> {
        let round = self.fixture.budget.serve(self.fixture.now);
        for (queue_place, answer) in round.answers {
            let Answer::Go(permit) = answer else { panic!("a call without a deadline was turned away") };
            let vm = self.waiting.remove(&queue_place).unwrap();
            assert!(!self.waiting.range(..queue_place).any(|(_, other)| *other == vm), "served out of turn");
            self.flights.push(OpenCall { permit, vm, left: None });
            let unsent = self.flights.iter().filter(|flight| flight.vm == vm && flight.left.is_none()).count();
            let spare = *self.cloud.level(vm, self.fixture.now) - unsent;
            assert!(queue_place.priority != Background || spare >= 3, "upkeep spent the reserve");
        }
        round.next
    }
}

proptest! {
    #[test]
    fn obeying_the_budget_meets_no_refusal_and_every_call_gets_its_turn(phase in 1..=60u64, events in events()) {
        let fixture = TestBudget::new();
        let cloud = Cloud { tokens: HashMap::new(), next_step: fixture.now + Duration::from_secs(phase) };
        let mut run = Simulation { fixture, cloud, waiting: BTreeMap::new(), flights: Vec::new() };
        for event in events {
            match event {
                Event::Burst { vm, priority, calls } => for _ in 0..calls {
                    let queue_place = run.fixture.budget.request(vec![Key::Subscription, Key::Vm(vm)], priority, None);
                    run.waiting.insert(queue_place, Key::Vm(vm));
                },
                Event::Pass { seconds } => run.fixture.now += Duration::from_secs(seconds),
                Event::Deliver { .. } if run.flights.is_empty() => {}
                Event::Deliver { which, with_counts } => run.deliver(which.index(run.flights.len()), with_counts),
            }
            run.serve();
        }
        while let Some(next) = run.serve() {
            prop_assert!(next > run.fixture.now);
            if run.flights.is_empty() {
                run.fixture.now = next;
            } else {
                run.deliver(0, false);
            }
        }
        prop_assert!(run.waiting.is_empty());
    }

    #[test]
    fn the_foreseen_delay_is_exactly_when_a_lone_call_is_served(pauses in prop::collection::vec(0..20u64, 1..40)) {
        let mut fixture = TestBudget::new();
        for seconds in pauses {
            fixture.now += Duration::from_secs(seconds);
            let delay = fixture.budget.delay(&[VM], Background, fixture.now);
            if !delay.is_zero() {
                fixture.now += delay - Duration::from_nanos(1);
                prop_assert!(fixture.begin(&[VM], Background).is_none());
                fixture.now += Duration::from_nanos(1);
            }
            let permit = fixture.begin(&[VM], Background).expect("not served when foreseen");
            fixture.end(permit, None);
        }
    }
}
