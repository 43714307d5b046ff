//! The view of one disk.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Debug,
    net::IpAddr,
    ops::{Deref, DerefMut},
    sync::Arc,
};

use diskmoor_api::{DiskReport, ReleaseOutcome, keys};
use diskmoor_types::{Attributes, DiskId, NodeName, Uid, VmId};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{NodeInfos, Round, SnapshotCalls, SnapshotView, VolumeObjects};
use crate::{
    objects::{AzAttachment, BoundPvc, ClaimRef, DriverNode, Pod, PublishMode, Pv, StorageClass, VolumeAttachment},
    ops::{AttachmentResult, CloudObservation, CsiCall, DiskResult, OpState},
    reason::Reason,
};

#[derive(Clone, Debug, PartialEq)]
pub struct DiskView {
    pub objects: DiskObjects,
    pub pending: Pending,
    pub round: Round,
}

/// What the cache has about one disk: its [`VolumeObjects`], which it dereferences to, and the objects round them.
#[derive(Clone, Debug, PartialEq)]
pub struct DiskObjects {
    pub id: DiskId,
    pub volume: VolumeObjects,
    /// The back end's filesystems can be mounted on several nodes.
    pub shared_filesystems: bool,
    /// The CSIDriver has `attachRequired: false`, so pods ask for the disk with no VolumeAttachment.
    pub is_direct: bool,
    /// The Nodes that exist among those that the objects name, that use the disk, that were seen to hold it, or that
    /// name the VM of one of those.
    pub nodes: BTreeMap<NodeName, Node>,
    /// The AzDriverNodes of the nodes that the objects name and whose Nodes do not exist.
    pub driver_nodes_without_node: BTreeMap<NodeName, Arc<DriverNode>>,
    /// The annotations of the disk's claim that set its options.
    pub pvc_options: Attributes,
    /// The same of the claim's Namespace.
    pub namespace_options: Option<Arc<Attributes>>,
    /// The disk's claim, once it is bound.
    pub pvc: Option<Arc<BoundPvc>>,
    /// The StorageClasses of the disk's PersistentVolumes.
    pub classes: BTreeMap<String, Arc<StorageClass>>,
    /// The parameters of the VolumeAttributesClasses that the disk's claim names.
    pub attribute_classes: BTreeMap<String, Arc<Attributes>>,
    /// The disk's snapshots that have work left, oldest first.
    pub snapshots: Vec<SnapshotView>,
    /// The scheduled pods that use the disk's claim.
    pub pods: Vec<Arc<Pod>>,
    /// The other disks of the disk's pods, if it asks for replicas.
    pub siblings: Vec<Sibling>,
    /// Some of the other pods that have the same owner as the disk's pod, if it asks for replicas.
    pub set_members: Vec<SetMember>,
    /// The latest review of a pod that uses the disk.
    pub review: Option<Arc<Review>>,
    /// Every Node of the cluster, as a place for replicas.
    pub node_infos: NodeInfos,
}

/// What this process has under way for one disk, or has just read. None of it is stored.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pending {
    /// The attaches and detaches, by record.
    pub attachment_ops: BTreeMap<Uid, OpState<AttachmentResult>>,
    pub disk_ops: DiskOps,
    pub snapshot_calls: SnapshotCalls,
    /// A read of the cloud that began after the disk's last attach or detach had ended.
    pub observation: Option<CloudObservation>,
    /// The nodes on which the cloud and the records may disagree.
    pub suspected_drift: BTreeSet<NodeName>,
    pub csi_calls: Vec<Arc<CsiCall>>,
}

/// The creation, change or deletion of a disk, by AzVolume.
pub type DiskOps = BTreeMap<Uid, OpState<DiskResult>>;

/// A Node, as far as it concerns one disk.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    pub ready: bool,
    pub vm: Option<VmId>,
    /// The id under which the driver's node plugin registered.
    pub csi_id: Option<String>,
    /// `status.volumesInUse` names the disk.
    pub in_use: bool,
    pub boot_id: String,
    /// The address at which the node is probed.
    pub address: Option<IpAddr>,
    pub driver_node: Option<Arc<DriverNode>>,
}

