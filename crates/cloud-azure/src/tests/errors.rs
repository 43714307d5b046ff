//! Azure's errors, as the controller sees them.

use Code::*;
use ErrorKind::*;
use diskmoor_types::FailedDisk;

use super::*;

/// The errors of an update that names `Data-1` and `Data-10`, with what each should be taken for.
fn catalogue(rig: &AttachFixture) -> Vec<(ArmError, ErrorKind, Code, FailedDisk)> {
    let (disk, ours, some, none) = (&rig.disk, || blaming(&rig.disk), || FailedDisk::Unnamed, || FailedDisk::None);
    let not_allowed = |message: &str| ArmError::new(409, "OperationNotAllowed", message);
    vec![
        (ArmError::conflict(), Retryable, Aborted, none()),
        (ArmError::precondition_failed(), Retryable, Aborted, none()),
        (ArmError::preempted(), Uncertain, Aborted, none()),
        (ArmError::force_detached(), Uncertain, Aborted, none()),
        (ArmError::being_detached(disk), Retryable, Aborted, ours()),
        (ArmError::being_detached("/disks/foreign"), Retryable, Aborted, some()),
        (ArmError::detach_unattached(disk), Retryable, Aborted, ours()),
        (ArmError::already_attached(disk, "data-10"), Held, FailedPrecondition, ours()),
        (ArmError::new(409, "ConflictingUserInput", "It is already owned by VM b."), Held, FailedPrecondition, some()),
        (ArmError::disk_in_use(disk), Retryable, Aborted, ours()),
        (ArmError::operation_in_progress(), Retryable, Aborted, none()),
        (ArmError::too_many_disks(4), Final, ResourceExhausted, some()),
        (ArmError::marked_for_deletion(), VmGone, NotFound, none()),
        (ArmError::inactive_instance("3"), VmGone, NotFound, none()),
        (ArmError::lun_taken(1), Retryable, Aborted, some()),
        (ArmError::wrong_zone(disk), Final, FailedPrecondition, ours()),
        (ArmError::ultra_not_enabled(), Final, FailedPrecondition, some()),
        (ArmError::caching_not_supported(disk), Final, InvalidArgument, ours()),
        (ArmError::wrong_network_spine(disk), Final, FailedPrecondition, ours()),
        (ArmError::shares_used_up(disk, 2), Final, ResourceExhausted, ours()),
        (ArmError::not_found(disk), Final, NotFound, ours()),
        (ArmError::group_not_found("elsewhere"), Final, NotFound, some()),
        (ArmError::disk_is_attached(disk, "b"), Retryable, FailedPrecondition, ours()),
        (not_allowed("Cannot resize disk Data-1 while it is attached."), Final, FailedPrecondition, ours()),
        (ArmError::new(409, "InvalidResizeForLargeDisks", "No."), Final, FailedPrecondition, some()),
        (ArmError::new(400, "InvalidResizeWithName", "No."), Final, InvalidArgument, some()),
        (ArmError::linked_forbidden(disk), Final, PermissionDenied, ours()),
        (ArmError::new(409, "ScopeLocked", "The scope is locked."), Final, PermissionDenied, none()),
        (ArmError::new(404, "SubscriptionNotFound", "No."), Final, FailedPrecondition, none()),
        (ArmError::new(400, "BrandNew", "No.").target("data-1"), Final, InvalidArgument, ours()),
        (not_allowed("Disks 'data-1' and 'data-10' do not get on."), Retryable, Aborted, some()),
        (ArmError::new(408, "RequestTimeout", "Slow."), Uncertain, Unavailable, none()),
        (ArmError::internal(), Uncertain, Unavailable, none()),
        (ArmError { status: 503, ..ArmError::wrong_zone(disk) }, Uncertain, FailedPrecondition, ours()),
    ]
}

async fn pair(rig: &AttachFixture) -> (Vm, Update) {
    let mut update = rig.attaching(&rig.disk, 0).await;
    update.attach.extend(rig.attaching(&rig.add_disk(DiskSpec::new("Data-10")), 1).await.attach);
    (rig.read(&rig.vm).await, update)
}

