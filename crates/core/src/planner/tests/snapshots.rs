//! One VolumeSnapshotContent's life: its timers, and crashes, lost writes and lost replies.

use std::{collections::VecDeque, fmt::Debug, time::Duration};

use diskmoor_types::{CloudError, Code, ErrorKind, Snapshot};
use jiff::Timestamp;
use proptest::prelude::*;

use crate::{
    objects::{ClaimRef, Kind, Meta, SnapshotContent, SnapshotSource, SnapshotStatus},
    ops::{Operation, SnapshotAction},
    state::Input,
    testing::{ALL_LAND, HANDLE, TIMEOUT, World, api},
};

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Reply {
    Ready,
    Unready,
    /// The call has no effect, and says nothing about earlier calls.
    Denied,
    /// The call takes effect, and times out.
    Lost,
    /// The call times out, and takes effect at the last moment.
    Late,
}

/// The cloud's side of one snapshot.
struct CloudSnapshot {
    exists: bool,
    /// When the creates that are on their way land.
    late: Vec<Timestamp>,
    /// The next replies. The last is repeated.
    script: VecDeque<Reply>,
    /// When each call was made, in seconds.
    calls: Vec<f64>,
}

impl CloudSnapshot {
    fn answer(&mut self, world: &mut World, reply: Reply) {
        self.catch_up(world.now);
        world.end_operations(|world, running, content| {
            let Operation::Snapshot(op) = &running.operation else { unreachable!("{running:?}") };
            self.calls.push(running.started.as_duration().as_secs_f64());
            match (reply, &op.action) {
                (Reply::Late, SnapshotAction::Create { .. }) if !self.exists => {
                    self.late.push(world.now + TIMEOUT - SECOND)
                }
                (Reply::Late | Reply::Denied, _) | (_, SnapshotAction::Read(_)) => {}
                (_, action) => self.exists = matches!(action, SnapshotAction::Create { .. }),
            }
            let snapshot = Snapshot {
                handle: "/snapshots/1".into(),
                source: None,
                ready: reply == Reply::Ready,
                taken: None,
                bytes: 1,
            };
            let result = match reply {
                Reply::Ready | Reply::Unready => Ok(self.exists.then_some(snapshot)),
                Reply::Denied => Err(CloudError::new(ErrorKind::Final, Code::PermissionDenied, "denied")),
                Reply::Lost | Reply::Late => {
                    Err(CloudError::new(ErrorKind::Uncertain, Code::DeadlineExceeded, "timed out"))
                }
            };
            Some(Input::SnapshotOpDone(content, world.now, result))
        });
    }

    /// Lets the creates land that are due by `now`.
    fn catch_up(&mut self, now: Timestamp) {
        self.exists |= self.late.extract_if(.., |lands| *lands <= now).count() > 0;
    }
}

/// A new VolumeSnapshotContent.
struct Snapshotting {
    world: World,
    cloud: CloudSnapshot,
}

impl Snapshotting {
    fn new(script: &[Reply]) -> Self {
        let content = SnapshotContent {
            meta: Meta { name: "content".into(), uid: "1".into(), ..Meta::default() },
            source: SnapshotSource::Disk(HANDLE.into()),
            owner: ClaimRef { namespace: "ns".into(), name: "nightly".into(), uid: "2".into() },
            class: None,
            retained: false,
            block: None,
            being_created: false,
            last_request: None,
            being_deleted: false,
            in_group: false,
            secret: None,
            status: SnapshotStatus::default(),
            parameters: None,
        };
        let mut world = World::empty();
        world.content = Some(content);
        Self {
            world,
            cloud: CloudSnapshot {
                exists: false,
                late: Vec::new(),
                script: script.iter().copied().collect(),
                calls: Vec::new(),
            },
        }
    }

    fn status(&self) -> &SnapshotStatus {
        &self.world.content.as_ref().unwrap().status
    }

    fn delete(&mut self) {
        if let Some(content) = &mut self.world.content {
            content.being_deleted = true;
        }
        self.world.touch(Kind::SnapshotContent, "content", api::mark_deleted);
    }

    fn answer(&mut self, reply: Reply) {
        self.cloud.answer(&mut self.world, reply);
    }

    fn run_for(&mut self, time: Duration) {
        self.world.run_with(time, |world| {
            let script = &mut self.cloud.script;
            let reply = if script.len() > 1 { script.pop_front() } else { script.front().copied() };
            self.cloud.answer(world, reply.unwrap());
        });
        self.cloud.catch_up(self.world.now);
    }
}

#[test]
fn ten_minutes_of_failed_creates_back_off_although_each_failure_is_written() {
    let mut snapshot = Snapshotting::new(&[Reply::Denied]);
    snapshot.run_for(10 * MINUTE);
    for (nth, pair) in snapshot.cloud.calls.windows(2).enumerate() {
        let (gap, full) = (pair[1] - pair[0], 2_f64.powi(nth as i32).min(300.0));
        assert!(gap > full * 0.74 && gap <= full, "retry {nth} came after {gap} s");
    }
    assert!((10..=11).contains(&snapshot.cloud.calls.len()), "{:?}", snapshot.cloud.calls);
    assert!(snapshot.status().error.as_ref().unwrap().contains("denied"));
}

#[test]
fn the_timer_alone_polls_through_an_error_to_readiness_and_then_stops() {
    use Reply::*;
    let mut snapshot = Snapshotting::new(&[Unready, Lost, Unready, Ready]);
    snapshot.run_for(60 * MINUTE);
    assert_eq!((snapshot.status().ready, &snapshot.status().error, snapshot.cloud.calls.len()), (Some(true), &None, 4));
    assert!(snapshot.cloud.calls.windows(2).all(|pair| pair[1] - pair[0] >= 0.75), "{:?}", snapshot.cloud.calls);
}

