//! Feeds the cache, from watches and from our own replies, and starts a pass over each disk that changes.

use std::{pin::pin, sync::Arc, time::Duration};

use diskmoor_core::{
    backoff,
    foreign::{VolumeAttributesClass, VolumeSnapshot, VolumeSnapshotClass, VolumeSnapshotContent},
    safeguard::Safeguard,
    step::Notice,
    trim,
};
use futures::StreamExt;
use k8s_openapi::api::{
    coordination::v1::Lease,
    core::v1::{Node, PersistentVolume, PersistentVolumeClaim, Pod},
    storage::v1::{CSINode, StorageClass, VolumeAttachment},
};
use kube::{
    Resource,
    runtime::watcher::{self, Error, Event},
};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep},
};
use tracing::{info, warn};

use crate::{
    cache::{self, Cached, RecordObject, ReportObject, Stamp, Via, VolumeObject},
    client::is_outage,
    context::Context,
    events, reconcile,
    telemetry::ApiCall,
};

/// A page is decoded whole, and a Pod or a Node then takes several times the room of its JSON.
const PAGE: u32 = 50;

/// The longest wait for an API server that is away. Asking costs it nothing, and all work waits for the answer.
const RETRY_IN_OUTAGE: Duration = Duration::from_secs(2);
/// The longest wait after a refusal, or after a list whose watch soon failed.
const LONGEST_RETRY: Duration = Duration::from_secs(30);
/// A watch that has run for this long owes nothing to earlier failures.
const STABLE: Duration = Duration::from_secs(20);

/// Starts every watch, and returns once each has listed its objects.
pub(crate) async fn start(context: &Arc<Context>, tasks: &mut JoinSet<()>) {
    spawn::<RecordObject>(context, tasks);
    spawn::<VolumeObject>(context, tasks);
    spawn::<VolumeAttachment>(context, tasks);
    spawn::<PersistentVolume>(context, tasks);
    spawn::<Node>(context, tasks);
    spawn::<CSINode>(context, tasks);
    spawn::<ReportObject>(context, tasks);
    spawn::<PersistentVolumeClaim>(context, tasks);
    spawn::<StorageClass>(context, tasks);
    spawn::<Pod>(context, tasks);
    let (can, jobs) = (context.policy.can, context.policy.jobs);
    if can.roles {
        spawn::<Lease>(context, tasks);
    }
    if can.modify && jobs.resizer {
        spawn::<VolumeAttributesClass>(context, tasks);
    }
    if jobs.snapshotter {
        spawn::<VolumeSnapshotClass>(context, tasks);
        spawn::<VolumeSnapshot>(context, tasks);
        spawn::<VolumeSnapshotContent>(context, tasks);
    }
    context.resync.all_listed().await;
}

fn spawn<K: Cached>(context: &Arc<Context>, tasks: &mut JoinSet<()>) {
    context.resync.begin_list::<K>();
    tasks.spawn(follow::<K>(context.clone()));
}

/// Lists again after every failure. To resume from the last version would miss a restore of etcd in between.
async fn follow<K: Cached>(context: Arc<Context>) {
    let kind = K::kind(&());
    let (mut failures, mut unanswered, mut reported) = (0_u32, 0_u32, String::new());
    let mut is_repeat = false;
    loop {
        let (generation, mut progress) = (context.resync.generation(), Progress::Asked);
        let error = tokio::select! {
            biased;
            () = context.resync.superseded(generation) => continue,
            error = list_and_watch::<K>(&context, generation, &mut progress, &mut is_repeat) => error,
        };
        if let Progress::Listed(at) = progress {
            failures = if at.elapsed() >= STABLE { 0 } else { failures };
            (unanswered, reported) = (0, String::new());
        }
        let (is_news, mut longest) = (reported != error.to_string(), LONGEST_RETRY);
        reported = error.to_string();
        match &error {
            Error::InitialListFailed(kube::Error::Api(status))
                if K::OPTIONAL && (status.is_not_found() || status.is_forbidden()) =>
            {
                context.resync.end_list::<K>(generation);
                is_repeat = true;
                if is_news {
                    info!(%kind, cause = status.message, "going on without this kind until it is installed and RBAC allows it");
                }
            }
            _ => {
                context.telemetry.counters.api_error(ApiCall::Watch);
                let away =
                    matches!((&error, progress), (Error::InitialListFailed(it), Progress::Asked) if is_outage(it));
                if is_news || !away {
                    warn!(%kind, %error, "cannot watch, and will try again; check the API server and RBAC");
                }
                longest = if away { RETRY_IN_OUTAGE } else { longest };
            }
        }
        let count = if longest == RETRY_IN_OUTAGE { &mut unanswered } else { &mut failures };
        *count = count.saturating_add(1);
        tokio::select! {
            biased;
            () = context.resync.superseded(generation) => {}
            () = sleep(backoff::after_failures(*count, longest, &format!("{}{kind}", context.identity))) => {}
        }
    }
}

