//! The cloud as one controller meets it: calls that take time, fail, and land without a reply or after it.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use diskmoor_cloud::{Cloud, Secrets};
use diskmoor_types::{
    Attributes, Capabilities, CloudError, Code, DataDisk, Disk, DiskId, ErrorKind, Expansion, Lun, Power, Priority,
    ProvisioningState, Resize, Resized, SizeLimits, Snapshot, SnapshotRequest, Update, Vm, VmId, VolumeRequest,
    VolumeSpec,
};
use tokio::time::sleep;

use super::{CloudState, disks, error, limits::UpdateBudget};
use crate::{
    fault_rates::Fault,
    world::{CLOUD_TIMEOUT, Shared, World, land_later, trace},
};

pub(crate) struct Client {
    shared: Shared,
    process: usize,
    force_detach: bool,
    names_disks: bool,
    slots: u8,
    budget: Option<UpdateBudget>,
}

/// How late any request but a disk's creation can land.
const IN_TIME: Duration = CLOUD_TIMEOUT.saturating_sub(Duration::from_secs(2));

fn unanswered() -> CloudError {
    error(ErrorKind::Uncertain, Code::Unavailable, "there was no answer")
}

impl Client {
    pub(crate) fn new(shared: &Shared, process: usize, cloud: &CloudState) -> Self {
        let CloudState { force_detach, names_disks, slots, limits_updates, .. } = *cloud;
        let budget = limits_updates.then(UpdateBudget::default);
        Self { shared: shared.clone(), process, force_detach, names_disks, slots, budget }
    }

    async fn travel(&self) {
        let time = self.shared.lock().millis(10..150);
        sleep(time).await;
    }

    fn admit(&self, world: &mut World) -> Result<(), CloudError> {
        if !world.leads(self.process) || world.strikes(Fault::FailedCall) {
            return Err(error(ErrorKind::Retryable, Code::Unavailable, "the cloud is not available"));
        }
        if world.strikes(Fault::Throttled) {
            let kind = ErrorKind::Throttled { retry_after: world.millis(1_000..15_000) };
            return Err(error(kind, Code::ResourceExhausted, "too many calls"));
        }
        Ok(())
    }

    async fn read<T>(&self, read: impl FnOnce(&World) -> T) -> Result<T, CloudError> {
        self.travel().await;
        let answer = {
            let mut world = self.shared.lock();
            self.admit(&mut world).map(|()| read(&world))
        };
        self.travel().await;
        answer
    }

    /// `sent` sees the world as the request leaves, and `land` as it arrives. One that gets no answer lands within `latest`.
    async fn write<T>(
        &self,
        latest: Duration,
        sent: impl FnOnce(&mut World),
        land: impl FnOnce(&mut World) -> Result<T, CloudError> + Send + 'static,
    ) -> Result<T, CloudError> {
        {
            let mut world = self.shared.lock();
            world.survives(self.process);
            self.admit(&mut world)?;
            world.history.last_write = world.now();
            sent(&mut world);
            if world.strikes(Fault::LateCall) {
                let delay = world.millis(1..latest.as_millis() as u64);
                land_later(&self.shared, &mut world, delay, |world| drop(land(world)));
                return Err(unanswered());
            }
        }
        self.travel().await;
        let answer = {
            let mut world = self.shared.lock();
            let answer = land(&mut world);
            if world.survives(self.process) && !world.strikes(Fault::LostCloudReply) {
                answer
            } else {
                Err(unanswered())
            }
        };
        self.travel().await;
        answer
    }
}

fn vm_id(name: &str) -> VmId {
    VmId::new(&format!("/vms/{name}"))
}

fn show_disk(world: &World, id: &DiskId) -> Option<Disk> {
    let max_shares = world.cloud.disks.get(id.as_str())?.max_shares;
    let holders = world.cloud.holders(id.as_str()).map(|name| vm_id(name)).collect();
    let (publish_context, traits) = Default::default();
    Some(Disk {
        id: id.clone(),
        attached_to: holders,
        max_shares,
        publish_context,
        backend_properties: traits,
        copy_percent: None,
    })
}

