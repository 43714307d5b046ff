//! Filesystems: staging, publishing, growing, and letting go.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, ErrorKind},
    process::{Command, Stdio},
};

use diskmoor_api::Content::Used;
use diskmoor_csi::v1::volume_capability::access_mode::Mode;
use tonic::Code;

use super::rig::{Disk, MIB, PluginRig, assert_refused, mounts_at, run};

const XFS_SIZE: u64 = 320 * MIB;

#[tokio::test]
async fn every_call_can_be_repeated_across_restarts_and_the_data_stays() {
    let rig = PluginRig::start().await;
    for (lun, kind) in [(0, "ext4"), (1, "xfs"), (2, "btrfs"), (3, "ext3"), (4, "ext2")] {
        let volume = rig.volume_of(lun, None, XFS_SIZE).await.mounted_as(kind, &["noexec", "noatime"]);
        for _ in 0..2 {
            volume.stage().await.unwrap();
            fs::write(volume.publish("pod").await.unwrap().join("marker"), kind).unwrap();
            rig.restart().await;
        }
        for mounts in [mounts_at(&volume.staging), mounts_at(&volume.target("pod"))] {
            assert!(mounts.starts_with(&format!("{kind} rw,noexec,noatime")) && !mounts.contains('\n'), "{mounts}");
        }
        for _ in 0..2 {
            volume.unpublish("pod").await.unwrap();
            volume.unstage().await.unwrap();
            assert!(!volume.target("pod").exists() && !volume.staging.exists());
            rig.restart().await;
        }
        volume.stage().await.unwrap();
        assert_eq!(volume.marker(), kind);
    }
}

#[tokio::test]
async fn a_read_only_pod_cannot_write_beside_one_that_can() {
    let rig = PluginRig::start().await;
    let volume = rig.volume(0, None).await.mounted_as("", &["noexec"]);
    volume.stage().await.unwrap();
    let (reader, writer) = (volume.publish_read_only("reader").await.unwrap(), volume.publish("writer").await.unwrap());
    fs::write(writer.join("marker"), "shared").unwrap();
    assert_eq!(fs::read(reader.join("marker")).unwrap(), b"shared");
    assert_eq!(fs::write(reader.join("marker"), "").unwrap_err().kind(), ErrorKind::ReadOnlyFilesystem);
    assert!(mounts_at(&reader).starts_with("ext4 ro,noexec"), "{}", mounts_at(&reader));
    assert_refused(volume.publish("reader").await, Code::AlreadyExists, "read-only");
}

#[tokio::test]
async fn a_read_only_mount_is_read_only_where_it_propagates_to() {
    let rig = PluginRig::start().await;
    let (pods, host) = (rig.path("kubelet/pods"), rig.path("host"));
    fs::create_dir(&pods).unwrap();
    run("mount --bind --make-shared", &[&pods, &pods]);
    run("mount --bind --mkdir", &[&pods, &host]);
    let volume = rig.volume(0, None).await;
    volume.stage().await.unwrap();
    volume.publish_read_only("pod").await.unwrap();
    assert_eq!(fs::write(host.join("pod/0/mount/marker"), "").unwrap_err().kind(), ErrorKind::ReadOnlyFilesystem);
    assert_eq!(fs::read_dir(host.join("pod/0")).unwrap().count(), 1);
    volume.unpublish("pod").await.unwrap();
    volume.unstage().await.unwrap();
}

#[tokio::test]
async fn a_volume_staged_read_only_is_not_written_to() {
    let rig = PluginRig::start().await;
    let volume = rig.volume(0, Some(Used)).await.mounted_as("ext4", &["ro"]);
    volume.disk.fill("kept");
    let before = volume.disk.checksum();
    volume.stage().await.unwrap();
    assert_eq!(volume.marker(), "kept");
    volume.unstage().await.unwrap();
    assert_eq!(volume.disk.checksum(), before);
}

#[tokio::test]
async fn a_volume_that_is_not_staged_is_not_published() {
    let rig = PluginRig::start().await;
    let volume = rig.volume(0, Some(Used)).await;
    fs::create_dir_all(&volume.staging).unwrap();
    assert_refused(volume.publish("pod").await, Code::FailedPrecondition, "not staged");
    assert_refused(volume.usage("pod").await, Code::NotFound, "no volume");
}

#[tokio::test]
async fn a_volume_for_one_pod_is_refused_to_a_second_until_the_first_has_let_go() {
    let rig = PluginRig::start().await;
    for mut volume in [rig.volume(0, None).await, rig.volume(1, None).await.raw()] {
        volume.mode = Mode::SingleNodeSingleWriter;
        volume.stage().await.unwrap();
        let first = volume.publish("first").await.unwrap();
        assert_refused(volume.publish("second").await, Code::FailedPrecondition, &first.display().to_string());
        volume.publish("first").await.unwrap();
        volume.unpublish("first").await.unwrap();
        volume.publish("second").await.unwrap();
    }
}

