//! The test's side of the cloud: set it up, disturb it, and ask what is really so.
//!
//! Nothing here counts against a bucket or appears in the journal. VMs and disks are named by resource id,
//! in any case.

use std::{
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::{Mutex, MutexGuard};

use crate::{
    Attachment, Call, DiskSpec, Error, EventType, Fault, Injected, LOCATION, Moment, Options, Power, Profile, Result,
    Snapshot, Vm, VmModel, VmSpec, id::Id, identity::Credential, model::ImageSpec, rest::Service,
};

/// A cheap handle on the emulated cloud. [`Emulator`](crate::Emulator) dereferences to it.
#[derive(Clone)]
pub struct World(Arc<Mutex<Service>>);

fn id(text: impl AsRef<str>) -> Id {
    Id::new(text.as_ref())
}

impl World {
    pub(crate) fn new(service: Service) -> Self {
        Self(Arc::new(Mutex::new(service)))
    }

    /// The cloud, brought up to the present.
    pub(crate) fn now(&self) -> MutexGuard<'_, Service> {
        let mut service = self.0.lock();
        service.model.advance(Instant::now());
        service
    }

    /// Changes any option. Running operations keep the timing that they started with.
    pub fn configure(&self, change: impl FnOnce(&mut Options)) {
        change(&mut self.now().model.options);
    }

    pub fn set_profile(&self, profile: Profile) {
        self.configure(|options| options.profile = profile);
    }

    /// Adds a running VM with no data disks. A VM that already has the name is deleted first.
    pub fn add_vm(&self, spec: VmSpec) -> Vm {
        self.now().model.add_vm(spec)
    }

    /// Adds a disk and returns its id. A disk that already has the name takes the new spec and keeps its holders.
    pub fn add_disk(&self, spec: DiskSpec) -> String {
        self.now().model.add_disk(spec).to_string()
    }

    /// What the disk is now, or `None` if it is gone.
    pub fn disk_spec(&self, disk: impl AsRef<str>) -> Option<DiskSpec> {
        self.now().model.disks.get(&id(disk)).map(|disk| disk.spec.clone())
    }

    pub fn vm(&self, vm: impl AsRef<str>) -> Option<Vm> {
        self.now().model.vms.get(&id(vm)).map(|vm| vm.names())
    }

    /// Deletes the VM at once and frees its disks.
    pub fn delete_vm(&self, vm: impl AsRef<str>) -> Result<()> {
        let (mut service, vm) = (self.now(), id(vm));
        service.model.remove_vm(&vm)?;
        service.model.release_disks(&vm);
        Ok(())
    }

    /// Holds the VM in `Deleting`: it keeps its disks and refuses updates. Finish with [`Self::delete_vm`].
    pub fn begin_deleting_vm(&self, vm: impl AsRef<str>) -> Result<()> {
        Ok(self.now().model.begin_deleting_vm(&id(vm))?)
    }

    /// Deletes the VM, but its disks still name it in `managedBy`, and count it as a holder, until
    /// [`Self::release_disks`].
    pub fn delete_vm_keeping_disks(&self, vm: impl AsRef<str>) -> Result<()> {
        self.now().model.remove_vm(&id(vm))?;
        Ok(())
    }

    /// Frees the disks that still name a deleted VM.
    pub fn release_disks(&self, vm: impl AsRef<str>) {
        self.now().model.release_disks(&id(vm));
    }

    /// Deletes the VM and makes another under its name, with a new `vmId` and no disks.
    pub fn replace_vm(&self, vm: impl AsRef<str>) -> Result<Vm> {
        let mut service = self.now();
        let spec = service.model.vm(&id(vm))?.spec.clone();
        Ok(service.model.add_vm(spec))
    }

    /// The VM shows `Failed` until an update succeeds.
    pub fn mark_vm_failed(&self, vm: impl AsRef<str>) -> Result<()> {
        self.now().model.vm_mut(&id(vm))?.failed = true;
        Ok(())
    }

    /// Takes effect at once. A VM that is off keeps its disks attached but is cut off from their data, and gets new
    /// devices when it runs again. A hibernated one is not cut off, since its writers can resume.
    pub fn set_power(&self, vm: impl AsRef<str>, power: Power) -> Result<()> {
        Ok(self.now().model.set_power(&id(vm), power)?)
    }

    /// Lists an event among the Scheduled Events of the VM and its scale set. It counts as started once `notice` has passed.
    pub fn schedule_event(&self, vm: impl AsRef<str>, event_type: EventType, notice: Duration) -> Result<()> {
        Ok(self.now().model.schedule_event(&id(vm), event_type, notice)?)
    }

    /// Takes the VM's Scheduled Events off the list.
    pub fn end_events(&self, vm: impl AsRef<str>) {
        self.now().model.end_events(&id(vm));
    }

    /// The VM's power state, or `None` if it is gone. One that is still stopping is running.
    pub fn power(&self, vm: impl AsRef<str>) -> Option<Power> {
        self.now().model.vms.get(&id(vm)).map(|vm| vm.power)
    }

    /// Waits until the VM is stopped, deallocated or gone, by whatever route. It watches from the call on, so a stop
    /// is not missed if the VM starts again.
    pub fn powered_off(&self, vm: impl AsRef<str>) -> impl Future<Output = ()> + Send + 'static {
        let service = self.now();
        let stopped = service.model.vms.get(&id(vm)).filter(|vm| !vm.power.is_off()).map(|vm| vm.stopped.subscribe());
        async move {
            if let Some(mut stopped) = stopped {
                // An error means that the VM is gone.
                let _ = stopped.changed().await;
            }
        }
    }

    /// Leaves the VM `Failed` and listing a disk that no longer exists, as [`Self::delete_disk`] does during an attach.
    /// Every update then gets a 404, until a whole list leaves the disk out.
    pub fn delete_disk_while_attaching(&self, vm: impl AsRef<str>, disk: impl AsRef<str>) -> Result<()> {
        Ok(self.now().model.delete_disk_while_attaching(&id(vm), &id(disk))?)
    }

    /// Deletes a disk that has no holder. A VM that is only attaching it does not count as one.
    pub fn delete_disk(&self, disk: impl AsRef<str>) -> Result<()> {
        Ok(self.now().model.remove_disk(&id(disk))?)
    }

    /// Takes an incremental snapshot at once, as someone else would have, and returns its id.
    pub fn add_snapshot(&self, name: &str, disk: impl AsRef<str>) -> Result<String> {
        let source = id(disk);
        let snapshot = Id::compute(source.group(), &format!("snapshots/{name}"));
        let (tags, settings) = Default::default();
        let spec =
            ImageSpec { source, location: LOCATION, incremental: true, instant_access_minutes: None, tags, settings };
        self.now().model.add_snapshot(&snapshot, spec)?;
        Ok(snapshot.to_string())
    }

    pub fn snapshots(&self) -> Vec<Snapshot> {
        let model = &self.now().model;
        model.snapshots.values().map(|snapshot| snapshot.summary(model.now)).collect()
    }

    pub fn snapshot(&self, snapshot: impl AsRef<str>) -> Option<Snapshot> {
        let model = &self.now().model;
        model.snapshots.get(&id(snapshot)).map(|snapshot| snapshot.summary(model.now))
    }

    /// The `completionPercent` of the snapshot or disk stays at this. Below 100 a snapshot is not ready.
    pub fn set_completion(&self, snapshot: impl AsRef<str>, percent: u8) -> Result<()> {
        Ok(self.now().model.set_completion(&id(snapshot), percent.into())?)
    }

    pub fn delete_snapshot(&self, snapshot: impl AsRef<str>) {
        self.now().model.remove_snapshot(&id(snapshot));
    }

    /// Attaches at once, as someone else would have, and returns the LUN: the lowest that was free.
    pub fn attach(&self, vm: impl AsRef<str>, disk: impl AsRef<str>) -> Result<u32> {
        Ok(self.now().model.attach_out_of_band(&id(vm), &id(disk), None)?)
    }

    /// Attaches as [`Self::attach`] does, at a given LUN.
    pub fn attach_at(&self, vm: impl AsRef<str>, disk: impl AsRef<str>, lun: u32) -> Result<()> {
        self.now().model.attach_out_of_band(&id(vm), &id(disk), Some(lun))?;
        Ok(())
    }

    /// Detaches at once, as someone else would have.
    pub fn detach(&self, vm: impl AsRef<str>, disk: impl AsRef<str>) -> Result<()> {
        Ok(self.now().model.detach_out_of_band(&id(vm), &id(disk))?)
    }

    /// Every real attachment, whatever the models and the REST views say.
    pub fn attachments(&self) -> Vec<Attachment> {
        self.now().model.fabric.all().collect()
    }

    /// Where the disk is really attached, oldest first.
    pub fn holders(&self, disk: impl AsRef<str>) -> Vec<Attachment> {
        self.now().model.fabric.of_disk(&id(disk)).collect()
    }

    /// What is really attached to the VM, by LUN.
    pub fn disks_on(&self, vm: impl AsRef<str>) -> Vec<Attachment> {
        let mut disks = self.attachments();
        disks.retain(|attachment| attachment.vm.eq_ignore_ascii_case(vm.as_ref()));
        disks.sort_by_key(|attachment| attachment.lun);
        disks
    }

    pub fn is_attached(&self, vm: impl AsRef<str>, disk: impl AsRef<str>) -> bool {
        self.now().model.fabric.connects(&id(vm), &id(disk))
    }

    pub fn disk_exists(&self, disk: impl AsRef<str>) -> bool {
        self.now().model.disks.contains_key(&id(disk))
    }

    /// The file that holds the disk's data. `None` without [`Options::backing`].
    pub fn disk_file(&self, disk: impl AsRef<str>) -> Option<PathBuf> {
        self.now().model.fabric.backing.as_ref().map(|backing| backing.disk_file(&id(disk)))
    }

    /// The folder that stands for the VM's `/dev`. `None` without [`Options::backing`].
    pub fn dev_root(&self, vm: impl AsRef<str>) -> Option<PathBuf> {
        self.now().model.fabric.backing.as_ref().map(|backing| backing.dev_root(&id(vm)))
    }

    /// Where files and devices could not be made to follow the model. A test should fail on any.
    pub fn backing_failures(&self) -> Vec<String> {
        self.now().model.fabric.backing.as_ref().map(|backing| backing.failures.clone()).unwrap_or_default()
    }

    /// What the VM is meant to have, or `None` if it is gone.
    pub fn vm_model(&self, vm: impl AsRef<str>) -> Option<VmModel> {
        self.now().model.vms.get(&id(vm)).map(|vm| vm.model())
    }

    /// The newest 100,000 real attaches and detaches, oldest first.
    pub fn history(&self) -> Vec<Moment> {
        self.now().model.fabric.history.to_vec()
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
        for fault in service.faults.ids() {
            service.release(fault);
        }
    }

    /// The secret of [`CLIENT_ID`](crate::CLIENT_ID), which is new at each start.
    pub fn client_secret(&self) -> String {
        self.now().identity.first_secret.clone()
    }

    pub fn register_secret(&self, client_id: &str, secret: &str) {
        self.now().identity.register(client_id, Credential::Secret(secret.into()));
    }

    /// Accepts this text as the client's assertion, in place of the one registered before.
    pub fn register_federated_token(&self, client_id: &str, token: &str) {
        self.now().identity.register(client_id, Credential::Federated(token.into()));
    }

    /// Accepts PS256 assertions signed with the key of this certificate, given as PEM or DER.
    pub fn register_certificate(&self, client_id: &str, certificate: &[u8]) -> Result<()> {
        let certificate = crate::assertion::Certificate::parse(certificate).ok_or(Error::BadCertificate)?;
        self.now().identity.register(client_id, Credential::Certificate(certificate));
        Ok(())
    }

    /// Adds a user-assigned identity to the IMDS-style endpoint. The system-assigned one is always there.
    pub fn register_managed_identity(&self, client_id: &str, resource_id: &str) {
        self.now().identity.register(client_id, Credential::Managed { resource_id: resource_id.into() });
    }

    /// The access tokens that have been issued, with those that expired in the last day.
    pub fn tokens(&self) -> Vec<String> {
        self.now().identity.tokens()
    }

    /// Every token issued so far now gets 401 `ExpiredAuthenticationToken`.
    pub fn expire_tokens(&self) {
        let mut service = self.now();
        let now = service.model.now;
        service.identity.expire_tokens(now);
    }
}
