//! VMs that stop, go away or are replaced while they hold disks.

use super::*;

#[test]
fn a_deleting_vm_keeps_its_disks_and_refuses_updates() {
    let rig = TestService::new();
    let (plain, instance, [one, two]) = (rig.plain_vm("a"), rig.add_vm(VmSpec::uniform("pool", 4)), rig.disks());
    for (vm, disk) in [(&plain, &one), (&instance, &two)] {
        rig.attach(vm, disk).unwrap();
        rig.begin_deleting_vm(vm).unwrap();
        assert_eq!(rig.get(vm).at("/properties/provisioningState"), "Deleting");
        assert!(rig.is_attached(vm, disk));
    }
    rig.post_detach(&plain, &one).assert_error(409, "OperationNotAllowed", "marked for deletion");
    let refusal = rig.post_detach(&instance, &two);
    refusal.assert_error(400, "InvalidParameter", "not an active Virtual Machine Scale Set VM");
    assert_eq!(refusal.at("/error/target"), "instanceIds");

    rig.delete_vm(&instance).unwrap();
    assert_eq!((rig.get(&instance).status, rig.put_list(&instance, &[]).status), (404, 400));
    assert_eq!(rig.get(&two).at("/properties/diskState"), "Unattached");
}

#[test]
fn managed_by_can_outlast_the_vm_and_blocks_even_its_namesake() {
    let rig = TestService::new();
    let (vm, [disk]) = (rig.plain_vm("a"), rig.disks());
    rig.attach(&vm, &disk).unwrap();
    rig.delete_vm_keeping_disks(&vm).unwrap();
    rig.get(&vm).assert_error(404, "ResourceNotFound", "virtualMachines/a");
    assert_eq!((rig.get(&disk).at("/managedBy"), rig.holders(&disk)), (json!(vm.id), vec![]));

    let same_name = rig.plain_vm("a");
    rig.post_attach(&same_name, &[&disk]).assert_error(409, "ConflictingUserInput", &vm.id);
    rig.release_disks(&vm);
    assert_eq!(rig.outcome(&rig.post_attach(&same_name, &[&disk])), "Succeeded");
}

#[test]
fn a_replaced_vm_has_a_new_vm_id_and_nothing_of_the_old_one() {
    let rig = TestService::new();
    let (old, [attached, arriving]) = (rig.plain_vm("a"), rig.disks());
    rig.attach(&old, &attached).unwrap();
    let first = rig.post_attach(&old, &[&arriving]);
    let new = rig.replace_vm(&old).unwrap();
    assert!(new.id == old.id && new.vm_id != old.vm_id);
    assert_eq!(rig.get(&old).at("/properties/vmId"), new.vm_id);
    assert_eq!(rig.outcome(&first), "Canceled OperationPreempted");
    assert_eq!((rig.attachments(), rig.get(&attached).at("/managedBy")), (vec![], Value::Null));
}

#[test]
fn only_a_disk_attached_with_delete_option_delete_goes_with_its_vm() {
    let rig = TestService::new();
    let (vm, [kept, will_fail]) = (rig.plain_vm("a"), rig.disks());
    rig.outcome(&rig.put_list(&vm, &[entry(&kept, 0), with(entry(&will_fail, 1), "deleteOption", "Delete")]));
    rig.delete_vm(&vm).unwrap();
    assert_eq!((rig.disk_exists(&kept), rig.disk_exists(&will_fail)), (true, false));
}

#[test]
fn a_deallocated_vm_reserves_its_disks_and_takes_updates_by_switch() {
    let rig = TestService::new();
    let (vm, [disk]) = (rig.plain_vm("a"), rig.disks());
    rig.attach(&vm, &disk).unwrap();
    rig.set_power(&vm, Power::Deallocated).unwrap();
    assert_eq!(rig.get(&disk).at("/properties/diskState"), "Reserved");
    assert_eq!(rig.get(format!("{}/instanceView", vm.id)).at("/statuses/1/code"), "PowerState/deallocated");
    rig.switch(|it| it.deallocated_vm_refuses_updates = true);
    rig.post_detach(&vm, &disk).assert_error(409, "OperationNotAllowed", "deallocated");
    rig.switch(|it| it.deallocated_vm_refuses_updates = false);
    assert_eq!(rig.outcome(&rig.post_detach(&vm, &disk)), "Succeeded");
}

#[test]
fn a_vm_marked_failed_stays_so_until_an_update_succeeds() {
    let rig = TestService::new();
    let vm = rig.plain_vm("a");
    rig.mark_vm_failed(&vm).unwrap();
    let expanded = rig.get(format!("{}?$expand=instanceView", vm.id));
    assert_eq!(expanded.at("/properties/instanceView/statuses/0/code"), "ProvisioningState/failed");
    rig.outcome(&rig.send("PATCH", &vm.id, json!({})));
    assert_eq!(rig.vm_model(&vm).unwrap().state, ProvisioningState::Succeeded);
}

#[test]
fn out_of_band_changes_obey_the_rules_of_the_cloud() {
    let rig = TestService::new();
    let (a, b, [disk]) = (rig.plain_vm("a"), rig.plain_vm("b"), rig.disks());
    assert_eq!(rig.attach(&a, disk.to_uppercase()).unwrap(), 0);
    for refused in [rig.attach(&a, &disk).map(drop), rig.attach(&b, &disk).map(drop), rig.detach(&b, &disk)] {
        assert!(matches!(refused, Err(Error::Refused(_))));
    }
    assert!(rig.delete_disk(&disk).is_err());
    rig.detach(&a, &disk).unwrap();
    rig.delete_disk(&disk).unwrap();
    assert_eq!((rig.listed(&a), rig.disk_exists(&disk)), (vec![], false));
}
