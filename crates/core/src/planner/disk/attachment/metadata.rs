//! A record's finalizer, labels, annotations and requested role.

use diskmoor_api::{Role, keys};

use super::draft::AttachmentDraft;
use crate::{
    names,
    objects::{AzAttachment, Kind, Publication, RecordOrigin},
    plan::{Edit, MetadataPatch},
    planner::{
        builder::{Flow, Stop},
        disk::{
            disk_plan::DiskPlan,
            rules::{DesiredState, DiskFacts},
        },
    },
};

/// Passes once the metadata and the requested role are in line with the desired state. This comes before anything else is
/// done for a record.
pub(super) fn sync(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, draft: &mut AttachmentDraft<'_>) -> Flow {
    let record = draft.record;
    // The status goes first: the marker in the metadata says that the move from the older layout is complete.
    let moved = record.older_layout.iter().flatten().filter(|(key, _)| !record.status.annotation.contains_key(*key));
    draft.status.annotation.extend(moved.map(|(key, value)| (key.clone(), value.clone())));
    if draft.status != record.status {
        out.edit(&record.meta, Edit::RecordStatus(draft.status.clone().into()));
        return Err(Stop::AfterWrite);
    }
    out.ensure(Kind::AzAttachment, &record.meta, patch(disk, record, &draft.desired))
}

fn patch(disk: &DiskFacts<'_>, record: &AzAttachment, desired: &DesiredState) -> MetadataPatch {
    let mut patch = MetadataPatch::default();
    if *desired != DesiredState::Idle && !record.meta.deleting {
        patch = MetadataPatch::adding_finalizer(&record.meta, keys::ATTACHMENT_FINALIZER);
    }
    let role = match desired {
        DesiredState::Demoted(_) => Role::Replica,
        // An operator's demotion stands as a request for as long as it waits.
        _ if record.effective_role() == Some(Role::Primary) => record.role,
        _ => desired.role().unwrap_or(record.role),
    };
    patch.role = Some(role).filter(|role| *role != record.role);
    // The patch may land after its VolumeAttachment or its pod has gone, and must not then pass for an operator's.
    if patch.role == Some(Role::Primary) && disk.is_served_on(&record.node) {
        patch
            .annotations
            .insert(names::PROMOTED_IN.into(), names::version(&record.meta.uid, record.meta.generation + 1));
    }
    if record.labelled != Some(role) {
        patch.labels = names::record_labels(&disk.config.driver, &disk.id, &record.volume_name, &record.node, role);
        if record.labelled.is_some() {
            let change = if role == Role::Primary { "promoted" } else { "demoted" };
            patch.labels.insert(keys::ROLE_CHANGE_LABEL.into(), change.into());
        }
    }
    if record.publication.is_some() && *desired == DesiredState::REPLICA {
        patch.dropped_annotations = Publication::ANNOTATIONS.into();
    }
    if record.older_layout.is_some() {
        patch.annotations.insert(keys::API_VERSION.into(), names::LAYOUT.into());
    }
    let has_been_replica = record.may_have_asked_to_be_replica()
        && record.status.detail.as_ref().is_some_and(|detail| {
            detail.previous_role.is_some() || (detail.role == Role::Replica && record.origin == RecordOrigin::External)
        });
    if patch.role == Some(Role::Replica) && disk.keeps_warm && !has_been_replica {
        // Nobody made the record a replica by hand, so it is ours to release.
        patch.annotations.insert(keys::ATTACH_REQUEST.into(), names::REPLICA_REQUESTER.into());
    } else if !record.attach_requested && desired.role().is_some() {
        patch.annotations.insert(keys::ATTACH_REQUEST.into(), names::CONTROLLER_REQUESTER.into());
    }
    patch
}
