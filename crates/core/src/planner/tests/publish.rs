//! Back ends whose VMs cannot be read, and whose node plugins know nothing of roles.

use std::{sync::Arc, time::Duration};

use diskmoor_api::{Role::*, keys};
use diskmoor_types::{
    AttachModel::{self, PublishAndList, PublishOnly},
    CloudError, Code, ErrorKind, Priority, SecretRef, VmId,
};

use crate::{names, ops::AttachmentAction, testing::World};

const HOUR: Duration = Duration::from_secs(3600);

fn published(attach_model: AttachModel) -> World {
    let mut world = World::foreign(attach_model);
    world.publish("a");
    world.settle();
    assert!(world.attachment("a").unwrap().attached);
    world
}

/// Each operation so far, as `+node id` or `-node id`.
fn calls(world: &World) -> Vec<String> {
    let sign = |action: &AttachmentAction| if matches!(action, AttachmentAction::Attach { .. }) { '+' } else { '-' };
    world.started.iter().map(|(_, op)| format!("{}{}", sign(&op.action), op.vm.name())).collect()
}

fn register_as(world: &mut World, node: &str, id: &str) {
    (world.node(node).vm, world.node(node).csi_id) = (Some(VmId::exact(id)), Some(id.into()));
}

#[test]
fn a_move_is_one_call_for_each_step_and_reads_nothing() {
    for attach_model in [PublishAndList, PublishOnly] {
        let mut world = published(attach_model);
        world.unpublish("a");
        world.publish("b");
        world.settle();
        assert_eq!((calls(&world), world.observations), (vec!["+a".into(), "-a".into(), "+b".into()], 0));
    }
}

#[test]
fn an_interrupted_call_is_made_again_whether_or_not_it_landed() {
    for landed in [false, true] {
        let mut world = World::foreign(PublishOnly);
        world.publish("a");
        world.reconcile();
        world.crash(landed);
        world.reconcile();
        assert!(!world.attachment("a").unwrap().attached, "attached with no reply");
        world.settle();
        world.unpublish("a");
        world.reconcile();
        world.crash(landed);
        world.settle();
        assert_eq!(calls(&world), ["+a", "+a", "-a", "-a"]);
        assert!(world.attachment("a").is_none() && world.holders.is_empty());
    }
}

#[test]
fn an_attach_that_may_have_happened_is_undone_before_the_next_node_gets_the_volume() {
    let mut world = World::foreign(PublishOnly);
    world.request("a", Primary);
    world.reconcile();
    world.crash(true);
    world.set_in_use("a", true);
    world.delete("a");
    world.publish("b");
    world.run_for(HOUR);
    assert_eq!((calls(&world), world.blocked("b")), (vec!["+a".into()], Some("OtherPrimary")));
    world.set_in_use("a", false);
    world.settle();
    assert_eq!(calls(&world), ["+a", "-a", "+b"]);
}

#[test]
fn a_detach_needs_neither_the_node_nor_the_persistent_volume() {
    let mut world = World::foreign(PublishOnly);
    let secret = SecretRef::new(Some("vault"), Some("key"));
    Arc::make_mut(&mut world.disk.pvs[0]).source.secrets.publish = secret.clone().map(Box::new);
    register_as(&mut world, "a", "Host-A");
    world.publish("a");
    world.settle();
    Arc::make_mut(&mut world.disk.volume_attachments[0]).node_id = None;
    world.disk.nodes.remove("a");
    world.disk.pvs.clear();
    world.unpublish("a");
    world.settle();
    assert_eq!(calls(&world), ["+Host-A", "-Host-A"]);
    assert!(world.started.iter().all(|(_, op)| op.publish_params.secret == secret));
}

#[test]
fn another_attachers_volume_is_adopted_in_the_background_and_stays_attached_if_that_fails() {
    let mut world = World::foreign(PublishOnly);
    world.publish("a");
    let attachment = Arc::make_mut(&mut world.disk.volume_attachments[0]);
    (attachment.attached, attachment.metadata) = (true, [("old".into(), "path".into())].into());
    world.failure = Some(CloudError::new(ErrorKind::Final, Code::Internal, "no"));
    world.run_for(HOUR);
    assert!(world.attachment("a").is_some_and(|it| it.attached && it.metadata.contains_key("old")));
    world.failure = None;
    world.run_for(HOUR);
    assert!(world.attachment("a").is_some_and(|it| it.attached && !it.metadata.contains_key("old")));
    assert_eq!(world.started[0].1.priority, Priority::Background);
}

