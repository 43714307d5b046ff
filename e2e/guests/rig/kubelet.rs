//! A kubelet that the test scripts: its heartbeats come from the host, and its CSI calls go to the guest's real plugin.
//!
//! An emulated guest takes a real kubelet and its containers too long for a hundred takeovers.

use std::{cell::RefCell, time::Duration};

use diskmoor_api::keys::AZURE_DRIVER;
use diskmoor_csi::v1::{
    node_client::NodeClient,
    volume_capability::{AccessMode, AccessType, MountVolume, access_mode::Mode},
    *,
};
use diskmoor_sandbox::{NodeSpec, SimulatedNode, Unreachable, objects};
use k8s_openapi::api::core::v1 as core;
use kube::{Api, ResourceExt, api::Patch};
use serde_json::{Value, json};
use tonic::transport::{Channel, Endpoint};

use super::{
    cluster::{Cluster, create},
    ledger,
    node::Node,
};

pub struct Kubelet<'a> {
    pub node: &'a Node,
    cluster: &'a Cluster,
    heartbeats: RefCell<Option<SimulatedNode>>,
    unreachable: RefCell<Option<Unreachable>>,
}

/// A pod that has one disk mounted.
pub struct RunningPod {
    pub name: String,
    /// Where the disk is mounted for it.
    pub path: String,
    disk: usize,
}

fn staging_path(disk: usize) -> String {
    format!("/var/lib/kubelet/plugins/kubernetes.io/csi/{AZURE_DRIVER}/disk{disk}/globalmount")
}

fn capability() -> Option<VolumeCapability> {
    let access_type = Some(AccessType::Mount(MountVolume { fs_type: "ext4".into(), ..Default::default() }));
    Some(VolumeCapability { access_type, access_mode: Some(AccessMode { mode: Mode::SingleNodeMultiWriter.into() }) })
}

impl<'a> Kubelet<'a> {
    /// Registers both nodes, and starts their plugins.
    pub async fn pair(cluster: &'a Cluster) -> [Self; 2] {
        let new = |node| Self { node, cluster, heartbeats: RefCell::default(), unreachable: RefCell::default() };
        let [a, b] = cluster.nodes.each_ref().map(new);
        tokio::join!(a.boot(), b.boot());
        [a, b]
    }

    /// Does what follows a guest's boot.
    pub async fn boot(&self) {
        self.node.booted().await;
        self.resume().await;
        let boot_id = self.node.shell("cat /proc/sys/kernel/random/boot_id").unwrap();
        self.report(json!({"nodeInfo": {"bootID": boot_id}, "volumesInUse": null})).await;
        self.cluster.start_plugin(self.node);
        let probe = async || anyhow::Ok(self.connect().await?.node_get_info(NodeGetInfoRequest {}).await?);
        self.cluster.until(&format!("the plugin on {}", self.node.name), probe).await;
    }

    /// Stops the heartbeats, and the answers to the controller's probes.
    pub async fn fall_silent(&self) {
        self.heartbeats.take();
        let unreachable = Unreachable::at(self.node.address).await.unwrap();
        self.unreachable.replace(Some(unreachable));
    }

    pub async fn resume(&self) {
        self.unreachable.take();
        let spec = NodeSpec {
            heartbeat: Duration::from_secs(1),
            address: Some(self.node.address),
            ..NodeSpec::new(self.node.name, &self.cluster.vm(self.node).provider_id)
        };
        let heartbeats = SimulatedNode::start_idle(self.cluster.client.clone(), spec).await.unwrap();
        self.heartbeats.replace(Some(heartbeats));
        // After a long silence, the controller-manager has marked the node as not ready.
        self.report(json!({"conditions": [{"type": "Ready", "status": "True"}]})).await;
    }

