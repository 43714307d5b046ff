//! Compares one VM with the records of its node, and suspects drift wherever they disagree.

use std::collections::BTreeSet;

use diskmoor_core::{
    audit::{self, Finding},
    state::Input,
    view::Key,
};
use diskmoor_types::{DiskId, NodeName, Vm, VmId};

use super::Cluster;

/// Examines `vm`, which is the VM at `id` or `None` if there is none. Gives the disks on it that are not ours.
pub(crate) fn examine(cluster: &Cluster, node: &NodeName, id: &VmId, vm: Option<&Vm>) -> BTreeSet<DiskId> {
    let mut disks = BTreeSet::from_iter(cluster.cache.read().keys_on(node).iter().filter_map(Key::disk).cloned());
    disks.extend(vm.iter().flat_map(|vm| &vm.data_disks).filter_map(|entry| entry.disk.clone()));
    let mut foreign = BTreeSet::new();
    for disk in disks {
        let records = cluster.cache.read().records_of(&disk);
        let finding = match audit::live_record(&records, node) {
            Some(record) => audit::examine_record(record, &disk, id, vm),
            None => audit::examine(&cluster.cache.read().disk(&disk), &disk, node, id, vm),
        };
        match finding {
            Some(Finding::Foreign) => {
                foreign.insert(disk);
            }
            Some(Finding::SuspectedDrift) => cluster.states.send(Key::Disk(disk), Input::SuspectDrift(node.clone())),
            None => {}
        }
    }
    foreign
}
