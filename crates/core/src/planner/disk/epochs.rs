//! Numbers the grants of Primary.
//!
//! A plugin never mounts an epoch that it has released, and never reuses a mount of another epoch. So a Primary that
//! has unstaged its disk needs a new epoch before it can stage it again, and gets one only if no other node has used
//! the disk since. That is also what stops a Primary that a restore of etcd has brought back.

use diskmoor_api::Writer;

use super::rules::DiskFacts;

/// How far past the stored epoch a node's report is believed. One node must not be able to use up all the numbers.
const LARGEST_LEAP: i64 = 1_000_000;

/// The highest epoch that our own objects or this plan's new `grants` have.
pub(super) fn latest(disk: &DiskFacts<'_>, grants: &[Writer]) -> i64 {
    let of_volumes = disk.volumes.iter().filter_map(|volume| volume.status.as_ref()?.epoch);
    let of_records = disk.records.iter().map(|record| record.epoch());
    let of_grants = grants.iter().filter_map(|grant| grant.epoch);
    of_volumes.chain(of_records).chain(of_grants).chain(of_preemptions(disk)).max().unwrap_or(0)
}

/// The latest epoch with which a fence has asked a replica to take the disk's reservation.
pub(super) fn of_preemptions(disk: &DiskFacts<'_>) -> Option<i64> {
    disk.records.iter().filter_map(|record| Some(record.status.fence.as_ref()?.preemption.as_ref()?.epoch)).max()
}

/// The highest epoch that a node's report is believed to have.
pub(super) fn highest_believed(disk: &DiskFacts<'_>, grants: &[Writer]) -> i64 {
    latest(disk, grants).saturating_add(LARGEST_LEAP)
}

/// An epoch that no node is known to have seen. Nodes and the disk's reservation remember epochs that a restored or deleted
/// AzVolume does not.
pub(in crate::planner) fn next(disk: &DiskFacts<'_>, grants: &[Writer]) -> i64 {
    let on_nodes = disk.reporting_nodes().flat_map(|node| {
        let (report, request) = (disk.disk_report(node), disk.release_request(node));
        let (staged, released) = (report.and_then(|it| it.staged_epoch), report.and_then(|it| it.released_epoch));
        [staged, released, request.map(|it| it.epoch), disk.reserved_epoch_seen_by(node)]
    });
    let highest = highest_believed(disk, grants);
    on_nodes.flatten().filter(|epoch| *epoch <= highest).fold(latest(disk, grants), i64::max).saturating_add(1)
}
