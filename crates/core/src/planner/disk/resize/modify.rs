//! A claim that names another VolumeAttributesClass: the disk changes, then the PersistentVolume, and then the claim.

use super::draft::PvcDraft;
use crate::{
    ops::{self, VolumeChange},
    plan::{Edit, Event},
    planner::disk::{change, disk_plan::DiskPlan, rules::DiskFacts},
};

const PENDING: &str = "Pending";
const IN_PROGRESS: &str = "InProgress";
const INFEASIBLE: &str = "Infeasible";

const MODIFYING: &str = "ModifyingVolume";
const ERROR: &str = "ModifyVolumeError";

pub(super) fn plan(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, draft: &mut PvcDraft<'_>) {
    let (pv, stored) = (draft.pv, draft.claim.status.modification.as_ref());
    let Some(class) = modify_target(disk, draft) else {
        if let Some((class, _)) = draft.status.modification.take() {
            draft.status.clear(&[MODIFYING, ERROR]);
            draft.event =
                Some(Event::normal("VolumeModifyCanceled", format!("The change to class {class} is called off.")));
        }
        return;
    };
    let Some(wanted) = modification(disk, class) else {
        let message =
            format!("VolumeAttributesClass {class} does not exist or is another driver's. Create it, or name another.");
        draft.status.modification = Some((class.clone(), PENDING.into()));
        draft.status.clear(&[MODIFYING]);
        draft.set_condition(ERROR, &message);
        draft.event = Some(Event::warning("VolumeModifyFailed", message));
        return;
    };
    if stored.is_none_or(|(target, stage)| target != class || stage == PENDING) {
        let message = format!("PersistentVolume {} is being changed to class {class}.", pv.meta.name);
        draft.status.modification = Some((class.clone(), IN_PROGRESS.into()));
        draft.status.clear(&[ERROR]);
        draft.set_condition(MODIFYING, &message);
        draft.event = Some(Event::normal("VolumeModify", message));
        return;
    }
    let failed = wanted.attempt(&disk.volumes).filter(|attempt| attempt.error.is_some());
    match (wanted.outcome(&disk.volumes), failed) {
        (Some(Ok(_)), _) if pv.attributes_class.as_ref() != Some(class) => {
            out.edit(&pv.meta, Edit::PvAttributesClass(class.clone()));
        }
        (Some(Ok(_)), _) => {
            (draft.status.class, draft.status.modification) = (Some(class.clone()), None);
            draft.status.clear(&[MODIFYING, ERROR]);
            draft.event = Some(Event::normal("VolumeModifySuccessful", format!("The volume has class {class}.")));
        }
        (_, Some(attempt)) => {
            let stage = if ops::is_infeasible(attempt) { INFEASIBLE } else { IN_PROGRESS };
            draft.status.modification = Some((class.clone(), stage.into()));
            let message = change::blocked_by_failure(disk, &wanted, attempt).message;
            if draft.set_condition(ERROR, &message) {
                draft.event = Some(Event::warning("VolumeModifyFailed", message));
            }
        }
        _ => {}
    }
    out.changes.push(wanted);
}

/// The class to work towards, if any.
fn modify_target<'a>(disk: &DiskFacts<'_>, draft: &PvcDraft<'a>) -> Option<&'a String> {
    let (asked, status) = (draft.claim.class.as_ref(), &draft.claim.status);
    let Some((begun, _)) = status.modification.as_ref().filter(|(_, stage)| stage == IN_PROGRESS) else {
        return asked.filter(|_| asked != status.class.as_ref());
    };
    let open = |it: VolumeChange| !it.attempt(&disk.volumes).is_some_and(ops::may_be_replaced);
    // Part of a change that is given up may have been made, so even the class that the claim has is applied again.
    if modification(disk, begun).is_some_and(open) { Some(begun) } else { asked }
}

fn modification(disk: &DiskFacts<'_>, class: &str) -> Option<VolumeChange> {
    disk.attribute_classes.get(class).map(|parameters| VolumeChange::Modify((**parameters).clone()))
}
