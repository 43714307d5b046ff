//! The short form, in which every benchmark is tiny and all run together. It shows that they still work, and measures nothing.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

/// The `--fence-after` of the benchmarks that wait for it.
pub const FENCE_AFTER: Duration = Duration::from_secs(8);
/// How long the cloud takes where the profile would take longer.
pub const CLOUD_TIME: Duration = Duration::from_secs(1);

static IS_ON: AtomicBool = AtomicBool::new(false);

pub fn turn_on() {
    IS_ON.store(true, Ordering::Relaxed);
}

pub fn is_on() -> bool {
    IS_ON.load(Ordering::Relaxed)
}

/// The value for the form that is running.
pub fn pick<T>(full: T, short: T) -> T {
    if is_on() { short } else { full }
}
