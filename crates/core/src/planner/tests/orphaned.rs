//! VolumeAttachments that Kubernetes never deletes, since it has seen them go from attached to detached.

use std::time::Duration;

use diskmoor_api::{Fence, FenceStep, Role};

use super::failover::writing;
use crate::testing::{World, cluster};

const MINUTE: Duration = Duration::from_secs(60);

fn running() -> World {
    let mut world = writing();
    world.disk.node_infos = cluster::nodes(&["a", "b", "c"]);
    world.bind_pod("a");
    world
}

fn drifted() -> World {
    let mut world = running();
    world.detach_in_cloud("a");
    world.audit();
    world.run_for(MINUTE);
    assert!(world.attachment("a").is_some_and(|it| it.attached));
    world
}

#[test]
fn one_that_has_outlasted_its_fence_goes_when_the_node_is_back_and_the_successor_gets_the_disk() {
    let mut world = running();
    let fence = Fence { since: world.now.into(), step: FenceStep::Detach, pods: vec![], preemption: None, start: None };
    world.edit("a", |record| record.status.fence = Some(fence));
    world.remove_pod("a");
    world.set_in_use("a", false);
    world.publish("b");
    world.run_for(MINUTE);
    assert_eq!((world.attachment("a"), world.role("b")), (None, Some(Role::Primary)));
}

#[test]
fn one_whose_disk_was_attached_again_goes_once_it_has_no_pod_and_its_node_does_not_list_the_disk() {
    let is_kept = |mut world: World, has_pod: bool, in_use| {
        world.disk.pods.retain(|_| has_pod);
        world.set_in_use("a", in_use);
        world.run_for(MINUTE);
        world.attachment("a").is_some_and(|it| !it.meta.deleting)
    };
    assert!(is_kept(drifted(), true, false) && is_kept(drifted(), false, true) && !is_kept(drifted(), false, false));
    assert!(is_kept(running(), false, false), "Kubernetes still knows of one that was always attached");
}

#[test]
fn a_node_that_is_down_or_deleted_keeps_one_for_six_minutes_after_its_last_pod() {
    let losses: [fn(&mut World); 2] =
        [|world| world.node("a").ready = false, |world| drop(world.disk.nodes.remove("a"))];
    for lose in losses {
        let mut world = drifted();
        lose(&mut world);
        for _ in 0..2 {
            world.bind_pod("a");
            world.settle();
            world.remove_pod("a");
            world.run_for(5 * MINUTE);
            assert!(world.attachment("a").is_some_and(|it| !it.meta.deleting));
        }
        world.run_for(MINUTE);
        assert!(world.attachment("a").is_none() && !world.holders.contains("a"));
    }
}

#[test]
fn a_forced_detach_from_a_node_that_is_down_is_not_undone_for_one() {
    let mut world = running();
    world.node("a").ready = false;
    world.remove_pod("a");
    world.edit("a", |record| record.force_detach = true);
    world.run_for(MINUTE);
    assert!(world.attachment("a").is_none() && !world.holders.contains("a"));
}
