//! One VolumeSnapshotContent's life: its timers, and crashes, lost writes and lost replies.

use std::{collections::VecDeque, time::Duration};

use jiff::Timestamp;
use proptest::prelude::*;

use super::world::{HANDLE, TIMEOUT, policy};
use crate::{
    cloud::{CloudError, Code, ErrorKind},
    ids::DiskId,
    names,
    plan::plan,
    snapshot::{
        Case, Snapshot, SnapshotWork, Trip,
        objects::{Content, Origin, Status},
    },
    step::{Change, Edit, Step},
    view::{ClaimRef, Meta, Subject, View},
};

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Reply {
    Ready,
    Unready,
    /// It has no effect, and says nothing about earlier calls.
    Denied,
    /// It takes effect, and times out.
    Lost,
    /// It times out, and takes effect at the last moment.
    Late,
}

struct Studio {
    now: Timestamp,
    content: Option<Content>,
    trip: Option<Trip>,
    exists: bool,
    /// When the creates that are on their way land.
    late: Vec<Timestamp>,
    /// The next replies. The last is repeated.
    script: VecDeque<Reply>,
    /// In seconds.
    calls: Vec<f64>,
    writes: usize,
}

impl Studio {
    fn new(script: &[Reply]) -> Self {
        let content = Content {
            meta: Meta { name: "content".into(), uid: "1".into(), ..Meta::default() },
            origin: Origin::Disk(HANDLE.into()),
            owner: ClaimRef { namespace: "ns".into(), name: "nightly".into(), uid: "2".into() },
            class: None,
            retained: false,
            block: None,
            being_created: false,
            last_request: None,
            being_deleted: false,
            in_group: false,
            secret: None,
            status: Status::default(),
            parameters: None,
        };
        let script = script.iter().copied().collect();
        let now = Timestamp::UNIX_EPOCH;
        Self {
            now,
            content: Some(content),
            trip: None,
            exists: false,
            late: Vec::new(),
            script,
            calls: Vec::new(),
            writes: 0,
        }
    }

    fn status(&self) -> &Status {
        &self.content.as_ref().unwrap().status
    }

    fn delete(&mut self) {
        self.content.iter_mut().for_each(|it| (it.meta.deleting, it.being_deleted) = (true, true));
        self.content.take_if(|content| content.meta.finalizers.is_empty());
    }

    /// Gives the time at which the planner wants to be woken, or else says whether it did something.
    fn round(&mut self, lands: bool) -> Result<Timestamp, bool> {
        let mut view = View::new(Subject::Disk(DiskId::new(HANDLE)));
        let case = |it: Content| Case { content: it.into(), class: None, in_use: false, trip: self.trip.clone() };
        view.snapshots.extend(self.content.clone().filter(|content| !content.is_settled()).map(case));
        if view.snapshots.is_empty() {
            self.trip = None;
        }
        let mut plan = plan(&view, &policy(), self.now);
        let Some(Step::Change { change, .. }) = plan.steps.pop() else { return plan.wake_at.ok_or(false) };
        if !lands {
            return Err(true);
        }
        self.writes += 1;
        match change {
            Change::Edit(edit) => self.edit(edit),
            Change::ContentStatus(status, _) => self.content.as_mut().unwrap().status = *status,
            Change::Send(edit, errand) => {
                self.edit(edit);
                self.calls.push(self.now.as_duration().as_secs_f64());
                self.trip = Some(Trip::begin(errand.work, self.trip.as_ref()));
            }
            other => unreachable!("{other:?}"),
        }
        Err(true)
    }

    fn edit(&mut self, edit: Edit) {
        let content = self.content.as_mut().unwrap();
        content.meta.finalizers = edit.finalizers.unwrap_or(content.meta.finalizers.clone());
        content.being_created |= edit.annotations.contains_key(names::BEING_CREATED);
        content.being_created &= !edit.dropped_annotations.contains(&names::BEING_CREATED);
        content.last_request = edit.annotations.get(names::LAST_REQUEST).cloned().or(content.last_request.take());
        content.last_request.take_if(|_| edit.dropped_annotations.contains(&names::LAST_REQUEST));
        content.meta.version = self.writes.to_string();
        self.content.take_if(|content| content.meta.deleting && content.meta.finalizers.is_empty());
    }

    fn answer(&mut self, reply: Reply) {
        let Some(trip) = self.trip.as_mut().filter(|trip| trip.end.is_none()) else { return };
        match (reply, &trip.work) {
            (Reply::Late, SnapshotWork::Create { .. }) if !self.exists => self.late.push(self.now + TIMEOUT - SECOND),
            (Reply::Late | Reply::Denied, _) | (_, SnapshotWork::Read(_)) => {}
            (_, work) => self.exists = matches!(work, SnapshotWork::Create { .. }),
        }
        let ready = reply == Reply::Ready;
        let snapshot = Snapshot { handle: "/snapshots/1".into(), source: None, ready, taken: None, bytes: 1 };
        let result = match reply {
            Reply::Ready | Reply::Unready => Ok(self.exists.then_some(snapshot)),
            Reply::Denied => Err(CloudError::new(ErrorKind::Final, Code::PermissionDenied, "denied")),
            Reply::Lost | Reply::Late => {
                Err(CloudError::new(ErrorKind::Uncertain, Code::DeadlineExceeded, "timed out"))
            }
        };
        trip.finish(self.now, result);
    }

