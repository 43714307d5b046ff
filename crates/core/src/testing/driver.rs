//! The controller's part: rounds of view, plan, admit and carry out.

use std::{
    collections::BTreeMap,
    fmt::Debug,
    time::{Duration, Instant},
};

use diskmoor_types::{DiskId, Uid};
use jiff::Timestamp;

use super::{ALL_LAND, HANDLE, World};
use crate::{
    ops::{CloudObservation, Operation},
    plan::{Plan, Request},
    planner,
    state::{Input, KeyState},
    view::{DiskObjects, DiskView, FreshRead, Key, Pending, Round, View},
};

/// All that one controller has in memory. A crash replaces it, and a test can swap it for another leader's.
#[derive(Default)]
pub(crate) struct Controller {
    states: BTreeMap<Key, KeyState>,
    /// The operations that have been started and have not ended.
    pub(crate) running: Vec<RunningOp>,
    /// When the disk's next reconcile is due.
    pub(crate) requeue_at: Option<Timestamp>,
}

#[derive(Clone, Debug)]
pub(crate) struct RunningOp {
    key: Key,
    /// The uid of the object in which the operation's intent is stored.
    uid: Uid,
    pub(crate) operation: Operation,
    pub(crate) started: Timestamp,
}

fn disk_key() -> Key {
    Key::Disk(DiskId::new(HANDLE))
}

impl World {
    fn instant(&self) -> Instant {
        self.began.1 + self.now.duration_since(self.began.0).unsigned_abs()
    }

    fn state(&mut self, key: &Key) -> &mut KeyState {
        self.controller.states.entry(key.clone()).or_default()
    }

    pub(crate) fn send_to(&mut self, key: &Key, input: Input) {
        let now = self.instant();
        self.state(key).handle(input, now);
    }

    /// Tells the disk's state of something that has happened.
    pub(crate) fn send(&mut self, input: Input) {
        self.send_to(&disk_key(), input);
    }

    /// The view that the disk's next round would have. Taking it changes nothing.
    pub(crate) fn view(&self) -> DiskView {
        let mut state = self.controller.states.get(&disk_key()).cloned().unwrap_or_default();
        let View::Disk(view) = state.view(|_| self.cached(&disk_key()), false, self.instant()) else { unreachable!() };
        *view
    }

    pub(crate) fn plan(&self, view: &DiskView) -> Plan {
        planner::plan(&View::Disk(view.clone().into()), &self.config, self.now)
    }

    /// The plan for these objects, by a controller that has nothing under way.
    pub(crate) fn plan_from(&self, objects: DiskObjects) -> Plan {
        self.plan(&DiskView { objects, pending: Pending::default(), round: Round::default() })
    }

    pub(crate) fn next_plan(&self) -> Plan {
        self.plan(&self.view())
    }

    /// One round for the disk. See [`round_of`](Self::round_of).
    pub(crate) fn round(&mut self, landing: u8) -> bool {
        self.round_of(&disk_key(), landing)
    }

