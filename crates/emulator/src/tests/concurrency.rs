//! Two writers, one VM or one disk.

use super::*;

#[test]
fn a_second_write_conflicts_while_the_first_runs() {
    let rig = TestService::new();
    let (vm, [one, two]) = (rig.plain_vm("a"), rig.disks());
    let first = rig.post_attach(&vm, &[&one]);
    rig.post_attach(&vm, &[&two]).assert_error(409, "Conflict", "concurrent request");
    assert_eq!(rig.outcome(&first), "Succeeded");
    assert_eq!(rig.real(&vm), [one]);
}

#[test]
fn a_preempted_operation_is_canceled_but_its_change_is_carried_out() {
    let rig = TestService::new();
    rig.switch(|it| it.concurrent_update = Concurrent::Preempt);
    let (vm, [one, two]) = (rig.plain_vm("a"), rig.disks());
    let (first, second) = (rig.post_attach(&vm, &[&one]), rig.post_attach(&vm, &[&two]));
    assert_eq!(rig.status(&first), "Canceled OperationPreempted");
    assert_eq!(rig.outcome(&second), "Succeeded");
    assert_eq!(rig.real(&vm), [one, two]);
}

#[test]
fn a_stale_list_undoes_another_writer_and_cannot_revive_a_leaving_disk() {
    let rig = TestService::new();
    rig.switch(|it| it.concurrent_update = Concurrent::Preempt);
    let (vm, [one, two]) = (rig.plain_vm("a"), rig.disks());
    rig.put_list(&vm, &[entry(&one, 0)]);
    let stale = rig.put_list(&vm, &[entry(&two, 1)]);
    rig.put_list(&vm, &[entry(&one, 0)]).assert_error(409, "AttachDiskWhileBeingDetached", "being detached");
    assert_eq!(rig.outcome(&stale), "Succeeded");
    assert_eq!(rig.real(&vm), [two]);
}

#[test]
fn a_forced_detach_overtakes_a_pending_detach_but_not_other_work() {
    let rig = TestService::new();
    let (vm, [disk, other]) = (rig.plain_vm("a"), rig.disks());
    rig.attach(&vm, &disk).unwrap();
    rig.attach(&vm, &other).unwrap();
    let gentle = rig.post_detach(&vm, &disk);
    rig.post_force(&vm, &other).assert_error(409, "Conflict", "");
    let forced = rig.post_force(&vm, &disk);
    rig.wait(1.0);
    assert_eq!([rig.status(&gentle), rig.status(&forced)], ["Canceled OperationPreempted", "Succeeded"]);
    assert_eq!(rig.history().pop().map(|moment| (moment.kind, moment.disk)), Some((MomentKind::ForceDetached, disk)));
    assert_eq!(rig.vm_model(&vm).unwrap().state, ProvisioningState::Succeeded);
}

#[test]
fn the_etag_rises_on_acceptance_and_when_a_detach_ends() {
    let rig = TestService::new();
    let (vm, [disk]) = (rig.plain_vm("a"), rig.disks());
    let mut etags = vec![rig.get(&vm).at("/etag")];
    for entries in [entry(&disk, 0), leaving(&disk, 0)] {
        etags.push(json!(rig.put_list(&vm, &[entries]).get("etag")));
        rig.wait(10.0);
        etags.push(rig.get(&vm).at("/etag"));
    }
    assert_eq!(etags, ["\"1\"", "\"2\"", "\"2\"", "\"3\"", "\"4\""]);
}

#[test]
fn if_match_guards_a_vm_but_not_a_uniform_instance_whose_etag_is_stuck() {
    let rig = TestService::new();
    let guarded = |vm: &Vm| {
        let [disk] = rig.disks();
        let etag = rig.get(vm).get("etag").unwrap().to_owned();
        rig.attach(vm, &disk).unwrap();
        rig.detach(vm, &disk).unwrap();
        let headers = [rig.headers(), vec![("if-match", &etag)]].concat();
        rig.raw("PUT", &versioned(&vm.id), &headers, &list(&[]).to_string())
    };
    guarded(&rig.plain_vm("a")).assert_error(412, "PreconditionFailed", "does not match etag");
    assert_eq!(guarded(&rig.add_vm(VmSpec::uniform("pool", 0))).status, 200);
    rig.switch(|it| it.uniform_etag = UniformEtag::Counts);
    assert_eq!(guarded(&rig.add_vm(VmSpec::uniform("pool", 1))).status, 412);
}

#[test]
fn an_unshared_disk_is_refused_to_others_from_its_attach_to_the_end_of_its_detach() {
    let rig = TestService::new();
    let (a, b, [disk]) = (rig.plain_vm("a"), rig.plain_vm("b"), rig.disks());
    let refused = || rig.post_attach(&b, &[&disk]).assert_error(409, "ConflictingUserInput", &a.id);
    rig.post_attach(&a, &[&disk]);
    refused();
    rig.wait(10.0);
    refused();
    rig.post_detach(&a, &disk);
    refused();
    rig.wait(10.0);
    assert_eq!(rig.outcome(&rig.post_attach(&b, &[&disk])), "Succeeded");
}

#[test]
fn operations_on_a_shared_disk_may_not_overlap_unless_forced() {
    let rig = TestService::new();
    let [a, b, c] = ["a", "b", "c"].map(|name| rig.plain_vm(name));
    let disk = rig.add_disk(DiskSpec::new("shared").max_shares(3));
    rig.attach(&c, &disk).unwrap();
    rig.post_attach(&a, &[&disk]);
    rig.post_attach(&b, &[&disk]).assert_error(409, "OperationNotAllowed", "used by another operation");
    rig.post_detach(&c, &disk).assert_error(409, "OperationNotAllowed", "used by another operation");
    assert_eq!(rig.outcome(&rig.post_force(&c, &disk)), "Succeeded");
    assert_eq!(rig.outcome(&rig.post_attach(&b, &[&disk])), "Succeeded");
}

#[test]
fn racing_attaches_never_exceed_max_shares() {
    let rig = TestService::new();
    rig.switch(|it| it.shared_disk_overlap = true);
    let disk = rig.add_disk(DiskSpec::new("shared").max_shares(2));
    let replies = ["a", "b", "c"].map(|name| {
        rig.wait(0.1);
        rig.post_attach(&rig.plain_vm(name), &[&disk])
    });
    assert_eq!(replies.map(|first| rig.outcome(&first)), ["Succeeded", "Succeeded", "Failed OperationNotAllowed"]);
    assert_eq!(rig.holders(&disk).len(), 2);
    rig.post_attach(&rig.plain_vm("d"), &[&disk]).assert_error(409, "OperationNotAllowed", "maxShares");
}
