//! VolumeAttachments: the external-attacher's contract, kept by asking for a Primary and reporting on it.

use std::time::Duration;

use diskmoor_api::{AttachmentDetail, Role, State, keys};
use diskmoor_types::{Attributes, Code};

use super::{
    disk_plan::DiskPlan,
    orphaned,
    rules::{DesiredState, DiskFacts},
};
use crate::{
    names,
    objects::{AzAttachment, Kind, VolumeAttachment, VolumeSource},
    plan::{Edit, Event, MetadataPatch, Write},
    planner::{
        builder::{Flow, Scope, Stop},
        new_objects,
        volume_attachment_status::{VolumeError, unknown_pv},
    },
    reason::{Blocked, Reason},
};

/// How often to look for a pod that waits behind a deleted VolumeAttachment.
const POD_CHECK: Duration = Duration::from_secs(20);
/// For this long after a record became Primary, our copy of it is taken to be current.
const JUST_READY: Duration = Duration::from_secs(3);

pub(super) fn plan_all(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>) {
    for attachment in disk.attacher.to_serve(out, disk) {
        if attachment.meta.deleting {
            serve_deleted(disk, out, attachment);
        } else if let Err(Stop::Blocked(blocked)) = serve(disk, out, attachment) {
            let code = blocked.reason.code().unwrap_or(Code::FailedPrecondition);
            disk.attacher.refuse(out, attachment, VolumeError::new(code, blocked.message));
        }
    }
}

fn serve(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, attachment: &VolumeAttachment) -> Flow {
    let node = &attachment.node;
    let record = disk.record_on(node);
    take_on(disk, out, attachment, record.is_some())?;
    let Some(record) = record else {
        out.create_volume(disk);
        return create_record(disk, out, attachment);
    };
    match writable(disk, out, record).filter(|_| knows_of(record, attachment)) {
        Some(detail) => {
            let current = attachment.attached && attachment.attach_error.is_none();
            // The cloud's own driver may have left other keys beside the LUN, and its volumes need no write.
            let same = match disk.attaches_by_publish() {
                true => attachment.metadata == detail.publish_context,
                false => attachment.metadata.get(keys::LUN) == detail.publish_context.get(keys::LUN),
            };
            let ready = record.status.condition(keys::READY_CONDITION);
            let has_just_become_ready =
                ready.is_some_and(|ready| disk.now.since(ready.last_transition_time.0) < JUST_READY);
            if !attachment.attached && disk.attacher.is_ours && !has_just_become_ready {
                // Another leader may have taken the disk away and said so, while our watch of records stalled.
                out.require_fresh(Scope::Node(node))?;
            }
            if !current || !same {
                disk.attacher.mark_attached(out, attachment, &detail.publish_context);
            }
        }
        // What the driver before us reported stands until the cloud says otherwise.
        None if attachment.attached && !is_refuted(disk, record) => {}
        None => {
            orphaned::mark(disk, out, attachment)?;
            disk.attacher.set_status(out, attachment, false, error_of(record), None);
        }
    }
    Ok(())
}

/// The record's attachment, if its node may be told to use it.
pub(super) fn writable<'r>(
    disk: &DiskFacts<'_>,
    out: &DiskPlan<'_>,
    record: &'r AzAttachment,
) -> Option<&'r AttachmentDetail> {
    let mut next_statuses = out.writes().iter().filter_map(|write| write.status_of(&record.meta.uid));
    let usable = record.status.usable_as() == Some(Role::Primary)
        && next_statuses.all(|next| next.usable_as() == Some(Role::Primary))
        && record.status.vm.is_some()
        && disk.former_vm(record).is_none()
        && !disk.suspects_drift_on(&record.node)
        && disk.desired_state(record) != DesiredState::Detached
        && disk.grant_of(record).is_some();
    record.status.detail.as_ref().filter(|_| usable)
}

