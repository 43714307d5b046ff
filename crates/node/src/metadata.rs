//! One request to a cloud's metadata service, with a limit on its time and size.

use std::{error::Error as _, time::Duration};

/// The metadata service's address, on Azure and on OpenStack alike.
pub const METADATA_ENDPOINT: &str = "http://169.254.169.254";
pub const MAX_BYTES: usize = 1 << 20;
const TIMEOUT: Duration = Duration::from_secs(10);

pub fn client() -> reqwest::Result<reqwest::Client> {
    // The service speaks plain HTTP. The default TLS set-up would demand root certificates all the same.
    reqwest::Client::builder()
        .tls_certs_only([])
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        .timeout(TIMEOUT)
        .build()
}

/// Why the metadata service gave no usable document, as a clause about that service.
#[derive(Clone, Debug, thiserror::Error)]
pub enum MetadataError {
    #[error("{0}")]
    Transport(String),
    #[error("it answered {0}")]
    Status(reqwest::StatusCode),
    #[error("its answer is over 1 MiB")]
    TooLarge,
    #[error("its answer does not describe a VM")]
    NotAVm,
    #[error("it does not describe a server")]
    NotAServer,
    #[error("its answer is no list of Scheduled Events")]
    NotEvents,
}

pub async fn fetch(request: reqwest::RequestBuilder) -> Result<Vec<u8>, MetadataError> {
    let mut response = request.send().await.map_err(describe)?;
    if !response.status().is_success() {
        return Err(MetadataError::Status(response.status()));
    }
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(describe)? {
        body.extend_from_slice(&chunk);
        if body.len() > MAX_BYTES {
            return Err(MetadataError::TooLarge);
        }
    }
    Ok(body)
}

fn describe(error: reqwest::Error) -> MetadataError {
    let root = std::iter::successors(error.source(), |&cause| cause.source()).last();
    MetadataError::Transport(root.map_or_else(|| error.to_string(), ToString::to_string))
}
