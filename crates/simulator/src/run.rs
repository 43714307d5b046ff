//! One seed's run: a time of actions and faults, and then a time without, in which everything has to come to rest.

use std::{
    cell::RefCell,
    hash::Hasher,
    sync::{Arc, Once},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use crate::{
    actions::ActionSet,
    checks::{Promise, Violation},
    coverage::Coverage,
    fault_rates::FaultRates,
    world::{AUDIT_INTERVAL, Shared, World, trace},
};

/// Well past the longest wait that the controller imposes on itself.
const WAIT_TIMEOUT: Duration = Duration::from_secs(1800);
const LOOK: Duration = Duration::from_secs(3);

#[derive(Debug)]
pub struct Outcome {
    pub violation: Option<Violation>,
    pub coverage: Coverage,
    /// A digest that is the same for two runs only if they took the same steps at the same times, and stored the same
    /// objects.
    pub digest: u64,
    /// The run's trace, which is empty unless it was asked for.
    pub trace: String,
}

thread_local! {
    /// The first panic in the run on this thread. Tokio would keep a task's to itself.
    static PANIC: RefCell<Option<Option<String>>> = const { RefCell::new(None) };
}

/// Odd seeds begin with direct attach.
pub fn run(seed: u64, traced: bool) -> Outcome {
    run_favouring(seed, traced, &[])
}

/// As [`run`], and the actions with these names happen far more often.
pub fn run_favouring(seed: u64, traced: bool, favoured: &[&str]) -> Outcome {
    let prepare = |world: &mut World| world.starts_direct = seed % 2 == 1;
    run_script(seed, traced, prepare, async |shared| storm(shared, None, favoured).await)
}

/// Runs one seed with only the actions and faults that `focus` names, and with no election unless `prepare` asks for one.
#[cfg(test)]
pub(crate) fn run_in(seed: u64, traced: bool, focus: &[&str], prepare: impl FnOnce(&mut World)) -> Outcome {
    let prepare = |world: &mut World| {
        world.candidates = 0;
        prepare(world);
    };
    run_script(seed, traced, prepare, async |shared| storm(shared, Some(focus), &[]).await)
}

/// A run in which `script` takes the place of the random actions.
pub(crate) fn run_script(
    seed: u64,
    traced: bool,
    prepare: impl FnOnce(&mut World),
    script: impl AsyncFnOnce(&Shared),
) -> Outcome {
    note_panics();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.expect("a runtime without I/O").block_on(async {
        let shared = Arc::new(Mutex::new(World::new(seed, traced)));
        prepare(&mut shared.lock());
        shared.lock().set_up(&shared);
        tokio::spawn(keep_cluster_going(shared.clone()));
        script(&shared).await;
        faults_stopped(&shared).await;

        let mut world = shared.lock();
        if let Some(panic) = PANIC.take().flatten() {
            world.violate(Promise::AnyCrashIsSafe, panic);
        }
        world.coverage.virtual_time = world.now();
        // They hold the world, which holds them.
        world.living().into_iter().for_each(|process| world.kill(process));
        Outcome {
            violation: world.violation.take(),
            coverage: std::mem::take(&mut world.coverage),
            digest: world.digest.finish(),
            trace: world.trace.take().unwrap_or_default(),
        }
    })
}

fn note_panics() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            PANIC.with_borrow_mut(|run| {
                if let Some(first) = run {
                    first.get_or_insert(panic.to_string());
                }
            });
            report(panic);
        }));
    });
    PANIC.set(Some(None));
}

/// The models look again shortly after each change, and every second for their timers.
async fn keep_cluster_going(shared: Shared) {
    let change = shared.lock().changed.clone();
    loop {
        let changed = timeout(Duration::from_secs(1), change.notified()).await.is_ok();
        if changed {
            let reaction = shared.lock().millis(1..200);
            sleep(reaction).await;
        }
        let mut world = shared.lock();
        world.supervise(&shared);
        world.run_cluster(changed);
    }
}

async fn storm(shared: &Shared, focus: Option<&[&str]>, favoured: &[&str]) {
    let (mut action_set, fault_rates, count, outage_length) = {
        let world = &mut *shared.lock();
        let mut action_set = focus.map_or_else(|| ActionSet::draw(&mut world.rng), ActionSet::of);
        action_set.favour(favoured);
        let fault_rates = focus.map_or_else(|| FaultRates::draw(&mut world.rng), FaultRates::of);
        (action_set, fault_rates, world.rng.u8(4..20), world.millis(0..15_000))
    };
    sleep(outage_length).await;
    shared.lock().fault_rates = fault_rates;
    for _ in 0..count {
        let gap = {
            let mut world = shared.lock();
            if world.violation.is_some() {
                return;
            }
            action_set.perform(&mut world, shared);
            let longest = world.pick([100, 2_000, 10_000, 40_000]).unwrap_or(1);
            world.millis(0..longest)
        };
        sleep(gap).await;
    }
}

async fn faults_stopped(shared: &Shared) {
    let began = {
        let mut world = shared.lock();
        trace!(world, "faults stop");
        world.end_storm();
        world.now()
    };
    let mut unfinished = (began, String::new());
    loop {
        sleep(LOOK).await;
        let mut world = shared.lock();
        world.check_explanations(began);
        world.repair();
        unfinished = world.unfinished().map_or(unfinished, |cause| (world.now(), cause));
        if world.history.last_write > unfinished.0 {
            unfinished = (world.history.last_write, "the controller keeps writing".into());
        }
        if world.now() > began + WAIT_TIMEOUT {
            let detail = format!("{} s after the last fault, {}", WAIT_TIMEOUT.as_secs(), unfinished.1);
            world.violate(Promise::AnyCrashIsSafe, detail);
        }
        // It has to stay still through two audits.
        if world.violation.is_some() || world.now() > unfinished.0 + 2 * AUDIT_INTERVAL {
            return;
        }
    }
}
