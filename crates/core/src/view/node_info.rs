//! A node as a place for replicas: what the scheduler would see of it, and how full it is.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Debug,
    sync::Arc,
};

use diskmoor_api::{Role, State};
use diskmoor_types::{NodeName, Uid};

use crate::objects::{AzAttachment, DriverNode, NodePods, NodeScheduling, RecordOrigin, Registration, SLOTS_HELD};

const ZONE_LABEL: &str = "topology.kubernetes.io/zone";

pub type NodeInfos = Arc<BTreeMap<NodeName, Arc<NodeInfo>>>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeInfo {
    pub scheduling: Arc<NodeScheduling>,
    pub zone: String,
    /// The driver's node plugin has registered.
    pub registered: bool,
    /// The node's plugin reports that it cannot read a disk.
    pub faulty: bool,
    /// How many slots are free, if the number of slots is known.
    pub free_slots: Option<usize>,
    /// How many slots are taken by replicas that would give them to Primaries.
    pub spare_slots: usize,
    /// How many records have, or may have, a slot now.
    pub holding: usize,
    /// The uids of the replicas that have to give their slots to Primaries.
    pub evicted: BTreeSet<Uid>,
    /// The uids of the Primaries that have yet to be attached, while earlier ones have all the slots that the plugin states.
    pub without_slot: BTreeSet<Uid>,
    /// Every pod on the node that has not ended.
    pub pods: NodePods,
}

impl NodeInfo {
    /// Derives the node's slots from `records`, which are all the records on the node.
    pub fn new(
        scheduling: Arc<NodeScheduling>,
        registration: Option<&Registration>,
        driver_node: Option<&DriverNode>,
        records: &[&AzAttachment],
    ) -> Self {
        let keys = registration.iter().flat_map(|it| &it.topology_keys).map(String::as_str);
        let zone = [ZONE_LABEL].into_iter().chain(keys).find_map(|key| scheduling.labels.get(key)).cloned();

        let staying: Vec<&AzAttachment> = records.iter().copied().filter(|record| record.takes_slot()).collect();
        let errors = staying.iter().filter(|it| it.role == Role::Primary).filter_map(|it| it.status.error.as_ref());
        let found_full = errors.filter_map(|error| error.parameters.get(SLOTS_HELD)?.parse().ok());
        let slots = found_full.chain(registration.and_then(|it| it.slots)).min();
        let mut replicas = staying.clone();
        replicas.retain(|record| record.origin == RecordOrigin::Replica && record.role == Role::Replica);
        // A record that has yet to be demoted may never be, if its pod has come back.
        replicas.retain(|record| record.effective_role() != Some(Role::Primary));
        replicas.sort_by_key(|record| (record.effective_role().is_some(), &record.meta.name));
        let spare_slots = replicas.len();
        replicas.truncate(slots.map_or(0, |slots| staying.len().saturating_sub(slots)));

        let mut writers = Vec::from_iter(staying.iter().filter(|record| record.role == Role::Primary));
        writers.sort_by_key(|record| (!record.has_begun(), record.meta.created, &record.meta.name));
        let beyond = writers.iter().skip(registration.and_then(|it| it.slots).unwrap_or(usize::MAX));
        let without_slot = beyond.filter(|record| !record.has_begun()).map(|record| record.meta.uid.clone()).collect();

        let holds =
            |record: &&&AzAttachment| record.effective_role().is_some() || record.state() == Some(State::Attaching);
        Self {
            zone: zone.unwrap_or_default(),
            registered: registration.is_some(),
            faulty: driver_node.is_some_and(|driver_node| !driver_node.faults.is_empty()),
            free_slots: slots.map(|slots| slots.saturating_sub(staying.len())),
            holding: records.iter().filter(holds).count(),
            evicted: replicas.iter().map(|record| record.meta.uid.clone()).collect(),
            scheduling,
            spare_slots,
            without_slot,
            pods: NodePods::default(),
        }
    }
}
