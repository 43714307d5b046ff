//! OpenStack: a volume is found by its serial, and the server by its config drive or the metadata service.
//!
//! The device name that Nova reports is only a guess at what the guest will choose, so it is never used.

mod config_drive;
mod serial;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use diskmoor_types::{CINDER_ZONE_KEY, DiskId, Lun, label_value};
use serde::Deserialize;
use tokio::time::{Instant, sleep};
use tracing::info;
use url::Url;

use self::config_drive::ConfigDriveError;
use crate::{
    StartError,
    device::Device,
    error::{Error, Result},
    metadata::{self, MetadataError},
    platform::{HostPaths, NodeInfo, POLL, Platform, RESCAN_INTERVAL, WAIT_TIMEOUT},
    sysfs,
    tool::blocking,
};

const DOCUMENT: &str = "openstack/latest/meta_data.json";
/// The upstream driver's default. A guest cannot see how many its hypervisor allows.
const SLOTS: u32 = 256;

pub struct OpenStack {
    host: HostPaths,
    client: reqwest::Client,
    url: String,
    wait_timeout: Duration,
}

#[derive(Deserialize)]
struct Server {
    uuid: String,
    availability_zone: Option<String>,
}

impl Server {
    /// The server that a document describes. The parser's message is left out: it can quote the document, which holds the server's keys and password.
    fn parse(bytes: &[u8]) -> Option<Self> {
        serde_json::from_slice::<Self>(bytes).ok().filter(|server| serial::is_id(&server.uuid))
    }
}

impl OpenStack {
    pub fn new(host: HostPaths, metadata_endpoint: &Url) -> Result<Self, StartError> {
        let url = format!("{}/{DOCUMENT}", metadata_endpoint.as_str().trim_end_matches('/'));
        Ok(Self { host, client: metadata::client()?, url, wait_timeout: WAIT_TIMEOUT })
    }

    async fn server(&self) -> Result<Server> {
        let host = self.host.clone();
        let on_drive = blocking(move || config_drive::read(&host, DOCUMENT)).await;
        let why_not = match on_drive.and_then(|bytes| Server::parse(&bytes).ok_or(ConfigDriveError::NotAServer)) {
            Ok(server) => return Ok(server),
            Err(cause) => cause,
        };
        info!("asking the metadata service, since the config drive cannot be used: {why_not}");
        let deadline = Instant::now() + self.wait_timeout / 4;
        loop {
            match metadata::fetch(self.client.get(&self.url))
                .await
                .and_then(|bytes| Server::parse(&bytes).ok_or(MetadataError::NotAServer))
            {
                Ok(server) => return Ok(server),
                Err(_) if Instant::now() < deadline => sleep(POLL * 4).await,
                Err(cause) => return Err(Error::Metadata(format!("{cause} (nor the config drive: {why_not})"))),
            }
        }
    }
}

#[async_trait::async_trait]
impl Platform for OpenStack {
    fn disk_id(&self, handle: &str) -> DiskId {
        DiskId::new(handle.trim())
    }

    fn zone_key(&self) -> &'static str {
        CINDER_ZONE_KEY
    }

    async fn node_info(&self) -> Result<NodeInfo> {
        let Server { uuid, availability_zone } = self.server().await?;
        let topology = BTreeMap::from([(CINDER_ZONE_KEY.into(), label_value(&availability_zone.unwrap_or_default()))]);
        Ok(NodeInfo { id: Some(uuid.to_lowercase()), topology, slots: SLOTS, vm_size: None })
    }

    async fn find(&self, disk: &DiskId, _: &BTreeMap<String, String>) -> Result<Option<PathBuf>> {
        if !serial::is_id(disk.as_str()) {
            return Err(Error::Invalid("the volume handle is not a Cinder volume's id; correct it".into()));
        }
        let (host, disk) = (self.host.clone(), disk.clone());
        match blocking(move || serial::find(&host, &disk)).await {
            Err(Error::NoSerial(_)) => Ok(None),
            found => found.map(Some),
        }
    }

    async fn device(&self, disk: &DiskId, publish_context: &BTreeMap<String, String>) -> Result<PathBuf> {
        let start = Instant::now();
        let mut next_rescan = start;
        loop {
            match self.find(disk, publish_context).await? {
                Some(device) => return Ok(device),
                None if start.elapsed() >= self.wait_timeout => return Err(Error::NoSerial(disk.clone())),
                None => {}
            }
            if Instant::now() >= next_rescan {
                let host = self.host.clone();
                blocking(move || sysfs::rescan(&host)).await;
                next_rescan = Instant::now() + RESCAN_INTERVAL;
            }
            sleep(POLL).await;
        }
    }

    /// Volumes have no LUN here, and a detach takes the device away.
    async fn leftovers(&self, _: &DiskId, _: Lun) -> Result<Vec<Device>> {
        Ok(Vec::new())
    }
}
