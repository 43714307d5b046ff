//! A block device: its size, its buffers, its partitions and who holds it.

use std::{
    fmt,
    fs::{self, File},
    io::{self, Seek, SeekFrom, Write},
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
};

use rustix::{
    fs::{Mode, OFlags},
    io::Errno,
};
use serde::{Deserialize, Serialize};
use tracing::{debug, warn};

use crate::{
    error::{Error, Result},
    mounts::Table,
    platform::HostPaths,
    sysfs,
    tool::{Tool, blocking},
};

/// The kernel's major and minor number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Number(pub u32, pub u32);

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.0, self.1)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Device {
    pub path: PathBuf,
    pub number: Number,
}

impl Device {
    pub fn at(path: &Path) -> Result<Self> {
        let node = fs::metadata(path).map_err(Error::io("find the device", path))?;
        if !node.file_type().is_block_device() {
            return Err(Error::io("use", path)(io::Error::other("it is not a block device")));
        }
        Ok(Self {
            path: path.into(),
            number: Number(rustix::fs::major(node.rdev() as _), rustix::fs::minor(node.rdev() as _)),
        })
    }

    /// Whether the path still leads to the device that it led to.
    pub fn exists(&self) -> bool {
        Self::at(&self.path).is_ok_and(|now| now == *self)
    }

    /// A number that the kernel gives to no other disk until it restarts. Linux has it since 5.15.
    pub fn sequence(&self) -> Option<u64> {
        self.attribute("diskseq").or_else(|| self.attribute("../diskseq"))?.parse().ok()
    }

    pub fn attribute(&self, name: &str) -> Option<String> {
        sysfs::attribute(&self.in_kernel(), name)
    }

    pub fn is_read_only(&self) -> bool {
        self.attribute("ro").as_deref() == Some("1")
    }

    /// The partitions that the kernel knows of.
    pub fn partitions(&self) -> Vec<Self> {
        let numbers = sysfs::entries(self.in_kernel()).filter_map(|entry| sysfs::attribute(&entry, "partition"));
        numbers.filter_map(|number| self.partition(number.parse().ok()?).ok()).collect()
    }

    /// Whether this is `whole` or one of its partitions.
    pub fn is_on(&self, whole: &Self, host: &HostPaths) -> bool {
        let parent = fs::read_to_string(self.in_sysfs(host).join("../dev"));
        self.number == whole.number || parent.is_ok_and(|number| number.trim() == whole.number.to_string())
    }

    /// Has the kernel drop a SCSI device. What still has it open can then reach no disk.
    pub async fn remove(&self, host: &HostPaths) -> Result<()> {
        let file = self.in_sysfs(host).join("device/delete");
        blocking(move || fs::write(&file, "1").map_err(Error::io("write to", &file))).await
    }

    pub fn partition(&self, number: u32) -> Result<Self> {
        let mut name = self.path.clone().into_os_string();
        let separator = if name.to_string_lossy().ends_with(|c: char| c.is_ascii_digit()) { "p" } else { "" };
        name.push(format!("{separator}{number}"));
        Self::at(name.as_ref()).map_err(|_| Error::NoPartition { device: self.path.clone(), number })
    }

    /// The table may have changed since a replica's kernel read it. This fails while a partition is in use.
    pub async fn reread_partitions(&self) {
        if let Err(error) = self.blockdev("--rereadpt").await {
            debug!("kept the partition table of {}: {error}", self.path.display());
        }
    }

    /// Drops the blocks that this kernel has cached, which another node may have rewritten since.
    pub async fn flush(&self) -> Result<()> {
        self.blockdev("--flushbufs").await.map_err(|error| match error {
            Error::Tool { output, .. } => Error::Unreadable { device: self.path.clone(), cause: output },
            other => other,
        })
    }

    pub async fn set_read_only(&self, read_only: bool) -> Result<()> {
        self.blockdev(if read_only { "--setro" } else { "--setrw" }).await
    }

    /// Has the kernel ask the disk for its size again.
    pub async fn refresh_size(&self, host: &HostPaths) {
        let folder = self.in_sysfs(host).join("device");
        blocking(move || ["rescan", "rescan_controller"].iter().for_each(|name| write_sysfs(&folder.join(name), "1")))
            .await;
    }

    pub fn is_partition(&self, host: &HostPaths) -> bool {
        self.in_sysfs(host).join("partition").exists()
    }

    pub async fn size(&self) -> Result<u64> {
        let path = self.path.clone();
        let size = blocking(move || File::open(path)?.seek(SeekFrom::End(0))).await;
        size.map_err(Error::io("measure", &self.path))
    }

    /// Whether a filesystem in any mount namespace, or a program such as mkfs, has the device to itself.
    pub async fn is_held(&self) -> Result<bool> {
        let (path, flags) = (self.path.clone(), OFlags::RDONLY | OFlags::EXCL | OFlags::CLOEXEC);
        match blocking(move || rustix::fs::open(path, flags, Mode::empty()).map(drop)).await {
            Err(Errno::BUSY) => Ok(true),
            // The kernel looks for a holder before it asks the disk anything.
            Ok(()) | Err(Errno::NOENT | Errno::NXIO | Errno::NODEV | Errno::IO) => Ok(false),
            #[cfg(target_os = "linux")]
            Err(Errno::NOMEDIUM) => Ok(false),
            Err(cause) => Err(Error::Unreadable { device: self.path.clone(), cause: cause.to_string() }),
        }
    }

    /// Fails, naming the mount if it can, while the device is held.
    pub async fn check_free(&self) -> Result<()> {
        if !self.is_held().await? {
            return Ok(());
        }
        Err(match Table::read()?.of(self).next() {
            Some(mount) => Error::MountedElsewhere { device: self.path.clone(), path: mount.path.clone() },
            None => match sysfs::entries(self.in_kernel().join("holders")).find_map(|it| sysfs::file_name(&it)) {
                Some(holder) => Error::InUse { device: self.path.clone(), user: format!("the device {holder}") },
                None => Error::Held(self.path.clone()),
            },
        })
    }

    /// The device's folder in sysfs. Like its number, that is the running kernel's, wherever the buses are looked for.
    fn in_kernel(&self) -> PathBuf {
        format!("/sys/dev/block/{}", self.number).into()
    }

    pub fn in_sysfs(&self, host: &HostPaths) -> PathBuf {
        host.sys.join(format!("dev/block/{}", self.number))
    }

    async fn blockdev(&self, flag: &str) -> Result<()> {
        Tool::new("blockdev", &[flag]).arg(&self.path).run().await
    }
}

/// Writes to a sysfs file, if the device has it.
pub fn write_sysfs(file: &Path, text: &str) {
    match File::options().write(true).open(file).and_then(|mut file| file.write_all(text.as_bytes())) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            warn!("cannot write to {}: {error}; the plugin needs a writable /sys", file.display());
        }
        _ => {}
    }
}
