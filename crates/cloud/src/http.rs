//! The one way out of a back end: HTTPS with our trust roots, no redirects, no hidden retries, and a limit on
//! every reply's time and size. Its errors never hold a URL's query, which can be signed.

use std::{
    error::Error as _,
    path::Path,
    sync::{Arc, LazyLock},
    time::Duration,
};

use reqwest::{Client, Request, StatusCode, header::HeaderMap};
use rustls::{
    RootCertStore,
    pki_types::{CertificateDer, pem::PemObject as _},
};
use tracing::{Instrument as _, field::Empty};
use url::{Host, Url};

use crate::traffic::{Ending, Requests};

#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    time: Duration,
    bytes: usize,
}

impl Bounds {
    pub const READ: Self = Self { time: Duration::from_secs(20), bytes: 4 << 20 };
    pub const WRITE: Self = Self { time: Duration::from_secs(60), bytes: 4 << 20 };
    /// The SKU list has come as one page of 20 MB.
    pub const LIST: Self = Self { time: Duration::from_secs(120), bytes: 64 << 20 };
}

/// A server's reply. It has no `Debug`, since its body can hold a token, and its headers a signed URL.
pub struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok().map(str::trim).filter(|value| !value.is_empty())
    }

    /// Capped, so that one absurd reply cannot stop the controller for good. Azure has asked for 20 minutes.
    pub fn retry_after(&self) -> Option<Duration> {
        self.header("retry-after")?.parse().ok().map(|seconds: u64| Duration::from_secs(seconds.min(3600)))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum HttpError {
    #[error("cannot connect to {0}; check DNS, firewalls and proxy settings")]
    Unreachable(String),
    #[error("the certificate of {0} is not trusted; name a file that holds its CA in {1}")]
    Untrusted(String, &'static str),
    #[error("{0} did not answer in time; check the network if this lasts")]
    TimedOut(String),
    #[error("the connection to {0} broke; check the network if this lasts")]
    Broken(String),
    #[error("the answer of {0} is too large to be the cloud's; check the endpoint and any proxy")]
    TooLarge(String),
}

impl HttpError {
    pub fn may_have_arrived(&self) -> bool {
        !matches!(self, Self::Unreachable(_) | Self::Untrusted(..))
    }

    fn new(peer: &str, setting: &'static str, error: reqwest::Error) -> Self {
        let error = error.without_url();
        let causes = std::iter::successors(error.source(), |&cause| cause.source());
        let cause = causes.last().map_or_else(|| error.to_string(), ToString::to_string);
        tracing::info!(peer, cause, "an HTTP request failed");
        let variant = match () {
            () if error.is_connect() && cause.contains("certificate") => {
                return Self::Untrusted(peer.to_owned(), setting);
            }
            () if error.is_connect() => Self::Unreachable,
            () if error.is_timeout() => Self::TimedOut,
            () => Self::Broken,
        };
        variant(peer.to_owned())
    }
}

#[derive(Clone, Debug)]
pub struct Http {
    /// Obeys `HTTPS_PROXY` and `NO_PROXY`.
    remote: Client,
    /// The client for loopback and the instance metadata service, which no proxy can reach.
    local: Client,
    setting: &'static str,
    confined: bool,
    requests: Requests,
}

#[derive(Debug, thiserror::Error)]
pub enum SetupError {
    /// A clause that follows the name of the setting.
    #[error("{0}")]
    Roots(String),
    #[error("cannot set up HTTPS: {0}")]
    Tls(String),
}

impl Http {
    /// `setting` is where users name `extra_roots`. A `confined` client, for tests, panics rather than leave loopback.
    pub fn new(extra_roots: Option<&Path>, setting: &'static str, confined: bool) -> Result<Self, SetupError> {
        let mut roots = SYSTEM_ROOTS.clone();
        if let Some(path) = extra_roots {
            add_roots(&mut roots, path)?;
        }
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but needs no C toolchain")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = rustls::ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|error| SetupError::Tls(error.to_string()))?
            .with_root_certificates(roots)
            .with_no_client_auth();
        let builder = || {
            Client::builder()
                .tls_backend_preconfigured(tls.clone())
                .user_agent(concat!("diskmoor/", env!("CARGO_PKG_VERSION")))
                .redirect(reqwest::redirect::Policy::none())
                .retry(reqwest::retry::never())
                .connect_timeout(Duration::from_secs(10))
                // Azure's load balancers drop idle connections silently, and a write sent on one is uncertain.
                .pool_idle_timeout(Duration::from_secs(50))
                .pool_max_idle_per_host(32)
        };
        let failed = |error: reqwest::Error| SetupError::Tls(error.to_string());
        Ok(Self {
            remote: builder().build().map_err(failed)?,
            local: builder().no_proxy().build().map_err(failed)?,
            setting,
            confined,
            requests: Requests::default(),
        })
    }

    pub fn requests(&self) -> Requests {
        self.requests.clone()
    }

    pub async fn send(&self, request: Request, bounds: Bounds) -> Result<Reply, HttpError> {
        let (method, url) = (request.method().as_str(), request.url());
        // At this level it is traced, and stays out of the usual log.
        let span = tracing::debug_span!(
            "request",
            otel.name = method,
            otel.kind = "client",
            otel.status_code = Empty,
            http.request.method = method,
            http.response.status_code = Empty,
            server.address = url.host_str(),
            url.path = url.path(),
        );
        let reply = self.exchange(request, bounds).instrument(span.clone()).await;
        let status = reply.as_ref().ok().map(|reply| reply.status.as_u16());
        let ending = status.map_or(Ending::Unanswered, Ending::of_status);
        self.requests.note(ending);
        span.record("http.response.status_code", status.map(i64::from));
        if ending != Ending::Ok && status != Some(404) {
            span.record("otel.status_code", "ERROR");
        }
        reply
    }

    async fn exchange(&self, mut request: Request, bounds: Bounds) -> Result<Reply, HttpError> {
        let url = request.url();
        assert!(!self.confined || is_loopback(url), "tests must stay on loopback");
        let link_local = matches!(url.host(), Some(Host::Ipv4(address)) if address.is_link_local());
        let client = if link_local || is_loopback(url) { &self.local } else { &self.remote };
        let peer = url.origin().ascii_serialization();
        *request.timeout_mut() = Some(bounds.time);
        let mut response = client.execute(request).await.map_err(|error| HttpError::new(&peer, self.setting, error))?;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(|error| HttpError::new(&peer, self.setting, error))? {
            if body.len() + chunk.len() > bounds.bytes {
                return Err(HttpError::TooLarge(peer));
            }
            body.extend_from_slice(&chunk);
        }
        Ok(Reply { status: response.status(), headers: std::mem::take(response.headers_mut()), body })
    }
}

fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        Some(Host::Domain(name)) => name == "localhost",
        None => false,
    }
}

