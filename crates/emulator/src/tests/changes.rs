//! Growing a disk and changing its type or performance.

use super::*;

impl TestService {
    fn patch(&self, disk: &str, properties: Value) -> Reply {
        self.send("PATCH", disk, json!({"properties": properties}))
    }

    pub(super) fn resize(&self, disk: &str, gib: u32) -> Reply {
        self.patch(disk, json!({"diskSizeGB": gib}))
    }

    fn convert(&self, disk: &str, sku: &str) -> Reply {
        self.send("PATCH", disk, json!({"sku": {"name": sku}}))
    }
}

#[test]
fn an_attached_disk_grows_when_the_operation_ends_and_never_shrinks() {
    let rig = TestService::new();
    let (vm, [disk]) = (rig.plain_vm("a"), rig.disks());
    rig.attach(&vm, &disk).unwrap();
    let first = rig.resize(&disk, 64);
    assert_eq!((first.status, rig.disk_spec(&disk).unwrap().size_gib), (202, 32));
    rig.resize(&disk, 65).assert_error(409, "OperationNotAllowed", "another operation");
    assert_eq!((rig.outcome(&first), rig.get(&disk).at("/properties/diskSizeGB")), ("Succeeded".into(), json!(64)));
    assert_eq!(rig.resize(&disk, 64).status, 200);
    rig.resize(&disk, 63).assert_error(400, "InvalidResizeWithName", "increased");
    rig.resize(&in_group("disks/absent"), 64).assert_error(404, "ResourceNotFound", "");
}

#[test]
fn some_changes_wait_until_no_running_vm_has_the_disk() {
    let rig = TestService::new();
    let (vm, [plain, large]) = (rig.plain_vm("a"), rig.disks());
    let shared = rig.add_disk(DiskSpec::new("shared").max_shares(2));
    let v2 = rig.add_disk(DiskSpec::new("v2").sku(DiskSku::PremiumV2Lrs));
    for disk in [&plain, &large, &shared, &v2] {
        rig.attach(&vm, disk).unwrap();
    }
    assert_eq!([rig.resize(&large, 4096), rig.resize(&v2, 5000)].map(|it| rig.outcome(&it)), ["Succeeded"; 2]);
    rig.set_power(&vm, Power::Stopped).unwrap();
    let changes = || [rig.resize(&shared, 64), rig.resize(&large, 4097), rig.convert(&plain, "StandardSSD_LRS")];
    let [sharing, size, kind] = changes();
    sharing.assert_error(409, "OperationNotAllowed", "Cannot resize");
    size.assert_error(409, "InvalidResizeForLargeDisks", "");
    kind.assert_error(409, "OperationNotAllowed", "while it is attached");
    rig.set_power(&vm, Power::Deallocated).unwrap();
    assert_eq!(changes().map(|first| rig.outcome(&first)), ["Succeeded"; 3]);
}

#[test]
fn a_resize_and_an_attach_of_one_disk_refuse_each_other() {
    let rig = TestService::new();
    let (vm, [growing, arriving]) = (rig.plain_vm("a"), rig.disks());
    assert_eq!(rig.resize(&growing, 64).status, 202);
    rig.post_attach(&vm, &[&growing]).assert_error(409, "OperationNotAllowed", "another operation");
    rig.post_attach(&vm, &[&arriving]);
    rig.resize(&arriving, 64).assert_error(409, "OperationNotAllowed", "another operation");
}

#[test]
fn performance_and_type_are_checked_against_the_kind_of_disk() {
    let rig = TestService::new();
    let [disk] = rig.disks();
    rig.patch(&disk, json!({"diskIOPSReadWrite": 4000})).assert_error(400, "InvalidParameter", "only on");
    rig.patch(&disk, json!({"tier": "P3"})).assert_error(400, "InvalidParameter", "tier");
    rig.convert(&disk, "UltraSSD_LRS").assert_error(400, "OperationNotAllowed", "not supported");
    assert_eq!(rig.outcome(&rig.patch(&disk, json!({"tier": "P30"}))), "Succeeded");
    assert_eq!(rig.get(&disk).at("/properties/tier"), "P30");

    assert_eq!(rig.outcome(&rig.convert(&disk, "PremiumV2_LRS")), "Succeeded");
    rig.patch(&disk, json!({"diskIOPSReadWrite": 16_001})).assert_error(400, "BadRequest", "3000 and 16000");
    rig.outcome(&rig.patch(&disk, json!({"diskIOPSReadWrite": 4000, "diskMBpsReadWrite": 200})));
    let spec = rig.disk_spec(&disk).unwrap();
    assert_eq!((spec.iops, spec.mbps, spec.tier), (Some(4000), Some(200), None));
    rig.convert(&disk, "Premium_LRS").assert_error(400, "OperationNotAllowed", "'PremiumV2_LRS' to 'Premium_LRS'");
}

#[test]
fn the_quota_counts_all_disks_and_a_failed_resize_leaves_the_old_size() {
    let rig = TestService::new();
    let [disk, _] = rig.disks();
    rig.configure(|options| options.disk_quota_gib = Some(70));
    rig.resize(&disk, 39).assert_error(409, "OperationNotAllowed", "Current Limit: 70, Current Usage: 64");
    let copy = json!({"creationData": {"createOption": "Copy", "sourceResourceId": disk}});
    let copy = rig.send("PUT", &in_group("disks/copy"), json!({"location": LOCATION, "properties": copy}));
    copy.assert_error(409, "OperationNotAllowed", "quota");

    rig.inject(Fault::fail_operation(ArmError::internal()).on(CallKind::DiskWrite).once());
    assert_eq!(rig.outcome(&rig.resize(&disk, 38)), "Failed InternalExecutionError");
    let state = || ["provisioningState", "diskSizeGB"].map(|field| rig.get(&disk).at("/properties")[field].clone());
    assert_eq!(state(), [json!("Failed"), json!(32)]);
    rig.outcome(&rig.resize(&disk, 38));
    assert_eq!(state(), [json!("Succeeded"), json!(38)]);
}
