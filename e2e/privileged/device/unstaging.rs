//! Writers that the staging path does not show. An unstage that overlooks one lets a second node write.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
};

use diskmoor_api::Content::Used;
use rustix::fs::{Mode, OFlags};
use tonic::Code;

use super::rig::{PluginRig, assert_refused, eventually, run};

#[tokio::test]
async fn a_block_volume_is_not_unstaged_while_it_is_bound_or_open_and_its_last_writes_are_flushed() {
    let rig = PluginRig::start().await;
    let volume = rig.volume(0, Some(Used)).await.raw();
    volume.stage().await.unwrap();
    volume.publish("pod").await.unwrap();
    assert_refused(volume.unstage().await, Code::FailedPrecondition, "pods/pod");
    // A container has a node of its own for the device.
    let writer = File::options().write(true).open(&volume.disk.device).unwrap();
    volume.unpublish("pod").await.unwrap();
    assert_refused(volume.unstage().await, Code::FailedPrecondition, "open for writing");
    writer.write_all_at(b"late", 0).unwrap();
    drop(writer);
    volume.unstage().await.unwrap();
    assert_eq!(&fs::read(&volume.disk.image).unwrap()[..4], b"late");
}

#[tokio::test]
async fn a_volume_that_someone_unmounted_lazily_is_not_unstaged_until_its_users_have_gone() {
    let rig = PluginRig::start().await;
    let volume = rig.volume(0, None).await;
    volume.stage().await.unwrap();
    volume.publish("pod").await.unwrap();
    let writer = File::create(volume.staging.join("data")).unwrap();
    run("umount --lazy", &[&volume.staging]);
    assert_refused(volume.unstage().await, Code::FailedPrecondition, "pods/pod");
    volume.unpublish("pod").await.unwrap();
    assert_refused(volume.unstage().await, Code::FailedPrecondition, "is held by");
    drop(writer);
    volume.unstage().await.unwrap();
}

#[tokio::test]
async fn a_repair_that_outlives_the_plugin_holds_up_unstaging() {
    let rig = PluginRig::start().await;
    let volume = rig.volume(0, Some(Used)).await;
    volume.disk.fill("kept");
    let running = rig.path("running");
    rig.replace_tool("e2fsck", &format!("touch {running:?}; while [ -e {running:?} ]; do sleep 0.1; done"));
    tokio::select! {
        result = volume.stage() => panic!("staged before the repair ended: {result:?}"),
        () = eventually("the repair", async || running.exists()) => {}
    }
    // As e2fsck opens it.
    let flags = OFlags::RDWR | OFlags::EXCL | OFlags::CLOEXEC;
    let repair = rustix::fs::open(&volume.disk.device, flags, Mode::empty()).unwrap();
    rig.restart().await;
    assert_refused(volume.stage().await, Code::Unavailable, "is held by");
    assert_refused(volume.unstage().await, Code::FailedPrecondition, "is held by");
    drop(repair);
    fs::remove_file(running).unwrap();
    volume.unstage().await.unwrap();
}
