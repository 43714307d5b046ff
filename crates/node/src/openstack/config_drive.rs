//! Reads one file from the config drive, an ISO 9660 image, through its Joliet names.
//!
//! It is not mounted: the node's kernel may lack the filesystem, and a crash would leave the mount behind.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::PathBuf,
};

use super::serial;
use crate::{metadata::MAX_BYTES, platform::HostPaths};

const SECTOR: usize = 2048;
/// The volume descriptors follow a system area. There are a handful.
const DESCRIPTORS: std::ops::Range<u64> = 16..32;
const SUPPLEMENTARY: &[u8] = b"\x02CD001";
const JOLIET_ESCAPE: &[u8] = b"%/";
const ESCAPES_AT: usize = 88;
const ROOT_RECORD_AT: usize = 156;
const NAME_AT: usize = 33;

/// Why the config drive cannot be used, as a clause.
#[derive(Debug, thiserror::Error)]
pub enum ConfigDriveError {
    #[error("there is none")]
    Missing,
    #[error("{}, which has its label, is a Cinder volume", .0.display())]
    IsVolume(PathBuf),
    #[error("{} cannot be opened: {}", .0.display(), .1)]
    Unopenable(PathBuf, std::io::Error),
    #[error("{} is no ISO 9660 image with {}", .0.display(), .1)]
    LacksFile(PathBuf, String),
    #[error("it does not describe a server")]
    NotAServer,
}

/// The contents of the file at `path` on the config drive.
pub fn read(host: &HostPaths, path: &str) -> Result<Vec<u8>, ConfigDriveError> {
    let labels = ["config-2", "CONFIG-2"].map(|label| host.dev.join("disk/by-label").join(label));
    let device = labels.iter().find_map(|link| fs::canonicalize(link).ok()).ok_or(ConfigDriveError::Missing)?;
    // A pod can give its own volume that label, and must not choose who the node is.
    if serial::is_volume(host, &device) {
        return Err(ConfigDriveError::IsVolume(device));
    }
    let image = File::open(&device).map_err(|error| ConfigDriveError::Unopenable(device.clone(), error))?;
    extract(&image, path).ok_or_else(|| ConfigDriveError::LacksFile(device, path.into()))
}

fn extract(image: &File, path: &str) -> Option<Vec<u8>> {
    let mut descriptors = DESCRIPTORS.map_while(|sector| load(image, sector, SECTOR));
    let joliet = descriptors.find(|it| it.starts_with(SUPPLEMENTARY) && it[ESCAPES_AT..].starts_with(JOLIET_ESCAPE))?;
    let root = content(image, &joliet[ROOT_RECORD_AT..])?;
    path.split('/').try_fold(root, |folder, wanted| {
        content(image, records(&folder).find(|record| name(record).is_some_and(|name| name == wanted))?)
    })
}

/// A record begins with its length and stays within a sector, whose rest is zeros.
fn records(folder: &[u8]) -> impl Iterator<Item = &[u8]> {
    folder.chunks(SECTOR).flat_map(|mut rest| {
        std::iter::from_fn(move || {
            let length = usize::from(*rest.first()?);
            let record;
            (record, rest) = rest.split_at_checked(length).filter(|_| length > NAME_AT)?;
            Some(record)
        })
    })
}

/// The name in a directory record, which is in UCS-2, perhaps with a version after a semicolon.
fn name(record: &[u8]) -> Option<String> {
    let (units, _) = record.get(NAME_AT..NAME_AT + usize::from(record[NAME_AT - 1]))?.as_chunks();
    let name = String::from_utf16(&Vec::from_iter(units.iter().copied().map(u16::from_be_bytes))).ok()?;
    name.split(';').next().map(Into::into)
}

fn content(image: &File, record: &[u8]) -> Option<Vec<u8>> {
    let number = |at: usize| record.get(at..)?.first_chunk().copied().map(u32::from_le_bytes);
    let length = usize::try_from(number(10)?).ok().filter(|length| *length <= MAX_BYTES)?;
    load(image, number(2)?.into(), length)
}

fn load(image: &File, sector: u64, length: usize) -> Option<Vec<u8>> {
    let mut bytes = vec![0; length];
    image.read_exact_at(&mut bytes, sector * SECTOR as u64).ok().map(|()| bytes)
}
