//! AzVolume: one disk, and the right to write to it.

use std::{collections::BTreeMap, fmt};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{AzError, Failover, Protection, Retry, VolumeReservation};

/// A description of the disk. Creating or deleting an AzVolume never creates or deletes the disk: only a claim and
/// its PersistentVolume do.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "disk.csi.azure.com",
    version = "v1beta2",
    kind = "AzVolume",
    doc = "One disk, and the nodes that may write to it.",
    namespaced,
    status = "AzVolumeStatus",
    shortname = "azv",
    category = "diskmoor",
    derive = "PartialEq"
)]
#[serde(rename_all = "camelCase")]
pub struct AzVolumeSpec {
    pub volume_name: String,
    /// How many replicas to keep, unless an annotation or the PersistentVolume says otherwise.
    pub max_mount_replica_count: i32,
    /// Where no PersistentVolume names the disk, these decide whether it may have several Primaries.
    pub volume_capability: Vec<VolumeCapability>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capacity_range: Option<CapacityRange>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parameters: Option<BTreeMap<String, String>>,
    /// Those of the VolumeAttributesClass with which the disk was ordered.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mutable_parameters: Option<BTreeMap<String, String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secrets: Option<Secrets>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content_volume_source: Option<ContentSource>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accessibility_requirements: Option<TopologyRequirement>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub persistent_volume: Option<String>,
}

/// Kept where the upstream driver stored them. diskmoor neither reads nor writes these.
#[derive(Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Secrets(BTreeMap<String, String>);

impl fmt::Debug for Secrets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secrets(..)")
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct VolumeCapability {
    /// 0 block, 1 mount.
    pub access_type: i32,
    /// The CSI access mode. Single-node: 1 writer, 2 reader, 6 single writer, 7 multiple writers.
    /// Multi-node: 3 reader, 4 single writer, 5 multiple writers.
    pub access_mode: i32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fs_type: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mount_flags: Option<Vec<String>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CapacityRange {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub required_bytes: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit_bytes: Option<i64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ContentSource {
    /// 0 volume, 1 snapshot.
    pub content_source: i32,
    pub content_source_id: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TopologyRequirement {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requisite: Option<Vec<Topology>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub preferred: Option<Vec<Topology>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Topology {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub segments: Option<BTreeMap<String, String>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct AzVolumeStatus {
    /// Created, unless the disk is being created or deleted, or the upstream driver left another state.
    pub state: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<VolumeDetail>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<AzError>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub annotation: BTreeMap<String, String>,
    /// The claim that the disk is bound to, as `namespace/name`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub claim: Option<String>,
    /// Who has the right to write: one node, or several for a multi-node volume. Taken by compare-and-swap.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub writers: Vec<Writer>,
    /// The epoch of the latest grant or preemption. It only rises.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub epoch: Option<i64>,
    /// Absent if nothing is known, as for a disk that diskmoor did not create and no node of its has used.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content: Option<Content>,
    /// Present while replicas are asked for, or while some that the controller placed remain.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replicas: Option<Replicas>,
    /// Present while the volume asks for failover, or its disk may have a persistent reservation of diskmoor's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reservation: Option<VolumeReservation>,
    /// Present while the volume asks for failover or for replicas.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub protection: Option<Protection>,
    /// The last few failovers, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub failovers: Vec<Failover>,
    /// While the disk is asked to grow.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resize: Option<Attempt>,
    /// While it is asked to take on a VolumeAttributesClass.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub modify: Option<Attempt>,
    /// While it is asked to have another maxShares.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub share: Option<Attempt>,
    /// The disk's maxShares, once diskmoor has changed that or has found it high enough.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_shares: Option<u32>,
    /// From when a pod stops while a change needs the disk detached, until the next pod has the disk.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hold: Option<Hold>,
    /// After a failure to create or delete the disk.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry: Option<Retry>,
    /// Until when an unanswered request to create the disk may still land. A deletion is repeated after that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unsettled_until: Option<Time>,
    /// When a request to create the disk last got no answer. For a day after that, a disk that it makes late is deleted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unanswered_at: Option<Time>,
    /// By VM: until when a request to detach the disk that got no answer may still land. The disk is not attached to that
    /// VM again before.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub late_detaches: BTreeMap<String, Time>,
    /// The cloud is still copying the data source to the disk, so the data source is not deleted yet.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub copying: bool,
    /// While the cloud converts the disk's data to another type of disk.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub migration: Option<Migration>,
    /// Recent detaches of dangling attachments, kept to bound how often they are tried.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cleanups: Vec<Cleanup>,
    /// Since when nothing refers to the disk. An AzVolume that the controller made is deleted a while later.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unused_since: Option<Time>,
    /// Blocked, while a creation, change or deletion waits.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
}

impl AzVolumeStatus {
    /// The attempts at each kind of change to the disk.
    pub fn attempts(&self) -> impl Iterator<Item = &Attempt> {
        [&self.resize, &self.modify, &self.share].into_iter().flatten()
    }
}

/// Keeps the disk from the next pod, so that it can be detached and changed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Hold {
    /// After this time the next pod goes on, whether or not the disk has been changed.
    pub until: Time,
    /// The last pod is still stopping. The time starts afresh once it has gone.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub pod_is_stopping: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct VolumeDetail {
    /// The disk's handle in the cloud.
    pub volume_id: String,
    /// 0 if unknown.
    pub capacity_bytes: i64,
    pub node_expansion_required: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parameters: Option<BTreeMap<String, String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content_source: Option<ContentSource>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accessible_topology: Option<Vec<Topology>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Migration {
    /// The progress that the last event has reported. Absent before the first event.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub percent: Option<u8>,
}

/// The work on one change to the disk.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Attempt {
    /// The size in bytes, or the parameters.
    pub target: String,
    pub phase: AttemptPhase,
    /// The cloud makes this change only while the disk is detached everywhere.
    #[serde(default)]
    pub needs_detach: bool,
    /// The last failure, until it succeeds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<AzError>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry: Option<Retry>,
}

impl Attempt {
    pub fn new(target: String) -> Self {
        Self { target, phase: AttemptPhase::Running, needs_detach: false, error: None, retry: None }
    }
}

/// No attach or detach starts while it is Running. Uncertain: it failed, and may have had an effect. Refused: it had
/// none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum AttemptPhase {
    Running,
    Uncertain,
    Refused,
    Done,
}

/// Blank: diskmoor created the disk empty and no node has put it to use, so a node may format it whatever it reads
/// there. Used: a node has, so none may format it, even if it reads as zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Content {
    Blank,
    Used,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Replicas {
    pub wanted: u32,
    pub ready: u32,
    /// As the cloud last showed it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_shares: Option<u32>,
    /// While the disk has no Primary: when the replicas that the controller placed are released.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idle_deadline: Option<Time>,
    /// While the plugin on a replica's node is not registered: when that replica may move to another node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub plugin_deadline: Option<Time>,
    /// The pod, as `namespace/name`, whose constraints they were placed by.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<String>,
    /// Nodes where a replica failed or was evicted, and until when each is passed over.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub avoided: BTreeMap<String, Time>,
}

/// The right to write, granted to one generation of one AzVolumeAttachment.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Writer {
    pub node_name: String,
    /// The AzVolumeAttachment's name.
    pub attachment: String,
    pub uid: String,
    /// Only this generation of the record can become Primary on this grant.
    pub generation: i64,
    /// Tells this grant from every other of the disk. Absent for a Primary that has no epoch.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub epoch: Option<i64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Cleanup {
    pub node_name: String,
    /// The AzVolumeAttachment through which the disk was detached.
    pub uid: String,
    pub time: Time,
}
