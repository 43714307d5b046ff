//! The view of one disk that is being made for a claim.

use std::{collections::BTreeSet, fmt::Debug, sync::Arc};

use diskmoor_types::{Attributes, PvName, Topology};

use super::{DiskOps, ResolvedDataSource, Round, VolumeObjects};
use crate::objects::{PendingPvc, StorageClass};

#[derive(Clone, Debug, PartialEq)]
pub struct ProvisioningView {
    pub objects: ProvisioningObjects,
    pub disk_ops: DiskOps,
    pub round: Round,
}

/// What the cache has about the making of one PersistentVolume.
#[derive(Clone, Debug, PartialEq)]
pub struct ProvisioningObjects {
    pub pv: PvName,
    /// The AzVolumes that were made for the PersistentVolume, the PersistentVolume itself, and whatever names its disk.
    pub volume: VolumeObjects,
    /// The claim, if it still waits.
    pub input: Option<ProvisioningInput>,
}

/// A claim that waits for a disk, and all that decides which disk it gets.
#[derive(Clone, Debug, PartialEq)]
pub struct ProvisioningInput {
    pub claim: Arc<PendingPvc>,
    pub class: Option<Arc<StorageClass>>,
    /// The parameters of the claim's VolumeAttributesClass.
    pub attributes: Option<Arc<Attributes>>,
    pub source: Option<ResolvedDataSource>,
    /// Where the driver's node plugins are. If the claim has a selected node, this has only that node's topology.
    pub topologies: BTreeSet<Topology>,
    /// With a selected node, where the other plugins are, if the back end wants to know.
    pub other_topologies: BTreeSet<Topology>,
    pub selected_node_exists: bool,
}
