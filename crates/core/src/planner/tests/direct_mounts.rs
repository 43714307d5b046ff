//! A mount from direct mode keeps its disk when its record, its Node or its plugin's report does not show it.

use std::{sync::Arc, time::Duration};

use diskmoor_api::Role;
use serde_json::{from_value, json};

use super::{direct::writing, hand_over::HOUR};
use crate::{
    objects::DriverNode,
    state::Input,
    testing::{ALL_LAND, World},
    view::{Node, ReadSet},
};

#[test]
fn a_mount_whose_record_was_removed_by_force_is_kept_by_the_plugins_report() {
    let mut world = writing(1);
    world.disk.records.clear();
    world.round(ALL_LAND);
    world.plugin("a").hangs = true;
    world.remove_pod("a");
    world.run_for(HOUR);
    assert!(world.holders.contains("a") && world.blocked("a") == Some("HeldOpen"));
}

#[test]
fn the_deletion_of_the_records_namespace_ends_six_minutes_after_the_pod_although_no_plugin_can_report() {
    for is_direct in [true, false] {
        let mut world = writing_unreported();
        world.disk.is_direct = is_direct;
        world.delete("a");
        world.run_for(HOUR);
        assert_eq!(world.blocked("a"), Some("Claimed"), "{is_direct}");
        world.remove_pod("a");
        world.run_for(Duration::from_secs(359));
        assert!(world.holders.contains("a"), "{is_direct}");
        world.run_for(Duration::from_secs(1));
        assert!(world.holders.is_empty(), "{is_direct}");
    }
}

#[test]
fn a_mount_that_its_kubelet_never_listed_outlasts_its_volume_attachment_while_its_pod_is_there() {
    let mut world = World::new(1).with_plugins().direct();
    world.disk.is_direct = false;
    world.bind_pod("a");
    world.publish("a");
    world.settle();
    assert!(world.mount("a"));
    world.set_in_use("a", false);
    (world.node("a").ready, world.plugin("a").hangs) = (false, true);
    world.unpublish("a");
    world.run_for(HOUR);
    assert_eq!((world.role("a"), world.started.len()), (Some(Role::Primary), 1));
}

#[test]
fn a_pods_disk_does_not_dangle_under_a_stale_node_while_its_own_node_and_record_are_gone() {
    let mut world = writing(1);
    *world.node("c") = Node { ready: false, driver_node: None, ..world.node("a").clone() };
    world.plugins.remove("c");
    world.disk.nodes.remove("a");
    world.disk.records.clear();
    world.send(Input::SuspectDrift("c".into()));
    world.run_for(HOUR);
    assert!(world.holders.contains("a") && world.record("c").is_none());

    world.remove_pod("a");
    world.send(Input::SuspectDrift("c".into()));
    world.run_for(HOUR);
    assert!(world.holders.is_empty());
}

#[test]
fn a_mount_does_not_dangle_under_a_stale_node_while_its_own_node_is_gone_and_no_record_has_its_vm() {
    for has_pod in [true, false] {
        let mut world = writing(1);
        world.disk.records.clear();
        world.round(ALL_LAND);
        *world.node("c") = Node { ready: false, driver_node: None, ..world.node("a").clone() };
        world.plugins.remove("c");
        world.delete_node("a");
        if !has_pod {
            world.remove_pod("a");
            world.disk.records.clear();
        }
        world.send(Input::SuspectDrift("c".into()));
        world.run_for(Duration::from_secs(60));
        assert!(world.holders.contains("a") && world.record("c").is_none(), "{has_pod}");
    }
}

#[test]
fn a_grant_outlasts_its_record_and_its_node_while_a_stale_node_names_the_vm_that_has_the_disk() {
    let mut world = writing(2);
    world.request("b", Role::Replica);
    world.settle();
    *world.node("c") = Node { ready: false, driver_node: None, ..world.node("a").clone() };
    world.plugins.remove("c");
    world.delete_node("a");
    world.remove_pod("a");
    world.disk.records.retain(|record| record.node != "a");
    world.bind_pod("b");
    world.run_for(HOUR);
    assert!(world.disk.writers().map(|writer| &writer.node_name).eq(["a"]));

    world.holders.remove("a");
    world.run_for(HOUR);
    assert_eq!(world.role("b"), Some(Role::Primary));
}

#[test]
fn an_unlisted_mount_outlasts_its_volume_attachment_when_its_record_was_removed_by_force() {
    let mut world = writing(1);
    world.disk.is_direct = false;
    world.publish("a");
    world.settle();
    world.plugin("a").hangs = true;
    world.disk.records.clear();
    world.round(ALL_LAND);
    assert_eq!((world.record("a").is_some(), world.role("a")), (true, None));
    world.unpublish("a");
    world.run_for(HOUR);
    assert!(world.holders.contains("a"));
}

#[test]
fn a_mount_whose_pod_and_record_have_both_gone_is_still_waited_for_after_direct_mode_ends() {
    let mut world = writing(1);
    world.plugin("a").hangs = true;
    world.disk.records.clear();
    world.round(ALL_LAND);
    world.remove_pod("a");
    world.settle();
    world.disk.is_direct = false;
    world.run_for(HOUR);
    assert!(world.holders.contains("a"));
}

