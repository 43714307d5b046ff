//! Creating, changing and deleting disks and snapshots.
//!
//! Azure's PUT is an upsert, and neither it nor DELETE takes a precondition. So every write follows a fresh read,
//! and a tag says whose a disk is.

mod change;
mod create;
mod design;
mod job;
mod naming;
mod parameters;
mod placement;
mod snapshot;
#[cfg(test)]
mod tests;

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use diskmoor_core::{
    cloud::{CloudError, Code, ErrorKind, Priority},
    ids::DiskId,
    order::{Blueprint, Order, Resize, Resized},
    snapshot::{Snapshot, SnapshotOrder},
    view::Attributes,
};
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use self::{
    design::{Home, design},
    job::{Goal, Job},
    snapshot::Request,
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
    home: Home,
    /// One job for a disk at a time. Two orders with one `diskName` would else both find it free, and share it.
    turns: Mutex<HashMap<DiskId, Weak<tokio::sync::Mutex<()>>>>,
}

impl Provisioner {
    pub(crate) fn new(arm: Arc<Arm>, inventory: Arc<Inventory>, config: &Config) -> Self {
        let group = Group { subscription: config.subscription.clone(), name: config.resource_group.clone() };
        let home = Home { group, region: config.location.clone(), dialect: arm.dialect };
        Self { arm, inventory, home, turns: Mutex::default() }
    }

    pub(crate) fn design(&self, order: &Order) -> Result<Blueprint, CloudError> {
        Ok(design(order, &self.home)?.blueprint)
    }

    pub(crate) async fn create(
        &self,
        order: &Order,
        handle: &str,
        priority: Priority,
    ) -> Result<Blueprint, CloudError> {
        let (job, _turn) = self.begin(DiskRef::parse(handle)?, Goal::Provisioned, priority).await;
        match job.create(order).await {
            Ok(blueprint) => Ok(Blueprint { handle: handle.into(), ..blueprint }),
            Err(error)
                if error.code == Code::ResourceExhausted && !matches!(error.kind, ErrorKind::Throttled { .. }) =>
            {
                Err(job.give_up_place(order, error).await)
            }
            Err(error) => Err(error),
        }
    }

    pub(crate) async fn delete(
        &self,
        disk: &DiskId,
        made_for: Option<&str>,
        priority: Priority,
    ) -> Result<(), CloudError> {
        let (job, _turn) = self.begin(DiskRef::parse(disk.as_str())?, Goal::Gone, priority).await;
        job.delete(made_for.map(|pv| (naming::PV_TAG, pv))).await
    }

    /// The disk, if it exists and bears the mark of PersistentVolume `pv`.
    pub(crate) async fn made_for(&self, disk: &DiskId, pv: &str) -> Result<Vec<DiskId>, CloudError> {
        let (job, _turn) = self.begin(DiskRef::parse(disk.as_str())?, Goal::Gone, Priority::Upkeep).await;
        let is_marked = job.read().await?.is_some_and(|found| found.tag(naming::PV_TAG) == Some(pv));
        Ok(Vec::from_iter(is_marked.then(|| disk.clone())))
    }

    pub(crate) async fn grow(&self, disk: &DiskId, resize: &Resize, priority: Priority) -> Result<Resized, CloudError> {
        let (job, _turn) = self.begin(DiskRef::parse(disk.as_str())?, Goal::Grown, priority).await;
        job.grow(resize).await
    }

    pub(crate) async fn modify(
        &self,
        disk: &DiskId,
        parameters: &Attributes,
        priority: Priority,
    ) -> Result<(), CloudError> {
        let (job, _turn) = self.begin(DiskRef::parse(disk.as_str())?, Goal::Modified, priority).await;
        job.modify(parameters).await
    }

    pub(crate) async fn take_snapshot(
        &self,
        order: &SnapshotOrder,
        priority: Priority,
    ) -> Result<Snapshot, CloudError> {
        let request = Request::new(order, self.home.dialect)?;
        let (job, _turn) = self.begin(request.target.clone(), Goal::Provisioned, priority).await;
        job.take(&request).await
    }

    pub(crate) async fn snapshot(&self, handle: &str, priority: Priority) -> Result<Option<Snapshot>, CloudError> {
        let disk = DiskRef::parse_as(Kind::Snapshot, handle)?;
        Job { provisioner: self, disk, goal: Goal::AtRest, priority }.look_up(handle).await
    }

    pub(crate) async fn delete_snapshot(&self, handle: &str, priority: Priority) -> Result<(), CloudError> {
        let (job, _turn) = self.begin(DiskRef::parse_as(Kind::Snapshot, handle)?, Goal::Gone, priority).await;
        job.discard().await
    }

    async fn begin(&self, disk: DiskRef, goal: Goal, priority: Priority) -> (Job<'_>, OwnedMutexGuard<()>) {
        let turn = self.turn(&disk.id()).await;
        (Job { provisioner: self, disk, goal, priority }, turn)
    }

    async fn turn(&self, disk: &DiskId) -> OwnedMutexGuard<()> {
        let lock = {
            let mut turns = self.turns.lock();
            turns.retain(|_, lock| lock.strong_count() > 0);
            let lock = turns.get(disk).and_then(Weak::upgrade).unwrap_or_default();
            turns.insert(disk.clone(), Arc::downgrade(&lock));
            lock
        };
        lock.lock_owned().await
    }
}
