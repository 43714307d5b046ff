use diskmoor_emulator::openstack::{ApiError, Fault, ServerStatus};
use diskmoor_types::Priority::Fence;
use diskmoor_types::ProvisioningState;

use super::*;

#[tokio::test]
async fn an_attach_ends_only_when_cinder_shows_it_and_rides_out_failed_reads() {
    let test_cloud = TestCloud::new().await;
    let (server, volume) = test_cloud.pair();
    let held = test_cloud.inject(Fault::hold_operation());
    let meanwhile = async {
        held.reached().await;
        test_cloud.inject(Fault::reject(ApiError::unavailable()).on(Op::ReadVolume).times(2));
        test_cloud.polled().await;
        held.release();
    };
    assert_eq!(outlasting(test_cloud.plug(&server, &volume), meanwhile).await, Ok(()));
    assert!(test_cloud.is_attached(&server, &volume));
}

#[tokio::test]
async fn a_lost_reply_is_settled_by_reading_and_a_lost_request_is_uncertain() {
    let test_cloud = TestCloud::new().await;
    let (server, volume) = test_cloud.pair();
    for fault in [Fault::drop_after_effect(), Fault::error_after_effect()] {
        test_cloud.inject(fault.times(2));
        assert_eq!((test_cloud.plug(&server, &volume).await, test_cloud.is_attached(&server, &volume)), (Ok(()), true));
        assert_eq!(
            (test_cloud.unplug(&server, &volume).await, test_cloud.is_attached(&server, &volume)),
            (Ok(()), false)
        );
    }
    assert_eq!((test_cloud.count(Op::Attach), test_cloud.count(Op::Detach)), (2, 2));
    test_cloud.inject(Fault::drop_request());
    assert_fails(test_cloud.plug(&server, &volume).await, ErrorKind::Uncertain, Code::Unavailable, "broke");
    test_cloud.attach(&server, &volume).unwrap();
    assert_fails(test_cloud.unplug(&server, &volume).await, ErrorKind::Uncertain, Code::Unavailable, "broke");
}

#[tokio::test]
async fn a_pending_operation_is_waited_out_and_one_that_lasts_is_named() {
    let mut test_cloud = TestCloud::new().await;
    let (server, volume) = test_cloud.pair();
    test_cloud.set_volume_status(&volume, "maintenance").unwrap();
    let remedy = "is `maintenance`; wait for that to end, or have the cloud's administrator";
    assert_fails(test_cloud.plug(&server, &volume).await, ErrorKind::Final, Code::FailedPrecondition, remedy);

    test_cloud.cloud.wait_timeout = Duration::from_secs(600);
    let meanwhile = async {
        test_cloud.polled().await;
        assert_eq!(test_cloud.count(Op::Attach), 0);
        test_cloud.set_volume_status(&volume, "available").unwrap();
    };
    assert_eq!(outlasting(test_cloud.plug(&server, &volume), meanwhile).await, Ok(()));
}

#[tokio::test]
async fn a_detach_ends_only_when_nova_too_has_let_go_and_shows_as_leaving_until_cinder_has() {
    let test_cloud = TestCloud::new().await;
    let (server, volume) = test_cloud.attached_pair();
    let (held, lag) = (test_cloud.inject(Fault::hold_operation()), test_cloud.inject(Fault::nova_lags()));
    let meanwhile = async {
        held.reached().await;
        let vm = test_cloud.vm(&server).await;
        assert_eq!((vm.provisioning_state, vm.data_disks[0].leaving), (ProvisioningState::Succeeded, true));
        held.release();
        while test_cloud.status(&volume) != "available" {
            test_cloud.polled().await;
        }
        test_cloud.polled().await;
        lag.release();
    };
    assert_eq!(outlasting(test_cloud.unplug(&server, &volume), meanwhile).await, Ok(()));
}

#[tokio::test]
async fn a_leftover_record_is_deleted_only_for_the_server_that_is_worked_on() {
    let test_cloud = TestCloud::new().await;
    let ((server, volume), (stranger, _)) = (test_cloud.attached_pair(), test_cloud.pair());
    test_cloud.inject(Fault::leave_reserved().once());
    let refusal = test_cloud.inject(Fault::reject(ApiError::forbidden()).on(Op::DeleteAttachment));
    let remedy = "openstack volume attachment delete";
    assert_fails(test_cloud.unplug(&server, &volume).await, ErrorKind::Uncertain, Code::PermissionDenied, remedy);
    assert!(test_cloud.vm(&server).await.data_disks[0].leaving, "the leftover is not shown");
    refusal.release();
    assert_eq!((test_cloud.unplug(&server, &volume).await, test_cloud.status(&volume)), (Ok(()), "available".into()));

    let record = test_cloud.reserve(&stranger, &volume).unwrap();
    let named = format!("`reserved` for server {stranger}");
    assert_fails(test_cloud.plug(&server, &volume).await, ErrorKind::Final, Code::FailedPrecondition, &named);
    assert_eq!(test_cloud.volume(&volume).unwrap().records, [record]);
    assert_eq!(test_cloud.plug(&stranger, &volume).await, Ok(()));

    // Nova lists this one, so it is no leftover.
    let deletions = test_cloud.count(Op::DeleteAttachment);
    assert_eq!(test_cloud.cloud.release(&DiskId::new(&volume), &VmId::new(&stranger), Primary).await, Ok(()));
    assert_eq!(test_cloud.count(Op::DeleteAttachment), deletions);
}

