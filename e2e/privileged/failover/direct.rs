//! Direct attach on real kubelets: the chart turns it on and off under a pod that is writing.

use std::time::Instant;

use diskmoor_api::{AzVolumeAttachment, Role, keys::DEFAULT_NAMESPACE};
use kube::Api;
use serde_json::json;

use super::{
    ledger::{self, CLAIM, POD, SET, Writer},
    stage::WritingPod,
};
use crate::cluster::{Node, TestNamespace, chart, manifests};

async fn says(scene: &TestNamespace, what: &str, words: &str) {
    let probe = async || Some(scene.run(what)).filter(|text| text.contains(words)).ok_or_else(|| scene.run(what));
    scene.until(&format!("`{what}` to say {words:?}"), probe).await;
}

/// Starts a pod with the claim, which only `node` can run.
fn start_on(scene: &TestNamespace, name: &str, claim: &str, node: &Node) {
    let mut pod = manifests::pod(name, &[claim]);
    pod["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": node.name()});
    scene.apply(pod);
}

#[tokio::test]
async fn a_writing_pod_keeps_its_disk_through_both_changes_of_mode_and_a_force_deletion_gives_no_second_writer() {
    let mut stage = WritingPod::set("direct").await;
    await_other_disks_gone(&stage).await;
    change_mode(&stage, true, Some("--max-volumes=1")).await;
    let began = Instant::now();
    let first = stage.follow(stage.delete_pod("").await).await;
    stage.attached_to(&[]).await;
    stage.old.stop_kubelet().and_then(|()| stage.old.start_kubelet()).unwrap();
    assert!(stage.cloud_writes_since(began).is_empty());
    // The rival pod's node is given the replica's share, which takes cloud writes.
    try_other_pods(&stage).await;
    stage.holds(stage.scene.node(&stage.replica), Role::Replica).await;
    assert!(!stage.is_listed_in_use().await);

    // With its kubelet stopped, the force-deleted pod goes on writing.
    stage.old.stop_kubelet().unwrap();
    let uid = stage.delete_pod("--force").await;
    says(&stage.scene, &format!("events --for pod/{POD}"), "whose plugin finds it in use").await;
    goes_on_writing(&stage).await;
    stage.old.start_kubelet().unwrap();
    let second = stage.follow(uid).await;

    let WritingPod { scene, old, writer, .. } = &stage;
    change_mode(&stage, false, None).await;
    // Kubernetes looks at a pod again when it changes, and otherwise within 3 minutes.
    scene.run(&format!("annotate pod {POD} touched=yes"));
    stage.attached_to(&[old.name()]).await;
    assert!(!stage.is_listed_in_use().await, "a handback need not ask for the kubelet's restart any more");
    old.stop_kubelet().and_then(|()| old.start_kubelet()).unwrap();
    scene.until("the kubelet to list the disk", async || stage.is_listed_in_use().await.then_some(()).ok_or(())).await;
    goes_on_writing(&stage).await;

    scene.run(&format!("scale statefulset {SET} --replicas 0"));
    stage.holds(old, Role::Replica).await;
    let records = ledger::read_disk(&stage.disk_file());
    ledger::audit(&records, &first, &second);
    ledger::audit(&records, &second, writer);
    let mut attempts = [&first, &second, writer].into_iter().flat_map(Writer::attempts);
    assert!(attempts.all(|attempt| attempt.acknowledged));
}

/// An earlier test's disks are detached after it has ended. On a node with one slot, one of them would evict the replica.
async fn await_other_disks_gone(stage: &WritingPod) {
    let records = Api::<AzVolumeAttachment>::namespaced(stage.scene.client.clone(), DEFAULT_NAMESPACE);
    let probe = async || {
        let mut disks = records.list(&Default::default()).await.unwrap().into_iter().map(|it| it.spec.volume_id);
        disks.find(|disk| !disk.eq_ignore_ascii_case(&stage.disk)).map_or(Ok(()), Err)
    };
    stage.scene.until("the disks of earlier tests to be detached", probe).await;
}

fn third_node(stage: &WritingPod) -> &Node {
    stage.scene.nodes.iter().find(|node| ![stage.old.name(), &stage.replica].contains(&node.name())).unwrap()
}

/// Upgrades the chart, which has to leave the writer's VM alone, and the replica where it is. That restarts the plugins.
async fn change_mode(stage: &WritingPod, is_direct: bool, plugin_flag: Option<&str>) {
    let (scene, began) = (&stage.scene, Instant::now());
    chart::upgrade(scene, is_direct, plugin_flag).unwrap();
    stage.holds(scene.node(&stage.replica), Role::Replica).await;
    let mut updated = stage.cloud_writes_since(began).into_iter().filter_map(|call| call.vm);
    assert!(!updated.any(|vm| vm.eq_ignore_ascii_case(&stage.old.vm.id)));
}

async fn goes_on_writing(stage: &WritingPod) {
    stage.writer.acknowledges(&stage.scene, stage.writer.acknowledged().len() + 5).await;
}

/// On the third node, which has one slot: a pod that wants the writer's disk, and two with disks of their own.
async fn try_other_pods(stage: &WritingPod) {
    let (scene, third) = (&stage.scene, third_node(stage));
    start_on(scene, "rival", CLAIM, third);
    says(scene, "events --for pod/rival", &format!("pod direct/{POD} has it")).await;
    scene.run("delete pod rival --force");

    for name in ["fits", "spills"] {
        scene.apply(manifests::claim(name, SET));
    }
    start_on(scene, "fits", "fits", third);
    scene.running("fits").await;
    start_on(scene, "spills", "spills", third);
    says(scene, "events --for pod/spills", "exceed max volume count").await;
    scene.run("delete pod spills --force");
}
