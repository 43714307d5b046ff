//! Whether the caches are current, and the signal on which every watch lists again.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicBool, AtomicU64, Ordering},
};

use diskmoor_core::safeguard::Safeguard;
use kube::Resource;
use parking_lot::Mutex;
use tokio::sync::Notify;

/// What the watches, the election and the reconciles share about the caches' state.
pub(crate) struct Relist {
    /// A number that rises whenever every watch has to list again.
    generation: AtomicU64,
    /// Notified when the generation rises. A `watch` channel would wake its receivers in a random order, which no
    /// simulation could replay.
    generation_changed: Notify,
    /// By kind, the generation of its last whole list. 0 during a list.
    listed: Mutex<BTreeMap<String, u64>>,
    list_ended: Notify,
    /// The caches may hold objects from before a restore of etcd, so nothing is reconciled.
    restoring: AtomicBool,
    restore_seen: Notify,
    audit_due: Notify,
}

impl Default for Relist {
    fn default() -> Self {
        Self {
            generation: AtomicU64::new(1),
            generation_changed: Notify::new(),
            listed: Mutex::default(),
            list_ended: Notify::new(),
            restoring: AtomicBool::new(false),
            restore_seen: Notify::new(),
            audit_due: Notify::new(),
        }
    }
}

impl Relist {
    pub(crate) fn generation(&self) -> u64 {
        self.generation.load(Ordering::SeqCst)
    }

    /// Returns once every watch has been told to list again since `generation`.
    pub(crate) async fn superseded(&self, generation: u64) {
        wait_until(&self.generation_changed, || self.generation() != generation).await;
    }

    pub(crate) fn begin_list<K: Resource<DynamicType = ()>>(&self) {
        self.end_list::<K>(0);
    }

    /// Notes the end of a kind's list, which began in `generation`.
    pub(crate) fn end_list<K: Resource<DynamicType = ()>>(&self, generation: u64) {
        self.listed.lock().insert(K::kind(&()).into(), generation);
        self.list_ended.notify_waiters();
    }

    /// Returns once every kind has been listed in the present generation.
    pub(crate) async fn all_listed(&self) {
        wait_until(&self.list_ended, || self.listed.lock().values().all(|listed| *listed == self.generation())).await;
    }

    /// Notes a sign of a restore: a read has shown an older version of an object than we had seen before it began.
    pub(crate) fn note_restore(&self) {
        if Safeguard::Relist.stands() && !self.restoring.swap(true, Ordering::SeqCst) {
            self.restore_seen.notify_one();
        }
    }

    pub(crate) async fn restore_seen(&self) {
        self.restore_seen.notified().await;
    }

    pub(crate) fn end_restore(&self) {
        self.restoring.store(false, Ordering::SeqCst);
    }

    /// Asks for an audit at once, since the records have been listed again and may have changed unseen.
    pub(crate) fn request_audit(&self) {
        self.audit_due.notify_one();
    }

    pub(crate) async fn audit_requested(&self) {
        self.audit_due.notified().await;
    }

    pub(crate) fn is_restoring(&self) -> bool {
        self.restoring.load(Ordering::SeqCst)
    }

    pub(crate) fn is_listed<K: Resource<DynamicType = ()>>(&self) -> bool {
        self.listed.lock().get(&*K::kind(&())) == Some(&self.generation())
    }

    /// Has every watch list again.
    pub(crate) fn list_again(&self) {
        if Safeguard::Relist.stands() {
            self.generation.fetch_add(1, Ordering::SeqCst);
            self.generation_changed.notify_waiters();
        }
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
