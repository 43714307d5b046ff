//! A node that returns after a failover has taken its disks.

use std::{
    fs::{self, File},
    os::unix::process::ExitStatusExt,
    path::Path,
    process::Command,
};

use diskmoor_api::Content::Used;
use diskmoor_sandbox::Process;
use tonic::Code;

use super::rig::{Disk, MIB, NODE, PluginRig, assert_refused, mounts_at, run, until};

#[tokio::test]
async fn disks_that_were_cut_off_are_cleaned_once_the_kubelet_has_unstaged_them() {
    let rig = PluginRig::start().await;
    let xfs = rig.volume_of(0, None, 320 * MIB).await.mounted_as("xfs", &[]);
    let (ext4, raw) = (rig.volume(1, None).await, rig.volume(2, Some(Used)).await.raw());
    let volumes = [&xfs, &ext4, &raw];
    for volume in volumes {
        volume.stage().await.unwrap();
        volume.publish("pod").await.unwrap();
    }
    let delete = rig.show_on_bus(0, &xfs.disk);
    rig.list_fenced(&volumes).await;
    for volume in volumes {
        volume.revoke().await;
        volume.force_detach();
    }
    for file in [xfs.target("pod").join("data"), ext4.target("pod").join("data"), raw.target("pod")] {
        let written = fs::write(&file, "lost").and_then(|()| File::open(&file)?.sync_all());
        written.expect_err("the disk is cut off");
    }
    rig.restart().await;
    for volume in volumes {
        rig.until_logged(&format!("is still mounted at {}", volume.target("pod").display())).await;
    }
    assert!(rig.report().await.cleaned.is_empty() && fs::read(&delete).unwrap().is_empty());

    for volume in volumes {
        volume.unpublish("pod").await.unwrap();
        volume.unstage().await.unwrap();
    }
    rig.until_cleaned(&volumes).await;
    assert_eq!(fs::read(&delete).unwrap(), b"1");
    assert_eq!(rig.reports.get(NODE).await.unwrap().spec.fenced.len(), 3);
    rig.list_fenced(&[]).await;
    rig.until_cleaned(&[]).await;
}

#[tokio::test]
async fn an_entry_is_not_cleaned_while_its_record_is_usable_and_another_disks_device_is_not_removed() {
    let rig = PluginRig::start().await;
    let (usable, gone) = (rig.volume(0, Some(Used)).await, rig.volume(1, Some(Used)).await);
    let deletes = [rig.show_on_bus(0, &usable.disk), rig.show_on_bus(1, &gone.disk)];
    rig.plug(1, &gone.disk, "/another/disk");
    gone.delete_record().await;
    rig.list_fenced(&[&usable, &gone]).await;
    rig.until_cleaned(&[&gone]).await;
    assert_eq!(deletes.map(|file| fs::read(file).unwrap().len()), [0, 0]);
    usable.revoke().await;
    rig.until_cleaned(&[&usable, &gone]).await;
}

#[tokio::test]
async fn what_the_kubelet_has_lost_track_of_is_unmounted_only_after_the_fence_is_confirmed() {
    let rig = PluginRig::start().await;
    let (unconfirmed, files) = (rig.volume(0, None).await, rig.volume(1, None).await);
    let raw = rig.volume(2, Some(Used)).await.raw();
    for volume in [&unconfirmed, &files, &raw] {
        volume.stage().await.unwrap();
        volume.publish("pod").await.unwrap();
        volume.revoke().await;
    }
    // As the kubelet pins it.
    run("losetup --find", &[&raw.target("pod")]);
    for volume in [&files, &raw] {
        volume.force_detach();
        volume.delete_record().await;
    }
    rig.list_fenced(&[&unconfirmed, &files, &raw]).await;
    rig.restart().await;
    rig.until_cleaned(&[&files, &raw]).await;
    assert!(!files.is_staged() && mounts_at(&raw.target("pod")).is_empty());
    fs::create_dir_all(files.target("pod")).expect_err("a container that restarts gets no folder to write in");
    assert_ne!(mounts_at(&unconfirmed.target("pod")), "");

    files.unpublish("pod").await.unwrap();
    files.unstage().await.unwrap();
    assert!(!files.target("pod").exists());
}

