//! Two Nodes that name one VM.

use diskmoor_api::{Fence, FenceStep, ReleaseOutcome, Role::*};

use super::{
    direct,
    hand_over::{HOUR, MINUTE, start_pod},
};
use crate::{ops::AttachmentAction, state::Input, testing::World, view::Node};

/// Node c is a stale Node for the VM of a, on which a pod writes.
fn with_stale_node() -> World {
    let mut world = World::new(3).with_plugins();
    start_pod(&mut world, "a");
    *world.node("c") = Node { ready: false, driver_node: None, ..world.node("a").clone() };
    world.plugins.remove("c");
    world.started.clear();
    world
}

#[test]
fn nothing_done_in_a_stale_nodes_name_takes_a_disk_from_its_vm() {
    let actions: [fn(&mut World); 5] = [
        |_| {},
        |world| world.request("c", Replica),
        |world| world.request("c", Primary),
        |world| world.publish("c"),
        |world| {
            world.request("c", Replica);
            world.edit("c", |record| record.force_detach = true);
        },
    ];
    for action in actions {
        let mut world = with_stale_node();
        world.set_in_use("c", false);
        action(&mut world);
        world.send(Input::SuspectDrift("c".into()));
        world.run_for(HOUR);
        assert_eq!(world.role("c"), None);
        world.unpublish("c");
        world.delete("c");
        world.run_for(HOUR);
        assert!(world.started.is_empty() && world.record("c").is_none() && world.attachment("c").is_none());
        assert_eq!(world.role("a"), Some(Primary));
    }
}

#[test]
fn a_stale_node_does_not_keep_the_disk_on_its_vm() {
    let mut world = with_stale_node();
    world.unmount("a");
    world.unpublish("a");
    start_pod(&mut world, "b");
}

#[test]
fn a_grant_in_a_vanished_nodes_name_does_not_keep_the_disk_from_the_ready_node_on_that_vm() {
    let mut world = World::new(3).with_plugins();
    world.request("c", Primary);
    world.settle();
    world.disk.records.clear();
    world.disk.nodes.remove("c");
    world.plugins.remove("c");
    world.unknown_names.insert("c".into());
    world.holders = ["a".into()].into();
    start_pod(&mut world, "a");
}

#[test]
fn a_stale_nodes_record_of_the_same_attachment_waits_while_the_other_node_writes() {
    let mut world = with_stale_node();
    world.request("c", Replica);
    let mut status = world.record("a").unwrap().status.clone();
    status.annotation.clear();
    status.detail.as_mut().unwrap().role = Replica;
    world.edit("c", |record| record.status = status);
    world.set_in_use("c", false);
    world.settle();
    world.delete("c");
    world.run_for(HOUR);
    assert_eq!((world.blocked("c"), world.started.len()), (Some("DuplicateNode"), 0));
    world.unmount("a");
    world.unpublish("a");
    world.run_for(HOUR);
    assert!(world.disk.records.is_empty() && world.holders.is_empty(), "{:#?}", world.disk);
}

#[test]
fn a_stale_nodes_record_has_a_leftover_mount_of_the_other_node_released() {
    for has_pod in [false, true] {
        let mut world = World::new(2).with_plugins();
        *world.node("c") = Node { ready: false, driver_node: None, ..world.node("a").clone() };
        world.plugins.remove("c");
        world.request("c", Replica);
        world.settle();
        world.disk_report("a").staged_epoch = Some(0);
        world.plugin("a").user = Some(ReleaseOutcome::Held);
        if has_pod {
            world.publish("a");
            world.set_in_use("a", true);
        }
        world.delete("c");
        world.run_for(HOUR);
        assert_eq!(world.blocked("c"), Some("DuplicateNode"), "{has_pod}");
        assert!(world.started.iter().all(|(_, op)| !matches!(op.action, AttachmentAction::Detach { .. })));

        world.plugin("a").user = None;
        world.run_for(HOUR);
        assert!(world.record("c").is_none(), "{has_pod}: {:#?}", world.disk);
        assert_eq!(world.role("a"), has_pod.then_some(Primary));
    }
}

/// A pod writes on node a in direct mode, and its record has been removed by force. Node c is a stale Node for the VM of a, and
/// has a Replica's record, which `is_attached` already. `shares` is the disk's `maxShares`.
fn with_mount_whose_record_was_removed(shares: u32, is_attached: bool) -> World {
    let mut world = direct::writing(shares);
    world.disk.pvc_options.clear();
    *world.node("c") = Node { ready: false, driver_node: None, ..world.node("a").clone() };
    world.plugins.remove("c");
    world.request("c", Replica);
    if is_attached {
        let mut status = world.record("a").unwrap().status.clone();
        status.annotation.clear();
        status.detail.as_mut().unwrap().role = Replica;
        world.edit("c", |record| record.status = status);
    }
    world.settle();
    world.disk.records.retain(|record| record.node != "a");
    world
}

#[test]
fn a_stale_nodes_record_neither_adopts_nor_detaches_a_mount_whose_record_was_removed_on_a_node_that_is_down_or_gone() {
    for (has_node, is_attached) in [(false, false), (true, false), (false, true), (true, true)] {
        let mut world = with_mount_whose_record_was_removed(1, is_attached);
        // Without its plugin's registration, the node's pod gets no new record.
        (world.node("a").ready, world.node("a").csi_id) = (false, None);
        if !has_node {
            world.delete_node("a");
        }
        world.run_for(MINUTE);
        assert_eq!(world.role("c").is_some(), is_attached, "{has_node} {is_attached}");
        world.delete("c");
        world.run_for(HOUR);
        assert!(world.holders.contains("a") && world.blocked("c") == Some("DuplicateNode"), "{has_node} {is_attached}");

        world.remove_pod("a");
        world.plugin("a").can_write = false;
        world.run_for(HOUR);
        assert!(world.record("c").is_none(), "{has_node} {is_attached}: {:#?}", world.disk);
    }
}

#[test]
fn a_stale_nodes_replica_does_not_hide_a_mount_whose_record_and_azvolume_were_removed() {
    for has_node in [true, false] {
        let mut world = with_mount_whose_record_was_removed(3, true);
        world.node("a").ready = false;
        world.remove_pod("a");
        if !has_node {
            world.delete_node("a");
        }
        world.disk.volumes.clear();
        world.bind_pod("b");
        world.run_for(MINUTE);
        assert_eq!((world.role("b"), world.blocked("b")), (None, Some("Contended")), "{has_node}");

        world.delete("c");
        world.run_for(HOUR);
        assert_eq!((world.role("b"), world.holders.contains("a")), (Some(Primary), false), "{has_node}");
    }
}

#[test]
fn a_fence_or_a_forced_detach_takes_a_mount_whose_record_was_removed_although_a_stale_nodes_record_has_the_disk() {
    for is_fenced in [true, false] {
        let mut world = with_mount_whose_record_was_removed(1, true);
        world.node("a").ready = false;
        world.delete("c");
        world.run_for(MINUTE);
        assert!(world.holders.contains("a"));

        let since = world.now.into();
        let fence = Fence { since, step: FenceStep::Detach, pods: Vec::new(), preemption: None, start: None };
        world.edit("a", |record| (record.status.fence, record.force_detach) = (is_fenced.then_some(fence), !is_fenced));
        world.run_for(MINUTE);
        assert!(!world.plugin("a").can_write && world.record("c").is_none(), "{is_fenced}: {:#?}", world.disk);
    }
}