#[tokio::test]
async fn a_shelved_servers_reserved_volume_is_detached_but_one_that_is_being_attached_is_not() {
    let test_cloud = TestCloud::new().await;
    let (server, volume) = test_cloud.attached_pair();
    test_cloud.set_server_status(&server, ServerStatus::ShelvedOffloaded).unwrap();
    assert_eq!(test_cloud.status(&volume), "reserved");
    assert_eq!((test_cloud.unplug(&server, &volume).await, test_cloud.status(&volume)), (Ok(()), "available".into()));

    let ((server, volume), held) = (test_cloud.pair(), test_cloud.inject(Fault::hold_operation()));
    let meanwhile = async {
        held.reached().await;
        assert_fails(
            test_cloud.unplug(&server, &volume).await,
            ErrorKind::Final,
            Code::FailedPrecondition,
            "wait for that",
        );
        held.release();
    };
    assert_eq!(outlasting(test_cloud.plug(&server, &volume), meanwhile).await, Ok(()));
}

#[tokio::test]
async fn refusals_say_what_stands_in_the_way() {
    let test_cloud = TestCloud::with(Options { disks_per_server: 2, ..Options::default() }).await;
    let (server, volume) = test_cloud.attached_pair();
    let more = test_cloud.add_volume(VolumeSpec::new("more"));
    assert_fails(test_cloud.plug(&server, &more).await, ErrorKind::Final, Code::ResourceExhausted, "no room");
    test_cloud.set_host_down(&server, true).unwrap();
    assert_fails(
        test_cloud.unplug(&server, &volume).await,
        ErrorKind::Retryable,
        Code::Aborted,
        "cannot force a detach",
    );
    assert!(test_cloud.is_attached(&server, &volume));
}

#[tokio::test]
async fn a_server_is_off_only_once_it_has_lost_its_memory() {
    use ServerStatus::*;
    let test_cloud = TestCloud::new().await;
    let (server, _) = test_cloud.pair();
    let id = VmId::new(&server);
    let is_off = async || test_cloud.cloud.power(&id, Fence).await.unwrap().unwrap().off;
    for (status, off) in [(Paused, false), (Error, false), (Shutoff, true), (ShelvedOffloaded, true), (Active, false)] {
        test_cloud.set_server_status(&server, status).unwrap();
        assert_eq!(is_off().await, off, "{status:?}");
    }
    let held = test_cloud.inject(Fault::hold_operation().on(Op::Stop));
    let meanwhile = async {
        held.reached().await;
        assert_eq!(
            (is_off().await, test_cloud.vm(&server).await.provisioning_state),
            (false, ProvisioningState::Updating)
        );
        held.release();
    };
    assert_eq!(outlasting(test_cloud.cloud.power_off(&id, None, Fence), meanwhile).await, Ok(()));
    assert!(is_off().await);
}

#[tokio::test]
async fn a_survey_reads_pages_and_not_servers() {
    let test_cloud = TestCloud::with(Options { page_size: 8, ..Options::default() }).await;
    let pairs: Vec<_> = (0..20).map(|_| test_cloud.attached_pair()).collect();
    for (server, _) in &pairs {
        test_cloud.reserve(server, &test_cloud.add_volume(VolumeSpec::new("left"))).unwrap();
    }
    let list_vms = test_cloud.cloud.list_vms(&Vec::from_iter(pairs.iter().map(|(server, _)| VmId::new(server)))).await;
    for ((_, volume), (_, vm)) in pairs.iter().zip(list_vms) {
        let vm = vm.unwrap().unwrap();
        assert_eq!((vm.data_disks.len(), vm.data_disk(&DiskId::new(volume)).map(|it| it.leaving)), (2, Some(false)));
    }
    // Of Cinder: five pages of records, the empty one after them, and the volumes that are detaching.
    assert_eq!((test_cloud.count(Op::ReadServer), test_cloud.count(Op::ReadVolume)), (3, 7));
}
