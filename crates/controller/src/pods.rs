//! Reads of pods and claims that the cache does not keep.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use diskmoor_core::{
    claim::{self, Sharing},
    names, trim,
    view::{Fresh, Meta, Subject, View},
    vigil::MAX_OTHER_CLAIMS,
    wishes,
};
use futures::future::try_join_all;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use kube::{ResourceExt, api::ListParams};

use crate::{
    cache::Cached,
    context::{ApiError, Context, call},
    reread::{absorb_reply, refresh},
};

/// How many of a node's claims are read at once.
const CLAIM_READS: usize = 8;

async fn on_node(context: &Context, node: &str, more: &str) -> Result<Vec<Pod>, ApiError> {
    // The name may come from a field that users write.
    if !names::is_object_name(node) {
        return Ok(Vec::new());
    }
    let params = ListParams::default().fields(&format!("spec.nodeName={node}{more}"));
    Ok(call(context.api::<Pod>().list(&params)).await?.items)
}

/// Among the nodes that use the disk behind a deleted VolumeAttachment, those where a pod waits for it.
pub(crate) async fn awaited_on(context: &Context, view: &View) -> Result<BTreeSet<String>, ApiError> {
    let mut found = BTreeSet::new();
    for attachment in view.attachments.iter().filter(|attachment| attachment.meta.deleting) {
        if !view.nodes.get(&attachment.node).is_some_and(|node| node.ready && node.in_use) {
            continue;
        }
        let pods = on_node(context, &attachment.node, ",status.phase=Pending").await?;
        let is_this_disk =
            |handle: &str| context.cloud.disk_id(handle).is_ok_and(|disk| view.subject == Subject::Disk(disk));
        if pods.iter().any(|pod| trim::awaits_disk(pod, &view.pvs, is_this_disk)) {
            found.insert(attachment.node.clone());
        }
    }
    Ok(found)
}

/// Brings the cache up to date on a node's pods and their claims, and returns what it does not keep.
pub(crate) async fn reread_node(context: &Arc<Context>, view: &View, node: &str) -> Result<Fresh, ApiError> {
    let mut fresh = Fresh::default();
    let mut missing: BTreeSet<&String> = view.pods.iter().map(|pod| &pod.meta.name).collect();
    for object in on_node(context, node, "").await? {
        let key = Pod::key(&object.metadata);
        missing.remove(&key);
        let meta = Meta { name: key, ..trim::meta(&object.metadata) };
        if object.labels().get(names::CONTROLLER_LABEL) == Some(&context.settings.driver) && !meta.deleting {
            fresh.controllers.push(meta);
        }
        absorb_reply(context, object)?;
    }
    try_join_all(missing.into_iter().map(|key| refresh::<Pod>(context, key))).await?;
    fresh.claims = reread_claims(context, view).await?;
    Ok(fresh)
}

/// Reads the claims of the disks that have opted in to failover, and the other drivers' claims of their pods. A pod can
/// name any number of claims that do not exist, so its reads end at the first one that rules its failover out.
async fn reread_claims(context: &Arc<Context>, view: &View) -> Result<BTreeMap<String, Sharing>, ApiError> {
    let mut found = BTreeMap::new();
    let Some(vigil) = &view.vigil else { return Ok(found) };
    let opted_in = vigil.disks.iter().filter(|disk| wishes::failover(disk) == Ok(true));
    let own: Vec<String> = opted_in.flat_map(View::claims).map(|claim| claim.key()).collect();
    for keys in own.chunks(CLAIM_READS) {
        try_join_all(keys.iter().map(|key| read_claim(context, key))).await?;
    }
    for pod in view.pods.iter().filter(|pod| own.iter().any(|key| pod.claims.binary_search(key).is_ok())) {
        let others = Some(vigil.other_claims(pod)).filter(|keys| keys.len() <= MAX_OTHER_CLAIMS).unwrap_or_default();
        for keys in others.chunks(CLAIM_READS) {
            let unread: Vec<String> = keys.iter().copied().filter(|key| !found.contains_key(*key)).cloned().collect();
            let read = try_join_all(unread.iter().map(|key| read_claim(context, key))).await?;
            found.extend(unread.into_iter().zip(read));
            if keys.iter().any(|key| found.get(*key) == Some(&Sharing::OneWriter)) {
                break;
            }
        }
    }
    Ok(found)
}

async fn read_claim(context: &Arc<Context>, key: &str) -> Result<Sharing, ApiError> {
    let Some((api, name)) = context.locate::<PersistentVolumeClaim>(key) else { return Ok(Sharing::OneWriter) };
    let Some(object) = call(api.get_opt(name)).await? else { return Ok(Sharing::OneWriter) };
    let sharing = claim::sharing(&object);
    absorb_reply(context, object).map(|()| sharing)
}
