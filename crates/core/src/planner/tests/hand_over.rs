//! What a hand-over rests on: the plugin's confirmation, its epochs, and the other signs of use.

use std::{sync::Arc, time::Duration};

use diskmoor_api::{ReleaseOutcome::*, Role::*, keys};
use diskmoor_types::{CloudError, Code, ErrorKind, VmId};

use crate::{
    objects::RecordOrigin,
    testing::{ALL_LAND, World},
    view::{ReadExtent, ReadSet},
};

pub(super) const MINUTE: Duration = Duration::from_secs(60);
pub(super) const HOUR: Duration = Duration::from_secs(3600);

/// A pod writes on node a, which was a replica before. Node b is a replica.
pub(super) fn writing() -> World {
    let mut world = World::new(3).with_plugins();
    world.request("a", Replica);
    world.request("b", Replica);
    world.settle();
    start_pod(&mut world, "a");
    world.started.clear();
    world
}

pub(super) fn start_pod(world: &mut World, node: &str) {
    world.publish(node);
    world.mount(node);
    world.settle();
    assert!(world.mount(node), "{:#?}", world.disk);
}

pub(super) fn epoch(world: &World, node: &str) -> i64 {
    world.record(node).unwrap().epoch()
}

fn reserved_luns(world: &World, node: &str) -> Vec<Option<u8>> {
    world.disk.driver_node_of(node).iter().flat_map(|report| &report.fenced).map(|entry| entry.lun).collect()
}

#[test]
fn the_confirmation_that_an_unstage_gives_moves_the_disk_with_no_request_and_no_cloud_call_even_after_a_crash() {
    let mut world = writing();
    world.unmount("a");
    world.crash(false);
    world.unpublish("a");
    world.publish("b");
    world.settle();
    assert_eq!((world.role("a"), world.role("b"), epoch(&world, "b")), (Some(Replica), Some(Primary), 2));
    assert!(world.started.is_empty() && world.driver_node("a").requests.is_empty());
}

#[test]
fn a_mount_that_the_kubelet_forgot_is_removed_on_request_before_the_demotion() {
    let mut world = writing();
    world.forget_mount("a", None);
    world.unpublish("a");
    start_pod(&mut world, "b");
    assert_eq!((world.role("a"), world.started.len()), (Some(Replica), 0));
}

#[test]
fn without_the_confirmation_in_five_seconds_the_disk_is_really_detached_and_its_lun_reserved() {
    for (hangs, user) in [(true, None), (false, Some(Held))] {
        let mut world = writing();
        world.plugin("a").hangs = hangs;
        world.forget_mount("a", user);
        world.unpublish("a");
        world.publish("b");
        world.run_for(Duration::from_secs(4));
        assert_eq!((world.blocked("a"), world.role("b")), (Some("AwaitingPlugin"), Some(Replica)));
        world.run_for(Duration::from_secs(1));
        assert!(!world.holders.contains("a") && world.mount("b"));
        assert_eq!(reserved_luns(&world, "a"), [Some(0)]);
    }
}

#[test]
fn a_mount_that_is_reported_only_after_its_detach_has_begun_has_its_lun_reserved() {
    let mut world = writing();
    world.unmount("a");
    world.driver_node("a").disks.clear();
    world.node("a").ready = false;
    world.unpublish("a");
    world.reconcile();
    assert!(world.record("a").unwrap().detach_has_begun() && reserved_luns(&world, "a").is_empty());
    world.run_attachment_ops();
    world.disk_report("a").staged_epoch = Some(1);
    // The first write, that of the AzDriverNode, is lost.
    world.round(ALL_LAND - 1);
    world.settle();
    assert_eq!((world.holders.contains("a"), reserved_luns(&world, "a")), (false, vec![Some(0)]));
}

#[test]
fn a_node_is_read_again_if_its_volume_attachment_is_deleted_after_it_was_found_not_ready() {
    let mut world = writing();
    world.node("a").ready = false;
    let fresh = ReadSet::of_disk(&world.view(), &world.config, ReadExtent::Known).covers();
    world.unpublish("a");
    world.driver_node("a").disks.clear();
    let mut view = world.view();
    view.round.fresh = fresh;
    let plan = world.plan(&view);
    assert!(plan.api_read().is_some() && plan.writes.is_empty(), "{plan:#?}");
}

