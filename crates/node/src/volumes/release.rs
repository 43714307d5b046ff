//! Releasing a disk at the controller's request, when the kubelet has not unstaged it or never staged it.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use diskmoor_api::ReleaseRequest;
use diskmoor_types::DiskId;
use tracing::warn;

use super::Volumes;
use crate::{
    device::{Device, Number},
    error::{Error, Result},
    loop_devices,
    mounts::{self, Table, is_apart},
    processes::{self, Use},
    staged_volume::StagedVolume,
    tool::blocking,
};

/// Short, because the controller waits only a few seconds for the reply.
const WAIT_TIMEOUT: Duration = Duration::from_millis(500);

impl Volumes {
    /// Stores the request's epoch as released, or fails with what has the disk. The caller has the disk's lock.
    pub async fn release(&self, disk: &DiskId, request: &ReleaseRequest) -> Result<()> {
        let staged_volume = self.staged_volumes.get(disk)?;
        let device = match &staged_volume {
            Some(staged_volume) if staged_volume.epoch() > request.epoch => {
                return Err(Error::LaterEpoch(staged_volume.epoch()));
            }
            Some(staged_volume) => {
                if let Some(path) = self.published_at(staged_volume)?.pop() {
                    return Err(Error::Published(path));
                }
                let unmounted = async {
                    self.remove_leftovers(staged_volume).await?;
                    staged_volume.wait_until_released(WAIT_TIMEOUT).await
                };
                if let Err(error) = unmounted.await {
                    return Err(name_user(staged_volume, error).await);
                }
                staged_volume.is_present().then(|| staged_volume.device.clone())
            }
            None => None,
        };
        // The disk can be on another device than the one that was staged.
        let device = match device {
            None => self.platform.find(disk, &request.publish_context).await?.as_deref().map(Device::at).transpose()?,
            staged => staged,
        };
        if let Some(device) = device {
            check_unused(&device).await?;
            if staged_volume.as_ref().is_none_or(|staged_volume| staged_volume.staging.is_none()) {
                device.flush().await?;
            }
        }
        self.store_released(disk, request.epoch).await?;
        if let Some(staged_volume) = staged_volume {
            self.forget(&staged_volume).await?;
        }
        self.unstaged.send_replace(());
        Ok(())
    }

    /// The mounts through which pods have the volume.
    pub fn published_at(&self, staged_volume: &StagedVolume) -> Result<Vec<PathBuf>> {
        let (kubelet, table) = (self.real_kubelet_dir()?, Table::read()?);
        let is_a_pods = |path: &PathBuf| match &staged_volume.staging {
            Some(staging) => is_apart(path, staging),
            None => !is_of_departed_pod(path, &kubelet),
        };
        let paths = staged_volume.mounts(&table).into_iter().map(|mount| mount.path.clone());
        Ok(paths.filter(|path| path.starts_with(&kubelet)).filter(is_a_pods).collect())
    }

    /// Undoes what the kubelet has left of a volume that no pod has.
    async fn remove_leftovers(&self, staged_volume: &StagedVolume) -> Result<()> {
        if staged_volume.staging.is_none() && staged_volume.is_present() {
            check_not_open(&staged_volume.device, Use::Device).await?;
        }
        let (kubelet, table) = (self.real_kubelet_dir()?, Table::read()?);
        for mount in staged_volume.mounts(&table).into_iter().rev().filter(|mount| mount.path.starts_with(&kubelet)) {
            warn!("unmounting {}, which no pod has and the kubelet has left", mount.path.display());
            if staged_volume.staging.is_none() {
                loop_devices::detach_all_on(&mount.path).await?;
            }
            mounts::clear(&mount.path).await?;
        }
        Ok(())
    }
}

/// The kubelet binds a raw device at `volumeDevices/publish/PV/POD` and `volumeDevices/PV/dev/POD`. It removes the
/// pod's own folder only after the pod's containers have ended.
fn is_of_departed_pod(bind: &Path, kubelet: &Path) -> bool {
    let is_gone = |pod| kubelet.join("pods").join(pod).try_exists().is_ok_and(|exists| !exists);
    bind.starts_with(kubelet.join("plugins/kubernetes.io/csi/volumeDevices")) && bind.file_name().is_some_and(is_gone)
}

/// Fails while the device or one of its partitions is mounted in any namespace, claimed, or open.
async fn check_unused(whole: &Device) -> Result<()> {
    for device in whole.partitions().iter().chain([whole]) {
        check_not_open(device, Use::Writer).await?;
        device.check_free().await?;
        if let Some(mount) = Table::read()?.binding(device).next() {
            return Err(Error::MountedElsewhere { device: device.path.clone(), path: mount.path.clone() });
        }
        if let Some(holder) = loop_devices::on(&device.path).await?.pop() {
            return Err(Error::InUse { device: device.path.clone(), user: format!("the loop device {holder}") });
        }
    }
    for device in whole.partitions().iter().chain([whole]) {
        check_not_open(device, Use::Device).await.map_err(|error| Error::BeingRead(error.into()))?;
    }
    Ok(())
}

async fn check_not_open(device: &Device, way: fn(Number) -> Use) -> Result<()> {
    let usage = way(device.number);
    let user = blocking(move || processes::find(usage)).await;
    user.map_or(Ok(()), |user| Err(Error::InUse { device: device.path.clone(), user: user.to_string() }))
}

/// The kernel says only that a filesystem is busy.
async fn name_user(staged_volume: &StagedVolume, error: Error) -> Error {
    let Device { path, number } = staged_volume.device.clone();
    let user = blocking(move || processes::find(Use::Filesystem(number))).await;
    user.map_or(error, |user| Error::InUse { device: path, user: user.to_string() })
}
