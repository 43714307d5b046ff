//! Attaches and detaches that take minutes or hours, or an exact interleaving.

use std::{sync::Arc, time::Duration};

use diskmoor_api::{Content, Role::*, State, keys};
use diskmoor_types::{CloudError, Code, ErrorKind, Priority};

use crate::{
    names,
    objects::{AzAttachment, DriverNode, Kind, RecordOrigin, Registration},
    ops::AttachmentAction,
    state::Input,
    testing::{ALL_LAND, TIMEOUT, World},
    view::{DiskView, FreshRead, NodeInfo, Pending, Round},
};

const HOUR: Duration = Duration::from_secs(3600);

fn published(max_shares: u32) -> World {
    let mut world = World::new(max_shares);
    world.publish("a");
    world.settle();
    assert!(world.attachment("a").unwrap().attached);
    world
}

fn gaps(world: &World) -> Vec<f64> {
    world.started.windows(2).map(|pair| pair[1].0.duration_since(pair[0].0).as_secs_f64()).collect()
}

#[test]
fn a_first_attach_takes_eight_writes_and_one_read_of_the_cloud() {
    let world = published(1);
    assert_eq!((world.writes, world.observations), (8, 1));
}

#[test]
fn retries_slow_down_to_five_minutes_and_then_yield_to_other_work() {
    let mut world = World::new(1);
    world.failure = Some(CloudError::new(ErrorKind::Final, Code::InvalidArgument, "no"));
    world.publish("a");
    world.run_for(HOUR);
    for (nth, gap) in gaps(&world).into_iter().enumerate() {
        let full = 2_f64.powi(nth as i32).min(300.0);
        assert!(gap > full * 0.74 && gap <= full, "retry {nth} came after {gap} s");
    }
    assert!(world.started.len() > 15);
    assert_eq!([world.started[0].1.priority, world.started[2].1.priority], [Priority::Primary, Priority::Background]);
}

#[test]
fn a_retry_waits_as_long_as_the_cloud_asked() {
    let mut world = World::new(1);
    let throttled = ErrorKind::Throttled { retry_after: Duration::from_secs(1200) };
    world.failure = Some(CloudError::new(throttled, Code::ResourceExhausted, "later"));
    world.publish("a");
    world.run_for(HOUR / 2);
    assert_eq!(gaps(&world), [1200.0]);
}

#[test]
fn time_alone_never_takes_a_mounted_disk_from_a_ready_node() {
    let mut world = published(1);
    world.set_in_use("a", true);
    world.unpublish("a");
    world.publish("b");
    world.run_for(24 * HOUR);
    assert_eq!(
        (world.blocked("a"), world.blocked("b"), world.started.len()),
        (Some("Claimed"), Some("OtherPrimary"), 1)
    );
    world.set_in_use("a", false);
    world.settle();
    assert_eq!(world.role("b"), Some(Primary));
}

#[test]
fn a_deleted_volume_attachment_gets_a_detach_error_only_if_no_pod_waits_behind_it() {
    for is_awaited in [true, false] {
        let mut world = published(1);
        world.awaited_on.extend(is_awaited.then(|| "a".into()));
        world.set_in_use("a", true);
        world.unpublish("a");
        let mut has_had_error = false;
        while world.round(ALL_LAND) {
            has_had_error |= world.attachment("a").is_some_and(|it| it.detach_error.is_some());
        }
        assert_eq!((has_had_error, world.attachment("a").is_none()), (!is_awaited, is_awaited));
        assert_eq!((world.role("a"), world.started.len()), (Some(Primary), 1));
    }
}

#[test]
fn a_wait_that_has_ended_before_it_was_reported_gives_no_detach_error() {
    let mut world = published(1);
    world.set_in_use("a", true);
    world.unpublish("a");
    while world.blocked("a").is_none() {
        assert!(world.round(ALL_LAND));
    }
    world.set_in_use("a", false);
    while world.round(ALL_LAND) {
        assert_eq!(world.attachment("a").unwrap().detach_error, None);
    }
    assert_eq!(world.record("a").unwrap().state(), Some(State::Detaching));
}

