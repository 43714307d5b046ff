//! A ControllerPublishVolume call that got no answer, and may take effect after the volume has been unpublished.
//!
//! Where the driver can say which nodes have a volume, the audit finds such an attachment. Elsewhere the record stays
//! for the cloud timeout, and the volume is then unpublished once more.

use diskmoor_api::{Retry, State};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;

use super::{Flow, Planner, failure, record::Draft};
use crate::{
    capabilities::Sight,
    cloud::{CloudError, Code, ErrorKind},
    names::LATE_PUBLISH_NOTE,
};

fn lands_until(draft: &Draft<'_>) -> Option<Timestamp> {
    draft.status.annotation.get(LATE_PUBLISH_NOTE)?.parse().ok()
}

impl<'a> Planner<'a> {
    pub(super) fn note_unanswered_publish(&self, draft: &mut Draft<'a>) {
        if self.policy.can.sight == Sight::Replies && self.policy.can.attach {
            let until = self.stamp_after(self.policy.cloud_timeout);
            draft.status.annotation.insert(LATE_PUBLISH_NOTE.into(), until.0.to_string());
        }
    }

    /// Called as an unpublish is sent. One that is sent after the deadline comes after every publish.
    pub(super) fn note_unpublish(&self, draft: &mut Draft<'a>) {
        if lands_until(draft).is_none_or(|until| until <= self.now) {
            draft.status.annotation.remove(LATE_PUBLISH_NOTE);
        }
    }

    /// Passes if the unpublish that has just succeeded came after every publish. Otherwise it is to be repeated.
    pub(super) fn check_no_late_publish(&mut self, draft: &mut Draft<'a>) -> Flow {
        let Some(until) = lands_until(draft).filter(|_| !draft.record.force_detach) else { return Ok(()) };
        let message =
            "an earlier ControllerPublishVolume call got no answer and may still take effect; no action is needed";
        draft.enter(State::DetachmentFailed)?;
        draft.status.error = Some(failure::stored(&CloudError::new(ErrorKind::Retryable, Code::Aborted, message)));
        let not_before = MicroTime(until.max(self.stamp_after(std::time::Duration::from_secs(1)).0));
        draft.status.retry = Some(Retry { failures: 1, not_before, strikes: 0 });
        self.await_retry(draft)
    }
}
