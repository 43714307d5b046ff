//! Inline volumes, which name a disk in a pod's own spec. Whoever may create a pod could name any disk in one.
//!
//! A new one is refused unless the operator allows them. It is also kept out of the view that the other rules see, so
//! that it holds no disk and changes nothing for the disk's owner.

use std::{borrow::Cow, sync::Arc};

use diskmoor_api::Role;

use super::{Planner, bridge::Complaint};
use crate::{
    cloud::Code,
    names,
    view::{Attachment, Origin, Policy, Record, View},
};

pub(super) const REFUSAL: &str = "Inline volumes are not allowed, since a pod could name anyone's disk in one. Use a \
    PersistentVolume and a claim, or start the controller with --allow-inline-volumes.";

/// Whether it is an inline volume that nobody has begun to attach.
fn is_refused(attachment: &Attachment, view: &View, policy: &Policy) -> bool {
    // A stock attacher adds its finalizer before it asks us.
    let is_begun = || {
        attachment.meta.has_finalizer(&names::attacher_finalizer(&policy.driver))
            && (policy.jobs.attacher || view.record_on(&attachment.node).is_some_and(|it| it.role == Role::Primary))
    };
    attachment.inline.is_some() && !policy.allow_inline_volumes && !attachment.attached && !is_begun()
}

fn has_refused(view: &View, policy: &Policy) -> bool {
    view.attachments.iter().any(|attachment| is_refused(attachment, view, policy))
        || view.vigil.iter().flat_map(|vigil| &vigil.disks).any(|disk| has_refused(disk, policy))
}

/// The view with the refused VolumeAttachments moved to `refused_inline`.
pub(super) fn set_aside<'a>(view: &'a View, policy: &Policy) -> Cow<'a, View> {
    if !has_refused(view, policy) {
        return Cow::Borrowed(view);
    }
    let mut rest = view.clone();
    let is_refused = |attachment: &Arc<Attachment>| is_refused(attachment, view, policy);
    (rest.refused_inline, rest.attachments) = view.attachments.iter().cloned().partition(is_refused);
    for disk in rest.vigil.iter_mut().flat_map(|vigil| &mut vigil.disks) {
        *disk = set_aside(disk, policy).into_owned();
    }
    Cow::Owned(rest)
}

impl Planner<'_> {
    pub(super) fn refuse_inline(&mut self) {
        for attachment in self.view.refused_inline.iter().filter(|attachment| !attachment.meta.deleting) {
            self.refuse(attachment, Complaint(Code::PermissionDenied, REFUSAL.into()));
        }
    }

    /// Whether the record is an inline volume's, for a disk that is not ours, and nothing has been done for it yet.
    pub(super) fn is_new_for_foreign_disk(&self, record: &Record) -> bool {
        let is_new = !record.has_begun() && !self.is_writing(record) && self.grant_of(record).is_none();
        is_new && record.origin == Origin::Bridge && !self.view.is_ours() && !self.goes_by_replies()
    }

    pub(super) fn has_refused_inline_on(&self, node: &str) -> bool {
        self.view.refused_inline.iter().any(|attachment| attachment.node == node)
    }
}