#[test]
fn only_failures_that_force_could_cure_lead_to_force() {
    let cases = [
        (ErrorKind::Uncertain, Code::Internal, Some(3)),
        (ErrorKind::Uncertain, Code::DeadlineExceeded, Some(1)),
        (ErrorKind::Final, Code::PermissionDenied, None),
        (ErrorKind::VmGone, Code::Unavailable, None),
        (ErrorKind::Retryable, Code::Aborted, None),
        (ErrorKind::Throttled { retry_after: Duration::from_secs(5) }, Code::ResourceExhausted, None),
    ];
    for (kind, code, plain_tries) in cases {
        let mut world = published(1);
        world.started.clear();
        world.failure = Some(CloudError::new(kind, code, "no"));
        world.unpublish("a");
        world.run_for(HOUR);
        let forced = world.started.iter().position(|(_, op)| op.action == AttachmentAction::Detach { force: true });
        assert_eq!(forced, plain_tries, "{kind:?} {code:?}");
    }
}

#[test]
fn nothing_is_let_go_on_the_cache_alone() {
    let mut detaching = published(1);
    detaching.unpublish("a");
    let mut demoting = World::new(2);
    demoting.request("a", Primary);
    demoting.settle();
    demoting.edit("a", |record| (record.role, record.labelled) = (Replica, Some(Replica)));
    for world in [detaching, demoting] {
        let plan = world.next_plan();
        assert!(plan.writes.is_empty() && plan.api_read().is_some(), "{plan:#?}");
    }
}

#[test]
fn a_promotion_that_lands_after_its_volume_attachment_has_gone_is_undone_but_an_operators_is_not() {
    let mut world = World::new(2);
    world.request("a", Replica);
    world.settle();
    world.publish("a");
    let promotion = loop {
        let mut writes = world.next_plan().writes.into_iter();
        match writes.find(|write| write.target().0 == Kind::AzAttachment) {
            Some(write) => break write,
            None => assert!(world.round(ALL_LAND)),
        }
    };
    world.unpublish("a");
    world.settle();
    world.apply_stale([promotion]);
    assert_eq!((world.record("a").unwrap().role, world.attachment("a")), (Primary, None));

    // Where the controller keeps replicas too, it does not take this one for its own.
    let mut warm = world.disk.clone();
    warm.pvc_options.insert(keys::REPLICAS.into(), "1".into());
    let status = Arc::make_mut(&mut warm.volumes[0]).status.as_mut().unwrap();
    status.replicas.get_or_insert_default().max_shares = Some(2);
    let writes = format!("{:?}", world.plan_from(warm).writes);
    assert!(writes.contains("role: Some(Replica)") && !writes.contains(names::REPLICA_REQUESTER), "{writes}");
    world.settle();
    assert_eq!(world.role("a"), Some(Replica));

    world.edit("a", |record| record.role = Primary);
    world.settle();
    assert_eq!(world.role("a"), Some(Primary));
}

#[test]
fn a_grant_that_one_controller_takes_back_is_useless_to_another() {
    let mut world = World::new(3);
    world.request("a", Replica);
    world.request("b", Replica);
    world.settle();
    world.edit("a", |record| (record.role, record.labelled) = (Primary, Some(Primary)));
    world.round(ALL_LAND);
    let granted = world.disk.volumes.clone();
    world.edit("a", |record| (record.role, record.labelled) = (Replica, Some(Replica)));
    world.edit("b", |record| record.role = Primary);
    world.settle();
    world.edit("a", |record| (record.role, record.labelled) = (Primary, Some(Primary)));

    // It has the old grant, and the latest version of that record only.
    let records = world.disk.records.iter().filter(|record| record.node == "a").cloned().collect();
    let mut stale = world.disk.clone();
    (stale.volumes, stale.records) = (granted, records);
    world.apply_stale(world.plan_from(stale).writes);
    assert_eq!((world.role("a"), world.role("b")), (Some(Replica), Some(Primary)));
}

