//! Checks an Attached record against the cloud. Each function says whether that has changed the record's attachment.

use diskmoor_api::{VmRef, keys};
use diskmoor_types::{AttachModel, Priority, ProvisioningState};

use super::draft::AttachmentDraft;
use crate::{
    objects::AzAttachment,
    ops::{Freshness, Presence},
    plan::Event,
    planner::{
        builder::{Flow, Stop},
        disk::{disk_plan::DiskPlan, observe, rules::DiskFacts},
    },
    reason::Blocked,
};

/// Checks the record if drift is suspected, or if it is new to us.
pub(super) fn verify(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, draft: &mut AttachmentDraft<'_>) -> Flow<bool> {
    let record = draft.record;
    let suspected = disk.suspects_drift_on(&record.node);
    let inherited = record.status.vm.is_none() || record.status.detail.is_none();
    if disk.attaches_by_publish() {
        // A list can leave a volume out, so only an unpublish ends an attachment under an earlier id.
        if let Some(old) = disk.former_vm(record) {
            return Err(Blocked::vm_replaced(&record.node, &old).into());
        }
        let is_lost = inherited || (suspected && is_listed_absent(disk, out, record)?);
        return if is_lost { draft.drift().map(|()| true) } else { Ok(false) };
    }
    if suspected || disk.former_vm(record).is_some() || disk.is_detached_by_other(record) {
        return compare_with_cloud(disk, out, draft, Freshness::Settled);
    }
    if inherited { compare_with_cloud(disk, out, draft, Freshness::Recent) } else { Ok(false) }
}

/// Whether the back end lists the disk's holders, and the record's node is not among them.
fn is_listed_absent(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, record: &AzAttachment) -> Flow<bool> {
    Ok(disk.config.capabilities.attach_model == AttachModel::PublishAndList
        && !observe::on_node(disk, out, &record.node, Freshness::Settled, Priority::Background)?.is_held())
}

/// Checks the record against a read of its VM. A `Recent` read counts only as proof that the disk is attached.
pub(super) fn compare_with_cloud(
    disk: &DiskFacts<'_>,
    out: &mut DiskPlan<'_>,
    draft: &mut AttachmentDraft<'_>,
    freshness: Freshness,
) -> Flow<bool> {
    let (record, node) = (draft.record, &draft.record.node);
    let former_vm = disk.former_vm(record);
    let inherited = record.status.vm.is_none() || record.status.detail.is_none();
    let awaited = draft.desired.wants_primary() && !disk.is_writing(record);
    let priority = if awaited { Priority::Primary } else { Priority::Background };
    let (seen, presence) = match freshness {
        Freshness::Settled => observe::settled_presence(disk, out, record, priority)?,
        Freshness::Recent => observe::presence(disk, out, record, priority)?,
    };
    let stored = record.status.vm.as_ref().and_then(|vm| vm.unique_id.as_deref());
    let same_vm = seen.vm.filter(|vm| !vm.replaces(stored) && vm.provisioning_state != ProvisioningState::Deleting);
    let data_disk = same_vm.and_then(|vm| vm.data_disk(&disk.id));
    let gone = match presence {
        Presence::Proven(_) => false,
        Presence::Absent => true,
        Presence::Unsettled => !seen.is_held() && data_disk.is_none(),
        Presence::Partial { held } => !held,
    };
    if gone || record.status.detail.is_none() {
        return draft.drift().map(|()| true);
    }
    // An attach that we confirmed ourselves stands while both sides show it, whatever else the VM is doing.
    let stands = matches!(presence, Presence::Proven(_)) || (!inherited && seen.is_held());
    let Some(data_disk) = data_disk.filter(|data_disk| stands && !data_disk.leaving && former_vm.is_none()) else {
        out.keep_suspecting(node);
        return Err(Stop::Blocked(match (former_vm, presence) {
            (Some(old), _) => Blocked::vm_replaced(node, &old),
            (None, Presence::Unsettled) => Blocked::vm_busy(),
            (None, _) => Blocked::unproven(node),
        }));
    };
    if disk.may_still_write(record) && !disk.is_served_on(node) {
        return Err(Blocked::still_mounted(node).into());
    }
    if let Some(vm) = seen.vm {
        draft.status.vm = Some(VmRef { id: vm.id.to_string(), unique_id: Some(vm.unique_id.clone()) });
    }
    let context = draft.status.detail.as_mut().map(|detail| &mut detail.publish_context);
    if let Some(lun) = data_disk.lun
        && context.and_then(|context| context.insert(keys::LUN.into(), lun.to_string())) != Some(lun.to_string())
    {
        let message = format!("The cloud shows the disk at another slot of node {node}: LUN {lun}.");
        draft.event = Some(Event::warning("Drift", message));
    }
    Ok((&draft.status.vm, &draft.status.detail) != (&record.status.vm, &record.status.detail))
}