#[test]
fn a_plugin_that_confirms_nothing_gets_a_real_detach_at_once() {
    let mut world = writing();
    world.unmount("a");
    let report = world.driver_node("a");
    (report.reports_disks, report.disks) = (false, Default::default());
    world.unpublish("a");
    start_pod(&mut world, "b");
    assert!(!world.holders.contains("a") && reserved_luns(&world, "a").is_empty());
}

#[test]
fn a_confirmation_for_an_earlier_epoch_or_from_another_vm_demotes_nothing() {
    let faults: [fn(&mut World); 2] = [
        |world| world.disk_report("a").released_epoch = Some(0),
        |world| world.node("a").vm = Some(VmId::new("/vms/c")),
    ];
    for fault in faults {
        let mut world = writing();
        world.unmount("a");
        world.plugin("a").hangs = true;
        fault(&mut world);
        world.unpublish("a");
        world.run_for(MINUTE);
        assert_eq!((world.role("a"), world.started.len()), (None, 1));
    }
}

#[test]
fn a_disk_stays_while_the_plugin_says_that_a_pod_has_it() {
    let mut world = writing();
    world.forget_mount("a", Some(Published));
    world.unpublish("a");
    world.publish("b");
    world.run_for(HOUR);
    assert_eq!((world.blocked("a"), world.role("b"), world.started.len()), (Some("HeldOpen"), Some(Replica), 0));
    world.plugin("a").user = None;
    world.settle();
    assert!(world.mount("b"));
}

#[test]
fn an_operators_edit_does_not_demote_a_primary_whose_plugin_reports_a_mount() {
    let mut world = World::new(2).with_plugins();
    world.request("a", Primary);
    world.settle();
    world.disk_report("a").staged_epoch = Some(1);
    world.plugin("a").user = Some(Published);
    world.edit("a", |record| record.role = Replica);
    world.run_for(MINUTE);
    assert_eq!(world.role("a"), Some(Primary));
}

#[test]
fn a_pod_that_restarts_on_its_node_gets_a_later_epoch() {
    let mut world = writing();
    world.unmount("a");
    assert!(!world.mount("a"));
    world.settle();
    assert!(world.mount("a") && epoch(&world, "a") == 2 && world.started.is_empty());
}

#[test]
fn epochs_rise_past_those_that_nodes_remember_but_not_past_an_absurd_one() {
    let mut world = writing();
    world.unmount("a");
    world.disk_report("a").released_epoch = Some(40);
    world.disk_report("b").released_epoch = Some(i64::MAX);
    world.mount("a");
    world.settle();
    assert_eq!(epoch(&world, "a"), 41);
}

#[test]
fn epochs_rise_past_the_report_of_a_node_whose_node_is_gone() {
    let mut world = writing();
    world.disk_report("c").staged_epoch = Some(40);
    world.delete_node("c");
    world.unmount("a");
    world.mount("a");
    world.settle();
    assert_eq!(epoch(&world, "a"), 41);
}

#[test]
fn a_pod_restarts_on_its_node_while_the_cloud_cannot_be_read() {
    let mut world = writing();
    world.read_failure = Some(CloudError::new(ErrorKind::Retryable, Code::Unavailable, "no"));
    world.unmount("a");
    world.mount("a");
    world.settle();
    assert!(world.mount("a"));
}

#[test]
fn a_refusal_holds_while_the_plugin_restarts_and_an_error_or_a_reader_gets_a_real_detach() {
    for (user, stays) in [(Published, true), (Unconfirmed, false)] {
        let mut world = writing();
        world.forget_mount("a", Some(user));
        world.unpublish("a");
        world.settle();
        (world.plugin("a").hangs, world.node("a").csi_id) = (true, None);
        world.run_for(MINUTE);
        assert_eq!(world.plugin("a").can_write, stays, "{user:?}");
    }
}

#[test]
fn a_pod_that_only_waits_on_a_replica_does_not_disturb_the_primary() {
    let mut world = writing();
    world.mount("b");
    while world.round(ALL_LAND) {
        assert_eq!(world.role("a"), Some(Primary));
    }
    world.run_for(HOUR);
    assert_eq!(world.role("a"), Some(Primary));
    world.unmount("a");
    world.unpublish("a");
    start_pod(&mut world, "b");
}

