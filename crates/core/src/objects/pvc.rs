//! The PersistentVolumeClaim, while it waits for a volume and once it is bound.

use std::{
    fmt::{self, Debug},
    sync::Arc,
};

use diskmoor_api::keys;
use diskmoor_types::{Attributes, NodeName, PvName, quantity};
use k8s_openapi::{
    api::core::v1::{PersistentVolumeClaim, PersistentVolumeClaimCondition},
    apimachinery::pkg::{api::resource::Quantity, apis::meta::v1::ObjectMeta},
};
use serde::{Deserialize, Serialize};

use super::{
    Meta,
    meta::{is_true, lookup, storage_bytes},
};
use crate::names;

const PROVISIONER_KEYS: [&str; 3] =
    ["volume.kubernetes.io/storage-provisioner", "volume.beta.kubernetes.io/storage-provisioner", names::MIGRATED_TO];

const BETA_CLASS: &str = "volume.beta.kubernetes.io/storage-class";

/// What a claim is filled from, by `namespace/name`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum DataSource {
    Claim(Arc<str>),
    Snapshot(Arc<str>),
}

impl fmt::Display for DataSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Claim(key) => write!(f, "claim {key}"),
            Self::Snapshot(key) => write!(f, "VolumeSnapshot {key}"),
        }
    }
}

/// A PersistentVolumeClaim that waits for a volume of our driver.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PendingPvc {
    pub meta: Meta,
    pub class: String,
    pub selected_node: Option<NodeName>,
    pub required_bytes: i64,
    pub limit_bytes: Option<i64>,
    pub access_modes: Vec<String>,
    pub block: bool,
    pub source: Option<DataSource>,
    pub attributes_class: Option<String>,
    /// The annotations that are short enough to be part of a Secret's name.
    pub annotations: Attributes,
    /// Why no disk can be made for the claim.
    pub validation_error: Option<String>,
}

impl PendingPvc {
    pub fn trim(object: PersistentVolumeClaim, driver: &str) -> Option<Self> {
        let (metadata, spec) = (object.metadata, object.spec?);
        let note = |key: &str| lookup(&metadata.annotations, key).filter(|value| !value.is_empty());
        let unbound = spec.volume_name.as_deref().is_none_or(str::is_empty) && metadata.deletion_timestamp.is_none();
        if !unbound || PROVISIONER_KEYS.iter().all(|key| note(key) != Some(driver)) {
            return None;
        }
        let resources = spec.resources.unwrap_or_default();
        let [required, limit] = [resources.requests, resources.limits].map(|sizes| {
            sizes.and_then(|mut sizes| sizes.remove("storage")).map(|Quantity(text)| quantity::bytes(&text))
        });
        let namespace = metadata.namespace.as_deref().unwrap_or_default();
        let foreign =
            spec.data_source_ref.as_ref().and_then(|it| it.namespace.as_deref()).is_some_and(|it| it != namespace);
        let named = spec.data_source_ref.map(|it| (it.kind, it.api_group, it.name));
        let source = match named.or(spec.data_source.map(|it| (it.kind, it.api_group, it.name))) {
            None => None,
            Some((kind, group, name)) => match (kind.as_str(), group.as_deref().unwrap_or_default()) {
                ("PersistentVolumeClaim", "") => Some(DataSource::Claim(format!("{namespace}/{name}").into())),
                ("VolumeSnapshot", "snapshot.storage.k8s.io") => {
                    Some(DataSource::Snapshot(format!("{namespace}/{name}").into()))
                }
                // A volume populator serves it, through a claim of its own.
                _ => return None,
            },
        };
        let errors = [
            (spec.selector.is_some(), "spec.selector is not supported; create the claim without it"),
            (foreign, "a data source in another namespace is not supported; use one in the claim's own"),
            (
                required.flatten().is_none() || limit == Some(None),
                "its storage size is out of range; create the claim with a size such as 10Gi",
            ),
        ];
        let short = metadata.annotations.iter().flatten().filter(|(_, value)| value.len() <= 253);
        Some(Self {
            meta: Meta::of_namespaced(&metadata),
            class: note(BETA_CLASS).map(Into::into).or(spec.storage_class_name).unwrap_or_default(),
            selected_node: note(names::SELECTED_NODE).map(Into::into),
            required_bytes: required.flatten().unwrap_or_default(),
            limit_bytes: limit.flatten(),
            access_modes: spec.access_modes.unwrap_or_default(),
            block: spec.volume_mode.as_deref() == Some("Block"),
            source,
            attributes_class: spec.volume_attributes_class_name.filter(|name| !name.is_empty()),
            annotations: short.map(|(key, value)| (key.clone(), value.clone())).collect(),
            validation_error: errors
                .into_iter()
                .find(|(holds, _)| *holds)
                .map(|(_, validation_error)| validation_error.into()),
        })
    }

