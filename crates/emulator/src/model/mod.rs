//! The cloud itself: VMs, disks, snapshots and the operations between them. It has no clock: time comes in through
//! [`Model::advance`], which plays out whatever has fallen due.

mod change;
mod disk;
mod events;
mod fabric;
mod operation;
mod power;
mod rules;
mod snapshot;
mod update;
mod vm;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

pub(crate) use disk::Disk;
pub use events::EventType;
pub(crate) use operation::{Operation, OperationId, Status, Work};
pub(crate) use snapshot::{Image, ImageSpec};
pub(crate) use update::{Change, Leaving, Wanted};
pub(crate) use vm::{Entry, ScaleSet, VmRow};

use crate::{ArmError, Options, RESOURCE_GROUP, id::Id, journal::Recent};

pub(crate) struct Model {
    pub options: Options,
    pub now: Instant,
    pub vms: BTreeMap<Id, VmRow>,
    pub scale_sets: BTreeMap<Id, ScaleSet>,
    pub disks: BTreeMap<Id, Disk>,
    pub snapshots: BTreeMap<Id, Image>,
    /// Data-disk slots, by VM size.
    pub sizes: BTreeMap<String, u32>,
    pub fabric: fabric::Attachments,
    pub events: events::ScheduledEvents,
    /// The resource groups, in lower case.
    groups: BTreeSet<String>,
    running: BTreeMap<OperationId, Operation>,
    ended: BTreeMap<OperationId, Operation>,
    ended_order: Recent<OperationId>,
    random_state: u64,
}

impl Model {
    pub fn new(options: Options, now: Instant) -> Self {
        Self {
            random_state: options.seed,
            options,
            now,
            vms: BTreeMap::new(),
            scale_sets: BTreeMap::new(),
            disks: BTreeMap::new(),
            snapshots: BTreeMap::new(),
            sizes: vm::SIZES.iter().map(|(name, slots)| ((*name).to_owned(), *slots)).collect(),
            fabric: fabric::Attachments::default(),
            events: events::ScheduledEvents::default(),
            groups: BTreeSet::from([RESOURCE_GROUP.to_ascii_lowercase()]),
            running: BTreeMap::new(),
            ended: BTreeMap::new(),
            ended_order: Recent::default(),
        }
    }

    pub fn has_group(&self, group: &str) -> bool {
        self.groups.contains(&group.to_ascii_lowercase())
    }

    /// The id as its resource was created, if there is one.
    pub fn spelling(&self, id: &Id) -> String {
        let known = self.disks.get(id).map(|disk| &disk.id).or_else(|| self.vms.get(id).map(|vm| &vm.id));
        known.or_else(|| self.snapshots.get(id).map(|snapshot| &snapshot.id)).unwrap_or(id).to_string()
    }

    pub fn not_found(&self, id: &Id) -> ArmError {
        if self.options.switches.resource_group_not_found && !self.has_group(id.group()) {
            return ArmError::group_not_found(id.group());
        }
        match vm::scale_set_of(id) {
            Some(set) if !self.scale_sets.contains_key(&set) => ArmError::parent_not_found(set.name()),
            _ => ArmError::not_found(id.as_str()),
        }
    }

    /// A number from 0 to 1, by SplitMix64.
    fn roll(&mut self) -> f64 {
        self.random_state = self.random_state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.random_state ^ (self.random_state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ (mixed >> 31)) >> 11) as f64 / (1u64 << 53) as f64
    }
}
