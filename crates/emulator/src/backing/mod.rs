//! Disks that hold data: a sparse file for each disk and snapshot, and a loop device for each attachment.
//!
//! Every VM has a folder that stands for its `/dev`, with the links that Azure's udev rules would make there.

pub(crate) mod device;
pub(crate) mod sparse;

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use device::LoopDevice;

use crate::{Error, Result, id::Id};

const BY_LUN: &str = "disk/azure/data/by-lun";

pub(crate) struct Backing {
    dir: PathBuf,
    /// The loop devices, by VM and LUN.
    devices: BTreeMap<(Id, u32), LoopDevice>,
    /// A failure here is this machine's and not the cloud's, so the test is told of it and the client is not.
    pub failures: Vec<String>,
}

impl Backing {
    pub fn new(dir: &Path) -> Result<Self> {
        let made = ["disks", "snapshots"].iter().try_for_each(|folder| fs::create_dir_all(dir.join(folder)));
        let absolute = made.and_then(|()| std::path::absolute(dir));
        let dir = absolute.map_err(|source| Error::Write { path: dir.into(), source })?;
        Ok(Self { dir, devices: BTreeMap::new(), failures: Vec::new() })
    }

    pub fn disk_file(&self, disk: &Id) -> PathBuf {
        self.dir.join(if disk.is_snapshot() { "snapshots" } else { "disks" }).join(file_name(disk))
    }

    pub fn dev_root(&self, vm: &Id) -> PathBuf {
        self.dir.join("vms").join(file_name(vm))
    }

    pub fn add_vm(&mut self, vm: &Id) {
        let made = fs::create_dir_all(self.dev_root(vm).join(BY_LUN));
        self.note("make the device folder of", vm, made);
    }

    /// A disk that is not `new` keeps its data, and its devices take on the size.
    pub fn write_disk(&mut self, disk: &Id, size_gib: u32, new: bool) {
        let file = File::options().write(true).create(true).truncate(new).open(self.disk_file(disk));
        self.note("make the file of", disk, file.and_then(|file| file.set_len(u64::from(size_gib) << 30)));
        if !new {
            self.note("grow the devices of", disk, self.devices.values().try_for_each(LoopDevice::grow));
        }
    }

    /// Each is a disk or a snapshot.
    pub fn copy(&mut self, from: &Id, to: &Id) {
        self.note("copy the data for", to, sparse::copy(&self.disk_file(from), &self.disk_file(to)));
    }

    pub fn remove_disk(&mut self, disk: &Id) {
        self.note("remove the file of", disk, fs::remove_file(self.disk_file(disk)));
    }

    pub fn plug(&mut self, vm: &Id, disk: &Id, lun: u32) {
        let plugged = LoopDevice::on(&self.disk_file(disk)).and_then(|device| {
            symlink(device.path(), self.link(vm, lun))?;
            self.devices.insert((vm.clone(), lun), device);
            Ok(())
        });
        self.note("set up a loop device (which takes root) for", disk, plugged);
    }

    pub fn unplug(&mut self, vm: &Id, lun: u32) {
        let Some(device) = self.devices.remove(&(vm.clone(), lun)) else { return };
        // The link goes first, because the device's number may be given out again as soon as it is free.
        let unlinked = fs::remove_file(self.link(vm, lun));
        self.note(&format!("cut off LUN {lun} of"), vm, device.cut_off().and(unlinked));
    }

    fn link(&self, vm: &Id, lun: u32) -> PathBuf {
        self.dev_root(vm).join(BY_LUN).join(lun.to_string())
    }

    fn note(&mut self, action: &str, id: &Id, outcome: io::Result<()>) {
        if let Err(error) = outcome {
            let failure = format!("cannot {action} {}: {error}", id.resource());
            tracing::error!("{failure}");
            self.failures.push(failure);
        }
    }
}

impl Drop for Backing {
    fn drop(&mut self) {
        for (vm, lun) in self.devices.keys().cloned().collect::<Vec<_>>() {
            self.unplug(&vm, lun);
        }
    }
}

/// The names in the id from its resource group on, such as `group+pool+0`. Azure allows no `+` in any of them.
fn file_name(id: &Id) -> String {
    let names = id.resource().split('/').skip(2).step_by(2);
    [id.group()].into_iter().chain(names).collect::<Vec<_>>().join("+").to_ascii_lowercase()
}
