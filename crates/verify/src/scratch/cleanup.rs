//! Removes what a run has made. It goes by the run's name alone, so it serves for a killed run too, and can be repeated.

use std::{fmt::Debug, time::Duration};

use diskmoor_api::{AzDriverNode, AzVolume, AzVolumeAttachment, FenceStep, keys};
use diskmoor_inspect::cluster::{Cluster, Failure, Kind, Query};
use jiff::Timestamp;
use k8s_openapi::{
    NamespaceResourceScope,
    api::{
        core::v1::{ConfigMap, Node, PersistentVolume, PersistentVolumeClaim, Pod, ServiceAccount},
        rbac::v1::{ClusterRole, ClusterRoleBinding},
        storage::v1::StorageClass,
    },
};
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, Patch, PatchParams},
};
use serde_json::json;

use super::{
    objects::{RUN_ANNOTATION, RUN_LABEL},
    wait::{Obstacle, until},
};
use crate::{
    plan::{Plan, Run},
    progress,
    protocol::{ABANDONED_AFTER, RENEWED_KEY, Side},
};

/// Removes the runs of this driver whose command has been killed, and notes any that cannot be removed or may still be running.
pub(crate) async fn remove_abandoned_runs(cluster: &Cluster, plan: &Plan) -> Result<(), Failure> {
    let keep = |class: StorageClass| {
        let run: Run = serde_json::from_str(class.annotations().get(RUN_ANNOTATION)?).ok()?;
        // A copy of a run's class under another name is the operator's own.
        let is_run = run.name == class.name_any() && class.labels().get(RUN_LABEL) == Some(&run.name);
        (is_run && run.driver == plan.run.driver).then_some((run, class.creation_timestamp()?.0))
    };
    for (run, created) in cluster.gather(Query::default(), keep).await? {
        let mailbox: Option<ConfigMap> = cluster.get(Some(&run.namespace), &run.name).await?;
        let renewed: Option<Timestamp> = mailbox.and_then(|mailbox| mailbox.data?.get(RENEWED_KEY)?.parse().ok());
        let silence = cluster.now().await?.duration_since(renewed.unwrap_or(created));
        let (name, command) = (&run.name, plan.removal_command(&run.name));
        if !Duration::try_from(silence).is_ok_and(|silence| silence >= ABANDONED_AFTER) {
            cluster.note(format!("Run {name} may still be going on. If it was killed, remove it with: {command}"));
            continue;
        }
        progress(&format!("Removing what run {name} has left"));
        cluster.note(match remove(cluster, &run, plan.timeout).await {
            Ok(()) => format!("Removed what the earlier run {name} had left."),
            Err(cause) => format!("The earlier run {name} could not be removed: {cause}"),
        });
    }
    Ok(())
}

/// The pods go first, so that no disk is detached from under a writer. The StorageClass goes last, since it is how a later run
/// finds the rest.
pub(crate) async fn remove(cluster: &Cluster, run: &Run, timeout: Duration) -> Result<(), String> {
    let (namespace, name, pair) = (&run.namespace, &run.name, Side::BOTH.map(|side| run.name_for(side)));
    let own = std::slice::from_ref(name);
    let remains = |kind: &str, name: &str| format!("{kind} {name} is still there");

    until(timeout, async || remove_all(cluster, namespace, &pair, |it: &Pod| remains("pod", &it.name_any())).await)
        .await?;
    let volumes = until(timeout, async || volumes_of(cluster, run).await).await?;
    // Deleted before the records have gone, so that the controller finishes by itself once a detach that fails succeeds.
    let claims = Api::<PersistentVolumeClaim>::namespaced(cluster.client(), namespace);
    until(timeout, async || delete(cluster, &claims, name).await).await?;
    until(timeout, async || remove_records(cluster, run, &pair).await).await?;
    until(timeout, async || {
        remove_all(cluster, namespace, own, |_: &PersistentVolumeClaim| remains("claim", name)).await?;
        check_disk_gone(cluster, run, &volumes).await?;
        check_node_readmitted(cluster, run).await?;
        remove_all(cluster, namespace, own, |_: &ConfigMap| remains("ConfigMap", name)).await?;
        delete(cluster, &Api::<ClusterRoleBinding>::all(cluster.client()), name).await?;
        delete(cluster, &Api::<ClusterRole>::all(cluster.client()), name).await?;
        remove_all(cluster, namespace, own, |_: &ServiceAccount| remains("ServiceAccount", name)).await?;
        delete(cluster, &Api::<StorageClass>::all(cluster.client()), name).await
    })
    .await
}

