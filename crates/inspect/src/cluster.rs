//! Requests to the API server: each with a deadline, lists in pages, and no list lost to one malformed object.

use std::{collections::BTreeSet, time::Duration};

use anyhow::anyhow;
use jiff::{Timestamp, fmt::rfc2822};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
use kube::{
    Client, Resource,
    api::{GetParams, ListParams},
    client::Body,
    core::Request,
};
use parking_lot::Mutex;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, value::RawValue};

use crate::page::clean;

/// How many objects are listed at once, as by kubectl.
const PAGE: u32 = 500;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// The text is what was tried, such as "list pods in all namespaces".
    #[error("you may not {0}")]
    Forbidden(String),
    /// The object, or its whole kind, does not exist.
    #[error("cannot {0}: not found")]
    NotFound(String),
    #[error("cannot {action}: {message}")]
    Refused { action: String, code: u16, message: String },
    #[error("{0}")]
    Malformed(String),
    #[error("no answer from the API server at {server}: {cause}; check that it is running, and the kubeconfig")]
    Unreachable { server: String, cause: String },
}

pub trait Kind: Resource<DynamicType = ()> + DeserializeOwned {}
impl<K: Resource<DynamicType = ()> + DeserializeOwned> Kind for K {}

/// Which objects to list. The default is all of them, in every namespace.
#[derive(Clone, Default)]
pub struct Query {
    namespace: Option<String>,
    params: ListParams,
}

impl Query {
    pub fn within(namespace: &str) -> Self {
        Self { namespace: Some(namespace.into()), ..Self::default() }
    }

    pub fn is_cluster_wide(&self) -> bool {
        self.namespace.is_none()
    }

    pub fn narrowed(self, namespace: &str) -> Self {
        Self { namespace: Some(namespace.into()), ..self }
    }

    /// Each of `values` must be a valid label value.
    pub fn label_in(mut self, key: &str, values: &BTreeSet<String>) -> Self {
        let values: Vec<_> = values.iter().map(String::as_str).collect();
        and(&mut self.params.label_selector, format!("{key} in ({})", values.join(",")));
        self
    }

    /// `value` must be a valid label value.
    pub fn label(mut self, key: &str, value: &str) -> Self {
        and(&mut self.params.label_selector, format!("{key}={value}"));
        self
    }

    pub fn field(self, path: &str, value: &str) -> Self {
        self.comparing(path, "=", value)
    }

    pub fn except(self, path: &str, value: &str) -> Self {
        self.comparing(path, "!=", value)
    }

    fn comparing(mut self, path: &str, operator: &str, value: &str) -> Self {
        let value = value.replace('\\', r"\\").replace(',', r"\,").replace('=', r"\=");
        and(&mut self.params.field_selector, format!("{path}{operator}{value}"));
        self
    }
}

fn and(selector: &mut Option<String>, term: String) {
    *selector = Some(selector.take().map_or(term.clone(), |before| format!("{before},{term}")));
}

pub struct Cluster {
    client: Client,
    server: String,
    wait_timeout: Duration,
    notes: Mutex<BTreeSet<String>>,
}

#[derive(Deserialize)]
struct Chunk {
    #[serde(default)]
    metadata: ListMeta,
    items: Option<Vec<Box<RawValue>>>,
}

impl Cluster {
    pub(crate) fn new(config: kube::Config, wait_timeout: Duration) -> anyhow::Result<Self> {
        // Without the URL's user and password.
        let authority = config.cluster_url.authority().map_or("", |authority| authority.as_str());
        let server = clean(authority.rsplit('@').next().unwrap_or_default());
        // An exec plugin's failure quotes what the plugin printed, which may be a token.
        let client = Client::try_from(config).map_err(|error| match error {
            kube::Error::Auth(_) => anyhow!("cannot get the kubeconfig's credentials; `kubectl version` shows why"),
            error => anyhow!("cannot use the kubeconfig: {}", clean(&error.to_string())),
        })?;
        Ok(Self { client, server, wait_timeout, notes: Mutex::default() })
    }

    /// The client, for requests that this type does not make. Pass each through [`Self::call`].
    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// The namespace of the kubeconfig's context.
    pub fn default_namespace(&self) -> &str {
        self.client.default_namespace()
    }

    /// The present, by the API server's clock if this machine's differs from it.
    pub async fn now(&self) -> Result<Timestamp, Failure> {
        let request = Request::new("").get("version", &GetParams::default());
        let send = async { self.client.send(request.map_err(kube::Error::BuildRequest)?.map(Body::from)).await };
        let response = self.call("get the version", send).await?;
        let date = response.headers().get("date").and_then(|date| rfc2822::parse(date.to_str().ok()?).ok());
        let (here, there) = (Timestamp::now(), date.map(|date| date.timestamp()));
        // The header counts in whole seconds.
        Ok(there.filter(|there| there.duration_since(here).as_secs().abs() > 1).unwrap_or(here))
    }

