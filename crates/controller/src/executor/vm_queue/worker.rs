//! The rounds of one VM's queue: read the VM, decide, send an update or wait, and report.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use diskmoor_core::{
    ops::AttachmentResult,
    reason::Blocked,
    state::Input,
    view::Key,
    vm_batch::{Batch, BatchDecision, Linger, OpId, OpUpdate, Pause, QueueResults, QueuedOp, VmFacts, VmQueue},
};
use diskmoor_types::{Capabilities, CloudError, Code, ErrorKind, NodeName, Priority, Uid, Vm, VmId};
use futures::future::join_all;
use tokio::{
    sync::{Notify, mpsc},
    time::{sleep, timeout, timeout_at},
};
use tracing::{Instrument, Span, debug_span, info, info_span, warn};

use super::Submission;
use crate::{
    cluster::{DetachRefusal, drift},
    executor::{Executor, vm_reads::poll_interval},
    states::now,
};

/// How long a read of the VM can be used. After a longer wait for the API server, the VM could have been replaced.
const VM_READ_LASTS: Duration = Duration::from_secs(2);
/// How often a waiting operation looks whether a fence or a Primary is waiting for its disk.
const GIVE_WAY_POLL: Duration = Duration::from_millis(500);

pub(super) struct VmWorker {
    executor: Arc<Executor>,
    vm: VmId,
    inbox: mpsc::UnboundedReceiver<Submission>,
    queue: VmQueue,
    spans: BTreeMap<OpId, Span>,
    /// How many rounds in a row have ended in a wait for the VM.
    polls: u32,
}

/// Whether a batch may be sent, going by fresh reads of the records whose disks it detaches.
enum Confirmation {
    Confirmed,
    /// The batch is not sent, and these operations end.
    Refused(QueueResults),
    /// The batch is not sent, and is decided again after a wait.
    TryAgain,
}

impl VmWorker {
    pub(super) fn new(executor: Arc<Executor>, vm: VmId, inbox: mpsc::UnboundedReceiver<Submission>) -> Self {
        let queue = VmQueue::new(executor.capabilities.force_detach, executor.deadline.0);
        Self { executor, vm, inbox, queue, spans: BTreeMap::new(), polls: 0 }
    }

    /// Works until the queue and the inbox are empty.
    pub(super) async fn run(mut self, fence_notify: Arc<Notify>) {
        loop {
            if self.queue.ops().is_empty() {
                if self.executor.vm_queues.0.remove_if(&self.vm, |_, _| self.inbox.is_empty()).is_some() {
                    return;
                }
                self.linger().await;
            }
            self.round(&fence_notify).await;
        }
    }

    async fn round(&mut self, fence_notify: &Notify) {
        let fence_arrived = fence_notify.notified();
        self.collect();
        let span = self.executor.cluster.telemetry.traces.shared(debug_span!("round"), self.spans.values());
        let has_fence = self.queue.priority() == Priority::Fence;
        let decided = tokio::select! {
            biased;
            // The round's reads can wait a minute for the budget, while those that are kept for a fence go unused.
            () = fence_arrived, if !has_fence => return,
            decided = self.decide().instrument(span) => decided,
        };
        let (vm, BatchDecision { outcomes: mut results, batch, blocked }) = match decided {
            Ok(decided) => decided,
            Err(error) => return self.finish(&self.queue.fail_each(|_| Some(error.clone()))),
        };
        // A full VM may be full of disks that nothing wants.
        if results
            .values()
            .any(|result| matches!(result, AttachmentResult::Failed(error) if error.code == Code::ResourceExhausted))
        {
            drift::examine(&self.executor.cluster, self.node(), &self.vm, vm.as_ref());
        }
        self.report(&results);

        let delay = batch.as_ref().map(|batch| self.executor.cloud.update_delay(&self.vm, batch.priority));
        let mut pause = None;
        match (vm, batch, delay) {
            (Some(vm), Some(batch), Some(Duration::ZERO)) => {
                let confirmation = tokio::select! {
                    biased;
                    () = fence_notify.notified(), if !has_fence => Confirmation::TryAgain,
                    confirmation = self.confirm_detaches(&vm, &batch) => confirmation,
                };
                match confirmation {
                    Confirmation::Confirmed => results.extend(self.send(&vm, &batch).await),
                    Confirmation::Refused(ended) => results.extend(ended),
                    Confirmation::TryAgain => pause = Some(self.next_poll(None)),
                }
            }
            (_, _, Some(delay)) => pause = Some(Pause::for_budget(delay)),
            _ => pause = Some(self.next_poll(blocked)),
        }
        self.finish(&results);
        self.finish(&self.overtaken());
        if let Some(pause) = pause {
            self.pause(&pause).await;
        }
    }

