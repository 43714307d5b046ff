//! All that is known about one subject, which is all that the planner may use.

mod objects;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
    time::Duration,
};

use diskmoor_api::{Replicas, Role, State, keys};

pub use self::objects::{Attachment, ClaimRef, Fate, Meta, Node, Origin, Placed, Pv, Record, Report, Source, Volume};
use crate::{
    alteration::Alteration,
    batch::Outcome,
    bound::Bound,
    call::{Call, Mode},
    capabilities::{Capabilities, Jobs},
    claim::{Class, Sharing},
    copy::{DataSource, Found},
    ids::DiskId,
    offer::Demand,
    order::{Progress, Rules},
    pod::{Peers, Pod},
    safeguard::Safeguard,
    sighting::Sighting,
    site::Sites,
    snapshot::Case,
    trim,
    vigil::{FailoverPolicy, Vigil},
    wait::{Reason, Wait},
};

pub type Attributes = BTreeMap<String, String>;

/// What is reconciled as one unit: a disk, a disk yet to be made, a node's failover, a snapshot, a data source, or
/// objects whose disk cannot be told.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Subject {
    Disk(DiskId),
    /// The making of the PersistentVolume of this name.
    Order(Arc<str>),
    Node(Arc<str>),
    /// The VolumeSnapshotContent of this name, for a snapshot that was there before. The others belong to their disks.
    Snapshot(Arc<str>),
    /// The finalizer on what a claim is filled from.
    Source(DataSource),
    BadHandle {
        handle: Arc<str>,
        cause: Arc<str>,
    },
    /// VolumeAttachments that name this PersistentVolume, which is missing or not one of our driver's.
    UnknownPv(Arc<str>),
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Disk(disk) => disk.fmt(f),
            Self::Node(name) => write!(f, "node/{name}"),
            Self::Snapshot(name) => write!(f, "volumesnapshotcontent/{name}"),
            Self::Source(source) => source.fmt(f),
            Self::BadHandle { .. } => f.write_str("(invalid handle)"),
            Self::Order(name) | Self::UnknownPv(name) => write!(f, "pv/{name}"),
        }
    }
}

#[derive(Clone)]
pub struct Policy {
    /// The CSI driver's name.
    pub driver: String,
    /// How long a cloud operation may take.
    pub cloud_timeout: Duration,
    pub can: Capabilities,
    pub jobs: Jobs,
    pub rules: Arc<dyn Rules>,
    pub failover: FailoverPolicy,
    /// New inline volumes are attached.
    pub allow_inline_volumes: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct View {
    pub subject: Subject,
    /// As in [`Capabilities`].
    pub shared_filesystems: bool,
    /// Oldest first. There is normally one.
    pub volumes: Vec<Arc<Volume>>,
    pub records: Vec<Arc<Record>>,
    pub attachments: Vec<Arc<Attachment>>,
    /// The VolumeAttachments of inline volumes that the planner has taken out of `attachments`, to refuse them.
    pub refused_inline: Vec<Arc<Attachment>>,
    pub pvs: Vec<Arc<Pv>>,
    /// The Nodes that exist among those that the objects name, that use the disk, that were seen to hold it, or that
    /// name the VM of one of those.
    pub nodes: BTreeMap<String, Node>,
    /// The AzDriverNodes of the nodes that the objects name and whose Nodes do not exist.
    pub reports_without_node: BTreeMap<String, Arc<Report>>,
    /// The annotations of ours on the disk's claim.
    pub wishes: Attributes,
    /// That claim, once it is bound.
    pub bound: Option<Arc<Bound>>,
    /// The StorageClasses that its PersistentVolumes leave their Secrets to.
    pub classes: BTreeMap<String, Arc<Class>>,
    /// The parameters of the VolumeAttributesClasses that it names.
    pub attribute_classes: BTreeMap<String, Arc<Attributes>>,
    /// What a caller of the CSI Controller service waits for, with the handle that it gave.
    pub request: Option<(String, Alteration)>,
    /// Its other callers.
    pub calls: Vec<Arc<Call>>,
    /// The disk's snapshots that have work left, oldest first.
    pub snapshots: Vec<Case>,
    /// For a data source, itself if no claim waits to be filled from it.
    pub unused_source: Option<Found>,
    /// The scheduled pods that use that claim, or for a node those on it that have claims.
    pub pods: Vec<Arc<Pod>>,
    /// Where replicas matter: those pods' other disks.
    pub siblings: Vec<Sibling>,
    pub peers: Option<Peers>,
    /// Every Node.
    pub sites: Sites,
    /// For a node.
    pub vigil: Option<Box<Vigil>>,
    /// Cloud jobs, by record uid.
    pub tasks: BTreeMap<String, Task>,
    /// The creation, change or deletion of the disk, by AzVolume uid.
    pub chores: BTreeMap<String, Progress>,
    /// For an order, the claim if it still waits.
    pub demand: Option<Demand>,
    /// A cloud read that began after this disk's last job ended.
    pub sighting: Option<Sighting>,
    /// Nodes on which the audit found the cloud and the records at odds.
    pub doubts: BTreeSet<String>,
    pub fresh: Fresh,
    /// Why the API server last refused to create one of this disk's objects.
    pub refusal: Option<String>,
    /// The volumes are being handed back to the upstream driver, which knows of no replicas.
    pub handing_back: bool,
}

/// What was read from the API server, rather than from a watch, just before this view was made.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Fresh {
    /// For these, the Node and this disk's objects that concern it.
    pub nodes: BTreeSet<String>,
    /// The uids of the writers whose records were looked up.
    pub writers: BTreeSet<String>,
    /// The PersistentVolumes that were looked up. With an order's, so was its claim.
    pub pvs: BTreeSet<String>,
    /// The disk's records were also listed, which finds those under any name.
    pub listed: bool,
    /// Nodes with a pod that has not started and that needs this disk.
    pub awaited_on: BTreeSet<String>,
    /// For a node, how many writers its pods' claims of other drivers allow.
    pub claims: BTreeMap<String, Sharing>,
    /// For a node, the pods of our own controller that are on it and not being deleted.
    pub controllers: Vec<Meta>,
}

