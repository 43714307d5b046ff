//! Asks the cloud for what a decision needs, and reads the answer.

use diskmoor_types::{Disk, NodeName, Priority, Vm, VmId};

use super::{disk_plan::DiskPlan, rules::DiskFacts};
use crate::{
    objects::AzAttachment,
    ops::{CloudQuery, Freshness, ObservedVm, Presence, VmLookup},
    planner::builder::{Flow, Stop},
    reason::Blocked,
};

/// What the cloud has shown of the disk and of one node's VM.
#[derive(Clone, Copy)]
pub(super) struct NodeObservation<'a> {
    /// The disk, or `None` if it does not exist.
    pub(super) disk: Option<&'a Disk>,
    /// The VM's address, or `None` if no VM could be found for the node.
    pub(super) vm_id: Option<&'a VmId>,
    /// The VM, or `None` if it does not exist.
    pub(super) vm: Option<&'a Vm>,
}

impl NodeObservation<'_> {
    /// The VMs that the disk names as its holders.
    pub(super) fn holders(&self) -> &[VmId] {
        self.disk.map_or(&[], |disk| &disk.attached_to)
    }

    /// Whether the disk names the node's VM.
    pub(super) fn is_held(&self) -> bool {
        self.vm_id.is_some_and(|id| self.holders().contains(id))
    }
}

/// Widens this plan's query. A new query repeats the last one, so that two decisions cannot keep displacing each
/// other's answers.
fn widen_query<'p>(
    disk: &DiskFacts<'_>,
    out: &'p mut DiskPlan<'_>,
    freshness: Freshness,
    priority: Priority,
) -> &'p mut CloudQuery {
    let query = out.query.get_or_insert_with(|| {
        let last = disk.pending.observation.as_ref().map(|observation| &observation.query);
        let (freshness, priority) = last.map_or((freshness, priority), |last| (last.freshness, last.priority));
        let leaving =
            disk.records.iter().filter(|record| record.detach_has_begun()).map(|record| record.meta.uid.clone());
        CloudQuery {
            freshness,
            priority,
            lookups: last.map(|last| last.lookups.clone()).unwrap_or_default(),
            leaving: leaving.collect(),
        }
    });
    query.freshness = query.freshness.max(freshness);
    query.priority = query.priority.min(priority);
    query
}

/// Reads the disk alone, in the background. It gives `None` if the disk does not exist.
pub(super) fn disk_alone<'a>(disk: &DiskFacts<'a>, out: &mut DiskPlan<'_>) -> Flow<Option<&'a Disk>> {
    widen_query(disk, out, Freshness::Recent, Priority::Background);
    match disk.pending.observation.as_ref().map(|observation| &observation.disk) {
        Some(Ok(found)) => Ok(found.as_ref()),
        Some(Err(error)) => Err(Blocked::unreadable(error).into()),
        None => {
            out.needs_cloud_read = true;
            Err(Stop::AfterCloudRead)
        }
    }
}

/// Reads the disk and the VM of `node`.
pub(super) fn on_node<'a>(
    disk: &DiskFacts<'a>,
    out: &mut DiskPlan<'_>,
    node: &NodeName,
    freshness: Freshness,
    priority: Priority,
) -> Flow<NodeObservation<'a>> {
    let lookup = disk.vm_lookup(node);
    widen_query(disk, out, freshness, priority).lookups.insert(node.clone(), lookup.clone());

    // Another leader may have attached the disk since an earlier read, and the node may have mounted it.
    let follows_detach = |query: &CloudQuery| {
        disk.records.iter().all(|it| !it.detach_has_begun() || it.node != *node || query.leaving.contains(&it.meta.uid))
    };
    let observation =
        disk.pending.observation.as_ref().filter(|it| it.query.freshness >= freshness && follows_detach(&it.query));
    let answer = observation.and_then(|observation| {
        let vm = observation.vms.get(node)?;
        let found_it = matches!((&lookup, vm), (VmLookup::Known(id), Ok(vm)) if vm.id.as_ref() == Some(id));
        (found_it || observation.query.lookups.get(node) == Some(&lookup)).then_some((&observation.disk, vm))
    });
    let may_write = disk.record_on(node).is_some_and(|record| disk.node_may_write(record));
    match answer {
        Some((Ok(Some(_)), Ok(ObservedVm { vm: Some(vm), .. }))) if vm.deletion_unconfirmed && may_write => {
            out.keep_suspecting(node);
            Err(Blocked::deletion_unconfirmed(&vm.id).into())
        }
        Some((Ok(found), Ok(ObservedVm { id, vm }))) => {
            Ok(NodeObservation { disk: found.as_ref(), vm_id: id.as_ref(), vm: vm.as_ref() })
        }
        Some((Err(error), _) | (_, Err(error))) => {
            out.keep_suspecting(node);
            Err(Blocked::unreadable(error).into())
        }
        None => {
            out.needs_cloud_read = true;
            Err(Stop::AfterCloudRead)
        }
    }
}

/// Whether the record's disk is on its VM. A recent read of the VM is accepted only as proof that it is.
pub(super) fn presence<'a>(
    disk: &DiskFacts<'a>,
    out: &mut DiskPlan<'_>,
    record: &AzAttachment,
    priority: Priority,
) -> Flow<(NodeObservation<'a>, Presence)> {
    let seen = on_node(disk, out, &record.node, Freshness::Recent, priority)?;
    match judge(disk, record, seen) {
        presence @ Presence::Proven(_) => Ok((seen, presence)),
        _ => settled_presence(disk, out, record, priority),
    }
}

/// Whether the record's disk is on its VM, by a new read of that VM.
pub(super) fn settled_presence<'a>(
    disk: &DiskFacts<'a>,
    out: &mut DiskPlan<'_>,
    record: &AzAttachment,
    priority: Priority,
) -> Flow<(NodeObservation<'a>, Presence)> {
    let seen = on_node(disk, out, &record.node, Freshness::Settled, priority)?;
    Ok((seen, judge(disk, record, seen)))
}

fn judge(disk: &DiskFacts<'_>, record: &AzAttachment, seen: NodeObservation<'_>) -> Presence {
    if seen.vm_id.is_none() {
        // The VM is unknown, so any holder that is not some other node's could be it.
        let was_attached = record.status.detail.is_some()
            || disk.volume_attachments_on(&record.node).any(|va| va.attached)
            || disk.may_succeed_removed_record(record);
        let held = was_attached && seen.holders().iter().any(|holder| disk.node_of(holder).is_none());
        return if held { Presence::Partial { held } } else { Presence::Absent };
    }
    let unique_id = record.status.vm.as_ref().and_then(|vm| vm.unique_id.as_deref());
    Presence::judge(&disk.id, seen.is_held(), seen.vm, unique_id)
}
