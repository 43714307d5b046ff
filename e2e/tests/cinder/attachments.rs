//! Where Nova and Cinder disagree, where the cloud has more than the cluster wants, and where the controller dies.

use diskmoor_api::{Role::Primary, State::*, keys};
use diskmoor_emulator::openstack::{Fault, World};
use diskmoor_sandbox::objects;
use k8s_openapi::api::{core::v1::Event, storage::v1::VolumeAttachment};

use super::*;
use crate::rig::create;

fn record_of(disk: &Disk, node: &Node) -> String {
    format!("{}-{}-attachment", disk.handle, node.name)
}

#[tokio::test]
async fn a_volume_left_reserved_is_freed_if_the_server_is_a_node_and_is_explained_if_not() {
    let stack = Stack::start(&["--audit-interval=1s"]).await;
    let (a, b, disk) = (stack.node("a").await, stack.node("b").await, stack.volume("d").await);
    let va = stack.publish(&disk, &a).await;
    stack.cloud.inject(Fault::leave_reserved().once());
    stack.delete_va(&va).await;
    stack.va_gone(&va).await;
    assert_eq!((stack.status(&disk), stack.count(Op::DeleteAttachment)), ("available".into(), 1));

    // Those that no detach of ours has seen.
    for leave in [World::reserve, World::strand] {
        stack.record_gone(&record_of(&disk, &a)).await;
        leave(&stack.cloud, &a.vm.id, &disk.handle).unwrap();
        stack.eventually("the audit to free the volume", || stack.status(&disk) == "available").await;
    }

    let stranger = stack.server("outside");
    let record = stack.cloud.reserve(&stranger.id, &disk.handle).unwrap();
    let va = stack.va(&disk, &b).await;
    let message = stack.attach_error(&va, "is `reserved` for server").await.message.unwrap();
    assert!(message.contains(&stranger.id) && message.contains(&format!("attachment delete {record}")), "{message}");
    assert_eq!((stack.cloud.volume(&disk.handle).unwrap().records, stack.count(Op::Attach)), (vec![record], 1));
}

#[tokio::test]
async fn a_detach_waits_for_nova_too_and_the_deletion_waits_for_the_detach_even_across_a_crash() {
    let mut stack = Stack::start(&[]).await;
    let (node, class) = (stack.node("a").await, stack.class("c", json!({})).await);
    let claim = stack.claim("data", &class, json!({})).await;
    let (_, disk) = stack.bound(&claim).await;
    let va = stack.publish(&disk, &node).await;
    let lag = stack.cloud.inject(Fault::nova_lags());
    stack.delete_va(&va).await;
    stack.delete_claim(&claim).await;
    stack.eventually("Cinder to show the volume free", || stack.status(&disk) == "available").await;
    for crash in [false, true] {
        if crash {
            stack.restart().await;
        }
        stack.polled().await;
        let states = stack.states(&record_of(&disk, &node));
        assert!(states.contains(&Detaching) && !states.contains(&Detached), "{states:?}");
        assert_eq!(stack.count(Op::DeleteVolume), 0);
    }
    lag.release();
    stack.va_gone(&va).await;
    stack.eventually("the volume to be deleted", || stack.status(&disk) == "gone").await;
}

#[tokio::test]
async fn a_dangling_volume_is_taken_from_a_node_but_not_from_another_server_and_a_foreign_one_stays() {
    let stack = Stack::start(&["--audit-interval=1s"]).await;
    let (a, b, outside) = (stack.node("a").await, stack.node("b").await, stack.server("outside"));
    let (dangling, held, foreign) = (stack.volume("d").await, stack.volume("h").await, stack.disk("f", false));
    for (server, disk) in [(&a.vm, &dangling), (&outside, &held), (&a.vm, &foreign)] {
        stack.cloud.attach(&server.id, &disk.handle).unwrap();
    }
    stack.publish(&dangling, &b).await;
    stack.va(&held, &b).await;
    assert!(stack.blocked(&record_of(&held, &b), "HeldOutsideCluster").await.contains(&outside.id));
    stack.event_saying(&a.name, "ForeignDisk", &foreign.handle).await;
    assert!(stack.cloud.is_attached(&a.vm.id, &foreign.handle) && stack.count(Op::Detach) == 1);
    let of_b = kube::api::ListParams::default().fields(&format!("involvedObject.name={},reason=ForeignDisk", b.name));
    assert_eq!(stack.all::<Event>().list(&of_b).await.unwrap().items, [], "a root volume was taken for a data disk");
}

#[tokio::test]
async fn an_attach_and_a_detach_that_a_crash_interrupts_are_followed_and_not_sent_again() {
    let mut stack = Stack::start(&[]).await;
    let (node, disk) = (stack.node("a").await, stack.volume("d").await);
    let (record, held) = (record_of(&disk, &node), stack.cloud.inject(Fault::hold_operation().once()));
    let va = stack.va(&disk, &node).await;
    held.reached().await;
    stack.restart().await;
    stack.polled().await;
    let states = stack.states(&record);
    assert!(states.contains(&Attaching) && !states.contains(&Attached), "{states:?}");
    held.release();
    stack.published(&va).await;

    let held = stack.cloud.inject(Fault::hold_operation().once());
    stack.delete_va(&va).await;
    held.reached().await;
    stack.restart().await;
    stack.polled().await;
    assert!(!stack.states(&record).contains(&Detached));
    held.release();
    stack.va_gone(&va).await;
    assert_eq!((stack.count(Op::Attach), stack.count(Op::Detach), stack.status(&disk)), (1, 1, "available".into()));
}

