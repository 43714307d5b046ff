//! A refusal, and the envelopes that the services put it in.

use serde_json::{Value, json};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{status}: {message}")]
pub struct ApiError {
    pub status: u16,
    pub message: String,
    /// The `Retry-After` header, in seconds.
    pub retry_after: Option<u64>,
}

pub(super) type Answer<T> = Result<T, ApiError>;

impl ApiError {
    pub(super) const MALFORMED: &str =
        "The server could not comply with the request since it is either malformed or otherwise incorrect.";

    pub fn new(status: u16, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), retry_after: None }
    }

    pub fn internal() -> Self {
        Self::new(500, "The server has either erred or is incapable of performing the requested operation.")
    }

    pub fn unavailable() -> Self {
        Self::new(503, "The server is currently unavailable. Please try again at a later time.")
    }

    pub fn forbidden() -> Self {
        Self::new(403, "Policy doesn't allow this to be performed.")
    }

    /// The services limit no rates themselves. This is a gateway in front of them.
    pub fn throttled(seconds: u64) -> Self {
        Self { retry_after: Some(seconds), ..Self::new(429, "This request was rate-limited.") }
    }

    pub(super) fn unauthorized() -> Self {
        Self::new(401, "The request you have made requires authentication.")
    }

    pub(super) fn no_route() -> Self {
        Self::new(404, "The resource could not be found.")
    }

    /// `kind` is like `Volume`.
    pub(super) fn missing(kind: &str, id: &str) -> Self {
        Self::new(404, format!("{kind} {id} could not be found."))
    }

    pub(super) fn missing_record(id: &str) -> Self {
        Self::new(404, format!("Volume attachment could not be found with filter: attachment_id = {id}."))
    }

    pub(super) fn invalid_volume(reason: impl AsRef<str>) -> Self {
        Self::new(400, format!("Invalid volume: {}", reason.as_ref()))
    }

    pub(super) fn invalid_input(reason: impl AsRef<str>) -> Self {
        Self::new(400, format!("Invalid input received: {}", reason.as_ref()))
    }

    /// A body that fails the API's JSON schema.
    pub(super) fn invalid_field(field: &str, value: &Value, why: &str) -> Self {
        let shown = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let quoted = value.as_str().map_or_else(|| shown.clone(), |text| format!("'{text}'"));
        Self::new(400, format!("Invalid input for field/attribute {field}. Value: {shown}. {quoted} {why}"))
    }

    pub(super) fn over_quota(message: String) -> Self {
        Self { retry_after: Some(0), ..Self::new(413, message) }
    }

    /// The error as Nova passes it on when Cinder has refused.
    pub(super) fn relayed(&self) -> Self {
        let request = uuid::Uuid::new_v4();
        Self::invalid_input(format!("{} (HTTP {}) (Request-ID: req-{request})", self.message, self.status))
    }

    pub(super) fn body(&self, from_keystone: bool) -> Value {
        let mut fault = json!({"code": self.status, "message": self.message});
        if from_keystone || self.status == 401 {
            let status = axum::http::StatusCode::from_u16(self.status).ok();
            fault["title"] = status.and_then(|status| status.canonical_reason()).into();
            if self.message.ends_with("cannot request a scope.") {
                fault["identity"] = json!({});
            }
            return json!({"error": fault});
        }
        if let Some(seconds) = self.retry_after {
            fault["retryAfter"] = seconds.to_string().into();
        }
        let kind = match self.status {
            400 => "badRequest",
            403 => "forbidden",
            404 => "itemNotFound",
            405 => "badMethod",
            409 => "conflictingRequest",
            413 | 429 => "overLimit",
            503 => "serviceUnavailable",
            _ => "computeFault",
        };
        json!({kind: fault})
    }
}
