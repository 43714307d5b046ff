//! The AzDriverNode: what a node's plugin reports, and what the controller asks of it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Debug,
};

use diskmoor_api::{AzDriverNode, DiskReport, EventType, FencedDisk, ReleaseRequest, ScheduledEvent};
use diskmoor_types::{DiskId, Uid};

use super::Meta;

const LONGEST_VM_SIZE: usize = 100;

/// An AzDriverNode.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DriverNode {
    pub meta: Meta,
    /// A plugin has written the object. Otherwise we made it, to list fenced disks.
    pub by_plugin: bool,
    /// The plugin has described itself, in any release. It can write other parts of the status before that.
    pub has_heartbeat: bool,
    pub fenced: Vec<FencedDisk>,
    pub cleaned: BTreeSet<String>,
    /// The plugin's reports that it cannot read a disk, by record.
    pub faults: BTreeMap<Uid, String>,
    /// The uids of the records whose disks the node is about to use, or has.
    pub opened: BTreeSet<Uid>,
    /// The plugin keeps `disks` and answers `requests`.
    pub reports_disks: bool,
    /// The plugin answers the records' requests about persistent reservations.
    pub reserves_disks: bool,
    /// The plugin's report on each disk, with its `volume_id` left empty.
    pub disks: BTreeMap<DiskId, DiskReport>,
    pub requests: Vec<ReleaseRequest>,
    /// The VM size that the plugin reports, while the spec lacks its limits.
    pub size_without_limits: Option<String>,
    pub protected: bool,
    pub scheduled_events: Vec<ScheduledEvent>,
    pub knows_scheduled_events: bool,
}

impl DriverNode {
    pub fn trim(object: AzDriverNode) -> Self {
        let by_plugin = object.status.is_some();
        let mut status = object.status.unwrap_or_default();
        let reports_disks =
            status.reports_disks_since.is_some() && status.reports_disks_since == status.last_heartbeat_time;
        status.disks.retain(|_| reports_disks);
        status.scheduled_events.retain(|_| reports_disks);
        let answered = object.spec.vm_size_limits.map(|limits| limits.vm_size);
        Self {
            meta: Meta::of(&object.metadata),
            by_plugin,
            has_heartbeat: status.last_heartbeat_time.is_some(),
            fenced: object.spec.fenced,
            cleaned: status.cleaned.into_iter().collect(),
            faults: status.faults.into_iter().map(|fault| (fault.uid.into(), fault.message)).collect(),
            opened: status.opened.into_iter().map(Into::into).collect(),
            reports_disks,
            reserves_disks: reports_disks && status.reserves_disks_since == status.last_heartbeat_time,
            disks: status
                .disks
                .into_iter()
                .map(|mut it| (DiskId::new(&std::mem::take(&mut it.volume_id)), it))
                .collect(),
            requests: object.spec.release_requests,
            protected: object.spec.protected,
            scheduled_events: status.scheduled_events,
            knows_scheduled_events: reports_disks && status.knows_scheduled_events == Some(true),
            size_without_limits: status
                .vm_size
                .filter(|size| size.len() <= LONGEST_VM_SIZE && answered.as_ref() != Some(size)),
        }
    }

    /// Whether the node has nothing left of a fenced disk: its plugin says so, or the Node has another `boot_id`. An entry
    /// that was made while the Node did not exist has no boot id to compare.
    pub fn is_clean(&self, entry: &FencedDisk, boot_id: Option<&str>) -> bool {
        let has_booted =
            boot_id.is_some_and(|now| !now.is_empty() && !entry.boot_id.is_empty() && now != entry.boot_id);
        has_booted || self.cleaned.contains(&entry.uid)
    }

    pub fn staged_disks(&self) -> impl Iterator<Item = &DiskId> {
        self.disks.iter().filter(|(_, report)| report.staged_epoch.is_some()).map(|(disk, _)| disk)
    }

    /// Whether the cloud has announced a freeze of the VM, or the plugin does not know.
    pub fn may_be_frozen(&self) -> bool {
        !self.knows_scheduled_events || self.scheduled_events.iter().any(|event| event.event_type == EventType::Freeze)
    }

    /// Whether two versions of the object differ in something that concerns every disk of the node.
    pub fn differs_for_all_disks(&self, other: &Self) -> bool {
        let flags = |it: &Self| {
            [it.meta.deleting, it.by_plugin, it.has_heartbeat, it.reports_disks, it.reserves_disks, it.protected]
        };
        (&self.meta.uid, flags(self)) != (&other.meta.uid, flags(other))
            || (&self.fenced, &self.cleaned, &self.faults, &self.opened)
                != (&other.fenced, &other.cleaned, &other.faults, &other.opened)
    }
}
