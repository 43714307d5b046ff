//! Gathers the objects of one disk.

use std::collections::BTreeSet;

use diskmoor_core::{
    state::MoreNodes,
    view::{DiskObjects, Key, Pending, VolumeObjects},
};
use diskmoor_types::{DiskId, NodeName};

use super::Cache;

impl Cache {
    pub(crate) fn disk(&self, id: &DiskId) -> DiskObjects {
        self.disk_with(id, MoreNodes { names: &BTreeSet::new(), vms: &[] })
    }

    pub(super) fn disk_with(&self, id: &DiskId, more: MoreNodes<'_>) -> DiskObjects {
        let key = Key::Disk(id.clone());
        let mut disk = DiskObjects::new(id.clone(), self.volume_objects(&key), self.capabilities.shared_filesystems);
        let classes = disk.pvs.iter().filter_map(|pv| pv.class.as_ref());
        disk.classes = classes.filter_map(|name| Some((name.clone(), self.classes.get(name)?.clone()))).collect();
        disk.is_direct = self.is_direct();
        disk.review = self.reviews.of_disks.get(id).cloned();
        disk.snapshots = self.snapshots_of(&key);
        if disk.volumes.is_empty() {
            let without_handle = (volume_names(id, &disk).filter_map(|name| self.volumes.store.open(&name)))
                .find(|volume| volume.handle.is_none() && volume.made_for.is_none());
            disk.volumes.extend(without_handle);
        }
        disk.node_infos = self.node_infos.clone();
        self.add_claim_and_pods(&mut disk);
        self.add_nodes(&mut disk, more);

        // A VolumeAttachment whose PersistentVolume has vanished still asks for the disk.
        let names =
            disk.volume_attachment_names(&self.driver, &disk.node_names(&Pending::default()), std::iter::empty());
        let orphaned =
            names.iter().filter(|name| matches!(self.volume_attachments.key_of(name), Some(Key::UnknownPv(_))));
        disk.volume_attachments.extend(orphaned.filter_map(|name| self.volume_attachments.store.open(name)));
        disk
    }

    /// Whether an attach or a detach for `node` is about to be queued.
    pub(crate) fn expects_op_on(&self, node: &str) -> bool {
        let keys = self.keys_on(node);
        // A VolumeAttachment whose PersistentVolume has vanished is not indexed under its disk, and only `disk` finds it.
        let has_orphan = keys.iter().any(|key| matches!(key, Key::UnknownPv(_)));
        keys.iter().any(|key| match key {
            Key::Disk(disk) if has_orphan => self.disk(disk).expects_op_on(node),
            _ => {
                let (records, volume_attachments) = (self.records.open(key), self.volume_attachments.open(key));
                VolumeObjects { records, volume_attachments, ..VolumeObjects::default() }.expects_op_on(node)
            }
        })
    }

    /// The disk's records alone. They are much quicker to gather than all of its objects.
    pub(crate) fn records_of(&self, id: &DiskId) -> VolumeObjects {
        VolumeObjects { records: self.records.open(&Key::Disk(id.clone())), ..VolumeObjects::default() }
    }

    /// The objects that are indexed under `key`.
    pub(super) fn volume_objects(&self, key: &Key) -> VolumeObjects {
        let mut volumes = self.volumes.open(key);
        volumes.sort_by_key(|volume| volume.meta.created);
        VolumeObjects {
            volumes,
            records: self.records.open(key),
            volume_attachments: self.volume_attachments.open(key),
            refused_inline: Vec::new(),
            pvs: self.pvs.open(key),
        }
    }

    fn add_nodes(&self, disk: &mut DiskObjects, more: MoreNodes<'_>) {
        let mut names: BTreeSet<NodeName> = disk.named_nodes().chain(more.names.iter().cloned()).collect();
        let others =
            self.nodes_by_use.get(&disk.id).iter().chain(more.vms.iter().flat_map(|vm| self.nodes_by_vm.get(vm)));
        names.extend(others.cloned().map(NodeName::from));
        names.extend(disk.requesting_nodes().cloned());
        let staging = self.nodes_by_stage.get(&disk.id).iter().filter(|name| self.may_still_have_mount(name, disk));
        names.extend(staging.cloned().map(NodeName::from));
        names.extend(self.names_of_same_vms(&names, &disk.records));
        let without_node = names.iter().filter(|name| self.nodes.get(name).is_none());
        disk.driver_nodes_without_node =
            without_node.filter_map(|name| Some((name.clone(), self.driver_nodes.get(name)?.clone()))).collect();
        disk.nodes = names.into_iter().filter_map(|name| self.node(&name, &disk.id).map(|node| (name, node))).collect();
    }

    /// Whether the mount that the node has reported counts. A dead node's last report stands for as long as its Node does, so
    /// it counts only if the AzVolume has lost that epoch. Otherwise the grant names the node until the mount has ended.
    fn may_still_have_mount(&self, node: &str, disk: &DiskObjects) -> bool {
        self.nodes.get(node).is_some_and(|node| node.scheduling.ready)
            || self.driver_nodes.get(node).is_some_and(|driver_node| disk.has_lost_epoch_of(driver_node))
    }
}

/// The names under which someone may have made this disk's AzVolume without giving a handle.
pub(super) fn volume_names<'a>(disk: &'a DiskId, objects: &'a VolumeObjects) -> impl Iterator<Item = String> + 'a {
    let in_use = !objects.records.is_empty() || !objects.volume_attachments.is_empty();
    objects.records.iter().map(|record| record.volume_name.to_lowercase()).chain(in_use.then(|| disk.name().into()))
}
