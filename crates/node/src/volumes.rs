//! The life of a volume on the node. This file has the gates that every use of a disk passes.

mod publish;
mod release;
mod reserve;
mod size;
mod stage;
mod unstage;

use std::{collections::HashMap, fs, path::PathBuf, sync::Arc, time::Duration};

use diskmoor_api::Content;
use diskmoor_types::DiskId;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use crate::{
    device::Device,
    disk_reports::DiskReports,
    error::{Error, Result},
    locks::VolumeLocks,
    platform::{HostPaths, Platform},
    records::{Grant, Records},
    released::ReleasedEpochs,
    report::Report,
    reservations::{OpenTarget, Reservations},
    staged_volume::StagedVolume,
    staged_volumes::StagedVolumes,
    vm_size::VmSize,
};

pub use self::{publish::unpublish, reserve::follow_reservations, size::usage};

/// How long a call waits for the controller, which is long enough for a standby to take over.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
const FIRST_PAUSE: Duration = Duration::from_millis(20);

pub struct Volumes {
    pub platform: Arc<dyn Platform>,
    pub host: HostPaths,
    pub records: Records,
    pub report: Arc<Report>,
    pub vm_size: VmSize,
    pub kubelet_dir: PathBuf,
    pub staged_volumes: StagedVolumes,
    pub released: ReleasedEpochs,
    pub disks: DiskReports,
    pub reservations: Arc<Reservations>,
    pub emulated_reservations: Option<OpenTarget>,
    /// The whole device of each disk that has had a reservation command, with the record under which it was found.
    pub found_devices: parking_lot::Mutex<HashMap<DiskId, StagedVolume>>,
    pub locks: VolumeLocks,
    /// The locks that keep a disk from being listed as staged while its device is made read-only as a Replica's. Unlike
    /// `locks`, they make no call of the kubelet's fail.
    pub flag_locks: VolumeLocks,
    pub unstaged: watch::Sender<()>,
}

impl Volumes {
    /// The kubelet's folder as the mount table writes it.
    pub fn real_kubelet_dir(&self) -> Result<PathBuf> {
        fs::canonicalize(&self.kubelet_dir).map_err(Error::io("find", &self.kubelet_dir))
    }

    /// The disk's device, if this node is its Primary.
    async fn locate(&self, disk: &DiskId) -> Result<(Grant, Device)> {
        let grant = self.records.grant(disk).await?;
        let device = Device::at(&self.platform.device(disk, &grant.publish_context).await?)?;
        Ok((grant, device))
    }

    /// Lists the disk as staged, before anything writes to it. An earlier attachment or epoch of it has to be let go
    /// first, and so has an earlier disk with its device's number, whose users would reach this one.
    async fn hold(&self, grant: &Grant, new: &StagedVolume) -> Result<()> {
        let disk = DiskId::new(&new.disk);
        for old in self.staged_volumes.all()? {
            if old.disk == new.disk {
                match self.is_stale(&disk, new)? {
                    true => self.let_go(&old).await?,
                    false if old == *new => return Ok(()),
                    false => {}
                }
            } else if old.device.number == new.device.number {
                let _lock = self.locks.take(&DiskId::new(&old.disk))?;
                self.let_go(&old).await?;
            }
        }
        self.check_epoch(&disk, grant)?;
        let _lock = self.flag_locks.wait(&disk).await?;
        self.staged_volumes.put(new)?;
        self.disks.changed.notify_one();
        Ok(())
    }

    /// Whether the disk is in use under another record, in another epoch, on another device or in another way than
    /// `new` says, or the epoch of `new` has been released.
    fn is_stale(&self, disk: &DiskId, new: &StagedVolume) -> Result<bool> {
        Ok(self.staged_volumes.get(disk)?.is_some_and(|old| !old.goes_on_as(new))
            || self.released.get(disk)? >= Some(new.epoch()))
    }

    fn check_epoch(&self, disk: &DiskId, grant: &Grant) -> Result<()> {
        let released = self.released.get(disk)?.filter(|released| *released >= grant.epoch);
        released.map_or(Ok(()), |released| Err(Error::EpochReleased { record: grant.record.clone(), released }))
    }

    /// Asks the controller for a later epoch than the released one, and waits for it.
    async fn wait_for_epoch(&self, disk: &DiskId) -> Result<()> {
        let (deadline, mut pause) = (Instant::now() + ANSWER_TIMEOUT, FIRST_PAUSE);
        self.disks.set_needs_epoch(disk, true);
        let outcome = loop {
            sleep(pause).await;
            match self.records.grant(disk).await.and_then(|grant| self.check_epoch(disk, &grant)) {
                Err(Error::EpochReleased { .. }) if Instant::now() < deadline => pause = longer(pause),
                outcome => break outcome,
            }
        };
        self.disks.set_needs_epoch(disk, false);
        outcome
    }

    /// Runs `attempt`, and again once a later epoch is granted if it meets one that has been released. The second
    /// attempt starts afresh, since another node may have written meanwhile.
    async fn in_new_epoch<F>(&self, disk: &DiskId, attempt: impl Fn() -> F) -> Result<()>
    where
        F: Future<Output = Result<()>>,
    {
        match attempt().await {
            Err(Error::EpochReleased { .. }) => self.wait_for_epoch(disk).await?,
            outcome => return outcome,
        }
        attempt().await
    }

    /// The last step before a pod can write. It checks the role once more, and sees to it that a disk with data on
    /// it is never Blank.
    async fn open(&self, grant: &Grant) -> Result<()> {
        if grant.content != Some(Content::Used) {
            self.report.open(&grant.uid).await?;
        }
        let deadline = Instant::now() + ANSWER_TIMEOUT;
        let mut pause = FIRST_PAUSE;
        loop {
            match (grant.content, self.records.renew(grant).await?.content) {
                (_, Some(Content::Used)) | (None, None) => return Ok(()),
                _ if Instant::now() >= deadline => return Err(Error::StillBlank { record: grant.record.clone() }),
                _ => sleep(pause).await,
            }
            pause = longer(pause);
        }
    }
}

fn longer(pause: Duration) -> Duration {
    (pause * 2).min(Duration::from_secs(1))
}
