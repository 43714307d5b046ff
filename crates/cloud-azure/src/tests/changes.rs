//! Growing and modifying disks, through refusals and faults.

use diskmoor_cloud::Secrets;
use diskmoor_emulator::DiskSku;
use diskmoor_types::{Resize, VolumeRequest};

use super::{
    provisioning::{attributes, volume_request},
    *,
};

impl AttachFixture {
    /// Grows the disk, and gives its size. Both sizes are in GiB.
    pub(super) async fn grow(&self, disk: &str, gib: i64) -> Result<i64, CloudError> {
        let resize = Resize { required_bytes: gib << 30, limit_bytes: None, capability: None };
        Ok(self.cloud.resize_disk(&DiskId::new(disk), &resize, Secrets::NONE, Primary).await?.bytes >> 30)
    }

    async fn modify(&self, disk: &str, parameters: &[(&str, &str)]) -> Result<(), CloudError> {
        self.cloud.modify_disk(&DiskId::new(disk), &attributes(parameters), Secrets::NONE, Primary).await.map(drop)
    }
}

#[tokio::test]
async fn what_azure_does_only_to_a_detached_disk_says_so_and_works_after_the_detach() {
    let rig = AttachFixture::new().await;
    let shared = rig.add_disk(DiskSpec::new("shared").max_shares(2));
    for disk in [&rig.disk, &shared] {
        rig.attach(&rig.vm, disk).unwrap();
    }
    assert_eq!(rig.grow(&rig.disk, 64).await, Ok(64));
    let changes = async || {
        let kind = rig.modify(&rig.disk, &[("skuName", "StandardSSD_LRS")]).await;
        [kind, rig.grow(&shared, 64).await.map(drop), rig.grow(&rig.disk, 5000).await.map(drop)]
    };
    for outcome in changes().await {
        assert_refused(outcome, Code::FailedPrecondition, "has to be detached");
    }
    for disk in [&rig.disk, &shared] {
        rig.detach(&rig.vm, disk).unwrap();
    }
    assert_eq!(changes().await, [Ok(()), Ok(()), Ok(())]);
    let spec = rig.disk_spec(&rig.disk).unwrap();
    assert_eq!((spec.sku, spec.size_gib), (DiskSku::StandardSsdLrs, 5000));
}

#[tokio::test]
async fn no_other_refusal_has_a_workload_stopped() {
    let rig = AttachFixture::new().await;
    let disabled = || ArmError::new(409, "ReadOnlyDisabledSubscription", "The subscription is disabled.");
    let export = ArmError::new(409, "ChangeDiskSizeWhileActiveSasNotAllowed", "Cannot resize with an active SAS.");
    for (on, error, code) in [
        (CallKind::Read, disabled(), Code::PermissionDenied),
        (CallKind::DiskWrite, disabled(), Code::PermissionDenied),
        (CallKind::DiskWrite, export, Code::Aborted),
    ] {
        rig.inject(Fault::reject(error).on(on).once());
        assert_refused(rig.grow(&rig.disk, 64).await, code, "disk data-1");
    }
}

#[tokio::test]
async fn a_size_over_the_quota_azures_largest_or_the_limit_is_out_of_range() {
    let rig = AttachFixture::new().await;
    rig.configure(|options| options.disk_quota_gib = Some(50));
    assert_refused(rig.grow(&rig.disk, 51).await, Code::OutOfRange, "raise that quota");
    assert_refused(rig.grow(&rig.disk, i64::MAX >> 30).await, Code::OutOfRange, "at most 32767 GiB");
    let odd = Resize { required_bytes: (40 << 30) + 1, limit_bytes: Some((40 << 30) + 2), capability: None };
    let rounded = rig.cloud.resize_disk(&DiskId::new(&rig.disk), &odd, Secrets::NONE, Primary).await;
    assert_refused(rounded, Code::OutOfRange, "41 GiB");
    assert_eq!((rig.grow(&rig.disk, 50).await, rig.statuses(CallKind::DiskWrite)), (Ok(50), vec![409, 202]));
}

#[tokio::test]
async fn an_uncertain_resize_is_sent_again_only_if_it_failed() {
    let failed = Fault::fail_operation(ArmError::internal());
    for (fault, then, writes) in [(Fault::drop_after_effect(), 64, 1), (failed.clone(), 64, 2), (failed, 32, 2)] {
        let rig = AttachFixture::new().await;
        rig.disturb_disk_write(fault);
        assert_eq!(kind(rig.grow(&rig.disk, 64).await), Some(ErrorKind::Uncertain));
        assert_eq!((rig.grow(&rig.disk, then).await, rig.writes().len()), (Ok(then), writes));
    }
}