    /// Makes a pod on this node, and mounts its disk once that is attached. `attributes` are the volume's.
    pub async fn run_pod(&self, name: &str, disk: usize, attributes: &[(&str, &str)]) -> RunningPod {
        let (cluster, volume_id) = (self.cluster, &self.cluster.disks[disk]);
        create(&cluster.pods(), &objects::pod("default", name, &[&format!("disk{disk}")], Some(self.node.name))).await;
        let unique_name = objects::unique_volume_name(AZURE_DRIVER, volume_id);
        self.report(json!({"volumesInUse": [unique_name]})).await;
        let is_attached = async || {
            let status = self.nodes().get(self.node.name).await.unwrap().status.unwrap();
            status.volumes_attached.iter().flatten().find(|it| it.name == unique_name).map(drop).ok_or("it is not")
        };
        cluster.until(&format!("disk{disk} to be attached to {}", self.node.name), is_attached).await;

        let uid = cluster.pods().get(name).await.unwrap().uid().unwrap();
        let path = format!("/var/lib/kubelet/pods/{uid}/volumes/kubernetes.io~csi/disk{disk}/mount");
        // Without a publish context the plugin would wait for a record, as in direct mode. It takes the LUN from the record.
        let stage = NodeStageVolumeRequest {
            publish_context: [("LUN".into(), "63".into())].into(),
            volume_id: volume_id.clone(),
            staging_target_path: staging_path(disk),
            volume_capability: capability(),
            volume_context: attributes.iter().map(|&(key, value)| (key.into(), value.into())).collect(),
            ..Default::default()
        };
        let publish = NodePublishVolumeRequest {
            publish_context: stage.publish_context.clone(),
            volume_id: volume_id.clone(),
            staging_target_path: staging_path(disk),
            target_path: path.clone(),
            volume_capability: capability(),
            volume_context: stage.volume_context.clone(),
            ..Default::default()
        };
        self.node.shell(&format!("mkdir -p {} {}", staging_path(disk), path.trim_end_matches("mount"))).unwrap();
        let mount = async || {
            let mut plugin = self.connect().await?;
            plugin.node_stage_volume(stage.clone()).await?;
            anyhow::Ok(plugin.node_publish_volume(publish.clone()).await?)
        };
        cluster.until(&format!("disk{disk} to be mounted on {}", self.node.name), mount).await;
        let running = Patch::Merge(json!({"status": {"phase": "Running"}}));
        cluster.pods().patch_status(name, &Default::default(), &running).await.unwrap();
        RunningPod { name: name.into(), path, disk }
    }

    /// Starts a writer under the pod's name, and waits until it has acknowledged some records.
    pub async fn start_writer(&self, RunningPod { name, path, .. }: &RunningPod) {
        self.node.shell(&format!("agent write {path} {name} >/dev/hvc0 2>&1 &")).unwrap();
        let probe = async || Some(ledger::count(self.node, name, "acknowledged")).filter(|count| *count >= 8).ok_or(());
        self.cluster.until(&format!("{name} to write"), probe).await;
    }

    /// Unmounts the pod's disk, and reports it as no longer in use.
    pub async fn unmount(&self, pod: &RunningPod) {
        let volume_id = &self.cluster.disks[pod.disk];
        let unpublish = NodeUnpublishVolumeRequest { volume_id: volume_id.clone(), target_path: pod.path.clone() };
        let unstage =
            NodeUnstageVolumeRequest { volume_id: volume_id.clone(), staging_target_path: staging_path(pod.disk) };
        let unmount = async || {
            let mut plugin = self.connect().await?;
            plugin.node_unpublish_volume(unpublish.clone()).await?;
            anyhow::Ok(plugin.node_unstage_volume(unstage.clone()).await?)
        };
        self.cluster.until(&format!("the disk of {} to be unmounted", pod.name), unmount).await;
        self.report(json!({"volumesInUse": null})).await;
    }

    /// Ends a pod in good order.
    pub async fn stop_pod(&self, pod: &RunningPod) {
        self.node.shell("while killall -q agent; do sleep 0.1; done").unwrap();
        self.unmount(pod).await;
        let at_once = kube::api::DeleteParams::default().grace_period(0);
        self.cluster.pods().delete(&pod.name, &at_once).await.unwrap();
    }

    /// Has the plugin grow the pod's filesystem, and gives the size that it reports.
    pub async fn expand(&self, pod: &RunningPod, bytes: i64) -> i64 {
        let request = NodeExpandVolumeRequest {
            volume_id: self.cluster.disks[pod.disk].clone(),
            volume_path: pod.path.clone(),
            capacity_range: Some(CapacityRange { required_bytes: bytes, limit_bytes: 0 }),
            ..Default::default()
        };
        let expand = async || anyhow::Ok(self.connect().await?.node_expand_volume(request.clone()).await?);
        self.cluster.until("the filesystem to grow", expand).await.into_inner().capacity_bytes
    }

    async fn connect(&self) -> anyhow::Result<NodeClient<Channel>> {
        let endpoint = Endpoint::from_shared(format!("http://127.0.0.1:{}", self.node.csi_port))?;
        Ok(NodeClient::new(endpoint.timeout(super::WAIT_TIMEOUT).connect().await?))
    }

    fn nodes(&self) -> Api<core::Node> {
        Api::all(self.cluster.client.clone())
    }

    async fn report(&self, status: Value) {
        let patch = Patch::Merge(json!({"status": status}));
        self.nodes().patch_status(self.node.name, &Default::default(), &patch).await.unwrap();
    }
}
