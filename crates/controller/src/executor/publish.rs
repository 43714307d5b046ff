//! Attaches and detaches on a back end whose replies are the proof. Each operation is one call.

use std::{sync::Arc, time::Duration};

use diskmoor_core::{
    ops::{AttachmentAction, AttachmentOp, AttachmentResult, OpState},
    reason::Blocked,
    state::Input,
    view::Key,
};
use diskmoor_types::{CloudError, Priority, Uid};
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::timeout,
};
use tracing::{info, info_span, warn};

use super::Executor;

/// A shorter wait for a permit is not worth a condition and an event.
const NOTABLE_DELAY: Duration = Duration::from_secs(3);

/// The limits on calls that are open at once. Background work has its own, so that it never keeps a pod waiting.
pub(super) struct PublishPermits {
    urgent: Semaphore,
    background: Semaphore,
}

impl Default for PublishPermits {
    fn default() -> Self {
        Self { urgent: Semaphore::new(100), background: Semaphore::new(10) }
    }
}

impl Executor {
    /// Starts the operation of the record with this uid.
    pub(super) fn start_publish(self: &Arc<Self>, record: Uid, op: AttachmentOp) {
        let span = self.cluster.telemetry.traces.for_op(&op, info_span!("publish", node = op.node.as_str()));
        self.spawn(Key::Disk(op.disk.clone()), span, |this| async move {
            let _permit = this.await_publish_permit(&record, &op).await;
            let result = this.deadline.change(Box::pin(this.run_publish(&record, &op))).await;
            let result =
                result.inspect_err(|error| warn!(%error, "the call failed")).unwrap_or_else(AttachmentResult::Failed);
            Input::AttachmentOp(record, OpState::Done(result))
        });
    }

    /// Waits for a permit, and has a long wait explained. Background work becomes urgent once a detach waits for it.
    async fn await_publish_permit(&self, record: &Uid, op: &AttachmentOp) -> Option<SemaphorePermit<'_>> {
        let report = |blocked| {
            self.cluster
                .states
                .send(Key::Disk(op.disk.clone()), Input::AttachmentOp(record.clone(), OpState::Running(blocked)));
        };
        let PublishPermits { urgent, background } = &self.publish_permits;
        let mut is_background = op.priority == Priority::Background;
        let mut permit = Box::pin((if is_background { background } else { urgent }).acquire());
        loop {
            if let Ok(permit) = timeout(NOTABLE_DELAY, &mut permit).await {
                report(None);
                return permit.ok();
            }
            if is_background && self.cluster.cache.read().disk(&op.disk).is_asked_to_detach() {
                (is_background, permit) = (false, Box::pin(urgent.acquire()));
            } else {
                report(Some(Blocked::queued()));
            }
        }
    }

    async fn run_publish(&self, record: &Uid, op: &AttachmentOp) -> Result<AttachmentResult, CloudError> {
        let AttachmentOp { disk, vm, action, publish_params, .. } = op;
        let secrets = &self.secrets(publish_params.secret.as_ref()).await?;
        match action {
            AttachmentAction::Attach { context, .. } => {
                let publish_context =
                    self.cloud.publish(disk, vm, &publish_params.capability, context, secrets).await?;
                info!("volume published");
                Ok(AttachmentResult::Attached(publish_context))
            }
            AttachmentAction::Detach { .. } => {
                self.cluster.confirm_detach(record, op).await?;
                self.cloud.unpublish(disk, vm, secrets).await?;
                info!("volume unpublished");
                Ok(AttachmentResult::Detached)
            }
        }
    }
}
