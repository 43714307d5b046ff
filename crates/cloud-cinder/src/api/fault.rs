//! From a failed request to its kind, its cause and a remedy.
//!
//! One status stands for many causes, and the words vary by release. So callers read the resources again to tell.

use std::time::Duration;

use diskmoor_cloud::http::{HttpError, Reply};
use diskmoor_types::{CloudError, Code, ErrorKind};
use reqwest::StatusCode;
use serde_json::Value;

use super::Service;

const MOST_CHARACTERS: usize = 400;
const DEFAULT_PAUSE: Duration = Duration::from_secs(5);

pub(crate) struct Fault {
    /// The status, if the service itself refused the request for what it asked. A proxy's 404 is no such thing.
    pub(crate) refusal: Option<StatusCode>,
    /// The error. For a refusal its message has only the cause: see [`Self::advise`].
    pub(crate) error: CloudError,
}

impl From<CloudError> for Fault {
    fn from(error: CloudError) -> Self {
        Self { refusal: None, error }
    }
}

impl Fault {
    pub(crate) fn of_reply(service: Service, write: bool, reply: &Reply) -> Self {
        let body: Value = serde_json::from_slice(&reply.body).unwrap_or_default();
        // The one key names the kind of fault.
        let (kind, detail) = body.as_object().and_then(|body| body.iter().next()).unzip();
        let said = detail.and_then(|detail| detail["message"].as_str());
        let status = reply.status;
        let cause = match said {
            Some(said) => format!("{service:?} answered {}: {}", status.as_u16(), steady(said)),
            None => format!("{service:?} answered {status}"),
        };
        // A read that fails proves nothing.
        let for_good = if write { ErrorKind::Final } else { ErrorKind::Retryable };
        let refused = |kind, code| Self { refusal: Some(status), error: CloudError::new(kind, code, &cause) };
        let other = |kind, code, remedy: &str| CloudError::new(kind, code, format!("{cause}; {remedy}")).into();
        match (status.as_u16(), said) {
            (400, Some(_)) => refused(for_good, Code::InvalidArgument),
            (404, Some(_)) if kind.is_some_and(|kind| kind == "itemNotFound") => refused(for_good, Code::NotFound),
            (409, Some(_)) => refused(ErrorKind::Retryable, Code::Aborted),
            // Despite its `retryAfter`.
            (413, Some(_)) => other(for_good, Code::ResourceExhausted, "free some of the project's quota, or raise it"),
            (401, _) => other(ErrorKind::Final, Code::Unauthenticated, "it refuses a new token, so check the cloud"),
            (403, _) => other(ErrorKind::Final, Code::PermissionDenied, "give the credential the role `member`"),
            (406, _) => other(ErrorKind::Retryable, Code::Unimplemented, "diskmoor needs OpenStack Queens or later"),
            (429, _) => throttled(reply.retry_after().unwrap_or(DEFAULT_PAUSE)).into(),
            (500.. | 408, _) => {
                let kind = if write { ErrorKind::Uncertain } else { ErrorKind::Retryable };
                other(kind, Code::Unavailable, "if this lasts, check the cloud's status")
            }
            _ => other(ErrorKind::Retryable, Code::Unavailable, "check the catalog's endpoint and any proxy"),
        }
    }

    /// Adds what to do about a refusal. Other faults have their own remedy.
    pub(crate) fn advise(mut self, remedy: &str) -> CloudError {
        if self.refusal.is_some() {
            self.error.message = format!("{}; {remedy}", self.error.message);
        }
        self.error
    }

    pub(crate) fn may_have_worked(&self) -> bool {
        self.error.kind == ErrorKind::Uncertain
    }
}

pub(super) fn of_transport(error: &HttpError, write: bool) -> CloudError {
    let kind = if write && error.may_have_arrived() { ErrorKind::Uncertain } else { ErrorKind::Retryable };
    CloudError::new(kind, Code::Unavailable, error.to_string())
}

pub(super) fn throttled(retry_after: Duration) -> CloudError {
    let message = "OpenStack has asked for fewer calls; no action is needed";
    CloudError::new(ErrorKind::Throttled { retry_after }, Code::ResourceExhausted, message)
}

pub(super) fn garbled(service: Service, fault: &str) -> CloudError {
    let message = format!("the answer of {service:?} cannot be used: {fault}; check the catalog and any proxy");
    CloudError::new(ErrorKind::Retryable, Code::Internal, message)
}

/// A service's message on one line, and without the request ids that would have each retry rewrite a status. The log
/// has those.
fn steady(said: &str) -> String {
    let words = said.split(|c: char| c.is_whitespace() || c.is_control());
    let kept: Vec<&str> =
        words.filter(|word| !word.is_empty() && !word.starts_with("req-") && *word != "(Request-ID:").collect();
    kept.join(" ").chars().take(MOST_CHARACTERS).collect::<String>().trim_end_matches('.').into()
}
