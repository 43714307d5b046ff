//! Where the cloud and the records disagree, in either direction.

use diskmoor_api::{Role::*, State::*, keys};
use diskmoor_emulator::{ArmError, Fault, Options, VmSpec};
use diskmoor_sandbox::Signal;

use crate::rig::Rig;

async fn audited_rig() -> Rig {
    Rig::with(Options::default(), &["--audit-interval=1s"]).await
}

#[tokio::test]
async fn a_disk_left_on_another_node_is_detached_through_a_record() {
    let rig = Rig::start().await;
    let (a, b, disk) = (rig.node("a").await, rig.node("b").await, rig.disk("d"));
    rig.azure.attach(&a, &disk).unwrap();
    rig.attach(&disk, &b, Primary).await;
    rig.went_through(&disk.on(&a), &[Detaching, Detached]).await;
    rig.event(&disk.on(&a), "DanglingAttachment").await;
    rig.record_gone(&disk.on(&a)).await;
    assert_eq!(rig.azure.holders(&disk).len(), 1);
}

#[tokio::test]
async fn a_holder_outside_the_cluster_is_named_and_never_touched() {
    let rig = Rig::start().await;
    let (node, disk) = (rig.node("a").await, rig.shared_disk("d", 2));
    let outsider = rig.azure.add_vm(VmSpec::standalone(rig.name("outsider")));
    rig.azure.attach(&outsider, &disk).unwrap();
    let record = rig.request(&disk, &node, Primary).await;
    assert!(rig.blocked(&record, "HeldOutsideCluster").await.contains(&outsider.id.to_lowercase()));

    // Nor can a record reach it by naming it as a node.
    let by_name =
        rig.request(&disk, &crate::rig::Node { name: rig.name("outsider"), vm: outsider.clone() }, Replica).await;
    rig.blocked(&by_name, "NodeNotFound").await;
    rig.delete(&by_name).await;
    rig.record_gone(&by_name).await;
    assert!(rig.updates().is_empty());

    rig.azure.detach(&outsider, &disk).unwrap();
    rig.usable(&record, Primary).await;
}

#[tokio::test]
async fn a_disk_detached_behind_our_back_is_noticed_and_attached_again() {
    let rig = audited_rig().await;
    let (node, disk) = (rig.node("a").await, rig.volume("d").await);
    let va = rig.publish(&disk, &node).await;
    let held = rig.azure.inject(Fault::hold_operation());
    rig.azure.detach(&node, &disk).unwrap();
    rig.azure.attach(&node, rig.disk("squatter")).unwrap();
    rig.event(&disk.on(&node), "Drift").await;
    rig.va_where(&va, |status| (!status.attached).then_some(())).await;
    held.release();
    assert_eq!(rig.va_attached(&va).await, 1);
    rig.went_through(&disk.on(&node), &[Attaching, Attached, Pending, Attaching, Attached]).await;
}

#[tokio::test]
async fn a_cloud_that_cannot_be_read_is_never_taken_for_drift() {
    let rig = audited_rig().await;
    let (node, disk) = (rig.node("a").await, rig.volume("d").await);
    let va = rig.publish(&disk, &node).await;
    let denial = rig.azure.inject(Fault::reject(ArmError::forbidden("read", "/")).on_every_arm_call());
    rig.audited().await;
    rig.went_through(&disk.on(&node), &[Attaching, Attached]).await;

    rig.delete_va(&va).await;
    rig.detach_error(&va, "AuthorizationFailed").await;
    assert_eq!(
        rig.records.get(&disk.on(&node)).await.unwrap().metadata.finalizers.unwrap(),
        [keys::ATTACHMENT_FINALIZER]
    );
    denial.release();
    rig.va_gone(&va).await;
}

#[tokio::test]
async fn a_new_vm_under_an_old_node_name_gets_the_disk_attached_anew() {
    let rig = Rig::start().await;
    let (old, disk) = (rig.node("a").await, rig.volume("d").await);
    let va = rig.publish(&disk, &old).await;
    // A controller that looks while there is no Node starts a failover.
    let controller = rig.controller.as_ref().unwrap();
    controller.signal(Signal::STOP).unwrap();
    rig.remove_node(&old).await;
    let new = rig.join(rig.azure.replace_vm(&old).unwrap()).await;
    controller.signal(Signal::CONT).unwrap();
    let is_new = |vm: &diskmoor_api::VmRef| vm.unique_id.as_ref() == Some(&new.vm.vm_id);
    rig.status_where(&disk.on(&new), |status| status.usable_as().is_some() && status.vm.as_ref().is_some_and(is_new))
        .await;
    rig.va_attached(&va).await;
    assert!(rig.azure.is_attached(&new, &disk));
}

#[tokio::test]
async fn an_attach_that_lands_after_its_detach_is_found_and_removed() {
    let rig = Rig::with(Options::default(), &["--audit-interval=1s", "--cloud-timeout=2s"]).await;
    let (a, b, disk) = (rig.node("a").await, rig.node("b").await, rig.volume("d").await);
    let late = rig.azure.inject(Fault::hold_request().once());
    let va = rig.va(&disk, &a).await;
    late.reached().await;
    rig.delete_va(&va).await;
    rig.va_gone(&va).await;
    rig.record_gone(&disk.on(&a)).await;

    late.release();
    rig.event(&disk.on(&a), "DanglingAttachment").await;
    rig.publish(&disk, &b).await;
    assert_eq!(rig.azure.disks_on(&a), []);
}

#[tokio::test]
async fn a_full_node_sheds_our_unwanted_disks_and_keeps_all_others() {
    let rig = Rig::start().await;
    let node = rig.join(rig.azure.add_vm(VmSpec::standalone(rig.name("a")).size("Standard_D2s_v5"))).await;
    let (foreign, mounted) = (rig.disk("foreign"), rig.volume("mounted").await);
    rig.set_in_use(&node, &[&mounted]).await;
    for disk in [&foreign, &mounted, &rig.volume("old1").await, &rig.volume("old2").await] {
        rig.azure.attach(&node, disk).unwrap();
    }
    let (fifth, sixth, seventh) = (rig.volume("fifth").await, rig.volume("sixth").await, rig.volume("seventh").await);
    rig.publish(&fifth, &node).await;
    rig.publish(&sixth, &node).await;
    rig.attach_error(&rig.va(&seventh, &node).await, "all 4 data-disk slots").await;
    assert!([&foreign, &mounted, &fifth, &sixth].iter().all(|disk| rig.azure.is_attached(&node, disk)));
    assert!(rig.updates().iter().all(|call| call.error_code.is_none()));
}

#[tokio::test]
async fn a_disk_that_is_not_ours_is_reported_and_left_alone() {
    let rig = audited_rig().await;
    let (node, foreign) = (rig.node("a").await, rig.disk("foreign"));
    rig.azure.attach(&node, &foreign).unwrap();
    assert!(rig.event(&node.name, "ForeignDisk").await.contains(&foreign.name));
    rig.audited().await;
    assert!(rig.updates().is_empty());
}
