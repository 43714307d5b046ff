//! VolumeSnapshotContents, with the test in the part of the cluster's snapshot-controller.

use diskmoor_emulator::{ArmError, CallKind, Fault, Options};
use futures::future::join_all;
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::rig::{
    Disk, Rig,
    snapshots::{BEING_CREATED, Snapshots},
};

/// A class named after the rig, and a disk.
async fn start(flags: &[&str]) -> (Rig, Snapshots, Disk) {
    let rig = Rig::with(Options::default(), flags).await;
    let (api, disk) = (rig.snapshots(), rig.volume("d").await);
    api.class(&rig.id, json!({})).await;
    (rig, api, disk)
}

async fn failure(rig: &Rig, name: &str, text: &str) -> Value {
    rig.until(&format!("snapshot {name} to fail with {text:?}"), async || {
        let status = rig.snapshots().status(name).await;
        let said = status["error"]["message"].as_str().is_some_and(|message| message.contains(text));
        if said { Ok(status) } else { Err(status) }
    })
    .await
}

#[tokio::test]
async fn a_snapshot_follows_its_class_and_goes_or_stays_as_its_policy_says() {
    let (rig, api, disk) = start(&[]).await;
    let (class, deleted, kept) = (rig.name("tagged"), rig.name("deleted"), rig.name("kept"));
    api.class(&class, json!({"tags": "team=db"})).await;
    let uid = api.take(&deleted, &class, &disk.handle).await;
    let handle = rig.snapshot_ready(&deleted).await;
    assert!(handle.ends_with(&format!("/snapshots/snapshot-{uid}")), "{handle}");
    assert_eq!(rig.azure.snapshot(&handle).unwrap().tags["team"], "db");
    let status = api.status(&deleted).await;
    assert_eq!(status["restoreSize"], u64::from(rig.azure.disk_spec(&disk).unwrap().size_gib) << 30);
    assert!(status["creationTime"].as_i64().unwrap() > 1_700_000_000_000_000_000);

    let spec = json!({"deletionPolicy": "Retain", "source": {"volumeHandle": disk.handle}});
    api.bind(&kept, spec, json!({})).await;
    let retained = rig.snapshot_ready(&kept).await;
    for name in [&deleted, &kept] {
        api.delete(name).await;
        rig.gone(&api.contents, name).await;
    }
    assert_eq!(rig.snapshots_made(), [retained.as_str()]);

    let (again, missing) = (rig.name("again"), rig.name("missing"));
    api.bind(&missing, json!({"source": {"snapshotHandle": handle}}), json!({})).await;
    api.bind(&again, json!({"source": {"snapshotHandle": retained}}), json!({})).await;
    assert_eq!(failure(&rig, &missing, "does not exist").await["readyToUse"], false);
    assert_eq!(rig.snapshot_ready(&again).await, retained);
    for name in [&again, &missing] {
        api.delete(name).await;
        rig.gone(&api.contents, name).await;
    }
    assert!(rig.snapshots_made().is_empty());
}

#[tokio::test]
async fn polling_goes_on_through_an_error_until_the_snapshot_is_ready() {
    let (rig, api, disk) = start(&[]).await;
    let name = rig.name("s");
    rig.hold_snapshots();
    api.take(&name, &rig.id, &disk.handle).await;
    let cut = async || Some(api.status(&name).await).filter(|it| it["snapshotHandle"].is_string()).ok_or(());
    assert_eq!(rig.until("the snapshot to be cut", cut).await["readyToUse"], false);

    let broken = rig.azure.inject(Fault::reject(ArmError::internal()).on_every_arm_call());
    rig.event_saying(&name, "SnapshotContentCheckandUpdateFailed", "cannot be read").await;
    assert_eq!(api.status(&name).await["error"], Value::Null);
    broken.release();
    rig.finish_snapshots();
    assert_eq!([rig.snapshot_ready(&name).await], *rig.snapshots_made());
}

