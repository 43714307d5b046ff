//! The OpenStack back end: Cinder volumes on Nova servers, with the rights of an ordinary member of one project.
//!
//! From the outside in: `inventory`, `attachment`, `power`, `deletion`, `provision`, `resize` and `snapshots` say what to ask;
//! `api` sends it and names what went wrong; `identity` gives it a token and an address.
//!
//! Internal to diskmoor: nothing here is stable between releases.

mod api;
mod attachment;
mod config;
mod deletion;
mod home;
mod identity;
mod ids;
mod inventory;
mod models;
mod pace;
mod power;
mod provision;
mod resize;
mod snapshots;
mod status;
#[cfg(test)]
mod tests;

use std::time::Duration;

use async_trait::async_trait;
use diskmoor_cloud::{Authority, Cloud, Secrets, traffic::Traffic};
use diskmoor_types::{
    Attributes, Capabilities, CloudError, Disk, DiskId, Expansion, Power, Priority, Resize, Resized, SizeLimits,
    Snapshot, SnapshotRequest, Update, Vm, VmId, VolumeRequest, VolumeSpec,
};

use crate::{
    api::{Api, Calls},
    home::Home,
    ids::Id,
    inventory::RootVolumes,
};

pub use crate::config::{Config, ConfigError, DEFAULT_CLUSTER, Environment};
pub mod check;

/// How long a call waits for an operation that it did not start. The server's other volumes wait meanwhile.
const WAIT_TIMEOUT: Duration = Duration::from_secs(8);

pub struct CinderCloud {
    api: Api,
    home: Home,
    roots: RootVolumes,
    cluster: String,
    region: Option<String>,
    attach_limit: Option<u32>,
    ignore_volume_zone: bool,
    with_topology: bool,
    wait_timeout: Duration,
}

impl CinderCloud {
    /// Makes no call: a token is fetched on first use. No request leaves without `authority`.
    pub fn new(config: Config, authority: Authority) -> Result<Self, ConfigError> {
        Ok(Self {
            cluster: config.cluster.clone(),
            region: config.region.clone(),
            attach_limit: config.attach_limit,
            // Without topology a request allows no zone in particular, so the volume is tied to none.
            ignore_volume_zone: config.ignore_volume_zone || !config.with_topology,
            with_topology: config.with_topology,
            api: Api::new(config, authority)?,
            home: Home::new(),
            roots: RootVolumes::default(),
            wait_timeout: WAIT_TIMEOUT,
        })
    }

    fn calls(&self, priority: Priority) -> Calls<'_> {
        Calls { api: &self.api, priority, wait_timeout: self.wait_timeout }
    }
}

