//! What operators, Kubernetes and kubelets do, one call each.

use std::fmt::Debug;

use diskmoor_api::{AzVolumeAttachment, Role, keys};
use diskmoor_core::names;
use diskmoor_emulator::{DiskSpec, Vm, VmSpec};
use diskmoor_sandbox::{NodeSpec, objects};
use k8s_openapi::api::{
    admissionregistration::v1::{ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding},
    core::v1 as core,
    storage::v1::{CSINode, VolumeAttachment},
};
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, from_value, json};

use super::Rig;

pub struct Node {
    pub name: String,
    pub vm: Vm,
}

impl AsRef<str> for Node {
    fn as_ref(&self) -> &str {
        &self.vm.id
    }
}

#[derive(Clone)]
pub struct Disk {
    /// The disk's name, which is also that of its PersistentVolume and its AzVolume.
    pub name: String,
    pub handle: String,
}

impl AsRef<str> for Disk {
    fn as_ref(&self) -> &str {
        &self.handle
    }
}

impl Disk {
    /// The name of its record on `node`.
    pub fn on(&self, node: &Node) -> String {
        format!("{}-{}-attachment", self.name, node.name)
    }
}

pub async fn create<K: Clone + Debug + Serialize + DeserializeOwned>(api: &Api<K>, object: K) -> K {
    api.create(&Default::default(), &object).await.unwrap()
}

pub async fn patch<K: Clone + Debug + DeserializeOwned>(api: &Api<K>, name: &str, patch: Value) {
    api.patch(name, &PatchParams::default(), &Patch::Merge(patch)).await.unwrap();
}

impl Rig {
    pub fn name(&self, short: &str) -> String {
        format!("{}-{short}", self.id)
    }

    /// A standalone VM that is a Ready node.
    pub async fn node(&self, short: &str) -> Node {
        self.join(self.azure.add_vm(VmSpec::standalone(self.name(short)))).await
    }

    pub async fn join(&self, vm: Vm) -> Node {
        let node = Node { name: vm.computer_name.clone(), vm };
        create(&self.all(), objects::node(&self.spec(&node))).await;
        create(&self.all(), objects::csi_node(&self.spec(&node))).await;
        node
    }

    pub fn spec(&self, node: &Node) -> NodeSpec {
        let labels = [("rig".into(), self.id.clone())].into();
        NodeSpec { driver: self.driver.clone(), labels, ..NodeSpec::new(&node.name, &node.vm.provider_id) }
    }

    pub async fn remove_node(&self, node: &Node) {
        self.all::<CSINode>().delete(&node.name, &Default::default()).await.unwrap();
        self.all::<core::Node>().delete(&node.name, &Default::default()).await.unwrap();
    }

    pub async fn set_in_use(&self, node: &Node, disks: &[&Disk]) {
        let names: Vec<_> = disks.iter().map(|disk| objects::unique_volume_name(&self.driver, &disk.handle)).collect();
        self.patch_node(node, json!({"volumesInUse": names})).await;
    }

    pub async fn set_not_ready(&self, node: &Node) {
        self.patch_node(node, json!({"conditions": [{"type": "Ready", "status": "Unknown"}]})).await;
    }

    async fn patch_node(&self, node: &Node, status: Value) {
        let patch = Patch::Merge(json!({"status": status}));
        self.all::<core::Node>().patch_status(&node.name, &Default::default(), &patch).await.unwrap();
    }

    pub fn disk(&self, short: &str) -> Disk {
        self.shared_disk(short, 1)
    }

    pub fn shared_disk(&self, short: &str, shares: u32) -> Disk {
        Disk { name: self.name(short), handle: self.azure.add_disk(DiskSpec::new(self.name(short)).max_shares(shares)) }
    }

    /// A disk with a ReadWriteOnce PersistentVolume.
    pub async fn volume(&self, short: &str) -> Disk {
        let disk = self.disk(short);
        self.pv(&disk, json!({})).await;
        disk
    }

