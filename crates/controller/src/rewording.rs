//! Limits how often a record's Blocked condition is rewritten for its own sake.
//!
//! Two controllers that both act, as without an election, know of different cloud jobs. Each would undo the other's
//! words as fast as the API server answers.

use std::{collections::VecDeque, time::Duration};

use diskmoor_api::{AzVolumeAttachmentStatus, keys};
use diskmoor_core::{
    safeguard::Safeguard,
    step::{Change, Step},
    view::View,
};
use tokio::time::Instant;

/// More than one move of a disk with replicas needs.
const MOST: usize = 8;
const WINDOW: Duration = Duration::from_secs(10);

/// When one disk's conditions were last rewritten, oldest first.
#[derive(Default)]
pub(crate) struct Rewordings(VecDeque<Instant>);

impl Rewordings {
    /// Says whether `step` may be carried out now, and counts it if so.
    pub(crate) fn admit(&mut self, view: &View, step: &Step) -> bool {
        if !only_rewords(view, step) || !Safeguard::FewRewordings.stands() {
            return true;
        }
        self.expire();
        let admitted = self.0.len() < MOST;
        self.0.extend(admitted.then(Instant::now));
        admitted
    }

    /// How long until the oldest stops counting, and so until one that was held back is due.
    pub(crate) fn expire(&mut self) -> Option<Duration> {
        self.0.retain(|at| at.elapsed() < WINDOW);
        self.0.front().map(|at| WINDOW.saturating_sub(at.elapsed()))
    }
}

fn only_rewords(view: &View, step: &Step) -> bool {
    let Step::Change { meta, change: Change::RecordStatus(new, None), .. } = step else { return false };
    let unexplained = |status: &AzVolumeAttachmentStatus| {
        let mut status = status.clone();
        status.conditions.retain(|condition| condition.type_ != keys::BLOCKED_CONDITION);
        status
    };
    view.records.iter().any(|record| record.meta.uid == meta.uid && unexplained(&record.status) == unexplained(new))
}
