//! The scripted driver's Controller service.

use diskmoor_csi::v1::{
    controller_server::Controller, controller_service_capability as capability, volume_content_source::Type as Source,
    *,
};
use tonic::{Request, Response, Status};

use super::{PUBLISH, Plugin, Reply, Rpc, State, UNPUBLISH};

impl State {
    fn volume(&mut self, id: &str) -> Result<&mut super::Volume, Status> {
        self.volumes.get_mut(id).ok_or_else(|| Status::not_found("no such volume"))
    }
}

#[tonic::async_trait]
impl Controller for Plugin {
    async fn controller_get_capabilities(
        &self,
        _: Request<ControllerGetCapabilitiesRequest>,
    ) -> Reply<ControllerGetCapabilitiesResponse> {
        let listed =
            |r#type| ControllerServiceCapability { r#type: Some(capability::Type::Rpc(capability::Rpc { r#type })) };
        let rpcs = self.state().rpcs.clone();
        if rpcs.is_empty() {
            return Err(Status::unimplemented("no Controller service"));
        }
        // The last is one from a later specification.
        let capabilities = rpcs.into_iter().map(i32::from).chain([999]).map(listed).collect();
        Ok(Response::new(ControllerGetCapabilitiesResponse { capabilities }))
    }

    async fn create_volume(&self, request: Request<CreateVolumeRequest>) -> Reply<CreateVolumeResponse> {
        let work = |state: &mut State, request: CreateVolumeRequest| {
            let volume_id = format!("Pool#1/{} é/", request.name.to_uppercase());
            let (range, source) = (request.capacity_range.unwrap(), request.volume_content_source);
            let size = state.fixed_size.unwrap_or(range.required_bytes);
            let source = source.filter(|_| state.fixed_size.is_none());
            let found = match source.as_ref().and_then(|source| source.r#type.as_ref()) {
                Some(Source::Volume(it)) => state.volumes.contains_key(&it.volume_id),
                Some(Source::Snapshot(it)) => state.snapshots.contains_key(&it.snapshot_id),
                None => true,
            };
            if !found && !state.volumes.contains_key(&volume_id) {
                return Err(Status::not_found("no such source"));
            }
            let new = super::Volume { bytes: size, source: source.clone(), ..Default::default() };
            let volume = state.volumes.entry(volume_id.clone()).or_insert(new);
            if volume.bytes < size || (1..volume.bytes).contains(&range.limit_bytes) || volume.source != source {
                return Err(Status::already_exists("that name is another volume's"));
            }
            let places = request.accessibility_requirements.into_iter().flat_map(|wanted| wanted.preferred);
            let volume = Volume {
                volume_id,
                capacity_bytes: volume.bytes,
                volume_context: [("Pool".into(), "1".into())].into(),
                content_source: volume.source.clone(),
                accessible_topology: places.take(1).collect(),
            };
            Ok(CreateVolumeResponse { volume: Some(volume) })
        };
        self.serve(("CreateVolume", Rpc::CreateDeleteVolume), request, work).await
    }

    async fn delete_volume(&self, request: Request<DeleteVolumeRequest>) -> Reply<DeleteVolumeResponse> {
        let work = |state: &mut State, request: DeleteVolumeRequest| {
            if state.volume(&request.volume_id).is_ok_and(|volume| !volume.nodes.is_empty()) {
                return Err(Status::failed_precondition("in use"));
            }
            state.volumes.remove(&request.volume_id);
            Ok(DeleteVolumeResponse {})
        };
        self.serve(("DeleteVolume", Rpc::CreateDeleteVolume), request, work).await
    }

    async fn controller_publish_volume(
        &self,
        request: Request<ControllerPublishVolumeRequest>,
    ) -> Reply<ControllerPublishVolumeResponse> {
        let work = |state: &mut State, request: ControllerPublishVolumeRequest| {
            let (volume, node) = (state.volume(&request.volume_id)?, request.node_id);
            let multi_node = matches!(request.volume_capability.unwrap().access_mode.unwrap().mode, 3..=5);
            if let Some(other) = volume.nodes.iter().find(|other| **other != node && !multi_node) {
                return Err(Status::failed_precondition(format!("published to {other}")));
            }
            volume.nodes.insert(node.clone());
            let publish_context = [("devicePath".into(), "/dev/xvdb".into()), ("initiator".into(), node)].into();
            Ok(ControllerPublishVolumeResponse { publish_context })
        };
        self.serve((PUBLISH, Rpc::PublishUnpublishVolume), request, work).await
    }

    async fn controller_unpublish_volume(
        &self,
        request: Request<ControllerUnpublishVolumeRequest>,
    ) -> Reply<ControllerUnpublishVolumeResponse> {
        let work = |state: &mut State, request: ControllerUnpublishVolumeRequest| {
            // An empty node id means every node.
            let stays = |node: &String| !request.node_id.is_empty() && *node != request.node_id;
            state.volume(&request.volume_id).into_iter().for_each(|volume| volume.nodes.retain(stays));
            Ok(ControllerUnpublishVolumeResponse {})
        };
        self.serve((UNPUBLISH, Rpc::PublishUnpublishVolume), request, work).await
    }

