//! One controller acts at a time.

use diskmoor_api::Role::*;
use diskmoor_emulator::{Fault, Options};
use diskmoor_sandbox::{ControllerProcess, Signal};
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use kube::Api;
use serde_json::{from_value, json};

use crate::rig::{Rig, create, patch, service::Service};

const SHORT: &str = "--leader-election-lease-duration=6s";

async fn leader_and_standby(rig: &Rig, flag: &str) -> (ControllerProcess, ControllerProcess) {
    let leader = rig.spawn(&[flag], &[]);
    rig.logged(&leader, "leading").await;
    let standby = rig.spawn(&[flag], &[]);
    rig.logged(&standby, "standing by").await;
    (leader, standby)
}

async fn lease(rig: &Rig) -> LeaseSpec {
    let leases = Api::<Lease>::namespaced(rig.client.clone(), &rig.id);
    leases.get(&format!("external-attacher-leader-{}-diskmoor-test", rig.id)).await.unwrap().spec.unwrap()
}

#[tokio::test]
async fn sigterm_hands_over_without_waiting_for_the_lease_to_run_out() {
    let rig = Rig::idle(Options::default()).await;
    let (node, disk) = (rig.node("a").await, rig.disk("d"));
    // No test would outlast this Lease.
    let (leader, standby) = leader_and_standby(&rig, "--leader-election-lease-duration=1h").await;
    let held = rig.azure.inject(Fault::hold_operation());
    let record = rig.request(&disk, &node, Primary).await;
    held.reached().await;
    assert!(!standby.log().contains("status stored"));

    leader.signal(Signal::TERM).unwrap();
    assert!(leader.wait().await.unwrap().success());
    held.release();
    rig.usable(&record, Primary).await;
    assert_eq!((lease(&rig).await.lease_transitions, rig.updates().len()), (Some(1), 1));
}

#[tokio::test]
async fn a_leader_that_cannot_renew_stops_before_the_standby_takes_over_and_exits() {
    let rig = Rig::idle(Options::default()).await;
    let (node, first, second) = (rig.node("a").await, rig.disk("first"), rig.disk("second"));
    let (leader, standby) = leader_and_standby(&rig, SHORT).await;
    let held = rig.azure.inject(Fault::hold_operation().once());
    rig.request(&first, &node, Primary).await;
    held.reached().await;
    rig.request(&second, &node, Primary).await;

    let holder = lease(&rig).await.holder_identity.unwrap();
    let condition = format!(
        "oldObject.spec.holderIdentity == '{holder}' && (!has(object.spec.holderIdentity) || object.spec.holderIdentity == '{holder}')"
    );
    rig.refuse_updates("coordination.k8s.io", "leases", &format!("has(oldObject.spec.holderIdentity) && {condition}"))
        .await;
    rig.logged(&standby, "leading").await;
    assert!(leader.log().contains("could not be renewed"), "the old leader's authority outlived its Lease");
    assert_eq!(leader.wait().await.unwrap().code(), Some(1));
    assert_eq!(rig.updates().len(), 1);

    held.release();
    rig.usable(&first.on(&node), Primary).await;
    rig.usable(&second.on(&node), Primary).await;
}

#[tokio::test]
async fn a_leader_frozen_past_its_lease_does_nothing_when_it_wakes() {
    let rig = Rig::idle(Options::default()).await;
    let (node, disk) = (rig.node("a").await, rig.disk("d"));
    let (leader, standby) = leader_and_standby(&rig, SHORT).await;
    // Its next step after this read would be the update.
    let queued = rig.disk("queued");
    let held = rig.azure.inject(Fault::hold_operation().once());
    rig.request(&disk, &node, Primary).await;
    held.reached().await;
    let record = rig.request(&queued, &node, Primary).await;
    rig.in_state(&record, diskmoor_api::State::Attaching).await;
    leader.signal(Signal::STOP).unwrap();
    rig.delete(&record).await;
    held.release();
    rig.logged(&standby, "leading").await;
    rig.record_gone(&record).await;
    rig.usable(&disk.on(&node), Primary).await;
    standby.signal(Signal::KILL).unwrap();
    standby.wait().await.unwrap();

    rig.azure.drain_journal();
    leader.signal(Signal::CONT).unwrap();
    assert_eq!(leader.wait().await.unwrap().code(), Some(1));
    let calls: Vec<_> = rig.azure.journal().into_iter().filter(|call| call.is_write()).collect();
    assert!(calls.is_empty(), "{calls:?}");
    assert_eq!(rig.azure.holders(&queued), []);
}

