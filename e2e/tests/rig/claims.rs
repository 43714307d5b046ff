//! StorageClasses and claims, and what Kubernetes and the controller make of them.

use std::{collections::BTreeSet, time::Duration};

use diskmoor_emulator::{Call, CallKind, LOCATION, VmSpec};
use diskmoor_sandbox::{NodeSpec, SimulatedNode, objects};
use k8s_openapi::api::{
    core::v1::{PersistentVolume, PersistentVolumeClaim, Pod},
    storage::v1::StorageClass,
};
use kube::{Api, ResourceExt, api::Patch};
use serde_json::{Value, from_value, json};

use super::{Disk, Node, Rig, create, snapshots::Snapshots};

fn with(mut object: Value, changes: Value) -> Value {
    object.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    object
}

impl Rig {
    pub fn claims(&self) -> Api<PersistentVolumeClaim> {
        Api::namespaced(self.client.clone(), &self.id)
    }

    pub fn pods(&self) -> Api<Pod> {
        Api::namespaced(self.client.clone(), &self.id)
    }

    /// A node whose kubelet runs for as long as the first value lives.
    pub async fn live_node(&self, short: &str, zone: Option<u8>) -> (SimulatedNode, Node) {
        let vm = VmSpec { zone: zone.map(|zone| zone.to_string()), ..VmSpec::standalone(self.name(short)) };
        let vm = self.azure.add_vm(vm);
        let node = Node { name: vm.computer_name.clone(), vm };
        (SimulatedNode::start(self.client.clone(), self.live_spec(&node)).await.unwrap(), node)
    }

    pub fn live_spec(&self, node: &Node) -> NodeSpec {
        let mut spec = NodeSpec { heartbeat: Duration::from_secs(1), slots: Some(node.vm.slots), ..self.spec(node) };
        spec.labels.insert("test".into(), self.id.clone());
        spec.labels.extend(node.vm.zone.iter().map(|zone| (objects::ZONE_KEY.into(), format!("{LOCATION}-{zone}"))));
        spec
    }

    /// A pod that the scheduler puts on one of this test's live nodes.
    pub async fn schedule(&self, name: &str, claims: &[&str]) {
        let mut pod = objects::pod(&self.id, name, claims, None);
        pod.spec.as_mut().unwrap().node_selector = Some([("test".into(), self.id.clone())].into());
        create(&self.pods(), pod).await;
    }

    /// Waits until the pod runs, and gives its node.
    pub async fn running(&self, pod: &str) -> String {
        self.until("the pod to run", async || {
            let Pod { spec, status, .. } = self.pods().get(pod).await.unwrap();
            let running = status.as_ref().and_then(|status| status.phase.as_deref()) == Some("Running");
            spec.and_then(|spec| spec.node_name).filter(|_| running).ok_or(status)
        })
        .await
    }

    /// `changes` replace top-level fields.
    pub async fn class(&self, short: &str, changes: Value) -> String {
        let class = with(json!({"metadata": {"name": self.name(short)}, "provisioner": self.driver}), changes);
        create::<StorageClass>(&self.all(), from_value(class).unwrap()).await.name_any()
    }

    /// `changes` replace fields of the spec.
    pub async fn claim(&self, short: &str, class: &str, changes: Value) -> PersistentVolumeClaim {
        let spec = json!({
            "storageClassName": class, "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1500Mi"}},
        });
        let claim = json!({"metadata": {"name": self.name(short)}, "spec": with(spec, changes)});
        create(&self.claims(), from_value(claim).unwrap()).await
    }

    pub async fn bound(&self, claim: &PersistentVolumeClaim) -> (PersistentVolume, Disk) {
        let probe = async || {
            let claim = self.claims().get(&claim.name_any()).await.unwrap();
            let bound = claim.status.as_ref().and_then(|status| status.phase.as_deref()) == Some("Bound");
            claim.spec.and_then(|spec| spec.volume_name).filter(|_| bound).ok_or(claim.status)
        };
        let name = self.until("the claim to be bound", probe).await;
        let pv = self.all::<PersistentVolume>().get(&name).await.unwrap();
        let handle = pv.spec.clone().unwrap().csi.unwrap().volume_handle;
        (pv, Disk { name, handle })
    }

    pub async fn ask_for(&self, claim: &str, size: &str) {
        let request = Patch::Merge(json!({"spec": {"resources": {"requests": {"storage": size}}}}));
        // The API server learns from a cache whether the class allows it.
        self.until("the request to be taken", async || self.claims().patch(claim, &Default::default(), &request).await)
            .await;
    }

    pub async fn claim_status(&self, claim: &str, holds: impl Fn(&Value) -> bool) -> Value {
        self.until(&format!("the status of claim {claim}"), async || {
            let status = json!(self.claims().get(claim).await.unwrap().status);
            if holds(&status) { Ok(status) } else { Err(status) }
        })
        .await
    }

    /// Returns the claim's status.
    pub async fn resize_stage(&self, claim: &str, stage: &str) -> Value {
        self.claim_status(claim, |status| status["allocatedResourceStatuses"]["storage"] == stage).await
    }

    pub fn snapshots(&self) -> Snapshots {
        Snapshots::new(&self.client, &self.id, &self.driver)
    }

    pub fn snapshots_made(&self) -> Vec<String> {
        self.azure.snapshots().into_iter().map(|snapshot| snapshot.id).collect()
    }

    /// New snapshots are not ready until [`Self::finish_snapshots`].
    pub fn hold_snapshots(&self) {
        self.azure.configure(|options| options.hold_snapshots = true);
    }

    pub fn finish_snapshots(&self) {
        self.azure.configure(|options| options.hold_snapshots = false);
        self.snapshots_made().iter().for_each(|snapshot| self.azure.set_completion(snapshot, 100).unwrap());
    }

    /// Waits until the snapshot is ready, and gives its handle.
    pub async fn snapshot_ready(&self, name: &str) -> String {
        self.until(&format!("snapshot {name} to be ready"), async || self.snapshots().ready(name).await).await
    }

    pub async fn delete_claim(&self, claim: &PersistentVolumeClaim) {
        self.claims().delete(&claim.name_any(), &Default::default()).await.unwrap();
        self.gone(&self.claims(), &claim.name_any()).await;
    }

    pub fn disk_writes(&self) -> Vec<Call> {
        self.azure.journal().into_iter().filter(|call| call.kind == CallKind::DiskWrite).collect()
    }

    /// The disks that the controller has ever asked for and that exist now.
    pub fn disks_made(&self) -> BTreeSet<String> {
        let asked = self.disk_writes().into_iter().filter(|call| call.method == "PUT");
        asked.map(|call| call.path.to_lowercase()).filter(|disk| self.azure.disk_exists(disk)).collect()
    }

    pub async fn no_volumes_left(&self) {
        let probe = async || self.volumes.list(&Default::default()).await.unwrap().items.pop().map_or(Ok(()), Err);
        self.until("every AzVolume to go", probe).await;
    }

    pub async fn volume_in_state(&self, name: &str, state: &str) {
        self.until(&format!("AzVolume {name} to be {state}"), async || {
            let status = self.volumes.get_opt(name).await.unwrap().and_then(|volume| volume.status);
            status.as_ref().is_some_and(|status| status.state == state).then_some(()).ok_or(status)
        })
        .await;
    }
}
