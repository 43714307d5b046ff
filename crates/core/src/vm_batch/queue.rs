//! The operations that wait for one VM, and the rules by which one gives way to another.

use std::{
    collections::BTreeMap,
    fmt::Debug,
    time::{Duration, Instant},
};

use diskmoor_types::{CloudError, Code, DiskId, ErrorKind, NodeName, Priority, Uid};

use super::{Batch, BatchDecision, OpId, QueuedOp, VmFacts, batch};
use crate::{
    ops::{AttachmentAction, AttachmentOp, AttachmentResult, OpState},
    reason::Blocked,
};

/// A shorter wait for the call budget is not worth a condition and an event.
const NOTABLE_DELAY: Duration = Duration::from_secs(2);

/// The results of some of a queue's operations, by their places in it.
pub type QueueResults = BTreeMap<usize, AttachmentResult>;

/// What an operation's disk has to be told.
#[derive(Clone, Debug, PartialEq)]
pub struct OpUpdate {
    pub disk: DiskId,
    pub record: Uid,
    pub state: OpState<AttachmentResult>,
}

/// A wait between two rounds of the queue.
#[derive(Clone, Debug, PartialEq)]
pub struct Pause {
    pub length: Duration,
    /// What the waiting operations' records should say.
    pub blocked: Option<Blocked>,
    /// The wait is for the call budget, and not for the VM.
    pub throttled: bool,
}

impl Pause {
    pub fn for_budget(length: Duration) -> Self {
        Self { length, blocked: (length >= NOTABLE_DELAY).then(Blocked::throttled), throttled: true }
    }
}

/// One VM's operations, in the order of their arrival.
#[derive(Debug)]
pub struct VmQueue {
    ops: Vec<QueuedOp>,
    arrivals: u64,
    /// The back end can force a detach.
    can_force: bool,
    cloud_timeout: Duration,
}

impl VmQueue {
    pub fn new(can_force: bool, cloud_timeout: Duration) -> Self {
        Self { ops: Vec::new(), arrivals: 0, can_force, cloud_timeout }
    }

    /// Adds the operation of `record`, which was submitted at `submitted`.
    pub fn push(&mut self, record: Uid, op: AttachmentOp, submitted: Instant) -> OpId {
        self.arrivals += 1;
        self.ops.push(QueuedOp::new(OpId(self.arrivals), record, op, submitted + self.cloud_timeout));
        OpId(self.arrivals)
    }

    pub fn ops(&self) -> &[QueuedOp] {
        &self.ops
    }

    /// The priority of the most urgent operation.
    pub fn priority(&self) -> Priority {
        self.ops.iter().map(|queued| queued.op.priority).min().unwrap_or(Priority::Background)
    }

    pub fn decide(&mut self, facts: VmFacts<'_>) -> BatchDecision {
        batch::decide(&mut self.ops, facts)
    }

    /// Records how a batch's update has ended.
    pub fn note_result(&mut self, sent: &Batch, result: Result<(), CloudError>) {
        batch::note_result(&mut self.ops, sent, result);
    }

    /// Whether the operation that has just arrived ends the wait for a running update of priority `running`.
    ///
    /// A fence does not wait for an update on a node that may be dead, which can hang until its deadline. Where no detach
    /// can be forced, a plain one is the fence, and overtakes all but another fence.
    pub fn arrival_overtakes(&self, running: Priority) -> bool {
        let plain_overtakes = !self.can_force && running != Priority::Fence;
        self.ops.last().is_some_and(|last| last.is_fence() || (plain_overtakes && last.op.priority == Priority::Fence))
    }

    /// Whether the operation that has just arrived ends a pause that began when the queue had priority `paused`.
    pub fn arrival_ends_pause(&self, paused: Priority) -> bool {
        self.priority() < paused
            || self.ops.last().is_some_and(|last| last.op.action == AttachmentAction::Detach { force: true })
    }

    /// The operations that end because their own record's fence waits to force the detach, since a disk has one operation at
    /// a time. `awaits_forced_detach` says that of a node's record.
    pub fn overtaken(&self, awaits_forced_detach: impl Fn(&NodeName, &Uid) -> bool) -> QueueResults {
        self.fail_each(|queued| {
            let is_awaited = queued.record.as_ref().is_some_and(|record| awaits_forced_detach(&queued.op.node, record));
            (self.can_force && !queued.is_fence() && is_awaited).then(CloudError::overtaken)
        })
    }

    /// The operations whose deadline has passed as `pause` begins.
    pub fn overdue(&self, pause: &Pause, now: Instant) -> QueueResults {
        self.fail_each(|queued| (queued.deadline <= now).then(|| self.pause_error(queued, pause)))
    }

    /// The background operations that give way during a wait for the budget, which can last minutes, because their disk has
    /// a Primary waiting. `keeps_a_primary_waiting` says that of an operation.
    pub fn in_the_way(&self, pause: &Pause, keeps_a_primary_waiting: impl Fn(&AttachmentOp) -> bool) -> QueueResults {
        self.fail_each(|queued| {
            let gives_way =
                pause.throttled && queued.op.priority == Priority::Background && keeps_a_primary_waiting(&queued.op);
            gives_way.then(|| self.pause_error(queued, pause))
        })
    }

    /// When `pause` ends, which is no later than the first deadline. `None` if the queue is empty.
    pub fn end_of(&self, pause: &Pause, now: Instant) -> Option<Instant> {
        Some(self.ops.iter().map(|queued| queued.deadline).min()?.min(now + pause.length))
    }

    /// Fails each operation for which `error` gives one.
    pub fn fail_each(&self, error: impl Fn(&QueuedOp) -> Option<CloudError>) -> QueueResults {
        self.ops
            .iter()
            .enumerate()
            .filter_map(|(place, queued)| Some((place, AttachmentResult::Failed(error(queued)?))))
            .collect()
    }