    /// Gives `request` its deadline. `action` completes "cannot ...".
    pub async fn call<T>(&self, action: &str, request: impl Future<Output = kube::Result<T>>) -> Result<T, Failure> {
        let unreachable = |cause: String| Failure::Unreachable { server: self.server.clone(), cause };
        let answer = tokio::time::timeout(self.wait_timeout, request).await;
        let answer =
            answer.map_err(|_| unreachable(format!("waited {}", humantime::format_duration(self.wait_timeout))))?;
        let action = clean(action);
        answer.map_err(|error| match error {
            kube::Error::Api(status) if status.code == 403 => Failure::Forbidden(action),
            kube::Error::Api(status) if status.code == 404 => Failure::NotFound(action),
            kube::Error::Api(status) if status.code == 401 => {
                Failure::Refused { action, code: 401, message: "the credentials were refused; log in again".into() }
            }
            kube::Error::Api(status) => Failure::Refused { action, code: status.code, message: clean(&status.message) },
            kube::Error::SerdeError(cause) => Failure::Malformed(clean(&format!("cannot {action}: {cause}"))),
            error => {
                let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
                if causes.clone().any(|cause| cause.is::<kube::client::AuthError>()) {
                    return unreachable("the kubeconfig's credentials could not be renewed".into());
                }
                unreachable(causes.last().map(|cause| clean(&cause.to_string())).unwrap_or_default())
            }
        })
    }

    /// `namespace` is `None` for a kind that has none. No object has a name that does not fit in a path.
    pub async fn get<K: Kind>(&self, namespace: Option<&str>, name: &str) -> Result<Option<K>, Failure> {
        if !fits_a_path(name) || !namespace.is_none_or(fits_a_path) {
            return Ok(None);
        }
        let place = namespace.map(|namespace| format!(" in namespace {namespace}")).unwrap_or_default();
        let request = Request::new(K::url_path(&(), namespace)).get(name, &GetParams::default());
        let send = async { self.client.request_text(request.map_err(kube::Error::BuildRequest)?).await };
        match self.call(&format!("get {}{place}", K::plural(&())), send).await {
            Ok(text) => decode(&text).map(Some),
            Err(Failure::NotFound(_)) => Ok(None),
            Err(failure) => Err(failure),
        }
    }

    pub async fn list<K: Kind>(&self, query: Query) -> Result<Vec<K>, Failure> {
        self.gather(query, Some).await
    }

    /// Holds one page at a time, and what `keep` takes from each object. A malformed object becomes a note.
    pub async fn gather<K: Kind, T>(
        &self,
        query: Query,
        mut keep: impl FnMut(K) -> Option<T>,
    ) -> Result<Vec<T>, Failure> {
        let mut kept = Vec::new();
        self.visit(query, |object| kept.extend(keep(object))).await?;
        Ok(kept)
    }

    /// Returns whether `take` was given all of them, which it is not if one is malformed.
    pub async fn visit<K: Kind>(&self, query: Query, mut take: impl FnMut(K)) -> Result<bool, Failure> {
        let (namespace, mut params) = (query.namespace.as_deref(), query.params.limit(PAGE));
        let place = namespace.map(|namespace| format!(" in namespace {namespace}")).unwrap_or_default();
        let action = format!("list {}{place}", K::plural(&()));
        let mut whole = true;
        if !namespace.is_none_or(fits_a_path) {
            return Ok(whole);
        }
        loop {
            let request = Request::new(K::url_path(&(), namespace)).list(&params);
            let send = async { self.client.request::<Chunk>(request.map_err(kube::Error::BuildRequest)?).await };
            let chunk = self.call(&action, send).await?;
            for item in chunk.items.unwrap_or_default() {
                match decode(item.get()) {
                    Ok(object) => take(object),
                    Err(failure) => {
                        whole = false;
                        self.note(failure.to_string());
                    }
                }
            }
            params.continue_token = chunk.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(whole);
            }
        }
    }

    /// Goes on without what is forbidden or malformed, with a note, and without a kind that is not installed.
    pub fn optional<T>(&self, result: Result<T, Failure>) -> Result<Option<T>, Failure> {
        match result {
            Ok(value) => return Ok(Some(value)),
            Err(Failure::NotFound(_)) => {}
            Err(failure @ Failure::Malformed(_)) => self.note(failure.to_string()),
            Err(Failure::Forbidden(action)) => self.note(format!("You may not {action}, so they are left out.")),
            Err(failure) => return Err(failure),
        }
        Ok(None)
    }

    /// Something that the reader should know about what was read.
    pub fn note(&self, note: String) {
        self.notes.lock().insert(note);
    }

    pub fn take_notes(&self) -> Vec<String> {
        std::mem::take(&mut *self.notes.lock()).into_iter().collect()
    }
}

fn fits_a_path(name: &str) -> bool {
    !matches!(name, "" | "." | "..") && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._:".contains(&byte))
}

fn decode<K: Kind>(text: &str) -> Result<K, Failure> {
    serde_json::from_str(text).or_else(|_| {
        let mut object: Value = serde_json::from_str(text).unwrap_or_default();
        clamp_times(&mut object);
        K::deserialize(&object).map_err(|cause| {
            let parts = ["namespace", "name"].map(|key| object["metadata"][key].as_str());
            let name = parts.into_iter().flatten().collect::<Vec<_>>().join("/");
            Failure::Malformed(clean(&format!("{} {name} is malformed, so it is left out: {cause}.", K::kind(&()))))
        })
    })
}

/// Kubernetes takes times up to the end of the year 9999, which is how some programs write "never". Ours end a day sooner.
fn clamp_times(value: &mut Value) {
    match value {
        Value::String(text) if text.starts_with("9999-12-3") && text.get(10..11) == Some("T") => {
            text.replace_range(..10, "9999-12-28");
        }
        Value::Array(items) => items.iter_mut().for_each(clamp_times),
        Value::Object(fields) => fields.values_mut().for_each(clamp_times),
        _ => {}
    }
}
