//! Cinder's snapshots. One is cut and ready at the same moment, when it becomes `available`.

use diskmoor_types::{CloudError, Code, ErrorKind, Snapshot, SnapshotRequest};
use serde_json::{Map, json};

use crate::{
    api::{Calls, Service},
    ids::Id,
    models::{GIB, VolumeSnapshot},
    pace::{follow, uncertain},
    provision::CLUSTER_KEY,
};

/// The metadata key that names the VolumeSnapshotContent for which a snapshot was requested.
const CONTENT_KEY: &str = "csi.storage.k8s.io/volumesnapshotcontent/name";

/// Names are not unique, so it looks first. Of several that delayed requests have made, the oldest is kept.
pub(crate) async fn create(calls: Calls<'_>, wanted: &SnapshotRequest, cluster: &str) -> Result<Snapshot, CloudError> {
    if let Some(known) = &wanted.known {
        let gone = format!("snapshot {known:.40} was deleted; delete the VolumeSnapshot and take another");
        return read(calls, Id::snapshot(known)?).await?.ok_or(CloudError::new(ErrorKind::Final, Code::NotFound, gone));
    }
    let force = force(wanted)?;
    let volume = Id::volume(&wanted.source).map_err(|error| CloudError { code: Code::NotFound, ..error })?;
    let mut ids = find(calls, wanted, volume).await?;
    if ids.is_empty() {
        let id = request(calls, wanted, volume, force, cluster).await?;
        await_cut(calls, id).await?;
        ids = find(calls, wanted, volume).await.map_err(uncertain)?;
        if !ids.contains(&id) {
            ids.push(id);
        }
    }
    calls.answered("snapshot", &wanted.name);
    let mut kept = None;
    for id in ids {
        match await_cut(calls, id).await? {
            Some(snapshot) if kept.is_none() && !snapshot.status.has_failed() => kept = Some(describe(&snapshot)),
            Some(_) => delete(calls, id).await.map_err(uncertain)?,
            None => {}
        }
    }
    let failed = "Cinder could not take the snapshot; see `openstack volume message list`";
    kept.ok_or_else(|| CloudError::new(ErrorKind::Final, Code::Internal, failed))
}

/// The upstream driver's VolumeSnapshotClass parameters. Says whether a volume in use may be snapshotted.
pub(crate) fn force(wanted: &SnapshotRequest) -> Result<bool, CloudError> {
    let mut force = false;
    for (key, value) in &wanted.parameters {
        let defect = match (key.to_lowercase().as_str(), value.trim().to_lowercase().as_str()) {
            ("force-create", "true" | "t" | "1") => {
                force = true;
                continue;
            }
            ("force-create", "false" | "f" | "0" | "") | ("type", "snapshot" | "") => continue,
            ("force-create", _) => "has to be \"true\" or \"false\"",
            ("type", _) => "has to be \"snapshot\", since Cinder's backups are not supported",
            // The upstream driver ignores any other key.
            _ => continue,
        };
        return Err(CloudError::new(ErrorKind::Final, Code::InvalidArgument, format!("parameter {key} {defect}")));
    }
    Ok(force)
}

/// The volume's snapshots that were made for this request, oldest first.
async fn find(calls: Calls<'_>, wanted: &SnapshotRequest, volume: Id) -> Result<Vec<Id>, CloudError> {
    let named = named(calls, &wanted.name).await?;
    let ids: Vec<Id> = named.iter().filter(|it| it.volume_id == volume).map(|it| it.id).collect();
    match named.first().filter(|_| ids.is_empty()) {
        Some(other) => {
            let message = format!("snapshot {} is named {} and is of another volume; rename it", other.id, wanted.name);
            Err(CloudError::new(ErrorKind::Final, Code::AlreadyExists, message))
        }
        None => Ok(ids),
    }
}

/// The snapshots of this name, oldest first.
async fn named(calls: Calls<'_>, name: &str) -> Result<Vec<VolumeSnapshot>, CloudError> {
    let mut named: Vec<VolumeSnapshot> = calls.list(Service::Cinder, "snapshots/detail", &[("name", name)]).await?;
    named.retain(|snapshot| snapshot.name.as_deref() == Some(name));
    named.sort_by_key(|snapshot| (snapshot.created_at.clone(), snapshot.id));
    Ok(named)
}

