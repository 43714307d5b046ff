//! The trimmed objects of our driver, indexed by disk and by node, and the views that are made from them.

mod heartbeats;
mod index;
mod kinds;
mod nodes;
mod orders;
mod packed;
mod pods;
mod shelf;
mod snapshots;
mod sources;
mod store;
mod tally;
mod urgency;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use diskmoor_api::keys;
use diskmoor_cloud::Cloud;
use diskmoor_core::{
    capabilities::Sight,
    claim::Class,
    copy::DataSource,
    ids::{DiskId, Lun, VmId},
    names,
    order::Original,
    pod::Pod,
    site::{Site, Sites},
    snapshot::objects,
    trim::Registration,
    view::{self, Attachment, Attributes, Pv, Record, Report, Subject, View, Volume},
    vigil::FailoverPolicy,
};

use self::{
    heartbeats::Leases, index::Index, nodes::NodeEntry, packed::Packed, pods::ClaimEntry, shelf::Shelf, store::Store,
};
pub(crate) use self::{
    kinds::{Cached, RecordObject, VolumeObject, stamp},
    nodes::ReportObject,
    store::{Stamp, Via},
    tally::{Count, Tally, VOLUME_STATES},
};

pub(crate) struct Cache {
    /// Reads handles and provider ids.
    cloud: Arc<dyn Cloud>,
    driver: String,
    records: Shelf<Packed<Record>>,
    volumes: Shelf<Packed<Volume>>,
    attachments: Shelf<Packed<Attachment>>,
    pvs: Shelf<Packed<Pv>>,
    nodes: Store<NodeEntry>,
    registrations: Store<Registration>,
    reports: Store<Report>,
    /// Those that wait for a volume are filed under its order.
    claims: Shelf<ClaimEntry>,
    pods: Store<Packed<Pod>>,
    leases: Leases,
    /// Derived from the nodes' objects and records. Views share it until it changes.
    sites: Sites,
    pods_by_claim: Index<String>,
    pods_by_node: Index<String>,
    classes: Store<Class>,
    attribute_classes: Store<Attributes>,
    /// Only those with work left are filed.
    contents: Shelf<objects::Content>,
    snapshots: Store<objects::Request>,
    snapshot_classes: Store<objects::Class>,
    /// The claims that wait to be filled from it.
    claims_by_source: Index<DataSource>,
    attachments_by_pv: Index<String>,
    pvs_by_claim: Index<String>,
    nodes_by_vm: Index<VmId>,
    nodes_by_use: Index<DiskId>,
    /// The records that have a fence.
    fenced_by_node: Index<String>,
    /// The AzVolumes that have fewer replicas than they want.
    wanting: BTreeSet<String>,
    /// By AzVolume, the data source that its disk is still being made from.
    copied_from: BTreeMap<String, Original>,
    /// The AzVolumes for which a request to create the disk got no answer.
    unanswered: BTreeSet<String>,
    tally: Tally,
}

impl Cache {
    pub(crate) fn new(cloud: Arc<dyn Cloud>, driver: String, failover: FailoverPolicy) -> Self {
        Self {
            cloud,
            driver,
            pods: Store::default(),
            leases: Leases::new(failover),
            sites: Sites::default(),
            pods_by_claim: Index::default(),
            pods_by_node: Index::default(),
            records: Shelf::default(),
            volumes: Shelf::default(),
            attachments: Shelf::default(),
            pvs: Shelf::default(),
            nodes: Store::default(),
            registrations: Store::default(),
            reports: Store::default(),
            claims: Shelf::default(),
            classes: Store::default(),
            attribute_classes: Store::default(),
            contents: Shelf::default(),
            snapshots: Store::default(),
            snapshot_classes: Store::default(),
            claims_by_source: Index::default(),
            attachments_by_pv: Index::default(),
            pvs_by_claim: Index::default(),
            nodes_by_vm: Index::default(),
            nodes_by_use: Index::default(),
            fenced_by_node: Index::default(),
            wanting: BTreeSet::new(),
            copied_from: BTreeMap::new(),
            unanswered: BTreeSet::new(),
            tally: Tally::default(),
        }
    }

