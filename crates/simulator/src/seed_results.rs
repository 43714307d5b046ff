//! Many seeds at once, on all cores, and the report on them.

use std::{
    fmt,
    num::NonZeroUsize,
    sync::atomic::{AtomicU64, Ordering},
    thread,
    time::{Duration, Instant},
};

use crate::{Coverage, Outcome, Violation};

#[derive(Debug)]
pub struct SeedResults {
    seeds: u64,
    coverage: Coverage,
    /// The violations, each with its seed.
    broken: Vec<(u64, Violation)>,
    /// The sum of the seeds' digests.
    digest: u64,
    /// The trace of the first bad seed.
    trace: Option<(u64, String)>,
    took: Duration,
}

impl SeedResults {
    /// `run` takes a seed, and whether to trace it. With `traced`, the first seed's trace is kept in any case.
    pub fn of(first: u64, seeds: u64, traced: bool, run: impl Fn(u64, bool) -> Outcome + Sync) -> Self {
        let (start, next, digest) = (Instant::now(), AtomicU64::new(0), AtomicU64::new(0));
        let work = || {
            let (mut coverage, mut broken) = (Coverage::default(), Vec::new());
            while let Some(index) = Some(next.fetch_add(1, Ordering::Relaxed)).filter(|index| *index < seeds) {
                let seed = first.wrapping_add(index);
                let outcome = run(seed, false);
                coverage += outcome.coverage;
                digest.fetch_add(outcome.digest, Ordering::Relaxed);
                broken.extend(outcome.violation.map(|violation| (seed, violation)));
            }
            (coverage, broken)
        };
        let (mut coverage, mut broken) = (Coverage::default(), Vec::new());
        thread::scope(|scope| {
            let cores = thread::available_parallelism().map_or(1, NonZeroUsize::get);
            for worker in Vec::from_iter((0..cores).map(|_| scope.spawn(work))) {
                let (counted, found) = worker.join().expect("a model panicked");
                coverage += counted;
                broken.extend(found);
            }
        });
        broken.sort_by_key(|(seed, _)| *seed);
        let shown = traced.then_some(first).or(broken.first().map(|(seed, _)| *seed));
        let trace = shown.map(|seed| (seed, run(seed, true).trace));
        Self { seeds, coverage, broken, digest: digest.into_inner(), trace, took: start.elapsed() }
    }

    pub fn passed(&self) -> bool {
        self.broken.is_empty()
    }
}

impl fmt::Display for SeedResults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some((seed, trace)) = &self.trace {
            writeln!(f, "The trace of seed {seed}:\n{trace}")?;
        }
        writeln!(f, "{}", self.coverage)?;
        for (seed, violation) in &self.broken {
            writeln!(f, "{violation}. Replay it with --first-seed {seed} --seeds 1")?;
        }
        write!(
            f,
            "{} seeds, {} violations, {} steps checked, {:.0} virtual hours, digest {:016x}, in {:.1} s",
            self.seeds,
            self.broken.len(),
            self.coverage.steps,
            self.coverage.virtual_time.as_secs_f64() / 3600.0,
            self.digest,
            self.took.as_secs_f64()
        )
    }
}
