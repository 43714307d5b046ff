//! Nothing takes a disk from a node that requires it, but for the named exceptions.

use diskmoor_api::{Role::*, State::*, keys};
use diskmoor_emulator::{ArmError, Fault, Options, VmSpec};
use diskmoor_sandbox::objects;
use k8s_openapi::api::core::v1::{Namespace, Pod, ServiceAccount};
use kube::Api;
use serde_json::json;

use crate::rig::{Rig, create};

#[tokio::test]
async fn no_request_detaches_a_disk_that_a_volume_attachment_requires() {
    let rig = Rig::with(Options::default(), &["--audit-interval=1s"]).await;
    let node = rig.node("a").await;
    let disks = [rig.volume("deleted").await, rig.volume("annotated").await, rig.volume("demoted").await];
    let mut vas = Vec::new();
    for disk in &disks {
        vas.push(rig.publish(disk, &node).await);
    }
    rig.azure.drain_journal();
    rig.delete(&disks[0].on(&node)).await;
    rig.annotate(&disks[1].on(&node), keys::DETACH_REQUEST, "me").await;
    rig.set_role(&disks[2].on(&node), Replica).await;
    for (disk, va) in disks.iter().zip(&vas) {
        assert!(rig.blocked(&disk.on(&node), "Claimed").await.contains(va));
    }
    rig.all::<Namespace>().delete(&rig.id, &Default::default()).await.unwrap();
    rig.until("the namespace's objects to be deleted", async || {
        rig.records.get(&disks[2].on(&node)).await.unwrap().metadata.deletion_timestamp.ok_or(())
    })
    .await;
    rig.audited().await;
    assert!(rig.updates().is_empty());

    let newcomer = rig.va(&rig.volume("new").await, &node).await;
    rig.attach_error(&newcomer, "being terminated").await;
    for (disk, va) in disks.iter().zip(&vas) {
        rig.usable(&disk.on(&node), Primary).await;
        rig.va_attached(va).await;
        rig.delete_va(va).await;
        rig.va_gone(va).await;
        assert_eq!(rig.azure.holders(disk), []);
    }
    // Once the old namespace has gone, the controller makes a new one.
    rig.va_attached(&newcomer).await;
}

#[tokio::test]
async fn a_mounted_disk_stays_on_a_ready_node_and_leaves_one_that_is_not_ready() {
    let rig = Rig::with(Options::default(), &["--audit-interval=1s", "--cloud-timeout=1s"]).await;
    let (node, disk) = (rig.node("a").await, rig.volume("d").await);
    rig.set_in_use(&node, &[&disk]).await;
    let va = rig.publish(&disk, &node).await;
    rig.delete_va(&va).await;
    rig.detach_error(&va, "volumesInUse").await;
    rig.audited().await;
    rig.usable(&disk.on(&node), Primary).await;

    rig.set_not_ready(&node).await;
    rig.va_gone(&va).await;
    assert_eq!(rig.azure.holders(&disk), []);
    rig.event(&disk.on(&node), "ClaimOverridden").await;
    assert!(rig.updates().iter().all(|call| call.forced.is_empty()));
}

#[tokio::test]
async fn an_operators_annotation_overrides_a_nodes_use() {
    let rig = Rig::start().await;
    let (a, b, disk) = (rig.node("a").await, rig.node("b").await, rig.volume("d").await);
    rig.set_in_use(&a, &[&disk]).await;
    let va = rig.publish(&disk, &a).await;
    let next = rig.request(&disk, &b, Primary).await;
    rig.blocked(&next, "OtherPrimary").await;

    rig.annotate(&disk.on(&a), keys::FORCE_DETACH, "true").await;
    rig.usable(&next, Primary).await;
    assert!(!rig.azure.is_attached(&a, &disk));
    rig.attach_error(&va, &b.name).await;
    assert!(!rig.va_where(&va, Some).await.attached);
}

#[tokio::test]
async fn a_detach_needs_neither_the_node_nor_the_csi_node() {
    let rig = Rig::start().await;
    // No look-up by name would find this one.
    let node = rig.join(rig.azure.add_vm(VmSpec::standalone(rig.name("a")).resource_group("elsewhere"))).await;
    let disk = rig.volume("d").await;
    rig.set_in_use(&node, &[&disk]).await;
    let va = rig.publish(&disk, &node).await;
    rig.remove_node(&node).await;
    rig.delete_va(&va).await;
    rig.va_gone(&va).await;
    assert_eq!(rig.azure.holders(&disk), []);
}

#[tokio::test]
async fn a_detach_from_a_vm_that_is_being_removed_ends_when_the_cloud_frees_the_disk() {
    let rig = Rig::start().await;
    let a = rig.join(rig.azure.add_vm(VmSpec::uniform(rig.name("pool"), 3))).await;
    let (b, disk) = (rig.node("b").await, rig.volume("d").await);
    let va = rig.publish(&disk, &a).await;
    let refusal = rig.azure.inject(Fault::reject(ArmError::inactive_instance("3")).vm(&a));
    rig.delete_va(&va).await;
    let next = rig.va(&disk, &b).await;
    refusal.reached().await;
    rig.azure.delete_vm_keeping_disks(&a).unwrap();
    rig.detach_error(&va, "yet to release").await;
    assert!(!rig.va_where(&next, Some).await.attached);

    rig.azure.release_disks(&a);
    rig.va_gone(&va).await;
    rig.va_attached(&next).await;
    assert!(!rig.states(&disk.on(&a)).contains(&ForceDetachPending));
}

#[tokio::test]
async fn a_pod_that_returns_to_its_node_before_the_detach_gets_the_disk_without_one() {
    let mut rig = Rig::start().await;
    let (node, disk) = (rig.node("a").await, rig.disk("d"));
    rig.pv(&disk, json!({"claimRef": {"namespace": rig.id, "name": "data"}})).await;
    let va = rig.publish(&disk, &node).await;
    rig.kill().await;
    rig.delete_va(&va).await;
    rig.set_in_use(&node, &[&disk]).await;
    let accounts = Api::<ServiceAccount>::namespaced(rig.client.clone(), &rig.id);
    rig.until("the service account", async || accounts.get("default").await).await;
    let pod = objects::pod(&rig.id, "db", &["data"], Some(&node.name));
    create::<Pod>(&Api::namespaced(rig.client.clone(), &rig.id), pod).await;

    rig.restart(&[]).await;
    rig.va_gone(&va).await;
    rig.publish(&disk, &node).await;
    rig.went_through(&disk.on(&node), &[Attaching, Attached]).await;
    assert_eq!(rig.updates().len(), 1);
}
