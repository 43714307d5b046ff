//! Which VM is which node's.
//!
//! Two Nodes can name one VM, as after a machine has registered again under another name. A disk is attached to a VM and
//! mounted on a VM, so what is done in one Node's name is done to the other too.

use diskmoor_api::State;
use diskmoor_types::{NodeName, VmId};

use super::{DiskFacts, desired_state::DesiredState};
use crate::{objects::AzAttachment, ops::VmLookup, safeguard::Safeguard};

impl<'a> DiskFacts<'a> {
    /// The node, present or past, whose VM this is.
    pub fn node_of(&self, vm: &VmId) -> Option<&'a NodeName> {
        let objects = self.objects;
        let by_record =
            || objects.records.iter().find(|record| record.vm().as_ref() == Some(vm)).map(|record| &record.node);
        let by_node = || objects.nodes.iter().find(|(_, node)| node.vm.as_ref() == Some(vm)).map(|(name, _)| name);
        let by_lookup = || {
            let mut observed = self.pending.observation.as_ref()?.vms.iter();
            observed
                .find(|(_, found)| found.as_ref().is_ok_and(|found| found.id.as_ref() == Some(vm)))
                .map(|(name, _)| name)
        };
        by_record().or_else(by_node).or_else(by_lookup)
    }

    /// The VM that the record names, if its Node has since moved to another address.
    pub fn former_vm(&self, record: &AzAttachment) -> Option<VmId> {
        let current = self.nodes.get(&record.node)?.vm.as_ref()?;
        record.vm().filter(|stored| stored != current)
    }

    /// How to find the node's VM. The VM in its record comes first: the Node may be gone, or be another machine by now.
    pub fn vm_lookup(&self, name: &NodeName) -> VmLookup {
        let (record, node) = (self.record_on(name), self.nodes.get(name));
        if let Some(vm) = record.and_then(AzAttachment::vm).or_else(|| node?.vm.clone()) {
            return VmLookup::Known(vm);
        }
        let noted = self.volume_attachments_on(name).find_map(|attachment| attachment.node_id.clone());
        let ours = node.is_some()
            || self.is_staged(name)
            || self.has_grant_on(name)
            || self.deleted_attachment_on(name).is_some()
            || record.is_some_and(|record| record.effective_role().is_some() || record.status.fence.is_some());
        match node.and_then(|node| node.csi_id.clone()).or(noted) {
            Some(node_id) => VmLookup::ByNodeId(node_id),
            None if ours => VmLookup::ByNodeId(name.to_string()),
            None => VmLookup::Nowhere,
        }
    }

    /// Whether the record's node may have the disk although the record has never attached it. That is so when it has taken the
    /// place of a record that was removed by force.
    pub fn may_succeed_removed_record(&self, record: &AzAttachment) -> bool {
        record.status.fence.is_some() || self.is_staged(&record.node) || self.has_grant_on(&record.node)
    }

    /// The nodes, other than `node`, whose Node or record names `vm`.
    fn others_on(&self, vm: &VmId, node: &NodeName) -> Vec<&'a NodeName> {
        let by_node = self.objects.nodes.iter().filter(|(_, it)| it.vm.as_ref() == Some(vm)).map(|(name, _)| name);
        let by_record = self.objects.records.iter().filter(|it| it.vm().as_ref() == Some(vm)).map(|it| &it.node);
        by_node.chain(by_record).filter(|other| *other != node && Safeguard::SameVm.stands()).collect()
    }

    /// Another node that names the VM of Node `node`.
    pub fn other_name_of(&self, node: &NodeName) -> Option<&'a NodeName> {
        self.others_on(self.nodes.get(node)?.vm.as_ref()?, node).first().copied()
    }

    /// Another node's record that stands for the disk's attachment to `vm`.
    pub fn other_record_on(&self, vm: &VmId, node: &NodeName) -> Option<&'a AzAttachment> {
        let mut records = self.others_on(vm, node).into_iter().filter_map(|other| self.objects.record_on(other));
        records.find(|record| record.vm().as_ref() == Some(vm))
    }

    /// Another node on `vm` that may have the disk mounted.
    pub fn other_user_on(&self, vm: &VmId, node: &NodeName) -> Option<&'a NodeName> {
        let may_have_mount = |other: &&NodeName| {
            let is_up = self.nodes.get(*other).is_some_and(|node| node.ready);
            let is_attached = self.volume_attachments_on(other).any(|va| va.attached && !va.meta.deleting);
            match self.record_on(other) {
                _ if is_up && self.is_staged(other) => true,
                Some(own) if self.is_writing(own) => self.desired_state(own) != DesiredState::Detached,
                _ if self.has_mount_without_record(other) => true,
                // A pod that waits for its record has mounted nothing.
                Some(_) => false,
                None => is_attached || (is_up && self.is_in_use(other)),
            }
        };
        self.others_on(vm, node).into_iter().find(may_have_mount)
    }

    /// Whether the node still asks for a disk that its plugin reports as staged, and no record stands for that attachment. That
    /// is so after a record has been removed by force.
    fn has_mount_without_record(&self, node: &NodeName) -> bool {
        self.is_staged(node) && self.is_requested_on(node) && !self.record_on(node).is_some_and(AzAttachment::has_begun)
    }

    /// The nodes, other than `node`, that have such a mount on a VM that only the cloud can name.
    pub fn users_on_unknown_vms(&self, node: &NodeName) -> impl Iterator<Item = &'a NodeName> {
        self.objects.reporting_nodes().filter(move |other| {
            *other != node
                && self.has_mount_without_record(other)
                && !matches!(self.vm_lookup(other), VmLookup::Known(_))
                && Safeguard::SameVm.stands()
        })
    }

    /// Whether another record's detach is taking, or has taken, the disk from this record's VM.
    pub fn is_detached_by_other(&self, record: &AzAttachment) -> bool {
        record.vm().and_then(|vm| self.other_record_on(&vm, &record.node)).is_some_and(AzAttachment::detach_has_begun)
    }

    /// Whether another record still says that the disk is attached to this record's VM.
    pub fn is_attached_by_other(&self, record: &AzAttachment) -> bool {
        let other = record.vm().and_then(|vm| self.other_record_on(&vm, &record.node));
        other.is_some_and(|other| other.state() == Some(State::Attached) && other.status.usable_as().is_some())
    }
}