#[test]
fn recovery_waits_for_a_running_update_until_the_deadline_and_polls_ever_more_slowly() {
    let mut world = published(1);
    world.unpublish("a");
    world.reconcile();
    world.crash(false);
    world.busy.insert("a".into());
    world.observations = 0;
    world.run_for(TIMEOUT - Duration::from_secs(1));
    assert_eq!((world.record("a").unwrap().state(), world.blocked("a")), (Some(State::Detaching), Some("VmBusy")));
    assert!(world.observations < 20, "{}", world.observations);
    world.run_for(TIMEOUT);
    assert_eq!(world.started.last().unwrap().1.action, AttachmentAction::Detach { force: true });
}

#[test]
fn a_replica_does_not_take_the_share_that_a_waiting_primary_needs() {
    let mut world = World::new(2);
    world.request("a", Replica);
    world.settle();
    world.failure = Some(CloudError::new(ErrorKind::Uncertain, Code::Internal, "no"));
    world.publish("b");
    world.settle();
    world.failure = None;
    world.request("c", Replica);
    world.run_for(HOUR);
    assert_eq!((world.role("b"), world.blocked("c")), (Some(Primary), Some("NoFreeShare")));
}

#[test]
fn an_azvolume_that_we_made_goes_ten_minutes_after_its_last_use() {
    let mut world = published(1);
    world.unpublish("a");
    world.run_for(HOUR);
    world.disk.pvs.clear();
    world.run_for(Duration::from_secs(590));
    assert_eq!(world.disk.volumes.len(), 1);
    world.run_for(Duration::from_secs(20));
    assert!(world.disk.volumes.is_empty());

    // From then on the disk is not ours, whatever is done with it.
    world.holders.insert("a".into());
    world.audit();
    world.run_for(HOUR);
    assert!(world.holders.contains("a"));
}

#[test]
fn a_copy_of_a_record_from_before_a_volume_attachment_never_marks_it_attached() {
    let mut world = published(2);
    let mut before = world.disk.clone();
    world.unpublish("a");
    world.publish("b");
    world.settle();
    world.publish("a");
    world.settle();

    before.volume_attachments =
        world.disk.volume_attachments.iter().filter(|attachment| attachment.node == "a").cloned().collect();
    world.apply_stale(world.plan_from(before).writes);
    assert!(!world.attachment("a").unwrap().attached);
}

#[test]
fn no_node_becomes_primary_while_a_dangling_attachment_fails_to_leave() {
    let mut world = World::new(2);
    world.request("b", Replica);
    world.settle();
    world.holders.insert("a".into());
    world.failure = Some(CloudError::new(ErrorKind::Final, Code::PermissionDenied, "no"));
    world.audit();
    world.settle();
    world.publish("b");
    world.run_for(HOUR);
    assert_eq!((world.role("b"), world.blocked("b")), (Some(Replica), Some("HeldByNode")));
    world.failure = None;
    world.run_for(HOUR);
    assert_eq!((world.role("b"), world.holders.len()), (Some(Primary), 1));
}

#[test]
fn a_replica_that_has_lost_its_disk_is_not_promoted_because_its_vm_is_busy() {
    let mut world = World::new(2);
    world.request("a", Replica);
    world.settle();
    world.holders.clear();
    world.busy.insert("a".into());
    world.audit();
    world.publish("a");
    world.reconcile();
    assert!(world.role("a").is_none() && !world.attachment("a").unwrap().attached);
}

#[test]
fn a_grant_made_while_a_demotion_waits_ends_with_that_demotion() {
    let mut world = World::new(2);
    world.request("a", Primary);
    world.settle();
    world.set_in_use("a", true);
    world.edit("a", |record| record.role = Replica);
    world.disk.volumes.clear();
    world.request("b", Primary);
    world.settle();
    world.set_in_use("a", false);
    world.settle();
    assert_eq!((world.role("a"), world.role("b")), (Some(Replica), Some(Primary)));
}

