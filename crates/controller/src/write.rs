//! Carries out one step against the API server, and puts the reply in the cache.

mod patches;

use std::sync::Arc;

use diskmoor_api::keys;
use diskmoor_core::{
    capabilities::Sight,
    foreign::{VolumeSnapshot, VolumeSnapshotContent},
    step::{Change, Edit, Kind, New, Notice, Remark, Step},
    view::{Meta, Subject, View},
};
use k8s_openapi::api::{
    core::v1::{Namespace, Node, ObjectReference, PersistentVolume, PersistentVolumeClaim, Pod},
    storage::v1::VolumeAttachment,
};
use kube::{
    Api, Resource, ResourceExt,
    api::{DeleteParams, ObjectMeta, Patch, PatchParams, PostParams, Preconditions},
    core::{DeserializeGuard, NamespaceResourceScope},
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tracing::{debug, info};

use crate::{
    cache::{Cached, RecordObject, ReportObject, Stamp, Via, VolumeObject},
    chores,
    context::{ApiError, Context, call},
    errands, events, publish,
    reread::{absorb_reply, refresh},
    vm_queue, watch,
};

const FIELD_MANAGER: &str = "diskmoor";

/// A write that lost a race is no error: the cache then has the winner, and the next round plans anew.
pub(crate) async fn carry_out(context: &Arc<Context>, subject: &Subject, step: &Step) -> Result<(), ApiError> {
    if !context.is_leading() {
        return Err(ApiError::NotLeading);
    }
    let (kind, meta, change, notice) = match step {
        Step::Create { object: New::Volume(volume), spare_name } => {
            let is_ours = |view: &View| !view.volumes.is_empty();
            return create(context, subject, volume.as_ref().clone(), spare_name, is_ours).await;
        }
        Step::Create { object: New::Record(record), spare_name } => {
            let is_ours = |view: &View| view.record_on(&record.spec.node_name).is_some();
            return create(context, subject, record.as_ref().clone(), spare_name, is_ours).await;
        }
        Step::Create { object: New::Pv(pv), .. } => return create_pv(context, subject, pv).await,
        Step::Create { object: New::Report(report), spare_name } => {
            let is_ours = |view: &View| {
                view.vigil.as_ref().is_some_and(|vigil| vigil.report.is_some()) || view.report_of(spare_name).is_some()
            };
            return create(context, subject, report.as_ref().clone(), spare_name, is_ours).await;
        }
        Step::Change { kind, meta, change, notice } => (kind, meta, change, notice.as_ref()),
    };
    match kind {
        Kind::Record => {
            let before = context.cache.read().state_of(&meta.name);
            let reply = apply::<RecordObject>(context, meta, change, notice).await?;
            if let (Change::RecordStatus(status, job), Some(DeserializeGuard(Ok(stored)))) = (change, reply) {
                if stored.status.as_ref() != Some(status) {
                    return Err(ApiError::Pruned);
                }
                context.telemetry.counters.status_stored(before, status.state());
                let state = status.state().map(|state| state.to_string());
                let blocked = status.condition(keys::BLOCKED_CONDITION).map(|blocked| &blocked.reason);
                info!(
                    record = meta.name,
                    state,
                    role = status.usable_as().map(|role| role.to_string()),
                    blocked,
                    "status stored"
                );
                let start = if context.policy.can.sight == Sight::Full { vm_queue::submit } else { publish::start };
                job.as_deref().inspect(|job| start(context, &meta.uid, (*job).clone()));
            }
        }
        Kind::Volume => {
            let reply = apply::<VolumeObject>(context, meta, change, notice).await?;
            if let (Change::VolumeStatus(status, chore), Some(DeserializeGuard(Ok(stored)))) = (change, reply) {
                if stored.status.as_ref() != Some(status) {
                    return Err(ApiError::Pruned);
                }
                chore.as_deref().inspect(|chore| chores::start(context, subject, &meta.uid, (*chore).clone()));
            }
        }
        Kind::Content => {
            let reply = apply::<VolumeSnapshotContent>(context, meta, change, notice).await?;
            if let (Change::Send(_, errand), Some(_)) = (change, reply) {
                errands::start(context, subject, &meta.uid, (**errand).clone());
            }
        }
        Kind::Snapshot => drop(apply::<VolumeSnapshot>(context, meta, change, notice).await?),
        Kind::Pod => drop(apply::<Pod>(context, meta, change, notice).await?),
        Kind::Node => drop(apply::<Node>(context, meta, change, notice).await?),
        Kind::Report => drop(apply::<ReportObject>(context, meta, change, notice).await?),
        Kind::Claim => drop(apply::<PersistentVolumeClaim>(context, meta, change, notice).await?),
        Kind::Attachment => drop(apply::<VolumeAttachment>(context, meta, change, notice).await?),
        Kind::Pv => drop(apply::<PersistentVolume>(context, meta, change, notice).await?),
    }
    Ok(())
}

/// Returns the object as stored, if the change was made and left one.
async fn apply<K: Cached>(
    context: &Arc<Context>,
    meta: &Meta,
    change: &Change,
    notice: Option<&Notice>,
) -> Result<Option<K>, ApiError> {
    let Some((api, name)) = context.locate::<K>(&meta.name) else { return Ok(None) };
    let params = PatchParams { field_manager: Some(FIELD_MANAGER.into()), ..Default::default() };
    let merge = async |mut patch: Value| {
        let of_status = patch.get("status").is_some();
        patch["metadata"]["resourceVersion"] = json!(meta.version);
        let patch = Patch::Merge(patch);
        match of_status {
            true => call(api.patch_status(name, &params, &patch)).await.map(Some),
            false => call(api.patch(name, &params, &patch)).await.map(Some),
        }
    };
    let result = match change {
        Change::Edit(edit) | Change::Send(edit, _) => merge(patches::edit(edit)).await,
        Change::Taints(taints) => merge(json!({"spec": {"taints": taints}})).await,
        Change::Fenced(list) => merge(patches::fenced(meta, list)).await,
        Change::ReleaseRequests(list) => merge(json!({"spec": {"releaseRequests": list}})).await,
        Change::InUse(names) => merge(json!({"status": {"volumesInUse": names}})).await,
        Change::Capacity { bytes, before } => merge(patches::capacity(*bytes, *before)).await,
        Change::AttributesClass(class) => merge(json!({"spec": {"volumeAttributesClassName": class}})).await,
        Change::ClaimStatus(status) => merge(patches::claim_status(status)).await,
        Change::ContentStatus(status, time) => merge(patches::content_status(status, time)).await,
        Change::ForceDelete => {
            let this_one = Preconditions { uid: Some(meta.uid.clone()), resource_version: None };
            call(api.delete(name, &DeleteParams::default().grace_period(0).preconditions(this_one))).await.map(|_| None)
        }
        Change::RecordStatus(status, _) => replace_status(&api, meta, &params, json!(status)).await,
        Change::VolumeStatus(status, _) => replace_status(&api, meta, &params, json!(status)).await,
        Change::AttachmentStatus(status) => replace_status(&api, meta, &params, json!(status)).await,
        Change::Delete => {
            let preconditions =
                Preconditions { uid: Some(meta.uid.clone()), resource_version: Some(meta.version.clone()) };
            let params = DeleteParams { preconditions: Some(preconditions), ..Default::default() };
            call(api.delete(name, &params)).await.map(|_| None)
        }
    };
    let reply = match result {
        Ok(reply) => reply,
        Err(error) if error.has_code(409) || error.has_code(404) => {
            debug!(kind = %K::kind(&()), name = meta.name, "changed under us");
            return refresh::<K>(context, &meta.name).await.map(|()| None);
        }
        Err(error) => {
            if error.status().is_some_and(|status| status.is_forbidden() || status.is_invalid()) {
                let message = format!(
                    "The controller cannot write this object: {error}. Check its RBAC and any admission policy."
                );
                events::publish(
                    context,
                    reference::<K>(context, &meta.name, &meta.uid),
                    Notice { warning: true, reason: "WriteRefused", message },
                );
            }
            return Err(error);
        }
    };
    if let Some(notice) = notice {
        events::publish(context, reference::<K>(context, &meta.name, &meta.uid), notice.clone());
    }
    let finalizers_left = match change {
        Change::Edit(edit) => edit.finalizers.clone(),
        Change::Fenced(list) => Edit::guarding_fenced(meta, list).finalizers,
        _ => None,
    };
    let unbarred = finalizers_left.is_some_and(|left| left.is_empty());
    match reply {
        Some(_) if meta.deleting && unbarred => {
            let stamp = Stamp { name: meta.name.clone(), uid: meta.uid.clone(), version: 0 };
            watch::merge::<K>(context, Via::Absence, stamp, None);
            Ok(None)
        }
        Some(object) => absorb_reply(context, object.clone()).map(|()| Some(object)),
        None => refresh::<K>(context, &meta.name).await.map(|()| None),
    }
}

async fn replace_status<K: Cached>(
    api: &Api<K>,
    meta: &Meta,
    params: &PatchParams,
    status: Value,
) -> Result<Option<K>, ApiError> {
    let operations = json!([
        {"op": "replace", "path": "/metadata/resourceVersion", "value": meta.version},
        {"op": "add", "path": "/status", "value": status},
    ]);
    let patch = Patch::<()>::Json(serde_json::from_value(operations).map_err(kube::Error::SerdeError)?);
    call(api.patch_status(&meta.name, params, &patch)).await.map(Some)
}

/// `is_ours` says whether a view has the object that was to be made.
async fn create<K>(
    context: &Arc<Context>,
    subject: &Subject,
    mut object: K,
    spare_name: &str,
    is_ours: impl Fn(&View) -> bool,
) -> Result<(), ApiError>
where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>
        + Serialize
        + DeserializeOwned
        + Clone
        + std::fmt::Debug,
    DeserializeGuard<K>: Cached,
{
    let api = Api::<K>::namespaced(context.client.clone(), &context.settings.namespace);
    let params = PostParams { field_manager: Some(FIELD_MANAGER.into()), ..Default::default() };
    let mut namespace_made = false;
    loop {
        let name = object.name_any();
        match call(api.create(&params, &object)).await {
            Ok(stored) => return absorb_reply(context, DeserializeGuard(Ok(stored))),
            Err(error) if error.has_code(404) && !namespace_made => {
                make_namespace(context).await.map_err(|_| error)?;
                namespace_made = true;
            }
            Err(error) if error.has_code(409) => {
                refresh::<DeserializeGuard<K>>(context, &name).await?;
                if is_ours(&context.cache.read().plain_view(subject)) {
                    return Ok(());
                }
                if name == spare_name {
                    return Err(error);
                }
                object.meta_mut().name = Some(spare_name.into());
            }
            Err(error) => return Err(error),
        }
    }
}

async fn create_pv(context: &Arc<Context>, subject: &Subject, pv: &PersistentVolume) -> Result<(), ApiError> {
    let params = PostParams { field_manager: Some(FIELD_MANAGER.into()), ..Default::default() };
    match call(context.api::<PersistentVolume>().create(&params, pv)).await {
        Ok(stored) => absorb_reply(context, stored),
        Err(error) if error.has_code(409) => {
            let name = pv.name_any();
            refresh::<PersistentVolume>(context, &name).await?;
            let view = context.cache.read().plain_view(subject);
            if view.pvs.iter().any(|pv| pv.meta.name == name) { Ok(()) } else { Err(error) }
        }
        Err(error) => Err(error),
    }
}

async fn make_namespace(context: &Context) -> Result<(), ApiError> {
    let metadata = ObjectMeta { name: Some(context.settings.namespace.clone()), ..Default::default() };
    let namespace = Namespace { metadata, ..Default::default() };
    match call(Api::all(context.client.clone()).create(&PostParams::default(), &namespace)).await {
        Err(error) if !error.has_code(409) => Err(error),
        _ => Ok(()),
    }
}

pub(crate) fn publish(context: &Arc<Context>, Remark { kind, name, uid, notice }: Remark) {
    let reference = match kind {
        Kind::Volume => reference::<VolumeObject>,
        Kind::Record => reference::<RecordObject>,
        Kind::Attachment => reference::<VolumeAttachment>,
        Kind::Pv => reference::<PersistentVolume>,
        Kind::Snapshot => reference::<VolumeSnapshot>,
        Kind::Content => reference::<VolumeSnapshotContent>,
        Kind::Pod => reference::<Pod>,
        Kind::Node => reference::<Node>,
        Kind::Report => reference::<ReportObject>,
        Kind::Claim => reference::<PersistentVolumeClaim>,
    };
    events::publish(context, reference(context, &name, &uid), notice);
}

fn reference<K: Cached>(context: &Context, key: &str, uid: &str) -> ObjectReference {
    let place = context.locate::<K>(key);
    ObjectReference {
        api_version: Some(K::api_version(&()).into()),
        kind: Some(K::kind(&()).into()),
        namespace: place.as_ref().and_then(|(api, _)| api.namespace()).map(Into::into),
        name: place.map(|(_, name)| name.into()),
        // `kubectl describe node` looks events up with the node's name as the uid, as the kubelet writes them.
        uid: Some(if K::kind(&()) == "Node" { key } else { uid }.into()),
        ..Default::default()
    }
}
