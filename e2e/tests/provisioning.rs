//! From a claim to a disk and a PersistentVolume, with the real binder and scheduler.

use std::collections::BTreeSet;

use diskmoor_api::{AzDriverNode, Content, Role::Primary};
use diskmoor_emulator::{ArmError, CallKind, DiskSpec, Fault, Options};
use diskmoor_sandbox::objects::ZONE_KEY;
use k8s_openapi::api::{
    core::v1::{PersistentVolume, PersistentVolumeClaim},
    storage::v1::StorageClass,
};
use kube::{Api, ResourceExt, api::Patch};
use serde_json::{from_value, json};

use crate::rig::{Rig, create};

fn pv_name(claim: &PersistentVolumeClaim) -> String {
    format!("pvc-{}", claim.uid().unwrap())
}

fn zones(pv: &PersistentVolume) -> Vec<String> {
    let terms = pv.spec.clone().unwrap().node_affinity.unwrap().required.unwrap().node_selector_terms;
    let expressions = terms.into_iter().flat_map(|term| term.match_expressions.unwrap());
    expressions.filter(|it| it.key == ZONE_KEY).flat_map(|it| it.values.unwrap()).collect()
}

async fn with_class(flags: &[&str]) -> (Rig, String) {
    let rig = Rig::with(Options::default(), flags).await;
    rig.node("a").await;
    let class = rig.class("class", json!({})).await;
    (rig, class)
}

#[tokio::test]
async fn a_claim_gets_a_disk_and_the_volume_that_the_external_provisioner_would_write() {
    let rig = Rig::start().await;
    rig.node("a").await;
    let parameters = json!({"SKUNAME": "Premium_LRS", "csi.storage.k8s.io/fsType": "xfs"});
    let class = rig.class("class", json!({"parameters": parameters, "mountOptions": ["noatime"]})).await;
    let claim = rig.claim("data", &class, json!({})).await;
    let (pv, disk) = rig.bound(&claim).await;

    assert_eq!(rig.disks_made(), [disk.handle.to_lowercase()].into());
    assert_eq!((pv.name_any(), zones(&pv)), (pv_name(&claim), vec![String::new()]));
    assert_eq!(pv.annotations()["pv.kubernetes.io/provisioned-by"], rig.driver);
    assert!(pv.finalizers().contains(&"external-provisioner.volume.kubernetes.io/finalizer".into()));
    let spec = json!(pv.spec);
    assert_eq!(
        [&spec["capacity"]["storage"], &spec["csi"]["fsType"], &spec["mountOptions"][0]],
        ["2Gi", "xfs", "noatime"]
    );
    assert_eq!(spec["csi"]["volumeAttributes"]["SKUNAME"], "Premium_LRS");
    assert!(rig.event(&claim.name_any(), "Provisioning").await.contains(&disk.handle));
    assert!(rig.event(&claim.name_any(), "ProvisioningSucceeded").await.contains(&disk.name));
}

#[tokio::test]
async fn a_delayed_claim_gets_its_disk_in_the_pods_zone_and_loses_it_when_deleted() {
    let rig = Rig::start().await;
    let (_kubelet, node) = rig.live_node("a", Some(2)).await;
    let class = rig.class("class", json!({"volumeBindingMode": "WaitForFirstConsumer"})).await;
    let claim = rig.claim("data", &class, json!({})).await;
    rig.event(&claim.name_any(), "WaitForFirstConsumer").await;
    assert_eq!(rig.disk_writes().len(), 0);

    rig.schedule("db", &[&claim.name_any()]).await;
    rig.running("db").await;
    let (pv, disk) = rig.bound(&claim).await;
    assert_eq!(zones(&pv), ["westeurope-2"]);
    assert!(rig.azure.is_attached(&node, &disk));

    rig.pods().delete("db", &Default::default()).await.unwrap();
    rig.delete_claim(&claim).await;
    rig.gone(&rig.all::<PersistentVolume>(), &disk.name).await;
    assert!(!rig.azure.disk_exists(&disk));
    rig.no_volumes_left().await;
}

