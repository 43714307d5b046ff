//! Staging: from an attached disk to a mounted filesystem.

use std::path::Path;

use diskmoor_api::Content;
use diskmoor_types::DiskId;
use tracing::{info, warn};

use super::Volumes;
use crate::{
    device::Device,
    error::{Error, Result},
    filesystem::Filesystem,
    format::{self, Plan},
    mounts::{self, Table},
    probe::probe,
    records::Grant,
    request::{Access, Files},
    tuning::Tuning,
};

impl Volumes {
    /// Takes the request's faults too, since no failure may be final while the volume is mounted.
    pub async fn stage(&self, disk: &DiskId, request: Result<(Access, Tuning)>, staging: &Path) -> Result<()> {
        let access = async {
            let (access, tuning) = request?;
            if tuning != Tuning::None {
                let (grant, device) = self.locate(disk).await?;
                tuning.apply(&device, &grant.publish_context, self.vm_size.limits(&self.report), &self.host).await?;
            }
            Ok(access)
        };
        let result = match access.await {
            Ok(Access::Block { multi_node, .. }) => {
                self.in_new_epoch(disk, || self.stage_block(disk, multi_node)).await
            }
            Ok(Access::Files(files)) => self.in_new_epoch(disk, || self.stage_files(disk, &files, staging)).await,
            Err(error) => Err(error),
        };
        let Err(error) = result else { return Ok(()) };
        // The epoch is not released, since the kubelet tries again.
        let is_released = async || match self.staged_volumes.get(disk)? {
            Some(staged_volume) if staged_volume.staging.as_ref().is_none_or(|path| path == staging) => {
                staged_volume.check_released().await?;
                self.forget(&staged_volume).await
            }
            _ => Ok(()),
        };
        match mounts::is_clear(staging) && is_released().await.is_ok() {
            true => Err(error),
            false => Err(Error::StillMounted(error.into())),
        }
    }

    /// A raw device has nothing to mount, but the pod should hear now if it is not there.
    async fn stage_block(&self, disk: &DiskId, multi_node: bool) -> Result<()> {
        let (grant, device) = self.locate(disk).await?;
        self.hold_block(disk, &grant, &device, multi_node).await
    }

    /// The reservation of a multi-node volume is its application's, and is never touched.
    pub(super) async fn hold_block(
        &self,
        disk: &DiskId,
        grant: &Grant,
        whole: &Device,
        multi_node: bool,
    ) -> Result<()> {
        self.hold(grant, &grant.staged_volume(disk, whole, None)).await?;
        if multi_node { Ok(()) } else { self.reserve(disk, grant, whole).await }
    }

    pub(super) async fn stage_files(&self, disk: &DiskId, files: &Files, staging: &Path) -> Result<()> {
        let (grant, whole) = self.locate(disk).await?;
        whole.refresh_size(&self.host).await;
        let options = files.options.or_read_only(grant.read_only);
        let read_only = options.read_only();

        if let Some(mount) = Table::read()?.at(staging) {
            if let Ok(device) = part(&whole, files)
                && let staged_volume = grant.staged_volume(disk, &device, Some(staging))
                && !self.is_stale(disk, &staged_volume)?
                && mount.serves(&device).await
            {
                let kind = mount.filesystem.filter(|kind| files.filesystem.is_none_or(|it| it.accepts(*kind)));
                // A mount may be older than the record's `readOnly`.
                let Some(kind) = kind.filter(|_| [read_only, files.options.read_only()].contains(&mount.read_only))
                else {
                    let difference = "with another filesystem type or read-only setting";
                    return Err(Error::Conflict { path: staging.into(), difference });
                };
                self.hold(&grant, &staged_volume).await?;
                self.open(&grant).await?;
                fill(kind, &device, staging, read_only).await;
                return Ok(());
            }
            warn!("replacing the stale mount of {} at {}", mount.device.path.display(), staging.display());
            self.unstage(disk, staging).await?;
        }

        whole.flush().await?;
        if files.partition.is_some() {
            whole.reread_partitions().await;
        }
        let device = part(&whole, files)?;
        // A second mount would share the first one's idea of the disk, however old that is.
        device.check_free().await?;
        self.hold(&grant, &grant.staged_volume(disk, &device, Some(staging))).await?;
        self.reserve(disk, &grant, &whole).await?;
        // The device may have been a Replica's. A read-only mount of a writable one would replay the journal.
        if whole != device && whole.is_read_only() {
            whole.set_read_only(false).await?;
        }
        device.set_read_only(read_only).await?;
        let (grant, kind) = self.prepare(&grant, &device, files, read_only).await?;
        self.open(&grant).await?;
        let mounted = mounts::mount(&device, kind, &options, staging).await;
        mounted.map_err(|error| if read_only { Error::ReadOnlyMount(error.into()) } else { error })?;
        fill(kind, &device, staging, read_only).await;
        Ok(())
    }

    /// Leaves a sound filesystem on the device, or refuses.
    async fn prepare(
        &self,
        grant: &Grant,
        device: &Device,
        files: &Files,
        read_only: bool,
    ) -> Result<(Grant, Filesystem)> {
        if files.partition.is_some() {
            device.flush().await?;
        }
        let found = probe(&device.path).await?;

        // Read in this order, a uid that has just been dropped from the list shows as Used.
        let opened = grant.content != Some(Content::Used) && self.report.opened().await?.contains(&grant.uid);
        let grant = self.records.renew(grant).await?;
        if grant.read_only && !read_only {
            return Err(Error::RecordChanged { record: grant.record });
        }
        let content = format::history(grant.content, opened, files.partition.is_some());
        let plan = format::decide(found, content, files.filesystem, read_only);
        let plan = plan.map_err(|refusal| Error::Refused { device: device.path.clone(), refusal })?;
        match plan {
            Plan::Make(_) if files.options.is_direct() => {
                Err(Error::Refused { device: device.path.clone(), refusal: format::Refusal::DirectMount })
            }
            Plan::Make(kind) => {
                info!("formatting {} as {kind}", device.path.display());
                kind.make(&device.path).await.map(|()| (grant, kind))
            }
            Plan::Keep(kind) if read_only || files.options.is_direct() => Ok((grant, kind)),
            Plan::Keep(kind) => kind.check(&device.path).await.map(|()| (grant, kind)),
        }
    }
}

/// The part of the disk that has the filesystem.
pub(super) fn part(whole: &Device, files: &Files) -> Result<Device> {
    files.partition.map_or_else(|| Ok(whole.clone()), |number| whole.partition(number))
}

/// A restored or cloned disk can be larger than its filesystem. One that will not grow is still fit for use.
async fn fill(kind: Filesystem, device: &Device, staging: &Path, read_only: bool) {
    if !read_only && let Err(error) = kind.grow(&device.path, staging).await {
        warn!("the filesystem keeps its size: {error}");
    }
}
