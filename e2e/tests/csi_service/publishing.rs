//! Publishing for a caller that has no VolumeAttachment.

use std::time::Duration;

use diskmoor_api::Role::*;
use diskmoor_csi::v1::volume_capability::access_mode::Mode::*;
use diskmoor_emulator::{Fault, VmSpec};
use k8s_openapi::api::storage::v1::CSINode;
use serde_json::json;
use tonic::{
    Code::{
        Aborted, AlreadyExists, DeadlineExceeded, FailedPrecondition, InvalidArgument, NotFound, ResourceExhausted,
    },
    Request,
};

use crate::rig::{Disk, Rig, create, service::*};

#[tokio::test]
async fn a_publication_attaches_once_and_claims_the_disk_until_it_is_unpublished() {
    let (mut rig, service) = Rig::serving(&[]).await;
    let (node, disk) = (rig.node("a").await, rig.disk("d"));
    let lun = service.publish(&disk, &node).await.unwrap();
    assert_eq!(rig.azure.holders(&disk)[0].lun, lun);
    assert_refused(service.publish_as(&disk, &node, block(SingleNodeWriter)).await, AlreadyExists, "Unpublish it");
    assert!(!rig.controller.as_ref().unwrap().log().contains(SECRET));
    assert!(!json!(rig.records.get(&disk.on(&node)).await.unwrap()).to_string().contains(SECRET));

    rig.restart(&[&service.flag(), "--audit-interval=1s"]).await;
    rig.delete(&disk.on(&node)).await;
    assert!(rig.blocked(&disk.on(&node), "Claimed").await.contains("Have its caller unpublish it"));
    rig.audited().await;
    assert_eq!((service.publish(&disk, &node).await.unwrap(), rig.updates().len()), (lun, 1));

    for _ in 0..2 {
        service.unpublish(&disk, &node.name).await.unwrap();
        assert_eq!((rig.azure.holders(&disk).len(), rig.updates().len()), (0, 2));
        rig.record_gone(&disk.on(&node)).await;
    }
}

#[tokio::test]
async fn a_refused_publication_has_its_code_and_is_not_met_later() {
    let (rig, service) = Rig::serving(&[]).await;
    let small = rig.join(rig.azure.add_vm(VmSpec::standalone(rig.name("small")).custom_size("Tiny", 1))).await;
    let (other, disk, second) = (rig.node("b").await, rig.shared_disk("d", 2), rig.disk("second"));
    service.publish(&disk, &small).await.unwrap();

    assert_refused(service.publish(&disk, &other).await, FailedPrecondition, &small.name);
    assert_refused(service.publish(&second, &small).await, ResourceExhausted, "");
    let missing = Disk { name: rig.name("missing"), handle: disk.handle.replace(&disk.name, &rig.name("missing")) };
    assert_refused(service.publish(&missing, &other).await, NotFound, "missing");
    for (handle, node_id) in [("no-handle", &*other.name), (&second.handle, "nowhere"), (&second.handle, "No/Name")] {
        let request = publication(handle, node_id, files(SingleNodeWriter));
        assert_refused(service.client().controller_publish_volume(request).await, NotFound, "");
    }
    assert_refused(service.publish_as(&second, &other, Default::default()).await, InvalidArgument, "access_mode");
    service.unpublish(&missing, &other.name).await.unwrap();

    service.unpublish(&disk, &small.name).await.unwrap();
    let no_record = async || rig.records.list(&Default::default()).await.unwrap().items.pop().map_or(Ok(()), Err);
    rig.until("every record to go", no_record).await;
    assert_eq!(rig.azure.attachments(), []);
}

