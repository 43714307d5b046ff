//! The cache of access tokens, and their renewal.

use std::{
    sync::{Arc, OnceLock},
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use azure_core::http::HttpClient;
use diskmoor_types::{CloudError, Code, ErrorKind};
use parking_lot::Mutex;
use reqwest::header::HeaderValue;
use tokio::time::Instant;

use super::{Identity, transport::TokenError};
use crate::config::{Config, ConfigError, Environment, endpoints::Endpoints};

/// A token is renewed this long before it expires, or halfway through a short life.
const RENEWAL_LEAD: Duration = Duration::from_secs(300);
/// How long a call waits for its token, and how long if the old one is still good.
const FETCH_TIME: Duration = Duration::from_secs(30);
const RENEWAL_TIME: Duration = Duration::from_secs(5);
const RENEWAL_RETRY: Duration = Duration::from_secs(30);

#[derive(Clone)]
struct Token {
    header: HeaderValue,
    renew_at: Instant,
    expires_at: Instant,
}

/// Reads the configuration anew, from where it was read at the start.
#[async_trait]
pub trait ConfigReader: Send + Sync {
    async fn read(&self) -> Result<Config, ConfigError>;
}

pub(crate) struct Tokens {
    identity: Mutex<Identity>,
    /// All that it takes to choose the identity again.
    source: OnceLock<(Arc<dyn ConfigReader>, Environment, Endpoints)>,
    scope: String,
    transport: Arc<dyn HttpClient>,
    current: Mutex<Option<Token>>,
    /// The lock that is held while a token is fetched. It keeps the last failure, so that the callers who queued behind
    /// it share it.
    fetching: tokio::sync::Mutex<Option<(Instant, CloudError)>>,
}

impl Tokens {
    pub(crate) fn new(identity: Identity, audience: &str, transport: Arc<dyn HttpClient>) -> Self {
        let scope = format!("{audience}/.default");
        Self {
            identity: identity.into(),
            source: OnceLock::new(),
            scope,
            transport,
            current: Mutex::default(),
            fetching: tokio::sync::Mutex::default(),
        }
    }

    pub(crate) fn follow(&self, reader: Arc<dyn ConfigReader>, env: Environment, endpoints: Endpoints) {
        self.source.get_or_init(|| (reader, env, endpoints));
    }

    /// The value of the `Authorization` header. While the old token is good, a failed renewal stops no call.
    pub(crate) async fn bearer(&self) -> Result<HeaderValue, CloudError> {
        let asked = Instant::now();
        let mut last_failure = match (self.usable(), self.fetching.try_lock()) {
            (Some(token), Err(_)) => return Ok(token.header),
            (_, Ok(guard)) => guard,
            (None, Err(_)) => self.fetching.lock().await,
        };
        let old = self.usable();
        match (&old, &*last_failure) {
            (Some(token), _) if Instant::now() < token.renew_at => return Ok(token.header.clone()),
            (None, Some((at, error))) if *at > asked => return Err(error.clone()),
            _ => {}
        }
        let time = if old.is_some() { RENEWAL_TIME } else { FETCH_TIME };
        let fetched = tokio::time::timeout(time, self.fetch()).await.unwrap_or(Err(TokenError::Unavailable));
        let token = match (fetched.map_err(|error| self.explain(error)), self.usable()) {
            (Ok(token), _) => token,
            (Err(error), Some(old)) => {
                tracing::warn!(%error, "cannot renew the access token; the old one is still good");
                Token { renew_at: Instant::now() + RENEWAL_RETRY, ..old }
            }
            (Err(error), None) => {
                *last_failure = Some((Instant::now(), error.clone()));
                return Err(error);
            }
        };
        Ok(self.current.lock().insert(token).header.clone())
    }

    /// Forgets a token that Azure has refused, unless another call has already replaced it.
    pub(crate) fn reject(&self, header: &HeaderValue) {
        self.current.lock().take_if(|token| token.header == header);
    }

    fn usable(&self) -> Option<Token> {
        self.current.lock().clone().filter(|token| Instant::now() < token.expires_at)
    }

    /// Takes the credential that the configuration now has. The last good one serves while that cannot be read.
    async fn reread_identity(&self) {
        let Some((reader, env, endpoints)) = self.source.get() else { return };
        let chosen = reader.read().await.and_then(|config| Identity::choose(&config, env, endpoints));
        let mut identity = self.identity.lock();
        match chosen {
            Ok(new) if new.token_url() == identity.token_url() => *identity = new,
            Ok(_) => {
                tracing::warn!("the cloud configuration has another tenant or kind of identity; restart to use it")
            }
            Err(error) => tracing::warn!(%error, "signing in with the credential that was read last"),
        }
    }

    async fn fetch(&self) -> Result<Token, TokenError> {
        self.reread_identity().await;
        let credential =
            self.identity.lock().credential(self.transport.clone()).map_err(|_| TokenError::Unsupported)?;
        let fetched = credential.get_token(&[&self.scope], None).await.map_err(|error| TokenError::behind(&error))?;
        let text = Some(fetched.token.secret()).filter(|text| !text.is_empty()).ok_or(TokenError::Unreadable)?;
        let mut header = HeaderValue::try_from(format!("Bearer {text}")).map_err(|_| TokenError::Unreadable)?;
        header.set_sensitive(true);
        // A wrong clock can make any token look expired. Azure's 401 is the last word on that.
        let life = SystemTime::from(fetched.expires_on).duration_since(SystemTime::now()).unwrap_or(RENEWAL_RETRY);
        let expires_at = Instant::now() + life;
        Ok(Token { header, renew_at: expires_at - RENEWAL_LEAD.min(life / 2), expires_at })
    }

    fn explain(&self, error: TokenError) -> CloudError {
        let (name, check) = self.identity.lock().describe();
        let (kind, code, remedy) = match error {
            TokenError::NotLeader(error) => return error,
            TokenError::Refused(_) => (ErrorKind::Final, Code::Unauthenticated, format!("; check {check}")),
            TokenError::Credential(_) | TokenError::Unsupported => {
                (ErrorKind::Final, Code::Unauthenticated, String::new())
            }
            TokenError::Http(_) | TokenError::Unavailable | TokenError::Unreadable => {
                (ErrorKind::Retryable, Code::Unavailable, String::new())
            }
        };
        CloudError::new(kind, code, format!("cannot sign in to Azure with {name}: {error}{remedy}"))
    }
}
