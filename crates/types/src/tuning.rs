//! The keys under `device-setting/`, with which a volume sets files in its block device's folder in sysfs.

const PREFIX: &str = "device-setting/";

pub fn is_device_setting(key: &str) -> bool {
    key.get(..PREFIX.len()).is_some_and(|start| start.eq_ignore_ascii_case(PREFIX))
}

/// The file that a device setting names, in lower case. Gives `None` for a path that would leave the device's folder.
pub fn sysfs_path(key: &str) -> Option<String> {
    let path = key.get(PREFIX.len()..).filter(|_| is_device_setting(key))?.trim_start_matches('/').to_lowercase();
    // `subsystem` and `driver` are links to folders that have every other device.
    let stays_below = |part: &str| !["", "..", "subsystem", "driver"].contains(&part);
    path.split('/').all(stays_below).then_some(path)
}
