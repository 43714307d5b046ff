//! Inline volumes, which name a disk in a pod's own spec. Whoever may create a pod could name any disk in one.
//!
//! A new one is refused unless the operator allows them. It is also kept out of the view that the other rules see, so
//! that it holds no disk and changes nothing for the disk's owner.

use std::borrow::Cow;

use diskmoor_api::Role;
use diskmoor_types::Code;

use super::{
    builder::PlanBuilder,
    volume_attachment_status::{Attacher, VolumeError},
};
use crate::{
    config::Config,
    names,
    objects::VolumeAttachment,
    view::{View, VolumeObjects},
};

pub(super) const REFUSAL: &str = "Inline volumes are not allowed, since a pod could name anyone's disk in one. Use a \
    PersistentVolume and a claim, or start the controller with --allow-inline-volumes.";

/// Whether `attachment` is an inline volume that is not allowed, and that nobody has begun to attach.
fn is_refused(attachment: &VolumeAttachment, objects: &VolumeObjects, config: &Config) -> bool {
    // A stock attacher adds its finalizer before it asks us.
    let is_begun = || {
        attachment.meta.has_finalizer(&names::attacher_finalizer(&config.driver))
            && (config.sidecars.attacher
                || objects.record_on(&attachment.node).is_some_and(|it| it.role == Role::Primary))
    };
    attachment.inline.is_some() && !config.allow_inline_volumes && !attachment.attached && !is_begun()
}

/// The view with the refused VolumeAttachments moved to `refused_inline`.
pub(super) fn set_aside<'a>(view: &'a View, config: &Config) -> Cow<'a, View> {
    let has_refused =
        |objects: &VolumeObjects| objects.volume_attachments.iter().any(|va| is_refused(va, objects, config));
    let is_affected = match view {
        View::Disk(view) => has_refused(&view.objects),
        View::Provisioning(view) => has_refused(&view.objects.volume),
        View::Unresolved(view) => has_refused(&view.objects.volume),
        View::Node(view) => view.objects.disks.iter().any(|disk| has_refused(disk)),
        View::SnapshotContent(_) | View::DataSource(_) => false,
    };
    if !is_affected {
        return Cow::Borrowed(view);
    }
    let split = |objects: &mut VolumeObjects| {
        (objects.refused_inline, objects.volume_attachments) =
            objects.volume_attachments.iter().cloned().partition(|va| is_refused(va, objects, config));
    };
    let mut rest = view.clone();
    match &mut rest {
        View::Disk(view) => split(&mut view.objects),
        View::Provisioning(view) => split(&mut view.objects.volume),
        View::Unresolved(view) => split(&mut view.objects.volume),
        View::Node(view) => view.objects.disks.iter_mut().for_each(|disk| split(disk)),
        View::SnapshotContent(_) | View::DataSource(_) => {}
    }
    Cow::Owned(rest)
}

/// Tells each refused VolumeAttachment why.
pub(super) fn refuse(objects: &VolumeObjects, attacher: &Attacher, out: &mut PlanBuilder<'_>) {
    for attachment in objects.refused_inline.iter().filter(|attachment| !attachment.meta.deleting) {
        attacher.refuse(out, attachment, VolumeError::new(Code::PermissionDenied, REFUSAL));
    }
}
