//! Creating and deleting disks, through faults. What a request yields is tested in `provision::tests`.

use diskmoor_cloud::Secrets;
use diskmoor_emulator::{DiskSku, Injected};
use diskmoor_types::{Attributes, VolumeRequest};

use super::*;

pub(crate) fn attributes(pairs: &[(&str, &str)]) -> Attributes {
    pairs.iter().map(|&(key, value)| (key.into(), value.into())).collect()
}

pub(crate) fn volume_request(pv: &str, parameters: &[(&str, &str)]) -> VolumeRequest {
    let parameters = attributes(parameters);
    let (claim_namespace, claim_name) = ("db".into(), "data".into());
    VolumeRequest {
        pv: pv.into(),
        claim_namespace,
        claim_name,
        parameters,
        required_bytes: 8 << 30,
        ..VolumeRequest::default()
    }
}

pub(super) fn in_zone(number: u8, request: VolumeRequest) -> VolumeRequest {
    let place = [("topology.disk.csi.azure.com/zone".into(), format!("{}-{number}", emulator::LOCATION))];
    VolumeRequest { topology_requirement: vec![place.into()], ..request }
}

fn no_room() -> ArmError {
    ArmError::new(409, "ZonalAllocationFailed", "There is not enough capacity in this zone.")
}

impl AttachFixture {
    pub(super) fn handle(&self, request: &VolumeRequest) -> String {
        self.cloud.resolve_volume(request).unwrap().handle
    }

    pub(super) async fn create(&self, request: &VolumeRequest) -> Result<(), CloudError> {
        self.cloud.create_disk(request, &self.handle(request), Secrets::NONE, Primary).await.map(drop)
    }

    async fn destroy(&self, request: &VolumeRequest) -> Result<(), CloudError> {
        self.cloud.delete_disk(&DiskId::new(&self.handle(request)), Some(&request.pv), Secrets::NONE, Primary).await
    }

    pub(super) fn disturb_disk_write(&self, fault: Fault) -> Injected {
        self.inject(fault.on(CallKind::DiskWrite).once())
    }

    /// Starts a create and drops it once Azure has accepted it, as a crash would. The operation is held.
    async fn abandon_create(&self, request: &VolumeRequest) -> Injected {
        let held = self.disturb_disk_write(Fault::hold_operation());
        tokio::select! {
            outcome = self.create(request) => panic!("the create ended before its operation: {outcome:?}"),
            () = held.reached() => held,
        }
    }

    /// Runs `work`, which must keep reading the disk until `held` is released.
    pub(super) async fn outlasting<T: std::fmt::Debug>(&self, held: Injected, work: impl Future<Output = T>) -> T {
        let (reads, mut work) = (self.statuses(CallKind::Read).len(), std::pin::pin!(work));
        tokio::select! {
            outcome = &mut work => panic!("it did not wait: {outcome:?}"),
            () = until(|| self.statuses(CallKind::Read).len() >= reads + 3) => held.release(),
        }
        work.await
    }
}

#[tokio::test]
async fn a_disk_is_made_as_ordered_and_attaches_with_its_attributes_where_it_reaches() {
    let rig = AttachFixture::new().await;
    rig.add_disk(DiskSpec::new("neighbour").resource_group("Disks_(Prod)"));
    let vms = ["1", "2"].map(|zone| rig.add_vm(VmSpec::standalone(format!("zone-{zone}")).zone(zone)));
    let zonal =
        [("SKUNAME", "PremiumV2_LRS"), ("resourcegroup", "Disks_(Prod)"), ("diskName", "Db.${pv.metadata.name}")];
    let spread = [("skuName", "Premium_ZRS"), ("maxShares", "2")];
    for (lun, request, made, reached) in [
        (0, volume_request("a", &zonal), ("Db.a", DiskSku::PremiumV2Lrs, Some("2"), 1), [false, true]),
        (1, volume_request("b", &spread), ("b", DiskSku::PremiumZrs, None, 2), [true, true]),
    ] {
        let request = in_zone(2, request);
        rig.create(&request).await.unwrap();
        let volume_spec = rig.cloud.resolve_volume(&request).unwrap();
        let spec = rig.disk_spec(&volume_spec.handle).unwrap();
        assert_eq!(((&*spec.name, spec.sku, spec.zone.as_deref(), spec.max_shares), spec.size_gib), (made, 8));
        for (vm, reached) in vms.iter().zip(reached) {
            let mut update = rig.attaching(&volume_spec.handle, lun).await;
            update.attach[0].context = volume_spec.attributes.clone();
            assert_eq!(rig.cloud.update(&rig.read(vm).await, &update, Primary).await.is_ok(), reached);
        }
    }
}

#[tokio::test]
async fn a_write_whose_answer_is_lost_is_uncertain_and_is_not_sent_again() {
    for fault in [Fault::drop_after_effect(), Fault::error_after_effect()] {
        let (rig, request) = (AttachFixture::new().await, volume_request("pv", &[]));
        rig.disturb_disk_write(fault.clone());
        assert_eq!(kind(rig.create(&request).await), Some(ErrorKind::Uncertain));
        rig.create(&request).await.unwrap();
        rig.disturb_disk_write(fault);
        assert_eq!(kind(rig.destroy(&request).await), Some(ErrorKind::Uncertain));
        rig.destroy(&request).await.unwrap();
        assert_eq!(rig.writes(), ["PUT", "DELETE"]);
    }
}

