//! Outages of the API server, restores of etcd, and controllers that are elected or that both act.

use std::{collections::BTreeSet, time::Duration};

use diskmoor_core::{names::RESTORING_FINALIZER, safeguard::Safeguard};
use serde_json::json;
use tokio::time::sleep;

use super::{MOVE, removal_is_caught};
use crate::{
    Outcome, Promise,
    actions::ActionSet,
    api::Kind,
    run::{run_in, run_script},
    world::{Actor::Operator, Shared},
};

const OUTAGE: &str = "the API server is down for long";

/// How long after an outage of 40 s a controller writes again. Meanwhile a database is added, and nothing is restarted.
async fn time_to_resume(shared: &Shared, hangs: bool) -> Duration {
    let outage_length = shared.lock().millis(60_000..70_000);
    sleep(outage_length).await;
    let back = {
        let mut world = shared.lock();
        world.stop_api_server(Duration::from_secs(40), hangs);
        world.no_restart_until = Duration::MAX;
        world.add_app(None);
        world.api.down_until
    };
    while shared.lock().history.last_write < back && shared.lock().now() < back + Duration::from_secs(100) {
        sleep(Duration::from_millis(100)).await;
    }
    let mut world = shared.lock();
    world.no_restart_until = Duration::ZERO;
    world.now() - back
}

fn run_outage(seed: u64) -> (Duration, Outcome) {
    let (candidates, hangs, mut time) = (seed as usize % 3, seed.is_multiple_of(2), Duration::MAX);
    let script = async |shared: &Shared| time = time_to_resume(shared, hangs).await;
    let outcome = run_script(seed, true, |world| world.candidates = candidates, script);
    (time, outcome)
}

#[test]
fn work_resumes_within_ten_seconds_of_an_outage_with_no_controller_restarted() {
    for (time, outcome) in (0..12).map(run_outage) {
        assert!(outcome.violation.is_none() && time < Duration::from_secs(10), "{time:?}\n{}", outcome.trace);
    }
}

#[test]
fn a_controller_whose_first_lists_hang_in_an_outage_starts_work_after_it() {
    for millis in 1..12 {
        let script = async |shared: &Shared| {
            sleep(Duration::from_millis(millis)).await;
            shared.lock().stop_api_server(Duration::from_secs(40), true);
            sleep(Duration::from_secs(60)).await;
            assert!(shared.lock().history.last_write > Duration::from_secs(40), "hung from {millis} ms");
        };
        let outcome = run_script(0, true, |world| world.candidates = 0, script);
        assert!(outcome.violation.is_none(), "{}", outcome.trace);
    }
}

#[test]
fn an_attach_that_a_long_outage_interrupts_is_finished_after_it_by_a_new_controller() {
    let script = async |shared: &Shared| {
        while shared.lock().api.all(Kind::Record).iter().all(|record| record.is_ready()) {
            sleep(Duration::from_millis(100)).await;
        }
        let world = &mut *shared.lock();
        world.stop_api_server(Duration::from_secs(150), true);
        world.living().into_iter().for_each(|process| world.kill(process));
    };
    let outcome = run_script(0, true, |world| world.candidates = 0, script);
    assert!(outcome.violation.is_none(), "{}", outcome.trace);
}

#[test]
fn elected_controllers_keep_every_promise_through_crashes_and_outages() {
    let focus = [MOVE, OUTAGE, "the controller crashes at once", "an API write fails and lands later"];
    for seed in 0..4 {
        let outcome = run_in(seed, true, &focus, |world| world.candidates = 2);
        assert!(outcome.violation.is_none(), "{}", outcome.trace);
    }
}

#[test]
fn watches_that_do_not_list_again_are_caught() {
    let (time, _) = Safeguard::Relist.removed_for(|| run_outage(0));
    assert!(time > Duration::from_secs(60), "{time:?}");
}

#[test]
fn two_controllers_that_undo_each_others_conditions_are_caught() {
    let focus = [MOVE, "two controllers lead at once", "a detach hangs"];
    removal_is_caught(Safeguard::FewRewordings, Promise::WaitsExplainThemselves, &focus, |_| {});
}

/// With direct attach and no election, no VolumeAttachment and no Lease shows the restore.
#[test]
fn a_restore_that_takes_back_only_the_plugins_reports_is_noticed() {
    let script = async |shared: &Shared| {
        sleep(Duration::from_secs(120)).await;
        let (backup, node, disk) = {
            let mut world = shared.lock();
            let mut mounts = world.kubelets.iter().filter_map(|(node, it)| Some((node, it.mounts.keys().next()?)));
            let (node, disk) = mounts.next().map(|(node, disk)| (node.clone(), disk.clone())).unwrap();
            let backup = world.api.back_up();
            for count in 0..50 {
                let touch =
                    |it: &mut serde_json::Value| it["metadata"]["annotations"] = json!({"n": count.to_string()});
                world.update(Operator, Kind::Report, &node, touch).unwrap();
            }
            (backup, node, disk)
        };
        sleep(Duration::from_secs(1)).await;
        shared.lock().api.restore(backup, false);
        // The plugin now needs a new epoch to mount the disk again, and says so only in its report.
        shared.lock().unmount(&node, &disk);
        shared.lock().run_kubelet(&node);
        sleep(Duration::from_secs(40)).await;
        assert!(shared.lock().kubelets[&node].mounts.contains_key(&disk));
    };
    let outcome = run_script(0, true, |world| (world.candidates, world.starts_direct) = (0, true), script);
    assert!(outcome.violation.is_none(), "{}", outcome.trace);
}