#[test]
fn an_attached_volume_whose_node_id_is_unknown_is_not_taken_for_detached() {
    let mut world = World::foreign(PublishOnly);
    world.disk.nodes.remove("a");
    world.publish("a");
    Arc::make_mut(&mut world.disk.volume_attachments[0]).attached = true;
    world.settle();
    world.unpublish("a");
    world.run_for(HOUR);
    let error = world.attachment("a").unwrap().detach_error.clone().unwrap();
    assert!(error.contains(names::NODE_ID_ANNOTATION) && world.started.is_empty(), "{error}");
    Arc::make_mut(&mut world.disk.volume_attachments[0]).node_id = Some("i-1".into());
    world.run_for(HOUR);
    assert_eq!((calls(&world), world.attachment("a")), (vec!["-i-1".into()], None));
}

#[test]
fn a_call_that_is_made_again_is_the_same_attempt_so_that_either_of_two_controllers_may_store_its_success() {
    let mut world = World::foreign(PublishOnly);
    for change in [World::publish, World::unpublish] {
        change(&mut world, "a");
        world.reconcile();
        world.crash(false);
        world.now += Duration::from_secs(1);
        world.run_for(HOUR);
    }
    let attempts = Vec::from_iter(world.started.iter().map(|(_, op)| op.attempt));
    assert!(matches!(attempts[..], [a, b, c, d] if a == b && b != c && c == d), "{attempts:?}");
}

#[test]
fn listed_holders_let_drift_be_repaired_both_ways() {
    let mut world = published(PublishAndList);
    world.holders = ["b".into()].into();
    world.audit();
    world.settle();
    assert_eq!(world.holders, ["a".into()].into());
    assert!(world.attachment("a").unwrap().attached && world.record("b").is_none());
    let writes = world.writes;
    world.audit();
    world.settle();
    assert_eq!(world.writes, writes);
}

#[test]
fn a_node_with_a_new_id_gets_the_volume_only_once_the_old_id_has_lost_it() {
    for attach_model in [PublishAndList, PublishOnly] {
        let mut world = published(attach_model);
        register_as(&mut world, "a", "new");
        world.holders.clear();
        world.run_for(HOUR);
        assert_eq!((world.blocked("a"), world.attachment("a").unwrap().attached), (Some("VmReplaced"), false));
        world.edit("a", |record| record.force_detach = true);
        world.settle();
        assert_eq!(calls(&world), ["+a", "-a", "+new"]);
    }
}

#[test]
fn not_found_ends_a_detach_only_when_an_operator_forces_it() {
    let mut world = published(PublishOnly);
    world.holders.clear();
    world.failure = Some(CloudError::new(ErrorKind::Final, Code::NotFound, "no such node"));
    world.unpublish("a");
    world.run_for(HOUR);
    assert!(world.attachment("a").unwrap().detach_error.as_ref().unwrap().contains(keys::FORCE_DETACH));
    world.edit("a", |record| record.force_detach = true);
    world.run_for(HOUR);
    assert!(world.record("a").is_none() && world.attachment("a").is_none());
}

#[test]
fn a_record_that_was_removed_by_hand_is_detached_before_the_next_node_gets_the_volume() {
    let mut world = published(PublishOnly);
    world.disk.records.clear();
    world.disk.volume_attachments.clear();
    world.publish("b");
    world.settle();
    assert_eq!(calls(&world), ["+a", "-a", "+b"]);
}

#[test]
fn replicas_demotion_and_failover_are_refused_with_the_reason() {
    let mut world = World::foreign(PublishOnly);
    world.disk.pvc_options = [(keys::REPLICAS.into(), "1".into()), (keys::FAILOVER.into(), "true".into())].into();
    world.request("a", Primary);
    world.request("b", Replica);
    world.settle();
    world.edit("a", |record| record.role = Replica);
    world.run_for(HOUR);
    assert_eq!([world.blocked("a"), world.blocked("b")], [Some("ReplicasUnsupported"); 2]);
    assert_eq!((calls(&world), world.role("a")), (vec!["+a".into()], Some(Primary)));
    let events = world.next_plan().events.into_iter().filter(|it| it.event.message.contains("node plugin"));
    assert_eq!(Vec::from_iter(events.map(|it| it.event.reason)), ["InvalidFailoverRequest", "InvalidReplicaRequest"]);
}

#[test]
fn with_no_attach_step_a_volume_attachment_is_only_marked() {
    let mut world = World::foreign(PublishOnly);
    world.config.capabilities.attach = false;
    world.publish("a");
    world.publish("b");
    world.settle();
    assert!(world.disk.volume_attachments.iter().all(|it| it.attached && it.meta.finalizers.is_empty()));
    assert_eq!(world.writes, 2);
}
