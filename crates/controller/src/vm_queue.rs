//! One worker for each VM that has jobs. It gathers them, and runs the rounds that [`batch`] decides.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use dashmap::DashMap;
use diskmoor_api::FenceStep;
use diskmoor_core::{
    batch::{self, Batch, Facts, Job, Outcome, Round, Ticket, Work},
    capabilities::Capabilities,
    cloud::{CloudError, Code, ErrorKind, Priority, Vm},
    ids::VmId,
    view::{Subject, Task},
    wait::{self, Wait},
};
use futures::future::join_all;
use tokio::{
    sync::{Notify, mpsc},
    time::Instant,
};
use tracing::{Instrument, Span, debug_span, info, info_span, warn};

use crate::{
    audit,
    context::Context,
    deleted_disks,
    observe::in_time,
    reconcile,
    reread::{self, Refusal},
    telemetry::traces,
    vm_reads::poll_interval,
};

/// A VM allows only a dozen updates in a burst, and a job that misses one waits for its end. So the queue waits for
/// company: briefly for a lone job, and longer once there are several, since Kubernetes creates VolumeAttachments one by one.
const QUIET_ALONE: Duration = Duration::from_millis(50);
const QUIET_IN_COMPANY: Duration = Duration::from_millis(250);
/// While other VMs keep getting jobs, as when a node's pods are spread over the rest, this one may well get another.
const LINGER_IN_A_RUSH: Duration = Duration::from_millis(1500);
/// For jobs that are known to be coming. An update takes about as long.
const LONGEST_LINGER: Duration = Duration::from_secs(8);
const LONGEST_LINGER_OF_A_FENCE: Duration = Duration::from_secs(3);
/// A shorter wait for the call budget is not worth a condition and an event.
const NOTABLE_DELAY: Duration = Duration::from_secs(2);
/// After a longer wait for the API server, the VM could have changed or been replaced.
const VM_READ_LASTS: Duration = Duration::from_secs(2);

/// How often a job that waits looks whether a fence or a Primary is waiting for its disk.
const GIVE_WAY_POLL: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(crate) struct VmQueues(DashMap<VmId, Door>);

struct Door {
    inbox: mpsc::UnboundedSender<(Receipt, Job)>,
    /// Rung when a fence's job is put in the inbox.
    bell: Arc<Notify>,
    last_job: Instant,
}

/// Whom a job reports to, and how long it may be kept waiting.
struct Receipt {
    /// The record's uid. Taken when the outcome is reported.
    uid: Option<String>,
    deadline: Instant,
    span: Span,
}

pub(crate) fn submit(context: &Arc<Context>, uid: &str, job: Job) {
    context.desks.entry(Subject::Disk(job.disk.clone())).or_default().set_task(uid, Task::Running(None));
    let deadline = Instant::now() + context.settings.cloud_timeout;
    let receipt = Receipt { uid: Some(uid.into()), deadline, span: traces::queued(context, &job) };
    // The entry stays locked during the send, so a worker cannot retire between the two.
    let mut door = context.queues.0.entry(job.vm.clone()).or_insert_with(|| {
        let (sender, inbox) = mpsc::unbounded_channel();
        let worker =
            Worker { context: context.clone(), vm: job.vm.clone(), inbox, tickets: Vec::new(), receipts: Vec::new() };
        let bell = Arc::new(Notify::new());
        tokio::spawn(worker.run(bell.clone()).instrument(info_span!(parent: None, "vm_queue", vm = %job.vm)));
        Door { inbox: sender, bell, last_job: Instant::now() }
    });
    door.last_job = Instant::now();
    let for_a_fence = job.priority == Priority::Fence;
    let _ = door.inbox.send((receipt, job));
    if for_a_fence {
        door.bell.notify_waiters();
    }
}

struct Worker {
    context: Arc<Context>,
    vm: VmId,
    inbox: mpsc::UnboundedReceiver<(Receipt, Job)>,
    tickets: Vec<Ticket>,
    /// One for each ticket.
    receipts: Vec<Receipt>,
}

