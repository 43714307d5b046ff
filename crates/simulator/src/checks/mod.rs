//! The promises, judged by what is true in the models.

mod calls;
mod exceptions;
mod rest;
mod rewordings;
mod silence;
mod writes;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Weak,
    time::Duration,
};

use crate::world::World;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Promise {
    OneWriter,
    AttachedMeansAttached,
    RecordOutlivesAttach,
    NothingDestructiveOnACache,
    AnyCrashIsSafe,
    NeverFormattedOver,
    WaitsExplainThemselves,
    StateTable,
}

/// The longest that the reply to a read and the request that follows from it take together, if that lands late.
const READ_AND_WRITE: Duration = Duration::from_secs(26);

#[derive(Clone, Debug, PartialEq)]
pub struct Violation {
    pub promise: Promise,
    pub detail: String,
    pub at: Duration,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} is broken at {:.3} s: {}", self.promise, self.at.as_secs_f64(), self.detail)
    }
}

/// What the checks remember. The controller cannot know of a change that comes after its last read, so most ask what
/// has been true at some time, and not what is.
#[derive(Default)]
pub(crate) struct History {
    /// When each VM, by unique id, last gained or lost each disk.
    pub(crate) changed: BTreeMap<(String, String), Duration>,
    /// The disks of which a record or an AzVolume was removed by force, perhaps with the note of an unanswered detach.
    lost_notes: Vec<String>,
    /// By record uid: when its latest attach began, and when its detach did.
    attach_began: BTreeMap<String, Duration>,
    detach_began: BTreeMap<String, Duration>,
    /// The nodes and disks for which a record has stored that intent.
    may_attach: BTreeSet<(String, String)>,
    may_detach: BTreeSet<(String, String)>,
    /// By node and disk, when a controller last sent a detach.
    pub(crate) detach_sent_at: BTreeMap<(String, String), Duration>,
    may_power_off: BTreeSet<String>,
    /// By record uid, until when its node was down with nothing there that asked for the disk.
    given_up_until: BTreeMap<String, Duration>,
    /// The uids of the records that an AzDriverNode has listed in `spec.fenced`.
    listed: BTreeSet<String>,
    /// The disks and snapshots that an object has stood for, and those whose deletion has since been asked for.
    owned: BTreeSet<String>,
    pending_deletion: BTreeSet<String>,
    /// The snapshots whose objects have gone with the policy Retain.
    retained: BTreeSet<String>,
    /// The uids of the AzVolumes that someone else has deleted, and once they are gone, their PersistentVolumes' names.
    /// With each went the note that a request to create its disk may land very late.
    dropped_volumes: BTreeSet<String>,
    pub(crate) unwatched: BTreeSet<String>,
    /// The disks that such a request has made, and that no PersistentVolume has named since.
    pub(crate) made_very_late: BTreeSet<String>,
    /// The nodes that have ever been cut off, stopped or deleted.
    troubled: BTreeSet<String>,
    /// The nodes that fell silent when every node was cut off, for as long as nothing happens to any node.
    pub(crate) cut_off_together: BTreeSet<String>,
    /// The uids of the records whose role an operator has edited.
    pub(crate) edited: BTreeSet<String>,
    /// The nodes and disks at which an operator has interfered with a detach: by removing its record, or by attaching the
    /// disk there while its request was on its way.
    pub(crate) abandoned: BTreeSet<(String, String)>,
    /// The uids of the records that have been usable as Primary.
    pub(crate) primaries: BTreeSet<String>,
    /// By node and disk, when a controller last removed such a record.
    primary_removed_at: BTreeMap<(String, String), Duration>,
    /// The uids of the VolumeAttachments whose record was usable as Primary at some time while they existed.
    served: BTreeSet<String>,
    /// The nodes and disks at which an operator has removed such a record.
    pub(crate) erased_primaries: BTreeSet<(String, String)>,
    /// Alive while a controller waits for an update that names this disk, forced detaches aside.
    pub(crate) updating: BTreeMap<String, Weak<()>>,
    /// By a record's version, since when it has waited without saying why.
    silent_since: BTreeMap<String, Duration>,
    /// By record uid and controller, when it has lately changed nothing of the record but its Blocked condition.
    rewordings: BTreeMap<(String, usize), Vec<Duration>>,
    /// When a controller last wrote to Kubernetes or the cloud.
    pub(crate) last_write: Duration,
    /// This run also waits for what takes ten minutes.
    pub(crate) patient: bool,
}

impl World {
    pub(crate) fn check_writers(&mut self) {
        let live = self.kubelets.iter().flat_map(|(name, it)| {
            it.mounts.iter().filter(|it| self.can_write(name, it.0, it.1)).map(move |it| (it.0, name))
        });
        let mut writers = BTreeMap::new();
        let single_node = live.filter(|(disk, _)| !self.is_multi_node(disk));
        let twice = single_node.into_iter().find_map(|(disk, name)| Some((disk, writers.insert(disk, name)?, name)));
        if let Some((disk, one, other)) = twice {
            self.violate(Promise::OneWriter, format!("nodes {one} and {other} both write to {disk}"));
        }
    }

    pub(crate) fn check_format(&mut self, node: &str, disk: &str) {
        if self.cloud.disks.get(disk).is_some_and(|disk| disk.has_data) {
            self.violate(
                Promise::NeverFormattedOver,
                format!("node {node} is told that {disk} is blank, and it has data"),
            );
        }
    }
}
