//! Reads the instance metadata: always afresh, and within its limit of five requests a second.

use std::{sync::Arc, time::Duration};

use diskmoor_types::Lun;
use serde::Deserialize;
use serde_json::Value;
use tokio::{
    sync::Mutex,
    time::{Instant, sleep_until},
};
use url::Url;

use crate::{
    error::{Error, Result},
    metadata::{self, MetadataError},
};

const SPACING: Duration = Duration::from_millis(250);
/// The first request for Scheduled Events can take two minutes.
const EVENTS_TIMEOUT: Duration = Duration::from_secs(130);

#[derive(Deserialize)]
struct Instance {
    compute: Compute,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Compute {
    /// The VM's name. That of a uniform instance is like `pool_3`.
    #[serde(default)]
    pub name: String,
    pub location: String,
    /// The VM's zone, which is empty if it is in none.
    #[serde(default)]
    pub zone: String,
    #[serde(default)]
    pub vm_size: String,
    #[serde(default)]
    storage_profile: Value,
}

impl Compute {
    /// The handles of the disks that are listed at `lun`.
    pub fn disks_at(&self, lun: Lun) -> impl Iterator<Item = &str> {
        let disks = self.storage_profile["dataDisks"].as_array().into_iter().flatten();
        // The service writes its numbers as strings.
        let there = disks.filter(move |disk| disk["lun"] == *lun.to_string() || disk["lun"] == lun.number());
        there.map(|disk| disk["managedDisk"]["id"].as_str().filter(|id| !id.is_empty()).unwrap_or("unmanaged"))
    }
}

struct Reading {
    started: Instant,
    outcome: Result<Arc<Compute>, MetadataError>,
}

pub struct Metadata {
    client: reqwest::Client,
    url: String,
    events_url: String,
    latest: Mutex<Option<Reading>>,
}

impl Metadata {
    pub fn new(endpoint: &Url) -> reqwest::Result<Self> {
        let client = metadata::client()?;
        let endpoint = endpoint.as_str().trim_end_matches('/');
        let url = format!("{endpoint}/metadata/instance?api-version=2021-10-01");
        let events_url = format!("{endpoint}/metadata/scheduledevents?api-version=2020-07-01");
        Ok(Self { client, url, events_url, latest: Mutex::default() })
    }

    /// The answer to a request that began after this call did. Callers that wait together share one.
    pub async fn read(&self) -> Result<Arc<Compute>> {
        let asked = Instant::now();
        let mut latest = self.latest.lock().await;
        if let Some(reading) = &*latest {
            if reading.started > asked {
                return reading.outcome.clone().map_err(|cause| Error::Metadata(cause.to_string()));
            }
            sleep_until(reading.started + SPACING).await;
        }
        let started = Instant::now();
        let outcome = self.fetch().await.map(Arc::new);
        latest.insert(Reading { started, outcome }).outcome.clone().map_err(|cause| Error::Metadata(cause.to_string()))
    }

    pub async fn scheduled_events(&self) -> Result<Vec<u8>, MetadataError> {
        metadata::fetch(self.client.get(&self.events_url).header("Metadata", "true").timeout(EVENTS_TIMEOUT)).await
    }

    async fn fetch(&self) -> Result<Compute, MetadataError> {
        let body = metadata::fetch(self.client.get(&self.url).header("Metadata", "true")).await?;
        // The parser's message is left out: it can quote the document, which holds the VM's user data.
        let instance = serde_json::from_slice::<Instance>(&body);
        instance.map(|instance| instance.compute).map_err(|_| MetadataError::NotAVm)
    }
}
