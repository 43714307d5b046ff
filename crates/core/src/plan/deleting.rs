//! Deletes a disk for a caller of the CSI Controller service, which does its own retrying.

use super::{Flow, Planner, Stop, chore::Sheet};
use crate::{
    call::{Answer, Wish},
    cloud::Priority,
    ids::DiskId,
    order::{Chore, DiskWork, Progress, state},
    step::{Change, Kind, Reread},
    view::Attributes,
};

impl<'a> Planner<'a> {
    /// Whether a caller asks for the deletion, and whatever is in its way goes by itself.
    pub(super) fn is_deletion_called(&self) -> bool {
        self.view.calls.iter().any(|call| call.wish == Wish::Delete)
            && self.keeper().is_none_or(|wait| wait.reason.code().is_none())
    }

    pub(super) fn delete_on_call(&mut self, disk: &DiskId, sheet: &mut Sheet<'a>) -> Flow {
        match (sheet.status.state.as_str(), self.progress(sheet.volume)) {
            (_, Some(Progress::Running)) => {}
            (state::DELETING, Some(Progress::Ended(result))) => {
                sheet.settle(if result.is_ok() { state::DELETED } else { state::CREATED });
            }
            // That was an earlier call's work, and the name may be another disk's by now.
            (state::DELETED, _) => {
                self.change(Kind::Volume, &sheet.volume.meta, Change::Delete, None);
                return Err(Stop::Later);
            }
            _ => {
                self.keeper().map_or(Ok(()), Err)?;
                self.fresh_list()?;
                let secret = self.view.sources().find_map(|source| source.secrets.delete.as_deref()).cloned();
                let (handle, work) = (self.handle(disk).into(), DiskWork::Delete { made_for: None });
                sheet.start(state::DELETING, Chore { handle, priority: Priority::Upkeep, secret, work });
            }
        }
        Ok(())
    }

    pub(super) fn answer_deletion(&mut self) -> Flow<Answer> {
        let deleting = self.view.volumes.first().filter(|volume| volume.state() == state::DELETING);
        match (deleting.and_then(|volume| self.progress(volume)), self.keeper()) {
            (Some(Progress::Ended(Ok(_))), _) => Ok(Answer::Done(Attributes::new())),
            (Some(Progress::Ended(Err(error))), _) => Ok(Answer::Refused(error.status_code(), error.message.clone())),
            (Some(Progress::Running), _) => Ok(Answer::Waiting("The cloud is deleting the disk.".into())),
            (None, Some(wait)) => match wait.reason.code() {
                Some(code) => self.fresh_list().map(|()| Answer::Refused(code, wait.message)),
                None => Err(wait.into()),
            },
            (None, None) => self.view.refusal.clone().map(Answer::unavailable).ok_or(Stop::Later),
        }
    }

    /// Passes only if all of the disk's objects have just been read from the API server.
    pub(super) fn fresh_list(&mut self) -> Flow {
        if self.view.fresh.listed {
            return Ok(());
        }
        self.plan.reread = Some(Reread::Listed);
        Err(Stop::Later)
    }
}
