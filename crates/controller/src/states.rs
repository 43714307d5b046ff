//! Each key's [`KeyState`], and the way by which anything that happens leads to a reconcile.

use std::{collections::BTreeSet, sync::Arc};

use dashmap::DashMap;
use diskmoor_core::{
    ops::{CallId, CsiCall, CsiReply},
    state::{Input, KeyState, ReconcileEnd},
    urgency::Urgency,
    view::Key,
};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    task::AbortHandle,
    time::{Instant, sleep},
};

use crate::{
    cache::{CloudListing, SharedCache},
    leadership::Leadership,
    queue::WorkQueue,
    relist::Relist,
};

/// The states of all keys that have one, with the queue in which keys wait for their reconciles.
pub(crate) struct States {
    /// The entries are boxed, since the table keeps the size of the largest burst.
    entries: DashMap<Key, Box<Entry>>,
    pub(crate) queue: Arc<WorkQueue<Key>>,
    /// What list calls have shown of the disks that await adoption. A disk's entry goes when anything else is asked of it.
    pub(crate) listing: Mutex<CloudListing>,
    cache: SharedCache,
    leadership: Arc<Leadership>,
    relist: Arc<Relist>,
}

/// A key's state, with the handles of the tasks that work for it.
#[derive(Default)]
struct Entry {
    state: KeyState,
    /// The task that asks for the key's next reconcile when that is due.
    timer: Option<AbortHandle>,
    cancel_cloud_read: Option<Arc<Notify>>,
    cancel_disk_op: Option<Arc<Notify>>,
    callers: Vec<(CallId, watch::Sender<CsiReply>)>,
}

/// A key's task that can be told to give up.
#[derive(Clone, Copy)]
pub(crate) enum Cancellable {
    CloudRead,
    DiskOp,
}

impl Entry {
    fn handle_of(&mut self, task: Cancellable) -> &mut Option<Arc<Notify>> {
        match task {
            Cancellable::CloudRead => &mut self.cancel_cloud_read,
            Cancellable::DiskOp => &mut self.cancel_disk_op,
        }
    }

    fn cancel(&mut self, task: Cancellable) {
        if let Some(cancel) = self.handle_of(task).take() {
            cancel.notify_one();
        }
    }
}

/// The present moment by tokio's clock, of which a simulation sets the pace.
pub(crate) fn now() -> std::time::Instant {
    Instant::now().into_std()
}

impl States {
    pub(crate) fn new(cache: SharedCache, leadership: Arc<Leadership>, relist: Arc<Relist>) -> Self {
        Self {
            entries: DashMap::new(),
            queue: WorkQueue::new().into(),
            listing: Mutex::default(),
            cache,
            leadership,
            relist,
        }
    }

    /// Whether this process leads, with caches that it can plan from.
    pub(crate) fn may_plan(&self) -> bool {
        self.leadership.is_leading() && !self.relist.is_restoring()
    }

    /// Runs `work` on the key's state, which is locked meanwhile.
    pub(crate) fn with<T>(&self, key: &Key, work: impl FnOnce(&mut KeyState) -> T) -> T {
        work(&mut self.entry(key).state)
    }

    /// Hands `input` to the key's state, and says whether it was news. The caller sees to the reconcile.
    pub(crate) fn note(&self, key: &Key, input: Input) -> bool {
        self.with(key, |state| state.handle(input, now()))
    }

    /// Hands `input` to the key's state, and asks for a reconcile if it was news.
    pub(crate) fn send(&self, key: Key, input: Input) {
        if self.note(&key, input) {
            self.enqueue(key);
        }
    }

    /// Asks for a reconcile of `key`. Only the leader makes one.
    pub(crate) fn enqueue(&self, key: Key) {
        self.enqueue_within(key, Urgency::Adoption);
    }

    /// Asks for a reconcile of `key`, no later than the urgency `least` would have it.
    pub(crate) fn enqueue_within(&self, key: Key, least: Urgency) {
        self.add(key, least);
        self.queue.dispatch();
    }