#[tokio::test]
async fn a_bad_class_or_source_is_named_and_holds_up_no_other_snapshot() {
    let (rig, api, disk) = start(&[]).await;
    api.class(&rig.name("odd"), json!({"colour": "red"})).await;
    let absent = disk.handle.replace(&disk.name, "absent");
    let cases = [
        ("unknown", rig.name("odd"), disk.handle.as_str(), "colour"),
        ("classless", rig.name("late"), &disk.handle, "does not exist"),
        ("garbled", rig.id.clone(), "../?x=1", "not taken"),
        ("diskless", rig.id.clone(), &absent, "absent"),
    ];
    for (short, class, source, named) in &cases {
        api.take(&rig.name(short), class, source).await;
        failure(&rig, &rig.name(short), named).await;
    }
    rig.event_saying(&rig.name("unknown"), "SnapshotCreationFailed", "colour").await;
    api.class(&rig.name("late"), json!({})).await;
    rig.snapshot_ready(&rig.name("classless")).await;
    for (short, ..) in cases {
        api.delete(&rig.name(short)).await;
        rig.gone(&api.contents, &rig.name(short)).await;
    }
    assert!(rig.snapshots_made().is_empty());
}

#[tokio::test]
async fn a_snapshot_deleted_while_its_creates_time_out_is_not_leaked() {
    let (rig, api, disk) = start(&["--cloud-timeout=2s"]).await;
    let (name, held) = (rig.name("s"), rig.azure.inject(Fault::hold_result().on(CallKind::SnapshotWrite)));
    api.take(&name, &rig.id, &disk.handle).await;
    rig.event_saying(&name, "SnapshotCreationFailed", "did not finish").await;
    api.delete(&name).await;
    assert!(api.contents.get(&name).await.unwrap().annotations().contains_key(BEING_CREATED));
    assert_eq!(rig.snapshots_made().len(), 1);
    held.release();
    rig.gone(&api.contents, &name).await;
    assert!(rig.snapshots_made().is_empty());
}

#[tokio::test]
async fn a_crash_during_creation_makes_one_snapshot_or_with_a_deletion_none() {
    let (mut rig, api, disk) = start(&[]).await;
    for (short, deleted) in [("deleted", true), ("kept", false)] {
        let name = rig.name(short);
        let held = rig.azure.inject(Fault::hold_result().on(CallKind::SnapshotWrite).once());
        api.take(&name, &rig.id, &disk.handle).await;
        held.reached().await;
        rig.kill().await;
        held.release();
        if deleted {
            api.delete(&name).await;
        }
        rig.restart(&["--cloud-timeout=5s"]).await;
    }
    rig.gone(&api.contents, &rig.name("deleted")).await;
    assert_eq!([rig.snapshot_ready(&rig.name("kept")).await], *rig.snapshots_made());
}

#[tokio::test]
async fn a_snapshot_whose_reply_was_lost_is_deleted_whatever_has_become_of_its_class() {
    let (mut rig, api, disk) = start(&[]).await;
    for (short, replacement) in [("refused", Some(json!({"colour": "red"}))), ("gone", None)] {
        let (name, held) = (rig.name(short), rig.azure.inject(Fault::hold_result().on(CallKind::SnapshotWrite).once()));
        api.class(&name, json!({})).await;
        api.take(&name, &name, &disk.handle).await;
        held.reached().await;
        rig.kill().await;
        held.release();
        api.classes.delete(&name, &Default::default()).await.unwrap();
        if let Some(parameters) = replacement {
            api.class(&name, parameters).await;
        }
        api.delete(&name).await;
        rig.restart(&["--cloud-timeout=2s"]).await;
        rig.gone(&api.contents, &name).await;
        assert_eq!(rig.snapshots_made(), [""; 0], "{short}");
    }
}

#[tokio::test]
async fn a_failover_goes_ahead_of_a_storm_of_snapshots_that_hang() {
    let (rig, api, _) = start(&["--fence-after=8s"]).await;
    let (kubelet, a) = rig.live_node("a", None).await;
    let disk = rig.claimed_disk("data", 1, json!({diskmoor_api::keys::FAILOVER: "true"})).await;
    let pod = rig.database("db", &[&disk], json!({})).await;
    rig.runs_on(&pod, &a).await;
    let (_kubelet, b) = rig.live_node("b", None).await;

    let held = rig.azure.inject(Fault::hold_request().on(CallKind::SnapshotWrite));
    api.take(&rig.name("own"), &rig.id, &disk.handle).await;
    held.reached().await;
    let others = Vec::from_iter((0..40).map(|index| rig.disk(&format!("s{index}"))));
    join_all(others.iter().map(|other| api.take(&other.name, &rig.id, &other.handle))).await;
    drop(kubelet);
    rig.runs_on(&pod, &b).await;
    assert!(rig.snapshots_made().is_empty());
    held.release();
    rig.eventually("every snapshot", || rig.snapshots_made().len() == 41).await;
}
