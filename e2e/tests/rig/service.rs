//! A caller of the controller's CSI services.

use std::{collections::HashMap, fmt::Debug, path::PathBuf};

use diskmoor_csi::v1::{
    controller_client::ControllerClient,
    volume_capability::{AccessMode, AccessType, BlockVolume, MountVolume, access_mode::Mode},
    *,
};
use diskmoor_emulator::Options;
use tempfile::TempDir;
use tonic::{
    Code, Status,
    transport::{Channel, Endpoint},
};

use super::{Disk, Node, Rig};

/// The secret that is put in every request which can carry one.
pub const SECRET: &str = "hunter2";

/// A socket, which outlives the controllers that serve it. It is not in the rig's folder, whose path is too long.
pub struct Service(TempDir);

impl Rig {
    /// A rig with its controller running and serving.
    pub async fn serving(flags: &[&str]) -> (Self, Service) {
        let service = Service::new();
        (Self::with(Options::default(), &[&[&*service.flag()], flags].concat()).await, service)
    }
}

impl Service {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self) -> PathBuf {
        self.0.path().join("csi.sock")
    }

    pub fn flag(&self) -> String {
        format!("--csi-endpoint=unix://{}", self.path().display())
    }

    pub fn channel(&self) -> Channel {
        let endpoint = Endpoint::from_shared(format!("unix://{}", self.path().display())).unwrap();
        endpoint.timeout(super::waits::WAIT_TIMEOUT).connect_lazy()
    }

    pub fn client(&self) -> ControllerClient<Channel> {
        ControllerClient::new(self.channel())
    }

    /// Publishes the disk as a filesystem for one node, and gives the LUN.
    pub async fn publish(&self, disk: &Disk, node: &Node) -> Result<u32, Status> {
        self.publish_as(disk, node, files(Mode::SingleNodeWriter)).await
    }

    pub async fn publish_as(&self, disk: &Disk, node: &Node, capability: VolumeCapability) -> Result<u32, Status> {
        let reply = self.client().controller_publish_volume(publication(&disk.handle, &node.name, capability)).await?;
        Ok(reply.get_ref().publish_context["LUN"].parse().unwrap())
    }

    pub async fn unpublish(&self, disk: &Disk, node_id: &str) -> Result<(), Status> {
        let (volume_id, node_id) = (disk.handle.clone(), node_id.into());
        let request = ControllerUnpublishVolumeRequest { volume_id, node_id, secrets: secrets() };
        self.client().controller_unpublish_volume(request).await.map(drop)
    }

    pub async fn create(&self, request: CreateVolumeRequest) -> Result<Volume, Status> {
        Ok(self.client().create_volume(request).await?.into_inner().volume.unwrap())
    }

    pub async fn delete(&self, handle: &str) -> Result<(), Status> {
        self.client()
            .delete_volume(DeleteVolumeRequest { volume_id: handle.into(), secrets: secrets() })
            .await
            .map(drop)
    }
}

pub fn secrets() -> HashMap<String, String> {
    [("key".into(), SECRET.into())].into()
}

pub fn files(mode: Mode) -> VolumeCapability {
    let mount = MountVolume { fs_type: "ext4".into(), mount_flags: vec![format!("password={SECRET}")] };
    VolumeCapability { access_type: Some(AccessType::Mount(mount)), ..block(mode) }
}

pub fn block(mode: Mode) -> VolumeCapability {
    let access_mode = Some(AccessMode { mode: mode.into() });
    VolumeCapability { access_type: Some(AccessType::Block(BlockVolume {})), access_mode }
}

pub fn publication(handle: &str, node_id: &str, capability: VolumeCapability) -> ControllerPublishVolumeRequest {
    let (volume_id, node_id, volume_capability) = (handle.into(), node_id.into(), Some(capability));
    ControllerPublishVolumeRequest { volume_id, node_id, volume_capability, secrets: secrets(), ..Default::default() }
}

pub fn gib(count: i64) -> Option<CapacityRange> {
    Some(CapacityRange { required_bytes: count << 30, limit_bytes: 0 })
}

/// The request for a filesystem on one node.
pub fn creation(name: &str, size_gib: i64) -> CreateVolumeRequest {
    let (name, volume_capabilities) = (name.into(), vec![files(Mode::SingleNodeWriter)]);
    CreateVolumeRequest {
        name,
        capacity_range: gib(size_gib),
        volume_capabilities,
        secrets: secrets(),
        ..Default::default()
    }
}

#[track_caller]
pub fn assert_refused<T: Debug>(result: Result<T, Status>, code: Code, words: &str) {
    let status = result.expect_err(words);
    assert!(status.code() == code && status.message().contains(words), "wanted {code:?} with {words:?}: {status:?}");
}
