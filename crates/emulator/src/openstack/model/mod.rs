//! One region: the databases of Cinder and Nova, and what is really so at the hypervisors.
//!
//! `volumes` and `servers` accept or refuse a write, as the API services do. `task` is what the workers do next.

mod servers;
mod task;
mod volumes;

use std::{collections::BTreeMap, time::Instant};

use jiff::Timestamp;
pub(super) use task::Task;
pub(super) use volumes::{NewSnapshot, NewVolume};

use super::{
    ApiError, DEFAULT_TYPE, MULTIATTACH_TYPE, Options, ServerSpec, ServerStatus, error::Answer, guests::Guests,
};
use crate::{Moment, journal::Recent};

pub(super) type Metadata = BTreeMap<String, String>;

/// The lists are oldest first.
pub(super) struct Model {
    pub options: Options,
    pub now: Instant,
    pub types: Vec<VolumeType>,
    pub volumes: Vec<VolumeRow>,
    pub snapshots: Vec<SnapshotRow>,
    pub servers: Vec<ServerRow>,
    /// The deleted servers, of which only the actions can still be read. One whose host was down runs on, with its
    /// volumes.
    pub deleted_servers: Vec<ServerRow>,
    pub tasks: Vec<Task>,
    pub guests: Option<Guests>,
    pub history: Recent<Moment>,
}

#[derive(Clone)]
pub(super) struct VolumeType {
    pub id: String,
    pub name: String,
    pub multiattach: bool,
}

pub(super) struct VolumeRow {
    pub id: String,
    pub name: Option<String>,
    pub description: Option<String>,
    pub size: u32,
    pub status: String,
    pub kind: VolumeType,
    pub zone: String,
    pub metadata: Metadata,
    pub snapshot_id: Option<String>,
    pub source_volid: Option<String>,
    pub bootable: bool,
    pub created: Timestamp,
    /// When the volume last changed, or `None` until a back end has it.
    pub updated: Option<Timestamp>,
    pub records: Vec<Record>,
}

/// Cinder's record of an attachment.
pub(super) struct Record {
    pub id: String,
    pub server: String,
    pub status: &'static str,
    /// The name that Nova gave it and the time, once a host has connected.
    pub connected: Option<(String, Timestamp)>,
}

pub(super) struct SnapshotRow {
    pub id: String,
    pub name: Option<String>,
    pub description: Option<String>,
    pub volume: String,
    pub size: u32,
    pub status: &'static str,
    pub metadata: Metadata,
    pub created: Timestamp,
    pub updated: Option<Timestamp>,
}

pub(super) struct ServerRow {
    pub id: String,
    pub spec: ServerSpec,
    pub status: ServerStatus,
    pub task_state: Option<&'static str>,
    pub locked: bool,
    pub host_down: bool,
    pub created: Timestamp,
    pub mappings: Vec<Mapping>,
    /// The volumes and slots that the history last had it with.
    had: Vec<(String, usize)>,
    pub actions: Vec<Action>,
}

/// Nova's entry for a volume.
pub(super) struct Mapping {
    pub id: String,
    pub volume: String,
    pub record: String,
    /// The volume's place among the server's disks. 0 is the root disk.
    pub slot: usize,
    /// The device has a name, which only a host can give it.
    pub named: bool,
    /// Whether the hypervisor really has it.
    pub plugged: bool,
}

pub(super) struct Action {
    pub name: &'static str,
    pub request: String,
    pub started: Timestamp,
    /// Whether the host has taken it up.
    pub begun: bool,
    /// Whether it went well, and when it ended.
    pub outcome: Option<(bool, Timestamp)>,
}

pub(super) fn new_id() -> String {
    uuid::Uuid::new_v4().to_string()
}

