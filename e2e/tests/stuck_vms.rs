//! A VM whose updates all fail or hang because of one disk, and the other disks that have to leave it or reach it.

use diskmoor_api::{Role::Primary, keys::FAILOVER};
use diskmoor_emulator::{ArmError, CallKind, Concurrent, Fault, MomentKind, Options};
use diskmoor_sandbox::SimulatedNode;
use serde_json::json;

use crate::rig::{Disk, Node, Rig};

#[tokio::test]
async fn deleted_disks_that_a_vm_lists_are_dropped_for_an_attach_and_for_a_detach() {
    let rig = Rig::start().await;
    let (node, disk, foreign) = (rig.node("a").await, rig.disk("d"), rig.disk("foreign"));
    let listed = || rig.azure.vm_model(&node).unwrap().disks.len();
    rig.azure.attach(&node, &foreign).unwrap();
    let deleted = [rig.disk("theirs"), rig.volume("ours").await, rig.disk("later")];
    deleted[..2].iter().for_each(|it| rig.azure.delete_disk_while_attaching(&node, it).unwrap());
    let record = rig.attach(&disk, &node, Primary).await;
    assert_eq!(listed(), 2);

    rig.azure.delete_disk_while_attaching(&node, &deleted[2]).unwrap();
    let denial = Fault::reject(ArmError::forbidden("read", "/")).on(CallKind::Read);
    let [unreadable, _] = [&deleted[2], &foreign].map(|it| rig.azure.inject(denial.clone().disk(it)));
    rig.delete(&record).await;
    rig.blocked(&record, "DetachFailed").await;
    assert_eq!(listed(), 3, "a disk that could not be read was taken for deleted");
    unreadable.release();
    rig.record_gone(&record).await;
    assert_eq!((listed(), rig.azure.is_attached(&node, &foreign)), (1, true));
    for disk in [&deleted[0], &deleted[2]] {
        rig.event_saying(&node.name, "DeletedDiskDropped", &disk.name).await;
    }
}

#[tokio::test]
async fn a_disk_that_is_deleted_during_its_attach_leaves_the_vm_with_its_record() {
    let rig = Rig::start().await;
    let (node, disk) = (rig.node("a").await, rig.disk("d"));
    let held = rig.azure.inject(Fault::hold_operation().once());
    let record = rig.request(&disk, &node, Primary).await;
    held.reached().await;
    rig.azure.delete_disk(&disk).unwrap();
    held.release();
    rig.blocked(&record, "AttachFailed").await;
    rig.delete(&record).await;
    rig.record_gone(&record).await;
    assert_eq!(rig.azure.vm_model(&node).unwrap().disks, []);
}

/// A pod that runs on node a and has opted in to failover, in a cloud where a newer update cancels an older one.
struct StuckVm {
    rig: Rig,
    a: Node,
    disk: Disk,
    kubelet: Option<SimulatedNode>,
    _other: SimulatedNode,
}

const SOON: &[&str] = &["--fence-after=8s"];

impl StuckVm {
    async fn set() -> Self {
        let mut options = Options::default();
        options.switches.concurrent_update = Concurrent::Preempt;
        let rig = Rig::with(options, SOON).await;
        let ((kubelet, a), disk) =
            (rig.live_node("a", None).await, rig.claimed_disk("d", 1, json!({FAILOVER: "true"})).await);
        rig.runs_on(&rig.database("db", &[&disk], json!({})).await, &a).await;
        let (_other, _) = rig.live_node("b", None).await;
        Self { rig, a, disk, kubelet: Some(kubelet), _other }
    }

    async fn fence(&mut self) {
        self.kubelet = None;
        let Self { rig, disk, .. } = &*self;
        let is_forced = |kind, id: &str| kind == MomentKind::ForceDetached && id.eq_ignore_ascii_case(&disk.handle);
        rig.eventually("the fence", || rig.azure.history().iter().any(|it| is_forced(it.kind, &it.disk))).await;
    }
}

#[tokio::test]
async fn a_fence_drops_a_deleted_disk_that_the_vm_lists() {
    let mut stage = StuckVm::set().await;
    stage.rig.azure.delete_disk_while_attaching(&stage.a, stage.rig.disk("deleted")).unwrap();
    stage.fence().await;
}

#[tokio::test]
async fn a_fence_does_not_wait_for_a_hung_attach_of_another_disk_or_a_hung_detach_of_its_own() {
    let case = async |own: bool, restart: bool| {
        let mut stage = StuckVm::set().await;
        let (rig, other) = (&stage.rig, stage.rig.disk("other"));
        let hung =
            rig.azure.inject(if own { Fault::hang_detach() } else { Fault::hold_operation().attaching(&other).once() });
        match own {
            true => rig.annotate(&stage.disk.on(&stage.a), diskmoor_api::keys::FORCE_DETACH, "true").await,
            false => {
                rig.request(&other, &stage.a, Primary).await;
            }
        }
        hung.reached().await;
        if restart {
            stage.rig.restart(SOON).await;
        }
        stage.fence().await;
        assert_eq!(stage.rig.events(&stage.a.name, "FenceUnconfirmed").await, [""; 0]);
    };
    tokio::join!(case(false, false), case(false, true), case(true, false), case(true, true));
}
