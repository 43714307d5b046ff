//! Random operators, kubelets, faults and crashes. The world checks safety at each write; these check the end.

use std::{fmt::Debug, time::Duration};

use diskmoor_api::{ReleaseOutcome, Role};
use diskmoor_types::{AttachModel, CloudError, Code, ErrorKind};
use proptest::{prelude::*, sample::select};

use crate::{
    testing::{NODES, World},
    view::{DiskView, Pending},
};

#[derive(Clone, Debug)]
enum Event {
    Request(&'static str, Role),
    SetRole(&'static str, Role),
    Delete(&'static str),
    AskToDetach(&'static str),
    Force(&'static str),
    Publish(&'static str),
    Unpublish(&'static str),
    /// With a plugin, the kubelet also mounts or unmounts the disk if it can.
    InUse(&'static str, bool),
    /// The kubelet restarts and forgets its mount, which something may hold open.
    Forget(&'static str, bool),
    PluginHangs(&'static str, bool),
    Ready(&'static str, bool),
    DeleteVolume,
    /// Someone attaches or detaches in the cloud.
    OutOfBand(&'static str, bool),
    CloudFails(bool),
    Crash(bool),
    Audit,
    Wait(u64),
    /// One round, of whose writes only some land.
    Round(u8),
    Reconcile,
    Settle,
    /// A second controller plans from the view as it was so many events ago.
    StaleLeader(usize),
}

fn event() -> impl Strategy<Value = Event> {
    let (node, role) = (|| select(&NODES[..]), || select(&[Role::Primary, Role::Replica][..]));
    prop_oneof![
        4 => (node(), role()).prop_map(|(node, role)| Event::Request(node, role)),
        6 => (node(), role()).prop_map(|(node, role)| Event::SetRole(node, role)),
        1 => node().prop_map(Event::Delete),
        1 => node().prop_map(Event::AskToDetach),
        1 => node().prop_map(Event::Force),
        3 => node().prop_map(Event::Publish),
        3 => node().prop_map(Event::Unpublish),
        4 => (node(), any::<bool>()).prop_map(|(node, on)| Event::InUse(node, on)),
        1 => (node(), any::<bool>()).prop_map(|(node, on)| Event::Ready(node, on)),
        2 => (node(), any::<bool>()).prop_map(|(node, held)| Event::Forget(node, held)),
        1 => (node(), any::<bool>()).prop_map(|(node, on)| Event::PluginHangs(node, on)),
        1 => Just(Event::DeleteVolume),
        1 => (node(), any::<bool>()).prop_map(|(node, on)| Event::OutOfBand(node, on)),
        1 => any::<bool>().prop_map(Event::CloudFails),
        2 => any::<bool>().prop_map(Event::Crash),
        1 => Just(Event::Audit),
        1 => (1..20_u64).prop_map(Event::Wait),
        10 => any::<u8>().prop_map(Event::Round),
        4 => Just(Event::Reconcile),
        6 => Just(Event::Settle),
        5 => (0..8_usize).prop_map(Event::StaleLeader),
    ]
}

/// The attach model, the number of shares where that can be read, and whether the nodes' plugins report on disks.
type Setting = (AttachModel, u32, bool);

fn setting() -> impl Strategy<Value = Setting> {
    let own =
        [1, 2, 3].into_iter().flat_map(|shares| [false, true].map(|plugins| (AttachModel::VmUpdate, shares, plugins)));
    select(Vec::from_iter(own.chain([(AttachModel::PublishAndList, 3, false), (AttachModel::PublishOnly, 3, false)])))
}

fn has_work_under_way(pending: &Pending) -> bool {
    pending.observation.is_some() || !pending.attachment_ops.is_empty()
}

fn run((attach_model, max_shares, plugins): Setting, events: Vec<Event>) -> World {
    let mut world =
        if attach_model == AttachModel::VmUpdate { World::new(max_shares) } else { World::foreign(attach_model) };
    if plugins {
        world = world.with_plugins();
    }
    let mut past: Vec<DiskView> = Vec::new();
    for event in events {
        past.push(world.view());
        match event {
            Event::Request(node, role) => world.request(node, role),
            Event::SetRole(node, role) => world.edit(node, |record| record.role = role),
            Event::Delete(node) => world.delete(node),
            Event::AskToDetach(node) => world.edit(node, |record| record.detach_requested = true),
            Event::Force(node) => world.edit(node, |record| record.force_detach = true),
            Event::Publish(node) => world.publish(node),
            Event::Unpublish(node) => world.unpublish(node),
            Event::InUse(node, in_use) if !plugins => world.set_in_use(node, in_use),
            Event::InUse(node, true) => {
                world.mount(node);
            }
            Event::InUse(node, false) => world.unmount(node),
            Event::Forget(..) | Event::PluginHangs(..) if !plugins => {}
            Event::Forget(node, held) => world.forget_mount(node, held.then_some(ReleaseOutcome::Held)),
            Event::PluginHangs(node, hangs) => world.plugin(node).hangs = hangs,
            Event::Ready(node, ready) => world.node(node).ready = ready,
            Event::DeleteVolume => world.delete_volume(),
            // No controller can know of a change that comes between its read and its write.
            Event::OutOfBand(..) if has_work_under_way(&world.view().pending) => {}
            Event::OutOfBand(..) if attach_model == AttachModel::PublishOnly => {}
            Event::OutOfBand(node, true) if world.holders.len() < max_shares as usize => {
                world.holders.insert(node.into());
            }
            Event::OutOfBand(node, _) => world.detach_in_cloud(node),
            Event::CloudFails(fails) => {
                world.failure = fails.then(|| CloudError::new(ErrorKind::Uncertain, Code::Internal, "no"))
            }
            Event::Crash(ops_land) => world.crash(ops_land),
            Event::Audit => world.audit(),
            Event::Wait(seconds) => world.run_for(Duration::from_secs(seconds)),
            Event::Round(landing) => {
                world.round(landing);
            }
            Event::Reconcile => world.reconcile(),
            Event::Settle => world.settle(),
            Event::StaleLeader(age) => {
                // The Lease keeps it from the cloud. What remains of it are writes still on their way.
                let writes = world.plan(&past[past.len().saturating_sub(age + 1)]).writes;
                world.apply_stale(writes.into_iter().filter(|write| write.then.is_none()));
            }
        }
    }
    world.failure = None;
    for plugin in world.plugins.values_mut() {
        (plugin.hangs, plugin.user) = (false, plugin.user.filter(|user| *user == ReleaseOutcome::Published));
    }
    world
}

/// Runs for long enough for every backoff and pause to end.
fn let_faults_end(world: &mut World) {
    for _ in 0..3 {
        world.audit();
        world.run_for(Duration::from_secs(700));
    }
}

#[test]
fn a_primary_that_has_lost_its_disk_is_not_attached_again_while_another_nodes_detach_is_failing() {
    use Event::*;
    let events = [Request("a", Role::Primary), Publish("c"), Wait(1), CloudFails(true), Unpublish("c"), Publish("a")];
    let events = [&events[..], &[OutOfBand("c", true), OutOfBand("a", false), Settle]].concat();
    let mut world = run((AttachModel::PublishAndList, 3, false), events);
    let_faults_end(&mut world);
    assert_eq!((world.role("a"), world.holders.len()), (Some(Role::Primary), 1));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 800, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn when_everyone_lets_go_nothing_is_left_and_the_next_pod_gets_the_disk(
        setting in setting(),
        events in prop::collection::vec(event(), 0..70),
    ) {
        let mut world = run(setting, events);
        for node in NODES {
            world.unpublish(node);
            world.delete(node);
            if setting.2 { world.unmount(node) } else { world.set_in_use(node, false) }
        }
        let_faults_end(&mut world);
        prop_assert!(world.holders.is_empty(), "{:?} still hold it: {:#?}", world.holders, world.disk);
        prop_assert!(world.disk.records.is_empty() && world.disk.volume_attachments.is_empty(), "{:#?}", world.disk);
        prop_assert_eq!(world.disk.writers().count(), 0);

        world.publish("a");
        world.settle();
        prop_assert!(world.attachment("a").unwrap().attached && world.holders.contains("a"), "{:#?}", world.disk);
    }

    #[test]
    fn once_faults_stop_all_is_true_or_explained_and_stays_still(
        setting in setting(),
        events in prop::collection::vec(event(), 0..70),
    ) {
        let mut world = run(setting, events);
        let_faults_end(&mut world);
        for node in NODES {
            if let Some(record) = world.record(node) {
                let done = world.role(node) == Some(record.role) && !record.meta.deleting && !record.detach_requested;
                prop_assert!(done || world.blocked(node).is_some(), "{node} waits in silence: {:#?}", world.disk);
                prop_assert!(!matches!(world.blocked(node), Some("DiskBusy" | "ClearingDangling")), "{:#?}", world.disk);
                prop_assert!(world.role(node).is_none() || world.holders.contains(node));
            }
            if let Some(attachment) = world.attachment(node) {
                let error = attachment.attach_error.is_some() || attachment.detach_error.is_some();
                prop_assert!(error || (attachment.attached && !attachment.meta.deleting), "{node}: {:#?}", world.disk);
            }
        }
        // A plugin that has a disk in use is asked about it again and again.
        let asks = NODES.iter().any(|node| matches!(world.blocked(node), Some("HeldOpen" | "Contended")));
        let writes = world.writes - if asks { world.requests } else { 0 };
        world.crash(false);
        let_faults_end(&mut world);
        prop_assert_eq!(world.writes - if asks { world.requests } else { 0 }, writes, "{:#?}", world.disk);
    }
}