/// How far one list and its watch have come.
#[derive(Clone, Copy)]
enum Progress {
    Asked,
    Listing,
    Listed(Instant),
}

async fn list_and_watch<K: Cached>(
    context: &Arc<Context>,
    generation: u64,
    progress: &mut Progress,
    is_repeat: &mut bool,
) -> Error {
    let config = watcher::Config::default().page_size(PAGE).fields(K::FIELDS);
    let mut events = pin!(watcher::watcher(context.api::<K>(), config));
    loop {
        match events.next().await.unwrap_or(Err(Error::NoResourceVersion)) {
            Ok(Event::Init) => {
                context.resync.begin_list::<K>();
                K::store(&mut context.cache.write()).begin_list();
            }
            Ok(Event::InitApply(object)) => {
                *progress = Progress::Listing;
                if K::store(&mut context.cache.write()).has_gone_back(&cache::stamp(&object)) {
                    context.resync.note_restore();
                }
                absorb(context, Via::List, object);
            }
            Ok(Event::Apply(object)) => absorb(context, Via::Watch, object),
            Ok(Event::Delete(object)) => merge::<K>(context, Via::WatchedDeletion, cache::stamp(&object), None),
            Ok(Event::InitDone) => {
                let missing = K::store(&mut context.cache.write()).end_list();
                // A restore that only took records away, or brought them back, shows in no version.
                if K::kind(&()) == RecordObject::kind(&()) && context.is_leading() {
                    context.audit_now.notify_one();
                }
                missing.into_iter().for_each(|stamp| merge::<K>(context, Via::WatchedDeletion, stamp, None));
                context.resync.end_list::<K>(generation);
                *progress = Progress::Listed(Instant::now());
                if std::mem::replace(is_repeat, true) {
                    info!(kind = %K::kind(&()), "listed");
                }
            }
            // One event that cannot be decoded must not keep the others from us, as it would fail a list.
            Err(error @ Error::WatchFailed(kube::Error::SerdeError(_))) => {
                context.telemetry.counters.api_error(ApiCall::Watch);
                warn!(kind = %K::kind(&()), %error, "an event of the watch cannot be read, and is ignored");
            }
            Err(Error::WatchStartFailed(_) | Error::WatchFailed(_)) if !Safeguard::Relist.stands() => {
                sleep(RETRY_IN_OUTAGE).await;
            }
            Err(error) => return error,
        }
    }
}

pub(crate) fn absorb<K: Cached>(context: &Arc<Context>, via: Via, object: K) {
    if let Some(cause) =
        object.flaw().filter(|_| via != Via::Reply && trim::belongs_to(object.meta(), &context.settings.driver))
    {
        let message = format!("This object cannot be read and is ignored: {cause}. Correct or delete it.");
        events::publish(context, object.object_ref(&()), Notice { warning: true, reason: "Unreadable", message });
    }
    merge(context, via, cache::stamp(&object), Some(object));
}

pub(crate) fn merge<K: Cached>(context: &Arc<Context>, via: Via, stamp: Stamp, object: Option<K>) {
    let mut cache = context.cache.write();
    let changes = cache.merge(via, stamp, object);
    // While the cache is still locked, so that no pass sees the new Node without the doubt.
    if let Some(node) = changes.new_node.filter(|_| context.is_leading()) {
        for subject in cache.subjects_on(&node) {
            context.desks.entry(subject).or_default().doubt(&node);
        }
    }
    drop(cache);
    changes.subjects.into_iter().for_each(|subject| reconcile::trigger(context, subject));
}
