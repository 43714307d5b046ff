//! The role of an Attached record: promoting it, demoting it, and giving its Primary a new epoch.

use diskmoor_api::{Role, Writer};
use diskmoor_types::{NodeName, Priority};

use super::{draft::AttachmentDraft, verify};
use crate::{
    objects::AzAttachment,
    ops::Freshness,
    planner::{
        builder::{Flow, Scope, Stop},
        disk::{
            contention,
            disk_plan::DiskPlan,
            epochs, grants, observe,
            rules::{DesiredState, DiskFacts},
        },
    },
    reason::Blocked,
};

/// Decides for an Attached record that is to stay attached.
pub(super) fn keep_attached(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, draft: &mut AttachmentDraft<'_>) -> Flow {
    let record = draft.record;
    let is_demoted = matches!(draft.desired, DesiredState::Demoted(_));
    let stays_primary = record.effective_role() == Some(Role::Primary) && !is_demoted;
    let contender = if stays_primary { contention::contender(disk, out, record)? } else { None };
    draft.status.contended_by = contender.map(ToString::to_string);
    let contended = contender.map(|node| contention::blocked_by(disk, node));
    // The record stops being usable at once, without a read of the cloud.
    if let Some(blocked) = contended.clone().filter(|_| record.status.contended_by.is_none()) {
        return Err(blocked.into());
    }
    // Whether the disk is still on a known VM has no bearing on its demotion, for which another node may wait.
    let known = record.status.vm.is_some() && disk.former_vm(record).is_none();
    if !(known && is_demoted) && verify::verify(disk, out, draft)? {
        return contended.filter(|_| draft.status.detail.is_some()).map_or(Ok(()), |blocked| Err(blocked.into()));
    }
    match (record.effective_role(), draft.desired.clone()) {
        (Some(Role::Primary), DesiredState::Demoted(evidence)) => {
            let fresh = out.require_fresh(Scope::Node(&record.node))?;
            draft.demote(evidence, fresh);
            Ok(())
        }
        // A Primary that the upstream driver made, or whose AzVolume was removed, has no grant yet.
        (Some(Role::Primary), _) if disk.grant_of(record).is_none() => grants::take_right_to_write(disk, out, record),
        (Some(Role::Primary), _) => {
            contended.map_or_else(|| renew_epoch(disk, out, draft), |blocked| Err(blocked.into()))
        }
        (Some(Role::Replica), desired) if desired.wants_primary() => promote(disk, out, draft),
        _ => Ok(()),
    }
}

fn promote(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, draft: &mut AttachmentDraft<'_>) -> Flow {
    let record = draft.record;
    if disk.is_detached_by_other(record) {
        return Err(Blocked::vm_busy().into());
    }
    grants::check_other_writers(disk, out, record)?;
    // Records tell who writes, so the cloud is asked only about a node that requires or uses the disk without one.
    let lacks_record =
        |node: &NodeName| disk.is_required_on(node) && !disk.record_on(node).is_some_and(AzAttachment::has_begun);
    // An AzVolume with no epoch may be the replacement of one that was removed by force, along with its Primary's record.
    let unrecorded = disk.status().is_none_or(|status| status.epoch.is_none())
        || disk.node_names(disk.pending).iter().any(lacks_record)
        || !contention::unconfirmed_users(disk, record).is_empty();
    if unrecorded && !disk.attaches_by_publish() && !disk.is_multi_node() && !disk.holds_right_to_write(record) {
        let seen = observe::on_node(disk, out, &record.node, Freshness::Recent, Priority::Primary)?;
        grants::check_holders(disk, out, record, seen)?;
    }
    grants::take_right_to_write(disk, out, record)?;
    draft.promote(disk.grant_of(record));
    draft.status.contended_by = contention::later_mount(disk, record, draft.status.epoch);
    Ok(())
}

/// Gives a Primary a new epoch if its plugin has released the present one and is asked to stage the disk again.
fn renew_epoch(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, draft: &mut AttachmentDraft<'_>) -> Flow {
    catch_up_with_mount(disk, out, draft)?;
    let record = draft.record;
    let asked = disk.disk_report(&record.node).is_some_and(|report| report.needs_epoch);
    if !asked || !draft.desired.wants_primary() || !disk.has_released_record(record) {
        return Ok(());
    }
    let Some(grant) = disk.grant_of(record) else { return Ok(()) };
    if grant.epoch.is_some_and(|epoch| !disk.has_released(&record.node, epoch)) {
        draft.status.epoch = grant.epoch;
        return Ok(());
    }
    disk.volume_for_grants()?;
    contention::ask_all_replicas(disk, out, record)?;
    match observe::on_node(disk, out, &record.node, Freshness::Recent, Priority::Primary) {
        Ok(seen) if !seen.is_held() => {
            let changed = verify::compare_with_cloud(disk, out, draft, Freshness::Settled)?;
            return if changed { Ok(()) } else { Err(Blocked::unproven(&record.node).into()) };
        }
        Ok(seen) => grants::check_holders(disk, out, record, seen)?,
        // A cloud that cannot be read does not keep a pod from restarting where it is, unless another node may have the disk.
        Err(Stop::Blocked(_)) if contention::unconfirmed_users(disk, record).is_empty() => {}
        Err(stop) => return Err(stop),
    }
    let epoch = Some(epochs::next(disk, &out.grants));
    out.grants.push(Writer { epoch, ..grant.clone() });
    Err(Stop::AfterWrite)
}

/// Raises a Primary's epoch to that of its own mount, which can be the later one after a restore of etcd. The plugin would
/// otherwise take that mount for stale, and publish it to no further pod.
fn catch_up_with_mount(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, draft: &mut AttachmentDraft<'_>) -> Flow {
    let record = draft.record;
    let staged = disk.disk_report(&record.node).and_then(|report| report.staged_epoch);
    let is_later = |epoch: &i64| *epoch > record.epoch() && *epoch <= epochs::highest_believed(disk, &out.grants);
    let Some((epoch, grant)) = staged.filter(is_later).zip(disk.grant_of(record)) else { return Ok(()) };
    if grant.epoch >= Some(epoch) {
        draft.status.epoch = grant.epoch;
        return Ok(());
    }
    disk.volume_for_grants()?;
    out.grants.push(Writer { epoch: Some(epoch), ..grant.clone() });
    Err(Stop::AfterWrite)
}
