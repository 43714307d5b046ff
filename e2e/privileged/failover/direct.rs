//! Direct attach on real kubelets: the chart turns it on and off under a pod that is writing.

use std::time::Instant;

use diskmoor_api::Role;
use serde_json::json;

use super::{
    ledger::{self, CLAIM, POD, SET},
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
    let stage = WritingPod::set("direct").await;
    let WritingPod { scene, old, writer, .. } = &stage;
    let third = scene.nodes.iter().find(|node| ![old.name(), &stage.replica].contains(&node.name())).unwrap();
    let began = Instant::now();

    // This restarts the plugins too. A kubelet that restarts stops listing the disk, and Kubernetes then gives it up.
    chart::upgrade(scene, true, Some("--max-volumes=1")).unwrap();
    old.stop_kubelet().and_then(|()| old.start_kubelet()).unwrap();
    stage.attached_to(&[]).await;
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

    // With its kubelet stopped, the force-deleted pod goes on writing.
    old.stop_kubelet().unwrap();
    let uid = stage.delete_pod("--force").await;
    says(scene, &format!("events --for pod/{POD}"), "whose plugin finds it in use").await;
    writer.acknowledges(scene, writer.acknowledged().len() + 5).await;
    old.start_kubelet().unwrap();
    let successor = stage.successor(&uid).await;
    stage.assert_old_writer_stopped_before(&successor);

    chart::upgrade(scene, false, None).unwrap();
    // Kubernetes looks at a pod again when it changes, and otherwise within 3 minutes.
    scene.run(&format!("annotate pod {POD} touched=yes"));
    stage.attached_to(&[&stage.replica]).await;
    successor.acknowledges(scene, successor.acknowledged().len() + 5).await;

    scene.run(&format!("scale statefulset {SET} --replicas 0"));
    stage.holds(scene.node(&stage.replica), Role::Replica).await;
    ledger::audit(&ledger::read_disk(&stage.disk_file()), writer, &successor);
    let mut attempts = writer.attempts().into_iter().chain(successor.attempts());
    assert!(attempts.all(|attempt| attempt.acknowledged) && stage.cloud_writes_since(began).is_empty());
}
