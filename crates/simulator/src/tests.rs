//! A fixed set of seeds, and the proof that the checks can fail.

mod control_plane;
mod removed_objects;
mod reservations;

use std::time::Duration;

use diskmoor_core::safeguard::Safeguard;

use crate::{
    Coverage, Outcome, Promise, SeedResults,
    api::Kind,
    run::{run, run_favouring, run_in},
    world::World,
};

#[test]
fn the_first_seeds_keep_every_promise() {
    let seed_results = SeedResults::of(0, 30, false, run);
    let report = seed_results.to_string();
    assert!(
        seed_results.passed() && report.lines().last().unwrap().starts_with("30 seeds, 0 violations, "),
        "{report}"
    );
}

#[test]
fn a_search_with_a_violation_fails_and_shows_the_seed_and_its_trace() {
    let run = |seed, traced| Safeguard::Ownership.removed_for(|| run_in(seed, traced, &[MOVE], |_| {}));
    let seed_results = SeedResults::of(0, 2, false, run);
    let report = seed_results.to_string();
    let seed = report.strip_prefix("The trace of seed ").and_then(|rest| rest.split_once(':')).expect(&report).0;
    assert!(!seed_results.passed() && report.contains("VIOLATION: /disks/foreign is detached"), "{report}");
    assert!(report.contains(&format!("Replay it with --first-seed {seed} --seeds 1")), "{report}");
}

#[test]
fn a_favoured_action_happens_in_seeds_that_would_not_have_it() {
    const RARE: &str = "remove a record with its finalizer";
    let happens =
        |favoured: &[&str]| (0..3).any(|seed| run_favouring(seed, false, favoured).coverage.events.contains_key(RARE));
    assert_eq!([happens(&[]), happens(&[RARE])], [false, true]);
}

#[test]
fn a_seed_replays_exactly_with_or_without_a_trace_and_another_differs() {
    let digests = [3, 34, 138].map(|seed| {
        let [first, again] = [false, true].map(|traced| run(seed, traced));
        assert_eq!((first.digest, &first.coverage), (again.digest, &again.coverage), "seed {seed}");
        assert!(first.trace.is_empty() && again.trace.contains("faults stop"));
        first.digest
    });
    assert_ne!(digests[0], digests[1]);
}

/// Finds a seed that breaks the promise without the safeguard, and none with it. The faults are narrowed to what the
/// safeguard is there for, so that a few seeds are enough.
fn is_caught(first: Option<u64>, promise: Promise, focus: &[&str], run: impl Fn(u64, bool) -> Outcome) {
    let known = Coverage::default().rows();
    assert!(focus.iter().all(|name| known.iter().any(|row| row.1 == *name)), "{focus:?} has an unknown name");
    let mut found = first.into_iter().chain(0..100).filter_map(|seed| Some((seed, run(seed, false).violation?)));
    let (seed, violation) = found.find(|(_, it)| it.promise == promise).expect("no seed breaks the promise");
    eprintln!("seed {seed}: {violation}");
    let whole = run(seed, true);
    assert!(whole.violation.is_none(), "{}", whole.trace);
}

/// The seed to try first where the search is long. A wrong one costs only time, and the test prints the one that it found.
fn likely_seed(safeguard: Safeguard) -> Option<u64> {
    match safeguard {
        Safeguard::WorkingProbes => Some(15),
        Safeguard::Contention => Some(16),
        Safeguard::LateDetach => Some(21),
        Safeguard::SecondObserver => Some(23),
        Safeguard::ReadBack => Some(26),
        Safeguard::OwnClock => Some(33),
        _ => None,
    }
}

fn removal_is_caught(safeguard: Safeguard, promise: Promise, focus: &[&str], prepare: fn(&mut World)) {
    is_caught(likely_seed(safeguard), promise, focus, |seed, whole| {
        let run = || run_in(seed, whole, focus, prepare);
        if whole { run() } else { safeguard.removed_for(run) }
    });
}

macro_rules! removals {
    ($($name:ident: $safeguard:ident breaks $promise:ident in $focus:expr;)*) => {$(
        #[test]
        fn $name() {
            removal_is_caught(Safeguard::$safeguard, Promise::$promise, &$focus, |_| {});
        }
    )*};
}

const MOVE: &str = "move a pod";
const CUT_OFF: &str = "a node is cut off and goes on writing";
const LAG: &str = "watches stall";
const FAILED_UPDATE: &str = "a VM update fails and leaves the VM failed";

