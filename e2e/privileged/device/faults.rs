//! Staged disks that cannot be read.

use std::fs;

use diskmoor_api::Content::Used;
use serde_json::json;

use super::rig::{DRIVER, PluginRig, Volume, run, until};

async fn until_faulty(rig: &PluginRig, volumes: &[&Volume<'_>]) {
    let mut wanted: Vec<_> = volumes.iter().map(|volume| volume.uid.clone()).collect();
    wanted.sort();
    let probe = async || {
        let faults = rig.report().await.faults;
        faults.iter().map(|fault| &fault.uid).eq(&wanted).then_some(()).ok_or(faults)
    };
    until(&format!("{wanted:?} in status.faults"), probe).await;
}

/// A loop device keeps its size for a moment after its file is emptied, and a read in that moment fails.
async fn assert_fault_is_of_a_cut_off_disk(rig: &PluginRig) {
    let causes = ["the disk's device has no sectors", "a read of the disk failed: Input/output error (os error 5)"];
    let message = rig.report().await.faults.remove(0).message;
    assert!(causes.contains(&message.as_str()), "{message}");
}

#[tokio::test]
async fn a_staged_disk_is_listed_until_it_reads_again_or_is_unstaged_even_after_a_restart() {
    let rig = PluginRig::start().await;
    let (files, raw) = (rig.volume(0, Some(Used)).await, rig.volume(1, Some(Used)).await.raw());
    let well = rig.volume(2, Some(Used)).await.raw();
    files.disk.fill("kept");
    for volume in [&files, &raw, &well] {
        volume.stage().await.unwrap();
    }
    rig.restart().await;
    files.disk.cut_off();
    raw.disk.cut_off();
    until_faulty(&rig, &[&files, &raw]).await;
    assert_fault_is_of_a_cut_off_disk(&rig).await;

    let writes = rig.report_writes();
    raw.disk.reconnect();
    until_faulty(&rig, &[&files]).await;
    files.unstage().await.unwrap();
    until_faulty(&rig, &[]).await;
    assert!(rig.report_writes() <= writes + 3, "more than one write for each fault and one for the unstage");
}

#[tokio::test]
async fn volumes_that_the_upstream_plugin_mounted_are_watched_too() {
    let rig = PluginRig::start().await;
    let (files, raw) = (rig.volume(0, Some(Used)).await, rig.volume(1, Some(Used)).await);
    let csi = "kubelet/plugins/kubernetes.io/csi";
    for (volume, folder) in [(&files, "0"), (&raw, "volumeDevices/pv/data")] {
        let data = json!({"driverName": DRIVER, "volumeHandle": volume.handle});
        rig.put(&format!("{csi}/{folder}/vol_data.json"), &data.to_string());
    }
    files.disk.fill("kept");
    run("mount --mkdir", &[&files.disk.device, &files.staging]);
    run("mount --bind", &[&raw.disk.device, &rig.put(&format!("{csi}/volumeDevices/publish/pv/pod"), "")]);
    std::os::unix::fs::symlink(&raw.disk.device, rig.path("dev").join(raw.disk.device.file_name().unwrap())).unwrap();
    rig.restart().await;
    files.stage().await.unwrap();
    assert_eq!(fs::read(files.publish("pod").await.unwrap().join("marker")).unwrap(), b"kept");

    raw.disk.cut_off();
    until_faulty(&rig, &[&raw]).await;
    assert_fault_is_of_a_cut_off_disk(&rig).await;
}
