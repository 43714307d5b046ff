//! Follows what OpenStack does in the background. It has no operations to poll, only the resources themselves.

use std::time::Duration;

use diskmoor_types::{CloudError, ErrorKind};
use tokio::time::{Instant, sleep};

const SHORTEST_PAUSE: Duration = Duration::from_millis(if cfg!(test) { 5 } else { 200 });
const LONGEST_PAUSE: Duration = Duration::from_secs(3);
/// Failed reads in a row that are put up with.
const MISSES: u32 = 5;

/// Reads until `is_over` or until `limit` has passed, and gives the last reading.
pub(crate) async fn watch<T, F: Future<Output = Result<T, CloudError>>>(
    limit: Duration,
    read: impl Fn() -> F,
    is_over: impl Fn(&T) -> bool,
) -> Result<T, CloudError> {
    let (start, mut misses) = (Instant::now(), 0);
    loop {
        let mut pause = (start.elapsed() / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        match read().await {
            Ok(reading) if is_over(&reading) || start.elapsed() >= limit => return Ok(reading),
            Ok(_) => misses = 0,
            Err(error) if misses >= MISSES || start.elapsed() >= limit => return Err(error),
            Err(error) => {
                misses += 1;
                match error.kind {
                    ErrorKind::Retryable => pause = pause.max(SHORTEST_PAUSE * (1 << misses)),
                    ErrorKind::Throttled { retry_after } if retry_after < limit => pause = pause.max(retry_after),
                    _ => return Err(error),
                }
            }
        }
        sleep(pause).await;
    }
}

/// Polls after a write was accepted, when only the caller's deadline ends the wait and no failure is certain.
pub(crate) async fn follow<T, F: Future<Output = Result<T, CloudError>>>(
    read: impl Fn() -> F,
    is_over: impl Fn(&T) -> bool,
) -> Result<T, CloudError> {
    watch(Duration::MAX, read, is_over).await.map_err(uncertain)
}

pub(crate) fn uncertain(error: CloudError) -> CloudError {
    CloudError { kind: ErrorKind::Uncertain, ..error }
}
