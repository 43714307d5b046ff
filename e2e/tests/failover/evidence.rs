//! What a failover does not take for evidence or for consent, and what must not hold it up.

use k8s_openapi::api::coordination::v1::Lease;

use super::*;
use crate::rig::patch;

impl RunningPod {
    /// Another node with a pod whose disk has opted in.
    async fn busy_node(&self, short: &str) -> (SimulatedNode, Node, Disk) {
        let (rig, (kubelet, node)) = (&self.rig, self.rig.live_node(short, None).await);
        let disk = rig.claimed_disk(&format!("of-{short}"), 1, opted_in()).await;
        create(&rig.pods(), objects::pod(&rig.id, &disk.name, &[&disk.name], Some(&node.name))).await;
        rig.runs_on(&disk.name, &node).await;
        (kubelet, node, disk)
    }
}

#[tokio::test]
async fn a_vm_that_azure_does_not_find_is_no_fence_while_its_disk_names_it() {
    let mut stage = RunningPod::set(&[SOON], &[with_replica()]).await;
    let not_found = Fault::reject(ArmError::not_found(&stage.a.vm.id)).on_every_arm_call().vm(&stage.a);
    let not_found = stage.rig.azure.inject(not_found);
    stage.silence();
    stage.rig.event(&stage.pod, "FenceUnconfirmed").await;
    stage.assert_pod_stays().await;
    not_found.release();
    stage.moved().await;
    assert_eq!(stage.forced(), 1);
}

#[tokio::test]
async fn nodes_that_all_fall_silent_are_not_fenced_although_one_has_a_fast_clock() {
    let mut stage = RunningPod::set(&[SOON], &[opted_in()]).await;
    let others = [stage.busy_node("c").await, stage.busy_node("e").await];
    stage.silence();
    let ahead = format!("{:.6}", jiff::Timestamp::now() + Duration::from_secs(180));
    let leases = Api::<Lease>::namespaced(stage.rig.client.clone(), "kube-node-lease");
    let version = async |name| leases.get(name).await.unwrap().metadata.resource_version;
    patch(&leases, &stage.a.name, json!({"spec": {"renewTime": ahead}})).await;
    // The node with the fast clock is the first to fall silent.
    for (_, node, _) in &others {
        let before = version(&node.name).await;
        stage.rig.until("a heartbeat", async || (version(&node.name).await != before).then_some(()).ok_or(())).await;
    }
    drop(others);
    stage.rig.event(&stage.pod, "FailoverSuspended").await;
    stage.assert_untouched().await;
}

#[tokio::test]
async fn a_fence_that_the_cloud_keeps_refusing_holds_up_no_other() {
    let mut stage = RunningPod::set(&[SOON, "--max-failovers=1"], &[opted_in()]).await;
    let (stopped, running) = (stage.busy_node("c").await, stage.busy_node("e").await);
    let rig = &stage.rig;
    let _enough = [rig.live_node("f", None).await, rig.live_node("g", None).await, rig.live_node("h", None).await];
    rig.azure.inject(Fault::reject(ArmError::new(400, "BadRequest", "no")).vm(&stage.a));
    stage.silence();
    let rig = &stage.rig;
    rig.event(&stage.pod, "FenceUnconfirmed").await;
    drop((stopped.0, running.0));
    rig.azure.set_power(&stopped.1, Power::Stopped).unwrap();
    tokio::join!(rig.event(&stopped.2.name, "FailedOver"), rig.event(&running.2.name, "FailedOver"));
    stage.assert_pod_stays().await;
}

#[tokio::test]
async fn a_claims_annotation_alone_gets_a_detach_and_no_power_off() {
    let mut stage = RunningPod::set(&[SOON, "--fence-method=power-off"], &[opted_in()]).await;
    stage.silence();
    stage.moved().await;
    assert_eq!((stage.rig.azure.power(&stage.a), stage.forced()), (Some(Power::Running), 1));
    stage.rig.event(&stage.record(0), "PowerOffNotAllowed").await;
}

#[tokio::test]
async fn pods_that_write_to_a_share_or_name_endless_claims_stay_and_hold_up_no_other() {
    let mut stage = RunningPod::set(&[SOON], &[opted_in()]).await;
    let RunningPod { rig, a, .. } = &stage;
    let share = Disk { name: rig.name("share"), handle: String::new() };
    rig.pv(&share, json!({"accessModes": ["ReadWriteMany"], "csi": null, "hostPath": {"path": "/nowhere"}})).await;
    let mut claim = objects::claim(&rig.id, &share.name, &share.name);
    claim.spec.as_mut().unwrap().access_modes = Some(vec!["ReadWriteMany".into()]);
    create(&rig.claims(), claim).await;
    let missing = Vec::from_iter((0..1000).map(|number| format!("missing-{number}")));
    for (short, others) in [("writer", vec![share.name.clone()]), ("endless", missing)] {
        let own = rig.claimed_disk(short, 1, opted_in()).await;
        let claims = Vec::from_iter([&own.name].into_iter().chain(&others).map(String::as_str));
        rig.publish(&own, a).await;
        create(&rig.pods(), objects::pod(&rig.id, &own.name, &claims, Some(&a.name))).await;
    }
    stage.silence();
    stage.moved().await;
    let rig = &stage.rig;
    rig.event_saying(&rig.name("endless"), "FailoverBlocked", "more than 64 claims").await;
    rig.pods().delete(&rig.name("endless"), &DeleteParams::default().grace_period(0)).await.unwrap();
    rig.event_saying(&rig.name("writer"), "FailoverBlocked", &share.name).await;
    rig.option(&share, opted_in()).await;
    rig.event(&rig.name("writer"), "FailedOver").await;
}