    async fn validate_volume_capabilities(
        &self,
        _: Request<ValidateVolumeCapabilitiesRequest>,
    ) -> Reply<ValidateVolumeCapabilitiesResponse> {
        Ok(Response::new(ValidateVolumeCapabilitiesResponse::default()))
    }

    /// One volume to a page.
    async fn list_volumes(&self, request: Request<ListVolumesRequest>) -> Reply<ListVolumesResponse> {
        let work = |state: &mut State, request: ListVolumesRequest| {
            let mut rest = state.volumes.range(request.starting_token..);
            let entries = Vec::from_iter(rest.next().map(|(id, volume)| list_volumes_response::Entry {
                volume: Some(Volume { volume_id: id.clone(), ..Default::default() }),
                status: Some(list_volumes_response::VolumeStatus {
                    published_node_ids: volume.nodes.iter().cloned().collect(),
                }),
            }));
            Ok(ListVolumesResponse { entries, next_token: rest.next().map(|(id, _)| id.clone()).unwrap_or_default() })
        };
        self.serve(("ListVolumes", Rpc::ListVolumes), request, work).await
    }

    async fn controller_get_volume(
        &self,
        request: Request<ControllerGetVolumeRequest>,
    ) -> Reply<ControllerGetVolumeResponse> {
        let work = |state: &mut State, ControllerGetVolumeRequest { volume_id }| {
            let published_node_ids = state.volume(&volume_id)?.nodes.iter().cloned().collect();
            let status = Some(controller_get_volume_response::VolumeStatus { published_node_ids });
            Ok(ControllerGetVolumeResponse { volume: Some(Volume { volume_id, ..Default::default() }), status })
        };
        self.serve(("ControllerGetVolume", Rpc::GetVolume), request, work).await
    }

    async fn controller_expand_volume(
        &self,
        request: Request<ControllerExpandVolumeRequest>,
    ) -> Reply<ControllerExpandVolumeResponse> {
        let work = |state: &mut State, request: ControllerExpandVolumeRequest| {
            let bytes = state.fixed_size.unwrap_or(request.capacity_range.unwrap().required_bytes);
            let node_expansion_required = state.expands_on_node;
            let volume = state.volume(&request.volume_id)?;
            volume.bytes = volume.bytes.max(bytes);
            Ok(ControllerExpandVolumeResponse { capacity_bytes: volume.bytes, node_expansion_required })
        };
        self.serve(("ControllerExpandVolume", Rpc::ExpandVolume), request, work).await
    }

    async fn controller_modify_volume(
        &self,
        request: Request<ControllerModifyVolumeRequest>,
    ) -> Reply<ControllerModifyVolumeResponse> {
        let work = |state: &mut State, request: ControllerModifyVolumeRequest| {
            if request.mutable_parameters.keys().any(|key| key != "iops") {
                return Err(Status::invalid_argument("only iops can be changed"));
            }
            state.volume(&request.volume_id).map(|_| ControllerModifyVolumeResponse {})
        };
        self.serve(("ControllerModifyVolume", Rpc::ModifyVolume), request, work).await
    }

    /// A snapshot is ready from the second time that it is asked for.
    async fn create_snapshot(&self, request: Request<CreateSnapshotRequest>) -> Reply<CreateSnapshotResponse> {
        let work = |state: &mut State, request: CreateSnapshotRequest| {
            let snapshot_id = format!("Snap@{}", request.name);
            if state.snapshots.get(&snapshot_id).is_some_and(|it| it.source_volume_id != request.source_volume_id) {
                return Err(Status::already_exists("that name is another volume's snapshot's"));
            }
            let snapshot = Snapshot {
                size_bytes: state.volume(&request.source_volume_id)?.bytes,
                ready_to_use: state.snapshots.contains_key(&snapshot_id),
                snapshot_id: snapshot_id.clone(),
                source_volume_id: request.source_volume_id,
                creation_time: "2026-01-02T03:04:05Z".parse().ok(),
            };
            state.snapshots.insert(snapshot_id, snapshot.clone());
            Ok(CreateSnapshotResponse { snapshot: Some(snapshot) })
        };
        self.serve(("CreateSnapshot", Rpc::CreateDeleteSnapshot), request, work).await
    }

    async fn delete_snapshot(&self, request: Request<DeleteSnapshotRequest>) -> Reply<DeleteSnapshotResponse> {
        let work = |state: &mut State, request: DeleteSnapshotRequest| {
            state.snapshots.remove(&request.snapshot_id);
            Ok(DeleteSnapshotResponse {})
        };
        self.serve(("DeleteSnapshot", Rpc::CreateDeleteSnapshot), request, work).await
    }

    /// Lists every snapshot, whatever the filters say.
    async fn list_snapshots(&self, request: Request<ListSnapshotsRequest>) -> Reply<ListSnapshotsResponse> {
        let work = |state: &mut State, _| {
            let entries =
                state.snapshots.values().map(|it| list_snapshots_response::Entry { snapshot: Some(it.clone()) });
            Ok(ListSnapshotsResponse { entries: entries.collect(), next_token: String::new() })
        };
        self.serve(("ListSnapshots", Rpc::ListSnapshots), request, work).await
    }
}
