//! How a node's three objects enter the cache: its Node, its CSINode and its plugin's AzDriverNode.

use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
    sync::Arc,
};

use diskmoor_api::AzDriverNode;
use diskmoor_core::{
    objects::{AzAttachment, DriverNode, NodeFields, NodeScheduling, Registration},
    view::{self, Key, NodeInfo},
};
use diskmoor_types::{AttachModel, DiskId, Lun, NodeName, VmId};
use k8s_openapi::api::{core::v1::Node, storage::v1::CSINode};
use kube::{Api, Client, core::DeserializeGuard};

use super::{
    Cache,
    kinds::{Affected, Cached},
    store::{Change, Store},
};

pub(crate) type DriverNodeObject = DeserializeGuard<AzDriverNode>;

#[derive(PartialEq)]
pub(crate) struct NodeEntry {
    uid: String,
    pub(super) scheduling: Arc<NodeScheduling>,
    pub(super) boot_id: String,
    pub(super) address: Option<IpAddr>,
    pub(super) vm: Option<VmId>,
    pub(super) csi_id: Option<String>,
    pub(super) in_use: BTreeSet<DiskId>,
    /// The whole of `status.volumesInUse`, while a failover may have to edit it.
    pub(super) listed: Vec<(String, Option<DiskId>)>,
}

impl Cache {
    pub(super) fn node(&self, name: &str, disk: &DiskId) -> Option<view::Node> {
        let node = self.nodes.get(name)?;
        let csi_id = self.node_id(name, node);
        let registered =
            csi_id.filter(|_| self.capabilities.attach_model != AttachModel::VmUpdate).map(|id| VmId::exact(id));
        Some(view::Node {
            ready: node.scheduling.ready,
            vm: registered.or_else(|| node.vm.clone()),
            csi_id: csi_id.cloned(),
            in_use: node.in_use.contains(disk),
            boot_id: node.boot_id.clone(),
            address: node.address,
            driver_node: self.driver_nodes.get(name).cloned(),
        })
    }

    fn node_id<'a>(&'a self, name: &str, node: &'a NodeEntry) -> Option<&'a String> {
        self.registrations.get(name).map(|it| &it.node_id).or(node.csi_id.as_ref())
    }

    /// The Node whose plugin registered under this id. Most have their own name for one.
    pub(crate) fn node_with_id<'a>(&'a self, id: &'a str) -> Option<&'a str> {
        let has_it =
            |name: &&str| self.nodes.get(name).and_then(|node| self.node_id(name, node)).is_some_and(|it| it == id);
        std::iter::once(id).chain(self.nodes.iter().map(|(name, _)| name)).find(has_it)
    }

    /// Derives the node's [`NodeInfo`] anew. Returns the disks that have to give up their replicas there, or that have got a slot.
    pub(super) fn update_node_info(&mut self, name: &str) -> Vec<Key> {
        let Some(node) = self.nodes.get(name) else {
            Arc::make_mut(&mut self.node_infos).remove(name);
            self.reviews.note_change();
            return Vec::new();
        };
        let records: Vec<Arc<AzAttachment>> = self.records.open_on(name).collect();
        let records: Vec<&AzAttachment> = records.iter().map(AsRef::as_ref).collect();
        let (registration, driver_node) = (self.registrations.get(name), self.driver_nodes.get(name));
        let mut info = NodeInfo::new(
            node.scheduling.clone(),
            registration.map(AsRef::as_ref),
            driver_node.map(AsRef::as_ref),
            &records,
        );
        info.registered |= node.csi_id.is_some();
        info.pods = self.scheduled_pods.on(name);
        let had_no_slot = |uid| self.node_infos.get(name).is_some_and(|known| known.without_slot.contains(uid));
        let is_affected = |uid| info.evicted.contains(uid) || (had_no_slot(uid) && !info.without_slot.contains(uid));
        let evicted = records.iter().filter(|record| is_affected(&record.meta.uid));
        let evicted = evicted.filter_map(|record| self.records.key_of(&record.meta.name)).cloned().collect();
        if self.node_infos.get(name).is_none_or(|known| **known != info) {
            Arc::make_mut(&mut self.node_infos).insert(name.into(), info.into());
            self.reviews.note_change();
        }
        evicted
    }

    /// The nodes that have this taint, and whose CSINode says how many volumes they take.
    pub(crate) fn registered_nodes_with_taint(&self, key: &str) -> Vec<String> {
        let tainted = self.nodes.iter().filter(|(_, node)| node.scheduling.taints.iter().any(|taint| taint.key == key));
        let is_registered = |name: &&str| self.registrations.get(name).is_some_and(|it| it.slots.is_some());
        tainted.map(|(name, _)| name).filter(is_registered).map(Into::into).collect()
    }