#[test]
fn the_successor_of_a_removed_record_is_detached_in_the_cloud_although_its_node_has_gone() {
    let mut world = writing(1);
    world.disk.records.clear();
    world.round(ALL_LAND);
    assert_eq!(world.record("a").unwrap().status.vm, None);
    world.disk.nodes.remove("a");
    world.plugins.remove("a");
    world.edit("a", |record| record.force_detach = true);
    world.run_for(HOUR);
    assert!(world.holders.is_empty());
}

/// A pod writes on node a. Then the node's AzDriverNode goes, and direct mode ends before Kubernetes makes a VolumeAttachment.
fn writing_unreported() -> World {
    let mut world = writing(1);
    world.node("a").driver_node = None;
    world.plugins.remove("a");
    world.disk.is_direct = false;
    world
}

#[test]
fn a_pod_keeps_its_disk_after_direct_mode_although_its_record_and_its_plugins_report_have_gone() {
    for has_successor in [true, false] {
        let mut world = writing_unreported();
        world.disk.records.clear();
        if has_successor {
            world.disk.is_direct = true;
            world.round(ALL_LAND);
            world.disk.is_direct = false;
            world.delete("a");
        }
        world.send(Input::SuspectDrift("a".into()));
        world.run_for(HOUR);
        assert!(world.holders.contains("a"), "{has_successor}");
        assert!(world.disk.depends_on_pods(&world.config), "{has_successor}");
        assert_eq!(world.record("a").and_then(|_| world.blocked("a")), has_successor.then_some("Claimed"));

        world.remove_pod("a");
        world.send(Input::SuspectDrift("a".into()));
        world.run_for(HOUR);
        assert!(world.holders.is_empty(), "{has_successor}");
    }
}

#[test]
fn a_pod_on_a_ready_node_keeps_its_disk_until_the_plugin_reports_although_every_object_of_ours_has_gone() {
    for has_volume_attachment in [true, false] {
        let mut world = writing_unreported();
        if has_volume_attachment {
            world.publish("a");
            world.settle();
            world.unpublish("a");
        }
        world.disk.records.clear();
        world.disk.volumes.clear();
        world.send(Input::SuspectDrift("a".into()));
        world.run_for(HOUR);
        assert!(world.holders.contains("a") && world.disk.depends_on_pods(&world.config), "{has_volume_attachment}");
        assert_eq!(world.blocked("a"), Some("HeldOpen"));

        world.remove_pod("a");
        world.run_for(HOUR);
        assert!(world.holders.is_empty(), "{has_volume_attachment}");
    }
}

#[test]
fn a_mount_that_was_adopted_without_a_report_outlasts_the_deletion_of_its_volume_attachment() {
    let mut world = writing_unreported();
    world.disk.records.clear();
    world.disk.volumes.clear();
    world.publish("a");
    world.settle();
    world.unpublish("a");
    world.run_for(HOUR);
    assert!(world.holders.contains("a") && world.blocked("a") == Some("HeldOpen"));
    world.remove_pod("a");
    let Some(ReadSet::Volume(set)) = world.next_plan().api_read().cloned() else { panic!("no fresh read") };
    assert!(set.pod_namespaces.is_some(), "the pod's absence is taken from the cache");
    world.run_for(HOUR);
    assert!(world.holders.is_empty());
}

#[test]
fn a_silent_plugin_does_not_lose_its_pod_a_mount_that_nothing_lists() {
    let mut world = World::new(1).with_plugins().direct();
    world.disk.is_direct = false;
    world.bind_pod("a");
    world.publish("a");
    world.settle();
    world.set_in_use("a", false);
    world.plugin("a").hangs = true;
    world.unpublish("a");
    world.run_for(HOUR);
    assert!(world.holders.contains("a"));
    assert_eq!(world.blocked("a"), Some("HeldOpen"));
    world.remove_pod("a");
    world.run_for(HOUR);
    assert!(world.holders.is_empty());
}

#[test]
fn the_successor_of_a_removed_record_waits_for_the_first_report_of_its_plugin() {
    let mut world = writing(1);
    let partly_written = json!({"metadata": {}, "spec": {"nodeName": "a"}, "status": {"vmSize": "Standard_D2s_v5"}});
    let driver_node = world.node("a").driver_node.replace(DriverNode::trim(from_value(partly_written).unwrap()).into());
    let plugin = world.plugins.remove("a").unwrap();
    world.disk.records.clear();
    world.disk.volumes.clear();
    world.round(ALL_LAND);
    world.remove_pod("a");
    world.run_for(HOUR);
    assert!(world.holders.contains("a"));
    assert_eq!(world.blocked("a"), Some("HeldOpen"));

    world.node("a").driver_node = driver_node;
    world.plugins.insert("a".into(), plugin);
    world.unmount("a");
    world.run_for(HOUR);
    assert!(world.holders.is_empty());
}

#[test]
fn a_pod_keeps_its_disk_after_direct_mode_on_a_node_that_went_down_before_it_reported_the_mount() {
    for has_role in [true, false] {
        let mut world = writing(1);
        world.disk_report("a").staged_epoch = None;
        world.node("a").ready = false;
        if !has_role {
            Arc::make_mut(&mut world.disk.records[0]).status.detail = None;
        }
        world.disk.is_direct = false;
        world.delete("a");
        world.run_for(HOUR);
        assert!(world.holders.contains("a"), "{has_role}");
        world.remove_pod("a");
        world.run_for(HOUR);
        assert!(world.holders.is_empty(), "{has_role}");
    }
}
