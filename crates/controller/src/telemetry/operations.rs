//! Follows each request to attach or detach from the view in which it first shows to the one in which it is over.
//!
//! Such a request is told from the objects alone, so every controller finds the same ones, and nothing has to be
//! stored.

use std::collections::HashMap;

use diskmoor_api::State;
use diskmoor_core::{
    objects::Meta,
    view::{DiskObjects, VolumeObjects},
};
use diskmoor_types::{DiskId, Uid};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::Instant;

const ATTACH: &str = "attach";
const DETACH: &str = "detach";

/// The attaches and detaches that are under way, by disk.
#[derive(Default)]
pub(super) struct OpenOperations(Mutex<HashMap<DiskId, Vec<OperationTrace>>>);

/// What a VolumeAttachment asks for, or a record on a node where none asks for anything.
#[derive(Clone)]
pub(super) struct OperationTrace {
    pub(super) verb: &'static str,
    pub(super) kind: &'static str,
    pub(super) name: String,
    pub(super) uid: Uid,
    pub(super) node: String,
    /// When the operation was asked for, if the object tells.
    pub(super) asked: Option<Timestamp>,
    pub(super) first_seen: Instant,
}

impl OpenOperations {
    /// Replaces the disk's open operations by those that its objects show, and gives the ones that are over.
    pub(super) fn update(&self, objects: &DiskObjects) -> Vec<OperationTrace> {
        let (mut open, mut all) = (under_way(objects), self.0.lock());
        let mut over = all.remove(&objects.id).unwrap_or_default();
        over.retain(|old| {
            let same = open.iter_mut().find(|new| new.uid == old.uid && new.verb == old.verb);
            same.map(|new| new.first_seen = old.first_seen).is_none()
        });
        if !open.is_empty() {
            open.shrink_to_fit();
            all.insert(objects.id.clone(), open);
        } else if all.is_empty() {
            all.shrink_to(64);
        }
        over
    }

    pub(super) fn on(&self, disk: &DiskId, node: &str) -> Option<OperationTrace> {
        self.0.lock().get(disk)?.iter().find(|trace| trace.node == node).cloned()
    }
}

impl OperationTrace {
    fn new(verb: &'static str, kind: &'static str, meta: &Meta, node: &str, asked: Option<Timestamp>) -> Self {
        let (name, uid, node) = (meta.name.clone(), meta.uid.clone(), node.into());
        Self { verb, kind, name, uid, node, asked, first_seen: Instant::now() }
    }

    /// Whether an operation that is over was carried out, rather than withdrawn or replaced by another.
    pub(super) fn is_done(&self, objects: &VolumeObjects) -> bool {
        let record = objects.records.iter().find(|record| record.meta.uid == self.uid);
        match self.verb {
            ATTACH => {
                objects.volume_attachments.iter().any(|it| it.meta.uid == self.uid && it.attached)
                    || record.is_some_and(|record| record.state() == Some(State::Attached))
            }
            _ => record.is_none_or(|record| record.state() == Some(State::Detached)),
        }
    }
}

/// The operations that `objects` show to be under way. VolumeAttachments come first, and among them the attaches, which
/// pods wait for.
pub(super) fn under_way(objects: &VolumeObjects) -> Vec<OperationTrace> {
    let mut found = Vec::new();
    for va in objects.volume_attachments.iter().filter(|va| va.meta.deleting || !va.attached) {
        let (verb, asked) = if va.meta.deleting { (DETACH, None) } else { (ATTACH, Some(va.meta.created)) };
        found.push(OperationTrace::new(verb, "VolumeAttachment", &va.meta, &va.node, asked));
    }
    found.sort_by_key(|trace| trace.verb != ATTACH);
    for record in &objects.records {
        let (verb, asked) = match (record.is_staying(), record.state()) {
            (true, Some(State::Attached)) | (_, Some(State::Detached)) => continue,
            (true, _) => (ATTACH, Some(record.meta.created)),
            (false, _) if record.has_begun() => (DETACH, None),
            (false, _) => continue,
        };
        if found.iter().all(|trace| trace.node != record.node) {
            found.push(OperationTrace::new(verb, "AzVolumeAttachment", &record.meta, &record.node, asked));
        }
    }
    found
}
