//! The cloud operations that this process has started for one key, until their results are stored.

use std::{collections::BTreeMap, fmt::Debug};

use diskmoor_types::Uid;
use jiff::Timestamp;

use crate::{
    objects::AzAttachment,
    ops::{AttachmentResult, DiskResult, OpState, SnapshotAction, SnapshotCall, SnapshotResult},
    view::{CachedObjects, DiskOps, SnapshotCalls},
};

#[derive(Clone, Debug, Default)]
pub(super) struct Operations {
    pub(super) attachment_ops: BTreeMap<Uid, OpState<AttachmentResult>>,
    /// By record, the attempt that its operation belongs to.
    attempts: BTreeMap<Uid, Timestamp>,
    pub(super) disk_ops: DiskOps,
    pub(super) snapshot_calls: SnapshotCalls,
}

impl Operations {
    /// Notes how a record's operation stands, and says whether that is a change.
    pub(super) fn set_attachment_op(&mut self, record: Uid, state: OpState<AttachmentResult>) -> bool {
        self.attachment_ops.insert(record, state.clone()) != Some(state)
    }

    pub(super) fn note_attempt(&mut self, record: Uid, attempt: Timestamp) {
        self.attempts.insert(record, attempt);
    }

    pub(super) fn set_disk_op(&mut self, volume: Uid, state: OpState<DiskResult>) {
        self.disk_ops.insert(volume, state);
    }

    pub(super) fn begin_snapshot_call(&mut self, content: Uid, action: SnapshotAction) {
        let call = SnapshotCall::begin(action, self.snapshot_calls.get(&content));
        self.snapshot_calls.insert(content, call);
    }

    pub(super) fn end_snapshot_call(&mut self, content: &Uid, at: Timestamp, result: SnapshotResult) {
        if let Some(call) = self.snapshot_calls.get_mut(content) {
            call.finish(at, result);
        }
    }

    /// Drops each result whose object no longer waits for it. Until then it is kept, however many writes storing it takes.
    pub(super) fn forget_stored(&mut self, cached: &CachedObjects) {
        let records = || cached.volume_objects().into_iter().flat_map(|objects| &objects.records);
        let volumes = || cached.volume_objects().into_iter().flat_map(|objects| &objects.volumes);
        let awaits = |record: &AzAttachment, op: &OpState<AttachmentResult>| {
            // Another leader may have ended our attempt and begun its own, of which our success proves nothing.
            let is_success = matches!(op, OpState::Done(AttachmentResult::Attached(_) | AttachmentResult::Detached));
            let is_outdated = self.attempts.get(&record.meta.uid).is_some_and(|ours| record.attempt() != Some(*ours));
            record.is_in_flight() && !(is_success && is_outdated)
        };
        self.attachment_ops
            .retain(|uid, op| op.is_running() || records().any(|it| it.meta.uid == *uid && awaits(it, op)));
        self.attempts.retain(|uid, _| self.attachment_ops.contains_key(uid));
        self.disk_ops.retain(|uid, op| op.is_running() || volumes().any(|it| it.meta.uid == *uid && it.is_in_flight()));
        let has_work_left = |uid: &Uid| cached.snapshots().iter().any(|snapshot| snapshot.content.meta.uid == *uid);
        self.snapshot_calls.retain(|uid, call| call.end.is_none() || has_work_left(uid));
    }

    /// Drops every result. The operations that are running stay, since the disk's next one has to wait for them.
    pub(super) fn forget_ended(&mut self) {
        self.attachment_ops.retain(|_, op| op.is_running());
        self.disk_ops.retain(|_, op| op.is_running());
        self.snapshot_calls.retain(|_, call| call.end.is_none());
    }

    pub(super) fn is_empty(&self) -> bool {
        self.attachment_ops.is_empty() && self.disk_ops.is_empty() && self.snapshot_calls.is_empty()
    }
}
