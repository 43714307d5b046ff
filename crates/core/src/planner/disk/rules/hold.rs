//! Which `maxShares` the disk is to get, and whether its next pod waits while it is detached for a change.

use std::time::Duration;

use diskmoor_api::{AttemptPhase, AzVolumeStatus, Hold};
use diskmoor_types::{CloudError, Code};
use jiff::Timestamp;

use super::DiskFacts;
use crate::{
    objects::{AzAttachment, Pod, RecordOrigin},
    ops::{OpState, ShareRequest, VolumeChange},
    view::options,
};

/// The longest that a pod is held. A workload's controller, which doubles its wait after each refusal, tries again after 164 s.
pub(in crate::planner) const LONGEST_HOLD: Duration = Duration::from_secs(150);

impl<'a> DiskFacts<'a> {
    /// Why the volume's `maxShares` cannot be changed, as a clause with the cause and the remedy.
    pub fn share_obstacle(&self) -> Option<&'static str> {
        if !self.config.capabilities.changes_shares {
            return Some("this driver cannot change the shares of a disk that exists; remove the request");
        }
        self.is_multi_node().then_some("diskmoor does not change the shares of a multi-node volume; remove the request")
    }

    /// The `maxShares` that the disk is to get, or has been given. `None` if it is not asked for any, or is known to have them.
    pub fn wanted_shares(&self) -> Option<ShareRequest> {
        let request = options::max_shares(self).ok()??;
        let may_change = self.claim().is_some() && !self.round.handing_back && self.share_obstacle().is_none();
        let attempt = VolumeChange::Share(request).attempt(&self.volumes);
        let has_begun = attempt.is_some_and(|it| matches!(it.phase, AttemptPhase::Running | AttemptPhase::Done));
        let is_met = self.max_shares().is_some_and(|shares| request.is_met_by(shares));
        (may_change && (has_begun || !is_met)).then_some(request)
    }

    /// Whether a change that can be made only to a detached disk has yet to be tried on one.
    fn awaits_detach(&self) -> bool {
        self.volumes.first().is_some_and(|volume| volume.awaits_detach())
            || self.wanted_shares().is_some_and(|request| VolumeChange::Share(request).attempt(&self.volumes).is_none())
    }

    /// The hold that the AzVolume should have now. One that has ended stays until a pod has the disk, so that no pod is held twice.
    pub fn hold(&self) -> Option<Hold> {
        let stored = self.status().and_then(|status| status.hold.as_ref());
        let has_disk = |pod: &Pod| {
            self.record_on(&pod.node).is_some_and(AzAttachment::keeps_disk)
                || self
                    .volume_attachments_on(&pod.node)
                    .any(|attachment| attachment.attached && !attachment.meta.deleting)
        };
        let mut attempts = self.status().into_iter().flat_map(AzVolumeStatus::attempts);
        let goes_on = stored.is_some() && attempts.any(|attempt| attempt.phase != AttemptPhase::Done);
        if !(goes_on || self.awaits_detach()) || self.pods.iter().any(|pod| !pod.meta.deleting && has_disk(pod)) {
            return None;
        }
        if self.rules_out_hold() {
            let until = stored.map(|hold| hold.until.clone()).filter(|until| !self.now.is_before(until.0));
            return Some(Hold { until: until.unwrap_or_else(|| self.now.stamp()), pod_is_stopping: false });
        }
        let pod_is_stopping = self.pods.iter().any(|pod| pod.meta.deleting);
        let kept = stored.filter(|hold| pod_is_stopping || !hold.pod_is_stopping).cloned();
        Some(kept.unwrap_or_else(|| Hold { until: self.now.stamp_after(LONGEST_HOLD), pod_is_stopping }))
    }

    /// Whether the next pod must not wait, since its node is failing or is about to stop, or could not wait to any purpose,
    /// since the change has failed or something else keeps the disk attached.
    fn rules_out_hold(&self) -> bool {
        let is_in_trouble = |record: &AzAttachment| {
            let node = self.node_infos.get(&record.node).map(|info| &info.scheduling);
            record.status.fence.is_some() || node.is_some_and(|node| !node.ready || node.awaits_maintenance())
        };
        // A change that awaits the detach is also tried on the attached disk now and then, and that refusal is no news.
        let is_known = |error: &CloudError| error.code == Code::FailedPrecondition && self.awaits_detach();
        self.round.handing_back
            || self.pending.disk_ops.values().any(|op| matches!(op, OpState::Done(Err(error)) if !is_known(error)))
            || !self.config.sidecars.attacher
            || self.records.iter().any(|record| is_in_trouble(record))
            || self.records_kept_by_hand().next().is_some()
    }

    /// The records that an operator has made, and that keep the disk attached whatever its pods do.
    pub fn records_kept_by_hand(&self) -> impl Iterator<Item = &'a AzAttachment> {
        let by_hand = self.objects.records.iter().filter(|it| it.origin == RecordOrigin::External && it.is_staying());
        by_hand.map(AsRef::as_ref).filter(|it| !self.is_required_on(&it.node) && !self.is_released(it))
    }

    /// When the hold ends, if the disk is being held.
    pub fn held_until(&self) -> Option<Timestamp> {
        self.hold().map(|hold| hold.until.0).filter(|until| self.now.is_before(*until))
    }

    /// When the hold ends, if it keeps this record from beginning its attach. An attachment that is being adopted is never held.
    pub fn holds_attach_until(&self, record: &AzAttachment) -> Option<Timestamp> {
        if record.has_begun() || self.is_writing(record) { None } else { self.held_until() }
    }
}
