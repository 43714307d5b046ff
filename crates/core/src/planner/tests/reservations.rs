//! Arming, the fence by preempt, and fast detection. The model check and the simulator try their interleavings.

use std::{sync::Arc, time::Duration};

use diskmoor_api::{EventType, Fence, FenceStep, ReservationAction, Role, ScheduledEvent, State, keys};
use diskmoor_types::{
    Uid,
    reservation::{Error, Key},
};

use super::{
    detection::view,
    failover::{node_view, plan, power, reading, writes},
};
use crate::{
    objects::{ClaimRef, Kind},
    reservation::Finding,
    testing::World,
    view::{NodeView, Reachability},
};

/// A pod writes on node a, to a disk with this option and a replica on b.
pub(super) fn armed(failover: &str) -> World {
    let mut world = World::new(3).with_reservations();
    let claim = ClaimRef { namespace: "ns".into(), name: "data".into(), uid: Uid::default() };
    Arc::make_mut(&mut world.disk.pvs[0]).claim = Some(claim);
    arm(world, failover)
}

pub(super) fn arm(mut world: World, failover: &str) -> World {
    world.disk.pvc_options.insert(keys::FAILOVER.into(), failover.into());
    ["a", "b"].into_iter().for_each(|node| world.request(node, Role::Replica));
    world.settle();
    if world.disk.is_direct {
        world.bind_pod("a")
    } else {
        world.publish("a")
    }
    world.settle();
    assert!(world.mount("a"));
    world.settle();
    world
}

/// "armed", or else the reason why not.
fn shown(world: &World) -> Option<&str> {
    let reservation = world.disk.volumes[0].status.as_ref()?.reservation.as_ref()?;
    Some(if reservation.armed { "armed" } else { &reservation.reason })
}

/// Revokes node a, whose plugin is heard no more.
fn revoke(world: &mut World) {
    let fence = Fence {
        since: world.now.into(),
        step: FenceStep::Revoked,
        pods: vec!["pod".into()],
        preemption: None,
        start: None,
    };
    world.edit("a", |record| record.status.fence = Some(fence));
    world.plugin("a").hangs = true;
}

/// Plans node a and then the disk, with the cloud standing still, and gives the fence's step.
fn next_step(world: &mut World) -> Option<FenceStep> {
    let mut writes = plan(&node_view(world, 60, None), &world.config, world.now).writes;
    writes.retain(|write| write.target().0 == Kind::AzAttachment);
    world.apply_stale(writes);
    world.reconcile();
    world.record("a")?.fence_step()
}

#[test]
fn only_a_volume_that_asks_for_failover_is_reserved() {
    let outcomes = ["true", "Fast", "observe", "false"].map(|option| {
        let world = armed(option);
        (shown(&world).map(String::from), world.reservation.status().holder)
    });
    let is_armed = (Some("armed".into()), Some(Key::of_epoch(1)));
    assert_eq!(outcomes, [is_armed.clone(), is_armed, (None, None), (None, None)]);
}

#[test]
fn the_answer_to_an_earlier_release_in_the_same_epoch_does_not_end_a_later_one() {
    let mut world = armed("true");
    let set_failover = |world: &mut World, value: &str| {
        world.disk.pvc_options.insert(keys::FAILOVER.into(), value.into());
        world.settle();
    };
    set_failover(&mut world, "false");
    let earlier = ["a", "b"].map(|node| (node, world.disk_report(node).reservation.clone()));
    set_failover(&mut world, "true");
    assert_eq!(shown(&world), Some("armed"));

    for (node, report) in earlier {
        world.plugin(node).hangs = true;
        world.disk_report(node).reservation = report;
    }
    set_failover(&mut world, "false");
    assert_eq!(shown(&world), Some("Releasing"));
    world.plugin("a").hangs = false;
    world.settle();
    assert_eq!((shown(&world), world.reservation.status().holder), (None, None));
}

