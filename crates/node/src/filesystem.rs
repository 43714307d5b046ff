//! The filesystems that we mount, and the tools that make, check and grow them.

use std::{fmt, fs::File, os::unix::fs::FileExt, path::Path};

use tracing::{info, warn};

use crate::{
    error::{Error, Result},
    tool::{Tool, blocking},
};

/// The offset of `s_state` in an ext superblock.
const EXT_STATE_AT: u64 = 1024 + 58;
const EXT_VALID: u8 = 1;
const EXT_ERRORS: u8 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filesystem {
    Ext2,
    Ext3,
    Ext4,
    Xfs,
}

impl Filesystem {
    pub fn named(name: &str) -> Option<Self> {
        [Self::Ext2, Self::Ext3, Self::Ext4, Self::Xfs].into_iter().find(|kind| kind.name().eq_ignore_ascii_case(name))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Ext2 => "ext2",
            Self::Ext3 => "ext3",
            Self::Ext4 => "ext4",
            Self::Xfs => "xfs",
        }
    }

    pub fn is_ext(self) -> bool {
        self != Self::Xfs
    }

    pub async fn make(self, device: &Path) -> Result<()> {
        // No blocks are kept for root: a volume has no system to rescue.
        let flags: &[&str] = if self.is_ext() { &["-q", "-F", "-m0"] } else { &["-q", "-f"] };
        Tool::new(&format!("mkfs.{self}"), flags).arg(device).run().await
    }

    /// Makes the repairs that are safe without a person. XFS does that itself when it is mounted.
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
        match self.is_ext() {
            true => Tool::new("resize2fs", &[]).arg(device).run().await,
            false => Tool::new("xfs_growfs", &["-d"]).arg(mounted_at).run().await,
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
