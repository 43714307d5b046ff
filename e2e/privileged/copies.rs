//! Volumes that grow, and volumes that are filled from a snapshot or from another volume.

use std::{fs::File, os::unix::fs::FileExt};

use diskmoor_api::keys::AZURE_DRIVER;
use diskmoor_emulator::DiskSpec;
use serde_json::{Value, json};

use crate::{
    cluster::{TestNamespace, manifests},
    snapshots::Snapshots,
};

/// The class has the namespace's name.
fn xfs_class(scene: &TestNamespace) -> Value {
    json!({
        "apiVersion": "storage.k8s.io/v1",
        "kind": "StorageClass",
        "metadata": {"name": scene.namespace},
        "provisioner": AZURE_DRIVER,
        "parameters": {"fsType": "xfs"},
        "allowVolumeExpansion": true,
    })
}

/// Starts the pod `first` on the claim `data`, of 1 GiB. Returns the checksum of the file that it has written.
async fn fill(scene: &TestNamespace) -> String {
    let (claim, pod) = (manifests::claim("data", scene.namespace), manifests::pod("first", &["data"]));
    scene.apply(format!("{}{claim}{pod}", xfs_class(scene)));
    scene.running("first").await;
    write(scene)
}

fn write(scene: &TestNamespace) -> String {
    scene.shell("first", "dd if=/dev/urandom of=/mnt/data/noise bs=1M count=4 conv=fsync").unwrap();
    checksum(scene, "first", "data")
}

fn checksum(scene: &TestNamespace, pod: &str, claim: &str) -> String {
    scene.shell(pod, &format!("sha256sum < /mnt/{claim}/noise")).unwrap()
}

/// The filesystem's size, rounded up.
fn gib(scene: &TestNamespace, pod: &str, claim: &str) -> u64 {
    let bytes = scene.shell(pod, &format!("echo $(($(stat -f -c '%b * %S' /mnt/{claim})))")).unwrap();
    bytes.parse::<u64>().unwrap().div_ceil(1 << 30)
}

#[tokio::test]
async fn a_mounted_xfs_volume_grows_with_its_data() {
    let scene = TestNamespace::shared("growth").await;
    let written = fill(&scene).await;
    assert_eq!(gib(&scene, "first", "data"), 1);

    scene.run(r#"patch persistentvolumeclaim data --patch {"spec":{"resources":{"requests":{"storage":"3Gi"}}}}"#);
    let status =
        |field: &str| scene.run(&format!("get persistentvolumeclaim data --output jsonpath={{.status.{field}}}"));
    let grown = async || {
        // Left alone, the kubelet looks at a running pod's claims about once a minute.
        scene.run(&format!("annotate pod first --overwrite seen={}", status("conditions[*].type").replace(' ', "-")));
        if status("capacity.storage") == "3Gi" { Ok(()) } else { Err(status("conditions")) }
    };
    scene.until("the claim to have 3Gi", grown).await;

    assert_eq!((gib(&scene, "first", "data"), checksum(&scene, "first", "data")), (3, written));
    assert_eq!([status("conditions"), status("allocatedResourceStatuses")], [""; 2]);
    let disk = scene.disk_of("data").await;
    assert_eq!(scene.azure.history().iter().filter(|moment| moment.disk == disk).count(), 1, "it was detached");
}

#[tokio::test]
async fn a_larger_restored_volume_and_a_clone_hold_the_data_of_their_time_beside_their_source() {
    let scene = TestNamespace::shared("copies").await;
    let early = fill(&scene).await;
    let snapshots = Snapshots::new(&scene.client, scene.namespace, AZURE_DRIVER);
    snapshots.class("copies", json!({})).await;
    snapshots.take("early", "copies", &scene.disk_of("data").await).await;
    let snapshot = scene.until("the snapshot", async || snapshots.ready("early").await).await;
    let late = write(&scene);

    let [mut restored, mut clone] = ["restored", "clone"].map(|name| manifests::claim(name, scene.namespace));
    restored["spec"]["dataSource"] = Snapshots::data_source("early");
    restored["spec"]["resources"]["requests"]["storage"] = json!("2Gi");
    clone["spec"]["dataSource"] = json!({"kind": "PersistentVolumeClaim", "name": "data"});
    // With the source in the same pod, one node mounts three filesystems of one UUID.
    let mut pod = manifests::pod("second", &["data", "restored", "clone"]);
    pod["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": scene.running("first").await.name()});
    scene.apply(format!("{restored}{clone}{pod}"));
    scene.running("second").await;

    let found = |claim| (checksum(&scene, "second", claim), gib(&scene, "second", claim));
    assert_eq!([found("restored"), found("clone")], [(early, 2), (late.clone(), 1)]);
    scene.shell("second", "rm /mnt/restored/noise /mnt/clone/noise; sync -f /mnt/clone").unwrap();
    assert_eq!(found("data"), (late, 1));

    snapshots.delete("early").await;
    scene.until("the snapshot to go", async || scene.azure.snapshot(&snapshot).map_or(Ok(()), Err)).await;
}

/// A disk that diskmoor created empty would be formatted, whatever it reads.
#[tokio::test]
async fn a_restored_volume_whose_filesystem_is_lost_is_not_formatted() {
    let scene = TestNamespace::shared("damaged").await;
    let open = |disk: &str| File::options().read(true).write(true).open(scene.azure.disk_file(disk).unwrap()).unwrap();
    let source = scene.azure.add_disk(DiskSpec::new("damaged").size_gib(1));
    open(&source).write_all_at(b"precious", 0).unwrap();
    let snapshots = Snapshots::new(&scene.client, scene.namespace, AZURE_DRIVER);
    let existing = json!({"source": {"snapshotHandle": scene.azure.add_snapshot("damaged", &source).unwrap()}});
    snapshots.bind("damaged", existing, json!({})).await;
    scene.until("the snapshot", async || snapshots.ready("damaged").await).await;

    let mut claim = manifests::claim("data", scene.namespace);
    claim["spec"]["dataSource"] = Snapshots::data_source("damaged");
    scene.apply(format!("{}{claim}{}", xfs_class(&scene), manifests::pod("user", &["data"])));
    let refused = async || match scene.run("events --for pod/user") {
        events if events.contains("is not blank, so it is not formatted") || events.contains("Started") => Ok(()),
        events => Err(events),
    };
    scene.until("the node's decision", refused).await;
    let mut head = [0; 8];
    open(&scene.disk_of("data").await).read_exact_at(&mut head, 0).unwrap();
    assert_eq!(&head, b"precious");
}
