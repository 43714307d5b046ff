//! Creating, deleting, checking and changing volumes.

use std::time::Duration;

use diskmoor_cloud::Secrets;
use diskmoor_core::ops::{CsiOutput, CsiRequest, VolumeChange};
use diskmoor_csi::v1::{validate_volume_capabilities_response::Confirmed, volume_content_source as source, *};
use diskmoor_types::{ContentSource, Priority, Resize, Resized, VolumeRequest};
use tonic::Status;

use super::{
    Service, failure,
    locks::LockKey,
    planner_calls, refusal,
    request::{self, Parameters},
};
use crate::executor::Executor;

impl Service {
    pub(super) async fn create(
        &self,
        mut call: CreateVolumeRequest,
        time_left: Duration,
    ) -> Result<CreateVolumeResponse, Status> {
        let secrets: Secrets = std::mem::take(&mut call.secrets).into_iter().collect();
        let content_source = call.volume_content_source.clone();
        let wanted = self.volume_request(call)?;
        let handle = self.executor.cloud.resolve_volume(&wanted).map_err(failure)?.handle;
        let made = self.run_detached(vec![LockKey::VolumeName(wanted.pv.clone())], time_left, |executor| async move {
            let creation = executor.cloud.create_disk(&wanted, &handle, &secrets, Priority::Primary);
            let mut made = executor.deadline.change(creation).await.map_err(failure)?;
            made.bytes = made.bytes.max(wanted.required_bytes);
            Ok(made)
        });
        let made = made.await?;
        let accessible_topology =
            made.accessible_topology.into_iter().map(|topology| Topology { segments: topology.into_iter().collect() });
        let volume = Volume {
            capacity_bytes: made.bytes,
            volume_id: made.handle,
            volume_context: made.attributes.into_iter().collect(),
            accessible_topology: accessible_topology.collect(),
            content_source,
        };
        Ok(CreateVolumeResponse { volume: Some(volume) })
    }

    fn volume_request(&self, call: CreateVolumeRequest) -> Result<VolumeRequest, Status> {
        let (pv, capabilities) = (request::name(&call.name)?, request::capabilities(&call.volume_capabilities)?);
        let (required_bytes, limit_bytes) = request::size(call.capacity_range.unwrap_or_default())?;
        if !call.mutable_parameters.is_empty() && !self.capabilities.modify {
            return Err(Status::invalid_argument("this back end takes no mutable_parameters; leave them out"));
        }
        let parameters = Parameters::split(call.parameters);
        // A filesystem allows less than a raw device does, so it decides for both.
        let files = capabilities.iter().find(|capability| !capability.block).cloned();
        Ok(VolumeRequest {
            pv,
            claim_namespace: parameters.reserved("pvc/namespace"),
            claim_name: parameters.reserved("pvc/name"),
            parameters: parameters.plain,
            mutable_parameters: call.mutable_parameters.into_iter().collect(),
            source: call.volume_content_source.map(|source| self.content_source(source)).transpose()?,
            required_bytes,
            limit_bytes,
            access_modes: capabilities.iter().map(|capability| capability.access_mode).collect(),
            block: files.is_none(),
            fs_type: files.as_ref().and_then(|files| files.fs_type.clone()),
            mount_flags: files.map(|files| files.mount_flags).unwrap_or_default(),
            topology_requirement: request::topologies(call.accessibility_requirements),
            ..VolumeRequest::default()
        })
    }

