//! Who the driver is and what it can do, by its own account.

use std::collections::BTreeSet;

use diskmoor_csi::v1::{
    self as csi, controller_service_capability as controller, node_service_capability as node,
    plugin_capability::{self as plugin, service::Type as Service, volume_expansion::Type as Expansion},
};
use diskmoor_types::{self as types, AttachModel, Capabilities, is_object_name};
use tonic::{Code, Status};

use crate::{connection::Connection, fault};

pub(crate) use self::controller::rpc::Type as Rpc;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Profile {
    pub(crate) name: String,
    rpcs: BTreeSet<Rpc>,
    topology: bool,
    expands_only_offline: bool,
    expands_on_node: bool,
}

/// Why the driver cannot be used yet, as a clause with its remedy.
#[derive(Debug, thiserror::Error)]
pub(crate) enum DiscoveryError {
    #[error("{0}; run the controller as a user who may write to the socket")]
    Forbidden(std::io::Error),
    #[error("{0}; check that it runs, and --csi-address")]
    Unreachable(std::io::Error),
    #[error("{method} failed: {cause}; see its log")]
    Call { method: &'static str, cause: String },
    #[error("it says that it is not ready; see its log")]
    NotReady,
    #[error("its name, {0:.80?}, is not one that Kubernetes accepts; see its log")]
    InvalidName(String),
}

impl Profile {
    /// Asks the driver for its name and its capabilities.
    pub(crate) async fn discover(connection: &Connection) -> Result<Self, DiscoveryError> {
        let failed =
            |method| move |status: Status| DiscoveryError::Call { method, cause: fault::describe(&status, &[]) };
        let mut identity = connection.identity();
        let probe = identity.probe(csi::ProbeRequest {}).await.map_err(failed("Probe"))?;
        if probe.get_ref().ready == Some(false) {
            return Err(DiscoveryError::NotReady);
        }
        let info = identity.get_plugin_info(csi::GetPluginInfoRequest {}).await.map_err(failed("GetPluginInfo"))?;
        let mut profile = Self { name: info.into_inner().name, ..Self::default() };
        if profile.name.len() > 63 || !is_object_name(&profile.name.to_ascii_lowercase()) {
            return Err(DiscoveryError::InvalidName(profile.name));
        }

        let reply = identity.get_plugin_capabilities(csi::GetPluginCapabilitiesRequest {}).await;
        let (mut services, mut expansions) = (Vec::new(), Vec::new());
        for capability in reply.map_err(failed("GetPluginCapabilities"))?.into_inner().capabilities {
            match capability.r#type {
                Some(plugin::Type::Service(service)) => services.push(service.r#type()),
                Some(plugin::Type::VolumeExpansion(expansion)) => expansions.push(expansion.r#type()),
                None => {}
            }
        }
        profile.topology = services.contains(&Service::VolumeAccessibilityConstraints);
        profile.expands_only_offline =
            expansions.contains(&Expansion::Offline) && !expansions.contains(&Expansion::Online);

        if services.contains(&Service::ControllerService) {
            let reply =
                connection.controller().controller_get_capabilities(csi::ControllerGetCapabilitiesRequest {}).await;
            let listed = reply.map_err(failed("ControllerGetCapabilities"))?.into_inner().capabilities;
            let rpcs = listed.into_iter().filter_map(|it| it.r#type).map(|controller::Type::Rpc(rpc)| rpc.r#type());
            profile.rpcs = rpcs.filter(|rpc| *rpc != Rpc::Unknown).collect();
        }
        if !profile.has(Rpc::ExpandVolume) {
            let listed = match connection.node().node_get_capabilities(csi::NodeGetCapabilitiesRequest {}).await {
                Err(status) if status.code() == Code::Unimplemented => Vec::new(),
                reply => reply.map_err(failed("NodeGetCapabilities"))?.into_inner().capabilities,
            };
            let mut rpcs = listed.into_iter().filter_map(|it| it.r#type).map(|node::Type::Rpc(rpc)| rpc.r#type());
            profile.expands_on_node = rpcs.any(|rpc| rpc == node::rpc::Type::ExpandVolume);
        }
        Ok(profile)
    }

    pub(crate) fn has(&self, rpc: Rpc) -> bool {
        self.rpcs.contains(&rpc)
    }

    pub(crate) fn capabilities(&self) -> Capabilities {
        let attach = self.has(Rpc::PublishUnpublishVolume);
        let readable = self.has(Rpc::ListVolumes) || self.has(Rpc::GetVolume);
        let lists_holders = attach && readable && self.has(Rpc::ListVolumesPublishedNodes);
        Capabilities {
            attach,
            attach_model: if lists_holders { AttachModel::PublishAndList } else { AttachModel::PublishOnly },
            roles: false,
            topology: self.topology,
            shared_filesystems: true,
            provision: self.has(Rpc::CreateDeleteVolume),
            clone: self.has(Rpc::CloneVolume),
            snapshot: self.has(Rpc::CreateDeleteSnapshot),
            expansion: match self.has(Rpc::ExpandVolume) {
                true if self.expands_only_offline => types::Expansion::Offline,
                true => types::Expansion::Online,
                false if self.expands_on_node => types::Expansion::OnNode,
                false => types::Expansion::None,
            },
            modify: self.has(Rpc::ModifyVolume),
            secrets: true,
            ..Capabilities::BASIC
        }
    }
}
