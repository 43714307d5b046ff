//! A model check of the one-writer protocol: one disk, three nodes, and two controllers that both act.
//!
//! Every decision is the real planner's, what a controller remembers is the real `KeyState`'s, what a fresh read covers
//! is the real `ReadSet`'s, and every order of events within the [`Bounds`] is explored. Time stands
//! still, and cloud operations end late but do not fail.
#![cfg(debug_assertions)]

mod bounds;
mod catalogue;
mod environment;
mod memory;
mod oracle;
mod plugin;
mod reservation;
mod state;
mod system;

use std::{
    collections::BTreeMap,
    fmt::{Debug, Write},
    sync::{Mutex, MutexGuard},
};

use diskmoor_api::Role;
use stateright::{Checker, HasDiscoveries, Model, Path, Property};

use self::{
    bounds::Bounds,
    state::{ATTACHMENTS, DOOMED, NODE_SLOTS, RECORDS, SLOTS, State, VOLUME},
    system::{Action, System},
};
use crate::{objects::AzAttachment, safeguard::Safeguard, testing::NODES};

const ONE_PRIMARY: &str = "at most one Primary";
const ONE_GRANT: &str = "at most one grant";
const ONE_MOUNT: &str = "at most one live mount";
const NOT_PULLED: &str = "no disk is detached in a second Node's name while it is mounted";
const FENCE_HOLDS: &str = "a node whose fence is confirmed cannot write";
const PREEMPTED: &str = "the pod writes on another node while the fenced one still has its mount";
const PROMOTED: &str = "a replica is promoted";
const DEMOTED: &str = "a Primary is demoted in place";
const LOST: &str = "a write loses its compare-and-swap";
const MOVED: &str = "the pod mounts the disk on another node";
const FENCED: &str = "the pod does so after a fence";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Removed {
    Nothing,
    Safeguard(Safeguard),
    CompareAndSwap,
}

struct OneWriter(Mutex<System>);

impl OneWriter {
    fn system(&self) -> MutexGuard<'_, System> {
        self.0.lock().unwrap()
    }

    fn has(&self, state: &State, node: usize, test: fn(&AzAttachment) -> bool) -> bool {
        self.system().catalogue.record(state.objects[RECORDS.start + node]).is_some_and(test)
    }

    /// Each step with what it changed.
    fn describe(&self, path: Path<State, Action>) -> String {
        let (system, mut text) = (self.system(), String::new());
        for (before, action) in path.into_vec() {
            let Some(Action { what, next }) = action else { break };
            let stalled = next.controllers.map(|controller| controller.stalled);
            writeln!(text, "{what} (attached {:03b}, mounted {:03b}, stalled {stalled:?})", next.holders, next.mounts)
                .unwrap();
            for slot in (0..SLOTS).filter(|slot| before.objects[*slot] != next.objects[*slot]) {
                let (id, node) = (next.objects[slot], NODES[(slot + 2) % 3]);
                let change = match slot {
                    VOLUME => format!("AzVolume: {}", system.catalogue.describe(id)),
                    _ if NODE_SLOTS.contains(&slot) => format!("Node {node}: {id:08b}"),
                    _ if ATTACHMENTS.contains(&slot) => {
                        format!("VolumeAttachment on {node}: {}", system.catalogue.describe(id))
                    }
                    _ => format!("record on {node}: {}", system.catalogue.describe(id)),
                };
                writeln!(text, "    {change}").unwrap();
            }
        }
        text
    }
}

fn went_from(record: &AzAttachment, role: Role) -> bool {
    record.status.usable_as().is_some_and(|now| now != role)
        && record.status.detail.as_ref().is_some_and(|detail| detail.previous_role == Some(role))
}

impl Model for OneWriter {
    type State = State;
    type Action = Action;

    fn init_states(&self) -> Vec<State> {
        vec![self.system().start]
    }

    fn actions(&self, state: &State, actions: &mut Vec<Action>) {
        *actions = self.system().actions(state);
    }

    fn next_state(&self, _: &State, action: Action) -> Option<State> {
        Some(action.next)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::<Self>::always(ONE_PRIMARY, |model, state| {
                let system = model.system();
                state.objects[RECORDS].iter().filter(|record| system.is_primary(**record)).count() <= 1
            }),
            Property::<Self>::always(ONE_GRANT, |model, state| {
                model.system().catalogue.writers(state.objects[VOLUME]).len() <= 1
            }),
            Property::<Self>::always(ONE_MOUNT, |_, state| state.writers().count_ones() <= 1),
            Property::<Self>::always(FENCE_HOLDS, |model, state| {
                (0..3).all(|node| {
                    state.writers() >> node & 1 == 0 || !model.has(state, node, AzAttachment::is_fenced_off)
                })
            }),
            Property::<Self>::sometimes(PREEMPTED, |_, state| state.mounts == 0b011),
            Property::<Self>::always(NOT_PULLED, |_, state| !state.pulled),
            Property::<Self>::sometimes(PROMOTED, |model, state| {
                model.has(state, 1, |record| went_from(record, Role::Replica))
            }),
            Property::<Self>::sometimes(DEMOTED, |model, state| {
                model.has(state, 0, |record| went_from(record, Role::Primary))
            }),
            Property::<Self>::sometimes(LOST, |_, state| {
                state.controllers.iter().any(|controller| controller.delayed.contains(&DOOMED))
            }),
            Property::<Self>::sometimes(MOVED, |_, state| state.mounts > 1),
            Property::<Self>::sometimes(FENCED, |model, state| {
                state.mounts > 1 && model.has(state, 0, AzAttachment::is_fenced_off)
            }),
        ]
    }
}

