//! The node plugin's `/metrics`, from a plugin that has no devices and mounts nothing.

use std::{collections::BTreeSet, fs, net::TcpListener};

use diskmoor_api::{Role::Primary, keys::NODE_LABEL};
use diskmoor_csi::{
    registration::{RegistrationStatus, registration_client::RegistrationClient},
    v1::{NodeStageVolumeRequest, NodeUnpublishVolumeRequest, node_client::NodeClient},
};
use diskmoor_emulator::Options;
use kube::ResourceExt;
use serde_json::json;
use tokio::process::Command;
use tonic::transport::Endpoint;

use crate::rig::{Rig, create, endpoint, helm::REPOSITORY, patch};

#[tokio::test]
async fn the_plugin_counts_its_calls_by_their_codes_and_serves_the_metrics_that_the_manual_lists() {
    let rig = Rig::idle(Options::default()).await;
    let (node, disk, root) = (rig.node("a").await, rig.disk("d"), tempfile::tempdir().unwrap());
    let (path, log) = (|name: &str| root.path().join(name).display().to_string(), rig.dir.join("plugin.log"));
    ["dev", "sys", "plugins_registry"].iter().for_each(|name| fs::create_dir(path(name)).unwrap());
    let silent_metadata = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut plugin = Command::new(env!("CARGO_BIN_EXE_diskmoor"));
    plugin.args(["node", "--node-name", &node.name, "--driver-name", &rig.driver, "--namespace", &rig.id]);
    plugin.args([
        "--kubelet-dir",
        &path(""),
        "--dev-root",
        &path("dev"),
        "--sys-root",
        &path("sys"),
        endpoint::ENDPOINT,
    ]);
    plugin.arg(format!("--metadata-endpoint=http://{}", silent_metadata.local_addr().unwrap()));
    plugin.env_clear().env("KUBECONFIG", rig.plane().kubeconfig()).stderr(fs::File::create(&log).unwrap());
    let _plugin = plugin.kill_on_drop(true).spawn().unwrap();
    let connect = async |socket: String| {
        let socket = Endpoint::from_shared(format!("unix://{}", path(&socket))).unwrap();
        rig.until("the plugin's socket", async || socket.connect().await.map_err(|_| fs::read_to_string(&log))).await
    };
    let mut csi = NodeClient::new(connect(format!("plugins/{}/csi.sock", rig.driver)).await);
    let mut registry = RegistrationClient::new(connect(format!("plugins_registry/{}-reg.sock", rig.driver)).await);
    let text = fs::read_to_string(&log).unwrap();
    let address = text.split("serving probes on ").nth(1).unwrap().lines().next().unwrap();
    let page = async || endpoint::get(&format!("http://{address}/metrics")).await.unwrap().text().await.unwrap();
    let shows = async |name: &str, value: f64| {
        let found = endpoint::series(&page().await).get(&rig.series(&format!("node_{name}"))).copied();
        if found == Some(value) { Ok(()) } else { Err(found) }
    };

    shows("ready", 0.0).await.unwrap();
    registry
        .notify_registration_status(RegistrationStatus { plugin_registered: true, error: String::new() })
        .await
        .unwrap();
    rig.until("readiness", async || shows("ready", 1.0).await).await;
    let outside = NodeStageVolumeRequest { staging_target_path: "/elsewhere".into(), ..Default::default() };
    csi.node_stage_volume(outside).await.unwrap_err();
    let unpublish = NodeUnpublishVolumeRequest { volume_id: disk.handle.clone(), target_path: path("absent") };
    csi.node_unpublish_volume(unpublish).await.unwrap();
    for (name, value) in [
        ("calls_total method=NodeStageVolume code=InvalidArgument", 1.0),
        ("calls_total method=NodeStageVolume code=Ok", 0.0),
        ("calls_total method=NodeUnpublishVolume code=Ok", 1.0),
        ("call_duration_seconds_count method=NodeUnpublishVolume", 1.0),
        ("staged_volumes", 0.0),
    ] {
        shows(name, value).await.expect(name);
    }
    // A disk is not cleaned up while its record is in force.
    let mut record = rig.record(&disk, &node, Primary);
    record.labels_mut().insert(NODE_LABEL.into(), node.name.clone());
    let entry = json!({"uid": create(&rig.records, record).await.uid(), "volumeId": disk.handle, "bootId": ""});
    patch(&rig.driver_nodes(), &node.name, json!({"spec": {"fenced": [entry]}})).await;
    rig.until("the fenced disk to be counted", async || shows("fenced_disks", 1.0).await).await;
    rig.delete(&disk.on(&node)).await;
    rig.until("its clean-up", async || shows("fenced_disks", 0.0).await).await;

    // The plugin withdraws a fault of a disk that it has not staged, at its next round of reads.
    let fault = async || {
        rig.plugin_reports(&node, json!({"faults": [{"uid": "u", "message": "Input/output error"}]})).await;
        shows("io_faults", 1.0).await
    };
    rig.until("the fault to be counted", fault).await;

    let page = page().await;
    assert!(!page.contains(&disk.name), "{page}");
    let kinds = page.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split_once(' '));
    let served = kinds.map(|(name, kind)| format!("{name}{}", if kind == "counter" { "_total" } else { "" }));
    let manual = fs::read_to_string(format!("{REPOSITORY}/docs/reference/node.md")).unwrap();
    let quoted = manual.lines().filter_map(|line| line.strip_prefix("| `")?.split('`').next());
    let listed = quoted.filter(|name| name.starts_with("diskmoor_") || name.starts_with("process_"));
    assert_eq!(BTreeSet::from_iter(served), listed.map(String::from).collect());
}
