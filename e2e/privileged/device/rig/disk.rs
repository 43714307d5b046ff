//! A disk: a file, and a loop device on it.

use std::{
    fs::File,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use rustix::fs::{Mode, OFlags};

use super::run;

pub const MIB: u64 = 1 << 20;

pub struct Disk {
    pub image: PathBuf,
    pub device: PathBuf,
    /// The device goes when this is closed, even if the test is killed. Until then its cache is kept, as it is on
    /// a node where anything has the device open. It can neither read nor write, so the plugin sees no user in it.
    _open: File,
}

impl Drop for Disk {
    /// A test that fails may leave a loop device stacked on this one.
    fn drop(&mut self) {
        // The read-only flag would pass to the next device with this number.
        let _ = std::process::Command::new("blockdev").arg("--setrw").arg(&self.device).status();
        for pin in run("losetup --noheadings --output NAME --associated", &[&self.device]).lines() {
            let _ = std::process::Command::new("losetup").args(["--detach", pin]).status();
        }
    }
}

impl Disk {
    pub fn new(image: PathBuf, size: u64) -> Self {
        File::create(&image).unwrap().set_len(size).unwrap();
        Self::on(&image)
    }

    /// One more device on the same disk, as another node or a later attach would have.
    pub fn on(image: &Path) -> Self {
        let device = PathBuf::from(run("losetup --find --show --partscan", &[image]));
        let open = rustix::fs::open(&device, OFlags::ACCMODE | OFlags::CLOEXEC, Mode::empty()).unwrap().into();
        run("losetup --detach", &[&device]);
        run("blockdev --setrw", &[&device]);
        Self { image: image.into(), device, _open: open }
    }

    /// Writes behind the device's back, as another node would.
    pub fn write(&self, offset: u64, bytes: &[u8]) {
        File::options().write(true).open(&self.image).unwrap().write_all_at(bytes, offset).unwrap();
    }

    /// Makes an ext4 filesystem with one file, `marker`, behind the device's back.
    pub fn fill(&self, marker: &str) {
        let content = tempfile::tempdir().unwrap();
        std::fs::write(content.path().join("marker"), marker).unwrap();
        run("mkfs.ext4 -q -F -d", &[content.path(), &self.image]);
    }

    pub fn grow(&self, size: u64) {
        File::options().write(true).open(&self.image).unwrap().set_len(size).unwrap();
        run("losetup --set-capacity", &[&self.device]);
    }

    /// Leaves the device with no sectors, as a forced detach does. Returns the file that now has the data.
    pub fn cut_off(&self) -> PathBuf {
        let kept = self.image.with_extension("kept");
        run("cp --sparse=always", &[&self.image, &kept]);
        self.grow(0);
        kept
    }

    pub fn reconnect(&self) {
        run("cp --sparse=always", &[&self.image.with_extension("kept"), &self.image]);
        run("losetup --set-capacity", &[&self.device]);
    }

    pub fn number(&self) -> String {
        run("stat -c %Hr:%Lr", &[&self.device])
    }

    pub fn is_read_only(&self) -> bool {
        run("blockdev --getro", &[&self.device]) == "1"
    }

    pub fn checksum(&self) -> String {
        run("blockdev --flushbufs", &[&self.device]);
        run("cksum", &[&self.image])
    }
}