#[async_trait]
impl Cloud for CinderCloud {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            reapply: false,
            topology: self.with_topology,
            other_topologies: self.ignore_volume_zone,
            more_shares: "use a volume whose type is multiattach",
            clone: true,
            snapshot: true,
            expansion: Expansion::Online,
            ..Capabilities::BASIC
        }
    }

    fn traffic(&self) -> Traffic {
        self.api.traffic()
    }

    async fn probe(&self) -> Result<(), CloudError> {
        self.api.probe().await
    }

    fn disk_id(&self, handle: &str) -> Result<DiskId, CloudError> {
        Id::volume(handle).map(Id::disk)
    }

    fn vm_id(&self, provider_id: &str) -> Result<VmId, CloudError> {
        let id = Id::provider(provider_id, self.region.as_deref())?;
        self.home.expect(id);
        Ok(id.vm())
    }

    /// The node id is the server's. A name finds nothing, since any number of servers can have it.
    async fn find_vm(&self, node_id: &str, priority: Priority) -> Result<Option<VmId>, CloudError> {
        let Some(id) = Id::parse(node_id) else { return Ok(None) };
        let calls = self.calls(priority);
        self.home.server(calls, calls.server(id).await?.map(|_| id.vm())).await
    }

    async fn disk(&self, disk: &DiskId, priority: Priority) -> Result<Option<Disk>, CloudError> {
        let calls = self.calls(priority);
        self.home
            .confirm_absence(calls, calls.volume(Id::volume(disk.as_str())?).await?.map(|volume| volume.disk()))
            .await
    }

    async fn vm(&self, vm: &VmId, priority: Priority) -> Result<Option<Vm>, CloudError> {
        let (calls, id) = (self.calls(priority), Id::server(vm)?);
        match self.home.server(calls, inventory::vm(calls, &self.roots, id).await?).await? {
            None => deletion::remains(calls, id).await,
            found => Ok(found),
        }
    }

    async fn list_vms(&self, vms: &[VmId]) -> Vec<(VmId, Result<Option<Vm>, CloudError>)> {
        inventory::list_vms(self.calls(Priority::Background), &self.roots, &self.home, vms).await
    }

    async fn list_disks(&self, disks: &[DiskId]) -> Result<Vec<Disk>, CloudError> {
        inventory::list_disks(self.calls(Priority::Background), disks).await
    }

    async fn all_disks(&self) -> Result<Vec<(String, i64)>, CloudError> {
        inventory::all_disks(self.calls(Priority::Background)).await
    }

    async fn all_snapshots(&self) -> Result<Vec<Snapshot>, CloudError> {
        snapshots::all(self.calls(Priority::Background)).await
    }

    async fn size_limits(&self, _: &VmId, _: &str) -> Option<SizeLimits> {
        self.attach_limit.map(SizeLimits::of_slots)
    }

    fn update_delay(&self, _: &VmId, _: Priority) -> Duration {
        self.api.pause()
    }

    async fn update(&self, vm: &Vm, update: &Update, priority: Priority) -> Result<(), CloudError> {
        attachment::update(self.calls(priority), Id::server(&vm.id)?, update).await
    }

    async fn release(&self, disk: &DiskId, deleted: &VmId, priority: Priority) -> Result<(), CloudError> {
        attachment::release(self.calls(priority), Id::server(deleted)?, Id::volume(disk.as_str())?).await
    }

    async fn power(&self, vm: &VmId, priority: Priority) -> Result<Option<Power>, CloudError> {
        let (calls, id) = (self.calls(priority), Id::server(vm)?);
        match self.home.server(calls, power::read(calls, id).await?).await? {
            None if deletion::remains(calls, id).await?.is_some() => Err(CloudError::deletion_unconfirmed(vm)),
            found => Ok(found),
        }
    }

    async fn power_off(&self, vm: &VmId, unique_id: Option<&str>, priority: Priority) -> Result<(), CloudError> {
        let server = Id::server(vm)?;
        if unique_id.is_some_and(|meant| Id::parse(meant) != Some(server)) {
            return Ok(());
        }
        power::stop(self.calls(priority), server).await
    }

    /// Gives no obstacle, since only the volume itself says whether it is multiattach.
    fn sharing_obstacle(&self, _: &Attributes) -> Option<String> {
        None
    }

    fn resolve_volume(&self, request: &VolumeRequest) -> Result<VolumeSpec, CloudError> {
        Ok(provision::DiskSpec::of(request, self.ignore_volume_zone)?.volume_spec(None))
    }

    async fn create_disk(
        &self,
        request: &VolumeRequest,
        _: &str,
        _: &Secrets,
        priority: Priority,
    ) -> Result<VolumeSpec, CloudError> {
        provision::create(
            self.calls(priority),
            &provision::DiskSpec::of(request, self.ignore_volume_zone)?,
            &self.cluster,
        )
        .await
    }

    async fn disks_made_for(&self, pv: &str, _: &str) -> Result<Vec<DiskId>, CloudError> {
        provision::made_for(self.calls(Priority::Background), pv).await
    }

    async fn delete_disk(
        &self,
        disk: &DiskId,
        made_for: Option<&str>,
        _: &Secrets,
        priority: Priority,
    ) -> Result<(), CloudError> {
        if self.disk(disk, priority).await?.is_none() {
            return Ok(());
        }
        provision::delete(self.calls(priority), Id::volume(disk.as_str())?, made_for).await
    }

    async fn resize_disk(
        &self,
        disk: &DiskId,
        resize: &Resize,
        _: &Secrets,
        priority: Priority,
    ) -> Result<Resized, CloudError> {
        resize::extend(self.calls(priority), Id::volume(disk.as_str())?, resize).await
    }

    async fn create_snapshot(
        &self,
        request: &SnapshotRequest,
        _: &Secrets,
        priority: Priority,
    ) -> Result<Snapshot, CloudError> {
        snapshots::create(self.calls(priority), request, &self.cluster).await
    }

    fn is_snapshot_handle(&self, handle: &str) -> bool {
        Id::parse(handle).is_some()
    }

    async fn snapshot(&self, handle: &str, _: &Secrets, priority: Priority) -> Result<Option<Snapshot>, CloudError> {
        let calls = self.calls(priority);
        self.home.confirm_absence(calls, snapshots::read(calls, Id::snapshot(handle)?).await?).await
    }

    async fn delete_snapshot(&self, handle: &str, _: &Secrets, priority: Priority) -> Result<(), CloudError> {
        let (calls, id) = (self.calls(priority), Id::snapshot(handle)?);
        self.home.confirm_absence(calls, calls.snapshot(id).await?).await?;
        snapshots::delete_with_duplicates(calls, id).await
    }
}
