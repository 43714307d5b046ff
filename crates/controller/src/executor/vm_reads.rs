//! Shares reads of a VM among the disks that want one at the same time. A VM allows few reads a minute.

use std::{sync::Arc, time::Duration};

use dashmap::DashMap;
use diskmoor_cloud::Cloud;
use diskmoor_types::{CloudError, Priority, ProvisioningState, Vm, VmId};
use parking_lot::Mutex;
use tokio::time::Instant;

/// How old a read may be and still count as recent.
const RECENT: Duration = Duration::from_secs(10);

pub(super) struct VmReads {
    cloud: Arc<dyn Cloud>,
    vms: DashMap<VmId, Arc<SharedRead>>,
}

#[derive(Default)]
struct SharedRead {
    last: Mutex<Option<Reading>>,
    /// The locks that are held during a read. Each priority has its own, since a lower one can wait long for the call
    /// budget.
    fence: tokio::sync::Mutex<()>,
    primary: tokio::sync::Mutex<()>,
    background: tokio::sync::Mutex<()>,
}

#[derive(Clone)]
struct Reading {
    began: Instant,
    priority: Priority,
    result: Result<Option<Vm>, CloudError>,
}

impl Reading {
    fn found_lately(&self) -> bool {
        matches!(self.result, Ok(Some(_))) && self.began.elapsed() < RECENT
    }
}

/// The pause before reading a busy VM for the `nth` time. The longest keeps within the VM's refill of reads.
pub(super) fn poll_interval(nth: u32) -> Duration {
    (Duration::from_millis(500) * (1 << nth.min(4))).min(Duration::from_secs(6))
}

impl VmReads {
    pub(super) fn new(cloud: Arc<dyn Cloud>) -> Self {
        Self { cloud, vms: DashMap::new() }
    }

    /// A read that begins after this call.
    pub(super) async fn fresh(&self, vm: &VmId, priority: Priority) -> Result<Option<Vm>, CloudError> {
        let asked = Instant::now();
        self.read(vm, priority, |reading| reading.began >= asked).await.result
    }

    /// A recent read that found the VM, or else a fresh one.
    pub(super) async fn recent(&self, vm: &VmId, priority: Priority) -> Result<Option<Vm>, CloudError> {
        let asked = Instant::now();
        self.read(vm, priority, |reading| reading.began >= asked || reading.found_lately()).await.result
    }

    /// Whether [`Self::recent`] would now answer without a call.
    pub(super) fn has_recent(&self, vm: &VmId) -> bool {
        self.vms.get(vm).is_some_and(|shared| shared.last.lock().as_ref().is_some_and(Reading::found_lately))
    }

    /// A fresh read, repeated for up to `limit` while the VM is being updated.
    pub(super) async fn settled(
        &self,
        vm: &VmId,
        priority: Priority,
        limit: Duration,
    ) -> Result<Option<Vm>, CloudError> {
        let asked = Instant::now();
        let mut reading = self.read(vm, priority, |reading| reading.began >= asked).await;
        for nth in 0.. {
            let next = reading.began + poll_interval(nth);
            if !matches!(&reading.result, Ok(Some(vm)) if vm.provisioning_state == ProvisioningState::Updating)
                || next > asked + limit
            {
                break;
            }
            tokio::time::sleep_until(next).await;
            let previous = reading.began;
            reading = self.read(vm, priority, |reading| reading.began > previous).await;
        }
        reading.result
    }

    /// Drops the VM's last read, since the VM is about to be changed.
    pub(super) fn forget(&self, vm: &VmId) {
        self.vms.remove(vm);
    }

    pub(super) fn forget_old(&self) {
        let recent =
            |shared: &SharedRead| shared.last.lock().as_ref().is_some_and(|reading| reading.began.elapsed() < RECENT);
        self.vms.retain(|_, shared| Arc::strong_count(shared) > 1 || recent(shared));
    }

    async fn read(&self, vm: &VmId, priority: Priority, will_do: impl Fn(&Reading) -> bool) -> Reading {
        let shared = self.vms.entry(vm.clone()).or_default().clone();
        shared.read(priority, will_do, || self.cloud.vm(vm, priority)).await
    }
}

impl SharedRead {
    async fn read<F: Future<Output = Result<Option<Vm>, CloudError>>>(
        &self,
        priority: Priority,
        will_do: impl Fn(&Reading) -> bool,
        ask: impl FnOnce() -> F,
    ) -> Reading {
        // The call budget may have room for this read though it refused a less urgent one.
        let applies = |reading: &Reading| reading.result.is_ok() || reading.priority <= priority;
        let reusable = || self.last.lock().clone().filter(|reading| applies(reading) && will_do(reading));
        if let Some(reading) = reusable() {
            return reading;
        }
        let _guard = match priority {
            Priority::Fence => self.fence.lock().await,
            Priority::Primary => self.primary.lock().await,
            Priority::Background => self.background.lock().await,
        };
        if let Some(reading) = reusable() {
            return reading;
        }
        let reading = Reading { began: Instant::now(), priority, result: ask().await };
        let mut last = self.last.lock();
        if last.as_ref().is_none_or(|last| last.began < reading.began) {
            *last = Some(reading.clone());
        }
        reading
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use diskmoor_types::{Code, ErrorKind};
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_fence_does_not_wait_behind_a_less_urgent_read() {
        let shared = SharedRead::default();
        let mut waiting = Box::pin(shared.read(Priority::Primary, |_| true, async || pending().await));
        assert!((&mut waiting).now_or_never().is_none());
        assert!(shared.read(Priority::Fence, |_| true, async || Ok(None)).now_or_never().is_some());
    }

    #[tokio::test]
    async fn a_refusal_is_shared_only_with_reads_that_are_no_more_urgent() {
        let shared = SharedRead::default();
        let throttled = ErrorKind::Throttled { retry_after: RECENT };
        let refusal = CloudError::new(throttled, Code::ResourceExhausted, "no reads are left");
        shared.read(Priority::Primary, |_| true, async || Err(refusal)).await;
        assert!(shared.read(Priority::Background, |_| true, async || Ok(None)).await.result.is_err());
        assert!(shared.read(Priority::Fence, |_| true, async || Ok(None)).await.result.is_ok());
    }
}
