//! The periodic audit: reads all VMs or holders in bulk, and suspects drift wherever they and the records disagree.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use diskmoor_core::{
    audit,
    plan::Event,
    reason::Reason,
    state::{EVENT_REMINDER, Input},
    view::Key,
};
use diskmoor_types::{AttachModel, DiskId, NodeName, VmId};
use tokio::time::{Instant, MissedTickBehavior};
use tracing::{Instrument, debug, info_span, warn};

use crate::{
    cluster::{Cluster, drift},
    executor::Executor,
};

pub(crate) struct Audit {
    cluster: Arc<Cluster>,
    executor: Arc<Executor>,
    /// Each node's disks that are not ours, so that each gets one event.
    foreign_disks: BTreeMap<NodeName, BTreeSet<DiskId>>,
    /// When each Node that shares its VM last got its event, by the Node, the VM and the other Node.
    duplicate_nodes: BTreeMap<(NodeName, VmId, NodeName), Instant>,
}

impl Audit {
    pub(crate) fn new(cluster: Arc<Cluster>, executor: Arc<Executor>) -> Self {
        Self { cluster, executor, foreign_disks: BTreeMap::new(), duplicate_nodes: BTreeMap::new() }
    }

    pub(crate) async fn run(mut self, interval: Duration) {
        let mut ticks = tokio::time::interval(interval);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                biased;
                () = self.cluster.relist.audit_requested() => ticks.reset(),
                _ = ticks.tick() => {}
            }
            if !self.cluster.leadership.authority.is_held() || self.cluster.relist.is_restoring() {
                continue;
            }
            self.report_duplicate_nodes();
            match self.executor.cloud.capabilities().attach_model {
                AttachModel::VmUpdate => self.audit_vms().instrument(info_span!("audit")).await,
                AttachModel::PublishAndList => self.audit_holders().instrument(info_span!("audit")).await,
                AttachModel::PublishOnly => {}
            }
            self.executor.forget_old_reads();
        }
    }

    async fn audit_vms(&mut self) {
        let known = self.cluster.cache.read().vms_and_nodes();
        let nodes: BTreeSet<&NodeName> = known.iter().map(|(_, node)| node).collect();
        self.foreign_disks.retain(|node, _| nodes.contains(node));
        let mut ids: Vec<VmId> = known.iter().map(|(vm, _)| vm.clone()).collect();
        ids.dedup();
        let vms: BTreeMap<_, _> = self.executor.cloud.list_vms(&ids).await.into_iter().collect();
        if let Some(error) = vms.values().find_map(|vm| vm.as_ref().err()) {
            let count = vms.values().filter(|vm| vm.is_err()).count();
            warn!(count, %error, "the audit could not read some VMs");
        }
        for (id, node) in &known {
            let Some(Ok(vm)) = vms.get(id) else { continue };
            let foreign = drift::examine(&self.cluster, node, id, vm.as_ref());
            let reported = self.foreign_disks.entry(node.clone()).or_default();
            for disk in foreign.difference(reported) {
                let message = format!(
                    "Disk {disk} is attached to this node, and no PersistentVolume or record names it. diskmoor leaves it alone; \
                     it takes one of the node's slots until you detach it."
                );
                self.cluster.publish_on_node(node, Event::normal("ForeignDisk", message));
            }
            *reported = foreign;
            tokio::task::yield_now().await;
        }
        debug!(vms = ids.len(), "audited");
    }

    async fn audit_holders(&self) {
        let Cluster { cache, states, .. } = &*self.cluster;
        let disks: Vec<DiskId> = cache.read().keys().iter().filter_map(Key::disk).cloned().collect();
        let listed = match self.executor.deadline.read(self.executor.cloud.holders(&disks)).await {
            Ok(listed) => listed,
            Err(error) => return warn!(%error, "the audit could not list the volumes' holders"),
        };
        let nodes = cache.read().nodes_by_id();
        for (disk, holders) in listed {
            let holders: Vec<_> = holders.iter().map(|id| (id.clone(), nodes.get(id).map(NodeName::as_str))).collect();
            let objects = cache.read().disk(&disk);
            for node in audit::examine_holders(&objects, &holders) {
                states.send(Key::Disk(disk.clone()), Input::SuspectDrift(node));
            }
            tokio::task::yield_now().await;
        }
        debug!(disks = disks.len(), "audited");
    }

    fn report_duplicate_nodes(&mut self) {
        let found = self.cluster.cache.read().duplicate_nodes();
        self.duplicate_nodes.retain(|pair, sent| found.contains(pair) && sent.elapsed() < EVENT_REMINDER);
        for pair in found {
            self.duplicate_nodes.entry(pair).or_insert_with_key(|(node, vm, other)| {
                let message = format!(
                    "Nodes {node} and {other} both name VM {vm} in spec.providerID, so no dangling disk is detached from \
                     that VM. Delete the Node that is stale."
                );
                self.cluster.publish_on_node(node, Event::warning(Reason::DuplicateNode.name(), message));
                Instant::now()
            });
        }
    }
}
