//! In place of the external-attacher.

use diskmoor_api::{Role, State::*};
use diskmoor_csi::v1::{
    ControllerPublishVolumeRequest as Publish, ControllerUnpublishVolumeRequest as Unpublish,
    volume_capability::{AccessType, BlockVolume, MountVolume},
};
use futures::future::join_all;
use k8s_openapi::api::{
    core::v1::{Event, PersistentVolume},
    storage::v1::VolumeAttachment,
};
use kube::{Api, ResourceExt, api::Patch};
use serde_json::json;
use tonic::Code;

use super::{
    ScriptedDriver,
    script::{PUBLISH, Rpc::*, ScriptedFault, UNPUBLISH},
};
use crate::rig::{Disk, patch};

#[tokio::test]
async fn a_publish_carries_the_volumes_terms_and_its_whole_reply_reaches_the_volume_attachment() {
    let stage = ScriptedDriver::start(&[PublishUnpublishVolume, PublishReadonly]).await;
    let (node, secret) = (stage.host("a").await, stage.secret("publish").await);
    let source = json!({
        "fsType": "btrfs", "readOnly": true, "volumeAttributes": {"Tier": "Gold"},
        "controllerPublishSecretRef": {"namespace": stage.id, "name": "publish"},
    });
    let disk = stage.existing("data", "Vol", source, json!({"mountOptions": ["noatime"]})).await;
    let va = stage.attached(&disk, &node).await;
    let metadata = stage.va_where(&va, |status| status.attachment_metadata).await;
    assert_eq!(json!(metadata), json!({"devicePath": "/dev/xvdb", "initiator": "Host:a"}));
    let [request] = &stage.csi.requests::<Publish>()[..] else { panic!("not one publish") };
    assert_eq!((&request.secrets, request.readonly, &*request.volume_context["Tier"]), (&secret, true, "Gold"));
    let mount = MountVolume { fs_type: "btrfs".into(), mount_flags: vec!["noatime".into()] };
    let capability = request.volume_capability.clone().unwrap();
    assert_eq!((capability.access_type, capability.access_mode.unwrap().mode), (Some(AccessType::Mount(mount)), 1));

    stage.remove_node(&node).await;
    stage.detached(&va).await;
    let expected = Unpublish { volume_id: "Vol".into(), node_id: "Host:a".into(), secrets: secret };
    assert_eq!(stage.csi.requests::<Unpublish>(), [expected]);
}

#[tokio::test]
async fn access_modes_become_the_sidecars_and_a_shared_filesystem_goes_to_two_nodes() {
    let stage = ScriptedDriver::start(&[PublishUnpublishVolume, SingleNodeMultiWriter]).await;
    let (a, b) = (stage.host("a").await, stage.host("b").await);
    let volume = async |short, modes: &[&str], mode| {
        stage.existing(short, short, json!({"readOnly": true}), json!({"accessModes": modes, "volumeMode": mode})).await
    };
    for (short, modes, expected) in
        [("rwo", &["ReadWriteOnce"], 7), ("rwop", &["ReadWriteOncePod"], 6), ("rox", &["ReadOnlyMany"], 3)]
    {
        stage.attached(&volume(short, modes, "Block").await, &a).await;
        let request = stage.csi.requests::<Publish>().pop().unwrap();
        let capability = request.volume_capability.unwrap();
        assert_eq!((capability.access_mode.unwrap().mode, request.readonly), (expected, false), "{short}");
        assert_eq!(capability.access_type, Some(AccessType::Block(BlockVolume {})));
    }
    let shared = volume("rwx", &["ReadOnlyMany", "ReadWriteOnce", "ReadWriteMany"], "Filesystem").await;
    stage.allow_primaries(&shared);
    // One node's call that hangs does not hold up the other's.
    stage.csi.play(PUBLISH, ScriptedFault::HangAfter);
    stage.va(&shared, &a).await;
    stage.eventually("the first publish", || !stage.csi.nodes_of("rwx").is_empty()).await;
    stage.attached(&shared, &b).await;
    assert_eq!(stage.csi.nodes_of("rwx"), ["Host:a", "Host:b"]);

    let neither = volume("both", &["ReadOnlyMany", "ReadWriteOnce"], "Filesystem").await;
    stage.attach_error(&stage.va(&neither, &a).await, "CSI cannot express").await;
}

