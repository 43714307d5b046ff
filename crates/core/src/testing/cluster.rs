//! Nodes with their pods, for the tests of scheduling and protection.

use std::sync::Arc;

use diskmoor_api::{AttachmentDetail, Role, State};
use diskmoor_types::DiskId;
use k8s_openapi::api::core::v1 as core;
use serde_json::{Value, from_value, json};

use super::World;
use crate::{
    objects::{ClaimRef, NodeScheduling, Pod, ScheduledPod},
    view::{DiskObjects, NodeInfo, NodeInfos},
};

pub(crate) const HOST: &str = "kubernetes.io/hostname";

/// Nodes with 4 CPUs and 8 slots. Each is named for its zone and a number, as `a1` is.
pub(crate) fn nodes(names: &[&str]) -> NodeInfos {
    let info = |name: &&str| {
        let labels = json!({HOST: name, "zone": name[..1]});
        let node = json!({"metadata": {"labels": labels}, "status": {"allocatable": {"cpu": "4", "pods": "110"}}});
        let (scheduling, zone) = (NodeScheduling::of(from_value(node).unwrap(), true).into(), name[..1].into());
        (
            (*name).into(),
            NodeInfo { scheduling, zone, registered: true, free_slots: Some(8), ..NodeInfo::default() }.into(),
        )
    };
    Arc::new(names.iter().map(info).collect())
}

pub(crate) fn node<'a>(nodes: &'a mut NodeInfos, name: &str) -> &'a mut NodeInfo {
    Arc::make_mut(Arc::make_mut(nodes).get_mut(name).unwrap())
}

/// Puts a pod on a node. `db-0` has the label `app=db` and the claim `db-0`, and `more` is added to its spec.
pub(crate) fn run(nodes: &mut NodeInfos, name: &str, on: &str, more: &Value) -> Pod {
    let app = name.split('-').next();
    let mut spec = json!({"nodeName": on, "volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": name}}]});
    spec.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    let owners = json!([{"uid": app, "controller": true}]);
    let metadata =
        json!({"name": name, "namespace": "ns", "uid": name, "labels": {"app": app}, "ownerReferences": owners});
    let object: core::Pod = from_value(json!({"metadata": metadata, "spec": spec})).unwrap();
    let pods = &mut node(nodes, on).pods;
    *pods = pods.iter().cloned().chain(ScheduledPod::trim(&object)).collect();
    Pod::trim(object).unwrap()
}

pub(crate) fn requesting(cpu: &str) -> Value {
    json!({"containers": [{"name": "c", "resources": {"requests": {"cpu": cpu}}}]})
}

/// `kind` is `podAffinity` or `podAntiAffinity`.
pub(crate) fn term(kind: &str, app: &str, key: &str) -> Value {
    let term = json!({"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": key});
    json!({"affinity": {kind: {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}})
}

/// The disk of a claim, with these options. It has its Primary on the first of `on`, and replicas on the others.
pub(crate) fn disk(nodes: &NodeInfos, claim: &str, options: &[(&str, &str)], on: &[&str]) -> DiskObjects {
    let mut world = World::new(3);
    world.pv().claim = Some(ClaimRef { namespace: "ns".into(), name: claim.into(), uid: claim.into() });
    for (index, node) in on.iter().enumerate() {
        let role = if index == 0 { Role::Primary } else { Role::Replica };
        world.request(node, role);
        world.edit(node, |record| {
            [State::Attaching, State::Attached].into_iter().for_each(|state| record.status.transition(state).unwrap());
            record.status.detail =
                Some(AttachmentDetail { role, previous_role: None, publish_context: Default::default() });
        });
    }
    let pvc_options = options.iter().map(|(key, value)| ((*key).into(), (*value).into())).collect();
    DiskObjects { id: DiskId::new(claim), node_infos: nodes.clone(), pvc_options, ..world.disk }
}