#[tokio::test]
async fn a_create_after_a_crash_waits_for_the_running_one_and_makes_no_second_disk() {
    let (rig, request) = (AttachFixture::new().await, volume_request("pv", &[]));
    let held = rig.abandon_create(&request).await;
    rig.outlasting(held, rig.create(&request)).await.unwrap();
    assert_eq!(rig.writes(), ["PUT"]);
}

#[tokio::test]
async fn a_delete_during_creation_waits_for_it_and_leaves_no_disk() {
    let (rig, request) = (AttachFixture::new().await, volume_request("pv", &[]));
    let held = rig.abandon_create(&request).await;
    rig.outlasting(held, rig.destroy(&request)).await.unwrap();
    assert!(!rig.disk_exists(rig.handle(&request)));
}

#[tokio::test]
async fn a_disk_whose_creation_failed_is_written_again_before_it_counts() {
    let (rig, request) = (AttachFixture::new().await, volume_request("pv", &[]));
    rig.disturb_disk_write(Fault::fail_operation(ArmError::internal()));
    assert_eq!(kind(rig.create(&request).await), Some(ErrorKind::Uncertain));
    rig.disturb_disk_write(Fault::reject(ArmError::forbidden("write", "the disk")));
    assert_eq!(kind(rig.create(&request).await), Some(ErrorKind::Uncertain), "final, though a disk is left");
    rig.create(&request).await.unwrap();
    assert_eq!(rig.writes(), ["PUT"; 3]);
}

#[tokio::test]
async fn a_zone_without_room_is_final_once_no_disk_is_left_there_and_another_zone_then_works() {
    for fault in [Fault::reject(no_room()), Fault::fail_operation(no_room())] {
        let (rig, first) = (AttachFixture::new().await, in_zone(1, volume_request("pv", &[])));
        rig.disturb_disk_write(fault);
        let error = rig.create(&first).await.unwrap_err();
        assert_eq!((error.kind, error.code), (ErrorKind::Final, Code::ResourceExhausted), "{error}");
        assert!(!rig.disk_exists(rig.handle(&first)));
        rig.create(&in_zone(2, first)).await.unwrap();
    }
}

#[tokio::test]
async fn a_zone_without_room_is_uncertain_while_the_failed_disk_remains() {
    let (rig, request) = (AttachFixture::new().await, in_zone(1, volume_request("pv", &[])));
    rig.disturb_disk_write(Fault::fail_operation(no_room()));
    rig.disturb_disk_write(Fault::fail_operation(ArmError::internal()));
    assert_eq!(kind(rig.create(&request).await), Some(ErrorKind::Uncertain));
    assert!(rig.disk_exists(rig.handle(&request)));
}

#[tokio::test]
async fn a_quota_or_a_rate_limit_is_not_taken_for_a_full_zone() {
    let (rig, request) = (AttachFixture::new().await, volume_request("pv", &[]));
    rig.disturb_disk_write(Fault::reject(ArmError::new(
        409,
        "OperationNotAllowed",
        "This exceeds the approved quota.",
    )));
    let error = rig.create(&request).await.unwrap_err();
    assert_eq!((error.kind, error.code), (ErrorKind::Final, Code::FailedPrecondition), "{error}");

    let held = rig.disturb_disk_write(Fault::hold_result());
    let throttle_the_last_read = async {
        held.reached().await;
        rig.inject(Fault::reject(ArmError::throttled("LowCostGet3Min", 600)).on(CallKind::Read));
        held.release();
    };
    let error = tokio::join!(rig.create(&request), throttle_the_last_read).0.unwrap_err();
    assert_eq!((error.kind, error.code), (ErrorKind::Uncertain, Code::Unavailable), "{error}");

    let rig = AttachFixture::new().await;
    rig.disturb_disk_write(Fault::reject(ArmError::throttled("CreateUpdateDisks3Min", 600)));
    assert!(matches!(kind(rig.create(&request).await), Some(ErrorKind::Throttled { .. })));
}

#[tokio::test]
async fn a_disk_made_earlier_for_the_volume_in_another_zone_or_smaller_is_not_passed_off_as_this_one() {
    let (rig, first) = (AttachFixture::new().await, in_zone(1, volume_request("pv", &[])));
    rig.create(&first).await.unwrap();
    for (later, words) in [
        (in_zone(2, first.clone()), "is in zone 1, not in zone 2"),
        (VolumeRequest { required_bytes: 9 << 30, ..first.clone() }, "has 8 GiB, not 9"),
    ] {
        let error = rig.create(&later).await.unwrap_err();
        assert!(error.kind == ErrorKind::Uncertain && error.message.contains(words), "{error:?}");
    }
    assert_eq!(rig.writes(), ["PUT"]);
}

