//! Finds the pods that a pod has a required affinity or anti-affinity to. The cache does not keep them.
//!
//! A pod's author chooses what is listed, so the lists run in a task of their own, one after another, for a few pods at
//! a time. Only the placement of replicas ever waits for them.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use diskmoor_core::{
    pod::{self, MAX_PEERS, PeerTerm, Peers},
    view::Subject,
};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, api::ListParams, core::Selector};
use tracing::warn;

use crate::{
    context::{ApiError, Context, call},
    reconcile,
};

/// For how many pods at once.
pub(crate) const SEARCHES: usize = 2;
/// A page is decoded whole.
const PAGE: u32 = 50;
const RETRY: Duration = Duration::from_secs(10);

pub(crate) fn start(context: &Arc<Context>, subject: &Subject, pod: Box<pod::Pod>) {
    if std::mem::replace(&mut context.desks.entry(subject.clone()).or_default().finding_peers, true) {
        return;
    }
    let (context, subject) = (context.clone(), subject.clone());
    tokio::spawn(async move {
        let turn = context.peer_searches.acquire().await;
        // Boxed, so that the tasks that wait for a turn stay small.
        let found = Box::pin(find(&context, &pod)).await;
        drop(turn);
        if let Err(error) = &found {
            warn!(pod = pod.meta.name, %error, "the pod's peers could not be listed, and will be again");
            tokio::time::sleep(RETRY).await;
        }
        let mut desk = context.desks.entry(subject.clone()).or_default();
        (desk.peers, desk.finding_peers) = (found.ok(), false);
        drop(desk);
        reconcile::trigger(&context, subject);
    });
}

async fn find(context: &Context, pod: &pod::Pod) -> Result<Peers, ApiError> {
    let (mut nodes, mut listed) = (Vec::new(), 0);
    for term in &pod.peer_terms {
        nodes.push(nodes_of(context, term, &pod.meta.uid, &mut listed).await?);
    }
    Ok(Peers { pod: pod.meta.uid.clone(), read_at: context.clock.now(), nodes, too_many: listed > MAX_PEERS })
}

/// `listed` counts the pods that have been read. Nothing more is read once they are too many.
async fn nodes_of(
    context: &Context,
    term: &PeerTerm,
    own: &str,
    listed: &mut usize,
) -> Result<BTreeSet<String>, ApiError> {
    // The API server has checked the selector. One that it let through and kube cannot read matches no pod.
    let Ok(selector) = Selector::try_from(term.selector.clone()) else { return Ok(BTreeSet::new()) };
    let apis = match &term.namespaces {
        Some(names) => names.iter().map(|name| Api::<Pod>::namespaced(context.client.clone(), name)).collect(),
        None => vec![context.api::<Pod>()],
    };
    let mut nodes = BTreeSet::new();
    for api in apis {
        let mut params = ListParams::default().labels_from(&selector).limit(PAGE);
        while *listed <= MAX_PEERS {
            let page = call(api.list(&params)).await?;
            *listed += page.items.len();
            let others =
                page.items.into_iter().filter(|it| pod::is_live(it) && it.metadata.uid.as_deref() != Some(own));
            nodes.extend(others.filter_map(|pod| pod.spec?.node_name));
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                break;
            }
        }
    }
    Ok(nodes)
}
