//! Pods that use disks.

use std::{fs, os::unix::fs::FileExt};

use diskmoor_api::keys::AZURE_DRIVER;
use diskmoor_emulator::DiskSpec;
use diskmoor_sandbox::objects;
use k8s_openapi::api::core::v1::PersistentVolume;
use kube::Api;
use serde_json::json;

use crate::{
    cluster::{TestNamespace, ZONE, chart, manifests},
    program::Program,
};

/// The text in one of the disk's 4 KiB blocks, read from the cloud's side.
fn block(scene: &TestNamespace, disk: &str, index: u64) -> String {
    let mut block = [0; 4096];
    fs::File::open(scene.azure.disk_file(disk).unwrap()).unwrap().read_exact_at(&mut block, index * 4096).unwrap();
    String::from_utf8_lossy(&block).trim_end_matches(['\0', '\n']).to_owned()
}

#[tokio::test]
async fn a_stateful_sets_pod_is_drained_to_another_node_and_reads_what_it_wrote() {
    let scene = TestNamespace::alone("drain").await;
    scene.apply(manifests::example("statefulset.yaml"));
    let first = scene.running("journal-0").await.name();
    scene.logs("journal-0", &[&format!("started on {first}")]).await;
    let disk = scene.disk_of("data-journal-0").await;
    assert_eq!(scene.holders(&disk), [first]);
    // Not synced: unmounting has to do that.
    let sum = scene.shell("journal-0", "head -c 8388608 /dev/urandom > /data/noise; sha256sum /data/noise").unwrap();

    scene.run(&format!("drain {first} --ignore-daemonsets --force"));
    let second = scene.running("journal-0").await.name();
    assert_ne!(first, second);
    scene.logs("journal-0", &[&format!("started on {first}"), &format!("started on {second}")]).await;
    assert_eq!(scene.shell("journal-0", "sha256sum /data/noise").unwrap(), sum);
    assert_eq!(scene.holders(&disk), [second]);
}

#[tokio::test]
async fn a_disk_outlives_its_pod_and_is_deleted_with_its_claim() {
    let scene = TestNamespace::shared("deletion").await;
    scene.apply(format!("{}{}", manifests::claim("data", "diskmoor-premium"), manifests::pod("user", &["data"])));
    scene.running("user").await;
    let disk = scene.disk_of("data").await;
    let volume = scene.run("get persistentvolumeclaim data --output jsonpath={.spec.volumeName}");

    scene.run("delete pod user");
    scene.until("the detach", async || scene.holders(&disk).pop().map_or(Ok(()), Err)).await;
    assert!(scene.azure.disk_exists(&disk));

    scene.run("delete persistentvolumeclaim data");
    scene.deleted(&disk).await;
    let volumes = Api::<PersistentVolume>::all(scene.client.clone());
    scene.until("the volume to go", async || volumes.get_opt(&volume).await.unwrap().map_or(Ok(()), Err)).await;
}

#[tokio::test]
async fn an_xfs_volume_has_its_classs_mount_options_and_a_user_writes_to_it_by_its_fs_group() {
    let scene = TestNamespace::shared("xfs").await;
    let class = json!({
        "apiVersion": "storage.k8s.io/v1",
        "kind": "StorageClass",
        "metadata": {"name": "xfs"},
        "provisioner": AZURE_DRIVER,
        "parameters": {"csi.storage.k8s.io/fstype": "xfs"},
        "mountOptions": ["noatime"],
    });
    let mut pod = manifests::pod("user", &["data"]);
    pod["spec"]["securityContext"] = json!({"runAsUser": 1000, "runAsGroup": 1000, "fsGroup": 2000});
    scene.apply(format!("{class}{}{pod}", manifests::claim("data", "xfs")));
    scene.running("user").await;

    let mount = scene.shell("user", "grep /mnt/data /proc/mounts").unwrap();
    assert!(mount.contains(" xfs ") && mount.contains("noatime"), "{mount}");
    assert_eq!(scene.shell("user", "touch /mnt/data/file; stat -c %u:%g /mnt/data/file").unwrap(), "1000:2000");
}

#[tokio::test]
async fn a_raw_block_claim_gives_its_pod_the_disk_itself_and_lets_go_of_it_again() {
    let scene = TestNamespace::shared("raw-block").await;
    scene.apply(manifests::example("raw-block.yaml"));
    scene.logs("raw-block", &["written by raw-block"]).await;
    let disk = scene.disk_of("raw-block").await;
    assert_eq!(block(&scene, &disk, 0), "written by raw-block");
    let volume = scene.run("get persistentvolumeclaim raw-block --output jsonpath={.spec.volumeName}");
    let attached = scene.run("get volumeattachments --output jsonpath={..persistentVolumeName}");
    assert_eq!(attached.contains(&volume), !chart::is_installed_direct(), "{attached}");
    assert_eq!(scene.shell("raw-block", "blockdev --getsize64 /dev/data").unwrap(), (1 << 30).to_string());

    scene.run("delete pod/raw-block persistentvolumeclaim/raw-block");
    scene.deleted(&disk).await;
}

#[tokio::test]
async fn two_nodes_share_a_raw_block_claim_and_each_reads_the_others_block() {
    let scene = TestNamespace::shared("shared-block").await;
    scene.apply(manifests::example("shared-block.yaml"));
    scene.logs("shared-block-0", &["written by shared-block-1"]).await;
    scene.logs("shared-block-1", &["written by shared-block-0"]).await;

    let mut nodes = [scene.running("shared-block-0").await.name(), scene.running("shared-block-1").await.name()];
    nodes.sort_unstable();
    let disk = scene.disk_of("shared-block").await;
    assert_eq!(scene.holders(&disk), nodes);
    assert_eq!([0, 1].map(|index| block(&scene, &disk, index)), [0, 1].map(|n| format!("written by shared-block-{n}")));
}

/// The markers are put on the disks from the cloud's side. Had the pod written them, two swapped disks would pass.
#[tokio::test]
async fn sixteen_disks_on_one_node_each_show_their_own_marker() {
    let scene = TestNamespace::shared("sixteen").await;
    let names: Vec<_> = (0..16).map(|number| format!("marked-{number:02}")).collect();
    let (mut disks, mut manifest) = (Vec::new(), String::new());
    for name in &names {
        let disk = scene.azure.add_disk(DiskSpec::new(name).size_gib(1).zone(ZONE));
        let content = tempfile::tempdir().unwrap();
        fs::write(content.path().join("marker"), name).unwrap();
        Program::new("mkfs.ext4 -q -d").arg(content.path()).arg(scene.azure.disk_file(&disk).unwrap()).run().unwrap();
        manifest += &json!(objects::persistent_volume(name, AZURE_DRIVER, &disk)).to_string();
        manifest += &json!(objects::claim(scene.namespace, name, name)).to_string();
        disks.push(disk);
    }
    let claims: Vec<_> = names.iter().map(String::as_str).collect();
    scene.apply(format!("{manifest}{}", manifests::pod("reader", &claims)));

    let node = scene.running("reader").await.name();
    assert!(disks.iter().all(|disk| scene.holders(disk) == [node]));
    let expected: Vec<_> = names.iter().map(|name| format!("/mnt/{name}/marker:{name}")).collect();
    assert_eq!(scene.shell("reader", "grep . /mnt/*/marker").unwrap(), expected.join("\n"));
}
