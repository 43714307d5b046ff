//! Two Nodes that name one VM, as after a machine has registered again under another name.
//!
//! A disk is attached to a VM and mounted on a VM, so what is done in one Node's name is done to the other too.

use diskmoor_api::{Role, State};

use super::{Flow, Planner, intent::Intent};
use crate::{
    ids::VmId,
    safeguard::Safeguard,
    step::{Change, Kind},
    view::Record,
    wait::Wait,
};

impl<'a> Planner<'a> {
    /// The nodes, other than `node`, whose Node or record names `vm`.
    fn others_on(&self, vm: &VmId, node: &str) -> Vec<&'a str> {
        let view = self.view;
        let by_node = view.nodes.iter().filter(|(_, it)| it.vm.as_ref() == Some(vm)).map(|(name, _)| name);
        let by_record = view.records.iter().filter(|it| it.vm().as_ref() == Some(vm)).map(|it| &it.node);
        let others = by_node.chain(by_record).map(String::as_str);
        others.filter(|other| *other != node && Safeguard::SameVm.stands()).collect()
    }

    /// Another node that names the VM of Node `node`.
    pub(super) fn other_name_of(&self, node: &str) -> Option<&'a str> {
        self.others_on(self.view.nodes.get(node)?.vm.as_ref()?, node).first().copied()
    }

    /// Another node's record that stands for the disk's attachment to `vm`.
    pub(super) fn other_record_on(&self, vm: &VmId, node: &str) -> Option<&'a Record> {
        let mut records = self.others_on(vm, node).into_iter().filter_map(|other| self.view.record_on(other));
        records.find(|record| record.vm().as_ref() == Some(vm))
    }

    /// Passes if no other record has the disk on `vm`. With two, the detach of one would take the disk from both.
    pub(super) fn check_sole_record(&mut self, record: &Record, role: Role, vm: &VmId) -> Flow {
        let Some(other) = self.other_record_on(vm, &record.node) else { return Ok(()) };
        // Two records that both name the VM take turns by age, rather than wait for each other.
        let age = |it: &Record| (it.acting().is_none(), it.meta.created, it.meta.name.clone());
        if record.vm().as_ref() == Some(vm) && !other.detach_has_begun() && age(record) < age(other) {
            return Ok(());
        }
        if role == Role::Primary && self.is_spare(other) {
            self.change(Kind::Record, &other.meta, Change::Delete, None);
        }
        Err(Wait::same_vm(&record.node, &other.node, vm).into())
    }

    /// Passes if no other node on `vm` may have the disk mounted.
    pub(super) fn check_no_other_user(&self, record: &Record, vm: &VmId) -> Flow {
        let may_have_mount = |other: &&str| {
            let is_up = self.view.nodes.get(*other).is_some_and(|node| node.ready);
            let is_attached = self.view.attachments_on(other).any(|va| va.attached && !va.meta.deleting);
            match self.view.record_on(other) {
                _ if is_up && self.is_staged(other) => true,
                Some(own) if self.is_writing(own) => self.intent(own) != Intent::Leave,
                // A pod that waits for its record has mounted nothing.
                Some(_) => false,
                None => is_attached || (is_up && self.is_in_use(other)),
            }
        };
        match self.others_on(vm, &record.node).into_iter().find(may_have_mount) {
            Some(other) => Err(Wait::same_vm(&record.node, other, vm).into()),
            None => Ok(()),
        }
    }

    /// Whether another record's detach is taking, or has taken, the disk from this record's VM.
    pub(super) fn is_detached_by_other(&self, record: &Record) -> bool {
        record.vm().and_then(|vm| self.other_record_on(&vm, &record.node)).is_some_and(Record::detach_has_begun)
    }

    /// Whether another record still says that the disk is attached to this record's VM.
    pub(super) fn is_attached_by_other(&self, record: &Record) -> bool {
        let other = record.vm().and_then(|vm| self.other_record_on(&vm, &record.node));
        other.is_some_and(|other| other.state() == Some(State::Attached) && other.status.usable_as().is_some())
    }
}