    /// Each node whose plugin reports a VM size that its AzDriverNode has no limits for, with its VM and that size.
    pub(crate) fn sizes_without_limits(&self) -> Vec<(String, VmId, String)> {
        let lacking = self.driver_nodes.iter().filter_map(|(name, driver_node)| {
            let size = driver_node.size_without_limits.clone()?;
            Some((name.into(), self.nodes.get(name)?.vm.clone()?, size))
        });
        lacking.collect()
    }

    pub(crate) fn has_driver_node(&self, node: &str) -> bool {
        self.driver_nodes.get(node).is_some()
    }

    /// The LUNs of the node's fenced disks.
    pub(crate) fn reserved_luns(&self, node: &str) -> Vec<Lun> {
        let fenced = self.driver_nodes.get(node).into_iter().flat_map(|driver_node| &driver_node.fenced);
        fenced.filter_map(|entry| entry.lun).map(Lun::new).collect()
    }

    /// Every Node's VM and every VM that a record names, each with its node.
    pub(crate) fn vms_and_nodes(&self) -> BTreeSet<(VmId, NodeName)> {
        let of_nodes = self.nodes.iter().filter_map(|(name, node)| Some((node.vm.clone()?, name.into())));
        let of_records = self.records.store.open_all().filter_map(|record| Some((record.vm()?, record.node.clone())));
        // `collect` would first hold a pair for every record.
        let mut pairs = BTreeSet::from_iter(of_nodes);
        pairs.extend(of_records);
        pairs
    }

    /// Every Node, by the id under which its plugin registered.
    pub(crate) fn nodes_by_id(&self) -> HashMap<VmId, NodeName> {
        self.nodes
            .iter()
            .filter_map(|(name, node)| Some((VmId::exact(self.node_id(name, node)?), name.into())))
            .collect()
    }

    /// Every Node that names the VM of one of these nodes or records.
    pub(super) fn names_of_same_vms(&self, nodes: &BTreeSet<NodeName>, records: &[Arc<AzAttachment>]) -> Vec<NodeName> {
        let of_nodes = nodes.iter().filter_map(|name| self.nodes.get(name)?.vm.clone());
        let vms = of_nodes.chain(records.iter().filter_map(|record| record.vm()));
        vms.flat_map(|vm| self.nodes_by_vm.get(&vm).iter().cloned().map(NodeName::from).collect::<Vec<_>>()).collect()
    }

    /// Each Node whose VM another Node names too, with that VM and that other Node.
    pub(crate) fn duplicate_nodes(&self) -> BTreeSet<(NodeName, VmId, NodeName)> {
        let pairs = self.nodes.iter().filter_map(|(name, node)| {
            let vm = node.vm.as_ref()?;
            let other = self.nodes_by_vm.get(vm).iter().filter(|other| ***other != *name).min()?;
            Some((name.into(), vm.clone(), other.clone().into()))
        });
        pairs.collect()
    }

    /// Takes in a change to what the node can run. Gives the keys that are on the node, and those that look for a node.
    fn rescan_node(&mut self, node: &str) -> Vec<Key> {
        self.update_node_info(node);
        let short_of_replicas = self.short_of_replicas.iter().filter_map(|name| self.volumes.key_of(name));
        let pods = if self.is_direct() { self.pods_named(self.pods_by_node.get(node)) } else { Vec::new() };
        let of_pods = pods.iter().flat_map(|pod| &pod.claims).filter_map(|claim| self.key_of_claim(claim));
        short_of_replicas.chain(self.claims.keys()).chain(of_pods).cloned().chain(self.keys_on(node)).collect()
    }
}

impl Cached for Node {
    type Trimmed = NodeEntry;

    fn api(client: Client, _: &str) -> Api<Self> {
        Api::all(client)
    }

    fn trim(self, cache: &Cache) -> Option<NodeEntry> {
        let fields = NodeFields::of(&self, &cache.driver);
        let disk = |handle: String| if let Key::Disk(disk) = cache.key_of_handle(&handle) { Some(disk) } else { None };
        let listed: Vec<_> = fields.in_use.into_iter().map(|(name, handle)| (name, handle.and_then(disk))).collect();
        let uid = self.metadata.uid.clone().unwrap_or_default();
        let scheduling = Arc::new(NodeScheduling::of(self, fields.ready));
        Some(NodeEntry {
            uid,
            boot_id: fields.boot_id,
            address: fields.address,
            vm: fields.provider_id.and_then(|id| cache.ids.vm_id(&id).ok()),
            csi_id: fields.csi_id,
            in_use: listed.iter().filter_map(|(_, disk)| disk.clone()).collect(),
            listed: if scheduling.is_fenced() { listed } else { Vec::new() },
            scheduling,
        })
    }