impl Model {
    pub fn new(options: Options, guests: Option<Guests>) -> Self {
        let kind = |name: &str| VolumeType { id: new_id(), name: name.into(), multiattach: name == MULTIATTACH_TYPE };
        Self {
            options,
            now: Instant::now(),
            types: vec![kind(DEFAULT_TYPE), kind(MULTIATTACH_TYPE)],
            volumes: Vec::new(),
            snapshots: Vec::new(),
            servers: Vec::new(),
            deleted_servers: Vec::new(),
            tasks: Vec::new(),
            guests,
            history: Recent::default(),
        }
    }

    pub fn volume(&self, id: &str) -> Answer<&VolumeRow> {
        self.volumes.iter().find(|row| row.id == id).ok_or_else(|| ApiError::missing("Volume", id))
    }

    pub fn volume_mut(&mut self, id: &str) -> Answer<&mut VolumeRow> {
        self.volumes.iter_mut().find(|row| row.id == id).ok_or_else(|| ApiError::missing("Volume", id))
    }

    pub fn snapshot(&self, id: &str) -> Answer<&SnapshotRow> {
        self.snapshots.iter().find(|row| row.id == id).ok_or_else(|| ApiError::missing("Snapshot", id))
    }

    fn snapshot_mut(&mut self, id: &str) -> Answer<&mut SnapshotRow> {
        self.snapshots.iter_mut().find(|row| row.id == id).ok_or_else(|| ApiError::missing("Snapshot", id))
    }

    pub fn server(&self, id: &str) -> Answer<&ServerRow> {
        self.servers.iter().find(|row| row.id == id).ok_or_else(|| ApiError::missing("Instance", id))
    }

    pub fn server_even_if_deleted(&self, id: &str) -> Answer<&ServerRow> {
        self.deleted_servers.iter().find(|row| row.id == id).map_or_else(|| self.server(id), Ok)
    }

    pub fn server_mut(&mut self, id: &str) -> Answer<&mut ServerRow> {
        self.servers.iter_mut().find(|row| row.id == id).ok_or_else(|| ApiError::missing("Instance", id))
    }

    pub fn record(&self, id: &str) -> Answer<(&VolumeRow, &Record)> {
        self.records().find(|(_, record)| record.id == id).ok_or_else(|| ApiError::missing_record(id))
    }

    pub fn records(&self) -> impl DoubleEndedIterator<Item = (&VolumeRow, &Record)> {
        self.volumes.iter().flat_map(|volume| volume.records.iter().map(move |record| (volume, record)))
    }

    fn with_guests(&mut self, change: impl FnOnce(&mut Guests)) {
        self.guests.as_mut().map(change);
    }
}

impl VolumeRow {
    pub fn set_status(&mut self, status: &str) {
        (self.status, self.updated) = (status.into(), Some(Timestamp::now()));
    }

    fn is_attached(&self) -> bool {
        self.records.iter().any(|record| record.status == "attached")
    }

    /// Sets the volume's status after a record has gone. The most advanced of the others decides.
    fn follow_records(&mut self) {
        let any = |status| self.records.iter().any(|record| record.status == status);
        let pending = ["attaching", "reserved"].into_iter().find(|status| any(*status));
        self.set_status(if self.is_attached() { "in-use" } else { pending.unwrap_or("available") });
    }

    fn remove_record(&mut self, id: &str) {
        self.records.retain(|record| record.id != id);
        self.follow_records();
    }
}

impl ServerRow {
    pub fn mapping(&self, volume: &str) -> Answer<&Mapping> {
        let missing = || ApiError::new(404, format!("Instance {} is not attached to volume {volume}", self.id));
        self.mappings.iter().find(|mapping| mapping.volume == volume).ok_or_else(missing)
    }

    /// What Nova believes the guest calls the disk.
    pub fn device(&self, mapping: &Mapping) -> Option<String> {
        mapping.named.then(|| format!("/dev/{}", super::guests::disk_name(self.spec.bus, mapping.slot)))
    }

    pub fn has(&self, volume: &str) -> bool {
        self.mapping(volume).is_ok_and(|mapping| mapping.plugged)
    }
}
