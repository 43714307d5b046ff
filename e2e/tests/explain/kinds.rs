//! `explain` of records, disks, StatefulSets, snapshots and whatever else `status` names.

use diskmoor_api::{AzVolumeAttachment, Role::Primary};
use diskmoor_core::names;
use diskmoor_emulator::{ArmError, CallKind, Fault};
use k8s_openapi::api::apps::v1::StatefulSet;
use kube::{Api, ResourceExt, api::Patch};
use serde_json::json;

use super::{ExplainRig, fails, list, problem};
use crate::rig::{Disk, create, snapshots::Snapshots};

#[tokio::test]
async fn a_disk_without_a_claim_is_explained_by_each_of_its_names() {
    let scene = ExplainRig::set().await;
    let (rig, lost) = (&scene.rig, scene.rig.disk("Lost_1"));
    rig.azure.delete_disk(&lost).unwrap();
    let record = rig.request(&Disk { name: rig.name("lost"), ..lost.clone() }, &scene.a, Primary).await;
    rig.blocked(&record, "AttachFailed").await;

    let status = scene.json("status").await;
    let listed = list(&status["problems"]).iter().find(|it| it["object"]["name"] == record).unwrap();
    assert_eq!(listed["affects"][0], json!({"kind": "Disk", "name": lost.name}));
    let suggested = listed["explain"].as_str().unwrap().strip_prefix("diskmoor explain ").unwrap();
    for object in [
        suggested.into(),
        format!("disk/{}", lost.name),
        format!("disk/{}", lost.handle),
        format!("azvolumeattachments.disk.csi.azure.com/{record}"),
        format!("AzVolumeAttachment.v1beta2.disk.csi.azure.com {record}"),
        format!("azv/{}", rig.volumes.list(&Default::default()).await.unwrap().items[0].name_any()),
    ] {
        scene.explained_at_once(&object, "Stuck", "AttachFailed").await.blames("AzVolumeAttachment", &record);
    }
    let mut from_elsewhere = scene.diskmoor(&format!("explain azva/{record}"));
    from_elsewhere.env("KUBECONFIG", rig.plane().kubeconfig());
    assert!(super::succeeds(from_elsewhere).await.contains("is stuck: AttachFailed"));
    scene.explained_at_once(&format!("lease/{}", names::own_lease(&rig.driver)), "Healthy", "Healthy").await;

    let twin =
        Disk { name: rig.name("twin"), handle: lost.handle.replace("/resourceGroups/", "/resourceGroups/other-") };
    rig.pv(&twin, json!({})).await;
    let refusal = fails(scene.diskmoor(&format!("explain disk/{}", lost.name))).await;
    assert!(refusal.contains(&lost.handle) && refusal.contains(&twin.handle), "{refusal}");
    // No disk counts as absent while another test has a malformed record on the shared control plane.
    let absent = async || {
        let output = scene.diskmoor("explain disk/absent").output().await.unwrap();
        let is_refused = !output.status.success() && String::from_utf8_lossy(&output.stderr).contains("status --all");
        is_refused.then_some(()).ok_or(output)
    };
    rig.until("an unknown disk to be refused", absent).await;
    for (words, remedy) in [("azva/absent", "there is no"), ("pods.apps/x", "write pod/NAME")] {
        let said = fails(scene.diskmoor(&format!("explain {words}"))).await;
        assert!(said.contains(remedy), "{words}: {said}");
    }

    let elsewhere = Api::<AzVolumeAttachment>::namespaced(rig.client.clone(), "default");
    create(&elsewhere, rig.record(&twin, &scene.a, Primary)).await;
    let astray = format!("azva/{}", twin.on(&scene.a));
    scene.explained_at_once(&astray, "Stuck", "WrongNamespace").await.says(&[&format!("namespace {}", rig.id)]);
    elsewhere.delete(&twin.on(&scene.a), &Default::default()).await.unwrap();
}