    /// `changes` replace fields of the spec.
    pub async fn pv(&self, disk: &Disk, changes: Value) {
        let mut pv = json!(objects::persistent_volume(&disk.name, &self.driver, &disk.handle));
        pv["spec"].as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        create::<core::PersistentVolume>(&self.all(), from_value(pv).unwrap()).await;
    }

    pub fn allow_primaries(&self, disk: &Disk) {
        self.multi_node.lock().unwrap().push(disk.handle.to_lowercase());
    }

    /// A record as an operator writes it, with an attach request.
    pub fn record(&self, disk: &Disk, node: &Node, role: Role) -> AzVolumeAttachment {
        from_value(json!({
            "metadata": {
                "name": disk.on(node),
                "labels": {keys::DRIVER_LABEL: self.driver},
                "annotations": {keys::ATTACH_REQUEST: "test"},
            },
            "spec": {"volumeName": disk.name, "volume_id": disk.handle, "nodeName": node.name, "role": role},
        }))
        .unwrap()
    }

    pub async fn request(&self, disk: &Disk, node: &Node, role: Role) -> String {
        create(&self.records, self.record(disk, node, role)).await.name_any()
    }

    /// Requests the attach and waits for it.
    pub async fn attach(&self, disk: &Disk, node: &Node, role: Role) -> String {
        let name = self.request(disk, node, role).await;
        self.usable(&name, role).await;
        name
    }

    pub async fn set_role(&self, record: &str, role: Role) {
        patch(&self.records, record, json!({"spec": {"role": role}})).await;
    }

    pub async fn annotate(&self, record: &str, key: &str, value: &str) {
        patch(&self.records, record, json!({"metadata": {"annotations": {key: value}}})).await;
    }

    pub async fn set_status(&self, record: &str, status: Value) -> kube::Result<AzVolumeAttachment> {
        self.records.patch_status(record, &Default::default(), &Patch::Merge(json!({"status": status}))).await
    }

    pub async fn delete(&self, record: &str) {
        self.records.delete(record, &Default::default()).await.unwrap();
    }

    /// A VolumeAttachment as Kubernetes makes it.
    pub fn va_object(&self, disk: &Disk, node: &Node) -> VolumeAttachment {
        from_value(json!({
            "metadata": {"name": names::volume_attachment(&self.driver, &disk.handle, &node.name), "labels": {"test": self.id}},
            "spec": {"attacher": self.driver, "nodeName": node.name, "source": {"persistentVolumeName": disk.name}},
        }))
        .unwrap()
    }

    pub async fn va(&self, disk: &Disk, node: &Node) -> String {
        create(&self.all(), self.va_object(disk, node)).await.name_any()
    }

    /// Makes the VolumeAttachment and waits for it to be attached.
    pub async fn publish(&self, disk: &Disk, node: &Node) -> String {
        let name = self.va(disk, node).await;
        self.va_attached(&name).await;
        name
    }

    pub async fn delete_va(&self, name: &str) {
        self.all::<VolumeAttachment>().delete(name, &Default::default()).await.unwrap();
    }

    /// Has the API server refuse the updates of `resource` for which `condition` holds. It takes a moment to apply.
    pub async fn refuse_updates(&self, group: &str, resource: &str, condition: &str) {
        let rule =
            json!({"apiGroups": [group], "apiVersions": ["*"], "operations": ["UPDATE"], "resources": [resource]});
        let policy = json!({"metadata": {"name": self.id}, "spec": {
            "matchConstraints": {"resourceRules": [rule]},
            "validations": [{"expression": format!("request.namespace != '{}' || !({condition})", self.id), "message": "refused by the test"}],
        }});
        create::<ValidatingAdmissionPolicy>(&self.all(), from_value(policy).unwrap()).await;
        let binding =
            json!({"metadata": {"name": self.id}, "spec": {"policyName": self.id, "validationActions": ["Deny"]}});
        create::<ValidatingAdmissionPolicyBinding>(&self.all(), from_value(binding).unwrap()).await;
    }

    pub async fn allow_updates(&self) {
        self.all::<ValidatingAdmissionPolicyBinding>().delete(&self.id, &Default::default()).await.unwrap();
    }
}
