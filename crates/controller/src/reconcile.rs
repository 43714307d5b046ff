//! Passes over one disk: plan, carry the steps out, and plan again until nothing is left. One disk never has
//! two passes at once, and no pass waits for the cloud.

use std::{
    collections::HashSet,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use diskmoor_core::{
    backoff,
    site::Sites,
    step::{Kind, Step},
    view::{Fresh, Subject, View},
};
use futures::future::{Either, join_all};
use jiff::Timestamp;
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

/// Asks for a pass over `subject`. Only the leader makes one.
pub(crate) fn trigger(context: &Arc<Context>, subject: Subject) {
    if !context.is_leading() {
        return;
    }
    let mut desk = context.desks.entry(subject.clone()).or_default();
    desk.dirty = true;
    if !std::mem::replace(&mut desk.running, true) {
        tokio::spawn(run(context.clone(), subject));
    }
}

/// Asks for a pass over everything. Disks that look settled go one at a time, so that new work never queues behind
/// thousands of them, and they do not each hold a task and a desk meanwhile.
pub(crate) fn trigger_all(context: &Arc<Context>) {
    let cache = context.cache.read();
    let (settled, pressing): (Vec<_>, Vec<_>) = cache.subjects().into_iter().partition(|it| cache.looks_settled(it));
    drop(cache);
    pressing.into_iter().for_each(|subject| trigger(context, subject));
    let context = context.clone();
    tokio::spawn(async move {
        for subject in settled {
            drop(context.passes.acquire().await);
            trigger(&context, subject);
            tokio::task::yield_now().await;
        }
    });
}

async fn run(context: Arc<Context>, subject: Subject) {
    loop {
        // A failover never queues behind the disks.
        let permit = match subject {
            Subject::Node(_) => Either::Left(context.failovers.acquire().await),
            _ => Either::Right(context.passes.acquire().await),
        };
        // Boxed, so that the thousands of tasks that wait for a permit after a start stay small.
        let end = Box::pin(pass(&context, &subject).instrument(traces::pass(&context, &subject))).await;
        drop(permit);
        context.beginning.end_pass(&subject);

        let mut desk = context.desks.entry(subject.clone()).or_default();
        desk.end_pass();
        if end.failed {
            desk.failures = desk.failures.saturating_add(1);
        } else if !end.observing {
            desk.failures = 0;
        }
        let retry = end.failed.then(|| backoff::after_failures(desk.failures, LONGEST_RETRY, &subject.to_string()));
        let due = end.wake_at.map(|time| context.clock.now().duration_until(time).try_into().unwrap_or_default());
        let timer = retry.into_iter().chain(due).chain(desk.next_reminder()).min().map(|delay: Duration| {
            let (context, subject) = (context.clone(), subject.clone());
            let timer = tokio::spawn(async move {
                tokio::time::sleep(delay).await;
                trigger(&context, subject);
            });
            timer.abort_handle()
        });
        std::mem::replace(&mut desk.timer, timer).inspect(|earlier| earlier.abort());
        if !desk.dirty {
            desk.running = false;
            drop(desk);
            context.desks.remove_if(&subject, |_, desk| desk.is_empty());
            return;
        }
    }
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
        let mut view = look(context, subject);
        telemetry::follow(context, &view);
        view.fresh = std::mem::take(&mut fresh);
        view.refusal.clone_from(&refusal);
        view.handing_back = context.handing_back.load(Ordering::SeqCst);
        let mut plan = context.beginning.plan(context, &mut view);
        plan.steps.retain(|step| !failed.contains(&target(step)));
        let news = context.desks.entry(subject.clone()).or_default().news(&plan.remarks);
        news.into_iter().for_each(|remark| write::publish(context, remark));
        for (id, answer) in plan.answers {
            context.desks.entry(subject.clone()).or_default().callers.tell(id, answer);
        }

        let observing = plan.observe.is_some();
        if let (Some(query), Subject::Disk(disk)) = (plan.observe, subject) {
            observe::start(context, disk, query);
        }
        plan.ask_power.into_iter().for_each(|query| failover::ask_power(context, subject, query));
        if plan.abandon_chore {
            context.desks.entry(subject.clone()).or_default().abandon_chore();
        }
        if plan.hand_over {
            context.hand_over.notify_one();
        }
        plan.find_peers.into_iter().for_each(|pod| peers::start(context, subject, pod));
        if plan.steps.is_empty() && plan.reread.is_none() {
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
    // The cache is always locked before a desk.
    let cache = context.cache.read();
    context.desks.entry(subject.clone()).or_default().view(&cache, subject)
}

fn target(step: &Step) -> (Kind, String) {
    let (kind, name) = step.target();
    (kind, name.into())
}
