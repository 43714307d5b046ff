//! SIGKILL in every in-flight state, at every point of the cloud's work.

use diskmoor_api::{Role::*, State, State::*};
use diskmoor_emulator::{ArmError, CallKind, Fault, MomentKind, Options};
use serde_json::json;

use crate::rig::Rig;

#[derive(Clone, Copy, PartialEq)]
enum Point {
    BeforeTheCall,
    WhileTheCloudWorks,
    AfterTheCloudHasFinished,
}

/// Has `request` start one operation, kills the controller at `point`, and starts another.
async fn crash(rig: &mut Rig, record: &str, point: Point, request: impl AsyncFnOnce(&Rig)) {
    let held = rig.azure.inject(match point {
        Point::BeforeTheCall => Fault::hold_request().once(),
        _ => Fault::hold_operation().once(),
    });
    request(rig).await;
    held.reached().await;
    rig.kill().await;
    if point == Point::AfterTheCloudHasFinished {
        held.release();
    }
    rig.restart(&[]).await;
    if point == Point::WhileTheCloudWorks {
        rig.blocked(record, "VmBusy").await;
        held.release();
    }
}

async fn killed_while_attaching(point: Point, states: &[State]) {
    let mut rig = Rig::start().await;
    let (node, disk) = (rig.node("a").await, rig.volume("d").await);
    crash(&mut rig, &disk.on(&node), point, async |rig| drop(rig.va(&disk, &node).await)).await;
    rig.went_through(&disk.on(&node), states).await;
    let lun = rig.va_attached(&rig.va_object(&disk, &node).metadata.name.unwrap()).await;
    assert_eq!((rig.azure.holders(&disk)[0].lun, rig.updates().len()), (lun, 1));
}

async fn killed_while_detaching(point: Point, states: &[State]) {
    let mut rig = Rig::start().await;
    let (node, disk) = (rig.node("a").await, rig.volume("d").await);
    let va = rig.publish(&disk, &node).await;
    crash(&mut rig, &disk.on(&node), point, async |rig| rig.delete_va(&va).await).await;
    rig.va_gone(&va).await;
    assert_eq!((rig.azure.holders(&disk).len(), rig.updates().len()), (0, 2));
    rig.went_through(&disk.on(&node), &[&[Attaching, Attached], states].concat()).await;
    rig.record_gone(&disk.on(&node)).await;
}

#[tokio::test]
async fn an_attach_that_never_reached_the_cloud_is_redone() {
    killed_while_attaching(Point::BeforeTheCall, &[Attaching, Pending, Attaching, Attached]).await;
}

#[tokio::test]
async fn an_attach_that_is_running_is_waited_for() {
    killed_while_attaching(Point::WhileTheCloudWorks, &[Attaching, Attached]).await;
}

#[tokio::test]
async fn an_attach_that_finished_gets_its_result() {
    killed_while_attaching(Point::AfterTheCloudHasFinished, &[Attaching, Attached]).await;
}

#[tokio::test]
async fn a_detach_that_never_reached_the_cloud_is_redone() {
    killed_while_detaching(Point::BeforeTheCall, &[Detaching, Attached, Detaching, Detached]).await;
}

#[tokio::test]
async fn a_detach_that_is_running_is_waited_for() {
    killed_while_detaching(Point::WhileTheCloudWorks, &[Detaching, Detached]).await;
}

#[tokio::test]
async fn a_detach_that_finished_gets_its_result() {
    killed_while_detaching(Point::AfterTheCloudHasFinished, &[Detaching, Detached]).await;
}

