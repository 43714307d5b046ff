//! One diskmoor as the sidecars of another, which serves the CSI Controller service for the Azure emulator.

use std::fs;

use diskmoor_core::names;
use diskmoor_sandbox::ControllerProcess;
use k8s_openapi::api::core::v1::PersistentVolume;
use kube::api::PatchParams;
use serde_json::json;

use super::{claim_shows, grow};
use crate::{
    chart::Release,
    rig::{
        helm::{REPOSITORY, documents},
        plane,
        service::Service,
        snapshots::Snapshots,
    },
};

/// Installs it with no pods. Returns a kubeconfig that has its permissions, and no others.
pub(super) async fn as_in_the_example(release: &Release) -> std::path::PathBuf {
    let example = fs::read_to_string(format!("{REPOSITORY}/deploy/examples/csi-driver.yaml")).unwrap();
    let example = example
        .replace("kube-system", &release.rig.id)
        .replace("ame: diskmoor-csi", &format!("ame: {}", release.rig.name("diskmoor-csi")))
        .replace("csi-example-com", &names::sanitized_driver(&release.rig.driver))
        .replace("replicas: 2", "replicas: 0");
    for mut object in documents(&example) {
        if object["metadata"]["name"] == release.rig.name("diskmoor-csi-lease") {
            object["metadata"]["namespace"] = names::RECORDS_LEASE_NAMESPACE.into();
        }
        release.apply(&object, PatchParams::apply("test")).await;
    }
    release.kubeconfig("csi", None).await
}

#[tokio::test]
async fn with_the_examples_permissions_a_volume_goes_through_its_whole_life() {
    let (mut release, service) = (Release::new().await, Service::new());
    let (kubeconfig, rig) = (as_in_the_example(&release).await, &mut release.rig);
    let (binary, id, endpoint) = (env!("CARGO_BIN_EXE_diskmoor"), &rig.id, service.flag());
    let (namespace, shared) = (rig.name("inner"), plane::shared().controller_kubeconfig());
    let flags = [&*endpoint, "--driver-name", &rig.driver, "--namespace", &namespace, "--leader-election=false"];
    let _inner = ControllerProcess::start(binary, shared, rig.config.env(), &flags, rig.dir.join("inner.log")).unwrap();
    let address = endpoint.replace("--csi-endpoint", "--csi-address");
    let flags = ["--cloud=csi", &address, "--strict-topology", "--namespace", id, "--leader-election-namespace", id];
    let outer = ControllerProcess::start(binary, kubeconfig, [("", ""); 0], &flags, rig.dir.join("outer.log"));
    rig.controller = Some(outer.unwrap());

    let (rig, (_kubelet, node)) = (&*rig, rig.live_node("a", Some(2)).await);
    let class = json!({"volumeBindingMode": "WaitForFirstConsumer", "allowVolumeExpansion": true});
    let class = rig.class("class", class).await;
    let claim = rig.claim("data", &class, json!({})).await;
    rig.schedule("first", &[&rig.name("data")]).await;
    rig.running("first").await;
    let disk = rig.bound(&claim).await.1;
    let lun = rig.va_attached(&names::volume_attachment(&rig.driver, &disk.handle, &node.name)).await;
    assert_eq!(Vec::from_iter(rig.azure.holders(&disk).iter().map(|holder| holder.lun)), [lun]);

    grow(rig, &claim, "5Gi").await;
    claim_shows(rig, &claim, "/allocatedResourceStatuses/storage", "NodeResizePending").await;
    assert_eq!(rig.azure.disk_spec(&disk).unwrap().size_gib, 5);

    let (snapshots, name) = (Snapshots::new(&rig.client, &rig.id, &rig.driver), rig.name("snapshot"));
    snapshots.class(&name, json!({})).await;
    snapshots.take(&name, &name, &disk.handle).await;
    let snapshot = rig.until("the snapshot", async || snapshots.ready(&name).await).await;
    let spec = json!({"dataSource": Snapshots::data_source(&name), "resources": {"requests": {"storage": "5Gi"}}});
    let restored = rig.claim("restored", &class, spec).await;
    rig.schedule("second", &[&rig.name("restored")]).await;
    rig.running("second").await;
    let copy = rig.bound(&restored).await.1;
    assert!(rig.azure.disk_spec(&copy).unwrap().source.unwrap().eq_ignore_ascii_case(&snapshot));

    snapshots.delete(&name).await;
    rig.pods().delete_collection(&Default::default(), &Default::default()).await.unwrap();
    tokio::join!(rig.delete_claim(&claim), rig.delete_claim(&restored), rig.gone(&snapshots.contents, &name));
    for disk in [disk, copy] {
        rig.gone(&rig.all::<PersistentVolume>(), &disk.name).await;
    }
    assert!(rig.disks_made().is_empty() && rig.azure.snapshots().is_empty());
    let log = rig.controller.as_ref().unwrap().log();
    assert!(!log.contains("forbidden"), "{log}");
}
