//! A disk with two AzVolumes. A restore of etcd can bring back an older one beside the one that the controller has written to.

use std::sync::Arc;

use diskmoor_api::{Attempt, AttemptPhase, AzVolumeStatus, Writer};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::hand_over::{MINUTE, writing};
use crate::{
    objects::AzVolume,
    plan::{Change, Edit},
    testing::World,
    view::{ReadExtent, ReadSet},
};

/// A disk at rest, whose second AzVolume has what `edit` puts in its status.
fn with_second_volume(edit: impl FnOnce(&World, &mut AzVolumeStatus)) -> World {
    let mut world = writing();
    let mut second = AzVolume::clone(&world.disk.volumes[0]);
    (second.meta.name, second.meta.uid) = ("second".into(), "uid-second".into());
    let status = second.status.as_mut().unwrap();
    status.writers.clear();
    edit(&world, status);
    world.disk.volumes.push(Arc::new(second));
    world
}

/// The second AzVolume's status after one round that follows a fresh read.
fn next_status(world: &World) -> AzVolumeStatus {
    let mut view = world.view();
    view.round.fresh = ReadSet::of_disk(&view, &world.config, ReadExtent::Known).covers();
    let written = world.plan(&view).writes.into_iter().find_map(|write| match write.change {
        Change::Edit(meta, Edit::VolumeStatus(status)) if meta.name == "second" => Some(*status),
        _ => None,
    });
    written.or(world.disk.volumes[1].status.clone()).unwrap()
}

#[test]
fn a_change_that_the_second_volume_shows_as_running_stops_holding_the_disk() {
    let mut running = Attempt::new("8589934592".into());
    running.phase = AttemptPhase::Running;
    let world = with_second_volume(|_, status| status.resize = Some(running));
    assert_eq!(next_status(&world).resize, None);
}

#[test]
fn the_second_volumes_note_of_an_unanswered_detach_ends_on_time() {
    let mut world = with_second_volume(|world, status| {
        status.late_detaches.insert("vm".into(), Time(world.now + MINUTE));
    });
    assert_eq!(next_status(&world).late_detaches.len(), 1);
    world.now += MINUTE;
    assert_eq!(next_status(&world).late_detaches.len(), 0);
}

#[test]
fn the_grant_of_a_discarded_duplicate_ends_once_the_nodes_record_has_its_own() {
    let mut world = with_second_volume(|world, status| {
        let own = world.disk.writers().next().unwrap().clone();
        status.writers.push(Writer { attachment: "duplicate".into(), uid: "uid-duplicate".into(), ..own });
    });
    assert_eq!(next_status(&world).writers.len(), 0);

    Arc::make_mut(&mut world.disk.volumes[0]).status.as_mut().unwrap().writers.clear();
    world.disk.records.retain(|record| record.node != "a");
    assert_eq!(next_status(&world).writers.len(), 1);
}
