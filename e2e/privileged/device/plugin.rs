//! The plugin as a process: registration, probes, stopping, and what it accepts and logs.

use std::{fs, path::PathBuf};

use diskmoor_api::Content::Blank;
use diskmoor_csi::{
    registration::{InfoRequest, RegistrationStatus, registration_client::RegistrationClient},
    v1::{identity_client::IdentityClient, *},
};
use kube::api::Patch;
use serde_json::json;
use tonic::Code;

use super::rig::{DRIVER, NODE, PluginRig, assert_refused, connect, eventually, until};

fn registry_socket(rig: &PluginRig) -> PathBuf {
    rig.path(&format!("kubelet/plugins_registry/{DRIVER}-reg.sock"))
}

/// Does what the kubelet does on finding the socket, and ends with this verdict.
async fn register(rig: &PluginRig, error: &str) {
    let mut registry = RegistrationClient::new(connect(&registry_socket(rig)).await);
    let info = registry.get_info(InfoRequest {}).await.unwrap().into_inner();
    assert_eq!((&*info.r#type, &*info.name, info.endpoint.as_ref()), ("CSIPlugin", DRIVER, &*rig.csi_socket()));
    let status = RegistrationStatus { plugin_registered: error.is_empty(), error: error.into() };
    registry.notify_registration_status(status).await.unwrap();
}

/// The status codes of /healthz and /readyz.
async fn probes(rig: &PluginRig) -> [u16; 2] {
    let log = rig.log();
    let address = log.split("serving probes on ").nth(1).and_then(|rest| rest.lines().next()).unwrap();
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let get = async |path| client.get(format!("http://{address}/{path}")).send().await.unwrap().status().as_u16();
    [get("healthz").await, get("readyz").await]
}

#[tokio::test]
async fn the_plugin_describes_itself_and_its_node() {
    let rig = PluginRig::start().await;
    let mut identity = IdentityClient::new(connect(&rig.csi_socket()).await);
    assert_eq!(identity.get_plugin_info(GetPluginInfoRequest {}).await.unwrap().into_inner().name, DRIVER);
    let offered = identity.get_plugin_capabilities(GetPluginCapabilitiesRequest {}).await.unwrap().into_inner();
    let controller = plugin_capability::Service { r#type: plugin_capability::service::Type::ControllerService.into() };
    assert!(offered.capabilities.iter().any(|it| it.r#type == Some(plugin_capability::Type::Service(controller))));
    let info = rig.node().await.node_get_info(NodeGetInfoRequest {}).await.unwrap().into_inner();
    assert_eq!((&*info.node_id, info.max_volumes_per_node), (NODE, 8));
    assert_eq!(info.accessible_topology.unwrap().segments["topology.disk.csi.azure.com/zone"], "eastus-1");
    let reply = rig.node().await.node_get_capabilities(NodeGetCapabilitiesRequest {}).await.unwrap().into_inner();
    let kinds = reply.capabilities.into_iter().flat_map(|capability| capability.r#type);
    assert_eq!(kinds.map(|node_service_capability::Type::Rpc(rpc)| rpc.r#type).collect::<Vec<_>>(), [1, 2, 3, 5]);

    rig.restart_with(&["--max-volumes=3"]).await;
    assert_eq!(rig.node().await.node_get_info(NodeGetInfoRequest {}).await.unwrap().get_ref().max_volumes_per_node, 3);
}

#[tokio::test]
async fn the_probes_and_the_report_follow_the_kubelets_verdict() {
    let rig = PluginRig::start().await;
    assert_eq!(probes(&rig).await, [200, 503]);
    register(&rig, "topology conflict").await;
    assert_eq!(probes(&rig).await, [503, 503]);
    let says = async |words| rig.report().await.status_message.is_some_and(|message| message.contains(words));
    eventually("the refusal in the report", async || says("topology conflict").await).await;
    register(&rig, "").await;
    eventually("readiness", async || rig.report().await.ready_for_volume_allocation == Some(true)).await;
    assert_eq!(probes(&rig).await, [200, 200]);
}

#[tokio::test]
async fn the_report_is_not_written_when_nothing_has_changed() {
    let rig = PluginRig::start().await;
    let volume = rig.volume(0, None).await;
    eventually("the report", async || rig.report().await.status_message.is_some()).await;
    volume.stage().await.unwrap();
    volume.until_epochs(Some(0), None).await;
    volume.publish("first").await.unwrap();
    volume.publish("second").await.unwrap();
    let reasons = "one each to create it, to describe the plugin, and to list the volume as staged and as opened";
    assert!(rig.report_writes() <= 4, "{} writes, not {reasons}", rig.report_writes());
}

#[tokio::test]
async fn the_clouds_slot_count_replaces_the_estimate_by_a_new_registration_and_outlives_a_restart() {
    let rig = PluginRig::start().await;
    let slots =
        async || rig.node().await.node_get_info(NodeGetInfoRequest {}).await.unwrap().into_inner().max_volumes_per_node;
    assert_eq!(slots().await, 8);
    let size = until("the size", async || rig.report().await.vm_size.ok_or(())).await;
    let patch = Patch::Merge(json!({"spec": {"vmSizeLimits": {"vmSize": size, "maxDataDiskCount": 11}}}));
    rig.reports.patch(NODE, &Default::default(), &patch).await.unwrap();
    rig.until_logged("-reg.sock was removed; making it again").await;
    assert_eq!(slots().await, 11);
    rig.restart().await;
    assert_eq!(slots().await, 11);
}

#[tokio::test]
async fn sockets_that_are_removed_come_back_for_the_next_kubelet() {
    let rig = PluginRig::start().await;
    register(&rig, "").await;
    fs::remove_dir_all(rig.path("kubelet/plugins_registry")).unwrap();
    fs::remove_file(rig.csi_socket()).unwrap();
    register(&rig, "").await;
    assert_eq!(rig.node().await.node_get_info(NodeGetInfoRequest {}).await.unwrap().into_inner().node_id, NODE);
}

#[tokio::test]
async fn a_second_plugin_leaves_the_first_one_alone() {
    let rig = PluginRig::start().await;
    let second = tokio::process::Command::from(rig.command()).kill_on_drop(true).output();
    let output = tokio::time::timeout(std::time::Duration::from_secs(30), second).await.unwrap().unwrap();
    assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains("another node plugin"));
    assert!(rig.csi_socket().exists());
}

#[tokio::test]
async fn a_call_outlives_the_kubelets_patience_and_is_finished_before_the_plugin_stops() {
    let rig = PluginRig::start().await;
    let volume = rig.volume(0, Some(Blank)).await;
    tokio::select! {
        result = volume.stage() => panic!("staged before the controller answered: {result:?}"),
        () = volume.until_opened() => {}
    }
    assert_refused(volume.stage().await, Code::Aborted, "still running");
    rig.terminate();
    eventually("the plugin to unregister", async || !registry_socket(&rig).exists()).await;
    volume.answer().await;
    assert!(rig.ended_well().await && volume.is_staged());
}

#[tokio::test]
async fn paths_outside_the_kubelets_folder_and_huge_messages_are_refused() {
    let rig = PluginRig::start().await;
    let mut volume = rig.volume(0, None).await;
    volume.staging = rig.path("kubelet/../dev");
    assert_refused(volume.stage().await, Code::InvalidArgument, "--kubelet-dir");
    assert_refused(volume.unstage().await, Code::InvalidArgument, "--kubelet-dir");
    volume.attributes.insert("padding".into(), "x".repeat(3 << 20));
    assert_refused(volume.stage().await, Code::OutOfRange, "too large");
}

#[tokio::test]
async fn mount_options_reach_no_shell_and_secrets_reach_no_log() {
    let rig = PluginRig::start().await;
    let flag = format!("password=hunter2;touch {}", rig.path("touched").display());
    let volume = rig.volume(0, None).await.mounted_as("ext4", &[&flag, "key=hunter2"]);
    rig.replace_tool("mount", r#"echo "$@" >&2; exec /bin/mount "$@""#);
    let status = volume.stage().await.unwrap_err();
    assert!(status.message().contains("password=***") && !status.message().contains("hunter2"), "{status:?}");
    assert!(!rig.log().contains("hunter2") && !rig.path("touched").exists() && !volume.is_staged());
}
