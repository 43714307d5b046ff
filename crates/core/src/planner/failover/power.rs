//! Asks the cloud whether a node's VM is off or gone, and stops the VM where that is the fence.

use std::time::Duration;

use diskmoor_api::VmRef;
use diskmoor_types::{Uid, VmId};

use super::context::{FailoverContext, FailoverPlan};
use crate::{objects::AzAttachment, ops::PowerQuery, plan::Request, planner::builder::Scope};

/// A disk's handle, and the VM that the disk was attached to.
pub(super) type DiskOnVm<'a> = (&'a VmRef, &'a str);

/// What to do when the next reading is due.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum PowerStep {
    Read,
    PowerOffAndRead,
}

/// The VM and the handle of each record that has named a VM.
pub(super) fn disks_on_vms<'a>(records: impl Iterator<Item = &'a AzAttachment>) -> Vec<DiskOnVm<'a>> {
    records.filter_map(|record| Some((record.status.vm.as_ref()?, record.handle.as_str()))).collect()
}

/// Asks about the VM of the first of `disks`, less often the longer this has gone on: a VM allows 12 reads a minute.
/// Only the first call in a plan counts, since two queries would keep displacing each other's answers.
pub(super) fn poll(
    failover: &FailoverContext<'_>,
    out: &mut FailoverPlan<'_>,
    disks: &[DiskOnVm<'_>],
    waited: Duration,
    step: PowerStep,
) {
    let Some((vm, _)) = disks.first().filter(|_| !std::mem::replace(&mut out.polls_power, true)) else { return };
    let listed = failover.objects.driver_node.iter().flat_map(|it| &it.fenced).map(|entry| Uid::from(&entry.uid));
    let gone = listed.filter(|uid| failover.disks.iter().all(|disk| disk.record.is_none_or(|it| it.meta.uid != *uid)));
    let query = PowerQuery {
        vm: VmId::exact(&vm.id),
        unique_id: vm.unique_id.clone(),
        after: failover.fenced().map(|(_, record, _)| record.meta.uid.clone()).chain(gone).collect(),
        handles: disks.iter().map(|(_, handle)| (*handle).into()).collect(),
    };
    let interval = (waited / 4).clamp(Duration::from_secs(3), Duration::from_secs(30));
    let powers_off = step == PowerStep::PowerOffAndRead;
    let last = failover.power.filter(|reading| reading.query == query && reading.after_power_off == powers_off);
    match last.and_then(|reading| interval.checked_sub(failover.now.since(reading.at))).filter(|left| !left.is_zero()) {
        Some(left) => out.requeue_after(left),
        None if powers_off => {
            if let Ok(fresh) = out.require_fresh(Scope::Node(failover.name)) {
                out.power_off(query, fresh);
            }
        }
        None => out.request(Request::ReadPower(query)),
    }
}
