//! Beside another attacher, whose writes these tests make.

use diskmoor_api::{Role::*, keys};
use diskmoor_core::names;
use k8s_openapi::api::storage::v1::VolumeAttachment;
use kube::{ResourceExt, api::Patch};
use serde_json::json;
use tonic::Code::*;

use crate::rig::{Disk, Node, Rig, create, patch, service::*};

async fn take_on(rig: &Rig, disk: &Disk, node: &Node) -> String {
    let mut va = rig.va_object(disk, node);
    va.finalizers_mut().push(names::attacher_finalizer(&rig.driver));
    create(&rig.all(), va).await.name_any()
}

async fn until_tied(rig: &Rig, record: &str) {
    rig.until("the publication to be tied to its VolumeAttachment", async || {
        let notes = rig.records.get(record).await.unwrap().metadata.annotations.unwrap();
        (notes["diskmoor.io/published"] == "volumeattachment").then_some(()).ok_or(notes)
    })
    .await;
}

async fn drop_finalizer(rig: &Rig, va: &str) {
    patch(&rig.all::<VolumeAttachment>(), va, json!({"metadata": {"finalizers": null}})).await;
}

#[tokio::test]
async fn its_volume_attachments_claim_the_disk_and_start_nothing_without_a_call() {
    let (rig, service) = Rig::serving(&[]).await;
    let (node, disk, waiting) = (rig.node("a").await, rig.volume("d").await, rig.volume("waiting").await);
    take_on(&rig, &waiting, &node).await;
    let va = take_on(&rig, &disk, &node).await;
    service.publish(&disk, &node).await.unwrap();
    until_tied(&rig, &disk.on(&node)).await;
    assert_refused(service.unpublish(&disk, &node.name).await, FailedPrecondition, &va);
    assert_eq!(rig.azure.disks_on(&node).len(), 1);

    rig.delete_va(&va).await;
    service.unpublish(&disk, &node.name).await.unwrap();
    assert_eq!(rig.azure.disks_on(&node), []);
    drop_finalizer(&rig, &va).await;
    rig.record_gone(&disk.on(&node)).await;
    let mut writes = rig.writes();
    writes.retain(|write| write.contains(" volumeattachments") || write.contains("persistentvolume"));
    assert_eq!(writes, [""; 0]);
    assert_eq!(rig.states(&waiting.on(&node)), []);
}

#[tokio::test]
async fn a_publication_ends_with_its_volume_attachment_when_nobody_will_unpublish() {
    let (mut rig, service) = Rig::serving(&[]).await;
    let (node, forced, inherited) = (rig.node("a").await, rig.volume("forced").await, rig.volume("inherited").await);
    let first = take_on(&rig, &forced, &node).await;
    for disk in [&forced, &inherited] {
        service.publish(disk, &node).await.unwrap();
    }
    // As when the watch is behind the call.
    let second = take_on(&rig, &inherited, &node).await;
    for disk in [&forced, &inherited] {
        until_tied(&rig, &disk.on(&node)).await;
    }
    drop_finalizer(&rig, &first).await;
    rig.delete_va(&first).await;
    rig.record_gone(&forced.on(&node)).await;

    rig.restart(&[]).await;
    rig.va_attached(&second).await;
    rig.delete_va(&second).await;
    rig.va_gone(&second).await;
    assert_eq!(rig.azure.disks_on(&node), []);
}

#[tokio::test]
async fn what_it_has_attached_is_adopted_and_told_of_a_new_slot() {
    let (rig, _service) = Rig::serving(&["--audit-interval=1s"]).await;
    let (node, disk) = (rig.node("a").await, rig.volume("d").await);
    let va = take_on(&rig, &disk, &node).await;
    rig.azure.attach_at(&node, &disk, 3).unwrap();
    let attached = Patch::Merge(json!({"status": {"attached": true, "attachmentMetadata": {keys::LUN: "3"}}}));
    rig.all::<VolumeAttachment>().patch_status(&va, &Default::default(), &attached).await.unwrap();
    rig.usable(&disk.on(&node), Primary).await;
    assert_eq!((rig.va_attached(&va).await, rig.updates().len()), (3, 0));

    rig.azure.detach(&node, &disk).unwrap();
    rig.va_where(&va, |status| (status.attached && status.attachment_metadata?[keys::LUN] == "0").then_some(())).await;
    assert_eq!(rig.azure.holders(&disk)[0].lun, 0);
}

#[tokio::test]
async fn an_order_that_an_earlier_controller_left_open_does_not_hold_up_its_disk() {
    let (mut rig, service) = (Rig::start().await, Service::new());
    let (node, class) = (rig.node("a").await, rig.class("plain", json!({})).await);
    let (_, disk) = rig.bound(&rig.claim("data", &class, json!({})).await).await;
    rig.kill().await;
    let open = json!({"metadata": {"finalizers": [keys::VOLUME_FINALIZER, names::PROVISIONING_FINALIZER]}});
    patch(&rig.volumes, &disk.name, open).await;
    rig.restart(&[&service.flag()]).await;
    service.publish(&disk, &node).await.unwrap();
}
