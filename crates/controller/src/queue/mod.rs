//! The work queue: keys wait by urgency, and each runs in a task of its own. It knows nothing of what the work is.

mod order;

use std::{
    hash::Hash,
    sync::{Arc, OnceLock, Weak},
};

use diskmoor_core::urgency::Urgency;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};

use self::order::{Order, WORKERS};

/// How many keys of the [`Lane::Node`] run at once, beside the others.
const NODE_WORKERS: usize = 16;

/// Which limit a key's work counts against, so that no number of disks keeps a node's failover waiting.
pub(crate) enum Lane {
    Volume,
    Node,
}

/// The work that a queue runs.
pub(crate) trait Worker<K>: Send + Sync {
    fn lane(&self, key: &K) -> Lane;
    fn run(self: Arc<Self>, key: K) -> BoxFuture<'static, ()>;
}

/// A queue that never runs one key twice at once. Its order depends on no hash, so a simulation can be replayed.
pub(crate) struct WorkQueue<K> {
    order: Mutex<Order<K>>,
    /// The worker owns the queue, so the queue does not keep it alive.
    worker: OnceLock<Weak<dyn Worker<K>>>,
    volume_permits: Semaphore,
    node_permits: Semaphore,
}

/// Keeps all work from starting until it is dropped.
pub(crate) struct Paused<'a> {
    _permits: [Option<SemaphorePermit<'a>>; 2],
}

impl<K: Clone + Eq + Hash + Send + Sync + 'static> WorkQueue<K> {
    pub(crate) fn new() -> Self {
        Self {
            order: Mutex::new(Order::new()),
            worker: OnceLock::new(),
            volume_permits: Semaphore::new(WORKERS),
            node_permits: Semaphore::new(NODE_WORKERS),
        }
    }

    pub(crate) fn set_worker(&self, worker: Weak<dyn Worker<K>>) {
        self.worker.get_or_init(|| worker);
    }

    /// Gives `key` a place in the queue. It starts with the next [`dispatch`](Self::dispatch) that finds room.
    pub(crate) fn add(&self, key: K, urgency: Urgency) {
        self.order.lock().push(key, urgency);
    }

    /// Starts each waiting key for which there is room.
    pub(crate) fn dispatch(self: &Arc<Self>) {
        let Some(worker) = self.worker.get().and_then(Weak::upgrade) else { return };
        let next = || self.order.lock().pop();
        while let Some(key) = next() {
            let (queue, worker) = (self.clone(), worker.clone());
            let running = Running { queue: self.clone(), key };
            tokio::spawn(async move {
                let permit = match worker.lane(&running.key) {
                    Lane::Volume => queue.volume_permits.acquire().await,
                    Lane::Node => queue.node_permits.acquire().await,
                };
                worker.clone().run(running.key.clone()).await;
                drop((permit, running));
                queue.dispatch();
            });
        }
    }

    /// Notes that the key's work is about to read its inputs, and so covers every request until now.
    pub(crate) fn note_read(&self, key: &K) {
        self.order.lock().note_read(key);
    }

    /// Whether the work of any key of the [`Lane::Volume`] is running.
    pub(crate) fn is_busy(&self) -> bool {
        self.volume_permits.available_permits() < WORKERS
    }

    /// Returns once no work is running.
    pub(crate) async fn pause(&self) -> Paused<'_> {
        let volumes = self.volume_permits.acquire_many(WORKERS as u32).await.ok();
        Paused { _permits: [volumes, self.node_permits.acquire_many(NODE_WORKERS as u32).await.ok()] }
    }
}

/// A key's place among the running ones. It is given up on drop, so that a panic does not take it for good.
struct Running<K: Clone + Eq + Hash> {
    queue: Arc<WorkQueue<K>>,
    key: K,
}

impl<K: Clone + Eq + Hash> Drop for Running<K> {
    fn drop(&mut self) {
        self.queue.order.lock().finish(self.key.clone());
    }
}
