//! Why this process does not lead.

use std::fmt::Debug;

use crate::api_server::ApiError;

#[derive(Debug, thiserror::Error)]
pub enum LeadershipError {
    #[error("the volumes have been handed back; `diskmoor handback --undo` takes them over again")]
    HandedBack,
    #[error("Lease {lease} is held by {holder}")]
    Held { lease: String, holder: String },
    #[error("Lease {lease} is held by {holder}, which is no sidecar in this pod")]
    ForeignSidecar { lease: String, holder: String },
    #[error("Lease {lease} went to {holder}")]
    Taken { lease: String, holder: String },
    #[error("Lease {lease} cannot be {verb}: {cause}")]
    Api { lease: String, verb: &'static str, cause: Box<ApiError> },
    #[error("its Leases could not be renewed in time")]
    Expired,
    #[error("it has been told to stop")]
    Stopped,
    #[error("its own node has to be fenced")]
    OwnNodeFenced,
}