/// Another disk of the same pod.
#[derive(Clone, Debug, PartialEq)]
pub struct Sibling {
    /// The disk's claim, as `namespace/name`.
    pub claim: String,
    pub pvs: Vec<Arc<Pv>>,
    /// How many replicas the disk wants, as far as its shares allow.
    pub wanted: u32,
    /// Where the disk is, or is to be, in either role.
    pub nodes: BTreeSet<NodeName>,
    /// The nodes that the disk's replicas pass over, and until when.
    pub avoided: BTreeMap<String, Time>,
}

/// Another pod of the same StatefulSet, or of another kind of owner.
#[derive(Clone, Debug, PartialEq)]
pub struct SetMember {
    /// The pod, as `namespace/name`.
    pub name: String,
    pub node: NodeName,
    /// The other nodes on which the pod's disks have records.
    pub replica_nodes: BTreeSet<NodeName>,
}

/// Whether a pod would survive the loss of its node.
#[derive(Clone, Debug, PartialEq)]
pub struct Review {
    pub pod: Uid,
    pub is_protected: bool,
    /// The reason and the message, if the pod does not get what its volumes ask for.
    pub gap: Option<(&'static str, String)>,
}

impl DiskObjects {
    /// A disk that has only the objects in `volume`.
    pub fn new(id: DiskId, volume: VolumeObjects, shared_filesystems: bool) -> Self {
        Self {
            id,
            volume,
            shared_filesystems,
            is_direct: false,
            nodes: BTreeMap::new(),
            driver_nodes_without_node: BTreeMap::new(),
            pvc_options: Attributes::new(),
            namespace_options: None,
            pvc: None,
            classes: BTreeMap::new(),
            attribute_classes: BTreeMap::new(),
            snapshots: Vec::new(),
            pods: Vec::new(),
            siblings: Vec::new(),
            set_members: Vec::new(),
            review: None,
            node_infos: NodeInfos::default(),
        }
    }

    /// The disk's claim as `namespace/name`, or the disk's id if it has no claim.
    pub fn name(&self) -> String {
        self.claim().map_or_else(|| self.id.to_string(), ClaimRef::key)
    }

    pub fn is_used_by(&self, pod: &Pod) -> bool {
        self.claims().any(|claim| pod.claims.contains(&claim.key()))
    }

    /// The node's AzDriverNode, whether or not its Node exists.
    pub fn driver_node_of(&self, node: &str) -> Option<&DriverNode> {
        let of_node = self.nodes.get(node).and_then(|node| node.driver_node.as_ref());
        of_node.or_else(|| self.driver_nodes_without_node.get(node)).map(Arc::as_ref)
    }

    /// The nodes that have a Node or an AzDriverNode. Deleting a Node ends no mount.
    pub fn reporting_nodes(&self) -> impl Iterator<Item = &NodeName> {
        self.nodes.keys().chain(self.driver_nodes_without_node.keys())
    }

    pub fn plugin_report(&self, node: &str) -> Option<&DiskReport> {
        self.driver_node_of(node)?.disks.get(&self.id)
    }

    /// Whether `driver_node` reports a mount of a later epoch than the AzVolume has, as after that was restored or removed.
    pub fn has_lost_epoch_of(&self, driver_node: &DriverNode) -> bool {
        let staged = driver_node.disks.get(&self.id).and_then(|report| report.staged_epoch);
        staged > self.status().and_then(|status| status.epoch)
    }

    /// Whether the node's plugin has said that it has no mount of `epoch`, and will never make one.
    pub fn has_released(&self, node: &str, epoch: i64) -> bool {
        self.nodes.contains_key(node)
            && self.plugin_report(node).is_some_and(|it| it.staged_epoch.is_none() && it.released_epoch >= Some(epoch))
    }

