//! The work that follows an accepted write, a step at a time.

use std::time::Instant;

use jiff::Timestamp;

use super::Model;
use crate::{
    armed::FaultId,
    openstack::{ApiError, ServerStatus, error::Answer, fault::Deviation},
};

pub struct Task {
    work: Work,
    /// The request id of the server's action.
    request: Option<String>,
    step: u8,
    due: Instant,
    pub held_by: Option<FaultId>,
    pub deviation: Option<(FaultId, Deviation)>,
}

pub(super) enum Work {
    Attach { server: String, volume: String },
    Detach { server: String, volume: String },
    Switch { server: String, on: bool },
    Create { volume: String },
    Delete { volume: String },
    Extend { volume: String, size: u32 },
    Snapshot { snapshot: String },
    DeleteSnapshot { snapshot: String },
}

#[derive(PartialEq)]
enum Progress {
    More,
    Done,
    Failed,
}

impl Task {
    pub(super) fn server(&self) -> Option<&str> {
        match &self.work {
            Work::Attach { server, .. } | Work::Detach { server, .. } | Work::Switch { server, .. } => Some(server),
            _ => None,
        }
    }

    fn is(&self, deviation: Deviation) -> bool {
        self.deviation.is_some_and(|(_, given)| given == deviation)
    }
}

impl Model {
    fn task(&self, work: Work, request: Option<String>) -> Task {
        Task { work, request, step: 0, due: self.now + self.options.latency, held_by: None, deviation: None }
    }

    pub(super) fn begin(&mut self, work: Work, request: Option<String>) {
        self.tasks.push(self.task(work, request));
    }

    pub(super) fn finish(&mut self, work: Work) {
        let mut task = self.task(work, None);
        while self.step(&mut task) == Progress::More {}
    }

    /// A step is timed from the look that carried out the one before, so a latency above zero hides no state from a
    /// client that asks often enough.
    pub fn advance(&mut self, now: Instant) {
        self.now = now;
        while let Some(index) = (0..self.tasks.len()).find(|index| self.can_run(*index)) {
            let mut task = self.tasks.remove(index);
            if self.step(&mut task) == Progress::More {
                task.due = now + self.options.latency;
                self.tasks.insert(index, task);
            }
        }
    }

    pub fn release(&mut self, fault: FaultId) {
        for task in &mut self.tasks {
            task.held_by.take_if(|holder| *holder == fault);
            task.deviation.take_if(|deviation| *deviation == (fault, Deviation::NovaLags));
        }
    }

    fn can_run(&self, index: usize) -> bool {
        let task = &self.tasks[index];
        let is_next = |server| {
            self.tasks[..index].iter().all(|earlier| earlier.server() != Some(server))
                && self.server(server).is_ok_and(|row| !row.host_down)
        };
        let lags = task.step == 2 && task.is(Deviation::NovaLags);
        task.due <= self.now && task.held_by.is_none() && !lags && task.server().is_none_or(is_next)
    }

    fn step(&mut self, task: &mut Task) -> Progress {
        // An error means that someone has removed what the task was about.
        let progress = self.work(task).unwrap_or(Progress::Failed);
        task.step += 1;
        let actions =
            task.server().and_then(|id| self.server_mut(id).ok()).into_iter().flat_map(|row| &mut row.actions);
        for action in actions.filter(|action| Some(&action.request) == task.request.as_ref()) {
            action.begun = true;
            action.outcome = (progress != Progress::More).then(|| (progress == Progress::Done, Timestamp::now()));
        }
        progress
    }

