//! Creates and deletes volumes.
//!
//! Cinder picks a volume's id and lets any number share a name, so a create cannot simply be repeated. It looks first,
//! and sends nothing while an earlier request may yet land. Should one land later still, all but one are deleted.

mod spec;

use diskmoor_types::{CloudError, Code, DiskId, ErrorKind, VolumeSpec};

use crate::{
    api::{Calls, Fault, Service, creation::may_yet_land},
    ids::Id,
    models::Volume,
    pace::{follow, uncertain, watch},
};

pub(crate) use self::spec::{DiskSpec, gibibytes};

/// The key of the cluster's name, by which clean-up tools select volumes and snapshots. The upstream driver sets it too, and
/// names a volume after its PersistentVolume.
pub(crate) const CLUSTER_KEY: &str = "cinder.csi.openstack.org/cluster";

fn was_made_for(volume: &Volume, pv: &str) -> bool {
    match volume.metadata.get(spec::PV_KEY) {
        Some(mark) => mark == pv,
        None => volume.metadata.contains_key(CLUSTER_KEY) && volume.name.as_deref() == Some(pv),
    }
}

pub(crate) async fn create(calls: Calls<'_>, spec: &DiskSpec<'_>, cluster: &str) -> Result<VolumeSpec, CloudError> {
    let mut ours = find(calls, &spec.request.pv).await?;
    if ours.is_empty() {
        let id = request(calls, spec, cluster).await?;
        await_made(calls, id).await?;
        ours = find(calls, &spec.request.pv).await.map_err(uncertain)?;
        if !ours.contains(&id) {
            ours.push(id);
        }
    }
    calls.answered("volume", &spec.request.pv);
    let mut made = Vec::new();
    for id in ours {
        made.extend(await_made(calls, id).await?);
    }
    // Every attempt, and every controller, keeps the same one.
    made.sort_by_key(|it| (!it.is_attached(), it.status.has_failed(), it.created_at.clone(), it.id));
    let Some((volume, twins)) = made.split_first() else {
        let message = "the volume was deleted while it was being made; no action is needed";
        return Err(CloudError::new(ErrorKind::Uncertain, Code::Aborted, message));
    };
    for twin in twins {
        tracing::warn!(kept = %volume.id, twin = %twin.id, "deleting a second volume that a delayed request has made");
        delete(calls, twin.id, None).await.map_err(uncertain)?;
    }

    let (code, message) = if volume.status.is("error") {
        let message = "Cinder could not make the volume, most often because no back end of its type and zone has room; \
                       see `openstack volume message list`";
        (Code::ResourceExhausted, message)
    } else if volume.status.has_failed() {
        return Err(uncertain(volume.status_error(Code::Internal)));
    } else if !spec.fits(volume) {
        let message = format!("volume {} has this name and another size or source; use another name", volume.id);
        return Err(CloudError::new(ErrorKind::Final, Code::AlreadyExists, message));
    } else if spec.multi_node && !volume.multiattach {
        (Code::InvalidArgument, "several nodes can use only a multiattach volume; use a class whose `type` is such")
    } else {
        return Ok(spec.volume_spec(Some(volume)));
    };
    delete(calls, volume.id, None).await.map_err(uncertain)?;
    Err(CloudError::new(ErrorKind::Final, code, message))
}

async fn named(calls: Calls<'_>, pv: &str) -> Result<Vec<Volume>, CloudError> {
    let mut named: Vec<Volume> = calls.list(Service::Cinder, "volumes/detail", &[("name", pv)]).await?;
    named.retain(|volume| volume.name.as_deref() == Some(pv));
    Ok(named)
}

pub(crate) async fn made_for(calls: Calls<'_>, pv: &str) -> Result<Vec<DiskId>, CloudError> {
    Ok(named(calls, pv).await?.iter().filter(|it| was_made_for(it, pv)).map(|it| it.id.disk()).collect())
}

async fn find(calls: Calls<'_>, pv: &str) -> Result<Vec<Id>, CloudError> {
    let named = named(calls, pv).await?;
    let ours: Vec<Id> = named.iter().filter(|volume| was_made_for(volume, pv)).map(|volume| volume.id).collect();
    match named.first().filter(|_| ours.is_empty()) {
        Some(other) => {
            let message = format!("volume {} is named {pv} but was not made for this claim; rename it", other.id);
            Err(CloudError::new(ErrorKind::Final, Code::AlreadyExists, message))
        }
        None => Ok(ours),
    }
}

async fn request(calls: Calls<'_>, spec: &DiskSpec<'_>, cluster: &str) -> Result<Id, CloudError> {
    if spec.request.unsettled {
        return Err(may_yet_land("volume"));
    }
    let remedy =
        "check the data source, and the class's `type` and `availability`; Cinder's zones can differ from Nova's";
    let mut fields = spec.fields(cluster);
    let mut reply = calls.create("volume", &spec.request.pv, fields.clone()).await;
    // Most clouds make a copy only in its source's zone. Cinder chooses that one when the request has none.
    let is_about_zone =
        |fault: &Fault| fault.refusal.is_some() && fault.error.message.contains("same availability zone");
    if spec.may_follow_source() && reply.as_ref().is_err_and(is_about_zone) {
        fields.as_object_mut().map(|fields| fields.remove("availability_zone"));
        reply = calls.create("volume", &spec.request.pv, fields).await;
    }
    reply.map_err(|fault| fault.advise(remedy))
}

async fn await_made(calls: Calls<'_>, id: Id) -> Result<Option<Volume>, CloudError> {
    follow(|| calls.volume(id), |it| it.as_ref().is_none_or(|it| !it.status.is_coming_or_going())).await
}

pub(crate) async fn delete(calls: Calls<'_>, id: Id, made_for: Option<&str>) -> Result<(), CloudError> {
    let at_rest = |it: &Volume| !it.status.is_busy() || it.status.is("deleting");
    let volume = watch(calls.wait_timeout, || calls.volume(id), |it| it.as_ref().is_none_or(at_rest)).await?;
    let Some(volume) = volume.filter(|it| made_for.is_none_or(|pv| was_made_for(it, pv))) else { return Ok(()) };
    if volume.is_attached() {
        return Err(volume.held_error());
    } else if !at_rest(&volume) || volume.status.is("error_deleting") {
        return Err(volume.status_error(Code::FailedPrecondition));
    } else if !volume.status.is("deleting") {
        let sent = calls.delete(Service::Cinder, &format!("volumes/{id}")).await;
        sent.map_err(|fault| match fault.advise("if the volume has snapshots, delete those first") {
            error if error.code == Code::InvalidArgument => CloudError { code: Code::FailedPrecondition, ..error },
            error => error,
        })?;
    }
    match follow(|| calls.volume(id), |it| it.as_ref().is_none_or(|it| !it.status.is("deleting"))).await? {
        None => Ok(()),
        Some(volume) if volume.status.has_failed() => Err(uncertain(volume.status_error(Code::Internal))),
        Some(_) => {
            let message = format!("Cinder's back end has kept volume {id}; if it has clones, delete those first");
            Err(CloudError::new(ErrorKind::Uncertain, Code::FailedPrecondition, message))
        }
    }
}
