//! The cloud as one controller meets it: calls that take time, fail, and land without a reply or after it.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use diskmoor_cloud::{Cloud, Secrets};
use diskmoor_core::{
    capabilities::{Capabilities, Growth},
    cloud::{CloudError, Code, Disk, Entry, ErrorKind, Health, Power, Priority, Update, Vm},
    ids::{DiskId, Lun, VmId},
    order::{Blueprint, Order, Resize, Resized},
    snapshot::{Snapshot, SnapshotOrder},
    view::Attributes,
};
use tokio::time::sleep;

use super::{Fabric, disks, error};
use crate::{
    weather::Fault,
    world::{CLOUD_TIMEOUT, Shared, World, land_later, trace},
};

pub(crate) struct Client {
    shared: Shared,
    process: usize,
    force_detach: bool,
    names_disks: bool,
    slots: u8,
}

fn unanswered() -> CloudError {
    error(ErrorKind::Uncertain, Code::Unavailable, "there was no answer")
}

impl Client {
    pub(crate) fn new(shared: &Shared, process: usize, cloud: &Fabric) -> Self {
        let Fabric { force_detach, names_disks, slots, .. } = *cloud;
        Self { shared: shared.clone(), process, force_detach, names_disks, slots }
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

    /// `sent` sees the world as the request leaves, and `land` as it arrives.
    async fn write<T>(
        &self,
        may_be_late: bool,
        sent: impl FnOnce(&mut World),
        land: impl FnOnce(&mut World) -> Result<T, CloudError> + Send + 'static,
    ) -> Result<T, CloudError> {
        {
            let mut world = self.shared.lock();
            world.survives(self.process);
            self.admit(&mut world)?;
            world.history.last_write = world.now();
            sent(&mut world);
            if may_be_late && world.strikes(Fault::LateCall) {
                let delay = world.millis(1..CLOUD_TIMEOUT.as_millis() as u64 - 2_000);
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
    Some(Disk { id: id.clone(), holders, max_shares, publish_context, traits })
}

fn show_vm(world: &World, id: &VmId) -> Option<Vm> {
    let vm = world.cloud.vms.get(id.name())?;
    let health = match (vm.deleting, vm.is_busy(), vm.failed) {
        (true, ..) => Health::Deleting,
        (_, true, _) => Health::Busy,
        (_, _, true) => Health::Failed,
        _ => Health::Settled,
    };
    let entry = |(disk, &(lun, leaving)): (&String, &(u8, bool))| Entry {
        disk: Some(DiskId::new(disk)),
        lun: Some(Lun::new(lun)),
        leaving,
    };
    let entries = vm.model.iter().map(entry).collect();
    Some(Vm { id: id.clone(), unique_id: vm.unique_id.clone(), health, entries, size: None })
}

fn describe(update: &Update) -> String {
    let attaches = update.attach.iter().map(|it| format!("attach {} at LUN {}", it.disk.id, it.lun));
    let detaches = update.detach.iter().map(|it| format!("{}detach {}", if it.force { "force-" } else { "" }, it.disk));
    Vec::from_iter(attaches.chain(detaches)).join(", ")
}

#[async_trait]
impl Cloud for Client {
    fn capabilities(&self) -> Capabilities {
        let (force_detach, growth) = (self.force_detach, Growth::Online);
        Capabilities { batch_size: 4, force_detach, clone: true, snapshot: true, growth, ..Capabilities::BASIC }
    }

    fn disk_id(&self, handle: &str) -> Result<DiskId, CloudError> {
        Ok(DiskId::new(handle))
    }

    fn vm_id(&self, provider_id: &str) -> Result<VmId, CloudError> {
        Ok(VmId::new(provider_id))
    }

    async fn find_vm(&self, node_id: &str, _: Priority) -> Result<Option<VmId>, CloudError> {
        self.read(|world| world.cloud.vms.contains_key(node_id).then(|| vm_id(node_id))).await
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

    async fn survey(&self, ids: &[VmId]) -> Vec<(VmId, Result<Option<Vm>, CloudError>)> {
        let all = self.read(|world| ids.iter().map(|id| (id.clone(), Ok(show_vm(world, id)))).collect()).await;
        all.unwrap_or_else(|error| ids.iter().map(|id| (id.clone(), Err(error.clone()))).collect())
    }

    async fn slots(&self, _: &Vm) -> Option<u32> {
        Some(self.slots.into())
    }

    fn update_delay(&self, _: &VmId, _: Priority) -> Duration {
        Duration::ZERO
    }

    async fn update(&self, vm: &Vm, update: &Update, _: Priority) -> Result<(), CloudError> {
        let waiting = Arc::new(());
        let sent = |world: &mut World| {
            let detached = update.detach.iter().filter(|it| !it.force).map(|it| &it.disk);
            let disks = update.attach.iter().map(|it| &it.disk.id).chain(detached);
            world.history.updating.extend(disks.map(|disk| (disk.to_string(), Arc::downgrade(&waiting))));
            trace!(world, "Controller({}): update {}: {}", self.process, vm.id, describe(update));
            world.check_update(vm.id.name(), update);
        };
        let (shared, id, request) = (self.shared.clone(), vm.id.clone(), update.clone());
        let ending = self.write(true, sent, move |world| world.begin_update(&shared, id.name(), &request)).await?;
        let result =
            ending.await.unwrap_or_else(|_| Err(error(ErrorKind::Uncertain, Code::Aborted, "it was cut short")));
        self.travel().await;
        result
    }

    async fn power(&self, id: &VmId, _: Priority) -> Result<Option<Power>, CloudError> {
        self.read(|world| {
            world.cloud.vms.get(id.name()).map(|vm| Power { unique_id: vm.unique_id.clone(), off: vm.off })
        })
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
        self.write(true, |world| world.check_power_off(id.name()), stop).await
    }

    fn sharing_obstacle(&self, _: &Attributes) -> Option<String> {
        None
    }

    fn design(&self, order: &Order) -> Result<Blueprint, CloudError> {
        Ok(disks::blueprint(order, if self.names_disks { String::new() } else { format!("/disks/{}", order.pv) }))
    }

    async fn create_disk(
        &self,
        order: &Order,
        handle: &str,
        _: &Secrets,
        _: Priority,
    ) -> Result<Blueprint, CloudError> {
        let (order, handle) = (order.clone(), handle.to_owned());
        self.write(!self.names_disks, |_| {}, move |world| world.create_disk(&order, &handle)).await
    }

    async fn delete_disk(
        &self,
        id: &DiskId,
        made_for: Option<&str>,
        _: &Secrets,
        _: Priority,
    ) -> Result<(), CloudError> {
        let (id, made_for) = (id.clone(), made_for.map(String::from));
        self.write(true, |_| {}, move |world| world.delete_disk(id.as_str(), made_for.as_deref())).await
    }

    async fn resize_disk(&self, id: &DiskId, resize: &Resize, _: &Secrets, _: Priority) -> Result<Resized, CloudError> {
        let (disk, bytes) = (id.clone(), resize.required_bytes);
        self.write(true, |world| world.check_resize(id.as_str()), move |world| world.resize_disk(disk.as_str(), bytes))
            .await
    }

    async fn create_snapshot(&self, order: &SnapshotOrder, _: &Secrets, _: Priority) -> Result<Snapshot, CloudError> {
        if let Some(snapshot) = self.read(|world| world.snapshot(&disks::handle_of(order))).await? {
            return Ok(snapshot);
        }
        if order.known.is_some() {
            return Err(error(ErrorKind::Final, Code::NotFound, "the snapshot is gone"));
        }
        let order = order.clone();
        self.write(true, |_| {}, move |world| world.create_snapshot(&order)).await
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
        self.write(true, |_| {}, delete).await
    }
}