    fn work(&mut self, task: &Task) -> Answer<Progress> {
        let fails = task.is(Deviation::Fail);
        match &task.work {
            Work::Attach { server, volume } => {
                return self.attach_step(server, volume, task).or_else(|_| self.undo_attach(server, volume));
            }
            Work::Detach { server, volume } => return self.detach_step(server, volume, task),
            Work::Switch { server, on } => {
                self.server_mut(server)?.task_state = None;
                if !fails {
                    self.set_server_status(server, if *on { ServerStatus::Active } else { ServerStatus::Shutoff })?;
                }
            }
            Work::Create { volume } => {
                let row = self.volume_mut(volume)?;
                row.set_status(if fails { "error" } else { "available" });
                let (size, source) = (row.size, row.snapshot_id.clone().or(row.source_volid.clone()));
                self.with_guests(|guests| guests.create(volume, size, source.as_deref()));
            }
            Work::Delete { volume } if fails => self.volume_mut(volume)?.set_status("available"),
            Work::Delete { volume } => self.remove_volume(volume),
            Work::Extend { volume, .. } if fails => self.volume_mut(volume)?.set_status("error_extending"),
            Work::Extend { volume, size } => {
                let row = self.volume_mut(volume)?;
                row.size = *size;
                row.follow_records();
                self.with_guests(|guests| guests.grow(volume, *size));
            }
            Work::Snapshot { snapshot } => {
                let row = self.snapshot_mut(snapshot)?;
                (row.status, row.updated) = (if fails { "error" } else { "available" }, Some(Timestamp::now()));
                let (size, volume) = (row.size, row.volume.clone());
                self.with_guests(|guests| guests.create(snapshot, size, Some(&volume)));
            }
            Work::DeleteSnapshot { snapshot } if fails => self.snapshot_mut(snapshot)?.status = "available",
            Work::DeleteSnapshot { snapshot } => {
                self.snapshots.retain(|row| row.id != *snapshot);
                self.with_guests(|guests| guests.remove(snapshot));
            }
        }
        Ok(if fails { Progress::Failed } else { Progress::Done })
    }

    pub fn remove_volume(&mut self, id: &str) {
        self.volumes.retain(|row| row.id != id);
        self.with_guests(|guests| guests.remove(id));
    }

    /// The host connects, the guest gets the disk, and Cinder is told.
    fn attach_step(&mut self, server: &str, volume: &str, task: &Task) -> Answer<Progress> {
        let row = self.server(server)?;
        let (mapping, has_host) = (row.mapping(volume)?, row.status != ServerStatus::ShelvedOffloaded);
        let (id, device) = (mapping.record.clone(), row.device(mapping));
        let disk = self.volume_mut(volume)?;
        let record = disk.records.iter_mut().find(|record| record.id == id).ok_or_else(ApiError::internal)?;
        match task.step {
            0 => {
                (record.status, record.connected) = ("attaching", device.map(|device| (device, Timestamp::now())));
                disk.set_status("attaching");
            }
            1 if task.is(Deviation::Fail) => return Err(ApiError::internal()),
            1 => self.plug(server, volume, has_host)?,
            _ => {
                record.status = "attached";
                disk.set_status("in-use");
                return Ok(Progress::Done);
            }
        }
        Ok(Progress::More)
    }

    fn undo_attach(&mut self, server: &str, volume: &str) -> Answer<Progress> {
        let record = self.server(server)?.mapping(volume)?.record.clone();
        self.unmap(server, volume)?;
        self.volume_mut(volume)?.remove_record(&record);
        Ok(Progress::Failed)
    }

    /// The guest loses the disk, Cinder is told, and Nova forgets it.
    fn detach_step(&mut self, server: &str, volume: &str, task: &Task) -> Answer<Progress> {
        let id = self.server(server)?.mapping(volume)?.record.clone();
        match task.step {
            0 if task.is(Deviation::Fail) => {
                self.volume_mut(volume)?.set_status("in-use");
                return Ok(Progress::Failed);
            }
            0 => self.plug(server, volume, false)?,
            1 => {
                self.volume_mut(volume)?.remove_record(&id);
                if task.is(Deviation::LeaveReserved) {
                    // Refused only where another server is under way, and then there is nothing to leave.
                    drop(self.reserve(server, volume));
                }
            }
            _ => return self.unmap(server, volume).map(|()| Progress::Done),
        }
        Ok(Progress::More)
    }

    fn plug(&mut self, server: &str, volume: &str, plugged: bool) -> Answer<()> {
        let mappings = self.server_mut(server)?.mappings.iter_mut();
        mappings.filter(|mapping| mapping.volume == volume).for_each(|mapping| mapping.plugged = plugged);
        self.show_devices(server);
        Ok(())
    }

    fn unmap(&mut self, server: &str, volume: &str) -> Answer<()> {
        self.server_mut(server)?.mappings.retain(|mapping| mapping.volume != volume);
        self.show_devices(server);
        Ok(())
    }
}
