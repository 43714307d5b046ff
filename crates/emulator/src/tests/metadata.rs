//! What a VM reads about itself.

use super::*;

const ASK: &str = "metadata/instance?api-version=2021-10-01";

fn ask(rig: &TestService, path: &str, with_header: bool) -> Reply {
    let headers = with_header.then(|| ("metadata".parse().unwrap(), "true".parse().unwrap())).into_iter().collect();
    let request = Request::new("GET".parse().unwrap(), &path.parse().unwrap(), headers, Vec::new());
    rig.now().instance_metadata(&request)
}

#[test]
fn each_vm_reads_its_own_names_and_disks_with_numbers_as_strings() {
    let rig = TestService::new();
    let (plain, [disk]) = (rig.plain_vm("a"), rig.disks());
    let instance = rig.add_vm(VmSpec::uniform("pool", 3).zone("2"));
    rig.attach_at(&plain, &disk, 7).unwrap();

    let own = ask(&rig, &format!("/a/{ASK}"), true);
    assert_eq!(own.at("/compute/storageProfile/dataDisks/0/lun"), "7");
    assert_eq!(own.at("/compute/storageProfile/dataDisks/0/managedDisk/id"), disk);
    assert_eq!((own.at("/compute/zone"), own.at("/compute/vmScaleSetName")), (json!(""), json!("")));

    let other = ask(&rig, "/pool000003/metadata/instance/compute?api-version=2021-10-01", true);
    assert_eq!((other.at("/resourceId"), other.at("/vmId")), (json!(instance.id), json!(instance.vm_id)));
    assert_eq!((other.at("/zone"), other.at("/storageProfile/dataDisks")), (json!("2"), json!([])));
}

#[test]
fn metadata_needs_the_header_a_version_and_a_known_vm() {
    let rig = TestService::new();
    rig.plain_vm("a");
    assert_eq!(ask(&rig, &format!("/a/{ASK}"), false).status, 400);
    assert_eq!(ask(&rig, "/a/metadata/instance", true).status, 400);
    assert_eq!(ask(&rig, &format!("/b/{ASK}"), true).status, 404);
    assert_eq!(ask(&rig, &format!("/{ASK}"), true).status, 404);
}

#[test]
fn a_vm_gets_five_metadata_answers_a_second() {
    let rig = TestService::new();
    let status = |vm: &Vm| ask(&rig, &format!("/{}/{ASK}", vm.computer_name), true).status;
    let (busy, quiet) = (rig.plain_vm("a"), rig.plain_vm("b"));
    assert_eq!([&busy; 6].map(status), [200, 200, 200, 200, 200, 429]);
    assert_eq!(status(&quiet), 200);
    rig.wait(1.0);
    assert_eq!(status(&busy), 200);
}
