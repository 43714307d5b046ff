//! Attaching and detaching, by list and by POST, and the operations that follow.

use super::*;

#[test]
fn a_disk_is_listed_at_once_and_attached_only_later() {
    let rig = TestService::new();
    let (vm, [disk]) = (rig.plain_vm("a"), rig.disks());
    let first = rig.put_list(&vm, &[entry(&disk, 3)]);
    assert_eq!((first.status, first.get("retry-after"), first.get("location")), (200, Some("4"), None));
    assert_eq!(first.delay, Duration::from_millis(300));
    assert_eq!(first.at("/properties/provisioningState"), "Updating");
    assert_eq!(first.at("/properties/storageProfile/dataDisks/0/managedDisk/id"), disk);

    rig.wait(6.0);
    assert!(!rig.is_attached(&vm, &disk));
    assert_eq!(rig.get(&disk).at("/properties/diskState"), "Unattached");
    assert_eq!(rig.get(first.get("azure-asyncoperation").unwrap()).get("retry-after"), Some("2"));

    rig.wait(2.0);
    assert_eq!(rig.holders(&disk), [Attachment { disk: disk.clone(), vm: vm.id.clone(), lun: 3 }]);
    assert_eq!(rig.status(&first), "InProgress");

    rig.wait(0.5);
    assert_eq!(rig.status(&first), "Succeeded");
    assert_eq!(rig.get(&vm).at("/properties/provisioningState"), "Succeeded");
    assert_eq!(rig.get(&disk).at("/managedBy"), vm.id);
}

#[test]
fn a_disk_left_out_of_the_list_is_flagged_and_then_detached() {
    let rig = TestService::new();
    let (vm, [kept, omitted]) = (rig.plain_vm("a"), rig.disks());
    rig.attach(&vm, &kept).unwrap();
    rig.attach(&vm, &omitted).unwrap();
    let first = rig.send("PATCH", &vm.id, list(&[entry(&kept, 0)]));
    assert_eq!(first.at("/properties/storageProfile/dataDisks/1/toBeDetached"), true);
    rig.wait(6.4);
    assert!(rig.is_attached(&vm, &omitted));
    rig.wait(0.2);
    assert_eq!((rig.listed(&vm), rig.real(&vm)), (vec![kept.clone()], vec![kept]));
}

#[test]
fn an_update_with_no_list_keeps_the_disks_and_an_empty_list_drops_them() {
    let rig = TestService::new();
    let (vm, [disk]) = (rig.plain_vm("a"), rig.disks());
    rig.attach(&vm, &disk).unwrap();
    assert_eq!(rig.outcome(&rig.send("PATCH", &vm.id, json!({}))), "Succeeded");
    assert!(rig.is_attached(&vm, &disk));
    assert_eq!(rig.outcome(&rig.put_list(&vm, &[])), "Succeeded");
    assert!(!rig.is_attached(&vm, &disk));
}

#[test]
fn the_post_leaves_unnamed_disks_alone_on_every_kind_of_vm() {
    for spec in [VmSpec::standalone("a"), VmSpec::uniform("pool", 7), VmSpec::flexible("flex", "flex_1a2b")] {
        let rig = TestService::new();
        let (vm, [old, new]) = (rig.add_vm(spec), rig.disks());
        rig.attach_at(&vm, &old, 1).unwrap();
        let first = rig.post_attach(&vm, &[&new]);
        assert_eq!((first.status, first.at("/dataDisks/1/lun")), (200, json!(0)));
        assert_eq!(rig.outcome(&first), "Succeeded");
        assert_eq!(rig.real(&vm), [&*new, &old]);
        assert_eq!(rig.outcome(&rig.post_detach(&vm, &old)), "Succeeded");
        assert_eq!(rig.real(&vm), [new]);
    }
}

