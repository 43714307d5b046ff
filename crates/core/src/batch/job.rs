//! What the planner asks of the cloud for one record, and what comes of it.

use diskmoor_api::State;

use crate::{
    cloud::{CloudError, Disk, Priority},
    ids::{DiskId, VmId},
    usage::{SecretRef, Usage},
    view::{Attributes, Record},
};

/// Cloud work for one record.
#[derive(Clone, Debug, PartialEq)]
pub struct Job {
    pub disk: DiskId,
    pub node: String,
    pub vm: VmId,
    pub unique_id: Option<String>,
    pub priority: Priority,
    pub work: Work,
    pub terms: Terms,
    /// The node may have the disk mounted, and no operator has forced its detach.
    pub node_may_write: bool,
}

impl Job {
    /// Whether its record still lets it take the disk off the VM, as a detach does, or an attach that gives up. A job can
    /// wait long, and meanwhile another leader may have finished it, and the disk may have come back into use.
    pub fn may_detach(&self, record: &Record) -> bool {
        match self.work {
            Work::Detach { .. } => record.state() != Some(State::Detached),
            Work::Attach { .. } => record.state() != Some(State::Attached),
        }
    }
}

/// What a back end that goes by replies has to be told besides.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Terms {
    pub usage: Usage,
    pub secret: Option<SecretRef>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Work {
    /// `unused`: the record has found the disk off this VM and has not been Attached since, so nothing has it mounted.
    Attach {
        disk: Disk,
        context: Attributes,
        unused: bool,
    },
    Detach {
        force: bool,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// With the publish context.
    Attached(Attributes),
    Detached,
    Failed(CloudError),
    /// The job failed, and a request of its own to take the disk off the VM got no answer and may yet land.
    DetachMayLand(CloudError),
}