    fn store(cache: &mut Cache) -> &mut Store<NodeEntry> {
        &mut cache.nodes
    }

    fn reindex(cache: &mut Cache, name: &str, (old, new): Change<NodeEntry>) -> Affected {
        if old == new {
            return Affected::default();
        }
        let same_object = old.as_ref().map(|node| &node.uid) == new.as_ref().map(|node| &node.uid);
        if let Some(old) = &old {
            if let Some(vm) = &old.vm {
                cache.nodes_by_vm.remove(vm, name);
            }
            old.in_use.iter().for_each(|disk| cache.nodes_by_use.remove(disk, name));
        }
        if let Some(new) = &new {
            if let Some(vm) = &new.vm {
                cache.nodes_by_vm.insert(vm.clone(), cache.nodes.shared(name));
            }
            new.in_use.iter().for_each(|disk| cache.nodes_by_use.insert(disk.clone(), cache.nodes.shared(name)));
        }

        let in_use = |node: &Option<Arc<NodeEntry>>| node.as_ref().map(|node| node.in_use.clone()).unwrap_or_default();
        let mut keys: Vec<Key> = in_use(&old).symmetric_difference(&in_use(&new)).cloned().map(Key::Disk).collect();
        let scheduling = |node: &Option<Arc<NodeEntry>>| {
            node.as_ref().map(|node| (node.scheduling.clone(), node.vm.clone(), node.csi_id.clone(), node.address))
        };
        if !same_object || scheduling(&old) != scheduling(&new) {
            keys.extend(cache.rescan_node(name));
            let vms = old.iter().chain(&new).filter_map(|node| node.vm.as_ref());
            let others = vms.flat_map(|vm| cache.nodes_by_vm.get(vm)).filter(|other| ***other != *name);
            keys.extend(others.flat_map(|other| cache.keys_on(other)));
        }
        if !same_object {
            cache.leases.note_node(name, new.is_some());
        }
        keys.extend(cache.failover_of(name));
        Affected { keys, new_node: (!same_object && new.is_some()).then(|| name.into()) }
    }
}

impl Cached for CSINode {
    type Trimmed = Registration;

    fn api(client: Client, _: &str) -> Api<Self> {
        Api::all(client)
    }

    fn trim(self, cache: &Cache) -> Option<Registration> {
        Registration::trim(self, &cache.driver)
    }

    fn store(cache: &mut Cache) -> &mut Store<Registration> {
        &mut cache.registrations
    }

    fn reindex(cache: &mut Cache, name: &str, (old, new): Change<Registration>) -> Affected {
        if old == new {
            return Affected::default();
        }
        cache.rescan_node(name).into()
    }
}

impl Cached for DriverNodeObject {
    type Trimmed = DriverNode;

    fn api(client: Client, namespace: &str) -> Api<Self> {
        Api::namespaced(client, namespace)
    }

    fn trim(self, _: &Cache) -> Option<DriverNode> {
        self.0.ok().map(DriverNode::trim)
    }

    fn store(cache: &mut Cache) -> &mut Store<DriverNode> {
        &mut cache.driver_nodes
    }

    fn reindex(cache: &mut Cache, name: &str, (old, new): Change<DriverNode>) -> Affected {
        let [before, after] = [&old, &new].map(|driver_node| driver_node.clone().unwrap_or_default());
        before.staged_disks().for_each(|disk| cache.nodes_by_stage.remove(disk, name));
        after.staged_disks().for_each(|disk| cache.nodes_by_stage.insert(disk.clone(), cache.nodes.shared(name)));
        let mut keys = Vec::from_iter(cache.failover_of(name));
        let changed = |disk: &&DiskId| before.disks.get(disk) != after.disks.get(disk);
        keys.extend(before.disks.keys().chain(after.disks.keys()).filter(changed).cloned().map(Key::Disk));
        // A replica's report on a reservation can begin or confirm the failover of another node.
        let reservation = |it: &DriverNode, disk: &DiskId| it.disks.get(disk).and_then(|it| it.reservation.clone());
        if after.disks.keys().any(|disk| reservation(&before, disk) != reservation(&after, disk)) {
            keys.extend(cache.fenced_or_unanswered_nodes());
        }
        // Each stage and unstage is reported, and concerns no other disk of the node.
        if before.differs_for_all_disks(&after) {
            keys.extend(cache.keys_on(name));
        }
        let is_faulty = |driver_node: &Option<Arc<DriverNode>>| {
            driver_node.as_ref().is_some_and(|driver_node| !driver_node.faults.is_empty())
        };
        if is_faulty(&old) != is_faulty(&new) {
            keys.extend(cache.rescan_node(name));
        }
        keys.into()
    }

    fn parse_error(&self) -> Option<&str> {
        self.0.as_ref().err().map(|invalid| invalid.error.as_str())
    }
}
