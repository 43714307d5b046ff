//! After the fence: lets the pods go elsewhere, and frees their disks from what the silent node still lists.

use std::time::Duration;

use diskmoor_api::keys;

use super::context::{AffectedDisk, FailoverContext, FailoverPlan};
use crate::{
    objects::{Kind, Pod},
    plan::{Edit, Event},
    planner::builder::Scope,
};

/// Kubernetes deletes a released disk's VolumeAttachment at once. After this long it has lost track of it.
pub(super) const ORPHANED_AFTER: Duration = Duration::from_secs(60);

pub(super) fn release(failover: &FailoverContext<'_>, out: &mut FailoverPlan<'_>) {
    for pod in failover.objects.pods.iter().filter(|pod| failover.is_failing_over(pod) && is_cut_off(failover, pod)) {
        if let Ok(fresh) = out.require_fresh(Scope::Node(failover.name)) {
            let message = format!(
                "Its disks are fenced from node {}, so it is deleted without waiting for the kubelet.",
                failover.name
            );
            out.force_delete_pod(&pod.meta, Event::warning("FailedOver", message), fresh);
        }
    }
    let mut free = Vec::from_iter(failover.disks.iter().filter(|disk| disk.is_confirmed()));
    explain_late_pods(failover, out, &free);
    // A kubelet that is back keeps its own list, and takes the entry out once it has unmounted.
    if !failover.alive {
        free.retain(|disk| failover.pods_using(&[disk]).is_empty());
        free_disks(failover, out, &free);
    }
}

/// Whether the pod can write to none of its single-writer disks.
fn is_cut_off(failover: &FailoverContext<'_>, pod: &Pod) -> bool {
    let mut disks = failover.disks.iter().filter(|disk| disk.is_used_by(pod));
    disks.all(|disk| disk.is_confirmed() || (disk.record.is_none() && !disk.required))
}

/// A pod that came to the node after its disk was fenced keeps the fenced record until the
/// node is back and clean. Deleting the pod would only bring its successor here too.
fn explain_late_pods<'a>(failover: &FailoverContext<'a>, out: &mut FailoverPlan<'_>, fenced: &[&AffectedDisk<'a>]) {
    let objects = failover.objects;
    let is_down = objects.node.is_some() && objects.liveness.silence >= Some(failover.config.failover.fence_after);
    let mut kept = fenced.to_vec();
    kept.retain(|disk| is_down && disk.objects.is_requested_on(failover.name));
    for pod in failover.pods_using(&kept).into_iter().filter(|pod| !failover.is_failing_over(pod)) {
        let message = format!(
            "The pod was put on node {} after its disk had been fenced there. Keep it off that node, which has the \
             taint {}, and force-delete it.",
            failover.name,
            keys::FENCED_TAINT
        );
        out.emit(Kind::Pod, &pod.meta, Event::warning("FailoverBlocked", message));
    }
}

/// Takes the disks out of the Node's `volumesInUse`, and then deletes the VolumeAttachments that Kubernetes has left.
fn free_disks(failover: &FailoverContext<'_>, out: &mut FailoverPlan<'_>, free: &[&AffectedDisk<'_>]) {
    if let Some(node) = &failover.objects.node {
        let mut left = node.in_use.clone();
        left.retain(|(_, id)| id.as_ref().is_none_or(|id| free.iter().all(|disk| disk.objects.id != *id)));
        if left.len() < node.in_use.len() {
            return out.edit(&node.meta, Edit::NodeVolumesInUse(left.into_iter().map(|(name, _)| name).collect()));
        }
    }
    for disk in free {
        let overdue = disk.fence().is_some_and(|fence| failover.now.since(fence.since.0) >= ORPHANED_AFTER);
        for attachment in disk.objects.volume_attachments_on(failover.name).filter(|va| !va.meta.deleting) {
            if (overdue || failover.objects.node.is_none()) && out.require_fresh(Scope::Node(failover.name)).is_ok() {
                out.edit(&attachment.meta, Edit::Delete(Kind::VolumeAttachment));
            }
        }
    }
}
