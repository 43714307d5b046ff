//! In place of the external-provisioner, the external-resizer and the external-snapshotter.

use std::collections::HashMap;

use diskmoor_csi::v1::{
    self as csi,
    volume_content_source::{SnapshotSource, Type as Source, VolumeSource},
};
use k8s_openapi::api::core::v1::PersistentVolume;
use kube::ResourceExt;
use serde_json::{Value, json};
use tonic::Code;

use super::{
    ScriptedDriver, ZONE, claim_shows, grow,
    script::{Rpc::*, ScriptedFault, volume_expansion::Type as Expansion},
};
use crate::rig::{Disk, patch, snapshots::Snapshots};

#[tokio::test]
async fn each_call_of_a_volumes_life_gets_its_own_secret() {
    let mut stage = ScriptedDriver::idle(&[
        CreateDeleteVolume,
        PublishUnpublishVolume,
        ExpandVolume,
        CreateDeleteSnapshot,
        CloneVolume,
    ])
    .await;
    stage.run(&["--extra-create-metadata"]).await;
    let (mut parameters, mut secrets) = (json!({"Pool": "Fast", "csi.storage.k8s.io/fstype": "btrfs"}), HashMap::new());
    for purpose in ["provisioner", "controller-publish", "controller-expand"] {
        parameters[format!("csi.storage.k8s.io/{purpose}-secret-name")] = json!(purpose);
        parameters[format!("csi.storage.k8s.io/{purpose}-secret-namespace")] = json!("${pvc.namespace}");
        secrets.insert(purpose, stage.secret(purpose).await);
    }
    let class = stage.class("class", json!({"parameters": parameters, "allowVolumeExpansion": true})).await;
    // The driver has no topology, so it needs no node yet.
    let claim = stage.claim("data", &class, json!({})).await;
    let (pv, disk) = stage.bound(&claim).await;
    let creation = stage.csi.requests::<csi::CreateVolumeRequest>().remove(0);
    assert_eq!((&creation.secrets, creation.accessibility_requirements), (&secrets["provisioner"], None));
    let expected = json!({
        "Pool": "Fast", "csi.storage.k8s.io/pv/name": disk.name,
        "csi.storage.k8s.io/pvc/name": claim.name_any(), "csi.storage.k8s.io/pvc/namespace": stage.id,
    });
    assert_eq!(json!(creation.parameters), expected);
    let source = pv.spec.unwrap().csi.unwrap();
    assert_eq!((source.fs_type.as_deref(), &*source.volume_attributes.unwrap()["Pool"]), (Some("btrfs"), "1"));

    let va = stage.attached(&disk, &stage.host("a").await).await;
    assert_eq!(stage.csi.requests::<csi::ControllerPublishVolumeRequest>()[0].secrets, secrets["controller-publish"]);
    grow(&stage, &claim, "3Gi").await;
    claim_shows(&stage, &claim, "/capacity/storage", "3Gi").await;
    let growth = stage.csi.requests::<csi::ControllerExpandVolumeRequest>().remove(0);
    assert_eq!(
        (&growth.secrets, growth.volume_capability.as_ref()),
        (&secrets["controller-expand"], creation.volume_capabilities.first())
    );

    let (snapshots, name, secret) =
        (Snapshots::new(&stage.client, &stage.id, &stage.driver), stage.name("s"), stage.secret("snap").await);
    let notes = json!({
        "snapshot.storage.kubernetes.io/deletion-secret-name": "snap",
        "snapshot.storage.kubernetes.io/deletion-secret-namespace": stage.id,
    });
    snapshots.bind(&name, json!({"source": {"volumeHandle": disk.handle}}), notes).await;
    let snapshot_id = stage.until("the snapshot", async || snapshots.ready(&name).await).await;
    assert_eq!(snapshots.status(&name).await["creationTime"], 1_767_323_045_000_000_000_i64);
    assert!(stage.csi.requests::<csi::CreateSnapshotRequest>().iter().all(|request| request.secrets == secret));

    let copies = [
        (Snapshots::data_source(&name), Source::Snapshot(SnapshotSource { snapshot_id })),
        (
            json!({"kind": "PersistentVolumeClaim", "name": claim.name_any()}),
            Source::Volume(VolumeSource { volume_id: disk.handle }),
        ),
    ];
    for (index, (named, expected)) in copies.into_iter().enumerate() {
        let spec = json!({"dataSource": named, "resources": {"requests": {"storage": "3Gi"}}});
        let copy = stage.claim(&format!("copy{index}"), &class, spec).await;
        let handle = stage.bound(&copy).await.1.handle;
        assert_eq!(stage.csi.state().volumes[&handle].source.clone().unwrap().r#type, Some(expected));
        stage.delete_claim(&copy).await;
    }
    snapshots.delete(&name).await;
    stage.gone(&snapshots.contents, &name).await;
    assert_eq!(stage.csi.requests::<csi::DeleteSnapshotRequest>()[0].secrets, secret);
    stage.detached(&va).await;
    // As on a volume of an older provisioner, which leaves the Secret to the class.
    let notes = json!({"metadata": {"annotations": {"volume.kubernetes.io/provisioner-deletion-secret-name": null}}});
    patch(&stage.all::<PersistentVolume>(), &disk.name, notes).await;
    stage.delete_claim(&claim).await;
    stage.no_volumes_left().await;
    assert!(stage.csi.state().volumes.is_empty() && stage.csi.state().snapshots.is_empty());
    assert!(stage.csi.requests::<csi::DeleteVolumeRequest>().iter().all(|it| it.secrets == secrets["provisioner"]));
}

#[tokio::test]
async fn a_volume_is_made_where_its_pod_is_to_run_and_another_node_is_tried_if_there_is_no_room() {
    let mut stage = ScriptedDriver::idle(&[CreateDeleteVolume]).await;
    stage.csi.state().topology = true;
    stage.run(&[]).await;
    let (a, b) = (stage.host("a").await, stage.host("b").await);
    let class = stage.class("class", json!({"volumeBindingMode": "WaitForFirstConsumer"})).await;
    let claim = stage.claim("data", &class, json!({})).await;
    let (name, key) = (claim.name_any(), "volume.kubernetes.io/selected-node");
    stage.csi.play("CreateVolume", ScriptedFault::Refuse(Code::ResourceExhausted, "rack full".into()));
    patch(&stage.claims(), &name, json!({"metadata": {"annotations": {key: a.name}}})).await;
    let selected =
        async || stage.claims().get(&name).await.unwrap().annotations().get(key).cloned().map_or(Ok(()), Err);
    stage.until("the node to be given up", selected).await;
    patch(&stage.claims(), &name, json!({"metadata": {"annotations": {key: b.name}}})).await;

    let terms = json!(stage.bound(&claim).await.0.spec.unwrap().node_affinity)["required"]["nodeSelectorTerms"].take();
    assert_eq!(terms, json!([{"matchExpressions": [{"key": ZONE, "operator": "In", "values": ["b"]}]}]));
    let wanted = stage.csi.requests::<csi::CreateVolumeRequest>().into_iter().map(|request| {
        assert!(request.parameters.is_empty());
        let places = request.accessibility_requirements.unwrap().requisite;
        json!(Vec::from_iter(places.into_iter().map(|place| place.segments)))
    });
    assert_eq!(wanted.collect::<Value>(), json!([[{ZONE: "a"}, {ZONE: "b"}], [{ZONE: "b"}, {ZONE: "a"}]]));
}

#[tokio::test]
async fn a_volume_whose_id_never_arrived_is_not_leaked_when_its_claim_goes() {
    let mut stage = ScriptedDriver::start(&[CreateDeleteVolume]).await;
    stage.csi.play("CreateVolume", ScriptedFault::HangAfter);
    stage.csi.play("CreateVolume", ScriptedFault::FailAfter(Code::DeadlineExceeded));
    let claim = stage.claim("data", &stage.class("class", json!({})).await, json!({})).await;
    stage.eventually("the volume to be made", || stage.csi.state().volumes.len() == 1).await;
    stage.rig.kill().await;
    stage.delete_claim(&claim).await;
    stage.lead(&[]).await;
    stage.no_volumes_left().await;
    assert!(stage.csi.state().volumes.is_empty());
}

#[tokio::test]
async fn a_source_is_kept_until_the_withdrawn_copy_of_it_is_known() {
    let stage = ScriptedDriver::start(&[CreateDeleteVolume, CloneVolume]).await;
    let class = stage.class("class", json!({})).await;
    let source = stage.claim("source", &class, json!({})).await;
    stage.bound(&source).await;
    stage.csi.play("CreateVolume", ScriptedFault::HangAfter);
    let named = json!({"dataSource": {"kind": "PersistentVolumeClaim", "name": source.name_any()}});
    let clone = stage.claim("clone", &class, named).await;
    stage.eventually("the clone to be made", || stage.csi.state().volumes.len() == 2).await;
    stage.delete_claim(&clone).await;
    // The cache has seen the clone's claim go by the time that a later claim is served.
    stage.bound(&stage.claim("later", &class, json!({})).await).await;
    let finalizers = stage.claims().get(&source.name_any()).await.unwrap().finalizers().to_vec();
    assert!(finalizers.iter().any(|it| it == diskmoor_core::names::CLONING_FINALIZER), "{finalizers:?}");
    stage.csi.release();
    stage.delete_claim(&source).await;
    stage.eventually("both volumes to go", || stage.csi.state().volumes.len() == 1).await;
}

#[tokio::test]
async fn an_order_that_another_provisioner_has_filled_meanwhile_is_dropped_without_a_call() {
    let mut stage = ScriptedDriver::start(&[CreateDeleteVolume]).await;
    stage.csi.play("CreateVolume", ScriptedFault::HangAfter);
    let claim = stage.claim("data", &stage.class("class", json!({})).await, json!({})).await;
    stage.eventually("the volume to be made", || stage.csi.state().volumes.len() == 1).await;
    stage.rig.kill().await;
    let handle = stage.csi.state().volumes.keys().next().unwrap().clone();
    stage.pv(&Disk { name: format!("pvc-{}", claim.uid().unwrap()), handle }, json!({})).await;
    stage.lead(&[]).await;
    stage.no_volumes_left().await;
    assert_eq!(["CreateVolume", "DeleteVolume"].map(|method| stage.csi.count(method)), [1, 0]);
}

#[tokio::test]
async fn a_driver_that_expands_only_on_the_node_has_the_resize_handed_straight_over() {
    let mut stage = ScriptedDriver::idle(&[CreateDeleteVolume]).await;
    stage.csi.state().expands_on_node = true;
    stage.run(&[]).await;
    let claim =
        stage.claim("data", &stage.class("class", json!({"allowVolumeExpansion": true})).await, json!({})).await;
    let disk = stage.bound(&claim).await.1;
    grow(&stage, &claim, "3Gi").await;
    claim_shows(&stage, &claim, "/allocatedResourceStatuses/storage", "NodeResizePending").await;
    let pv = json!(stage.all::<PersistentVolume>().get(&disk.name).await.unwrap());
    assert_eq!((&pv["spec"]["capacity"]["storage"], stage.csi.count("ControllerExpandVolume")), (&json!("3Gi"), 0));
}

#[tokio::test]
async fn a_driver_that_expands_only_offline_is_asked_once_the_volume_is_detached() {
    let mut stage = ScriptedDriver::idle(&[CreateDeleteVolume, PublishUnpublishVolume, ExpandVolume]).await;
    stage.csi.state().expansion = Some(Expansion::Offline);
    stage.run(&[]).await;
    let claim =
        stage.claim("data", &stage.class("class", json!({"allowVolumeExpansion": true})).await, json!({})).await;
    let va = stage.attached(&stage.bound(&claim).await.1, &stage.host("a").await).await;
    grow(&stage, &claim, "3Gi").await;
    stage.event_saying(&claim.name_any(), "VolumeResizeFailed", "only while it is detached").await;
    assert_eq!(stage.csi.count("ControllerExpandVolume"), 0);
    stage.detached(&va).await;
    claim_shows(&stage, &claim, "/capacity/storage", "3Gi").await;
}
