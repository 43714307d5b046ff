//! Creates, reads and deletes snapshots.

use std::sync::Arc;

use diskmoor_core::{
    ops::{SnapshotAction, SnapshotOp, SnapshotResult},
    state::Input,
    view::Key,
};
use diskmoor_types::{CloudError, Priority, Uid};
use tracing::info_span;

use super::Executor;

/// The priority of every call about a snapshot. No number of snapshots may spend the calls that a pod or a fence waits for.
pub(crate) const SNAPSHOT_PRIORITY: Priority = Priority::Background;
/// How many calls about snapshots are open at once.
pub(super) const OPEN_CALLS: usize = 16;

impl Executor {
    /// Starts the operation of the VolumeSnapshotContent with this uid.
    pub(super) fn start_snapshot_op(self: &Arc<Self>, key: &Key, content: Uid, op: SnapshotOp) {
        self.spawn(key.clone(), info_span!("snapshot"), |this| async move {
            let result = this.snapshot_call(async { Box::pin(this.run_snapshot_op(&op)).await }).await;
            Input::SnapshotOpDone(content, this.clock.now(), result)
        });
    }

    /// Waits until few enough calls about snapshots are open, and only then starts `call` and its deadline.
    pub(crate) async fn snapshot_call<T>(
        &self,
        call: impl Future<Output = Result<T, CloudError>>,
    ) -> Result<T, CloudError> {
        let _permit = self.snapshot_permits.acquire().await;
        self.deadline.change(call).await
    }

    async fn run_snapshot_op(&self, op: &SnapshotOp) -> SnapshotResult {
        let (cloud, priority) = (&self.cloud, SNAPSHOT_PRIORITY);
        let secrets = &self.secrets(op.secret.as_ref()).await?;
        match &op.action {
            SnapshotAction::Create { request, .. } => cloud.create_snapshot(request, secrets, priority).await.map(Some),
            SnapshotAction::Read(handle) => cloud.snapshot(handle, secrets, priority).await,
            SnapshotAction::Delete(handle) => cloud.delete_snapshot(handle, secrets, priority).await.map(|()| None),
        }
    }
}
