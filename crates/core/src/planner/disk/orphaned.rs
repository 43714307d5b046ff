//! VolumeAttachments that Kubernetes has lost track of.
//!
//! Once a minute its attach-detach controller forgets each VolumeAttachment that was attached and no longer is. If no pod on
//! that node needs the volume, it then never deletes that object, which would ask for the disk for ever. So we mark each one
//! that we report as detached, and delete a marked one when Kubernetes would have.

use super::{disk_plan::DiskPlan, rules::DiskFacts};
use crate::{
    names,
    objects::{AzAttachment, Kind, VolumeAttachment},
    plan::{Edit, MetadataPatch},
    planner::builder::{Flow, Scope},
};

/// Passes once the VolumeAttachment has the mark. It needs none if it is another attacher's, or if its volume has no claim
/// through which to find its pods.
pub(super) fn mark(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, attachment: &VolumeAttachment) -> Flow {
    if attachment.was_reported_detached || !disk.attacher.is_ours || !has_claim(disk, attachment) {
        return Ok(());
    }
    let mut patch = MetadataPatch::default();
    patch.annotations.insert(names::REPORTED_DETACHED.into(), "true".into());
    out.ensure(Kind::VolumeAttachment, &attachment.meta, patch)
}

pub(super) fn delete_unused(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>) {
    let marked = disk.volume_attachments.iter().filter(|va| va.was_reported_detached && !va.meta.deleting);
    for attachment in marked.filter(|va| is_unused(disk, va)) {
        if out.require_fresh(Scope::Node(&attachment.node)).is_ok() {
            out.edit(&attachment.meta, Edit::Delete(Kind::VolumeAttachment));
        }
    }
}

fn is_unused(disk: &DiskFacts<'_>, attachment: &VolumeAttachment) -> bool {
    let node = &attachment.node;
    // A node that is down cannot take the disk out of its `volumesInUse`.
    let has_lost_disk = || {
        !disk.record_on(node).is_some_and(AzAttachment::keeps_disk)
            || disk.node_infos.get(node).is_some_and(|info| info.scheduling.is_out_of_service())
    };
    has_claim(disk, attachment)
        && disk.pods.iter().all(|pod| pod.node != *node)
        && (!disk.is_in_use(node) || (disk.is_down(node) && has_lost_disk()))
}

fn has_claim(disk: &DiskFacts<'_>, attachment: &VolumeAttachment) -> bool {
    disk.pv_of(attachment).is_some_and(|pv| pv.claim.is_some())
}
