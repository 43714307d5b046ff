//! A restore of etcd, after which the records can miss a mount that a node really has.

use std::{sync::Arc, time::Duration};

use diskmoor_api::{AzVolumeAttachmentStatus, DiskReport, ReleaseOutcome::Published, Role::*, State};
use diskmoor_types::{CloudError, Code, ErrorKind};

use super::hand_over::{HOUR, MINUTE, epoch, start_pod, writing};
use crate::{
    objects::{Kind, RecordOrigin},
    testing::{ALL_LAND, World},
    view::DiskObjects,
};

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
fn after_a_restore_the_loss_of_the_other_nodes_report_is_not_taken_for_its_release() {
    for to_a_replica in [true, false] {
        let mut world = restored(to_a_replica);
        world.set_in_use("b", false);
        world.audit();
        world.run_for(MINUTE);
        assert_eq!(world.blocked("a"), Some("Contended"));

        let (report, plugin) = (world.node("b").driver_node.take(), world.plugins.remove("b").unwrap());
        world.reconcile();
        assert_eq!((world.role("a"), world.blocked("a")), (None, Some("Contended")), "{to_a_replica}");

        world.node("b").driver_node = report;
        world.plugins.insert("b".into(), plugin);
        world.unmount("b");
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

/// Fails if node a is a usable Primary after any round, or a minute later.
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
fn a_new_leader_keeps_a_primary_contended_beside_a_mount_on_a_node_that_has_gone_silent() {
    for is_vm_found in [true, false] {
        let mut world = writing();
        mount_without_record(&mut world);
        world.audit();
        world.run_for(MINUTE);
        assert_eq!(world.blocked("a"), Some("Contended"));
        // The cache leaves out a node that is not Ready, unless something names it.
        assert!(world.disk.named_nodes().any(|node| node == "c"));

        world.crash(false);
        (world.node("c").ready, world.node("c").vm) = (false, None);
        world.unknown_names.extend((!is_vm_found).then(|| "c".into()));
        world.reconcile();
        assert_eq!(world.blocked("a"), Some("Contended"), "{is_vm_found}");
    }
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
fn after_a_restore_a_primary_takes_on_the_later_epoch_of_its_own_mount() {
    let mut world = writing();
    world.disk_report("a").staged_epoch = Some(7);
    world.settle();
    assert!(epoch(&world, "a") == 7 && world.mount("a"));
}

#[test]
fn a_restored_record_answers_for_the_running_attach_of_the_duplicate_that_it_displaces() {
    let mut world = World::new(2);
    world.request("a", Replica);
    world.reconcile();
    world.delete("a");
    let mut restored = world.disk.records.remove(0);
    Arc::make_mut(&mut restored).meta.name = "restored".into();
    world.crash(false);

    world.run_for(MINUTE);
    world.request("a", Replica);
    world.reconcile();
    world.delete("a");
    world.disk.records.push(restored);
    world.reconcile();
    assert_eq!((world.disk.records.len(), world.controller.running.len()), (1, 1));
    assert_eq!((world.record("a").unwrap().meta.name.as_str(), world.blocked("a")), ("restored", Some("DiskBusy")));

    world.run_for(MINUTE);
    assert!(world.holders.is_empty() && world.disk.records.is_empty(), "{:#?}", world.disk);
}

#[test]
fn after_a_restore_a_grant_of_a_generation_that_its_record_no_longer_has_ends_once_that_record_has_been_read() {
    let mut world = World::new(3).with_plugins();
    world.request("a", Replica);
    world.request("b", Replica);
    world.settle();
    let records = world.disk.records.clone();
    start_pod(&mut world, "a");
    world.unpublish("a");
    world.disk.volume_attachments.clear();
    world.disk.records = records;
    let unread = world.next_plan();
    assert!(unread.writes.iter().all(|write| write.target().0 != Kind::AzVolume), "{unread:#?}");

    world.publish("b");
    world.run_for(MINUTE);
    // The AzVolume has no grant, so only the mount on node a keeps b out.
    assert_eq!((world.disk.writers().count(), world.blocked("b")), (0, Some("Contended")));
    world.unmount("a");
    world.run_for(MINUTE);
    assert!(world.mount("b"), "{:#?}", world.disk);
}
