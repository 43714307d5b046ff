//! Reads a VM's power state for a failover, and powers a VM off.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use diskmoor_core::{
    ops::{PowerQuery, PowerReading},
    state::Input,
    view::Key,
};
use diskmoor_types::{CloudError, Code, ErrorKind, Power, Priority};
use futures::{StreamExt, stream};
use tokio::time::{sleep, timeout};
use tracing::{info_span, warn};

use super::Executor;

/// How long a read may take. One that hangs must not keep the next waiting.
const READ_TIMEOUT: Duration = Duration::from_secs(20);
/// How many of a vanished VM's disks are read at once.
const DISK_READS: usize = 8;

impl Executor {
    pub(crate) fn read_power(self: &Arc<Self>, key: Key, query: PowerQuery) {
        self.spawn(key, info_span!("power", vm = %query.vm, stop = false), |this| async move {
            let result = within(READ_TIMEOUT, this.cloud.power(&query.vm, Priority::Fence)).await;
            Input::PowerRead(this.reading(query, result).await.into())
        });
    }

    /// Powers the VM off, and reads its state in the same task, so that the reading is from after the call.
    pub(crate) fn power_off(self: &Arc<Self>, key: Key, query: PowerQuery) {
        self.spawn(key, info_span!("power", vm = %query.vm, stop = true), |this| async move {
            let stop_and_read = async {
                this.cloud.power_off(&query.vm, query.unique_id.as_deref(), Priority::Fence).await?;
                this.cloud.power(&query.vm, Priority::Fence).await
            };
            let result = within(this.deadline.0, stop_and_read).await;
            Input::PowerRead(PowerReading { after_power_off: true, ..this.reading(query, result).await }.into())
        });
    }

    /// The reading for `result`. If the VM is gone or replaced, its disks are read too.
    async fn reading(&self, query: PowerQuery, result: Result<Option<Power>, CloudError>) -> PowerReading {
        if let Err(error) = &result {
            warn!(%error, "the VM's power state is not known");
        }
        let mut reading =
            PowerReading { query, after_power_off: false, at: self.clock.now(), result, released: BTreeSet::new() };
        if reading.result == Ok(None) || reading.shows_successor() {
            reading.released = self.released_disks(&reading.query).await;
            reading.at = self.clock.now();
        }
        reading
    }

    /// The handles of the query's disks that no longer name its VM. A disk that cannot be read may still name it.
    async fn released_disks(&self, query: &PowerQuery) -> BTreeSet<String> {
        let reads = query.handles.iter().cloned().map(|handle| async move {
            let disk = async { self.cloud.disk(&self.cloud.disk_id(&handle)?, Priority::Fence).await }.await;
            let disk = disk.inspect_err(|error| warn!(handle, %error, "the disk's holders are not known")).ok()?;
            disk.is_none_or(|disk| !disk.attached_to.contains(&query.vm)).then_some(handle)
        });
        let answers = stream::iter(Vec::from_iter(reads)).buffer_unordered(DISK_READS).take_until(sleep(READ_TIMEOUT));
        answers.filter_map(std::future::ready).collect().await
    }
}

async fn within<T>(limit: Duration, call: impl Future<Output = Result<T, CloudError>>) -> Result<T, CloudError> {
    let late =
        |_| Err(CloudError::new(ErrorKind::Uncertain, Code::DeadlineExceeded, "the cloud did not answer in time"));
    timeout(limit, call).await.unwrap_or_else(late)
}
