use std::sync::Arc;

use diskmoor_api::{AzVolumeAttachment, keys};
use diskmoor_types::DiskId;
use k8s_openapi::api::core::v1::PreferredSchedulingTerm;
use serde_json::{Value, from_value, json};

use super::terms;
use crate::{
    objects::{AzAttachment, Pv},
    view::{DiskObjects, Node, VolumeObjects},
};

fn record(node: &str) -> Value {
    json!({
        "metadata": {"name": node},
        "spec": {"volumeName": "d", "volume_id": "d", "nodeName": node, "role": "Replica"},
        "status": {"state": "Attached", "detail": {"role": "Replica"}},
    })
}

fn view(name: &str, records: impl IntoIterator<Item = Value>) -> DiskObjects {
    let mut view = DiskObjects::new(DiskId::new(name), VolumeObjects::default(), false);
    for record in records {
        let record = AzAttachment::trim(from_value::<AzVolumeAttachment>(record).unwrap(), keys::AZURE_DRIVER).unwrap();
        view.nodes.insert(record.node.clone(), Node { ready: true, ..Node::default() });
        view.records.push(Arc::new(record));
    }
    view
}

fn disk(name: &str, nodes: &[&str]) -> DiskObjects {
    view(name, nodes.iter().map(|node| record(node)))
}

fn pool(weight: i32) -> PreferredSchedulingTerm {
    let preference = json!({"matchExpressions": [{"key": "pool", "operator": "Exists"}]});
    from_value(json!({"weight": weight, "preference": preference})).unwrap()
}

fn shown(disks: &[DiskObjects], own: &[PreferredSchedulingTerm]) -> String {
    let show = |term: PreferredSchedulingTerm| {
        format!("{}={}", term.preference.match_fields.unwrap()[0].values.as_ref().unwrap()[0], term.weight)
    };
    Vec::from_iter(terms(disks, own).into_iter().map(show)).join(" ")
}

#[test]
fn a_node_with_more_of_the_disks_is_preferred_more_and_a_disk_counts_once() {
    let last = disk("z", &["a", "c"]);
    let disks = [disk("x", &["a", "b"]), disk("y", &["a", "b"]), last.clone(), last];
    assert_eq!(shown(&disks, &[]), "a=100 b=33 c=16");
}

#[test]
fn only_a_sound_attachment_on_a_ready_node_is_preferred_in_either_role() {
    let time = "2026-01-01T00:00:00Z";
    let fault = json!({"type": "IoFault", "status": "True", "reason": "R", "message": "", "lastTransitionTime": time});
    let changes = [
        ("primary", "status", "detail", json!({"role": "Primary"})),
        ("attaching", "status", "state", json!("Attaching")),
        ("fenced", "status", "fence", json!({"since": time, "step": "Revoked"})),
        ("faulty", "status", "conditions", json!([fault])),
        ("deleted", "metadata", "deletionTimestamp", json!(time)),
        ("leaving", "metadata", "annotations", json!({keys::DETACH_REQUEST: "me"})),
        ("forced", "metadata", "annotations", json!({keys::FORCE_DETACH: "true"})),
    ];
    let changed = changes.map(|(node, part, field, value)| {
        let mut record = record(node);
        record[part][field] = value;
        record
    });
    let mut view = view("x", changed.into_iter().chain(["replica", "silent", "gone"].map(record)));
    view.nodes.insert("silent".into(), Node::default());
    view.nodes.remove("gone");
    assert_eq!(shown(&[view], &[]), "primary=100 replica=100");
}

#[test]
fn a_disk_that_is_attached_nowhere_or_is_multi_node_gives_no_term() {
    let mut shared = disk("x", &["a"]);
    let csi = json!({"driver": keys::AZURE_DRIVER, "volumeHandle": "x"});
    let pv = json!({"spec": {"accessModes": ["ReadWriteMany"], "volumeMode": "Block", "csi": csi}});
    shared.pvs.push(Arc::new(Pv::trim(from_value(pv).unwrap(), keys::AZURE_DRIVER).unwrap()));
    assert_eq!(shown(&[shared, disk("y", &[])], &[pool(1)]), "");
}

#[test]
fn the_pods_own_weights_are_outweighed_up_to_a_bound() {
    let disks = [disk("x", &["a"])];
    assert_eq!(shown(&disks, &[pool(10)]), "a=100");
    assert_eq!(shown(&disks, &[pool(40), pool(20)]), "a=100 a=100 a=40");
    assert_eq!(shown(&disks, &vec![pool(i32::MAX); 50]), ["a=100"; 8].join(" "));
}

#[test]
fn a_pod_that_was_steered_gets_no_more_terms_until_its_disks_move() {
    let disks = [disk("x", &["a", "b"]), disk("y", &["a"])];
    let mut own = vec![pool(30)];
    own.extend(terms(&disks, &own));
    assert_eq!(shown(&disks, &own), "");
    assert_eq!(shown(&[disk("x", &["a"])], &own), "a=100 a=20", "b has become a rival");
}
