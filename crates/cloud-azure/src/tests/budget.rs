//! The call budget against an emulator that enforces Azure's limits.

use diskmoor_emulator::{Bucket, Throttling};
use diskmoor_types::Priority;
use diskmoor_types::Priority::{Background, Fence};
use futures::{StreamExt as _, future::select_all, poll, stream};

use super::*;

async fn enforcing() -> AttachFixture {
    let throttling = Throttling::enforced().counting_refused_calls();
    AttachFixture::on(TestCloud::new(Options { throttling, ..Options::default() }).await, json!({})).await
}

fn refusals(rig: &AttachFixture) -> usize {
    rig.journal().iter().filter(|call| call.status == 429).count()
}

/// Updates the VM until `cloud` says that it would have to wait.
async fn update_while_free(cloud: &AzureCloud, rig: &AttachFixture, priority: Priority) -> usize {
    let mut updates = 0;
    while cloud.update_delay(&VmId::new(&rig.vm.id), priority).is_zero() {
        let attached = rig.is_attached(&rig.vm, &rig.disk);
        let update = if attached { detaching(&rig.disk, false) } else { rig.attaching(&rig.disk, 0).await };
        cloud.update(&rig.read(&rig.vm).await, &update, priority).await.unwrap();
        updates += 1;
        assert!(updates <= 12, "more updates than the bucket holds");
    }
    updates
}

#[tokio::test]
async fn a_burst_larger_than_arms_bucket_meets_no_429() {
    let rig = enforcing().await;
    let disk = DiskId::new(&rig.disk);
    let reads = stream::iter(0..350).map(|_| rig.cloud.disk(&disk, Primary)).buffer_unordered(16);
    assert!(reads.all(async |read| read.is_ok()).await);
    assert_eq!((rig.statuses(CallKind::Read).len(), refusals(&rig)), (350, 0));
}

#[tokio::test]
async fn upkeep_leaves_a_vms_last_updates_to_a_primary_and_the_very_last_to_a_fence() {
    let rig = enforcing().await;
    assert_eq!(update_while_free(&rig.cloud, &rig, Background).await, 9);
    assert_eq!(update_while_free(&rig.cloud, &rig, Primary).await, 2);
    assert_eq!(update_while_free(&rig.cloud, &rig, Fence).await, 1);
    assert_eq!(refusals(&rig), 0);
}

#[tokio::test]
async fn a_successor_learns_from_the_headers_what_its_predecessor_spent() {
    let rig = enforcing().await;
    update_while_free(&rig.cloud, &rig, Background).await;
    let successor = rig.connect(json!({})).await.unwrap();
    assert_eq!(update_while_free(&successor, &rig, Fence).await, 3);
    assert_eq!(refusals(&rig), 0);
}

#[tokio::test]
async fn a_429_pauses_that_vms_updates_and_nothing_else() {
    let rig = AttachFixture::new().await;
    rig.inject(Fault::reject(ArmError::throttled("AttachDetachVMDisksResource", 600)).once());
    let retry_after = Duration::from_secs(600);
    assert_eq!(kind(rig.attach_own().await), Some(ErrorKind::Throttled { retry_after }));
    assert!(matches!(kind(rig.attach_own().await), Some(ErrorKind::Throttled { .. })));
    assert_eq!(rig.writes().len(), 1);

    let other = rig.read(&rig.add_vm(VmSpec::standalone("other"))).await;
    assert!(rig.cloud.update_delay(&VmId::new(&rig.vm.id), Fence) > retry_after / 2);
    assert_eq!(rig.cloud.update_delay(&other.id, Background), Duration::ZERO);
    pass_time(600).await;
    rig.attach_own().await.unwrap();
}

