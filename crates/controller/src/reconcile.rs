//! Passes over one disk: plan, carry the steps out, and plan again until nothing is left. One disk never has
//! two passes at once, and no pass waits for the cloud.

use std::{
    collections::{BTreeSet, HashSet},
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use diskmoor_core::{
    backoff,
    site::Sites,
    step::{Kind, Step},
    urgency::Urgency,
    view::{Fresh, Subject, View},
};
use futures::future::{Either, join_all};
use jiff::Timestamp;
use tokio::time::sleep;
use tracing::{Instrument, warn};

use crate::{
    context::Context,
    failover, observe, peers,
    reread::reread,
    telemetry::{self, ApiCall, traces},
    write,
};

/// Far more than any change needs. A pass that gets here is fighting another writer, and backs off.
const MAX_ROUNDS: usize = 40;
const LONGEST_RETRY: Duration = Duration::from_secs(30);
/// A pass that began before the API server returned, and has lasted this long, waits on a connection that is dead.
const HUNG: Duration = Duration::from_secs(5);

/// Asks for a pass over `subject`. Only the leader makes one.
pub(crate) fn trigger(context: &Arc<Context>, subject: Subject) {
    trigger_within(context, subject, Urgency::Adoption);
}

/// The same, and no later than `least` would have it.
pub(crate) fn trigger_within(context: &Arc<Context>, subject: Subject, least: Urgency) {
    enqueue(context, subject, least);
    dispatch(context);
}

/// Asks for a pass over everything. None starts before all have their places in the queue.
pub(crate) fn trigger_all(context: &Arc<Context>) {
    let mut subjects = context.cache.read().subjects();
    subjects.extend(context.desks.iter().map(|desk| desk.key().clone()));
    subjects.into_iter().for_each(|subject| enqueue(context, subject, Urgency::Adoption));
    dispatch(context);
}

/// Ends the backoff of the passes that failed, now that the API server answers again.
pub(crate) fn retry_failed(context: &Arc<Context>) {
    let desks = context.desks.iter_mut();
    let failed = desks.filter_map(|mut desk| (std::mem::take(&mut desk.failures) > 0).then(|| desk.key().clone()));
    BTreeSet::from_iter(failed).into_iter().for_each(|subject| trigger(context, subject));
}

pub(crate) fn urgency(context: &Context, subject: &Subject) -> Urgency {
    let urgency = context.cache.read().urgency(subject);
    let is_called_for = context.desks.get(subject).is_some_and(|desk| desk.has_callers());
    if is_called_for { urgency.min(Urgency::Pod) } else { urgency }
}

fn enqueue(context: &Context, subject: Subject, least: Urgency) {
    if !context.may_plan() {
        return;
    }
    let urgency = urgency(context, &subject).min(least);
    if let Subject::Disk(disk) = &subject
        && urgency != Urgency::Adoption
    {
        context.listings.forget(disk);
    }
    context.queue.lock().push(subject, urgency);
}

fn dispatch(context: &Arc<Context>) {
    let next = || context.queue.lock().pop();
    while let Some(subject) = next() {
        tokio::spawn(run(Turn { context: context.clone(), subject }));
    }
}

/// A subject's place among the running passes. It is given up on drop, so that a panic does not take it for good.
struct Turn {
    context: Arc<Context>,
    subject: Subject,
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.context.queue.lock().finish(self.subject.clone());
    }
}

async fn run(turn: Turn) {
    let (context, subject) = (turn.context.clone(), turn.subject.clone());
    let permit = match subject {
        Subject::Node(_) => Either::Left(context.failovers.acquire().await),
        _ => Either::Right(context.passes.acquire().await),
    };
    let generation = context.resync.generation();
    let outlived_an_outage = async {
        sleep(HUNG).await;
        context.resync.superseded(generation).await;
    };
    let end = tokio::select! {
        biased;
        // Boxed, so that the tasks that wait for a permit stay small.
        end = Box::pin(pass(&context, &subject).instrument(traces::pass(&context, &subject))) => end,
        () = outlived_an_outage => End { failed: true, observing: false, wake_at: None },
    };
    drop(permit);
    context.beginning.end_pass(&subject);
    schedule_next(&context, &subject, &end);
    context.desks.remove_if(&subject, |_, desk| desk.is_empty());
    drop(turn);
    dispatch(&context);
}