#[test]
fn a_record_that_asks_for_nothing_does_not_shelter_a_dangling_attachment() {
    let mut world = World::new(1);
    world.holders.insert("a".into());
    world.request("a", Primary);
    world.edit("a", |record| record.attach_requested = false);
    world.publish("b");
    world.settle();
    assert_eq!((world.role("b"), world.holders.len()), (Some(Primary), 1));
}

#[test]
fn a_primary_that_was_a_replica_only_for_lack_of_a_grant_is_detached_when_its_pod_goes() {
    let mut world = World::new(1);
    world.publish("a");
    world.reconcile();
    world.disk.volumes.clear();
    world.settle();
    assert_eq!(world.record("a").unwrap().status.detail.as_ref().unwrap().previous_role, Some(Replica));
    for in_use in [true, false] {
        world.set_in_use("a", in_use);
    }
    world.unpublish("a");
    world.settle();
    assert!(world.holders.is_empty(), "{:#?}", world.record("a"));
}

#[test]
fn a_deleted_record_that_a_pod_still_needs_still_takes_a_slot() {
    let mut world = published(1);
    world.delete("a");
    world.settle();
    let registration = Registration { node_id: "a".into(), topology_keys: Vec::new(), slots: Some(3) };
    let info = NodeInfo::new(Default::default(), Some(&registration), None, &[world.record("a").unwrap()]);
    assert_eq!(info.free_slots, Some(2));
}

#[test]
fn a_deleted_record_that_a_pod_waits_for_asks_for_a_slot_on_a_full_vm() {
    let mut world = World::new(1);
    world.disk.node_infos = Arc::new([("a".into(), Arc::default())].into());
    world.failure = Some(CloudError::new(ErrorKind::Final, Code::ResourceExhausted, "full"));
    world.publish("a");
    world.settle();
    world.delete("a");
    world.run_for(HOUR);
    assert!(world.record("a").unwrap().takes_slot(), "{:#?}", world.record("a"));
}

#[test]
fn a_disk_counts_as_unused_from_its_first_attempt_until_it_is_attached() {
    let mut world = World::new(1);
    world.failure = Some(CloudError::new(ErrorKind::Uncertain, Code::Internal, "no"));
    world.publish("a");
    world.run_for(HOUR);
    assert!(world.started.iter().all(|(_, op)| matches!(op.action, AttachmentAction::Attach { unused: true, .. })));
    world.failure = None;
    world.run_for(HOUR);
    assert_eq!(world.role("a"), Some(Primary));
    assert!(!world.record("a").unwrap().status.annotation.contains_key(names::UNUSED_NOTE));
}

#[test]
fn a_record_that_is_attached_is_not_told_blank_by_an_old_volume() {
    let mut world = published(1);
    Arc::make_mut(&mut world.disk.volumes[0]).status.as_mut().unwrap().content = Some(Content::Blank);
    let plan = world.next_plan();
    assert!(plan.writes.iter().all(|write| write.target().0 != Kind::AzAttachment), "{plan:#?}");
}

#[test]
fn a_record_that_starts_again_is_told_blank_only_by_a_fresh_volume() {
    let mut world = published(1);
    world.holders.clear();
    world.audit();
    while world.record("a").unwrap().state() != Some(State::Pending) {
        assert!(world.round(ALL_LAND));
    }
    // As after its Node has moved to another VM.
    world.edit("a", |record| record.status.vm = None);
    Arc::make_mut(&mut world.disk.volumes[0]).status.as_mut().unwrap().content = Some(Content::Blank);
    world.node("a").driver_node = Some(DriverNode { by_plugin: true, ..DriverNode::default() }.into());
    while world.next_plan().api_read().is_none() {
        assert!(world.round(ALL_LAND) && world.started.len() == 1, "the attach began on what the cache said");
    }
    world.settle();
    assert_eq!(world.role("a"), Some(Primary));
}

#[test]
fn a_volume_whose_records_went_before_it_was_stored_gets_a_status() {
    let mut world = published(1);
    world.unpublish("a");
    world.settle();
    Arc::make_mut(&mut world.disk.volumes[0]).status = None;
    world.settle();
    assert!(world.disk.records.is_empty() && world.disk.volumes[0].status.is_some());
}

