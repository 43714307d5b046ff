//! Keeps the Secret, the configuration's `caBundle` and token, and this replica's copies as [`rotation`] wants them.
//!
//! Any replica may write, since each write is conditional on the version that was read.

use std::{fmt::Debug, pin::pin, sync::Arc, time::Duration};

use diskmoor_core::names;
use futures::{Stream, StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::{
    ByteString,
    api::{
        admissionregistration::v1::{MutatingWebhook, MutatingWebhookConfiguration as Configuration},
        core::v1::Secret,
    },
    serde_json,
};
use kube::{
    Api, Resource,
    api::{Patch, PatchParams, PostParams},
    runtime::{WatchStreamExt, watcher},
};
use serde::de::DeserializeOwned;
use serde_json::json;
use tracing::{info, warn};
use url::{Host, Url};

use super::{
    certificate::{self, Presented},
    rotation::{self, Action, Configured, Generation},
    token::{self, Accepted},
};
use crate::{
    api_server::{ApiError, call},
    cluster::Cluster,
};

/// The Secret's key for the generations, which are stored as JSON.
const KEY: &str = "certificates.json";
const IDLE: Duration = Duration::from_secs(600);
const RETRY: Duration = Duration::from_secs(5);
/// The wait between rounds, so that a conflict with another writer of the bundle stays slow.
const PAUSE: Duration = Duration::from_millis(250);

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("MutatingWebhookConfiguration {0} is missing or empty; install the chart, or leave out --webhook-endpoint")]
    NoConfiguration(String),
    #[error("cannot {action}: {cause}; check the API server and RBAC, or upgrade the chart to restore its objects")]
    Api { action: &'static str, cause: ApiError },
    #[error("cannot make a certificate: {0}; check the names in the configuration's clientConfig")]
    Issue(#[from] rcgen::Error),
}

fn cannot(action: &'static str) -> impl FnOnce(ApiError) -> Error {
    move |cause| Error::Api { action, cause }
}

struct Syncer {
    /// The name of both the configuration and the Secret.
    name: String,
    configurations: Api<Configuration>,
    secrets: Api<Secret>,
    presented: Arc<Presented>,
    accepted: Arc<Accepted>,
}

pub(super) async fn run(cluster: Arc<Cluster>, presented: Arc<Presented>, accepted: Arc<Accepted>) {
    let syncer = Syncer {
        name: names::steering(cluster.cache.read().driver()),
        configurations: Api::all(cluster.client.clone()),
        secrets: Api::namespaced(cluster.client.clone(), &cluster.namespace),
        presented,
        accepted,
    };
    let changes = stream::select(changes(&syncer.configurations, &syncer.name), changes(&syncer.secrets, &syncer.name));
    let mut changes = pin!(changes.ready_chunks(64));
    let mut reported = None;
    loop {
        let (wait, problem) = match syncer.round().await {
            Ok(SyncResult::Wrote) => (Duration::ZERO, None),
            Ok(SyncResult::Settled) => (IDLE, None),
            // Another replica wrote first.
            Err(Error::Api { cause, .. }) if cause.has_code(409) => (Duration::ZERO, None),
            Err(error) => (RETRY, Some(error.to_string())),
        };
        if let Some(problem) = problem.as_ref().filter(|_| problem != reported) {
            warn!(name = syncer.name, "pods may not be steered: {problem}");
        }
        reported = problem;
        tokio::time::sleep(PAUSE).await;
        let _ = tokio::time::timeout(wait, changes.next()).await;
    }
}

/// The changes to one object. A failed watch counts as a change, so it turns into polling. Naming the object lets RBAC
/// allow just that one.
fn changes<K>(api: &Api<K>, name: &str) -> impl Stream<Item = ()> + use<K>
where
    K: Resource + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let config = watcher::Config::default().fields(&format!("metadata.name={name}"));
    watcher(api.clone(), config).default_backoff().map(|event| {
        if let Err(error) = event {
            warn!(%error, "cannot watch one of the webhook's objects, and will poll; check the API server and RBAC");
        }
    })
}

enum SyncResult {
    Wrote,
    Settled,
}

