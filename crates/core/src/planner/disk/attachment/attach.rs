//! Starts an attach, or adopts one that is already there, and stores its result.

use diskmoor_api::{Content, Role, State, VmRef};
use diskmoor_types::{Code, Disk, ErrorKind, ProvisioningState, VmId};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{draft::AttachmentDraft, publish, recovery, result};
use crate::{
    names,
    objects::{self, AzAttachment, Kind, VolumeState},
    ops::{AttachmentAction, AttachmentOp, AttachmentResult, Freshness, Presence, PublishParams},
    plan::Edit,
    planner::{
        builder::{Flow, Scope},
        disk::{
            disk_plan::DiskPlan,
            grants,
            observe::{self, NodeObservation},
            release,
            rules::DiskFacts,
        },
    },
    reason::{Blocked, Reason},
};

/// Takes a record that is wanted, and is new, Pending or AttachmentFailed, one step towards Attached.
pub(super) fn attach(
    disk: &DiskFacts<'_>,
    out: &mut DiskPlan<'_>,
    draft: &mut AttachmentDraft<'_>,
    role: Role,
) -> Flow {
    let (record, node) = (draft.record, &draft.record.node);
    if record.state() == Some(State::AttachmentFailed) {
        draft.await_retry(out, disk.now)?;
        return draft.enter(State::Pending);
    }
    check_objects(disk, out, record)?;
    if let Some(until) = disk.holds_attach_until(record) {
        out.requeue_at(until);
        return Err(Blocked::held_for_change(until).into());
    }
    let lacks_slot = disk.node_infos.get(node).is_some_and(|info| info.without_slot.contains(&record.meta.uid));
    if lacks_slot && disk.is_direct && !disk.is_writing(record) && !disk.is_staged(node) {
        return Err(Blocked::no_slot(node).into());
    }
    if let Some(vm) = disk.nodes.get(node).and_then(|node| node.vm.as_ref()) {
        check_sole_record(disk, out, record, role, vm)?;
    }
    if role == Role::Primary {
        grants::check_other_writers(disk, out, record)?;
    }
    out.await_slot(disk, record)?;
    if disk.attaches_by_publish() {
        return publish::start(disk, out, draft);
    }

    let priority = draft.priority();
    let mut seen = observe::on_node(disk, out, node, Freshness::Recent, priority)?;
    let mut adopted = false;
    if seen.is_held() || disk.former_vm(record).is_some() {
        let presence;
        (seen, presence) = observe::presence(disk, out, record, priority)?;
        match (disk.former_vm(record), presence) {
            (Some(_), Presence::Absent) => {
                draft.status.vm = None;
                return Ok(());
            }
            (Some(old), _) => return Err(Blocked::vm_replaced(node, &old).into()),
            (None, Presence::Unsettled) => return Err(Blocked::vm_busy().into()),
            (None, presence) => adopted = matches!(presence, Presence::Proven(_)),
        }
    }
    let Some(vm) = seen.vm.filter(|vm| vm.provisioning_state != ProvisioningState::Deleting) else {
        return Err(Blocked::no_vm(node, seen.vm_id).into());
    };
    check_sole_record(disk, out, record, role, &vm.id)?;
    // An attachment that another node on the VM uses is for that node's record to adopt.
    if seen.is_held() && !(record.has_begun() || disk.is_writing(record) || disk.is_staged(node)) {
        release::await_other_user(disk, out, record, &vm.id)?;
    }
    if let Some(Time(until)) = disk.late_detaches().remove(vm.id.as_str()) {
        out.requeue_at(until);
        return Err(Blocked::detach_may_land(node, until).into());
    }
    if seen.is_held() && disk.is_new_for_foreign_disk(record) {
        return Err(Blocked::attached_by_others(node).into());
    }
    if let Some(found) = seen.disk {
        take_share_and_grant(disk, out, record, role, found, seen)?;
    }
    // The record may have been attached before, and its grant then lets a stale leader go on with an old AzVolume.
    if record.state() == Some(State::Pending) && disk.content_for(record) == Some(Content::Blank) {
        out.require_fresh(Scope::Node(node))?;
    }
    let unused = !seen.is_held()
        || record.status.annotation.contains_key(names::UNUSED_NOTE)
        || release::is_half_detached_and_released(disk, out, record, seen)?;

    draft.enter(State::Attaching)?;
    draft.status.detail = None;
    draft.status.annotation.remove(names::LATE_DETACH_NOTE);
    draft.status.vm = Some(VmRef { id: vm.id.to_string(), unique_id: Some(vm.unique_id.clone()) });
    // A release by the plugin serves one attempt and gets no note, since someone may open the device before the next.
    if !seen.is_held() {
        draft.status.annotation.insert(names::UNUSED_NOTE.into(), "true".into());
    }
    // Without an operation, recovery finds the disk attached, or missing, and stores that result.
    draft.op = seen.disk.filter(|_| !adopted).map(|found| AttachmentOp {
        attempt: disk.now.0,
        disk: disk.id.clone(),
        node: node.clone(),
        vm: vm.id.clone(),
        unique_id: Some(vm.unique_id.clone()),
        priority,
        action: AttachmentAction::Attach { disk: found.clone(), context: record.context.clone(), unused },
        publish_params: PublishParams::default(),
        node_may_write: false,
    });
    Ok(())
}