#[test]
fn a_replica_that_confirms_fences_the_node_and_the_next_grant_has_a_later_epoch() {
    let mut world = armed("true");
    revoke(&mut world);
    assert_eq!(next_step(&mut world), Some(FenceStep::Preempt));
    assert_eq!((world.record("a").unwrap().effective_role(), world.controller.running.len()), (Some(Role::Primary), 0));
    assert_eq!(next_step(&mut world), Some(FenceStep::Preempted));
    assert_eq!((world.reservation.holder(), world.record("a").unwrap().state()), (Some(&"b"), Some(State::Detaching)));

    world.unpublish("a");
    world.publish("b");
    world.reconcile();
    let request = world.record("b").unwrap().status.reservation.clone().unwrap();
    assert_eq!((request.action, request.epoch), (ReservationAction::Require, 3));
}

#[test]
fn without_a_confirmation_in_two_seconds_the_cloud_fences_and_a_late_one_still_counts() {
    let mut world = armed("true");
    revoke(&mut world);
    world.plugin("b").hangs = true;
    assert_eq!([next_step(&mut world), next_step(&mut world)], [Some(FenceStep::Preempt); 2]);
    world.now += Duration::from_secs(2);
    assert_eq!(next_step(&mut world), Some(FenceStep::Detach));
    world.plugin("b").hangs = false;
    world.reconcile();
    assert_eq!(next_step(&mut world), Some(FenceStep::Preempted));
}

#[test]
fn a_replica_that_finds_the_key_gone_leaves_the_fence_to_the_cloud_at_once() {
    let mut world = armed("true");
    revoke(&mut world);
    let mut writes = plan(&node_view(&world, 60, None), &world.config, world.now).writes;
    writes.retain(|write| write.target().0 == Kind::AzAttachment);
    world.apply_stale(writes);
    world.reservation = Default::default();
    world.reconcile();
    assert_eq!((next_step(&mut world), world.reservation.holder()), (Some(FenceStep::Detach), None));
}

#[test]
fn the_holder_stays_attached_until_the_fenced_vm_has_lost_the_disk() {
    let mut world = armed("true");
    revoke(&mut world);
    world.plugin("b").hangs = true;
    next_step(&mut world);
    world.delete("b");
    world.reconcile();
    assert_eq!((world.record("b").unwrap().state(), world.blocked("b")), (Some(State::Attached), Some("DiskBusy")));
}

#[test]
fn a_primary_whose_plugin_knows_no_reservations_has_a_replica_release_the_disk() {
    let mut world = armed("true");
    world.unmount("a");
    world.unpublish("a");
    (world.driver_node("b").reserves_disks, world.plugin("b").hangs) = (false, true);
    world.publish("b");
    world.settle();
    assert_eq!(
        (world.role("b"), shown(&world), world.reservation.holder()),
        (Some(Role::Primary), Some("OldPlugin"), None)
    );
}

#[test]
fn a_node_whose_plugin_knows_no_reservations_is_not_promoted_before_the_release() {
    let mut world = armed("true");
    world.unmount("a");
    world.unpublish("a");
    (world.driver_node("b").reserves_disks, world.plugin("b").hangs, world.plugin("a").hangs) = (false, true, true);
    world.publish("b");
    world.settle();
    assert_eq!((world.role("b"), world.blocked("b")), (Some(Role::Replica), Some("AwaitingPlugin")));
}

#[test]
fn a_primary_whose_bus_has_no_reservations_has_a_replica_release_the_disk() {
    let mut world = armed("true");
    world.unmount("a");
    world.unpublish("a");
    world.plugin("b").hangs = true;
    world.publish("b");
    world.settle();
    assert_eq!(world.reservation.holder(), Some(&"a"));
    let request = world.record("b").unwrap().status.reservation.clone().unwrap();
    world.disk_report("b").reservation =
        Some(Finding::Error(Error::Unsupported("no such opcode".into())).report(&request));
    world.settle();
    assert_eq!((shown(&world), world.reservation.holder()), (Some("Unsupported"), None));
}

