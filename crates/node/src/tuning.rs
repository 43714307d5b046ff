//! Tunes a disk's queue in sysfs, as the volume's `perfProfile` asks.

use std::{
    collections::{BTreeMap, HashMap},
    fs::File,
    io::Write,
};

use diskmoor_api::VmSizeLimits;
use diskmoor_types::tuning::{is_device_setting, sysfs_path};
use tracing::warn;

use crate::{
    device::Device,
    error::{Error, Result},
    platform::HostPaths,
    tool::blocking,
};

/// A change of scheduler resets `nr_requests`, so it is written first.
const SCHEDULER: &str = "queue/scheduler";

/// Azure's sizes of disk: the most GiB of each, and its IOPS and MB/s while it bursts.
const PREMIUM_SSD: [(u64, u64, u64); 6] = [
    (512, 3500, 170),
    (1024, 5000, 200),
    (4096, 7500, 250),
    (8192, 16_000, 500),
    (16_384, 18_000, 750),
    (32_767, 20_000, 900),
];
const STANDARD_SSD: [(u64, u64, u64); 6] =
    [(512, 600, 150), (1024, 1000, 250), (4096, 500, 100), (8192, 2000, 400), (16_384, 4000, 600), (32_767, 6000, 750)];

/// Files below the device's folder in sysfs, with their values.
type Settings = Vec<(String, String)>;

#[derive(Debug, PartialEq)]
pub enum Tuning {
    None,
    /// The settings follow from the limits of the disk and of the VM.
    Basic,
    Advanced(Settings),
}

impl Tuning {
    pub fn of(attributes: &HashMap<String, String>) -> Result<Self> {
        let profile = attributes.iter().filter(|(key, _)| key.eq_ignore_ascii_case("perfProfile")).min();
        match profile.map(|(_, value)| value.to_lowercase()).as_deref() {
            None | Some("" | "none") => Ok(Self::None),
            Some("basic") => Ok(Self::Basic),
            Some("advanced") => {
                let setting = |(key, value): (&String, &String)| {
                    let stray =
                        || Error::Invalid(format!("the attribute {key:.80?} names no file of the device; correct it"));
                    Ok((sysfs_path(key).ok_or_else(stray)?, value.clone()))
                };
                let stated = attributes.iter().filter(|(key, _)| is_device_setting(key));
                let mut settings: Settings = stated.map(setting).collect::<Result<_>>()?;
                settings.sort_by_key(|(file, _)| (file != SCHEDULER, file.clone()));
                Ok(Self::Advanced(settings))
            }
            Some(other) => Err(Error::Invalid(format!("the perfProfile is {other:.40?}; use none, basic or advanced"))),
        }
    }

    /// A setting that the volume states has to work. One of the basic profile need not: NVMe has no `queue_depth`.
    pub async fn apply(
        self,
        device: &Device,
        publish_context: &BTreeMap<String, String>,
        vm: Option<VmSizeLimits>,
        host: &HostPaths,
    ) -> Result<()> {
        let (settings, is_stated) = match self {
            Self::None => return Ok(()),
            Self::Basic => (basic(publish_context, device.size().await? >> 30, vm), false),
            Self::Advanced(settings) => (settings, true),
        };
        for (file, value) in settings {
            let (path, line) = (device.in_sysfs(host).join(&file), format!("{value}\n"));
            let write = move || File::options().write(true).truncate(true).open(path)?.write_all(line.as_bytes());
            match blocking(write).await {
                Ok(()) => {}
                Err(cause) if is_stated => {
                    return Err(Error::Tuning { device: device.path.clone(), file, value, cause });
                }
                Err(cause) => warn!("{file} of {} keeps its value: {cause}", device.path.display()),
            }
        }
        Ok(())
    }
}

