//! From a claim, its class and the nodes' topology to the request for a disk.

use std::fmt::Debug;

use diskmoor_types::{
    AccessMode, Attributes, Capabilities, CloudError, ContentSource, NodeName, Topology, VolumeRequest, VolumeSpec,
};
use sha2::{Digest, Sha256};

use crate::{
    objects::{DataSource, StorageClass, reserved::SecretRefError},
    planner::builder::Stop,
    reason::{Blocked, Reason},
    view::{DataSourceError, ProvisioningInput, ResolvedDataSource},
};

/// Why no volume can be made for a claim, as a clause with the cause and the remedy.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(super) enum ProvisionBlocker {
    #[error("{0}")]
    InvalidClaim(String),
    #[error("StorageClass {0:?} does not exist or has another provisioner; create it, or use another")]
    ClassNotFound(String),
    #[error("StorageClass {class} cannot be used: {cause}")]
    InvalidClass { class: String, cause: String },
    #[error(transparent)]
    Secret(SecretRefError),
    #[error("parameters fsType and csi.storage.k8s.io/fstype differ; use a class with one of them")]
    TwoFilesystems,
    #[error("the driver cannot fill a volume from {0}; create the claim without a data source")]
    DataSourceUnsupported(DataSource),
    #[error("its data source, {0}, {1}")]
    DataSource(DataSource, DataSourceError),
    #[error("the driver does not support spec.volumeAttributesClassName; create the claim without it")]
    AttributesClassUnsupported,
    #[error("VolumeAttributesClass {0} does not exist or is another driver's; create it")]
    AttributesClassNotFound(String),
    #[error("node {0:?} no longer exists, so the scheduler will choose another")]
    NodeGone(NodeName),
    #[error("node {0} has not registered the driver; check that the node plugin runs there")]
    NodeUnregistered(NodeName),
    #[error("node {0} is outside the class's allowedTopologies; use another node or class")]
    NodeNotAllowed(NodeName),
    #[error("no node has registered the driver, so the zone is unknown; check that the node plugin runs")]
    NoTopology,
    #[error("AzVolume {0} was edited, and no longer describes the disk to create; undo the edit")]
    RequestEdited(String),
    #[error(transparent)]
    Backend(CloudError),
}

impl From<ProvisionBlocker> for Stop {
    fn from(cause: ProvisionBlocker) -> Self {
        Blocked::new(Reason::VolumeUnavailable, format!("No volume can be made for the claim: {cause}.")).into()
    }
}

/// The request that the claim makes. `None` while the scheduler has yet to choose a node for the claim's pod.
pub(super) fn build_request(
    input: &ProvisioningInput,
    capabilities: &Capabilities,
) -> Result<Option<VolumeRequest>, ProvisionBlocker> {
    let claim = &input.claim;
    if let Some(cause) = &claim.validation_error {
        return Err(ProvisionBlocker::InvalidClaim(cause.clone()));
    }
    let class = usable_class(input)?;
    if claim.selected_node.is_none() && class.waits_for_pod {
        return Ok(None);
    }
    let topology_requirement = topology_requirement(input, class, capabilities)?;
    let invalid =
        |cause: SecretRefError| ProvisionBlocker::InvalidClass { class: claim.class.clone(), cause: cause.to_string() };
    class.check_secrets(claim).map_err(invalid)?;
    let source = content_source(input, capabilities)?;
    let (namespace, name) = claim.namespace_and_name();
    Ok(Some(VolumeRequest {
        pv: claim.pv().to_string(),
        claim_namespace: namespace.into(),
        claim_name: name.into(),
        parameters: class.parameters.clone(),
        mutable_parameters: mutable_parameters(input, capabilities)?,
        required_bytes: source.as_ref().map_or(0, |(_, bytes)| *bytes).max(claim.required_bytes),
        source: source.map(|(source, _)| source),
        limit_bytes: claim.limit_bytes,
        access_modes: claim.access_modes.iter().map(|mode| AccessMode::from_kubernetes(mode)).collect(),
        block: claim.block,
        fs_type: class.fs_type.clone().filter(|_| !claim.block),
        mount_flags: if claim.block { Vec::new() } else { class.mount_options.clone() },
        secret: class.secret("provisioner-", claim).map_err(invalid)?,
        topology_requirement,
        unsettled: false,
    }))
}

pub(super) fn usable_class(input: &ProvisioningInput) -> Result<&StorageClass, ProvisionBlocker> {
    let name = &input.claim.class;
    let class = input.class.as_ref().ok_or_else(|| ProvisionBlocker::ClassNotFound(name.clone()))?;
    match &class.validation_error {
        Some(cause) => Err(ProvisionBlocker::InvalidClass { class: name.clone(), cause: cause.clone() }),
        None => Ok(class),
    }
}