/// Another disk of the same pod.
#[derive(Clone, Debug, PartialEq)]
pub struct Sibling {
    pub claim: String,
    pub pvs: Vec<Arc<Pv>>,
    /// How many replicas it wants.
    pub wanted: u32,
    /// Where it is, or is to be, in either role.
    pub nodes: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Task {
    Running(Option<Wait>),
    Ended(Outcome),
}

impl View {
    pub fn new(subject: Subject) -> Self {
        Self {
            subject,
            shared_filesystems: false,
            volumes: Vec::new(),
            records: Vec::new(),
            attachments: Vec::new(),
            refused_inline: Vec::new(),
            pvs: Vec::new(),
            nodes: BTreeMap::new(),
            reports_without_node: BTreeMap::new(),
            wishes: Attributes::new(),
            bound: None,
            classes: BTreeMap::new(),
            attribute_classes: BTreeMap::new(),
            request: None,
            calls: Vec::new(),
            snapshots: Vec::new(),
            unused_source: None,
            pods: Vec::new(),
            siblings: Vec::new(),
            peers: None,
            sites: Sites::default(),
            vigil: None,
            tasks: BTreeMap::new(),
            chores: BTreeMap::new(),
            demand: None,
            sighting: None,
            doubts: BTreeSet::new(),
            fresh: Fresh::default(),
            refusal: None,
            handing_back: false,
        }
    }

    /// The record that stands for the disk on `node`. Any other there is a duplicate.
    pub fn record_on(&self, node: &str) -> Option<&Record> {
        let here = self.records.iter().filter(|record| record.node == node);
        here.min_by_key(|record| (!record.has_begun(), record.meta.created, &record.meta.name)).map(Arc::as_ref)
    }

    /// The node's AzDriverNode.
    pub fn report_of(&self, node: &str) -> Option<&Report> {
        let report = self.nodes.get(node).and_then(|node| node.report.as_ref());
        report.or_else(|| self.reports_without_node.get(node)).map(Arc::as_ref)
    }

    pub fn attachments_on<'a>(&'a self, node: &'a str) -> impl Iterator<Item = &'a Attachment> {
        self.attachments.iter().map(Arc::as_ref).filter(move |attachment| attachment.node == node)
    }

    /// Whether Kubernetes or a publication says that `node` needs the disk, or it has the disk mounted.
    pub fn is_claimed(&self, node: &str) -> bool {
        self.attachments_on(node).any(|va| !va.meta.deleting)
            || self.nodes.get(node).is_some_and(|node| node.in_use)
            || self.record_on(node).is_some_and(Record::is_published)
    }

    /// There are several only if several PersistentVolumes name the disk.
    pub fn claims(&self) -> impl Iterator<Item = &ClaimRef> {
        self.pvs.iter().filter(|pv| !pv.released).filter_map(|pv| pv.claim.as_ref())
    }

    pub fn claim(&self) -> Option<&ClaimRef> {
        self.claims().next()
    }

    pub fn replicas(&self) -> Option<&Replicas> {
        self.volumes.first()?.status.as_ref()?.replicas.as_ref()
    }

    pub fn pv_of(&self, attachment: &Attachment) -> Option<&Pv> {
        self.pvs.iter().map(Arc::as_ref).find(|pv| Some(&pv.meta.name) == attachment.pv.as_ref())
    }

    pub fn source_of<'a>(&'a self, attachment: &'a Attachment) -> Option<&'a Source> {
        attachment.inline.as_ref().or_else(|| self.pv_of(attachment).map(|pv| &pv.source))
    }

    pub fn sources(&self) -> impl Iterator<Item = &Source> {
        let inline = self.attachments.iter().filter_map(|attachment| attachment.inline.as_ref());
        self.pvs.iter().map(|pv| &pv.source).chain(inline)
    }