    /// The name of the PersistentVolume that is made for the claim.
    pub fn pv(&self) -> PvName {
        format!("pvc-{}", self.meta.uid).into()
    }

    pub fn namespace_and_name(&self) -> (&str, &str) {
        self.meta.name.split_once('/').unwrap_or_default()
    }
}

/// A bound claim, reduced to what resizing, modifying and cloning use.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BoundPvc {
    pub meta: Meta,
    pub pv: PvName,
    pub required_bytes: i64,
    /// The VolumeAttributesClass that the claim asks for.
    pub class: Option<String>,
    /// The claim has the annotation that tells kubelets that they have nothing to grow.
    pub skips_node_expansion: bool,
    pub status: PvcStatus,
}

impl BoundPvc {
    /// A claim does not say whose volume it has. One that another driver provisioned is left out while it asks for nothing.
    pub fn trim(object: &PersistentVolumeClaim, driver: &str) -> Option<Self> {
        let (metadata, spec, status) = (&object.metadata, object.spec.as_ref()?, object.status.as_ref()?);
        let given = |text: &Option<String>| text.clone().filter(|text| !text.is_empty());
        let modification = status.modify_volume_status.as_ref();
        let claim = Self {
            pv: given(&spec.volume_name).filter(|_| status.phase.as_deref() == Some("Bound"))?.into(),
            meta: Meta::of_namespaced(metadata),
            required_bytes: storage_bytes(&spec.resources.as_ref()?.requests)?,
            class: given(&spec.volume_attributes_class_name),
            skips_node_expansion: lookup(&metadata.annotations, names::NO_NODE_EXPANSION).is_some(),
            status: PvcStatus {
                bytes: storage_bytes(&status.capacity)?,
                allocated_bytes: storage_bytes(&status.allocated_resources),
                resize_status: lookup(&status.allocated_resource_statuses, "storage").map(Into::into),
                class: given(&status.current_volume_attributes_class_name),
                modification: modification
                    .map(|it| (it.target_volume_attributes_class_name.clone().unwrap_or_default(), it.status.clone())),
                conditions: status.conditions.clone().unwrap_or_default(),
            },
        };
        let asks = claim.required_bytes > claim.status.bytes || claim.class != claim.status.class;
        (asks || modification.is_some() || may_be_ours(metadata, driver)).then_some(claim)
    }
}

/// The part of a claim's status that the resizer writes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PvcStatus {
    pub bytes: i64,
    pub allocated_bytes: Option<i64>,
    /// How the resize stands: one of [`resize_status`], or a value that a later Kubernetes adds.
    pub resize_status: Option<String>,
    pub class: Option<String>,
    /// The VolumeAttributesClass that the volume is on its way to, and how that stands.
    pub modification: Option<(String, String)>,
    #[serde(with = "super::as_json")]
    pub conditions: Vec<PersistentVolumeClaimCondition>,
}

/// The values of `status.allocatedResourceStatuses.storage`.
pub mod resize_status {
    pub const IN_PROGRESS: &str = "ControllerResizeInProgress";
    pub const INFEASIBLE: &str = "ControllerResizeInfeasible";
    pub const NODE_PENDING: &str = "NodeResizePending";
    pub const NODE_INFEASIBLE: &str = "NodeResizeInfeasible";
}

impl PvcStatus {
    pub fn condition(&self, type_: &str) -> Option<&PersistentVolumeClaimCondition> {
        self.conditions.iter().find(|condition| condition.type_ == type_)
    }

    pub fn clear(&mut self, types: &[&str]) {
        self.conditions.retain(|condition| !types.contains(&condition.type_.as_str()));
    }
}

/// How pods on several nodes can use a claim of any driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// One node can write to the claim, or the claim does not exist.
    OneWriter,
    Readers,
    /// Several nodes can write. With `opted_in`, the claim's own annotation allows a failover although its volume is
    /// not fenced.
    Writers {
        opted_in: bool,
    },
}

impl Sharing {
    pub fn of(object: &PersistentVolumeClaim) -> Self {
        let modes = object.spec.as_ref().and_then(|spec| spec.access_modes.as_deref()).unwrap_or_default();
        if modes.iter().any(|mode| mode == "ReadWriteMany") {
            let opted_in = lookup(&object.metadata.annotations, keys::FAILOVER).is_some_and(is_true);
            return Self::Writers { opted_in };
        }
        if modes == ["ReadOnlyMany"] { Self::Readers } else { Self::OneWriter }
    }
}

/// Whether the claim's volume may be of this driver. It is not if the claim asked another provisioner for it.
fn may_be_ours(claim: &ObjectMeta, driver: &str) -> bool {
    let mut named = PROVISIONER_KEYS.iter().filter_map(|key| lookup(&claim.annotations, key)).peekable();
    named.peek().is_none() || named.any(|name| name == driver || name.starts_with("kubernetes.io/"))
}
