//! The kernel's mount table, and mounting and unmounting.
//!
//! The table is what says whether a path is mounted: looking at the path fails once its filesystem has.

use std::{
    ffi::{OsStr, OsString},
    fs::{self, DirBuilder, File},
    io,
    os::unix::{ffi::OsStringExt, fs::DirBuilderExt},
    path::{Path, PathBuf},
};

use tracing::warn;

use crate::{
    btrfs,
    device::{Device, Number},
    error::{Error, Result},
    filesystem::Filesystem,
    platform::HostPaths,
    request::MountOptions,
    tool::{Tool, blocking},
};

const TABLE: &str = "/proc/self/mountinfo";
/// The options for a plain mount: no helper programs, no mtab, and no look at the paths before the system call.
const PLAIN: [&str; 3] = ["--internal-only", "--no-mtab", "--no-canonicalize"];

#[derive(Clone, Debug, PartialEq)]
pub struct Mount {
    id: u32,
    pub path: PathBuf,
    /// The device under the filesystem. For a bound device node, that is the one under /dev.
    pub device: Device,
    /// The number that the kernel shows for the filesystem. Only for btrfs is that not its device's.
    shown_number: Number,
    /// What part of the filesystem is mounted.
    root: PathBuf,
    pub filesystem: Option<Filesystem>,
    pub read_only: bool,
    /// The kernel has stopped the filesystem, or its writes, after an error.
    halted: bool,
}

impl Mount {
    fn parse(line: &[u8]) -> Option<Self> {
        let fields: Vec<&[u8]> = line.split(|&byte| byte == b' ').collect();
        let text = |index: usize| fields.get(index).map(|field| String::from_utf8_lossy(field));
        let has = |index, option| text(index).is_some_and(|options| options.split(',').any(|each| each == option));
        let dash = fields.iter().position(|field| field == b"-")?;
        let number = text(2)?;
        let (major, minor) = number.split_once(':')?;
        let shown_number = Number(major.parse().ok()?, minor.parse().ok()?);
        let (filesystem, source) = (Filesystem::named(&text(dash + 1)?), unescape(fields.get(dash + 2)?));
        let number = match filesystem {
            Some(Filesystem::Btrfs) => btrfs::device_number(&source).unwrap_or(shown_number),
            _ => shown_number,
        };
        let read_only = has(5, "ro");
        Some(Self {
            id: text(0)?.parse().ok()?,
            path: unescape(fields.get(4)?),
            device: Device { path: source, number },
            shown_number,
            root: unescape(fields.get(3)?),
            filesystem,
            read_only,
            halted: has(dash + 3, "shutdown") || has(dash + 3, "emergency_ro") || (has(dash + 3, "ro") && !read_only),
        })
    }

    /// Whether this is a filesystem on `device` that still answers.
    pub async fn serves(&self, device: &Device) -> bool {
        let path = self.path.clone();
        let answers = move || fs::read_dir(path).and_then(|mut entries| entries.next().transpose()).is_ok();
        self.device.number == device.number && !self.halted && blocking(answers).await
    }

    /// The device whose node is bound here, for a raw block volume.
    pub fn bound_device(&self) -> Option<Device> {
        self.root.file_name().and_then(|_| Device::at(&self.path).ok())
    }

    /// Whether what is bound here has been removed since, as a device's node is with its disk.
    pub fn is_orphan(&self) -> bool {
        self.root.as_os_str().as_encoded_bytes().ends_with(b"//deleted")
    }

    /// Where a bound device's node is, or was.
    pub fn origin(&self, host: &HostPaths) -> PathBuf {
        host.dev.join(self.name().unwrap_or_default())
    }

    fn name(&self) -> Option<&OsStr> {
        if self.is_orphan() { self.root.parent()?.file_name() } else { self.root.file_name() }
    }
}

pub struct Table(Vec<Mount>);

impl Table {
    pub fn read() -> Result<Self> {
        let read = || fs::read(TABLE).map_err(Error::io("read", TABLE.as_ref()));
        // A read that overlaps a change can skip lines.
        let mut text = read()?;
        for _ in 0..50 {
            let again = read()?;
            if again == text {
                return Ok(Self::parse(&text));
            }
            text = again;
        }
        Err(Error::io("read", TABLE.as_ref())(io::Error::other("it keeps changing")))
    }