#[tokio::test]
async fn controllers_with_their_leases_in_different_namespaces_do_not_both_lead() {
    let rig = Rig::idle(Options::default()).await;
    let leader = rig.spawn(&["--leader-election-lease-duration=1h"], &[]);
    rig.logged(&leader, "leading").await;
    let other = rig.spawn(&["--leader-election-namespace=default"], &[]);
    rig.logged(&other, "standing by").await;
    assert!(!other.log().contains(": leading"));
    leader.signal(Signal::TERM).unwrap();
    rig.logged(&other, ": leading").await;
}

#[tokio::test]
async fn with_a_csi_endpoint_it_leads_only_while_no_other_pod_has_the_attachers_lease() {
    let (rig, service) = (Rig::idle(Options::default()).await, Service::new());
    let name = format!("external-attacher-leader-{}-diskmoor-test", rig.id);
    let held_by = |holder: &str| json!({"metadata": {"name": name}, "spec": {"holderIdentity": holder, "leaseDurationSeconds": 3600}});
    create::<Lease>(&rig.own(), from_value(held_by("upstream-0")).unwrap()).await;
    let controller = rig.spawn(&[&service.flag(), "--leader-election=true"], &[]);
    rig.logged(&controller, "held by upstream-0, which is no sidecar in this pod").await;
    assert!(!controller.log().contains(": leading"));

    let this_pod = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    patch(&rig.own::<Lease>(), &name, held_by(&this_pod.trim().replace('.', "-"))).await;
    rig.logged(&controller, ": leading").await;
    patch(&rig.own::<Lease>(), &name, held_by("upstream-1")).await;
    rig.logged(&controller, "stopped leading because").await;
    assert_eq!(controller.wait().await.unwrap().code(), Some(1));
}

#[tokio::test]
async fn a_standby_holds_all_of_upstreams_leases_or_none() {
    let rig = Rig::idle(Options::default()).await;
    let (leases, resizers) = (rig.own::<Lease>(), format!("external-resizer-{}-diskmoor-test", rig.id));
    let lease =
        json!({"metadata": {"name": resizers}, "spec": {"holderIdentity": "upstream", "leaseDurationSeconds": 3600}});
    create(&leases, from_value(lease).unwrap()).await;
    let controller = rig.spawn(&["--leader-election"], &[]);
    rig.logged(&controller, "is held by upstream").await;
    let attachers = format!("external-attacher-leader-{}-diskmoor-test", rig.id);
    assert_eq!(leases.get_opt(&attachers).await.unwrap(), None);

    patch(&leases, &resizers, json!({"spec": {"holderIdentity": ""}})).await;
    rig.logged(&controller, ": leading").await;
    leases.get(&attachers).await.unwrap();
}

#[tokio::test]
async fn with_a_csi_endpoint_a_new_leader_frees_the_leases_of_the_dead_sidecars() {
    let (rig, service) = (Rig::idle(Options::default()).await, Service::new());
    let names = ["external-attacher-leader-", ""].map(|prefix| format!("{prefix}{}-diskmoor-test", rig.id));
    for name in &names {
        let lease = json!({"metadata": {"name": name}, "spec": {"holderIdentity": "dead", "leaseDurationSeconds": 1}});
        create::<Lease>(&rig.own(), from_value(lease).unwrap()).await;
    }
    let _controller = rig.spawn(&[&service.flag(), "--leader-election=true"], &[]);
    for name in &names {
        let holder = async || rig.own::<Lease>().get(name).await.unwrap().spec.unwrap().holder_identity;
        rig.until("the Lease to be free", async || holder().await.map_or(Ok(()), Err)).await;
    }
}
