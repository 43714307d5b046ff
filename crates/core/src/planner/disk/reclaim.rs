//! Deletes a disk: that of a released PersistentVolume whose policy asks for it, or one that a CSI caller asks to delete.

use std::sync::Arc;

use super::{disk_plan::DiskPlan, rules::DiskFacts};
use crate::{
    names,
    objects::{Kind, Pv, ReclaimAction, VolumeState},
    ops::OpState,
    plan::{Edit, Event, MetadataPatch, Request},
    planner::{
        builder::{Flow, Scope, Stop},
        volume_draft::{Deletion, VolumeDraft},
    },
};

/// Keeps the provisioner's finalizer where it is needed. It keeps a PersistentVolume that is deleted before its claim, so
/// that its disk is not forgotten.
pub(super) fn protect_pvs(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>) {
    for Pv { meta, reclaim, .. } in disk.pvs.iter().map(Arc::as_ref).filter(|_| disk.config.sidecars.provisioner) {
        match (reclaim, meta.deleting) {
            (ReclaimAction::Keep, _) | (ReclaimAction::Unclaimed, true) => {
                out.remove_finalizer(Kind::Pv, meta, names::PROVISIONER_FINALIZER)
            }
            (ReclaimAction::DeleteOnRelease, false) => {
                out.patch(Kind::Pv, meta, MetadataPatch::adding_finalizer(meta, names::PROVISIONER_FINALIZER))
            }
            _ => {}
        }
    }
}

/// Takes the deletion of the disk, and then of its PersistentVolume, one step on, if anything asks for it.
pub(super) fn pursue(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, draft: &mut VolumeDraft<'_>) -> Flow {
    if disk.is_deletion_called() {
        return delete_for_caller(disk, out, draft);
    }
    if draft.is_op_running() && (disk.pv_pending_deletion().is_none() || disk.deletion_blocker().is_some()) {
        out.request(Request::CancelDiskOp);
    }
    let Some(pv) = disk.pv_pending_deletion() else {
        // The PersistentVolume that asked for the deletion lingers until Kubernetes has removed its own finalizer, and
        // an unanswered request can create it once more, for the claim that has gone. Only the claim's uid tells that copy
        // from a PersistentVolume for a new use of the disk, since we or another provisioner may have written either.
        let made_for = draft.volume.made_for.as_ref().and_then(|pv| pv.strip_prefix("pvc-"));
        let is_late = |pv: &Pv| pv.claim.as_ref().is_some_and(|claim| Some(claim.uid.as_str()) == made_for);
        let is_asked_for = disk.pvs.iter().any(|pv| !pv.meta.deleting && !is_late(pv));
        if draft.state() == VolumeState::Deleted && !draft.outlives_its_disk(out, disk, disk.round, is_asked_for)? {
            out.edit(&draft.volume.meta, Edit::Delete(Kind::AzVolume));
            return Err(Stop::AfterWrite);
        }
        call_off(draft);
        return Ok(());
    };
    if draft.state() == VolumeState::Deleted {
        if pv.meta.deleting {
            return out.ensure(
                Kind::Pv,
                &pv.meta,
                MetadataPatch::removing_finalizer(&pv.meta, names::PROVISIONER_FINALIZER),
            );
        }
        out.edit(&pv.meta, Edit::Delete(Kind::Pv));
        return Ok(());
    }
    let flow = match disk.deletion_blocker().filter(|_| draft.running.is_none()) {
        Some(blocked) => {
            call_off(draft);
            Err(blocked.into())
        }
        None => {
            let by_class =
                || disk.classes.get(pv.class.as_ref().filter(|_| !pv.names_deletion_secret)?)?.deletion_secret(pv);
            let secret = pv.source.secrets.delete.as_deref().cloned().or_else(by_class);
            draft.delete_disk(
                out,
                Deletion { handle: disk.spelled_handle(), pv: &pv.meta.name, only_its_own: false, secret },
            )
        }
    };
    if let Err(Stop::Blocked(blocked)) = &flow
        && blocked.reason.is_warning()
    {
        out.emit(Kind::Pv, &pv.meta, Event::warning("VolumeFailedDelete", &blocked.message));
    }
    flow
}

/// Makes one attempt to delete the disk. A CSI caller does its own retrying.
fn delete_for_caller(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, draft: &mut VolumeDraft<'_>) -> Flow {
    match (draft.state(), draft.running) {
        (_, Some(OpState::Running(_))) => {}
        (VolumeState::Deleting, Some(OpState::Done(result))) => {
            draft.settle(if result.is_ok() { VolumeState::Deleted } else { VolumeState::Created });
        }
        // That was an earlier call's work, and the name may be another disk's by now.
        (VolumeState::Deleted, _) => {
            out.edit(&draft.volume.meta, Edit::Delete(Kind::AzVolume));
            return Err(Stop::AfterWrite);
        }
        _ => {
            disk.deletion_blocker().map_or(Ok(()), Err)?;
            let fresh = out.require_fresh(Scope::AllRecords)?;
            let secret = disk.sources().find_map(|source| source.secrets.delete.as_deref()).cloned();
            draft.start_deletion(disk.spelled_handle(), None, secret, fresh);
        }
    }
    Ok(())
}

/// Opens the disk to attachments again, once no deletion is running.
fn call_off(draft: &mut VolumeDraft<'_>) {
    if !draft.is_op_running() && draft.state().deletion_has_begun() && draft.state() != VolumeState::Deleted {
        draft.settle(VolumeState::Created);
    }
}
