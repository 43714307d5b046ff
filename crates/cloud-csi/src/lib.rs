//! Any CSI driver as a back end, over its socket.
//!
//! A driver shows no VMs, so its replies are the proof, and a [`VmId`] here is a CSI node id. Its ids are opaque: they
//! are kept exactly as it gave them.
//!
//! Internal to diskmoor: nothing here is stable between releases.

mod connection;
mod fault;
mod holders;
mod link;
mod pages;
mod profile;
mod snapshots;
mod volumes;

use std::{path::PathBuf, time::Duration};

use async_trait::async_trait;
use diskmoor_cloud::{Authority, Cloud, Secrets, traffic::Traffic, unsupported};
use diskmoor_csi::v1::controller_client::ControllerClient;
use diskmoor_types::{
    Attributes, Capabilities, CloudError, Code, Disk, DiskId, ErrorKind, Modified, Power, Priority, Resize, Resized,
    Snapshot, SnapshotRequest, Update, Vm, VmId, VolumeCapability, VolumeRequest, VolumeSpec,
};

use self::{
    holders::{Holders, LastList},
    link::DriverClient,
    profile::Profile,
};

pub use self::{connection::MAX_REPLY_BYTES, link::DriverLost};

type Client = ControllerClient<connection::Connection>;

#[derive(Clone, Debug)]
pub struct Config {
    pub socket: PathBuf,
    /// Add the names of the Kubernetes objects to the parameters of new volumes and snapshots.
    pub extra_create_metadata: bool,
    /// Offer a volume for a scheduled pod only the place of that pod's node.
    pub strict_topology: bool,
}

pub struct CsiCloud {
    link: DriverClient,
    profile: Profile,
    capabilities: Capabilities,
    extra_create_metadata: bool,
    last_list: LastList,
}

impl CsiCloud {
    /// Waits for the driver, and says in the log what it waits for.
    pub async fn connect(
        Config { socket, extra_create_metadata, strict_topology }: Config,
        authority: Authority,
    ) -> Self {
        let (link, profile) = DriverClient::establish(socket, authority).await;
        let capabilities = Capabilities { other_topologies: !strict_topology, ..profile.capabilities() };
        let Capabilities { attach, attach_model: sight, provision, clone, snapshot, expansion: growth, modify, .. } =
            capabilities;
        let name = &profile.name;
        tracing::info!(attach, ?sight, provision, clone, snapshot, ?growth, modify, "found CSI driver {name}");
        Self { link, profile, capabilities, extra_create_metadata, last_list: LastList::default() }
    }

    pub fn name(&self) -> &str {
        &self.profile.name
    }

    /// Completes when no call can be made any more. The process should then exit.
    pub fn lost(&self) -> impl Future<Output = DriverLost> + use<> {
        self.link.lost()
    }
}

fn no_vms<T>() -> Result<T, CloudError> {
    Err(unsupported("read or change a VM"))
}

#[async_trait]
impl Cloud for CsiCloud {
    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    fn traffic(&self) -> Traffic {
        Traffic { requests: self.link.requests.clone(), ..Traffic::default() }
    }

    async fn probe(&self) -> Result<(), CloudError> {
        self.link.probe().await
    }

    fn disk_id(&self, handle: &str) -> Result<DiskId, CloudError> {
        let empty = || CloudError::new(ErrorKind::Final, Code::InvalidArgument, "it is empty");
        (!handle.is_empty()).then(|| DiskId::exact(handle)).ok_or_else(empty)
    }

    fn vm_id(&self, _provider_id: &str) -> Result<VmId, CloudError> {
        no_vms()
    }

    async fn find_vm(&self, node_id: &str, _: Priority) -> Result<Option<VmId>, CloudError> {
        Ok(Some(VmId::exact(node_id)))
    }

