//! Volumes that a pod's own spec names, with no PersistentVolume.

use std::sync::Arc;

use diskmoor_api::Role::Replica;

use super::hand_over::{HOUR, MINUTE, writing};
use crate::{
    objects::VolumeSource,
    testing::{HANDLE, World},
};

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
