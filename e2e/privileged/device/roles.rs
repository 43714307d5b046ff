//! Only the Primary puts a disk to use.

use diskmoor_api::Content::{Blank, Used};
use kube::api::Patch;
use serde_json::json;
use tonic::Code;

use super::rig::{PluginRig, assert_refused, eventually, mounts_at};

#[tokio::test]
async fn nothing_is_staged_for_a_replica_a_detaching_record_or_another_nodes_primary() {
    let rig = PluginRig::start().await;
    let volume = rig.volume(0, None).await;
    rig.record("elsewhere", &volume.handle, "node-b", 0, None).await;
    let before = volume.disk.checksum();
    volume.set_status(json!({"detail": {"role": "Replica"}})).await;
    assert_refused(volume.stage().await, Code::FailedPrecondition, "record-0 is a Replica");
    volume.set_status(json!({"detail": {"role": "Primary"}, "detach": {}})).await;
    assert_refused(volume.stage().await, Code::FailedPrecondition, "being detached");
    rig.records.delete(&volume.record(), &Default::default()).await.unwrap();
    assert_refused(volume.stage().await, Code::FailedPrecondition, "no AzVolumeAttachment");
    assert_eq!(volume.disk.checksum(), before);
}

#[tokio::test]
async fn a_demoted_node_publishes_nothing_and_does_not_let_the_kubelet_forget_its_mount() {
    let rig = PluginRig::start().await;
    let (files, raw) = (rig.volume(0, None).await, rig.volume(1, Some(Used)).await.raw());
    for volume in [&files, &raw] {
        volume.stage().await.unwrap();
        volume.publish("earlier").await.unwrap();
        volume.set_status(json!({"detail": {"role": "Replica"}})).await;
        assert_refused(volume.publish("pod").await, Code::FailedPrecondition, "Replica");
        assert_eq!(mounts_at(&volume.target("pod")), "");
    }
    assert_refused(files.stage().await, Code::Unavailable, "still in place");
    assert_refused(raw.stage().await, Code::Unavailable, "still in place");
    assert_refused(files.expand("earlier", 0).await, Code::FailedPrecondition, "Replica");
    assert_refused(files.publish("earlier").await, Code::Unavailable, "still in place");
}

#[tokio::test]
async fn a_demotion_during_a_stage_stops_it_before_the_format_or_the_mount() {
    let rig = PluginRig::start().await;
    let probed = rig.volume(0, None).await;
    let (reached, go) = (rig.path("reached"), rig.path("go"));
    let pause = format!("touch {reached:?}; while [ -e {reached:?} -a ! -e {go:?} ]; do sleep 0.02; done");
    rig.replace_tool("blkid", &format!("{pause}; exec /sbin/blkid \"$@\""));
    let before = probed.disk.checksum();
    let demote = async {
        eventually("the probe", async || reached.exists()).await;
        probed.set_status(json!({"detail": {"role": "Replica"}})).await;
        std::fs::write(&go, "").unwrap();
    };
    assert_refused(tokio::join!(probed.stage(), demote).0, Code::FailedPrecondition, "Replica");
    assert_eq!(probed.disk.checksum(), before);

    let formatted = rig.volume(1, Some(Blank)).await;
    let demote = async {
        formatted.until_opened().await;
        formatted.set_status(json!({"content": "Used", "detail": {"role": "Replica"}})).await;
    };
    assert_refused(tokio::join!(formatted.stage(), demote).0, Code::FailedPrecondition, "Replica");
    assert!(!formatted.is_staged());
}

#[tokio::test]
async fn a_record_without_our_labels_counts_and_another_drivers_does_not() {
    let rig = PluginRig::start().await;
    let volume = rig.volume(0, None).await;
    let label = async |labels| {
        let patch = Patch::Merge(json!({"metadata": {"labels": labels}}));
        rig.records.patch(&volume.record(), &Default::default(), &patch).await.unwrap();
    };
    label(json!({"diskmoor.io/driver": "other.example"})).await;
    assert_refused(volume.stage().await, Code::FailedPrecondition, "no AzVolumeAttachment");
    label(json!(null)).await;
    volume.stage().await.unwrap();
    assert!(volume.is_staged());
}