#[tokio::test]
async fn a_primary_made_by_hand_is_named_to_the_stateful_set_that_waits_for_its_disk() {
    let scene = ExplainRig::set().await;
    let (rig, disk, b) = (&scene.rig, scene.disk("d").await, scene.rig.node("b").await);
    let record = rig.attach(&disk, &b, Primary).await;
    scene.explained_at_once(&format!("azva/{record}"), "Healthy", "Healthy").await.says(&[&b.name]);
    let (pod, set) = (rig.database("db", &[&disk], json!({})).await, rig.name("db"));
    rig.blocked(&disk.on(&scene.a), "OtherPrimary").await;

    let attachment = names::volume_attachment(&rig.driver, &disk.handle, &scene.a.name);
    for object in [format!("pod/{pod}"), format!("statefulsets.apps/{set}"), format!("volumeattachment/{attachment}")] {
        let said = scene.explained_at_once(&object, "Stuck", "OtherPrimary").await;
        said.blames("AzVolumeAttachment", &record).says(&["made by hand", &format!("delete azva/{record}")]);
        assert!(!said.0["findings"].to_string().contains("Stop the pod"), "{}", said.0);
    }
    assert_eq!(problem(&scene.status().await, "OtherPrimary")["object"]["name"], record);
    rig.delete(&record).await;
    rig.running(&pod).await;
    scene.explained(&format!("sts/{set}"), "Healthy", "Healthy").await.says(&["its 1 pod"]);

    let refused = rig.database("refused", &[&disk], json!({"priorityClassName": "absent"})).await;
    let refused = refused.strip_suffix("-0").unwrap();
    scene.explained(&format!("sts/{refused}"), "Stuck", "FailedCreate").await.says(&["PriorityClass"]);
    rig.own::<StatefulSet>().delete(refused, &Default::default()).await.unwrap();
}

#[tokio::test]
async fn a_restore_is_held_up_by_its_snapshot_and_its_claim_is_not_blamed() {
    let scene = ExplainRig::set().await;
    let (rig, api, name) = (&scene.rig, scene.rig.snapshots(), scene.rig.name("nightly"));
    let (disk, class, object) =
        (scene.disk("d").await, rig.class("c", json!({})).await, format!("volumesnapshot/{name}"));
    let spec = json!({"dataSource": Snapshots::data_source(&name), "resources": {"requests": {"storage": "1Ti"}}});
    rig.claim("restored", &class, spec).await;
    rig.schedule("restore", &[&rig.name("restored")]).await;
    scene.explained("pod/restore", "Stuck", "SnapshotMissing").await.blames("VolumeSnapshot", &name);

    api.class(&rig.id, json!({})).await;
    api.request(&name, &rig.id, &disk.name).await;
    for object in ["pod/restore", &object, &format!("vs/{name}")] {
        let said = scene.explained_where(object, |said| said["findings"][0]["reason"] == "SnapshotUnbound").await;
        said.blames("VolumeSnapshot", &name).says(&["snapshot-controller", "diskmoor doctor"]);
        assert!(!said.0["findings"].to_string().contains("Correct the claim"), "{}", said.0);
    }
    assert_eq!(problem(&scene.status().await, "SnapshotUnbound")["affects"][0]["name"], "restore");
    let error = Patch::Merge(json!({"status": {"error": {"message": "no such class"}}}));
    api.requests.patch_status(&name, &Default::default(), &error).await.unwrap();
    scene.explained_at_once(&object, "Stuck", "SnapshotFailed").await.says(&["no such class"]);

    api.requests.delete(&name, &Default::default()).await.unwrap();
    let denial = ArmError::new(409, "Conflict", "not now");
    let refusal = rig.azure.inject(Fault::reject(denial).on(CallKind::SnapshotWrite));
    api.take(&name, &rig.id, &disk.handle).await;
    scene
        .explained("pod/restore", "Stuck", "SnapshotFailed")
        .await
        .blames("VolumeSnapshotContent", &name)
        .says(&["not now"]);
    scene.explained_at_once(&format!("volumesnapshotcontent/{name}"), "Stuck", "SnapshotFailed").await;
    refusal.release();
    scene.explained(&object, "Healthy", "Healthy").await;
    scene.recovers("restore").await;
}
