//! What Nova's API accepts, and what happens to servers behind its back.

use jiff::Timestamp;

use super::{Action, Mapping, Model, ServerRow, new_id, task::Work};
use crate::{
    Moment, MomentKind,
    openstack::{
        ApiError, ServerSpec,
        ServerStatus::{self, Active, Error, Paused, ShelvedOffloaded, Shutoff},
        VolumeSpec,
        error::Answer,
    },
};

const TAKES_VOLUMES: &[ServerStatus] = &[Active, Paused, Shutoff, ShelvedOffloaded];

impl ServerRow {
    fn allows(&self, action: &str, states: &[ServerStatus]) -> Answer<()> {
        let state = match self.task_state {
            _ if self.locked => return Err(ApiError::new(409, format!("Instance {} is locked", self.id))),
            _ if !states.contains(&self.status) => format!("vm_state {}", self.status.names().1),
            Some(task) => format!("task_state {task}"),
            None => return Ok(()),
        };
        Err(ApiError::new(409, format!("Cannot '{action}' instance {} while it is in {state}", self.id)))
    }

    fn record_action(&mut self, name: &'static str, request: &str) {
        let started = Timestamp::now();
        self.actions.push(Action { name, request: request.into(), started, begun: false, outcome: None });
    }

    /// Records someone else's action, which the host has either finished or never heard of.
    pub fn record_past_action(&mut self, name: &'static str, by_host: bool) {
        let (request, started) = (format!("req-{}", new_id()), Timestamp::now());
        self.actions.push(Action {
            name,
            request,
            started,
            begun: by_host,
            outcome: by_host.then_some((true, started)),
        });
    }
}

impl Model {
    pub fn add_server(&mut self, spec: ServerSpec) -> &ServerRow {
        let (id, boot_volume) = (new_id(), spec.boot_volume);
        let row = ServerRow {
            id: id.clone(),
            spec,
            status: Active,
            task_state: None,
            locked: false,
            host_down: false,
            created: Timestamp::now(),
            mappings: Vec::new(),
            had: Vec::new(),
            actions: Vec::new(),
        };
        self.with_guests(|guests| guests.add_server(&row));
        self.servers.push(row);
        if boot_volume {
            let volume = self.add_volume(VolumeSpec { name: None, ..VolumeSpec::new("") });
            self.volume_mut(&volume).expect("it was just added").bootable = true;
            let work = self.map(&id, &volume, 0).expect("a new volume is available");
            self.finish(work);
        }
        self.server(&id).expect("it was just added")
    }

    /// Where there is no host to ask, Nova's API makes a local delete: it changes only its own and Cinder's records.
    pub fn delete_server(&mut self, id: &str) -> Answer<()> {
        self.tasks.retain(|task| task.server() != Some(id));
        let server = self.server_mut(id)?;
        server.record_past_action("delete", !server.host_down && server.status != ShelvedOffloaded);
        let records = Vec::from_iter(server.mappings.iter().map(|it| (it.volume.clone(), it.record.clone())));
        if !server.host_down {
            (server.status, server.mappings) = (Shutoff, Vec::new());
        }
        for (volume, record) in records {
            if let Ok(volume) = self.volume_mut(&volume) {
                volume.remove_record(&record);
            }
        }
        self.show_devices(id);
        self.deleted_servers.extend(self.servers.extract_if(.., |server| server.id == id));
        Ok(())
    }

    pub fn set_server_status(&mut self, id: &str, status: ServerStatus) -> Answer<()> {
        let server = self.server_mut(id)?;
        let shelved = status == ShelvedOffloaded;
        let moves = shelved != (std::mem::replace(&mut server.status, status) == ShelvedOffloaded);
        let mut records = Vec::new();
        for mapping in server.mappings.iter_mut().filter(|_| moves) {
            (mapping.plugged, mapping.named) = (!shelved, true);
            records.push((mapping.volume.clone(), mapping.record.clone()));
        }
        for (volume, id) in records {
            let Ok(volume) = self.volume_mut(&volume) else { continue };
            for record in volume.records.iter_mut().filter(|record| record.id == id) {
                record.status = if shelved { "reserved" } else { "attached" };
            }
            volume.follow_records();
        }
        self.show_devices(id);
        Ok(())
    }

    /// Brings the guest's devices and the history in line with what the hypervisor has.
    pub(super) fn show_devices(&mut self, id: &str) {
        let Some(server) = self.servers.iter_mut().find(|row| row.id == id) else { return };
        let has = server.mappings.iter().filter(|it| it.plugged).map(|it| (it.volume.clone(), it.slot)).collect();
        let (had, has) = (&std::mem::replace(&mut server.had, has), &server.had);
        for (kind, these, others) in [(MomentKind::Detached, had, has), (MomentKind::Attached, has, had)] {
            for (disk, slot) in these.iter().filter(|link| !others.contains(link)).cloned() {
                self.history.push(Moment { at: self.now, kind, disk, vm: id.into(), lun: slot as u32 });
            }
        }
        if let Some(guests) = &mut self.guests {
            guests.follow(server);
        }
    }