    fn wait_until(&mut self, time: Timestamp) {
        self.now = time;
        self.exists |= self.late.extract_if(.., |lands| *lands <= time).count() > 0;
    }

    /// Every write brings a pass, as its watch event would. Otherwise only the planner's own timer does.
    fn run_for(&mut self, time: Duration) {
        let end = self.now + time;
        for _ in 0..1000 {
            if self.trip.as_ref().is_some_and(|trip| trip.end.is_none()) {
                let reply = if self.script.len() > 1 { self.script.pop_front() } else { self.script.front().copied() };
                self.answer(reply.unwrap());
            }
            match self.round(true) {
                Err(true) => {}
                Ok(due) if due <= end => self.wait_until(due),
                _ => return self.wait_until(end),
            }
        }
        panic!("it spins, with calls at {:?}", self.calls);
    }
}

#[test]
fn ten_minutes_of_failed_creates_back_off_although_each_failure_is_written() {
    let mut studio = Studio::new(&[Reply::Denied]);
    studio.run_for(10 * MINUTE);
    for (nth, pair) in studio.calls.windows(2).enumerate() {
        let (gap, full) = (pair[1] - pair[0], 2_f64.powi(nth as i32).min(300.0));
        assert!(gap > full * 0.74 && gap <= full, "retry {nth} came after {gap} s");
    }
    assert!((10..=11).contains(&studio.calls.len()), "{:?}", studio.calls);
    assert!(studio.status().error.as_ref().unwrap().contains("denied"));
}

#[test]
fn the_timer_alone_polls_through_an_error_to_readiness_and_then_stops() {
    use Reply::*;
    let mut studio = Studio::new(&[Unready, Lost, Unready, Ready]);
    studio.run_for(60 * MINUTE);
    assert_eq!((studio.status().ready, &studio.status().error, studio.calls.len()), (Some(true), &None, 4));
    assert!(studio.calls.windows(2).all(|pair| pair[1] - pair[0] >= 0.75), "{:?}", studio.calls);
}

#[test]
fn a_snapshot_that_takes_hours_is_polled_once_a_minute() {
    let mut studio = Studio::new(&[Reply::Unready]);
    studio.run_for(180 * MINUTE);
    assert!((180..195).contains(&studio.calls.len()), "{}", studio.calls.len());
}

#[test]
fn a_content_deleted_while_creates_time_out_goes_with_its_snapshot() {
    let mut studio = Studio::new(&[Reply::Lost]);
    studio.run_for(MINUTE);
    studio.delete();
    studio.run_for(MINUTE);
    assert!(studio.exists && studio.content.is_some());
    studio.script = [Reply::Unready].into();
    studio.run_for(10 * MINUTE);
    assert_eq!((studio.exists, studio.content), (false, None));
}

#[test]
fn a_content_whose_only_create_was_denied_goes_without_another_call() {
    let mut studio = Studio::new(&[Reply::Denied]);
    studio.run_for(Duration::ZERO);
    studio.delete();
    studio.run_for(MINUTE);
    assert_eq!((studio.calls.len(), studio.content), (1, None));
}

#[test]
fn a_refusal_says_nothing_of_the_request_that_another_leader_makes_after_it() {
    let mut studio = Studio::new(&[Reply::Denied, Reply::Ready]);
    studio.run_for(Duration::ZERO);
    let refused = studio.trip.take();
    studio.round(true).unwrap_err();
    studio.answer(Reply::Ready);

    studio.trip = refused;
    studio.run_for(Duration::ZERO);
    studio.delete();
    studio.run_for(10 * MINUTE);
    assert_eq!((studio.exists, studio.content), (false, None));
}

#[test]
fn another_leaders_late_create_is_outwaited_however_the_first_one_ended() {
    for reply in [Reply::Ready, Reply::Denied] {
        let mut studio = Studio::new(&[reply, Reply::Ready]);
        studio.round(true).unwrap_err();
        let first = studio.trip.take();
        studio.round(true).unwrap_err();
        studio.answer(Reply::Late);

        studio.trip = first;
        studio.run_for(Duration::ZERO);
        studio.delete();
        studio.run_for(10 * MINUTE);
        assert_eq!((studio.exists, studio.content), (false, None), "{reply:?}");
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
        let (mut studio, mut wanted) = (Studio::new(&[Reply::Ready]), true);
        for event in events {
            match event {
                Event::Round { lands } => drop(studio.round(lands)),
                Event::Cloud(reply) => studio.answer(reply),
                Event::Crash { call_lands } => {
                    studio.answer(if call_lands { Reply::Lost } else { Reply::Denied });
                    studio.trip = None;
                }
                Event::Delete => {
                    studio.delete();
                    wanted = false;
                }
                Event::Wait(seconds) => studio.wait_until(studio.now + Duration::from_secs(seconds)),
            }
            prop_assert!(!studio.exists || studio.content.is_some(), "a snapshot was leaked");
        }
        studio.run_for(10 * MINUTE);
        prop_assert_eq!((studio.exists, studio.content.as_ref().map(Content::is_settled)), (wanted, wanted.then_some(true)));
        let writes = studio.writes;
        studio.run_for(60 * MINUTE);
        prop_assert_eq!(studio.writes, writes);
    }
}
