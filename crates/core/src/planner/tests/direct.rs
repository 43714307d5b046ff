//! Direct mode: pods ask for the disk, and only a plugin's release or a fence frees it.

use std::{sync::Arc, time::Duration};

use diskmoor_api::{ReleaseOutcome, Role, keys};
use diskmoor_types::{CloudError, Code, ErrorKind};
use k8s_openapi::api::core::v1::Taint;

use crate::{
    objects::{Kind, NodeScheduling},
    ops::AttachmentAction,
    testing::{World, cluster},
    view::{FreshRead, ReadSet},
};

const HOUR: Duration = Duration::from_secs(3600);

/// A pod writes on node a. With more than one share, b has a replica.
pub(super) fn writing(shares: u32) -> World {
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
