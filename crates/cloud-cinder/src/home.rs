//! Whether the credential leads to the cluster's own project and region.
//!
//! Anywhere else, every server and volume reads as deleted, which would confirm fences, detaches and deletions. So
//! once the cluster is known to have servers, "not found" is believed only after one of them has been seen.

use std::collections::BTreeSet;

use diskmoor_types::{CloudError, Code, ErrorKind};
use parking_lot::Mutex;

use crate::{
    api::{Calls, Service},
    ids::Id,
    models::Named,
};

/// The servers that Nodes name, or `None` once one has been seen.
pub(crate) struct Home(Mutex<Option<BTreeSet<Id>>>);

impl Home {
    pub(crate) fn new() -> Self {
        Self(Mutex::new(Some(BTreeSet::new())))
    }

    pub(crate) fn expect(&self, server: Id) {
        self.0.lock().as_mut().map(|expected| expected.insert(server));
    }

    /// Passes on a read of one of the cluster's servers.
    pub(crate) async fn server<T>(&self, calls: Calls<'_>, found: Option<T>) -> Result<Option<T>, CloudError> {
        if found.is_some() {
            *self.0.lock() = None;
        }
        self.confirm_absence(calls, found).await
    }

    /// Passes on a read, unless it found nothing and that proves nothing.
    pub(crate) async fn confirm_absence<T>(&self, calls: Calls<'_>, found: Option<T>) -> Result<Option<T>, CloudError> {
        if found.is_some() || self.0.lock().as_ref().is_none_or(BTreeSet::is_empty) {
            return Ok(found);
        }
        let servers: Vec<Named> = calls.list(Service::Nova, "servers", &[]).await?;
        let mut expected = self.0.lock();
        expected.take_if(|expected| servers.iter().any(|server| expected.contains(&server.id)));
        if expected.is_none() {
            return Ok(None);
        }
        let message = "none of the cluster's servers is in this project and region, so nothing is taken for deleted; \
                       check the credential and `region`";
        Err(CloudError::new(ErrorKind::Retryable, Code::Unavailable, message))
    }
}