#[tokio::test]
async fn volume_ids_are_opaque_and_their_case_counts() {
    let stage = ScriptedDriver::start(&[PublishUnpublishVolume]).await;
    let (a, b, long) = (stage.host("a").await, stage.host("b").await, "x".repeat(400));
    let handles = ["vol", "VOL", "pool/vol", "../a b?c#d=é,/", &long];
    // The rig takes the first two for one disk.
    stage.allow_primaries(&Disk { name: String::new(), handle: "vol".into() });
    let mut attachments = Vec::new();
    for (index, handle) in handles.iter().enumerate() {
        let disk = stage.existing(&format!("v{index}"), handle, json!({}), json!({})).await;
        let (node, id) = if index == 1 { (&b, "Host:b") } else { (&a, "Host:a") };
        attachments.push(stage.attached(&disk, node).await);
        assert_eq!(stage.csi.nodes_of(handle), [id]);
    }
    for (attachment, handle) in attachments.iter().zip(handles) {
        assert_eq!(stage.csi.nodes_of(handle).len(), 1);
        stage.detached(attachment).await;
        assert!(stage.csi.nodes_of(handle).is_empty());
    }
}

#[tokio::test]
async fn a_drivers_error_is_shown_with_its_code_and_without_the_secret() {
    let mut stage = ScriptedDriver::idle(&[PublishUnpublishVolume]).await;
    let address = format!("--csi-address={}", stage.csi.socket().display());
    stage.csi.start();
    stage.rig.controller = Some(stage.spawn(&["--cloud=csi", &address], &[("RUST_LOG", "debug,diskmoor=trace")]));
    let node = stage.host("a").await;
    let source = json!({"controllerPublishSecretRef": {"namespace": stage.id, "name": "key"}});
    let disk = stage.existing("data", &stage.name("data"), source, json!({})).await;
    let va = stage.va(&disk, &node).await;
    stage.attach_error(&va, "/key does not exist").await;
    assert_eq!(stage.csi.count(PUBLISH), 0);

    stage.csi.play(PUBLISH, ScriptedFault::Refuse(Code::Unauthenticated, "bad login admin:hunter2-key".into()));
    stage.secret("key").await;
    stage.attach_error(&va, "Unauthenticated: bad login admin:***").await;
    stage.event_saying(&disk.on(&node), "AttachFailed", "admin:***").await;
    let record = json!(stage.records.get(&disk.on(&node)).await.unwrap());
    let events = Api::<Event>::namespaced(stage.client.clone(), &stage.id).list(&Default::default()).await.unwrap();
    let shown = format!("{record} {} {}", json!(events.items), stage.controller.as_ref().unwrap().log());
    assert!(!shown.contains("hunter2") && !shown.contains("aHVudGVyM"));
}

#[tokio::test]
async fn a_publish_that_timed_out_is_undone_before_another_node_gets_the_volume() {
    let mut stage = ScriptedDriver::idle(&[PublishUnpublishVolume]).await;
    stage.run(&["--cloud-timeout=3s"]).await;
    let (a, b, disk) = (stage.host("a").await, stage.host("b").await, stage.plain("data").await);
    (0..9).for_each(|_| stage.csi.play(PUBLISH, ScriptedFault::HangAfter));
    stage.csi.play(UNPUBLISH, ScriptedFault::Refuse(Code::NotFound, "host unknown".into()));
    let first = stage.va(&disk, &a).await;
    stage.attach_error(&first, "did not finish").await;
    let second = stage.va(&disk, &b).await;
    stage.detached(&first).await;
    stage.csi.state().tricks.remove(PUBLISH);
    stage.va_where(&second, |status| status.attached.then_some(())).await;
    assert_eq!(stage.csi.nodes_of(&disk.handle), ["Host:b"]);
    // A publish times out after 3 s, and may land for 3 s more. That moment is stored in whole seconds.
    let unpublishes = stage.csi.arrivals(UNPUBLISH);
    let last_publish = stage.csi.arrivals(PUBLISH).into_iter().rfind(|at| *at < unpublishes[0]).unwrap();
    let waited = *unpublishes.last().unwrap() - last_publish;
    assert!(
        unpublishes.len() >= 2 && waited.as_secs_f64() > 4.8,
        "{} calls, the last after {waited:?}",
        unpublishes.len()
    );
}

