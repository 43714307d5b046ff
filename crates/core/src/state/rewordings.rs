//! Limits how often a record's Blocked condition is rewritten for its own sake.
//!
//! Two controllers that both act, as without an election, know of different cloud operations. Each would undo the other's
//! words as fast as the API server answers.

use std::{
    collections::VecDeque,
    fmt::Debug,
    sync::Arc,
    time::{Duration, Instant},
};

use diskmoor_api::{AzVolumeAttachmentStatus, keys};

use crate::{objects::AzAttachment, plan::Write, safeguard::Safeguard, view::View};

/// The most rewordings in one [`WINDOW`], which is more than one move of a disk with replicas needs.
const MOST: usize = 8;
const WINDOW: Duration = Duration::from_secs(10);

/// When one disk's conditions were last rewritten, oldest first.
#[derive(Clone, Debug, Default)]
pub(super) struct Rewordings(VecDeque<Instant>);

impl Rewordings {
    /// Says whether `write` may be carried out now, and counts it if so.
    pub(super) fn admit(&mut self, view: &View, write: &Write, now: Instant) -> bool {
        if !only_rewords(view, write) || !Safeguard::FewRewordings.stands() {
            return true;
        }
        self.expire(now);
        let admitted = self.0.len() < MOST;
        self.0.extend(admitted.then_some(now));
        admitted
    }

    /// Drops the rewordings that no longer count, and gives the time until the next does, when one that was held back is due.
    pub(super) fn expire(&mut self, now: Instant) -> Option<Duration> {
        self.0.retain(|at| now.duration_since(*at) < WINDOW);
        self.0.front().map(|at| WINDOW.saturating_sub(now.duration_since(*at)))
    }
}

fn only_rewords(view: &View, write: &Write) -> bool {
    let records = match view {
        View::Disk(view) => &view.objects.records,
        View::Unresolved(view) => &view.objects.volume.records,
        _ => return false,
    };
    let without_blocked = |status: &AzVolumeAttachmentStatus| {
        let mut status = status.clone();
        status.conditions.retain(|condition| condition.type_ != keys::BLOCKED_CONDITION);
        status
    };
    let rewords = |record: &Arc<AzAttachment>| {
        write.status_of(&record.meta.uid).is_some_and(|new| without_blocked(new) == without_blocked(&record.status))
    };
    write.then.is_none() && records.iter().any(rewords)
}
