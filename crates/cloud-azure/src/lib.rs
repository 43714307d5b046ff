//! The Azure back end: managed disks on standalone VMs and on flexible and uniform scale sets.
//!
//! From the outside in: `inventory`, `burst_lists`, `skus`, `update`, `power` and `provision` say what to ask; `arm`
//! sends it within the call budget and names what went wrong; `identity` and `http` carry it.
//!
//! Internal to diskmoor: nothing here is stable between releases.

mod access;
mod arm;
mod burst_lists;
mod config;
mod http;
mod identity;
mod inventory;
mod models;
mod power;
mod provision;
mod resource;
mod sharing;
mod skus;
#[cfg(test)]
mod tests;
mod update;

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use azure_core::http::HttpClient;
use diskmoor_cloud::{Authority, Cloud, Secrets, traffic::Traffic};
use diskmoor_types::{
    Attributes, Capabilities, CloudError, Disk, DiskId, Expansion, Modified, Power, Priority, Resize, Resized,
    SizeLimits, Snapshot, SnapshotRequest, Update, Vm, VmId, VolumeRequest, VolumeSpec,
};

use crate::{
    arm::Arm,
    burst_lists::BurstLists,
    config::endpoints::{Dialect, Endpoints},
    http::Http,
    identity::{Identity, Tokens, transport::TokenTransport},
    inventory::Inventory,
    power::PowerControl,
    provision::Provisioner,
    resource::{DiskRef, VmRef},
    skus::Skus,
    update::Updater,
};

pub use crate::config::{
    CREDENTIAL_FILE_VARIABLE, Config, ConfigError, DEFAULT_CREDENTIAL_FILE, Environment, MAX_CONFIG_BYTES, SECRET_KEY,
    SECRET_NAME, SECRET_NAMESPACE, Secret,
};
pub use crate::{access::GroupAccess, identity::ConfigReader, provision::check, update::UpdateOptions};

/// The most data disks that any VM has.
const MOST_DISKS: usize = 64;

pub struct AzureCloud {
    dialect: Dialect,
    managed_identity: bool,
    env: Environment,
    endpoints: Endpoints,
    inventory: Arc<Inventory>,
    burst_lists: BurstLists,
    skus: Skus,
    updater: Updater,
    switch: PowerControl,
    provisioner: Provisioner,
}

impl AzureCloud {
    /// Makes no call, unless `resourceManagerEndpoint` has to be asked for the other endpoints. Tokens are
    /// fetched on first use. From here on, no request leaves without `authority`.
    pub async fn connect(config: Config, env: &Environment, authority: Authority) -> Result<Self, ConfigError> {
        let http = http::client(env.ssl_cert_file.as_deref())?;
        let endpoints = Endpoints::resolve(&config, env, &http).await?;
        Self::assemble(&config, env, &endpoints, http, authority, |transport| Arc::new(transport))
    }

    /// Has the credential read again with `reader` before each sign-in, so that a rotated secret needs no restart.
    pub fn following(self, reader: Arc<dyn ConfigReader>) -> Self {
        self.inventory.arm.tokens.follow(reader, self.env.clone(), self.endpoints.clone());
        self
    }

    /// Reads what the identity may do in the configured resource group.
    pub async fn group_access(&self) -> Result<GroupAccess, CloudError> {
        access::read(&self.inventory.arm, &self.inventory.home).await
    }

    /// `route` can redirect token requests: the SDK has the managed identity's address built in.
    fn assemble(
        config: &Config,
        env: &Environment,
        endpoints: &Endpoints,
        http: Http,
        authority: Authority,
        route: impl FnOnce(TokenTransport) -> Arc<dyn HttpClient>,
    ) -> Result<Self, ConfigError> {
        let identity = Identity::choose(config, env, endpoints)?;
        let managed_identity = matches!(identity, Identity::Managed(_));
        let token_url = identity.token_url().cloned();
        let transport = route(TokenTransport { http: http.clone(), authority: authority.clone(), token_url });
        let tokens = Tokens::new(identity, &endpoints.audience, transport);
        let arm = Arc::new(Arm::new(endpoints, http, tokens, authority));
        let inventory = Arc::new(Inventory::new(arm.clone(), config));
        Ok(Self {
            dialect: endpoints.dialect,
            managed_identity,
            env: env.clone(),
            endpoints: endpoints.clone(),
            burst_lists: BurstLists::new(inventory.clone()),
            skus: Skus::new(arm.clone()),
            provisioner: Provisioner::new(arm.clone(), inventory.clone(), config),
            switch: PowerControl::new(arm.clone()),
            updater: Updater::new(arm, inventory.clone(), config.updates),
            inventory,
        })
    }
}