#[tokio::test]
async fn an_in_tree_volume_is_served_in_both_modes_and_is_freed_from_a_server_that_was_deleted() {
    let mut stack = Stack::idle(&[]).await;
    stack.rig.driver = keys::CINDER_DRIVER.into();
    stack.restart().await;
    let (node, disk) = (stack.node("a").await, stack.disk("d", false));
    stack.pv(&disk, json!({"csi": null, "cinder": {"volumeID": disk.handle.to_uppercase(), "fsType": "xfs"}})).await;
    let va = stack.publish(&disk, &node).await;

    stack.cloud.delete_server(&node.vm.id).unwrap();
    stack.cloud.strand(&node.vm.id, &disk.handle).unwrap();
    stack.delete_va(&va).await;
    stack.va_gone(&va).await;
    assert_eq!(stack.status(&disk), "available");

    let in_tree =
        json!({"provisioner": "kubernetes.io/cinder", "parameters": {"availability": "east", "fsType": "xfs"}});
    let (pv, made) = stack.bound(&stack.claim("data", &stack.class("old", in_tree).await, json!({})).await).await;
    let fs_type = pv.spec.unwrap().csi.unwrap().fs_type.unwrap();
    assert_eq!([stack.cloud.volume(&made.handle).unwrap().zone, fs_type], ["east", "xfs"]);

    stack.set_direct(true).await;
    let (node, disk) = (stack.node("b").await, stack.disk("direct", false));
    stack.pv(&disk, json!({"csi": null, "cinder": {"volumeID": disk.handle.to_uppercase()}})).await;
    create(&stack.claims(), objects::claim(&stack.id, &disk.name, &disk.name)).await;
    stack.plugin_starts(&node, json!([])).await;
    create(&stack.pods(), objects::pod(&stack.id, "db", &[&disk.name], Some(&node.name))).await;
    stack.usable(&record_of(&disk, &node), Primary).await;
    let attachments = stack.all::<VolumeAttachment>().list(&Default::default()).await.unwrap();
    assert!(attachments.iter().all(|attachment| attachment.spec.node_name != node.name));
    assert_eq!(stack.cloud.holders(&disk.handle), [node.vm.id]);
}

#[tokio::test]
async fn a_volume_stays_with_a_server_that_was_deleted_without_its_host_until_its_detach_is_forced() {
    let stack = Stack::start(&["--audit-interval=1s"]).await;
    let (a, b) = (stack.node("a").await, stack.node("b").await);
    // Nova frees the first in Cinder, and fails to free the second.
    let disks = [stack.volume("freed").await, stack.volume("left").await];
    let vas = [stack.publish(&disks[0], &a).await, stack.publish(&disks[1], &a).await];
    stack.cloud.set_host_down(&a.vm.id, true).unwrap();
    stack.cloud.delete_server(&a.vm.id).unwrap();
    stack.cloud.strand(&a.vm.id, &disks[1].handle).unwrap();

    for (disk, va) in disks.iter().zip(&vas) {
        stack.delete_va(va).await;
        let next = stack.va(disk, &b).await;
        stack.detach_error(va, keys::FORCE_DETACH).await;
        stack.blocked(&record_of(disk, &b), "OtherPrimary").await;
        assert_eq!((stack.cloud.holders(&disk.handle), stack.count(Op::DeleteAttachment)), (vec![a.vm.id.clone()], 0));

        stack.annotate(&record_of(disk, &a), keys::FORCE_DETACH, "true").await;
        stack.published(&next).await;
    }
}

#[tokio::test]
async fn a_second_volume_that_a_very_late_request_makes_is_deleted() {
    let mut stack = Stack::start(&["--cloud-timeout=3s", "--audit-interval=1s"]).await;
    let (_node, class) = (stack.node("a").await, stack.class("c", json!({})).await);
    let late = stack.cloud.inject(Fault::hold_request().on(Op::CreateVolume).once());
    let claim = stack.claim("data", &class, json!({})).await;
    late.reached().await;
    stack.restart().await;
    let (_, disk) = stack.bound(&claim).await;
    late.release();
    assert_eq!(stack.count(Op::CreateVolume), 2);
    let made = || Vec::from_iter(stack.cloud.volumes().into_iter().filter(|it| !it.name.is_empty()).map(|it| it.id));
    stack.eventually("the second volume to go", || made() == [disk.handle.clone()]).await;
}

#[tokio::test]
async fn with_direct_attach_a_volume_follows_its_pod_to_another_server() {
    let stack = Stack::start(&[]).await;
    stack.set_direct(true).await;
    let (a, b, disk) = (stack.node("a").await, stack.node("b").await, stack.volume("data").await);
    stack.claim_for(&disk, json!({})).await;
    for (name, node) in [("first", &a), ("second", &b)] {
        stack.plugin_starts(node, json!([])).await;
        create(&stack.pods(), objects::pod(&stack.id, name, &[&disk.name], Some(&node.name))).await;
        let epoch = stack.usable(&record_of(&disk, node), Primary).await.epoch;
        stack.plugin_reports_disk(node, &disk, json!({"releasedEpoch": epoch})).await;
        stack.pods().delete(name, &kube::api::DeleteParams::default().grace_period(0)).await.unwrap();
    }
    stack.record_gone(&record_of(&disk, &a)).await;
}
