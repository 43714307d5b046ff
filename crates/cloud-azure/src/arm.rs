//! One call to Azure Resource Manager: budget, token, authority, request. Reads are retried; writes are not.

pub(crate) mod catalogue;
pub(crate) mod durations;
pub(crate) mod fault;
mod gate;
pub(crate) mod limits;
pub(crate) mod operation;
mod prose;

use std::{future::poll_fn, ops::ControlFlow, pin::pin, task::Poll, time::Duration};

use diskmoor_cloud::{Authority, traffic::Traffic};
use diskmoor_types::{CloudError, Code, ErrorKind, Priority};
use reqwest::{
    Method, Request, StatusCode,
    header::{ACCEPT, AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, HeaderValue, IF_MATCH},
};
use serde::{Deserialize, de::DeserializeOwned};
use tokio::sync::Semaphore;
use url::Url;

use self::{
    fault::{Failure, Fault},
    gate::Gate,
    limits::{Cost, Policy},
};
use crate::{
    config::endpoints::{Dialect, Endpoints},
    http::{Bounds, Http, Reply},
    identity::Tokens,
};

pub(crate) use self::gate::Admission;

/// The longest that a call waits for the budget: one refill of a Compute bucket, with room to spare.
const WAIT_TIMEOUT: Duration = Duration::from_secs(75);
/// How long a write may wait for the budget before the read that it was decided on is no longer fresh.
pub(crate) const FRESH: Duration = Duration::from_secs(2);
/// The pauses before a read is tried again.
const READ_RETRIES: [Duration; 2] = [Duration::from_millis(200), Duration::from_millis(800)];
/// How many reads of disks are open at once, fences' aside. Each takes a connection, with its handshake and buffers.
const DISK_READS: usize = 32;
/// The most pages of one list, which ends a list whose links go round in a circle.
const MOST_PAGES: usize = 1000;

/// One request to ARM. It has no `Debug`, since its URL can be signed.
pub(crate) struct Call {
    pub(crate) method: Method,
    pub(crate) url: Url,
    pub(crate) body: Option<String>,
    pub(crate) if_match: Option<HeaderValue>,
    pub(crate) cost: Cost,
    pub(crate) priority: Priority,
    pub(crate) bounds: Bounds,
    /// What the call is for, in messages, such as "read disk data-0".
    pub(crate) purpose: String,
}

impl Call {
    pub(crate) fn get(url: Url, cost: Cost, priority: Priority, purpose: String) -> Self {
        Self { method: Method::GET, url, body: None, if_match: None, cost, priority, bounds: Bounds::READ, purpose }
    }

    pub(crate) fn unreadable(&self) -> CloudError {
        let message = format!(
            "cannot {}: the answer is not in the form that Azure documents; check the endpoint and any proxy",
            self.purpose
        );
        CloudError::new(ErrorKind::Retryable, Code::Internal, message)
    }
}

pub(crate) struct Arm {
    base: Url,
    pub(crate) dialect: Dialect,
    http: Http,
    pub(crate) tokens: Tokens,
    gate: Gate,
    disk_reads: Semaphore,
    pub(crate) authority: Authority,
}

impl Arm {
    pub(crate) fn new(endpoints: &Endpoints, http: Http, tokens: Tokens, authority: Authority) -> Self {
        let (gate, disk_reads) = (Gate::default(), Semaphore::new(DISK_READS));
        Self { base: endpoints.arm.clone(), dialect: endpoints.dialect, http, tokens, gate, disk_reads, authority }
    }

    /// The URL of `path`, with the API version for that kind of call.
    pub(crate) fn url(&self, path: &str, policy: Policy) -> Url {
        let version = match (self.dialect, policy) {
            (Dialect::Azure, _) if policy.is_about_disks() => "2025-01-02",
            (Dialect::Azure, Policy::ListSkus) => "2021-07-01",
            (Dialect::Azure, Policy::ListAccess) => "2022-04-01",
            (Dialect::Stack, Policy::ListAccess) => "2015-07-01",
            (Dialect::Azure, _) => "2024-07-01",
            (Dialect::Stack, _) if policy.is_about_disks() => "2019-03-01",
            (Dialect::Stack, Policy::ListSkus) => "2019-04-01",
            (Dialect::Stack, Policy::GetVm | Policy::ListVms | Policy::UpdateVm) => "2017-12-01",
            (Dialect::Stack, _) => "2019-07-01",
        };
        let mut url = self.base.clone();
        url.set_path(&format!("{}{path}", self.base.path().trim_end_matches('/')));
        url.set_query(Some(&format!("api-version={version}")));
        url
    }

    /// A link from a reply, if it stays on ARM's origin. Our token must go nowhere else.
    pub(crate) fn link(&self, text: &str) -> Option<Url> {
        let stays = |url: &Url| {
            url.scheme() == self.base.scheme()
                && url.origin() == self.base.origin()
                && url.username().is_empty()
                && url.password().is_none()
        };
        self.base.join(text).ok().filter(stays)
    }

    pub(crate) fn traffic(&self) -> Traffic {
        Traffic { requests: self.http.requests(), ..self.gate.traffic() }
    }

    pub(crate) fn delay(&self, cost: &Cost, priority: Priority) -> Duration {
        self.gate.delay(cost, priority)
    }

    /// Waits for the budget. Apart from [`Self::send`], so that a write can be built from a read made after the wait.
    pub(crate) async fn admit(&self, call: &Call) -> Result<Admission, Failure> {
        self.authority.check().map_err(Failure::Unsent)?;
        self.tokens.bearer().await.map_err(Failure::Unsent)?;
        // Giving up on a poll would lose the outcome of a write.
        let wait_timeout = (call.cost.policy != Policy::GetOperation).then_some(WAIT_TIMEOUT);
        self.gate.enter(&call.cost, call.priority, wait_timeout).await.map_err(Failure::OverBudget)
    }