#[async_trait]
impl Cloud for AzureCloud {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            batch_size: MOST_DISKS,
            force_detach: self.dialect == Dialect::Azure,
            reservations: true,
            clone: true,
            snapshot: true,
            expansion: Expansion::Online,
            modify: true,
            changes_shares: true,
            ..Capabilities::BASIC
        }
    }

    fn uses_node_identity(&self) -> bool {
        self.managed_identity
    }

    fn traffic(&self) -> Traffic {
        self.inventory.arm.traffic()
    }

    async fn probe(&self) -> Result<(), CloudError> {
        self.inventory.probe().await
    }

    fn disk_id(&self, handle: &str) -> Result<DiskId, CloudError> {
        Ok(DiskRef::parse(handle)?.id())
    }

    fn vm_id(&self, provider_id: &str) -> Result<VmId, CloudError> {
        Ok(VmRef::parse(provider_id)?.id())
    }

    async fn find_vm(&self, node_id: &str, priority: Priority) -> Result<Option<VmId>, CloudError> {
        self.inventory.find(node_id, priority).await
    }

    async fn disk(&self, disk: &DiskId, priority: Priority) -> Result<Option<Disk>, CloudError> {
        self.inventory.disk(&DiskRef::parse(disk.as_str())?, priority).await
    }

    async fn vm(&self, vm: &VmId, priority: Priority) -> Result<Option<Vm>, CloudError> {
        self.inventory.vm(&VmRef::parse(vm.as_str())?, priority).await
    }

    async fn list_vms(&self, vms: &[VmId]) -> Vec<(VmId, Result<Option<Vm>, CloudError>)> {
        self.inventory.list_vms(vms).await
    }

    async fn list_disks(&self, disks: &[DiskId]) -> Result<Vec<Disk>, CloudError> {
        self.inventory.list_disks(disks).await
    }

    fn fewest_to_list(&self, disk: &DiskId, priority: Priority) -> Option<usize> {
        self.burst_lists.fewest_disks(&DiskRef::parse(disk.as_str()).ok()?.group, priority)
    }

    async fn list_for_burst(&self, disks: &[DiskId], vms: &[VmId], priority: Priority) -> (Vec<Disk>, Vec<Vm>) {
        tokio::join!(self.burst_lists.disks(disks, priority), self.burst_lists.vms(vms, priority))
    }

    async fn all_disks(&self) -> Result<Vec<(String, i64)>, CloudError> {
        self.provisioner.all_disks().await
    }

    async fn all_snapshots(&self) -> Result<Vec<Snapshot>, CloudError> {
        self.provisioner.all_snapshots().await
    }

    async fn size_limits(&self, vm: &VmId, size: &str) -> Option<SizeLimits> {
        let target = VmRef::parse(vm.as_str()).ok()?;
        self.skus.limits(target.subscription(), &self.inventory.region()?, size).await
    }

    fn update_delay(&self, vm: &VmId, priority: Priority) -> Duration {
        VmRef::parse(vm.as_str()).map_or(Duration::ZERO, |target| self.updater.delay(&target, priority))
    }

    async fn update(&self, vm: &Vm, update: &Update, priority: Priority) -> Result<(), CloudError> {
        self.updater.update(vm, update, priority).await
    }

    async fn power(&self, vm: &VmId, priority: Priority) -> Result<Option<Power>, CloudError> {
        self.switch.power(&VmRef::parse(vm.as_str())?, priority).await
    }

    async fn power_off(&self, vm: &VmId, unique_id: Option<&str>, priority: Priority) -> Result<(), CloudError> {
        self.switch.power_off(&VmRef::parse(vm.as_str())?, unique_id, priority).await
    }

    fn sharing_obstacle(&self, attributes: &Attributes) -> Option<String> {
        sharing::obstacle(attributes)
    }

    fn resolve_volume(&self, request: &VolumeRequest) -> Result<VolumeSpec, CloudError> {
        self.provisioner.resolve_volume(request)
    }

    async fn create_disk(
        &self,
        request: &VolumeRequest,
        handle: &str,
        _: &Secrets,
        priority: Priority,
    ) -> Result<VolumeSpec, CloudError> {
        self.provisioner.create(request, handle, priority).await
    }

    async fn disks_made_for(&self, pv: &str, handle: &str) -> Result<Vec<DiskId>, CloudError> {
        self.provisioner.made_for(&self.disk_id(handle)?, pv).await
    }

    async fn delete_disk(
        &self,
        disk: &DiskId,
        made_for: Option<&str>,
        _: &Secrets,
        priority: Priority,
    ) -> Result<(), CloudError> {
        self.provisioner.delete(disk, made_for, priority).await
    }

    async fn resize_disk(
        &self,
        disk: &DiskId,
        resize: &Resize,
        _: &Secrets,
        priority: Priority,
    ) -> Result<Resized, CloudError> {
        self.provisioner.grow(disk, resize, priority).await
    }

    async fn modify_disk(
        &self,
        disk: &DiskId,
        parameters: &Attributes,
        _: &Secrets,
        priority: Priority,
    ) -> Result<Modified, CloudError> {
        self.provisioner.modify(disk, parameters, priority).await
    }

    async fn create_snapshot(
        &self,
        request: &SnapshotRequest,
        _: &Secrets,
        priority: Priority,
    ) -> Result<Snapshot, CloudError> {
        self.provisioner.take_snapshot(request, priority).await
    }

    fn is_snapshot_handle(&self, handle: &str) -> bool {
        DiskRef::parse_as(resource::Kind::Snapshot, handle).is_ok()
    }

    async fn snapshot(&self, handle: &str, _: &Secrets, priority: Priority) -> Result<Option<Snapshot>, CloudError> {
        self.provisioner.snapshot(handle, priority).await
    }

    async fn delete_snapshot(&self, handle: &str, _: &Secrets, priority: Priority) -> Result<(), CloudError> {
        self.provisioner.delete_snapshot(handle, priority).await
    }
}