    /// Reads the VM and those of the disks that need it, and has the queue decide.
    async fn decide(&mut self) -> Result<(Option<Vm>, BatchDecision), CloudError> {
        let (Executor { cloud, deadline, vm_reads, cluster, capabilities, .. }, id) = (&*self.executor, &self.vm);
        cluster.leadership.authority.wait_out_lapse().await;
        let priority = self.queue.priority();
        let vm = deadline.read(vm_reads.fresh(id, priority)).await.map_err(unsent)?;
        let unproven = self.queue.ops().iter().filter(|queued| queued.needs_holders(vm.as_ref()));
        let (vm_is_gone, vm_is_deleted) = (vm.is_none(), vm.as_ref().is_some_and(|vm| vm.deletion_unconfirmed));
        let held = join_all(unproven.map(|QueuedOp { op, .. }| async move {
            // A fence waits for all of its round's reads.
            let priority = if priority == Priority::Fence { priority } else { op.priority };
            let read = async {
                if vm_is_gone || (vm_is_deleted && !op.node_may_write) {
                    cloud.release(&op.disk, id, priority).await?;
                }
                cloud.disk(&op.disk, priority).await
            };
            let disk = deadline.read(read).await.map_err(unsent);
            (op.disk.clone(), disk.map(|disk| disk.is_some_and(|disk| disk.attached_to.contains(id))))
        }));
        let held: BTreeMap<_, _> = held.await.into_iter().collect();
        let slots = match vm.as_ref().filter(|_| self.queue.ops().iter().any(|queued| queued.op.is_attach())) {
            Some(vm) => cloud.size_limits(id, vm.size.as_deref().unwrap_or_default()).await.map(|limits| limits.slots),
            None => None,
        };
        let reserved = cluster.cache.read().reserved_luns(self.node());
        let Capabilities { batch_size, reapply, .. } = *capabilities;
        let decision = self.queue.decide(VmFacts {
            vm: vm.as_ref(),
            held: &held,
            slots,
            reserved: &reserved,
            batch_size,
            reapply,
        });
        Ok((vm, decision))
    }

    /// Reads the record of each disk that the batch would detach.
    async fn confirm_detaches(&self, vm: &Vm, batch: &Batch) -> Confirmation {
        let (executor, ops, began) = (&self.executor, self.queue.ops(), now());
        let detaches = |place: &&usize| batch.update.detach.iter().any(|it| it.disk == ops[**place].op.disk);
        let checks = batch.members.iter().filter(detaches).map(|&place| async move {
            let record = ops[place].record().map_or("", Uid::as_str);
            Some((place, executor.cluster.confirm_detach(record, &ops[place].op).await.err()?))
        });
        let refusals: Vec<_> = join_all(checks).await.into_iter().flatten().collect();
        if !refusals.is_empty() {
            // A failed attach that ended here would leave its disk in the VM's model, where it fails other updates.
            let ends = |(place, refusal): &(usize, DetachRefusal)| {
                matches!(refusal, DetachRefusal::Changed) || !ops[*place].op.is_attach()
            };
            let ended: QueueResults = refusals
                .into_iter()
                .filter(ends)
                .map(|(place, it)| (place, AttachmentResult::Failed(it.into())))
                .collect();
            return if ended.is_empty() { Confirmation::TryAgain } else { Confirmation::Refused(ended) };
        }
        let is_unchanged = async || {
            let read = executor.deadline.read(executor.vm_reads.fresh(&self.vm, batch.priority)).await;
            read.is_ok_and(|read| read.as_ref() == Some(vm))
        };
        if now() - began < VM_READ_LASTS || is_unchanged().await {
            Confirmation::Confirmed
        } else {
            Confirmation::TryAgain
        }
    }

    /// Sends the batch's update, and gives the results of the operations that ran out of time.
    async fn send(&mut self, vm: &Vm, batch: &Batch) -> QueueResults {
        self.polls = 0;
        batch
            .members
            .iter()
            .filter_map(|&place| self.queue.running(place, None))
            .for_each(|update| self.notify(update));
        let (executor, node) = (self.executor.clone(), self.node().clone());
        let (attach, detach) = (batch.update.attach.len(), batch.update.detach.len());
        executor.vm_reads.forget(&self.vm);
        let spans = batch.members.iter().filter_map(|&place| self.spans.get(&self.queue.ops()[place].id()));
        let span = executor.cluster.telemetry.traces.shared(info_span!("update", attach, detach), spans);
        let update =
            timeout(executor.deadline.0, executor.update_vm(&node, vm, &batch.update, batch.priority).instrument(span));
        let ended = tokio::select! {
            biased;
            ended = update => ended,
            () = self.await_fence(batch.priority), if !batch.update.detach.iter().any(|it| it.force) => Ok(Err(CloudError::overtaken())),
        };
        let Ok(result) = ended else {
            warn!(attach, detach, "the VM update did not end in time");
            let late = AttachmentResult::Failed(CloudError::update_deadline(executor.deadline.0));
            return batch.members.iter().map(|&place| (place, late.clone())).collect();
        };
        match &result {
            Ok(()) => info!(attach, detach, "the VM was updated"),
            Err(error) => warn!(attach, detach, %error, "the VM update failed"),
        }
        // Whatever the update lost a race to needs a moment, and each try costs one of the VM's few updates.
        if result.as_ref().is_err_and(|error| error.kind == ErrorKind::Retryable) {
            sleep(poll_interval(1)).await;
        }
        self.queue.note_result(batch, result);
        QueueResults::new()
    }

