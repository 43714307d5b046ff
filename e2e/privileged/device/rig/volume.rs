//! The part of the kubelet: the calls on one volume.

use std::{collections::HashMap, fs, path::PathBuf};

use diskmoor_csi::v1::{
    volume_capability::{AccessMode, AccessType, BlockVolume, MountVolume, access_mode::Mode},
    *,
};
use tonic::Status;

use super::{Disk, PluginRig, mounts_at};

pub struct Volume<'a> {
    pub rig: &'a PluginRig,
    pub lun: u8,
    pub handle: String,
    pub uid: String,
    pub disk: Disk,
    pub staging: PathBuf,
    pub attributes: HashMap<String, String>,
    pub mode: Mode,
    access: AccessType,
}

impl<'a> Volume<'a> {
    pub(super) fn new(rig: &'a PluginRig, lun: u8, handle: String, uid: String, disk: Disk) -> Self {
        let staging = rig.path(&format!("kubelet/plugins/kubernetes.io/csi/{lun}/globalmount"));
        let access = AccessType::Mount(MountVolume::default());
        Self {
            rig,
            lun,
            handle,
            uid,
            disk,
            staging,
            attributes: HashMap::new(),
            mode: Mode::SingleNodeMultiWriter,
            access,
        }
    }

    pub fn mounted_as(self, fs_type: &str, flags: &[&str]) -> Self {
        let mount = MountVolume { fs_type: fs_type.into(), mount_flags: flags.iter().map(|&f| f.into()).collect() };
        Self { access: AccessType::Mount(mount), ..self }
    }

    pub fn raw(self) -> Self {
        Self { access: AccessType::Block(BlockVolume {}), ..self }
    }

    pub fn target(&self, pod: &str) -> PathBuf {
        self.rig.path(&format!("kubelet/pods/{pod}/{}/mount", self.lun))
    }

    pub fn is_staged(&self) -> bool {
        !mounts_at(&self.staging).is_empty()
    }

    pub fn marker(&self) -> String {
        fs::read_to_string(self.staging.join("marker")).unwrap()
    }

    fn capability(&self) -> Option<VolumeCapability> {
        let access_mode = Some(AccessMode { mode: self.mode.into() });
        Some(VolumeCapability { access_type: Some(self.access.clone()), access_mode })
    }

    pub async fn stage(&self) -> Result<(), Status> {
        let request = NodeStageVolumeRequest {
            volume_id: self.handle.clone(),
            // Only the record's LUN counts.
            publish_context: [("LUN".into(), "63".into())].into(),
            staging_target_path: self.staging.display().to_string(),
            volume_capability: self.capability(),
            secrets: [("key".into(), "hunter2".into())].into(),
            volume_context: self.attributes.clone(),
        };
        self.rig.node().await.node_stage_volume(request).await.map(drop)
    }

    pub async fn unstage(&self) -> Result<(), Status> {
        let (volume_id, staging_target_path) = (self.handle.clone(), self.staging.display().to_string());
        let request = NodeUnstageVolumeRequest { volume_id, staging_target_path };
        self.rig.node().await.node_unstage_volume(request).await.map(drop)
    }

    pub async fn publish(&self, pod: &str) -> Result<PathBuf, Status> {
        self.publish_with(pod, false).await
    }

    pub async fn publish_read_only(&self, pod: &str) -> Result<PathBuf, Status> {
        self.publish_with(pod, true).await
    }

    async fn publish_with(&self, pod: &str, readonly: bool) -> Result<PathBuf, Status> {
        let request = NodePublishVolumeRequest {
            volume_id: self.handle.clone(),
            staging_target_path: self.staging.display().to_string(),
            target_path: self.target(pod).display().to_string(),
            volume_capability: self.capability(),
            volume_context: self.attributes.clone(),
            readonly,
            ..Default::default()
        };
        self.rig.node().await.node_publish_volume(request).await.map(|_| self.target(pod))
    }

    pub async fn unpublish(&self, pod: &str) -> Result<(), Status> {
        let (volume_id, target_path) = (self.handle.clone(), self.target(pod).display().to_string());
        self.rig
            .node()
            .await
            .node_unpublish_volume(NodeUnpublishVolumeRequest { volume_id, target_path })
            .await
            .map(drop)
    }

    pub async fn usage(&self, pod: &str) -> Result<Vec<VolumeUsage>, Status> {
        let (volume_id, volume_path) = (self.handle.clone(), self.target(pod).display().to_string());
        let request = NodeGetVolumeStatsRequest { volume_id, volume_path, ..Default::default() };
        Ok(self.rig.node().await.node_get_volume_stats(request).await?.into_inner().usage)
    }

    pub async fn bytes(&self, pod: &str) -> u64 {
        self.usage(pod).await.unwrap()[0].total as u64
    }

    pub async fn expand(&self, pod: &str, bytes: u64) -> Result<u64, Status> {
        let request = NodeExpandVolumeRequest {
            volume_id: self.handle.clone(),
            volume_path: self.target(pod).display().to_string(),
            capacity_range: Some(CapacityRange { required_bytes: bytes as i64, limit_bytes: 0 }),
            ..Default::default()
        };
        Ok(self.rig.node().await.node_expand_volume(request).await?.into_inner().capacity_bytes as u64)
    }
}
