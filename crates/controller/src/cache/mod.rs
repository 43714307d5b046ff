//! The trimmed objects of our driver, indexed by key and by node. The cache is memory only: others fill it.
//!
//! [`Store`] merges one kind's objects from a watch and from our own replies. [`Cached`] says for each kind how it is
//! trimmed and indexed, and which keys a change affects. [`Cache::objects`] gathers one key's objects for its view.

mod cloud_listing;
mod counts;
mod csi_driver;
mod data_sources;
mod disks;
mod index;
mod indexed_store;
mod kinds;
mod leases;
mod namespaces;
mod nodes;
mod packed;
mod pods;
mod provisioning;
mod reviews;
mod scheduled_pods;
mod shared;
mod snapshots;
mod store;
mod urgency;
mod volumes;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use diskmoor_core::{
    config::Config,
    objects::{
        AzAttachment, AzVolume, DataSource, DriverNode, Pod, Pv, Registration, SnapshotClass, SnapshotContent,
        StorageClass, VolumeAttachment, VolumeSnapshot,
    },
    state::MoreNodes,
    view::{CachedObjects, InvalidHandle, Key, NodeInfos, Unresolved, UnresolvedObjects},
};
use diskmoor_types::{Attributes, Capabilities, CloudError, ContentSource, DiskId, NodeName, PvName, Uid, VmId};

use self::{
    csi_driver::DirectMode,
    index::Index,
    indexed_store::IndexedStore,
    leases::Leases,
    nodes::NodeEntry,
    packed::{Packed, Packer},
    pods::ClaimEntry,
    reviews::Reviews,
    scheduled_pods::ScheduledPods,
    store::Store,
};

pub(crate) use self::{
    cloud_listing::{CloudListing, Listed},
    counts::{Count, ObjectCounts},
    kinds::{Cached, version_of},
    nodes::DriverNodeObject,
    reviews::WatchedPods,
    store::{ListNumber, ObjectVersion, Origin},
    volumes::{RecordObject, VolumeObject},
};

/// The cache as tasks share it. Whoever locks it together with a key's state locks the cache first.
pub(crate) type SharedCache = shared::Shared<Cache>;

/// How a back end reads the ids in Kubernetes objects.
pub(crate) trait IdParser: Send + Sync {
    fn disk_id(&self, handle: &str) -> Result<DiskId, CloudError>;
    fn vm_id(&self, provider_id: &str) -> Result<VmId, CloudError>;
}

pub(crate) struct Cache {
    ids: Arc<dyn IdParser>,
    capabilities: Capabilities,
    driver: String,
    packer: Packer,
    records: IndexedStore<Packed<AzAttachment>>,
    volumes: IndexedStore<Packed<AzVolume>>,
    volume_attachments: IndexedStore<Packed<VolumeAttachment>>,
    pvs: IndexedStore<Packed<Pv>>,
    nodes: Store<NodeEntry>,
    registrations: Store<Registration>,
    driver_nodes: Store<DriverNode>,
    /// The claims. One that waits for a volume is indexed under the key of its provisioning.
    claims: IndexedStore<ClaimEntry>,
    pods: Store<Packed<Pod>>,
    scheduled_pods: ScheduledPods,
    /// The options of the Namespaces that set any.
    namespaces: Store<Attributes>,
    direct_mode: Store<DirectMode>,
    leases: Leases,
    /// Each Node as a place for replicas, derived from its objects and records. Views share the map until it changes.
    node_infos: NodeInfos,
    pods_by_claim: Index<String>,
    pods_by_node: Index<NodeName>,
    pods_by_owner: Index<Uid>,
    classes: Store<StorageClass>,
    attribute_classes: Store<Attributes>,
    /// The VolumeSnapshotContents. Only those with work left are indexed.
    contents: IndexedStore<SnapshotContent>,
    snapshots: Store<VolumeSnapshot>,
    snapshot_classes: Store<SnapshotClass>,
    /// By data source, the claims that wait to be filled from it.
    claims_by_source: Index<DataSource>,
    volume_attachments_by_pv: Index<PvName>,
    pvs_by_claim: Index<String>,
    nodes_by_vm: Index<VmId>,
    nodes_by_use: Index<DiskId>,
    /// By disk, the nodes whose plugins report it staged.
    nodes_by_stage: Index<DiskId>,
    /// By node, the records that have a fence, or ask for one as a drill.
    fenced_by_node: Index<NodeName>,
    /// The AzVolumes that have fewer replicas than they want.
    short_of_replicas: BTreeSet<String>,
    /// By AzVolume, the data source that its disk is still being made from.
    copied_from: BTreeMap<String, ContentSource>,
    /// The AzVolumes for which a request to create the disk got no answer.
    unanswered: BTreeSet<String>,
    counts: ObjectCounts,
    reviews: Reviews,
}

