//! Finds the device at a LUN on an Azure VM's SCSI or NVMe bus.
//!
//! The kernel's own view comes first. The udev links, which can be missing or late, serve where it shows nothing.

use std::{
    fs,
    path::{Path, PathBuf},
};

use diskmoor_types::Lun;

use crate::{
    error::{Error, Result},
    platform::HostPaths,
    sysfs::{attribute, entries, file_name},
};

/// How the ids of the SCSI controllers for data disks begin. The OS and temporary disks, which also have LUNs 0 and
/// 1, are on `f8b3781a`.
const DATA_CONTROLLERS: [&str; 3] = ["f8b3781b", "f8b3781c", "f8b3781d"];
/// Local NVMe disks have another model.
const REMOTE_NVME_MODEL: &str = "MSFT NVMe Accelerator v1.0";
/// Namespace 1 is the OS disk.
const FIRST_DATA_NAMESPACE: u32 = 2;

/// A disk that the kernel shows.
struct KernelDisk {
    name: String,
    /// None for one that is not a data disk.
    lun: Option<Lun>,
    works: bool,
}

pub fn find(host: &HostPaths, lun: Lun) -> Result<PathBuf> {
    let seen: Vec<KernelDisk> = scsi_disks(&host.sys).chain(nvme_disks(&host.sys)).collect();
    let names: Vec<&str> =
        seen.iter().filter(|disk| disk.works && disk.lun == Some(lun)).map(|disk| &*disk.name).collect();
    let device = match names[..] {
        [name] => fs::canonicalize(host.dev.join(name)).ok(),
        [] => [format!("data/by-lun/{lun}"), format!("scsi1/lun{lun}")]
            .iter()
            .filter_map(|link| fs::canonicalize(host.dev.join("disk/azure").join(link)).ok())
            // A link to a disk that the kernel has somewhere else is left over from an earlier one.
            .find(|device| !seen.iter().any(|disk| device.ends_with(&disk.name))),
        _ => return Err(Error::SeveralDevices { lun, names: names.join(", ") }),
    };
    device.ok_or(Error::NoDevice(lun))
}

/// The SCSI data disks at the LUN, working or not.
pub fn scsi_at(host: &HostPaths, lun: Lun) -> Vec<PathBuf> {
    let there = scsi_disks(&host.sys).filter(|disk| disk.lun == Some(lun));
    there.filter_map(|disk| fs::canonicalize(host.dev.join(disk.name)).ok()).collect()
}

fn scsi_disks(sys: &Path) -> impl Iterator<Item = KernelDisk> {
    entries(sys.join("bus/scsi/devices")).filter_map(|entry| {
        let name = file_name(&entries(entry.join("block")).next()?)?;
        let real = fs::canonicalize(&entry).ok()?;
        // Without a controller id the kernel has no opinion, and a link may decide.
        let controller = real.ancestors().find_map(|folder| attribute(folder, "device_id"))?;
        let is_data = DATA_CONTROLLERS.iter().any(|id| controller.trim_start_matches('{').starts_with(id))
            && attribute(&real, "model").is_some_and(|model| model.eq_ignore_ascii_case("Virtual Disk"));
        let works = attribute(&real, "state").is_none_or(|state| state == "running");
        // The entry is named host:channel:target:lun.
        let lun = file_name(&entry)?.rsplit(':').next()?.parse().ok().map(Lun::new);
        Some(KernelDisk { name, lun: lun.filter(|_| is_data), works })
    })
}

fn nvme_disks(sys: &Path) -> impl Iterator<Item = KernelDisk> {
    // With multipath on, each namespace also has a hidden entry for its path, with no device node.
    let visible = entries(sys.join("block")).filter(|entry| attribute(entry, "hidden").as_deref() != Some("1"));
    visible.filter_map(|entry| {
        let namespace: u32 = attribute(&entry, "nsid")?.parse().ok()?;
        let model = attribute(&entry, "device/model")?;
        let is_remote = model == REMOTE_NVME_MODEL;
        // Likewise for a model that is newer than this code.
        if !is_remote && !model.contains("Direct Disk") {
            return None;
        }
        let lun = namespace.checked_sub(FIRST_DATA_NAMESPACE).and_then(|lun| lun.try_into().ok()).map(Lun::new);
        Some(KernelDisk { name: file_name(&entry)?, lun: lun.filter(|_| is_remote), works: true })
    })
}
