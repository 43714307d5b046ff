//! The cloud's limit on each VM's updates, and a controller's call budget for it.

use std::time::Duration;

use diskmoor_cloud::budget::{Answer, BucketKey, Budget, Charge, Limit};
use diskmoor_types::{CloudError, Code, ErrorKind, Priority, VmId};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::error;
use crate::world::World;

/// Half of Azure's, so that a short run reaches it.
const CAPACITY: usize = 6;
const REFILL: usize = 4;
const PERIOD: Duration = Duration::from_secs(60);

/// The cloud's count for one VM.
#[derive(Default)]
pub(super) struct Spent {
    updates: usize,
    /// The number of the period in which that was last true.
    period: u64,
}

impl World {
    /// Counts an update of the VM, or refuses it until the next refill.
    pub(super) fn count_update(&mut self, name: &str) -> Result<(), CloudError> {
        let (now, is_limited) = (self.now(), self.cloud.limits_updates);
        let Some(spent) = self.cloud.vms.get_mut(name).map(|vm| &mut vm.spent).filter(|_| is_limited) else {
            return Ok(());
        };
        let period = now.as_secs() / PERIOD.as_secs();
        let refilled = REFILL * (period - std::mem::replace(&mut spent.period, period)) as usize;
        spent.updates = spent.updates.saturating_sub(refilled);
        if spent.updates == CAPACITY {
            let retry_after = PERIOD * (period as u32 + 1) - now;
            return Err(error(ErrorKind::Throttled { retry_after }, Code::ResourceExhausted, "too many updates"));
        }
        spent.updates += 1;
        Ok(())
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct UpdatesOf(VmId);

impl BucketKey for UpdatesOf {
    fn limit(&self) -> Limit {
        Limit::new(CAPACITY, REFILL, PERIOD).keeping_for_fences(1)
    }
}

/// One controller's budget. It knows nothing of what other controllers have spent.
#[derive(Default)]
pub(super) struct UpdateBudget(Mutex<Budget<UpdatesOf>>);

impl UpdateBudget {
    pub(super) fn delay(&self, vm: &VmId, priority: Priority) -> Duration {
        self.0.lock().delay(&[UpdatesOf(vm.clone())], priority, Instant::now().into_std())
    }

    /// Waits for a token, and spends it. A VM's queue sends one update at a time, so no other call waits for it.
    pub(super) async fn spend(&self, vm: &VmId, priority: Priority) {
        let delay = self.delay(vm, priority);
        if !delay.is_zero() {
            sleep(delay).await;
        }
        let (mut budget, now) = (self.0.lock(), Instant::now().into_std());
        budget.request(vec![UpdatesOf(vm.clone())], priority, Some(now));
        for (_, answer) in budget.serve(now).answers {
            if let Answer::Go(permit) = answer {
                budget.settle(permit, |_| Charge::Assumed, now);
            }
        }
    }

    pub(super) fn pause(&self, vm: &VmId, time: Duration) {
        let now = Instant::now().into_std();
        self.0.lock().pause(&UpdatesOf(vm.clone()), now + time, now);
    }
}