impl Worker {
    async fn run(mut self, bell: Arc<Notify>) {
        let mut pauses = 0;
        loop {
            if self.tickets.is_empty() {
                if self.context.queues.0.remove_if(&self.vm, |_, _| self.inbox.is_empty()).is_some() {
                    return;
                }
                self.linger().await;
            }
            let fence_arrived = bell.notified();
            self.collect();
            let span = traces::shared(&self.context, debug_span!("round"), self.receipts.iter().map(|it| &it.span));
            let has_fence = self.priority() == Priority::Fence;
            let decided = tokio::select! {
                biased;
                // Its reads can wait a minute for the budget, while those that are kept for a fence go unused.
                () = fence_arrived, if !has_fence => continue,
                decided = self.decide().instrument(span) => decided,
            };
            let (vm, round) = match decided {
                Ok(decided) => decided,
                Err(error) => {
                    self.finish((0..self.tickets.len()).map(|index| (index, Outcome::Failed(error.clone()))).collect());
                    continue;
                }
            };
            let Round { mut outcomes, batch, wait } = round;
            if outcomes
                .values()
                .any(|outcome| matches!(outcome, Outcome::Failed(error) if error.code == Code::ResourceExhausted))
            {
                // A full VM may be full of disks that nothing wants.
                audit::examine(&self.context, &self.tickets[0].job.node, &self.vm, vm.as_ref());
            }
            self.report(&outcomes);

            let delay = batch.as_ref().map(|batch| self.context.cloud.update_delay(&self.vm, batch.priority));
            let mut poll_again = |wait| {
                pauses += 1;
                Some((poll_interval(pauses - 1), wait, false))
            };
            let pause = match (vm, batch, delay) {
                (Some(vm), Some(batch), Some(Duration::ZERO)) => {
                    let verdict = tokio::select! {
                        biased;
                        () = bell.notified(), if !has_fence => Err(BTreeMap::new()),
                        verdict = self.confirm_detaches(&vm, &batch) => verdict,
                    };
                    match verdict {
                        Err(refused) if refused.is_empty() => poll_again(None),
                        Err(refused) => {
                            outcomes.extend(refused);
                            None
                        }
                        Ok(()) => {
                            pauses = 0;
                            outcomes.extend(self.send(&vm, &batch).await);
                            None
                        }
                    }
                }
                (_, _, Some(delay)) => Some((delay, (delay >= NOTABLE_DELAY).then(Wait::throttled), true)),
                _ => poll_again(wait),
            };
            self.finish(outcomes);
            self.finish(self.overtaken());
            if let Some((length, wait, throttled)) = pause {
                self.pause(length, wait, throttled).await;
            }
        }
    }

    async fn linger(&mut self) {
        let began = Instant::now();
        self.collect();
        let mut quiet = if self.tickets.len() > 1 { QUIET_IN_COMPANY } else { QUIET_ALONE };
        loop {
            let fencing = self.priority() == Priority::Fence;
            let latest = began + if fencing { LONGEST_LINGER_OF_A_FENCE } else { LONGEST_LINGER };
            let arrived = self.await_arrival(latest.min(Instant::now() + quiet)).await;
            let in_a_rush = || !fencing && began.elapsed() < LINGER_IN_A_RUSH && self.others_get_jobs();
            if Instant::now() >= latest || !(arrived || self.expects_more() || in_a_rush()) {
                return;
            }
            quiet = QUIET_IN_COMPANY;
        }
    }

    fn others_get_jobs(&self) -> bool {
        self.context.queues.0.iter().any(|door| *door.key() != self.vm && door.last_job.elapsed() < QUIET_IN_COMPANY)
    }

    fn expects_more(&self) -> bool {
        let Some(node) = self.tickets.first().map(|ticket| &ticket.job.node) else { return false };
        let cache = self.context.cache.read();
        cache.subjects_on(node).iter().any(|subject| cache.plain_view(subject).job_is_near(node))
    }

    async fn await_arrival(&mut self, until: Instant) -> bool {
        let arrival = tokio::time::timeout_at(until, self.inbox.recv()).await.ok().flatten();
        arrival.map(|arrival| self.enqueue(arrival)).is_some()
    }

    /// A fence does not wait for an update on a node that may be dead, which can hang until its deadline.
    /// Where no detach can be forced, a plain one is the fence, and overtakes all but another fence.
    async fn await_fence(&mut self, running: Priority) {
        let plain = !self.context.cloud.capabilities().force_detach && running != Priority::Fence;
        let overtakes = |ticket: &Ticket| ticket.is_fence() || (plain && ticket.job.priority == Priority::Fence);
        loop {
            let arrived = self.await_arrival(Instant::now() + GIVE_WAY_POLL).await;
            if (arrived && self.tickets.last().is_some_and(overtakes)) || !self.overtaken().is_empty() {
                return;
            }
        }
    }

    /// The jobs that end because their own record's fence waits to force the detach. A disk has one job at a time.
    fn overtaken(&self) -> BTreeMap<usize, Outcome> {
        let (cache, can_force) = (self.context.cache.read(), self.context.policy.can.force_detach);
        let is_overtaken = |ticket: &Ticket, receipt: &Receipt| {
            let awaits_detach = |uid: &String| cache.has_fence_at(&ticket.job.node, uid, FenceStep::Detach);
            can_force && !ticket.is_fence() && receipt.uid.as_ref().is_some_and(awaits_detach)
        };
        let jobs = self.tickets.iter().zip(&self.receipts).enumerate();
        let overtaken = jobs.filter(|(_, (ticket, receipt))| is_overtaken(ticket, receipt));
        overtaken.map(|(index, _)| (index, Outcome::Failed(wait::overtaken_error()))).collect()
    }

