//! The CSI Identity and Node services: they check each request, and run one call at a time on each volume.

use std::{collections::HashMap, path::PathBuf, sync::Arc, time::Duration};

use diskmoor_csi::v1::{
    identity_server::Identity,
    node_server::Node,
    node_service_capability::{Rpc, rpc},
    plugin_capability::volume_expansion,
    *,
};
use diskmoor_types::DiskId;
use tokio::time::timeout;
use tonic::{Request, Response, Status};
use tracing::{Instrument, info, info_span, warn};

use crate::{
    Settings,
    error::{Error, Result},
    platform::Platform,
    request,
    tuning::Tuning,
    volumes::{self, Volumes},
};

/// How long a call waits for its disk to be attached. The kubelet gives a call up after 2 minutes.
const ATTACH_TIMEOUT: Duration = Duration::from_secs(100);

pub type Reply<T> = Result<Response<T>, Status>;

pub struct Service {
    client: kube::Client,
    settings: Arc<Settings>,
    platform: Arc<dyn Platform>,
    volumes: Arc<Volumes>,
}

impl Service {
    pub fn new(
        client: kube::Client,
        settings: Arc<Settings>,
        platform: Arc<dyn Platform>,
        volumes: Arc<Volumes>,
    ) -> Self {
        Self { client, settings, platform, volumes }
    }

    fn disk(&self, handle: &str) -> Result<DiskId> {
        if handle.is_empty() { Err(request::missing("volume_id")) } else { Ok(self.platform.disk_id(handle)) }
    }

    fn path(&self, field: &str, text: &str) -> Result<PathBuf> {
        request::path(field, text, &self.settings.kubelet_dir)
    }

    /// Checks the path of a volume that should be mounted. Nothing of ours is mounted at a path that we would refuse to
    /// mount at.
    fn volume_path(&self, text: &str) -> Result<PathBuf> {
        let elsewhere = |error| if text.is_empty() { error } else { Error::NotMounted(format!("{text:.200}").into()) };
        self.path("volume_path", text).map_err(elsewhere)
    }

    /// In direct mode the kubelet calls before the disk is attached, and passes no publish context. A call that failed would be
    /// repeated only after a growing pause, so it waits. It has no lock meanwhile, so that the controller's requests are
    /// answered. A Cinder volume has no publish context in either mode, and the wait does it no harm.
    async fn await_primary(&self, handle: &str, publish_context: &HashMap<String, String>) -> Result<()> {
        if publish_context.is_empty() {
            let _ = timeout(ATTACH_TIMEOUT, self.volumes.records.until_primary(&self.disk(handle)?)).await;
        }
        Ok(())
    }

    /// Runs `work` in a task of its own, so that it ends, and keeps its lock, even if the kubelet hangs up.
    async fn run<T, F>(
        &self,
        call: &str,
        handle: &str,
        work: impl FnOnce(Arc<Volumes>, DiskId) -> F,
    ) -> Result<T, Status>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let disk = self.disk(handle)?;
        let lock_guard = self.volumes.locks.take(&disk)?;
        let span = info_span!("volume", call, disk = disk.name());
        let work = work(self.volumes.clone(), disk);
        let task = async move {
            let _lock = lock_guard;
            work.await.inspect(|_| info!("done")).inspect_err(|error| warn!("{error}"))
        };
        let result = tokio::spawn(task.instrument(span)).await;
        Ok(result.map_err(|_| Status::unavailable("the call ended unexpectedly; see the node plugin's log"))??)
    }
}

#[async_trait::async_trait]
impl Node for Service {
    async fn node_stage_volume(&self, call: Request<NodeStageVolumeRequest>) -> Reply<NodeStageVolumeResponse> {
        let call = call.into_inner();
        let staging = self.path("staging_target_path", &call.staging_target_path)?;
        let access = request::access(call.volume_capability, &call.volume_context);
        let request = access.and_then(|access| Ok((access, Tuning::of(&call.volume_context)?)));
        if request.is_ok() {
            self.await_primary(&call.volume_id, &call.publish_context).await?;
        }
        let work = async move |volumes: Arc<Volumes>, disk| volumes.stage(&disk, request, &staging).await;
        self.run("stage", &call.volume_id, work).await?;
        Ok(Response::new(NodeStageVolumeResponse {}))
    }

    async fn node_unstage_volume(&self, call: Request<NodeUnstageVolumeRequest>) -> Reply<NodeUnstageVolumeResponse> {
        let call = call.into_inner();
        let staging = self.path("staging_target_path", &call.staging_target_path)?;
        let work = async move |volumes: Arc<Volumes>, disk| volumes.unstage(&disk, &staging).await;
        self.run("unstage", &call.volume_id, work).await?;
        Ok(Response::new(NodeUnstageVolumeResponse {}))
    }

