//! Injected faults.

use super::*;

#[test]
fn a_fault_hits_only_the_calls_that_it_names_and_only_so_often() {
    let rig = TestService::new();
    rig.set_profile(Profile::Instant);
    let (a, b, [one, two, three]) = (rig.plain_vm("a"), rig.plain_vm("b"), rig.disks());
    let error = ArmError::throttled("UpdateVMResource", 7);
    let fault = rig.inject(Fault::reject(error).vm(a.id.to_uppercase()).attaching(&one).times(2));
    let spared = [
        rig.get(&a),
        rig.post_attach(&a, &[&two]),
        rig.post_attach(&b, &[&one]),
        rig.post_detach(&b, &one),
        rig.get(&one),
    ];
    assert_eq!(spared.map(|reply| reply.status), [200; 5]);
    let tries = [(); 3].map(|()| rig.post_attach(&a, &[&three, &one]));
    assert_eq!(tries.each_ref().map(|reply| reply.status), [429, 429, 200]);
    assert_eq!((tries[0].get("retry-after"), fault.hits()), (Some("7"), 2));
}

#[test]
fn reads_can_be_failed_until_the_faults_are_cleared() {
    let rig = TestService::new();
    let [one, two] = rig.disks();
    rig.inject(Fault::reject(ArmError::internal()).on(CallKind::Read).disk(&one));
    assert_eq!([&one, &two, &one].map(|disk| rig.get(disk).status), [500, 200, 500]);
    rig.clear_faults();
    assert_eq!(rig.get(&one).status, 200);
}

#[test]
fn a_failed_attach_stays_listed_and_an_empty_update_re_drives_it() {
    let rig = TestService::new();
    let (vm, [disk]) = (rig.plain_vm("a"), rig.disks());
    rig.inject(Fault::fail_operation(ArmError::internal()).once());
    assert_eq!(rig.post_attach(&vm, &[&in_group("disks/missing")]).status, 404, "a refusal does not use the fault up");
    assert_eq!(rig.outcome(&rig.post_attach(&vm, &[&disk])), "Failed InternalExecutionError");
    assert_eq!((rig.listed(&vm), rig.real(&vm)), (vec![disk.clone()], vec![]));
    assert_eq!(rig.get(&vm).at("/properties/provisioningState"), "Failed");
    assert_eq!(rig.outcome(&rig.send("PATCH", &vm.id, json!({}))), "Succeeded");
    assert_eq!(rig.real(&vm), [disk]);
}

#[test]
fn a_poisoned_disk_fails_every_update_until_it_is_taken_out() {
    for (rule, spares_others) in [(BadDisk::RejectsBatch, false), (BadDisk::FailsAlone, true)] {
        let rig = TestService::new();
        rig.switch(|it| it.bad_disk = rule);
        let (vm, [bad, good]) = (rig.plain_vm("a"), rig.disks());
        rig.inject(Fault::poisoned_disk(&bad));
        assert_eq!(rig.outcome(&rig.post_attach(&vm, &[&bad])), "Failed AttachDiskFailed");
        assert_eq!(rig.outcome(&rig.post_attach(&vm, &[&good])), "Failed AttachDiskFailed");
        assert_eq!(rig.is_attached(&vm, &good), spares_others);
        assert_eq!(rig.outcome(&rig.post_detach(&vm, &bad)), "Succeeded");
        assert_eq!(rig.real(&vm), [good]);
    }
}

#[test]
fn a_call_can_take_effect_although_its_answer_is_an_error_or_is_lost() {
    let cases = [
        (Fault::error_after_effect(), 500, true),
        (Fault::drop_after_effect(), 0, true),
        (Fault::drop_request(), 0, false),
    ];
    for (fault, status, takes_effect) in cases {
        let rig = TestService::new();
        let (vm, [disk]) = (rig.plain_vm("a"), rig.disks());
        rig.inject(fault);
        let reply = rig.post_attach(&vm, &[&disk]);
        assert_eq!((reply.status, reply.get("azure-asyncoperation"), rig.journal()[0].status), (status, None, status));
        rig.wait(10.0);
        assert_eq!(rig.is_attached(&vm, &disk), takes_effect);
    }
}

#[test]
fn a_held_operation_ends_on_release_with_its_work_done_before_or_after() {
    for (fault, done_before) in [(Fault::hold_operation(), false), (Fault::hold_result(), true)] {
        let rig = TestService::new();
        let (vm, [disk]) = (rig.plain_vm("a"), rig.disks());
        let held = rig.inject(fault.once());
        let first = rig.post_attach(&vm, &[&disk]);
        assert_eq!((&*rig.outcome(&first), rig.is_attached(&vm, &disk)), ("InProgress", done_before));
        held.release();
        assert_eq!((&*rig.status(&first), rig.is_attached(&vm, &disk)), ("Succeeded", true));
        assert_eq!(rig.history()[0].at == rig.journal().pop().unwrap().at, !done_before);
    }
}

#[test]
fn a_held_request_lands_on_release_after_later_ones() {
    let rig = TestService::new();
    let (vm, [late, prompt]) = (rig.plain_vm("a"), rig.disks());
    let held = rig.inject(Fault::hold_request().once());
    drop(rig.submit("PUT", &versioned(&vm.id), &rig.headers(), &list(&[entry(&late, 1)]).to_string()));
    assert_eq!((held.hits(), rig.listed(&vm), rig.journal().len()), (1, vec![], 0));
    rig.outcome(&rig.post_attach(&vm, &[&prompt]));
    held.release();
    assert_eq!(rig.journal().pop().unwrap().detached, [prompt]);
    rig.wait(10.0);
    assert_eq!(rig.real(&vm), [late]);
}

#[test]
fn a_hanging_detach_ends_only_when_it_is_forced() {
    let rig = TestService::new();
    let (vm, [disk]) = (rig.plain_vm("a"), rig.disks());
    rig.inject(Fault::hang_detach().disk(&disk));
    assert_eq!(rig.outcome(&rig.post_attach(&vm, &[&disk])), "Succeeded");
    assert_eq!(rig.outcome(&rig.post_detach(&vm, &disk)), "InProgress");
    assert!(rig.is_attached(&vm, &disk));
    let forced = with(leaving(&disk, 0), "detachOption", "ForceDetach");
    assert_eq!(rig.outcome(&rig.put_list(&vm, &[forced])), "Succeeded");
    assert!(!rig.is_attached(&vm, &disk));
}

#[test]
fn the_journal_keeps_only_the_newest_entries() {
    let mut log = journal::Recent::default();
    let dropped: Vec<_> = (0..100_002).filter_map(|n| log.push(n)).collect();
    assert_eq!((dropped, log.to_vec().len()), (vec![0, 1], 100_000));
}
