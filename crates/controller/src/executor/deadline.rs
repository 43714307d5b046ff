//! The deadlines of calls to the cloud.

use std::time::Duration;

use diskmoor_types::{CloudError, Code, ErrorKind};
use tokio::time::timeout;

/// How long a settled read waits for a running update before it reports the VM as busy, which the planner explains.
pub(super) const SETTLE_TIMEOUT: Duration = Duration::from_secs(4);

/// How long one piece of cloud work may take: `--cloud-timeout`.
#[derive(Clone, Copy)]
pub(crate) struct Deadline(pub(crate) Duration);

impl Deadline {
    /// Puts the deadline on a call that may have an effect, so that its outcome is uncertain once that has passed.
    pub(crate) async fn change<T>(self, work: impl Future<Output = Result<T, CloudError>>) -> Result<T, CloudError> {
        timeout(self.0, work).await.unwrap_or_else(|_| {
            let message = format!("the cloud did not finish within {} s; see its activity log", self.0.as_secs());
            Err(CloudError::new(ErrorKind::Uncertain, Code::DeadlineExceeded, message))
        })
    }

    /// Puts the deadline on a read.
    pub(crate) async fn read<T>(self, read: impl Future<Output = Result<T, CloudError>>) -> Result<T, CloudError> {
        timeout(self.0 + SETTLE_TIMEOUT, read).await.unwrap_or_else(|_| {
            Err(CloudError::new(
                ErrorKind::Retryable,
                Code::Unavailable,
                "the cloud did not answer in time; check its status",
            ))
        })
    }
}
