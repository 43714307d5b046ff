//! Following an accepted write to its end.
//!
//! Even a 200 that already lists the new disk is only the start. The outcome comes from the
//! `Azure-AsyncOperation` URL, else from `Location`, else from the resource's own state.

use std::time::Duration;

use async_trait::async_trait;
use diskmoor_types::{CloudError, ErrorKind, Priority};
use jiff::Timestamp;
use reqwest::StatusCode;
use serde_json::Value;
use tokio::time::{Instant, sleep};
use url::Url;

use super::{
    Arm, Call,
    durations::Durations,
    fault::{Failure, Fault},
    limits::{Cost, Policy},
};
use crate::http::Reply;

/// Polls that may fail in a row. With their pauses, that rides out about a minute.
const MOST_FAILURES: u32 = 12;
/// The longest pause after a poll that failed.
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

/// The resource that a write went to.
#[async_trait]
pub(crate) trait Written: Sync {
    /// What the write is for, in messages, such as "create disk data-0".
    fn purpose(&self) -> String;
    fn subscription(&self) -> &str;
    fn error(&self, failure: Failure) -> CloudError;
    /// The limit that [`Self::look`] has to stay within.
    fn pace(&self) -> Policy;
    /// Reads the resource, and judges the write by its state.
    async fn look(&self) -> Result<Progress, CloudError>;
}

pub(crate) struct Operation<'a> {
    pub(crate) arm: &'a Arm,
    pub(crate) written: &'a dyn Written,
    pub(crate) priority: Priority,
}

/// What an operation's polls are timed by.
#[derive(Clone, Copy)]
pub(crate) struct Timing<'a> {
    /// The durations of the operations of its kind.
    pub(crate) durations: &'a Durations,
    /// When Azure began it, as nearly as that is known.
    pub(crate) began: Instant,
}

enum Monitor {
    Status(Url),
    Location(Url),
    Resource,
}

pub(crate) enum Progress {
    Done,
    /// The operation is done, and Azure says that it took this long.
    DoneIn(Duration),
    Failed(CloudError),
    Running {
        retry_after: Option<Duration>,
    },
    /// The poll told us nothing, but the next may.
    Unknown {
        error: CloudError,
        retry_after: Option<Duration>,
    },
    /// The operation's URL has expired, or our role may not read it.
    Unreadable,
}

