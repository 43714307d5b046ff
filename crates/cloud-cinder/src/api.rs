//! Sends one request to Nova or Cinder: with a token, at a pinned microversion, and not while told to hold off.

pub(crate) mod creation;
mod fault;

use std::{
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

use diskmoor_cloud::{
    Authority,
    http::{Bounds, Http, Reply},
    traffic::Traffic,
};
use diskmoor_types::{CloudError, ErrorKind, Priority};
use parking_lot::Mutex;
use reqwest::{
    Method, Request, StatusCode,
    header::{ACCEPT, CONTENT_TYPE, HeaderValue},
};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::{sync::Semaphore, time::Instant};
use url::Url;

use crate::{
    config::{Config, ConfigError},
    identity::{Keystone, Session},
};

pub(crate) use self::fault::Fault;

/// OpenStack publishes no limits, but its services have few workers. A fence does not wait for a place.
const MOST_AT_ONCE: usize = 16;
const PAGE: &str = "500";
const MOST_ITEMS: usize = 500_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Service {
    Nova,
    Cinder,
}

impl Service {
    /// The service's microversion. These are the first that can attach a multiattach volume and extend one in use.
    /// Later ones change the replies.
    pub(crate) fn version(self) -> &'static str {
        match self {
            Self::Nova => "compute 2.60",
            Self::Cinder => "volume 3.42",
        }
    }
}

pub(crate) struct Api {
    http: Http,
    keystone: Keystone,
    authority: Authority,
    places: Semaphore,
    paused_until: Mutex<Instant>,
    /// The longest page of attachments so far. Their list has no link to a next page, so only a page shorter than
    /// another is surely the last.
    longest_page: AtomicUsize,
    unanswered: creation::Unanswered,
}

/// The API as one operation uses it.
#[derive(Clone, Copy)]
pub(crate) struct Calls<'a> {
    pub(crate) api: &'a Api,
    pub(crate) priority: Priority,
    /// How long to wait for an operation that is someone else's.
    pub(crate) wait_timeout: Duration,
}

struct Call<'a> {
    service: Service,
    method: Method,
    path: &'a str,
    query: &'a [(&'a str, &'a str)],
    body: Option<&'a Value>,
    bounds: Bounds,
}

impl Api {
    pub(crate) fn new(config: Config, authority: Authority) -> Result<Self, ConfigError> {
        let http = config.http()?;
        Ok(Self {
            keystone: Keystone::new(config, http.clone(), authority.clone()),
            http,
            authority,
            places: Semaphore::new(MOST_AT_ONCE),
            paused_until: Mutex::new(Instant::now()),
            longest_page: AtomicUsize::new(0),
            unanswered: Default::default(),
        })
    }

    /// How long the cloud has asked to be left alone.
    pub(crate) fn pause(&self) -> Duration {
        self.paused_until.lock().saturating_duration_since(Instant::now())
    }

    pub(crate) fn traffic(&self) -> Traffic {
        Traffic { requests: self.http.requests(), pause: self.pause(), ..Traffic::default() }
    }

    /// Asks each service for the shortest of lists.
    pub(crate) async fn probe(&self) -> Result<(), CloudError> {
        for (service, path) in [(Service::Nova, "servers"), (Service::Cinder, "volumes/detail")] {
            let query = &[("limit", "1")];
            let call = Call { service, method: Method::GET, path, query, body: None, bounds: Bounds::READ };
            self.send(&call, Priority::Background)
                .await
                .map_err(|fault| fault.advise("check the catalog's endpoint"))?;
        }
        Ok(())
    }

    async fn send(&self, call: &Call<'_>, priority: Priority) -> Result<Value, Fault> {
        let _place = if priority == Priority::Fence { None } else { self.places.acquire().await.ok() };
        if !self.pause().is_zero() {
            return Err(fault::throttled(self.pause()).into());
        }
        let session = self.keystone.session(None).await?;
        let mut reply = self.exchange(call, &session).await?;
        // A token can be revoked. The request was refused before it had any effect, so it can be sent again.
        if reply.status == StatusCode::UNAUTHORIZED {
            reply = self.exchange(call, &*self.keystone.session(Some(&session)).await?).await?;
        }
        if reply.status.is_success() {
            return Ok(serde_json::from_slice(&reply.body).unwrap_or_default());
        }
        let fault = Fault::of_reply(call.service, call.method != Method::GET, &reply);
        if let ErrorKind::Throttled { retry_after } = fault.error.kind {
            *self.paused_until.lock() = Instant::now() + retry_after;
        }
        Err(fault)
    }