    fn collect(&mut self) {
        while let Ok(arrival) = self.inbox.try_recv() {
            self.enqueue(arrival);
        }
    }

    fn enqueue(&mut self, (receipt, job): (Receipt, Job)) {
        self.receipts.push(receipt);
        self.tickets.push(Ticket::new(job));
    }

    fn priority(&self) -> Priority {
        self.tickets.iter().map(|ticket| ticket.job.priority).min().unwrap_or(Priority::Upkeep)
    }

    async fn decide(&mut self) -> Result<(Option<Vm>, Round), CloudError> {
        let (context, id, priority) = (&self.context, &self.vm, self.priority());
        let vm = in_time(context, context.reads.fresh(id, priority)).await.map_err(unsent)?;
        let unproven = self.tickets.iter().filter(|ticket| ticket.needs_holders(vm.as_ref()));
        let (vm_is_gone, vm_is_deleted) = (vm.is_none(), vm.as_ref().is_some_and(|vm| vm.deletion_unconfirmed));
        let held = join_all(unproven.map(|Ticket { job, .. }| async move {
            // A fence waits for all of its round's reads.
            let priority = if priority == Priority::Fence { priority } else { job.priority };
            let read = async {
                if vm_is_gone || (vm_is_deleted && !job.node_may_write) {
                    context.cloud.release(&job.disk, id, priority).await?;
                }
                context.cloud.disk(&job.disk, priority).await
            };
            let disk = in_time(context, read).await.map_err(unsent);
            (job.disk.clone(), disk.map(|disk| disk.is_some_and(|disk| disk.holders.contains(id))))
        }));
        let held: BTreeMap<_, _> = held.await.into_iter().collect();
        let attaching = self.tickets.iter().any(|ticket| matches!(ticket.job.work, Work::Attach { .. }));
        let slots = match vm.as_ref().filter(|_| attaching) {
            Some(vm) => context.cloud.slots(vm).await,
            None => None,
        };
        let reserved = context.cache.read().reserved_luns(&self.tickets[0].job.node);
        let Capabilities { batch_size, reapply, .. } = context.cloud.capabilities();
        let facts = Facts { vm: vm.as_ref(), held: &held, slots, reserved: &reserved, batch_size, reapply };
        let round = batch::decide(&mut self.tickets, facts);
        Ok((vm, round))
    }

    /// Reads the record of each disk that the batch would detach. If it may not be sent, gives the jobs that end here.
    async fn confirm_detaches(&self, vm: &Vm, batch: &Batch) -> Result<(), BTreeMap<usize, Outcome>> {
        let (context, began) = (&self.context, Instant::now());
        let detaches = |index: &&usize| batch.update.detach.iter().any(|it| it.disk == self.tickets[**index].job.disk);
        let checks = batch.members.iter().filter(detaches).map(|&index| async move {
            let uid = self.receipts[index].uid.as_deref().unwrap_or_default();
            Some((index, reread::confirm_detach(context, uid, &self.tickets[index].job).await.err()?))
        });
        let refusals: Vec<_> = join_all(checks).await.into_iter().flatten().collect();
        if !refusals.is_empty() {
            // A failed attach that ended here would leave its disk in the VM's model, where it fails other updates.
            let ends = |(index, refusal): &(usize, Refusal)| {
                matches!(refusal, Refusal::Changed) || matches!(self.tickets[*index].job.work, Work::Detach { .. })
            };
            return Err(refusals
                .into_iter()
                .filter(ends)
                .map(|(index, it)| (index, Outcome::Failed(it.into())))
                .collect());
        }
        let unchanged = async || {
            let now = in_time(context, context.reads.fresh(&self.vm, batch.priority)).await;
            now.is_ok_and(|now| now.as_ref() == Some(vm))
        };
        if began.elapsed() < VM_READ_LASTS || unchanged().await { Ok(()) } else { Err(BTreeMap::new()) }
    }