#[tokio::test]
async fn a_controller_that_is_killed_in_mid_call_is_followed_by_one_that_repeats_it() {
    let mut stage = ScriptedDriver::start(&[PublishUnpublishVolume]).await;
    let (node, disk) = (stage.host("a").await, stage.plain("data").await);
    stage.csi.play(PUBLISH, ScriptedFault::HangAfter);
    stage.csi.play(UNPUBLISH, ScriptedFault::HangAfter);
    let va = stage.va(&disk, &node).await;
    stage.eventually("the publish", || stage.csi.count(PUBLISH) == 1).await;
    stage.lead(&[]).await;
    stage.va_where(&va, |status| status.attached.then_some(())).await;
    stage.lead(&[]).await;
    stage.delete_va(&va).await;
    stage.eventually("the unpublish", || stage.csi.count(UNPUBLISH) == 1).await;
    stage.lead(&[]).await;
    stage.va_gone(&va).await;
    let states = [Attaching, Pending, Attaching, Attached, Detaching, Attached, Detaching, Detached];
    stage.went_through(&disk.on(&node), &states).await;
    assert_eq!((stage.csi.count(PUBLISH), stage.csi.count(UNPUBLISH)), (2, 2));
}

#[tokio::test]
async fn a_driver_that_lists_holders_has_lost_attachments_redone_and_dangling_ones_cleared() {
    for read in [ListVolumes, GetVolume] {
        let stage = ScriptedDriver::start(&[PublishUnpublishVolume, ListVolumesPublishedNodes, read]).await;
        let (node, used, idle) = (stage.host("a").await, stage.plain("used").await, stage.plain("idle").await);
        stage.csi.add_volume("foreign");
        stage.attached(&used, &node).await;
        for (id, volume) in &mut stage.csi.state().volumes {
            volume.nodes = if *id == used.handle { [].into() } else { ["Host:a".into(), "Outsider".into()].into() };
        }
        stage.event(&used.on(&node), "Drift").await;
        stage.usable(&used.on(&node), Role::Primary).await;
        stage.eventually("the dangling one to go", || stage.csi.nodes_of(&idle.handle) == ["Outsider"]).await;
        assert_eq!([&*used.handle, "foreign"].map(|id| stage.csi.nodes_of(id).len()), [1, 2]);
    }
}

#[tokio::test]
async fn an_adoption_that_queues_says_so_and_goes_ahead_once_its_pod_leaves() {
    let mut stage = ScriptedDriver::idle(&[PublishUnpublishVolume]).await;
    let (node, mut attachments) = (stage.host("a").await, Vec::new());
    for index in 0..11 {
        let disk = stage.plain(&format!("v{index}")).await;
        let (va, attached) = (stage.va(&disk, &node).await, Patch::Merge(json!({"status": {"attached": true}})));
        stage.all::<VolumeAttachment>().patch_status(&va, &Default::default(), &attached).await.unwrap();
        attachments.push((disk, va));
    }
    (0..10).for_each(|_| stage.csi.play(PUBLISH, ScriptedFault::HangAfter));
    stage.run(&[]).await;
    stage.eventually("ten adoptions", || stage.csi.count(PUBLISH) == 10).await;
    let (disk, va) = attachments.iter().find(|(disk, _)| stage.csi.nodes_of(&disk.handle).is_empty()).unwrap();
    stage.event_saying(&disk.on(&node), "DiskBusy", "waits for the driver").await;
    stage.detached(va).await;
}

