//! Reads objects from the API server rather than from the cache, before anything is let go.

use std::{collections::BTreeSet, fmt::Debug, ops::Deref};

use diskmoor_api::keys;
use diskmoor_core::{
    names,
    objects::snapshot_api::VolumeSnapshot,
    ops::AttachmentOp,
    view::{FreshRead, ReadSet, VolumeReadSet},
};
use diskmoor_types::{CloudError, Code, ErrorKind, NodeName, PvName};
use futures::future::try_join_all;
use k8s_openapi::api::{
    coordination::v1::Lease,
    core::v1::{Node, PersistentVolume, PersistentVolumeClaim},
    storage::v1::{CSIDriver, CSINode, VolumeAttachment},
};
use kube::api::ListParams;

use super::{Cluster, pods};
use crate::{
    api_server::{ApiError, call},
    cache::{Cached, DriverNodeObject, RecordObject, VolumeObject},
};

impl Cluster {
    /// Reads all of `set` into the cache, and gives what is then known to be current.
    pub(crate) async fn read(&self, set: &ReadSet) -> Result<FreshRead, ApiError> {
        match set {
            ReadSet::Volume(volume) => {
                let awaited_pvs = self.read_claims(volume).await?;
                Ok(FreshRead { awaited_pvs, awaited_on: self.read_volume(volume).await?, ..set.covers() })
            }
            ReadSet::Node(node) => {
                let ((controllers, claims), ..) = tokio::try_join!(
                    pods::read_with_claims(self, node),
                    self.refresh::<Node>(&node.node),
                    self.refresh::<Lease>(&node.node),
                    self.refresh_driver_node(&node.node),
                    self.refresh_all::<RecordObject>(&node.records),
                )?;
                Ok(FreshRead { controllers, claims, ..set.covers() })
            }
            ReadSet::Snapshots(keys) => self.refresh_all::<VolumeSnapshot>(keys).await.map(|()| set.covers()),
        }
    }

    /// A node writes its own AzDriverNode, so one that cannot be parsed must not keep that node from being fenced.
    async fn refresh_driver_node(&self, node: &str) -> Result<(), ApiError> {
        match self.refresh::<DriverNodeObject>(node).await {
            Err(ApiError::Unreadable { .. }) => Ok(()),
            result => result,
        }
    }

    /// A controller that may not read the CSIDriver has never been in direct mode.
    async fn refresh_csi_driver(&self, name: Option<&str>) -> Result<(), ApiError> {
        let Some(name) = name else { return Ok(()) };
        match self.refresh::<CSIDriver>(name).await {
            Err(error) if error.has_code(403) => Ok(()),
            result => result,
        }
    }

    /// Reads a volume's claims. Gives the PersistentVolumes for which one still waits.
    async fn read_claims(&self, set: &VolumeReadSet) -> Result<BTreeSet<PvName>, ApiError> {
        self.refresh_all::<PersistentVolumeClaim>(&set.pvcs).await?;
        let cache = self.cache.read();
        Ok(set.pvs.iter().filter(|pv| cache.waiting_claim(pv).is_some()).cloned().collect())
    }

    /// Reads a volume's other objects. Gives the nodes on which a pod that has not started needs the disk.
    async fn read_volume(&self, set: &VolumeReadSet) -> Result<BTreeSet<NodeName>, ApiError> {
        let (awaited_on, ..) = tokio::try_join!(
            pods::awaited_on(self, set.pending_pods.as_ref()),
            pods::read_on_nodes(self, set),
            self.refresh_csi_driver(set.csi_driver.as_deref()),
            self.refresh_all::<VolumeObject>(&set.volumes),
            self.refresh_all::<RecordObject>(&set.records),
            self.refresh_all::<VolumeAttachment>(&set.volume_attachments),
            self.refresh_all::<PersistentVolume>(&set.pvs),
            self.refresh_all::<Node>(&set.nodes),
            self.refresh_all::<CSINode>(&set.csi_nodes),
            self.refresh_all::<DriverNodeObject>(&set.driver_nodes),
            self.refresh_all::<VolumeSnapshot>(&set.snapshots),
        )?;
        if let Some(disk) = &set.list_records_of {
            let selector = format!("{}={}", keys::DISK_LABEL, names::disk_digest(self.cache.read().driver(), disk));
            let sent = self.list_number::<RecordObject>();
            for record in call(self.api::<RecordObject>().list(&ListParams::default().labels(&selector))).await? {
                self.ingest_reply(sent, record).await?;
            }
        }
        Ok(awaited_on)
    }

    /// Passes if the record with this uid, as it is now, lets its operation detach the disk.
    pub(crate) async fn confirm_detach(&self, uid: &str, op: &AttachmentOp) -> Result<(), DetachRefusal> {
        let cached = || {
            let mut records = self.cache.read().disk(&op.disk).volume.records.into_iter();
            records.find(|record| record.meta.uid == uid && op.may_detach(record)).ok_or(DetachRefusal::Changed)
        };
        self.refresh::<RecordObject>(&cached()?.meta.name).await.map_err(DetachRefusal::Unread)?;
        cached().map(drop)
    }

    async fn refresh_all<K: Cached>(&self, names: &BTreeSet<impl Deref<Target = str>>) -> Result<(), ApiError> {
        try_join_all(names.iter().map(|name| self.refresh::<K>(name))).await.map(drop)
    }
}

/// Why a detach is not sent.
#[derive(Debug, thiserror::Error)]
pub(crate) enum DetachRefusal {
    #[error("the record changed while its detach waited; no action is needed")]
    Changed,
    #[error("the record could not be read before its detach: {0}; check the API server")]
    Unread(ApiError),
}

impl From<DetachRefusal> for CloudError {
    fn from(refusal: DetachRefusal) -> Self {
        Self::new(ErrorKind::Retryable, Code::Aborted, refusal.to_string())
    }
}
