//! Where calls wait for the budget. The budget decides; this adds the clock and wakes the callers.

use std::{collections::HashMap, sync::Arc, time::Duration};

use diskmoor_cloud::{
    budget::{Answer, Budget, Charge, Permit, QueuePlace},
    traffic::Traffic,
};
use diskmoor_types::Priority;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, oneshot},
    time::{Instant, timeout_at},
};

use super::{
    fault::Fault,
    limits::{Bucket, Cost},
};
use crate::http::Reply;

#[derive(Clone, Default)]
pub(super) struct Gate(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    budget: Budget<Bucket>,
    waiters: HashMap<QueuePlace, oneshot::Sender<Result<Admission, Duration>>>,
    /// A task is serving the queue, and will until it is empty.
    attended: bool,
}

/// Admission for one call. Dropping it tells the budget what the reply said, if there was one.
pub(crate) struct Admission {
    gate: Gate,
    permit: Option<Permit<Bucket>>,
    /// What the call has cost each bucket. It is empty until the request is sent.
    charges: Vec<(Bucket, Charge)>,
    pause: Option<(Bucket, Duration)>,
}

/// Leaves the queue when the caller's future is dropped.
struct QueueGuard<'a>(&'a Gate, QueuePlace);

fn now() -> std::time::Instant {
    Instant::now().into_std()
}

impl Gate {
    /// Waits for tokens. If that would take longer than `wait_timeout`, says how long instead.
    pub(super) async fn enter(
        &self,
        cost: &Cost,
        priority: Priority,
        wait_timeout: Option<Duration>,
    ) -> Result<Admission, Duration> {
        let (sender, answer) = oneshot::channel();
        let (place, attended) = {
            let mut state = self.0.state.lock();
            let queue_place =
                state.budget.request(cost.buckets.clone(), priority, wait_timeout.map(|time| now() + time));
            state.waiters.insert(queue_place, sender);
            (QueueGuard(self, queue_place), std::mem::replace(&mut state.attended, true))
        };
        if attended {
            self.0.changed.notify_one();
        } else if let Some(next) = self.serve() {
            tokio::spawn(self.clone().serve_queue(next));
        }
        let answer = answer.await.unwrap_or(Err(Duration::ZERO));
        drop(place);
        answer
    }

    pub(super) fn delay(&self, cost: &Cost, priority: Priority) -> Duration {
        self.0.state.lock().budget.delay(&cost.buckets, priority, now())
    }

    pub(super) fn traffic(&self) -> Traffic {
        let state = self.0.state.lock();
        let (mut budgets, mut pause) = (Bucket::KINDS.map(|kind| (kind, 1.0)), Duration::ZERO);
        for (bucket, level) in state.budget.levels(now()) {
            let (_, least) = &mut budgets[bucket.kind()];
            (*least, pause) = (level.left.min(*least), level.pause.max(pause));
        }
        Traffic { budgets: budgets.into(), pause, waiting: state.budget.waiting(), ..Traffic::default() }
    }

    async fn serve_queue(self, first: Instant) {
        let mut next = Some(first);
        while let Some(moment) = next {
            let _ = timeout_at(moment, self.0.changed.notified()).await;
            next = self.serve();
        }
    }

    /// Answers all who can be answered, and says when to look again.
    fn serve(&self) -> Option<Instant> {
        let mut state = self.0.state.lock();
        let round = state.budget.serve(now());
        state.attended = round.next.is_some();
        let answers: Vec<_> =
            round.answers.into_iter().map(|(queue_place, it)| (state.waiters.remove(&queue_place), it)).collect();
        // An admission that nobody receives is dropped here, and takes the lock.
        drop(state);
        for (sender, answer) in answers {
            let answer = match answer {
                Answer::Go(permit) => {
                    Ok(Admission { gate: self.clone(), permit: Some(permit), charges: Vec::new(), pause: None })
                }
                Answer::TooLate { wait } => Err(wait),
            };
            if let Some(sender) = sender {
                let _ = sender.send(answer);
            }
        }
        round.next.map(Instant::from_std)
    }
}

impl Drop for QueueGuard<'_> {
    fn drop(&mut self) {
        let mut state = self.0.0.state.lock();
        state.budget.withdraw(self.1);
        state.waiters.remove(&self.1);
    }
}

