//! Creating, changing and deleting disks.

use std::{
    fs::File,
    io::{Read, Write},
    os::unix::fs::MetadataExt,
};

use super::*;

fn body(sku: &str, size: u32, max_shares: u32) -> Value {
    let properties = json!({"creationData": {"createOption": "Empty"}, "diskSizeGB": size, "maxShares": max_shares});
    json!({"location": LOCATION, "sku": {"name": sku}, "properties": properties})
}

#[test]
fn creating_a_disk_is_an_operation_that_embeds_the_disk() {
    let rig = TestService::new();
    let (vm, disk) = (rig.plain_vm("a"), in_group("disks/new"));
    let first = rig.send("PUT", &disk, with(body("Premium_LRS", 8, 1), "tags", json!({"team": "db"})));
    assert_eq!((first.status, first.at("/properties/provisioningState")), (202, json!("Updating")));
    rig.post_attach(&vm, &[&disk]).assert_error(409, "OperationNotAllowed", "another operation is in progress");
    rig.wait(2.0);
    let url = first.get("azure-asyncoperation").unwrap();
    assert!(url.contains("/DiskOperations/"));
    assert_eq!(rig.get(url).at("/properties/output/tags/team"), "db");
    assert_eq!(rig.get(first.get("location").unwrap()).at("/properties/diskSizeGB"), 8);
}

#[test]
fn a_put_of_an_attached_disk_answers_200_unless_it_changes_max_shares() {
    let rig = TestService::new();
    let (vm, [disk]) = (rig.plain_vm("a"), rig.disks());
    rig.attach(&vm, &disk).unwrap();
    let same = rig.send("PUT", &disk, body("Premium_LRS", 32, 1));
    assert_eq!((same.status, same.at("/managedBy")), (200, json!(vm.id)));
    rig.send("PUT", &disk, body("Premium_LRS", 32, 2)).assert_error(409, "OperationNotAllowed", "is attached to VM");
    rig.detach(&vm, &disk).unwrap();
    assert_eq!(rig.outcome(&rig.send("PUT", &disk, body("Premium_LRS", 32, 2))), "Succeeded");
    assert_eq!(rig.get(&disk).at("/properties/maxShares"), 2);
}

#[test]
fn the_highest_max_shares_depends_on_sku_and_size() {
    let rig = TestService::new();
    let limits = [
        ("Standard_LRS", 512, 1),
        ("Premium_LRS", 512, 3),
        ("StandardSSD_ZRS", 513, 5),
        ("Premium_ZRS", 4096, 5),
        ("Premium_LRS", 4097, 10),
        ("PremiumV2_LRS", 4, 15),
    ];
    for (sku, size, highest) in limits {
        let disk = in_group(&format!("disks/{sku}-{size}"));
        rig.send("PUT", &disk, body(sku, size, highest + 1)).assert_error(400, "InvalidParameter", "maxShares");
        assert_eq!(rig.send("PUT", &disk, body(sku, size, highest)).status, 202);
    }
}

#[test]
fn a_disk_with_a_bad_name_size_or_group_is_not_created() {
    let rig = TestService::new();
    let put = |name: &str, body| rig.send("PUT", &in_group(&format!("disks/{name}")), body);
    put(&"x".repeat(81), body("Premium_LRS", 8, 1)).assert_error(400, "InvalidParameter", "disk.name");
    put("empty", body("Premium_LRS", 0, 1)).assert_error(400, "InvalidParameter", "diskSizeGB");
    let elsewhere = id::Id::compute("nowhere", "disks/data");
    rig.send("PUT", elsewhere.as_str(), body("Premium_LRS", 8, 1)).assert_error(404, "ResourceGroupNotFound", "");
    assert_eq!(rig.get(in_group("disks")).at("/value"), json!([]));
}

#[test]
fn a_disk_is_deleted_only_when_it_has_no_holder() {
    let rig = TestService::new();
    let (vm, [disk]) = (rig.plain_vm("a"), rig.disks());
    let delete = || rig.send("DELETE", &disk, Value::Null);
    rig.attach(&vm, &disk).unwrap();
    delete().assert_error(409, "OperationNotAllowed", "is attached to VM");
    rig.detach(&vm, &disk).unwrap();
    assert_eq!(rig.outcome(&delete()), "Succeeded");
    assert_eq!((delete().status, rig.get(&disk).status), (204, 404));
}