    /// Returns the outcomes of the jobs that ran out of time.
    async fn send(&mut self, vm: &Vm, batch: &Batch) -> BTreeMap<usize, Outcome> {
        for &index in &batch.members {
            self.tell(index, Task::Running(None));
        }
        let (attach, detach) = (batch.update.attach.len(), batch.update.detach.len());
        let timeout = self.context.settings.cloud_timeout;
        self.context.reads.forget(&self.vm);
        let context = self.context.clone();
        let node = self.tickets[0].job.node.clone();
        let update = deleted_disks::update_vm(&context, &node, vm, &batch.update, batch.priority);
        let jobs = batch.members.iter().map(|&index| &self.receipts[index].span);
        let span = traces::shared(&context, info_span!("update", attach, detach), jobs);
        let update = tokio::time::timeout(timeout, update.instrument(span));
        let ended = tokio::select! {
            biased;
            ended = update => ended,
            () = self.await_fence(batch.priority), if !batch.update.detach.iter().any(|it| it.force) => {
                Ok(Err(wait::overtaken_error()))
            }
        };
        let Ok(result) = ended else {
            warn!(attach, detach, "the VM update did not end in time");
            return batch
                .members
                .iter()
                .map(|&index| (index, Outcome::Failed(wait::deadline_error(timeout))))
                .collect();
        };
        match &result {
            Ok(()) => info!(attach, detach, "the VM was updated"),
            Err(error) => warn!(attach, detach, %error, "the VM update failed"),
        }
        // Whatever it lost a race to needs a moment, and each try costs one of the VM's few updates.
        if result.as_ref().is_err_and(|error| error.kind == ErrorKind::Retryable) {
            tokio::time::sleep(poll_interval(1)).await;
        }
        batch::note_result(&mut self.tickets, batch, result);
        BTreeMap::new()
    }

    /// Fails the jobs that are past their deadline or in a Primary's way, and waits with the rest. A more urgent job
    /// ends the wait.
    async fn pause(&mut self, length: Duration, wait: Option<Wait>, throttled: bool) {
        let message = "the cloud's limit on calls did not allow the update in time; no action is needed";
        let starved = CloudError::new(ErrorKind::Throttled { retry_after: length }, Code::ResourceExhausted, message);
        let timeout = self.context.settings.cloud_timeout;
        let overdue =
            |ticket: &Ticket| Outcome::Failed(if throttled { starved.clone() } else { ticket.overdue(timeout) });
        let now = Instant::now();
        let late = self.receipts.iter().enumerate().filter(|(_, receipt)| receipt.deadline <= now);
        let late = late.map(|(index, _)| (index, overdue(&self.tickets[index]))).collect();
        self.finish(late);
        let Some(deadline) = self.receipts.iter().map(|receipt| receipt.deadline).min() else { return };
        let (until, priority) = (deadline.min(now + length), self.priority());
        loop {
            let in_the_way = self.tickets.iter().enumerate().filter(|(_, it)| throttled && self.is_in_the_way(&it.job));
            self.finish(in_the_way.map(|(index, ticket)| (index, overdue(ticket))).collect());
            self.finish(self.overtaken());
            (0..self.tickets.len()).for_each(|index| self.tell(index, Task::Running(wait.clone())));
            if self.tickets.is_empty() || Instant::now() >= until {
                return;
            }
            if !self.await_arrival(until.min(Instant::now() + GIVE_WAY_POLL)).await {
                continue;
            }
            let forced = self.tickets.last().is_some_and(|ticket| ticket.job.work == Work::Detach { force: true });
            if forced || self.priority() < priority {
                return;
            }
        }
    }

    /// A disk has one job at a time, and upkeep can wait minutes for the budget.
    fn is_in_the_way(&self, job: &Job) -> bool {
        let view = || self.context.cache.read().plain_view(&Subject::Disk(job.disk.clone()));
        job.priority == Priority::Upkeep && view().keeps_a_primary_waiting(&job.node)
    }

    /// Hands outcomes to their disks, once, and without waiting for the update that the other jobs need.
    fn report(&mut self, outcomes: &BTreeMap<usize, Outcome>) {
        for (&index, outcome) in outcomes {
            self.tell(index, Task::Ended(self.tickets[index].conclude(outcome.clone())));
            self.receipts[index].uid = None;
        }
    }

    fn finish(&mut self, outcomes: BTreeMap<usize, Outcome>) {
        self.report(&outcomes);
        for &index in outcomes.keys().rev() {
            self.tickets.remove(index);
            self.receipts.remove(index);
        }
    }

    fn tell(&self, index: usize, task: Task) {
        let Some(uid) = &self.receipts[index].uid else { return };
        let subject = Subject::Disk(self.tickets[index].job.disk.clone());
        if self.context.desks.entry(subject.clone()).or_default().set_task(uid, task) {
            reconcile::trigger(&self.context, subject);
        }
    }
}

/// A read that failed says nothing against the detach itself, so it must not count towards forcing it.
fn unsent(error: CloudError) -> CloudError {
    match error.kind {
        ErrorKind::Throttled { .. } => error,
        _ => CloudError { kind: ErrorKind::Retryable, ..error },
    }
}
