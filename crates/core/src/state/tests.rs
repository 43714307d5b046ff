//! What a key's state keeps, drops and holds back.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use diskmoor_types::{Priority, Uid};

use super::{Input, KeyState, ReconcileEnd, sent_events::EVENT_REMINDER};
use crate::{
    objects::Kind,
    ops::{AttachmentResult, CloudQuery, Freshness, OpState},
    plan::{Edit, Event, Plan, RecurringEvent, Request, Write},
    testing::World,
    view::{CachedObjects, DiskView, FreshRead, Key, View},
};

const SECOND: Duration = Duration::from_secs(1);

/// One disk's state, with the objects of a record on node a whose attach is in flight.
struct Attaching {
    world: World,
    state: KeyState,
    now: Instant,
}

impl Attaching {
    fn new() -> Self {
        let mut world = World::new(1);
        world.publish("a");
        world.reconcile();
        Self { world, state: KeyState::default(), now: Instant::now() }
    }

    fn send(&mut self, input: Input) -> bool {
        self.state.handle(input, self.now)
    }

    fn op(&self, state: OpState<AttachmentResult>) -> Input {
        Input::AttachmentOp(self.world.record("a").unwrap().meta.uid.clone(), state)
    }

    fn view(&mut self) -> View {
        self.state.view(|_| CachedObjects::Disk(self.world.disk.clone().into()), false, self.now)
    }

    fn disk_view(&mut self) -> DiskView {
        let View::Disk(view) = self.view() else { unreachable!() };
        *view
    }

    fn admit(&mut self, plan: Plan) -> Plan {
        let view = self.view();
        self.state.admit(&view, plan, self.now)
    }

    /// Asks for a read of the cloud, and gives what is admitted.
    fn read_cloud(&mut self, priority: Priority) -> Vec<Request> {
        self.admit(Plan { requests: vec![Request::ReadCloud(query(priority))], ..Plan::default() }).requests
    }

    fn answer_read(&mut self) {
        let observation = self.world.observe(query(Priority::Primary));
        self.send(Input::CloudRead(Some(observation.into())));
    }

    fn end(&mut self, end: ReconcileEnd) -> Option<Duration> {
        self.state.end_reconcile(&Key::Disk(self.world.disk.id.clone()), end, self.now, self.world.now)
    }

    /// A write that changes nothing but the words of the record's Blocked condition.
    fn rewording(&self) -> Plan {
        let record = self.world.record("a").unwrap();
        Plan {
            writes: vec![Write::edit(&record.meta, Edit::RecordStatus(record.status.clone().into()))],
            ..Plan::default()
        }
    }
}

fn query(priority: Priority) -> CloudQuery {
    CloudQuery { freshness: Freshness::Recent, priority, lookups: BTreeMap::new(), leaving: BTreeSet::new() }
}

#[test]
fn a_result_is_kept_until_its_record_is_no_longer_in_flight() {
    let mut disk = Attaching::new();
    disk.send(disk.op(OpState::Done(AttachmentResult::Detached)));
    disk.end(ReconcileEnd::default());
    assert_eq!(disk.disk_view().pending.attachment_ops.len(), 1);
    disk.world.settle();
    assert!(disk.disk_view().pending.attachment_ops.is_empty() && disk.state.is_idle());
}

#[test]
fn a_success_is_the_result_of_its_own_attempt_alone() {
    let is_kept = |seconds_earlier, result| {
        let mut disk = Attaching::new();
        let record = disk.world.record("a").unwrap();
        let attempt = record.attempt().unwrap() - Duration::from_secs(seconds_earlier);
        disk.send(Input::AttachmentOpStarted(record.meta.uid.clone(), attempt));
        disk.send(disk.op(OpState::Done(result)));
        !disk.disk_view().pending.attachment_ops.is_empty()
    };
    for success in [AttachmentResult::Attached(BTreeMap::new()), AttachmentResult::Detached] {
        assert_eq!([is_kept(0, success.clone()), is_kept(1, success)], [true, false]);
    }
    assert!(is_kept(1, AttachmentResult::DetachMayLand(diskmoor_types::CloudError::overtaken())));
}

#[test]
fn a_running_operation_outlasts_its_record_and_a_restore_of_etcd() {
    let mut disk = Attaching::new();
    assert_eq!([0, 1].map(|_| disk.send(disk.op(OpState::Running(None)))), [true, false]);
    disk.world.disk.records.clear();
    disk.send(Input::EtcdRestored);
    assert_eq!(disk.disk_view().pending.attachment_ops.len(), 1);
}