/// Sets the timer for the subject's next pass.
fn schedule_next(context: &Arc<Context>, subject: &Subject, end: &End) {
    let mut desk = context.desks.entry(subject.clone()).or_default();
    desk.end_pass();
    if end.failed {
        desk.failures = desk.failures.saturating_add(1);
    } else if !end.observing {
        desk.failures = 0;
    }
    let retry = end.failed.then(|| backoff::after_failures(desk.failures, LONGEST_RETRY, &subject.to_string()));
    let due = end.wake_at.map(|time| context.clock.now().duration_until(time).try_into().unwrap_or_default());
    let delays = [retry, due, desk.next_reminder(), desk.rewordings.expire()];
    let timer = delays.into_iter().flatten().min().map(|delay| {
        let (context, subject) = (context.clone(), subject.clone());
        let timer = tokio::spawn(async move {
            sleep(delay).await;
            trigger(&context, subject);
        });
        timer.abort_handle()
    });
    std::mem::replace(&mut desk.timer, timer).inspect(|earlier| earlier.abort());
}

struct End {
    failed: bool,
    /// It waits for the cloud, so it has not yet come to whatever failed before.
    observing: bool,
    wake_at: Option<Timestamp>,
}

async fn pass(context: &Arc<Context>, subject: &Subject) -> End {
    let mut fresh = Fresh::default();
    let mut refusal = None;
    // An object that cannot be written is left alone for the rest of the pass, and the others go on.
    let mut failed: HashSet<(Kind, String)> = HashSet::new();
    for _ in 0..MAX_ROUNDS {
        if !context.may_plan() {
            // Everything gets a pass when that ends.
            return End { failed: false, observing: false, wake_at: None };
        }
        let mut view = look(context, subject);
        telemetry::follow(context, &view);
        view.fresh = std::mem::take(&mut fresh);
        view.refusal.clone_from(&refusal);
        view.handing_back = context.handing_back.load(Ordering::SeqCst);
        let mut plan = context.beginning.plan(context, &mut view);
        plan.steps.retain(|step| !failed.contains(&target(step)));
        plan.steps.retain(|step| context.desks.entry(subject.clone()).or_default().rewordings.admit(&view, step));
        let news = context.desks.entry(subject.clone()).or_default().news(&plan.remarks);
        news.into_iter().for_each(|remark| write::publish(context, remark));
        for (id, answer) in plan.answers {
            context.desks.entry(subject.clone()).or_default().callers.tell(id, answer);
        }

        let observing = plan.observe.is_some();
        let answered = match (plan.observe, subject) {
            (Some(query), Subject::Disk(disk)) => observe::start(context, disk, query),
            _ => false,
        };
        plan.ask_power.into_iter().for_each(|query| failover::ask_power(context, subject, query));
        if plan.abandon_chore {
            context.desks.entry(subject.clone()).or_default().abandon_chore();
        }
        if plan.hand_over {
            context.hand_over.notify_one();
        }
        plan.find_peers.into_iter().for_each(|pod| peers::start(context, subject, pod));
        if plan.steps.is_empty() && plan.reread.is_none() && !answered {
            let settled = !observing && failed.is_empty();
            let mut desk = context.desks.entry(subject.clone()).or_default();
            if settled && desk.settle_doubts(&view, &plan.open_doubts) {
                continue;
            }
            desk.keep_remarks(&plan.remarks);
            return End { failed: !failed.is_empty(), observing, wake_at: plan.wake_at };
        }

        // While a view shares the map of all nodes, every change to one of them has to copy it.
        view.sites = Sites::default();
        let results = join_all(plan.steps.iter().map(|step| write::carry_out(context, subject, step))).await;
        for (step, error) in plan.steps.iter().zip(results).filter_map(|(step, result)| Some((step, result.err()?))) {
            let (kind, name) = target(step);
            warn!(?kind, name, %error, "a write failed, and will be tried again");
            context.telemetry.counters.api_error(ApiCall::Write);
            if matches!(step, Step::Create { .. }) && error.status().is_some() {
                refusal = Some(format!(
                    "The controller cannot create an object that it needs: {error}. Remove that obstacle."
                ));
            }
            failed.insert((kind, name));
        }
        if let Some(extent) = plan.reread {
            match reread(context, &view, extent).await {
                Ok(read) => fresh = read,
                Err(error) => {
                    warn!(%error, "a read failed, and will be tried again");
                    break;
                }
            }
        }
    }
    End { failed: true, observing: false, wake_at: None }
}

fn look(context: &Context, subject: &Subject) -> View {
    context.queue.lock().note_read(subject);
    // The cache is always locked before a desk.
    let cache = context.cache.read();
    context.desks.entry(subject.clone()).or_default().view(&cache, subject)
}

fn target(step: &Step) -> (Kind, String) {
    let (kind, name) = step.target();
    (kind, name.into())
}
