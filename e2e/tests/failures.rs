//! Cloud operations that fail, hang, or succeed in secret.

use diskmoor_api::{Role::*, State::*};
use diskmoor_emulator::{ArmError, CallKind, Fault, MomentKind, Options, Post};
use serde_json::json;

use crate::rig::{Rig, patch};

#[tokio::test]
async fn the_backoff_holds_through_edits_and_a_restart() {
    let mut rig = Rig::start().await;
    let (node, disk) = (rig.node("a").await, rig.disk("d"));
    let refusal = rig.azure.inject(Fault::reject(ArmError::wrong_zone(&disk.handle)));
    let record = rig.request(&disk, &node, Primary).await;
    let failed = |count| {
        move |status: &diskmoor_api::AzVolumeAttachmentStatus| {
            status.retry.as_ref().is_some_and(|retry| retry.failures >= count)
        }
    };
    let retry = rig.status_where(&record, failed(3)).await.retry.unwrap();
    for edit in 0..5 {
        rig.annotate(&record, "example.com/poke", &edit.to_string()).await;
    }
    rig.restart(&[]).await;
    refusal.reached_times(retry.failures as usize + 1).await;
    assert!(jiff::Timestamp::now() >= retry.not_before.0);
    refusal.release();
    let status = rig.usable(&record, Primary).await;
    assert_eq!((status.retry, status.error), (None, None));
    assert_eq!(rig.states(&record)[..5], [Attaching, AttachmentFailed, Pending, Attaching, AttachmentFailed]);
}

#[tokio::test]
async fn a_disk_that_a_failed_update_left_in_the_model_is_driven_again_and_verified() {
    let rig = Rig::start().await;
    let (node, disk) = (rig.node("a").await, rig.disk("d"));
    let failure = rig.azure.inject(Fault::fail_operation(ArmError::internal()).once());
    rig.attach(&disk, &node, Primary).await;
    assert!(rig.azure.is_attached(&node, &disk));
    assert_eq!((failure.hits(), rig.updates().len()), (1, 2));
}

#[tokio::test]
async fn one_bad_disk_does_not_fail_its_batch() {
    let mut rig = Rig::idle(Options::default()).await;
    let node = rig.node("a").await;
    let disks: Vec<_> = (0..6).map(|index| rig.disk(&format!("d{index}"))).collect();
    rig.azure.inject(Fault::poisoned_disk(&disks[0]));
    rig.azure.inject(Fault::reject(ArmError::wrong_zone(&disks[1].handle)).attaching(&disks[1]));
    for disk in &disks {
        rig.request(disk, &node, Primary).await;
    }
    rig.restart(&[]).await;
    for disk in &disks[2..] {
        rig.usable(&disk.on(&node), Primary).await;
        assert!(rig.azure.is_attached(&node, disk));
    }
    for disk in &disks[..2] {
        rig.blocked(&disk.on(&node), "AttachFailed").await;
        assert!(!rig.states(&disk.on(&node)).contains(&Attached));
    }
}

#[tokio::test]
async fn the_record_outlives_an_attach_that_failed_and_took_effect() {
    let rig = Rig::start().await;
    let (node, disk) = (rig.node("a").await, rig.disk("d"));
    let failure = rig.azure.inject(Fault::hold_request().once());
    rig.azure.inject(Fault::error_after_effect().once());
    let record = rig.request(&disk, &node, Primary).await;
    failure.reached().await;
    let denial = rig.azure.inject(Fault::reject(ArmError::forbidden("read", "/")).on(CallKind::Read));
    failure.release();
    rig.blocked(&record, "AttachFailed").await;
    rig.delete(&record).await;
    rig.blocked(&record, "DetachFailed").await;
    assert!(rig.azure.is_attached(&node, &disk));

    rig.azure.inject(Fault::reject(ArmError::throttled("UpdateVMResource", 3)).once());
    denial.release();
    rig.blocked(&record, "Throttled").await;
    rig.record_gone(&record).await;
    assert_eq!(rig.azure.holders(&disk), []);
}

#[tokio::test]
async fn a_write_during_a_slow_update_neither_drops_a_disk_nor_revives_one() {
    let mut options = Options::default();
    options.switches.post = Post::Unsupported;
    let mut rig = Rig::with(options, &[]).await;
    let node = rig.node("a").await;
    let (leaving, first, second) = (rig.disk("leaving"), rig.disk("first"), rig.disk("second"));
    let record = rig.attach(&leaving, &node, Primary).await;
    rig.kill().await;
    let slow = rig.azure.inject(Fault::hold_operation().attaching(&first).once());
    rig.delete(&record).await;
    rig.request(&first, &node, Primary).await;
    rig.restart(&[]).await;
    slow.reached().await;
    // The successor knows of the running update only by reading the VM.
    rig.restart(&[]).await;
    rig.request(&second, &node, Primary).await;
    rig.blocked(&second.on(&node), "VmBusy").await;

    slow.release();
    rig.usable(&first.on(&node), Primary).await;
    rig.usable(&second.on(&node), Primary).await;
    rig.record_gone(&record).await;
    let count = |kind| rig.azure.history().iter().filter(|moment| moment.kind == kind).count();
    assert_eq!((count(MomentKind::Attached), count(MomentKind::Detached)), (3, 1));
    assert!(rig.azure.is_attached(&node, &first) && rig.azure.is_attached(&node, &second));
}

