//! The request that makes each kind of edit. Fields that a merge patch does not name stay as they are.

use diskmoor_api::FencedDisk;
use diskmoor_core::{
    names,
    objects::{Meta, PvcStatus, SnapshotStatus},
    plan::{Edit, MetadataPatch},
};
use diskmoor_types::quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::{DeleteParams, Preconditions};
use serde_json::{Value, json};

/// A request that changes one object.
pub(super) enum EditRequest {
    Merge(Value),
    /// A merge patch of the status subresource.
    MergeStatus(Value),
    /// The operations of a JSON patch of the status subresource.
    ReplaceStatus(Value),
    Delete(DeleteParams),
}

/// The request for `edit`, on the condition that the object is still as `meta` has it.
pub(super) fn request(meta: &Meta, edit: &Edit) -> EditRequest {
    let merge = |mut patch: Value| {
        patch["metadata"]["resourceVersion"] = json!(meta.version);
        if patch.get("status").is_some() { EditRequest::MergeStatus(patch) } else { EditRequest::Merge(patch) }
    };
    let replace_status = |status: Value| {
        EditRequest::ReplaceStatus(json!([
            {"op": "replace", "path": "/metadata/resourceVersion", "value": meta.version},
            {"op": "add", "path": "/status", "value": status},
        ]))
    };
    let delete = |params: DeleteParams, resource_version| {
        EditRequest::Delete(params.preconditions(Preconditions { uid: Some(meta.uid.to_string()), resource_version }))
    };
    match edit {
        Edit::Metadata(_, patch) => merge(metadata(patch)),
        Edit::Delete(_) => delete(DeleteParams::default(), Some(meta.version.clone())),
        Edit::ForceDeletePod => delete(DeleteParams::default().grace_period(0), None),
        Edit::RecordStatus(status) => replace_status(json!(status)),
        Edit::VolumeStatus(status) => replace_status(json!(status)),
        Edit::VolumeAttachmentStatus(status) => replace_status(json!(status)),
        Edit::NodeTaints(taints) => merge(json!({"spec": {"taints": taints}})),
        Edit::NodeVolumesInUse(names) => merge(json!({"status": {"volumesInUse": names}})),
        Edit::FencedDisks(list) => merge(fenced(meta, list)),
        Edit::ReleaseRequests(list) => merge(json!({"spec": {"releaseRequests": list}})),
        Edit::Protected(protected) => merge(json!({"spec": {"protected": protected.then_some(true)}})),
        Edit::PvcStatus(status) => merge(claim_status(status)),
        Edit::PvCapacity { bytes, before } => merge(capacity(*bytes, *before)),
        Edit::PvAttributesClass(class) => merge(json!({"spec": {"volumeAttributesClassName": class}})),
        Edit::ContentStatus(status, time) => merge(content_status(status, time)),
    }
}

fn metadata(edit: &MetadataPatch) -> Value {
    let mut patch = json!({"metadata": {"labels": edit.labels, "annotations": edit.annotations}});
    if let Some(finalizers) = &edit.finalizers {
        patch["metadata"]["finalizers"] = json!(finalizers);
    }
    for key in &edit.dropped_labels {
        patch["metadata"]["labels"][key] = Value::Null;
    }
    for key in &edit.dropped_annotations {
        patch["metadata"]["annotations"][key] = Value::Null;
    }
    if let Some(role) = edit.role {
        patch["spec"] = json!({"role": role});
    }
    patch
}

fn fenced(meta: &Meta, list: &[FencedDisk]) -> Value {
    let mut patch = metadata(&MetadataPatch::guarding_fenced(meta, list));
    patch["spec"] = json!({"fenced": list});
    patch
}

fn capacity(bytes: i64, before: Option<i64>) -> Value {
    let mut patch = json!({"spec": {"capacity": {"storage": quantity::text(bytes)}}});
    if let Some(before) = before {
        patch["metadata"]["annotations"][names::PRE_RESIZE_CAPACITY] = json!(quantity::text(before));
    }
    patch
}

fn claim_status(status: &PvcStatus) -> Value {
    let modification = status.modification.as_ref();
    let modification =
        modification.map(|(class, stage)| json!({"targetVolumeAttributesClassName": class, "status": stage}));
    json!({"status": {
        "capacity": {"storage": quantity::text(status.bytes)},
        "allocatedResources": {"storage": status.allocated_bytes.map(quantity::text)},
        "allocatedResourceStatuses": {"storage": status.resize_status},
        "currentVolumeAttributesClassName": status.class,
        "modifyVolumeStatus": modification,
        "conditions": status.conditions,
    }})
}

fn content_status(status: &SnapshotStatus, time: &Time) -> Value {
    json!({"status": {
        "snapshotHandle": status.handle,
        "readyToUse": status.ready,
        "creationTime": status.taken,
        "restoreSize": status.bytes,
        "error": status.error.as_ref().map(|message| json!({"message": message, "time": time})),
    }})
}