#[tokio::test]
async fn a_stateful_sets_claims_go_round_the_allowed_zones_and_a_zrs_disk_reaches_all() {
    let rig = Rig::start().await;
    let _nodes =
        [rig.live_node("a", Some(1)).await, rig.live_node("b", Some(2)).await, rig.live_node("c", Some(3)).await];
    let allowed = json!([{"matchLabelExpressions": [{"key": ZONE_KEY, "values": ["westeurope-1", "westeurope-3"]}]}]);
    let zonal = rig.class("zonal", json!({"allowedTopologies": allowed})).await;
    let zrs = rig.class("zrs", json!({"parameters": {"skuName": "Premium_ZRS"}})).await;
    let mut claims = Vec::new();
    for (name, class) in [("data-db-0", &zonal), ("data-db-1", &zonal), ("wal-db-0", &zonal), ("any", &zrs)] {
        claims.push(rig.claim(name, class, json!({})).await);
    }
    let mut found = Vec::new();
    for claim in &claims {
        found.push(zones(&rig.bound(claim).await.0).join(" "));
    }
    assert_eq!(BTreeSet::from([&*found[0], &*found[1]]), ["westeurope-1", "westeurope-3"].into());
    assert_eq!(found[2], found[0]);
    assert_eq!(found[3], "westeurope-1 westeurope-2 westeurope-3 westeurope-4 ");
}

#[tokio::test]
async fn a_zone_without_room_sends_the_pod_back_to_the_scheduler() {
    let rig = Rig::start().await;
    let (_kubelet, a) = rig.live_node("a", Some(1)).await;
    let class = rig.class("class", json!({"volumeBindingMode": "WaitForFirstConsumer"})).await;
    let full =
        rig.azure.inject(Fault::reject(ArmError::new(409, "ZonalAllocationFailed", "full")).on(CallKind::DiskWrite));
    let claim = rig.claim("data", &class, json!({})).await;
    rig.schedule("db", &[&claim.name_any()]).await;
    assert!(rig.event(&claim.name_any(), "ProvisioningFailed").await.contains("ZonalAllocationFailed"));

    let (_kubelet, b) = rig.live_node("b", Some(2)).await;
    let nodes = rig.all::<k8s_openapi::api::core::v1::Node>();
    crate::rig::patch(&nodes, &a.name, json!({"spec": {"unschedulable": true}})).await;
    rig.until("a request for the other zone", async || {
        let volume = rig.volumes.get_opt(&pv_name(&claim)).await.unwrap();
        json!(volume).to_string().contains("westeurope-2").then_some(()).ok_or(volume)
    })
    .await;
    full.release();
    assert_eq!(rig.running("db").await, b.name);
    assert_eq!(rig.disks_made().len(), 1);
}

#[tokio::test]
async fn what_is_not_supported_is_refused_by_name_and_holds_up_no_other_claim() {
    let (rig, good) = with_class(&[]).await;
    let cases = [
        (json!({"colour": "red"}), json!({}), "colour"),
        (json!({"csi.storage.k8s.io/provisioner-secret-name": "s"}), json!({}), "provisioner-secret-name"),
        (json!({"csi.storage.k8s.io/fstype": "ntfs"}), json!({}), "ntfs"),
        (json!({"csi.storage.k8s.io/fstype": "xfs", "fsType": "ext4"}), json!({}), "differ"),
        (json!({}), json!({"selector": {"matchLabels": {"a": "b"}}}), "spec.selector"),
        (json!({}), json!({"dataSource": {"kind": "PersistentVolumeClaim", "name": "x"}}), "data source"),
        (json!({}), json!({"accessModes": ["ReadWriteMany"]}), "volumeMode: Block"),
    ];
    let mut claims = Vec::new();
    for (index, (parameters, spec, _)) in cases.iter().enumerate() {
        let class = rig.class(&format!("c{index}"), json!({"parameters": parameters})).await;
        claims.push(rig.claim(&format!("bad{index}"), &class, spec.clone()).await);
    }
    for (claim, (.., named)) in claims.iter().zip(&cases) {
        rig.event_saying(&claim.name_any(), "ProvisioningFailed", named).await;
    }
    rig.bound(&rig.claim("good", &good, json!({})).await).await;
    assert_eq!(rig.disk_writes().len(), 1);

    rig.all::<StorageClass>().delete(&rig.name("c0"), &Default::default()).await.unwrap();
    rig.class("c0", json!({})).await;
    rig.bound(&claims[0]).await;
}