    async fn disk(&self, disk: &DiskId, _: Priority) -> Result<Option<Disk>, CloudError> {
        Ok(self.holders_of(disk).await?.map(|holders| Disk::new(disk.clone(), holders)))
    }

    async fn vm(&self, _: &VmId, _: Priority) -> Result<Option<Vm>, CloudError> {
        no_vms()
    }

    async fn list_vms(&self, vms: &[VmId]) -> Vec<(VmId, Result<Option<Vm>, CloudError>)> {
        vms.iter().map(|vm| (vm.clone(), no_vms())).collect()
    }

    fn update_delay(&self, _: &VmId, _: Priority) -> Duration {
        Duration::ZERO
    }

    async fn update(&self, _: &Vm, _: &Update, _: Priority) -> Result<(), CloudError> {
        no_vms()
    }

    async fn publish(
        &self,
        disk: &DiskId,
        node: &VmId,
        usage: &VolumeCapability,
        context: &Attributes,
        secrets: &Secrets,
    ) -> Result<Attributes, CloudError> {
        self.publish_volume(disk.as_str(), node.as_str(), usage, context, secrets).await
    }

    async fn unpublish(&self, disk: &DiskId, node: &VmId, secrets: &Secrets) -> Result<(), CloudError> {
        self.unpublish_volume(disk.as_str(), node.as_str(), secrets).await
    }

    async fn holders(&self, disks: &[DiskId]) -> Result<Holders, CloudError> {
        self.holders_of_all(disks).await
    }

    async fn power(&self, _: &VmId, _: Priority) -> Result<Option<Power>, CloudError> {
        no_vms()
    }

    async fn power_off(&self, _: &VmId, _: Option<&str>, _: Priority) -> Result<(), CloudError> {
        no_vms()
    }

    /// The capabilities rule replicas out for every volume.
    fn sharing_obstacle(&self, _: &Attributes) -> Option<String> {
        None
    }

    /// Gives a spec without a handle, since only the driver can name the volume or judge its parameters.
    fn resolve_volume(&self, request: &VolumeRequest) -> Result<VolumeSpec, CloudError> {
        Ok(VolumeSpec { bytes: request.required_bytes, ..VolumeSpec::default() })
    }

    async fn create_disk(
        &self,
        request: &VolumeRequest,
        _: &str,
        secrets: &Secrets,
        _: Priority,
    ) -> Result<VolumeSpec, CloudError> {
        self.create_volume(request, secrets).await
    }

    /// Deletes the volume. Its handle is the driver's answer to the request's name, so it needs no other mark.
    async fn delete_disk(
        &self,
        disk: &DiskId,
        _: Option<&str>,
        secrets: &Secrets,
        _: Priority,
    ) -> Result<(), CloudError> {
        self.delete_volume(disk.as_str(), secrets).await
    }

    async fn resize_disk(
        &self,
        disk: &DiskId,
        resize: &Resize,
        secrets: &Secrets,
        _: Priority,
    ) -> Result<Resized, CloudError> {
        self.expand_volume(disk.as_str(), resize, secrets).await
    }

    async fn modify_disk(
        &self,
        disk: &DiskId,
        parameters: &Attributes,
        secrets: &Secrets,
        _: Priority,
    ) -> Result<Modified, CloudError> {
        self.modify_volume(disk.as_str(), parameters, secrets).await.map(|()| Modified::default())
    }

    async fn create_snapshot(
        &self,
        request: &SnapshotRequest,
        secrets: &Secrets,
        _: Priority,
    ) -> Result<Snapshot, CloudError> {
        self.take_snapshot(request, secrets).await
    }

    async fn snapshot(&self, handle: &str, secrets: &Secrets, _: Priority) -> Result<Option<Snapshot>, CloudError> {
        self.find_snapshot(handle, secrets).await
    }

    async fn delete_snapshot(&self, handle: &str, secrets: &Secrets, _: Priority) -> Result<(), CloudError> {
        self.remove_snapshot(handle, secrets).await
    }
}
