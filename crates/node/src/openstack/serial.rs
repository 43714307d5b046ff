//! Finds a volume's device. Nova gives each disk its volume's id as the serial, of which virtio keeps 20 characters.
//!
//! The kernel's own view comes first. The udev links, which can be missing, late or stale, serve where it has none.

use std::{
    collections::BTreeSet,
    fs, io,
    path::{Path, PathBuf},
};

use diskmoor_types::DiskId;

use crate::{
    device::write_sysfs,
    error::{Error, Result},
    platform::HostPaths,
    sysfs::{attribute, entries, file_name},
};

const SHORT: usize = 20;
const LINK_PREFIXES: [&str; 2] = ["virtio-", "scsi-0QEMU_QEMU_HARDDISK_"];

pub fn is_id(text: &str) -> bool {
    text.parse::<uuid::fmt::Hyphenated>().is_ok()
}

/// `volume` has to be an id.
pub fn find(host: &HostPaths, volume: &DiskId) -> Result<PathBuf> {
    let (id, blocks) = (volume.as_str(), host.sys.join("block"));
    // ESXi puts the id in the world wide name.
    let wwn = id.replace('-', "");
    let is_it = |block: &Path| {
        serial(block).is_some_and(|serial| serial == id || serial == id[..SHORT])
            || attribute(block, "device/wwid").is_some_and(|wwid| wwid == format!("naa.{wwn}"))
    };
    let works =
        |block: &Path| attribute(block, "device/state").is_none_or(|state| state == "running" || state == "live");
    // A SCSI disk's serial is cached, and another volume may have taken its place on the bus unnoticed.
    let still_is = |block: &Path| {
        write_sysfs(&block.join("device/rescan"), "1");
        is_it(block)
    };
    let shown = entries(blocks.clone()).filter(|block| works(block) && is_it(block) && still_is(block));
    let mut devices: BTreeSet<PathBuf> =
        shown.filter_map(|block| fs::canonicalize(host.dev.join(file_name(&block)?)).ok()).collect();
    if devices.is_empty() {
        let links =
            LINK_PREFIXES.iter().flat_map(|prefix| [id, &id[..SHORT]].map(|serial| format!("{prefix}{serial}")));
        let links = links.chain([format!("wwn-0x{wwn}")]);
        devices.extend(links.filter_map(|link| fs::canonicalize(host.dev.join("disk/by-id").join(link)).ok()));
        devices.retain(|device| {
            file_name(device).map(|name| blocks.join(name)).is_some_and(|it| works(&it) && is_nameless(&it))
        });
    }
    if devices.len() > 1 {
        let names = devices.iter().filter_map(|device| file_name(device)).collect::<Vec<_>>().join(", ");
        return Err(Error::SharedSerial { volume: volume.clone(), names });
    }
    devices.pop_first().ok_or_else(|| Error::NoSerial(volume.clone()))
}

/// Whether the device is a Cinder volume, whose content is its user's.
pub fn is_volume(host: &HostPaths, device: &Path) -> bool {
    let Some(name) = file_name(device) else { return false };
    let partition_of = |block: &PathBuf| block.join(&name).join("partition").exists();
    let block = entries(host.sys.join("block")).find(partition_of).unwrap_or(host.sys.join("block").join(&name));
    serial(&block).is_some_and(|serial| is_id(&serial) || is_id(&format!("{serial}000-000000000000")))
}

/// Whether the kernel has nothing to say of who the disk is. A read that fails is not that.
fn is_nameless(block: &Path) -> bool {
    let failed = |file| fs::read(block.join(file)).is_err_and(|error| error.kind() != io::ErrorKind::NotFound);
    serial(block).is_none()
        && !["serial", "device/serial", "device/vpd_pg80"].into_iter().any(failed)
        && attribute(block, "device/wwid").is_none_or(|wwid| !wwid.starts_with("naa."))
}

/// The serial number of a virtio, an NVMe or a SCSI disk.
fn serial(block: &Path) -> Option<String> {
    // The page begins with four bytes of header.
    let page = || Some(String::from_utf8_lossy(fs::read(block.join("device/vpd_pg80")).ok()?.get(4..)?).into_owned());
    let text = attribute(block, "serial").or_else(|| attribute(block, "device/serial")).or_else(page)?;
    Some(text.trim_matches(|c: char| c == '\0' || c.is_whitespace()).to_lowercase()).filter(|text| !text.is_empty())
}
