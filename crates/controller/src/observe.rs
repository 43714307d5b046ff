//! Answers the planner's questions to the cloud, in a task of their own.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use diskmoor_core::{
    capabilities::Sight,
    cloud::{CloudError, Code, ErrorKind, Priority},
    ids::DiskId,
    sighting::{Depth, Machine, Probe, Query, Sighting},
    urgency::Urgency,
    view::Subject,
};
use futures::future::join_all;
use tracing::{Instrument, info_span};

use crate::{
    context::Context,
    listings::{self, Answer},
    reconcile,
};

/// How long a proof waits for a running update before it reports the VM as busy, which the planner explains.
const PATIENCE: Duration = Duration::from_secs(4);

/// Says whether a listing has answered at once. Otherwise the answer brings another pass.
pub(crate) fn start(context: &Arc<Context>, disk: &DiskId, mut query: Query) -> bool {
    let subject = Subject::Disk(disk.clone());
    let desk = || context.desks.entry(subject.clone()).or_default();
    let adopting = reconcile::urgency(context, &subject) == Urgency::Adoption;
    if adopting {
        query.priority = Priority::Upkeep;
    }
    let Some(overtaken) = desk().begin_observation(query.priority) else { return false };
    match if adopting { listings::consult(context, disk, &query) } else { Answer::Unproven } {
        Answer::Unproven => {}
        Answer::Later => {
            desk().end_observation(None);
            return false;
        }
        Answer::Proven(sighting) => {
            desk().end_observation(Some(*sighting));
            return true;
        }
    }
    let (context, disk) = (context.clone(), disk.clone());
    let task = async move {
        let read = async {
            let _turn = if adopting { context.adoption_reads.acquire().await.ok() } else { None };
            // Boxed, so that the thousands that may wait for a turn stay small.
            Box::pin(observe(&context, &disk, query)).await
        };
        let sighting = tokio::select! {
            biased;
            sighting = read => Some(sighting),
            () = overtaken.notified() => None,
        };
        context.desks.entry(subject.clone()).or_default().end_observation(sighting);
        // Behind every adoption, the sighting would be too old for its pass.
        reconcile::trigger_within(&context, subject, Urgency::Upkeep);
    };
    tokio::spawn(task.instrument(info_span!("observe")));
    false
}

async fn observe(context: &Context, disk: &DiskId, query: Query) -> Sighting {
    let machines = join_all(query.probes.values().map(|probe| in_time(context, machine(context, probe, &query))));
    let read_disk = in_time(context, context.cloud.disk(disk, query.priority));
    let (machines, disk) = match query.depth {
        Depth::Glance => tokio::join!(machines, read_disk),
        // The disk is read last, so that it reflects the update that was waited for.
        Depth::Proof => (machines.await, read_disk.await),
    };
    let machines: BTreeMap<_, _> = query.probes.keys().cloned().zip(machines).collect();
    Sighting { query, disk, machines }
}

async fn machine(context: &Context, probe: &Probe, query: &Query) -> Result<Machine, CloudError> {
    let id = match probe {
        Probe::Known(id) => Some(id.clone()),
        Probe::ByNodeId(node_id) => context.cloud.find_vm(node_id, query.priority).await?,
        Probe::Nowhere => None,
    };
    let vm = match (&id, query.depth) {
        (None, _) => None,
        _ if context.policy.can.sight != Sight::Full => None,
        (Some(id), Depth::Glance) => context.reads.recent(id, query.priority).await?,
        (Some(id), Depth::Proof) => context.reads.settled(id, query.priority, PATIENCE).await?,
    };
    Ok(Machine { id, vm })
}

/// Puts the cloud deadline on a read.
pub(crate) async fn in_time<T>(
    context: &Context,
    read: impl Future<Output = Result<T, CloudError>>,
) -> Result<T, CloudError> {
    let late = |_| {
        CloudError::new(ErrorKind::Retryable, Code::Unavailable, "the cloud did not answer in time; check its status")
    };
    tokio::time::timeout(context.settings.cloud_timeout + PATIENCE, read).await.map_err(late)?
}