#[test]
fn a_read_of_the_cloud_is_dropped_if_something_happens_during_it_or_after_it() {
    let changes: [fn(&Attaching) -> Input; 4] = [
        |disk| disk.op(OpState::Running(None)),
        |disk| disk.op(OpState::Done(AttachmentResult::Detached)),
        |_| Input::SuspectDrift("a".into()),
        |_| Input::EtcdRestored,
    ];
    for (change, during) in changes.into_iter().flat_map(|change| [(change, true), (change, false)]) {
        let mut disk = Attaching::new();
        disk.read_cloud(Priority::Primary);
        if during {
            disk.send(change(&disk));
        }
        disk.answer_read();
        if !during {
            disk.send(change(&disk));
        }
        assert_eq!(disk.disk_view().pending.observation, None, "{:?}", change(&disk));
    }
}

#[test]
fn a_read_of_the_cloud_serves_one_reconcile_and_only_a_prompt_one() {
    let mut disk = Attaching::new();
    disk.read_cloud(Priority::Primary);
    disk.answer_read();
    disk.end(ReconcileEnd::default());
    assert!(disk.disk_view().pending.observation.is_some() && disk.disk_view().pending.observation.is_some());
    disk.end(ReconcileEnd::default());
    assert_eq!(disk.disk_view().pending.observation, None);

    disk.read_cloud(Priority::Primary);
    disk.answer_read();
    disk.now += 20 * SECOND;
    assert_eq!(disk.disk_view().pending.observation, None);
}

#[test]
fn a_running_read_is_not_started_again_and_gives_way_to_a_more_urgent_one() {
    let mut disk = Attaching::new();
    assert_eq!([0, 1].map(|_| disk.read_cloud(Priority::Background).len()), [1, 0]);
    assert_eq!(disk.read_cloud(Priority::Primary), [Request::CancelCloudRead]);
}

#[test]
fn a_fresh_read_serves_one_view() {
    let mut disk = Attaching::new();
    disk.send(Input::ApiRead(FreshRead { listed: true, ..FreshRead::default() }.into()));
    assert_eq!([0, 1].map(|_| disk.disk_view().round.fresh.listed), [true, false]);
}

#[test]
fn suspected_drift_ends_only_with_a_finished_plan_whose_view_had_it() {
    let mut disk = Attaching::new();
    disk.send(Input::SuspectDrift("a".into()));
    disk.send(Input::SuspectDrift("b".into()));
    disk.read_cloud(Priority::Primary);
    assert!(disk.state.end_round().is_some_and(|end| end.awaits_cloud));
    disk.admit(Plan { still_suspect: ["b".into()].into(), ..Plan::default() });
    disk.send(Input::SuspectDrift("c".into()));
    assert_eq!(disk.state.end_round(), None);
    assert_eq!(disk.disk_view().pending.suspected_drift, ["b".into(), "c".into()].into());
}

#[test]
fn an_object_that_cannot_be_written_is_left_alone_until_a_retry_that_backs_off() {
    let mut disk = Attaching::new();
    let delays = [0, 1].map(|_| {
        disk.now += 60 * SECOND;
        let write = disk.admit(disk.rewording()).writes.remove(0);
        disk.send(Input::write_failed(&write, None));
        assert_eq!(disk.admit(disk.rewording()).writes, []);
        let end = disk.state.end_round().unwrap();
        disk.end(end).unwrap()
    });
    assert!(delays[0] <= SECOND && delays[1] > SECOND, "{delays:?}");
    assert_eq!([0, 1].map(|_| disk.state.reset_backoff()), [true, false]);
}

#[test]
fn a_condition_is_reworded_only_eight_times_in_ten_seconds() {
    let mut disk = Attaching::new();
    assert_eq!((0..20).map(|_| disk.admit(disk.rewording()).writes.len()).sum::<usize>(), 8);
    assert_eq!(disk.end(ReconcileEnd::default()), Some(10 * SECOND));
    disk.now += 10 * SECOND;
    assert_eq!(disk.admit(disk.rewording()).writes.len(), 1);
}

#[test]
fn an_event_is_published_again_after_twenty_minutes_or_once_it_holds_anew() {
    let mut disk = Attaching::new();
    let event = RecurringEvent {
        kind: Kind::Pv,
        name: "pv".into(),
        uid: Uid::default(),
        event: Event::warning("Odd", "It is odd."),
    };
    let mut published = |wait: Duration, holds: bool| {
        disk.now += wait;
        let admitted = disk.admit(Plan { events: Vec::from_iter(holds.then(|| event.clone())), ..Plan::default() });
        disk.state.end_round();
        admitted.events.len()
    };
    let counts = [(SECOND, true), (SECOND, true), (EVENT_REMINDER, true), (SECOND, false), (SECOND, true)]
        .map(|(wait, holds)| published(wait, holds));
    assert_eq!(counts, [1, 0, 1, 0, 1]);
}
