//! Volumes that hold data: a sparse file for each volume and snapshot, and a loop device for each attachment.
//!
//! Every server has a folder that stands for its `/dev`, with the links that udev would make there.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use super::{Bus, drive, model::ServerRow};
use crate::{
    Result,
    backing::{device::LoopDevice, sparse},
    config::folder,
};

pub(super) struct Guests {
    dir: PathBuf,
    /// The devices, by server and volume, each with its links.
    devices: BTreeMap<(String, String), (LoopDevice, [PathBuf; 2])>,
    /// A failure here is this machine's and not the cloud's, so the test is told of it and the client is not.
    pub failures: Vec<String>,
}

/// Slot 0 is `vda`, and 26 is `vdaa`.
pub(super) fn disk_name(bus: Bus, slot: usize) -> String {
    let letter = char::from(b'a' + (slot % 26) as u8);
    match slot / 26 {
        0 => format!("{}d{letter}", if bus == Bus::Virtio { 'v' } else { 's' }),
        rounds => format!("{}{letter}", disk_name(bus, rounds - 1)),
    }
}

impl Guests {
    pub fn new(dir: &Path) -> Result<Self> {
        folder(&dir.join("volumes"))?;
        Ok(Self { dir: folder(dir)?, devices: BTreeMap::new(), failures: Vec::new() })
    }

    /// The file of a volume or a snapshot.
    pub fn file(&self, id: &str) -> PathBuf {
        self.dir.join("volumes").join(id)
    }

    pub fn dev_root(&self, server: &str) -> PathBuf {
        self.dir.join("servers").join(server)
    }

    pub fn add_server(&mut self, server: &ServerRow) {
        let dev = self.dev_root(&server.id);
        let make = || {
            fs::create_dir_all(dev.join("disk/by-id"))?;
            if server.spec.config_drive {
                fs::write(dev.join("sr0"), drive::image(server))?;
                fs::create_dir(dev.join("disk/by-label"))?;
                symlink("../../sr0", dev.join("disk/by-label").join(drive::LABEL))?;
            }
            Ok(())
        };
        self.note("make the device folder of", &server.id, make());
    }

    pub fn create(&mut self, id: &str, size_gib: u32, source: Option<&str>) {
        let made = match source {
            Some(source) => sparse::copy(&self.file(source), &self.file(id)),
            None => File::create(self.file(id)).map(drop),
        };
        self.note("make the file of", id, made);
        self.grow(id, size_gib);
    }

    pub fn grow(&mut self, id: &str, size_gib: u32) {
        let sized =
            File::options().write(true).open(self.file(id)).and_then(|it| it.set_len(u64::from(size_gib) << 30));
        let mut devices = self.devices.iter().filter(|((_, volume), _)| volume == id);
        let grown = sized.and_then(|()| devices.try_for_each(|(_, (device, _))| device.grow()));
        self.note("set the size of", id, grown);
    }

    pub fn remove(&mut self, id: &str) {
        self.note("remove the file of", id, fs::remove_file(self.file(id)));
    }

    /// Gives a server with memory a device for each data volume that it really has, and takes all others away.
    pub fn follow(&mut self, server: &ServerRow) {
        let wanted = |volume: &str| server.status.has_memory() && server.has(volume);
        self.unplug(|id, volume| id == server.id && !wanted(volume));
        for mapping in server.mappings.iter().filter(|mapping| mapping.slot > 0 && wanted(&mapping.volume)) {
            if !self.devices.contains_key(&(server.id.clone(), mapping.volume.clone())) {
                let plugged = self.plug(server, &mapping.volume, mapping.slot);
                self.note("set up a loop device (which takes root) for", &mapping.volume, plugged);
            }
        }
    }

    fn plug(&mut self, server: &ServerRow, volume: &str, slot: usize) -> io::Result<()> {
        let name = disk_name(server.spec.bus, slot + usize::from(server.spec.misleading_names));
        let by_id = match server.spec.bus {
            Bus::Virtio => format!("disk/by-id/virtio-{volume:.20}"),
            Bus::Scsi => format!("disk/by-id/scsi-0QEMU_QEMU_HARDDISK_{volume}"),
        };
        let links = [by_id, name.clone()].map(|link| self.dev_root(&server.id).join(link));
        let device = LoopDevice::on(&self.file(volume))?;
        symlink(device.path(), &links[1])?;
        symlink(Path::new("../..").join(name), &links[0])?;
        self.devices.insert((server.id.clone(), volume.into()), (device, links));
        Ok(())
    }

    fn unplug(&mut self, chosen: impl Fn(&str, &str) -> bool) {
        let gone: Vec<_> = self.devices.extract_if(.., |(server, volume), _| chosen(server, volume)).collect();
        for ((_, volume), (device, links)) in gone {
            // The links go first, because the device's number may be given out again as soon as it is free.
            let unlinked = links.iter().try_for_each(fs::remove_file);
            self.note("cut off", &volume, device.cut_off().and(unlinked));
        }
    }

    fn note(&mut self, action: &str, id: &str, outcome: io::Result<()>) {
        if let Err(error) = outcome {
            tracing::error!("cannot {action} {id}: {error}");
            self.failures.push(format!("cannot {action} {id}: {error}"));
        }
    }
}

impl Drop for Guests {
    fn drop(&mut self) {
        self.unplug(|_, _| true);
    }
}