#[tokio::test]
async fn a_disk_that_comes_back_under_a_new_record_is_mounted_anew_and_left_alone() {
    let rig = PluginRig::start().await;
    let volume = rig.volume(0, Some(Used)).await;
    volume.disk.fill("old");
    volume.stage().await.unwrap();
    volume.publish("pod").await.unwrap();
    volume.revoke().await;
    let again = Disk::on(&volume.force_detach());
    again.fill("new");
    volume.reattach(5, &again).await;
    assert_refused(volume.publish("next").await, Code::FailedPrecondition, "earlier attachment");
    volume.unpublish("pod").await.unwrap();
    volume.stage().await.unwrap();

    rig.list_fenced(&[&volume]).await;
    rig.until_cleaned(&[&volume]).await;
    assert_eq!(volume.marker(), "new");
}

#[tokio::test]
async fn a_mount_of_an_earlier_record_is_not_reused_even_on_the_same_device() {
    let rig = PluginRig::start().await;
    let (files, raw) = (rig.volume(0, None).await, rig.volume(1, Some(Used)).await.raw());
    for volume in [&files, &raw] {
        volume.stage().await.unwrap();
        volume.publish("pod").await.unwrap();
        volume.delete_record().await;
        volume.reattach(volume.lun, &volume.disk).await;
        assert_refused(volume.stage().await, Code::Unavailable, "still mounted at");
    }
    assert_refused(files.publish("next").await, Code::FailedPrecondition, "earlier attachment");
    assert_refused(files.expand("pod", 0).await, Code::FailedPrecondition, "earlier attachment");
    assert_refused(raw.publish("next").await, Code::FailedPrecondition, "still mounted at");
    for volume in [&files, &raw] {
        volume.unpublish("pod").await.unwrap();
        volume.stage().await.unwrap();
        volume.publish("next").await.unwrap();
    }
}

#[tokio::test]
async fn a_fenced_disk_that_is_still_attached_after_a_power_off_is_not_checked_replayed_or_written() {
    let rig = PluginRig::start().await;
    let volume = rig.volume(0, Some(Used)).await;
    volume.disk.fill("kept");
    run("debugfs -w -R", &[Path::new("feature needs_recovery"), &volume.disk.image]);
    let before = volume.disk.checksum();
    volume.revoke().await;
    rig.list_fenced(&[&volume]).await;
    rig.restart().await;
    assert_refused(volume.stage().await, Code::FailedPrecondition, "is fenced");
    assert_refused(volume.publish("pod").await, Code::FailedPrecondition, "is fenced");
    volume.unstage().await.unwrap();
    rig.until_cleaned(&[&volume]).await;
    assert_eq!(volume.disk.checksum(), before);
}

#[tokio::test]
async fn the_users_of_a_fenced_disk_are_killed_and_those_of_a_disk_that_only_fails_are_not() {
    for filesystem in ["ext4", "btrfs"] {
        kills_only_the_users_of_the_fenced_disk(filesystem).await;
    }
}

async fn kills_only_the_users_of_the_fenced_disk(filesystem: &str) {
    let rig = PluginRig::start().await;
    let fenced = rig.volume_of(0, None, 320 << 20).await.mounted_as(filesystem, &[]);
    let failing = rig.volume(1, None).await;
    let mut users = Vec::new();
    for volume in [&fenced, &failing] {
        volume.stage().await.unwrap();
        let mut command = Command::new("sleep");
        command.arg("infinity").current_dir(volume.publish("pod").await.unwrap());
        users.push(Process::spawn("a user", command, &rig.path("users.log")).unwrap());
    }
    failing.disk.cut_off();
    until("the fault", async || rig.report().await.faults.pop().ok_or(())).await;
    fenced.revoke().await;
    fenced.force_detach();
    let status = until("the user to be killed", async || users[0].try_wait().unwrap().ok_or("running")).await;
    assert_eq!((status.signal(), users[1].try_wait().unwrap()), (Some(9), None));
}
