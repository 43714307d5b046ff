//! The way in for every Controller call: who may answer, for how long, and what is logged.

use std::{fmt::Debug, time::Duration};

use diskmoor_csi::v1::{controller_server::Controller, controller_service_capability::rpc::Type, *};
use tonic::{Request, Response, Status};
use tracing::{Instrument, info, info_span, warn};

use super::{Service, identity, request};

type Reply<T> = Result<Response<T>, Status>;

impl Service {
    /// The `Debug` of a request leaves out its secrets, parameters and mount flags.
    async fn answer<Q: Debug, A>(
        &self,
        call: Request<Q>,
        needs: Option<Type>,
        work: impl AsyncFnOnce(&Self, Q, Duration) -> Result<A, Status>,
    ) -> Reply<A> {
        if !self.cluster.leadership.is_leading() {
            return Err(Status::unavailable("this controller does not lead; call the one whose Probe says ready"));
        }
        if needs.is_some_and(|needed| identity::offered(&self.capabilities, self.lists).all(|kind| kind != needed)) {
            return Err(not_offered());
        }
        let time_left = request::time_left(call.metadata()).unwrap_or(self.executor.deadline.0);
        let span = info_span!("csi", call = format!("{:.600}", format!("{:?}", call.get_ref())));
        let result = work(self, call.into_inner(), time_left).instrument(span.clone()).await;
        // It may quote the request, and a header that is too long ends every call on the connection.
        let result = result.map_err(|status| Status::new(status.code(), format!("{:.1000}", status.message())));
        span.in_scope(|| match &result {
            Ok(_) => info!("answered"),
            Err(status) => warn!(code = ?status.code(), "{}", status.message()),
        });
        result.map(Response::new)
    }
}

fn not_offered() -> Status {
    Status::unimplemented("this call is not offered; see ControllerGetCapabilities")
}

#[tonic::async_trait]
impl Controller for Service {
    async fn controller_get_capabilities(
        &self,
        call: Request<ControllerGetCapabilitiesRequest>,
    ) -> Reply<ControllerGetCapabilitiesResponse> {
        self.answer(call, None, Self::list_capabilities).await
    }

    async fn create_volume(&self, call: Request<CreateVolumeRequest>) -> Reply<CreateVolumeResponse> {
        self.answer(call, Some(Type::CreateDeleteVolume), Self::create).await
    }

    async fn delete_volume(&self, call: Request<DeleteVolumeRequest>) -> Reply<DeleteVolumeResponse> {
        self.answer(call, Some(Type::CreateDeleteVolume), Self::delete).await
    }

    async fn controller_publish_volume(
        &self,
        call: Request<ControllerPublishVolumeRequest>,
    ) -> Reply<ControllerPublishVolumeResponse> {
        self.answer(call, None, Self::publish).await
    }

    async fn controller_unpublish_volume(
        &self,
        call: Request<ControllerUnpublishVolumeRequest>,
    ) -> Reply<ControllerUnpublishVolumeResponse> {
        self.answer(call, None, Self::unpublish).await
    }

    async fn validate_volume_capabilities(
        &self,
        call: Request<ValidateVolumeCapabilitiesRequest>,
    ) -> Reply<ValidateVolumeCapabilitiesResponse> {
        self.answer(call, None, Self::validate).await
    }

    async fn controller_expand_volume(
        &self,
        call: Request<ControllerExpandVolumeRequest>,
    ) -> Reply<ControllerExpandVolumeResponse> {
        self.answer(call, Some(Type::ExpandVolume), Self::expand).await
    }

    async fn controller_modify_volume(
        &self,
        call: Request<ControllerModifyVolumeRequest>,
    ) -> Reply<ControllerModifyVolumeResponse> {
        self.answer(call, Some(Type::ModifyVolume), Self::modify).await
    }

    async fn create_snapshot(&self, call: Request<CreateSnapshotRequest>) -> Reply<CreateSnapshotResponse> {
        self.answer(call, Some(Type::CreateDeleteSnapshot), Self::take_snapshot).await
    }

    async fn delete_snapshot(&self, call: Request<DeleteSnapshotRequest>) -> Reply<DeleteSnapshotResponse> {
        self.answer(call, Some(Type::CreateDeleteSnapshot), Self::remove_snapshot).await
    }

    async fn list_volumes(&self, call: Request<ListVolumesRequest>) -> Reply<ListVolumesResponse> {
        self.answer(call, Some(Type::ListVolumes), Self::page_of_volumes).await
    }

    async fn controller_get_volume(
        &self,
        _: Request<ControllerGetVolumeRequest>,
    ) -> Reply<ControllerGetVolumeResponse> {
        Err(not_offered())
    }

    async fn list_snapshots(&self, call: Request<ListSnapshotsRequest>) -> Reply<ListSnapshotsResponse> {
        self.answer(call, Some(Type::ListSnapshots), Self::page_of_snapshots).await
    }
}

impl Service {
    async fn list_capabilities(
        &self,
        _: ControllerGetCapabilitiesRequest,
        _: Duration,
    ) -> Result<ControllerGetCapabilitiesResponse, Status> {
        Ok(identity::controller_capabilities(&self.capabilities, self.lists))
    }
}
