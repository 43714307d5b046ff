//! Which devices are formatted, which are repaired, and which are left untouched.

use std::fs;

use diskmoor_api::Content::{Blank, Used};
use serde_json::json;
use tonic::Code;

use super::rig::{Disk, MIB, PluginRig, Volume, assert_refused, eventually, run};

async fn assert_untouched(volume: &Volume<'_>, words: &str) {
    let before = volume.disk.checksum();
    assert_refused(volume.stage().await, Code::FailedPrecondition, words);
    assert!(!volume.is_staged());
    assert_eq!(volume.disk.checksum(), before);
}

#[tokio::test]
async fn a_lun_that_holds_another_disk_is_neither_formatted_nor_mounted() {
    let rig = PluginRig::start().await;
    let (empty, full) = (rig.volume(0, Some(Blank)).await, rig.volume(1, Some(Used)).await);
    full.disk.fill("theirs");
    for volume in [&empty, &full] {
        rig.plug(volume.lun, &volume.disk, &volume.handle.replace("/RG/", "/another/"));
    }
    tokio::join!(assert_untouched(&empty, "/another/"), assert_untouched(&full, "/another/"));
}

#[tokio::test]
async fn a_filesystem_whose_signature_is_erased_is_not_formatted_again() {
    let rig = PluginRig::start().await;
    for (lun, content, words) in [(0, Some(Used), "never formatted again"), (1, None, "not blank")] {
        let volume = rig.volume(lun, content).await;
        volume.disk.fill("precious");
        run("wipefs --all", &[&volume.disk.image]);
        assert_untouched(&volume, words).await;
    }
}

#[tokio::test]
async fn a_used_disk_is_not_formatted_even_if_it_is_all_zeros_and_the_controller_has_yet_to_hear() {
    let rig = PluginRig::start().await;
    assert_untouched(&rig.volume(0, Some(Used)).await, "run mkfs on the device yourself").await;

    let volume = rig.volume(1, None).await;
    volume.stage().await.unwrap();
    volume.unstage().await.unwrap();
    volume.disk.write(0, &vec![0; 32 * MIB as usize]);
    rig.restart().await;
    assert_untouched(&volume, "never formatted again").await;
}

#[tokio::test]
async fn a_device_that_fails_reads_is_retried_and_its_data_is_intact() {
    let rig = PluginRig::start().await;
    // The disk's file is on a filesystem that can be shut down, after which every read of the disk fails.
    let store = rig.volume_of(9, None, 320 * MIB).await.mounted_as("xfs", &[]);
    store.stage().await.unwrap();
    let mut volume = rig.attach(0, Some(Blank), Disk::new(store.staging.join("image"), 32 * MIB)).await;
    volume.disk.fill("precious");
    run("sync -f", &[&store.staging]);
    run("xfs_io -x -c shutdown", &[&store.staging]);
    assert_refused(volume.stage().await, Code::Unavailable, "Input/output error");
    assert!(!rig.log().contains(&format!("formatting {} ", volume.disk.device.display())));

    let image = volume.disk.image.clone();
    volume.disk = Disk::new(rig.path("stand-in"), MIB);
    eventually("the store to be mounted anew", async || store.stage().await.is_ok()).await;
    volume.disk = Disk::on(&image);
    rig.plug(0, &volume.disk, &volume.handle);
    tokio::join!(volume.stage(), volume.answer()).0.unwrap();
    assert_eq!(volume.marker(), "precious");
}

#[tokio::test]
async fn a_filesystem_that_another_node_made_is_seen_through_cached_zeros() {
    let rig = PluginRig::start().await;
    let volume = rig.volume(0, None).await;
    fs::read(&volume.disk.device).unwrap();
    volume.disk.fill("from the other node");
    assert!(fs::read(&volume.disk.device).unwrap()[1024..2048] == [0; 1024], "the cache should be stale");
    volume.stage().await.unwrap();
    assert_eq!(volume.marker(), "from the other node");
}

#[tokio::test]
async fn a_blank_disk_is_formatted_whatever_it_reads_and_mounted_only_once_it_is_marked_used() {
    let rig = PluginRig::start().await;
    let volume = rig.volume(0, Some(Blank)).await;
    volume.disk.write(0, &[0xa5; 65536]);
    let controller = async {
        volume.until_opened().await;
        assert_eq!(run("blkid -p -o value -s TYPE", &[&volume.disk.image]), "ext4");
        assert_refused(volume.unstage().await, Code::Aborted, "still running");
        // Other volumes go ahead, which also gives the first one the time to go wrong.
        rig.volume(1, None).await.stage().await.unwrap();
        assert!(!volume.is_staged());
        volume.answer().await;
    };
    tokio::join!(volume.stage(), controller).0.unwrap();
    assert!(volume.is_staged());
}