/// The PersistentVolume's filesystem. Kubernetes applies a pod's fsGroup only to a volume that names its filesystem, so a
/// disk always has one.
pub(super) fn fs_type(
    input: &ProvisioningInput,
    spec: &VolumeSpec,
    capabilities: &Capabilities,
) -> Result<Option<String>, ProvisionBlocker> {
    let default = (!capabilities.shared_filesystems).then(|| "ext4".into());
    match (&usable_class(input)?.fs_type, &spec.fs_type) {
        (Some(one), Some(other)) if one != other => Err(ProvisionBlocker::TwoFilesystems),
        _ if input.claim.block => Ok(None),
        (one, other) => Ok(one.clone().or(other.clone()).or(default)),
    }
}

/// What to fill the disk from, and the least size for that.
fn content_source(
    input: &ProvisioningInput,
    capabilities: &Capabilities,
) -> Result<Option<(ContentSource, i64)>, ProvisionBlocker> {
    let Some(named) = &input.claim.source else { return Ok(None) };
    if !(if matches!(named, DataSource::Claim(_)) { capabilities.clone } else { capabilities.snapshot }) {
        return Err(ProvisionBlocker::DataSourceUnsupported(named.clone()));
    }
    let source = input.source.as_ref().ok_or(DataSourceError::NotFound).and_then(|it| it.content_source(&input.claim));
    source.map(Some).map_err(|cause| ProvisionBlocker::DataSource(named.clone(), cause))
}

fn mutable_parameters(input: &ProvisioningInput, capabilities: &Capabilities) -> Result<Attributes, ProvisionBlocker> {
    match (&input.claim.attributes_class, &input.attributes) {
        (None, _) => Ok(Attributes::new()),
        (Some(_), _) if !capabilities.modify => Err(ProvisionBlocker::AttributesClassUnsupported),
        (Some(name), None) => Err(ProvisionBlocker::AttributesClassNotFound(name.clone())),
        (_, Some(parameters)) => Ok((**parameters).clone()),
    }
}

/// Where the disk may be, best first.
fn topology_requirement(
    input: &ProvisioningInput,
    class: &StorageClass,
    capabilities: &Capabilities,
) -> Result<Vec<Topology>, ProvisionBlocker> {
    // A class may also restrict labels that are no part of the driver's topology. The scheduler sees to those.
    let fits = |topology: &Topology, allowed: &Topology| {
        allowed.iter().all(|(key, value)| topology.get(key).is_none_or(|has| has == value))
    };
    let allowed = &class.allowed_topologies;
    let is_allowed = |topology: &&Topology| allowed.is_empty() || allowed.iter().any(|allowed| fits(topology, allowed));
    let mut topologies: Vec<Topology> = input.topologies.iter().filter(is_allowed).cloned().collect();
    match &input.claim.selected_node {
        Some(node) if !input.selected_node_exists => return Err(ProvisionBlocker::NodeGone(node.clone())),
        _ if !capabilities.topology => return Ok(Vec::new()),
        Some(node) if input.topologies.is_empty() => return Err(ProvisionBlocker::NodeUnregistered(node.clone())),
        Some(node) if topologies.is_empty() => return Err(ProvisionBlocker::NodeNotAllowed(node.clone())),
        None if topologies.is_empty() && allowed.is_empty() => return Err(ProvisionBlocker::NoTopology),
        None if topologies.is_empty() => topologies.clone_from(allowed),
        _ => {}
    }
    let first = zone_index(input.claim.namespace_and_name().1) % topologies.len();
    topologies.rotate_left(first);
    // A clone is often possible only beside its source.
    if let Some(ResolvedDataSource::Claim(_, pv)) = &input.source {
        topologies.sort_by_key(|topology| pv.node_affinity.as_ref().is_some_and(|terms| !terms.admit("", topology)));
    }
    topologies.extend(input.other_topologies.difference(&input.topologies).filter(is_allowed).cloned());
    // An earlier provisioner may have begun the disk in an allowed zone that has no node.
    if input.claim.selected_node.is_none() && !capabilities.attaches_by_publish() {
        let has_node = |allowed: &&Topology| topologies.iter().any(|topology| fits(topology, allowed));
        topologies.extend(Vec::from_iter(allowed.iter().filter(|allowed| !has_node(allowed)).cloned()));
    }
    Ok(topologies)
}

/// The number that chooses a claim's zone. A StatefulSet's claims are named `template-set-ordinal`, so its pods go
/// round the zones. The template is left out, so all claims of one pod land in the same zone.
fn zone_index(claim: &str) -> usize {
    let numbered = claim.rsplit_once('-').and_then(|(stem, ordinal)| Some((stem, ordinal.parse::<u16>().ok()?)));
    let (set, ordinal) = match numbered {
        Some((stem, ordinal)) => (stem.rsplit('-').next().unwrap_or(stem), ordinal),
        None => (claim, 0),
    };
    usize::from(Sha256::digest(set)[0]) + usize::from(ordinal)
}
