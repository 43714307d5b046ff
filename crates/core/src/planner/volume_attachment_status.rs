//! The writes that belong to the attacher: a VolumeAttachment's status, and the attacher's finalizer.
//!
//! Beside a stock external-attacher those writes are that attacher's, and none of them is made here.

use std::sync::Arc;

use diskmoor_api::keys;
use diskmoor_types::{Attributes, Code};
use k8s_openapi::api::storage::v1::{self as storage, VolumeAttachmentStatus};

use super::{builder::PlanBuilder, now::Now};
use crate::{
    config::Config,
    names,
    objects::{AzAttachment, Kind, VolumeAttachment},
    plan::Edit,
    reason::Reason,
    view::VolumeObjects,
};

/// The API server refuses a longer error message on a VolumeAttachment.
const MESSAGE_LIMIT: usize = 1024;

/// An error to show on a VolumeAttachment, or to give to a CSI caller.
#[derive(Clone)]
pub(super) struct VolumeError {
    pub(super) code: Code,
    pub(super) message: String,
}

impl VolumeError {
    pub(super) fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }

    /// The record's wait, if that will not end by itself.
    pub(super) fn of_blocked(record: &AzAttachment) -> Option<Self> {
        let blocked = record.status.condition(keys::BLOCKED_CONDITION)?;
        Some(Self::new(Reason::named(&blocked.reason)?.code()?, &blocked.message))
    }

    /// The record's last failure.
    pub(super) fn of_failure(record: &AzAttachment) -> Option<Self> {
        let error = record.status.error.as_ref()?;
        Some(Self::new(Code::named(&error.code).unwrap_or(Code::Internal), &error.message))
    }
}

/// This controller in its role as the attacher.
pub(super) struct Attacher {
    /// The finalizer on VolumeAttachments and PersistentVolumes, whichever attacher adds it.
    pub(super) finalizer: String,
    /// This controller does the attacher's work.
    pub(super) is_ours: bool,
    has_attach_step: bool,
    now: Now,
}

impl Attacher {
    pub(super) fn new(config: &Config, now: Now) -> Self {
        let finalizer = names::attacher_finalizer(&config.driver);
        Self { finalizer, is_ours: config.sidecars.attacher, has_attach_step: config.capabilities.attach, now }
    }

    /// The VolumeAttachments that need more than a mark. Where the back end has no attach step there are none: each is
    /// marked as attached here, or released.
    pub(super) fn to_serve<'a>(
        &self,
        out: &mut PlanBuilder<'_>,
        objects: &'a VolumeObjects,
    ) -> &'a [Arc<VolumeAttachment>] {
        if self.has_attach_step {
            return &objects.volume_attachments;
        }
        for attachment in &objects.volume_attachments {
            match attachment.meta.deleting {
                true => self.release(out, attachment),
                false => self.set_status(out, attachment, true, None, None),
            }
        }
        &[]
    }

    /// Lets a deleted VolumeAttachment go.
    pub(super) fn release(&self, out: &mut PlanBuilder<'_>, attachment: &VolumeAttachment) {
        if self.is_ours {
            out.remove_finalizer(Kind::VolumeAttachment, &attachment.meta, &self.finalizer);
        }
    }

    /// Lets each deleted PersistentVolume go once no VolumeAttachment names it.
    pub(super) fn release_pvs(&self, out: &mut PlanBuilder<'_>, objects: &VolumeObjects) {
        for pv in objects.pvs.iter().filter(|pv| pv.meta.deleting && self.is_ours) {
            if objects.volume_attachments.iter().all(|attachment| attachment.pv.as_deref() != Some(&pv.meta.name)) {
                out.remove_finalizer(Kind::Pv, &pv.meta, &self.finalizer);
            }
        }
    }

    /// Tells the node that it may use the disk.
    ///
    /// Another attacher's VolumeAttachment is written too, but only when its disk has moved to another slot: that attacher
    /// would not ask again, and the node might use the old slot.
    pub(super) fn mark_attached(
        &self,
        out: &mut PlanBuilder<'_>,
        attachment: &VolumeAttachment,
        publish_context: &Attributes,
    ) {
        if self.is_ours || (attachment.attached && attachment.metadata != *publish_context) {
            let attachment_metadata = Some(publish_context.clone());
            let status = VolumeAttachmentStatus { attached: true, attachment_metadata, ..Default::default() };
            out.edit(&attachment.meta, Edit::VolumeAttachmentStatus(status.into()));
        }
    }

    /// Shows why the request cannot be met, and changes nothing else.
    pub(super) fn refuse(&self, out: &mut PlanBuilder<'_>, attachment: &VolumeAttachment, error: VolumeError) {
        if attachment.meta.deleting {
            self.set_status(out, attachment, attachment.attached, None, Some(error));
        } else if !attachment.attached {
            self.set_status(out, attachment, false, Some(error), None);
        }
    }

    /// Writes the status, if it differs from the one that is there.
    pub(super) fn set_status(
        &self,
        out: &mut PlanBuilder<'_>,
        attachment: &VolumeAttachment,
        attached: bool,
        attach_error: Option<VolumeError>,
        detach_error: Option<VolumeError>,
    ) {
        let stored = |VolumeError { code, mut message }| {
            message.truncate(message.floor_char_boundary(MESSAGE_LIMIT));
            storage::VolumeError { message: Some(message), time: Some(self.now.stamp()), error_code: Some(code as i32) }
        };
        let (attach_error, detach_error) = (attach_error.map(stored), detach_error.map(stored));
        let text = |error: &Option<storage::VolumeError>| error.as_ref().and_then(|error| error.message.clone());
        let is_unchanged = (attached, &text(&attach_error), &text(&detach_error))
            == (attachment.attached, &attachment.attach_error, &attachment.detach_error);
        if is_unchanged || !self.is_ours {
            return;
        }
        let attachment_metadata = Some(attachment.metadata.clone()).filter(|metadata| attached && !metadata.is_empty());
        let status = VolumeAttachmentStatus { attached, attachment_metadata, attach_error, detach_error };
        out.edit(&attachment.meta, Edit::VolumeAttachmentStatus(status.into()));
    }
}

pub(super) fn unknown_pv(name: &str, driver: &str) -> String {
    format!(
        "PersistentVolume {name} does not exist or is not a volume of driver {driver}. Create it, or correct the reference."
    )
}