#[tokio::test]
async fn an_unpublish_that_has_waited_is_not_sent_once_its_record_has_gone() {
    let stage = ScriptedDriver::start(&[PublishUnpublishVolume]).await;
    let (node, kept) = (stage.host("a").await, stage.plain("kept").await);
    let record = stage.attach(&kept, &node, Role::Primary).await;
    // As many calls as may be open at once.
    (0..100).for_each(|_| stage.csi.play(PUBLISH, ScriptedFault::HangAfter));
    let busy = async |index| stage.request(&stage.plain(&format!("v{index}")).await, &node, Role::Primary).await;
    let others = join_all((0..100).map(busy)).await;
    stage.eventually("every call to hang", || stage.csi.count(PUBLISH) == 101).await;
    stage.delete(&record).await;
    stage.in_state(&record, Detaching).await;

    // As if another leader had finished the record, and a new pod had come to the node.
    patch(&stage.records, &record, json!({"metadata": {"finalizers": null}})).await;
    let attachment = stage.va(&kept, &node).await;
    stage.csi.release();
    stage.va_where(&attachment, |status| status.attached.then_some(())).await;
    join_all(others.iter().map(|record| stage.usable(record, Role::Primary))).await;
    assert_eq!(stage.csi.count(UNPUBLISH), 0);
}

#[tokio::test]
async fn a_driver_with_no_attach_step_has_its_volume_attachments_marked_and_nothing_else() {
    let stage = ScriptedDriver::start(&[]).await;
    let va = stage.attached(&stage.plain("data").await, &stage.host("a").await).await;
    assert!(stage.all::<VolumeAttachment>().get(&va).await.unwrap().finalizers().is_empty());
    assert!(stage.records.list(&Default::default()).await.unwrap().items.is_empty());
    assert_eq!(stage.csi.count(PUBLISH), 0);
}

#[tokio::test]
async fn a_request_for_replicas_or_failover_is_answered_with_the_reason() {
    let stage = ScriptedDriver::start(&[PublishUnpublishVolume]).await;
    let (node, disk) = (stage.host("a").await, stage.plain("data").await);
    let options = json!({"metadata": {"annotations": {"diskmoor.io/replicas": "1", "diskmoor.io/failover": "true"}}});
    patch(&stage.all::<PersistentVolume>(), &disk.name, options).await;
    for reason in ["InvalidReplicaRequest", "InvalidFailoverRequest"] {
        stage.event_saying(&disk.name, reason, "node plugin cannot be kept from using").await;
    }
    stage.blocked(&stage.request(&disk, &node, Role::Replica).await, "ReplicasUnsupported").await;
    assert_eq!(stage.csi.count(PUBLISH), 0);
}

#[tokio::test]
async fn a_publish_that_lands_after_its_unpublish_is_undone() {
    let mut stage = ScriptedDriver::idle(&[PublishUnpublishVolume]).await;
    stage.run(&["--cloud-timeout=5s"]).await;
    let (node, disk) = (stage.host("a").await, stage.plain("d").await);
    (0..20).for_each(|_| stage.csi.play(PUBLISH, ScriptedFault::Refuse(Code::DeadlineExceeded, "still at it".into())));
    let va = stage.va(&disk, &node).await;
    stage.attach_error(&va, "still at it").await;
    stage.delete_va(&va).await;
    stage.eventually("the first unpublish", || stage.csi.count(UNPUBLISH) > 0).await;
    stage.detach_error(&va, "may still take effect").await;
    stage.csi.state().volumes.get_mut(&disk.handle).unwrap().nodes.insert("Host:a".into());
    stage.va_gone(&va).await;
    assert_eq!(stage.csi.nodes_of(&disk.handle), [""; 0]);
}
