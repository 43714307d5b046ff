//! Deletes the disks that unanswered requests have made after their order was filled or withdrawn.

use std::{collections::BTreeMap, sync::Arc};

use diskmoor_cloud::Secrets;
use diskmoor_core::{
    audit::{LateDiskSearch, late_disk_search},
    cloud::Priority,
    ids::DiskId,
    step::{Kind, Notice, Remark},
    view::{Subject, Volume},
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use tokio::time::sleep;
use tracing::warn;

use crate::{
    cache::VolumeObject,
    chores::by_deadline,
    context::{ApiError, Context},
    observe::in_time,
    reread::refresh,
    write,
};

pub(crate) async fn run(context: Arc<Context>) {
    // By uid. The older a request is, the less likely it is to land, and the less often the cloud is searched.
    let mut next_search: BTreeMap<String, Timestamp> = BTreeMap::new();
    loop {
        let volumes = context.cache.read().unanswered_volumes();
        next_search.retain(|uid, due| *due > context.clock.now() && volumes.iter().any(|it| it.meta.uid == *uid));
        for volume in &volumes {
            let now = context.clock.now();
            let is_due = context.may_plan() && !next_search.contains_key(&volume.meta.uid);
            let Some(search) = late_disk_search(volume, now).filter(|_| is_due) else { continue };
            if let Err(error) = delete_late_disks(&context, volume, &search).await {
                warn!(pv = search.pv, %error, "the search for a disk that a late request has made failed");
            }
            let age = now.duration_since(volume.meta.created);
            next_search.insert(volume.meta.uid.clone(), now.saturating_add(age / 8).unwrap_or(now));
        }
        sleep(context.settings.audit_interval).await;
    }
}

async fn delete_late_disks(
    context: &Arc<Context>,
    volume: &Volume,
    search: &LateDiskSearch<'_>,
) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let kept = search.keeps_one.then(|| context.cloud.disk_id(search.handle)).transpose()?;
    let found = in_time(context, context.cloud.disks_made_for(search.pv, search.handle)).await?;
    for disk in found.into_iter().filter(|disk| Some(disk) != kept.as_ref()) {
        if !is_unwanted(context, volume, search, &disk).await? {
            continue;
        }
        by_deadline(context, context.cloud.delete_disk(&disk, Some(search.pv), Secrets::NONE, Priority::Upkeep))
            .await?;
        let message = format!("A request that got no answer has made disk {disk} late, and it was deleted again.");
        let (name, uid) = (volume.meta.name.clone(), volume.meta.uid.clone());
        let notice = Notice { warning: false, reason: "LateDiskDeleted", message };
        write::publish(context, Remark { kind: Kind::Volume, name, uid, notice });
    }
    Ok(())
}

/// Whether fresh reads show the order as it was, no claim that waits for a disk of that name, and nothing naming `disk`.
async fn is_unwanted(
    context: &Arc<Context>,
    volume: &Volume,
    search: &LateDiskSearch<'_>,
    disk: &DiskId,
) -> Result<bool, ApiError> {
    if let Some(placed) = &volume.order {
        refresh::<PersistentVolumeClaim>(context, &placed.order.claim_key()).await?;
    }
    refresh::<PersistentVolume>(context, search.pv).await?;
    refresh::<VolumeObject>(context, &volume.meta.name).await?;
    let cache = context.cache.read();
    let (order, of_disk) =
        (cache.plain_view(&Subject::Order(search.pv.into())), cache.plain_view(&Subject::Disk(disk.clone())));
    let is_this_one = |other: &Arc<Volume>| other.meta.uid == volume.meta.uid;
    let mut same = order.volumes.iter().filter(|other| is_this_one(other));
    Ok(same.any(|it| late_disk_search(it, context.clock.now()).as_ref() == Some(search))
        && order.demand.is_none()
        && !of_disk.names_disk()
        && of_disk.volumes.iter().all(is_this_one))
}