#[tokio::test]
async fn work_goes_on_when_its_caller_gives_up_and_a_timeout_says_what_it_waits_for() {
    let (rig, service) = Rig::serving(&[]).await;
    let (node, disk) = (rig.node("a").await, rig.disk("d"));
    let held = rig.azure.inject(Fault::hold_operation());
    let meanwhile = async {
        held.reached().await;
        assert_refused(service.unpublish(&disk, &node.name).await, Aborted, "Another call");
    };
    tokio::select! {
        result = service.publish(&disk, &node) => panic!("answered before the cloud did: {result:?}"),
        () = meanwhile => {}
    }
    // A slow machine may let the deadline itself pass, or not yet have noticed that the first caller is gone.
    let expected = format!("{} is Attaching. It waits for the cloud", disk.on(&node));
    let timed_out = async || {
        let mut request = Request::new(publication(&disk.handle, &node.name, files(SingleNodeWriter)));
        request.set_timeout(Duration::from_secs(1));
        let status = service.client().controller_publish_volume(request).await.unwrap_err();
        (status.code() == DeadlineExceeded && status.message().contains(&expected)).then_some(()).ok_or(status)
    };
    rig.until("a timeout that explains itself", timed_out).await;
    held.release();
    rig.usable(&disk.on(&node), Primary).await;
    service.publish(&disk, &node).await.unwrap();

    let held = rig.azure.inject(Fault::hold_operation());
    tokio::select! {
        result = service.unpublish(&disk, &node.name) => panic!("answered before the cloud did: {result:?}"),
        () = held.reached() => {}
    }
    held.release();
    rig.record_gone(&disk.on(&node)).await;
    assert_eq!((rig.azure.holders(&disk).len(), rig.updates().len()), (0, 2));
}

#[tokio::test]
async fn a_replica_is_promoted_without_a_vm_update_and_demoted_only_on_the_plugins_word() {
    let (rig, service) = Rig::serving(&[]).await;
    let (node, disk) = (rig.node("a").await, rig.shared_disk("d", 2));
    let record = rig.attach(&disk, &node, Replica).await;
    service.publish(&disk, &node).await.unwrap();
    rig.set_in_use(&node, &[&disk]).await;
    assert_refused(service.unpublish(&disk, &node.name).await, FailedPrecondition, "volumesInUse");
    rig.usable(&record, Primary).await;

    rig.unstage(&disk, &node).await;
    service.unpublish(&disk, &node.name).await.unwrap();
    assert_eq!(rig.records.get(&record).await.unwrap().status.unwrap().usable_as(), Some(Replica));
    assert_eq!(rig.updates().len(), 1);

    // The record is the operator's again.
    let unmarked = async || {
        let notes = rig.records.get(&record).await.unwrap().metadata.annotations.unwrap();
        if notes.contains_key("diskmoor.io/published") { Err(notes) } else { Ok(()) }
    };
    rig.until("the publication to be forgotten", unmarked).await;
    service.publish(&disk, &node).await.unwrap();
    service.unpublish(&disk, &node.name).await.unwrap();
    assert_eq!(rig.azure.holders(&disk), []);
}

#[tokio::test]
async fn several_nodes_get_a_disk_only_while_every_publication_is_for_a_shared_device() {
    let (rig, service) = Rig::serving(&[]).await;
    let (a, b, disk) = (rig.node("a").await, rig.node("b").await, rig.shared_disk("d", 2));
    rig.allow_primaries(&disk);
    for node in [&a, &b] {
        service.publish_as(&disk, node, block(MultiNodeMultiWriter)).await.unwrap();
    }
    service.unpublish(&disk, "").await.unwrap();
    assert_eq!(rig.azure.holders(&disk), []);

    service.publish(&disk, &a).await.unwrap();
    for capability in [files(MultiNodeMultiWriter), block(MultiNodeMultiWriter)] {
        assert_refused(service.publish_as(&disk, &b, capability).await, FailedPrecondition, "one writer");
    }
}

#[tokio::test]
async fn a_node_is_known_by_its_plugins_id_even_after_it_has_left() {
    let (mut rig, service) = Rig::serving(&[]).await;
    let (node, disk) = (rig.node("a").await, rig.disk("d"));
    let mut registration = diskmoor_sandbox::objects::csi_node(&rig.spec(&node));
    registration.spec.drivers[0].node_id = "Instance/7".into();
    rig.all::<CSINode>().delete(&node.name, &Default::default()).await.unwrap();
    create(&rig.all(), registration).await;
    rig.restart(&[&service.flag()]).await;

    let request = publication(&disk.handle, "Instance/7", files(SingleNodeWriter));
    service.client().controller_publish_volume(request).await.unwrap();
    assert!(rig.azure.is_attached(&node, &disk));
    rig.remove_node(&node).await;
    rig.restart(&[&service.flag()]).await;
    service.unpublish(&disk, "Instance/7").await.unwrap();
    assert_eq!(rig.azure.holders(&disk), []);
}