    fn content_source(&self, source: VolumeContentSource) -> Result<ContentSource, Status> {
        let (cloud, capabilities) = (&self.executor.cloud, &self.capabilities);
        match source.r#type {
            Some(source::Type::Volume(it)) if capabilities.clone => {
                request::disk(&*self.executor.cloud, &it.volume_id).map(|_| ContentSource::Disk(it.volume_id))
            }
            Some(source::Type::Snapshot(it)) if capabilities.snapshot => {
                match cloud.is_snapshot_handle(request::required("snapshot_id", &it.snapshot_id)?) {
                    true => Ok(ContentSource::Snapshot(it.snapshot_id)),
                    false => Err(Status::not_found("no snapshot has this id; use the one that CreateSnapshot gave")),
                }
            }
            _ => Err(Status::invalid_argument("this back end cannot fill a volume from that kind of source")),
        }
    }

    pub(super) async fn delete(
        &self,
        call: DeleteVolumeRequest,
        time_left: Duration,
    ) -> Result<DeleteVolumeResponse, Status> {
        // No volume has an id that is not one.
        if let Ok(disk) = self.executor.cloud.disk_id(request::required("volume_id", &call.volume_id)?) {
            let states = self.cluster.states.clone();
            let deletion = self.run_detached(vec![LockKey::Disk(disk.clone())], time_left, |executor| async move {
                let limit = executor.deadline.0;
                planner_calls::make(&states, &disk, &call.volume_id, CsiRequest::Delete, limit).await.map_err(refusal)
            });
            deletion.await?;
        }
        Ok(DeleteVolumeResponse {})
    }

    /// Confirms the capabilities alone, which tells the caller that its parameters were not checked.
    pub(super) async fn validate(
        &self,
        call: ValidateVolumeCapabilitiesRequest,
        _: Duration,
    ) -> Result<ValidateVolumeCapabilitiesResponse, Status> {
        let (Executor { cloud, deadline, .. }, capabilities) =
            (&*self.executor, request::capabilities(&call.volume_capabilities)?);
        let id = request::disk(&**cloud, &call.volume_id)?;
        let disk = deadline.read(cloud.disk(&id, Priority::Background)).await.map_err(failure)?;
        let disk = disk.ok_or_else(|| Status::not_found(format!("disk {id} does not exist; check the id")))?;
        let mut spanning = capabilities.iter().map(request::mode).filter(|mode| mode.access.spans_nodes());
        let obstacle = spanning.find_map(|mode| match mode.is_multi_node(self.capabilities.shared_filesystems) {
            false => Some("several nodes can share only a raw block volume, and only as readers or all as writers"),
            true => (disk.max_shares < 2).then_some("the disk can be attached to one node at a time"),
        });
        let confirmed = Confirmed { volume_capabilities: call.volume_capabilities, ..Confirmed::default() };
        Ok(ValidateVolumeCapabilitiesResponse {
            confirmed: obstacle.is_none().then_some(confirmed),
            message: obstacle.unwrap_or_default().into(),
        })
    }

    pub(super) async fn expand(
        &self,
        call: ControllerExpandVolumeRequest,
        time_left: Duration,
    ) -> Result<ControllerExpandVolumeResponse, Status> {
        let (required_bytes, limit_bytes) =
            request::size(call.capacity_range.ok_or_else(|| request::missing("capacity_range"))?)?;
        let capability = call.volume_capability.as_ref().map(request::capability).transpose()?;
        let resize = VolumeChange::Expand(Resize { required_bytes, limit_bytes, capability });
        let resized = self.change_volume(call.volume_id, resize, time_left).await?;
        let resized = resized.ok_or_else(|| Status::internal("the resize gave no size; call again"))?;
        Ok(ControllerExpandVolumeResponse {
            capacity_bytes: resized.bytes,
            node_expansion_required: resized.node_expansion,
        })
    }

    pub(super) async fn modify(
        &self,
        call: ControllerModifyVolumeRequest,
        time_left: Duration,
    ) -> Result<ControllerModifyVolumeResponse, Status> {
        let modification = VolumeChange::Modify(call.mutable_parameters.into_iter().collect());
        self.change_volume(call.volume_id, modification, time_left).await.map(|_| ControllerModifyVolumeResponse {})
    }

    async fn change_volume(
        &self,
        handle: String,
        change: VolumeChange,
        time_left: Duration,
    ) -> Result<Option<Resized>, Status> {
        let disk = request::disk(&*self.executor.cloud, &handle)?;
        let keys = vec![LockKey::Disk(disk.clone())];
        let states = self.cluster.states.clone();
        self.run_detached(keys, time_left, |executor| async move {
            let output =
                planner_calls::make(&states, &disk, &handle, CsiRequest::Change(change), executor.deadline.0).await;
            Ok(if let CsiOutput::Resized(resized) = output.map_err(refusal)? { Some(resized) } else { None })
        })
        .await
    }
}