/// The upstream driver's settings for a disk of this size on this VM. It tunes only Premium and Standard SSDs.
fn basic(publish_context: &BTreeMap<String, String>, gib: u64, vm: Option<VmSizeLimits>) -> Settings {
    let of_size = |sizes: &[(u64, u64, u64)]| sizes.iter().find(|size| gib <= size.0).map(|size| (size.1, size.2));
    let stated =
        |key: &str| publish_context.get(key)?.parse().ok().filter(|number: &u64| (1..1 << 32).contains(number));
    let limits = match publish_context.get("skuname").and_then(|sku| sku.split('_').next()) {
        Some("Premium") => of_size(&PREMIUM_SSD),
        Some("StandardSSD") => of_size(&STANDARD_SSD),
        Some("PremiumV2") => stated("diskiopsreadwrite").zip(stated("diskmbpsreadwrite")),
        _ => None,
    };
    let Some((iops, mbps)) = limits else { return Settings::new() };
    let (vm_iops, vm_mbps) = vm.map_or((None, None), |vm| (vm.iops, vm.mib_per_second));
    let within =
        |limit: Option<u32>, own: u64| limit.filter(|limit| *limit > 0).map_or(own, |limit| own.min(limit.into()));
    let (iops, kb_per_second) = (within(vm_iops, iops), within(vm_mbps, mbps) * 1000);
    // The latencies of a small and of a large request, in microseconds.
    let (random, sequential) = match gib {
        ..=4096 => (2200, 3300),
        4097..=8192 => (2800, 4100),
        8193..=16_384 => (3400, 4600),
        _ => (4000, 5200),
    };
    // Sequential requests are large enough to reach the throughput with three quarters of the IOPS. The queue is deep
    // enough for those and the other quarter, or for random requests alone.
    let request_kb = (kb_per_second * 4).div_ceil(iops * 3).clamp(4, 512);
    let sequential_depth = (kb_per_second * sequential).div_ceil(request_kb * 1_000_000);
    let random_depth = (iops * random).div_ceil(1_000_000);
    let depth = random_depth.max(sequential_depth + random_depth.div_ceil(4));
    let numbers = [
        ("queue/max_sectors_kb", request_kb),
        ("device/queue_depth", depth),
        ("queue/nr_requests", depth),
        ("queue/read_ahead_kb", 8),
    ];
    let numbers = numbers.map(|(file, number)| (file.to_owned(), number.to_string()));
    [(SCHEDULER.to_owned(), "mq-deadline".to_owned())].into_iter().chain(numbers).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tuning(attributes: &[(&str, &str)]) -> Result<Tuning> {
        Tuning::of(&attributes.iter().map(|&(key, value)| (key.into(), value.into())).collect())
    }

    #[test]
    fn the_basic_profile_follows_the_disks_limits_and_leaves_a_hard_disk_alone() {
        let values = |sku: &str, gib| {
            Vec::from_iter(basic(&[("skuname".into(), sku.into())].into(), gib, None).into_iter().map(|it| it.1))
        };
        assert_eq!(values("Premium_LRS", 128), ["mq-deadline", "65", "11", "11", "8"]);
        assert_eq!(values("Premium_ZRS", 8192), ["mq-deadline", "42", "61", "61", "8"]);
        assert_eq!(values("Standard_LRS", 128), [""; 0]);
    }

    #[test]
    fn the_basic_profile_keeps_within_a_small_vms_limits() {
        let vm =
            VmSizeLimits { vm_size: String::new(), max_data_disk_count: 4, iops: Some(3200), mib_per_second: Some(45) };
        let settings = basic(&[("skuname".into(), "Premium_LRS".into())].into(), 1024, Some(vm));
        assert_eq!(Vec::from_iter(settings.into_iter().map(|it| it.1)), ["mq-deadline", "19", "10", "10", "8"]);
    }

    #[test]
    fn device_settings_count_only_in_the_advanced_profile_and_stay_in_the_devices_folder() {
        let (requests, scheduler) =
            (("Device-Setting/queue/nr_requests", "44"), ("device-setting/queue/scheduler", "none"));
        assert_eq!(tuning(&[requests]).unwrap(), Tuning::None);
        let expected = vec![(SCHEDULER.into(), "none".into()), ("queue/nr_requests".into(), "44".into())];
        assert_eq!(tuning(&[requests, scheduler, ("perfprofile", "Advanced")]).unwrap(), Tuning::Advanced(expected));
        for key in ["device-setting/../sda/ro", "device-setting/subsystem/sda/queue/scheduler", "device-setting/"] {
            assert!(tuning(&[(key, "1"), ("perfProfile", "advanced")]).is_err(), "{key}");
        }
    }
}
