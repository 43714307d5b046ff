//! Objects whose disk cannot be told. They are explained, and never reach the cloud.

use diskmoor_api::keys;
use diskmoor_types::Code;

use super::{
    builder::{PlanBuilder, Scope},
    conditions, inline,
    now::Now,
    snapshots,
    volume_attachment_status::{Attacher, VolumeError, unknown_pv},
};
use crate::{
    config::Config,
    names,
    objects::Kind,
    plan::{Edit, Event, Plan, Write},
    reason::{Blocked, Reason},
    view::{ReadSet, Unresolved, UnresolvedView, VolumeObjects},
};

pub(super) fn plan(view: &UnresolvedView, config: &Config, now: Now) -> Plan {
    let (objects, attacher) = (&view.objects.volume, Attacher::new(config, now));
    let mut out = PlanBuilder::new(&view.round, now);
    inline::refuse(objects, &attacher, &mut out);
    match &view.objects.cause {
        Unresolved::InvalidHandle(cause) => {
            explain_to_records(objects, &mut out, cause, now);
            explain_to_volume_attachments(objects, &attacher, &mut out, cause);
            let message = format!("The volume cannot be attached: {cause}. Correct the PersistentVolume.");
            let claim = objects.claim().map_or("", |claim| &claim.name);
            for pod in &view.objects.pods {
                out.emit(Kind::Pod, &pod.meta, Event::failed_attach(claim, &message));
            }
            release_deleted(objects, config, &mut out);
        }
        Unresolved::UnknownPv(name) => {
            explain_unknown_pv(objects, &attacher, &mut out, &unknown_pv(name, &config.driver))
        }
    }
    snapshots::plan_all(&view.objects.snapshots, &view.snapshot_calls, Ok(()), config, now, &mut out);
    attacher.release_pvs(&mut out, objects);
    out.finish(|extent| ReadSet::of_unresolved(&view.objects, config, extent))
}

/// We attach nothing under a handle that is not one, so a deleted record goes at once, unless the driver before us had
/// begun to attach it.
fn explain_to_records(objects: &VolumeObjects, out: &mut PlanBuilder<'_>, cause: &str, now: Now) {
    let reason = Reason::InvalidVolumeHandle;
    let message =
        format!("The volume handle is not valid: {cause}. Delete this object and create it with the right one.");
    for record in &objects.records {
        if record.meta.deleting && !record.has_begun() {
            out.remove_finalizer(Kind::AzAttachment, &record.meta, keys::ATTACHMENT_FINALIZER);
            continue;
        }
        let mut status = record.status.clone();
        conditions::set(&mut status.conditions, keys::READY_CONDITION, false, reason.name(), "", now);
        let event = conditions::set_blocked(&mut status.conditions, Some(Blocked::new(reason, &message)), now);
        if status != record.status {
            out.write(Write::edit(&record.meta, Edit::RecordStatus(status.into())).with_event(event));
        }
    }
}

fn explain_to_volume_attachments(objects: &VolumeObjects, attacher: &Attacher, out: &mut PlanBuilder<'_>, cause: &str) {
    for attachment in attacher.to_serve(out, objects) {
        let message = match (attachment.meta.deleting, attachment.attached) {
            (true, false) => {
                attacher.release(out, attachment);
                continue;
            }
            (true, true) => format!(
                "diskmoor cannot detach this volume: {cause}. In the cloud, detach its disk from the VM of node {}, then \
                 remove the finalizer of VolumeAttachment {}.",
                attachment.node, attachment.meta.name
            ),
            (false, _) => {
                let own = objects.source_of(attachment).and_then(|source| source.validation_error.as_deref());
                format!("The volume cannot be attached: {}. Correct the PersistentVolume.", own.unwrap_or(cause))
            }
        };
        attacher.refuse(out, attachment, VolumeError::new(Code::InvalidArgument, message));
    }
}

/// Lets the deleted AzVolumes and PersistentVolumes go, since they have no disk.
fn release_deleted(objects: &VolumeObjects, config: &Config, out: &mut PlanBuilder<'_>) {
    for volume in objects.volumes.iter().filter(|volume| volume.meta.deleting) {
        out.remove_finalizer(Kind::AzVolume, &volume.meta, keys::VOLUME_FINALIZER);
    }
    for pv in objects.pvs.iter().filter(|pv| pv.meta.deleting && config.sidecars.provisioner) {
        out.remove_finalizer(Kind::Pv, &pv.meta, names::PROVISIONER_FINALIZER);
    }
}

/// A VolumeAttachment that another attacher took on may stand for a real attachment, so it is not released.
fn explain_unknown_pv(objects: &VolumeObjects, attacher: &Attacher, out: &mut PlanBuilder<'_>, message: &str) {
    for attachment in attacher.to_serve(out, objects) {
        let waits = !attachment.meta.deleting || attachment.meta.has_finalizer(&attacher.finalizer);
        if waits && out.require_fresh(Scope::Node(&attachment.node)).is_ok() {
            attacher.refuse(out, attachment, VolumeError::new(Code::NotFound, message));
        }
    }
}