fn show_vm(world: &World, id: &VmId) -> Option<Vm> {
    let vm = world.shown_vm(id.name())?;
    let health = match (vm.deleting, vm.is_busy(), vm.failed) {
        (true, ..) => ProvisioningState::Deleting,
        (_, true, _) => ProvisioningState::Updating,
        (_, _, true) => ProvisioningState::Failed,
        _ => ProvisioningState::Succeeded,
    };
    let entry = |(disk, &(lun, leaving)): (&String, &(u8, bool))| DataDisk {
        disk: Some(DiskId::new(disk)),
        lun: Some(Lun::new(lun)),
        leaving,
    };
    let entries = vm.model.iter().map(entry).collect();
    Some(Vm {
        id: id.clone(),
        unique_id: vm.unique_id.clone(),
        provisioning_state: health,
        data_disks: entries,
        size: None,
        deletion_unconfirmed: false,
        backend_properties: Default::default(),
    })
}

fn describe(update: &Update) -> String {
    let attaches = update.attach.iter().map(|it| format!("attach {} at LUN {}", it.disk.id, it.lun));
    let detaches = update.detach.iter().map(|it| format!("{}detach {}", if it.force { "force-" } else { "" }, it.disk));
    Vec::from_iter(attaches.chain(detaches)).join(", ")
}

#[async_trait]
impl Cloud for Client {
    fn capabilities(&self) -> Capabilities {
        let (force_detach, growth) = (self.force_detach, Expansion::Online);
        Capabilities {
            batch_size: 4,
            force_detach,
            reservations: true,
            clone: true,
            snapshot: true,
            expansion: growth,
            ..Capabilities::BASIC
        }
    }

    fn disk_id(&self, handle: &str) -> Result<DiskId, CloudError> {
        Ok(DiskId::new(handle))
    }

    fn vm_id(&self, provider_id: &str) -> Result<VmId, CloudError> {
        Ok(VmId::new(provider_id))
    }

    async fn find_vm(&self, node_id: &str, _: Priority) -> Result<Option<VmId>, CloudError> {
        self.read(|world| world.shown_vm(node_id).map(|_| vm_id(node_id))).await
    }

    async fn disk(&self, id: &DiskId, _: Priority) -> Result<Option<Disk>, CloudError> {
        self.read(|world| show_disk(world, id)).await
    }

    async fn list_disks(&self, ids: &[DiskId]) -> Result<Vec<Disk>, CloudError> {
        self.read(|world| ids.iter().filter_map(|id| show_disk(world, id)).collect()).await
    }

    async fn vm(&self, id: &VmId, _: Priority) -> Result<Option<Vm>, CloudError> {
        self.read(|world| show_vm(world, id)).await
    }

    async fn list_vms(&self, ids: &[VmId]) -> Vec<(VmId, Result<Option<Vm>, CloudError>)> {
        let all = self.read(|world| ids.iter().map(|id| (id.clone(), Ok(show_vm(world, id)))).collect()).await;
        all.unwrap_or_else(|error| ids.iter().map(|id| (id.clone(), Err(error.clone()))).collect())
    }

    async fn size_limits(&self, _: &VmId, _: &str) -> Option<SizeLimits> {
        Some(SizeLimits::of_slots(self.slots.into()))
    }

    fn update_delay(&self, vm: &VmId, priority: Priority) -> Duration {
        self.budget.as_ref().map_or(Duration::ZERO, |budget| budget.delay(vm, priority))
    }

    async fn update(&self, vm: &Vm, update: &Update, priority: Priority) -> Result<(), CloudError> {
        if let Some(budget) = &self.budget {
            budget.spend(&vm.id, priority).await;
        }
        let waiting = Arc::new(());
        let sent = |world: &mut World| {
            let detached = update.detach.iter().filter(|it| !it.force).map(|it| &it.disk);
            let disks = update.attach.iter().map(|it| &it.disk.id).chain(detached);
            world.history.updating.extend(disks.map(|disk| (disk.to_string(), Arc::downgrade(&waiting))));
            trace!(world, "Controller({}): update {}: {}", self.process, vm.id, describe(update));
            world.check_update(vm.id.name(), update);
        };
        let (shared, id, request) = (self.shared.clone(), vm.id.clone(), update.clone());
        let (process, sent_at) = (self.process, self.shared.lock().now());
        let land = move |world: &mut World| {
            let ending = world.begin_update(&shared, id.name(), &request)?;
            world.check_landing(id.name(), &request, process, sent_at);
            Ok(ending)
        };
        let ending = self.write(IN_TIME, sent, land).await;
        if let (Some(budget), Err(CloudError { kind: ErrorKind::Throttled { retry_after }, .. })) =
            (&self.budget, &ending)
        {
            budget.pause(&vm.id, *retry_after);
        }
        let result =
            ending?.await.unwrap_or_else(|_| Err(error(ErrorKind::Uncertain, Code::Aborted, "it was cut short")));
        self.travel().await;
        result
    }

