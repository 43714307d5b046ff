//! Evicts pods, each in a task of its own, so that a refusal or a slow answer holds up no failover of their node.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use diskmoor_core::{
    objects::{Kind, Meta},
    plan::Event,
};
use diskmoor_types::Uid;
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, api::PostParams};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::Instant;
use tracing::{info, warn};

use super::Cluster;
use crate::api_server::{ApiError, call};

/// The shortest time between two attempts at one pod.
const PAUSE: Duration = Duration::from_secs(1);
/// How long a pod's last attempt is remembered.
const MEMORY: Duration = Duration::from_secs(60);

pub(crate) struct Evictions {
    cluster: Arc<Cluster>,
    attempts: Arc<Mutex<BTreeMap<Uid, Attempt>>>,
}

struct Attempt {
    began: Instant,
    /// An event has reported a refusal.
    is_reported: bool,
}

impl Evictions {
    pub(crate) fn new(cluster: Arc<Cluster>) -> Self {
        Self { cluster, attempts: Arc::default() }
    }

    pub(crate) fn start(&self, pod: Meta) {
        let (mut known, began) = (self.attempts.lock(), Instant::now());
        known.retain(|_, attempt| attempt.began.elapsed() < MEMORY);
        let last = known.get(&pod.uid);
        if last.is_some_and(|last| last.began.elapsed() < PAUSE) || !self.cluster.leadership.is_leading() {
            return;
        }
        let is_reported = last.is_some_and(|last| last.is_reported);
        known.insert(pod.uid.clone(), Attempt { began, is_reported });
        let (cluster, attempts) = (self.cluster.clone(), self.attempts.clone());
        tokio::spawn(async move {
            let error = match evict(&cluster, &pod).await {
                Ok(()) => return info!(pod = pod.name, "evicted"),
                // The pod is gone, or another has its name.
                Err(error) if error.has_code(404) || error.has_code(409) => return,
                Err(error) => error,
            };
            let is_news =
                attempts.lock().get_mut(&pod.uid).is_some_and(|it| !std::mem::replace(&mut it.is_reported, true));
            if is_news {
                warn!(pod = pod.name, %error, "the eviction failed, and will be tried again");
                let message = format!(
                    "The eviction failed, and is tried again: {error}. Check the pod's PodDisruptionBudget, and that the \
                     controller may create pods/eviction."
                );
                cluster.publish(Kind::Pod, &pod.name, &pod.uid, Event::warning("EvictionRefused", message));
            }
        });
    }
}

async fn evict(cluster: &Cluster, pod: &Meta) -> Result<(), ApiError> {
    let (namespace, name) = pod.name.split_once('/').unwrap_or_default();
    let eviction = json!({
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": name},
        "deleteOptions": {"preconditions": {"uid": pod.uid.as_str()}},
    });
    let pods = Api::<Pod>::namespaced(cluster.plain_client.clone(), namespace);
    call(pods.create_subresource::<_, Value>("eviction", name, &PostParams::default(), &eviction)).await.map(drop)
}
