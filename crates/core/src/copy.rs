//! A claim's data source: whether a disk may be filled from it, and what keeps it there meanwhile.

use std::{fmt, sync::Arc};

use crate::{
    bound::Bound,
    claim::Claim,
    names,
    order::Original,
    quantity,
    snapshot::objects::{Content, Request},
    step::Kind,
    view::{Meta, Pv},
};

/// By `namespace/name`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum DataSource {
    Claim(Arc<str>),
    Snapshot(Arc<str>),
}

impl fmt::Display for DataSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Claim(key) => write!(f, "claim {key}"),
            Self::Snapshot(key) => write!(f, "VolumeSnapshot {key}"),
        }
    }
}

/// A data source that is bound to an object of our driver.
#[derive(Clone, Debug, PartialEq)]
pub enum Found {
    Claim(Arc<Bound>, Arc<Pv>),
    Snapshot(Arc<Request>, Arc<Content>),
}

impl Found {
    /// `None` unless each names the other. Otherwise anyone could read any volume by naming it.
    pub fn claim(claim: Arc<Bound>, pv: Arc<Pv>) -> Option<Self> {
        let mutual = pv.claim.as_ref().is_some_and(|it| it.uid == claim.meta.uid) && claim.pv == pv.meta.name;
        mutual.then_some(Self::Claim(claim, pv))
    }

    pub fn snapshot(request: Arc<Request>, content: Arc<Content>) -> Option<Self> {
        let mutual = content.owner.uid == request.meta.uid && request.content == content.meta.name;
        mutual.then_some(Self::Snapshot(request, content))
    }

    /// The object, and the finalizer that keeps it while it is copied.
    pub fn guard(&self) -> (Kind, &Meta, &'static str) {
        match self {
            Self::Claim(claim, _) => (Kind::Claim, &claim.meta, names::CLONING_FINALIZER),
            Self::Snapshot(request, _) => (Kind::Snapshot, &request.meta, names::RESTORING_FINALIZER),
        }
    }

    /// Whether this is the disk or snapshot that `original` names.
    pub fn is(&self, original: &Original) -> bool {
        match (self, original) {
            (Self::Claim(_, pv), Original::Disk(handle)) => pv.source.handle == *handle,
            (Self::Snapshot(_, content), Original::Snapshot(handle)) => content.status.handle.as_ref() == Some(handle),
            _ => false,
        }
    }

    pub fn is_guarded(&self) -> bool {
        let (_, meta, finalizer) = self.guard();
        meta.has_finalizer(finalizer)
    }

    /// What to fill `claim`'s disk from and the least size for it, or a clause on why that cannot be done.
    pub fn original(&self, claim: &Claim) -> Result<(Original, i64), String> {
        // The cluster's snapshot-controller spares the content of a deleted VolumeSnapshot while a claim names that.
        let going = match self {
            Self::Claim(claim, _) => claim.meta.deleting,
            Self::Snapshot(_, content) => content.meta.deleting,
        };
        if going && !self.is_guarded() {
            return Err("is being deleted; use another".into());
        }
        let (original, block, asked, bytes) = match self {
            // A disk is often larger than its claim asked, and a clone need only ask for as much.
            Self::Claim(source, pv) => {
                let asked = source.required_bytes.min(pv.bytes);
                (Original::Disk(pv.source.handle.clone()), Some(pv.source.usage.block), asked, pv.bytes)
            }
            Self::Snapshot(_, content) => {
                let handle = content.status.handle.clone().filter(|_| content.is_ready());
                let handle = handle.ok_or("is not ready yet; wait, or see its status")?;
                let bytes = content.status.bytes.unwrap_or_default();
                (Original::Snapshot(handle), content.block, bytes, bytes)
            }
        };
        if block.is_some_and(|block| block != claim.block) {
            let mode = if claim.block { "Filesystem" } else { "Block" };
            return Err(format!("has volumeMode {mode}; create the claim with that"));
        }
        if claim.required_bytes < asked {
            return Err(format!("is {} in size; create the claim with at least that", quantity::text(asked)));
        }
        Ok((original, bytes))
    }
}
