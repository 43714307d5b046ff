//! What a fresh read covers.
//!
//! Nothing destructive is decided on the cache. The planner asks for a [`ReadSet`], the controller reads exactly that from
//! the API server, and the next round's view has the [`FreshRead`] that the set stands for.

use std::{collections::BTreeSet, fmt::Debug, sync::Arc};

use diskmoor_api::Writer;
use diskmoor_types::{DiskId, NodeName, PvName};

use super::{
    DiskView, FreshRead, NodeObjects, ProvisioningObjects, SnapshotView, UnresolvedObjects, VolumeObjects,
    node::MAX_OTHER_CLAIMS,
    options::{self, FailoverMode},
};
use crate::{
    config::Config,
    objects::{ClaimRef, Pv, ReclaimAction, VolumeAttachment},
    ops::CsiRequest,
};

/// How far a fresh read of a volume's objects goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ReadExtent {
    /// The objects that the view has or refers to.
    Known,
    /// The known objects, and a list of the disk's records.
    Listed,
}

/// The objects to read from the API server.
#[derive(Clone, Debug, PartialEq)]
pub enum ReadSet {
    Volume(Box<VolumeReadSet>),
    Node(Box<NodeReadSet>),
    /// VolumeSnapshots, by `namespace/name`.
    Snapshots(BTreeSet<String>),
}

/// The objects to read for one volume, by name.
#[derive(Clone, Debug, PartialEq)]
pub struct VolumeReadSet {
    /// The claims to read before anything else. A claim stops waiting once it is bound, and by then its PersistentVolume
    /// exists, so a read in this order cannot miss both. A watch can end the wait later, which is why the reader gives
    /// [`FreshRead::awaited_pvs`].
    pub pvcs: BTreeSet<String>,
    pub volumes: BTreeSet<String>,
    pub records: BTreeSet<String>,
    pub volume_attachments: BTreeSet<String>,
    pub pvs: BTreeSet<PvName>,
    pub nodes: BTreeSet<NodeName>,
    pub csi_nodes: BTreeSet<NodeName>,
    pub driver_nodes: BTreeSet<NodeName>,
    /// The VolumeSnapshots whose contents are to be deleted.
    pub snapshots: BTreeSet<String>,
    pub pending_pods: Option<PendingPodSearch>,
    /// The CSIDriver, which says whether pods ask for disks themselves.
    pub csi_driver: Option<String>,
    /// If they do: the namespaces whose pods are listed on each of `nodes`.
    pub pod_namespaces: Option<BTreeSet<String>>,
    /// The disk whose records are to be listed after everything else has been read.
    pub list_records_of: Option<DiskId>,
    extent: ReadExtent,
    requested_on: BTreeSet<NodeName>,
    /// The grants that were stored before their records are read. Only for these does a missing or earlier record prove anything.
    writers: Vec<Writer>,
}

/// A search for pods that have not started and that need a disk.
#[derive(Clone, Debug, PartialEq)]
pub struct PendingPodSearch {
    pub disk: DiskId,
    pub pvs: Vec<Arc<Pv>>,
    /// The nodes that list the disk as in use behind a deleted VolumeAttachment.
    pub nodes: Vec<NodeName>,
}

/// The objects to read for one node, beside its Node, its Lease, its AzDriverNode and a list of its pods.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeReadSet {
    pub node: NodeName,
    /// The records that have a fence.
    pub records: BTreeSet<String>,
    /// The pods that the view has. Each that the list lacks is read singly.
    pub pods: BTreeSet<String>,
    /// The claims of the disks that have opted in to failover.
    pub own_pvcs: Vec<String>,
    /// For each pod that has one of `own_pvcs`, its claims of other drivers, unless they are too many.
    pub other_pvcs: Vec<Vec<String>>,
}

impl ReadSet {
    pub fn of_disk(view: &DiskView, config: &Config, extent: ReadExtent) -> Self {
        let (disk, calls) = (&view.objects, &view.pending.csi_calls);
        let handles = calls.iter().map(|call| call.handle.as_str());
        let mut set = VolumeReadSet::new(disk, disk.node_names(&view.pending), handles, config, extent);
        if calls.iter().any(|call| call.request == CsiRequest::Delete) {
            set.pvs.extend(disk.pvs.iter().map(|pv| PvName::from(&pv.meta.name)));
        }
        let is_in_use = |node: &NodeName| disk.nodes.get(node).is_some_and(|node| node.ready && node.in_use);
        let deleted = all_volume_attachments(disk).filter(|va| va.meta.deleting);
        let nodes = deleted.map(|va| va.node.clone()).filter(is_in_use).collect();
        set.pending_pods = Some(PendingPodSearch { disk: disk.id.clone(), pvs: disk.pvs.clone(), nodes });
        set.csi_driver = config.capabilities.roles.then(|| config.driver.clone());
        set.pod_namespaces =
            disk.depends_on_pods(config).then(|| disk.claims().map(|it| it.namespace.clone()).collect());
        set.snapshots = owners_of_deleted(&disk.snapshots);
        set.driver_nodes.extend(disk.nodes_with_unmet_release().cloned());
        set.requested_on = disk.requesting_nodes().cloned().collect();
        set.list_records_of = (extent == ReadExtent::Listed).then(|| disk.id.clone());
        Self::Volume(set.into())
    }