static SYSTEM_ROOTS: LazyLock<RootCertStore> = LazyLock::new(|| {
    let mut certificates = rustls_native_certs::load_native_certs().certs;
    // `SSL_CERT_FILE` makes that call skip the system's roots, but a private CA must not cost us the public ones.
    if std::env::var_os("SSL_CERT_FILE").is_some() {
        for directory in openssl_probe::candidate_cert_dirs() {
            certificates.extend(rustls_native_certs::load_certs_from_paths(None, Some(directory)).certs);
        }
    }
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates);
    roots
});

fn add_roots(roots: &mut RootCertStore, path: &Path) -> Result<(), SetupError> {
    let fail = |cause: String| {
        SetupError::Roots(format!("names {}, which {cause}; name a PEM file of CA certificates", path.display()))
    };
    let pem = std::fs::read(path).map_err(|error| fail(format!("cannot be read ({error})")))?;
    match roots.add_parsable_certificates(CertificateDer::pem_slice_iter(&pem).flatten()) {
        (0, _) => Err(fail("holds no certificate".to_owned())),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use tokio::{
        io::{AsyncReadExt as _, AsyncWriteExt as _},
        net::TcpListener,
    };

    use super::*;

    /// Sends one request to a server that writes `answer` and then says nothing more.
    async fn exchange(answer: &'static str, bounds: Bounds) -> Result<Reply, HttpError> {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/path?sig=signed", listener.local_addr().unwrap()).parse().unwrap();
        tokio::spawn(async move {
            let (mut stream, _) = listener.accept().await.unwrap();
            assert!(stream.read(&mut [0; 4096]).await.unwrap() > 0);
            stream.write_all(answer.as_bytes()).await.unwrap();
            std::future::pending::<()>().await;
        });
        Http::new(None, "a test", true).unwrap().send(Request::new(reqwest::Method::GET, url), bounds).await
    }

    #[tokio::test]
    async fn a_redirect_is_not_followed() {
        let answer = "HTTP/1.1 307 Moved\r\nlocation: /elsewhere\r\ncontent-length: 0\r\n\r\n";
        assert_eq!(exchange(answer, Bounds::READ).await.ok().unwrap().status, 307);
    }

    #[tokio::test]
    async fn a_reply_is_bounded_in_size_and_time_and_the_error_hides_the_query() {
        let unfinished = "HTTP/1.1 200 OK\r\ncontent-length: 99\r\n\r\n0123456789";
        let large = exchange(unfinished, Bounds { bytes: 9, ..Bounds::READ }).await.err().unwrap();
        assert!(matches!(large, HttpError::TooLarge(_)), "{large}");
        let slow = exchange(unfinished, Bounds { time: Duration::from_millis(50), bytes: 99 }).await.err().unwrap();
        assert!(matches!(slow, HttpError::TimedOut(_)) && slow.may_have_arrived(), "{slow}");
        assert!(!slow.to_string().contains("signed"));
    }
}
