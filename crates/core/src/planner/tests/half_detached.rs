//! A record wants the disk on a VM from which a detach has failed halfway.

use diskmoor_api::{ReleaseOutcome::*, keys};
use diskmoor_types::{AccessMode, CloudError, Code, ErrorKind};

use super::hand_over::{HOUR, MINUTE};
use crate::testing::World;

fn half_detached() -> World {
    let mut world = World::new(1).with_plugins();
    world.holders.insert("a".into());
    world.half_detached.insert("a".into());
    world
}

#[test]
fn the_detach_is_finished_once_the_plugin_has_released_the_disk() {
    for (hangs, user) in [(false, Some(Held)), (false, Some(Published)), (true, None)] {
        let mut world = half_detached();
        (world.plugin("a").hangs, world.plugin("a").user) = (hangs, user);
        world.publish("a");
        world.run_for(HOUR);
        assert_eq!((world.role("a"), world.half_detached.len()), (None, 1));

        (world.plugin("a").hangs, world.plugin("a").user) = (false, None);
        world.run_for(12 * MINUTE);
        assert_eq!(world.driver_node("a").requests[0].publish_context[keys::LUN], "0");
        assert!(world.half_detached.is_empty() && world.mount("a"), "{:#?}", world.disk);
    }
}

#[test]
fn an_old_release_does_not_serve_a_later_attempt() {
    let mut world = half_detached();
    world.failure = Some(CloudError::new(ErrorKind::Uncertain, Code::Internal, "no"));
    world.publish("a");
    world.run_for(HOUR);
    world.plugin("a").user = Some(Held);
    world.run_for(MINUTE);
    world.failure = None;
    world.run_for(HOUR);
    assert_eq!((world.role("a"), world.half_detached.len()), (None, 1));
}

#[test]
fn the_plugin_of_a_node_that_wrongly_names_the_vm_does_not_speak_for_it() {
    let mut world = half_detached();
    world.pv().source.capability.access_mode = AccessMode::MultiNodeMultiWriter;
    world.pv().source.capability.block = true;
    world.node("b").vm = world.node("a").vm.clone();
    world.disk_report("a").staged_epoch = Some(1);
    world.plugin("a").user = Some(Published);
    world.publish("b");
    world.run_for(HOUR);
    assert_eq!((world.role("b"), world.half_detached.len()), (None, 1));
}
