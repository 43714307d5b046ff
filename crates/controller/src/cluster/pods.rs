//! Reads of pods and claims that the cache does not keep.

use std::collections::{BTreeMap, BTreeSet};

use diskmoor_core::{
    names,
    objects::{self, Meta, Sharing},
    view::{NodeReadSet, PendingPodSearch, VolumeReadSet},
};
use diskmoor_types::{NodeName, is_object_name};
use futures::future::try_join_all;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use kube::{Api, ResourceExt, api::ListParams};

use super::Cluster;
use crate::api_server::{ApiError, call};

/// How many of a node's claims are read at once.
const CLAIM_READS: usize = 8;

/// Lists the node's pods. `more_fields` is appended to the field selector.
async fn on_node(api: Api<Pod>, node: &str, more_fields: &str) -> Result<Vec<Pod>, ApiError> {
    // The name may come from a field that users write.
    if !is_object_name(node) {
        return Ok(Vec::new());
    }
    let params = ListParams::default().fields(&format!("spec.nodeName={node}{more_fields}"));
    Ok(call(api.list(&params)).await?.items)
}

/// Brings the pods that could ask for the set's disk on its nodes into the cache.
pub(super) async fn read_on_nodes(cluster: &Cluster, set: &VolumeReadSet) -> Result<(), ApiError> {
    let namespaces = set.pod_namespaces.iter().flatten().filter(|namespace| is_object_name(namespace));
    let in_namespace = |namespace| Api::namespaced(cluster.api::<Pod>().into_client(), namespace);
    let lists = namespaces.flat_map(|it| set.nodes.iter().map(|node| on_node(in_namespace(it), node, "")));
    let (sent, lists) = (cluster.list_number::<Pod>(), Vec::from_iter(lists));
    for pod in try_join_all(lists).await?.into_iter().flatten() {
        cluster.ingest_reply(sent, pod).await?;
    }
    Ok(())
}

/// Those of the search's nodes on which a pod waits for its disk.
pub(super) async fn awaited_on(
    cluster: &Cluster,
    search: Option<&PendingPodSearch>,
) -> Result<BTreeSet<NodeName>, ApiError> {
    let mut found = BTreeSet::new();
    let Some(PendingPodSearch { disk, pvs, nodes }) = search else { return Ok(found) };
    for node in nodes {
        let pods = on_node(cluster.api(), node, ",status.phase=Pending").await?;
        let is_this_disk = |handle: &str| cluster.cache.read().key_of_handle(handle).disk() == Some(disk);
        if pods.iter().any(|pod| objects::awaits_disk(pod, pvs, is_this_disk)) {
            found.insert(node.clone());
        }
    }
    Ok(found)
}

/// Brings the cache up to date on a node's pods and their claims. Gives what it does not keep: our controller's own pods
/// there, and how many writers each claim of another driver allows.
pub(super) async fn read_with_claims(
    cluster: &Cluster,
    set: &NodeReadSet,
) -> Result<(Vec<Meta>, BTreeMap<String, Sharing>), ApiError> {
    let (mut controllers, mut missing) = (Vec::new(), BTreeSet::from_iter(&set.pods));
    let sent = cluster.list_number::<Pod>();
    for object in on_node(cluster.api(), &set.node, "").await? {
        let meta = Meta::of_namespaced(&object.metadata);
        missing.remove(&meta.name);
        let driver = object.labels().get(names::CONTROLLER_LABEL);
        if driver.is_some_and(|driver| driver == cluster.cache.read().driver()) && !meta.deleting {
            controllers.push(meta);
        }
        cluster.ingest_reply(sent, object).await?;
    }
    try_join_all(missing.into_iter().map(|pod| cluster.refresh::<Pod>(pod))).await?;
    Ok((controllers, read_claims(cluster, set).await?))
}

/// A pod can name any number of claims that do not exist, so its reads end at the first claim that rules its failover out.
async fn read_claims(cluster: &Cluster, set: &NodeReadSet) -> Result<BTreeMap<String, Sharing>, ApiError> {
    for claims in set.own_pvcs.chunks(CLAIM_READS) {
        try_join_all(claims.iter().map(|claim| read_claim(cluster, claim))).await?;
    }
    let mut found = BTreeMap::new();
    for of_one_pod in &set.other_pvcs {
        for claims in of_one_pod.chunks(CLAIM_READS) {
            let unread: Vec<String> = claims.iter().filter(|claim| !found.contains_key(*claim)).cloned().collect();
            let read = try_join_all(unread.iter().map(|claim| read_claim(cluster, claim))).await?;
            found.extend(unread.into_iter().zip(read));
            if claims.iter().any(|claim| found.get(claim) == Some(&Sharing::OneWriter)) {
                break;
            }
        }
    }
    Ok(found)
}

async fn read_claim(cluster: &Cluster, full_name: &str) -> Result<Sharing, ApiError> {
    let Some((api, name)) = cluster.locate::<PersistentVolumeClaim>(full_name) else { return Ok(Sharing::OneWriter) };
    let sent = cluster.list_number::<PersistentVolumeClaim>();
    let Some(object) = call(api.get_opt(name)).await? else { return Ok(Sharing::OneWriter) };
    let sharing = Sharing::of(&object);
    cluster.ingest_reply(sent, object).await.map(|()| sharing)
}