/// Checks a VolumeAttachment, and passes once it and its PersistentVolume bear the finalizer.
fn take_on(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, attachment: &VolumeAttachment, has_record: bool) -> Flow {
    let (node, finalizer, driver) = (&attachment.node, &disk.attacher.finalizer, &disk.config.driver);
    let taken_on = attachment.meta.has_finalizer(finalizer);
    // Another attacher's finalizer shows that it has made these checks. It may be calling another driver, so
    // without a call we only adopt what it has attached.
    if !disk.attacher.is_ours {
        return if taken_on && (has_record || attachment.attached) { Ok(()) } else { Err(Stop::AfterOtherRule) };
    }
    let pv = disk.pv_of(attachment);
    let node_id = attachment.node_id.as_deref().or(disk.nodes.get(node).and_then(|node| node.csi_id.as_deref()));
    let pv_name = attachment.pv.as_deref().unwrap_or("(inline)");
    let unusable = |source: &VolumeSource| {
        Blocked::unusable_pv(pv_name, source.validation_error.as_deref(), pv.is_some_and(|pv| pv.meta.deleting))
    };
    let obstacle = match disk.source_of(attachment).map(unusable) {
        _ if attachment.attached || (has_record && taken_on) => None,
        None => Some(Blocked::new(Reason::VolumeUnavailable, unknown_pv(pv_name, driver))),
        Some(Some(blocked)) => Some(blocked),
        _ if !disk.nodes.contains_key(node) => Some(Blocked::no_node(node)),
        _ if node_id.is_none() => Some(Blocked::unregistered(node, driver)),
        _ => None,
    };
    if let Some(blocked) = obstacle {
        out.require_fresh(Scope::Node(node))?;
        return Err(blocked.into());
    }

    // The PersistentVolume goes first, so that no VolumeAttachment of ours can outlive it.
    if let Some(pv) = pv.filter(|pv| !pv.meta.deleting) {
        out.ensure(Kind::Pv, &pv.meta, MetadataPatch::adding_finalizer(&pv.meta, finalizer))?;
    }
    let mut patch = MetadataPatch::adding_finalizer(&attachment.meta, finalizer);
    // A cloud can look a VM up by its node's name. A publish call needs the real id.
    let node_id = node_id.or((!disk.attaches_by_publish()).then_some(node));
    if let Some(node_id) = node_id.filter(|_| attachment.node_id.is_none()) {
        patch.annotations.insert(names::NODE_ID_ANNOTATION.into(), node_id.into());
    }
    if attachment.handle.is_none() {
        patch.annotations.insert(keys::VOLUME_ID.into(), handle_of(disk, attachment));
    }
    out.ensure(Kind::VolumeAttachment, &attachment.meta, patch)
}

fn handle_of(disk: &DiskFacts<'_>, attachment: &VolumeAttachment) -> String {
    disk.source_of(attachment).map_or(disk.spelled_handle(), |source| &source.handle).into()
}

fn create_record(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, attachment: &VolumeAttachment) -> Flow {
    let context = disk.source_of(attachment).map_or_else(Attributes::new, |source| source.attributes.clone());
    let handle = handle_of(disk, attachment);
    out.create(new_objects::record_for_volume_attachment(
        &disk.config.driver,
        &disk.id,
        &handle,
        &attachment.node,
        context,
    ));
    out.check_no_create_refused()
}

/// Whether the record or the cloud shows that the node does not have the disk.
fn is_refuted(disk: &DiskFacts<'_>, record: &AzAttachment) -> bool {
    let absent = disk.pending.observation.as_ref().is_some_and(|observation| {
        let (Ok(found), Some(Ok(vm))) = (&observation.disk, observation.vms.get(&record.node)) else { return false };
        found.iter().flat_map(|found| &found.attached_to).all(|holder| vm.id.as_ref().is_some_and(|id| id != holder))
    });
    record.detach_has_begun()
        || record.is_cut_off()
        || disk.former_vm(record).is_some()
        || (record.state() != Some(State::Attached) && absent)
}