impl Syncer {
    async fn round(&self) -> Result<SyncResult, Error> {
        // In this order, a bundle made from a stale Secret cannot replace one made from a later Secret.
        let configuration = call(self.configurations.get_opt(&self.name)).await;
        let configuration = configuration.map_err(cannot("read the webhook's configuration"))?.unwrap_or_default();
        let webhooks = configuration.webhooks.unwrap_or_default();
        let configured = configured_in(&webhooks).ok_or_else(|| Error::NoConfiguration(self.name.clone()))?;
        let secret = call(self.secrets.get_opt(&self.name)).await.map_err(cannot("read the webhook's Secret"))?;

        let (stored, now) = (secret.as_ref().map(generations).unwrap_or_default(), Timestamp::now());
        self.accepted.set(stored.iter().map(Generation::token));
        if let Some(generation) = rotation::to_serve(&stored, &configured.names, now)
            && certificate::load(generation).is_some_and(|key| self.presented.set(key))
        {
            info!(expires = %generation.expires, "the webhook has loaded a certificate");
        }
        match rotation::next(&stored, &configured, now) {
            None => return Ok(SyncResult::Settled),
            Some(Action::Issue(mut kept)) => {
                kept.push(certificate::issue(&configured.names, now)?);
                self.store(secret, &kept).await?;
                info!(names = ?configured.names, "made a certificate for the webhook");
            }
            Some(Action::Store(kept)) => self.store(secret, &kept).await?,
            Some(Action::Publish { bundle, token }) => {
                let bundle = ByteString(bundle.into());
                let webhooks = webhooks.iter().map(|webhook| {
                    let mut config = token::patch(&webhook.client_config, &token);
                    config["caBundle"] = json!(bundle);
                    json!({"name": webhook.name, "clientConfig": config})
                });
                let patch = Patch::Strategic(json!({
                    "metadata": {"resourceVersion": configuration.metadata.resource_version},
                    "webhooks": Vec::from_iter(webhooks),
                }));
                let written = call(self.configurations.patch(&self.name, &PatchParams::default(), &patch)).await;
                written.map_err(withhold_words).map_err(cannot("write the webhook's caBundle and path"))?;
                info!("wrote the webhook's caBundle and path");
            }
        }
        Ok(SyncResult::Wrote)
    }

    async fn store(&self, read: Option<Secret>, generations: &[Generation]) -> Result<(), Error> {
        let (exists, mut secret, params) = (read.is_some(), read.unwrap_or_default(), PostParams::default());
        secret.metadata.name = Some(self.name.clone());
        secret.data.get_or_insert_default().insert(KEY.into(), ByteString(json!(generations).to_string().into()));
        let written = if exists {
            call(self.secrets.replace(&self.name, &params, &secret)).await
        } else {
            call(self.secrets.create(&params, &secret)).await
        };
        written.map(drop).map_err(withhold_words).map_err(cannot("write the webhook's Secret"))
    }
}

/// An admission policy that refuses a key or a token may quote it, so only the status code is passed on.
fn withhold_words(mut error: ApiError) -> ApiError {
    if let ApiError::Kube(kube::Error::Api(status)) = &mut error {
        status.message = format!("the API server answered with status {}", status.code);
    }
    error
}

/// What cannot be read is left out, and so gets replaced.
fn generations(secret: &Secret) -> Vec<Generation> {
    let text = secret.data.as_ref().and_then(|data| data.get(KEY));
    let stored: Vec<Generation> = text.and_then(|text| serde_json::from_slice(&text.0).ok()).unwrap_or_default();
    stored.into_iter().filter(|generation| certificate::load(generation).is_some()).collect()
}

fn configured_in(webhooks: &[MutatingWebhook]) -> Option<Configured> {
    let mut all = webhooks.iter().map(|it| (it.client_config.ca_bundle.as_ref(), token::configured(&it.client_config)));
    let first = all.next()?;
    let (bundle, token) = if all.all(|other| other == first) { first } else { (None, None) };
    Some(Configured {
        names: webhooks.iter().map(server_name).collect::<Option<_>>()?,
        bundle: bundle.map(|bundle| String::from_utf8_lossy(&bundle.0).into()),
        token: token.map(Into::into),
    })
}

/// The name that the API server expects in the certificate.
fn server_name(webhook: &MutatingWebhook) -> Option<String> {
    if let Some(service) = &webhook.client_config.service {
        return Some(format!("{}.{}.svc", service.name, service.namespace));
    }
    Some(match Url::parse(webhook.client_config.url.as_ref()?).ok()?.host()? {
        Host::Ipv6(address) => address.to_string(),
        host => host.to_string(),
    })
}