    /// One round, in which only the writes whose bit is set in `landing` reach the API server. A fresh read serves the
    /// round that follows it at once. Says whether there was anything to do.
    pub(crate) fn round_of(&mut self, key: &Key, landing: u8) -> bool {
        let (now, mut cloud_read) = (self.instant(), None);
        let writes = loop {
            let (cached, config, time) = (self.cached(key), self.config.clone(), self.now);
            let state = self.state(key);
            let (calls, view) = (state.csi_calls().to_vec(), state.view(|_| cached, false, now));
            let plan = state.admit(&view, planner::plan(&view, &config, time), now);
            for request in &plan.requests {
                match request {
                    Request::Reply(id, reply) => {
                        self.check_reply(calls.iter().find(|call| call.id == *id).unwrap(), reply)
                    }
                    Request::ReadCloud(query) => cloud_read = Some(query.clone()),
                    _ => {}
                }
            }
            let Some(set) = plan.api_read().filter(|_| plan.writes.is_empty()) else { break plan.writes };
            self.cache_lacks_pv &= set.covers().pvs.is_empty();
            let awaited_pvs = self.pending_claim.iter().flat_map(|_| set.covers().pvs).collect();
            let fresh = FreshRead { awaited_pvs, awaited_on: self.awaited_on.clone(), ..set.covers() };
            self.send_to(key, Input::ApiRead(fresh.into()));
        };
        let end = self.state(key).end_round();
        for (_, write) in writes.into_iter().enumerate().filter(|(index, _)| landing >> (index % 8) & 1 == 1) {
            self.apply(key, write, true);
        }
        if let Some(end) = end {
            let time = self.now;
            self.controller.requeue_at = self.state(key).end_reconcile(key, end, now, time).map(|delay| time + delay);
        }
        let plugins_have_answered = self.answer_requests();
        if let Some(query) = &cloud_read {
            let observation = self.observe(query.clone());
            self.send_to(key, Input::CloudRead(Some(observation.into())));
        }
        end.is_none() || plugins_have_answered || cloud_read.is_some()
    }

    /// Rounds until the plan is empty. The operations that they start stay running.
    pub(crate) fn reconcile(&mut self) {
        assert!((0..60).any(|_| !self.round(ALL_LAND)), "a reconcile does not end: {:#?}", self.next_plan());
    }

    /// Reconciles, attaches and detaches until nothing is left to do at this time.
    pub(crate) fn settle(&mut self) {
        self.settle_with(Self::run_attachment_ops);
    }

    /// Lets time pass, and reconciles only when the controller has asked for it.
    pub(crate) fn run_for(&mut self, time: Duration) {
        self.run_with(time, Self::run_attachment_ops);
    }

    /// Lets time pass as [`run_for`](Self::run_for) does, with `cloud` to end the operations that are running.
    pub(crate) fn run_with(&mut self, time: Duration, mut cloud: impl FnMut(&mut Self)) {
        let end = self.now + time;
        self.settle_with(&mut cloud);
        while let Some(due) = self.controller.requeue_at.filter(|due| *due <= end) {
            assert!(due > self.now, "a timer in the past would spin");
            self.now = due;
            self.settle_with(&mut cloud);
        }
        self.now = end;
    }

    fn settle_with(&mut self, mut cloud: impl FnMut(&mut Self)) {
        for _ in 0..40 {
            self.reconcile();
            if self.controller.running.is_empty() {
                return;
            }
            cloud(self);
        }
        panic!("the operations do not end: {:#?}", self.disk);
    }

    /// The controller's memory is lost. Its attaches and detaches were either carried out or never sent.
    pub(crate) fn crash(&mut self, ops_land: bool) {
        if ops_land {
            self.run_attachment_ops();
        }
        self.controller = Controller::default();
    }

    pub(super) fn start(&mut self, key: &Key, uid: &Uid, operation: Operation) {
        self.check_start(&operation);
        if let Operation::Attachment(op) = &operation {
            self.started.push((self.now, (**op).clone()));
        }
        self.send_to(key, Input::started(uid, &operation));
        self.controller.running.push(RunningOp { key: key.clone(), uid: uid.clone(), operation, started: self.now });
    }

    /// Ends each running operation for which `result` gives the input that reports its end.
    pub(crate) fn end_operations(&mut self, mut result: impl FnMut(&mut Self, &RunningOp, Uid) -> Option<Input>) {
        for running in std::mem::take(&mut self.controller.running) {
            match result(self, &running, running.uid.clone()) {
                Some(input) => self.send_to(&running.key, input),
                None => self.controller.running.push(running),
            }
        }
    }
}

/// Has `state` ask for a read of the cloud, and answers it with `observation`.
pub(crate) fn give_observation(state: &mut KeyState, observation: CloudObservation, now: Instant) {
    let plan = Plan { requests: vec![Request::ReadCloud(observation.query.clone())], ..Plan::default() };
    state.admit(&View::DataSource(None), plan, now);
    state.handle(Input::CloudRead(Some(observation.into())), now);
}
