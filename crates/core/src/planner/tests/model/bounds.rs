//! How much may happen in one run of the model.

use std::fmt::Debug;

use k8s_openapi::serde_json;
use serde::Deserialize;

/// A stale controller and a current one can undo each other's work for ever. A run ends before a node gets more new
/// records than this, a record a higher generation, or the disk a higher epoch.
pub const INCARNATIONS: u8 = 2;
pub const GENERATIONS: i64 = 5;
pub const EPOCHS: u8 = 5;

/// How often each thing may happen, at any moment and to any node or controller.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Bounds {
    /// Node b is a replica, and c has nothing. Node a was a replica and is now writing, or with this it has only a
    /// new VolumeAttachment.
    pub cold: bool,
    /// Direct mode. The slots of the VolumeAttachments hold the pods, and a node's `IN_USE` is its plugin's report of a mount.
    pub direct: bool,
    /// The pod is deleted.
    pub stops: u8,
    /// The pod is scheduled again, on a or b.
    pub starts: u8,
    /// The pod may be scheduled on c too.
    pub anywhere: bool,
    /// An operator changes a record's `spec.role`.
    pub edits: u8,
    /// The Node that has the mount is deleted, and may be made again.
    pub losses: u8,
    /// A kubelet restarts between unpublish and unstage, and so forgets its mount.
    pub restarts: u8,
    /// etcd is restored to the start, while no controller runs and no write or cloud operation is on its way.
    pub restores: u8,
    /// Node c is a second Node for the VM of a.
    pub same_vm: bool,
    /// The node that has the mount falls silent, and is failed over.
    pub silences: u8,
    /// A silent node is heard from again, as after a freeze.
    pub thaws: u8,
    /// The disk is armed. Its node is taken for lost by probes alone while the disk is armed, and by its silence otherwise.
    pub armed: bool,
    /// A plugin is paused between two of its reservation commands, for any length of time.
    pub pauses: u8,
    /// The disk loses its reservation and its keys.
    pub vanishes: u8,
    /// A preempt is refused, and looks like a success.
    pub swallows: u8,
    /// One of a controller's watches stalls for any length of time. Replies and fresh reads still reach its cache.
    pub stalls: u8,
    /// All of a controller's watches stall.
    pub blackouts: u8,
    /// How many plans are acted on during a stall, after which the watches catch up. `None` is no limit.
    pub stale_plans: Option<u8>,
    /// The writes of one plan land at any later moments, or never.
    pub delays: u8,
    /// A controller goes by one read of the cloud for any length of time.
    pub old_reads: u8,
    /// A controller loses its memory. What it has sent may still land.
    pub crashes: u8,
}

impl Bounds {
    /// Reads bounds from JSON such as `{"stops": 1, "starts": 1}`.
    pub fn parse(json: &str) -> Self {
        serde_json::from_str(json).unwrap_or_else(|error| panic!("{json} gives no bounds: {error}"))
    }
}