#[tokio::test]
async fn a_429_from_arm_itself_pauses_the_writes_of_every_vm_but_no_read() {
    let rig = AttachFixture::new().await;
    rig.inject(Fault::reject(ArmError::subscription_throttled(600)).once());
    rig.attach_own().await.unwrap_err();
    let other = rig.read(&rig.add_vm(VmSpec::uniform("pool", 0))).await;
    assert!(matches!(
        kind(rig.cloud.update(&other, &Update::default(), Fence).await),
        Some(ErrorKind::Throttled { .. })
    ));
    assert_eq!(rig.writes().len(), 1);
}

/// Starts an attach that has to wait for the budget, does `meanwhile`, and lets the wait end.
async fn attach_after_a_wait(rig: &AttachFixture, meanwhile: impl FnOnce()) -> Result<(), CloudError> {
    rig.inject(Fault::reject(ArmError::subscription_throttled(70)).once());
    let (vm, update) = (rig.read(&rig.vm).await, rig.attaching(&rig.disk, 0).await);
    rig.cloud.update(&vm, &update, Primary).await.unwrap_err();
    rig.drain_journal();
    let mut attach = rig.cloud.update(&vm, &update, Primary);
    assert!(poll!(&mut attach).is_pending());
    meanwhile();
    pass_time(70).await;
    attach.await
}

#[tokio::test]
async fn a_write_that_waited_for_the_budget_does_not_leave_once_authority_is_lost() {
    let rig = AttachFixture::new().await;
    assert_eq!(kind(attach_after_a_wait(&rig, || rig.authority.revoke()).await), Some(ErrorKind::Retryable));
    assert!(rig.journal().is_empty());
}

#[tokio::test]
async fn a_write_that_waited_for_the_budget_does_not_go_to_a_replacement_vm() {
    let rig = AttachFixture::new().await;
    let outcome = attach_after_a_wait(&rig, || drop(rig.replace_vm(&rig.vm))).await;
    assert_eq!((kind(outcome), rig.writes().len()), (Some(ErrorKind::Retryable), 0));
    attach_after_a_wait(&rig, || ()).await.unwrap();
}

#[tokio::test]
async fn updates_that_never_reach_compute_cost_the_vm_nothing() {
    let rig =
        AttachFixture::on(TestCloud::new(Options::default()).await, json!({"disableAzureStackCloud": false})).await;
    let stale = rig.read(&rig.vm).await;
    rig.replace_vm(&rig.vm).unwrap();
    rig.inject(Fault::reject(ArmError::forbidden("write", "the VM")));
    for vm in [stale, rig.read(&rig.vm).await] {
        for _ in 0..9 {
            rig.cloud.update(&vm, &Update::default(), Primary).await.unwrap_err();
        }
        assert_eq!(rig.cloud.update_delay(&vm.id, Background), Duration::ZERO);
    }
    assert_eq!(rig.writes().len(), 9);
}

/// Checks that `fence` is served before `waiting`. Those take up the next refill, which is as long as a call waits, so
/// whoever is last is turned away.
async fn assert_overtakes<T, F>(fence: impl Future<Output = Result<T, CloudError>>, waiting: impl Iterator<Item = F>)
where
    F: Future<Output = Result<T, CloudError>> + Unpin,
{
    let mut waiting = select_all(waiting);
    assert!(poll!(&mut waiting).is_pending());
    tokio::select! {
        outcome = fence => panic!("the fence lost its place: {:?}", kind(outcome)),
        (outcome, ..) = waiting => assert!(matches!(kind(outcome), Some(ErrorKind::Throttled { .. }))),
    }
}