    /// Nova asks the host for a device name before it answers an attach, and a host does one thing at a time for a
    /// server.
    pub fn attach_has_to_wait(&self, server: &str, volume: &str) -> bool {
        let busy = self.tasks.iter().any(|task| task.server() == Some(server));
        self.check_attach(server, volume).is_ok_and(|row| row.status != ShelvedOffloaded && (busy || row.host_down))
    }

    fn check_attach(&self, server: &str, volume: &str) -> Answer<&ServerRow> {
        let row = self.server(server)?;
        row.allows("attach_volume", TAKES_VOLUMES)?;
        let shared = self.volume(volume)?.kind.multiattach;
        let listing = self.servers.iter().filter(|row| row.mapping(volume).is_ok());
        let listing: Vec<_> = listing.map(|row| row.id.as_str()).collect();
        if !shared && !listing.is_empty() {
            let reason = format!("volume {volume} is already attached to instances: {}", listing.join(" "));
            Err(ApiError::invalid_volume(reason))
        } else if listing.contains(&server) {
            Err(ApiError::invalid_volume(format!("volume {volume} already attached")))
        } else if shared && row.status == ShelvedOffloaded {
            Err(ApiError::new(400, "Attaching multiattach volumes is not supported for shelved-offloaded instances."))
        } else {
            Ok(row)
        }
    }

    /// Attaches a volume. With no `request`, that is someone else's doing and is done at once.
    pub fn attach(&mut self, server: &str, volume: &str, knows_shared: bool, request: Option<&str>) -> Answer<()> {
        let (row, disk) = (self.check_attach(server, volume)?, self.volume(volume)?);
        let (limit, shelved) = (self.options.disks_per_server, row.status == ShelvedOffloaded);
        let slot =
            (1..limit).find(|slot| row.mappings.iter().all(|mapping| mapping.slot != *slot)).ok_or_else(|| {
                let what =
                    format!("The maximum allowed number of disk devices ({limit}) to attach to a single instance");
                ApiError::new(403, format!("{what} has been exceeded."))
            })?;
        if !self.options.cross_zone_attach && row.spec.zone != disk.zone {
            return Err(ApiError::invalid_volume(format!(
                "Instance {server} and volume {volume} are not in the same availability_zone. Instance is in {}. \
                 Volume is in {}",
                row.spec.zone, disk.zone
            )));
        }
        if disk.kind.multiattach && !knows_shared {
            let message = "Multiattach volumes are only supported starting with compute API version 2.60.";
            return Err(ApiError::new(400, message));
        }
        let work = self.map(server, volume, slot)?;
        self.hand_over(server, work, "attach_volume", request.filter(|_| !shelved))
    }

    fn map(&mut self, server: &str, volume: &str, slot: usize) -> Answer<Work> {
        let record = self.reserve(server, volume).map_err(|error| error.relayed())?;
        let row = self.server_mut(server)?;
        let named = row.status != ShelvedOffloaded;
        row.mappings.push(Mapping { id: new_id(), volume: volume.into(), record, slot, named, plugged: false });
        Ok(Work::Attach { server: server.into(), volume: volume.into() })
    }

    /// Detaches a volume. With no `request`, that is someone else's doing and is done at once.
    pub fn detach(&mut self, server: &str, volume: &str, request: Option<&str>) -> Answer<()> {
        let (row, disk) = (self.server(server)?, self.volume(volume)?);
        if row.mapping(volume)?.slot == 0 {
            return Err(ApiError::new(400, "Cannot detach a root device volume"));
        }
        row.allows("detach_volume", TAKES_VOLUMES)?;
        let shelved = row.status == ShelvedOffloaded;
        if row.host_down && !shelved {
            return Err(ApiError::new(409, "Service is unavailable at this time."));
        }
        if !shelved && (disk.status != "in-use" || !disk.is_attached()) {
            let reason = "Unable to detach volume. Volume status must be 'in-use' and attach_status must be 'attached' \
                          to detach.";
            return Err(ApiError::invalid_volume(ApiError::invalid_volume(reason).relayed().message));
        }
        self.volume_mut(volume)?.set_status("detaching");
        let work = Work::Detach { server: server.into(), volume: volume.into() };
        self.hand_over(server, work, "detach_volume", request.filter(|_| !shelved))
    }

    /// Starts or stops a server. The request is accepted even if the host is down.
    pub fn switch(&mut self, server: &str, on: bool, request: &str) -> Answer<()> {
        let row = self.server_mut(server)?;
        if row.status == ShelvedOffloaded && !row.locked {
            return Err(ApiError::new(409, format!("Instance {server} is not ready")));
        }
        let (action, from, task) =
            if on { ("start", &[Shutoff][..], "powering-on") } else { ("stop", &[Active, Error][..], "powering-off") };
        row.allows(action, from)?;
        row.task_state = Some(task);
        self.hand_over(server, Work::Switch { server: server.into(), on }, action, Some(request))
    }

    fn hand_over(&mut self, server: &str, work: Work, action: &'static str, request: Option<&str>) -> Answer<()> {
        match request {
            Some(request) => {
                self.server_mut(server)?.record_action(action, request);
                self.begin(work, Some(request.into()));
            }
            None => self.finish(work),
        }
        Ok(())
    }
}
