//! Makes the caches current again after an outage of the API server or a restore of etcd.
//!
//! A watch shows neither: its connection can be dead without an error, and after a restore it waits for versions that
//! have yet to be reached. So single objects are read, which goes to etcd, and compared with the cache.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::{
    core::v1::{Node, Pod},
    storage::v1::VolumeAttachment,
};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracing::{error, info, warn};

use super::Cluster;
use crate::{
    api_server::ApiError,
    cache::{self, Cached, DriverNodeObject, ObjectVersion, RecordObject, VolumeObject},
};

const PROBE_INTERVAL: Duration = Duration::from_secs(2);
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);
/// How long an outage may last before the watches' connections are taken for dead. Even where requests are refused, one may
/// have hung as the outage began.
const LONG_OUTAGE: Duration = Duration::from_secs(15);
/// A watch that has not reported a change after this long never will.
const LONGEST_LAG: Duration = Duration::from_secs(10);
/// An API server that ran through a restore goes on serving its old cache, so every list shows the restore again.
const BETWEEN_RESTORES: Duration = Duration::from_secs(15);

/// Keeps the caches current for ever. It runs on a standby too, whose caches have to be current the moment that it
/// leads. `has_own_plugin` says that the nodes run diskmoor's plugin, whose reports are then checked too.
pub(crate) async fn run(cluster: Arc<Cluster>, has_own_plugin: bool) {
    tokio::join!(biased; recover_from_restores(&cluster), keep_probing(&cluster, has_own_plugin));
}

async fn recover_from_restores(cluster: &Cluster) {
    let (relist, mut earliest) = (&cluster.relist, Instant::now());
    loop {
        relist.restore_seen().await;
        warn!("resource versions have gone backwards, so etcd was restored; listing everything again");
        if Instant::now() < earliest {
            error!("the API server still serves objects from before the restore of etcd; restart every API server");
            sleep_until(earliest).await;
        }
        relist.list_again();
        relist.all_listed().await;
        cluster.states.note_restore();
        relist.end_restore();
        info!("the caches show the restored objects");
        cluster.states.enqueue_all();
        relist.request_audit();
        earliest = Instant::now() + BETWEEN_RESTORES;
    }
}

async fn keep_probing(cluster: &Cluster, has_own_plugin: bool) {
    let (mut probes, mut outage_began) = (<[Probe; 6]>::default(), None::<Instant>);
    for index in (0..probes.len()).cycle() {
        sleep(PROBE_INTERVAL).await;
        let (probe, began) = (&mut probes[index], Instant::now());
        let result = match index {
            0 => probe.compare::<RecordObject>(cluster).await,
            1 => probe.compare::<VolumeAttachment>(cluster).await,
            // With direct attach, a pod's restart on its node may change nothing of ours but the plugin's report.
            2 if has_own_plugin => probe.compare::<DriverNodeObject>(cluster).await,
            // A restore can take back a pod's move before any object of ours has changed for it.
            3 if has_own_plugin => probe.compare::<Pod>(cluster).await,
            4 => probe.compare::<Node>(cluster).await,
            _ => probe.compare::<VolumeObject>(cluster).await,
        };
        if result.is_err() {
            outage_began.get_or_insert(began);
        } else if let Some(began) = outage_began.take() {
            if began.elapsed() >= LONG_OUTAGE {
                info!("the API server answers again; listing everything again");
                cluster.relist.list_again();
            }
            cluster.states.retry_failed();
        }
    }
}

/// Checks one kind's cache by its newest object, which any restore that matters to the kind is likely to have undone.
#[derive(Default)]
struct Probe {
    /// What the cache had of an object that had changed or gone in etcd, and when that was seen.
    behind: Option<(ObjectVersion, Instant)>,
}

impl Probe {
    async fn compare<K: Cached>(&mut self, cluster: &Cluster) -> Result<(), ApiError> {
        let relist = &cluster.relist;
        let known = {
            let mut cache = cluster.cache.write();
            let store = K::store(&mut cache);
            self.behind.take_if(|(seen, _)| store.version_of(&seen.name).as_ref() != Some(seen));
            self.behind.as_ref().map(|(seen, _)| seen.clone()).or_else(|| store.newest())
        };
        // With no object, a read still shows whether the API server answers.
        let read = async {
            match known.as_ref().and_then(|seen| cluster.locate::<K>(&seen.name)) {
                Some((api, name)) => Ok(api.get_opt(name).await?.as_ref().map(cache::version_of)),
                None => cluster.api::<RecordObject>().get_opt("diskmoor-probe").await.map(|_| None),
            }
        };
        let found = timeout(PROBE_TIMEOUT, read).await.map_err(|_| ApiError::Timeout)??;
        match known.filter(|known| found.as_ref() != Some(known) && relist.is_listed::<K>()) {
            None => self.behind = None,
            Some(known) if found.is_some_and(|found| found.version < known.version) => relist.note_restore(),
            Some(known) => {
                if self.behind.get_or_insert((known, Instant::now())).1.elapsed() >= LONGEST_LAG {
                    warn!(kind = %K::kind(&()), "the watch has missed a change; listing everything again");
                    self.behind = None;
                    relist.list_again();
                }
            }
        }
        Ok(())
    }
}
