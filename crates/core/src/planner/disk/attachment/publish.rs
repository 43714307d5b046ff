//! A record's steps where no VM can be read. Publish and unpublish calls can be repeated, and their replies are the proof.
//!
//! A record's VM is then the id under which its node's plugin registered. Nothing is read before a call: it is for
//! the back end to refuse a volume that is held elsewhere.
//!
//! A publish call that got no answer may take effect after the volume has been unpublished. Where the driver can say which
//! nodes have a volume, the audit finds such an attachment. Elsewhere the record stays for the cloud timeout, and the volume
//! is then unpublished once more.

use std::time::Duration;

use diskmoor_api::{Retry, State, VmRef, keys};
use diskmoor_types::{AttachModel, CloudError, Code, Disk, ErrorKind, Priority, SecretRef, VmId, VolumeCapability};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;

use super::{draft::AttachmentDraft, result};
use crate::{
    names,
    objects::{AzAttachment, PublishMode, VolumeSource},
    ops::{AttachmentAction, AttachmentOp, PublishParams},
    planner::{
        builder::Flow,
        disk::{disk_plan::DiskPlan, grants, rules::DiskFacts},
        now::Now,
        retry,
    },
    reason::Blocked,
};

/// Starts the attach of a Primary that has the operation slot. The same call adopts an attachment that is already there.
pub(super) fn start(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, draft: &mut AttachmentDraft<'_>) -> Flow {
    let record = draft.record;
    if let Some(old) = disk.former_vm(record) {
        return Err(Blocked::vm_replaced(&record.node, &old).into());
    }
    let vm = node_id(disk, record).ok_or_else(|| Blocked::unregistered(&record.node, &disk.config.driver))?;
    out.take_slot(&record.node);
    grants::take_right_to_write(disk, out, record)?;

    draft.enter(State::Attaching)?;
    let publish_params = params(disk, record);
    if let Some(SecretRef { namespace, name }) = &publish_params.secret {
        draft.status.annotation.insert(names::PUBLISH_SECRET_NOTE.into(), format!("{namespace}/{name}"));
    }
    draft.status.detail = None;
    draft.op = Some(AttachmentOp {
        attempt: disk.now.0,
        disk: disk.id.clone(),
        node: record.node.clone(),
        vm: VmId::exact(&vm.id),
        unique_id: None,
        // No pod waits for an adoption, and there may be thousands.
        priority: if disk.is_writing(record) { Priority::Background } else { draft.priority() },
        action: AttachmentAction::Attach {
            disk: Disk::new(disk.id.clone(), Vec::new()),
            context: record.context.clone(),
            unused: false,
        },
        publish_params,
        node_may_write: false,
    });
    draft.status.vm = Some(vm);
    Ok(())
}

/// The node's CSI id. The id that an earlier call was made with comes first, be it ours or that of the attacher before us.
pub(super) fn node_id(disk: &DiskFacts<'_>, record: &AzAttachment) -> Option<VmRef> {
    let noted = |used: bool| {
        let mut attachments = disk.volume_attachments_on(&record.node);
        attachments.find_map(|va| va.node_id.clone().filter(|_| used == (va.attached || va.meta.deleting)))
    };
    let registered = || disk.nodes.get(&record.node)?.csi_id.clone();
    let found = || noted(true).or_else(registered).or_else(|| noted(false));
    record.status.vm.clone().or_else(|| Some(VmRef { id: found()?, unique_id: None }))
}

/// The parameters of the record's calls. They come from the volume that the node's VolumeAttachment names, else from any
/// other, else from the AzVolume and the record.
pub(super) fn params(disk: &DiskFacts<'_>, record: &AzAttachment) -> PublishParams {
    let own = disk.volume_attachments_on(&record.node).find_map(|attachment| disk.source_of(attachment));
    if let Some(VolumeSource { capability, secrets, .. }) = own.or_else(|| disk.sources().next()) {
        return PublishParams { capability: capability.clone(), secret: secrets.publish.as_deref().cloned() };
    }
    let mode = disk.volumes.iter().find_map(|volume| volume.modes.first().copied()).unwrap_or(PublishMode::UNDESCRIBED);
    let noted = record.status.annotation.get(names::PUBLISH_SECRET_NOTE).and_then(|note| note.split_once('/'));
    PublishParams {
        capability: VolumeCapability { access_mode: mode.access, block: mode.block, ..VolumeCapability::default() },
        secret: noted.and_then(|(namespace, name)| SecretRef::new(Some(namespace), Some(name))),
    }
}

/// Stores an unpublish that has failed with NotFound. That is how a back end says that it cannot tell whether the volume is
/// detached. An operator may know.
pub(super) fn store_not_found(
    disk: &DiskFacts<'_>,
    out: &mut DiskPlan<'_>,
    draft: &mut AttachmentDraft<'_>,
    error: &CloudError,
) -> Flow {
    if draft.record.force_detach {
        return result::confirm_detach(draft);
    }
    let message = format!(
        "{error}; if you know that it is detached, set the annotation {}=true on AzVolumeAttachment {}",
        keys::FORCE_DETACH,
        draft.record.meta.name
    );
    result::fail_detach(disk, out, draft, &CloudError { message, ..error.clone() })
}

/// Until when a publish call that got no answer may take effect.
fn publish_lands_until(draft: &AttachmentDraft<'_>) -> Option<Timestamp> {
    draft.status.annotation.get(names::LATE_PUBLISH_NOTE)?.parse().ok()
}

pub(super) fn note_unanswered_publish(disk: &DiskFacts<'_>, draft: &mut AttachmentDraft<'_>) {
    let capabilities = &disk.config.capabilities;
    if capabilities.attach_model == AttachModel::PublishOnly && capabilities.attach {
        let until = disk.now.stamp_after(disk.config.cloud_timeout);
        draft.status.annotation.insert(names::LATE_PUBLISH_NOTE.into(), until.0.to_string());
    }
}

/// Notes that an unpublish is being sent. One that is sent after the noted time comes after every publish.
pub(super) fn note_unpublish(draft: &mut AttachmentDraft<'_>, now: Now) {
    if publish_lands_until(draft).is_none_or(|until| !now.is_before(until)) {
        draft.status.annotation.remove(names::LATE_PUBLISH_NOTE);
    }
}

/// Passes if the unpublish that has just succeeded came after every publish. Otherwise it is to be repeated.
pub(super) fn check_no_late_publish(
    disk: &DiskFacts<'_>,
    out: &mut DiskPlan<'_>,
    draft: &mut AttachmentDraft<'_>,
) -> Flow {
    let Some(until) = publish_lands_until(draft).filter(|_| !draft.record.force_detach) else { return Ok(()) };
    let message =
        "an earlier ControllerPublishVolume call got no answer and may still take effect; no action is needed";
    draft.enter(State::DetachmentFailed)?;
    draft.status.error = Some(retry::stored_error(&CloudError::new(ErrorKind::Retryable, Code::Aborted, message)));
    let not_before = MicroTime(until.max(disk.now.stamp_after(Duration::from_secs(1)).0));
    let since = Some(retry::first_failure(draft.status.retry.as_ref(), disk.now));
    draft.status.retry = Some(Retry { failures: 1, since, not_before, strikes: 0 });
    draft.await_retry(out, disk.now)
}
