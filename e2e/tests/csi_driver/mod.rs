//! `--cloud csi`, against a driver that the tests script and against our own Controller service.

mod attaching;
mod connection;
mod contract;
mod own_service;
mod script;
mod secrecy;
mod volumes;

use std::{collections::HashMap, ops::Deref};

use diskmoor_emulator::{Options, VmSpec};
use diskmoor_sandbox::objects;
use k8s_openapi::api::{
    core::v1::{PersistentVolumeClaim, Secret},
    storage::v1::VolumeAttachment,
};
use kube::{Api, ResourceExt};
use serde_json::{Value, from_value, json};

use self::script::{Driver, Rpc};
use crate::rig::{Disk, Node, Rig, create, patch};

const ZONE: &str = "example.com/Rack";

/// A rig whose controller drives a scripted driver.
struct ScriptedDriver {
    rig: Rig,
    csi: Driver,
}

impl Deref for ScriptedDriver {
    type Target = Rig;

    fn deref(&self) -> &Rig {
        &self.rig
    }
}

impl ScriptedDriver {
    /// Neither the driver nor the controller runs yet.
    async fn idle(rpcs: &[Rpc]) -> Self {
        let rig = Rig::idle(Options::default()).await;
        Self { csi: Driver::new(&rig.driver, rpcs), rig }
    }

    async fn start(rpcs: &[Rpc]) -> Self {
        let mut stage = Self::idle(rpcs).await;
        stage.run(&[]).await;
        stage
    }

    async fn run(&mut self, flags: &[&str]) {
        self.csi.start();
        self.lead(flags).await;
    }

    /// Kills the controller, if there is one, and starts another.
    async fn lead(&mut self, flags: &[&str]) {
        let address = format!("--csi-address=unix://{}", self.csi.socket().display());
        self.rig.restart(&[&["--cloud=csi", &address, "--audit-interval=1s"], flags].concat()).await;
    }

    /// One whose id for the driver is `Host:` and its short name, which is also its zone.
    async fn host(&self, short: &str) -> Node {
        let node = Node { name: self.name(short), vm: self.azure.add_vm(VmSpec::standalone(self.name(short))) };
        let mut spec = self.spec(&node);
        spec.labels.insert(ZONE.into(), short.into());
        let mut registration = objects::csi_node(&spec);
        let entry = &mut registration.spec.drivers[0];
        (entry.node_id, entry.topology_keys) = (format!("Host:{short}"), Some(vec![ZONE.into()]));
        create(&self.all(), objects::node(&spec)).await;
        create(&self.all(), registration).await;
        node
    }

    /// A volume of the driver's and its PersistentVolume. `source` and `changes` add to `spec.csi` and `spec`.
    async fn existing(&self, short: &str, handle: &str, mut source: Value, mut changes: Value) -> Disk {
        let disk = Disk { name: self.name(short), handle: handle.into() };
        self.csi.add_volume(handle);
        (source["driver"], source["volumeHandle"]) = (json!(self.driver), json!(handle));
        changes["csi"] = source;
        self.pv(&disk, changes).await;
        disk
    }

    async fn plain(&self, short: &str) -> Disk {
        self.existing(short, &self.name(short), json!({}), json!({})).await
    }

    /// Makes a VolumeAttachment, and returns its name once it is attached.
    async fn attached(&self, disk: &Disk, node: &Node) -> String {
        let name = self.va(disk, node).await;
        self.va_where(&name, |status| status.attached.then_some(())).await;
        name
    }

    async fn detached(&self, attachment: &str) {
        self.delete_va(attachment).await;
        self.gone(&self.all::<VolumeAttachment>(), attachment).await;
    }

    /// Returns its content, which tells it from the others.
    async fn secret(&self, name: &str) -> HashMap<String, String> {
        let content = HashMap::from([("password".into(), format!("hunter2-{name}"))]);
        let secret: Secret = from_value(json!({"metadata": {"name": name}, "stringData": content})).unwrap();
        create(&Api::namespaced(self.client.clone(), &self.id), secret).await;
        content
    }
}

async fn grow(rig: &Rig, claim: &PersistentVolumeClaim, size: &str) {
    patch(&rig.claims(), &claim.name_any(), json!({"spec": {"resources": {"requests": {"storage": size}}}})).await;
}

/// Waits until the claim has `value` at `pointer` in its status.
async fn claim_shows(rig: &Rig, claim: &PersistentVolumeClaim, pointer: &str, value: &str) {
    let probe = async || {
        let status = json!(rig.claims().get(&claim.name_any()).await.unwrap().status);
        (status.pointer(pointer) == Some(&json!(value))).then_some(()).ok_or(status)
    };
    rig.until(&format!("{pointer} to be {value}"), probe).await;
}
