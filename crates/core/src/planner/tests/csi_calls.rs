//! Random callers of the CSI Controller service, among operators, faults and crashes. The harness checks that each
//! reply is true when it is given.

use std::{fmt::Debug, sync::Arc, time::Duration};

use diskmoor_api::Role;
use diskmoor_types::{AccessMode, Attributes, CloudError, Code, ErrorKind, Sidecars};
use proptest::{prelude::*, sample::select};

use crate::{
    objects::PublishMode,
    ops::{CallId, CsiCall, CsiNodeRef, CsiRequest},
    state::Input,
    testing::{HANDLE, NODES, World},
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

fn target(node: &str) -> CsiNodeRef {
    CsiNodeRef { node: node.into(), id: node.into() }
}

fn publication(node: &str) -> CsiRequest {
    CsiRequest::Publish {
        to: target(node),
        mode: PublishMode { access: AccessMode::SingleNodeWriter, block: false },
        context: Attributes::new(),
    }
}

impl World {
    fn csi_calls(&self) -> Vec<Arc<CsiCall>> {
        self.view().pending.csi_calls
    }

    fn call(&mut self, request: CsiRequest) {
        let open = self.csi_calls();
        if open.iter().all(|other| !other.request.clashes_with(&request)) {
            let id = CallId(open.iter().map(|call| call.id.0 + 1).max().unwrap_or_default());
            self.send(Input::CsiCall(CsiCall { id, handle: HANDLE.into(), request }.into()));
        }
    }
}

fn run(max_shares: u32, events: Vec<Event>) -> World {
    let mut world = World::new(max_shares);
    world.config.sidecars = Sidecars::default();
    for event in events {
        match event {
            Event::Publish(node) => world.call(publication(node)),
            Event::Retract(node) => world.call(CsiRequest::Retract(target(node))),
            Event::Unpublish(node) => world.call(CsiRequest::Unpublish(target(node))),
            Event::HangUp => world.csi_calls().iter().for_each(|call| world.send(Input::CsiCallEnded(call.id))),
            Event::Request(node, role) => world.request(node, role),
            Event::SetRole(node, role) => world.edit(node, |record| record.role = role),
            Event::Delete(node) => world.delete(node),
            Event::InUse(node, in_use) => world.set_in_use(node, in_use),
            Event::CloudFails(fails) => {
                world.failure = fails.then(|| CloudError::new(ErrorKind::Uncertain, Code::Internal, "no"));
            }
            Event::Crash(ops_land) => world.crash(ops_land),
            Event::Audit => world.audit(),
            Event::Wait(seconds) => world.run_for(Duration::from_secs(seconds)),
            Event::Round(landing) => {
                world.round(landing);
            }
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
        prop_assert!(world.csi_calls().is_empty(), "{:#?}", world.disk);

        for node in NODES {
            world.set_in_use(node, false);
            world.delete(node);
            world.call(CsiRequest::Unpublish(target(node)));
        }
        world.run_for(Duration::from_secs(700));
        prop_assert!(world.holders.is_empty() && world.disk.records.is_empty(), "{:#?}", world.disk);

        world.call(publication("a"));
        world.settle();
        prop_assert!(world.csi_calls().is_empty() && world.role("a") == Some(Role::Primary), "{:#?}", world.disk);
    }
}