    /// Waits for more operations before the first update.
    async fn linger(&mut self) {
        self.collect();
        let mut linger = Linger::begin(self.queue.ops().len(), now());
        loop {
            let arrived = self.await_arrival(linger.next_spell(self.queue.priority(), now())).await;
            if !linger.goes_on(
                arrived,
                || self.expects_more(),
                || self.executor.vm_queues.others_are_busy(&self.vm),
                now(),
            ) {
                return;
            }
        }
    }

    /// Fails the operations that are past their deadline or in a Primary's way, and waits with the rest.
    async fn pause(&mut self, pause: &Pause) {
        let began = now();
        self.finish(&self.queue.overdue(pause, began));
        let Some(until) = self.queue.end_of(pause, began) else { return };
        let priority = self.queue.priority();
        loop {
            let cache = &self.executor.cluster.cache;
            let in_the_way =
                self.queue.in_the_way(pause, |op| cache.read().disk(&op.disk).keeps_a_primary_waiting(&op.node));
            self.finish(&in_the_way);
            self.finish(&self.overtaken());
            let waiting =
                (0..self.queue.ops().len()).filter_map(|place| self.queue.running(place, pause.blocked.clone()));
            waiting.for_each(|update| self.notify(update));
            if self.queue.ops().is_empty() || now() >= until {
                return;
            }
            if self.await_arrival(until.min(now() + GIVE_WAY_POLL)).await && self.queue.arrival_ends_pause(priority) {
                return;
            }
        }
    }

    fn next_poll(&mut self, blocked: Option<Blocked>) -> Pause {
        self.polls += 1;
        Pause { length: poll_interval(self.polls - 1), blocked, throttled: false }
    }

    /// Returns once a fence overtakes the running update, which has this priority.
    async fn await_fence(&mut self, running: Priority) {
        loop {
            let arrived = self.await_arrival(now() + GIVE_WAY_POLL).await;
            if (arrived && self.queue.arrival_overtakes(running)) || !self.overtaken().is_empty() {
                return;
            }
        }
    }

    /// Queues the next operation, and says whether one came in time.
    async fn await_arrival(&mut self, until: Instant) -> bool {
        let Ok(Some(submission)) = timeout_at(until.into(), self.inbox.recv()).await else { return false };
        self.push(submission);
        true
    }

    /// Queues the operations that are in the inbox.
    fn collect(&mut self) {
        while let Ok(submission) = self.inbox.try_recv() {
            self.push(submission);
        }
    }

    fn push(&mut self, Submission { record, op, at, span }: Submission) {
        self.spans.insert(self.queue.push(record, op, at), span);
    }

    /// The VM's node. The queue must not be empty.
    fn node(&self) -> &NodeName {
        &self.queue.ops()[0].op.node
    }

    /// Whether the cache shows an operation on its way to this VM.
    fn expects_more(&self) -> bool {
        let Some(node) = self.queue.ops().first().map(|queued| &queued.op.node) else { return false };
        self.executor.cluster.cache.read().expects_op_on(node)
    }

    fn overtaken(&self) -> QueueResults {
        let cache = self.executor.cluster.cache.read();
        self.queue.overtaken(|node, record| cache.is_fenced_by_detach(node, record))
    }

    /// Hands results to their disks without waiting for the update that the other operations need.
    fn report(&mut self, results: &QueueResults) {
        self.queue.report(results).into_iter().for_each(|update| self.notify(update));
    }

    /// Reports results, and removes every operation that has been reported.
    fn finish(&mut self, results: &QueueResults) {
        self.report(results);
        for id in self.queue.remove_reported() {
            self.spans.remove(&id);
        }
    }

    fn notify(&self, OpUpdate { disk, record, state }: OpUpdate) {
        self.executor.cluster.states.send(Key::Disk(disk), Input::AttachmentOp(record, state));
    }
}

/// The error of an operation whose read failed. That says nothing against the detach itself, so it must not
/// count towards forcing it.
fn unsent(error: CloudError) -> CloudError {
    match error.kind {
        ErrorKind::Throttled { .. } => error,
        _ => CloudError { kind: ErrorKind::Retryable, ..error },
    }
}