    async fn power(&self, id: &VmId, _: Priority) -> Result<Option<Power>, CloudError> {
        self.read(|world| world.shown_vm(id.name()).map(|vm| Power { unique_id: vm.unique_id.clone(), off: vm.off }))
            .await
    }

    async fn power_off(&self, id: &VmId, unique_id: Option<&str>, priority: Priority) -> Result<(), CloudError> {
        let meant = |power: &Power| !power.off && unique_id.is_none_or(|it| it == power.unique_id);
        if self.power(id, priority).await?.filter(meant).is_none() {
            return Ok(());
        }
        let name = id.name().to_owned();
        let stop = move |world: &mut World| {
            world.set_power(&name, false);
            Ok(())
        };
        self.write(IN_TIME, |world| world.check_power_off(id.name()), stop).await
    }

    fn sharing_obstacle(&self, _: &Attributes) -> Option<String> {
        None
    }

    fn resolve_volume(&self, wanted: &VolumeRequest) -> Result<VolumeSpec, CloudError> {
        Ok(disks::volume_spec(wanted, if self.names_disks { String::new() } else { format!("/disks/{}", wanted.pv) }))
    }

    async fn create_disk(
        &self,
        wanted: &VolumeRequest,
        handle: &str,
        _: &Secrets,
        _: Priority,
    ) -> Result<VolumeSpec, CloudError> {
        let (wanted, handle) = (wanted.clone(), handle.to_owned());
        let in_time_until = self.shared.lock().now() + IN_TIME;
        let create = move |world: &mut World| {
            let (is_very_late, disks_before) = (world.now() > in_time_until, world.cloud.disks.len());
            if is_very_late && world.history.unwatched.contains(&wanted.pv) {
                return Err(unanswered());
            }
            let made = world.create_disk(&wanted, &handle)?;
            if is_very_late && world.cloud.disks.len() > disks_before {
                world.history.made_very_late.insert(made.handle.clone());
            }
            Ok(made)
        };
        self.write(CLOUD_TIMEOUT * 4, |_| {}, create).await
    }

    async fn disks_made_for(&self, pv: &str, _: &str) -> Result<Vec<DiskId>, CloudError> {
        self.read(|world| {
            let marked = world.cloud.disks.iter().filter(|(_, disk)| disk.made_for.as_deref() == Some(pv));
            marked.map(|(handle, _)| DiskId::new(handle)).collect()
        })
        .await
    }

    async fn delete_disk(
        &self,
        id: &DiskId,
        made_for: Option<&str>,
        _: &Secrets,
        _: Priority,
    ) -> Result<(), CloudError> {
        let (id, made_for) = (id.clone(), made_for.map(String::from));
        self.write(IN_TIME, |_| {}, move |world| world.delete_disk(id.as_str(), made_for.as_deref())).await
    }

    async fn resize_disk(&self, id: &DiskId, resize: &Resize, _: &Secrets, _: Priority) -> Result<Resized, CloudError> {
        let (disk, bytes) = (id.clone(), resize.required_bytes);
        self.write(
            IN_TIME,
            |world| world.check_resize(id.as_str()),
            move |world| world.resize_disk(disk.as_str(), bytes),
        )
        .await
    }

    async fn create_snapshot(
        &self,
        wanted: &SnapshotRequest,
        _: &Secrets,
        _: Priority,
    ) -> Result<Snapshot, CloudError> {
        if let Some(snapshot) = self.read(|world| world.snapshot(&disks::handle_of(wanted))).await? {
            return Ok(snapshot);
        }
        if wanted.known.is_some() {
            return Err(error(ErrorKind::Final, Code::NotFound, "the snapshot is gone"));
        }
        let wanted = wanted.clone();
        self.write(IN_TIME, |_| {}, move |world| world.create_snapshot(&wanted)).await
    }

    async fn snapshot(&self, handle: &str, _: &Secrets, _: Priority) -> Result<Option<Snapshot>, CloudError> {
        self.read(|world| world.snapshot(handle)).await
    }

    async fn delete_snapshot(&self, handle: &str, _: &Secrets, _: Priority) -> Result<(), CloudError> {
        let handle = handle.to_owned();
        let delete = move |world: &mut World| {
            world.delete_snapshot(&handle);
            Ok(())
        };
        self.write(IN_TIME, |_| {}, delete).await
    }
}
