//! Creating, changing and deleting disks and snapshots.
//!
//! Azure's PUT is an upsert, and neither it nor DELETE takes a precondition. So every write follows a fresh read,
//! and a tag says whose a disk is.

mod change;
pub mod check;
mod create;
mod disk_operation;
mod naming;
mod parameters;
mod placement;
mod snapshot;
mod spec;
#[cfg(test)]
mod tests;

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use diskmoor_types::{
    Attributes, CloudError, Code, DiskId, ErrorKind, Modified, Priority, Resize, Resized, Snapshot, SnapshotRequest,
    VolumeRequest, VolumeSpec,
};
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use self::{
    disk_operation::{DiskOperation, Goal},
    naming::Mark,
    snapshot::Request,
    spec::{Defaults, spec},
};
use crate::{
    arm::Arm,
    config::Config,
    inventory::Inventory,
    resource::{DiskRef, Group, Kind},
};

pub(crate) struct Provisioner {
    arm: Arc<Arm>,
    inventory: Arc<Inventory>,
    home: Defaults,
    /// A lock for each disk, which has one operation at a time. Two requests with one `diskName` would else both find
    /// it free, and share it.
    locks: Mutex<HashMap<DiskId, Weak<tokio::sync::Mutex<()>>>>,
}

impl Provisioner {
    pub(crate) fn new(arm: Arc<Arm>, inventory: Arc<Inventory>, config: &Config) -> Self {
        let group = Group { subscription: config.subscription.clone(), name: config.resource_group.clone() };
        let home = Defaults {
            group,
            region: config.location.clone(),
            extended_location: config.extended_location.clone(),
            dialect: arm.dialect,
        };
        Self { arm, inventory, home, locks: Mutex::default() }
    }

    pub(crate) fn resolve_volume(&self, wanted: &VolumeRequest) -> Result<VolumeSpec, CloudError> {
        Ok(spec(wanted, &self.home)?.volume_spec)
    }

    pub(crate) async fn create(
        &self,
        wanted: &VolumeRequest,
        handle: &str,
        priority: Priority,
    ) -> Result<VolumeSpec, CloudError> {
        let begun = self.begun_under_cut_name(wanted, handle, priority).await?;
        let handle = begun.as_deref().unwrap_or(handle);
        let (disk_operation, _lock) = self.begin(DiskRef::parse(handle)?, Goal::Provisioned, priority).await;
        match disk_operation.create(wanted).await {
            Ok(volume_spec) => Ok(VolumeSpec { handle: handle.into(), ..volume_spec }),
            Err(error)
                if error.code == Code::ResourceExhausted && !matches!(error.kind, ErrorKind::Throttled { .. }) =>
            {
                Err(disk_operation.leave_zone(wanted, error).await)
            }
            Err(error) => Err(error),
        }
    }

    /// The handle of a disk that the upstream driver has begun for this request under another name than ours.
    async fn begun_under_cut_name(
        &self,
        wanted: &VolumeRequest,
        handle: &str,
        priority: Priority,
    ) -> Result<Option<String>, CloudError> {
        let Some(name) = spec(wanted, &self.home)?.cut_name else { return Ok(None) };
        let disk = DiskRef { name, ..DiskRef::parse(handle)? };
        let path = disk.path();
        let found = DiskOperation { provisioner: self, disk, goal: Goal::Provisioned, priority }.read().await?;
        Ok(found.is_some_and(|found| Mark::MadeFor(&wanted.pv).is_on(&found)).then_some(path))
    }

    pub(crate) async fn delete(
        &self,
        disk: &DiskId,
        made_for: Option<&str>,
        priority: Priority,
    ) -> Result<(), CloudError> {
        let (disk_operation, _lock) = self.begin(DiskRef::parse(disk.as_str())?, Goal::Gone, priority).await;
        disk_operation.delete(made_for.map(Mark::MadeFor)).await
    }

    /// The disk, if it exists and bears the mark of PersistentVolume `pv`.
    pub(crate) async fn made_for(&self, disk: &DiskId, pv: &str) -> Result<Vec<DiskId>, CloudError> {
        let (disk_operation, _lock) =
            self.begin(DiskRef::parse(disk.as_str())?, Goal::Gone, Priority::Background).await;
        let is_marked = disk_operation.read().await?.is_some_and(|found| Mark::MadeFor(pv).is_on(&found));
        Ok(Vec::from_iter(is_marked.then(|| disk.clone())))
    }

    pub(crate) async fn grow(&self, disk: &DiskId, resize: &Resize, priority: Priority) -> Result<Resized, CloudError> {
        let (disk_operation, _lock) = self.begin(DiskRef::parse(disk.as_str())?, Goal::Grown, priority).await;
        disk_operation.grow(resize).await
    }

    pub(crate) async fn modify(
        &self,
        disk: &DiskId,
        parameters: &Attributes,
        priority: Priority,
    ) -> Result<Modified, CloudError> {
        let (disk_operation, _lock) = self.begin(DiskRef::parse(disk.as_str())?, Goal::Modified, priority).await;
        disk_operation.modify(parameters).await
    }

    pub(crate) async fn take_snapshot(
        &self,
        wanted: &SnapshotRequest,
        priority: Priority,
    ) -> Result<Snapshot, CloudError> {
        let request = Request::new(wanted, self.home.dialect)?;
        let (disk_operation, _lock) = self.begin(request.target.clone(), Goal::Provisioned, priority).await;
        disk_operation.take(&request).await
    }

    pub(crate) async fn snapshot(&self, handle: &str, priority: Priority) -> Result<Option<Snapshot>, CloudError> {
        let disk = DiskRef::parse_as(Kind::Snapshot, handle)?;
        DiskOperation { provisioner: self, disk, goal: Goal::AtRest, priority }.look_up(handle).await
    }

    pub(crate) async fn delete_snapshot(&self, handle: &str, priority: Priority) -> Result<(), CloudError> {
        let (disk_operation, _lock) =
            self.begin(DiskRef::parse_as(Kind::Snapshot, handle)?, Goal::Gone, priority).await;
        disk_operation.discard().await
    }

    pub(crate) async fn all_disks(&self) -> Result<Vec<(String, i64)>, CloudError> {
        let disks = self.inventory.disks_in(&self.home.group).await?;
        Ok(disks.iter().filter_map(|disk| Some((disk.handle(Kind::Disk)?, create::bytes(disk)))).collect())
    }

    pub(crate) async fn all_snapshots(&self) -> Result<Vec<Snapshot>, CloudError> {
        let snapshots = self.inventory.snapshots(&self.home.group, Priority::Background).await?;
        Ok(snapshots.iter().filter_map(|it| Some(snapshot::report(&it.handle(Kind::Snapshot)?, it))).collect())
    }

    async fn begin(&self, disk: DiskRef, goal: Goal, priority: Priority) -> (DiskOperation<'_>, OwnedMutexGuard<()>) {
        let lock = self.lock(&disk.id()).await;
        (DiskOperation { provisioner: self, disk, goal, priority }, lock)
    }

    async fn lock(&self, disk: &DiskId) -> OwnedMutexGuard<()> {
        let lock = {
            let mut locks = self.locks.lock();
            locks.retain(|_, lock| lock.strong_count() > 0);
            let lock = locks.get(disk).and_then(Weak::upgrade).unwrap_or_default();
            locks.insert(disk.clone(), Arc::downgrade(&lock));
            lock
        };
        lock.lock_owned().await
    }
}
