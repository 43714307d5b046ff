//! The faults that a test has injected into an emulator, and its handles on them.

use std::sync::Arc;

use tokio::sync::watch;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FaultId(u64);

/// The faults that are set, oldest first. One that is used up stays until it is cleared, as it may still hold
/// something.
pub(crate) struct ArmedFaults<F> {
    faults: Vec<(FaultId, F, watch::Sender<usize>)>,
    issued: u64,
}

impl<F> Default for ArmedFaults<F> {
    fn default() -> Self {
        Self { faults: Vec::new(), issued: 0 }
    }
}

impl<F> ArmedFaults<F> {
    pub fn add(&mut self, fault: F, release: impl Fn(FaultId) + Send + Sync + 'static) -> Injected {
        self.issued += 1;
        let (id, (counter, hits)) = (FaultId(self.issued), watch::channel(0));
        self.faults.push((id, fault, counter));
        Injected { release: Arc::new(move || release(id)), hits }
    }

    pub fn ids(&self) -> Vec<FaultId> {
        self.faults.iter().map(|(id, ..)| *id).collect()
    }

    pub fn remove(&mut self, id: FaultId) {
        self.faults.retain(|(armed, ..)| *armed != id);
    }

    /// Counts a hit for the oldest fault that `applies`, given its hits so far.
    pub fn hit(&mut self, applies: impl Fn(&F, usize) -> bool) -> Option<(FaultId, &F)> {
        let (id, fault, counter) = self.faults.iter().find(|(_, fault, counter)| applies(fault, *counter.borrow()))?;
        counter.send_modify(|hits| *hits += 1);
        Some((*id, fault))
    }
}

/// A fault that has been armed.
#[derive(Clone)]
pub struct Injected {
    release: Arc<dyn Fn() + Send + Sync>,
    hits: watch::Receiver<usize>,
}

impl Injected {
    /// How many calls it has hit.
    pub fn hits(&self) -> usize {
        *self.hits.borrow()
    }

    /// Waits until it has hit a call, or has been released.
    pub async fn reached(&self) {
        self.reached_times(1).await;
    }

    /// Waits until it has hit this many calls, or has been released.
    pub async fn reached_times(&self, times: usize) {
        // An error means that the fault was released, which also ends the wait.
        let _ = self.hits.clone().wait_for(|hits| *hits >= times).await;
    }

    /// Clears the fault. Its held requests have landed, and its held operations go on, when this returns.
    pub fn release(&self) {
        (self.release)();
    }
}
