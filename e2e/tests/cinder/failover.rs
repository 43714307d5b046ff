//! Moves and failovers, by the real scheduler, StatefulSet and attach-detach controllers.

use diskmoor_api::keys::{FAILOVER, FORCE_DETACH, REPLICAS};
use diskmoor_emulator::openstack::Fault;

use super::*;

/// A pod that runs on node a, and its multiattach volume with a replica on b.
struct CinderPod {
    stack: Stack,
    a: Node,
    b: Node,
    disk: Disk,
    pod: String,
    kubelets: Vec<SimulatedNode>,
}

impl CinderPod {
    async fn set(flags: &[&str]) -> Self {
        let stack = Stack::start(flags).await;
        let ((first, a), disk) = (stack.live_node("a").await, stack.disk("d", true));
        stack.pv(&disk, json!({})).await;
        stack.allow_power_off(&disk).await;
        stack.claim_for(&disk, json!({FAILOVER: "true", REPLICAS: "1"})).await;
        let pod = stack.database("db", &[&disk], json!({})).await;
        stack.runs_on(&pod, &a).await;
        let (second, b) = stack.live_node("b").await;
        stack.replicas_on(&disk, &[&b]).await;
        Self { stack, a, b, disk, pod, kubelets: vec![second, first] }
    }

    /// Silences node a, and returns the uid of its pod.
    async fn silence(&mut self) -> String {
        self.kubelets.pop();
        self.stack.pod_uid(&self.pod).await
    }
}

#[tokio::test]
async fn a_pod_moves_to_its_replica_with_no_attach_and_a_plain_volume_gets_none() {
    let CinderPod { stack, a, b, disk, pod, kubelets: _running } = CinderPod::set(&[]).await;
    stack.cloud.drain_journal();
    stack.edit_node(&a, json!({"metadata": {"labels": {"test": null}}})).await;
    stack.pods().delete(&pod, &Default::default()).await.unwrap();
    stack.runs_on(&pod, &b).await;
    assert_eq!((stack.count(Op::Attach), stack.cloud.is_attached(&b.vm.id, &disk.handle)), (0, true));

    let plain = stack.volume("plain").await;
    stack.claim_for(&plain, json!({REPLICAS: "1"})).await;
    stack.database("other", &[&plain], json!({})).await;
    stack.event_saying(&plain.name, "InvalidReplicaRequest", "type is multiattach").await;
}

#[tokio::test]
async fn a_silent_nodes_pod_moves_once_nova_shows_its_server_stopped() {
    let mut stage = CinderPod::set(&["--fence-after=8s", "--fence-method=power-off"]).await;
    let held = stage.stack.cloud.inject(Fault::hold_operation().on(Op::Stop));
    let uid = stage.silence().await;
    let CinderPod { stack, a, b, pod, .. } = &stage;
    stack.eventually("the stop", || held.hits() > 0).await;
    let reads = stack.count(Op::ReadServer);
    stack.eventually("the stop to be followed", || stack.count(Op::ReadServer) > reads + 4).await;
    assert_eq!((stack.pod_uid(pod).await, stack.count(Op::Detach)), (uid, 0));
    held.release();
    stack.runs_on(pod, b).await;
    assert!(!stack.cloud.has_memory(&a.vm.id));
}

#[tokio::test]
async fn with_the_host_down_the_failover_waits_and_says_why_until_the_detach_is_confirmed() {
    let mut stage = CinderPod::set(&["--fence-after=8s"]).await;
    // The fence must not wait for this attach, which hangs.
    let hung = stage.stack.cloud.inject(Fault::hold_operation().on(Op::Attach).once());
    stage.stack.va(&stage.stack.volume("late").await, &stage.a).await;
    stage.stack.eventually("the attach", || hung.hits() > 0).await;
    stage.stack.cloud.set_host_down(&stage.a.vm.id, true).unwrap();
    let uid = stage.silence().await;
    let CinderPod { stack, a, b, disk, pod, .. } = &stage;
    stack.event_saying(pod, "FenceUnconfirmed", "a project cannot force a detach").await;
    assert_eq!((stack.pod_uid(pod).await, stack.cloud.holders(&disk.handle).len()), (uid, 2));
    hung.release();
    stack.cloud.set_host_down(&a.vm.id, false).unwrap();
    stack.runs_on(pod, b).await;
    assert_eq!((stack.cloud.holders(&disk.handle), stack.count(Op::Stop)), (vec![b.vm.id.clone()], 0));
}

#[tokio::test]
async fn a_server_that_is_deleted_without_its_host_is_no_fence_until_an_operator_forces_the_detach() {
    let mut stage = CinderPod::set(&["--fence-after=8s"]).await;
    stage.stack.cloud.set_host_down(&stage.a.vm.id, true).unwrap();
    stage.stack.cloud.delete_server(&stage.a.vm.id).unwrap();
    let uid = stage.silence().await;
    let CinderPod { stack, a, b, disk, pod, .. } = &stage;
    stack.event_saying(pod, "FenceUnconfirmed", FORCE_DETACH).await;
    assert_eq!((stack.pod_uid(pod).await, stack.cloud.has_memory(&a.vm.id)), (uid, true));
    stack.annotate(&format!("{}-{}-attachment", disk.handle, a.name), FORCE_DETACH, "true").await;
    stack.runs_on(pod, b).await;
}