#[tokio::test]
async fn a_crash_during_creation_makes_no_second_disk() {
    let (mut rig, class) = with_class(&[]).await;
    for (index, hold) in [Fault::hold_request(), Fault::hold_operation(), Fault::hold_result()].into_iter().enumerate()
    {
        let held = rig.azure.inject(hold.on(CallKind::DiskWrite).once());
        let claim = rig.claim(&format!("data{index}"), &class, json!({})).await;
        held.reached().await;
        rig.restart(&[]).await;
        held.release();
        let (_, disk) = rig.bound(&claim).await;
        assert!(rig.azure.disk_exists(&disk));
        assert_eq!(rig.disks_made().len(), index + 1);
    }
}

#[tokio::test]
async fn a_claim_deleted_during_creation_leaves_no_disk() {
    let (rig, class) = with_class(&[]).await;
    let held = rig.azure.inject(Fault::hold_operation().on(CallKind::DiskWrite).once());
    let claim = rig.claim("data", &class, json!({})).await;
    held.reached().await;
    rig.delete_claim(&claim).await;
    held.release();
    rig.no_volumes_left().await;
    assert_eq!((rig.disks_made(), rig.disk_writes().len()), (BTreeSet::new(), 2));
}

/// The controller crashes during a create, the claim is deleted, and the create lands once the AzVolume is in `state`.
async fn create_lands_in_state(state: &str, flag: &str) -> (Rig, PersistentVolumeClaim) {
    let (mut rig, class) = with_class(&[]).await;
    let held = rig.azure.inject(Fault::hold_request().on(CallKind::DiskWrite).once());
    let claim = rig.claim("data", &class, json!({})).await;
    held.reached().await;
    rig.kill().await;
    rig.delete_claim(&claim).await;
    rig.restart(&[flag]).await;
    rig.volume_in_state(&pv_name(&claim), state).await;
    rig.kill().await;
    held.release();
    rig.eventually("the disk to appear", || rig.disks_made().len() == 1).await;
    (rig, claim)
}

#[tokio::test]
async fn a_create_that_lands_after_a_crash_and_the_claims_deletion_leaves_no_disk() {
    let (mut rig, claim) = create_lands_in_state("DeletionPending", "--cloud-timeout=12s").await;
    rig.restart(&[]).await;
    rig.volume_in_state(&pv_name(&claim), "Deleted").await;
    assert_eq!(rig.disks_made(), BTreeSet::new());
}

#[tokio::test]
async fn a_create_that_lands_long_after_the_cloud_timeout_leaves_no_disk() {
    let (mut rig, claim) = create_lands_in_state("Deleted", "--cloud-timeout=3s").await;
    rig.restart(&["--audit-interval=1s"]).await;
    rig.event(&pv_name(&claim), "LateDiskDeleted").await;
    rig.eventually("the disk to go", || rig.disks_made().is_empty()).await;
}

#[tokio::test]
async fn an_azvolume_that_is_deleted_after_a_late_create_takes_that_disk_with_it() {
    let (mut rig, claim) = create_lands_in_state("Deleted", "--cloud-timeout=3s").await;
    rig.volumes.delete(&pv_name(&claim), &Default::default()).await.unwrap();
    rig.restart(&["--audit-interval=1s", "--cloud-timeout=3s"]).await;
    rig.gone(&rig.volumes, &pv_name(&claim)).await;
    assert_eq!(rig.disks_made(), BTreeSet::new());
}

