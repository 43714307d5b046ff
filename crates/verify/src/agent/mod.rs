//! The part of `diskmoor verify` that runs on a node, in a privileged pod: it answers the requests in the run's ConfigMap.

mod blocks;
mod device;
pub(crate) mod steps;
mod writer;

use std::{io, sync::Arc, time::Duration};

use anyhow::{bail, ensure};
use diskmoor_types::reservation::{self, Target};
use k8s_openapi::api::{core::v1::ConfigMap, storage::v1::StorageClass};
use kube::{
    Api,
    api::{DeleteParams, Patch, PatchParams},
};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

pub use self::device::NodeHost;
use self::steps::Steps;
use crate::{
    mailbox::await_change,
    protocol::{ABANDONED_AFTER, Attachment, Numbered, RENEWED_KEY, Reply, Request, Side},
};

/// A whole number of sectors on any disk.
pub const BLOCK: usize = 4096;
const RETRY: Duration = Duration::from_millis(500);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// The machine that the agent runs on. An error is a clause with the cause.
#[async_trait::async_trait]
pub trait Host: Send + Sync {
    /// Whether the instance metadata now lists the disk.
    async fn lists(&self, attachment: &Attachment) -> Result<bool, String>;

    /// Waits for the disk's device, and opens it so that nothing can mount it.
    async fn open(&self, attachment: &Attachment) -> Result<Arc<dyn Disk>, String>;

    /// Whether the cloud's new disks read as zeros. A device that does not is then some other disk, and is not written to.
    fn new_disks_are_blank(&self) -> bool;
}

/// One node's path to a disk, past every cache. The calls block, and can hang.
pub trait Disk: Send + Sync {
    fn read(&self, first_block: usize, blocks: usize) -> io::Result<Vec<u8>>;

    fn write(&self, block: usize, data: &[u8; BLOCK]) -> io::Result<()>;

    fn reservations(&self) -> Result<Box<dyn Target>, reservation::Error>;
}

/// Answers until the ConfigMap `run` is gone, or the command has stopped renewing it. Dropping the future stops the writer.
pub async fn serve(mailbox: Api<ConfigMap>, run: String, side: Side, host: Arc<dyn Host>) -> anyhow::Result<()> {
    let mut steps = Steps::new(host, &run);
    let (mut renewal, mut renewed_at) = (None, Instant::now());
    let mut last: Option<Numbered<Reply>> = None;
    let mut read_failure = None;
    while renewed_at.elapsed() < ABANDONED_AFTER {
        let read = timeout(REQUEST_TIMEOUT, mailbox.get_opt(&run)).await.map_err(|late| late.to_string());
        let map = match read.and_then(|read| read.map_err(|error| error.to_string())) {
            Ok(Some(map)) => map,
            Ok(None) => return Ok(()),
            Err(cause) => {
                read_failure = Some(cause);
                sleep(RETRY).await;
                continue;
            }
        };
        let data = map.data.clone().unwrap_or_default();
        read_failure = None;
        if data.get(RENEWED_KEY) != renewal.as_ref() {
            (renewal, renewed_at) = (data.get(RENEWED_KEY).cloned(), Instant::now());
        }
        if let Some(text) = data.get(&side.request_key()) {
            let Ok(Numbered::<Request> { number, body }) = serde_json::from_str(text) else {
                bail!("cannot read the request; use the same release of diskmoor as the nodes run");
            };
            if last.as_ref().is_none_or(|last| last.number != number) {
                last = Some(Numbered { number, body: steps.carry_out(body).await });
                renewed_at = Instant::now();
            }
            // A reply that was not stored is sent again, and the request is not carried out again.
            let reply = serde_json::to_string(&last)?;
            if data.get(&side.reply_key()) != Some(&reply) {
                let patch = Patch::Merge(json!({"data": {side.reply_key(): reply}}));
                let _ = timeout(REQUEST_TIMEOUT, mailbox.patch(&run, &PatchParams::default(), &patch)).await;
            }
        }
        await_change(&mailbox, &map, RETRY * 4).await;
    }
    // An agent that cannot read the ConfigMap does not know that the command has ended.
    if let Some(cause) = read_failure {
        bail!("gave up on ConfigMap {run}: {cause}; run diskmoor verify again");
    }
    drop(steps);
    delete_class(Api::all(mailbox.into_client()), &run).await?;
    bail!("the command has stopped renewing ConfigMap {run}, so the run is being removed; run diskmoor verify again")
}

/// Deletes the StorageClass of a run whose command has been killed. Kubernetes then deletes what that owns, and with it the disk.
async fn delete_class(classes: Api<StorageClass>, run: &str) -> anyhow::Result<()> {
    let start = Instant::now();
    loop {
        let cause = match timeout(REQUEST_TIMEOUT, classes.delete(run, &DeleteParams::background())).await {
            Ok(Ok(_)) => return Ok(()),
            Ok(Err(kube::Error::Api(status))) if status.is_not_found() => return Ok(()),
            Ok(Err(error)) => error.to_string(),
            Err(late) => late.to_string(),
        };
        ensure!(start.elapsed() < ABANDONED_AFTER, "cannot delete StorageClass {run}: {cause}; delete it with kubectl");
        sleep(RETRY).await;
    }
}
