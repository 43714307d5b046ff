//! The merge patches for changes that touch several fields. Fields that they do not name stay as they are.

use diskmoor_api::FencedDisk;
use diskmoor_core::{bound::ClaimStatus, names, quantity, snapshot::objects::Status, step::Edit, view::Meta};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::{Value, json};

pub(super) fn edit(edit: &Edit) -> Value {
    let mut patch = json!({"metadata": {"labels": edit.labels, "annotations": edit.annotations}});
    if let Some(finalizers) = &edit.finalizers {
        patch["metadata"]["finalizers"] = json!(finalizers);
    }
    for key in &edit.dropped_annotations {
        patch["metadata"]["annotations"][key] = Value::Null;
    }
    if let Some(role) = edit.role {
        patch["spec"] = json!({"role": role});
    }
    patch
}

pub(super) fn fenced(meta: &Meta, list: &[FencedDisk]) -> Value {
    let mut patch = edit(&Edit::guarding_fenced(meta, list));
    patch["spec"] = json!({"fenced": list});
    patch
}

pub(super) fn capacity(bytes: i64, before: Option<i64>) -> Value {
    let mut patch = json!({"spec": {"capacity": {"storage": quantity::text(bytes)}}});
    if let Some(before) = before {
        patch["metadata"]["annotations"][names::PRE_RESIZE_CAPACITY] = json!(quantity::text(before));
    }
    patch
}

pub(super) fn claim_status(status: &ClaimStatus) -> Value {
    let modification = status.modification.as_ref();
    let modification =
        modification.map(|(class, stage)| json!({"targetVolumeAttributesClassName": class, "status": stage}));
    json!({"status": {
        "capacity": {"storage": quantity::text(status.bytes)},
        "allocatedResources": {"storage": status.allocated_bytes.map(quantity::text)},
        "allocatedResourceStatuses": {"storage": status.stage},
        "currentVolumeAttributesClassName": status.class,
        "modifyVolumeStatus": modification,
        "conditions": status.conditions,
    }})
}

pub(super) fn content_status(status: &Status, time: &Time) -> Value {
    json!({"status": {
        "snapshotHandle": status.handle,
        "readyToUse": status.ready,
        "creationTime": status.taken,
        "restoreSize": status.bytes,
        "error": status.error.as_ref().map(|message| json!({"message": message, "time": time})),
    }})
}
