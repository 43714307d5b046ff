//! Deletes the disks that unanswered requests have made after their provisioning was finished or given up.

use std::{collections::BTreeMap, fmt::Debug, sync::Arc, time::Duration};

use diskmoor_cloud::Secrets;
use diskmoor_core::{
    audit::end_of_late_disk_search,
    objects::{AzVolume, Kind, LateDiskSearch, late_disk_search},
    plan::{Event, Write},
    view::Key,
};
use diskmoor_types::{CloudError, DiskId, Priority, Uid};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use tokio::time::sleep;
use tracing::warn;

use crate::{api_server::ApiError, cache::VolumeObject, clock::Clock, cluster::Cluster, executor::Executor};

pub(crate) struct LateDisks {
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) executor: Arc<Executor>,
    pub(crate) clock: Clock,
}

#[derive(Debug, thiserror::Error)]
enum SearchError {
    #[error(transparent)]
    Cloud(#[from] CloudError),
    #[error(transparent)]
    Api(#[from] ApiError),
}

impl LateDisks {
    pub(crate) async fn run(self, interval: Duration) {
        // The older a request is, the less likely it is to land, and the less often the cloud is searched.
        let mut next_search: BTreeMap<Uid, Timestamp> = BTreeMap::new();
        loop {
            let volumes = self.cluster.cache.read().unanswered_volumes();
            next_search.retain(|uid, due| *due > self.clock.now() && volumes.iter().any(|it| it.meta.uid == *uid));
            for volume in &volumes {
                let now = self.clock.now();
                let end = end_of_late_disk_search(volume, now, self.executor.deadline.0);
                let is_due =
                    self.cluster.states.may_plan() && (end.is_some() || !next_search.contains_key(&volume.meta.uid));
                let Some(search) = late_disk_search(volume, now).filter(|_| is_due) else { continue };
                if let Err(error) = self.search(volume, &search, end).await {
                    warn!(pv = search.pv, %error, "the search for a disk that a late request has made failed");
                }
                let age = now.duration_since(volume.meta.created);
                next_search.insert(volume.meta.uid.clone(), now.saturating_add(age / 8).unwrap_or(now));
            }
            sleep(interval).await;
        }
    }

    /// Deletes the late disks that the cloud has now, and then makes the write that ends the search, if this is the last.
    async fn search(
        &self,
        volume: &AzVolume,
        search: &LateDiskSearch<'_>,
        mut end: Option<Write>,
    ) -> Result<(), SearchError> {
        let Executor { cloud, deadline, .. } = &*self.executor;
        let kept = search.keeps_one.then(|| cloud.disk_id(search.handle)).transpose()?;
        let found = deadline.read(cloud.disks_made_for(search.pv, search.handle)).await?;
        for disk in found.into_iter().filter(|disk| Some(disk) != kept.as_ref()) {
            if self.is_unwanted(volume, search, &disk).await? {
                deadline.change(cloud.delete_disk(&disk, Some(search.pv), Secrets::NONE, Priority::Background)).await?;
                let message =
                    format!("A request that got no answer has made disk {disk} late, and it was deleted again.");
                self.cluster.publish(
                    Kind::AzVolume,
                    &volume.meta.name,
                    &volume.meta.uid,
                    Event::normal("LateDiskDeleted", message),
                );
            } else if self.cluster.cache.read().disk(&disk).is_only_dangling() {
                // A late attach has put the disk on a node. A later search deletes it, once it has been detached.
                end = None;
            }
        }
        if let Some(write) = end {
            self.cluster.apply(&Key::Provisioning(search.pv.into()), &write).await?;
        }
        Ok(())
    }

    /// Whether fresh reads show the AzVolume as it was, no claim that waits for a disk of that name, and nothing naming `disk`.
    async fn is_unwanted(
        &self,
        volume: &AzVolume,
        search: &LateDiskSearch<'_>,
        disk: &DiskId,
    ) -> Result<bool, ApiError> {
        if let Some(stored) = &volume.provisioning {
            self.cluster.refresh::<PersistentVolumeClaim>(&stored.request.claim_key()).await?;
        }
        self.cluster.refresh::<PersistentVolume>(search.pv).await?;
        self.cluster.refresh::<VolumeObject>(&volume.meta.name).await?;
        let cache = self.cluster.cache.read();
        let (provisioning, of_disk) = (cache.provisioning(&search.pv.into()), cache.disk(disk));
        let is_this_one = |other: &Arc<AzVolume>| other.meta.uid == volume.meta.uid;
        let mut same = provisioning.volume.volumes.iter().filter(|other| is_this_one(other));
        Ok(same.any(|it| late_disk_search(it, self.clock.now()).as_ref() == Some(search))
            && provisioning.input.is_none()
            && !of_disk.names_disk()
            && of_disk.volumes.iter().all(is_this_one))
    }
}
