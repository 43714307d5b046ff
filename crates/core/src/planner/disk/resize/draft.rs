//! A bound claim's next status.

use k8s_openapi::api::core::v1::PersistentVolumeClaimCondition;

use crate::{
    objects::{BoundPvc, Pv, PvcStatus},
    plan::Event,
    planner::now::Now,
};

/// A claim's next status, in the making.
pub(super) struct PvcDraft<'a> {
    pub(super) claim: &'a BoundPvc,
    pub(super) pv: &'a Pv,
    pub(super) status: PvcStatus,
    /// The event to publish once the status is stored.
    pub(super) event: Option<Event>,
    pub(super) now: Now,
}

impl PvcDraft<'_> {
    /// Makes a condition hold, and says whether that is news.
    pub(super) fn set_condition(&mut self, type_: &str, message: &str) -> bool {
        let old = self.status.condition(type_).cloned();
        if old.as_ref().is_some_and(|old| old.message.as_deref().unwrap_or_default() == message) {
            return false;
        }
        self.status.clear(&[type_]);
        self.status.conditions.push(PersistentVolumeClaimCondition {
            type_: type_.into(),
            status: "True".into(),
            message: Some(message.into()),
            last_transition_time: old.and_then(|old| old.last_transition_time).or(Some(self.now.stamp())),
            ..Default::default()
        });
        true
    }
}
