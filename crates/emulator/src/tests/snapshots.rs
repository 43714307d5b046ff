//! Snapshots, and disks that are copies.

use std::{
    fs::File,
    os::unix::fs::{FileExt, MetadataExt},
};

use super::*;

fn copy_of(source: &str) -> Value {
    json!({"location": LOCATION, "properties": {"creationData": {"createOption": "Copy", "sourceResourceId": source}}})
}

fn incremental(source: &str) -> Value {
    let mut body = copy_of(source);
    body["properties"]["incremental"] = json!(true);
    body
}

impl TestService {
    fn cut(&self, name: &str, body: Value) -> Reply {
        self.send("PUT", &in_group(&format!("snapshots/{name}")), body)
    }

    fn restore(&self, name: &str, source: &str, gib: Option<u32>) -> Reply {
        let mut body = copy_of(source);
        body["properties"]["diskSizeGB"] = json!(gib);
        self.send("PUT", &in_group(&format!("disks/{name}")), body)
    }
}

#[test]
fn a_snapshot_keeps_its_source_outlives_it_and_shows_in_the_journal() {
    let (rig, id) = (TestService::new(), in_group("snapshots/a"));
    let [disk, other] = rig.disks();
    assert_eq!(rig.outcome(&rig.cut("a", incremental(&disk.to_lowercase()))), "Succeeded");
    let call = &rig.journal()[0];
    assert_eq!(
        (call.kind, &call.disk, &call.snapshot),
        (CallKind::SnapshotWrite, &Some(disk.clone()), &Some(id.clone()))
    );
    rig.cut("a", incremental(&other)).assert_error(409, "PropertyChangeNotAllowed", "creationData");
    rig.delete_disk(&disk).unwrap();
    rig.cut("b", incremental(&disk)).assert_error(404, "ResourceNotFound", "disk-0");
    assert_eq!(rig.cut("a", incremental(&disk)).status, 200);

    rig.inject(Fault::reject(ArmError::internal()).on(CallKind::Read).snapshots().once());
    assert_eq!([&other, &id].map(|id| rig.get(id).status), [200, 500]);
    let listed = rig.get(in_group("snapshots")).at("/value/0/properties");
    assert_eq!((&listed["diskSizeGB"], &listed["completionPercent"]), (&json!(32), &Value::Null));
    assert_eq!(rig.outcome(&rig.send("DELETE", &id, Value::Null)), "Succeeded");
    assert_eq!((rig.send("DELETE", &id, Value::Null).status, rig.snapshots()), (204, vec![]));
}

#[test]
fn a_premium_v2_snapshot_fills_in_the_background_and_a_resize_meanwhile_spoils_it() {
    let (rig, id) = (TestService::new(), in_group("snapshots/a"));
    let disk = rig.add_disk(DiskSpec::new("v2").sku(DiskSku::PremiumV2Lrs));
    rig.cut("a", copy_of(&disk)).assert_error(400, "InvalidParameter", "incremental");
    rig.cut("a", incremental(&disk));
    rig.wait(15.0);
    assert_eq!(rig.get(&id).at("/properties/completionPercent"), 50.0);
    rig.restore("early", &id, None).assert_error(409, "Conflict", "not complete");
    rig.wait(15.0);
    assert_eq!(rig.restore("late", &id, None).status, 202);

    assert_eq!(["b", "c", "d", "e"].map(|name| rig.cut(name, incremental(&disk)).status), [202, 202, 202, 409]);
    rig.wait(3.0);
    rig.outcome(&rig.resize(&disk, 64));
    assert_eq!(rig.snapshots().iter().map(|it| it.ready).collect::<Vec<_>>(), [true, false, false, false]);
    assert_eq!(rig.get(in_group("snapshots/b")).at("/properties/provisioningState"), "Failed");
}

#[test]
fn under_call_limits_a_disk_has_seven_incremental_snapshots_in_five_minutes() {
    let rig = TestService::new();
    let [disk, other] = rig.disks();
    rig.configure(|options| options.throttling = Throttling::enforced());
    assert!((0..7).all(|number| rig.cut(&format!("s{number}"), incremental(&disk)).status == 202));
    assert_eq!([&disk, &other].map(|disk| rig.cut("next", incremental(disk)).status), [429, 202]);
    rig.wait(300.0);
    assert_eq!(rig.cut("later", incremental(&disk)).status, 202);
}

#[test]
fn a_copy_is_no_smaller_than_its_source_and_a_clone_stays_in_its_zone() {
    let rig = TestService::new();
    let disk = rig.add_disk(DiskSpec::new("zonal").zone("1"));
    rig.restore("small", &disk, Some(31)).assert_error(400, "InvalidParameter", "32 GB");
    let in_zone_2 = |source| rig.send("PUT", &in_group("disks/b"), with(copy_of(source), "zones", json!(["2"])));
    in_zone_2(&disk).assert_error(400, "InvalidParameter", "zone of its source");
    let snapshot = rig.add_snapshot("a", &disk).unwrap();
    assert_eq!(in_zone_2(&snapshot).at("/properties/diskSizeGB"), 32);
}

#[test]
fn backed_copies_hold_the_data_of_their_moment_and_stay_sparse() {
    let (rig, dir) = (TestService::new(), tempfile::tempdir().unwrap());
    rig.now().model.fabric.backing = Some(backing::Backing::new(dir.path()).unwrap());
    let [disk] = rig.disks();
    let open = |id: &str| File::options().read(true).write(true).open(rig.disk_file(id).unwrap()).unwrap();
    let places = [0, 5 << 30, (32 << 30) - 3];
    let write = |text: &[u8]| places.iter().for_each(|at| open(&disk).write_all_at(text, *at).unwrap());
    write(b"old");
    // Of the same name as its disk.
    let snapshot = rig.add_snapshot("disk-0", &disk).unwrap();
    write(b"new");
    for first in
        [rig.restore("restored", &snapshot, Some(40)), rig.restore("clone", &disk, None), rig.resize(&disk, 50)]
    {
        assert_eq!(rig.outcome(&first), "Succeeded");
    }
    rig.delete_snapshot(&snapshot);
    assert!(!rig.disk_file(&snapshot).unwrap().exists());

    for (name, text, gib) in [("restored", b"old", 40), ("clone", b"new", 32), ("disk-0", b"new", 50)] {
        let (file, mut read) = (open(&in_group(&format!("disks/{name}"))), [0; 3]);
        assert!(places.iter().all(|at| file.read_exact_at(&mut read, *at).is_ok() && read == *text), "{name}");
        let made = file.metadata().unwrap();
        assert!(made.len() == gib << 30 && made.blocks() < 1 << 16, "{name}: {made:?}");
    }
    assert_eq!(rig.backing_failures(), [""; 0]);
}