#[test]
fn a_disk_deleted_during_its_attach_makes_the_vm_answer_404_until_it_is_unlisted() {
    let rig = TestService::new();
    let (vm, [gone, other]) = (rig.plain_vm("a"), rig.disks());
    let first = rig.post_attach(&vm, &[&gone]);
    assert_eq!(rig.send("DELETE", &gone, Value::Null).status, 202);
    assert_eq!(rig.outcome(&first), "Failed ResourceNotFound");
    rig.put_list(&vm, &[entry(&gone, 0), entry(&other, 1)]).assert_error(404, "NotFound", "disk-0");
    assert_eq!(rig.outcome(&rig.put_list(&vm, &[entry(&other, 1)])), "Succeeded");
}

#[test]
fn a_disk_keeps_its_zone_size_and_tags_and_a_second_put_replaces_only_the_tags() {
    let rig = TestService::new();
    let disk = in_group("disks/new");
    let zonal = |zone| with(body("Premium_LRS", 8, 1), "zones", json!([zone]));
    assert_eq!(rig.outcome(&rig.send("PUT", &disk, with(zonal("2"), "tags", json!({"a": "1"})))), "Succeeded");
    let listed = || {
        ["zones", "tags", "properties/diskSizeBytes"].map(|f| rig.get(in_group("disks")).at(&format!("/value/0/{f}")))
    };
    assert_eq!(listed(), [json!(["2"]), json!({"a": "1"}), json!(8u64 << 30)]);

    rig.send("PUT", &disk, zonal("3")).assert_error(409, "PropertyChangeNotAllowed", "zones");
    assert_eq!(rig.send("PUT", &disk, with(zonal("2"), "tags", json!({"b": "2"}))).status, 200);
    assert_eq!(listed(), [json!(["2"]), json!({"b": "2"}), json!(8u64 << 30)]);
}

#[test]
fn a_backed_disk_is_a_sparse_file_from_its_put_to_its_delete() {
    let (rig, dir) = (TestService::new(), tempfile::tempdir().unwrap());
    rig.now().model.fabric.backing = Some(backing::Backing::new(dir.path()).unwrap());
    let disk = in_group("disks/New");
    let file = rig.disk_file(disk.to_uppercase()).unwrap();
    assert_eq!(rig.outcome(&rig.send("PUT", &disk, body("Premium_LRS", 8, 1))), "Succeeded");
    let made = file.metadata().unwrap();
    assert!(made.len() == 8 << 30 && made.blocks() < 64, "{made:?}");

    File::options().write(true).open(&file).unwrap().write_all(b"data").unwrap();
    assert_eq!(rig.send("PUT", &disk, body("Premium_LRS", 8, 1)).status, 200);
    let mut head = [0; 4];
    File::open(&file).unwrap().read_exact(&mut head).unwrap();
    assert_eq!(&head, b"data");

    assert_eq!(rig.outcome(&rig.send("DELETE", &disk, Value::Null)), "Succeeded");
    assert!(!file.exists());
    assert_eq!(rig.backing_failures(), [""; 0]);
}

#[test]
fn the_replies_to_a_create_leave_out_what_azures_recorded_ones_do() {
    let (rig, disk) = (TestService::new(), in_group("disks/copy"));
    rig.configure(|options| options.hold_copies = true);
    let ([source], mut copy) = (rig.disks(), body("Premium_LRS", 32, 1));
    copy["properties"]["creationData"] = json!({"createOption": "Copy", "sourceResourceId": source});
    let first = rig.send("PUT", &disk, copy);
    assert_eq!([first.at("/sku"), first.at("/properties/diskState")], [Value::Null, Value::Null]);
    rig.wait(2.0);
    let result = rig.get(first.get("location").unwrap());
    assert_eq!([&result, &rig.get(&disk)].map(|it| it.at("/properties/completionPercent")), [Value::Null, json!(0.0)]);

    let zonal = with(body("StandardSSD_ZRS", 8, 1), "zones", json!(["1"]));
    rig.send("PUT", &in_group("disks/zrs"), zonal).assert_error(400, "OperationNotAllowed", "availability zone");
}
