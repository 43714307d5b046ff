//! All that is true in one run, and its only source of chance.

use std::{
    collections::BTreeMap,
    fmt::Write,
    hash::{DefaultHasher, Hash},
    ops::Range,
    sync::Arc,
    time::Duration,
};

use diskmoor_core::config::DEFAULT_FENCE_AFTER;
use fastrand::Rng;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use crate::{
    api::Store,
    checks::{History, Promise, Violation},
    cloud::CloudState,
    cluster::{App, Controllers, Kubelet},
    coverage::Coverage,
    fault_rates::{Fault, FaultRates},
    process::Process,
};

pub(crate) const DRIVER: &str = diskmoor_api::keys::AZURE_DRIVER;
pub(crate) const NAMESPACE: &str = diskmoor_api::keys::DEFAULT_NAMESPACE;
/// A request to the cloud lands within this time or never, unless it creates a disk.
pub(crate) const CLOUD_TIMEOUT: Duration = Duration::from_secs(40);
pub(crate) const AUDIT_INTERVAL: Duration = Duration::from_secs(20);
const EPOCH: Timestamp = Timestamp::constant(1_800_000_000, 0);

pub(crate) type Shared = Arc<Mutex<World>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Actor {
    /// The controller with this number.
    Controller(usize),
    Kubernetes,
    Operator,
}

pub(crate) struct World {
    pub(crate) rng: Rng,
    pub(crate) fault_rates: FaultRates,
    pub(crate) api: Store,
    pub(crate) cloud: CloudState,
    pub(crate) kubelets: BTreeMap<String, Kubelet>,
    pub(crate) controllers: Controllers,
    pub(crate) apps: Vec<App>,
    pub(crate) processes: Vec<Process>,
    /// How many controllers stand for election. With none, one acts without it.
    pub(crate) candidates: usize,
    /// The kubelets' backoff keeps a controller that has ended from starting again until then.
    pub(crate) no_restart_until: Duration,
    pub(crate) fence_after: Duration,
    /// The cluster begins with direct attach.
    pub(crate) starts_direct: bool,
    pub(crate) history: History,
    /// Faults have stopped.
    pub(crate) faults_stopped: bool,
    /// Requests that were given up and have yet to land.
    pub(crate) on_the_way: usize,
    /// Wakes the cluster's models.
    pub(crate) changed: Arc<Notify>,
    pub(crate) coverage: Coverage,
    pub(crate) violation: Option<Violation>,
    /// The digest of every step and its time.
    pub(crate) digest: DefaultHasher,
    pub(crate) trace: Option<String>,
    start: Instant,
}

/// Adds a line to the trace, and costs nothing without one.
macro_rules! trace {
    ($world:expr, $($text:tt)*) => {
        if $world.trace.is_some() {
            let line = format!($($text)*);
            $world.write_line(&line);
        }
    };
}
pub(crate) use trace;

impl World {
    pub(crate) fn new(seed: u64, traced: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        Self {
            fault_rates: FaultRates::default(),
            api: Store::default(),
            cloud: CloudState::draw(&mut rng),
            kubelets: BTreeMap::new(),
            controllers: Controllers::default(),
            apps: Vec::new(),
            processes: Vec::new(),
            candidates: [0, 0, 0, 0, 0, 0, 1, 2][rng.usize(..8)],
            no_restart_until: Duration::ZERO,
            fence_after: DEFAULT_FENCE_AFTER,
            starts_direct: false,
            history: History::default(),
            faults_stopped: false,
            on_the_way: 0,
            changed: Arc::default(),
            coverage: Coverage::default(),
            violation: None,
            digest: DefaultHasher::new(),
            trace: traced.then(String::new),
            start: Instant::now(),
            rng,
        }
    }

    /// The time since the start.
    pub(crate) fn now(&self) -> Duration {
        self.start.elapsed()
    }

    pub(crate) fn timestamp(&self) -> Timestamp {
        EPOCH + self.now()
    }

    pub(crate) fn chance(&mut self, chance: f32) -> bool {
        self.rng.f32() < chance
    }

    pub(crate) fn millis(&mut self, range: Range<u64>) -> Duration {
        Duration::from_millis(self.rng.u64(range))
    }

    pub(crate) fn pick<T>(&mut self, choices: impl IntoIterator<Item = T>) -> Option<T> {
        self.rng.choice(Vec::from_iter(choices))
    }

    pub(crate) fn strikes(&mut self, fault: Fault) -> bool {
        let chance = self.fault_rates.chance(fault);
        let strikes = chance > 0.0 && self.chance(chance);
        if strikes {
            *self.coverage.events.entry(fault.name()).or_default() += 1;
            trace!(self, "fault: {}", fault.name());
        }
        strikes
    }

    /// Follows every change to the truth.
    pub(crate) fn step(&mut self, what: impl Hash) {
        (what, self.now()).hash(&mut self.digest);
        self.coverage.steps += 1;
        self.changed.notify_one();
        self.check_writers();
    }

    /// Notes a violation. Only the first counts, since the rest may follow from it.
    pub(crate) fn violate(&mut self, promise: Promise, detail: String) {
        if self.violation.is_none() {
            trace!(self, "VIOLATION: {detail}");
            self.violation = Some(Violation { promise, detail, at: self.now() });
        }
    }

    pub(crate) fn write_line(&mut self, line: &str) {
        let seconds = self.now().as_secs_f64();
        if let Some(trace) = self.trace.as_mut().filter(|_| self.violation.is_none()) {
            let _ = writeln!(trace, "{seconds:8.3}  {line}");
        }
    }
}

/// Carries out a request that its sender has given up on.
pub(crate) fn land_later(
    shared: &Shared,
    world: &mut World,
    delay: Duration,
    land: impl FnOnce(&mut World) + Send + 'static,
) {
    world.on_the_way += 1;
    let shared = shared.clone();
    tokio::spawn(async move {
        tokio::time::sleep(delay).await;
        let mut world = shared.lock();
        world.on_the_way -= 1;
        trace!(world, "a request that was sent {:.1} s ago lands", delay.as_secs_f64());
        land(&mut world);
    });
}