impl Operation<'_> {
    pub(crate) async fn follow(&self, accepted: Reply) -> Result<(), CloudError> {
        self.follow_timed(accepted, None).await
    }

    /// Follows it, and with `timing` aims a poll at when such operations usually end.
    pub(crate) async fn follow_timed(&self, accepted: Reply, timing: Option<Timing<'_>>) -> Result<(), CloudError> {
        let pause = accepted.retry_after().unwrap_or_default().min(Policy::GetOperation.sustainable_interval());
        // Without `Retry-After`, polls are frequent enough as they are.
        self.poll(self.monitor(&accepted), pause, timing.filter(|_| !pause.is_zero())).await
    }

    /// Follows it by the resource's state alone.
    pub(crate) async fn watch(&self) -> Result<(), CloudError> {
        self.poll(Monitor::Resource, Duration::ZERO, None).await
    }

    async fn poll(
        &self,
        mut monitor: Monitor,
        mut pause: Duration,
        timing: Option<Timing<'_>>,
    ) -> Result<(), CloudError> {
        let began = Instant::now();
        let (mut failures, mut seen_running) = (0, Duration::ZERO);
        loop {
            if !pause.is_zero() {
                sleep(pause).await;
            }
            if let Some(Timing { durations, began }) = timing {
                sleep(durations.delay(began.elapsed(), pause)).await;
            }
            self.arm.authority.wait_out_lapse().await;
            let age = timing.map(|timing| timing.began.elapsed()).unwrap_or_default();
            let (progress, policy) = match &monitor {
                Monitor::Status(url) => (self.poll_status(url).await, Policy::GetOperation),
                Monitor::Location(url) => (self.poll_location(url).await, Policy::GetOperation),
                Monitor::Resource => (self.poll_resource().await, self.written.pace()),
            };
            pause = match progress {
                Progress::Done => return Ok(()),
                Progress::DoneIn(took) => {
                    if let Some(timing) = timing {
                        timing.durations.note(took, seen_running);
                    }
                    return Ok(());
                }
                Progress::Failed(error) => return Err(error),
                Progress::Running { retry_after } => {
                    (failures, seen_running) = (0, age);
                    next_pause(began.elapsed(), retry_after, policy.sustainable_interval())
                }
                Progress::Unknown { error, retry_after } => {
                    failures += 1;
                    self.arm.authority.wait_out_lapse().await;
                    if failures >= MOST_FAILURES || !self.arm.authority.is_held() {
                        return Err(error);
                    }
                    Duration::from_millis(50 << failures).max(retry_after.unwrap_or_default()).min(LONGEST_PAUSE)
                }
                Progress::Unreadable => {
                    monitor = self.watch_instead();
                    Duration::ZERO
                }
            };
        }
    }

    fn monitor(&self, accepted: &Reply) -> Monitor {
        let link = |header| self.arm.link(accepted.header(header)?);
        let linked = link("azure-asyncoperation").map(Monitor::Status).or_else(|| {
            // With any other status, `Location` is the resource itself, whose 200 would prove nothing.
            link("location").filter(|_| accepted.status == StatusCode::ACCEPTED).map(Monitor::Location)
        });
        linked.unwrap_or_else(|| self.watch_instead())
    }

    fn watch_instead(&self) -> Monitor {
        tracing::info!(call = self.written.purpose(), "no operation to follow on ARM's origin; watching the resource");
        Monitor::Resource
    }

    async fn ask(&self, url: &Url) -> (Result<Reply, Failure>, Call) {
        let cost = Cost::new(Policy::GetOperation, self.written.subscription(), url.path());
        let call = Call::get(url.clone(), cost, self.priority, self.written.purpose());
        (self.arm.attempt(&call).await, call)
    }

    async fn poll_status(&self, url: &Url) -> Progress {
        let (reply, call) = match self.ask(url).await {
            (Ok(reply), call) => (reply, call),
            (Err(Failure::Refused(fault)), _) if matches!(fault.status, Some(300..=400 | 403..=405 | 410)) => {
                return Progress::Unreadable;
            }
            (Err(failure), _) => return self.unknown(failure),
        };
        let body: Value = serde_json::from_slice(&reply.body).unwrap_or_default();
        match body["status"].as_str().map(str::to_ascii_lowercase).as_deref() {
            Some("succeeded") => reported_duration(&body).map_or(Progress::Done, Progress::DoneIn),
            Some("failed" | "canceled") => {
                let fault = Fault::of_operation(&body["error"]);
                tracing::info!(operation = url.path(), code = fault.code(), "an operation ended badly");
                Progress::Failed(self.written.error(Failure::Refused(Box::new(fault))))
            }
            Some(_) => Progress::Running { retry_after: reply.retry_after() },
            None => Progress::Unknown { error: call.unreadable(), retry_after: reply.retry_after() },
        }
    }

    /// Polls a `Location` URL, where the operation's failure and the poll's own look alike. An error of Compute's is
    /// the operation's.
    async fn poll_location(&self, url: &Url) -> Progress {
        match self.ask(url).await.0 {
            Ok(reply) if reply.status == StatusCode::ACCEPTED => Progress::Running { retry_after: reply.retry_after() },
            Ok(_) => Progress::Done,
            Err(Failure::Refused(fault)) if matches!(fault.status, Some(300..=399 | 403 | 404 | 410)) => {
                Progress::Unreadable
            }
            Err(Failure::Refused(fault))
                if matches!(fault.status, Some(400 | 409 | 500)) && !fault.code().is_empty() =>
            {
                Progress::Failed(self.written.error(Failure::Refused(fault)))
            }
            Err(failure) => self.unknown(failure),
        }
    }

    async fn poll_resource(&self) -> Progress {
        self.written.look().await.unwrap_or_else(|error| match error.kind {
            ErrorKind::Throttled { retry_after } => Progress::Running { retry_after: Some(retry_after) },
            ErrorKind::Retryable => Progress::Unknown { error, retry_after: None },
            _ => Progress::Failed(error),
        })
    }

    fn unknown(&self, failure: Failure) -> Progress {
        let retry_after = match &failure {
            // The budget has paused, and holds the next poll for as long as it must.
            Failure::Refused(fault) if fault.throttled_for().is_some() => {
                return Progress::Running { retry_after: None };
            }
            Failure::Refused(fault) => fault.retry_after(),
            _ => None,
        };
        Progress::Unknown {
            error: failure.of_read(&format!("follow the call to {}", self.written.purpose())),
            retry_after,
        }
    }
}

/// How long an operation took, by the status that says that it has ended.
fn reported_duration(status: &Value) -> Option<Duration> {
    let time = |field: &str| status[field].as_str()?.parse::<Timestamp>().ok();
    time("endTime")?.duration_since(time("startTime")?).try_into().ok()
}

/// The pause after a poll that found the operation running.
fn next_pause(elapsed: Duration, retry_after: Option<Duration>, sustainable: Duration) -> Duration {
    match retry_after.filter(|asked| !asked.is_zero()) {
        // Azure asks for 2 s, which in the end empties the operation's bucket and costs up to a minute.
        Some(_) if elapsed >= Duration::from_secs(50) => sustainable,
        // Azure may ask for half a minute while an attach has seconds left. Its limit allows this pace for ever.
        Some(asked) => asked.min(sustainable),
        // Doubles up to half a second, then stays a quarter of the time spent.
        None => elapsed.clamp(Duration::from_millis(50), Duration::from_millis(500)).max(elapsed / 4).min(sustainable),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn polling_follows_retry_after_up_to_the_pace_of_the_operations_bucket_and_never_empties_that() {
        for asked in [None, Some(0), Some(2), Some(4), Some(30)].map(|seconds| seconds.map(Duration::from_secs)) {
            let (mut elapsed, mut polls) = (Duration::ZERO, 0);
            while elapsed < Duration::from_secs(3600) {
                polls += 1;
                assert!(polls <= 45 + 15 * (elapsed.as_secs() / 61), "{asked:?}: {polls} polls in {elapsed:?}");
                let pause = next_pause(elapsed, asked, Policy::GetOperation.sustainable_interval());
                let (least, most) = (asked.unwrap_or_default().min(Duration::from_secs(4)), Duration::from_secs(5));
                assert!((least..=most).contains(&pause), "{asked:?}: {pause:?}");
                elapsed += pause;
            }
        }
    }
}