#[tokio::test]
async fn each_refusal_has_its_kind_code_and_culprit() {
    let rig = AttachFixture::new().await;
    let (vm, update) = pair(&rig).await;
    for (refusal, kind, code, failed_disk) in catalogue(&rig) {
        rig.inject(Fault::reject(refusal.clone()).once());
        let error = rig.cloud.update(&vm, &update, Primary).await.unwrap_err();
        assert!(error.message.contains(&refusal.code) && error.message.contains("VM node-a"), "{error}");
        assert_eq!((error.kind, error.code, error.failed_disk), (kind, code, failed_disk), "{refusal}");
    }
}

#[tokio::test]
async fn after_acceptance_each_is_uncertain_but_keeps_its_code_and_culprit() {
    let rig = AttachFixture::new().await;
    let (_, update) = pair(&rig).await;
    let known = |case: &(ArmError, _, Code, _)| case.2 != Unavailable && !["BrandNew"].contains(&&*case.0.code);
    for (refusal, _, code, failed_disk) in catalogue(&rig).into_iter().filter(known) {
        let code = if refusal.message.contains("do not get on") { Internal } else { code };
        rig.replace_vm(&rig.vm).unwrap();
        rig.inject(Fault::fail_operation(refusal.clone()).once());
        let error = rig.apply(update.clone()).await.unwrap_err();
        assert_eq!((error.kind, error.code, error.failed_disk), (Uncertain, code, failed_disk), "{refusal}");
    }
}

#[tokio::test]
async fn a_message_gives_the_cause_and_the_remedy_and_stays_the_same_between_attempts() {
    let rig = AttachFixture::new().await;
    rig.inject(Fault::reject(ArmError::too_many_disks(4)).once());
    assert_eq!(
        rig.attach_own().await.unwrap_err().message,
        "cannot update the disks of VM node-a (OperationNotAllowed: The maximum number of data disks allowed to be \
         attached to a VM of this size is 4): free a slot on this VM, or use another node or a larger size"
    );
    let mut messages = Vec::new();
    for second in ["01", "02"] {
        let text = format!("Broken at 2026-01-01T00:00:{second}Z. Tracking id: {}.", uuid::Uuid::new_v4());
        rig.inject(Fault::reject(ArmError::new(500, "InternalServerError", text)).once());
        messages.push(rig.attach_own().await.unwrap_err().message);
    }
    assert!(messages[0] == messages[1] && messages[0].contains("Broken"), "{messages:?}");
}

#[tokio::test]
async fn a_missing_permission_is_named_with_its_action_and_scope() {
    let rig = AttachFixture::new().await;
    rig.inject(Fault::reject(ArmError::forbidden("Microsoft.Compute/virtualMachines/write", &rig.vm.id)));
    let error = rig.attach_own().await.unwrap_err();
    assert_eq!((error.kind, error.code), (Final, PermissionDenied));
    for part in ["virtualMachines/write", &rig.vm.id, emulator::CLIENT_ID] {
        assert!(error.message.contains(part), "{error}");
    }
}

#[tokio::test]
async fn an_untrusted_server_is_sent_nothing_and_the_error_says_how_to_trust_it() {
    let mut test_cloud = TestCloud::new(Options::default()).await;
    let other = TestCloud::new(Options::default()).await;
    test_cloud.env.ssl_cert_file.clone_from(&other.env.ssl_cert_file);
    let rig = AttachFixture::on(test_cloud, json!({})).await;
    let error = rig.cloud.disk(&DiskId::new(&rig.disk), Primary).await.unwrap_err();
    assert!(error.kind == Retryable && error.message.contains("SSL_CERT_FILE"), "{error:?}");
    assert!(rig.journal().is_empty());
}

#[tokio::test]
async fn a_remedy_names_its_disk_whichever_way_azure_does() {
    let rig = AttachFixture::new().await;
    let unnamed = ArmError::new(409, "AttachDiskWhileBeingDetached", "A disk is being detached.");
    let by_id = ArmError { message: "It is /subscriptions/s/disks/Other.".into(), ..unnamed.clone() };
    for (refusal, name) in
        [(ArmError::being_detached("/disks/foreign"), "foreign"), (by_id, "Other"), (unnamed, "data-1")]
    {
        rig.inject(Fault::reject(refusal).once());
        let message = rig.attach_own().await.unwrap_err().message;
        assert!(message.contains(&format!("the detach of disk {name} has to end")), "{message}");
    }
}