    /// Whether several nodes may be Primary at once. Everything that describes the disk has to say so.
    pub fn is_multi_node(&self) -> bool {
        let allows = |access_mode, block| trim::is_multi_node(access_mode, block || self.shared_filesystems);
        if !self.published_modes().all(|mode| mode.is_multi_node(self.shared_filesystems)) {
            return false;
        }
        if self.sources().next().is_some() {
            return self.sources().all(|source| allows(source.usage.access_mode, source.usage.block));
        }
        let mut modes = self.volumes.iter().map(|volume| &volume.modes);
        !self.volumes.is_empty() && modes.all(|modes| !modes.is_empty() && modes.iter().all(|it| allows(it.0, it.1)))
    }

    /// Also those of withdrawn publications, whose nodes may not have let go.
    pub fn published_modes(&self) -> impl Iterator<Item = Mode> {
        self.records.iter().filter_map(|record| record.publication.as_ref()?.mode)
    }

    pub fn writers(&self) -> impl Iterator<Item = &diskmoor_api::Writer> {
        self.volumes.iter().filter_map(|volume| volume.status.as_ref()).flat_map(|status| &status.writers)
    }

    /// Every node that the view says anything about, whether its Node exists or not.
    pub fn node_names(&self) -> BTreeSet<String> {
        let records = self.records.iter().map(|record| &record.node);
        let attachments = self.attachments.iter().map(|attachment| &attachment.node);
        let writers = self.writers().map(|writer| &writer.node_name);
        let selected = self.demand.iter().filter_map(|demand| demand.claim.selected_node.as_ref());
        let named = records.chain(attachments).chain(writers).chain(selected);
        let called = self.calls.iter().filter_map(|call| call.wish.node()).map(Into::into);
        named.chain(self.nodes.keys()).chain(&self.doubts).cloned().chain(called).collect()
    }

    /// The disk's handle as its objects spell it.
    pub fn handle(&self) -> Option<&str> {
        let sources = self.sources().map(|source| source.handle.as_str());
        let records = self.records.iter().map(|record| record.handle.as_str());
        let attachments = self.attachments.iter().filter_map(|attachment| attachment.handle.as_deref());
        let volumes = self.volumes.iter().filter_map(|volume| volume.handle.as_deref());
        let requested = self.request.iter().map(|(handle, _)| handle.as_str());
        let requested = requested.chain(self.calls.iter().map(|call| call.handle.as_str()));
        sources.chain(records).chain(attachments).chain(volumes).chain(requested).next()
    }

    /// Whether the cluster uses the disk, so that an attachment which nothing wants may be cleared. A call to grow,
    /// delete or unpublish it shows no such thing: someone may have attached it by hand. Nor does an inline volume.
    pub fn is_ours(&self) -> bool {
        let only_unpublishes = |record: &Record| record.publication.as_ref().is_some_and(|it| it.mode.is_none());
        // The record of a VolumeAttachment says no more than the VolumeAttachment did.
        let is_for_attachment = |record: &Record| {
            record.origin == Origin::Bridge
                || (record.publication.is_some() && self.attachments_on(&record.node).any(|va| va.inline.is_some()))
        };
        !self.pvs.is_empty()
            || self.attachments.iter().any(|attachment| attachment.handle.is_some() && attachment.inline.is_none())
            || self.records.iter().any(|record| !only_unpublishes(record) && !is_for_attachment(record))
            || self.volumes.iter().any(|volume| volume.handle.is_some() && !volume.borrowed)
            || !Safeguard::Ownership.stands()
    }

    /// Whether a PersistentVolume, a record or a VolumeAttachment names the disk.
    pub fn names_disk(&self) -> bool {
        !self.pvs.is_empty() || !self.records.is_empty() || !self.attachments.is_empty()
    }

    /// Whether something asks for the disk to leave a node, which its present job has to end for.
    pub fn is_being_let_go(&self) -> bool {
        self.attachments.iter().any(|va| va.meta.deleting) || self.records.iter().any(|record| !record.is_staying())
    }

    /// Whether a Primary on another node waits for the turn that the job on `node` has.
    pub fn keeps_a_primary_waiting(&self, node: &str) -> bool {
        let primaries = self.records.iter().filter(|record| record.node != node && record.role == Role::Primary);
        let mut waits = primaries.filter_map(|record| record.status.condition(keys::BLOCKED_CONDITION));
        waits.any(|blocked| blocked.reason == Reason::DiskBusy.name())
    }

    /// Whether a cloud job for `node` is about to be queued, so that the VM's queue does well to wait for it.
    pub fn job_is_near(&self, node: &str) -> bool {
        let mut attachments = self.attachments_on(node);
        let Some(record) = self.record_on(node) else {
            return attachments.any(|va| !va.attached && va.attach_error.is_none() && va.detach_error.is_none());
        };
        if record.status.fence.is_some() {
            return matches!(record.state(), Some(State::Attached | State::ForceDetachPending));
        }
        let leaving = record.meta.deleting || record.detach_requested || attachments.any(|va| va.meta.deleting);
        let is_adopted = !leaving && self.attachments_on(node).any(|va| va.attached);
        record.status.condition(keys::BLOCKED_CONDITION).is_none()
            && !is_adopted
            && (record.state().is_none() || (record.state() == Some(State::Attached) && leaving))
    }
}
