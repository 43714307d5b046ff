//! Which disks a VM may take.

use super::*;

#[test]
fn a_vm_takes_no_more_disks_than_its_size_allows() {
    let rig = TestService::new();
    let (vm, disks) = (rig.add_vm(VmSpec::standalone("a").size("Standard_D2s_v5")), rig.disks::<5>());
    let disks = disks.each_ref().map(String::as_str);
    rig.post_attach(&vm, &disks).assert_error(409, "OperationNotAllowed", "VM of this size is 4");
    assert_eq!(rig.outcome(&rig.post_attach(&vm, &disks[..4])), "Succeeded");
}

#[test]
fn a_lun_is_unique_in_range_and_fixed() {
    let rig = TestService::new();
    let (vm, [one, two]) = (rig.plain_vm("a"), rig.disks());
    rig.attach(&vm, &one).unwrap();
    rig.put_list(&vm, &[entry(&two, 0), entry(&one, 0)]).assert_error(400, "InvalidParameter", "at LUN 0");
    rig.put_list(&vm, &[entry(&one, 0), entry(&two, 64)]).assert_error(400, "InvalidParameter", "63");
    rig.put_list(&vm, &[entry(&one, 5)]).assert_error(409, "PropertyChangeNotAllowed", "lun");
}

#[test]
fn a_disk_with_no_lun_does_not_take_one_that_its_call_names() {
    let rig = TestService::new();
    let (vm, [any, zero]) = (rig.plain_vm("a"), rig.disks());
    rig.outcome(&rig.post(&vm, json!({"dataDisksToAttach": [{"diskId": any}, {"diskId": zero, "lun": 0}]})));
    assert_eq!(rig.real(&vm), [zero, any]);
}

#[test]
fn a_lun_freed_in_the_same_call_is_reusable_only_by_switch() {
    let rig = TestService::new();
    let (vm, [old, new]) = (rig.plain_vm("a"), rig.disks());
    rig.attach(&vm, &old).unwrap();
    rig.put_list(&vm, &[entry(&new, 0)]).assert_error(400, "InvalidParameter", "at LUN 0");
    rig.switch(|it| it.lun_reuse_in_one_call = true);
    assert_eq!(rig.outcome(&rig.put_list(&vm, &[entry(&new, 0)])), "Succeeded");
    let kinds: Vec<_> = rig.history().iter().map(|moment| moment.kind).collect();
    assert_eq!(kinds, [MomentKind::Attached, MomentKind::Detached, MomentKind::Attached]);
}

#[test]
fn only_a_zone_redundant_disk_crosses_zones() {
    let rig = TestService::new();
    let vm = rig.add_vm(VmSpec::standalone("a").zone("1"));
    let attach = |spec| rig.post_attach(&vm, &[&rig.add_disk(spec)]);
    attach(DiskSpec::new("far").zone("2")).assert_error(400, "BadRequest", "not in the same zone");
    attach(DiskSpec::new("regional")).assert_error(400, "BadRequest", "not in the same zone");
    assert_eq!(rig.outcome(&attach(DiskSpec::new("near").zone("1"))), "Succeeded");
    assert_eq!(rig.outcome(&attach(DiskSpec::new("zrs").sku(DiskSku::PremiumZrs))), "Succeeded");
}

#[test]
fn host_caching_is_refused_for_shared_large_ultra_and_premium_v2_disks() {
    let rig = TestService::new();
    let vm = rig.add_vm(VmSpec::standalone("a").ultra_ssd());
    let cached = |spec| rig.put_list(&vm, &[with(entry(&rig.add_disk(spec), 0), "caching", "ReadOnly")]);
    let spec = || DiskSpec::new("data");
    for spec in [
        spec().max_shares(2),
        spec().size_gib(4096),
        spec().sku(DiskSku::UltraSsdLrs),
        spec().sku(DiskSku::PremiumV2Lrs),
    ] {
        cached(spec).assert_error(400, "BadRequest", "only Disk CachingType 'None'");
    }
    assert_eq!(rig.outcome(&cached(spec().size_gib(4095))), "Succeeded");
    assert_eq!(rig.vm_model(&vm).unwrap().disks[0].caching, Caching::ReadOnly);

    let shared = rig.add_disk(DiskSpec::new("shared").max_shares(2));
    rig.post(&vm, json!({"dataDisksToAttach": [{"diskId": shared}]})).assert_error(400, "BadRequest", "CachingType");
}

#[test]
fn ultra_disks_and_the_write_accelerator_need_the_right_vm() {
    let rig = TestService::new();
    let (vm, [disk]) = (rig.plain_vm("a"), rig.disks());
    let ultra = rig.add_disk(DiskSpec::new("ultra").sku(DiskSku::UltraSsdLrs));
    rig.post_attach(&vm, &[&ultra]).assert_error(400, "InvalidParameter", "ultraSSDEnabled");
    let accelerated = [with(entry(&disk, 0), "writeAcceleratorEnabled", true)];
    rig.put_list(&vm, &accelerated).assert_error(400, "InvalidParameter", "M-series");
    let large = rig.add_vm(VmSpec::standalone("m").custom_size("Standard_M8ms", 8));
    assert_eq!(rig.outcome(&rig.put_list(&large, &accelerated)), "Succeeded");
}

#[test]
fn one_bad_disk_rejects_its_batch_or_fails_alone_by_switch() {
    let rig = TestService::new();
    let (vm, [good], missing) = (rig.plain_vm("a"), rig.disks(), in_group("disks/missing"));
    rig.post_attach(&vm, &[&good, &missing]).assert_error(404, "ResourceNotFound", "disks/missing");
    assert!(rig.listed(&vm).is_empty());
    rig.switch(|it| it.bad_disk = BadDisk::FailsAlone);
    assert_eq!(rig.outcome(&rig.post_attach(&vm, &[&good, &missing])), "Failed ResourceNotFound");
    assert_eq!((rig.listed(&vm), rig.real(&vm)), (vec![good.clone()], vec![good]));
}

#[test]
fn a_failed_detach_blocks_other_attaches_only_by_switch() {
    let rig = TestService::new();
    let (vm, [stuck, new]) = (rig.plain_vm("a"), rig.disks());
    rig.attach(&vm, &stuck).unwrap();
    rig.inject(Fault::fail_operation(ArmError::internal()).once());
    rig.outcome(&rig.post_detach(&vm, &stuck));
    rig.switch(|it| it.detach_blocks_attaches = true);
    rig.post_attach(&vm, &[&new]).assert_error(409, "AttachDiskWhileBeingDetached", "disk-0");
    rig.switch(|it| it.detach_blocks_attaches = false);
    assert_eq!(rig.outcome(&rig.post_attach(&vm, &[&new])), "Succeeded");
    assert_eq!(rig.real(&vm), [new]);
}