    /// What Kubernetes knows of `subject`. `nodes` and `vms` name further Nodes to include.
    pub(crate) fn view<'a>(
        &self,
        subject: &Subject,
        nodes: &BTreeSet<String>,
        vms: impl Iterator<Item = &'a VmId>,
    ) -> View {
        match subject {
            Subject::Order(pv) => return self.order_view(subject, pv),
            Subject::Node(node) => return self.node_view(subject, node),
            Subject::Source(source) => {
                return View { unused_source: self.unused(source), ..View::new(subject.clone()) };
            }
            _ => {}
        }
        let mut view = View::new(subject.clone());
        view.shared_filesystems = self.cloud.capabilities().shared_filesystems;
        view.records = self.records.open(subject);
        view.attachments = self.attachments.open(subject);
        view.pvs = self.pvs.open(subject);
        let classes = view.pvs.iter().filter_map(|pv| pv.secret_class.as_ref());
        view.classes = classes.filter_map(|name| Some((name.clone(), self.classes.get(name)?.clone()))).collect();
        view.snapshots = self.cases(subject);
        view.volumes = self.volumes.open(subject);
        view.volumes.sort_by_key(|volume| volume.meta.created);
        let Subject::Disk(disk) = subject else { return view };
        if view.volumes.is_empty() {
            let unbound = (volume_names(disk, &view).filter_map(|name| self.volumes.store.open(&name)))
                .find(|volume| volume.handle.is_none() && volume.made_for.is_none());
            view.volumes.extend(unbound);
        }
        view.sites = self.sites.clone();
        self.add_users(&mut view);

        let mut names = view.node_names();
        names.extend(nodes.iter().cloned());
        let others = self.nodes_by_use.get(disk).iter().chain(vms.flat_map(|vm| self.nodes_by_vm.get(vm)));
        names.extend(others.map(|name| name.to_string()));
        names.extend(self.names_of_same_vms(&names, &view.records));
        let without_node = names.iter().filter(|name| self.nodes.get(name).is_none());
        view.reports_without_node =
            without_node.filter_map(|name| Some((name.clone(), self.reports.get(name)?.clone()))).collect();
        view.nodes = names.into_iter().filter_map(|name| self.node(&name, disk).map(|node| (name, node))).collect();

        // A VolumeAttachment whose PersistentVolume has vanished still claims the disk.
        let strays = attachment_names(&self.driver, &view).into_iter();
        let strays = strays.filter(|name| matches!(self.attachments.subject_of(name), Some(Subject::UnknownPv(_))));
        view.attachments.extend(strays.filter_map(|name| self.attachments.store.open(&name)));
        view
    }

    pub(crate) fn plain_view(&self, subject: &Subject) -> View {
        self.view(subject, &BTreeSet::new(), std::iter::empty())
    }

    /// The disk behind the claim `namespace/name`. A released volume of an earlier claim of that name does not count.
    pub(crate) fn subject_of_claim(&self, key: &str) -> Option<&Subject> {
        let mut pvs = self.pvs_by_claim.get(key).iter().filter_map(|name| self.pvs.store.open(name));
        self.pvs.subject_of(&pvs.find(|pv| !pv.released)?.meta.name)
    }

    fn node(&self, name: &str, disk: &DiskId) -> Option<view::Node> {
        let node = self.nodes.get(name)?;
        let csi_id = self.node_id(name, node);
        let registered = csi_id.filter(|_| self.cloud.capabilities().sight != Sight::Full).map(|id| VmId::exact(id));
        Some(view::Node {
            ready: node.standing.ready,
            vm: registered.or_else(|| node.vm.clone()),
            csi_id: csi_id.cloned(),
            in_use: node.in_use.contains(disk),
            boot_id: node.boot_id.clone(),
            report: self.reports.get(name).cloned(),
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

    /// Derives the node's site anew. Returns the disks that have to give up their replicas there.
    fn survey(&mut self, name: &str) -> Vec<Subject> {
        let Some(node) = self.nodes.get(name) else {
            Arc::make_mut(&mut self.sites).remove(name);
            return Vec::new();
        };
        let records: Vec<Arc<Record>> = self.records.open_on(name).collect();
        let records: Vec<&Record> = records.iter().map(AsRef::as_ref).collect();
        let (registration, report) = (self.registrations.get(name), self.reports.get(name));
        let mut site =
            Site::new(node.standing.clone(), registration.map(AsRef::as_ref), report.map(AsRef::as_ref), &records);
        site.registered |= node.csi_id.is_some();
        let evicted = records.iter().filter(|record| site.evicted.contains(&record.meta.uid));
        let evicted = evicted.filter_map(|record| self.records.subject_of(&record.meta.name)).cloned().collect();
        if self.sites.get(name).is_none_or(|known| **known != site) {
            Arc::make_mut(&mut self.sites).insert(name.into(), site.into());
        }
        evicted
    }

    /// The slots of the node's fenced disks.
    pub(crate) fn reserved_luns(&self, node: &str) -> Vec<Lun> {
        let fenced = self.reports.get(node).into_iter().flat_map(|report| &report.fenced);
        fenced.filter_map(|entry| entry.lun).map(Lun::new).collect()
    }

    pub(crate) fn subjects(&self) -> BTreeSet<Subject> {
        let own = self.records.subjects().chain(self.volumes.subjects());
        let others = self.attachments.subjects().chain(self.pvs.subjects()).chain(self.claims.subjects());
        let nodes = self.nodes.iter().map(|(name, _)| name).chain(self.records.nodes());
        let nodes = nodes.chain(self.reports.iter().map(|(name, _)| name));
        let failovers = nodes.filter_map(|node| self.failover_of(node));
        let filed = own.chain(others).chain(self.contents.subjects()).cloned();
        filed.chain(self.open_orders()).chain(self.idle_guards()).chain(failovers).collect()
    }

    /// The subjects that have a record or a VolumeAttachment on `node`.
    pub(crate) fn subjects_on(&self, node: &str) -> BTreeSet<Subject> {
        self.records.subjects_on(node).chain(self.attachments.subjects_on(node)).cloned().collect()
    }

    /// Every Node's VM, and every VM that a record names.
    pub(crate) fn machines(&self) -> BTreeSet<(VmId, String)> {
        let of_nodes = self.nodes.iter().filter_map(|(name, node)| Some((node.vm.clone()?, name.into())));
        let of_records = self.records.store.open_all().filter_map(|record| Some((record.vm()?, record.node.clone())));
        of_nodes.chain(of_records).collect()
    }

    /// Every Node, by the id under which its plugin registered.
    pub(crate) fn nodes_by_id(&self) -> HashMap<VmId, String> {
        self.nodes
            .iter()
            .filter_map(|(name, node)| Some((VmId::exact(self.node_id(name, node)?), name.into())))
            .collect()
    }

    /// Shares the id's text with the disk's other objects.
    fn subject(&self, handle: &str) -> Subject {
        match self.cloud.disk_id(handle).map(Subject::Disk) {
            Ok(disk) => {
                let filed = self.pvs.filed(&disk).or_else(|| self.attachments.filed(&disk));
                filed
                    .or_else(|| self.records.filed(&disk))
                    .or_else(|| self.volumes.filed(&disk))
                    .cloned()
                    .unwrap_or(disk)
            }
            Err(error) => Subject::BadHandle { handle: handle.into(), cause: error.message.into() },
        }
    }
}

/// The names under which someone may have made this disk's AzVolume without giving a handle.
fn volume_names<'a>(disk: &'a DiskId, view: &'a View) -> impl Iterator<Item = String> + 'a {
    let in_use = !view.records.is_empty() || !view.attachments.is_empty();
    view.records.iter().map(|record| record.volume_name.to_lowercase()).chain(in_use.then(|| disk.name().into()))
}

/// The names that VolumeAttachments of the view's disk have, as far as the view's other objects tell.
pub(crate) fn attachment_names(driver: &str, view: &View) -> BTreeSet<String> {
    let of_records = view.records.iter().map(|record| record.handle.as_str());
    let of_calls = view.calls.iter().map(|call| call.handle.as_str());
    let handles: BTreeSet<&str> =
        view.sources().map(|it| it.handle.as_str()).chain(of_records).chain(of_calls).collect();
    let mut found: BTreeSet<String> = view
        .records
        .iter()
        .filter_map(|record| record.status.annotation.get(keys::VOLUME_ATTACHMENT))
        .cloned()
        .collect();
    for node in view.node_names() {
        found.extend(handles.iter().map(|handle| names::volume_attachment(driver, handle, &node)));
    }
    found
}