#[tokio::test]
async fn uids_are_dropped_from_the_report_once_their_records_are_used_or_gone() {
    let rig = PluginRig::start().await;
    let [used, gone, waiting] = [rig.volume(0, None).await, rig.volume(1, None).await, rig.volume(2, None).await];
    tokio::try_join!(used.stage(), gone.stage(), waiting.stage()).unwrap();
    assert_eq!(rig.report().await.opened.len(), 3);
    let unlabel = kube::api::Patch::Merge(json!({"metadata": {"labels": null}}));
    rig.records.patch(&waiting.record(), &Default::default(), &unlabel).await.unwrap();
    used.answer().await;
    rig.records.delete(&gone.record(), &Default::default()).await.unwrap();
    eventually("two uids to go", async || rig.report().await.opened.len() < 2).await;
    assert_eq!(rig.report().await.opened, [waiting.uid.as_str()]);
    waiting.answer().await;
    rig.restart().await;
    eventually("the last uid to go", async || rig.report().await.opened.is_empty()).await;
}

#[tokio::test]
async fn an_interrupted_format_is_redone_on_a_blank_disk_only() {
    let rig = PluginRig::start().await;
    let blank = rig.volume_of(0, Some(Blank), 320 * MIB).await.mounted_as("xfs", &[]);
    let unknown = rig.volume_of(1, None, 320 * MIB).await.mounted_as("xfs", &[]);
    // It ends as mkfs.xfs would if it were killed just before its last write.
    let script = r#"/sbin/mkfs.xfs "$@" && xfs_db -x -c 'sb 0' -c 'write -d inprogress 1' "$3"; exit 137"#;
    let tool = rig.replace_tool("mkfs.xfs", script);
    for volume in [&blank, &unknown] {
        assert_refused(volume.stage().await, Code::Internal, "137");
    }
    fs::remove_file(tool).unwrap();
    assert_untouched(&unknown, "not blank").await;
    tokio::join!(blank.stage(), blank.answer()).0.unwrap();
    assert!(blank.is_staged());
}

#[tokio::test]
async fn a_filesystem_of_another_type_is_refused() {
    let rig = PluginRig::start().await;
    let volume = rig.volume(0, Some(Blank)).await.mounted_as("xfs", &[]);
    volume.disk.fill("precious");
    assert_untouched(&volume, "set the PersistentVolume's fsType to ext4").await;
}

#[tokio::test]
async fn small_damage_is_repaired_before_mounting_and_worse_is_left_to_a_person() {
    let rig = PluginRig::start().await;
    let (light, heavy) = (rig.volume(0, Some(Used)).await, rig.volume(1, Some(Used)).await);
    for (volume, damage) in [(&light, "sif marker links_count 7"), (&heavy, "clri <2>")] {
        volume.disk.fill("kept");
        fs::write(rig.path("commands"), format!("{damage}\nssv state 2\n")).unwrap();
        run("debugfs -w -f", &[&rig.path("commands"), &volume.disk.image]);
    }
    light.stage().await.unwrap();
    assert_eq!(run("stat -c %h", &[&light.staging.join("marker")]), "1");
    assert_refused(heavy.stage().await, Code::FailedPrecondition, "take a snapshot");
    assert!(!heavy.is_staged());
}

#[tokio::test]
async fn a_filesystem_that_e2fsck_cannot_check_is_mounted_only_if_its_superblock_says_clean() {
    let rig = PluginRig::start().await;
    let (clean, damaged) = (rig.volume(0, Some(Used)).await, rig.volume(1, Some(Used)).await);
    clean.disk.fill("kept");
    damaged.disk.fill("kept");
    run("debugfs -w -R", &["ssv state 3".as_ref(), &damaged.disk.image]);
    rig.replace_tool("e2fsck", "exit 12");
    clean.stage().await.unwrap();
    assert_untouched(&damaged, "take a snapshot").await;
}

#[tokio::test]
async fn with_directmount_a_filesystem_is_neither_checked_nor_made() {
    let rig = PluginRig::start().await;
    let direct = async |lun| rig.volume(lun, None).await.mounted_as("ext4", &["directmount"]);
    let (filled, blank) = (direct(0).await, direct(1).await);
    filled.disk.fill("kept");
    rig.replace_tool("e2fsck", "exit 4");
    filled.stage().await.unwrap();
    assert_untouched(&blank, "directmount").await;
}