impl Admission {
    pub(super) fn spend(&mut self, cost: &Cost) {
        self.charges = cost.buckets.iter().map(|bucket| (bucket.clone(), Charge::Assumed)).collect();
    }

    pub(super) fn note(&mut self, cost: &Cost, reply: &Reply, fault: Option<&Fault>) {
        self.charges = cost.buckets.iter().map(|bucket| (bucket.clone(), bucket.charge(reply))).collect();
        self.pause = fault.and_then(|fault| Some((cost.exhausted(fault, reply)?.clone(), fault.throttled_for()?)));
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        let mut state = self.gate.0.state.lock();
        let charge =
            |bucket: &Bucket| self.charges.iter().find(|it| it.0 == *bucket).map_or(Charge::Nothing, |it| it.1);
        if let Some(permit) = self.permit.take() {
            state.budget.settle(permit, charge, now());
        }
        if let Some((bucket, time)) = &self.pause {
            state.budget.pause(bucket, now() + *time, now());
        }
        if state.attended {
            self.gate.0.changed.notify_one();
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::{StreamExt as _, poll, stream::FuturesUnordered};

    use super::*;
    use crate::arm::{WAIT_TIMEOUT, limits::Policy};

    async fn drained() -> (Gate, Cost) {
        let (gate, cost) = (Gate::default(), Cost::new(Policy::UpdateVm, "s", "/vm"));
        for _ in 0..12 {
            gate.enter(&cost, Priority::Fence, Some(Duration::ZERO)).await.unwrap().spend(&cost);
        }
        (gate, cost)
    }

    #[tokio::test(start_paused = true)]
    async fn waiting_calls_go_by_priority_and_those_that_would_wait_too_long_are_told() {
        use Priority::{Background, Fence, Primary};
        let (gate, cost) = drained().await;
        let start = Instant::now();
        let (gate, cost) = (&gate, &cost);
        let call = |priority, wait_timeout| async move {
            let admitted =
                gate.enter(cost, priority, wait_timeout).await.map(|mut admission| admission.spend(cost)).is_ok();
            (start.elapsed().as_secs() / 60, admitted, priority)
        };
        let mut calls: FuturesUnordered<_> = (0..3).map(|_| call(Primary, Some(WAIT_TIMEOUT))).collect();
        calls.extend([call(Background, None), call(Fence, Some(WAIT_TIMEOUT))]);
        let mut outcomes: Vec<_> = calls.collect().await;
        outcomes.sort();
        let primary = (1, true, Primary);
        assert_eq!(outcomes, [(0, false, Primary), (1, true, Fence), primary, primary, (2, true, Background)]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_fences_poll_goes_ahead_of_the_reads_that_wait_for_the_subscriptions_bucket() {
        let (gate, start) = (&Gate::default(), Instant::now());
        let call = |policy, priority| async move {
            let cost = Cost::new(policy, "s", "/it");
            gate.enter(&cost, priority, None).await.unwrap().spend(&cost);
            start.elapsed().as_secs()
        };
        for _ in 0..250 {
            call(Policy::GetDisk, Priority::Primary).await;
        }
        let mut reads = Box::pin(futures::future::join_all((0..30).map(|_| call(Policy::GetDisk, Priority::Primary))));
        assert!(poll!(&mut reads).is_pending());
        let (reads, poll) = tokio::join!(reads, call(Policy::GetOperation, Priority::Fence));
        assert_eq!((poll, reads.last()), (1, Some(&2)));
    }

    #[tokio::test(start_paused = true)]
    async fn a_call_that_is_dropped_leaves_the_queue() {
        let (gate, cost) = drained().await;
        let mut calls: Vec<_> = (0..4).map(|_| Box::pin(gate.enter(&cost, Priority::Fence, None))).collect();
        for call in &mut calls {
            assert!(poll!(call).is_pending());
        }
        assert!(gate.delay(&cost, Priority::Primary) > WAIT_TIMEOUT);
        drop(calls);
        assert!(gate.enter(&cost, Priority::Primary, Some(WAIT_TIMEOUT)).await.is_ok());
    }
}
