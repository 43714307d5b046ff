//! Raw block volumes.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::Path,
};

use diskmoor_api::Content::{Blank, Used};
use tonic::Code;

use super::rig::{MIB, PluginRig, assert_refused, mounts_at};

fn write(device: &Path, bytes: &[u8]) -> io::Result<()> {
    File::options().write(true).open(device)?.write_all_at(bytes, 0)
}

#[tokio::test]
async fn a_block_volume_shows_what_another_node_wrote_and_leaves_its_own_writes_on_the_disk() {
    let rig = PluginRig::start().await;
    let volume = rig.volume(0, Some(Used)).await.raw();
    volume.stage().await.unwrap();
    fs::read(&volume.disk.device).unwrap();
    volume.disk.write(0, b"theirs");
    for _ in 0..2 {
        assert_eq!(&fs::read(volume.publish("pod").await.unwrap()).unwrap()[..6], b"theirs");
        rig.restart().await;
    }
    assert_eq!(mounts_at(&volume.target("pod")).lines().count(), 1);
    write(&volume.target("pod"), b"ours..").unwrap();
    for _ in 0..2 {
        volume.unpublish("pod").await.unwrap();
        volume.unstage().await.unwrap();
    }
    assert!(!volume.target("pod").exists());
    assert_eq!(&fs::read(&volume.disk.image).unwrap()[..6], b"ours..");
}

#[tokio::test]
async fn a_blank_block_volume_is_never_formatted_and_is_published_only_once_it_is_marked_used() {
    let rig = PluginRig::start().await;
    let volume = rig.volume(0, Some(Blank)).await.raw();
    let before = volume.disk.checksum();
    volume.stage().await.unwrap();
    let controller = async {
        volume.until_opened().await;
        rig.volume(1, Some(Used)).await.raw().publish("pod").await.unwrap();
        assert!(!volume.target("pod").exists());
        volume.answer().await;
    };
    tokio::join!(volume.publish("pod"), controller).0.unwrap();
    assert_eq!(volume.disk.checksum(), before);
}

#[tokio::test]
async fn a_block_volume_refuses_writes_while_only_readers_have_it() {
    let rig = PluginRig::start().await;
    let volume = rig.volume(0, Some(Used)).await.raw();
    volume.publish_read_only("first").await.unwrap();
    let second = volume.publish_read_only("second").await.unwrap();
    volume.unpublish("first").await.unwrap();
    assert_eq!(write(&second, b"no").unwrap_err().kind(), io::ErrorKind::PermissionDenied);
    volume.unpublish("second").await.unwrap();
    write(&volume.disk.device, b"free").unwrap();

    let writer = volume.publish("writer").await.unwrap();
    volume.publish_read_only("backup").await.unwrap();
    write(&writer, b"still").unwrap();
}

#[tokio::test]
async fn a_device_that_an_earlier_disks_pod_can_still_reach_is_not_formatted() {
    let rig = PluginRig::start().await;
    let (earlier, next) = (rig.volume(0, Some(Used)).await.raw(), rig.volume(1, None).await);
    earlier.publish("pod").await.unwrap();
    rig.plug(1, &earlier.disk, &next.handle);
    let before = earlier.disk.checksum();
    assert_refused(next.stage().await, Code::FailedPrecondition, "pods/pod/0");
    assert_eq!(earlier.disk.checksum(), before);
    earlier.unpublish("pod").await.unwrap();
    next.stage().await.unwrap();
}

#[tokio::test]
async fn expanding_a_block_volume_rescans_its_device_and_reports_the_new_size() {
    let rig = PluginRig::start().await;
    let volume = rig.volume(0, Some(Used)).await.raw();
    volume.publish("pod").await.unwrap();
    let number = volume.disk.number();
    let rescan = rig.path(&format!("sys/dev/block/{number}/device/rescan"));
    fs::create_dir_all(rescan.parent().unwrap()).and_then(|()| fs::write(&rescan, "")).unwrap();
    volume.disk.grow(64 * MIB);
    assert_eq!(volume.expand("pod", 64 * MIB).await.unwrap(), 64 * MIB);
    assert_eq!((volume.bytes("pod").await, fs::read(rescan).unwrap()), (64 * MIB, b"1".into()));
}
