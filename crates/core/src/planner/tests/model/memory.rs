//! What a controller keeps and drops. The model's state is too compact to hold a [`KeyState`], so the real one is asked.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::Instant,
};

use diskmoor_types::{DiskId, Priority, Uid};

use super::state::Id;
use crate::{
    objects::AzAttachment,
    ops::{AttachmentResult, CloudQuery, Freshness, OpState},
    state::{Input, KeyState},
    testing::{HANDLE, World, give_observation},
    view::{CachedObjects, DiskObjects, DiskView, View, VolumeObjects},
};

pub struct Memory {
    /// Whether a read of the cloud is still used once an attach or detach has started.
    pub observation_outlives_start: bool,
    /// Whether a read of the cloud is still used once an attach or detach has ended.
    pub observation_outlives_end: bool,
    /// By record, whether the result of its operation is kept.
    kept_results: HashMap<Id, bool>,
}

impl Memory {
    pub fn new(world: &mut World) -> Self {
        let query = CloudQuery {
            freshness: Freshness::Recent,
            priority: Priority::Primary,
            lookups: BTreeMap::new(),
            leaving: BTreeSet::new(),
        };
        let observation = world.observe(query);
        let outlives = |op_state| {
            let (mut state, now) = (KeyState::default(), Instant::now());
            give_observation(&mut state, observation.clone(), now);
            state.handle(Input::AttachmentOp(Uid::default(), op_state), now);
            disk_view(&mut state, world.disk.clone()).pending.observation.is_some()
        };
        Self {
            observation_outlives_start: outlives(OpState::Running(None)),
            observation_outlives_end: outlives(OpState::Done(AttachmentResult::Detached)),
            kept_results: HashMap::new(),
        }
    }

    /// Whether a controller whose cache has `record`, numbered `id`, keeps the result of that record's operation.
    pub fn keeps_result(&mut self, id: Id, record: &AzAttachment) -> bool {
        *self.kept_results.entry(id).or_insert_with(|| {
            let mut state = KeyState::default();
            state.handle(
                Input::AttachmentOp(record.meta.uid.clone(), OpState::Done(AttachmentResult::Detached)),
                Instant::now(),
            );
            let objects = VolumeObjects { records: vec![record.clone().into()], ..VolumeObjects::default() };
            !disk_view(&mut state, DiskObjects::new(DiskId::new(HANDLE), objects, false))
                .pending
                .attachment_ops
                .is_empty()
        })
    }
}

/// The view that `state` makes of a disk's objects.
pub fn disk_view(state: &mut KeyState, objects: DiskObjects) -> DiskView {
    let View::Disk(view) = state.view(|_| CachedObjects::Disk(objects.into()), false, Instant::now()) else {
        unreachable!()
    };
    *view
}
