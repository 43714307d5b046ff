//! The highest epoch that this node has released of each disk, in a file for each that survives a power cut.
//!
//! The controller lets another node write once it reads such an epoch, so the node must never mount it again.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use diskmoor_types::DiskId;
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::{
    error::{Error, Result},
    staged_volumes::{file_of, remove},
    sysfs::entries,
};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// How long a released epoch is kept: longer than the age of any backup of etcd that is likely to be restored.
const KEPT_FOR: Duration = DAY.saturating_mul(60);

#[derive(Serialize, Deserialize)]
struct Entry {
    disk: String,
    epoch: i64,
}

#[derive(Clone)]
pub struct ReleasedEpochs {
    folder: PathBuf,
}

impl ReleasedEpochs {
    pub fn open(folder: PathBuf) -> Result<Self> {
        let create = || fs::create_dir_all(&folder).and_then(|()| sync_parent(&folder));
        create().map_err(Error::io("create", &folder))?;
        Ok(Self { folder })
    }

    pub fn get(&self, disk: &DiskId) -> Result<Option<i64>> {
        Ok(read(&file_of(&self.folder, disk))?.map(|entry| entry.epoch))
    }

    /// Returns once the stored epoch is at least `epoch`, and synced. The caller has the disk's lock.
    pub fn raise(&self, disk: &DiskId, epoch: i64) -> Result<()> {
        let entry = Entry { disk: disk.as_str().into(), epoch: self.get(disk)?.map_or(epoch, |old| old.max(epoch)) };
        let file = file_of(&self.folder, disk);
        let draft = file.with_extension("new");
        let write = || {
            let mut new = File::create(&draft)?;
            new.write_all(&serde_json::to_vec(&entry)?)?;
            new.sync_all()?;
            fs::rename(&draft, &file)?;
            sync_parent(&file)
        };
        write().map_err(Error::io("write", &file))
    }

    /// Forgets the epoch of a disk that another plugin has mounted since, which knows nothing of epochs.
    pub fn forget(&self, disk: &DiskId) -> Result<()> {
        remove(&file_of(&self.folder, disk))
    }

    /// The disks of which an epoch was released within `period`, each with the time since.
    pub fn within(&self, period: Duration) -> Vec<(DiskId, Duration)> {
        let files = entries(self.folder.clone()).filter(|file| file.extension().is_none());
        let recent = files.map(|file| (age(&file), file)).filter(|(age, _)| *age < period);
        recent.filter_map(|(age, file)| Some((DiskId::new(&read(&file).ok()??.disk), age))).collect()
    }

    /// Runs for ever.
    pub async fn prune_daily(&self) {
        loop {
            self.prune();
            tokio::time::sleep(DAY).await;
        }
    }

    fn prune(&self) {
        for file in entries(self.folder.clone()).filter(|file| age(file) > KEPT_FOR) {
            remove(&file).unwrap_or_else(|error| warn!("{error}"));
        }
    }
}

fn read(file: &Path) -> Result<Option<Entry>> {
    match fs::read(file) {
        Ok(bytes) => serde_json::from_slice(&bytes).map(Some).map_err(|_| Error::BadEpochFile(file.into())),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(Error::io("read", file)(error)),
    }
}

fn age(file: &Path) -> Duration {
    let written = fs::metadata(file).and_then(|file| file.modified());
    written.ok().and_then(|time| time.elapsed().ok()).unwrap_or_default()
}

fn sync_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), |parent| File::open(parent)?.sync_all())
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn an_epoch_only_rises_and_is_kept_for_weeks() {
        let dir = tempfile::tempdir().unwrap();
        let open = || ReleasedEpochs::open(dir.path().into()).unwrap();
        let disks = ["/new", "/old", "/ancient"].map(DiskId::new);
        for (disk, days) in disks.iter().zip([0, 30, 90]) {
            open().raise(disk, 4).and_then(|()| open().raise(disk, 2)).unwrap();
            let then = SystemTime::now() - DAY * days;
            File::open(file_of(dir.path(), disk)).unwrap().set_modified(then).unwrap();
        }
        open().prune();
        assert_eq!(disks.each_ref().map(|disk| open().get(disk).unwrap()), [Some(4), Some(4), None]);
        assert!(open().within(Duration::from_secs(600)).iter().map(|(disk, _)| disk).eq(&disks[..1]));
    }

    #[test]
    fn a_damaged_file_is_an_error_for_its_disk_alone() {
        let dir = tempfile::tempdir().unwrap();
        let (released, disk) = (ReleasedEpochs::open(dir.path().into()).unwrap(), DiskId::new("/disk"));
        fs::write(file_of(dir.path(), &disk), "{").unwrap();
        assert!(matches!(released.get(&disk), Err(Error::BadEpochFile(_))));
        assert_eq!(released.get(&DiskId::new("/other")).unwrap(), None);
    }
}