#[test]
fn a_restore_that_takes_back_only_a_pods_move_is_noticed() {
    let script = async |shared: &Shared| {
        sleep(Duration::from_secs(120)).await;
        let backup = {
            let mut world = shared.lock();
            let (pod, backup) = (world.any(Kind::Pod).unwrap(), world.api.back_up());
            // The controller's writes fail, so that no object of its own shows the move.
            world.api.down_until = world.now() + Duration::from_secs(1);
            let other = world.kubelets.keys().find(|node| *node != pod.node()).unwrap().clone();
            world.patch(Operator, Kind::Pod, pod.name(), &json!({"spec": {"nodeName": other}}));
            backup
        };
        sleep(Duration::from_millis(500)).await;
        shared.lock().api.restore(backup, false);
        shared.lock().api.down_until = Duration::ZERO;
        sleep(Duration::from_secs(60)).await;
        let world = shared.lock();
        let mut primaries = world.api.iter(Kind::Record).filter(|record| record.text("spec.role") == "Primary");
        assert!(primaries.all(|record| world.has_pod_with(record.node(), record.disk())));
    };
    let outcome = run_script(0, true, |world| (world.candidates, world.starts_direct) = (0, true), script);
    assert!(outcome.violation.is_none(), "{}", outcome.trace);
}

#[test]
fn a_record_that_a_restore_brings_back_unseen_gets_no_duplicate_under_another_name() {
    let script = async |shared: &Shared| {
        sleep(Duration::from_secs(120)).await;
        let backup = {
            let mut world = shared.lock();
            let backup = world.api.back_up();
            // The controller sees the records go, and cannot make them again before the restore.
            world.api.down_until = world.now() + Duration::from_secs(1);
            for record in world.api.all(Kind::Record) {
                world.delete(Operator, Kind::Record, record.name());
                world.patch(Operator, Kind::Record, record.name(), &json!({"metadata": {"finalizers": null}}));
            }
            backup
        };
        let restored = BTreeSet::from_iter(backup.iter(Kind::Record).map(|record| record.uid().to_owned()));
        assert!(!restored.is_empty());
        sleep(Duration::from_millis(500)).await;
        shared.lock().api.restore(backup, false);
        shared.lock().api.down_until = Duration::ZERO;
        for _ in 0..600 {
            sleep(Duration::from_millis(100)).await;
            let records = shared.lock().api.all(Kind::Record);
            assert_eq!(BTreeSet::from_iter(records.iter().map(|record| record.uid().to_owned())), restored);
        }
    };
    let outcome = run_script(0, true, |world| world.candidates = 0, script);
    assert!(outcome.violation.is_none(), "{}", outcome.trace);
}

#[test]
fn letting_a_snapshot_go_on_a_cache_that_lacks_an_earlier_leaders_finalizer_is_caught() {
    let script = async |shared: &Shared| {
        sleep(Duration::from_secs(60)).await;
        ActionSet::of(&["take a snapshot"]).perform(&mut shared.lock(), shared);
        sleep(Duration::from_secs(60)).await;
        let mut world = shared.lock();
        let snapshot = world.any(Kind::Snapshot).expect("no snapshot was taken");
        world.api.lags[Kind::Snapshot as usize] = Duration::from_secs(20);
        world.patch(
            Operator,
            Kind::Snapshot,
            snapshot.name(),
            &json!({"metadata": {"finalizers": [RESTORING_FINALIZER]}}),
        );
    };
    // Every snapshot is deleted when the script ends.
    let run = || run_script(0, true, |world| world.candidates = 0, script);
    let (without, whole) = (Safeguard::SnapshotInUse.removed_for(run), run());
    assert_eq!(without.violation.map(|it| it.promise), Some(Promise::AnyCrashIsSafe), "{}", without.trace);
    assert!(whole.violation.is_none(), "{}", whole.trace);
}

#[test]
fn believing_a_reply_from_before_a_restore_is_caught() {
    let gets_its_finalizer_again = || {
        let mut has_it = false;
        let script = async |shared: &Shared| {
            sleep(Duration::from_secs(120)).await;
            let (record, backup) = {
                let mut world = shared.lock();
                let record = world.any(Kind::Record).unwrap();
                world.patch(Operator, Kind::Record, record.name(), &json!({"metadata": {"finalizers": []}}));
                world.api.next_write_reply_lag = Duration::from_secs(3);
                (record, world.api.back_up())
            };
            let has_finalizer =
                || shared.lock().api.get(Kind::Record, record.name()).unwrap().finalizers().next().is_some();
            sleep(Duration::from_millis(100)).await;
            assert!(has_finalizer());
            shared.lock().api.restore(backup, true);
            sleep(Duration::from_millis(3200)).await;
            has_it = has_finalizer();
        };
        let outcome = run_script(0, true, |world| world.candidates = 0, script);
        assert!(outcome.violation.is_none(), "{}", outcome.trace);
        has_it
    };
    assert!(!Safeguard::ReplySinceList.removed_for(gets_its_finalizer_again));
    assert!(gets_its_finalizer_again());
}