#[test]
fn an_error_that_may_pass_reaches_the_status_only_after_minutes() {
    for script in [&[Reply::Lost][..], &[Reply::Unready, Reply::Lost]] {
        let mut snapshot = Snapshotting::new(script);
        snapshot.run_for(4 * MINUTE);
        assert_eq!(snapshot.status().error, None);
        snapshot.run_for(10 * MINUTE);
        assert!(snapshot.status().error.as_ref().unwrap().contains("timed out"));
    }
}

#[test]
fn a_snapshot_that_takes_hours_is_polled_once_a_minute() {
    let mut snapshot = Snapshotting::new(&[Reply::Unready]);
    snapshot.run_for(180 * MINUTE);
    assert!((180..195).contains(&snapshot.cloud.calls.len()), "{}", snapshot.cloud.calls.len());
}

#[test]
fn a_content_deleted_while_creates_time_out_goes_with_its_snapshot() {
    let mut snapshot = Snapshotting::new(&[Reply::Lost]);
    snapshot.run_for(MINUTE);
    snapshot.delete();
    snapshot.run_for(MINUTE);
    assert!(snapshot.cloud.exists && snapshot.world.content.is_some());
    snapshot.cloud.script = [Reply::Unready].into();
    snapshot.run_for(10 * MINUTE);
    assert_eq!((snapshot.cloud.exists, snapshot.world.content), (false, None));
}

#[test]
fn a_content_whose_only_create_was_denied_goes_without_another_call() {
    let mut snapshot = Snapshotting::new(&[Reply::Denied]);
    snapshot.run_for(Duration::ZERO);
    snapshot.delete();
    snapshot.run_for(MINUTE);
    assert_eq!((snapshot.cloud.calls.len(), snapshot.world.content), (1, None));
}

#[test]
fn a_refusal_says_nothing_of_the_request_that_another_leader_makes_after_it() {
    let mut snapshot = Snapshotting::new(&[Reply::Denied, Reply::Ready]);
    snapshot.run_for(Duration::ZERO);
    let refused = std::mem::take(&mut snapshot.world.controller);
    assert!(snapshot.world.round(ALL_LAND));
    snapshot.answer(Reply::Ready);

    snapshot.world.controller = refused;
    snapshot.run_for(Duration::ZERO);
    snapshot.delete();
    snapshot.run_for(10 * MINUTE);
    assert_eq!((snapshot.cloud.exists, snapshot.world.content), (false, None));
}

#[test]
fn another_leaders_late_create_is_outwaited_however_the_first_one_ended() {
    for reply in [Reply::Ready, Reply::Denied] {
        let mut snapshot = Snapshotting::new(&[reply, Reply::Ready]);
        assert!(snapshot.world.round(ALL_LAND));
        let first = std::mem::take(&mut snapshot.world.controller);
        assert!(snapshot.world.round(ALL_LAND));
        snapshot.answer(Reply::Late);

        snapshot.world.controller = first;
        snapshot.run_for(Duration::ZERO);
        snapshot.delete();
        snapshot.run_for(10 * MINUTE);
        assert_eq!((snapshot.cloud.exists, snapshot.world.content), (false, None), "{reply:?}");
    }
}

#[derive(Clone, Copy, Debug)]
enum Event {
    Round { lands: bool },
    Cloud(Reply),
    Crash { call_lands: bool },
    Delete,
    Wait(u64),
}

fn event() -> impl Strategy<Value = Event> {
    let replies = prop::sample::select(&[Reply::Ready, Reply::Unready, Reply::Denied, Reply::Lost, Reply::Late][..]);
    prop_oneof![
        12 => prop::bool::weighted(0.85).prop_map(|lands| Event::Round { lands }),
        5 => replies.prop_map(Event::Cloud),
        3 => (1..20u64).prop_map(Event::Wait),
        2 => any::<bool>().prop_map(|call_lands| Event::Crash { call_lands }),
        1 => Just(Event::Delete),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1500, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_snapshot_exists_exactly_as_long_as_its_content(events in prop::collection::vec(event(), 0..50)) {
        let (mut snapshot, mut wanted) = (Snapshotting::new(&[Reply::Ready]), true);
        for event in events {
            match event {
                Event::Round { lands } => { snapshot.world.round(if lands { ALL_LAND } else { 0 }); }
                Event::Cloud(reply) => snapshot.answer(reply),
                Event::Crash { call_lands } => {
                    snapshot.answer(if call_lands { Reply::Lost } else { Reply::Denied });
                    snapshot.world.crash(false);
                }
                Event::Delete => {
                    snapshot.delete();
                    wanted = false;
                }
                Event::Wait(seconds) => {
snapshot.world.now += Duration::from_secs(seconds);
snapshot.cloud.catch_up(snapshot.world.now);
}
            }
            prop_assert!(!snapshot.cloud.exists || snapshot.world.content.is_some(), "a snapshot was leaked");
        }
        snapshot.run_for(10 * MINUTE);
        prop_assert_eq!((snapshot.cloud.exists, snapshot.world.content.as_ref().map(SnapshotContent::is_settled)), (wanted, wanted.then_some(true)));
        let writes = snapshot.world.writes;
        snapshot.run_for(60 * MINUTE);
        prop_assert_eq!(snapshot.world.writes, writes);
    }
}