    /// The nodes on which a VolumeAttachment that is not being deleted, or a pod, asks for the disk.
    pub fn requesting_nodes(&self) -> impl Iterator<Item = &NodeName> {
        let live = self.volume_attachments.iter().filter(|va| !va.meta.deleting).map(|va| &va.node);
        live.chain(self.requesting_pods().map(|pod| &pod.node))
    }

    pub fn is_requested_on(&self, node: &str) -> bool {
        self.requesting_nodes().any(|requesting| requesting == node)
    }

    /// Whether something asks for the disk on `node`, or the node may still be using it.
    pub fn is_required_on(&self, node: &str) -> bool {
        self.is_requested_on(node)
            || self.is_in_use(node)
            || self.awaits_release_on(node)
            || self.record_on(node).is_some_and(AzAttachment::is_published)
    }

    /// Whether the node's `status.volumesInUse` names the disk.
    pub fn is_in_use(&self, node: &str) -> bool {
        self.nodes.get(node).is_some_and(|node| node.in_use)
    }

    /// The nodes whose plugin has been asked to release the disk, and has not done so as far as the cache knows. A detach can
    /// begin without that release, so a slow watch must not hide the plugin's answer, a mount or a pod.
    pub fn nodes_with_unmet_release(&self) -> impl Iterator<Item = &NodeName> {
        let is_unmet = |record: &&Arc<AzAttachment>| {
            let mut requests = self.driver_node_of(&record.node).into_iter().flat_map(|it| &it.requests);
            let request = requests.find(|it| it.volume_id == self.id.as_str() && it.epoch >= record.epoch());
            let reply = self.plugin_report(&record.node).and_then(|report| report.reply.as_ref());
            let released = reply.filter(|reply| reply.outcome == ReleaseOutcome::Released);
            let blocked = record.status.condition(keys::BLOCKED_CONDITION);
            request.is_some_and(|request| released.is_none_or(|reply| reply.request_time != request.time))
                || blocked.is_some_and(|blocked| blocked.reason == Reason::AwaitingPlugin.name())
        };
        self.records.iter().filter(is_unmet).map(|record| &record.node)
    }

    /// Whether Kubernetes may have lost track of the VolumeAttachment, and no pod would remind it. While its record has a fence
    /// it cannot have the disk, and the node's failover sees to it.
    pub fn may_be_orphaned(&self, attachment: &VolumeAttachment) -> bool {
        attachment.was_reported_detached
            && !attachment.meta.deleting
            && self.pods.iter().all(|pod| pod.node != attachment.node)
            && self.record_on(&attachment.node).is_none_or(|record| record.status.fence.is_none())
    }

    /// Whether several nodes may be Primary at once. Everything that describes the disk has to say so.
    pub fn is_multi_node(&self) -> bool {
        let allows = |mode: PublishMode| mode.is_multi_node(self.shared_filesystems);
        if !self.published_modes().all(allows) {
            return false;
        }
        if self.sources().next().is_some() {
            return self.sources().all(|source| allows(PublishMode::of(&source.capability)));
        }
        let mut modes = self.volumes.iter().map(|volume| &volume.modes);
        !self.volumes.is_empty() && modes.all(|modes| !modes.is_empty() && modes.iter().copied().all(allows))
    }

    /// Every node that the objects or `pending` say anything about, whether its Node exists or not.
    pub fn node_names(&self, pending: &Pending) -> BTreeSet<NodeName> {
        let called = pending.csi_calls.iter().filter_map(|call| call.request.node());
        let others = pending.suspected_drift.iter().chain(called).chain(self.requesting_nodes());
        self.nodes.keys().chain(others).cloned().chain(self.named_nodes()).collect()
    }
}

impl Deref for DiskObjects {
    type Target = VolumeObjects;

    fn deref(&self) -> &VolumeObjects {
        &self.volume
    }
}

impl DerefMut for DiskObjects {
    fn deref_mut(&mut self) -> &mut VolumeObjects {
        &mut self.volume
    }
}