    pub fn parse(mountinfo: &[u8]) -> Self {
        Self(mountinfo.split(|&byte| byte == b'\n').filter_map(Mount::parse).collect())
    }

    /// Whether a filesystem on the device with this number is mounted.
    pub fn has(&self, number: Number) -> bool {
        self.0.iter().any(|mount| mount.device.number == number)
    }

    /// The number that the kernel shows for the btrfs filesystem on the device with this number, if one is mounted.
    pub fn btrfs_number(&self, number: Number) -> Option<Number> {
        let mount = self.0.iter().find(|mount| mount.device.number == number)?;
        Some(mount.shown_number).filter(|shown| *shown != number)
    }

    /// The device under the mount with this id.
    pub fn device_of(&self, id: u32) -> Option<Number> {
        self.0.iter().find(|mount| mount.id == id).map(|mount| mount.device.number)
    }

    /// The topmost mount at `path`.
    pub fn at(&self, path: &Path) -> Option<&Mount> {
        self.0.iter().rfind(|mount| mount.path == path)
    }

    pub fn below(&self, folder: &Path) -> impl Iterator<Item = &Mount> {
        self.0.iter().filter(move |mount| mount.path.starts_with(folder))
    }

    /// The mounts of the filesystem on `device`.
    pub fn of(&self, device: &Device) -> impl Iterator<Item = &Mount> {
        self.0.iter().filter(|mount| mount.device.number == device.number)
    }

    /// The mounts of the node of `device`.
    pub fn binding(&self, device: &Device) -> impl Iterator<Item = &Mount> {
        // The name is compared first, so as not to touch other mounts, which may hang.
        let named = self.0.iter().filter(|mount| mount.name() == device.path.file_name());
        named.filter(|mount| mount.bound_device().is_some_and(|bound| bound.number == device.number))
    }

    /// The other mounts of the same file or folder.
    pub fn twins(&self, of: &Mount) -> impl Iterator<Item = &Mount> {
        self.of(&of.device).filter(|mount| mount.root == of.root && mount.path != of.path)
    }
}

pub async fn mount(device: &Device, kind: Filesystem, options: &MountOptions, path: &Path) -> Result<()> {
    make_folder(path)?;
    let mut list = options.text();
    if kind == Filesystem::Xfs {
        // A clone has the UUID of its source, and so does a disk's own stale mount.
        list.push_str(",nouuid");
    }
    let tool = Tool::new("mount", &PLAIN).arg("--types").arg(kind.name()).arg("--options").arg(list);
    // Without this flag, mount falls back to read-only on a device that refuses writes.
    let tool = tool.arg(if options.read_only() { "--read-only" } else { "--read-write" });
    tool.arg("--source").arg(&device.path).arg("--target").arg(path).hiding(options.values()).run().await?;
    // With `nofail`, mount can succeed and do nothing. The pod would then write to the node's own disk.
    match Table::read()?.at(path) {
        Some(mount) if mount.device.number == device.number => Ok(()),
        _ => Err(Error::NotStaged(path.into())),
    }
}

pub async fn bind(source: &Path, target: &Path) -> Result<()> {
    Tool::new("mount", &PLAIN).arg("--bind").arg(source).arg(target).run().await
}

/// A new mount reaches the host with the flags of its source, but a later change of flags does not reach it at all.
/// So the source is a bind that is read-only already.
pub async fn bind_read_only(source: &Path, target: &Path) -> Result<()> {
    let step = step_to(target);
    let bound = async {
        make_folder(&step)?;
        bind(source, &step).await?;
        make_read_only(&step).await?;
        bind(&step, target).await
    };
    bound.await.and(clear(&step).await)
}

/// Where a crash can leave the first of those two binds.
pub fn step_to(target: &Path) -> PathBuf {
    let mut path = target.as_os_str().to_owned();
    path.push(".read-only");
    path.into()
}

/// Makes a mount read-only. Given only the target, mount keeps its other flags, such as noexec.
pub async fn make_read_only(target: &Path) -> Result<()> {
    Tool::new("mount", &PLAIN).arg("--options").arg("remount,bind,ro").arg("--target").arg(target).run().await
}

/// Whether `other` is a mount of its own. Where the kubelet's folder is itself a shared bind mount, each mount in it
/// shows a second time under the original. Such a copy ends as the staging path does, and goes with it.
pub fn is_apart(other: &Path, staging: &Path) -> bool {
    !other.iter().rev().take(3).eq(staging.iter().rev().take(3))
}

