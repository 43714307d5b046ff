//! Reads this node's AzVolumeAttachments. No mount is decided on a copy of one.
//!
//! A current list makes the API server scan etcd. So a record's name is guessed or taken from the API server's cache,
//! and the record is then read by name. Only a record that neither way finds is searched for in current lists.

use std::{collections::BTreeMap, future::ready, path::Path, sync::Arc, time::Duration};

use diskmoor_api::{AzVolumeAttachment, Content, ReservationRequest, Role, keys};
use diskmoor_core::names;
use diskmoor_types::DiskId;
use futures::StreamExt;
use kube::{
    Api, Client, ResourceExt,
    api::ListParams,
    runtime::{WatchStreamExt, watcher},
};

use crate::{
    Settings,
    device::Device,
    error::{Error, Result},
    platform::Platform,
    staged_volume::StagedVolume,
};

const TIMEOUT: Duration = Duration::from_secs(15);
const PAGE: u32 = 200;
const READ: &str = "read the AzVolumeAttachments";

/// Evidence that this node was a disk's Primary a moment ago.
pub struct Grant {
    pub record: String,
    pub uid: String,
    pub epoch: i64,
    pub read_only: bool,
    pub publish_context: BTreeMap<String, String>,
    pub content: Option<Content>,
    pub reservation: Option<ReservationRequest>,
}

impl Grant {
    pub fn staged_volume(&self, disk: &DiskId, device: &Device, staging: Option<&Path>) -> StagedVolume {
        StagedVolume::new(disk.as_str(), Some((&self.uid, self.epoch)), device, staging)
    }
}

impl TryFrom<AzVolumeAttachment> for Grant {
    type Error = Error;

    fn try_from(object: AzVolumeAttachment) -> Result<Self> {
        let (record, uid) = (object.name_any(), object.uid().unwrap_or_default());
        let status = object.status.unwrap_or_default();
        let found = match (status.usable_as(), status.state()) {
            (Some(Role::Primary), _) => {
                let publish_context = status.detail.map(|detail| detail.publish_context).unwrap_or_default();
                let (epoch, read_only) = (status.epoch.unwrap_or(0), status.read_only);
                let (content, reservation) = (status.content, status.reservation);
                return Ok(Self { record, uid, epoch, read_only, publish_context, content, reservation });
            }
            (Some(Role::Replica), _) => "a Replica".into(),
            _ if status.fence.is_some() => "fenced".into(),
            _ if status.detach.is_some() => "being detached".into(),
            (None, state) => match status.contended_by {
                Some(node) => return Err(Error::Contended { record, node }),
                None => state.map_or("new".into(), |state| format!("{state:?}")),
            },
        };
        Err(Error::NotPrimary { record, found })
    }
}

#[derive(Clone)]
pub struct Records {
    api: Api<AzVolumeAttachment>,
    node: String,
    driver: String,
    platform: Arc<dyn Platform>,
}

impl Records {
    pub fn new(client: Client, settings: &Settings, platform: Arc<dyn Platform>) -> Self {
        let api = Api::namespaced(client, &settings.namespace);
        Self { api, node: settings.node.clone(), driver: settings.driver.clone(), platform }
    }

    pub async fn grant(&self, disk: &DiskId) -> Result<Grant> {
        let usual = self.get(&names::record(&self.driver, disk, &self.node).plain).await?;
        if let Some(Ok(grant)) = usual.filter(|record| self.is_of(record, disk)).map(Grant::try_from) {
            return Ok(grant);
        }
        let mut records = self.reread(|record| self.is_of(record, disk)).await?;
        // A record from the upstream driver has no label of ours until the controller adopts it.
        let labelled = format!("{}={}", keys::DISK_LABEL, names::disk_digest(&self.driver, disk));
        for selector in [labelled, format!("!{}", keys::DISK_LABEL)] {
            if records.is_empty() {
                records = self.list(&selector).await?;
                records.retain(|record| self.is_of(record, disk));
            }
        }
        let grants = records.into_iter().map(Grant::try_from);
        grants.reduce(Result::or).unwrap_or_else(|| Err(Error::NoRecord { node: self.node.clone() }))
    }

    /// Returns once a record makes this node the disk's Primary. That is only a reason to call [`Self::grant`], which decides.
    pub async fn until_primary(&self, disk: &DiskId) {
        let is_primary = |record: &AzVolumeAttachment| {
            self.is_ours(record)
                && self.is_of(record, disk)
                && record.status.as_ref().is_some_and(|status| status.usable_as() == Some(Role::Primary))
        };
        let usual = self.get(&names::record(&self.driver, disk, &self.node).plain).await;
        if usual.is_ok_and(|record| record.as_ref().is_some_and(is_primary)) {
            return;
        }
        let (node, digest) = (names::label_value(&self.node), names::disk_digest(&self.driver, disk));
        let selector = format!("{}={node},{}={digest}", keys::NODE_LABEL, keys::DISK_LABEL);
        let config = watcher::Config::default().labels(&selector).any_semantic();
        let records = watcher(self.api.clone(), config).default_backoff().applied_objects();
        records.any(|record| ready(record.is_ok_and(|record| is_primary(&record)))).await;
    }

