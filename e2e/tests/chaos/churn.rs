//! Kubernetes's and the kubelets' part, played by the test, which therefore knows when each disk was mounted where.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    time::Instant,
};

use diskmoor_api::{Role, keys};
use diskmoor_sandbox::objects;
use k8s_openapi::api::{core::v1 as core, storage::v1::VolumeAttachment};
use kube::{ResourceExt, api::Patch};
use serde_json::json;
use tokio::sync::Mutex;

use super::checker::Mount;
use crate::rig::{Disk, Node, Rig};

pub struct Churn<'a> {
    rig: &'a Rig,
    pub nodes: Vec<Node>,
    /// Every other one has a replica.
    pub disks: Vec<Disk>,
    pub mounts: RefCell<Vec<Mount>>,
    /// Pairs of node and handle.
    in_use: Mutex<BTreeSet<(String, String)>>,
    retired: Cell<usize>,
}

impl<'a> Churn<'a> {
    pub async fn set_up(rig: &'a Rig) -> Self {
        let (mut nodes, mut disks) = (Vec::new(), Vec::new());
        for name in ["a", "b", "c"] {
            nodes.push(rig.node(name).await);
        }
        for index in 0..4 {
            disks.push(rig.shared_disk(&format!("d{index}"), 1 + index % 2));
            rig.pv(&disks[index as usize], json!({})).await;
        }
        let churn =
            Self { rig, nodes, disks, mounts: RefCell::default(), in_use: Mutex::default(), retired: Cell::new(0) };
        for disk in churn.disks.iter().skip(1).step_by(2) {
            churn.ask_for_replicas(disk, "1").await;
        }
        churn
    }

    pub fn moves(&self) -> usize {
        self.mounts.borrow().len()
    }

    pub fn is_over(&self) -> bool {
        self.retired.get() == self.disks.len()
    }

    /// The next node asks for the disk while the last still has it mounted.
    pub async fn keep_moving(&self, disk: &Disk, over: &Cell<bool>) {
        let mut last: Option<(&Node, Instant)> = None;
        // A move back to the last node finds a replica there, so that only the controller keeps two writers apart.
        let route = [0, 1, 0, 2, 1, 2].map(|index| &self.nodes[index]);
        for node in route.into_iter().cycle().take_while(|_| !over.get()) {
            self.ask(disk, node).await;
            let early = match last {
                Some(last) => {
                    let early = self.rig.until("an answer", async || self.answer(disk, node).await.ok_or(())).await;
                    let at = Instant::now();
                    self.let_go(disk, last).await;
                    early.then_some(at)
                }
                None => None,
            };
            let allowed = async || self.answer(disk, node).await.filter(|yes| *yes).ok_or(disk.on(node));
            self.rig.until("leave to mount", allowed).await;
            last = Some((node, early.unwrap_or_else(Instant::now)));
        }
        if let Some(last) = last {
            self.let_go(disk, last).await;
        }
        self.ask_for_replicas(disk, "0").await;
        self.retired.set(self.retired.get() + 1);
    }

    /// Whether the node may mount the disk, once the controller has either allowed that or said why not.
    async fn answer(&self, disk: &Disk, node: &Node) -> Option<bool> {
        let status = self.rig.records.get(&disk.on(node)).await.ok()?.status?;
        if status.usable_as() == Some(Role::Primary) {
            let attachment = self.rig.all::<VolumeAttachment>().get(&self.rig.va_object(disk, node).name_any()).await;
            return attachment.ok()?.status?.attached.then_some(true);
        }
        status.condition(keys::BLOCKED_CONDITION).map(|_| false)
    }

    async fn ask(&self, disk: &Disk, node: &Node) {
        let (api, attachment) = (self.rig.all::<VolumeAttachment>(), self.rig.va_object(disk, node));
        self.rig
            .until("a new VolumeAttachment", async || match api.get_opt(&attachment.name_any()).await {
                Ok(Some(found)) if found.metadata.deletion_timestamp.is_none() => Ok(()),
                Ok(None) => api.create(&Default::default(), &attachment).await.map(drop).map_err(Some),
                other => Err(other.err()),
            })
            .await;
        self.report(disk, node, true).await;
    }

    async fn let_go(&self, disk: &Disk, (node, from): (&Node, Instant)) {
        let (vm, until) = (node.vm.id.clone(), Instant::now());
        self.mounts.borrow_mut().push(Mount { disk: disk.handle.clone(), vm, from, until });
        self.report(disk, node, false).await;
        let (api, name) = (self.rig.all::<VolumeAttachment>(), self.rig.va_object(disk, node).name_any());
        self.rig
            .until("the VolumeAttachment's deletion", async || match api.delete(&name, &Default::default()).await {
                Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
                other => other.map(drop),
            })
            .await;
    }

    async fn report(&self, disk: &Disk, node: &Node, in_use: bool) {
        let (mut all, pair) = (self.in_use.lock().await, (node.name.clone(), disk.handle.clone()));
        _ = if in_use { all.insert(pair) } else { all.remove(&pair) };
        let here = all.iter().filter(|(name, _)| *name == node.name);
        let names = Vec::from_iter(here.map(|(_, handle)| objects::unique_volume_name(&self.rig.driver, handle)));
        let (nodes, patch) = (self.rig.all::<core::Node>(), Patch::Merge(json!({"status": {"volumesInUse": names}})));
        self.rig
            .until("the Node's status", async || nodes.patch_status(&node.name, &Default::default(), &patch).await)
            .await;
    }

    async fn ask_for_replicas(&self, disk: &Disk, count: &str) {
        let patch = Patch::Merge(json!({"metadata": {"annotations": {keys::REPLICAS: count}}}));
        let pvs = self.rig.all::<core::PersistentVolume>();
        self.rig.until("the annotation", async || pvs.patch(&disk.name, &Default::default(), &patch).await).await;
    }
}
