//! A node that restarts before anything is failed over.

use k8s_openapi::api::core::v1::{Node, NodeStatus};
use kube::Api;

use crate::cluster::{TestNamespace, manifests};

async fn status(scene: &TestNamespace, node: &str) -> NodeStatus {
    Api::<Node>::all(scene.client.clone()).get(node).await.unwrap().status.unwrap()
}

#[tokio::test]
async fn a_node_that_is_killed_and_boots_again_gives_its_pod_the_same_data() {
    let scene = TestNamespace::alone("reboot").await;
    scene.apply(manifests::example("statefulset.yaml"));
    let node = scene.running("journal-0").await;
    let started = format!("started on {}", node.name());
    scene.logs("journal-0", &[&started]).await;
    let boot_id = async || status(&scene, node.name()).await.node_info.unwrap().boot_id;
    let before = boot_id().await;

    node.kill().unwrap();
    node.boot().unwrap();
    scene.logs("journal-0", &[&started, &started]).await;
    assert_ne!(boot_id().await, before);
}
