//! Direct attach: the CSIDriver has `attachRequired: false`, and pods ask for their disks with no VolumeAttachment.

use diskmoor_api::{
    Role::{Primary, Replica},
    keys::{FAILOVER, REPLICAS},
};
use diskmoor_core::names;
use diskmoor_emulator::Options;
use diskmoor_sandbox::objects;
use k8s_openapi::api::storage::v1::{CSIDriver, CSINode, VolumeAttachment};
use kube::api::DeleteParams;
use serde_json::json;

use crate::rig::{Disk, Node, Rig, create, operator, patch};

async fn bind(rig: &Rig, name: &str, disk: &Disk, node: &Node) {
    create(&rig.pods(), objects::pod(&rig.id, name, &[&disk.name], Some(&node.name))).await;
}

async fn has_volume_attachment(rig: &Rig, disk: &Disk, node: &Node) -> bool {
    let name = names::volume_attachment(&rig.driver, &disk.handle, &node.name);
    rig.all::<VolumeAttachment>().get_opt(&name).await.unwrap().is_some()
}

async fn explain(rig: &Rig, pod: &str) -> String {
    let run = operator::run(rig.plane().kubeconfig(), &format!("explain pod/{pod} -n {}", rig.id)).await;
    Vec::from_iter(run.out.split_whitespace()).join(" ")
}

#[tokio::test]
async fn a_pod_gets_its_disk_in_five_writes_and_a_second_waits_until_the_plugin_has_released_it() {
    let rig = Rig::start().await;
    rig.set_direct(true).await;
    let (a, (_b, b)) = (rig.node("a").await, rig.node_with_plugin("b").await);
    let disk = rig.claimed_disk("data", 1, json!({})).await;
    rig.plugin_starts(&a, json!([])).await;
    bind(&rig, "first", &disk, &a).await;
    rig.usable(&disk.on(&a), Primary).await;
    let writes = Vec::from_iter(rig.writes().into_iter().filter(|write| write.contains("azvolume")));
    assert!(writes.len() == 5 && !has_volume_attachment(&rig, &disk, &a).await, "{writes:?}");
    assert!(explain(&rig, "first").await.contains("the kubelet has yet to start the pod"));
    rig.plugin_reports_disk(&a, &disk, json!({"stagedEpoch": 1})).await;

    bind(&rig, "second", &disk, &b).await;
    rig.event_saying("second", "FailedAttachVolume", &format!("pod {}/first has it", rig.id)).await;
    let explained = explain(&rig, "second").await;
    assert!(explained.contains("InUseElsewhere") && explained.contains("pod/first has it"), "{explained}");

    rig.pods().delete("first", &DeleteParams::default().grace_period(0)).await.unwrap();
    rig.release_request(&a).await;
    rig.blocked(&disk.on(&a), "HeldOpen").await;
    assert!(explain(&rig, "second").await.contains("whose plugin does not say") && rig.updates().len() == 1);
    rig.plugin_reports_disk(&a, &disk, json!({"releasedEpoch": 1})).await;
    rig.runs_on("second", &b).await;
    assert!(!rig.azure.is_attached(&a, &disk));
}

#[tokio::test]
async fn a_node_gets_no_more_disks_than_its_plugin_states_and_the_next_follows_when_one_goes() {
    let rig = Rig::start().await;
    rig.set_direct(true).await;
    let (_a, a) = rig.node_with_plugin("a").await;
    let mut spec = rig.live_spec(&a);
    spec.slots = Some(1);
    rig.all::<CSINode>().delete(&a.name, &Default::default()).await.unwrap();
    create(&rig.all(), objects::csi_node(&spec)).await;
    let (one, two) = (rig.claimed_disk("one", 1, json!({})).await, rig.claimed_disk("two", 1, json!({})).await);
    bind(&rig, "one", &one, &a).await;
    rig.runs_on("one", &a).await;
    bind(&rig, "two", &two, &a).await;
    rig.event_saying("two", "FailedAttachVolume", "as many volumes as its CSINode allows").await;
    assert_eq!(rig.updates().len(), 1);

    let invalid = Disk { handle: "nonsense".into(), ..rig.disk("invalid") };
    rig.pv(&invalid, json!({})).await;
    rig.claim_for(&invalid, json!({})).await;
    bind(&rig, "invalid", &invalid, &a).await;
    rig.event_saying("invalid", "FailedAttachVolume", "Correct the PersistentVolume").await;
    rig.pods().delete("one", &Default::default()).await.unwrap();
    rig.runs_on("two", &a).await;
}

#[tokio::test]
async fn a_protected_pod_is_drilled_in_direct_mode_and_a_handback_restores_volume_attachments_under_it() {
    let mut rig = Rig::idle(Options::default()).await;
    rig.set_direct(true).await;
    rig.restart_steering(&["--leader-election"]).await;
    let (_a, a) = rig.node_with_plugin("a").await;
    let disk = rig.claimed_disk("data", 2, json!({FAILOVER: "true", REPLICAS: "1"})).await;
    let pod = rig.database("db", &[&disk], json!({})).await;
    rig.runs_on(&pod, &a).await;
    let (kubelet, b) = rig.node_with_plugin("b").await;
    rig.replicas_on(&disk, &[&b]).await;
    let drill = rig.operate(&format!("drill pod/{pod} -n {} --yes", rig.id)).await;
    assert_eq!(drill.code, 0, "{drill:?}");
    rig.runs_on(&pod, &b).await;
    rig.usable(&disk.on(&a), Replica).await;
    let (uid, updates) = (rig.pod_uid(&pod).await, rig.updates().len());

    let first = rig.operate("handback").await;
    assert!(first.code == 1 && first.err.contains("Direct attach is off"), "{first:?}");
    assert_eq!(rig.all::<CSIDriver>().get(&rig.driver).await.unwrap().spec.attach_required, Some(true));
    // Kubernetes looks at a pod again when it changes, and otherwise within 3 minutes.
    let is_requested = async || {
        let touch = json!({"metadata": {"annotations": {"touched": jiff::Timestamp::now().to_string()}}});
        patch(&rig.pods(), &pod, touch).await;
        has_volume_attachment(&rig, &disk, &b).await.then_some(()).ok_or(())
    };
    rig.until("a VolumeAttachment", is_requested).await;
    let unlisted = rig.operate("handback").await;
    assert!(unlisted.code == 1 && unlisted.out.contains("by direct attach"), "{unlisted:?}");
    assert_eq!(rig.updates().len(), updates);

    drop(kubelet);
    let _restarted = rig.start_with_plugin(&b).await;
    rig.status_where(&disk.on(&b), |status| !status.annotation.contains_key(names::DIRECT_NOTE)).await;
    let last = rig.operate("handback").await;
    assert!(last.code == 0 && rig.azure.is_attached(&b, &disk) && rig.pod_uid(&pod).await == uid, "{last:?}");
}
