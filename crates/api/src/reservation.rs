//! Persistent reservations: what the controller asks of a node, what the node finds, and whether a disk is armed.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What the node's plugin is to do about the disk's persistent reservation.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct ReservationRequest {
    pub action: ReservationAction,
    /// The epoch whose key the action is about.
    pub epoch: i64,
    /// For Preempt: the epoch of the fenced Primary.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub victim: Option<i64>,
    /// For Observe: the address and port of the Primary's node, if the plugin is to probe it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub probe: Option<String>,
    /// For Release: tells this request from an earlier one for the same epoch. The report repeats it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
}

impl ReservationRequest {
    pub fn new(action: ReservationAction, epoch: i64) -> Self {
        Self { action, epoch, victim: None, probe: None, id: None }
    }
}

/// Hold: the Primary takes the reservation, once preempt-and-abort has worked on the disk. Require: the Primary mounts only
/// with the reservation, since a fenced VM is still attached. Observe: a Replica reads the Primary's key. Preempt: a Replica
/// takes the reservation from a fenced Primary. Release: the node clears a key of this epoch or an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub enum ReservationAction {
    Hold,
    Require,
    Observe,
    Preempt,
    Release,
}

/// What a node's plugin has last found of a disk's persistent reservation.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ReservationReport {
    /// The request that this answers.
    pub action: ReservationAction,
    pub epoch: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    pub state: ReservationState,
    /// The key that holds the reservation, in hexadecimal.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    /// The cause, for Unsupported and Failed.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// The address that the request names has answered probes, and has now answered none for 3 s.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub probes_unanswered: bool,
}

impl ReservationReport {
    pub fn answers(&self, request: &ReservationRequest) -> bool {
        (self.action, self.epoch, &self.id) == (request.action, request.epoch, &request.id)
    }
}

/// Free: the disk has no reservation. Held: this node holds it. Preempted: this node has taken it from the victim, whose
/// queued writes were aborted. Found: the key was read, and this node has left it alone. Unsupported: the disk or its bus
/// refuses a command that is needed. Failed: a command has failed or hangs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub enum ReservationState {
    Free,
    Held,
    Preempted,
    Found,
    Unsupported,
    Failed,
}

/// The replica that a fence has asked to take the disk's reservation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Preemption {
    pub node_name: String,
    /// The epoch of the replica's key. Every later grant has a higher one.
    pub epoch: i64,
    pub since: MicroTime,
}

/// Whether the disk itself would refuse a fenced node's writes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct VolumeReservation {
    /// The Primary holds the reservation, a replica has read its key, and preempt-and-abort has worked on the disk.
    pub armed: bool,
    /// Why the disk is not armed, in one word. A failover then uses the cloud's fence.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub reason: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// A node has been asked to reserve the disk, and none has since found it free of diskmoor's keys.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub may_be_held: bool,
}
