//! Reads the kernel's view of its buses. What cannot be read is not there.

use std::{
    fs,
    path::{Path, PathBuf},
};

use crate::{device::write_sysfs, platform::HostPaths};

/// Asks every controller to look for new disks.
pub fn rescan(host: &HostPaths) {
    entries(host.sys.join("class/scsi_host")).for_each(|scsi| write_sysfs(&scsi.join("scan"), "- - -"));
    entries(host.sys.join("class/nvme")).for_each(|nvme| write_sysfs(&nvme.join("rescan_controller"), "1"));
}

pub fn entries(folder: PathBuf) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

pub fn attribute(folder: &Path, name: &str) -> Option<String> {
    fs::read_to_string(folder.join(name)).ok().map(|text| text.trim().to_owned())
}

pub fn file_name(path: &Path) -> Option<String> {
    Some(path.file_name()?.to_str()?.to_owned())
}