async fn request(
    calls: Calls<'_>,
    wanted: &SnapshotRequest,
    volume: Id,
    force: bool,
    cluster: &str,
) -> Result<Id, CloudError> {
    let marks = [
        ("csi.storage.k8s.io/volumesnapshot/name", &wanted.snapshot_name),
        ("csi.storage.k8s.io/volumesnapshot/namespace", &wanted.snapshot_namespace),
        (CONTENT_KEY, &wanted.content_name),
        (CLUSTER_KEY, &cluster.to_owned()),
    ];
    let metadata: Map<_, _> = marks.iter().filter(|it| !it.1.is_empty()).map(|it| (it.0.into(), json!(it.1))).collect();
    let fields = json!({"name": wanted.name, "volume_id": volume.to_string(), "force": force, "metadata": metadata});
    let remedy = match force {
        true => "check that the volume exists and is not busy",
        false => "for a volume in use, set force-create: \"true\" in the VolumeSnapshotClass",
    };
    calls.create("snapshot", &wanted.name, fields).await.map_err(|fault| fault.advise(remedy))
}

async fn await_cut(calls: Calls<'_>, id: Id) -> Result<Option<VolumeSnapshot>, CloudError> {
    follow(|| calls.snapshot(id), |it| it.as_ref().is_none_or(|it| !it.status.is_coming_or_going())).await
}

fn describe(snapshot: &VolumeSnapshot) -> Snapshot {
    // Cinder's times are in UTC and do not say so.
    let taken = snapshot.created_at.as_ref().and_then(|time| format!("{}Z", time.trim_end_matches('Z')).parse().ok());
    Snapshot {
        handle: snapshot.id.to_string(),
        source: Some(snapshot.volume_id.to_string()),
        ready: snapshot.status.is("available"),
        taken,
        bytes: i64::from(snapshot.size) * GIB,
    }
}

pub(crate) async fn all(calls: Calls<'_>) -> Result<Vec<Snapshot>, CloudError> {
    Ok(calls.list::<VolumeSnapshot>(Service::Cinder, "snapshots/detail", &[]).await?.iter().map(describe).collect())
}

pub(crate) async fn read(calls: Calls<'_>, id: Id) -> Result<Option<Snapshot>, CloudError> {
    match calls.snapshot(id).await? {
        Some(snapshot) if snapshot.status.has_failed() => Err(status_error(&snapshot)),
        found => Ok(found.as_ref().map(describe)),
    }
}

/// Deletes the snapshot, after any that a delayed request for the same VolumeSnapshotContent has made since. No object names
/// those, and they would keep their volume from being deleted.
pub(crate) async fn delete_with_duplicates(calls: Calls<'_>, id: Id) -> Result<(), CloudError> {
    let Some(own) = calls.snapshot(id).await? else { return Ok(()) };
    if let Some((name, content)) = own.name.as_deref().zip(own.metadata.get(CONTENT_KEY)) {
        let later = named(calls, name).await?.into_iter().skip_while(|snapshot| snapshot.id != id).skip(1);
        for other in later.filter(|it| it.volume_id == own.volume_id && it.metadata.get(CONTENT_KEY) == Some(content)) {
            delete(calls, other.id).await?;
        }
    }
    delete(calls, id).await
}

async fn delete(calls: Calls<'_>, id: Id) -> Result<(), CloudError> {
    let Some(snapshot) = calls.snapshot(id).await? else { return Ok(()) };
    if !snapshot.status.is("deleting") {
        let sent = calls.delete(Service::Cinder, &format!("snapshots/{id}")).await;
        sent.map_err(|fault| fault.advise(snapshot.status.remedy()))?;
    }
    match follow(|| calls.snapshot(id), |it| it.as_ref().is_none_or(|it| !it.status.is("deleting"))).await? {
        None => Ok(()),
        Some(snapshot) if snapshot.status.has_failed() => Err(uncertain(status_error(&snapshot))),
        Some(_) => {
            let message = format!("Cinder's back end has kept snapshot {id}; delete the volumes made from it first");
            Err(CloudError::new(ErrorKind::Uncertain, Code::FailedPrecondition, message))
        }
    }
}

fn status_error(VolumeSnapshot { id, status, .. }: &VolumeSnapshot) -> CloudError {
    CloudError::new(ErrorKind::Final, Code::Internal, format!("snapshot {id} is {status}; {}", status.remedy()))
}