#[tokio::test]
async fn a_forced_detach_that_was_interrupted_is_forced_again() {
    let mut rig = Rig::with(Options::default(), &["--cloud-timeout=3s"]).await;
    let (node, disk) = (rig.node("a").await, rig.disk("d"));
    let record = rig.attach(&disk, &node, Primary).await;
    rig.azure.inject(Fault::hang_detach());
    let held = rig.azure.inject(Fault::hold_request().forced(true).once());
    rig.delete(&record).await;
    held.reached().await;
    rig.restart(&["--cloud-timeout=3s"]).await;
    rig.record_gone(&record).await;
    let forced = [DetachmentFailed, ForceDetachPending, Detaching];
    rig.went_through(&record, &[&[Attaching, Attached, Detaching][..], &forced, &forced, &[Detached]].concat()).await;
    assert_eq!(rig.azure.history().last().unwrap().kind, MomentKind::ForceDetached);
}

#[tokio::test]
async fn a_controller_killed_after_storing_any_state_of_a_detach_is_followed_to_the_end() {
    for last in [Detaching, DetachmentFailed, ForceDetachPending, Detached] {
        let mut rig = Rig::start().await;
        let (node, disk) = (rig.node("a").await, rig.volume("d").await);
        let (va, record) = (rig.publish(&disk, &node).await, disk.on(&node));
        rig.kill().await;
        rig.delete_va(&va).await;
        // These states last only milliseconds, so they are written here as a dying controller would leave them.
        let retry = json!({"failures": 3, "strikes": 3, "notBefore": "2020-01-01T00:00:00.000000Z"});
        rig.set_status(&record, json!({"state": Detaching, "detach": {"from": DetachmentFailed}, "retry": retry}))
            .await
            .unwrap();
        if last == ForceDetachPending {
            rig.set_status(&record, json!({"state": DetachmentFailed})).await.unwrap();
        }
        if last == Detached {
            rig.azure.detach(&node, &disk).unwrap();
        }
        rig.set_status(&record, json!({"state": last})).await.unwrap();

        rig.restart(&[]).await;
        rig.va_gone(&va).await;
        rig.record_gone(&record).await;
        assert_eq!(rig.azure.holders(&disk), [], "after {last}");
        assert_eq!(rig.volumes.get(&disk.name).await.unwrap().status.unwrap().writers, []);
    }
}

#[tokio::test]
async fn a_detach_that_has_begun_is_finished_even_if_the_request_is_taken_back() {
    let mut rig = Rig::start().await;
    let (node, disk) = (rig.node("a").await, rig.volume("d").await);
    let record = rig.attach(&disk, &node, Primary).await;
    let held = rig.azure.inject(Fault::hold_request().once());
    let request = |value: Option<&str>| json!({"annotation": {diskmoor_api::keys::DETACH_REQUEST: value}});
    rig.set_status(&record, request(Some("me"))).await.unwrap();
    held.reached().await;
    rig.kill().await;
    rig.set_status(&record, request(None)).await.unwrap();
    let va = rig.va(&disk, &node).await;

    rig.restart(&["--cloud-timeout=15s"]).await;
    rig.va_attached(&va).await;
    // The first request is still on its way, so the new record waits in Pending until that can no longer land.
    let states = [Attaching, Attached, Detaching, Attached, Detaching, Detached, Pending, Attaching, Attached];
    rig.went_through(&record, &states).await;
}

#[tokio::test]
async fn recovery_that_cannot_read_the_cloud_says_so_and_guesses_nothing() {
    let mut rig = Rig::start().await;
    let (node, disk) = (rig.node("a").await, rig.disk("d"));
    let held = rig.azure.inject(Fault::hold_operation());
    let record = rig.request(&disk, &node, Primary).await;
    held.reached().await;
    rig.kill().await;
    held.release();
    let denial = rig.azure.inject(Fault::reject(ArmError::forbidden("read", "/")).on(CallKind::Read).vm(&node));
    rig.restart(&[]).await;
    assert!(rig.blocked(&record, "CloudUnreadable").await.contains("AuthorizationFailed"));
    rig.attach(&rig.disk("other"), &rig.node("b").await, Primary).await;
    denial.release();
    rig.went_through(&record, &[Attaching, Attached]).await;
}
