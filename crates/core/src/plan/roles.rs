//! An Attached record: verifying it against the cloud when in doubt, and promoting or demoting it.

use diskmoor_api::{Role, State, VmRef, keys};

use super::{
    Flow, Planner,
    intent::{Intent, Unstaged},
    record::Draft,
};
use crate::{
    cloud::{Health, Priority},
    sighting::{Depth, Presence},
    step::Reread,
    wait::Wait,
};

impl<'a> Planner<'a> {
    pub(super) fn keep_attached(&mut self, draft: &mut Draft<'a>) -> Flow {
        let record = draft.record;
        let stays_primary = record.acting() == Some(Role::Primary) && !matches!(draft.intent, Intent::Demote(_));
        draft.status.contended_by = if stays_primary { self.contender(record)? } else { None };
        let contended = draft.status.contended_by.as_deref().map(|node| self.contended(node));
        // The record stops being usable at once, without a read of the cloud.
        if let Some(wait) = contended.clone().filter(|_| record.status.contended_by.is_none()) {
            return Err(wait.into());
        }
        // Whether the disk is still on a known VM has no bearing on its demotion, for which another node may wait.
        let known = record.status.vm.is_some() && self.former_vm(record).is_none();
        if !(known && matches!(draft.intent, Intent::Demote(_))) && self.verify(draft)? {
            return contended.filter(|_| draft.status.detail.is_some()).map_or(Ok(()), |wait| Err(wait.into()));
        }
        match (record.acting(), draft.intent.clone()) {
            (Some(Role::Primary), Intent::Demote(evidence)) => self.demote(draft, evidence),
            // A Primary that the upstream driver made, or whose AzVolume was removed, has no grant yet.
            (Some(Role::Primary), _) if self.grant_of(record).is_none() => self.take_right_to_write(record),
            (Some(Role::Primary), _) => contended.map_or_else(|| self.renew_epoch(draft), |wait| Err(wait.into())),
            (Some(Role::Replica), intent) if intent.role() == Some(Role::Primary) => self.promote(draft),
            _ => Ok(()),
        }
    }

    /// Checks the record against the cloud if it is in doubt or new to us. Says whether that changed it.
    fn verify(&mut self, draft: &mut Draft<'a>) -> Flow<bool> {
        if self.goes_by_replies() {
            return self.verify_reply(draft);
        }
        let record = draft.record;
        let doubted = self.view.doubts.contains(&record.node)
            || self.former_vm(record).is_some()
            || self.is_detached_by_other(record);
        if doubted || record.status.vm.is_none() || record.status.detail.is_none() {
            return self.compare_with_cloud(draft, doubted);
        }
        Ok(false)
    }

    /// Says whether that changed the record's attachment.
    pub(super) fn compare_with_cloud(&mut self, draft: &mut Draft<'a>, doubted: bool) -> Flow<bool> {
        let record = draft.record;
        let former_vm = self.former_vm(record);
        let inherited = record.status.vm.is_none() || record.status.detail.is_none();
        let awaited = draft.intent.role() == Some(Role::Primary) && !self.is_writing(record);
        let priority = if awaited { Priority::Primary } else { Priority::Upkeep };
        let (seen, presence) = if doubted {
            self.prove(draft.disk, record, priority)?
        } else {
            self.locate(draft.disk, record, priority)?
        };
        let stored = record.status.vm.as_ref().and_then(|vm| vm.unique_id.as_deref());
        let same_vm = seen.machine.vm.as_ref().filter(|vm| !vm.replaces(stored) && vm.health != Health::Deleting);
        let entry = same_vm.and_then(|vm| vm.entry(draft.disk));
        let gone = match presence {
            Presence::Proven(_) => false,
            Presence::Absent => true,
            Presence::Unsettled => !seen.is_held() && entry.is_none(),
            Presence::Partial { held } => !held,
        };
        if gone || record.status.detail.is_none() {
            return draft.drift().map(|()| true);
        }
        // An attach that we confirmed ourselves stands while both sides show it, whatever else the VM is doing.
        let stands = matches!(presence, Presence::Proven(_)) || (!inherited && seen.is_held());
        let Some(lun) = entry.filter(|entry| stands && !entry.leaving && former_vm.is_none()).map(|entry| entry.lun)
        else {
            self.plan.open_doubts.insert(record.node.clone());
            return Err(match (former_vm, presence) {
                (Some(old), _) => Wait::vm_replaced(&record.node, &old),
                (None, Presence::Unsettled) => Wait::vm_busy(),
                (None, _) => Wait::unproven(&record.node),
            }
            .into());
        };
        if self.may_still_write(record) && self.user_of(&record.node).is_none() {
            return Err(Wait::still_mounted(&record.node).into());
        }
        if let Some(vm) = &seen.machine.vm {
            draft.status.vm = Some(VmRef { id: vm.id.to_string(), unique_id: Some(vm.unique_id.clone()) });
        }
        let context = draft.status.detail.as_mut().map(|detail| &mut detail.publish_context);
        if let Some(lun) = lun
            && context.and_then(|context| context.insert(keys::LUN.into(), lun.to_string())) != Some(lun.to_string())
        {
            draft.tell(
                true,
                "Drift",
                format!("The cloud shows the disk at another slot of node {}: LUN {lun}.", record.node),
            );
        }
        Ok((&draft.status.vm, &draft.status.detail) != (&record.status.vm, &record.status.detail))
    }

    fn promote(&mut self, draft: &mut Draft<'a>) -> Flow {
        let record = draft.record;
        if self.is_detached_by_other(record) {
            return Err(Wait::vm_busy().into());
        }
        self.check_other_writers(record)?;
        // Records tell who writes, so the cloud is asked only about a node that claims the disk without one.
        let unrecorded =
            self.view.node_names().into_iter().any(|node| {
                self.is_claimed(&node) && !self.view.record_on(&node).is_some_and(|other| other.has_begun())
            });
        if unrecorded && !self.goes_by_replies() && !self.view.is_multi_node() && !self.holds_right_to_write(record) {
            let seen = self.look(&record.node, Depth::Glance, Priority::Primary)?;
            self.check_holders(record, seen)?;
        }
        self.take_right_to_write(record)?;
        set_role(draft, Role::Primary);
        draft.status.epoch = self.grant_of(record).and_then(|grant| grant.epoch);
        draft.tell(false, "Promoted", format!("Node {} is now a Primary.", record.node));
        Ok(())
    }

    fn demote(&mut self, draft: &mut Draft<'a>, evidence: Unstaged) -> Flow {
        let node = &draft.record.node;
        self.fresh(node, Reread::Known)?;
        set_role(draft, Role::Replica);
        draft.tell(false, "Demoted", format!("Node {node} keeps the disk as a Replica: {}.", evidence.describe()));
        Ok(())
    }
}

impl Draft<'_> {
    pub(super) fn drift(&mut self) -> Flow {
        self.enter(State::Pending)?;
        self.status.detail = None;
        self.status.contended_by = None;
        let node = &self.record.node;
        let message = format!("The cloud no longer shows the disk on node {node}. It will be attached again.");
        self.tell(true, "Drift", message);
        Ok(())
    }
}

fn set_role(draft: &mut Draft<'_>, role: Role) {
    if let Some(detail) = &mut draft.status.detail {
        detail.previous_role = Some(detail.role);
        detail.role = role;
    }
}
