//! Reading: retries, surveys, finding a node's VM, and the SKU list.

use futures::future::join_all;

use super::*;

#[tokio::test]
async fn a_read_is_tried_three_times_and_no_more() {
    let rig = AttachFixture::new().await;
    rig.inject(Fault::drop_request().on(CallKind::Read).once());
    rig.inject(Fault::reject(ArmError::internal()).on(CallKind::Read).once());
    rig.read(&rig.vm).await;
    assert_eq!(rig.statuses(CallKind::Read), [0, 500, 200]);

    let outage = rig.inject(Fault::reject(ArmError::internal()).on(CallKind::Read));
    assert_eq!(kind(rig.cloud.disk(&DiskId::new(&rig.disk), Primary).await), Some(ErrorKind::Retryable));
    assert_eq!(outage.hits(), 3);
}

#[tokio::test]
async fn only_arms_own_not_found_means_absent() {
    let rig = AttachFixture::new().await;
    let read = async |status, code| {
        rig.inject(Fault::reject(ArmError::new(status, code, "Not found.")).on(CallKind::Read).once());
        rig.cloud.disk(&DiskId::new(&rig.disk), Primary).await
    };
    for code in ["ResourceNotFound", "ResourceGroupNotFound", "ParentResourceNotFound", "NotFound"] {
        assert_eq!(read(404, code).await, Ok(None));
    }
    for (status, code) in [(404, "SubscriptionNotFound"), (404, "NoRoute"), (404, ""), (400, "ResourceNotFound")] {
        assert!(read(status, code).await.is_err(), "{status} {code}");
    }
}

#[tokio::test]
async fn a_survey_lists_each_group_and_scale_set_page_by_page() {
    let rig = AttachFixture::new().await;
    rig.configure(|options| options.page_size = 4);
    let specs = (0..7).flat_map(|number| {
        let elsewhere = VmSpec::standalone(format!("vm-{number}")).resource_group("Elsewhere");
        [VmSpec::uniform("Pool", number), VmSpec::flexible("Flex", format!("flex-{number}")), elsewhere]
    });
    let vms: Vec<_> = specs.map(|spec| rig.add_vm(spec)).collect();
    let list_vms = rig.cloud.list_vms(&vms.iter().map(|vm| VmId::new(&vm.id)).collect::<Vec<_>>()).await;
    let seen: Vec<_> = list_vms.into_iter().map(|(_, vm)| vm.unwrap().unwrap().unique_id).collect();
    assert_eq!(seen, vms.into_iter().map(|vm| vm.vm_id).collect::<Vec<_>>());
    assert_eq!(rig.statuses(CallKind::Read), [200; 6]);
}

#[tokio::test]
async fn a_burst_is_listed_only_while_that_takes_at_most_half_as_many_calls() {
    let rig = AttachFixture::new().await;
    rig.configure(|options| options.page_size = 10);
    let disks = Vec::from_iter((0..39).map(|number| rig.add_disk(DiskSpec::new(format!("disk-{number:02}")))));
    rig.attach(&rig.vm, &disks[0]).unwrap();
    let list_every = async |nth| {
        let wanted = Vec::from_iter(disks.iter().step_by(nth).map(|disk| DiskId::new(disk)));
        let (found, _) = rig.cloud.list_for_burst(&wanted, &[], Primary).await;
        (found, rig.drain_journal().iter().filter(|call| call.kind == CallKind::Read).count())
    };
    // Four disks are worth two of the four pages. After that the list is known to be longer.
    let (found, calls) = list_every(10).await;
    assert_eq!((found.len(), calls), (2, 2));
    assert_eq!(list_every(10).await, (vec![], 0));
    let (found, calls) = list_every(5).await;
    assert_eq!((found.len(), calls), (8, 4));
    assert_eq!(found[0].attached_to, [VmId::new(&rig.vm.id)]);

    rig.inject(Fault::reject(ArmError::forbidden("read", "the list")).on(CallKind::Read).once());
    assert_eq!(rig.cloud.fewest_to_list(&found[0].id, Primary), Some(8));
    assert!(list_every(5).await.0.is_empty() && rig.cloud.fewest_to_list(&found[0].id, Primary).is_none());
}

#[tokio::test]
async fn one_scale_set_that_cannot_be_listed_does_not_hide_the_others() {
    let rig = AttachFixture::new().await;
    let specs = [("a", 0), ("a", 1), ("b", 0), ("b", 1)].map(|(set, number)| VmSpec::uniform(set, number));
    let ids = specs.map(|spec| VmId::new(&rig.add_vm(spec).id));
    rig.inject(Fault::reject(ArmError::forbidden("read", "one of them")).on(CallKind::Read).once());
    let readable: Vec<_> = rig.cloud.list_vms(&ids).await.iter().map(|(_, vm)| matches!(vm, Ok(Some(_)))).collect();
    assert!(readable == [true, true, false, false] || readable == [false, false, true, true], "{readable:?}");
}

