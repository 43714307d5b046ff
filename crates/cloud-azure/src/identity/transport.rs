//! Carries the identity SDK's requests over our HTTP client, and makes up for what the SDK cannot do.
//!
//! It knows neither AD FS's token path nor lifetimes sent as strings. Its errors quote the token service's
//! replies, so none of them is ever shown: a [`TokenError`] of ours travels inside them instead.

use async_trait::async_trait;
use azure_core::{
    error::ErrorKind,
    http::{AsyncRawResponse, Body, HttpClient, Method, Request, headers::Headers},
};
use diskmoor_cloud::Authority;
use diskmoor_types::CloudError;
use reqwest::header::{HeaderName, HeaderValue};
use serde_json::Value;
use url::Url;

use crate::http::{Bounds, Http, HttpError, Reply};

#[derive(Clone, Debug, thiserror::Error)]
pub(super) enum TokenError {
    #[error("it was refused ({0})")]
    Refused(String),
    #[error("{0}")]
    Credential(String),
    #[error("this kind of host is not supported; unset IDENTITY_ENDPOINT and MSI_ENDPOINT, or use another identity")]
    Unsupported,
    #[error(transparent)]
    Http(HttpError),
    #[error("the token service is busy or down; this usually passes")]
    Unavailable,
    #[error("the token service's answer holds no token; check the cloud's login endpoint and any proxy")]
    Unreadable,
    #[error(transparent)]
    NotLeader(CloudError),
}

impl From<TokenError> for azure_core::Error {
    fn from(error: TokenError) -> Self {
        Self::new(ErrorKind::Credential, error)
    }
}

impl TokenError {
    pub(super) fn behind(error: &azure_core::Error) -> Self {
        let mut layers = std::iter::successors(Some(error), |layer| layer.downcast_ref::<azure_core::Error>());
        let ours = |layer: &azure_core::Error| {
            layer.downcast_ref::<Self>().cloned().or_else(|| layer.http_status().map(|_| Self::Unavailable))
        };
        layers.find_map(ours).unwrap_or(Self::Unreadable)
    }
}

#[derive(Debug)]
pub(crate) struct TokenTransport {
    pub(crate) http: Http,
    pub(crate) authority: Authority,
    /// Where tokens come from. `None` for a managed identity, whose address the SDK knows.
    pub(crate) token_url: Option<Url>,
}

#[async_trait]
impl HttpClient for TokenTransport {
    async fn execute_request(&self, request: &Request) -> azure_core::Result<AsyncRawResponse> {
        let method = if request.method() == Method::Post { reqwest::Method::POST } else { reqwest::Method::GET };
        let mut outgoing = reqwest::Request::new(method, self.token_url.as_ref().unwrap_or(request.url()).clone());
        for (name, value) in request.headers().iter() {
            if let (Ok(name), Ok(value)) = (HeaderName::try_from(name.as_str()), HeaderValue::try_from(value.as_str()))
            {
                outgoing.headers_mut().insert(name, value);
            }
        }
        if let Body::Bytes(bytes) = request.body()
            && !bytes.is_empty()
        {
            *outgoing.body_mut() = Some(bytes.clone().into());
        }
        self.authority.check().map_err(TokenError::NotLeader)?;
        let reply = self.http.send(outgoing, Bounds::READ).await.map_err(TokenError::Http)?;
        let status = reply.status.as_u16();
        let body = match status {
            200..=299 => with_numeric_lifetime(&reply.body).ok_or(TokenError::Unreadable)?,
            // The SDK retries these as the instance metadata service asks.
            404 | 410 | 429 | 500.. if self.token_url.is_none() => String::new(),
            408 | 429 | 500.. => return Err(TokenError::Unavailable.into()),
            _ => return Err(TokenError::Refused(reason(&reply)).into()),
        };
        Ok(AsyncRawResponse::from_bytes(status.into(), Headers::new(), body))
    }
}

fn with_numeric_lifetime(body: &[u8]) -> Option<String> {
    let mut fields: serde_json::Map<String, Value> = serde_json::from_slice(body).ok()?;
    let stated = fields.get("expires_in").and_then(|value| value.as_u64().or_else(|| value.as_str()?.parse().ok()));
    // The SDK's date arithmetic panics on an absurd lifetime.
    fields.insert("expires_in".to_owned(), stated.unwrap_or(600).min(86_400).into());
    fields.remove("ext_expires_in");
    Some(Value::Object(fields).to_string())
}

/// The codes in a refusal. Its prose is left out: it changes with each attempt, and can repeat what was sent.
fn reason(reply: &Reply) -> String {
    let body: Value = serde_json::from_slice(&reply.body).unwrap_or_default();
    tracing::info!(trace_id = body["trace_id"].as_str(), "the token service refused to sign us in");
    let mut reason = format!("HTTP {}", reply.status.as_u16());
    let is_code = |code: &&str| code.len() <= 40 && code.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_');
    if let Some(code) = body["error"].as_str().filter(is_code) {
        reason = format!("{reason}, {code}");
    }
    let in_prose = || body["error_description"].as_str()?.strip_prefix("AADSTS")?.split(':').next()?.parse().ok();
    let Some(number) = body["error_codes"][0].as_u64().or_else(in_prose) else { return reason };
    let meaning = match number {
        7_000_215 => ": the secret is wrong",
        7_000_222 => ": the secret has expired",
        700_016 => ": the tenant has no such application",
        90_002 => ": there is no such tenant",
        70_021 | 700_211 | 700_213 => ": no federated credential matches the service account",
        700_024 => ": the assertion has expired",
        700_027 => ": the certificate is unknown or has expired",
        _ => "",
    };
    format!("{reason}, AADSTS{number}{meaning}")
}
