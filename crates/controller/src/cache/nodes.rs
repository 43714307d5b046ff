//! How a node's three objects enter the cache: its Node, its CSINode and its plugin's AzDriverNode.

use std::{collections::BTreeSet, sync::Arc};

use diskmoor_api::AzDriverNode;
use diskmoor_core::{
    ids::{DiskId, VmId},
    site::Standing,
    trim::{self, Registration},
    view::{Record, Report, Subject},
};
use k8s_openapi::api::{core::v1::Node, storage::v1::CSINode};
use kube::{Api, Client, core::DeserializeGuard};

use super::{
    Cache, Cached,
    kinds::Changes,
    store::{Store, Swap},
};

pub(crate) type ReportObject = DeserializeGuard<AzDriverNode>;

#[derive(PartialEq)]
pub(crate) struct NodeEntry {
    uid: String,
    pub(super) standing: Arc<Standing>,
    pub(super) boot_id: String,
    pub(super) vm: Option<VmId>,
    pub(super) csi_id: Option<String>,
    pub(super) in_use: BTreeSet<DiskId>,
    /// The whole of `status.volumesInUse`, while a failover may have to edit it.
    pub(super) listed: Vec<(String, Option<DiskId>)>,
}

impl Cache {
    /// Every Node that names the VM of one of these nodes or records.
    pub(super) fn names_of_same_vms(&self, nodes: &BTreeSet<String>, records: &[Arc<Record>]) -> Vec<String> {
        let of_nodes = nodes.iter().filter_map(|name| self.nodes.get(name)?.vm.clone());
        let vms = of_nodes.chain(records.iter().filter_map(|record| record.vm()));
        vms.flat_map(|vm| self.nodes_by_vm.get(&vm).iter().map(ToString::to_string).collect::<Vec<_>>()).collect()
    }

    /// Each Node whose VM another Node names too, with that VM and that other Node.
    pub(crate) fn duplicate_nodes(&self) -> BTreeSet<(String, VmId, String)> {
        let pairs = self.nodes.iter().filter_map(|(name, node)| {
            let vm = node.vm.as_ref()?;
            let other = self.nodes_by_vm.get(vm).iter().filter(|other| ***other != *name).min()?;
            Some((name.into(), vm.clone(), other.to_string()))
        });
        pairs.collect()
    }

    /// After a change to what the node can run: whatever is on it, and whatever looks for a place.
    fn resurvey(&mut self, node: &str) -> Vec<Subject> {
        self.survey(node);
        let wanting = self.wanting.iter().filter_map(|name| self.volumes.subject_of(name));
        wanting.chain(self.claims.subjects()).cloned().chain(self.subjects_on(node)).collect()
    }
}

impl Cached for Node {
    type Trimmed = NodeEntry;

    fn api(client: Client, _: &str) -> Api<Self> {
        Api::all(client)
    }

    fn trim(self, cache: &Cache) -> Option<NodeEntry> {
        let fields = trim::node(&self, &cache.driver);
        let disk = |handle: String| if let Subject::Disk(disk) = cache.subject(&handle) { Some(disk) } else { None };
        let listed: Vec<_> = fields.in_use.into_iter().map(|(name, handle)| (name, handle.and_then(disk))).collect();
        let uid = self.metadata.uid.clone().unwrap_or_default();
        let standing = Arc::new(Standing::of(self, fields.ready));
        Some(NodeEntry {
            uid,
            boot_id: fields.boot_id,
            vm: fields.provider_id.and_then(|id| cache.cloud.vm_id(&id).ok()),
            csi_id: fields.csi_id,
            in_use: listed.iter().filter_map(|(_, disk)| disk.clone()).collect(),
            listed: if standing.is_fenced() { listed } else { Vec::new() },
            standing,
        })
    }

    fn store(cache: &mut Cache) -> &mut Store<NodeEntry> {
        &mut cache.nodes
    }

