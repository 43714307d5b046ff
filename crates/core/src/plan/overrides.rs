//! Protects a node from which a disk is detached while it may be mounted, as a fence does.
//!
//! The disk is listed in the node's AzDriverNode before its detach begins. The entry keeps the LUN from other disks,
//! which a stale mount could write to, and has the node's plan taint the node until its plugin reports it clean.

use diskmoor_api::{FencedDisk, VmRef, keys};

use super::{Flow, Planner, Stop, objects};
use crate::{
    safeguard::Safeguard,
    step::{Change, Kind},
    view::Record,
};

impl Planner<'_> {
    /// Whether a detach of the record now would take the disk from a node that shows a use of it.
    pub(super) fn overrides_use(&self, record: &Record) -> bool {
        let node = &record.node;
        let has_device = record.acting().is_some() || self.is_writing(record) || self.is_staged(node);
        has_device && (self.is_claimed(node) || self.is_staged(node)) && !self.has_released_record(record)
    }

    /// Passes once the node's AzDriverNode lists the disk, if its detach overrides a use.
    pub(super) fn list_override(&mut self, record: &Record, vm: Option<&VmRef>) -> Flow {
        let (node, report) = (self.view.nodes.get(&record.node), self.view.report_of(&record.node));
        let mut list = report.map(|report| report.fenced.clone()).unwrap_or_default();
        // A fence has made its own entry. With another driver's plugin, nobody would ever report the node clean.
        let needed = self.policy.can.roles
            && Safeguard::ReservedLun.stands()
            && record.status.fence.is_none()
            && self.overrides_use(record)
            && self.former_vm(record).is_none()
            && (node.is_some() || self.is_staged(&record.node));
        if !needed || list.iter().any(|entry| entry.uid == record.meta.uid) {
            return Ok(());
        }
        list.push(FencedDisk {
            uid: record.meta.uid.clone(),
            volume_id: record.handle.clone(),
            lun: self.lun_of(record),
            boot_id: node.map(|node| node.boot_id.clone()).unwrap_or_default(),
            vm: vm.cloned(),
        });
        match report {
            Some(report) => self.change(Kind::Report, &report.meta, Change::Fenced(list), None),
            // A namespace that is being deleted takes no new object, and goes only once this record has.
            None if self.view.refusal.is_some() && record.meta.deleting => return Ok(()),
            None => self.push(objects::report(&record.node, list)),
        }
        self.refusal().and(Err(Stop::Later))
    }

    /// The slot that the record gives, or for one whose attach we never confirmed, the slot that the cloud showed.
    fn lun_of(&self, record: &Record) -> Option<u8> {
        if let Some(detail) = &record.status.detail {
            return detail.publish_context.get(keys::LUN)?.parse().ok();
        }
        let machine = self.view.sighting.as_ref()?.machines.get(&record.node)?.as_ref().ok()?;
        Some(machine.vm.as_ref()?.entry(self.disk()?)?.lun?.number())
    }
}
