//! What failover needs beside the passes: noticing silence, counting failovers, and asking about a VM's power.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use diskmoor_core::{
    cloud::{CloudError, Code, ErrorKind, Power, Priority},
    step::Plan,
    view::{Subject, View},
    vigil::{PowerQuery, PowerReading},
};
use futures::{StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tracing::{Instrument, info_span, warn};

use crate::{context::Context, reconcile};

const TICK: Duration = Duration::from_millis(200);
const PULSE: Duration = Duration::from_secs(1);
/// A read that hangs must not keep the next question waiting.
const READ_TIMEOUT: Duration = Duration::from_secs(20);
const DISK_READS: usize = 8;

/// The failovers that running passes have begun, and when. The cache shows one only once its revocation is stored.
#[derive(Default)]
pub(crate) struct Beginning(Mutex<BTreeMap<String, Timestamp>>);

impl Beginning {
    /// Plans any subject. Nodes are planned one at a time, so that each counts the failovers that the others have begun.
    pub(crate) fn plan(&self, context: &Context, view: &mut View) -> Plan {
        let plan = |view: &View| diskmoor_core::plan::plan(view, &context.policy, context.clock.now());
        let (Subject::Node(node), Some(vigil)) = (view.subject.clone(), &mut view.vigil) else { return plan(view) };
        let mut beginning = self.0.lock();
        let mut others = context.cache.read().unconfirmed_fences();
        others.extend(beginning.clone());
        others.remove(&*node);
        vigil.other_fences = others.into_values().collect();
        let plan = plan(view);
        if plan.begins_failover {
            beginning.entry(node.to_string()).or_insert_with(|| context.clock.now());
        }
        plan
    }

    pub(crate) fn end_pass(&self, subject: &Subject) {
        if let Subject::Node(node) = subject {
            self.0.lock().remove(&**node);
        }
    }
}

/// Runs on a standby too, so that a new leader knows how long each node has been silent.
pub(crate) async fn keep_watch(context: Arc<Context>) {
    tokio::join!(take_pulse(&context), notice_silence(&context));
}

/// A node's silence means something only while the API server answers, which any read that goes to etcd shows, and while
/// the watch has delivered the Lease that was read.
async fn take_pulse(context: &Context) {
    loop {
        let name = context.cache.read().lease_to_read().unwrap_or_else(|| "diskmoor-pulse".into());
        if let Ok(Ok(lease)) = timeout(PULSE * 3, context.api::<Lease>().get_opt(&name)).await {
            context.cache.write().note_lease_read(&name, lease);
        }
        sleep(PULSE).await;
    }
}

async fn notice_silence(context: &Arc<Context>) {
    let mut known = BTreeSet::new();
    loop {
        sleep(TICK).await;
        let silent = context.cache.write().call_the_roll();
        if context.is_leading() {
            for node in silent.symmetric_difference(&known) {
                reconcile::trigger(context, Subject::Node(node.as_str().into()));
            }
            known = silent;
        }
    }
}

pub(crate) fn ask_power(context: &Arc<Context>, subject: &Subject, query: PowerQuery) {
    if !context.desks.entry(subject.clone()).or_default().begin_power_query() {
        return;
    }
    let span = info_span!("power", vm = %query.vm, stop = query.stop);
    let (context, subject) = (context.clone(), subject.clone());
    let task = async move {
        let limit = if query.stop { context.settings.cloud_timeout } else { READ_TIMEOUT };
        let result = timeout(limit, power(&context, &query)).await.unwrap_or_else(|_| {
            Err(CloudError::new(ErrorKind::Uncertain, Code::DeadlineExceeded, "the cloud did not answer in time"))
        });
        if let Err(error) = &result {
            warn!(%error, "the VM's power state is not known");
        }
        let mut reading = PowerReading { query, at: context.clock.now(), result, released: BTreeSet::new() };
        if reading.result == Ok(None) || reading.shows_successor() {
            reading.released = released_disks(&context, &reading.query).await;
            reading.at = context.clock.now();
        }
        context.desks.entry(subject.clone()).or_default().end_power_query(reading);
        reconcile::trigger(&context, subject);
    };
    tokio::spawn(task.instrument(span));
}

async fn power(context: &Context, query: &PowerQuery) -> Result<Option<Power>, CloudError> {
    if query.stop {
        context.cloud.power_off(&query.vm, query.unique_id.as_deref(), Priority::Fence).await?;
    }
    context.cloud.power(&query.vm, Priority::Fence).await
}

/// The handles of the query's disks that no longer name its VM. A disk that cannot be read may still name it.
async fn released_disks(context: &Context, query: &PowerQuery) -> BTreeSet<String> {
    let reads = query.handles.iter().cloned().map(|handle| async move {
        let disk = async { context.cloud.disk(&context.cloud.disk_id(&handle)?, Priority::Fence).await }.await;
        let disk = disk.inspect_err(|error| warn!(handle, %error, "the disk's holders are not known")).ok()?;
        disk.is_none_or(|disk| !disk.holders.contains(&query.vm)).then_some(handle)
    });
    let answers = stream::iter(Vec::from_iter(reads)).buffer_unordered(DISK_READS).take_until(sleep(READ_TIMEOUT));
    answers.filter_map(std::future::ready).collect().await
}