removals! {
    a_failover_without_a_fence_is_caught: Fence breaks OneWriter in [CUT_OFF];
    believing_one_answer_that_a_vm_is_gone_is_caught: DiskConfirmsVmGone breaks OneWriter
        in [CUT_OFF, "the cloud does not find a running VM"];
    comparing_nodes_clocks_is_caught: OwnClock breaks NothingDestructiveOnACache
        in ["a node's clock jumps", "every node is cut off"];
    judging_silence_by_a_stalled_watch_is_caught: CurrentWatch breaks WaitsExplainThemselves in [LAG];
    counting_probes_that_a_firewall_drops_is_caught: WorkingProbes breaks NothingDestructiveOnACache
        in ["a firewall drops a node's probes", "a heartbeat is lost"];
    ignoring_an_announced_freeze_is_caught: AnnouncedFreeze breaks NothingDestructiveOnACache
        in ["the cloud announces a freeze and pauses the VM"];
    trusting_a_restored_primary_is_caught: Contention breaks OneWriter in ["etcd is restored to before a move"];
    a_demotion_without_evidence_is_caught: UnstageEvidence breaks OneWriter
        in ["a kubelet restarts between unpublish and unstage"];
    deciding_by_a_nodes_name_is_caught: SameVm breaks NothingDestructiveOnACache in ["a stale Node names a running VM"];
    a_detach_of_an_open_device_is_caught: OpenDevice breaks NothingDestructiveOnACache
        in ["a disk is attached out of band and opened"];
    an_override_that_leaves_its_lun_free_is_caught: ReservedLun breaks NothingDestructiveOnACache
        in ["force a record's detach"];
    a_detach_of_a_required_disk_is_caught: RequiredOnNode breaks NothingDestructiveOnACache in ["delete a record"];
    a_second_grant_is_caught: SoleWriter breaks OneWriter in ["edit a record's role"];
    taking_a_listed_disk_for_attached_is_caught: ProofOfAttach breaks AttachedMeansAttached in [MOVE, FAILED_UPDATE];
    taking_a_request_for_a_detach_is_caught: ProofOfDetach breaks RecordOutlivesAttach in [MOVE, FAILED_UPDATE];
    touching_a_foreign_disk_is_caught: Ownership breaks NothingDestructiveOnACache in [MOVE];
    calling_a_copy_blank_is_caught: CopyHasData breaks NeverFormattedOver in ["clone a claim"];
    forgetting_an_unanswered_create_is_caught: LateCreate breaks AnyCrashIsSafe
        in ["add a database", "delete a database", "a cloud call fails and lands later"];
    forgetting_it_after_the_cloud_timeout_is_caught: LateDiskSearch breaks AnyCrashIsSafe
        in ["add a database", "delete a database", "a cloud call fails and lands later"];
    forgetting_an_unanswered_detach_is_caught: LateDetach breaks NothingDestructiveOnACache
        in [MOVE, "a cloud call fails and lands later"];
    a_silent_wait_is_caught: Explanation breaks WaitsExplainThemselves in ["delete a record"];
}

#[test]
fn freeing_a_force_deleted_pods_disk_without_the_plugins_word_is_caught() {
    let (focus, promise) = (["force-delete a pod", "a node plugin hangs"], Promise::NothingDestructiveOnACache);
    removal_is_caught(Safeguard::DirectRelease, promise, &focus, |world| world.starts_direct = true);
}

#[test]
fn writes_without_compare_and_swap_are_caught() {
    let focus = [LAG, MOVE, "two controllers lead at once", "an API write fails and lands later"];
    let run = |seed, whole: bool| run_in(seed, whole, &focus, |world| world.api.ignores_versions = !whole);
    is_caught(None, Promise::StateTable, &focus, run);
}

#[test]
fn a_fence_after_twenty_seconds_is_caught() {
    let focus = ["a heartbeat is lost"];
    let short_fence = |world: &mut World| world.fence_after = Duration::from_secs(20);
    let run = |seed, whole: bool| {
        run_in(seed, whole, &focus, |world| {
            if !whole {
                short_fence(world)
            }
        })
    };
    is_caught(None, Promise::NothingDestructiveOnACache, &focus, run);
}

#[test]
fn a_detach_on_a_cache_is_caught() {
    let (focus, promise) = ([MOVE, "delete a VolumeAttachment"], Promise::NothingDestructiveOnACache);
    let lag = |world: &mut World| world.api.lags[Kind::Node as usize] = Duration::from_secs(5);
    removal_is_caught(Safeguard::FreshRead, promise, &focus, lag);
}