#[test]
fn a_replica_that_shows_a_use_on_a_node_that_is_down_is_detached_before_another_writes() {
    let mut world = writing();
    world.unmount("a");
    world.unpublish("a");
    world.edit("b", |record| record.origin = RecordOrigin::Replica);
    world.disk.pvc_options.insert(keys::REPLICAS.into(), "2".into());
    world.disk.node_infos = Arc::new(["a", "b", "c"].map(|node| (node.into(), Arc::default())).into());
    world.set_in_use("b", true);
    world.node("b").ready = false;
    start_pod(&mut world, "c");
    assert!(!world.holders.contains("b") && reserved_luns(&world, "b") == [Some(0)]);
}

#[test]
fn every_detach_that_overrides_a_use_is_listed_first() {
    let overrides: [fn(&mut World); 2] = [
        |world| world.edit("a", |record| record.force_detach = true),
        |world| {
            world.node("a").ready = false;
            world.unpublish("a");
        },
    ];
    for (has_plugin, cause) in [true, false].into_iter().flat_map(|has| overrides.map(|cause| (has, cause))) {
        let mut world = writing();
        if !has_plugin {
            world.plugins.clear();
            world.node("a").driver_node = None;
        }
        cause(&mut world);
        while world.controller.running.is_empty() {
            assert!(world.round(ALL_LAND));
        }
        assert_eq!(reserved_luns(&world, "a"), [Some(0)]);
    }
}

#[test]
fn a_dangling_disk_stays_while_its_plugin_restarts() {
    let mut world = World::new(1).with_plugins();
    let registration = world.node("a").csi_id.take();
    (world.plugin("a").hangs, world.plugin("a").user) = (true, Some(Held));
    world.holders.insert("a".into());
    world.audit();
    world.publish("b");
    world.run_for(HOUR);
    assert_eq!((world.blocked("b"), world.started.len()), (Some("HeldOpen"), 0));

    world.node("a").csi_id = registration;
    (world.plugin("a").hangs, world.plugin("a").user) = (false, None);
    world.run_for(MINUTE);
    assert_eq!(world.role("b"), Some(Primary));
}

#[test]
fn a_plugin_that_is_not_registered_is_asked_before_its_mount_is_detached() {
    let mut world = writing();
    world.node("a").csi_id = None;
    world.forget_mount("a", Some(Published));
    world.unpublish("a");
    world.run_for(MINUTE);
    assert_eq!((world.blocked("a"), world.started.len()), (Some("HeldOpen"), 0));
}

#[test]
fn a_detach_without_the_plugins_release_rests_on_a_fresh_read_of_its_report_and_of_the_pods() {
    for (hangs, user) in [(true, None), (false, Some(Unconfirmed))] {
        let mut world = writing();
        world.plugin("a").hangs = hangs;
        world.forget_mount("a", user);
        world.disk_report("a").staged_epoch = None;
        world.unpublish("a");
        while world.driver_node("a").requests.is_empty() {
            world.round(ALL_LAND);
        }
        world.now += Duration::from_secs(6);
        let Some(ReadSet::Volume(set)) = world.next_plan().api_read().cloned() else { panic!("{:#?}", world.disk) };
        assert_eq!(Vec::from_iter(set.driver_nodes), ["a"], "{user:?}");
        assert!(set.pod_namespaces.is_some(), "{user:?}");
    }
}

#[test]
fn a_dangling_disk_stays_while_the_plugin_finds_it_open_or_does_not_answer() {
    for (hangs, user) in [(false, Some(Held)), (true, None)] {
        let mut world = World::new(1).with_plugins();
        (world.plugin("a").hangs, world.plugin("a").user) = (hangs, user);
        world.holders.insert("a".into());
        world.audit();
        world.publish("b");
        world.run_for(HOUR);
        assert_eq!((world.blocked("b"), world.started.len()), (Some("HeldOpen"), 0));
        assert_eq!(world.driver_node("a").requests[0].publish_context[keys::LUN], "0");
        assert!(world.next_plan().events.iter().any(|recurring| recurring.event.reason == "HeldOpen"));

        // A node that is down cannot be asked.
        if hangs {
            world.node("a").ready = false
        } else {
            world.plugin("a").user = None
        }
        world.run_for(MINUTE);
        assert_eq!(world.role("b"), Some(Primary));
    }
}

#[test]
fn a_read_only_volume_is_marked_so_for_its_node_before_it_is_attached() {
    let mut world = World::new(1);
    Arc::make_mut(&mut world.disk.pvs[0]).source.capability.read_only = true;
    world.publish("a");
    while !world.attachment("a").unwrap().attached {
        assert!(world.round(ALL_LAND) || !world.controller.running.is_empty());
        world.run_attachment_ops();
    }
    assert!(world.record("a").unwrap().status.read_only);
}
