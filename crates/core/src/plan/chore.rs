//! Cloud work on a disk itself: storing the intent, backing off, and deleting a disk so that it stays deleted.

use diskmoor_api::AzVolumeStatus;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{Flow, Planner, Stop, failure};
use crate::{
    backoff,
    cloud::{CloudError, Priority},
    order::{Chore, DiskWork, Progress, state},
    safeguard::Safeguard,
    step::{Change, Kind, Reread},
    usage::SecretRef,
    view::Volume,
    wait::{Reason, Wait},
};

/// An AzVolume's next status, in the making.
pub(super) struct Sheet<'a> {
    pub(super) volume: &'a Volume,
    pub(super) status: AzVolumeStatus,
    pub(super) chore: Option<Chore>,
}

impl<'a> Sheet<'a> {
    pub(super) fn new(volume: &'a Volume) -> Self {
        Self { volume, status: volume.status.clone().unwrap_or_default(), chore: None }
    }

    pub(super) fn start(&mut self, state: &str, chore: Chore) {
        self.status.state = state.into();
        self.chore = Some(chore);
    }

    /// Enters a state in which no failure is outstanding.
    pub(super) fn settle(&mut self, state: &str) {
        self.status.state = state.into();
        (self.status.error, self.status.retry) = (None, None);
    }
}

impl<'a> Planner<'a> {
    pub(super) fn progress(&self, volume: &Volume) -> Option<&'a Progress> {
        self.view.chores.get(&volume.meta.uid)
    }

    /// Notes that a request to create the disk may be on its way, whatever the cloud now shows.
    pub(super) fn unsettle(&self, sheet: &mut Sheet<'_>) {
        sheet.status.unsettled_until =
            Safeguard::LateCreate.stands().then(|| self.stamp_after(self.policy.cloud_timeout));
        // A CSI driver answers for its earlier calls itself.
        if !self.goes_by_replies() && Safeguard::LateCreate.stands() && Safeguard::LateDiskSearch.stands() {
            sheet.status.unanswered_at = Some(self.stamp());
        }
    }

    /// Whether an AzVolume whose disk is gone stays, as the only note of a request that may yet make the disk again.
    pub(super) fn outlives_its_disk(&mut self, volume: &Volume) -> Flow<bool> {
        let view = self.view;
        // The PersistentVolume that asked for the deletion lingers until Kubernetes has removed its own finalizer.
        let is_wanted_again = view.demand.is_some()
            || view.pvs.iter().any(|pv| !pv.meta.deleting)
            || !(view.records.is_empty() && view.attachments.is_empty());
        let is_given_up = volume.meta.deleting || view.handing_back;
        let Some(until) = volume.late_disks_until().filter(|until| *until > self.now && !is_given_up) else {
            return Ok(false);
        };
        if is_wanted_again {
            // A claim that has been deleted can still be in the cache.
            return self.fresh_list().map(|()| false);
        }
        self.wake_at(until);
        Ok(true)
    }

    pub(super) fn chore_failed(&mut self, sheet: &mut Sheet<'_>, state: &str, error: &CloudError) -> Flow {
        sheet.status.state = state.into();
        let earlier = sheet.status.retry.as_ref();
        sheet.status.retry = Some(self.next_retry(earlier, error, backoff::LONGEST, &sheet.volume.meta.uid));
        sheet.status.error = Some(failure::stored(error));
        self.await_chore_retry(sheet)
    }

    pub(super) fn await_chore_retry(&mut self, sheet: &Sheet<'_>) -> Flow {
        let (reason, work) = match sheet.status.state.as_str() {
            state::CREATION_FAILED => (Reason::CreateFailed, "creation"),
            _ => (Reason::DeleteFailed, "deletion"),
        };

        self.await_backoff(sheet.status.retry.as_ref(), sheet.status.error.as_ref(), reason, work)
    }

    /// Takes the disk's deletion one step on, towards the state Deleted. What justifies it is the PersistentVolume
    /// `pv`, or its absence, so that is read afresh before each attempt.
    pub(super) fn delete_disk(
        &mut self,
        sheet: &mut Sheet<'_>,
        handle: &str,
        pv: &str,
        only_its_own: bool,
        secret: Option<&SecretRef>,
    ) -> Flow {
        match (sheet.status.state.as_str(), self.progress(sheet.volume)) {
            (_, Some(Progress::Running)) => return Ok(()),
            (state::DELETING, Some(Progress::Ended(Err(error)))) => {
                return self.chore_failed(sheet, state::DELETION_FAILED, error);
            }
            (state::DELETING, Some(Progress::Ended(Ok(_)))) => {
                sheet.status.copying = false;
                let for_good = sheet.status.unsettled_until.is_none();
                sheet.settle(if for_good { state::DELETED } else { state::DELETION_PENDING });
                return Ok(());
            }
            (state::DELETION_FAILED, _) => self.await_chore_retry(sheet)?,
            _ => {}
        }
        let unsettled = sheet.status.unsettled_until.clone().filter(|until| until.0 > self.now);
        if let Some(Time(until)) = unsettled.clone().filter(|_| sheet.status.state == state::DELETION_PENDING) {
            self.wake_at(until);
            return Err(Wait::create_may_land(until).into());
        }
        self.fresh_pv(pv)?;
        if sheet.status.state == state::CREATING {
            self.unsettle(sheet);
        } else {
            sheet.status.unsettled_until = unsettled;
        }
        if !state::deletion_has_begun(&sheet.status.state) {
            sheet.settle(state::DELETING);
        }
        let work = DiskWork::Delete { made_for: only_its_own.then(|| pv.into()) };
        sheet.start(
            state::DELETING,
            Chore { handle: handle.into(), priority: Priority::Upkeep, secret: secret.cloned(), work },
        );
        Ok(())
    }

    /// Passes only if the PersistentVolume and the rest of the view have just been read from the API server.
    pub(super) fn fresh_pv(&mut self, pv: &str) -> Flow {
        if self.view.fresh.listed && self.view.fresh.pvs.contains(pv) {
            return Ok(());
        }
        self.plan.reread = Some(Reread::Listed);
        Err(Stop::Later)
    }

    /// Writes the status if it has changed, or if a chore is to start.
    pub(super) fn store_sheet(&mut self, mut sheet: Sheet<'_>, wait: Option<Wait>) {
        let notice = self.explain(&mut sheet.status.conditions, wait);
        if sheet.chore.is_some() || sheet.status != sheet.volume.status.clone().unwrap_or_default() {
            let change = Change::VolumeStatus(sheet.status.into(), sheet.chore.map(Box::new));
            self.change(Kind::Volume, &sheet.volume.meta, change, notice);
        }
    }
}
