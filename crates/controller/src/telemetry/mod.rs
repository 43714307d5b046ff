//! What the controller measures about itself: counters, traces, and whether the cloud can be used.
//!
//! All of it only looks on. Nothing here changes what the controller decides.

pub(crate) mod access;
mod cloud;
mod counters;
mod operations;
mod traces;

use std::sync::Arc;

use diskmoor_cloud::Cloud;
use diskmoor_core::view::DiskObjects;

use self::{access::CloudAccess, cloud::Measured, counters::Counters, traces::Traces};
use crate::clock::Clock;

pub(crate) use self::counters::{ApiCall, state_label};
pub use self::traces::ROOT_MARK;

pub(crate) struct Telemetry {
    pub(crate) counters: Counters,
    pub(crate) access: CloudAccess,
    pub(crate) traces: Traces,
}

impl Telemetry {
    /// `traced` says whether spans go to a collector.
    pub(crate) fn new(traced: bool, clock: Clock) -> Self {
        Self { counters: Counters::default(), access: CloudAccess::default(), traces: Traces::new(traced, clock) }
    }

    /// The back end, with its calls measured.
    pub(crate) fn measure(self: &Arc<Self>, cloud: Arc<dyn Cloud>) -> Arc<dyn Cloud> {
        Arc::new(Measured { cloud, telemetry: self.clone() })
    }

    /// Takes note of the attaches and detaches that have begun or ended. It is called with each view of a disk.
    pub(crate) fn follow(&self, disk: &DiskObjects) {
        for operation in self.traces.open.update(disk) {
            let is_done = operation.is_done(disk);
            if is_done {
                self.counters.attachment_duration(operation.verb, operation.kind, operation.first_seen.elapsed());
            }
            self.traces.conclude(&disk.id, &operation, is_done);
        }
    }
}