/// Releases a deleted VolumeAttachment once its node can no longer write, and says meanwhile what is in the way.
fn serve_deleted(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, attachment: &VolumeAttachment) {
    let (node, attacher) = (&attachment.node, &disk.attacher);
    if !attachment.meta.has_finalizer(&attacher.finalizer) {
        // Someone else's finalizer keeps it.
        return attacher.set_status(out, attachment, false, None, None);
    }
    let is_taken_over = disk.record_on(node).is_some_and(AzAttachment::is_used_directly);
    if disk.served_attachment_on(node).is_some() || (is_taken_over && disk.requesting_pod_on(node).is_some()) {
        // Another VolumeAttachment or a pod shares the record, and the last one releases it.
        return attacher.release(out, attachment);
    }
    let Some(record) = disk.record_on(node) else {
        if attacher.is_ours
            && let Err(Stop::Blocked(blocked)) = create_record(disk, out, attachment)
        {
            attacher.refuse(out, attachment, VolumeError::new(Code::FailedPrecondition, blocked.message));
        }
        return;
    };
    let is_replica = record.role == Role::Replica && record.status.usable_as() == Some(Role::Replica);
    let has_let_go = record.is_cut_off() || (disk.has_roles() && is_replica && !disk.may_still_write(record));
    let is_free = has_let_go && !disk.has_grant_on(node);
    if is_free || disk.has_nothing_to_detach(record) {
        if (is_free && knows_of(record, attachment)) || out.require_fresh(Scope::Node(node)).is_ok() {
            attacher.release(out, attachment);
        }
        return;
    }
    // A detachError ends Kubernetes' wait for the detach, and a waiting pod's attach then watches this VolumeAttachment.
    // If that goes before its first poll, the attach takes its whole 2 minutes to fail. So the search for a pod comes first.
    let Ok(is_awaited) = is_awaited_again(disk, out, record) else { return };
    if is_awaited && attacher.is_ours {
        let patch = MetadataPatch::removing_finalizer(&attachment.meta, &attacher.finalizer);
        let event = Event::normal(
            "KeptAttached",
            "A new pod on the same node needs the disk, so it stays attached for that pod.",
        );
        out.write(Write::edit(&attachment.meta, Edit::Metadata(Kind::VolumeAttachment, patch)).with_event(event));
    } else if let Some(error) = error_of(record).filter(|_| !is_no_longer_claimed(disk, record)) {
        attacher.refuse(out, attachment, error);
    }
}

/// Whether the record's status still shows a wait for its node, although that has let go of the disk.
fn is_no_longer_claimed(disk: &DiskFacts<'_>, record: &AzAttachment) -> bool {
    record.blocked_reason() == Some(Reason::Claimed) && !disk.is_required_on(&record.node)
}

/// Whether a new pod on the record's node waits behind a deleted VolumeAttachment.
///
/// A kubelet lists a volume as in use before it is attached. So the detach waits for that pod, and the pod for a new
/// VolumeAttachment, which Kubernetes makes only once the old one is gone. Letting the old one go is safe: the record stays,
/// with its right to write.
pub(super) fn is_awaited_again(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, record: &AzAttachment) -> Flow<bool> {
    let noted = record.status.annotation.contains_key(keys::VOLUME_ATTACHMENT);
    if !noted || !matches!(disk.desired_state(record), DesiredState::Blocked(..)) {
        return Ok(false);
    }
    out.requeue_after(POD_CHECK);
    out.require_fresh(Scope::Node(&record.node))?;
    Ok(disk.round.fresh.awaited_on.contains(&record.node))
}

/// Whether the record has been written since the VolumeAttachment appeared. That compare-and-swap is what shows
/// that our copy of the record is not from before it.
fn knows_of(record: &AzAttachment, attachment: &VolumeAttachment) -> bool {
    let uids = record.status.annotation.get(names::USERS_NOTE);
    uids.is_some_and(|uids| uids.split(',').any(|uid| uid == attachment.meta.uid))
}

/// What the record has to say to its VolumeAttachments and its pods.
pub(super) fn error_of(record: &AzAttachment) -> Option<VolumeError> {
    VolumeError::of_blocked(record).or_else(|| VolumeError::of_failure(record))
}