#[tokio::test]
async fn someone_elses_disk_of_the_same_name_is_neither_taken_nor_deleted() {
    let (rig, _) = with_class(&[]).await;
    let theirs = rig.azure.add_disk(DiskSpec::new("theirs"));
    let class = rig.class("named", json!({"parameters": {"diskName": "theirs"}})).await;
    let claim = rig.claim("data", &class, json!({})).await;
    rig.event_saying(&claim.name_any(), "ProvisioningFailed", "already exists").await;
    // As after an unanswered call, which makes the controller look for a disk to delete.
    let doubt = Patch::Merge(json!({"status": {"unsettledUntil": "2020-01-01T00:00:00Z"}}));
    rig.volumes.patch_status(&pv_name(&claim), &Default::default(), &doubt).await.unwrap();
    rig.delete_claim(&claim).await;
    rig.no_volumes_left().await;
    assert!(rig.azure.disk_exists(&theirs) && rig.disk_writes().is_empty());
}

#[tokio::test]
async fn a_new_disk_is_blank_until_its_node_reports_opening_it() {
    let rig = Rig::start().await;
    let (ours, other) = (rig.node("ours").await, rig.node("other").await);
    let reports = Api::<AzDriverNode>::namespaced(rig.client.clone(), &rig.id);
    let report = json!({"metadata": {"name": ours.name}, "spec": {"nodeName": ours.name}});
    create(&reports, from_value(report).unwrap()).await;
    let ready = Patch::Merge(json!({"status": {"readyForVolumeAllocation": true}}));
    reports.patch_status(&ours.name, &Default::default(), &ready).await.unwrap();
    let class = rig.class("class", json!({})).await;
    let (_, disk) = rig.bound(&rig.claim("data", &class, json!({})).await).await;
    let record = rig.attach(&disk, &ours, Primary).await;
    assert_eq!(rig.usable(&record, Primary).await.content, Some(Content::Blank));

    let uid = rig.records.get(&record).await.unwrap().uid();
    let opened = Patch::Merge(json!({"status": {"opened": [uid]}}));
    reports.patch_status(&ours.name, &Default::default(), &opened).await.unwrap();
    rig.status_where(&record, |status| status.content == Some(Content::Used)).await;
    rig.delete(&record).await;
    let moved = rig.attach(&disk, &other, Primary).await;
    assert_eq!(rig.usable(&moved, Primary).await.content, Some(Content::Used));

    // A node without our plugin would write without saying so.
    let (_, second) = rig.bound(&rig.claim("second", &class, json!({})).await).await;
    let record = rig.attach(&second, &other, Primary).await;
    assert_eq!(rig.usable(&record, Primary).await.content, None);

    rig.remove_node(&ours).await;
    rig.gone(&reports, &ours.name).await;
}

#[tokio::test]
async fn allowed_topologies_go_by_a_nodes_labels_also_beyond_its_plugins_keys() {
    let rig = Rig::start().await;
    let (label, zone) = ("topology.kubernetes.io/zone", format!("{}-2", diskmoor_emulator::LOCATION));
    let ((_a, a), _b) = (rig.live_node("a", Some(2)).await, rig.live_node("b", None).await);
    rig.edit_node(&a, json!({"metadata": {"labels": {label: zone}}})).await;
    let allowed = json!([{"matchLabelExpressions": [{"key": label, "values": [zone]}]}]);
    let class = rig.class("zone-2", json!({"allowedTopologies": allowed})).await;
    for ordinal in 0..2 {
        let (_, disk) = rig.bound(&rig.claim(&format!("data-{ordinal}"), &class, json!({})).await).await;
        assert_eq!(rig.azure.disk_spec(&disk).unwrap().zone.as_deref(), Some("2"));
    }
}
