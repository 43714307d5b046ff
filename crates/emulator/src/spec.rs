//! What a test asks the world to hold, and what the world reports back about it.

use std::time::Instant;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::RESOURCE_GROUP;

/// A VM to add. By default it is a `Standard_D8s_v5` (16 data disks) in no zone.
#[derive(Clone, Debug)]
pub struct VmSpec {
    pub kind: VmKind,
    pub size: String,
    /// Data-disk slots of `size`, which is then in the SKU list with this number. A size that has neither
    /// this nor a built-in entry takes 16 disks and is missing from the list.
    pub slots: Option<u32>,
    /// `"1"`, `"2"` or `"3"`.
    pub zone: Option<String>,
    pub resource_group: String,
    /// Defaults to the VM's name; for a uniform instance, to the scale set's name and six base-36 digits.
    pub computer_name: Option<String>,
    pub ultra_ssd: bool,
    /// The id of the OS disk's disk encryption set.
    pub os_disk_encryption_set: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum VmKind {
    Standalone { name: String },
    Uniform { scale_set: String, instance: u32 },
    Flexible { scale_set: String, name: String },
}

impl VmSpec {
    pub fn standalone(name: impl Into<String>) -> Self {
        Self::of(VmKind::Standalone { name: name.into() })
    }

    /// An instance of a uniform scale set. The scale set comes to exist with its first instance.
    pub fn uniform(scale_set: impl Into<String>, instance: u32) -> Self {
        Self::of(VmKind::Uniform { scale_set: scale_set.into(), instance })
    }

    /// A member of a flexible scale set, which is addressed as a plain VM.
    pub fn flexible(scale_set: impl Into<String>, name: impl Into<String>) -> Self {
        Self::of(VmKind::Flexible { scale_set: scale_set.into(), name: name.into() })
    }

    fn of(kind: VmKind) -> Self {
        Self {
            kind,
            size: "Standard_D8s_v5".into(),
            slots: None,
            zone: None,
            resource_group: RESOURCE_GROUP.into(),
            computer_name: None,
            ultra_ssd: false,
            os_disk_encryption_set: None,
        }
    }

    /// Built in: `Standard_D{2,4,8,16}s_v5` with 4, 8, 16 and 32 slots, and `Standard_D{2,4,8,16,32}s_v6`
    /// with 8, 12, 24, 48 and 64.
    pub fn size(self, size: impl Into<String>) -> Self {
        Self { size: size.into(), ..self }
    }

    /// A size of your own, with this many slots.
    pub fn custom_size(self, size: impl Into<String>, slots: u32) -> Self {
        Self { size: size.into(), slots: Some(slots), ..self }
    }

    pub fn zone(self, zone: impl Into<String>) -> Self {
        Self { zone: Some(zone.into()), ..self }
    }

    pub fn resource_group(self, group: impl Into<String>) -> Self {
        Self { resource_group: group.into(), ..self }
    }

    pub fn computer_name(self, name: impl Into<String>) -> Self {
        Self { computer_name: Some(name.into()), ..self }
    }

    pub fn ultra_ssd(self) -> Self {
        Self { ultra_ssd: true, ..self }
    }
}

/// The names of a VM. Pass a reference to it wherever a VM's id is asked for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Vm {
    /// The VM's resource id.
    pub id: String,
    /// A Node's `spec.providerID`.
    pub provider_id: String,
    /// The host name, and so the Node's name.
    pub computer_name: String,
    /// `properties.vmId`, which is new for each VM made under a name.
    pub vm_id: String,
    pub size: String,
    pub slots: u32,
    pub zone: Option<String>,
}

impl AsRef<str> for Vm {
    fn as_ref(&self) -> &str {
        &self.id
    }
}

