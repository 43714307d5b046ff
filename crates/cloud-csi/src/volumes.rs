//! The calls about one volume.

use std::collections::{BTreeMap, HashMap};

use diskmoor_cloud::{Secrets, unsupported};
use diskmoor_csi::v1::{
    self as csi,
    volume_capability::{AccessMode, AccessType, BlockVolume, MountVolume, access_mode::Mode},
    volume_content_source::{SnapshotSource, Type as Source, VolumeSource},
};
use diskmoor_types::{
    Attributes, CloudError, Code, ContentSource, ErrorKind, Resize, Resized, VolumeCapability, VolumeRequest,
    VolumeSpec, quantity,
};

use crate::{
    Client, CsiCloud,
    fault::{self, hidden},
    profile::Rpc,
};

pub(crate) fn map(entries: &BTreeMap<String, String>) -> HashMap<String, String> {
    entries.clone().into_iter().collect()
}

impl CsiCloud {
    fn capability(&self, usage: &VolumeCapability) -> csi::VolumeCapability {
        let mode = match Mode::try_from(usage.access_mode.number()) {
            Ok(Mode::SingleNodeSingleWriter | Mode::SingleNodeMultiWriter)
                if !self.profile.has(Rpc::SingleNodeMultiWriter) =>
            {
                Mode::SingleNodeWriter.into()
            }
            _ => usage.access_mode.number(),
        };
        let mount =
            MountVolume { fs_type: usage.fs_type.clone().unwrap_or_default(), mount_flags: usage.mount_flags.clone() };
        let access_type = if usage.block { AccessType::Block(BlockVolume {}) } else { AccessType::Mount(mount) };
        csi::VolumeCapability { access_type: Some(access_type), access_mode: Some(AccessMode { mode }) }
    }

    pub(crate) async fn publish_volume(
        &self,
        volume: &str,
        node: &str,
        usage: &VolumeCapability,
        context: &Attributes,
        secrets: &Secrets,
    ) -> Result<Attributes, CloudError> {
        if !self.profile.has(Rpc::PublishUnpublishVolume) {
            return Ok(Attributes::new());
        }
        let request = csi::ControllerPublishVolumeRequest {
            volume_id: volume.into(),
            node_id: node.into(),
            volume_capability: Some(self.capability(usage)),
            readonly: usage.read_only && self.profile.has(Rpc::PublishReadonly),
            secrets: map(secrets.expose()),
            volume_context: map(context),
        };
        let send = |mut driver: Client| async move { driver.controller_publish_volume(request).await };
        let reply = self.link.call("ControllerPublishVolume", &hidden(secrets, &usage.mount_flags), send).await?;
        Ok(reply.publish_context.into_iter().collect())
    }

    /// `NotFound` stays an error: a driver that can vouch for a missing volume or node has to answer with success.
    pub(crate) async fn unpublish_volume(&self, volume: &str, node: &str, secrets: &Secrets) -> Result<(), CloudError> {
        if !self.profile.has(Rpc::PublishUnpublishVolume) {
            return Ok(());
        }
        let (volume_id, node_id) = (volume.into(), node.into());
        let request = csi::ControllerUnpublishVolumeRequest { volume_id, node_id, secrets: map(secrets.expose()) };
        let send = |mut driver: Client| async move { driver.controller_unpublish_volume(request).await };
        self.link.call("ControllerUnpublishVolume", &hidden(secrets, &[]), send).await.map(drop)
    }

    pub(crate) async fn create_volume(
        &self,
        wanted: &VolumeRequest,
        secrets: &Secrets,
    ) -> Result<VolumeSpec, CloudError> {
        let request = self.creation(wanted, secrets);
        let send = |mut driver: Client| async move { driver.create_volume(request).await };
        let reply = self.link.call("CreateVolume", &hidden(secrets, &wanted.mount_flags), send).await?;
        let volume = reply.volume.filter(|volume| !volume.volume_id.is_empty());
        let volume = volume.ok_or_else(|| fault::malformed("CreateVolume", "volume id"))?;
        if let Some(defect) = defect(wanted, &volume) {
            // No PersistentVolume names it yet, and asking again would only return it again.
            self.delete_volume(&volume.volume_id, secrets).await.map_err(|error| {
                let message = format!("the driver made {defect}, which has to be deleted, but {error}");
                CloudError::new(ErrorKind::Uncertain, error.code, message)
            })?;
            let message = format!("the driver made {defect}, which was deleted again; see its log");
            return Err(CloudError::new(ErrorKind::Final, Code::Internal, message));
        }
        let places = volume.accessible_topology.into_iter().filter(|place| !place.segments.is_empty());
        Ok(VolumeSpec {
            handle: volume.volume_id,
            bytes: volume.capacity_bytes.max(wanted.required_bytes),
            attributes: volume.volume_context.into_iter().collect(),
            fs_type: None,
            copying: false,
            migrating: false,
            accessible_topology: places.map(|place| place.segments.into_iter().collect()).collect(),
        })
    }

