//! Direct mode: pods ask for the disk, and only a plugin's release or a fence frees it.

use std::{sync::Arc, time::Duration};

use diskmoor_api::{ReleaseOutcome, Role, keys};
use diskmoor_types::{CloudError, Code, ErrorKind};
use k8s_openapi::api::core::v1::Taint;
use serde_json::{from_value, json};

use crate::{
    objects::{DriverNode, Kind, NodeScheduling},
    ops::AttachmentAction,
    state::Input,
    testing::{ALL_LAND, World, cluster},
    view::{FreshRead, Node, ReadSet},
};

const HOUR: Duration = Duration::from_secs(3600);

/// A pod writes on node a. With more than one share, b has a replica.
fn writing(shares: u32) -> World {
    let mut world = World::new(shares).with_plugins().direct();
    if shares > 1 {
        world.disk.pvc_options.insert(keys::REPLICAS.into(), "1".into());
        world.disk.pvc_options.insert(keys::REPLICA_NODES.into(), "a,b".into());
    }
    world.bind_pod("a");
    world.settle();
    assert!(world.mount("a"));
    world.settle();
    world
}

fn pod_events(world: &World) -> Vec<String> {
    let events = world.next_plan().events.into_iter().filter(|it| it.kind == Kind::Pod);
    events.map(|it| format!("{} {}", it.name, it.event.message)).collect()
}

#[test]
fn a_pod_gets_its_disk_in_five_writes_and_its_successor_gets_the_replica_with_no_cloud_call() {
    assert_eq!(writing(1).writes, 5);
    let mut world = writing(2);
    assert_eq!((world.role("b"), world.started.len()), (Some(Role::Replica), 2));
    world.remove_pod("a");
    world.bind_pod("b");
    world.settle();
    assert_eq!((world.blocked("a"), world.blocked("b")), (Some("AwaitingPlugin"), Some("DiskBusy")));
    assert_eq!(pod_events(&world), [""; 0]);

    world.unmount("a");
    world.settle();
    assert!(world.mount("b") && !world.record("a").unwrap().is_used_directly());
    assert_eq!((world.role("a"), world.started.len(), world.requests), (Some(Role::Replica), 2, 0));
}

#[test]
fn a_second_pod_waits_and_is_told_for_whom() {
    let mut world = writing(1);
    world.bind_pod("b");
    world.run_for(HOUR);
    assert_eq!(world.blocked("b"), Some("OtherPrimary"));
    let events = pod_events(&world);
    assert!(events.len() == 1 && events[0].starts_with("ns/pod-b Claim data: pod ns/pod-a has it."), "{events:?}");

    world.remove_pod("b");
    world.settle();
    assert!(world.record("b").is_none() && world.role("a") == Some(Role::Primary));
}