    async fn node_publish_volume(&self, call: Request<NodePublishVolumeRequest>) -> Reply<NodePublishVolumeResponse> {
        let call = call.into_inner();
        let staging = self.path("staging_target_path", &call.staging_target_path)?;
        let target = self.path("target_path", &call.target_path)?;
        let publish_mode = request::PublishMode::of(&call);
        let access = request::access(call.volume_capability, &call.volume_context)?;
        self.await_primary(&call.volume_id, &call.publish_context).await?;
        let work = async move |volumes: Arc<Volumes>, disk| {
            volumes.publish(&disk, access, &staging, &target, publish_mode).await
        };
        self.run("publish", &call.volume_id, work).await?;
        Ok(Response::new(NodePublishVolumeResponse {}))
    }

    async fn node_unpublish_volume(
        &self,
        call: Request<NodeUnpublishVolumeRequest>,
    ) -> Reply<NodeUnpublishVolumeResponse> {
        let call = call.into_inner();
        let target = self.path("target_path", &call.target_path)?;
        self.run("unpublish", &call.volume_id, async move |_, _| volumes::unpublish(&target).await).await?;
        Ok(Response::new(NodeUnpublishVolumeResponse {}))
    }

    async fn node_get_volume_stats(
        &self,
        call: Request<NodeGetVolumeStatsRequest>,
    ) -> Reply<NodeGetVolumeStatsResponse> {
        let call = call.into_inner();
        self.disk(&call.volume_id)?;
        let usage = volumes::usage(&self.volume_path(&call.volume_path)?).await?;
        Ok(Response::new(NodeGetVolumeStatsResponse { usage }))
    }

    async fn node_expand_volume(&self, call: Request<NodeExpandVolumeRequest>) -> Reply<NodeExpandVolumeResponse> {
        let call = call.into_inner();
        let path = self.volume_path(&call.volume_path)?;
        let wanted = u64::try_from(call.capacity_range.unwrap_or_default().required_bytes);
        let wanted = wanted.map_err(|_| Error::Invalid("required_bytes is negative".into()))?;
        let work = async move |volumes: Arc<Volumes>, disk| volumes.expand(&disk, &path, wanted).await;
        let capacity_bytes = self.run("expand", &call.volume_id, work).await?;
        Ok(Response::new(NodeExpandVolumeResponse { capacity_bytes }))
    }

    async fn node_get_capabilities(
        &self,
        _: Request<NodeGetCapabilitiesRequest>,
    ) -> Reply<NodeGetCapabilitiesResponse> {
        use rpc::Type::{ExpandVolume, GetVolumeStats, SingleNodeMultiWriter, StageUnstageVolume};
        let capabilities = [StageUnstageVolume, GetVolumeStats, ExpandVolume, SingleNodeMultiWriter]
            .map(|kind| node_service_capability::Type::Rpc(Rpc { r#type: kind.into() }))
            .map(|kind| NodeServiceCapability { r#type: Some(kind) });
        Ok(Response::new(NodeGetCapabilitiesResponse { capabilities: capabilities.into() }))
    }

    async fn node_get_info(&self, _: Request<NodeGetInfoRequest>) -> Reply<NodeGetInfoResponse> {
        let node_info = crate::node_info::read(&self.client, &self.settings, &self.volumes)
            .await
            .inspect_err(|error| warn!("{error}"))?;
        Ok(Response::new(NodeGetInfoResponse {
            node_id: node_info.id.unwrap_or_else(|| self.settings.node.clone()),
            max_volumes_per_node: node_info.slots.into(),
            accessible_topology: Some(Topology { segments: node_info.topology.into_iter().collect() })
                .filter(|it| !it.segments.is_empty()),
        }))
    }
}

#[async_trait::async_trait]
impl Identity for Service {
    async fn get_plugin_info(&self, _: Request<GetPluginInfoRequest>) -> Reply<GetPluginInfoResponse> {
        let (name, vendor_version) = (self.settings.driver.clone(), env!("CARGO_PKG_VERSION").into());
        Ok(Response::new(GetPluginInfoResponse { name, vendor_version }))
    }

    async fn get_plugin_capabilities(
        &self,
        _: Request<GetPluginCapabilitiesRequest>,
    ) -> Reply<GetPluginCapabilitiesResponse> {
        Ok(Response::new(GetPluginCapabilitiesResponse::ours(Some(volume_expansion::Type::Online))))
    }

    async fn probe(&self, _: Request<ProbeRequest>) -> Reply<ProbeResponse> {
        Ok(Response::new(ProbeResponse::default()))
    }
}