    fn creation(&self, wanted: &VolumeRequest, secrets: &Secrets) -> csi::CreateVolumeRequest {
        let usage = |access_mode| VolumeCapability {
            access_mode,
            block: wanted.block,
            fs_type: wanted.fs_type.clone(),
            mount_flags: wanted.mount_flags.clone(),
            read_only: false,
        };
        let places = wanted.topology_requirement.iter().filter(|place| !place.is_empty());
        let places: Vec<_> = places.map(|place| csi::Topology { segments: map(place) }).collect();
        let source = wanted.source.clone().map(|source| match source {
            ContentSource::Disk(volume_id) => Source::Volume(VolumeSource { volume_id }),
            ContentSource::Snapshot(snapshot_id) => Source::Snapshot(SnapshotSource { snapshot_id }),
        });
        let names =
            [("pv/name", &wanted.pv), ("pvc/name", &wanted.claim_name), ("pvc/namespace", &wanted.claim_namespace)];
        csi::CreateVolumeRequest {
            name: wanted.pv.clone(),
            capacity_range: Some(range(wanted.required_bytes, wanted.limit_bytes)),
            volume_capabilities: wanted.access_modes.iter().map(|mode| self.capability(&usage(*mode))).collect(),
            parameters: self.parameters(&wanted.parameters, names),
            secrets: map(secrets.expose()),
            volume_content_source: source.map(|source| csi::VolumeContentSource { r#type: Some(source) }),
            accessibility_requirements: (!places.is_empty())
                .then(|| csi::TopologyRequirement { requisite: places.clone(), preferred: places }),
            mutable_parameters: map(&wanted.mutable_parameters),
        }
    }

    /// A class's parameters, with the names of the objects concerned if those were asked for.
    pub(crate) fn parameters(&self, own: &Attributes, names: [(&str, &String); 3]) -> HashMap<String, String> {
        let names = names.into_iter().filter(|(_, name)| self.extra_create_metadata && !name.is_empty());
        map(own)
            .into_iter()
            .chain(names.map(|(key, name)| (format!("csi.storage.k8s.io/{key}"), name.clone())))
            .collect()
    }

    pub(crate) async fn delete_volume(&self, volume: &str, secrets: &Secrets) -> Result<(), CloudError> {
        let request = csi::DeleteVolumeRequest { volume_id: volume.into(), secrets: map(secrets.expose()) };
        let send = |mut driver: Client| async move { driver.delete_volume(request).await };
        self.link.call("DeleteVolume", &hidden(secrets, &[]), send).await.map(drop)
    }

    pub(crate) async fn expand_volume(
        &self,
        volume: &str,
        resize: &Resize,
        secrets: &Secrets,
    ) -> Result<Resized, CloudError> {
        if !self.profile.has(Rpc::ExpandVolume) {
            return Err(unsupported("grow a volume"));
        }
        let request = csi::ControllerExpandVolumeRequest {
            volume_id: volume.into(),
            capacity_range: Some(range(resize.required_bytes, resize.limit_bytes)),
            secrets: map(secrets.expose()),
            volume_capability: resize.capability.as_ref().map(|usage| self.capability(usage)),
        };
        let mount_flags = resize.capability.as_ref().map_or(&[][..], |usage| &usage.mount_flags);
        let send = |mut driver: Client| async move { driver.controller_expand_volume(request).await };
        let reply = self.link.call("ControllerExpandVolume", &hidden(secrets, mount_flags), send).await?;
        if is_short(reply.capacity_bytes, resize.required_bytes) {
            let size = quantity::text(reply.capacity_bytes);
            let message = format!("the driver grew the volume only to {size}; see its log");
            return Err(CloudError::new(ErrorKind::Uncertain, Code::OutOfRange, message));
        }
        let bytes = reply.capacity_bytes.max(resize.required_bytes);
        Ok(Resized { bytes, node_expansion: reply.node_expansion_required })
    }

    pub(crate) async fn modify_volume(
        &self,
        volume: &str,
        parameters: &Attributes,
        secrets: &Secrets,
    ) -> Result<(), CloudError> {
        if !self.profile.has(Rpc::ModifyVolume) {
            return Err(unsupported("modify a volume"));
        }
        let request = csi::ControllerModifyVolumeRequest {
            volume_id: volume.into(),
            secrets: map(secrets.expose()),
            mutable_parameters: map(parameters),
        };
        let send = |mut driver: Client| async move { driver.controller_modify_volume(request).await };
        self.link.call("ControllerModifyVolume", &hidden(secrets, &[]), send).await.map(drop)
    }
}

fn range(required_bytes: i64, limit_bytes: Option<i64>) -> csi::CapacityRange {
    csi::CapacityRange { required_bytes, limit_bytes: limit_bytes.unwrap_or_default() }
}

/// A size of 0 means that the driver does not know.
fn is_short(bytes: i64, required: i64) -> bool {
    bytes > 0 && bytes < required
}

/// Why a new volume is not what was ordered. One that ignored its source would hand a pod an empty disk.
fn defect(wanted: &VolumeRequest, volume: &csi::Volume) -> Option<String> {
    if is_short(volume.capacity_bytes, wanted.required_bytes) {
        return Some(format!("a volume of only {}", quantity::text(volume.capacity_bytes)));
    }
    (wanted.source.is_some() && volume.content_source.is_none()).then(|| "a volume without its data source".into())
}
