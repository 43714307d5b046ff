//! Each safeguard of the reservations has a seed that breaks a promise without it.

use std::time::Duration;

use diskmoor_api::keys;
use diskmoor_core::safeguard::Safeguard;
use serde_json::json;
use tokio::time::sleep;

use super::{CUT_OFF, is_caught, removal_is_caught};
use crate::{
    Promise,
    api::Kind,
    run::run_script,
    world::{Actor::Operator, Shared, World},
};

/// Every disk has reservations with the abort form, and a key goes with its VM's device.
fn with_reservations(world: &mut World) {
    let rules = &mut world.cloud.reservations;
    (rules.exist, rules.has_abort_form, rules.keys_end_with_device) = (true, true, true);
}

/// Waits up to a minute for `found` to give something.
async fn until<T>(shared: &Shared, mut found: impl FnMut(&mut World) -> Option<T>) -> Option<T> {
    for _ in 0..600 {
        if let Some(value) = found(&mut shared.lock()) {
            return Some(value);
        }
        sleep(Duration::from_millis(100)).await;
    }
    None
}

/// Cuts off the Primary of an armed disk, whose plugin is paused as it begins its commands anew. Once another node has mounted
/// the disk, with the cloud's detach still to come, `then` gets the node's name.
async fn fail_over(shared: &Shared, then: fn(&mut World, &str)) -> Option<()> {
    let armed = |world: &mut World| {
        let volume = world.api.iter(Kind::Volume).find(|it| *it.at("status.reservation.armed") == true)?;
        Some((
            volume.list("status.writers").first()?["nodeName"].as_str()?.to_owned(),
            volume.text("status.detail.volume_id").to_owned(),
        ))
    };
    let (node, disk) = until(shared, armed).await?;
    {
        let mut world = shared.lock();
        world.cloud.longest_update = 35_000;
        world.note_trouble(&node);
        world.begin_commands_anew(&node, &disk);
        let kubelet = world.kubelets.get_mut(&node)?;
        (kubelet.cut_off, kubelet.plugin.hangs_until) = (true, Duration::MAX);
    }
    let has_moved = |world: &mut World| {
        world.kubelets.iter().any(|(name, it)| *name != node && it.mounts.contains_key(&disk)).then_some(())
    };
    until(shared, has_moved).await;
    let mut world = shared.lock();
    world.kubelets.get_mut(&node)?.plugin.hangs_until = Duration::ZERO;
    then(&mut world, &node);
    Some(())
}

fn is_caught_after_a_failover(safeguard: Safeguard, then: fn(&mut World, &str)) {
    is_caught(None, Promise::OneWriter, &[], |seed, whole| {
        let script = async |shared: &Shared| {
            fail_over(shared, then).await;
            sleep(Duration::from_secs(10)).await;
        };
        let run = || run_script(seed, whole, with_reservations, script);
        if whole { run() } else { safeguard.removed_for(run) }
    });
}

#[test]
fn a_preempt_without_the_abort_is_caught() {
    removal_is_caught(Safeguard::Abort, Promise::OneWriter, &[CUT_OFF], with_reservations);
}

#[test]
fn a_preempt_without_the_read_back_is_caught() {
    let focus = [CUT_OFF, "a preempt is refused and looks like a success"];
    removal_is_caught(Safeguard::ReadBack, Promise::OneWriter, &focus, with_reservations);
}

#[test]
fn taking_the_reservation_back_from_a_later_epoch_is_caught() {
    is_caught_after_a_failover(Safeguard::ReservationEpoch, |_, _| {});
}

#[test]
fn releasing_a_reservation_that_fences_a_vm_is_caught() {
    is_caught_after_a_failover(Safeguard::KeptReservation, |world, node| {
        // The old node's plugin would end its mount at the sight of a later key.
        let until = world.now() + Duration::from_secs(10);
        world.kubelets.get_mut(node).unwrap().plugin.hangs_until = until;
        for claim in world.api.all(Kind::Claim) {
            world.patch(
                Operator,
                Kind::Claim,
                claim.name(),
                &json!({"metadata": {"annotations": {keys::FAILOVER: "false"}}}),
            );
        }
    });
}

#[test]
fn a_fast_failover_with_one_observer_is_caught() {
    let focus = ["a firewall drops a node's probes"];
    removal_is_caught(Safeguard::SecondObserver, Promise::NothingDestructiveOnACache, &focus, with_reservations);
}
