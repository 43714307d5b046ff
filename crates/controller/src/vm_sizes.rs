//! Writes the cloud's limits for each node's VM size to its AzDriverNode. The plugin has no identity with which to ask.

use std::{sync::Arc, time::Duration};

use diskmoor_types::SizeLimits;
use kube::api::{Patch, PatchParams};
use serde_json::json;
use tokio::time::{sleep, timeout};
use tracing::warn;

use crate::{api_server::ApiError, cache::DriverNodeObject, cluster::Cluster, executor::Executor};

const INTERVAL: Duration = Duration::from_secs(1);
const AFTER_FAILURE: Duration = Duration::from_secs(10);

pub(crate) async fn write_limits(cluster: Arc<Cluster>, executor: Arc<Executor>) {
    loop {
        let (nodes, mut pause) = (cluster.cache.read().sizes_without_limits(), INTERVAL);
        for (node, vm, size) in nodes.iter().filter(|_| cluster.states.may_plan()) {
            let Some(limits) = executor.cloud.size_limits(vm, size).await else { continue };
            match timeout(AFTER_FAILURE, write(&cluster, node, size, limits)).await.unwrap_or(Err(ApiError::Timeout)) {
                Err(error) if !error.has_code(404) => {
                    warn!(node, %error, "cannot write the limits of size {size:?} to the node's AzDriverNode");
                    pause = AFTER_FAILURE;
                }
                _ => {}
            }
        }
        sleep(pause).await;
    }
}

async fn write(cluster: &Cluster, node: &str, size: &str, limits: SizeLimits) -> Result<(), ApiError> {
    // A limit that this size lacks is sent as null, which removes that of an earlier size.
    let patch = json!({"spec": {"vmSizeLimits": {
        "vmSize": size,
        "maxDataDiskCount": limits.slots,
        "iops": limits.iops,
        "mibPerSecond": limits.mib_per_second,
    }}});
    cluster.api::<DriverNodeObject>().patch(node, &PatchParams::default(), &Patch::Merge(patch)).await?;
    Ok(())
}