/// Asks for the object's deletion. One that does not exist is no error.
pub(super) async fn delete<K: Kind + Clone + Debug>(
    cluster: &Cluster,
    api: &Api<K>,
    name: &str,
) -> Result<(), Obstacle> {
    let (action, params) = (format!("delete {} {name}", K::kind(&())), DeleteParams::background());
    match cluster.call(&action, api.delete(name, &params)).await {
        Ok(_) | Err(Failure::NotFound(_)) => Ok(()),
        Err(failure) => Err(failure.into()),
    }
}

/// Deletes the objects, and passes once they are gone. `describe` says what holds up one that is not.
async fn remove_all<K>(
    cluster: &Cluster,
    namespace: &str,
    names: &[String],
    describe: impl Fn(&K) -> String,
) -> Result<(), Obstacle>
where
    K: Kind<Scope = NamespaceResourceScope> + Clone + Debug,
{
    for name in names {
        delete(cluster, &Api::<K>::namespaced(cluster.client(), namespace), name).await?;
    }
    for name in names {
        if let Some(object) = cluster.get::<K>(Some(namespace), name).await? {
            return Err(Obstacle::Passing(describe(&object)));
        }
    }
    Ok(())
}

async fn remove_records(cluster: &Cluster, run: &Run, names: &[String]) -> Result<(), Obstacle> {
    let api = Api::<AzVolumeAttachment>::namespaced(cluster.client(), &run.records_namespace);
    let mut outcome = Ok(());
    for name in names {
        delete(cluster, &api, name).await?;
        let Some(record) = cluster.get::<AzVolumeAttachment>(Some(&run.records_namespace), name).await? else {
            continue;
        };
        // A cloud that refuses the forced detach may accept an ordinary one, which a fence at an earlier step leads to.
        let status = record.status.clone().unwrap_or_default();
        if status.detach.is_some()
            && status.error.is_some()
            && status.fence.is_some_and(|it| it.step == FenceStep::Detach)
        {
            let (params, patch) =
                (PatchParams::default(), Patch::Merge(json!({"status": {"fence": {"step": "Revoked"}}})));
            cluster.call("write the record's status", api.patch_status(name, &params, &patch)).await?;
        }
        outcome = Err(Obstacle::of_record(&record).into_passing());
    }
    outcome
}

/// The name of the PersistentVolume and the AzVolume that provisioning makes for a claim.
pub(super) fn volume_name(claim: &PersistentVolumeClaim) -> String {
    format!("pvc-{}", claim.uid().unwrap_or_default())
}

async fn volumes_of(cluster: &Cluster, run: &Run) -> Result<Vec<String>, Obstacle> {
    if let Some(claim) = cluster.get(Some(&run.namespace), &run.name).await? {
        return Ok(vec![volume_name(&claim)]);
    }
    let of_run = |volume: PersistentVolume| {
        volume.metadata.name.filter(|_| volume.spec.is_some_and(|it| it.storage_class_name.as_ref() == Some(&run.name)))
    };
    Ok(cluster.gather(Query::default(), of_run).await?)
}

/// The controller lets a PersistentVolume go, and an AzVolume that has none yet, only once the cloud has deleted the disk.
async fn check_disk_gone(cluster: &Cluster, run: &Run, volumes: &[String]) -> Result<(), Obstacle> {
    for name in volumes {
        let volume: Option<AzVolume> = cluster.get(Some(&run.records_namespace), name).await?;
        let status = volume.map(|volume| volume.status.unwrap_or_default()).filter(|status| status.state != "Deleted");
        if status.is_some() || cluster.get::<PersistentVolume>(None, name).await?.is_some() {
            let cause = status
                .and_then(|it| it.error.map(|it| it.message).or(it.conditions.into_iter().next().map(|it| it.message)));
            return Err(Obstacle::Passing(cause.unwrap_or_else(|| format!("the disk of {name} has not been deleted"))));
        }
    }
    Ok(())
}

pub(super) fn has_taint(node: &Node, run: &Run) -> bool {
    let mut taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten());
    taints.any(|taint| taint.key == keys::FENCED_TAINT && taint.value.as_ref() == Some(&run.driver))
}

/// Only the node's plugin can say that the device is unused, so the run never takes its own entry out.
async fn check_node_readmitted(cluster: &Cluster, run: &Run) -> Result<(), Obstacle> {
    let report: Option<AzDriverNode> = cluster.get(Some(&run.records_namespace), &run.writer).await?;
    let fenced = report.map(|report| report.spec.fenced).unwrap_or_default();
    let is_held = match fenced.is_empty() {
        true => cluster.get::<Node>(None, &run.writer).await?.is_some_and(|node| has_taint(&node, run)),
        false => fenced.iter().any(|entry| entry.uid == run.name),
    };
    let cause = format!("node {} keeps its taint until its plugin reports the device unused", run.writer);
    if is_held { Err(Obstacle::Passing(cause)) } else { Ok(()) }
}