    fn pause_error(&self, queued: &QueuedOp, pause: &Pause) -> CloudError {
        if !pause.throttled {
            return queued.overdue(self.cloud_timeout);
        }
        let message = "the cloud's limit on calls did not allow the update in time; no action is needed";
        CloudError::new(ErrorKind::Throttled { retry_after: pause.length }, Code::ResourceExhausted, message)
    }

    /// The update that says that the operation at `place` is running. `None` if its result has been reported.
    pub fn running(&self, place: usize, blocked: Option<Blocked>) -> Option<OpUpdate> {
        let queued = &self.ops[place];
        Some(OpUpdate {
            disk: queued.op.disk.clone(),
            record: queued.record.clone()?,
            state: OpState::Running(blocked),
        })
    }

    /// The updates for those of `results` that have not been reported yet. The operations keep their places, so a result need
    /// not wait for the update that the other operations are in.
    pub fn report(&mut self, results: &QueueResults) -> Vec<OpUpdate> {
        let report = |(place, result): (&usize, &AttachmentResult)| {
            let queued = &mut self.ops[*place];
            let state = OpState::Done(queued.conclude(result.clone()));
            Some(OpUpdate { disk: queued.op.disk.clone(), record: queued.record.take()?, state })
        };
        results.iter().filter_map(report).collect()
    }

    /// Removes the operations whose results have been reported, and gives their ids. The others change their places.
    pub fn remove_reported(&mut self) -> Vec<OpId> {
        self.ops.extract_if(.., |queued| queued.record.is_none()).map(|queued| queued.id).collect()
    }
}

#[cfg(test)]
mod tests {
    use diskmoor_types::{
        Priority::{Background, Fence, Primary},
        VmId,
    };

    use super::*;
    use crate::ops::PublishParams;

    const TIMEOUT: Duration = Duration::from_secs(200);

    /// A queue of detaches, each with its priority and whether it is forced. Their records' uids count from 0.
    fn queue(can_force: bool, detaches: &[(Priority, bool)], now: Instant) -> VmQueue {
        let mut queue = VmQueue::new(can_force, TIMEOUT);
        for (number, &(priority, force)) in detaches.iter().enumerate() {
            let op = AttachmentOp {
                attempt: jiff::Timestamp::UNIX_EPOCH,
                disk: DiskId::new(&number.to_string()),
                node: "a".into(),
                vm: VmId::new("a"),
                unique_id: None,
                priority,
                action: AttachmentAction::Detach { force },
                publish_params: PublishParams::default(),
                node_may_write: false,
            };
            queue.push(number.to_string().into(), op, now);
        }
        queue
    }

    fn places(results: QueueResults) -> Vec<usize> {
        results.into_keys().collect()
    }

    #[test]
    fn only_a_fence_overtakes_a_running_update() {
        let overtakes =
            |can_force, arrival, running| queue(can_force, &[arrival], Instant::now()).arrival_overtakes(running);
        assert!(overtakes(true, (Fence, true), Fence) && overtakes(false, (Fence, false), Primary));
        assert!(!overtakes(true, (Primary, true), Background) && !overtakes(true, (Fence, false), Primary));
        assert!(!overtakes(false, (Fence, false), Fence));
    }

    #[test]
    fn a_more_urgent_or_forced_arrival_ends_a_pause() {
        let ends = |arrival| queue(true, &[(Primary, false), arrival], Instant::now()).arrival_ends_pause(Primary);
        assert_eq!(
            [(Fence, false), (Primary, true), (Primary, false), (Background, false)].map(ends),
            [true, true, false, false]
        );
    }

    #[test]
    fn an_operation_gives_way_to_its_own_records_fence_only_where_a_detach_can_be_forced() {
        let detaches = [(Primary, false), (Primary, false), (Fence, true)];
        let overtaken =
            |can_force| places(queue(can_force, &detaches, Instant::now()).overtaken(|_, record| record != "0"));
        assert_eq!((overtaken(true), overtaken(false)), (vec![1], vec![]));
    }

    #[test]
    fn only_background_work_gives_way_to_a_primary_and_only_while_it_waits_for_the_budget() {
        let queue = queue(true, &[(Primary, false), (Background, false)], Instant::now());
        let for_budget = Pause::for_budget(TIMEOUT);
        assert_eq!(places(queue.in_the_way(&for_budget, |_| true)), [1]);
        assert!(queue.in_the_way(&Pause { throttled: false, ..for_budget }, |_| true).is_empty());
    }

    #[test]
    fn a_pause_ends_at_the_first_deadline_and_a_wait_for_the_budget_is_no_grounds_for_force() {
        let (now, pause) = (Instant::now(), Pause::for_budget(2 * TIMEOUT));
        let queue = queue(true, &[(Primary, false)], now);
        assert_eq!((queue.end_of(&pause, now), queue.overdue(&pause, now).len()), (Some(now + TIMEOUT), 0));
        let result = &queue.overdue(&pause, now + TIMEOUT)[&0];
        assert!(matches!(result, AttachmentResult::Failed(CloudError { kind: ErrorKind::Throttled { .. }, .. })));
    }

    #[test]
    fn a_result_is_reported_once_and_its_operation_keeps_its_place_until_it_is_removed() {
        let mut queue = queue(true, &[(Primary, false), (Primary, false)], Instant::now());
        let results = [(0, AttachmentResult::Detached)].into();
        assert_eq!((queue.report(&results).len(), queue.report(&results).len(), queue.running(0, None)), (1, 0, None));
        assert_eq!(queue.running(1, None).unwrap().record, "1");
        queue.remove_reported();
        assert_eq!(queue.running(0, None).unwrap().record, "1");
    }
}