#[tokio::test]
async fn a_resize_after_a_crash_waits_for_the_running_one_although_the_new_size_shows() {
    let rig = AttachFixture::new().await;
    let held = rig.disturb_disk_write(Fault::hold_result());
    tokio::select! {
        outcome = rig.grow(&rig.disk, 64) => panic!("it ended before its operation: {outcome:?}"),
        () = held.reached() => {}
    }
    assert_eq!(rig.outlasting(held, rig.grow(&rig.disk, 64)).await, Ok(64));
    assert_eq!(rig.writes(), ["PATCH"]);
}

#[tokio::test]
async fn a_volume_attributes_class_wins_at_creation_and_later_changes_only_what_it_names() {
    let rig = AttachFixture::new().await;
    let class = volume_request("pv", &[("storageAccountType", "Premium_LRS"), ("diskMBpsReadWrite", "150")]);
    let mutable_parameters = attributes(&[("SKUNAME", "PremiumV2_LRS"), ("diskIOPSReadWrite", "3500")]);
    let request = VolumeRequest { mutable_parameters, ..class };
    rig.create(&request).await.unwrap();
    let (disk, stated) = (rig.handle(&request), rig.cloud.resolve_volume(&request).unwrap().attributes);
    assert_eq!((&*stated["SKUNAME"], stated.get("storageAccountType")), ("PremiumV2_LRS", None));
    let settings = || rig.disk_spec(&disk).map(|spec| (spec.sku, spec.iops, spec.mbps)).unwrap();
    assert_eq!(settings(), (DiskSku::PremiumV2Lrs, Some(3500), Some(150)));

    rig.attach(&rig.vm, &disk).unwrap();
    for _ in 0..2 {
        rig.modify(&disk, &[("skuName", "PremiumV2_LRS"), ("DiskIOPSReadWrite", "4000"), ("tags", "a=b")])
            .await
            .unwrap();
    }
    assert_eq!(settings(), (DiskSku::PremiumV2Lrs, Some(4000), Some(150)));
    assert_eq!(rig.writes(), ["PUT", "PATCH"]);
}

#[tokio::test]
async fn a_change_that_cannot_be_had_is_an_invalid_argument_that_names_its_cause() {
    let rig = AttachFixture::new().await;
    let zrs = rig.add_disk(DiskSpec::new("zrs").sku(DiskSku::PremiumZrs));
    for (disk, parameter, words) in [
        (&rig.disk, ("cachingMoed", "None"), "cachingMoed is unknown"),
        (&rig.disk, ("diskIOPSReadWrite", "4000"), "VolumeAttributesClass parameter diskIOPSReadWrite"),
        (&rig.disk, ("skuName", "Fast"), "the choices are"),
        (&zrs, ("skuName", "Premium_LRS"), "node affinity"),
        (&rig.disk, ("skuName", "UltraSSD_LRS"), "is not supported"),
    ] {
        assert_refused(rig.modify(disk, &[parameter]).await, Code::InvalidArgument, words);
    }
    assert_eq!(rig.statuses(CallKind::DiskWrite), [400]);
}

#[tokio::test]
async fn a_cached_disk_grows_past_4095_gib_only_after_a_detach_and_comes_back_without_a_cache() {
    let rig = AttachFixture::new().await;
    rig.attach_own().await.unwrap();
    assert_refused(rig.grow(&rig.disk, 4096).await, Code::FailedPrecondition, "has to be detached");
    rig.apply(detaching(&rig.disk, false)).await.unwrap();
    assert_eq!(rig.grow(&rig.disk, 4096).await, Ok(4096));
    rig.attach_own().await.unwrap();
}

#[tokio::test]
async fn a_refusal_is_understood_by_its_inner_code_alone() {
    let rig = AttachFixture::new().await;
    for (inner, code) in [
        ("LiveDiskPropertyChangeOfVMOfSizeNotSupported", Code::FailedPrecondition),
        ("ChangeDiskSizeWhileAttachedNotAllowed", Code::FailedPrecondition),
        ("QuotaExceeded", Code::OutOfRange),
    ] {
        rig.disturb_disk_write(Fault::reject(ArmError::new(409, "OperationNotAllowed", "No.").inner_code(inner)));
        assert_refused(rig.grow(&rig.disk, 64).await, code, "disk data-1");
    }
}
