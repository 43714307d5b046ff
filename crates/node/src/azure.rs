//! Azure: a disk is found by its LUN, and the instance metadata says which disk a LUN holds.

mod bus;
mod metadata;
mod slots;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use diskmoor_api::keys;
use diskmoor_types::{DiskId, Lun};
use tokio::time::{Instant, sleep};
use url::Url;

use self::metadata::Metadata;
use crate::{
    StartError,
    device::Device,
    error::{Error, Result},
    platform::{HostPaths, NodeInfo, POLL, Platform, RESCAN_INTERVAL, WAIT_TIMEOUT},
    sysfs,
    tool::blocking,
};

const DRIVER_ZONE_KEY: &str = "topology.disk.csi.azure.com/zone";
const WELL_KNOWN_ZONE_KEY: &str = "topology.kubernetes.io/zone";

pub struct Azure {
    host: HostPaths,
    metadata: Metadata,
    wait_timeout: Duration,
}

impl Azure {
    pub fn new(host: HostPaths, metadata_endpoint: &Url) -> Result<Self, StartError> {
        Ok(Self { host, metadata: Metadata::new(metadata_endpoint)?, wait_timeout: WAIT_TIMEOUT })
    }

    /// The metadata is asked first: until it lists the disk, a device at the LUN may be the one before it.
    async fn look(&self, disk: &DiskId, lun: Lun) -> Result<PathBuf> {
        let compute = self.metadata.read().await?;
        let listed: Vec<DiskId> = compute.disks_at(lun).map(|handle| self.disk_id(handle)).collect();
        if let Some(other) = listed.iter().find(|listed| *listed != disk) {
            return Err(Error::OtherDisk { lun, other: other.clone() });
        }
        if listed.is_empty() {
            return Err(Error::NotListed(lun));
        }
        let host = self.host.clone();
        blocking(move || bus::find(&host, lun)).await
    }
}

fn lun_in(publish_context: &BTreeMap<String, String>) -> Result<Lun> {
    publish_context.get(keys::LUN).and_then(|text| text.parse().ok()).map(Lun::new).ok_or(Error::NoLun)
}

#[async_trait::async_trait]
impl Platform for Azure {
    fn disk_id(&self, handle: &str) -> DiskId {
        DiskId::new(&format!("/{}", handle.trim().trim_matches('/')))
    }

    async fn node_info(&self) -> Result<NodeInfo> {
        let deadline = Instant::now() + self.wait_timeout / 4;
        let compute = loop {
            match self.metadata.read().await {
                Err(_) if Instant::now() < deadline => sleep(POLL).await,
                result => break result?,
            }
        };
        let mut topology = BTreeMap::from([(DRIVER_ZONE_KEY.to_owned(), String::new())]);
        if !compute.zone.is_empty() {
            let zone = format!("{}-{}", compute.location.to_lowercase(), compute.zone);
            topology.extend([DRIVER_ZONE_KEY, WELL_KNOWN_ZONE_KEY].map(|key| (key.to_owned(), zone.clone())));
        }
        Ok(NodeInfo { id: None, topology, slots: slots::of_size(&compute.vm_size) })
    }

    async fn leftovers(&self, disk: &DiskId, lun: Lun) -> Result<Vec<Device>> {
        let host = self.host.clone();
        let paths = blocking(move || bus::scsi_at(&host, lun)).await;
        if paths.is_empty() || self.metadata.read().await?.disks_at(lun).any(|other| self.disk_id(other) != *disk) {
            return Ok(Vec::new());
        }
        paths.iter().map(|path| Device::at(path)).collect()
    }

    /// The metadata is not asked: it lags behind an attach, so it cannot show that a disk is absent.
    async fn find(&self, _: &DiskId, publish_context: &BTreeMap<String, String>) -> Result<Option<PathBuf>> {
        let (host, lun) = (self.host.clone(), lun_in(publish_context)?);
        match blocking(move || bus::find(&host, lun)).await {
            Err(Error::NoDevice(_)) => Ok(None),
            found => found.map(Some),
        }
    }

    async fn device(&self, disk: &DiskId, publish_context: &BTreeMap<String, String>) -> Result<PathBuf> {
        let lun = lun_in(publish_context)?;
        let start = Instant::now();
        let mut next_rescan = start;
        loop {
            let error = match self.look(disk, lun).await {
                Ok(device) => return Ok(device),
                Err(error) => error,
            };
            // Another disk at the LUN may be lag too, but if it is not, someone should hear of it soon.
            let wait_timeout =
                if matches!(error, Error::OtherDisk { .. }) { self.wait_timeout / 8 } else { self.wait_timeout };
            if start.elapsed() >= wait_timeout {
                return Err(error);
            }
            if matches!(error, Error::NoDevice(_)) && Instant::now() >= next_rescan {
                let host = self.host.clone();
                blocking(move || sysfs::rescan(&host)).await;
                next_rescan = Instant::now() + RESCAN_INTERVAL;
            }
            sleep(POLL).await;
        }
    }
}
