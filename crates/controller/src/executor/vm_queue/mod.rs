//! One worker for each VM that has attaches or detaches waiting. [`diskmoor_core::vm_batch`] has its policy, and this has
//! its reads, updates and waits.

mod worker;

use std::sync::Arc;

use dashmap::DashMap;
use diskmoor_core::{ops::AttachmentOp, vm_batch::QUIET};
use diskmoor_types::{Priority, Uid, VmId};
use tokio::{
    sync::{Notify, mpsc},
    time::Instant,
};
use tracing::{Instrument, Span, debug_span, info_span};

use self::worker::VmWorker;
use super::Executor;
use crate::states::now;

/// The handles of the VMs that have a worker.
#[derive(Default)]
pub(super) struct VmQueues(DashMap<VmId, QueueHandle>);

struct QueueHandle {
    inbox: mpsc::UnboundedSender<Submission>,
    /// Notified when a fence's operation is put in the inbox.
    fence_notify: Arc<Notify>,
    last_submission: Instant,
}

/// An operation on its way to its VM's worker.
struct Submission {
    record: Uid,
    op: AttachmentOp,
    at: std::time::Instant,
    /// The span that lasts while the operation is queued.
    span: Span,
}

impl VmQueues {
    /// Whether a VM other than `vm` has just got an operation.
    fn others_are_busy(&self, vm: &VmId) -> bool {
        self.0.iter().any(|handle| handle.key() != vm && handle.last_submission.elapsed() < QUIET)
    }
}

impl Executor {
    /// Hands the operation of the record with this uid to its VM's worker, which is started if there is none.
    pub(super) fn submit_to_vm(self: &Arc<Self>, record: Uid, op: AttachmentOp) {
        let span = self.cluster.telemetry.traces.for_op(&op, debug_span!(parent: None, "job", vm = %op.vm));
        // The entry stays locked during the send, so a worker cannot retire between the two.
        let mut handle = self.vm_queues.0.entry(op.vm.clone()).or_insert_with(|| {
            let ((sender, inbox), fence_notify) = (mpsc::unbounded_channel(), Arc::new(Notify::new()));
            let worker = VmWorker::new(self.clone(), op.vm.clone(), inbox);
            tokio::spawn(
                worker.run(fence_notify.clone()).instrument(info_span!(parent: None, "vm_queue", vm = %op.vm)),
            );
            QueueHandle { inbox: sender, fence_notify, last_submission: Instant::now() }
        });
        handle.last_submission = Instant::now();
        let is_for_a_fence = op.priority == Priority::Fence;
        // The worker keeps its end of the channel for as long as the handle is in the map.
        let _ = handle.inbox.send(Submission { record, op, at: now(), span });
        if is_for_a_fence {
            handle.fence_notify.notify_waiters();
        }
    }
}