#[tokio::test]
async fn a_node_is_found_by_host_name_or_vm_name_and_never_guessed() {
    let rig = AttachFixture::new().await;
    let instance = rig.add_vm(VmSpec::uniform("Pool", 71));
    rig.add_vm(VmSpec::uniform("Unrelated", 0));
    let find = async |name| rig.cloud.find_vm(name, Primary).await;
    assert_eq!(find("pool00001z").await, Ok(Some(VmId::new(&instance.id))));
    assert_eq!(find("pool_71").await, Ok(Some(VmId::new(&instance.id))));
    assert_eq!(find("node-a").await, Ok(Some(VmId::new(&rig.vm.id))));
    assert_eq!(find("pool000000").await, Ok(None));
    assert!(!rig.journal().iter().any(|call| call.path.contains("unrelated")));

    rig.add_vm(VmSpec::standalone("impostor").computer_name("node-a"));
    assert_eq!(kind(find("node-a").await), Some(ErrorKind::Final));
    assert_eq!(kind(find("../disks/data-1").await), Some(ErrorKind::Final));
}

#[tokio::test]
async fn a_wrong_resource_group_is_an_error_and_not_a_missing_node() {
    let switches = Switches { resource_group_not_found: true, ..Switches::default() };
    let test_cloud = TestCloud::new(Options { switches, ..Options::default() }).await;
    let rig = AttachFixture::on(test_cloud, json!({"resourceGroup": "typo"})).await;
    let error = rig.cloud.find_vm("node-a", Primary).await.unwrap_err();
    assert!(error.message.contains("resourceGroup"), "{error}");
}

fn sku_calls(rig: &AttachFixture) -> usize {
    rig.journal().iter().filter(|call| call.path.ends_with("/skus")).count()
}

/// A caller may be told `None` while the list is still on its way.
async fn eventual_slots(rig: &AttachFixture, vm: &Vm) -> u32 {
    let asking = async {
        loop {
            match rig.slots(vm).await {
                Some(slots) => return slots,
                None => tokio::time::sleep(Duration::from_millis(5)).await,
            }
        }
    };
    tokio::time::timeout(Duration::from_secs(60), asking).await.unwrap()
}

#[tokio::test]
async fn many_callers_share_one_fetch_of_the_sku_list_even_without_a_configured_location() {
    let rig = AttachFixture::on(TestCloud::new(Options::default()).await, json!({"location": null})).await;
    let small = rig.read(&rig.add_vm(VmSpec::uniform("pool", 0).size("Standard_D2s_v5"))).await;
    let unlisted = rig.read(&rig.add_vm(VmSpec::standalone("odd").size("Standard_Odd"))).await;
    assert_eq!(join_all((0..20).map(|_| eventual_slots(&rig, &small))).await, [4; 20]);
    assert_eq!(rig.slots(&rig.read(&rig.vm).await).await, Some(16));
    assert_eq!(rig.slots(&unlisted).await, None);
    assert_eq!(sku_calls(&rig), 1);
}

#[tokio::test]
async fn a_failed_sku_list_gives_no_number_and_is_asked_for_again_only_later() {
    let rig = AttachFixture::new().await;
    let vm = rig.read(&rig.vm).await;
    let refusal = rig.inject(Fault::reject(ArmError::forbidden("skus/read", "/")).on(CallKind::Read).once());
    for _ in 0..3 {
        assert_eq!(rig.slots(&vm).await, None);
        until(|| refusal.hits() > 0).await;
    }
    assert_eq!(sku_calls(&rig), 1);
    pass_time(301).await;
    assert_eq!(eventual_slots(&rig, &vm).await, 16);
}

#[tokio::test]
async fn a_slow_sku_list_holds_up_nobody_and_is_used_when_it_comes() {
    let rig = AttachFixture::new().await;
    let vm = rig.read(&rig.vm).await;
    let slow = rig.inject(Fault::hold_request().on(CallKind::Read));
    let (slots, ()) = tokio::join!(rig.slots(&vm), async {
        until(|| slow.hits() > 0).await;
        pass_time(4).await;
    });
    assert_eq!(slots, None);
    slow.release();
    assert_eq!((eventual_slots(&rig, &vm).await, sku_calls(&rig)), (16, 1));
}

#[tokio::test]
async fn the_probe_is_one_read_that_needs_no_disk_and_fails_without_the_role() {
    let rig = AttachFixture::new().await;
    assert_eq!(rig.cloud.probe().await, Ok(()));
    rig.inject(Fault::reject(ArmError::forbidden("read", "/")).on(CallKind::Read));
    assert_eq!(rig.cloud.probe().await.unwrap_err().code, Code::PermissionDenied);
    assert_eq!(rig.statuses(CallKind::Read), [404, 403]);
}
