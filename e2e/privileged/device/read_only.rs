//! Disks that the node must not write to: a read-only PersistentVolume's, and a Replica's.

use std::{fs, path::Path};

use diskmoor_api::Content::Used;
use serde_json::json;
use tonic::Code;

use super::rig::{MIB, PluginRig, assert_refused, eventually, run};

#[tokio::test]
async fn a_read_only_persistent_volume_is_not_formatted_repaired_or_grown() {
    let rig = PluginRig::start().await;
    let (blank, damaged) = (rig.volume(0, None).await, rig.volume(1, Some(Used)).await);
    damaged.disk.fill("kept");
    run("debugfs -w -R", &[Path::new("ssv state 2"), &damaged.disk.image]);
    damaged.disk.grow(64 * MIB);
    let before = [blank.disk.checksum(), damaged.disk.checksum()];
    for volume in [&blank, &damaged] {
        volume.set_status(json!({"readOnly": true})).await;
    }
    assert_refused(blank.stage().await, Code::FailedPrecondition, "read-only");
    damaged.stage().await.unwrap();
    assert!(damaged.marker() == "kept" && damaged.disk.is_read_only());
    fs::write(damaged.publish("pod").await.unwrap().join("data"), "").expect_err("the pod could write");
    assert_refused(damaged.expand("pod", 64 * MIB).await, Code::FailedPrecondition, "read-only");
    damaged.unpublish("pod").await.unwrap();
    damaged.unstage().await.unwrap();
    assert_eq!([blank.disk.checksum(), damaged.disk.checksum()], before);
    assert!(!damaged.disk.is_read_only());
}

#[tokio::test]
async fn a_read_only_mount_does_not_replay_the_journal() {
    let rig = PluginRig::start().await;
    let volume = rig.volume(0, Some(Used)).await.mounted_as("ext4", &["ro"]);
    volume.disk.fill("kept");
    run("debugfs -w -R", &[Path::new("feature needs_recovery"), &volume.disk.image]);
    let before = volume.disk.checksum();
    assert!(volume.stage().await.unwrap_err().message().contains("norecovery"));
    let volume = volume.mounted_as("ext4", &["ro", "norecovery"]);
    volume.stage().await.unwrap();
    assert_eq!((volume.marker(), volume.disk.checksum()), ("kept".into(), before));
}

#[tokio::test]
async fn a_replicas_device_is_read_only_until_it_is_staged_as_primary() {
    let rig = PluginRig::start().await;
    let volume = rig.volume(0, None).await;
    volume.set_status(json!({"detail": {"role": "Replica"}})).await;
    rig.restart().await;
    eventually("a read-only device", async || volume.disk.is_read_only()).await;
    volume.set_status(json!({"detail": {"role": "Primary"}})).await;
    volume.stage().await.unwrap();
    fs::write(volume.staging.join("data"), "written").unwrap();
}
