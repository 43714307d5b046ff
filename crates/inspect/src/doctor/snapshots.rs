//! The cluster has a snapshot-controller, without which no VolumeSnapshot ever reaches diskmoor.

use diskmoor_core::objects::snapshot_api::VolumeSnapshotClass;
use jiff::SignedDuration;
use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;

use super::{
    installation::Installation,
    line::{Line, Lines},
    workload::Program,
};
use crate::{
    cluster::{Failure, Query},
    facts::{Snapshot, snapshot::VolumeSnapshot},
    leaders::live_holder,
};

/// The Lease of a snapshot-controller with leader election. It also shows one that a managed control plane runs.
const LEASE: &str = "snapshot-controller-leader";
const DEFAULT_CLASS: &str = "snapshot.storage.kubernetes.io/is-default-class";
/// A snapshot-controller that works has bound a VolumeSnapshot by this time, or has said why not.
const BINDING_TIME: SignedDuration = SignedDuration::from_secs(30);

pub(super) async fn check(installation: &Installation<'_>) -> Lines {
    let (cluster, driver) = (installation.cluster, &installation.setup.driver);
    let classes =
        match cluster.gather(Query::default(), |it: VolumeSnapshotClass| (it.driver == *driver).then_some(it)).await {
            Err(Failure::NotFound(_)) => {
                return Ok(vec![Line::skip("The snapshot CRDs are not installed, so no snapshot can be taken.")]);
            }
            classes => classes?,
        };
    if classes.is_empty() {
        return Ok(vec![Line::skip("No VolumeSnapshotClass names this driver.")]);
    }
    let is_ours = |snapshot: &Snapshot| {
        classes.iter().any(|class| match &snapshot.class {
            Some(name) => class.name_any() == *name,
            None => class.annotations().get(DEFAULT_CLASS).is_some_and(|value| value == "true"),
        })
    };
    let snapshots =
        cluster.gather(Query::default(), |it: VolumeSnapshot| Some(Snapshot::new(it)).filter(is_ours)).await?;
    let (handled, unhandled): (Vec<_>, Vec<_>) =
        snapshots.iter().partition(|it| it.content.is_some() || it.error.is_some());
    let is_overdue = unhandled.iter().any(|it| installation.now.duration_since(it.meta.created) > BINDING_TIME);
    let line = match running_controller(installation).await? {
        Some(controller) if is_overdue => {
            Line::warn(format!("The snapshot-controller, {controller}, has not bound these:"), "Read its log.")
        }
        Some(controller) => return Ok(vec![Line::pass(format!("The snapshot-controller runs, as {controller}."))]),
        None if !handled.is_empty() && !is_overdue => {
            return Ok(vec![Line::pass("A snapshot-controller has bound this driver's VolumeSnapshots.")]);
        }
        None => Line::warn(
            "No running snapshot-controller was found. Without one, no VolumeSnapshot is bound or taken.",
            "Install it from kubernetes-csi/external-snapshotter, or turn on your provider's. diskmoor has none.",
        ),
    };
    Ok(vec![
        line.listing(unhandled.iter().map(|it| format!("VolumeSnapshot {} is not bound", it.object.key())).collect()),
    ])
}

/// The holder of the snapshot-controller's Lease, or else a Deployment of it that has a Ready pod.
async fn running_controller(installation: &Installation<'_>) -> Result<Option<String>, Failure> {
    let (cluster, named) = (installation.cluster, Query::default().field("metadata.name", LEASE));
    if let Some(holder) = cluster.gather(named, |lease: Lease| live_holder(&lease, installation.now)).await?.pop() {
        return Ok(Some(holder));
    }
    for workload in installation.workloads()?.iter().filter(|it| matches!(it.program, Program::SnapshotController)) {
        if workload.pods(cluster).await?.iter().any(|pod| pod.trouble.is_none()) {
            return Ok(Some(workload.to_string()));
        }
    }
    Ok(None)
}
