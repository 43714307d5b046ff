//! The device under a btrfs mount. The kernel shows such a mount under a number that is no device's.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use parking_lot::Mutex;

use crate::device::{Device, Number};

/// The devices of staged volumes. A fenced disk's node leaves /dev while its mount stays, and the kernel gives that name to
/// no other disk until the mount is gone.
static STAGED: Mutex<BTreeMap<PathBuf, Number>> = Mutex::new(BTreeMap::new());

pub fn note_staged(device: &Device) {
    STAGED.lock().insert(device.path.clone(), device.number);
}

/// The number of the device that the mount table gives as a btrfs mount's source.
pub fn device_number(source: &Path) -> Option<Number> {
    Device::at(source).map(|device| device.number).ok().or_else(|| STAGED.lock().get(source).copied())
}
