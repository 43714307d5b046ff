//! Who may be Primary, and what keeps a disk on a node.

use std::time::Duration;

use diskmoor_api::Role::{Primary, Replica};
use diskmoor_types::AccessMode;

use crate::{plan::Change, testing::World};

const HOUR: Duration = Duration::from_secs(3600);

#[test]
fn a_replica_that_is_still_attaching_is_promoted_only_once_it_is_attached() {
    let mut world = World::new(2);
    world.request("a", Replica);
    world.reconcile();
    world.edit("a", |record| record.role = Primary);
    world.reconcile();
    assert_eq!((world.record("a").unwrap().labelled, world.role("a")), (Some(Primary), None));
    world.settle();
    assert_eq!((world.role("a"), world.started.len()), (Some(Primary), 1));
}

#[test]
fn without_proof_of_unmounting_a_demotion_becomes_a_detach() {
    let mut world = World::new(2);
    world.publish("a");
    world.settle();
    world.edit("a", |record| record.role = Replica);
    world.run_for(HOUR);
    assert_eq!((world.role("a"), world.blocked("a")), (Some(Primary), Some("Claimed")));
    world.unpublish("a");
    world.settle();
    assert!(world.holders.is_empty());
}

#[test]
fn a_filesystem_has_one_writer_even_if_its_volume_says_read_write_many() {
    let mut world = World::new(2);
    world.pv().source.capability.access_mode = AccessMode::MultiNodeMultiWriter;
    for node in ["a", "b"] {
        world.publish(node);
        world.run_for(HOUR);
    }
    assert!(world.attachment("b").unwrap().attach_error.as_ref().unwrap().contains("block volume"));
    assert_eq!(world.holders, ["a".into()].into());
}

#[test]
fn a_node_that_is_not_ready_keeps_a_disk_whose_volume_attachment_stands() {
    let mut world = World::new(1);
    world.publish("a");
    world.settle();
    world.node("a").ready = false;
    world.delete("a");
    world.run_for(HOUR);
    assert_eq!((world.blocked("a"), world.holders.len()), (Some("Claimed"), 1));
}

#[test]
fn a_holder_that_uses_the_disk_is_waited_for_even_if_a_share_is_free() {
    let mut world = World::new(2);
    world.set_in_use("a", true);
    world.holders.insert("a".into());
    world.request("b", Primary);
    world.audit();
    world.run_for(HOUR);
    assert_eq!((world.blocked("b"), world.started.len()), (Some("HeldByNode"), 0));
    world.set_in_use("a", false);
    world.settle();
    assert_eq!((world.role("b"), world.holders.len()), (Some(Primary), 1));
}

#[test]
fn a_disk_that_keeps_coming_back_is_not_fought_over_for_ever() {
    let mut world = World::new(1);
    for _ in 0..4 {
        world.crash(false);
        world.holders.insert("a".into());
        world.audit();
        world.settle();
    }
    world.request("b", Primary);
    world.settle();
    assert_eq!((world.blocked("b"), world.started.len()), (Some("DanglingRecurs"), 3));
}

#[test]
fn while_the_namespace_is_deleted_a_vanished_primary_keeps_its_grant_until_no_replica_is_left_to_promote() {
    let mut world = World::new(2);
    world.publish("a");
    world.request("b", Replica);
    world.settle();
    world.delete_volume();
    for (vanished, is_grant_kept) in [("a", true), ("b", false)] {
        world.disk.records.retain(|record| record.node != vanished);
        let mut view = world.view();
        view.round.create_refusal = Some("the namespace is being deleted".into());
        if let Some(set) = world.plan(&view).api_read() {
            view.round.fresh = set.covers();
        }
        let writes = world.plan(&view).writes;
        world.apply_stale(writes.into_iter().filter(|write| matches!(write.change, Change::Edit(..))));
        assert_eq!(world.disk.writers().any(|writer| writer.node_name == "a"), is_grant_kept, "without {vanished}");
    }
}
