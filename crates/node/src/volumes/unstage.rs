//! Unstaging. Its success lets another node write, so it succeeds only once the kernel has let go of the device.
//!
//! It asks neither the API server nor the cloud, and does not read the disk.

use std::{path::Path, time::Duration};

use diskmoor_core::ids::DiskId;
use tracing::warn;

use super::Volumes;
use crate::{
    error::{Error, Result},
    holding::Holding,
    loop_devices,
    mounts::{self, Table, is_apart},
    tool::blocking,
};

const RELEASE_PATIENCE: Duration = Duration::from_secs(3);

impl Volumes {
    pub async fn unstage(&self, disk: &DiskId, staging: &Path) -> Result<()> {
        let table = Table::read()?;
        let mut holding = self.ledger.get(disk)?;
        if let Some(mount) = table.at(staging) {
            if let Some(other) = table.of(&mount.device).find(|other| is_apart(&other.path, staging)) {
                return Err(Error::MountedElsewhere { device: mount.device.path.clone(), path: other.path.clone() });
            }
            if holding.is_none() {
                // Once the path is unmounted, only the ledger tells the next attempt which device to wait for.
                let found = holding.insert(Holding::new(disk.as_str(), None, &mount.device, Some(staging)));
                self.ledger.put(found)?;
                self.disks.changed.notify_one();
            }
        }
        mounts::clear(staging).await?;
        // One that is staged at another path is another PersistentVolume's, and the kubelet lists that in use.
        let is_ours = |it: &Holding| it.staging.as_ref().is_none_or(|path| path == staging || table.at(path).is_none());
        if let Some(holding) = holding.filter(is_ours) {
            self.let_go(&holding).await?;
        }
        self.unstaged.send_replace(());
        Ok(())
    }

    /// Does for a fenced disk what the kubelet has not asked for. Mounts outside its folder are not ours to undo.
    pub async fn evict(&self, holding: &Holding) -> Result<()> {
        let kubelet = self.real_kubelet_dir()?;
        let table = Table::read()?;
        for mount in holding.mounts(&table).into_iter().rev().filter(|mount| mount.path.starts_with(&kubelet)) {
            warn!("unmounting {}, which the kubelet has left on a fenced disk", mount.path.display());
            if holding.staging.is_none() {
                loop_devices::detach_all_on(&mount.path).await?;
            }
            mounts::clear(&mount.path).await?;
            if holding.staging.as_ref().is_some_and(|staging| *staging != mount.path) {
                // Given a folder, or nothing, a container that restarts would keep its data on the node's own disk.
                mounts::make_file(&mount.path)?;
            }
        }
        self.let_go(holding).await
    }

    /// Waits a little for the last user to leave, releases the holding's epoch, and drops it from the ledger.
    pub(super) async fn let_go(&self, holding: &Holding) -> Result<()> {
        holding.wait_until_released(RELEASE_PATIENCE).await?;
        let release = async {
            if holding.staging.is_none() && holding.is_present() {
                // While anything has the device open, even to read, the kernel may write cached blocks at any later time.
                holding.device.flush().await?;
            }
            match holding.epoch() {
                // A controller that granted no epoch may not be able to grant a later one.
                ..=0 => Ok(()),
                epoch => self.store_released(&DiskId::new(&holding.disk), epoch).await,
            }
        };
        // With no released epoch to go by, the controller asks, or detaches the disk.
        release.await.unwrap_or_else(|error| warn!("{error}"));
        self.forget(holding).await
    }

    /// From here on the controller may let another node write. Nothing on this one may have the disk.
    pub(super) async fn store_released(&self, disk: &DiskId, epoch: i64) -> Result<()> {
        let (released, id) = (self.released.clone(), disk.clone());
        blocking(move || released.raise(&id, epoch)).await?;
        self.disks.note_release(disk);
        Ok(())
    }

    /// Drops the holding from the ledger. The device's read-only flag would outlive it.
    pub(super) async fn forget(&self, holding: &Holding) -> Result<()> {
        if holding.is_present() && holding.device.is_read_only() {
            holding.device.set_read_only(false).await.unwrap_or_else(|error| warn!("{error}"));
        }
        self.ledger.forget(holding).inspect(|()| self.disks.changed.notify_one())
    }
}
