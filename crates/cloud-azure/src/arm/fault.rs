//! The ways in which a call fails, and what each means for a read and for a write.

use std::time::Duration;

use diskmoor_types::{CloudError, Code, DiskId, ErrorKind};
use serde_json::Value;

use super::catalogue::{self, DiskWrite};
use crate::http::{HttpError, Reply};

/// The pause after a 429 without `Retry-After`.
const DEFAULT_PAUSE: Duration = Duration::from_secs(5);

pub(crate) enum Failure {
    /// The request never left this process, for want of authority or of a token.
    Unsent(CloudError),
    /// The budget has no token for this long.
    OverBudget(Duration),
    /// Authority ran out while the request was under way.
    Abandoned(CloudError),
    Transport(HttpError),
    Refused(Box<Fault>),
}

impl Failure {
    /// Whether asking again in a moment could go better.
    pub(crate) fn is_transient(&self) -> bool {
        match self {
            Self::Unsent(_) | Self::OverBudget(_) | Self::Abandoned(_) => false,
            Self::Transport(error) => !matches!(error, HttpError::Untrusted(..) | HttpError::TooLarge(_)),
            Self::Refused(fault) => matches!(fault.status, Some(408 | 429 | 500..)),
        }
    }

    /// `disks` are those that the write names.
    pub(crate) fn of_write(self, purpose: &str, disks: &[DiskId]) -> CloudError {
        match self {
            Self::Unsent(error) => error,
            Self::OverBudget(retry_after) => {
                let message = format!(
                    "cannot {purpose} yet: Azure's rate limit for such calls is used up; this passes by itself, \
                     sooner if other clients in the subscription call less"
                );
                CloudError::new(ErrorKind::Throttled { retry_after }, Code::ResourceExhausted, message)
            }
            Self::Abandoned(error) => CloudError { kind: ErrorKind::Uncertain, ..error },
            Self::Transport(error) => {
                let kind = if error.may_have_arrived() { ErrorKind::Uncertain } else { ErrorKind::Retryable };
                let code =
                    if matches!(error, HttpError::TimedOut(_)) { Code::DeadlineExceeded } else { Code::Unavailable };
                CloudError::new(kind, code, format!("cannot {purpose}: {error}"))
            }
            Self::Refused(fault) => catalogue::classify(&fault, purpose, disks),
        }
    }

    /// The error as that of a write to a disk or a snapshot.
    pub(crate) fn of_disk_write(self, write: DiskWrite, purpose: &str) -> CloudError {
        match self {
            Self::Refused(fault) => catalogue::classify_disk_write(&fault, write, purpose),
            other => other.of_write(purpose, &[]),
        }
    }

    pub(crate) fn of_read(self, purpose: &str) -> CloudError {
        let error = self.of_write(purpose, &[]);
        if error.kind == ErrorKind::Uncertain { CloudError { kind: ErrorKind::Retryable, ..error } } else { error }
    }
}

/// An error as Azure reports it, in a reply or inside a poll. Anything else in its place has no parts.
#[derive(Debug)]
pub(crate) struct Fault {
    /// The HTTP status, which an error inside a poll's reply does not have.
    pub(crate) status: Option<u16>,
    retry_after: Option<Duration>,
    /// The error itself, then its details and its inner errors.
    pub(super) parts: Vec<Part>,
}

#[derive(Debug)]
pub(super) struct Part {
    pub(super) code: String,
    pub(super) message: String,
    pub(super) target: String,
}

impl Fault {
    pub(crate) fn of_reply(reply: &Reply) -> Self {
        let body: Value = serde_json::from_slice(&reply.body).unwrap_or_default();
        // Compute has also sent its 429s without the `error` wrapper.
        let error = if reply.status == 429 && body["error"].is_null() { &body } else { &body["error"] };
        Self { status: Some(reply.status.as_u16()), retry_after: reply.retry_after(), ..Self::of_operation(error) }
    }

    pub(crate) fn of_operation(error: &Value) -> Self {
        let mut parts = Vec::new();
        collect(error, &mut parts);
        Self { status: None, retry_after: None, parts }
    }

    pub(crate) fn code(&self) -> &str {
        self.parts.first().map_or("", |part| &part.code)
    }

    pub(crate) fn has_code(&self, codes: &[&str]) -> bool {
        self.parts.iter().any(|part| codes.iter().any(|code| code.eq_ignore_ascii_case(&part.code)))
    }

    /// `phrase` is in lower case.
    pub(crate) fn says(&self, phrase: &str) -> bool {
        self.parts.iter().any(|part| part.message.to_lowercase().contains(phrase))
    }

    /// A proxy's 404 is not absence. Nor is `SubscriptionNotFound`, which a caller without access also gets.
    pub(crate) fn is_absence(&self) -> bool {
        self.status == Some(404) && catalogue::ABSENT.iter().any(|code| code.eq_ignore_ascii_case(self.code()))
    }

    /// How long to stay away after a 429. Azure can say 0, but refused calls may count against us.
    pub(crate) fn throttled_for(&self) -> Option<Duration> {
        (self.status == Some(429)).then(|| self.retry_after.unwrap_or(DEFAULT_PAUSE).max(Duration::from_secs(1)))
    }

    pub(crate) fn retry_after(&self) -> Option<Duration> {
        self.retry_after
    }

    pub(super) fn throttled_bucket(&self) -> Option<&str> {
        let part = self.parts.iter().find(|part| part.code == "TooManyRequests" && !part.target.is_empty())?;
        Some(&part.target)
    }
}

fn collect(error: &Value, parts: &mut Vec<Part>) {
    let text = |keys: &[&str]| keys.iter().find_map(|key| error[key].as_str()).unwrap_or_default().to_owned();
    // Compute's own code for a refusal is often only in the inner error, under a general one.
    let code: String =
        text(&["code", "internalErrorCode"]).chars().filter(char::is_ascii_alphanumeric).take(80).collect();
    if code.is_empty() && parts.is_empty() {
        return;
    }
    if !code.is_empty() {
        parts.push(Part { code, message: text(&["message"]), target: text(&["target"]) });
    }
    let inner = [&error["innererror"], &error["innerError"]].into_iter().filter(|inner| inner.is_object());
    for part in error["details"].as_array().into_iter().flatten().chain(inner) {
        collect(part, parts);
    }
}