    /// Reads the record again. It has to be the same attachment, at the same place, and Primary in the same epoch.
    pub async fn renew(&self, grant: &Grant) -> Result<Grant> {
        let now = self.get(&grant.record).await?.map(Grant::try_from).transpose()?;
        now.filter(|now| {
            (&now.uid, now.epoch, &now.publish_context) == (&grant.uid, grant.epoch, &grant.publish_context)
        })
        .ok_or_else(|| Error::RecordChanged { record: grant.record.clone() })
    }

    /// Whether the record under which the disk was staged is still there, and neither fenced nor being detached.
    pub async fn is_in_force(&self, staged_volume: &StagedVolume) -> Result<bool> {
        let records = match &staged_volume.uid {
            Some(uid) => self.with_uids(std::slice::from_ref(uid)).await?,
            None => self.reread(|record| self.is_of(record, &DiskId::new(&staged_volume.disk))).await?,
        };
        Ok(!records.iter().all(is_revoked))
    }

    /// The `uids` whose records are Used or gone.
    pub async fn settled(&self, uids: Vec<String>) -> Result<Vec<String>> {
        let records = self.with_uids(&uids).await?;
        let is_used = |it: &AzVolumeAttachment| it.status.as_ref().is_some_and(|it| it.content == Some(Content::Used));
        let waiting: Vec<String> = records.iter().filter(|it| !is_used(it)).filter_map(ResourceExt::uid).collect();
        Ok(uids.into_iter().filter(|uid| !waiting.contains(uid)).collect())
    }

    /// The records with these uids. One that is not returned is gone.
    pub async fn with_uids(&self, uids: &[String]) -> Result<Vec<AzVolumeAttachment>> {
        let is_wanted = |it: &AzVolumeAttachment| it.metadata.uid.as_ref().is_some_and(|uid| uids.contains(uid));
        let mut records = self.reread(is_wanted).await?;
        // To be missing from a cached list by label is not to be gone.
        if records.len() < uids.len() {
            records = self.list("").await?;
            records.retain(is_wanted);
        }
        Ok(records)
    }

    /// The records that are labelled with this node, as the API server's cache has them.
    pub async fn cached(&self) -> Result<Vec<AzVolumeAttachment>> {
        let selector = format!("{}={}", keys::NODE_LABEL, names::label_value(&self.node));
        let list = ask(READ, self.api.list(&ListParams::default().labels(&selector).match_any())).await?;
        Ok(list.items.into_iter().filter(|record| self.is_ours(record)).collect())
    }

    /// The current versions of the cached records that are wanted.
    async fn reread(&self, is_wanted: impl Fn(&AzVolumeAttachment) -> bool) -> Result<Vec<AzVolumeAttachment>> {
        let mut records = Vec::new();
        for cached in self.cached().await? {
            if is_wanted(&cached) {
                records.extend(self.get(&cached.name_any()).await?.filter(&is_wanted));
            }
        }
        Ok(records)
    }

    async fn get(&self, name: &str) -> Result<Option<AzVolumeAttachment>> {
        Ok(ask(READ, self.api.get_opt(name)).await?.filter(|record| self.is_ours(record)))
    }

    fn is_ours(&self, record: &AzVolumeAttachment) -> bool {
        is_on_node(record, &self.node, &self.driver)
    }

    fn is_of(&self, record: &AzVolumeAttachment, disk: &DiskId) -> bool {
        self.platform.disk_id(&record.spec.volume_id) == *disk
    }

    async fn list(&self, selector: &str) -> Result<Vec<AzVolumeAttachment>> {
        let mut params = ListParams::default().labels(selector).limit(PAGE);
        let mut records = Vec::new();
        loop {
            let page = ask(READ, self.api.list(&params)).await?;
            records.extend(page.items.into_iter().filter(|record| self.is_ours(record)));
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(records);
            }
        }
    }
}

/// Whether the record is of this node and this driver.
pub fn is_on_node(record: &AzVolumeAttachment, node: &str, driver: &str) -> bool {
    let labelled = record.labels().get(keys::DRIVER_LABEL).map_or(keys::AZURE_DRIVER, String::as_str);
    record.spec.node_name == node && labelled == driver
}

/// Whether the record can never be used again.
pub fn is_revoked(record: &AzVolumeAttachment) -> bool {
    record.status.as_ref().is_some_and(|status| status.fence.is_some() || status.detach.is_some())
}

/// Puts a time limit on a call to the API server, which the client does not.
pub async fn ask<T>(action: &'static str, call: impl Future<Output = kube::Result<T>>) -> Result<T> {
    let cause = match tokio::time::timeout(TIMEOUT, call).await {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(kube::Error::Api(status))) => status.message,
        Ok(Err(error)) => error.to_string(),
        Err(_) => format!("no answer in {TIMEOUT:?}"),
    };
    Err(Error::Api { action, cause })
}
