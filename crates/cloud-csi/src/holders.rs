//! Where volumes are published, for a driver that says so.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use diskmoor_csi::v1 as csi;
use diskmoor_types::{CloudError, Code, DiskId, VmId};
use futures::{StreamExt, stream};
use tokio::sync::Mutex;
use tracing::warn;

use crate::{Client, CsiCloud, fault, pages::Pages, profile::Rpc};

const PAGE: i32 = 500;
const READS_AT_ONCE: usize = 4;

pub(crate) type Holders = BTreeMap<DiskId, Vec<VmId>>;

/// The last list, and when it began. Those who waited for it together share it.
pub(crate) type LastList = Mutex<Option<(Instant, Result<Arc<Holders>, CloudError>)>>;

impl CsiCloud {
    /// The nodes that have the volume. `None` if the driver says that the volume does not exist, which a list that
    /// leaves it out does not say.
    pub(crate) async fn holders_of(&self, volume: &DiskId) -> Result<Option<Vec<VmId>>, CloudError> {
        if !self.profile.has(Rpc::GetVolume) {
            return Ok(Some(self.fresh_list().await?.get(volume).cloned().unwrap_or_default()));
        }
        let request = csi::ControllerGetVolumeRequest { volume_id: volume.to_string() };
        let send = |mut driver: Client| async move { driver.controller_get_volume(request).await };
        match self.link.call("ControllerGetVolume", &[], send).await {
            Ok(reply) => {
                let status = reply.status.ok_or_else(|| fault::malformed("ControllerGetVolume", "status"))?;
                Ok(Some(nodes(&status.published_node_ids)))
            }
            Err(error) if error.code == Code::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub(crate) async fn holders_of_all(&self, volumes: &[DiskId]) -> Result<Holders, CloudError> {
        if self.profile.has(Rpc::ListVolumes) {
            let list = self.fresh_list().await?;
            // Some drivers list only the volumes that are published.
            return Ok(volumes.iter().map(|id| (id.clone(), list.get(id).cloned().unwrap_or_default())).collect());
        }
        let read = |id: DiskId| async move {
            let holders = self.holders_of(&id).await;
            let holders =
                holders.inspect_err(|error| warn!(volume = %id, %error, "a volume could not be read")).ok()?;
            Some((id, holders.unwrap_or_default()))
        };
        let reads: Vec<_> = volumes.iter().cloned().map(read).collect();
        Ok(stream::iter(reads).buffer_unordered(READS_AT_ONCE).filter_map(std::future::ready).collect().await)
    }

    /// One that begins after this call.
    async fn fresh_list(&self) -> Result<Arc<Holders>, CloudError> {
        let asked = Instant::now();
        let mut last = self.last_list.lock().await;
        match &*last {
            Some((began, list)) if *began > asked => list.clone(),
            _ => {
                let began = Instant::now();
                last.insert((began, self.list().await.map(Arc::new))).1.clone()
            }
        }
    }

    async fn list(&self) -> Result<Holders, CloudError> {
        let (mut holders, mut pages) = (Holders::new(), Pages::new("ListVolumes"));
        while let Some(starting_token) = pages.next.take() {
            let request = csi::ListVolumesRequest { max_entries: PAGE, starting_token };
            let send = |mut driver: Client| async move { driver.list_volumes(request).await };
            let page = self.link.call("ListVolumes", &[], send).await?;
            for entry in page.entries {
                let Some(volume) = entry.volume else { continue };
                // A driver that lists node by node names a shared volume more than once.
                let known = holders.entry(DiskId::exact(&volume.volume_id)).or_default();
                known.extend(nodes(&entry.status.unwrap_or_default().published_node_ids));
            }
            pages.follow(page.next_token)?;
        }
        Ok(holders)
    }
}

fn nodes(ids: &[String]) -> Vec<VmId> {
    ids.iter().map(|id| VmId::exact(id)).collect()
}