#[tokio::test]
async fn of_two_orders_with_one_disk_name_only_the_first_writes() {
    let rig = AttachFixture::new().await;
    let (first, second) = (volume_request("a", &[("diskName", "db")]), volume_request("b", &[("diskName", "DB")]));
    let outcomes = tokio::join!(rig.create(&first), rig.create(&second));
    outcomes.0.unwrap();
    assert!(outcomes.1.unwrap_err().message.contains("was made for volume a"));
    rig.destroy(&second).await.unwrap();
    assert_eq!(rig.writes(), ["PUT"]);
}

#[tokio::test]
async fn a_disk_that_appears_during_the_wait_for_the_budget_is_not_written_over() {
    let (rig, request) = (AttachFixture::new().await, volume_request("pv", &[]));
    rig.disturb_disk_write(Fault::reject(ArmError::throttled("CreateUpdateDisks3Min", 6)));
    rig.create(&request).await.unwrap_err();
    let take_the_name = async {
        until(|| rig.statuses(CallKind::Read).len() == 2).await;
        rig.add_disk(DiskSpec::new("pv"));
    };
    let error = tokio::join!(rig.create(&request), take_the_name).0.unwrap_err();
    assert!(error.message.contains("was not made for this volume"), "{error}");
    assert_eq!(rig.statuses(CallKind::DiskWrite), [429]);
}

#[tokio::test]
async fn a_missing_resource_group_fails_a_create_and_completes_a_delete_but_an_unseen_subscription_does_not() {
    let rig = AttachFixture::new().await;
    let in_missing_group = volume_request("pv", &[("resourceGroup", "nowhere")]);
    let error = rig.create(&in_missing_group).await.unwrap_err();
    assert!(error.kind == ErrorKind::Final && error.message.contains("resource group exists"), "{error:?}");
    rig.destroy(&in_missing_group).await.unwrap();
    let unseen = volume_request("pv", &[("resourceGroup", "g"), ("subscriptionID", "other")]);
    assert!(rig.destroy(&unseen).await.unwrap_err().message.contains("SubscriptionNotFound"));
}

#[tokio::test]
async fn no_delete_is_sent_for_a_held_disk_and_its_holders_are_named() {
    let (rig, request) = (AttachFixture::new().await, volume_request("pv", &[("maxShares", "2")]));
    rig.create(&request).await.unwrap();
    for vm in [rig.vm.clone(), rig.add_vm(VmSpec::uniform("pool", 7))] {
        rig.attach(&vm, rig.handle(&request)).unwrap();
    }
    let error = rig.destroy(&request).await.unwrap_err();
    assert!(error.kind == ErrorKind::Held && error.message.contains("VM node-a and VM pool_7"), "{error:?}");
    assert_eq!(rig.writes(), ["PUT"]);
}

#[tokio::test]
async fn a_disk_that_was_begun_in_any_allowed_zone_is_taken_there() {
    for has_failed in [false, true] {
        let (rig, first) = (AttachFixture::new().await, in_zone(2, volume_request("pv", &[])));
        if has_failed {
            rig.disturb_disk_write(Fault::fail_operation(ArmError::internal()));
        }
        assert_eq!(rig.create(&first).await.is_err(), has_failed);
        let topology_requirement =
            [3, 1, 2].iter().flat_map(|zone| in_zone(*zone, first.clone()).topology_requirement).collect();
        let later = VolumeRequest { topology_requirement, ..first.clone() };
        let made = rig.cloud.create_disk(&later, &rig.handle(&later), Secrets::NONE, Primary).await.unwrap();
        assert_eq!(made.accessible_topology, first.topology_requirement);
    }
}

#[tokio::test]
async fn a_class_may_set_the_tag_for_the_volumes_name_and_gains_no_other_volumes_disk_by_that() {
    let rig = AttachFixture::new().await;
    let tagged = volume_request("a", &[("diskName", "b"), ("tags", "kubernetes.io-created-for-pv-name=b")]);
    for _ in 0..2 {
        rig.create(&tagged).await.unwrap();
    }
    assert_refused(rig.create(&volume_request("b", &[])).await, Code::AlreadyExists, "was made for volume a");
    rig.destroy(&tagged).await.unwrap();
    assert_eq!(rig.writes(), ["PUT", "DELETE"]);
}

#[tokio::test]
async fn a_disk_that_upstream_began_under_a_cut_name_is_taken_by_its_own_claim_alone() {
    let (rig, cut) = (AttachFixture::new().await, "N".repeat(80));
    let begun = volume_request("a", &[("diskName", &cut)]);
    rig.create(&begun).await.unwrap();
    let mut handles = Vec::new();
    for pv in ["a", "b"] {
        let request = volume_request(pv, &[("diskName", &format!("{cut}-${{pv.metadata.name}}"))]);
        handles
            .push(rig.cloud.create_disk(&request, &rig.handle(&request), Secrets::NONE, Primary).await.unwrap().handle);
    }
    assert_eq!(Vec::from_iter(handles.iter().map(|handle| *handle == rig.handle(&begun))), [true, false]);
    assert_eq!(rig.writes(), ["PUT", "PUT"]);
}
