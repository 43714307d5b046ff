//! Claims that are filled from a snapshot or from another claim.

use diskmoor_emulator::{CallKind, Fault};
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::rig::{Disk, Rig, snapshots::Snapshots};

/// A class named `class`, and a claim of 4 GiB.
async fn start() -> (Rig, PersistentVolumeClaim, Disk) {
    let rig = Rig::start().await;
    rig.node("a").await;
    let class = rig.class("class", json!({})).await;
    let source = rig.claim("source", &class, json!({"resources": {"requests": {"storage": "4Gi"}}})).await;
    let (_, disk) = rig.bound(&source).await;
    (rig, source, disk)
}

async fn copy(rig: &Rig, short: &str, source: &Value, size: &str) -> PersistentVolumeClaim {
    let spec = json!({"dataSource": source, "resources": {"requests": {"storage": size}}});
    rig.claim(short, &rig.name("class"), spec).await
}

fn origin(rig: &Rig, disk: &Disk) -> (String, u64) {
    let model = rig.azure.disk_spec(disk).unwrap();
    (model.source.unwrap().to_lowercase(), model.size_gib.into())
}

#[tokio::test]
async fn a_larger_restore_waits_for_its_snapshot_and_keeps_it_until_it_is_bound() {
    let (rig, _, disk) = start().await;
    let (api, name) = (rig.snapshots(), rig.name("nightly"));
    rig.hold_snapshots();
    api.class(&rig.id, json!({})).await;
    api.take(&name, &rig.id, &disk.handle).await;
    let source = Snapshots::data_source(&name);
    let (large, small) = (copy(&rig, "large", &source, "8Gi").await, copy(&rig, "small", &source, "2Gi").await);
    rig.event_saying(&large.name_any(), "ProvisioningFailed", "is not ready yet").await;

    let held = rig.azure.inject(Fault::hold_request().on(CallKind::DiskWrite).once());
    rig.finish_snapshots();
    let handle = rig.snapshot_ready(&name).await;
    rig.event_saying(&small.name_any(), "ProvisioningFailed", "is 4Gi in size").await;
    rig.delete_claim(&small).await;
    held.reached().await;
    api.delete(&name).await;
    rig.event_saying(&name, "DiskBusy", "being filled").await;
    held.release();

    let (_, restored) = rig.bound(&large).await;
    assert_eq!(origin(&rig, &restored), (handle.to_lowercase(), 8));
    assert_eq!(rig.volumes.get(&restored.name).await.unwrap().status.unwrap().content, None, "it may be formatted");
    rig.gone(&api.requests, &name).await;
    rig.gone(&api.contents, &name).await;
    assert!(rig.snapshots_made().is_empty());
}

#[tokio::test]
async fn a_larger_clone_keeps_its_source_across_a_crash_until_it_is_bound() {
    let (mut rig, claim, disk) = start().await;
    let source = json!({"kind": "PersistentVolumeClaim", "name": claim.name_any()});
    let block = rig.claim("block", &rig.name("class"), json!({"dataSource": source, "volumeMode": "Block"})).await;
    rig.event_saying(&block.name_any(), "ProvisioningFailed", "has volumeMode Filesystem").await;
    rig.delete_claim(&block).await;

    let held = rig.azure.inject(Fault::hold_operation().on(CallKind::DiskWrite).once());
    let clone = copy(&rig, "clone", &source, "6Gi").await;
    held.reached().await;
    rig.claims().delete(&claim.name_any(), &Default::default()).await.unwrap();
    rig.restart(&[]).await;
    rig.until("only our finalizer to keep the source", async || {
        let finalizers = rig.claims().get(&claim.name_any()).await.unwrap().metadata.finalizers.unwrap();
        if finalizers == ["provisioner.storage.kubernetes.io/cloning-protection"] { Ok(()) } else { Err(finalizers) }
    })
    .await;
    held.release();

    let (_, cloned) = rig.bound(&clone).await;
    assert_eq!(origin(&rig, &cloned), (disk.handle.to_lowercase(), 6));
    rig.gone(&rig.all::<PersistentVolume>(), &disk.name).await;
    assert_eq!(rig.disks_made(), [cloned.handle.to_lowercase()].into());
}

