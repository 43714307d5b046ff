//! The chart's webhook, called through its Service.

use crate::cluster::{TestNamespace, manifests};

#[tokio::test]
async fn a_new_pod_prefers_the_node_that_has_its_disk() {
    let scene = TestNamespace::shared("steering").await;
    scene.apply(format!("{}{}", manifests::claim("data", "diskmoor-premium"), manifests::pod("first", &["data"])));
    let node = scene.running("first").await.name();
    let create =
        "create --namespace steering --dry-run=server --filename - --output jsonpath={..matchFields[*].values[*]}";
    scene
        .until("a pod to be steered", async || {
            let preferred = scene.kubectl(create).input(manifests::pod("second", &["data"])).run().unwrap();
            if preferred == node { Ok(()) } else { Err(preferred) }
        })
        .await;
}
