//! VolumeAttachments that Kubernetes has lost track of.
//!
//! Once a minute its attach-detach controller forgets each VolumeAttachment that was attached and no longer is. If no pod on
//! that node needs the volume, it then never deletes that object, which would ask for the disk for ever. So we mark each one
//! that we report as detached, and delete a marked one when Kubernetes would have.

use super::{
    disk_plan::DiskPlan,
    rules::{DiskFacts, MAX_WAIT_FOR_UNMOUNT},
};
use crate::{
    names,
    objects::{Kind, VolumeAttachment},
    plan::{Edit, MetadataPatch},
    planner::builder::{Flow, Scope},
};

/// Passes once the VolumeAttachment can be reported as detached. It needs no mark if it is another attacher's, or if its
/// volume has no claim through which to find its pods.
pub(super) fn mark(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, attachment: &VolumeAttachment) -> Flow {
    if !attachment.attached || attachment.was_reported_detached || !is_ours_to_delete(disk, attachment) {
        return Ok(());
    }
    let mark = MetadataPatch::annotating([(names::REPORTED_DETACHED.into(), "true".into())].into());
    out.ensure(Kind::VolumeAttachment, &attachment.meta, mark)
}

/// Deletes each marked VolumeAttachment whose node has no pod for the disk, once that node has unmounted it or is given up.
pub(super) fn delete_unused(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>) {
    for attachment in disk.volume_attachments.iter().filter(|va| !va.meta.deleting && is_ours_to_delete(disk, va)) {
        let (meta, node) = (&attachment.meta, &attachment.node);
        // A node that is down cannot take the disk out of its `volumesInUse`, and a missing Node says nothing.
        let may_have_mount = disk.nodes.get(node).is_none_or(|node| node.in_use);
        if !disk.may_be_orphaned(attachment) || (may_have_mount && !disk.is_down(node)) {
            if attachment.pods_gone_at.is_some() {
                out.patch(Kind::VolumeAttachment, meta, MetadataPatch::dropping_annotation(names::PODS_GONE_NOTE));
            }
        } else if (!may_have_mount || has_given_up_mount(disk, out, attachment))
            && out.require_fresh(Scope::Node(node)).is_ok()
        {
            out.edit(meta, Edit::Delete(Kind::VolumeAttachment));
        }
    }
}

/// Whether a node that is down is losing the disk anyway, has been declared shut down, or has had as long as Kubernetes gives it.
fn has_given_up_mount(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, attachment: &VolumeAttachment) -> bool {
    let node = &attachment.node;
    let is_out_of_service = disk.node_infos.get(node).is_some_and(|info| info.scheduling.is_out_of_service());
    if is_out_of_service || disk.record_on(node).is_some_and(|record| record.detach_has_begun()) {
        return true;
    }
    let Some(since) = attachment.pods_gone_at else {
        let note = MetadataPatch::annotating([(names::PODS_GONE_NOTE.into(), disk.now.0.to_string())].into());
        out.patch(Kind::VolumeAttachment, &attachment.meta, note);
        return false;
    };
    let left = MAX_WAIT_FOR_UNMOUNT.saturating_sub(disk.now.since(since));
    if !left.is_zero() {
        out.requeue_after(left);
    }
    left.is_zero()
}

fn is_ours_to_delete(disk: &DiskFacts<'_>, attachment: &VolumeAttachment) -> bool {
    disk.attacher.is_ours && disk.pv_of(attachment).is_some_and(|pv| pv.claim.is_some())
}