impl Cache {
    pub(crate) fn new(ids: Arc<dyn IdParser>, config: &Config) -> Self {
        Self {
            ids,
            capabilities: config.capabilities,
            driver: config.driver.clone(),
            packer: Packer::default(),
            pods: Store::default(),
            scheduled_pods: ScheduledPods::default(),
            namespaces: Store::default(),
            direct_mode: Store::default(),
            pods_by_owner: Index::default(),
            leases: Leases::new(config.failover.clone()),
            node_infos: NodeInfos::default(),
            pods_by_claim: Index::default(),
            pods_by_node: Index::default(),
            records: IndexedStore::default(),
            volumes: IndexedStore::default(),
            volume_attachments: IndexedStore::default(),
            pvs: IndexedStore::default(),
            nodes: Store::default(),
            registrations: Store::default(),
            driver_nodes: Store::default(),
            claims: IndexedStore::default(),
            classes: Store::default(),
            attribute_classes: Store::default(),
            contents: IndexedStore::default(),
            snapshots: Store::default(),
            snapshot_classes: Store::default(),
            claims_by_source: Index::default(),
            volume_attachments_by_pv: Index::default(),
            pvs_by_claim: Index::default(),
            nodes_by_vm: Index::default(),
            nodes_by_use: Index::default(),
            nodes_by_stage: Index::default(),
            fenced_by_node: Index::default(),
            short_of_replicas: BTreeSet::new(),
            copied_from: BTreeMap::new(),
            unanswered: BTreeSet::new(),
            counts: ObjectCounts::default(),
            reviews: Reviews::default(),
        }
    }

    pub(crate) fn driver(&self) -> &str {
        &self.driver
    }

    /// The objects of `key`, for its view.
    pub(crate) fn objects(&self, key: &Key, more: MoreNodes<'_>) -> CachedObjects {
        let unresolved = |cause| {
            let objects = UnresolvedObjects {
                cause,
                volume: self.volume_objects(key),
                pods: self.direct_pods(key),
                snapshots: self.snapshots_of(key),
            };
            CachedObjects::Unresolved(objects.into())
        };
        match key {
            Key::Disk(disk) => {
                let mut disk = self.disk_with(disk, more);
                disk.set_members = self.set_members(&disk);
                CachedObjects::Disk(disk.into())
            }
            Key::Provisioning(pv) => CachedObjects::Provisioning(self.provisioning(pv).into()),
            Key::Node(node) => CachedObjects::Node(self.node_objects(node).into()),
            Key::SnapshotContent(_) => CachedObjects::SnapshotContent(self.snapshots_of(key)),
            Key::DataSource(source) => CachedObjects::DataSource(self.unused(source)),
            Key::InvalidHandle(invalid) => unresolved(Unresolved::InvalidHandle(invalid.cause.clone())),
            Key::UnknownPv(pv) => unresolved(Unresolved::UnknownPv(pv.clone())),
        }
    }

    /// The disk behind the claim `namespace/name`. A released volume of an earlier claim of that name does not count, and
    /// one that is bound goes before one that is only reserved for the name.
    pub(crate) fn key_of_claim(&self, full_name: &str) -> Option<&Key> {
        let pvs = self.pvs_by_claim.get(full_name).iter().filter_map(|name| self.pvs.store.open(name));
        let is_only_reserved = |pv: &Arc<Pv>| pv.claim.as_ref().is_none_or(|claim| claim.uid.is_empty());
        self.pvs.key_of(&pvs.filter(|pv| !pv.released).min_by_key(is_only_reserved)?.meta.name)
    }

    /// Every key that may have work to do.
    pub(crate) fn keys(&self) -> BTreeSet<Key> {
        let own = self.records.keys().chain(self.volumes.keys());
        let others = self.volume_attachments.keys().chain(self.pvs.keys()).chain(self.claims.keys());
        let nodes = self.nodes.iter().map(|(name, _)| name).chain(self.records.nodes());
        let nodes = nodes.chain(self.driver_nodes.iter().map(|(name, _)| name));
        let failovers = nodes.filter_map(|node| self.failover_of(node));
        let indexed = own.chain(others).chain(self.contents.keys()).cloned();
        indexed.chain(self.open_provisionings()).chain(self.idle_protections()).chain(failovers).collect()
    }

    /// The keys that have a record or a VolumeAttachment on `node`.
    pub(crate) fn keys_on(&self, node: &str) -> BTreeSet<Key> {
        self.records.keys_on(node).chain(self.volume_attachments.keys_on(node)).cloned().collect()
    }

    /// The key of the disk with this handle. It shares the id's text with the disk's other objects.
    pub(crate) fn key_of_handle(&self, handle: &str) -> Key {
        match self.ids.disk_id(handle).map(Key::Disk) {
            Ok(disk) => {
                let indexed = self.pvs.indexed(&disk).or_else(|| self.volume_attachments.indexed(&disk));
                indexed
                    .or_else(|| self.records.indexed(&disk))
                    .or_else(|| self.volumes.indexed(&disk))
                    .cloned()
                    .unwrap_or(disk)
            }
            Err(error) => {
                Key::InvalidHandle(InvalidHandle { handle: handle.into(), cause: error.message.into() }.into())
            }
        }
    }
}
