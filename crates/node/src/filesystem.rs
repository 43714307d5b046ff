//! The filesystems that we mount, and the tools that make, check and grow them.

use std::{fmt, fs::File, os::unix::fs::FileExt, path::Path};

use tokio::sync::Semaphore;
use tracing::{info, warn};

use crate::{
    error::{Error, Result},
    tool::{Tool, blocking},
};

/// The offset of `s_state` in an ext superblock.
const EXT_STATE_AT: u64 = 1024 + 58;
const EXT_VALID: u8 = 1;
const EXT_ERRORS: u8 = 2;

/// The formats that may run at once. Those of large disks take much memory.
static FORMATS: Semaphore = Semaphore::const_new(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filesystem {
    Ext2,
    Ext3,
    Ext4,
    Xfs,
    Btrfs,
}

impl Filesystem {
    pub fn named(name: &str) -> Option<Self> {
        [Self::Ext2, Self::Ext3, Self::Ext4, Self::Xfs, Self::Btrfs]
            .into_iter()
            .find(|kind| kind.name().eq_ignore_ascii_case(name))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Ext2 => "ext2",
            Self::Ext3 => "ext3",
            Self::Ext4 => "ext4",
            Self::Xfs => "xfs",
            Self::Btrfs => "btrfs",
        }
    }

    fn is_ext(self) -> bool {
        matches!(self, Self::Ext2 | Self::Ext3 | Self::Ext4)
    }

    /// Whether a volume that asks for this filesystem can use `found`. The ext filesystems serve for each other.
    pub fn accepts(self, found: Self) -> bool {
        self == found || (self.is_ext() && found.is_ext())
    }

    pub async fn make(self, device: &Path) -> Result<()> {
        let _permit = FORMATS.acquire().await;
        // No blocks are kept for root: a volume has no system to rescue.
        let flags: &[&str] = if self.is_ext() { &["-q", "-F", "-m0"] } else { &["-q", "-f"] };
        Tool::new(&format!("mkfs.{self}"), flags).arg(device).run().await
    }

    /// Makes the repairs that are safe without a person. XFS and btrfs do that themselves when they are mounted.
    pub async fn check(self, device: &Path) -> Result<()> {
        if !self.is_ext() {
            return Ok(());
        }
        let output = Tool::new("e2fsck", &["-p"]).arg(device).output().await?;
        match output.status.code() {
            Some(0) => {}
            Some(1..=3) => info!("repaired {}: {}", device.display(), output.summary_line()),
            // Such as a feature that is newer than the tool. The kernel may know it, and refuses it if not.
            Some(8..) if is_clean(device).await? => {
                warn!("could not check {}: {}", device.display(), output.summary_line())
            }
            Some(_) => return Err(Error::Damaged { device: device.into(), output: output.summary_line() }),
            None => return Err(Error::Tool { program: "e2fsck".into(), output: output.summary_line() }),
        }
        Ok(())
    }

    /// Grows it to fill its device, if it does not. Only ever while mounted, when a crash cannot harm it.
    pub async fn grow(self, device: &Path, mounted_at: &Path) -> Result<()> {
        match self {
            Self::Ext2 | Self::Ext3 | Self::Ext4 => Tool::new("resize2fs", &[]).arg(device).run().await,
            Self::Xfs => Tool::new("xfs_growfs", &["-d"]).arg(mounted_at).run().await,
            Self::Btrfs => Tool::new("btrfs", &["filesystem", "resize", "max"]).arg(mounted_at).run().await,
        }
    }
}

/// Whether an ext filesystem's superblock says that it needs no check.
async fn is_clean(device: &Path) -> Result<bool> {
    let (path, mut state) = (device.to_owned(), [0]);
    let read = blocking(move || File::open(path)?.read_exact_at(&mut state, EXT_STATE_AT).map(|()| state[0])).await;
    let state = read.map_err(|cause| Error::Unreadable { device: device.into(), cause: cause.to_string() })?;
    Ok(state & (EXT_VALID | EXT_ERRORS) == EXT_VALID)
}

impl fmt::Display for Filesystem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
