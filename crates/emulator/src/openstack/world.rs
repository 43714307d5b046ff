//! The test's side of the cloud: set it up, disturb it, and ask what is really so.
//!
//! Everything here takes effect at once, and none of it appears in the journal.

use std::{path::PathBuf, sync::Arc, time::Instant};

use parking_lot::{Mutex, MutexGuard};

use super::{
    ApiError, Call, Fault, Injected, Options, Server, ServerSpec, ServerStatus, Snapshot, Volume, VolumeSpec,
    model::{SnapshotRow, VolumeRow},
    rest::Service,
};

/// A cheap handle on the emulated cloud. [`OpenStack`](super::OpenStack) dereferences to it.
#[derive(Clone)]
pub struct World(Arc<Mutex<Service>>);

impl World {
    pub(super) fn new(service: Service) -> Self {
        Self(Arc::new(Mutex::new(service)))
    }

    /// The cloud, brought up to the present.
    pub(super) fn now(&self) -> MutexGuard<'_, Service> {
        let mut service = self.0.lock();
        service.advance(Instant::now());
        service
    }

    pub fn configure(&self, change: impl FnOnce(&mut Options)) {
        change(&mut self.now().model.options);
    }

    /// The password of [`USER`](super::USER), which is new at each start.
    pub fn password(&self) -> String {
        self.now().keystone.password.clone()
    }

    /// The secret of [`CREDENTIAL_ID`](super::CREDENTIAL_ID), which is new at each start.
    pub fn credential_secret(&self) -> String {
        self.now().keystone.credential_secret.clone()
    }

    /// The tokens that are in use.
    pub fn tokens(&self) -> Vec<String> {
        self.now().keystone.tokens.keys().cloned().collect()
    }

    /// Every token issued so far now gets a 401.
    pub fn expire_tokens(&self) {
        self.now().keystone.tokens.clear();
    }

    /// Has policy refuse everything but a login, or stop doing so. Cinder then says of any one volume that it is not
    /// found.
    pub fn set_forbidden(&self, forbidden: bool) {
        self.now().forbidden = forbidden;
    }

    /// Adds a running server. Names need not be unique.
    pub fn add_server(&self, spec: ServerSpec) -> Server {
        let name = spec.name.clone();
        let id = self.now().model.add_server(spec).id.clone();
        Server { provider_id: format!("openstack:///{id}"), id, name }
    }

    /// Frees its volumes in Cinder. If its host is down, that is all: the guest runs on and can still write to them.
    pub fn delete_server(&self, server: &str) -> Result<(), ApiError> {
        self.now().model.delete_server(server)
    }

    /// Makes the actions of deleted servers unreadable, as `nova-manage db archive_deleted_rows` does.
    pub fn archive_deleted_servers(&self) {
        self.now().model.deleted_servers.clear();
    }

    /// A server without memory keeps its volumes but is cut off from their data, and gets new devices when it runs.
    pub fn set_server_status(&self, server: &str, status: ServerStatus) -> Result<(), ApiError> {
        let model = &mut self.now().model;
        let row = model.server_mut(server)?;
        let action = match (row.status, status) {
            (_, ServerStatus::Shutoff) => Some("stop"),
            (_, ServerStatus::ShelvedOffloaded) => Some("shelve"),
            (ServerStatus::Shutoff, _) => Some("start"),
            (ServerStatus::ShelvedOffloaded, _) => Some("unshelve"),
            _ => None,
        };
        action.into_iter().for_each(|action| row.record_past_action(action, true));
        model.set_server_status(server, status)
    }

    /// The server's status, or `None` if it is gone. One that is still stopping is active.
    pub fn server_status(&self, server: &str) -> Option<ServerStatus> {
        self.now().model.server(server).ok().map(|server| server.status)
    }

    /// Whether the server's programs run, or could resume.
    pub fn has_memory(&self, server: &str) -> bool {
        self.now().model.server_even_if_deleted(server).is_ok_and(|server| server.status.has_memory())
    }

    pub fn set_locked(&self, server: &str, locked: bool) -> Result<(), ApiError> {
        self.now().model.server_mut(server).map(|server| server.locked = locked)
    }

    /// Takes the server's host down, or brings it up. Until the host is up again, a detach is refused, an attach gets
    /// no answer, and a stop or anything else that was accepted makes no progress. The guest runs on.
    pub fn set_host_down(&self, server: &str, down: bool) -> Result<(), ApiError> {
        self.now().model.server_mut(server).map(|server| server.host_down = down)
    }

    pub fn add_volume_type(&self, name: &str, multiattach: bool) {
        self.now().model.add_type(name.into(), multiattach);
    }

    /// Adds an available volume and returns its id. Names need not be unique.
    pub fn add_volume(&self, spec: VolumeSpec) -> String {
        self.now().model.add_volume(spec)
    }

    /// Refused where Cinder would refuse it.
    pub fn delete_volume(&self, volume: &str) -> Result<(), ApiError> {
        let model = &mut self.now().model;
        model.delete_volume(volume)?;
        model.tasks.pop();
        model.remove_volume(volume);
        Ok(())
    }

    /// Sets the volume's status and nothing else, as an administrator's reset does.
    pub fn set_volume_status(&self, volume: &str, status: &str) -> Result<(), ApiError> {
        self.now().model.volume_mut(volume).map(|volume| volume.set_status(status))
    }

    /// Makes an attachment in Cinder that Nova knows nothing of, and returns its id.
    pub fn reserve(&self, server: &str, volume: &str) -> Result<String, ApiError> {
        self.now().model.reserve(server, volume)
    }

    /// Leaves a complete attachment in Cinder alone, with the volume `in-use`. The server need not exist.
    pub fn strand(&self, server: &str, volume: &str) -> Result<String, ApiError> {
        let model = &mut self.now().model;
        let (id, row) = (model.reserve(server, volume)?, model.volume_mut(volume)?);
        for record in row.records.iter_mut().filter(|record| record.id == id) {
            (record.status, record.connected) = ("attached", Some(("/dev/vdb".into(), jiff::Timestamp::now())));
        }
        row.set_status("in-use");
        Ok(id)
    }

    pub fn attach(&self, server: &str, volume: &str) -> Result<(), ApiError> {
        self.now().model.attach(server, volume, true, None)
    }

    pub fn detach(&self, server: &str, volume: &str) -> Result<(), ApiError> {
        self.now().model.detach(server, volume, None)
    }

    pub fn volume(&self, volume: &str) -> Option<Volume> {
        self.now().model.volume(volume).ok().map(Volume::of)
    }

    /// The volumes, oldest first.
    pub fn volumes(&self) -> Vec<Volume> {
        self.now().model.volumes.iter().map(Volume::of).collect()
    }

    pub fn snapshot(&self, snapshot: &str) -> Option<Snapshot> {
        self.now().model.snapshot(snapshot).ok().map(Snapshot::of)
    }

    /// The snapshots, oldest first.
    pub fn snapshots(&self) -> Vec<Snapshot> {
        self.now().model.snapshots.iter().map(Snapshot::of).collect()
    }

    /// Whether the hypervisor has the volume attached, whatever Nova and Cinder say.
    pub fn is_attached(&self, server: &str, volume: &str) -> bool {
        self.now().model.server_even_if_deleted(server).is_ok_and(|server| server.has(volume))
    }

    /// The servers that really have the volume, oldest first.
    pub fn holders(&self, volume: &str) -> Vec<String> {
        let model = &self.now().model;
        let servers = model.deleted_servers.iter().chain(&model.servers);
        servers.filter(|server| server.has(volume)).map(|server| server.id.clone()).collect()
    }

    /// The volumes that the server really has, in the order of their attaching.
    pub fn volumes_on(&self, server: &str) -> Vec<String> {
        let service = self.now();
        let mappings = service.model.server(server).into_iter().flat_map(|server| &server.mappings);
        mappings.filter(|mapping| mapping.plugged).map(|mapping| mapping.volume.clone()).collect()
    }

    /// The file that holds a volume's or a snapshot's data. `None` without [`Options::backing`].
    pub fn volume_file(&self, volume: &str) -> Option<PathBuf> {
        self.now().model.guests.as_ref().map(|guests| guests.file(volume))
    }

    /// The folder that stands for the server's `/dev`. `None` without [`Options::backing`].
    pub fn dev_root(&self, server: &str) -> Option<PathBuf> {
        self.now().model.guests.as_ref().map(|guests| guests.dev_root(server))
    }

    /// Where files and devices could not be made to follow the model. A test should fail on any.
    pub fn backing_failures(&self) -> Vec<String> {
        self.now().model.guests.as_ref().map(|guests| guests.failures.clone()).unwrap_or_default()
    }

    /// The newest 100,000 real attaches and detaches, oldest first. For a LUN they have the place of Nova's name for
    /// the device, in which `vdb` is 1.
    pub fn history(&self) -> Vec<crate::Moment> {
        self.now().model.history.to_vec()
    }

    /// The newest 100,000 calls, oldest first.
    pub fn journal(&self) -> Vec<Call> {
        self.now().journal.to_vec()
    }

    /// Returns the journal and empties it.
    pub fn drain_journal(&self) -> Vec<Call> {
        self.now().journal.drain()
    }

    /// Arms a fault. Dropping the handle leaves it armed.
    pub fn inject(&self, fault: Fault) -> Injected {
        let world = self.clone();
        self.now().faults.add(fault, move |id| world.now().release(id))
    }

    /// Releases every fault.
    pub fn clear_faults(&self) {
        let mut service = self.now();
        service.faults.ids().into_iter().for_each(|fault| service.release(fault));
    }
}

impl Volume {
    fn of(row: &VolumeRow) -> Self {
        Self {
            id: row.id.clone(),
            name: row.name.clone().unwrap_or_default(),
            size_gib: row.size,
            status: row.status.clone(),
            volume_type: row.kind.name.clone(),
            zone: row.zone.clone(),
            multiattach: row.kind.multiattach,
            metadata: row.metadata.clone(),
            snapshot_id: row.snapshot_id.clone(),
            source_volid: row.source_volid.clone(),
            records: row.records.iter().map(|record| record.id.clone()).collect(),
        }
    }
}

impl Snapshot {
    fn of(row: &SnapshotRow) -> Self {
        Self {
            id: row.id.clone(),
            name: row.name.clone().unwrap_or_default(),
            volume_id: row.volume.clone(),
            size_gib: row.size,
            status: row.status.into(),
            metadata: row.metadata.clone(),
        }
    }
}