#[tokio::test]
async fn a_detach_that_has_waited_is_not_sent_once_its_record_has_gone() {
    let rig = Rig::start().await;
    let (node, kept, other) = (rig.node("a").await, rig.volume("kept").await, rig.disk("other"));
    let record = rig.attach(&kept, &node, Primary).await;
    let slow = rig.azure.inject(Fault::hold_operation().attaching(&other).once());
    rig.request(&other, &node, Primary).await;
    slow.reached().await;
    rig.delete(&record).await;
    rig.in_state(&record, Detaching).await;

    // As if another leader had finished the record, and a new pod had come to the node.
    let attachment = rig.va(&kept, &node).await;
    let old = rig.records.get(&record).await.unwrap().metadata.uid;
    patch(&rig.records, &record, json!({"metadata": {"finalizers": null}})).await;
    rig.until("a new record", async || {
        rig.records.get_opt(&record).await.unwrap().filter(|it| it.metadata.uid != old).ok_or(())
    })
    .await;
    slow.release();
    rig.va_attached(&attachment).await;
    assert!(rig.azure.history().iter().all(|moment| moment.kind != MomentKind::Detached));
}

#[tokio::test]
async fn a_detach_that_hangs_past_its_deadline_is_forced() {
    let rig = Rig::with(Options::default(), &["--cloud-timeout=3s"]).await;
    let (node, disk) = (rig.node("a").await, rig.disk("d"));
    let record = rig.attach(&disk, &node, Primary).await;
    rig.azure.inject(Fault::hang_detach());
    rig.delete(&record).await;
    let states = [Attaching, Attached, Detaching, DetachmentFailed, ForceDetachPending, Detaching, Detached];
    rig.went_through(&record, &states).await;
    assert_eq!(rig.azure.history().last().unwrap().kind, MomentKind::ForceDetached);
    rig.event(&record, "ForceDetach").await;
}

#[tokio::test]
async fn a_failing_detach_is_forced_after_three_tries_but_not_while_the_node_uses_the_disk() {
    let rig = Rig::start().await;
    let (node, free, claimed) = (rig.node("a").await, rig.disk("free"), rig.disk("claimed"));
    let other = rig.node("b").await;
    let records = [rig.attach(&free, &node, Primary).await, rig.attach(&claimed, &other, Primary).await];
    rig.azure.inject(Fault::reject(ArmError::internal()).detaches().forced(false));
    let held = rig.azure.inject(Fault::hold_request().detaching(&claimed).once());
    for record in &records {
        rig.delete(record).await;
    }
    held.reached().await;
    rig.set_in_use(&other, &[&claimed]).await;
    held.release();

    rig.record_gone(&records[0]).await;
    let tries: Vec<bool> = rig
        .updates()
        .iter()
        .filter(|call| call.detached == [free.handle.clone()])
        .map(|call| !call.forced.is_empty())
        .collect();
    assert_eq!(tries, [false, false, false, true]);
    let status =
        rig.status_where(&records[1], |status| status.retry.as_ref().is_some_and(|retry| retry.failures >= 4)).await;
    assert_eq!(status.usable_as(), None);
    assert!(!rig.states(&records[1]).contains(&ForceDetachPending));
    rig.set_in_use(&other, &[]).await;
    rig.record_gone(&records[1]).await;
}

#[tokio::test]
async fn an_attach_that_hangs_fails_at_its_deadline_and_is_adopted_when_it_ends() {
    let rig = Rig::with(Options::default(), &["--cloud-timeout=2s"]).await;
    let (node, disk) = (rig.node("a").await, rig.disk("d"));
    let held = rig.azure.inject(Fault::hold_operation());
    let record = rig.request(&disk, &node, Primary).await;
    assert_eq!(
        rig.status_where(&record, |status| status.error.is_some()).await.error.unwrap().code,
        "DEADLINE_EXCEEDED"
    );
    held.release();
    rig.usable(&record, Primary).await;
    assert_eq!(rig.updates().len(), 1);
}

#[tokio::test]
async fn a_result_that_cannot_be_stored_is_stored_later_and_holds_up_no_other_disk() {
    let rig = Rig::start().await;
    let (node, stuck, other) = (rig.node("a").await, rig.disk("stuck"), rig.disk("other"));
    let held = rig.azure.inject(Fault::hold_operation().once());
    let record = rig.request(&stuck, &node, Primary).await;
    held.reached().await;
    rig.refuse_updates(
        "disk.csi.azure.com",
        "azvolumeattachments/status",
        &format!("object.metadata.name == '{record}'"),
    )
    .await;
    rig.until("the policy to apply", async || {
        rig.set_status(&record, json!({"annotation": {"a": "b"}})).await.err().ok_or(())
    })
    .await;
    held.release();
    assert!(rig.event(&record, "WriteRefused").await.contains("refused by the test"));
    rig.attach(&other, &node, Primary).await;

    rig.allow_updates().await;
    patch(&rig.records, &record, json!({"metadata": {"labels": {"example.com/poke": "1"}}})).await;
    rig.usable(&record, Primary).await;
    assert_eq!(rig.updates().len(), 2);
}