#[test]
fn a_location_url_answers_202_until_it_has_the_result() {
    let rig = TestService::new();
    rig.switch(|it| it.first_reply = FirstReply::LocationOnly);
    let (vm, [disk]) = (rig.add_vm(VmSpec::uniform("pool", 0)), rig.disks());
    let first = rig.post_attach(&vm, &[&disk]);
    assert_eq!((first.status, first.get("azure-asyncoperation"), &first.body), (202, None, &None));
    let running = rig.get(first.get("location").unwrap());
    assert_eq!(running.status, 202);
    rig.wait(9.0);
    assert_eq!(rig.get(running.get("location").unwrap()).at("/dataDisks/0/managedDisk/id"), disk);

    rig.inject(Fault::fail_operation(ArmError::internal()));
    let first = rig.put_list(&vm, &[]);
    assert_eq!((first.status, first.at("/instanceId")), (202, json!("0")));
    rig.wait(9.0);
    rig.get(first.get("location").unwrap()).assert_error(500, "InternalExecutionError", "");
}

#[test]
fn an_operation_url_is_long_works_only_verbatim_and_can_expire() {
    let rig = TestService::new();
    rig.switch(|it| it.operation_lifetime = Some(Duration::from_secs(60)));
    let first = rig.put_list(&rig.plain_vm("a"), &[]);
    let url = first.get("azure-asyncoperation").unwrap();
    assert!((3000..4096).contains(&url.len()), "{}", url.len());
    assert_eq!(rig.get(&url[..2048]).status, 400);
    rig.wait(60.0);
    assert_eq!(rig.status(&first), "Succeeded");
    rig.wait(2.0);
    assert_eq!(rig.get(url).status, 404);
}

#[test]
fn repeating_a_post_is_rejected_or_harmless_by_switch() {
    let rig = TestService::new();
    let (vm, [on, off]) = (rig.plain_vm("a"), rig.disks());
    rig.attach(&vm, &on).unwrap();
    rig.post_attach(&vm, &[&on]).assert_error(409, "ConflictingUserInput", "already attached to VM");
    rig.post_detach(&vm, &off).assert_error(400, "DetachUnattachedDisk", "disk-1");

    rig.switch(|it| (it.repeated_attach, it.repeated_detach) = (Repeat::Succeeds, Repeat::Succeeds));
    assert_eq!(rig.outcome(&rig.post_attach(&vm, &[&on])), "Succeeded");
    assert_eq!(rig.outcome(&rig.post_detach(&vm, &off)), "Succeeded");
    assert_eq!(rig.history().len(), 1);
    rig.put_list(&vm, &[entry(&on, 0), leaving(&off, 1)]).assert_error(400, "DetachUnattachedDisk", "disk-1");
}

#[test]
fn where_the_post_is_refused_a_list_update_still_works() {
    let rig = TestService::new();
    let (vm, [disk]) = (rig.plain_vm("a"), rig.disks());
    rig.switch(|it| it.post = Post::Forbidden);
    rig.post_attach(&vm, &[&disk]).assert_error(403, "AuthorizationFailed", "attachDetachDataDisks/action");
    rig.switch(|it| it.post = Post::Unsupported);
    rig.post_attach(&vm, &[&disk]).assert_error(400, "NoRegisteredProviderFound", "attachDetachDataDisks");
    assert_eq!(rig.outcome(&rig.put_list(&vm, &[entry(&disk, 0)])), "Succeeded");
}

#[test]
fn old_api_versions_lack_the_newer_features() {
    let rig = TestService::new();
    let (vm, [disk]) = (rig.plain_vm("a"), rig.disks());
    let at = |version: &str| format!("{}?api-version={version}", vm.id);
    let forced = with(leaving(&disk, 0), "detachOption", "ForceDetach");
    rig.send("PATCH", &at("2018-10-01"), list(&[leaving(&disk, 0)])).assert_error(400, "BadRequest", "toBeDetached");
    rig.send("PATCH", &at("2020-06-01"), list(&[forced])).assert_error(400, "BadRequest", "detachOption");
    assert_eq!(rig.get(at("2022-03-01")).get("etag"), None);
    let post = format!("{}/attachDetachDataDisks?api-version=2022-03-01", vm.id);
    rig.send("POST", &post, json!({})).assert_error(400, "NoRegisteredProviderFound", "2022-03-01");
}

