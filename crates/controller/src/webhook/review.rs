//! Answers one AdmissionReview. The answer always allows the pod, and may append to its preferred node affinity.

use diskmoor_core::{steering, view::DiskObjects};
use k8s_openapi::{
    ByteString,
    api::core::v1::{NodeAffinity, PersistentVolumeClaimVolumeSource, PreferredSchedulingTerm},
    serde_json,
};
use serde::Deserialize;
use serde_json::{Value, json};

const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";

#[derive(Deserialize)]
struct Review<R> {
    request: R,
}

#[derive(Deserialize)]
struct Envelope {
    uid: String,
}

#[derive(Deserialize)]
struct Request {
    operation: String,
    kind: Kind,
    /// The pod's own metadata may not have it yet.
    namespace: String,
    object: Pod,
}

#[derive(Deserialize)]
struct Kind {
    kind: String,
}

#[derive(Deserialize)]
struct Pod {
    spec: Spec,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    #[serde(default)]
    node_name: String,
    #[serde(default)]
    volumes: Vec<Volume>,
    affinity: Option<Affinity>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Volume {
    persistent_volume_claim: Option<PersistentVolumeClaimVolumeSource>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Affinity {
    node_affinity: Option<NodeAffinity>,
}

/// The answer to one AdmissionReview, or `None` if the body has no uid to answer to. `disk_of` looks up a claim by
/// `namespace/name`. Parse errors are dropped, because they quote the pod.
pub(super) fn answer(body: &[u8], disk_of: impl Fn(&str) -> Option<DiskObjects>) -> Option<Value> {
    let Envelope { uid } = serde_json::from_slice::<Review<Envelope>>(body).ok()?.request;
    let mut response = json!({"uid": uid, "allowed": true});
    let review = serde_json::from_slice::<Review<Request>>(body).ok();
    if let Some(patch) = review.and_then(|review| patch(review.request, disk_of)) {
        response["patchType"] = json!("JSONPatch");
        response["patch"] = json!(ByteString(patch.to_string().into()));
    }
    Some(json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}))
}

fn patch(request: Request, disk_of: impl Fn(&str) -> Option<DiskObjects>) -> Option<Value> {
    let Spec { node_name, volumes, affinity } = request.object.spec;
    // A pod's affinity cannot be edited, so to patch an update would fail it.
    if request.operation != "CREATE" || request.kind.kind != "Pod" || !node_name.is_empty() {
        return None;
    }
    let mut claims = Vec::from_iter(volumes.into_iter().filter_map(|it| Some(it.persistent_volume_claim?.claim_name)));
    claims.sort();
    claims.dedup();
    let disks = Vec::from_iter(claims.iter().filter_map(|claim| disk_of(&format!("{}/{claim}", request.namespace))));
    let of_nodes = affinity.as_ref().and_then(|affinity| affinity.node_affinity.as_ref());
    let own = of_nodes.and_then(|it| it.preferred_during_scheduling_ignored_during_execution.as_deref());
    let terms = Some(steering::terms(&disks, own.unwrap_or_default())).filter(|terms| !terms.is_empty())?;

    // A patch that does not apply fails the pod whatever the failure policy, so it starts at what exists.
    let add = |path: &str, value: Value| json!({"op": "add", "path": format!("/spec/affinity{path}"), "value": value});
    let append = |term: &PreferredSchedulingTerm| add(&format!("/nodeAffinity/{PREFERRED}/-"), json!(term));
    Some(match (&affinity, of_nodes, own) {
        (None, ..) => json!([add("", json!({"nodeAffinity": {PREFERRED: terms}}))]),
        (_, None, _) => json!([add("/nodeAffinity", json!({PREFERRED: terms}))]),
        (.., None) => json!([add(&format!("/nodeAffinity/{PREFERRED}"), json!(terms))]),
        _ => terms.iter().map(append).collect(),
    })
}
