//! What a test gives the emulator, and what it gets back.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use super::{DEFAULT_TYPE, MULTIATTACH_TYPE, ZONE};

#[derive(Clone, Debug)]
pub struct Options {
    /// The address to listen on. It counts only at the start, as do the next two options.
    pub address: IpAddr,
    /// Where to serve instance metadata. Port 0 picks a free one.
    pub metadata_address: Option<SocketAddr>,
    /// A folder for the volumes' data and the servers' devices. Attaching then takes root.
    pub backing: Option<PathBuf>,
    /// The least time that each step of an operation takes. An attach and a detach have three, the others one.
    pub latency: Duration,
    /// The most entries on one page of a list.
    pub page_size: usize,
    pub token_lifetime: Duration,
    /// Cinder's zones. The first is the default.
    pub volume_zones: Vec<String>,
    /// Nova's `cross_az_attach`.
    pub cross_zone_attach: bool,
    pub quota: Quota,
    /// The number after `3.`.
    pub max_volume_version: u32,
    /// The number after `2.`.
    pub max_compute_version: u32,
    /// How many disks a server can have, with its root disk.
    pub disks_per_server: usize,
    /// Cinder's type in the catalog. Older clouds have `volumev3`.
    pub volume_service_type: String,
    /// Whether Cinder's address in the catalog ends in the project's id.
    pub project_in_url: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            address: Ipv4Addr::LOCALHOST.into(),
            metadata_address: None,
            backing: None,
            latency: Duration::from_millis(5),
            page_size: 1000,
            token_lifetime: Duration::from_secs(3600),
            volume_zones: vec![ZONE.into()],
            cross_zone_attach: true,
            quota: Quota::default(),
            max_volume_version: 71,
            max_compute_version: 104,
            disks_per_server: 26,
            volume_service_type: "block-storage".into(),
            project_in_url: false,
        }
    }
}

/// A project's limits. `None` is no limit.
#[derive(Clone, Copy, Debug, Default)]
pub struct Quota {
    pub volumes: Option<u32>,
    pub snapshots: Option<u32>,
    /// The most GiB of volumes and snapshots together.
    pub gigabytes: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bus {
    /// The guest sees the first 20 characters of a serial.
    Virtio,
    Scsi,
}

#[derive(Clone, Debug)]
pub struct ServerSpec {
    pub(super) name: String,
    pub(super) zone: String,
    pub(super) bus: Bus,
    pub(super) config_drive: bool,
    pub(super) misleading_names: bool,
    pub(super) boot_volume: bool,
}

impl ServerSpec {
    /// Booted from an image, with virtio disks and no config drive.
    pub fn new(name: impl Into<String>) -> Self {
        let (name, zone) = (name.into(), ZONE.into());
        Self { name, zone, bus: Bus::Virtio, config_drive: false, misleading_names: false, boot_volume: false }
    }

    pub fn zone(self, zone: impl Into<String>) -> Self {
        Self { zone: zone.into(), ..self }
    }

    pub fn bus(self, bus: Bus) -> Self {
        Self { bus, ..self }
    }

    pub fn config_drive(self, config_drive: bool) -> Self {
        Self { config_drive, ..self }
    }

    /// The guest names each disk one letter after Nova's name for it, which is thus the name of the disk before.
    pub fn misleading_names(self, misleading_names: bool) -> Self {
        Self { misleading_names, ..self }
    }

    /// Makes the server's root disk a volume, which is listed among its attachments and cannot be detached.
    pub fn boot_volume(self, boot_volume: bool) -> Self {
        Self { boot_volume, ..self }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Server {
    pub id: String,
    pub name: String,
    pub provider_id: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ServerStatus {
    Active,
    Shutoff,
    Paused,
    Suspended,
    /// The server is on no host. Its volumes are `reserved` for it.
    ShelvedOffloaded,
    /// Nova has lost track of it, and it runs on.
    Error,
}

impl ServerStatus {
    pub(super) fn has_memory(self) -> bool {
        !matches!(self, Self::Shutoff | Self::ShelvedOffloaded)
    }

    /// The status as `status`, `vm_state` and `power_state`.
    pub(super) fn names(self) -> (&'static str, &'static str, u8) {
        match self {
            Self::Active => ("ACTIVE", "active", 1),
            Self::Shutoff => ("SHUTOFF", "stopped", 4),
            Self::Paused => ("PAUSED", "paused", 3),
            Self::Suspended => ("SUSPENDED", "suspended", 4),
            Self::ShelvedOffloaded => ("SHELVED_OFFLOADED", "shelved_offloaded", 4),
            Self::Error => ("ERROR", "error", 1),
        }
    }
}

#[derive(Clone, Debug)]
pub struct VolumeSpec {
    pub(super) name: Option<String>,
    pub(super) size_gib: u32,
    pub(super) volume_type: String,
    pub(super) zone: Option<String>,
    pub(super) metadata: BTreeMap<String, String>,
}

impl VolumeSpec {
    /// 1 GiB of the default type, in the default zone.
    pub fn new(name: impl Into<String>) -> Self {
        let (name, volume_type) = (Some(name.into()), DEFAULT_TYPE.into());
        Self { name, size_gib: 1, volume_type, zone: None, metadata: BTreeMap::new() }
    }

    pub fn size(self, size_gib: u32) -> Self {
        Self { size_gib, ..self }
    }

    pub fn multiattach(self) -> Self {
        self.volume_type(MULTIATTACH_TYPE)
    }

    pub fn volume_type(self, name: impl Into<String>) -> Self {
        Self { volume_type: name.into(), ..self }
    }

    pub fn zone(self, zone: impl Into<String>) -> Self {
        Self { zone: Some(zone.into()), ..self }
    }

    pub fn metadata(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.metadata.insert(key.into(), value.into());
        self
    }
}

/// A volume as Cinder's database has it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Volume {
    pub id: String,
    /// The volume's name, which is empty if it has none.
    pub name: String,
    pub size_gib: u32,
    pub status: String,
    pub volume_type: String,
    pub zone: String,
    pub multiattach: bool,
    pub metadata: BTreeMap<String, String>,
    pub snapshot_id: Option<String>,
    pub source_volid: Option<String>,
    /// The ids of Cinder's attachments, in any state.
    pub records: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Snapshot {
    pub id: String,
    /// The snapshot's name, which is empty if it has none.
    pub name: String,
    pub volume_id: String,
    pub size_gib: u32,
    pub status: String,
    pub metadata: BTreeMap<String, String>,
}