#[test]
fn a_holder_whose_vm_is_off_stays_attached_until_the_preempted_vm_is_detached_or_off_too() {
    let mut world = armed("true");
    revoke(&mut world);
    next_step(&mut world);
    next_step(&mut world);
    let fence =
        Fence { since: world.now.into(), step: FenceStep::VmOff, pods: Vec::new(), preemption: None, start: None };
    world.edit("b", |record| record.status.fence = Some(fence));
    world.reconcile();
    assert_eq!(world.blocked("b"), Some("DiskBusy"));

    world.now += Duration::from_secs(20);
    let off = reading(&world, true, power("a", true));
    let mut writes = plan(&node_view(&world, 60, off), &world.config, world.now).writes;
    writes.retain(|write| write.target().0 == Kind::AzAttachment);
    world.apply_stale(writes);
    assert_eq!(world.record("a").unwrap().fence_step(), Some(FenceStep::VmOff));
}

#[test]
fn a_key_that_a_node_found_under_an_earlier_record_does_not_arm_the_disk() {
    let mut world = armed("true");
    world.plugin("b").hangs = true;
    world.disk_report("b").reservation.iter_mut().for_each(|report| report.action = ReservationAction::Hold);
    world.settle();
    assert_eq!(shown(&world), Some("Arming"));
}

/// Node a has just sent a heartbeat, and has answered neither observer for 3 s.
fn unanswered(world: &mut World) -> NodeView {
    world.disk_report("b").reservation.iter_mut().for_each(|report| report.probes_unanswered = true);
    let mut view = view(3, Reachability::Unanswered(Duration::from_secs(3)), &[("b", "1")]);
    let node_infos = view.objects.disks[0].node_infos.clone();
    view.objects.disks[0] = crate::view::DiskObjects { node_infos, ..world.disk.clone() };
    view.objects.liveness.is_unreachable_alone = true;
    view
}

#[test]
fn probes_alone_fence_a_node_only_for_a_fast_armed_disk_with_both_observers_and_no_freeze() {
    let begins = |failover, change: fn(&mut NodeView)| {
        let mut world = armed(failover);
        let mut view = unanswered(&mut world);
        change(&mut view);
        writes(&plan(&view, &world.config, world.now), Kind::Node)
    };
    assert_eq!([begins("fast", |_| {}), begins("true", |_| {})], [true, false]);
    let obstacles: [fn(&mut NodeView); 5] = [
        |view| view.objects.liveness.is_unreachable_alone = false,
        |view| change_report(view, "b", |report| report.probes_unanswered = false),
        |view| change_report(view, "a", |report| report.key = None),
        |view| view.objects.disks[0].node_infos = Arc::default(),
        |view| {
            let freeze = ScheduledEvent { event_type: EventType::Freeze, not_before: None };
            Arc::make_mut(view.objects.driver_node.as_mut().unwrap()).scheduled_events.push(freeze);
        },
    ];
    assert_eq!(obstacles.map(|obstacle| begins("fast", obstacle)), [false; 5]);
}

fn change_report(view: &mut NodeView, node: &str, change: fn(&mut diskmoor_api::ReservationReport)) {
    let driver_node = view.objects.disks[0].nodes.get_mut(node).unwrap().driver_node.as_mut().unwrap();
    Arc::make_mut(driver_node).disks.values_mut().flat_map(|report| &mut report.reservation).for_each(change);
}

#[test]
fn only_fast_has_the_replica_probe_the_primarys_node() {
    let probe = |failover| armed(failover).record("b").unwrap().status.reservation.clone().unwrap().probe;
    assert_eq!([probe("fast"), probe("true")], [Some("10.0.0.1:9".into()), None]);
}

#[test]
fn a_release_goes_on_although_the_azvolume_is_removed_before_the_plugin_has_answered() {
    let mut world = armed("true");
    world.plugin("a").hangs = true;
    world.disk.pvc_options.insert(keys::FAILOVER.into(), "false".into());
    world.settle();
    world.disk.volumes.clear();
    world.settle();
    world.plugin("a").hangs = false;
    world.settle();
    assert_eq!((shown(&world), world.reservation.status().holder), (None, None));
    assert!(world.disk.records.iter().all(|record| record.status.reservation.is_none()));
}