/// Passes if the record, its Node and its AzVolume allow an attach. None of this needs a cloud call.
fn check_objects(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, record: &AzAttachment) -> Flow {
    if !record.is_protected() {
        let message = "It is being deleted, and lacks diskmoor's finalizer. Remove the other finalizers that keep it.";
        return Err(Blocked::new(Reason::Duplicate, message).into());
    }
    if !disk.nodes.contains_key(&record.node) {
        out.require_fresh(Scope::Node(&record.node))?;
        return Err(Blocked::no_node(&record.node).into());
    }
    let volume = disk.volume_for_grants()?;
    if volume.state() == VolumeState::Deleting {
        let message =
            "The disk is being deleted, as its released PersistentVolume or a CSI call asks. Use another volume.";
        return Err(Blocked::new(Reason::VolumeUnavailable, message).into());
    }
    if volume.meta.deleting && !disk.pins_volume(record) {
        let message = format!(
            "AzVolume {} is being deleted and takes no new attachments. Detach the disk everywhere to let that finish.",
            volume.meta.name
        );
        return Err(Blocked::new(Reason::VolumeUnavailable, message).into());
    }
    Ok(())
}

/// Passes if no other record has the disk on `vm`. With two, the detach of one would take the disk from both.
fn check_sole_record(
    disk: &DiskFacts<'_>,
    out: &mut DiskPlan<'_>,
    record: &AzAttachment,
    role: Role,
    vm: &VmId,
) -> Flow {
    let Some(other) = disk.other_record_on(vm, &record.node) else { return Ok(()) };
    // Of two records that both name the VM the older goes on, so that they do not wait for each other.
    let age = |it: &AzAttachment| (it.effective_role().is_none(), it.meta.created, it.meta.name.clone());
    if record.vm().as_ref() == Some(vm) && !other.detach_has_begun() && age(record) < age(other) {
        return Ok(());
    }
    if role == Role::Primary && disk.is_spare(other) {
        out.edit(&other.meta, Edit::Delete(Kind::AzAttachment));
    }
    Err(Blocked::same_vm(&record.node, &other.node, vm).into())
}

/// Passes once the disk has a share for this record and, for a Primary, the right to write is stored.
fn take_share_and_grant(
    disk: &DiskFacts<'_>,
    out: &mut DiskPlan<'_>,
    record: &AzAttachment,
    role: Role,
    found: &Disk,
    seen: NodeObservation<'_>,
) -> Flow {
    if !seen.is_held() {
        grants::check_holders(disk, out, record, seen)?;
        check_shares(disk, record, role, found)?;
    } else if role == Role::Replica && !record.has_begun() && disk.is_in_use(&record.node) {
        return Err(Blocked::still_mounted(&record.node).into());
    } else if role == Role::Primary && !disk.is_writing(record) {
        grants::check_holders(disk, out, record, seen)?;
    }
    out.take_slot(&record.node);
    if role == Role::Primary { grants::take_right_to_write(disk, out, record) } else { Ok(()) }
}

/// Passes if the disk has a free share. A replica leaves the shares that waiting Primaries need.
fn check_shares(disk: &DiskFacts<'_>, record: &AzAttachment, role: Role, found: &Disk) -> Flow {
    let name = |vm| disk.node_of(vm).map_or_else(|| format!("VM {vm}"), |node| format!("node {node}"));
    let mut takers: Vec<String> = found.attached_to.iter().map(name).collect();
    if role == Role::Replica {
        let primaries = disk.records.iter().filter(|other| disk.desired_state(other).wants_primary());
        let waiting = primaries.filter(|other| other.node != record.node).map(|other| format!("node {}", other.node));
        // One Primary at a time can use a single-node disk, so one share is enough for all that wait.
        let has_primary = disk.records.iter().any(|other| other.effective_role() == Some(Role::Primary));
        let room = if disk.is_multi_node() { usize::MAX } else { usize::from(!has_primary) };
        let reserved: Vec<String> = waiting.filter(|node| !takers.contains(node)).take(room).collect();
        takers.extend(reserved);
    }
    if takers.len() < found.max_shares as usize {
        return Ok(());
    }
    takers.sort();
    let leaving =
        found.attached_to.iter().filter_map(|vm| disk.node_of(vm)).find_map(|node| disk.blocked_by_cleanup(node));
    Err(leaving
        .unwrap_or_else(|| Blocked::no_share(found.max_shares, &takers, disk.config.capabilities.more_shares))
        .into())
}

pub(super) fn store_result(
    disk: &DiskFacts<'_>,
    out: &mut DiskPlan<'_>,
    draft: &mut AttachmentDraft<'_>,
    ended: &AttachmentResult,
) -> Flow {
    match ended {
        AttachmentResult::Attached(publish_context) => {
            result::confirm_attach(disk, out, draft, publish_context.clone())
        }
        AttachmentResult::DetachMayLand(error) => {
            draft.note_unanswered_detach(disk);
            result::fail_attach(disk, out, draft, error)
        }
        AttachmentResult::Failed(error) => {
            if error.is_unanswered() {
                publish::note_unanswered_publish(disk, draft);
            }
            let flow = result::fail_attach(disk, out, draft, error);
            let full = (error.kind, error.code) == (ErrorKind::Final, Code::ResourceExhausted);
            let info = disk.node_infos.get(&draft.record.node).filter(|_| full);
            if let Some((stored, info)) = draft.status.error.as_mut().zip(info) {
                stored.parameters.insert(objects::SLOTS_HELD.into(), info.holding.saturating_sub(1).to_string());
            }
            flow
        }
        AttachmentResult::Detached => recovery::recover_attach(disk, out, draft),
    }
}