/// The violations and the examples found, each with its trace. It stops early only if `until` is met.
fn explore(bounds: Bounds, removed: Removed, until: HasDiscoveries) -> BTreeMap<&'static str, String> {
    let model = OneWriter(Mutex::new(System::new(bounds, removed)));
    let checker = model.checker().finish_when(until).spawn_bfs().join();
    println!(
        "{bounds:?}, {removed:?} removed: {} states, {} transitions, depth {}, {} views planned",
        checker.unique_state_count(),
        checker.state_count(),
        checker.max_depth(),
        checker.model().system().oracle.views()
    );
    checker.discoveries().into_iter().map(|(name, path)| (name, checker.model().describe(path))).collect()
}

fn holds(bounds: Bounds, reached: &[&str]) {
    let found = explore(bounds, Removed::Nothing, HasDiscoveries::AnyFailures);
    for promise in [ONE_PRIMARY, ONE_GRANT, ONE_MOUNT, NOT_PULLED, FENCE_HOLDS] {
        assert!(!found.contains_key(promise), "not {promise}:\n{}", found[promise]);
    }
    for example in reached {
        assert!(found.contains_key(example), "never reached: {example}");
    }
}

fn breaks(bounds: Bounds, removed: Removed, promises: &[&'static str]) {
    let found = explore(bounds, removed, HasDiscoveries::AllOf(promises.iter().copied().collect()));
    for promise in promises {
        println!("not {promise}:\n{}", found.get(promise).unwrap_or_else(|| panic!("still {promise}")));
    }
}

fn a_move() -> Bounds {
    Bounds { stops: 1, starts: 1, ..Bounds::default() }
}

#[test]
fn late_writes_leave_one_writer() {
    holds(Bounds { anywhere: true, delays: 1, ..a_move() }, &[PROMOTED, DEMOTED, LOST, MOVED]);
}

#[test]
fn stale_caches_and_old_reads_leave_one_writer() {
    holds(Bounds { stalls: 1, stale_plans: Some(1), ..a_move() }, &[DEMOTED, MOVED]);
    holds(Bounds { blackouts: 1, stale_plans: Some(1), ..a_move() }, &[DEMOTED, MOVED]);
    holds(Bounds { anywhere: true, old_reads: 1, ..a_move() }, &[DEMOTED, MOVED]);
}

#[test]
fn a_crash_leaves_one_writer() {
    holds(Bounds { anywhere: true, crashes: 1, ..a_move() }, &[DEMOTED, MOVED]);
}

#[test]
fn role_edits_leave_one_writer() {
    holds(Bounds { stops: 1, edits: 2, delays: 1, ..Bounds::default() }, &[PROMOTED, DEMOTED, LOST]);
}

#[test]
fn a_node_that_goes_with_its_mount_leaves_one_writer() {
    holds(Bounds { anywhere: true, losses: 1, ..a_move() }, &[PROMOTED, MOVED]);
}

#[test]
fn a_fence_leaves_one_writer() {
    holds(Bounds { silences: 1, ..a_move() }, &[PROMOTED, FENCED]);
}

#[test]
fn direct_attach_leaves_one_writer() {
    let direct = Bounds { direct: true, ..a_move() };
    holds(Bounds { anywhere: true, delays: 1, ..direct }, &[PROMOTED, DEMOTED, LOST, MOVED]);
    holds(Bounds { stalls: 1, stale_plans: Some(1), ..direct }, &[DEMOTED, MOVED]);
    holds(Bounds { crashes: 1, restarts: 1, ..direct }, &[DEMOTED, MOVED]);
    holds(Bounds { silences: 1, ..direct }, &[FENCED]);
    holds(Bounds { restores: 1, ..direct }, &[DEMOTED, MOVED]);
    breaks(direct, Removed::Safeguard(Safeguard::SoleWriter), &[ONE_MOUNT]);
}

fn an_armed_fence() -> Bounds {
    Bounds { armed: true, silences: 1, ..a_move() }
}

#[test]
fn a_move_of_an_armed_disk_leaves_one_writer_wherever_a_plugin_is_paused() {
    holds(Bounds { armed: true, pauses: 1, ..a_move() }, &[DEMOTED, MOVED]);
}

#[test]
fn a_paused_plugin_a_vanished_key_or_a_refused_preempt_confirms_no_false_fence() {
    let fence = Bounds { armed: true, silences: 1, ..Bounds::default() };
    for bounds in
        [Bounds { pauses: 1, ..fence }, Bounds { vanishes: 1, ..fence }, Bounds { swallows: 1, thaws: 1, ..fence }]
    {
        holds(bounds, &[]);
    }
}

#[test]
fn without_the_abort_the_read_back_or_the_epoch_check_a_fenced_node_writes() {
    breaks(an_armed_fence(), Removed::Safeguard(Safeguard::Abort), &[FENCE_HOLDS]);
    breaks(Bounds { swallows: 1, ..an_armed_fence() }, Removed::Safeguard(Safeguard::ReadBack), &[FENCE_HOLDS]);
    breaks(Bounds { pauses: 1, ..an_armed_fence() }, Removed::Safeguard(Safeguard::ReservationEpoch), &[FENCE_HOLDS]);
}

#[test]
fn a_kubelet_that_forgets_its_mount_leaves_one_writer() {
    holds(Bounds { anywhere: true, restarts: 1, ..a_move() }, &[PROMOTED, DEMOTED, MOVED]);
}

#[test]
fn a_restored_etcd_leaves_one_writer() {
    holds(Bounds { restores: 1, ..a_move() }, &[DEMOTED, MOVED]);
}

#[test]
fn a_second_node_for_one_vm_leaves_one_writer_and_its_disk() {
    holds(Bounds { anywhere: true, same_vm: true, ..a_move() }, &[DEMOTED, MOVED]);
}

#[test]
fn without_the_look_at_replicas_a_restored_etcd_gives_two_writers() {
    breaks(Bounds { restores: 1, ..a_move() }, Removed::Safeguard(Safeguard::Contention), &[ONE_MOUNT]);
}

#[test]
fn without_deciding_by_vm_a_mounted_disk_is_detached() {
    let bounds = Bounds { anywhere: true, same_vm: true, stops: 2, ..a_move() };
    breaks(bounds, Removed::Safeguard(Safeguard::SameVm), &[NOT_PULLED]);
}

#[test]
fn without_the_check_for_other_writers_there_are_two() {
    breaks(a_move(), Removed::Safeguard(Safeguard::SoleWriter), &[ONE_GRANT, ONE_PRIMARY, ONE_MOUNT]);
}

#[test]
fn without_evidence_of_an_unstage_two_nodes_write() {
    breaks(Bounds { restarts: 1, ..a_move() }, Removed::Safeguard(Safeguard::UnstageEvidence), &[ONE_MOUNT]);
}

#[test]
fn without_the_fence_two_nodes_write() {
    breaks(Bounds { silences: 1, ..a_move() }, Removed::Safeguard(Safeguard::Fence), &[ONE_MOUNT]);
}

#[test]
fn without_compare_and_swap_there_are_two_primaries() {
    breaks(Bounds { delays: 1, ..a_move() }, Removed::CompareAndSwap, &[ONE_PRIMARY]);
}

/// `MODEL_BOUNDS` takes the place of the list.
#[test]
#[ignore = "takes minutes"]
fn wider_bounds_leave_one_writer() {
    if let Ok(json) = std::env::var("MODEL_BOUNDS") {
        return holds(Bounds::parse(&json), &[]);
    }
    holds(an_armed_fence(), &[PREEMPTED]);
    holds(Bounds { direct: true, ..an_armed_fence() }, &[PREEMPTED]);
    for bounds in [
        Bounds { direct: true, stops: 2, starts: 2, edits: 1, ..Bounds::default() },
        Bounds { direct: true, losses: 1, delays: 1, ..a_move() },
        Bounds { stops: 2, starts: 2, delays: 1, ..Bounds::default() },
        Bounds { anywhere: true, delays: 1, crashes: 1, ..a_move() },
        Bounds { edits: 1, delays: 1, ..a_move() },
        Bounds { losses: 1, delays: 1, ..a_move() },
        Bounds { silences: 1, delays: 1, ..a_move() },
        Bounds { armed: true, silences: 1, thaws: 1, pauses: 1, vanishes: 1, swallows: 1, ..Bounds::default() },
        Bounds { stalls: 1, stale_plans: Some(3), ..a_move() },
        Bounds { blackouts: 1, stale_plans: Some(1), delays: 1, ..a_move() },
        Bounds { restarts: 1, delays: 1, ..a_move() },
        Bounds { cold: true, losses: 1, old_reads: 1, ..a_move() },
    ] {
        holds(bounds, &[]);
    }
}