#[test]
fn a_read_of_the_cloud_from_before_another_leaders_detach_does_not_confirm_it() {
    let mut world = World::new(1);
    world.publish("a");
    world.reconcile();
    // The second leader has nothing under way. It finds the attach in flight, and the disk not yet there.
    let mut second = DiskView { pending: Pending::default(), ..world.view() };
    while let Some(query) = world.plan(&second).cloud_read() {
        second.pending.observation = Some(world.observe(query.clone()));
    }
    world.settle();
    world.unpublish("a");
    world.reconcile();
    assert!(second.pending.observation.is_some() && world.holders.contains("a"));

    let plan = world.plan(&DiskView { objects: world.disk.clone(), ..second });
    world.apply_stale(plan.writes.clone());
    assert_eq!(world.record("a").unwrap().state(), Some(State::Detaching));
    assert!(plan.cloud_read().is_some());
}

#[test]
fn an_old_copy_of_a_record_does_not_overrule_another_leader_who_says_that_the_disk_has_gone() {
    let mut world = published(1);
    world.run_for(Duration::from_secs(10));
    let mut stale = world.disk.clone();
    Arc::make_mut(&mut stale.volume_attachments[0]).attached = false;
    let plan = world.plan_from(stale);
    assert!(plan.writes.is_empty() && plan.api_read().is_some(), "{plan:#?}");
}

#[test]
fn a_demotion_does_not_wait_for_suspected_drift_that_the_cloud_cannot_settle() {
    let mut world = World::new(2);
    world.request("a", Primary);
    world.settle();
    world.send(Input::SuspectDrift("a".into()));
    world.edit("a", |record| record.role = Replica);
    // No read of the cloud is ever answered.
    for _ in 0..3 {
        let fresh = FreshRead { nodes: ["a".into()].into(), ..FreshRead::default() };
        let plan = world.plan(&DiskView { round: Round { fresh, ..Round::default() }, ..world.view() });
        world.apply_stale(plan.writes);
    }
    assert_eq!(world.record("a").unwrap().effective_role(), Some(Replica));
}

#[test]
fn after_an_interrupted_detach_only_its_own_node_waits_until_the_request_cannot_land() {
    for (next, blocked) in [("a", Some("DetachMayLand")), ("b", None)] {
        let mut world = published(1);
        world.unpublish("a");
        world.reconcile();
        world.crash(false);
        world.settle();
        assert_eq!(world.record("a"), None);
        world.publish(next);
        world.run_for(TIMEOUT - Duration::from_secs(1));
        assert_eq!(world.blocked(next), blocked);
        world.run_for(Duration::from_secs(1));
        assert_eq!(world.role(next), Some(Primary));
    }
}

#[test]
fn a_deleted_azvolume_keeps_its_note_of_an_unanswered_detach_until_that_cannot_land() {
    let mut world = published(1);
    world.delete_volume();
    world.unpublish("a");
    world.reconcile();
    world.crash(false);
    world.settle();
    world.publish("a");
    world.run_for(TIMEOUT - Duration::from_secs(1));
    assert!(world.holders.is_empty());
    world.run_for(Duration::from_secs(1));
    assert_eq!(world.role("a"), Some(Primary));
}

#[test]
fn a_replica_that_is_still_a_primary_is_not_the_one_to_give_up_its_slot() {
    let mut world = World::new(2);
    world.request("a", Replica);
    world.settle();
    let replica = |name: &str, role| {
        let mut record = AzAttachment { origin: RecordOrigin::Replica, ..world.record("a").unwrap().clone() };
        (record.meta.name, record.meta.uid) = (name.into(), name.into());
        record.status.detail.as_mut().unwrap().role = role;
        record
    };
    let registration = Registration { node_id: "a".into(), topology_keys: Vec::new(), slots: Some(1) };
    let info =
        NodeInfo::new(Default::default(), Some(&registration), None, &[&replica("x", Primary), &replica("y", Replica)]);
    assert_eq!(info.evicted, ["y".into()].into());
}
