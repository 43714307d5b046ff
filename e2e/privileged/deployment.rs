//! The image and the chart, as they really run.

use anyhow::Result;
use diskmoor_api::{AzDriverNode, keys::DEFAULT_NAMESPACE};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, ResourceExt,
    api::{ListParams, Patch},
};
use serde_json::json;

use crate::cluster::TestNamespace;

/// The names of a component's pods, each with its node.
async fn pods(scene: &TestNamespace, component: &str) -> Vec<(String, String)> {
    let selector = ListParams::default().labels(&format!("app.kubernetes.io/component={component}"));
    let pods = Api::<Pod>::namespaced(scene.client.clone(), "kube-system").list(&selector).await.unwrap();
    let pods = pods.into_iter().filter(|pod| pod.metadata.deletion_timestamp.is_none());
    pods.map(|pod| (pod.name_any(), pod.spec.unwrap().node_name.unwrap())).collect()
}

fn exec(scene: &TestNamespace, pod: &str, command: &str) -> Result<String> {
    scene.kubectl(&format!("exec --namespace kube-system {pod} -- {command}")).run()
}

#[tokio::test]
async fn two_controllers_run_on_different_nodes_as_a_user_with_no_capabilities() {
    let scene = TestNamespace::shared("controllers").await;
    let controllers = pods(&scene, "controller").await;
    assert!(matches!(&controllers[..], [(_, one), (_, other)] if one != other), "{controllers:?}");
    for (pod, _) in &controllers {
        let status = exec(&scene, pod, "cat /proc/1/status").unwrap();
        for line in ["Name:\tdiskmoor", "Uid:\t65532\t65532\t65532\t65532", "CapBnd:\t0000000000000000"] {
            assert!(status.contains(line), "{pod} has no {line:?}: {status}");
        }
    }
}

#[tokio::test]
async fn the_image_has_the_nodes_tools_and_trusted_roots_but_no_emulator() {
    let scene = TestNamespace::shared("image").await;
    let (pod, _) = &pods(&scene, "node").await[0];
    let tools = "mount umount blkid blockdev mkfs.ext4 e2fsck resize2fs mkfs.xfs xfs_repair xfs_growfs";
    exec(&scene, pod, &format!("which {tools}")).unwrap();
    exec(&scene, pod, "test -s /etc/ssl/certs/ca-certificates.crt").unwrap();
    let refusal = exec(&scene, pod, "diskmoor demo --help").unwrap_err().to_string();
    assert!(refusal.contains("unrecognized subcommand"), "{refusal}");
}

#[tokio::test]
async fn a_plugins_own_token_writes_its_nodes_report_and_no_other_nodes() {
    let scene = TestNamespace::shared("token").await;
    let plugins = pods(&scene, "node").await;
    let [(pod, own), (_, other), _] = &plugins[..] else { panic!("{plugins:?}") };
    let reports = Api::<AzDriverNode>::namespaced(scene.client.clone(), DEFAULT_NAMESPACE);
    for node in [own, other] {
        scene.until("the plugin's report", async || reports.get(node).await).await;
    }

    let token = exec(&scene, pod, "cat /var/run/secrets/kubernetes.io/serviceaccount/token").unwrap();
    let reports = Api::<AzDriverNode>::namespaced(scene.client_with_token(token).await.unwrap(), DEFAULT_NAMESPACE);
    let status = Patch::Merge(json!({"status": {"statusMessage": "test"}}));
    reports.patch_status(own, &Default::default(), &status).await.unwrap();
    let refusal = reports.patch_status(other, &Default::default(), &status).await.unwrap_err().to_string();
    assert!(refusal.contains(&format!("the plugin on node {own} may write only")), "{refusal}");
}