/// Whether it is certain that nothing is mounted at `path`.
pub fn is_clear(path: &Path) -> bool {
    Table::read().is_ok_and(|table| table.at(path).is_none())
}

/// Unmounts all that is at `path`, and removes it. Never lazily: that would hide a writer, not stop it.
pub async fn clear(path: &Path) -> Result<()> {
    while Table::read()?.at(path).is_some() {
        Tool::new("umount", &PLAIN).arg(path).run().await?;
    }
    // This also takes away the copies of the mount that containers with a view of the host were born with.
    let removed = fs::symlink_metadata(path).and_then(|entry| match entry.is_file() && entry.len() == 0 {
        true => fs::remove_file(path),
        false => fs::remove_dir(path),
    });
    match removed {
        Err(error) if error.kind() != io::ErrorKind::NotFound => warn!("left {} in place: {error}", path.display()),
        _ => {}
    }
    Ok(())
}

pub fn make_folder(path: &Path) -> Result<()> {
    refuse_link(path)?;
    DirBuilder::new().recursive(true).mode(0o750).create(path).map_err(Error::io("create", path))
}

pub fn make_file(path: &Path) -> Result<()> {
    refuse_link(path)?;
    path.parent().map_or(Ok(()), make_folder)?;
    File::options().create(true).append(true).open(path).map(drop).map_err(Error::io("create", path))
}

/// The mount would land where the link leads, and not be found again.
fn refuse_link(path: &Path) -> Result<()> {
    if path.is_symlink() {
        Err(Error::Invalid(format!("{} is a symbolic link; remove it", path.display())))
    } else {
        Ok(())
    }
}

/// The table writes a space, a tab, a newline or a backslash as a backslash and three octal digits.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::new();
    while let [first, rest @ ..] = field {
        let escaped = rest.get(..3).filter(|_| *first == b'\\');
        let escaped = escaped.and_then(|digits| u8::from_str_radix(str::from_utf8(digits).ok()?, 8).ok());
        bytes.push(escaped.unwrap_or(*first));
        field = if escaped.is_some() { &rest[3..] } else { rest };
    }
    OsString::from_vec(bytes).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_of_the_table_is_read_with_its_escapes_and_optional_fields() {
        let line = br"36 35 8:32 / /a\040b\134c ro,noatime shared:1 master:2 - xfs /dev/sdc rw,nouuid";
        let mount = Mount::parse(line).unwrap();
        assert_eq!(mount.path, Path::new(r"/a b\c"));
        assert_eq!(mount.device, Device { path: "/dev/sdc".into(), number: Number(8, 32) });
        assert_eq!((mount.filesystem, mount.read_only, mount.halted), (Some(Filesystem::Xfs), true, false));
    }

    #[test]
    fn a_btrfs_mount_is_found_by_its_staged_device_even_after_that_has_left_dev() {
        let device = Device { path: "/dev/fenced-btrfs".into(), number: Number(8, 48) };
        btrfs::note_staged(&device);
        let table = Table::parse(b"36 35 0:77 / /m rw - btrfs /dev/fenced-btrfs rw");
        assert_eq!((table.of(&device).count(), table.btrfs_number(device.number)), (1, Some(Number(0, 77))));
    }

    #[test]
    fn a_bound_node_keeps_its_name_after_its_disk_has_gone() {
        let seen = |root: &str| {
            let mount = Mount::parse(format!("1 2 0:5 {root} /m rw - devtmpfs udev rw").as_bytes()).unwrap();
            (mount.name() == Some("sdc".as_ref()), mount.is_orphan())
        };
        assert_eq!([seen("/sdc"), seen("/sdc//deleted")], [(true, false), (true, true)]);
    }

    #[test]
    fn a_filesystem_that_the_kernel_has_stopped_is_told_from_a_read_only_one() {
        let halted = |ours: &str, kernels: &str| {
            Mount::parse(format!("1 2 8:0 / /m {ours} - ext4 /dev/sda {kernels}").as_bytes()).unwrap().halted
        };
        assert!(halted("rw", "ro") && halted("rw", "rw,emergency_ro") && halted("rw", "rw,shutdown"));
        assert!(!halted("ro", "ro") && !halted("rw", "rw,errors=remount-ro"));
    }
}