#[test]
fn a_force_deleted_pod_frees_nothing_until_its_plugin_has_released_the_disk() {
    for (hangs, user) in
        [(false, ReleaseOutcome::Published), (false, ReleaseOutcome::Held), (true, ReleaseOutcome::Held)]
    {
        let mut world = writing(1);
        (world.plugin("a").hangs, world.plugin("a").user) = (hangs, Some(user));
        world.remove_pod("a");
        world.bind_pod("b");
        world.run_for(HOUR);
        assert_eq!((world.blocked("a"), world.blocked("b")), (Some("HeldOpen"), Some("OtherPrimary")), "{user:?}");
        assert!(pod_events(&world)[0].contains("its last pod has gone. The disk stays attached to node a"));

        (world.plugin("a").hangs, world.plugin("a").user) = (false, None);
        world.settle();
        assert!(world.mount("b") && world.record("a").is_none());
    }
}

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
fn a_node_that_is_down_loses_a_deleted_pods_disk_after_six_minutes_or_once_it_is_out_of_service() {
    // A disk that was mounted before direct mode began is still listed in volumesInUse.
    let down = |is_listed| {
        let mut world = writing(1);
        world.set_in_use("a", is_listed);
        (world.node("a").ready, world.plugin("a").hangs) = (false, true);
        world.run_for(HOUR);
        world.remove_pod("a");
        world.bind_pod("b");
        world.run_for(Duration::from_secs(359));
        assert_eq!(
            (world.blocked("a"), world.role("b")),
            (Some(if is_listed { "Claimed" } else { "StillMounted" }), None)
        );
        world
    };
    let (mut waited, mut listed, mut declared) = (down(false), down(true), down(false));
    listed.run_for(Duration::from_secs(1));
    waited.run_for(Duration::from_secs(1));
    let taints = vec![Taint { key: "node.kubernetes.io/out-of-service".into(), ..Taint::default() }];
    cluster::node(&mut declared.disk.node_infos, "a").scheduling =
        Arc::new(NodeScheduling { taints, ..Default::default() });
    declared.settle();
    for mut world in [waited, listed, declared] {
        assert_eq!((world.role("b"), world.driver_node("a").fenced.len()), (Some(Role::Primary), 1));
    }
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
fn a_released_disk_waits_a_moment_for_a_pod_on_its_own_node_and_for_none_elsewhere() {
    let released = || {
        let mut world = writing(1);
        world.remove_pod("a");
        world.unmount("a");
        world.run_for(Duration::from_secs(2));
        assert_eq!(world.started.len(), 1);
        world
    };
    let (mut returned, mut moved, mut stopped) = (released(), released(), released());
    returned.bind_pod("a");
    assert!(!returned.mount("a"), "a released epoch is not mounted again");
    returned.run_for(HOUR);
    assert!(returned.mount("a") && returned.started.len() == 1);

    moved.bind_pod("b");
    moved.settle();
    assert!(moved.mount("b"));
    stopped.run_for(Duration::from_secs(1));
    assert!(stopped.holders.is_empty());
}

#[test]
fn a_primary_that_was_made_by_hand_is_not_demoted_on_an_edit_alone() {
    let mut world = World::new(2).with_plugins().direct();
    world.request("a", Role::Primary);
    world.settle();
    // A pod that no controller has seen has mounted the disk, and the plugin's report is late.
    world.plugin("a").hangs = true;
    world.edit("a", |record| record.role = Role::Replica);
    world.run_for(HOUR);
    assert_eq!(world.role("a"), Some(Role::Primary));
    world.plugin("a").hangs = false;
    world.settle();
    assert_eq!(world.role("a"), Some(Role::Replica));
}

#[test]
fn a_primary_that_was_made_by_hand_leaves_a_node_that_is_down_once_it_is_deleted() {
    let mut world = World::new(1).with_plugins().direct();
    world.request("a", Role::Primary);
    world.settle();
    (world.node("a").ready, world.plugin("a").hangs) = (false, true);
    world.delete("a");
    world.run_for(Duration::from_secs(360));
    assert!(world.holders.is_empty());
}

#[test]
fn the_mode_changes_in_both_directions_under_a_mount() {
    let mut world = World::new(1).with_plugins().direct();
    world.disk.is_direct = false;
    world.bind_pod("a");
    world.settle();
    assert!(world.record("a").is_none());
    world.publish("a");
    world.settle();
    assert!(world.mount("a"));

    // The kubelet restarts and stops listing the disk, so Kubernetes deletes the VolumeAttachment.
    (world.disk.is_direct, world.plugin("a").hangs) = (true, true);
    world.set_in_use("a", false);
    world.unpublish("a");
    world.run_for(HOUR);
    assert!(world.attachment("a").is_none() && world.blocked("a").is_none());

    world.disk.is_direct = false;
    world.run_for(HOUR);
    assert_eq!(world.blocked("a"), None);
    world.publish("a");
    world.settle();
    assert!(world.attachment("a").unwrap().attached && world.record("a").unwrap().is_used_directly());
    world.set_in_use("a", true);
    world.settle();
    assert!(!world.record("a").unwrap().is_used_directly() && world.started.len() == 1);
}

#[test]
fn a_volume_attachment_that_kubernetes_has_forgotten_goes_with_its_pod() {
    let mut world = writing(1);
    world.publish("a");
    world.run_for(HOUR);
    assert!(world.attachment("a").is_some());
    world.remove_pod("a");
    world.unmount("a");
    world.run_for(HOUR);
    assert!(world.attachment("a").is_none() && world.holders.is_empty());
}

#[test]
fn a_pod_is_told_why_its_node_gets_no_record_and_a_claim_that_is_not_bound_asks_for_nothing() {
    let refusal = |change: fn(&mut World)| {
        let mut world = World::new(1).with_plugins().direct();
        change(&mut world);
        world.bind_pod("a");
        world.settle();
        assert!(world.disk.records.is_empty());
        pod_events(&world).concat()
    };
    assert!(refusal(|world| world.node("a").csi_id = None).contains("does not list driver"));
    assert!(
        refusal(|world| world.pv().source.validation_error = Some("odd".into())).contains("cannot be attached: odd")
    );
    assert_eq!(refusal(|world| world.pv().claim.as_mut().unwrap().uid = Default::default()), "");
    assert_eq!(refusal(|world| world.pv().released = true), "");
}

#[test]
fn a_read_that_left_the_pods_out_lets_no_disk_go() {
    let mut world = writing(1);
    world.remove_pod("a");
    world.unmount("a");
    world.bind_pod("b");
    let mut view = world.view();
    view.round.fresh = FreshRead { nodes: ["a".into(), "b".into()].into(), ..FreshRead::default() };
    let plan = world.plan(&view);
    let Some(ReadSet::Volume(set)) = plan.api_read() else { panic!("{plan:#?}") };
    assert_eq!((&set.pod_namespaces, set.csi_driver.is_some()), (&Some(["ns".into()].into()), true));
    assert!(plan.writes.iter().all(|write| write.then.is_none()));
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

#[test]
fn a_replica_that_never_attached_is_given_up_although_its_node_reports_a_leftover_mount() {
    let mut world = World::new(2).with_plugins().direct();
    world.bind_pod("a");
    world.settle();
    world.disk_report("b").staged_epoch = Some(1);
    world.failure = Some(CloudError::new(ErrorKind::Final, Code::ResourceExhausted, "no slot"));
    world.disk.pvc_options.insert(keys::REPLICA_NODES.into(), "a,b".into());
    world.settle();
    assert!(world.record("b").is_some());
    world.failure = None;
    world.disk.pvc_options.insert(keys::REPLICAS.into(), "0".into());
    let attempts = world.started.iter().filter(|(_, op)| op.node == "b").count();
    world.run_for(HOUR);
    let mut later = world.started.iter().filter(|(_, op)| op.node == "b").skip(attempts);
    assert!(world.record("b").is_none() && later.all(|(_, op)| matches!(op.action, AttachmentAction::Detach { .. })));
}

#[test]
fn a_record_goes_with_its_pod_although_the_mode_changed_before_it_could_note_that_pod() {
    let mut world = World::new(1).with_plugins().direct();
    world.bind_pod("b");
    world.settle();
    world.bind_pod("a");
    while world.record("a").is_none() {
        world.round(u8::MAX);
    }
    // A VolumeAttachment asks for the disk from now on, and is gone before its finalizer is stored.
    world.disk.is_direct = false;
    world.publish("a");
    world.round(u8::MAX);
    assert!(world.record("a").unwrap().state().is_some());
    world.disk.volume_attachments.clear();
    world.remove_pod("a");
    world.run_for(HOUR);
    assert!(world.record("a").is_none());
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
        assert!(world.disk.depends_on_pods(), "{has_successor}");
        assert_eq!(world.record("a").and_then(|_| world.blocked("a")), has_successor.then_some("Claimed"));

        world.remove_pod("a");
        world.send(Input::SuspectDrift("a".into()));
        world.run_for(HOUR);
        assert!(world.holders.is_empty(), "{has_successor}");
    }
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

#[test]
fn a_leftover_volume_attachment_on_a_node_that_has_no_plugin_waits_for_no_release() {
    let mut world = World::new(1);
    world.publish("a");
    world.settle();
    world.set_in_use("a", false);
    world.node("a").csi_id = None;
    let mut world = world.direct();
    world.run_for(HOUR);
    assert!(world.holders.is_empty());
}
