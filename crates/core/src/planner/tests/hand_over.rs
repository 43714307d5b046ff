//! What a hand-over rests on: the plugin's confirmation, its epochs, and the other signs of use.

use std::{sync::Arc, time::Duration};

use diskmoor_api::{AzVolumeAttachmentStatus, DiskReport, ReleaseOutcome::*, Role::*, State, keys};
use diskmoor_types::{CloudError, Code, ErrorKind, VmId};

use crate::{
    objects::{RecordOrigin, VolumeSource},
    state::Input,
    testing::{ALL_LAND, HANDLE, World},
    view::{DiskObjects, Node},
};

const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(3600);

/// A pod writes on node a, which was a replica before. Node b is a replica.
fn writing() -> World {
    let mut world = World::new(3).with_plugins();
    world.request("a", Replica);
    world.request("b", Replica);
    world.settle();
    start_pod(&mut world, "a");
    world.started.clear();
    world
}

fn start_pod(world: &mut World, node: &str) {
    world.publish(node);
    world.mount(node);
    world.settle();
    assert!(world.mount(node), "{:#?}", world.disk);
}

fn epoch(world: &World, node: &str) -> i64 {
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

/// The pod has moved from a to b and writes there, and etcd says what it said before that.
fn restored(to_a_replica: bool) -> World {
    let mut world = writing();
    if !to_a_replica {
        world.delete("b");
        world.settle();
    }
    let before = world.disk.clone();
    world.unmount("a");
    world.unpublish("a");
    start_pod(&mut world, "b");
    world.disk = DiskObjects { nodes: world.disk.nodes.clone(), ..before };
    world.started.clear();
    world
}

#[test]
fn after_a_restore_nobody_mounts_until_the_node_that_has_the_mount_lets_go() {
    for (to_a_replica, reports_disks) in [(true, true), (true, false), (false, true), (false, false)] {
        let mut world = restored(to_a_replica);
        if !reports_disks {
            let report = world.driver_node("b");
            (report.reports_disks, report.disks) = (false, Default::default());
        }
        world.audit();
        world.run_for(HOUR);
        assert_eq!((world.role("a"), world.blocked("a")), (None, Some("Contended")), "{:#?}", world.disk);
        assert!(world.started.is_empty() && !world.mount("a"));

        world.unmount("b");
        world.audit();
        world.run_for(MINUTE);
        world.mount("a");
        world.run_for(MINUTE);
        assert!(world.mount("a"), "{:#?}", world.disk);
    }
}

#[test]
fn after_a_restore_the_old_primary_gets_no_epoch_even_before_the_other_node_has_reported() {
    let mut world = restored(true);
    world.set_in_use("b", false);
    let staged = world.disk_report("b").staged_epoch.take();
    world.plugin("b").hangs = true;
    world.mount("a");
    world.run_for(Duration::from_secs(2));
    assert!(!world.mount("a"));
    (world.disk_report("b").staged_epoch, world.plugin("b").hangs) = (staged, false);
    world.run_for(HOUR);
    assert!(!world.mount("a"));
}

#[test]
fn after_a_restore_a_replica_whose_plugin_stays_silent_is_detached_before_the_old_primary_gets_an_epoch() {
    let mut world = restored(true);
    world.edit("b", |record| record.origin = RecordOrigin::Replica);
    world.set_in_use("b", false);
    *world.disk_report("b") = DiskReport { released_epoch: Some(epoch(&world, "a")), ..DiskReport::default() };
    world.plugin("b").hangs = true;
    assert!(!world.mount("a"));
    world.run_for(MINUTE);
    // The world fails the test if both can write.
    assert!(world.mount("a"));
}

#[test]
fn after_a_restore_a_node_that_shows_a_use_keeps_the_old_primary_out_whatever_its_record_and_the_cloud_say() {
    for (is_attaching, is_readable) in [(false, false), (true, false), (true, true)] {
        let mut world = restored(is_attaching);
        if is_attaching {
            let vm = world.record("b").unwrap().status.vm.clone();
            world.edit("b", |record| {
                record.status = AzVolumeAttachmentStatus::default();
                record.status.transition(State::Attaching).unwrap();
                record.status.vm = vm;
            });
            world.busy.insert("b".into());
        }
        world.read_failure = (!is_readable).then(|| CloudError::new(ErrorKind::Retryable, Code::Unavailable, "no"));
        world.mount("a");
        world.run_for(MINUTE);
        assert!(!world.mount("a") && epoch(&world, "a") == 1, "{is_attaching} {is_readable}");
    }
}

/// Node c has the disk mounted in epoch 5, and no record says so.
fn mount_without_record(world: &mut World) {
    world.holders.insert("c".into());
    world.disk_report("c").staged_epoch = Some(5);
    (world.plugin("c").can_write, world.plugin("c").user) = (true, Some(Published));
}

/// Runs for a minute, and fails if node a may mount after any round.
fn assert_a_stays_out(world: &mut World) {
    for _ in 0..20 {
        while world.round(ALL_LAND) {
            assert_ne!(world.role("a"), Some(Primary), "{:#?}", world.disk);
        }
        world.run_attachment_ops();
    }
    world.run_for(MINUTE);
    assert_ne!(world.role("a"), Some(Primary), "{:#?}", world.disk);
}

#[test]
fn after_a_restore_an_earlier_grant_makes_no_usable_primary_beside_a_later_mount() {
    for (is_replica, has_node) in [(false, true), (true, true), (false, false), (true, false)] {
        let mut world = World::new(3).with_plugins();
        if is_replica {
            world.request("a", Replica);
            world.settle();
        }
        world.publish("a");
        while world.disk.writers().next().is_none() || !world.record("a").unwrap().has_begun() {
            assert!(world.round(ALL_LAND));
        }
        mount_without_record(&mut world);
        if !has_node {
            world.delete_node("c");
        }
        assert_a_stays_out(&mut world);
        assert_eq!(world.blocked("a"), Some("Contended"));

        world.holders.remove("c");
        world.plugin("c").can_write = false;
        world.run_for(HOUR);
        assert!(world.mount("a"), "{:#?}", world.disk);
    }
}

#[test]
fn an_attachment_that_is_adopted_beside_another_nodes_mount_is_never_usable() {
    let mut world = World::new(3).with_plugins();
    world.publish("a");
    world.settle();
    world.disk.records.clear();
    mount_without_record(&mut world);
    assert_a_stays_out(&mut world);
    assert_eq!(world.blocked("a"), Some("Contended"));
}

#[test]
fn after_a_restore_no_replica_is_promoted_beside_a_mount_whose_node_has_been_deleted() {
    let mut world = World::new(3).with_plugins();
    world.request("a", Replica);
    world.settle();
    mount_without_record(&mut world);
    world.delete_node("c");
    world.publish("a");
    assert_a_stays_out(&mut world);
    assert!(world.disk.writers().next().is_none());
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
fn after_a_restore_a_primary_takes_on_the_later_epoch_of_its_own_mount() {
    let mut world = writing();
    world.disk_report("a").staged_epoch = Some(7);
    world.settle();
    assert!(epoch(&world, "a") == 7 && world.mount("a"));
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

fn publish_inline(world: &mut World, node: &str) {
    world.publish(node);
    let attachment = Arc::make_mut(world.disk.volume_attachments.last_mut().unwrap());
    (attachment.pv, attachment.inline) =
        (None, Some(VolumeSource { handle: HANDLE.into(), ..VolumeSource::default() }));
}

#[test]
fn a_new_inline_volume_is_refused_and_changes_nothing_for_the_disks_owner() {
    let mut world = writing();
    let before = world.writes;
    publish_inline(&mut world, "b");
    world.run_for(HOUR);
    assert!(world.attachment("b").unwrap().attach_error.as_ref().unwrap().contains("--allow-inline-volumes"));
    assert_eq!(world.writes, before + 1);
    world.unmount("a");
    world.unpublish("a");
    world.settle();
    assert_eq!(world.role("b"), Some(Replica));
}

#[test]
fn an_inline_volume_never_makes_a_disk_ours_even_where_they_are_allowed() {
    for node in ["a", "b"] {
        let mut world = World::new(1);
        world.disk.pvs.clear();
        world.config.allow_inline_volumes = true;
        world.holders.insert("a".into());
        publish_inline(&mut world, node);
        world.audit();
        world.run_for(HOUR);
        assert_eq!(world.blocked(node), Some("HeldByNode"));
        world.unpublish(node);
        for _ in 0..20 {
            world.audit();
            world.run_for(MINUTE);
        }
        assert!(
            world.holders.contains("a") && world.disk.records.is_empty() && world.disk.volume_attachments.is_empty()
        );
    }
}

#[test]
fn an_inline_volume_that_is_attached_keeps_working_when_they_are_no_longer_allowed() {
    let mut world = World::new(1);
    world.disk.pvs.clear();
    world.config.allow_inline_volumes = true;
    publish_inline(&mut world, "a");
    world.settle();
    world.config.allow_inline_volumes = false;
    assert_eq!(world.next_plan().writes, []);
    world.holders.clear();
    world.audit();
    world.settle();
    assert!(world.attachment("a").unwrap().attached && world.holders.contains("a"));
    world.unpublish("a");
    world.settle();
    assert!(world.holders.is_empty());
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