    fn refile(cache: &mut Cache, name: &str, (old, new): Swap<NodeEntry>) -> Changes {
        if old == new {
            return Changes::default();
        }
        let same_object = old.as_ref().map(|node| &node.uid) == new.as_ref().map(|node| &node.uid);
        if let Some(old) = &old {
            old.vm.as_ref().inspect(|vm| cache.nodes_by_vm.remove(vm, name));
            old.in_use.iter().for_each(|disk| cache.nodes_by_use.remove(disk, name));
        }
        if let Some(new) = &new {
            new.vm.as_ref().inspect(|vm| cache.nodes_by_vm.insert((*vm).clone(), cache.nodes.shared(name)));
            new.in_use.iter().for_each(|disk| cache.nodes_by_use.insert(disk.clone(), cache.nodes.shared(name)));
        }

        let in_use = |node: &Option<Arc<NodeEntry>>| node.as_ref().map(|node| node.in_use.clone()).unwrap_or_default();
        let mut subjects: Vec<Subject> =
            in_use(&old).symmetric_difference(&in_use(&new)).cloned().map(Subject::Disk).collect();
        let standing = |node: &Option<Arc<NodeEntry>>| {
            node.as_ref().map(|node| (node.standing.clone(), node.vm.clone(), node.csi_id.clone()))
        };
        if !same_object || standing(&old) != standing(&new) {
            subjects.extend(cache.resurvey(name));
            let vms = old.iter().chain(&new).filter_map(|node| node.vm.as_ref());
            let others = vms.flat_map(|vm| cache.nodes_by_vm.get(vm)).filter(|other| ***other != *name);
            subjects.extend(others.flat_map(|other| cache.subjects_on(other)));
        }
        if !same_object {
            cache.leases.note_node(name, new.is_some());
        }
        subjects.extend(cache.failover_of(name));
        Changes { subjects, new_node: (!same_object && new.is_some()).then(|| name.into()) }
    }
}

impl Cached for CSINode {
    type Trimmed = Registration;

    fn api(client: Client, _: &str) -> Api<Self> {
        Api::all(client)
    }

    fn trim(self, cache: &Cache) -> Option<Registration> {
        trim::registration(self, &cache.driver)
    }

    fn store(cache: &mut Cache) -> &mut Store<Registration> {
        &mut cache.registrations
    }

    fn refile(cache: &mut Cache, name: &str, (old, new): Swap<Registration>) -> Changes {
        if old == new {
            return Changes::default();
        }
        cache.resurvey(name).into()
    }
}

impl Cached for ReportObject {
    type Trimmed = Report;

    fn api(client: Client, namespace: &str) -> Api<Self> {
        Api::namespaced(client, namespace)
    }

    fn trim(self, _: &Cache) -> Option<Report> {
        self.0.ok().map(trim::report)
    }

    fn store(cache: &mut Cache) -> &mut Store<Report> {
        &mut cache.reports
    }

    fn refile(cache: &mut Cache, name: &str, (old, new): Swap<Report>) -> Changes {
        let [before, after] = [&old, &new].map(|report| report.clone().unwrap_or_default());
        let mut subjects = Vec::from_iter(cache.failover_of(name));
        let changed = |disk: &&DiskId| before.disks.get(disk) != after.disks.get(disk);
        subjects.extend(before.disks.keys().chain(after.disks.keys()).filter(changed).cloned().map(Subject::Disk));
        // Each stage and unstage is reported, and concerns no other disk of the node.
        if !before.differs_only_by_disks(&after) {
            subjects.extend(cache.subjects_on(name));
        }
        let is_faulty = |report: &Option<Arc<Report>>| report.as_ref().is_some_and(|report| !report.faults.is_empty());
        if is_faulty(&old) != is_faulty(&new) {
            subjects.extend(cache.resurvey(name));
        }
        subjects.into()
    }

    fn flaw(&self) -> Option<&str> {
        self.0.as_ref().err().map(|invalid| invalid.error.as_str())
    }
}