/// A disk to add. By default it is an unshared 32 GiB `Premium_LRS` in no zone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DiskSpec {
    pub name: String,
    pub sku: DiskSku,
    pub size_gib: u32,
    pub max_shares: u32,
    /// The disk's zone. Unless the SKU is zone-redundant, the disk attaches only to VMs with the same value.
    pub zone: Option<String>,
    pub resource_group: String,
    /// The IOPS of a Premium v2 or Ultra disk.
    pub iops: Option<u32>,
    pub mbps: Option<u32>,
    /// The performance tier of a Premium SSD, such as `P30`.
    pub tier: Option<String>,
    /// The id of the disk or snapshot that it is a copy of.
    pub source: Option<String>,
}

impl DiskSpec {
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            sku: DiskSku::PremiumLrs,
            size_gib: 32,
            max_shares: 1,
            zone: None,
            resource_group: RESOURCE_GROUP.into(),
            iops: None,
            mbps: None,
            tier: None,
            source: None,
        }
    }

    pub fn sku(self, sku: DiskSku) -> Self {
        Self { sku, ..self }
    }

    pub fn size_gib(self, size_gib: u32) -> Self {
        Self { size_gib, ..self }
    }

    pub fn max_shares(self, max_shares: u32) -> Self {
        Self { max_shares, ..self }
    }

    pub fn zone(self, zone: impl Into<String>) -> Self {
        Self { zone: Some(zone.into()), ..self }
    }

    pub fn resource_group(self, group: impl Into<String>) -> Self {
        Self { resource_group: group.into(), ..self }
    }
}

/// A snapshot that exists, in whatever state.
#[derive(Clone, Debug, PartialEq)]
pub struct Snapshot {
    pub id: String,
    /// The disk, or for a copy from another region the snapshot.
    pub source: String,
    pub location: String,
    pub size_gib: u32,
    pub incremental: bool,
    pub tags: Map<String, Value>,
    /// A disk can be made from it.
    pub ready: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DiskSku {
    #[serde(rename = "Standard_LRS")]
    StandardLrs,
    #[serde(rename = "StandardSSD_LRS")]
    StandardSsdLrs,
    #[serde(rename = "StandardSSD_ZRS")]
    StandardSsdZrs,
    #[serde(rename = "Premium_LRS")]
    PremiumLrs,
    #[serde(rename = "Premium_ZRS")]
    PremiumZrs,
    #[serde(rename = "PremiumV2_LRS")]
    PremiumV2Lrs,
    #[serde(rename = "UltraSSD_LRS")]
    UltraSsdLrs,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Caching {
    None,
    ReadOnly,
    ReadWrite,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Power {
    Running,
    Stopped,
    Deallocated,
    /// Deallocated with its memory saved, so its writers can resume.
    Hibernated,
}

impl Power {
    /// Whether the VM has lost its memory.
    pub fn is_off(self) -> bool {
        matches!(self, Self::Stopped | Self::Deallocated)
    }

    pub(crate) fn is_deallocated(self) -> bool {
        matches!(self, Self::Deallocated | Self::Hibernated)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum ProvisioningState {
    Succeeded,
    Updating,
    Failed,
    Deleting,
}

/// What a VM is meant to have. This is intent: see [`Attachment`] for what it has.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VmModel {
    pub vm_id: String,
    pub state: ProvisioningState,
    pub disks: Vec<ListedDisk>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ListedDisk {
    pub disk: String,
    pub lun: u32,
    pub caching: Caching,
    pub write_accelerator: bool,
    pub encryption_set: Option<String>,
    pub to_be_detached: bool,
}

/// A disk that a VM can really read and write. Ids are spelled as `add_vm` and `add_disk` gave them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attachment {
    pub disk: String,
    pub vm: String,
    pub lun: u32,
}

/// The moment at which an [`Attachment`] began or ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Moment {
    pub at: Instant,
    pub kind: MomentKind,
    pub disk: String,
    pub vm: String,
    pub lun: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MomentKind {
    Attached,
    Detached,
    ForceDetached,
}
