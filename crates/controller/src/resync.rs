//! Makes the caches current again after an outage of the API server or a restore of etcd.
//!
//! A watch shows neither: its connection can be dead without an error, and after a restore it waits for versions that
//! have yet to be reached. So single objects are read, which goes to etcd, and compared with the cache.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::Duration,
};

use diskmoor_core::safeguard::Safeguard;
use k8s_openapi::api::storage::v1::VolumeAttachment;
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, sleep_until, timeout},
};
use tracing::{error, info, warn};

use crate::{
    cache::{self, Cached, RecordObject, Stamp, VolumeObject},
    context::{ApiError, Context},
    reconcile,
};

const PROBE_INTERVAL: Duration = Duration::from_secs(2);
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);
/// After requests have hung for this long, the watches' connections are taken for dead.
const LONG_OUTAGE: Duration = Duration::from_secs(15);
/// A watch that has not reported a change after this long never will.
const LONGEST_LAG: Duration = Duration::from_secs(10);
/// An API server that ran through a restore goes on serving its old cache, so every list shows the restore again.
const BETWEEN_RESTORES: Duration = Duration::from_secs(15);

/// What the watches, the election and the passes share about the caches' state.
pub(crate) struct Resync {
    /// Rises whenever every watch has to list again.
    generation: AtomicU64,
    /// Notified when the generation rises. A `watch` channel would wake its receivers in a random order, which no
    /// simulation could replay.
    generation_changed: Notify,
    /// By kind, the generation of its last whole list. 0 during a list.
    listed: Mutex<BTreeMap<String, u64>>,
    list_ended: Notify,
    /// The caches may hold objects from before a restore of etcd, so no pass runs.
    restoring: AtomicBool,
    restore_seen: Notify,
}

impl Default for Resync {
    fn default() -> Self {
        Self {
            generation: AtomicU64::new(1),
            generation_changed: Notify::new(),
            listed: Mutex::default(),
            list_ended: Notify::new(),
            restoring: AtomicBool::new(false),
            restore_seen: Notify::new(),
        }
    }
}

impl Resync {
    pub(crate) fn generation(&self) -> u64 {
        self.generation.load(Ordering::SeqCst)
    }

    /// Returns once every watch has been told to list again since `generation`.
    pub(crate) async fn superseded(&self, generation: u64) {
        wait_until(&self.generation_changed, || self.generation() != generation).await;
    }

    pub(crate) fn begin_list<K: Cached>(&self) {
        self.end_list::<K>(0);
    }

    /// `generation` is the one in which the list began.
    pub(crate) fn end_list<K: Cached>(&self, generation: u64) {
        self.listed.lock().insert(K::kind(&()).into(), generation);
        self.list_ended.notify_waiters();
    }

    /// Returns once every kind has been listed in the present generation.
    pub(crate) async fn all_listed(&self) {
        wait_until(&self.list_ended, || self.listed.lock().values().all(|listed| *listed == self.generation())).await;
    }

    /// A read that began after we had seen some version of an object has shown an older one.
    pub(crate) fn note_restore(&self) {
        if Safeguard::Relist.stands() && !self.restoring.swap(true, Ordering::SeqCst) {
            self.restore_seen.notify_one();
        }
    }

    pub(crate) fn is_restoring(&self) -> bool {
        self.restoring.load(Ordering::SeqCst)
    }

    fn is_listed<K: Cached>(&self) -> bool {
        self.listed.lock().get(&*K::kind(&())) == Some(&self.generation())
    }

    fn relist(&self) {
        if Safeguard::Relist.stands() {
            self.generation.fetch_add(1, Ordering::SeqCst);
            self.generation_changed.notify_waiters();
        }
    }
}

/// Runs on a standby too, whose caches have to be current the moment that it leads.
pub(crate) async fn run(context: Arc<Context>) {
    tokio::join!(biased; recover_from_restores(&context), keep_probing(&context));
}

async fn recover_from_restores(context: &Arc<Context>) {
    let (resync, mut earliest) = (&context.resync, Instant::now());
    loop {
        resync.restore_seen.notified().await;
        warn!("resource versions have gone backwards, so etcd was restored; listing everything again");
        if Instant::now() < earliest {
            error!("the API server still serves objects from before the restore of etcd; restart every API server");
            sleep_until(earliest).await;
        }
        resync.relist();
        resync.all_listed().await;
        context.desks.iter_mut().for_each(|mut desk| desk.forget_history());
        context.listings.clear();
        resync.restoring.store(false, Ordering::SeqCst);
        info!("the caches show the restored objects");
        reconcile::trigger_all(context);
        context.audit_now.notify_one();
        earliest = Instant::now() + BETWEEN_RESTORES;
    }
}

struct Outage {
    began: Instant,
    /// A request got no answer at all. Where they are refused, the watches have failed too, and list by themselves.
    hung: bool,
}

async fn keep_probing(context: &Arc<Context>) {
    let (mut probes, mut outage) = ([Probe::default(), Probe::default(), Probe::default()], None::<Outage>);
    for turn in (0..probes.len()).cycle() {
        sleep(PROBE_INTERVAL).await;
        let (probe, began) = (&mut probes[turn], Instant::now());
        let result = match turn {
            0 => probe.compare::<RecordObject>(context).await,
            1 => probe.compare::<VolumeAttachment>(context).await,
            _ => probe.compare::<VolumeObject>(context).await,
        };
        if let Err(error) = result {
            outage.get_or_insert(Outage { began, hung: false }).hung |= matches!(error, ApiError::Timeout);
        } else if let Some(Outage { began, hung }) = outage.take() {
            if hung && began.elapsed() >= LONG_OUTAGE {
                info!("the API server answers again; listing everything again");
                context.resync.relist();
            }
            reconcile::retry_failed(context);
        }
    }
}

/// Checks one kind's cache by its newest object, which any restore that matters to the kind is likely to have undone.
#[derive(Default)]
struct Probe {
    /// What the cache had of an object that had changed or gone in etcd, and when that was seen.
    behind: Option<(Stamp, Instant)>,
}

impl Probe {
    async fn compare<K: Cached>(&mut self, context: &Context) -> Result<(), ApiError> {
        let resync = &context.resync;
        let known = {
            let mut cache = context.cache.write();
            let store = K::store(&mut cache);
            self.behind.take_if(|(stamp, _)| store.stamp(&stamp.name).as_ref() != Some(stamp));
            self.behind.as_ref().map(|(stamp, _)| stamp.clone()).or_else(|| store.newest())
        };
        // With no object, the read still shows whether the API server answers.
        let (api, name) = (context.api::<K>(), known.as_ref().map_or("diskmoor-probe", |stamp| &stamp.name));
        let found = timeout(PROBE_TIMEOUT, api.get_opt(name)).await.map_err(|_| ApiError::Timeout)??;
        let found = found.as_ref().map(cache::stamp);
        match known.filter(|known| found.as_ref() != Some(known) && resync.is_listed::<K>()) {
            None => self.behind = None,
            Some(known) if found.is_some_and(|found| found.version < known.version) => resync.note_restore(),
            Some(known) => {
                if self.behind.get_or_insert((known, Instant::now())).1.elapsed() >= LONGEST_LAG {
                    warn!(kind = %K::kind(&()), "the watch has missed a change; listing everything again");
                    self.behind = None;
                    resync.relist();
                }
            }
        }
        Ok(())
    }
}

async fn wait_until(changed: &Notify, condition: impl Fn() -> bool) {
    loop {
        let notified = changed.notified();
        if condition() {
            return;
        }
        notified.await;
    }
}