    /// Asks for a reconcile of every key. None starts before all have their places in the queue.
    pub(crate) fn enqueue_all(&self) {
        let mut keys = self.cache.read().keys();
        keys.extend(self.entries.iter().map(|entry| entry.key().clone()));
        keys.into_iter().for_each(|key| self.add(key, Urgency::Adoption));
        self.queue.dispatch();
    }

    /// Ends the backoff of the reconciles that failed, now that the API server answers again.
    pub(crate) fn retry_failed(&self) {
        let failed =
            self.entries.iter_mut().filter_map(|mut entry| entry.state.reset_backoff().then(|| entry.key().clone()));
        BTreeSet::from_iter(failed).into_iter().for_each(|key| self.enqueue(key));
    }

    pub(crate) fn urgency(&self, key: &Key) -> Urgency {
        let urgency = self.cache.read().urgency(key);
        let has_callers = self.entries.get(key).is_some_and(|entry| !entry.state.csi_calls().is_empty());
        if has_callers { urgency.min(Urgency::Pod) } else { urgency }
    }

    /// Ends the key's reconcile, and sets the timer for its next one. A key with nothing to remember loses its state.
    pub(crate) fn end_reconcile(self: &Arc<Self>, key: &Key, end: ReconcileEnd, time: Timestamp) {
        let mut entry = self.entry(key);
        let timer = entry.state.end_reconcile(key, end, now(), time).map(|delay| {
            let (states, key) = (self.clone(), key.clone());
            let timer = tokio::spawn(async move {
                sleep(delay).await;
                states.enqueue(key);
            });
            timer.abort_handle()
        });
        if let Some(earlier) = std::mem::replace(&mut entry.timer, timer) {
            earlier.abort();
        }
        drop(entry);
        self.entries.remove_if(key, |_, entry| entry.timer.is_none() && entry.state.is_idle());
    }

    /// Notes that such a task is starting, and gives what tells it to give up.
    pub(crate) fn cancellation(&self, key: &Key, task: Cancellable) -> Arc<Notify> {
        self.entry(key).handle_of(task).insert(Arc::default()).clone()
    }

    pub(crate) fn cancel(&self, key: &Key, task: Cancellable) {
        self.entry(key).cancel(task);
    }

    /// Drops what was learnt about objects that a restore of etcd may have replaced, and calls each disk operation off.
    pub(crate) fn note_restore(&self) {
        for mut entry in self.entries.iter_mut() {
            entry.state.handle(Input::EtcdRestored, now());
            entry.cancel(Cancellable::DiskOp);
        }
        self.listing.lock().clear();
    }

    /// Puts a CSI call before the key's planner, unless it clashes with another. Its replies go to `replies`.
    pub(crate) fn begin_call(&self, key: &Key, call: CsiCall, replies: watch::Sender<CsiReply>) -> bool {
        let mut entry = self.entry(key);
        if entry.state.csi_calls().iter().any(|other| other.request.clashes_with(&call.request)) {
            return false;
        }
        entry.callers.push((call.id, replies));
        entry.state.handle(Input::CsiCall(call.into()), now())
    }

    pub(crate) fn reply(&self, key: &Key, id: CallId, reply: CsiReply) {
        if let Some((_, replies)) = self.entry(key).callers.iter().find(|(caller, _)| *caller == id) {
            replies.send_replace(reply);
        }
    }

    pub(crate) fn end_call(&self, key: Key, id: CallId) {
        self.entry(&key).callers.retain(|(caller, _)| *caller != id);
        self.send(key, Input::CsiCallEnded(id));
    }

    fn entry(&self, key: &Key) -> dashmap::mapref::one::RefMut<'_, Key, Box<Entry>> {
        self.entries.entry(key.clone()).or_default()
    }

    fn add(&self, key: Key, least: Urgency) {
        if !self.may_plan() {
            return;
        }
        let urgency = self.urgency(&key).min(least);
        if let Some(disk) = key.disk().filter(|_| urgency != Urgency::Adoption) {
            self.listing.lock().forget(disk);
        }
        self.queue.add(key, urgency);
    }
}
