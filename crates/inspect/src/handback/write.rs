//! The command's writes. Each is a compare-and-swap, and one that loses leaves its object for the next round.

use std::fmt::Debug;

use diskmoor_api::{AzDriverNode, AzVolume, AzVolumeAttachment, keys};
use diskmoor_core::{names, objects::Meta};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::{
    core::v1::Node,
    storage::v1::{CSIDriver, CSIDriverSpec},
};
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, ObjectMeta, Patch, PatchParams, PostParams, Preconditions},
};
use serde_json::{Value, json};

use super::plan::{Plan, Write};
use crate::cluster::{Cluster, Failure, Kind};

const AT_ONCE: usize = 16;

pub(super) async fn carry_out(cluster: &Cluster, namespace: &str, plan: &Plan) -> Result<(), Failure> {
    let records = &Api::<AzVolumeAttachment>::namespaced(cluster.client(), namespace);
    let volumes = &Api::<AzVolume>::namespaced(cluster.client(), namespace);
    let reports = &Api::<AzDriverNode>::namespaced(cluster.client(), namespace);
    let nodes = &Api::<Node>::all(cluster.client());
    let write = async |write: &Write| {
        let result = match write {
            Write::ReleaseRecord(meta, stale) => {
                release(cluster, records, meta, stale, &[keys::ATTACHMENT_FINALIZER]).await
            }
            Write::ReleaseVolume(meta, stale) => {
                release(cluster, volumes, meta, stale, &[keys::VOLUME_FINALIZER, names::PROVISIONING_FINALIZER]).await
            }
            Write::ReleaseReport(meta) => {
                let others = Vec::from_iter(meta.finalizers.iter().filter(|name| *name != keys::FENCED_FINALIZER));
                let metadata = json!({"resourceVersion": meta.version, "finalizers": others});
                edit(cluster, reports, meta, json!({"metadata": metadata, "spec": {"fenced": null}})).await
            }
            Write::Taints(meta, taints) => {
                let patch = json!({"metadata": {"resourceVersion": meta.version}, "spec": {"taints": taints}});
                edit(cluster, nodes, meta, patch).await
            }
            Write::DeleteRecord(meta) => delete(cluster, records, meta).await,
            Write::DeleteVolume(meta) => delete(cluster, volumes, meta).await,
            Write::RequireAttach(object) => require_attach(cluster, object).await,
        };
        match result {
            Err(Failure::NotFound(_) | Failure::Refused { code: 409, .. }) => Ok(()),
            result => result,
        }
    };
    stream::iter(plan.writes()).map(write).buffer_unordered(AT_ONCE).try_collect().await
}

/// `attachRequired` cannot be edited. Kubernetes takes it as true while the CSIDriver is missing, so a crash in between is safe.
async fn require_attach(cluster: &Cluster, old: &CSIDriver) -> Result<(), Failure> {
    let (api, ObjectMeta { name, labels, annotations, .. }) = (Api::all(cluster.client()), old.metadata.clone());
    let new = CSIDriver {
        metadata: ObjectMeta { name, labels, annotations, ..ObjectMeta::default() },
        spec: CSIDriverSpec { attach_required: Some(true), ..old.spec.clone() },
    };
    delete(cluster, &api, &Meta::of(&old.metadata)).await?;
    let action = format!("create csidrivers {}", old.name_any());
    cluster.call(&action, api.create(&PostParams::default(), &new)).await.map(drop)
}

async fn release<K: Kind + Clone + Debug>(
    cluster: &Cluster,
    api: &Api<K>,
    meta: &Meta,
    stale: &[&str],
    finalizers: &[&str],
) -> Result<(), Failure> {
    let mut version = meta.version.clone();
    if !stale.is_empty() {
        let status: Value = stale.iter().map(|field| (*field, Value::Null)).collect();
        let patch = Patch::Merge(json!({"metadata": {"resourceVersion": version}, "status": status}));
        let (action, params) = (format!("patch {}/status {}", K::plural(&()), meta.name), PatchParams::default());
        let stored = cluster.call(&action, api.patch_status(&meta.name, &params, &patch)).await?;
        version = stored.resource_version().unwrap_or(version);
    }
    let others: Vec<_> = meta.finalizers.iter().filter(|name| !finalizers.contains(&name.as_str())).collect();
    edit(cluster, api, meta, json!({"metadata": {"resourceVersion": version, "finalizers": others}})).await
}

async fn edit<K: Kind + Clone + Debug>(
    cluster: &Cluster,
    api: &Api<K>,
    meta: &Meta,
    patch: Value,
) -> Result<(), Failure> {
    let action = format!("patch {} {}", K::plural(&()), meta.name);
    cluster.call(&action, api.patch(&meta.name, &PatchParams::default(), &Patch::Merge(patch))).await.map(drop)
}

async fn delete<K: Kind + Clone + Debug>(cluster: &Cluster, api: &Api<K>, meta: &Meta) -> Result<(), Failure> {
    let unchanged = Preconditions { uid: Some(meta.uid.to_string()), resource_version: Some(meta.version.clone()) };
    let (action, params) = (format!("delete {} {}", K::plural(&()), meta.name), DeleteParams::default());
    cluster.call(&action, api.delete(&meta.name, &params.preconditions(unchanged))).await.map(drop)
}
