//! Answers the AzDriverNode's `spec.releaseRequests`, each in a task of its own, so that a hung disk holds up no other.

use std::{collections::HashMap, sync::Arc, time::Duration};

use diskmoor_api::{AzDriverNode, ReleaseOutcome, ReleaseReply, ReleaseRequest};
use diskmoor_types::DiskId;
use tokio::{
    sync::oneshot,
    time::{Instant, sleep},
};
use tracing::{Instrument, info, info_span};

use crate::{error::Error, volumes::Volumes};

const RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// How long a release is tried again. By then the controller has detached the disk, or no longer wants it.
const RETRY_PERIOD: Duration = Duration::from_secs(60);

/// A request that has been taken up.
struct Task {
    request: ReleaseRequest,
    /// Dropping this withdraws the request. The task is not aborted, since it may be running umount.
    _wanted: oneshot::Receiver<()>,
}

/// Runs for ever.
pub async fn follow(volumes: &Arc<Volumes>) {
    let mut tasks = HashMap::new();
    let mut objects = volumes.report.objects();
    while objects.changed().await.is_ok() {
        let object = objects.borrow_and_update().clone();
        take_up(volumes, object.as_ref(), &mut tasks);
    }
}

fn take_up(volumes: &Arc<Volumes>, object: Option<&AzDriverNode>, tasks: &mut HashMap<DiskId, Task>) {
    let listed = object.iter().flat_map(|object| &object.spec.release_requests);
    let requests: HashMap<_, _> = listed.map(|it| (volumes.platform.disk_id(&it.volume_id), it)).collect();
    for (disk, _) in tasks.extract_if(|disk, task| requests.get(disk) != Some(&&task.request)) {
        if !requests.contains_key(&disk) {
            volumes.disks.set_reply(&disk, None);
        }
    }
    for (disk, request) in requests {
        if tasks.contains_key(&disk) {
            continue;
        }
        let (wanted, _wanted) = oneshot::channel();
        tasks.insert(disk.clone(), Task { request: request.clone(), _wanted });
        // The last answer stands until the next replaces it, also across a restart. The controller holds the disk by it.
        let reports = object.iter().flat_map(|object| &object.status).flat_map(|status| &status.disks);
        let reply = reports.filter(|it| it.volume_id == disk.as_str()).find_map(|it| it.reply.as_ref());
        volumes.disks.set_reply(&disk, reply.cloned());
        if reply.is_none_or(|reply| (&reply.request_time, reply.outcome) != (&request.time, ReleaseOutcome::Released)) {
            let span = info_span!("volume", call = "release", disk = disk.name());
            tokio::spawn(answer(volumes.clone(), disk, request.clone(), wanted).instrument(span));
        }
    }
}

async fn answer(volumes: Arc<Volumes>, disk: DiskId, request: ReleaseRequest, wanted: oneshot::Sender<()>) {
    let deadline = Instant::now() + RETRY_PERIOD;
    let mut last = None;
    loop {
        let Ok(lock_guard) = volumes.locks.wait(&disk).await else { return };
        if wanted.is_closed() {
            return;
        }
        let (outcome, message) = match volumes.release(&disk, &request).await {
            Ok(()) => (ReleaseOutcome::Released, String::new()),
            Err(error) => (outcome_of(&error), error.to_string()),
        };
        let reply = Some(ReleaseReply { request_time: request.time.clone(), outcome, message: message.clone() });
        if reply != last && !wanted.is_closed() {
            info!("asked to release epoch {}: {outcome:?} {message}", request.epoch);
            volumes.disks.set_reply(&disk, reply.clone());
            last = reply;
        }
        drop(lock_guard);
        if outcome == ReleaseOutcome::Released || Instant::now() >= deadline {
            return;
        }
        sleep(RETRY_INTERVAL).await;
    }
}

fn outcome_of(error: &Error) -> ReleaseOutcome {
    match error {
        Error::Published(_) | Error::LaterEpoch(_) => ReleaseOutcome::Published,
        Error::MountedElsewhere { .. } | Error::Held(_) | Error::InUse { .. } | Error::Open { .. } => {
            ReleaseOutcome::Held
        }
        _ => ReleaseOutcome::Unconfirmed,
    }
}