    async fn exchange(&self, call: &Call<'_>, session: &Session) -> Result<Reply, CloudError> {
        let mut url = below(session.endpoint(call.service), call.path);
        if !call.query.is_empty() {
            url.query_pairs_mut().extend_pairs(call.query);
        }
        let mut request = json_request(call.method.clone(), url, call.body);
        request.headers_mut().insert("x-auth-token", session.token.clone());
        request.headers_mut().insert("openstack-api-version", HeaderValue::from_static(call.service.version()));
        self.authority.check()?;
        let reply = self.http.send(request, call.bounds).await;
        let reply = reply.map_err(|error| fault::of_transport(&error, call.method != Method::GET))?;
        let (status, request_id) = (reply.status.as_u16(), reply.header("x-openstack-request-id"));
        if call.method == Method::GET {
            tracing::debug!(path = call.path, status, request_id, "read from {:?}", call.service);
        } else {
            tracing::info!(method = %call.method, path = call.path, status, request_id, "asked {:?}", call.service);
        }
        Ok(reply)
    }
}

pub(crate) fn below(base: &Url, path: &str) -> Url {
    let mut url = base.clone();
    url.set_path(&format!("{}/{path}", base.path().trim_end_matches('/')));
    url
}

pub(crate) fn json_request(method: Method, url: Url, body: Option<&Value>) -> Request {
    let (mut request, json) = (Request::new(method, url), HeaderValue::from_static("application/json"));
    request.headers_mut().insert(ACCEPT, json.clone());
    if let Some(body) = body {
        request.headers_mut().insert(CONTENT_TYPE, json);
        *request.body_mut() = Some(body.to_string().into());
    }
    request
}

impl Calls<'_> {
    /// The value under `key`. `None` only if the service itself says that there is no such resource.
    pub(crate) async fn get<T: DeserializeOwned>(
        self,
        service: Service,
        path: &str,
        key: &str,
    ) -> Result<Option<T>, CloudError> {
        let call = Call { service, method: Method::GET, path, query: &[], body: None, bounds: Bounds::READ };
        match self.api.send(&call, self.priority).await {
            Ok(body) => field(service, &body, key).map(Some),
            Err(fault) if fault.refusal == Some(StatusCode::NOT_FOUND) => Ok(None),
            Err(fault) => Err(fault.error),
        }
    }

    /// All pages. The links' addresses are not used: behind a proxy they often name a host that we cannot reach.
    pub(crate) async fn list<T: DeserializeOwned>(
        self,
        service: Service,
        path: &str,
        filter: &[(&str, &str)],
    ) -> Result<Vec<T>, CloudError> {
        let key = path.trim_end_matches("/detail");
        let (mut items, mut marker, mut restarts) = (Vec::new(), None::<String>, 0);
        while items.len() < MOST_ITEMS {
            let paging = [("limit", PAGE)].into_iter().chain(marker.as_deref().map(|marker| ("marker", marker)));
            let query = &Vec::from_iter(filter.iter().copied().chain(paging));
            let call = Call { service, method: Method::GET, path, query, body: None, bounds: Bounds::LIST };
            let body = match self.api.send(&call, self.priority).await {
                Ok(body) => body,
                // The item that the last page ended with has been deleted.
                Err(Fault { refusal: Some(_), .. }) if marker.is_some() && restarts < 2 => {
                    (items, marker, restarts) = (Vec::new(), None, restarts + 1);
                    continue;
                }
                Err(fault) => return Err(fault.error),
            };
            let page: Vec<T> = field(service, &body, key)?;
            let more = match key {
                "attachments" => page.len() >= self.api.longest_page.fetch_max(page.len(), Ordering::Relaxed),
                _ => body[format!("{key}_links")].as_array().into_iter().flatten().any(|link| link["rel"] == "next"),
            };
            let last = body[key].as_array().and_then(|page| page.last()?["id"].as_str()).map(String::from);
            items.extend(page);
            if !more || last.is_none() {
                return Ok(items);
            } else if last == marker {
                break;
            }
            marker = last;
        }
        Err(fault::garbled(service, "a list does not end"))
    }

    pub(crate) async fn post(self, service: Service, path: &str, body: &Value) -> Result<Value, Fault> {
        let call = Call { service, method: Method::POST, path, query: &[], body: Some(body), bounds: Bounds::WRITE };
        self.api.send(&call, self.priority).await
    }

    /// What is already gone is no failure.
    pub(crate) async fn delete(self, service: Service, path: &str) -> Result<(), Fault> {
        let call = Call { service, method: Method::DELETE, path, query: &[], body: None, bounds: Bounds::WRITE };
        match self.api.send(&call, self.priority).await {
            Err(fault) if fault.refusal != Some(StatusCode::NOT_FOUND) => Err(fault),
            _ => Ok(()),
        }
    }
}

/// The parser's words are left out: they can quote the reply, and a server's holds its user data.
fn field<T: DeserializeOwned>(service: Service, body: &Value, key: &str) -> Result<T, CloudError> {
    T::deserialize(&body[key]).map_err(|_| fault::garbled(service, &format!("`{key}` is missing or incomplete")))
}