#[tokio::test]
async fn no_volume_is_found_outside_the_kubelets_folder() {
    let rig = PluginRig::start().await;
    let volume = rig.volume(0, None).await;
    assert_refused(volume.usage("../..").await, Code::NotFound, "no volume is mounted");
    assert_refused(volume.expand("../..", MIB).await, Code::NotFound, "no volume is mounted");
}

#[tokio::test]
async fn usage_counts_bytes_and_inodes() {
    let rig = PluginRig::start().await;
    let volume = rig.volume(0, None).await;
    volume.stage().await.unwrap();
    let target = volume.publish("pod").await.unwrap();
    let before = volume.usage("pod").await.unwrap();
    fs::write(target.join("data"), vec![1; 4 * MIB as usize]).unwrap();
    let after = volume.usage("pod").await.unwrap();
    assert_eq!((after[0].used - before[0].used) as u64 / MIB, 4);
    assert_eq!((before[0].available - after[0].available) as u64 / MIB, 4);
    assert_eq!((after[1].used - before[1].used, after[1].total), (1, before[1].total));
}

#[tokio::test]
async fn xfs_grows_in_use_once_the_device_has_and_again_when_it_is_staged() {
    let rig = PluginRig::start().await;
    let volume = rig.volume_of(0, None, XFS_SIZE).await.mounted_as("xfs", &[]);
    volume.stage().await.unwrap();
    volume.publish_read_only("pod").await.unwrap();
    assert_refused(volume.expand("pod", 2 * XFS_SIZE).await, Code::Unavailable, "not yet");
    volume.disk.grow(2 * XFS_SIZE);
    assert_eq!(volume.expand("pod", 2 * XFS_SIZE).await.unwrap(), 2 * XFS_SIZE);
    assert!(volume.bytes("pod").await > XFS_SIZE);

    volume.unpublish("pod").await.unwrap();
    volume.unstage().await.unwrap();
    volume.disk.grow(3 * XFS_SIZE);
    volume.stage().await.unwrap();
    volume.publish("pod").await.unwrap();
    assert!(volume.bytes("pod").await > 2 * XFS_SIZE);
}

/// The kernel grows ext4 only with CAP_SYS_RESOURCE, which root lacks on some test machines.
#[tokio::test]
async fn ext4_is_grown_with_resize2fs_whose_failure_fails_an_expansion_but_not_a_stage() {
    let rig = PluginRig::start().await;
    let volume = rig.volume(0, None).await;
    rig.replace_tool("resize2fs", "echo cannot grow \"$@\"; exit 1");
    volume.stage().await.unwrap();
    volume.publish("pod").await.unwrap();
    let words = format!("cannot grow {}", volume.disk.device.display());
    assert_refused(volume.expand("pod", 0).await, Code::Internal, &words);
}

#[tokio::test]
async fn a_clone_of_an_xfs_volume_mounts_beside_its_source() {
    let rig = PluginRig::start().await;
    let (source, clone) = (rig.volume_of(0, Some(Used), XFS_SIZE).await, rig.volume_of(1, Some(Used), XFS_SIZE).await);
    run("mkfs.xfs -q", &[&source.disk.image]);
    run("cp --sparse=always", &[&source.disk.image, &clone.disk.image]);
    source.stage().await.unwrap();
    clone.stage().await.unwrap();
    assert!(source.is_staged() && clone.is_staged());
}

#[tokio::test]
async fn a_failed_mount_is_not_published_and_can_be_unstaged_with_its_record_and_link_gone() {
    let rig = PluginRig::start().await;
    let volume = rig.volume_of(0, None, XFS_SIZE).await.mounted_as("xfs", &[]);
    volume.stage().await.unwrap();
    volume.publish("pod").await.unwrap();
    run("xfs_io -x -c shutdown", &[&volume.staging]);
    assert!(fs::metadata(&volume.staging).is_err());
    assert_refused(volume.publish("late").await, Code::FailedPrecondition, "has failed");

    rig.records.delete(&volume.record(), &Default::default()).await.unwrap();
    fs::remove_dir_all(rig.path("dev")).unwrap();
    volume.unpublish("pod").await.unwrap();
    volume.unstage().await.unwrap();
    assert!(!volume.is_staged() && mounts_at(&volume.target("pod")).is_empty());
}

#[tokio::test]
async fn a_mount_of_an_earlier_attachment_is_replaced_once_no_pod_has_it() {
    let rig = PluginRig::start().await;
    let volume = rig.volume(0, Some(Used)).await;
    volume.disk.fill("kept");
    volume.stage().await.unwrap();
    volume.publish("pod").await.unwrap();
    let again = Disk::on(&volume.disk.image);
    rig.plug(0, &again, &volume.handle);
    assert_refused(volume.stage().await, Code::Unavailable, "still mounted at");
    volume.unpublish("pod").await.unwrap();
    volume.stage().await.unwrap();
    assert_eq!(run("findmnt -no SOURCE", &[&volume.staging]), again.device.display().to_string());
    assert_eq!(volume.marker(), "kept");
}