#[test]
fn a_malformed_write_is_refused_and_changes_nothing() {
    let rig = TestService::new();
    let (vm, [disk]) = (rig.plain_vm("a"), rig.disks());
    let before = rig.vm_model(&vm);
    rig.send("PUT", &vm.id, json!({})).assert_error(400, "LocationRequired", "");
    rig.raw("PUT", &versioned(&vm.id), &rig.headers(), "{").assert_error(400, "InvalidRequestContent", "");
    rig.raw("PUT", &versioned(&vm.id), &rig.headers()[..1], "{}").assert_error(415, "UnsupportedMediaType", "");
    rig.put_list(&vm, &[entry("disk-0", 0)]).assert_error(400, "LinkedInvalidPropertyId", "disk-0");
    rig.put_list(&vm, &[entry(&disk, 0), entry(&disk, 1)]).assert_error(400, "InvalidParameter", "more than once");
    let unflagged = with(entry(&disk, 0), "detachOption", "ForceDetach");
    rig.put_list(&vm, &[unflagged]).assert_error(400, "InvalidParameter", "toBeDetached");
    rig.post(&vm, json!({})).assert_error(400, "InvalidParameter", "At least one");
    assert_eq!(rig.vm_model(&vm), before);
}

#[test]
fn the_journal_says_what_a_list_meant_in_the_spelling_of_the_world() {
    let rig = TestService::new();
    let (vm, [kept, omitted, forced, new]) = (rig.plain_vm("a"), rig.disks());
    for disk in [&kept, &omitted, &forced] {
        rig.attach(&vm, disk).unwrap();
    }
    let flagged = with(leaving(&forced, 2), "detachOption", "ForceDetach");
    let first =
        rig.send("PUT", &vm.id.to_lowercase(), list(&[entry(&kept, 0), flagged, entry(&new.to_lowercase(), 3)]));
    rig.status(&first);
    let [update, poll] = &rig.drain_journal()[..] else { panic!("out-of-band attaches are not calls") };
    assert_eq!((update.kind, update.status, update.vm.as_ref()), (CallKind::VmUpdate, 200, Some(&vm.id)));
    assert_eq!((&update.attached, &update.forced), (&vec![new], &vec![forced.clone()]));
    assert_eq!(update.detached, [forced, omitted]);
    assert_eq!((poll.kind, poll.vm.as_ref()), (CallKind::Poll, Some(&vm.id)));
    assert!(rig.journal().is_empty());
}

#[test]
fn the_degraded_profile_takes_30_to_120_seconds_and_hangs_some_detaches() {
    let rig = TestService::new();
    rig.set_profile("degraded".parse().unwrap());
    let (vm, [disk]) = (rig.plain_vm("a"), rig.disks());
    let (mut slow, mut hung) = (0, 0);
    for _ in 0..100 {
        rig.attach(&vm, &disk).unwrap();
        let first = rig.post_detach(&vm, &disk);
        rig.wait(29.0);
        assert_eq!(rig.status(&first), "InProgress");
        rig.wait(46.0);
        slow += usize::from(rig.status(&first) == "InProgress");
        rig.wait(45.0);
        if rig.status(&first) == "InProgress" {
            hung += 1;
            assert_eq!(rig.outcome(&rig.post_force(&vm, &disk)), "Succeeded");
        }
    }
    assert!((35..75).contains(&slow) && (3..20).contains(&hung), "{slow} slow, {hung} hung");
}

#[test]
fn profiles_parse_from_the_names_that_they_print() {
    for profile in [Profile::Instant, Profile::Recorded, Profile::ScaleSet, Profile::Degraded] {
        assert_eq!(profile.to_string().parse::<Profile>().unwrap(), profile);
    }
    assert!("fast".parse::<Profile>().unwrap_err().to_string().contains("scale-set"));
}
