//! What a node's plugin reports in its AzDriverNode, one call each, and nodes whose plugin is simulated.

use diskmoor_api::{AzDriverNode, AzDriverNodeSpec, ReleaseRequest};
use diskmoor_emulator::VmSpec;
use diskmoor_sandbox::{NodeSpec, SimulatedNode, objects};
use k8s_openapi::api::storage::v1::CSIDriver;
use kube::{Api, api::Patch};
use serde_json::{Value, json};

use super::{Disk, Node, Rig, create};

impl Rig {
    pub fn driver_nodes(&self) -> Api<AzDriverNode> {
        self.own()
    }

    /// A running node with a plugin that stages, releases and answers.
    pub async fn node_with_plugin(&self, short: &str) -> (SimulatedNode, Node) {
        let vm = self.azure.add_vm(VmSpec::standalone(self.name(short)));
        let node = Node { name: vm.computer_name.clone(), vm };
        (self.start_with_plugin(&node).await, node)
    }

    pub async fn start_with_plugin(&self, node: &Node) -> SimulatedNode {
        let spec = NodeSpec { plugin_namespace: Some(self.id.clone()), ..self.live_spec(node) };
        SimulatedNode::start(self.client.clone(), spec).await.unwrap()
    }

    /// Makes the CSIDriver anew, with or without direct attach.
    pub async fn set_direct(&self, is_direct: bool) {
        let mut driver = objects::csi_driver(&self.driver);
        driver.spec.attach_required = Some(!is_direct);
        let _ = self.all::<CSIDriver>().delete(&self.driver, &Default::default()).await;
        create(&self.all(), driver).await;
    }

    /// Merges `status` into the node's AzDriverNode, which is made if it is missing.
    pub async fn plugin_reports(&self, node: &Node, status: Value) {
        let spec = AzDriverNodeSpec { node_name: node.name.clone(), ..Default::default() };
        match self.driver_nodes().create(&Default::default(), &AzDriverNode::new(&node.name, spec)).await {
            Err(kube::Error::Api(refusal)) if refusal.is_already_exists() => {}
            result => {
                result.unwrap();
            }
        }
        let patch = Patch::Merge(json!({"status": status}));
        self.driver_nodes().patch_status(&node.name, &Default::default(), &patch).await.unwrap();
    }

    /// `report` has the fields of the only entry of `status.disks`.
    pub async fn plugin_reports_disk(&self, node: &Node, disk: &Disk, mut report: Value) {
        report["volumeId"] = json!(disk.handle.to_lowercase());
        self.plugin_starts(node, json!([report])).await;
    }

    /// A plugin that reports on disks, with this `status.disks`.
    pub async fn plugin_starts(&self, node: &Node, disks: Value) {
        let time = "2026-01-01T00:00:00Z";
        self.plugin_reports(node, json!({"lastHeartbeatTime": time, "reportsDisksSince": time, "disks": disks})).await;
    }

    pub async fn epoch(&self, disk: &Disk, node: &Node) -> i64 {
        self.status_where(&disk.on(node), |status| status.epoch.is_some()).await.epoch.unwrap()
    }

    /// The kubelet lists the disk as in use, and the plugin stages it in the record's epoch.
    pub async fn stage(&self, disk: &Disk, node: &Node) {
        self.set_in_use(node, &[disk]).await;
        self.plugin_reports_disk(node, disk, json!({"stagedEpoch": self.epoch(disk, node).await})).await;
    }

    /// The plugin releases the record's epoch, and the kubelet stops listing the disk.
    pub async fn unstage(&self, disk: &Disk, node: &Node) {
        self.plugin_reports_disk(node, disk, json!({"releasedEpoch": self.epoch(disk, node).await})).await;
        self.set_in_use(node, &[]).await;
    }

    /// Waits for a request to the node's plugin.
    pub async fn release_request(&self, node: &Node) -> ReleaseRequest {
        let request = async || self.driver_nodes().get(&node.name).await.unwrap().spec.release_requests.pop().ok_or(());
        self.until("a request to the plugin", request).await
    }
}
