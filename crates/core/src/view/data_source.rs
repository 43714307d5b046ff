//! A claim's data source: whether a disk may be filled from it, and what keeps it there meanwhile.

use std::{fmt::Debug, sync::Arc};

use diskmoor_types::{ContentSource, quantity};

use crate::{
    names,
    objects::{BoundPvc, Kind, Meta, PendingPvc, Pv, SnapshotContent, VolumeSnapshot},
};

/// A data source that is bound to an object of our driver.
#[derive(Clone, Debug, PartialEq)]
pub enum ResolvedDataSource {
    Claim(Arc<BoundPvc>, Arc<Pv>),
    Snapshot(Arc<VolumeSnapshot>, Arc<SnapshotContent>),
}

/// Why a claim cannot be filled from its data source, as a clause about that source.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum DataSourceError {
    #[error("does not exist, is not bound yet, or is another driver's; check spec.dataSource")]
    NotFound,
    #[error("is being deleted; use another")]
    Deleting,
    #[error("is not ready yet; wait, or see its status")]
    NotReady,
    #[error("has volumeMode {0}; create the claim with that")]
    OtherVolumeMode(&'static str),
    #[error("is {} in size; create the claim with at least that", quantity::text(*.0))]
    Larger(i64),
}

impl ResolvedDataSource {
    /// A claim as a data source, if it and its PersistentVolume name each other. Otherwise anyone could read any volume
    /// by naming it.
    pub fn claim(claim: Arc<BoundPvc>, pv: Arc<Pv>) -> Option<Self> {
        let mutual = pv.claim.as_ref().is_some_and(|it| it.uid == claim.meta.uid) && claim.pv == pv.meta.name;
        mutual.then_some(Self::Claim(claim, pv))
    }

    pub fn snapshot(snapshot_object: Arc<VolumeSnapshot>, content: Arc<SnapshotContent>) -> Option<Self> {
        let mutual = content.owner.uid == snapshot_object.meta.uid && snapshot_object.content == content.meta.name;
        mutual.then_some(Self::Snapshot(snapshot_object, content))
    }

    /// The object, and the finalizer that keeps it while it is copied.
    pub fn protection(&self) -> (Kind, &Meta, &'static str) {
        match self {
            Self::Claim(claim, _) => (Kind::Pvc, &claim.meta, names::CLONING_FINALIZER),
            Self::Snapshot(snapshot_object, _) => {
                (Kind::VolumeSnapshot, &snapshot_object.meta, names::RESTORING_FINALIZER)
            }
        }
    }

    /// Whether this is the disk or snapshot that `content_source` names.
    pub fn is(&self, content_source: &ContentSource) -> bool {
        match (self, content_source) {
            (Self::Claim(_, pv), ContentSource::Disk(handle)) => pv.source.handle == *handle,
            (Self::Snapshot(_, content), ContentSource::Snapshot(handle)) => {
                content.status.handle.as_ref() == Some(handle)
            }
            _ => false,
        }
    }

    pub fn is_protected(&self) -> bool {
        let (_, meta, finalizer) = self.protection();
        meta.has_finalizer(finalizer)
    }

    /// What to fill `claim`'s disk from, and the least size for that disk.
    pub fn content_source(&self, claim: &PendingPvc) -> Result<(ContentSource, i64), DataSourceError> {
        // The cluster's snapshot-controller spares the content of a deleted VolumeSnapshot while a claim names that.
        let going = match self {
            Self::Claim(claim, _) => claim.meta.deleting,
            Self::Snapshot(_, content) => content.meta.deleting,
        };
        if going && !self.is_protected() {
            return Err(DataSourceError::Deleting);
        }
        let (content_source, block, asked, bytes) = match self {
            // A disk is often larger than its claim asked, and a clone need only ask for as much.
            Self::Claim(source, pv) => {
                let asked = source.required_bytes.min(pv.bytes);
                (ContentSource::Disk(pv.source.handle.clone()), Some(pv.source.capability.block), asked, pv.bytes)
            }
            Self::Snapshot(_, content) => {
                let handle = content.status.handle.clone().filter(|_| content.is_ready());
                let handle = handle.ok_or(DataSourceError::NotReady)?;
                let bytes = content.status.bytes.unwrap_or_default();
                (ContentSource::Snapshot(handle), content.block, bytes, bytes)
            }
        };
        if block.is_some_and(|block| block != claim.block) {
            let mode = if claim.block { "Filesystem" } else { "Block" };
            return Err(DataSourceError::OtherVolumeMode(mode));
        }
        if claim.required_bytes < asked {
            return Err(DataSourceError::Larger(asked));
        }
        Ok((content_source, bytes))
    }
}
