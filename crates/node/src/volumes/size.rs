//! How full a volume is, and growing it after its disk has grown.

use std::path::Path;

use diskmoor_csi::v1::{VolumeUsage, volume_usage::Unit};
use diskmoor_types::DiskId;

use super::Volumes;
use crate::{
    error::{Error, Result},
    mounts::Table,
    staged_volume::StagedVolume,
    tool::blocking,
};

impl Volumes {
    /// Returns the device's size.
    pub async fn expand(&self, disk: &DiskId, path: &Path, wanted: u64) -> Result<i64> {
        let table = Table::read()?;
        let mount = table.at(path).ok_or_else(|| Error::NotMounted(path.into()))?;
        let (device, filesystem) = match mount.bound_device() {
            Some(device) => (device, None),
            None if mount.filesystem.is_some() && mount.device.exists() => (mount.device.clone(), mount.filesystem),
            None => return Err(Error::NotStaged(path.into())),
        };
        device.refresh_size(&self.host).await;
        let size = device.size().await?;
        // A partition is smaller than its disk, and it is for its owner to grow it.
        if size < wanted && !device.is_partition(&self.host) {
            return Err(Error::NotGrown { device: device.path, size, wanted });
        }
        if let Some(filesystem) = filesystem {
            let grant = self.records.grant(disk).await?;
            let is_stale =
                |it: StagedVolume| !it.goes_on_as(&grant.staged_volume(disk, &it.device, it.staging.as_deref()));
            if self.staged_volumes.get(disk)?.is_some_and(is_stale) {
                return Err(Error::NotStaged(path.into()));
            }
            // The pod's own mount may be read-only.
            let writable = table.of(&device).find(|mount| !mount.read_only && !grant.read_only);
            let writable = writable.ok_or(Error::ReadOnlyGrowth)?;
            filesystem.grow(&device.path, &writable.path).await?;
        }
        Ok(signed(size))
    }
}

pub async fn usage(path: &Path) -> Result<Vec<VolumeUsage>> {
    let mount = Table::read()?.at(path).cloned().ok_or_else(|| Error::NotMounted(path.into()))?;
    if let Some(device) = mount.bound_device() {
        let total = signed(device.size().await?);
        return Ok(vec![VolumeUsage { total, unit: Unit::Bytes.into(), ..Default::default() }]);
    }
    let stats = blocking(move || rustix::fs::statvfs(mount.path)).await;
    let stats = stats.map_err(|errno| Error::io("measure", path)(errno.into()))?;
    let usage = |unit: Unit, scale: u64, total: u64, free: u64, available: u64| VolumeUsage {
        total: signed(total.saturating_mul(scale)),
        used: signed(total.saturating_sub(free).saturating_mul(scale)),
        available: signed(available.saturating_mul(scale)),
        unit: unit.into(),
    };
    Ok(vec![
        usage(Unit::Bytes, stats.f_frsize, stats.f_blocks, stats.f_bfree, stats.f_bavail),
        usage(Unit::Inodes, 1, stats.f_files, stats.f_ffree, stats.f_ffree),
    ])
}

fn signed(count: u64) -> i64 {
    count.try_into().unwrap_or(i64::MAX)
}
