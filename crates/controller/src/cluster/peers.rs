//! Finds the pods that a pod has a required affinity or anti-affinity to. The cache does not keep them.
//!
//! A pod's author chooses what is listed, so the lists run in a task of their own, one after another, for a few pods at
//! a time. The placement of replicas and evictions wait for them, and a failover for a few seconds at most.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use diskmoor_core::{
    objects::{self, MAX_PEERS, PeerTerm, Peers},
    state::Input,
    view::Key,
};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, api::ListParams, core::Selector};
use tokio::sync::Semaphore;
use tracing::warn;

use super::Cluster;
use crate::{
    api_server::{ApiError, call},
    clock::Clock,
};

/// For how many pods peers are listed at once.
const SEARCHES: usize = 2;
/// How many pods are listed at once. A page is decoded whole.
const PAGE: u32 = 50;
const RETRY: Duration = Duration::from_secs(10);

/// The searches for peers that are running or waiting.
pub(crate) struct PeerSearches {
    cluster: Arc<Cluster>,
    clock: Clock,
    permits: Arc<Semaphore>,
}

impl PeerSearches {
    pub(crate) fn new(cluster: Arc<Cluster>, clock: Clock) -> Self {
        Self { cluster, clock, permits: Semaphore::new(SEARCHES).into() }
    }

    /// Starts a search, whose result goes to the state of `key`.
    pub(crate) fn start(&self, key: Key, pod: Box<objects::Pod>) {
        let (cluster, clock, permits) = (self.cluster.clone(), self.clock, self.permits.clone());
        tokio::spawn(async move {
            let permit = permits.acquire().await;
            // Boxed, so that the tasks that wait for a permit stay small.
            let found = Box::pin(find(&cluster, &pod, clock)).await;
            drop(permit);
            if let Err(error) = &found {
                warn!(pod = pod.meta.name, %error, "the pod's peers could not be listed, and will be again");
                tokio::time::sleep(RETRY).await;
            }
            cluster.states.send(key, Input::PeersListed(found.ok()));
        });
    }
}

async fn find(cluster: &Cluster, pod: &objects::Pod, clock: Clock) -> Result<Peers, ApiError> {
    let (mut nodes, mut listed) = (Vec::new(), 0);
    for term in &pod.peer_terms {
        nodes.push(nodes_of(cluster, term, &pod.meta.uid, &mut listed).await?);
    }
    Ok(Peers { pod: pod.meta.uid.clone(), read_at: clock.now(), nodes, too_many: listed > MAX_PEERS })
}

/// The nodes of the pods that match `term`. `listed` counts the pods that have been read, and nothing more is read once
/// they are too many.
async fn nodes_of(
    cluster: &Cluster,
    term: &PeerTerm,
    own: &str,
    listed: &mut usize,
) -> Result<BTreeSet<String>, ApiError> {
    // The API server has checked the selector. One that it let through and kube cannot read matches no pod.
    let Ok(selector) = Selector::try_from(term.selector.clone()) else { return Ok(BTreeSet::new()) };
    let apis = match &term.namespaces {
        Some(names) => names.iter().map(|name| Api::<Pod>::namespaced(cluster.client.clone(), name)).collect(),
        None => vec![cluster.api::<Pod>()],
    };
    let mut nodes = BTreeSet::new();
    for api in apis {
        let mut params = ListParams::default().labels_from(&selector).limit(PAGE);
        while *listed <= MAX_PEERS {
            let page = call(api.list(&params)).await?;
            *listed += page.items.len();
            let others =
                page.items.into_iter().filter(|it| objects::is_live(it) && it.metadata.uid.as_deref() != Some(own));
            nodes.extend(others.filter_map(|pod| pod.spec?.node_name));
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                break;
            }
        }
    }
    Ok(nodes)
}
