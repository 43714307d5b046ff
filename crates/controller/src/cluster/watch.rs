//! Feeds the cache from a watch of each kind.

use std::{pin::pin, sync::Arc, time::Duration};

use diskmoor_core::{
    backoff,
    config::Config,
    objects::snapshot_api::{VolumeAttributesClass, VolumeSnapshot, VolumeSnapshotClass, VolumeSnapshotContent},
    safeguard::Safeguard,
};
use futures::StreamExt;
use k8s_openapi::api::{
    coordination::v1::Lease,
    core::v1::{Namespace, Node, PersistentVolume, PersistentVolumeClaim, Pod},
    storage::v1::{CSIDriver, CSINode, StorageClass, VolumeAttachment},
};
use kube::{
    Resource,
    runtime::watcher::{self, Error, Event},
};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, timeout},
};
use tracing::{info, warn};

use super::Cluster;
use crate::{
    api_server::is_outage,
    cache::{self, Cached, DriverNodeObject, Origin, RecordObject, VolumeObject},
    telemetry::ApiCall,
};

/// How many objects are listed at once. A page is decoded whole, and a Pod or a Node then takes several times the room
/// of its JSON.
const PAGE: u32 = 50;

/// How long one page of a list may take, which is longer than the API server allows itself. The client has no such limit.
const PAGE_TIMEOUT: Duration = Duration::from_secs(70);
/// The longest wait for an API server that is away. Asking costs it nothing, and all work waits for the answer.
const RETRY_IN_OUTAGE: Duration = Duration::from_secs(2);
/// The longest wait after a refusal, or after a list whose watch soon failed.
const LONGEST_RETRY: Duration = Duration::from_secs(30);
/// A watch that has run for this long owes nothing to earlier failures.
const STABLE: Duration = Duration::from_secs(20);

/// Starts every watch, and returns once each has listed its objects.
pub(crate) async fn start(cluster: &Arc<Cluster>, config: &Config, identity: &str, tasks: &mut JoinSet<()>) {
    spawn::<RecordObject>(cluster, identity, tasks);
    spawn::<VolumeObject>(cluster, identity, tasks);
    spawn::<VolumeAttachment>(cluster, identity, tasks);
    spawn::<PersistentVolume>(cluster, identity, tasks);
    spawn::<Node>(cluster, identity, tasks);
    spawn::<CSINode>(cluster, identity, tasks);
    spawn::<DriverNodeObject>(cluster, identity, tasks);
    spawn::<PersistentVolumeClaim>(cluster, identity, tasks);
    spawn::<StorageClass>(cluster, identity, tasks);
    spawn::<Pod>(cluster, identity, tasks);
    let (capabilities, sidecars) = (config.capabilities, config.sidecars);
    if capabilities.roles {
        spawn::<CSIDriver>(cluster, identity, tasks);
        spawn::<Lease>(cluster, identity, tasks);
        spawn::<Namespace>(cluster, identity, tasks);
    }
    if capabilities.modify && sidecars.resizer {
        spawn::<VolumeAttributesClass>(cluster, identity, tasks);
    }
    if sidecars.snapshotter {
        spawn::<VolumeSnapshotClass>(cluster, identity, tasks);
        spawn::<VolumeSnapshot>(cluster, identity, tasks);
        spawn::<VolumeSnapshotContent>(cluster, identity, tasks);
    }
    cluster.relist.all_listed().await;
}

fn spawn<K: Cached>(cluster: &Arc<Cluster>, identity: &str, tasks: &mut JoinSet<()>) {
    cluster.relist.begin_list::<K>();
    tasks.spawn(follow::<K>(cluster.clone(), format!("{identity}{}", K::kind(&()))));
}

/// Lists and watches one kind for ever. It lists again after every failure, since to resume from the last version would
/// miss a restore of etcd in between.
async fn follow<K: Cached>(cluster: Arc<Cluster>, jitter_seed: String) {
    let kind = K::kind(&());
    let (mut failures, mut unanswered, mut reported) = (0_u32, 0_u32, String::new());
    let mut is_repeat = false;
    loop {
        let (generation, mut progress) = (cluster.relist.generation(), Progress::Asked);
        let error = tokio::select! {
            biased;
            () = cluster.relist.superseded(generation) => continue,
            error = list_and_watch::<K>(&cluster, generation, &mut progress, &mut is_repeat) => error,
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
                cluster.relist.end_list::<K>(generation);
                is_repeat = true;
                if is_news {
                    info!(%kind, cause = status.message, "going on without this kind until it is installed and RBAC allows it");
                }
            }
            _ => {
                cluster.telemetry.counters.api_error(ApiCall::Watch);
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
            () = cluster.relist.superseded(generation) => {}
            () = sleep(backoff::after_failures(*count, longest, &jitter_seed)) => {}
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
    cluster: &Cluster,
    generation: u64,
    progress: &mut Progress,
    is_repeat: &mut bool,
) -> Error {
    let config = watcher::Config::default().page_size(PAGE).fields(K::FIELDS);
    let mut events = pin!(watcher::watcher(cluster.api::<K>(), config));
    loop {
        let event = match *progress {
            Progress::Listed(_) => events.next().await,
            _ if !Safeguard::Relist.stands() => events.next().await,
            Progress::Asked | Progress::Listing => timeout(PAGE_TIMEOUT, events.next())
                .await
                .unwrap_or_else(|elapsed| Some(Err(Error::InitialListFailed(kube::Error::Service(elapsed.into()))))),
        };
        let event = event.unwrap_or(Err(Error::NoResourceVersion));
        if let Ok(event) = &event {
            K::follow(&cluster.cache, event);
        }
        match event {
            Ok(Event::Init) => {
                cluster.relist.begin_list::<K>();
                K::store(&mut cluster.cache.write()).begin_list();
            }
            Ok(Event::InitApply(object)) => {
                *progress = Progress::Listing;
                if K::store(&mut cluster.cache.write()).has_gone_back(&cache::version_of(&object)) {
                    cluster.relist.note_restore();
                }
                cluster.ingest(Origin::List, object);
            }
            Ok(Event::Apply(object)) => cluster.ingest(Origin::Watch, object),
            Ok(Event::Delete(object)) => cluster.merge::<K>(Origin::WatchedDeletion, cache::version_of(&object), None),
            Ok(Event::InitDone) => {
                let missing = K::store(&mut cluster.cache.write()).end_list();
                // A restore that only took records away, or brought them back, shows in no version.
                if K::kind(&()) == RecordObject::kind(&()) && cluster.leadership.is_leading() {
                    cluster.relist.request_audit();
                }
                missing.into_iter().for_each(|gone| cluster.merge::<K>(Origin::WatchedDeletion, gone, None));
                cluster.relist.end_list::<K>(generation);
                *progress = Progress::Listed(Instant::now());
                if std::mem::replace(is_repeat, true) {
                    info!(kind = %K::kind(&()), "listed");
                }
            }
            // One event that cannot be decoded must not keep the others from us, as it would fail a list.
            Err(error @ Error::WatchFailed(kube::Error::SerdeError(_))) => {
                cluster.telemetry.counters.api_error(ApiCall::Watch);
                warn!(kind = %K::kind(&()), %error, "an event of the watch cannot be read, and is ignored");
            }
            Err(Error::WatchStartFailed(_) | Error::WatchFailed(_)) if !Safeguard::Relist.stands() => {
                sleep(RETRY_IN_OUTAGE).await;
            }
            Err(error) => return error,
        }
    }
}