    /// Sends `call`. It goes out a second time only after a 401, which Azure gives before it acts.
    pub(crate) async fn send(&self, call: &Call, mut admission: Admission) -> Result<Reply, Failure> {
        let mut refreshed = false;
        loop {
            let bearer = self.tokens.bearer().await.map_err(Failure::Unsent)?;
            admission.spend(&call.cost);
            let reply = self.transmit(call, bearer.clone()).await?;
            if reply.status == StatusCode::UNAUTHORIZED && !refreshed {
                self.tokens.reject(&bearer);
                refreshed = true;
                continue;
            }
            let fault = (!reply.status.is_success()).then(|| Fault::of_reply(&reply));
            log(call, &reply, fault.as_ref());
            admission.note(&call.cost, &reply, fault.as_ref());
            return fault.map_or(Ok(reply), |fault| Err(Failure::Refused(Box::new(fault))));
        }
    }

    async fn transmit(&self, call: &Call, bearer: HeaderValue) -> Result<Reply, Failure> {
        let mut request = Request::new(call.method.clone(), call.url.clone());
        let json = HeaderValue::from_static("application/json");
        request.headers_mut().extend([(AUTHORIZATION, bearer), (ACCEPT, json.clone())]);
        request.headers_mut().extend(call.if_match.clone().map(|etag| (IF_MATCH, etag)));
        if let Some(body) = &call.body {
            request.headers_mut().extend([(CONTENT_TYPE, json), (CONTENT_LENGTH, body.len().into())]);
            *request.body_mut() = Some(body.clone().into());
        }
        // Checked at every step of the exchange, because setting up a connection can outlast a Lease.
        let mut exchange = pin!(self.http.send(request, call.bounds));
        let mut begun = false;
        poll_fn(|context| match self.authority.check() {
            Ok(()) => {
                begun = true;
                exchange.as_mut().poll(context).map_err(Failure::Transport)
            }
            Err(error) if begun => Poll::Ready(Err(Failure::Abandoned(error))),
            Err(error) => Poll::Ready(Err(Failure::Unsent(error))),
        })
        .await
    }

    pub(crate) async fn attempt(&self, call: &Call) -> Result<Reply, Failure> {
        let admission = self.admit(call).await?;
        let is_limited = call.cost.policy == Policy::GetDisk && call.priority != Priority::Fence;
        let _lock = if is_limited { self.disk_reads.acquire().await.ok() } else { None };
        self.send(call, admission).await
    }

    /// Reads a resource. Gives `None` only where ARM itself says that there is no such resource.
    pub(crate) async fn read(&self, call: &Call) -> Result<Option<Reply>, CloudError> {
        let mut pauses = READ_RETRIES.into_iter();
        loop {
            let failure = match self.attempt(call).await {
                Ok(reply) => return Ok(Some(reply)),
                Err(Failure::Refused(fault)) if fault.is_absence() => return Ok(None),
                Err(failure) => failure,
            };
            match pauses.next().filter(|_| failure.is_transient()) {
                Some(pause) => tokio::time::sleep(pause).await,
                None => return Err(failure.of_read(&call.purpose)),
            }
        }
    }

    /// Every item of a list, or `None` if what holds the list does not exist.
    pub(crate) async fn list<T: DeserializeOwned>(&self, call: Call) -> Result<Option<Vec<T>>, CloudError> {
        let mut items = Vec::new();
        let keep = |page| {
            items.extend::<Vec<T>>(page);
            ControlFlow::Continue(())
        };
        Ok(self.pages(call, keep).await?.map(|_| items))
    }

    /// Hands each page of a list to `take`, until that breaks off. Says whether pages were left, or gives `None` if what holds
    /// the list does not exist.
    pub(crate) async fn pages<T: DeserializeOwned>(
        &self,
        call: Call,
        mut take: impl FnMut(Vec<T>) -> ControlFlow<()>,
    ) -> Result<Option<bool>, CloudError> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Page<T> {
            value: Vec<T>,
            next_link: Option<String>,
        }

        let mut call = Call { bounds: Bounds::LIST, ..call };
        for number in 0..MOST_PAGES {
            let Some(reply) = self.read(&call).await? else {
                return if number == 0 { Ok(None) } else { Err(call.unreadable()) };
            };
            let page: Page<T> = serde_json::from_slice(&reply.body).map_err(|_| call.unreadable())?;
            let flow = take(page.value);
            match page.next_link.filter(|link| !link.is_empty()) {
                Some(_) if flow.is_break() => return Ok(Some(true)),
                Some(link) => call.url = self.link(&link).ok_or_else(|| call.unreadable())?,
                None => return Ok(Some(false)),
            }
        }
        Err(call.unreadable())
    }
}

/// The request ids that Azure's support asks for are here, and not in errors, whose text must not keep changing.
fn log(call: &Call, reply: &Reply, fault: Option<&Fault>) {
    let (method, path, status) = (call.method.as_str(), call.url.path(), reply.status.as_u16());
    let request_id = reply.header("x-ms-request-id");
    let correlation_id = reply.header("x-ms-correlation-request-id");
    match fault.filter(|fault| !fault.is_absence()) {
        Some(fault) => {
            tracing::info!(
                method,
                path,
                status,
                code = fault.code(),
                request_id,
                correlation_id,
                "Azure refused a call"
            );
        }
        None => tracing::debug!(method, path, status, request_id, correlation_id, "Azure answered"),
    }
}