#[tokio::test]
async fn a_volume_is_not_unstaged_while_it_is_published_or_busy() {
    let rig = PluginRig::start().await;
    let volume = rig.volume(0, None).await;
    volume.stage().await.unwrap();
    volume.publish("pod").await.unwrap();
    assert_refused(volume.unstage().await, Code::FailedPrecondition, "pods/pod");
    volume.unpublish("pod").await.unwrap();
    let open = File::create(volume.staging.join("busy")).unwrap();
    assert_refused(volume.unstage().await, Code::Internal, "busy");
    assert!(volume.is_staged());
    drop(open);
    volume.unstage().await.unwrap();
}

#[tokio::test]
async fn a_mount_in_another_namespace_holds_up_unstaging_and_staging_across_a_restart() {
    let rig = PluginRig::start().await;
    let volume = rig.volume(0, None).await;
    volume.stage().await.unwrap();
    fs::create_dir(rig.path("elsewhere")).unwrap();
    // It keeps a copy of this volume's mount, and of no other test's.
    let script = r#"for dir in /tmp/.tmp*; do [ "$dir/" = "$2" ] || umount -l "$dir" 2>/dev/null; done
        mount --bind "$0" "$1" && echo mounted && exec cat"#;
    let mut holder = Command::new("unshare");
    holder.args(["--mount", "sh", "-c", script]).args([&volume.staging, &rig.path("elsewhere"), &rig.path("")]);
    let mut holder = holder.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    assert_eq!(BufReader::new(holder.stdout.take().unwrap()).lines().next().unwrap().unwrap(), "mounted");

    assert_refused(volume.unstage().await, Code::FailedPrecondition, "another namespace");
    rig.restart().await;
    assert_refused(volume.stage().await, Code::Unavailable, "another namespace");
    assert_refused(volume.unstage().await, Code::FailedPrecondition, "another namespace");
    holder.wait().unwrap();
    volume.unstage().await.unwrap();
}

#[tokio::test]
async fn the_partition_attribute_mounts_that_partition() {
    let rig = PluginRig::start().await;
    let mut volume = rig.volume(0, None).await;
    // An MBR with one Linux partition, of 16 MiB, at 8 MiB.
    volume.disk.write(
        446,
        &[[0, 0, 0, 0, 0x83, 0, 0, 0].as_slice(), &16384u32.to_le_bytes(), &32768u32.to_le_bytes()].concat(),
    );
    volume.disk.write(510, &[0x55, 0xaa]);
    assert_refused(volume.stage().await, Code::FailedPrecondition, "dos partition table");
    volume.attributes.insert("partition".into(), "2".into());
    assert_refused(volume.stage().await, Code::FailedPrecondition, "no partition 2");

    run("mkfs.ext4 -q -F -E offset=8388608", &[&volume.disk.image, "16M".as_ref()]);
    // Not every kernel reads partition tables.
    let _ = Command::new("partx").arg("--add").arg(&volume.disk.device).output();
    rig.replace_tool("blockdev", r#"[ "$1" = --rereadpt ] || exec /sbin/blockdev "$@""#);
    volume.attributes.insert("partition".into(), "1".into());
    volume.stage().await.unwrap();
    let source = run("findmnt -no SOURCE", &[&volume.publish("pod").await.unwrap()]);
    assert_eq!(source, format!("{}p1", volume.disk.device.display()));
}

#[tokio::test]
async fn btrfs_is_not_let_go_while_it_is_mounted_elsewhere_and_is_grown_with_its_own_tool() {
    let rig = PluginRig::start().await;
    let volume = rig.volume_of(0, None, XFS_SIZE).await.mounted_as("btrfs", &[]);
    volume.stage().await.unwrap();
    volume.publish("pod").await.unwrap();
    assert_refused(volume.unstage().await, Code::FailedPrecondition, "is still mounted at");
    rig.replace_tool("btrfs", "echo cannot \"$@\"; exit 1");
    assert_refused(volume.expand("pod", 0).await, Code::Internal, "cannot filesystem resize max");
    volume.unpublish("pod").await.unwrap();
    volume.unstage().await.unwrap();
}

#[tokio::test]
async fn device_settings_are_written_and_one_that_the_device_lacks_is_named() {
    let rig = PluginRig::start().await;
    let mut volume = rig.volume(0, None).await;
    let attributes = [("perfProfile", "advanced"), ("device-setting/queue/read_ahead_kb", "8")];
    volume.attributes.extend(attributes.map(|(key, value)| (key.into(), value.into())));
    assert_refused(volume.stage().await, Code::Internal, "device-setting/queue/read_ahead_kb");
    let file = rig.put(&format!("sys/dev/block/{}/queue/read_ahead_kb", volume.disk.number()), "128");
    volume.stage().await.unwrap();
    assert_eq!(fs::read_to_string(file).unwrap(), "8\n");
}
