//! Delays between attempts. They follow from stored facts, so neither a watch event nor a restart resets them.

use std::time::Duration;

use diskmoor_types::{CloudError, ErrorKind};
use sha2::{Digest, Sha256};

const FIRST: Duration = Duration::from_secs(1);
pub const LONGEST: Duration = Duration::from_secs(300);

/// The delay after the given number of failures in a row: doubling from 1 s up to `cap`, less up to a quarter.
/// The jitter comes from `seed`, so that objects which failed together do not retry together.
pub fn after_failures(failures: u32, cap: Duration, seed: &str) -> Duration {
    let full = FIRST.saturating_mul(1 << failures.saturating_sub(1).min(20)).min(cap);
    let digest = Sha256::new().chain_update(seed).chain_update(failures.to_le_bytes()).finalize();
    full - full / 4 * u32::from(digest[0]) / 255
}

/// The delay of [`after_failures`], and never less than the cloud asked for.
pub fn after_error(error: &CloudError, failures: u32, cap: Duration, seed: &str) -> Duration {
    let asked = if let ErrorKind::Throttled { retry_after } = error.kind { retry_after } else { Duration::ZERO };
    after_failures(failures, cap, seed).max(asked)
}

/// How soon to look again at something that has kept a request waiting for `waited`.
pub fn after_waiting(waited: Duration) -> Duration {
    (waited / 2).clamp(FIRST, Duration::from_secs(60))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn delays_grow_until_the_cap(failures: u32, seed: String) {
            let delay = after_failures(failures, LONGEST, &seed);
            prop_assert!(delay >= FIRST * 3 / 4 && delay <= LONGEST);
            let early = 1 + failures % 8;
            prop_assert!(after_failures(early, LONGEST, &seed) < after_failures(early + 1, LONGEST, &seed));
        }
    }

    #[test]
    fn objects_that_fail_together_retry_apart() {
        let delays: BTreeSet<_> = (0..20).map(|n| after_failures(3, LONGEST, &n.to_string())).collect();
        assert!(delays.len() > 15, "{delays:?}");
    }
}
