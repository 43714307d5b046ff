//! Names, holders and lists.

use super::*;

#[test]
fn a_uniform_instance_has_three_different_names() {
    let rig = TestService::new();
    let (vm, [disk]) = (rig.add_vm(VmSpec::uniform("pool", 46)), rig.disks());
    rig.attach(&vm, &disk).unwrap();
    assert_eq!(vm.provider_id, format!("azure://{}", in_group("virtualMachineScaleSets/pool/virtualMachines/46")));
    assert_eq!(rig.get(&vm).at("/properties/osProfile/computerName"), "pool00001a");
    assert_eq!(rig.get(&disk).at("/managedBy"), in_group("virtualMachineScaleSets/pool/virtualMachines/pool_46"));
}

#[test]
fn a_shared_disk_lists_all_holders_and_managed_by_names_one_by_switch() {
    let rig = TestService::new();
    let (a, b, disk) = (rig.plain_vm("a"), rig.plain_vm("b"), rig.add_disk(DiskSpec::new("shared").max_shares(2)));
    rig.attach(&a, &disk).unwrap();
    rig.attach(&b, &disk).unwrap();
    for (rule, named) in
        [(ManagedBy::First, json!(a.id)), (ManagedBy::Last, json!(b.id)), (ManagedBy::Nobody, json!(null))]
    {
        rig.switch(|it| it.managed_by = rule);
        let view = rig.get(&disk);
        assert_eq!((view.at("/managedBy"), view.at("/managedByExtended")), (named, json!([a.id, b.id])));
        assert_eq!(view.at("/properties/shareInfo/1/vmUri"), b.id);
    }
}

#[test]
fn by_switch_a_disk_names_its_holder_before_it_is_attached() {
    let rig = TestService::new();
    rig.switch(|it| it.holder_shown_early = true);
    let (vm, [disk]) = (rig.plain_vm("a"), rig.disks());
    let first = rig.post_attach(&vm, &[&disk]);
    assert_eq!((rig.get(&disk).at("/managedBy"), rig.is_attached(&vm, &disk)), (json!(vm.id), false));
    assert_eq!(rig.outcome(&first), "Succeeded");
}

#[test]
fn a_list_comes_in_pages_with_the_group_in_upper_case() {
    let rig = TestService::new();
    rig.configure(|options| options.page_size = 2);
    let disks = rig.disks::<4>();
    rig.add_disk(DiskSpec::new("other").resource_group("elsewhere"));
    let first = rig.get(in_group("disks"));
    assert_eq!(first.at("/value/0/id"), disks[0].replace(RESOURCE_GROUP, "MC_DISKMOOR"));
    rig.delete_disk(&disks[0]).unwrap();
    let second = rig.get(first.at("/nextLink").as_str().unwrap());
    assert_eq!([second.at("/value/0/name"), second.at("/value/1/name")], ["disk-2", "disk-3"]);
    assert_eq!(second.at("/nextLink"), Value::Null);
}

#[test]
fn flexible_members_are_listed_as_vms_and_uniform_instances_are_not() {
    let rig = TestService::new();
    rig.add_vm(VmSpec::flexible("flex", "flex_1a2b"));
    rig.add_vm(VmSpec::uniform("pool", 0));
    let vms = rig.get(in_group("virtualMachines"));
    assert_eq!(vms.at("/value/0/properties/virtualMachineScaleSet/id"), in_group("virtualMachineScaleSets/flex"));
    assert_eq!(vms.at("/value/1"), Value::Null);
    let sets = rig.get(in_group("virtualMachineScaleSets"));
    assert_eq!([0, 1].map(|n| sets.at(&format!("/value/{n}/properties/orchestrationMode"))), ["Flexible", "Uniform"]);
    assert_eq!(rig.get(in_group("virtualMachineScaleSets/pool/virtualMachines")).at("/value/0/name"), "pool_0");
}

#[test]
fn the_sku_list_filters_by_location_alone() {
    let rig = TestService::new();
    rig.add_vm(VmSpec::standalone("a").custom_size("Custom_2", 2));
    let skus = |filter: &str| {
        let filter = filter.replace(' ', "%20");
        rig.get(format!("/subscriptions/{SUBSCRIPTION}/providers/Microsoft.Compute/skus?$filter={filter}"))
    };
    let here = skus("location eq 'westeurope'");
    assert_eq!(here.at("/value/0/capabilities/1"), json!({"name": "MaxDataDiskCount", "value": "2"}));
    assert_eq!(skus("location eq 'eastus'").at("/value"), json!([]));
    skus("name eq 'Custom_2'").assert_error(400, "InvalidParameter", "$filter");
}

#[test]
fn a_404_names_the_outermost_thing_that_is_missing() {
    let rig = TestService::new();
    let elsewhere = id::Id::compute("nowhere", "disks/data").to_string();
    rig.get(in_group("virtualMachineScaleSets/no/virtualMachines/0")).assert_error(404, "ParentResourceNotFound", "no");
    rig.get(elsewhere.replace(SUBSCRIPTION, "other")).assert_error(404, "SubscriptionNotFound", "other");
    rig.get(&elsewhere).assert_error(404, "ResourceNotFound", "disks/data");
    rig.switch(|it| it.resource_group_not_found = true);
    rig.get(&elsewhere).assert_error(404, "ResourceGroupNotFound", "nowhere");
    rig.get(in_group("images/s")).assert_error(501, "NotImplemented", "images");
}

#[test]
fn every_arm_call_needs_an_api_version() {
    let rig = TestService::new();
    let [disk] = rig.disks();
    rig.raw("GET", &disk, &rig.headers(), "").assert_error(400, "MissingApiVersionParameter", "");
    rig.get(format!("{disk}?api-version=latest")).assert_error(400, "InvalidApiVersionParameter", "latest");
}
