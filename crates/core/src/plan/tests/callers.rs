//! Random callers of the CSI Controller service, among operators, faults and crashes. Each answer has to be true
//! when it is given.

use std::{sync::Arc, time::Duration};

use diskmoor_api::{Role, State};
use proptest::{prelude::*, sample::select};

use super::world::{HANDLE, NODES, World};
use crate::{
    call::{Answer, Call, Mode, Target, Wish},
    capabilities::Jobs,
    cloud::{CloudError, Code, ErrorKind},
    view::Attributes,
};

#[derive(Clone, Debug)]
enum Event {
    Publish(&'static str),
    Retract(&'static str),
    Unpublish(&'static str),
    HangUp,
    Request(&'static str, Role),
    SetRole(&'static str, Role),
    Delete(&'static str),
    InUse(&'static str, bool),
    CloudFails(bool),
    Crash(bool),
    Audit,
    Wait(u64),
    Round(u8),
    Settle,
}

fn event() -> impl Strategy<Value = Event> {
    let (node, role) = (|| select(&NODES[..]), || select(&[Role::Primary, Role::Replica][..]));
    prop_oneof![
        6 => node().prop_map(Event::Publish),
        2 => node().prop_map(Event::Retract),
        5 => node().prop_map(Event::Unpublish),
        2 => Just(Event::HangUp),
        3 => (node(), role()).prop_map(|(node, role)| Event::Request(node, role)),
        2 => (node(), role()).prop_map(|(node, role)| Event::SetRole(node, role)),
        1 => node().prop_map(Event::Delete),
        3 => (node(), any::<bool>()).prop_map(|(node, on)| Event::InUse(node, on)),
        1 => any::<bool>().prop_map(Event::CloudFails),
        2 => any::<bool>().prop_map(Event::Crash),
        1 => Just(Event::Audit),
        1 => (1..20_u64).prop_map(Event::Wait),
        10 => any::<u8>().prop_map(Event::Round),
        6 => Just(Event::Settle),
    ]
}

fn target(node: &str) -> Target {
    Target { node: node.into(), id: node.into() }
}

fn publication(node: &str) -> Wish {
    Wish::Publish { to: target(node), mode: Mode { access: 1, block: false }, context: Attributes::new() }
}

impl World {
    fn call(&mut self, wish: Wish) {
        if self.view.calls.iter().all(|other| !other.wish.clashes_with(&wish)) {
            let id = self.view.calls.iter().map(|call| call.id + 1).max().unwrap_or_default();
            self.view.calls.push(Arc::new(Call { id, handle: HANDLE.into(), wish }));
        }
    }

    /// Comes before the steps of the plan that gave the answers.
    pub(super) fn answer(&mut self, answers: &[(u64, Answer)]) {
        for (id, answer) in answers.iter().filter(|(_, answer)| !matches!(answer, Answer::Waiting(_))) {
            let index = self.view.calls.iter().position(|call| call.id == *id).unwrap();
            let call = self.view.calls.remove(index);
            let node = call.wish.node().unwrap();
            let record = self.record(node).filter(|record| record.state() != Some(State::Detached));
            let (writes, published) =
                (self.role(node) == Some(Role::Primary), record.is_some_and(|it| it.is_published()));
            let is_true = match (&call.wish, answer) {
                (Wish::Publish { .. }, Answer::Done(_)) => writes && published && self.holders.contains(node),
                (Wish::Retract(_), _) => {
                    !published || record.is_some_and(|it| it.detach_has_begun() || it.acting() == Some(Role::Primary))
                }
                (Wish::Unpublish(_), Answer::Done(_)) => {
                    let replica =
                        record.is_some_and(|it| it.role == Role::Replica || it.acting() == Some(Role::Replica));
                    !writes && !published && (replica || !self.holders.contains(node))
                }
                _ => true,
            };
            assert!(is_true, "{answer:?} to {call:?}: {:#?}", self.view);
        }
    }
}

fn run(max_shares: u32, events: Vec<Event>) -> World {
    let mut world = World::new(max_shares);
    world.policy.jobs = Jobs::default();
    for event in events {
        match event {
            Event::Publish(node) => world.call(publication(node)),
            Event::Retract(node) => world.call(Wish::Retract(target(node))),
            Event::Unpublish(node) => world.call(Wish::Unpublish(target(node))),
            Event::HangUp => world.view.calls.clear(),
            Event::Request(node, role) => world.request(node, role),
            Event::SetRole(node, role) => world.edit(node, |record| record.role = role),
            Event::Delete(node) => world.delete(node),
            Event::InUse(node, in_use) => world.set_in_use(node, in_use),
            Event::CloudFails(fails) => {
                world.failure = fails.then(|| CloudError::new(ErrorKind::Uncertain, Code::Internal, "no"));
            }
            Event::Crash(jobs_land) => {
                world.view.calls.clear();
                world.crash(jobs_land);
            }
            Event::Audit => world.audit(),
            Event::Wait(seconds) => world.run_for(Duration::from_secs(seconds)),
            Event::Round(landing) => drop(world.round(landing)),
            Event::Settle => world.settle(),
        }
    }
    world.failure = None;
    world
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 500, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn every_call_is_answered_and_unpublishing_frees_the_disk_for_the_next(
        max_shares in 1..=3_u32,
        events in prop::collection::vec(event(), 0..70),
    ) {
        let mut world = run(max_shares, events);
        world.run_for(Duration::from_secs(700));
        prop_assert!(world.view.calls.is_empty(), "{:#?}", world.view);

        for node in NODES {
            world.set_in_use(node, false);
            world.delete(node);
            world.call(Wish::Unpublish(target(node)));
        }
        world.run_for(Duration::from_secs(700));
        prop_assert!(world.holders.is_empty() && world.view.records.is_empty(), "{:#?}", world.view);

        world.call(publication("a"));
        world.settle();
        prop_assert!(world.view.calls.is_empty() && world.role("a") == Some(Role::Primary), "{:#?}", world.view);
    }
}
