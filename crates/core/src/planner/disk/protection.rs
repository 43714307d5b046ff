//! Marks the node that writes to a disk with failover, so that it is probed and reports the cloud's notices.
//!
//! The node's own planner takes the mark off again, since only it sees all of the node's disks.

use diskmoor_api::Role;

use super::{disk_plan::DiskPlan, rules::DiskFacts};
use crate::{plan::Edit, view::options};

pub(super) fn mark_node(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>) {
    if !disk.has_roles() || !out.writes().is_empty() || !options::is_watched(disk) {
        return;
    }
    for record in disk.records.iter().filter(|record| record.status.usable_as() == Some(Role::Primary)) {
        let driver_node = disk.nodes.get(&record.node).and_then(|node| node.driver_node.as_ref());
        if let Some(unmarked) = driver_node.filter(|it| it.by_plugin && !it.protected && !it.meta.deleting) {
            out.edit(&unmarked.meta, Edit::Protected(true));
        }
    }
}
