//! Deletes the disk of a released PersistentVolume whose policy asks for that, and then the PersistentVolume.

use diskmoor_api::State;

use super::{Flow, Planner, Stop, chore::Sheet, intent::Intent};
use crate::{
    ids::DiskId,
    names,
    order::{Progress, state},
    step::{Change, Edit, Kind},
    view::{Fate, Pv},
    wait::{Reason, Wait},
};

impl<'a> Planner<'a> {
    /// The finalizer keeps a PersistentVolume that is deleted before its claim, so that its disk is not forgotten.
    pub(super) fn guard_pvs(&mut self) {
        for pv in self.view.pvs.iter().filter(|_| self.policy.jobs.provisioner) {
            let edit = match pv.fate {
                Fate::Keep => Edit::removing_finalizer(&pv.meta, names::PROVISIONER_FINALIZER),
                Fate::Unclaimed if pv.meta.deleting => Edit::removing_finalizer(&pv.meta, names::PROVISIONER_FINALIZER),
                Fate::DeleteOnRelease if !pv.meta.deleting => {
                    Edit::adding_finalizer(&pv.meta, names::PROVISIONER_FINALIZER)
                }
                _ => continue,
            };
            let _ = self.edit(Kind::Pv, &pv.meta, edit);
        }
    }

    /// A PersistentVolume that asks for the disk's deletion. One that is deleted and lacks the finalizer is past that.
    pub(super) fn condemned(&self) -> Option<&'a Pv> {
        self.view.pvs.iter().map(AsRef::as_ref).find(|pv| self.policy.jobs.provisioner && is_condemned(pv))
    }

    pub(super) fn reclaim(&mut self, disk: &DiskId, sheet: &mut Sheet<'a>) -> Flow {
        if self.is_deletion_called() {
            return self.delete_on_call(disk, sheet);
        }
        let progress = self.progress(sheet.volume);
        self.plan.abandon_chore =
            progress == Some(&Progress::Running) && (self.condemned().is_none() || self.keeper().is_some());
        let Some(pv) = self.condemned() else {
            if sheet.status.state == state::DELETED && !self.outlives_its_disk(sheet.volume)? {
                self.change(Kind::Volume, &sheet.volume.meta, Change::Delete, None);
                return Err(Stop::Later);
            }
            self.call_off(sheet);
            return Ok(());
        };
        if sheet.status.state == state::DELETED {
            if pv.meta.deleting {
                return self.edit(Kind::Pv, &pv.meta, Edit::removing_finalizer(&pv.meta, names::PROVISIONER_FINALIZER));
            }
            self.change(Kind::Pv, &pv.meta, Change::Delete, None);
            return Ok(());
        }
        let flow = match self.keeper().filter(|_| progress.is_none()) {
            Some(wait) => {
                self.call_off(sheet);
                Err(wait.into())
            }
            None => {
                let handle = self.handle(disk).to_owned();
                let by_class = || self.view.classes.get(pv.secret_class.as_ref()?)?.deletion_secret(pv);
                let secret = pv.source.secrets.delete.as_deref().cloned().or_else(by_class);
                self.delete_disk(sheet, &handle, &pv.meta.name, false, secret.as_ref())
            }
        };
        if let Err(Stop::Wait(wait)) = &flow
            && wait.reason.is_warning()
        {
            self.remark(Kind::Pv, &pv.meta, true, "VolumeFailedDelete", wait.message.clone());
        }
        flow
    }

    /// Whatever still needs the disk.
    pub(super) fn keeper(&self) -> Option<Wait> {
        let view = self.view;
        if let Some(other) = view.pvs.iter().find(|pv| !is_condemned(pv)) {
            let message = format!(
                "The disk is not deleted, because PersistentVolume {} also names it. Delete that one, or set this \
                 one's reclaim policy to Retain.",
                other.meta.name
            );
            return Some(Wait::new(Reason::NamedElsewhere, message));
        }
        if let Some(wait) = self.pending_snapshot() {
            return Some(wait);
        }
        let recorded = view.records.iter().map(|record| &record.node);
        let claiming = view
            .nodes
            .iter()
            .filter(|(name, node)| node.in_use && !self.has_refused_inline_on(name))
            .map(|(name, _)| name);
        let is_leaving = |node: &&String| {
            view.record_on(node).is_some_and(|record| {
                let failing = record.status.error.is_some() && record.state() != Some(State::AttachmentFailed);
                (self.intent(record) == Intent::Leave || self.is_spare(record)) && !failing
            })
        };
        let nodes = view.attachments.iter().map(|attachment| &attachment.node).chain(recorded).chain(claiming);
        let node = nodes.min_by_key(is_leaving)?;
        if is_leaving(&node) {
            return Some(Wait::disk_busy(node));
        }
        let message = format!(
            "The disk is not deleted while node {node} has it or asks for it. Stop any pod that uses it there, and \
             delete its AzVolumeAttachment."
        );
        Some(Wait::new(Reason::AttachmentsRemain, message))
    }

    /// Opens the disk to attachments again, once no deletion is running.
    fn call_off(&self, sheet: &mut Sheet<'a>) {
        let running = self.progress(sheet.volume) == Some(&Progress::Running);
        if !running && state::deletion_has_begun(&sheet.status.state) && sheet.status.state != state::DELETED {
            sheet.settle(state::CREATED);
        }
    }
}

fn is_condemned(pv: &Pv) -> bool {
    pv.fate == Fate::Delete && (!pv.meta.deleting || pv.meta.has_finalizer(names::PROVISIONER_FINALIZER))
}
