//! The StorageClass.

use std::fmt::Debug;

use diskmoor_types::{Attributes, Capabilities, FILESYSTEMS, SecretRef, Topology};
use k8s_openapi::api::storage::v1 as storage;

use super::{
    Meta, PendingPvc, Pv, in_tree,
    meta::option_annotations,
    mistakes,
    reserved::{self, SecretRefError, Variables},
};

const SECRET_PURPOSES: [&str; 8] = [
    "",
    "provisioner-",
    "controller-publish-",
    "node-stage-",
    "node-publish-",
    "controller-expand-",
    "node-expand-",
    "controller-modify-",
];

/// Allowed topologies multiply out, so a small class could describe millions of places.
const MAX_TOPOLOGIES: usize = 1000;

/// A StorageClass of our driver or of its in-tree plugin, or another that sets options for the volumes which name it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StorageClass {
    /// The parameters, without those under `csi.storage.k8s.io/`.
    pub parameters: Attributes,
    /// The parameters that refer to Secrets, without their prefix.
    pub secrets: Attributes,
    pub fs_type: Option<String>,
    pub mount_options: Vec<String>,
    pub retain: bool,
    pub waits_for_pod: bool,
    /// Where a disk of this class may be. Empty means anywhere.
    pub allowed_topologies: Vec<Topology>,
    /// The annotations that set its volumes' options.
    pub options: Attributes,
    pub validation_error: Option<String>,
    /// The class is another provisioner's, so only its options count.
    pub is_foreign: bool,
}

impl StorageClass {
    pub fn trim(object: storage::StorageClass, driver: &str, capabilities: &Capabilities) -> Option<Self> {
        let in_tree = in_tree::plugin(driver).filter(|plugin| plugin.name == object.provisioner);
        if object.provisioner != driver && in_tree.is_none() {
            let options = option_annotations(&object.metadata);
            return (!options.is_empty()).then(|| Self { options, is_foreign: true, ..Self::default() });
        }
        let mut class = Self {
            mount_options: object.mount_options.unwrap_or_default(),
            retain: object.reclaim_policy.as_deref() == Some("Retain"),
            waits_for_pod: object.volume_binding_mode.as_deref() == Some("WaitForFirstConsumer"),
            options: option_annotations(&object.metadata),
            ..Self::default()
        };
        for term in object.allowed_topologies.into_iter().flatten() {
            let mut topologies = vec![Topology::new()];
            for expression in term.match_label_expressions.into_iter().flatten() {
                let of_zones = in_tree.filter(|_| in_tree::ZONE_KEYS.contains(&expression.key.as_str()));
                let values = expression.values.iter();
                let choices = values
                    .map(|value| of_zones.map_or_else(|| (expression.key.clone(), value.clone()), |it| it.zone(value)));
                let combined = choices.flat_map(|choice| {
                    topologies
                        .iter()
                        .map(move |topology| topology.clone().into_iter().chain([choice.clone()]).collect())
                });
                topologies = combined.take(MAX_TOPOLOGIES + 1).collect();
            }
            class.allowed_topologies.extend(topologies);
            if class.allowed_topologies.len() > MAX_TOPOLOGIES {
                let validation_error =
                    format!("its allowedTopologies describe more than {MAX_TOPOLOGIES} places; list only the zones");
                return Some(Self { validation_error: Some(validation_error), ..Self::default() });
            }
        }
        for (key, value) in object.parameters.into_iter().flatten() {
            if let Some(own) = reserved::key(&key) {
                if own == "fstype" {
                    class.fs_type = Some(value.trim().to_lowercase());
                } else if capabilities.secrets && reserved::is_secret_key(&own, &SECRET_PURPOSES) {
                    class.secrets.insert(own, value);
                } else {
                    class.validation_error = Some(format!("parameter {key} is not supported; use a class without it"));
                }
                continue;
            }
            match (key.to_lowercase().as_str(), in_tree) {
                (name, _)
                    if capabilities.roles
                        && let Some(option) = mistakes::option_meant_by_parameter(name) =>
                {
                    class.validation_error =
                        Some(format!("{key} is not a parameter; use a class that has it as the annotation {option}"));
                }
                ("zone" | "zones", Some(plugin)) if class.allowed_topologies.is_empty() => {
                    class.allowed_topologies = value.split(',').map(|zone| [plugin.zone(zone.trim())].into()).collect();
                }
                ("zone" | "zones", Some(_)) => {
                    class.validation_error =
                        Some(format!("parameter {key} conflicts with its other zones; use allowedTopologies alone"));
                }
                _ => {
                    class.parameters.insert(key, value);
                }
            }
        }
        let unknown = |fs_type: &&str| !capabilities.shared_filesystems && !FILESYSTEMS.contains(fs_type);
        if let Some(fs_type) = class.fs_type.as_deref().filter(unknown) {
            class.validation_error = Some(format!(
                "parameter csi.storage.k8s.io/fstype is {fs_type:?}; use one of {}",
                FILESYSTEMS.join(", ")
            ));
        }
        Some(class)
    }

    /// Whether a node with these labels is in one of the allowed topologies.
    pub fn allows_node(&self, labels: &Attributes) -> bool {
        let has_all = |allowed: &Topology| allowed.iter().all(|(key, value)| labels.get(key) == Some(value));
        self.allowed_topologies.is_empty() || self.allowed_topologies.iter().any(has_all)
    }

    /// The Secret for one of the calls about `claim`'s volume. `purpose` is the start of its keys.
    pub fn secret(&self, purpose: &str, claim: &PendingPvc) -> Result<Option<SecretRef>, SecretRefError> {
        self.secret_of(&claim.pv(), purpose, claim)
    }

    /// The Secret for deleting a volume that was made by hand, or before provisioners noted this Secret on it.
    pub fn deletion_secret(&self, pv: &Pv) -> Option<SecretRef> {
        let claim =
            PendingPvc { meta: Meta { name: pv.claim.as_ref()?.key(), ..Meta::default() }, ..PendingPvc::default() };
        self.secret_of(&pv.meta.name, "provisioner-", &claim).ok()?
    }

    fn secret_of(&self, pv: &str, purpose: &str, claim: &PendingPvc) -> Result<Option<SecretRef>, SecretRefError> {
        let (namespace, name) = claim.namespace_and_name();
        let annotations =
            claim.annotations.iter().map(|(key, value)| (format!("pvc.annotations['{key}']"), value.clone()));
        let variables = Variables {
            anywhere: [("pv.name".into(), pv.into()), ("pvc.namespace".into(), namespace.into())].into(),
            in_names: annotations.chain([("pvc.name".into(), name.into())]).collect(),
        };
        let own = reserved::secret(&self.secrets, purpose, &variables)?;
        Ok(own.or(reserved::secret(&self.secrets, "", &variables)?))
    }

    pub fn check_secrets(&self, claim: &PendingPvc) -> Result<(), SecretRefError> {
        SECRET_PURPOSES.iter().try_for_each(|purpose| self.secret(purpose, claim).map(drop))
    }
}