    pub fn of_provisioning(objects: &ProvisioningObjects, config: &Config, extent: ReadExtent) -> Self {
        let claim = objects.input.as_ref().map(|input| &input.claim);
        let nodes = objects.volume.named_nodes().chain(claim.and_then(|claim| claim.selected_node.clone())).collect();
        let mut set = VolumeReadSet::new(&objects.volume, nodes, std::iter::empty(), config, extent);
        let stored = objects.volume.volumes.iter().filter_map(|volume| volume.provisioning.as_ref());
        set.pvcs =
            stored.map(|stored| stored.request.claim_key()).chain(claim.map(|it| it.meta.name.clone())).collect();
        set.pvs.insert(objects.pv.clone());
        Self::Volume(set.into())
    }

    pub fn of_unresolved(objects: &UnresolvedObjects, config: &Config, extent: ReadExtent) -> Self {
        let volume = &objects.volume;
        let mut set = VolumeReadSet::new(volume, volume.named_nodes().collect(), std::iter::empty(), config, extent);
        set.snapshots = owners_of_deleted(&objects.snapshots);
        Self::Volume(set.into())
    }

    pub fn of_snapshots(snapshots: &[SnapshotView]) -> Self {
        Self::Snapshots(owners_of_deleted(snapshots))
    }

    pub fn of_node(objects: &NodeObjects) -> Self {
        let records = objects.disks.iter().filter_map(|disk| disk.record_on(&objects.name));
        let opted_in = objects
            .disks
            .iter()
            .filter(|disk| options::failover_mode(disk).is_ok_and(|mode| mode != FailoverMode::Off));
        let own_pvcs: Vec<String> = opted_in.flat_map(|disk| disk.claims()).map(ClaimRef::key).collect();
        let protected =
            objects.pods.iter().filter(|pod| own_pvcs.iter().any(|key| pod.claims.binary_search(key).is_ok()));
        let other_pvcs = protected.map(|pod| objects.other_claims(pod)).filter(|keys| keys.len() <= MAX_OTHER_CLAIMS);
        Self::Node(Box::new(NodeReadSet {
            node: objects.name.clone(),
            records: records.filter(|it| it.status.fence.is_some()).map(|it| it.meta.name.clone()).collect(),
            pods: objects.pods.iter().map(|pod| pod.meta.name.clone()).collect(),
            other_pvcs: other_pvcs.map(|keys| keys.into_iter().cloned().collect()).collect(),
            own_pvcs,
        }))
    }

    /// What is known to be current once the whole set has been read. The reader adds what it has found of pods and claims.
    pub fn covers(&self) -> FreshRead {
        match self {
            Self::Volume(set) => FreshRead {
                nodes: set.nodes.clone(),
                requested_on: set.requested_on.clone(),
                writers: set.writers.clone(),
                pvs: set.pvs.clone(),
                snapshots: set.snapshots.clone(),
                listed: set.extent == ReadExtent::Listed,
                pods: set.pod_namespaces.is_some(),
                ..FreshRead::default()
            },
            Self::Node(set) => FreshRead { nodes: [set.node.clone()].into(), ..FreshRead::default() },
            Self::Snapshots(keys) => FreshRead { snapshots: keys.clone(), ..FreshRead::default() },
        }
    }
}

impl VolumeReadSet {
    fn new<'a>(
        volume: &'a VolumeObjects,
        mut nodes: BTreeSet<NodeName>,
        more_handles: impl Iterator<Item = &'a str>,
        config: &Config,
        extent: ReadExtent,
    ) -> Self {
        let attachments = || all_volume_attachments(volume);
        nodes.extend(attachments().map(|va| va.node.clone()));
        let mut volume_attachments = volume.volume_attachment_names(&config.driver, &nodes, more_handles);
        volume_attachments.extend(attachments().map(|va| va.meta.name.clone()));
        let records = volume.records.iter().map(|record| &record.meta.name);
        let in_use = attachments().filter(|va| !va.meta.deleting).filter_map(|va| va.pv.clone());
        let released = volume.pvs.iter().filter(|pv| pv.reclaim == ReclaimAction::Delete);
        // Whether a node has a plugin decides whether it is asked before a dangling disk is detached.
        let reads_plugins = extent == ReadExtent::Listed && config.capabilities.roles;
        Self {
            pvcs: BTreeSet::new(),
            volumes: volume.volumes.iter().map(|volume| volume.meta.name.clone()).collect(),
            records: records.chain(volume.writers().map(|writer| &writer.attachment)).cloned().collect(),
            volume_attachments,
            pvs: in_use.chain(released.map(|pv| PvName::from(&pv.meta.name))).collect(),
            csi_nodes: attachments().filter(|va| va.node_id.is_none()).map(|va| va.node.clone()).collect(),
            driver_nodes: if reads_plugins { nodes.clone() } else { BTreeSet::new() },
            nodes,
            snapshots: BTreeSet::new(),
            pending_pods: None,
            csi_driver: None,
            pod_namespaces: None,
            list_records_of: None,
            extent,
            requested_on: BTreeSet::new(),
            writers: volume.writers().cloned().collect(),
        }
    }
}

/// The volume's VolumeAttachments, with those that are refused.
fn all_volume_attachments(volume: &VolumeObjects) -> impl Iterator<Item = &Arc<VolumeAttachment>> {
    volume.volume_attachments.iter().chain(&volume.refused_inline)
}

/// The VolumeSnapshots of the contents that are to be deleted.
fn owners_of_deleted(snapshots: &[SnapshotView]) -> BTreeSet<String> {
    let deleted = snapshots.iter().map(|snapshot| &snapshot.content).filter(|content| content.is_pending_deletion());
    deleted.map(|content| content.owner.key()).collect()
}
