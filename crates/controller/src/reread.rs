//! Reads a disk's objects from the API server rather than from the cache, before anything is let go.

use std::{collections::BTreeSet, sync::Arc};

use diskmoor_api::keys;
use diskmoor_core::{
    batch::Job,
    call::Wish,
    cloud::{CloudError, Code, ErrorKind},
    names,
    step::Reread,
    view::{Fate, Fresh, Subject, View},
};
use futures::future::try_join_all;
use k8s_openapi::api::{
    coordination::v1::Lease,
    core::v1::{Node, PersistentVolume, PersistentVolumeClaim},
    storage::v1::{CSINode, VolumeAttachment},
};
use kube::api::ListParams;

use crate::{
    cache::{self, Cached, RecordObject, ReportObject, Via, VolumeObject},
    context::{ApiError, Context, call},
    pods, watch,
};

pub(crate) async fn reread(context: &Arc<Context>, view: &View, extent: Reread) -> Result<Fresh, ApiError> {
    if let Subject::Node(node) = &view.subject {
        return reread_node(context, view, node).await;
    }
    let driver = &context.settings.driver;
    // Only these grants were stored before the records are read, so only for these does absence prove anything.
    let writers = view.writers().map(|writer| writer.uid.clone()).collect();
    let nodes = view.node_names();

    let volumes = view.volumes.iter().map(|volume| volume.meta.name.clone()).collect();
    let records =
        view.records.iter().map(|record| &record.meta.name).chain(view.writers().map(|writer| &writer.attachment));
    let mut attachments = cache::attachment_names(driver, view);
    attachments.extend(view.attachments.iter().map(|attachment| attachment.meta.name.clone()));
    let mut pvs: BTreeSet<String> =
        view.attachments.iter().filter(|va| !va.meta.deleting).filter_map(|va| va.pv.clone()).collect();
    let deletes = view.calls.iter().any(|call| call.wish == Wish::Delete);
    pvs.extend(view.pvs.iter().filter(|pv| deletes || pv.fate == Fate::Delete).map(|pv| pv.meta.name.clone()));
    if let Subject::Order(pv) = &view.subject {
        // The claim goes first. It stops waiting once it is bound, and by then its PersistentVolume exists.
        let orders = view.volumes.iter().filter_map(|volume| volume.order.as_ref());
        let waiting = view.demand.iter().map(|demand| demand.claim.meta.name.clone());
        let claims = orders.map(|placed| placed.order.claim_key()).chain(waiting).collect();
        refresh_all::<PersistentVolumeClaim>(context, claims).await?;
        pvs.insert(pv.to_string());
    }
    let unregistered = view.attachments.iter().filter(|va| va.node_id.is_none()).map(|va| va.node.clone()).collect();
    // Whether a node has a plugin decides whether it is asked before a dangling disk is detached.
    let reports = if extent == Reread::Listed && context.policy.can.roles { nodes.clone() } else { BTreeSet::new() };
    let (awaited_on, ..) = tokio::try_join!(
        pods::awaited_on(context, view),
        refresh_all::<VolumeObject>(context, volumes),
        refresh_all::<RecordObject>(context, records.cloned().collect()),
        refresh_all::<VolumeAttachment>(context, attachments),
        refresh_all::<PersistentVolume>(context, pvs.clone()),
        refresh_all::<Node>(context, nodes.clone()),
        refresh_all::<CSINode>(context, unregistered),
        refresh_all::<ReportObject>(context, reports),
    )?;

    if let (Reread::Listed, Subject::Disk(disk)) = (extent, &view.subject) {
        let selector = format!("{}={}", keys::DISK_LABEL, names::disk_digest(driver, disk));
        for record in call(context.api::<RecordObject>().list(&ListParams::default().labels(&selector))).await? {
            absorb_reply(context, record)?;
        }
    }
    Ok(Fresh { nodes, writers, pvs, listed: extent == Reread::Listed, awaited_on, ..Fresh::default() })
}

async fn reread_node(context: &Arc<Context>, view: &View, node: &str) -> Result<Fresh, ApiError> {
    let records = view.vigil.iter().flat_map(|vigil| &vigil.disks).filter_map(|disk| disk.record_on(node));
    let fenced = records.filter(|record| record.status.fence.is_some()).map(|record| record.meta.name.clone());
    let (fresh, ..) = tokio::try_join!(
        pods::reread_node(context, view, node),
        refresh::<Node>(context, node),
        refresh::<Lease>(context, node),
        refresh_all::<RecordObject>(context, fenced.collect()),
    )?;
    Ok(Fresh { nodes: [node.into()].into(), ..fresh })
}

/// Why a detach is not sent.
pub(crate) enum Refusal {
    Changed,
    Unread(ApiError),
}

impl From<Refusal> for CloudError {
    fn from(refusal: Refusal) -> Self {
        let message = match refusal {
            Refusal::Changed => "the record changed while its detach waited; no action is needed".into(),
            Refusal::Unread(error) => {
                format!("the record could not be read before its detach: {error}; check the API server")
            }
        };
        Self::new(ErrorKind::Retryable, Code::Aborted, message)
    }
}

/// Passes if the record with this uid, as it is now, lets its job detach the disk.
pub(crate) async fn confirm_detach(context: &Arc<Context>, uid: &str, job: &Job) -> Result<(), Refusal> {
    let cached = || {
        let view = context.cache.read().plain_view(&Subject::Disk(job.disk.clone()));
        view.records.into_iter().find(|record| record.meta.uid == uid && job.may_detach(record)).ok_or(Refusal::Changed)
    };
    refresh::<RecordObject>(context, &cached()?.meta.name).await.map_err(Refusal::Unread)?;
    cached().map(drop)
}

async fn refresh_all<K: Cached>(context: &Arc<Context>, names: BTreeSet<String>) -> Result<(), ApiError> {
    try_join_all(names.iter().map(|name| refresh::<K>(context, name))).await.map(drop)
}

/// Brings the cache up to date on one object.
pub(crate) async fn refresh<K: Cached>(context: &Arc<Context>, key: &str) -> Result<(), ApiError> {
    let Some((api, name)) = context.locate::<K>(key) else { return Ok(()) };
    let known = K::store(&mut context.cache.write()).stamp(key);
    match (call(api.get_opt(name)).await?, known) {
        (Some(object), Some(known)) if cache::stamp(&object).version < known.version => {
            context.resync.note_restore();
            return Err(ApiError::Restored);
        }
        (Some(object), _) => absorb_reply(context, object)?,
        (None, Some(stamp)) => watch::merge::<K>(context, Via::Absence, stamp, None),
        (None, None) => {}
    }
    Ok(())
}

/// An object that does not parse is an error here, not an absence.
pub(crate) fn absorb_reply<K: Cached>(context: &Arc<Context>, object: K) -> Result<(), ApiError> {
    if let Some(cause) = object.flaw() {
        let name = format!("{} {}", K::kind(&()), object.meta().name.as_deref().unwrap_or_default());
        return Err(ApiError::Unreadable { name, cause: cause.into() });
    }
    watch::absorb(context, Via::Reply, object);
    Ok(())
}
