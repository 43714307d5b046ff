//! Remembers, in a file for each, the disks that are in use since the node started.
//!
//! The mount table cannot say which record a mount was made for, nor anything once the path is unmounted.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use diskmoor_core::names;
use diskmoor_types::DiskId;
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::{
    btrfs,
    error::{Error, Result},
    released::ReleasedEpochs,
    staged_volume::StagedVolume,
};

const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

#[derive(Serialize, Deserialize)]
struct Entry {
    boot: String,
    staged_volume: StagedVolume,
}

#[derive(Clone)]
pub struct StagedVolumes {
    folder: PathBuf,
    boot: String,
}

impl StagedVolumes {
    /// Drops what is left from before the node started, and releases its epochs: a restart ends every mount.
    pub fn open(folder: PathBuf, released: &ReleasedEpochs) -> Result<Self> {
        let boot = fs::read_to_string(BOOT_ID).map_err(Error::io("read", BOOT_ID.as_ref()))?;
        fs::create_dir_all(&folder).map_err(Error::io("create", &folder))?;
        let staged_volumes = Self { folder, boot };
        for file in staged_volumes.files()? {
            match read_entry(&file)?.filter(|_| file.extension().is_none()) {
                Some(entry) if entry.boot == staged_volumes.boot => continue,
                Some(Entry { staged_volume, .. }) if staged_volume.epoch() > 0 => {
                    let stored = released.raise(&DiskId::new(&staged_volume.disk), staged_volume.epoch());
                    stored.unwrap_or_else(|error| warn!("{error}"));
                }
                _ => {}
            }
            remove(&file)?;
        }
        Ok(staged_volumes)
    }

    pub fn get(&self, disk: &DiskId) -> Result<Option<StagedVolume>> {
        self.read(&self.file(disk.as_str()))
    }

    pub fn all(&self) -> Result<Vec<StagedVolume>> {
        let finished = self.files()?.into_iter().filter(|file| file.extension().is_none());
        finished.filter_map(|file| self.read(&file).transpose()).collect()
    }

    pub fn put(&self, staged_volume: &StagedVolume) -> Result<()> {
        let file = self.file(&staged_volume.disk);
        let draft = file.with_extension("new");
        let write = || {
            fs::write(
                &draft,
                serde_json::to_vec(&Entry { boot: self.boot.clone(), staged_volume: staged_volume.clone() })?,
            )?;
            fs::rename(&draft, &file)
        };
        write().map_err(Error::io("write", &file))
    }

    pub fn forget(&self, staged_volume: &StagedVolume) -> Result<()> {
        remove(&self.file(&staged_volume.disk))
    }

    fn file(&self, disk: &str) -> PathBuf {
        file_of(&self.folder, &DiskId::new(disk))
    }

    fn files(&self) -> Result<Vec<PathBuf>> {
        let list = || fs::read_dir(&self.folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>();
        list().map_err(Error::io("list", &self.folder))
    }

    fn read(&self, file: &Path) -> Result<Option<StagedVolume>> {
        Ok(read_entry(file)?.filter(|entry| entry.boot == self.boot).map(|entry| entry.staged_volume))
    }
}

/// Reads one volume's file. Only a power cut can leave a file cut short, and that ends every mount too.
fn read_entry(file: &Path) -> Result<Option<Entry>> {
    match fs::read(file) {
        Ok(bytes) => {
            let entry: Option<Entry> = serde_json::from_slice(&bytes).ok();
            if let Some(entry) = &entry {
                btrfs::note_staged(&entry.staged_volume.device);
            }
            Ok(entry)
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(Error::io("read", file)(error)),
    }
}

/// The disk's file in a folder that has one for each disk.
pub fn file_of(folder: &Path, disk: &DiskId) -> PathBuf {
    folder.join(names::disk_digest("", disk))
}

pub fn remove(file: &Path) -> Result<()> {
    match fs::remove_file(file) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(Error::io("remove", file)(error)),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::{Device, Number};

    #[test]
    fn entries_outlive_the_plugin_but_not_the_boot_which_releases_their_epochs() {
        let dir = tempfile::tempdir().unwrap();
        let released = ReleasedEpochs::open(dir.path().join("released")).unwrap();
        let open = || StagedVolumes::open(dir.path().join("in-use"), &released).unwrap();
        let device = Device { path: dir.path().join("sdc"), number: Number(0, 0) };
        let holdings = [("/now", 1), ("/earlier", 2), ("/ungranted", 0)]
            .map(|(disk, epoch)| StagedVolume::new(disk, Some(("uid", epoch)), &device, None));
        open().put(&holdings[0]).unwrap();
        let earlier = StagedVolumes { boot: "earlier".into(), ..open() };
        holdings[1..].iter().for_each(|staged_volume| earlier.put(staged_volume).unwrap());
        fs::write(earlier.folder.join("cut-short"), "{").unwrap();
        assert_eq!(open().all().unwrap(), holdings[..1]);
        assert_eq!(open().files().unwrap().len(), 1);
        assert_eq!(holdings.map(|it| released.get(&DiskId::new(&it.disk)).unwrap()), [None, Some(2), None]);
    }
}
