//! Finds the processes that use a disk, among those in the plugin's PID namespace. All of it blocks.
//!
//! The kernel itself tells only of exclusive users, such as filesystems, and names none.

use std::{
    fmt, fs, iter,
    os::{fd::AsRawFd, unix::fs::PermissionsExt},
    path::{Path, PathBuf},
};

use crate::{
    device::Number,
    mounts::Table,
    sysfs::{attribute, entries, file_name},
};

const READ: u32 = 0o400;
const WRITE: u32 = 0o200;

/// A way to use a device. To have a mount of it in one's mount table is none.
#[derive(Clone, Copy)]
pub enum Use {
    /// The device itself is open for writing.
    Writer(Number),
    /// The device itself is open for reading or writing.
    Device(Number),
    /// A file on the device's filesystem is open, mapped or running, or is the working or root directory.
    Filesystem(Number),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Process(pub u32);

/// Every process but the plugin.
pub fn others() -> impl Iterator<Item = Process> {
    let ids = entries("/proc".into()).filter_map(|path| file_name(&path)?.parse().ok());
    ids.filter(|id| *id != std::process::id()).map(Process)
}

pub fn find(usage: Use) -> Option<Process> {
    others().find(|process| process.has(usage))
}

impl Process {
    pub fn has(self, usage: Use) -> bool {
        let mut descriptors = entries(self.folder().join("fd"));
        // The link to an open file has the permissions that it was opened with.
        let is_open = |link: &Path, mode: u32, number| {
            link.symlink_metadata().is_ok_and(|link| link.permissions().mode() & mode != 0)
                && stat(link).is_some_and(|file| file.node_of == Some(number))
        };
        match usage {
            Use::Writer(number) => descriptors.any(|link| is_open(&link, WRITE, number)),
            Use::Device(number) => descriptors.any(|link| is_open(&link, READ | WRITE, number)),
            Use::Filesystem(number) => {
                let mut links = descriptors.chain(["cwd", "root", "exe"].map(|link| self.folder().join(link)));
                let table = self.mounts();
                let by_mount = |link: &Path| table.as_ref()?.device_of(mount_id(link)?);
                match table.as_ref().and_then(|table| table.btrfs_number(number)) {
                    // A file's own number is that of its subvolume.
                    Some(shown) => links.any(|link| by_mount(&link) == Some(number)) || self.maps(shown),
                    // XFS fails every stat once it has shut down. The file's mount can still be looked up.
                    None => {
                        links.any(|link| stat(&link).map(|file| file.on).or_else(|| by_mount(&link)) == Some(number))
                            || self.maps(number)
                    }
                }
            }
        }
    }

    /// Whether its mount namespace has the device's filesystem.
    pub fn sees(self, number: Number) -> bool {
        self.mounts().is_some_and(|table| table.has(number))
    }

    /// The kubelet names each pod's cgroup after the pod's uid, with underscores under systemd.
    pub fn is_in_pod(self, uid: &str) -> bool {
        let name = format!("pod{uid}");
        attribute(&self.folder(), "cgroup").is_some_and(|cgroups| cgroups.replace('_', "-").contains(&name))
    }

    pub fn name(self) -> String {
        attribute(&self.folder(), "comm").unwrap_or_default()
    }

    /// The process's parent, that one's parent, and so on.
    pub fn ancestors(self) -> impl Iterator<Item = Self> {
        let parent = |process: &Self| field(&process.folder().join("status"), "PPid:").filter(|id| *id != 0).map(Self);
        iter::successors(parent(&self), parent)
    }

    fn maps(self, Number(major, minor): Number) -> bool {
        let device = format!("{major:02x}:{minor:02x}");
        let maps = fs::read(self.folder().join("maps")).unwrap_or_default();
        String::from_utf8_lossy(&maps).lines().any(|line| line.split(' ').nth(3) == Some(&device))
    }

    fn mounts(self) -> Option<Table> {
        fs::read(self.folder().join("mountinfo")).ok().map(|text| Table::parse(&text))
    }

    fn folder(self) -> PathBuf {
        format!("/proc/{}", self.0).into()
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "process {} ({})", self.0, self.name().escape_debug())
    }
}

/// The id of the mount that the file is on.
fn mount_id(link: &Path) -> Option<u32> {
    let file = open_path(link)?;
    field(format!("/proc/self/fdinfo/{}", file.as_raw_fd()).as_ref(), "mnt_id:")
}

fn field(file: &Path, key: &str) -> Option<u32> {
    let text = fs::read(file).ok()?;
    String::from_utf8_lossy(&text).lines().find_map(|line| line.strip_prefix(key)?.trim().parse().ok())
}

struct Stat {
    /// The device of the file's filesystem.
    on: Number,
    /// The block device that the file stands for.
    node_of: Option<Number>,
}

/// A file's identity from the kernel's cache, since the file may be on a server that does not answer.
#[cfg(target_os = "linux")]
fn stat(path: &Path) -> Option<Stat> {
    use rustix::fs::{AtFlags, CWD, FileType, StatxFlags, statx};
    let file = statx(CWD, path, AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE).ok()?;
    let is_block = FileType::from_raw_mode(file.stx_mode.into()) == FileType::BlockDevice;
    let node_of = is_block.then_some(Number(file.stx_rdev_major, file.stx_rdev_minor));
    Some(Stat { on: Number(file.stx_dev_major, file.stx_dev_minor), node_of })
}

/// Refers to the file without asking its filesystem anything.
#[cfg(target_os = "linux")]
fn open_path(path: &Path) -> Option<std::os::fd::OwnedFd> {
    use rustix::fs::{Mode, OFlags, open};
    open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()
}

#[cfg(not(target_os = "linux"))]
fn stat(_: &Path) -> Option<Stat> {
    None
}

#[cfg(not(target_os = "linux"))]
fn open_path(_: &Path) -> Option<std::os::fd::OwnedFd> {
    None
}
