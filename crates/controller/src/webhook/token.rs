//! The bearer token by which the webhook knows the API server.
//!
//! An API server shows a webhook no credential unless its own flags say so, which a managed cluster does not allow.
//! So the token is the last segment of the path in the webhook's configuration.

use k8s_openapi::api::admissionregistration::v1::WebhookClientConfig;
use parking_lot::RwLock;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

const PREFIX: &str = "token-";

/// The token that goes with a certificate's private key, so that the two are shared, renewed and revoked together.
pub(super) fn derive(key: &str) -> String {
    let digest = Sha256::new().chain_update(PREFIX).chain_update(key).finalize();
    digest[..16].iter().fold(PREFIX.into(), |token, byte| token + &format!("{byte:02x}"))
}

/// Splits a path or a URL into the part that its author wrote, and its token if it has one.
fn split(address: &str) -> (&str, Option<&str>) {
    match address.trim_end_matches('/').rsplit_once('/') {
        // After `https:/` comes the host.
        Some((base, last)) if last.starts_with(PREFIX) && !base.ends_with('/') => (base, Some(last)),
        _ => (address.trim_end_matches('/'), None),
    }
}

fn address(config: &WebhookClientConfig) -> &str {
    config.service.as_ref().map_or(&config.url, |service| &service.path).as_deref().unwrap_or_default()
}

pub(super) fn configured(config: &WebhookClientConfig) -> Option<&str> {
    split(address(config)).1
}

/// A merge patch for `config` that makes `token` its only one.
pub(super) fn patch(config: &WebhookClientConfig, token: &str) -> Value {
    let address = format!("{}/{token}", split(address(config)).0);
    if config.service.is_some() { json!({"service": {"path": address}}) } else { json!({"url": address}) }
}

/// The tokens that this replica accepts: none until it has read the Secret. It compares their digests, so the time
/// that a refusal takes says nothing about them.
#[derive(Default)]
pub(super) struct Accepted(RwLock<Vec<[u8; 32]>>);

impl Accepted {
    pub(super) fn set(&self, tokens: impl Iterator<Item = String>) {
        *self.0.write() = tokens.map(|token| Sha256::digest(token).into()).collect();
    }

    pub(super) fn admits(&self, path: &str) -> bool {
        split(path).1.is_some_and(|token| self.0.read().contains(&Sha256::digest(token).into()))
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::serde_json;

    use super::*;

    #[test]
    fn a_token_is_appended_to_the_authors_address_and_replaces_an_earlier_one() {
        let service = |path: Value| json!({"service": {"name": "s", "namespace": "n", "path": path}});
        let cases = [
            (service(Value::Null), "/token-new"),
            (service(json!("/")), "/token-new"),
            (service(json!("/steer/token-old")), "/steer/token-new"),
            (json!({"url": "https://token-host"}), "https://token-host/token-new"),
            (json!({"url": "https://host:1/steer/"}), "https://host:1/steer/token-new"),
            (json!({"url": "https://host:1/token-old"}), "https://host:1/token-new"),
        ];
        for (config, expected) in cases {
            let patch = patch(&serde_json::from_value(config).unwrap(), "token-new");
            assert_eq!(patch.get("url").unwrap_or(&patch["service"]["path"]), expected);
        }
    }
}