#[tokio::test]
async fn a_snapshot_that_is_bound_to_another_namespace_fills_no_claim() {
    let (rig, _, disk) = start().await;
    let (api, name) = (rig.snapshots(), rig.name("theirs"));
    let owner = json!({"namespace": "elsewhere", "name": name, "uid": "another"});
    api.bind(&name, json!({"source": {"volumeHandle": disk.handle}, "volumeSnapshotRef": owner}), json!({})).await;
    rig.snapshot_ready(&name).await;
    let claim = copy(&rig, "copy", &Snapshots::data_source(&name), "4Gi").await;
    rig.event_saying(&claim.name_any(), "ProvisioningFailed", "is not bound yet").await;
    assert_eq!(rig.disks_made().len(), 1);
}

#[tokio::test]
async fn a_disk_is_neither_grown_nor_deleted_until_its_snapshot_is_ready() {
    let (rig, claim, disk) = start().await;
    let expandable = json!({"allowVolumeExpansion": true});
    crate::rig::patch(&rig.all::<k8s_openapi::api::storage::v1::StorageClass>(), &rig.name("class"), expandable).await;
    let name = rig.name("s");
    rig.hold_snapshots();
    rig.snapshots().bind(&name, json!({"source": {"volumeHandle": disk.handle}}), json!({})).await;
    rig.eventually("the snapshot", || rig.snapshots_made().len() == 1).await;
    rig.ask_for(&claim.name_any(), "8Gi").await;
    rig.event_saying(&claim.name_any(), "Resizing", "has to become ready").await;
    rig.delete_claim(&claim).await;
    rig.until("the deletion to wait", async || {
        let pv = json!(rig.all::<PersistentVolume>().get(&disk.name).await.unwrap());
        if pv["status"]["phase"] == "Released" { Ok(()) } else { Err(pv) }
    })
    .await;
    // Any claim that is served after that shows that the controller has had its chance.
    rig.bound(&rig.claim("later", &rig.name("class"), json!({})).await).await;
    assert_eq!(rig.azure.disk_spec(&disk).unwrap().size_gib, 4);
    rig.finish_snapshots();
    rig.gone(&rig.all::<PersistentVolume>(), &disk.name).await;
}

#[tokio::test]
async fn a_deleted_snapshot_that_waits_for_a_claim_still_fills_it() {
    let (rig, _, disk) = start().await;
    let (api, name) = (rig.snapshots(), rig.name("s"));
    api.bind(&name, json!({"source": {"volumeHandle": disk.handle}}), json!({})).await;
    let handle = rig.snapshot_ready(&name).await;
    let finalizers = ["snapshot.storage.kubernetes.io/volumesnapshot-as-source-protection"];
    crate::rig::patch(&api.requests, &name, json!({"metadata": {"finalizers": finalizers}})).await;
    api.requests.delete(&name, &Default::default()).await.unwrap();
    let (_, restored) = rig.bound(&copy(&rig, "copy", &Snapshots::data_source(&name), "4Gi").await).await;
    assert_eq!(origin(&rig, &restored).0, handle.to_lowercase());
}

#[tokio::test]
async fn a_source_is_kept_until_the_cloud_has_copied_it_to_a_disk_that_is_already_in_use() {
    let (mut rig, claim, _) = start().await;
    rig.azure.configure(|options| options.hold_copies = true);
    let clone = copy(&rig, "clone", &json!({"kind": "PersistentVolumeClaim", "name": claim.name_any()}), "4Gi").await;
    let (_, disk) = rig.bound(&clone).await;
    rig.claims().delete(&claim.name_any(), &Default::default()).await.unwrap();
    rig.restart(&["--audit-interval=1s"]).await;
    rig.audited().await;
    assert!(rig.claims().get_opt(&claim.name_any()).await.unwrap().is_some() && rig.disks_made().len() == 2);

    rig.azure.set_completion(&disk, 100).unwrap();
    rig.restart(&[]).await;
    rig.eventually("the source's disk to go", || rig.disks_made() == [disk.handle.to_lowercase()].into()).await;
}
