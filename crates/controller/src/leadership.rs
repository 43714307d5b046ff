//! Whether this process may act. The election sets it, and all that acts reads it.

use std::sync::atomic::{AtomicBool, Ordering};

use diskmoor_cloud::Authority;
use tokio::sync::Notify;

pub(crate) struct Leadership {
    pub(crate) authority: Authority,
    /// The caches are filled, and this process has begun to work as the leader.
    started: AtomicBool,
    handing_back: AtomicBool,
    step_down: Notify,
}

impl Leadership {
    pub(crate) fn new(authority: Authority) -> Self {
        Self {
            authority,
            started: AtomicBool::new(false),
            handing_back: AtomicBool::new(false),
            step_down: Notify::new(),
        }
    }

    pub(crate) fn is_leading(&self) -> bool {
        self.started.load(Ordering::SeqCst) && self.authority.is_held()
    }

    pub(crate) fn set_started(&self, started: bool) {
        self.started.store(started, Ordering::SeqCst);
    }

    /// Whether a handback has begun or is done, so that there are to be no replicas and no steering.
    pub(crate) fn is_handing_back(&self) -> bool {
        self.handing_back.load(Ordering::SeqCst)
    }

    pub(crate) fn set_handing_back(&self, handing_back: bool) {
        self.handing_back.store(handing_back, Ordering::SeqCst);
    }

    /// Asks this process to stop leading, because its own node has to be fenced.
    pub(crate) fn step_down(&self) {
        self.step_down.notify_one();
    }

    pub(crate) async fn asked_to_step_down(&self) {
        self.step_down.notified().await;
    }
}
