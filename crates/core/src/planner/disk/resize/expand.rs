//! A claim that asks for more than it has: the disk grows, then the PersistentVolume, and then the node takes over.

use diskmoor_types::{Expansion, Resize, Resized, quantity};

use super::draft::PvcDraft;
use crate::{
    names,
    objects::{Kind, resize_status},
    ops::{self, VolumeChange},
    plan::{Edit, Event, MetadataPatch},
    planner::disk::{change, disk_plan::DiskPlan, rules::DiskFacts},
};

const RESIZING: &str = "Resizing";
const ERROR: &str = "ControllerResizeError";
const NODE_PENDING: &str = "FileSystemResizePending";
const NODE_ERROR: &str = "NodeResizeError";
const CONDITIONS: [&str; 4] = [RESIZING, ERROR, NODE_PENDING, NODE_ERROR];

pub(super) fn plan(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, draft: &mut PvcDraft<'_>) {
    let Some(target) = resize_target(disk, out, draft) else { return };
    let growing = format!("PersistentVolume {} is growing to {}.", draft.pv.meta.name, quantity::text(target));
    let ours =
        matches!(draft.status.resize_status.as_deref(), Some(resize_status::IN_PROGRESS | resize_status::INFEASIBLE));
    if stores_resize_status(draft) && (!ours || draft.status.allocated_bytes != Some(target)) {
        (draft.status.allocated_bytes, draft.status.resize_status) =
            (Some(target), Some(resize_status::IN_PROGRESS.into()));
        draft.status.clear(&CONDITIONS);
        draft.set_condition(RESIZING, &growing);
        draft.event = Some(Event::normal("Resizing", growing));
        return;
    }
    if disk.config.capabilities.expansion == Expansion::OnNode {
        return finish(disk, out, draft, Resized { bytes: target, node_expansion: true });
    }
    let wanted = resize(draft, target);
    if let Some(Ok(Some(resized))) = wanted.outcome(&disk.volumes) {
        finish(disk, out, draft, resized);
    } else if let Some(attempt) = wanted.attempt(&disk.volumes).filter(|attempt| attempt.error.is_some()) {
        let resize_status =
            if ops::is_infeasible(attempt) { resize_status::INFEASIBLE } else { resize_status::IN_PROGRESS };
        draft.status.resize_status = stores_resize_status(draft).then(|| resize_status.into());
        let message = change::blocked_by_failure(disk, &wanted, attempt).message;
        if draft.set_condition(ERROR, &message) {
            draft.event = Some(Event::warning("VolumeResizeFailed", message));
        }
    } else {
        let message = disk.blocked_by_snapshot().map_or(growing, |blocked| blocked.message);
        if draft.set_condition(RESIZING, &message) {
            draft.event = Some(Event::normal("Resizing", message));
        }
    }
    out.changes.push(wanted);
}

/// The size to work towards. `None` if there is nothing to do, or if it is the node's turn.
fn resize_target(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, draft: &mut PvcDraft<'_>) -> Option<i64> {
    let (asked, pv, status) = (draft.claim.required_bytes, draft.pv, &draft.claim.status);
    let allocated = status.allocated_bytes.unwrap_or(asked);
    if asked <= status.bytes {
        if pv.awaits_node_expansion && status.bytes >= pv.bytes.min(allocated) {
            out.patch(Kind::Pv, &pv.meta, MetadataPatch::dropping_annotation(names::PRE_RESIZE_CAPACITY));
        }
        return None;
    }
    match status.resize_status.as_deref() {
        Some(resize_status::IN_PROGRESS | resize_status::INFEASIBLE) => {
            let attempt = resize(draft, allocated).attempt(&disk.volumes);
            let infeasible = status.resize_status.as_deref() == Some(resize_status::INFEASIBLE);
            Some(if attempt.map_or(infeasible, ops::may_be_replaced) { asked } else { allocated })
        }
        Some(resize_status::NODE_INFEASIBLE)
            if disk.config.capabilities.expansion == Expansion::OnNode && asked != allocated =>
        {
            Some(asked)
        }
        Some(resize_status::NODE_INFEASIBLE) => {
            // The kubelet tries again only when it is told to.
            let since = status.condition(NODE_ERROR)?.last_transition_time.as_ref()?.0;
            let left = change::SLOW_RETRY.saturating_sub(disk.now.since(since));
            if !left.is_zero() {
                out.requeue_after(left);
            }
            left.is_zero().then_some(allocated)
        }
        // A kubelet before 1.32 finishes without clearing the stage.
        Some(_) if status.bytes >= allocated => Some(asked),
        Some(_) => (pv.bytes < allocated).then_some(allocated),
        // A resizer that wrote no stages has handed over.
        None if pv.bytes >= asked && status.condition(NODE_PENDING).is_some() => None,
        None => Some(asked),
    }
}

/// Carries a finished expansion of the disk over to the PersistentVolume and the claim, and passes it to the node if need be.
fn finish(
    disk: &DiskFacts<'_>,
    out: &mut DiskPlan<'_>,
    draft: &mut PvcDraft<'_>,
    Resized { bytes, node_expansion }: Resized,
) {
    let (claim, pv) = (draft.claim, draft.pv);
    // What a node has to grow to is not to be had if it is more than the claim now asks.
    let lowered =
        disk.config.capabilities.expansion == Expansion::OnNode && pv.bytes > bytes && pv.awaits_node_expansion;
    if pv.bytes < bytes || lowered {
        let before = (node_expansion && !pv.awaits_node_expansion).then_some(claim.status.bytes);
        return out.edit(&pv.meta, Edit::PvCapacity { bytes, before });
    }
    let mut patch = MetadataPatch::default();
    match (claim.skips_node_expansion, node_expansion) {
        (true, true) => patch.dropped_annotations.push(names::NO_NODE_EXPANSION),
        (false, false) => {
            patch.annotations.insert(names::NO_NODE_EXPANSION.into(), "true".into());
        }
        _ => {}
    }
    if out.ensure(Kind::Pvc, &claim.meta, patch).is_err() {
        return;
    }
    let next_status = stores_resize_status(draft).then(|| resize_status::NODE_PENDING.into());
    draft.status.clear(&CONDITIONS);
    let size = quantity::text(pv.bytes);
    if node_expansion {
        let message = format!("The disk has {size}. The node finishes the resize while a pod uses the claim.");
        draft.status.resize_status = next_status;
        draft.set_condition(NODE_PENDING, &message);
        draft.event = Some(Event::normal("FileSystemResizeRequired", message));
    } else {
        (draft.status.bytes, draft.status.resize_status) = (pv.bytes, None);
        draft.event = Some(Event::normal("VolumeResizeSuccessful", format!("The volume has {size}.")));
    }
}

/// Whether the API server stores a resize's status and target. One before 1.32 stores only its conditions.
fn stores_resize_status(draft: &PvcDraft<'_>) -> bool {
    let stored = &draft.claim.status;
    stored.resize_status.is_some() || stored.allocated_bytes.is_some() || stored.condition(RESIZING).is_none()
}

fn resize(draft: &PvcDraft<'_>, required_bytes: i64) -> VolumeChange {
    VolumeChange::Expand(Resize {
        required_bytes,
        limit_bytes: None,
        capability: Some(draft.pv.source.capability.clone()),
    })
}
