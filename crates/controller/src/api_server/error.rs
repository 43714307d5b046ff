//! How a call to the API server can fail, and its deadline.

use std::{fmt::Debug, time::Duration};

use kube::client::AuthError;

const API_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error("{}", describe(.0))]
    Kube(#[from] kube::Error),
    #[error("the API server did not answer in time")]
    Timeout,
    #[error("this controller is not the leader")]
    NotLeading,
    #[error("etcd has been restored, and the caches are being filled again; no action is needed")]
    Restored,
    #[error("{name} cannot be read ({cause}); correct or delete it")]
    Unreadable { name: String, cause: String },
    #[error(
        "the API server dropped part of the status, so the CRDs are not diskmoor's; run `diskmoor crds | kubectl apply -f -`"
    )]
    Pruned,
}

impl ApiError {
    pub(crate) fn status(&self) -> Option<&kube::core::Status> {
        match self {
            Self::Kube(kube::Error::Api(status)) => Some(status),
            _ => None,
        }
    }

    /// Whether the API server is away or overloaded, rather than refusing this request.
    pub(crate) fn is_outage(&self) -> bool {
        match self {
            Self::Kube(error) => is_outage(error),
            _ => matches!(self, Self::Timeout),
        }
    }

    pub(crate) fn has_code(&self, code: u16) -> bool {
        self.status().is_some_and(|status| status.code == code)
    }
}

fn describe(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) => status.message.clone(),
        other => other.to_string(),
    }
}

/// Puts a deadline on a call to the API server. The client has none of its own.
pub(crate) async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, ApiError> {
    Ok(tokio::time::timeout(API_TIMEOUT, request).await.map_err(|_| ApiError::Timeout)??)
}

/// Whether the API server is away or overloaded, rather than refusing the request.
pub fn is_outage(error: &kube::Error) -> bool {
    match error {
        kube::Error::Api(status) => status.code == 429 || status.code >= 500,
        kube::Error::Service(error) => !error.is::<AuthError>(),
        kube::Error::HyperError(_) | kube::Error::ReadEvents(_) => true,
        _ => false,
    }
}