#[tokio::test]
async fn a_fences_detach_power_off_and_read_each_go_ahead_of_calls_that_were_waiting() {
    let rig = enforcing().await;
    let (cloud, other) = (&rig.cloud, rig.add_disk(DiskSpec::new("other")));
    rig.attach_at(&rig.vm, &other, 1).unwrap();
    update_while_free(cloud, &rig, Fence).await;
    let (vm, gentle, forced) = (rig.read(&rig.vm).await, detaching(&other, false), detaching(&other, true));
    assert_overtakes(cloud.update(&vm, &forced, Fence), (0..3).map(|_| cloud.update(&vm, &gentle, Primary))).await;

    let (vm, empty) = (rig.read(&rig.add_vm(VmSpec::standalone("b"))).await, Update::default());
    for _ in 0..12 {
        cloud.update(&vm, &empty, Fence).await.unwrap();
    }
    assert_overtakes(cloud.power_off(&vm.id, None, Fence), (0..3).map(|_| cloud.update(&vm, &empty, Primary))).await;

    let vm = VmId::new(&rig.add_vm(VmSpec::standalone("c")).id);
    for _ in 0..36 {
        cloud.power(&vm, Fence).await.unwrap();
    }
    assert_overtakes(cloud.power(&vm, Fence), (0..4).map(|_| cloud.power(&vm, Primary))).await;
}

/// The emulator's buckets do not refill here, so whatever the storm spends stays spent.
#[tokio::test]
async fn a_storm_of_snapshots_leaves_calls_for_a_fence_an_attach_and_a_resize() {
    let hour = Duration::from_secs(3600);
    let throttling = Throttling::enforced().with_size(Bucket::ArmWrites, 60, 1, hour);
    let rig = AttachFixture::on(TestCloud::new(Options { throttling, ..Options::default() }).await, json!({})).await;
    let (lost, held) = (rig.add_vm(VmSpec::standalone("lost")), rig.add_disk(DiskSpec::new("held")));
    rig.attach(&lost, &held).unwrap();
    let take = async |number| {
        let name = format!("storm-{number}");
        rig.take(&name, &rig.add_disk(DiskSpec::new(&name)), &[]).await
    };
    take(0).await.unwrap();
    let mut storm = stream::iter(1..100).map(take).buffer_unordered(16);
    let vm = VmId::new(&rig.vm.id);
    let held_back = || rig.snapshots().len() >= 10 && !rig.cloud.update_delay(&vm, Background).is_zero();
    tokio::select! {
        () = async { while storm.next().await.is_some() {} } => panic!("the storm was never held back"),
        () = until(held_back) => {}
    }

    // The rest of the storm keeps its places in the queue.
    assert_eq!([Fence, Primary].map(|priority| rig.cloud.update_delay(&vm, priority)), [Duration::ZERO; 2]);
    rig.cloud.update(&rig.read(&lost).await, &detaching(&held, true), Fence).await.unwrap();
    rig.apply(rig.attaching(&held, 0).await).await.unwrap();
    assert_eq!((rig.grow(&held, 64).await, refusals(&rig)), (Ok(64), 0));
}

#[tokio::test]
async fn snapshots_stop_short_of_the_last_quarter_of_computes_bucket_for_disk_writes() {
    let writes = Bucket::Subscription(emulator::Policy::WriteDisk);
    let throttling = Throttling::enforced().with_size(writes, 253, 1, Duration::from_secs(3600));
    let rig = AttachFixture::on(TestCloud::new(Options { throttling, ..Options::default() }).await, json!({})).await;
    for number in 0..5 {
        let outcome = kind(rig.take(&format!("s{number}"), &rig.disk, &[]).await);
        assert_eq!(matches!(outcome, Some(ErrorKind::Throttled { .. })), number >= 3, "{outcome:?}");
    }
    assert_eq!((rig.grow(&rig.disk, 64).await, refusals(&rig)), (Ok(64), 0));
}

#[tokio::test]
async fn a_disk_that_has_had_too_many_snapshots_holds_up_no_other_disks() {
    let rig = enforcing().await;
    for number in 0..9 {
        let outcome = kind(rig.take(&format!("s{number}"), &rig.disk, &[]).await);
        assert_eq!(matches!(outcome, Some(ErrorKind::Throttled { .. })), number >= 7, "{outcome:?}");
    }
    rig.take("other", &rig.add_disk(DiskSpec::new("other")), &[]).await.unwrap();
    assert_eq!((rig.grow(&rig.disk, 64).await, refusals(&rig)), (Ok(64), 1));
}
