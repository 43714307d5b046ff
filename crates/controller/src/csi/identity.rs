//! What the service is and can do, from the back end's capabilities.

use diskmoor_csi::v1::{
    controller_service_capability::{Rpc, rpc},
    identity_server::Identity,
    plugin_capability::volume_expansion,
    *,
};
use diskmoor_types::{Capabilities, Expansion};
use tonic::{Request, Response, Status};

use super::Service;
use crate::settings::CsiLists;

#[tonic::async_trait]
impl Identity for Service {
    async fn get_plugin_info(
        &self,
        _: Request<GetPluginInfoRequest>,
    ) -> Result<Response<GetPluginInfoResponse>, Status> {
        let (name, vendor_version) = (self.cluster.cache.read().driver().into(), env!("CARGO_PKG_VERSION").into());
        Ok(Response::new(GetPluginInfoResponse { name, vendor_version }))
    }

    async fn get_plugin_capabilities(
        &self,
        _: Request<GetPluginCapabilitiesRequest>,
    ) -> Result<Response<GetPluginCapabilitiesResponse>, Status> {
        let expansion = match self.capabilities.expansion {
            Expansion::None => None,
            Expansion::Offline => Some(volume_expansion::Type::Offline),
            Expansion::OnNode | Expansion::Online => Some(volume_expansion::Type::Online),
        };
        Ok(Response::new(GetPluginCapabilitiesResponse::ours(expansion)))
    }

    /// Sidecars wait for this before they campaign, so those beside the leader are the ones that win.
    async fn probe(&self, _: Request<ProbeRequest>) -> Result<Response<ProbeResponse>, Status> {
        Ok(Response::new(ProbeResponse { ready: Some(self.cluster.leadership.is_leading()) }))
    }
}

pub(super) fn offered(capabilities: &Capabilities, lists: CsiLists) -> impl Iterator<Item = rpc::Type> {
    let all = [
        (rpc::Type::CreateDeleteVolume, capabilities.provision),
        (rpc::Type::PublishUnpublishVolume, true),
        (rpc::Type::CreateDeleteSnapshot, capabilities.snapshot),
        (rpc::Type::CloneVolume, capabilities.provision && capabilities.clone),
        (rpc::Type::ExpandVolume, matches!(capabilities.expansion, Expansion::Offline | Expansion::Online)),
        (rpc::Type::SingleNodeMultiWriter, true),
        (rpc::Type::ModifyVolume, capabilities.modify),
        (rpc::Type::ListVolumes, lists.volumes),
        (rpc::Type::ListVolumesPublishedNodes, lists.volumes),
        (rpc::Type::ListSnapshots, lists.snapshots),
    ];
    all.into_iter().filter_map(|(kind, offered)| offered.then_some(kind))
}

pub(super) fn controller_capabilities(
    capabilities: &Capabilities,
    lists: CsiLists,
) -> ControllerGetCapabilitiesResponse {
    let kinds =
        offered(capabilities, lists).map(|kind| controller_service_capability::Type::Rpc(Rpc { r#type: kind.into() }));
    let capabilities = kinds.map(|kind| ControllerServiceCapability { r#type: Some(kind) }).collect();
    ControllerGetCapabilitiesResponse { capabilities }
}
