//! Unbound claims and StorageClasses, reduced to what provisioning uses. Another driver's give `None`.

use diskmoor_api::keys;
use k8s_openapi::{
    api::{core::v1::PersistentVolumeClaim, storage::v1::StorageClass},
    apimachinery::pkg::{api::resource::Quantity, apis::meta::v1::ObjectMeta},
};

use crate::{
    capabilities::Capabilities,
    copy::DataSource,
    in_tree, names,
    order::Segments,
    quantity,
    reserved::{self, Variables},
    trim,
    usage::SecretRef,
    view::{Attributes, Meta, Pv},
    wishes,
};

const PROVISIONER_KEYS: [&str; 3] =
    ["volume.kubernetes.io/storage-provisioner", "volume.beta.kubernetes.io/storage-provisioner", names::MIGRATED_TO];
const BETA_CLASS: &str = "volume.beta.kubernetes.io/storage-class";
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
const MAX_PLACES: usize = 1000;

/// A PersistentVolumeClaim that waits for a volume of our driver.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Claim {
    /// Its name is `namespace/name`.
    pub meta: Meta,
    pub class: String,
    pub selected_node: Option<String>,
    pub required_bytes: i64,
    pub limit_bytes: Option<i64>,
    pub access_modes: Vec<String>,
    pub block: bool,
    pub source: Option<DataSource>,
    pub attributes_class: Option<String>,
    /// Those short enough to be part of a Secret's name.
    pub annotations: Attributes,
    /// Why no disk can be made for it.
    pub flaw: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Class {
    /// Without those under `csi.storage.k8s.io/`.
    pub parameters: Attributes,
    /// Those that refer to Secrets, without the prefix.
    pub secrets: Attributes,
    pub fs_type: Option<String>,
    pub mount_options: Vec<String>,
    pub retain: bool,
    pub waits_for_pod: bool,
    /// Empty means anywhere.
    pub allowed: Vec<Segments>,
    /// Its annotations that are ours.
    pub wishes: Attributes,
    pub flaw: Option<String>,
}

impl Claim {
    /// The name of the PersistentVolume that is made for it.
    pub fn pv(&self) -> String {
        format!("pvc-{}", self.meta.uid)
    }

    pub fn namespace_and_name(&self) -> (&str, &str) {
        self.meta.name.split_once('/').unwrap_or_default()
    }
}

impl Class {
    /// The Secret for one of the calls about `claim`'s volume. `purpose` is the start of its keys.
    pub fn secret(&self, purpose: &str, claim: &Claim) -> Result<Option<SecretRef>, String> {
        self.secret_of(&claim.pv(), purpose, claim)
    }

    /// For a volume that was made by hand, or before provisioners noted this Secret on it.
    pub fn deletion_secret(&self, pv: &Pv) -> Option<SecretRef> {
        let claim = Claim { meta: Meta { name: pv.claim.as_ref()?.key(), ..Meta::default() }, ..Claim::default() };
        self.secret_of(&pv.meta.name, "provisioner-", &claim).ok()?
    }

    fn secret_of(&self, pv: &str, purpose: &str, claim: &Claim) -> Result<Option<SecretRef>, String> {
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

    pub fn check_secrets(&self, claim: &Claim) -> Result<(), String> {
        SECRET_PURPOSES.iter().try_for_each(|purpose| self.secret(purpose, claim).map(drop))
    }
}

/// False only for a claim that asked another provisioner for its volume.
pub(crate) fn may_be_ours(claim: &ObjectMeta, driver: &str) -> bool {
    let mut named = PROVISIONER_KEYS.iter().filter_map(|key| trim::get(&claim.annotations, key)).peekable();
    named.peek().is_none() || named.any(|name| name == driver || name.starts_with("kubernetes.io/"))
}

pub fn claim(object: PersistentVolumeClaim, driver: &str) -> Option<Claim> {
    let (metadata, spec) = (object.metadata, object.spec?);
    let note = |key: &str| trim::get(&metadata.annotations, key).filter(|value| !value.is_empty());
    let unbound = spec.volume_name.as_deref().is_none_or(str::is_empty) && metadata.deletion_timestamp.is_none();
    if !unbound || PROVISIONER_KEYS.iter().all(|key| note(key) != Some(driver)) {
        return None;
    }
    let resources = spec.resources.unwrap_or_default();
    let [required, limit] = [resources.requests, resources.limits]
        .map(|sizes| sizes.and_then(|mut sizes| sizes.remove("storage")).map(|Quantity(text)| quantity::bytes(&text)));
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
    let flaws = [
        (spec.selector.is_some(), "spec.selector is not supported; create the claim without it"),
        (foreign, "a data source in another namespace is not supported; use one in the claim's own"),
        (
            required.flatten().is_none() || limit == Some(None),
            "its storage size is out of range; create the claim with a size such as 10Gi",
        ),
    ];
    let short = metadata.annotations.iter().flatten().filter(|(_, value)| value.len() <= 253);
    Some(Claim {
        meta: Meta { name: names::key(&metadata), ..trim::meta(&metadata) },
        class: note(BETA_CLASS).map(Into::into).or(spec.storage_class_name).unwrap_or_default(),
        selected_node: note(names::SELECTED_NODE).map(Into::into),
        required_bytes: required.flatten().unwrap_or_default(),
        limit_bytes: limit.flatten(),
        access_modes: spec.access_modes.unwrap_or_default(),
        block: spec.volume_mode.as_deref() == Some("Block"),
        source,
        attributes_class: spec.volume_attributes_class_name.filter(|name| !name.is_empty()),
        annotations: short.map(|(key, value)| (key.clone(), value.clone())).collect(),
        flaw: flaws.into_iter().find(|(holds, _)| *holds).map(|(_, flaw)| flaw.into()),
    })
}

/// How pods on several nodes can use a claim of any driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// Also a claim that does not exist.
    OneWriter,
    Readers,
    /// `opted_in`: the claim's own annotation allows a failover, although its volume is not fenced.
    Writers {
        opted_in: bool,
    },
}

pub fn sharing(object: &PersistentVolumeClaim) -> Sharing {
    let modes = object.spec.as_ref().and_then(|spec| spec.access_modes.as_deref()).unwrap_or_default();
    if modes.iter().any(|mode| mode == "ReadWriteMany") {
        let opted_in = trim::get(&object.metadata.annotations, keys::FAILOVER).is_some_and(wishes::is_true);
        return Sharing::Writers { opted_in };
    }
    if modes == ["ReadOnlyMany"] { Sharing::Readers } else { Sharing::OneWriter }
}

pub fn class(object: StorageClass, driver: &str, can: &Capabilities) -> Option<Class> {
    let in_tree = in_tree::plugin(driver).filter(|plugin| plugin.name == object.provisioner);
    if object.provisioner != driver && in_tree.is_none() {
        return None;
    }
    let mut class = Class {
        mount_options: object.mount_options.unwrap_or_default(),
        retain: object.reclaim_policy.as_deref() == Some("Retain"),
        waits_for_pod: object.volume_binding_mode.as_deref() == Some("WaitForFirstConsumer"),
        wishes: wishes::among(&object.metadata),
        ..Class::default()
    };
    for term in object.allowed_topologies.into_iter().flatten() {
        let mut places = vec![Segments::new()];
        for expression in term.match_label_expressions.into_iter().flatten() {
            let of_zones = in_tree.filter(|_| in_tree::ZONE_KEYS.contains(&expression.key.as_str()));
            let values = expression.values.iter();
            let choices = values
                .map(|value| of_zones.map_or_else(|| (expression.key.clone(), value.clone()), |it| it.zone(value)));
            let combined = choices.flat_map(|choice| {
                places.iter().map(move |place| place.clone().into_iter().chain([choice.clone()]).collect())
            });
            places = combined.take(MAX_PLACES + 1).collect();
        }
        class.allowed.extend(places);
        if class.allowed.len() > MAX_PLACES {
            let flaw = format!("its allowedTopologies describe more than {MAX_PLACES} places; list only the zones");
            return Some(Class { flaw: Some(flaw), ..Class::default() });
        }
    }
    for (key, value) in object.parameters.into_iter().flatten() {
        if let Some(own) = reserved::key(&key) {
            if own == "fstype" {
                class.fs_type = Some(value.trim().to_lowercase());
            } else if can.secrets && reserved::is_secret_key(&own, &SECRET_PURPOSES) {
                class.secrets.insert(own, value);
            } else {
                class.flaw = Some(format!("parameter {key} is not supported; use a class without it"));
            }
            continue;
        }
        match (key.to_lowercase().as_str(), in_tree) {
            ("zone" | "zones", Some(plugin)) if class.allowed.is_empty() => {
                class.allowed = value.split(',').map(|zone| [plugin.zone(zone.trim())].into()).collect();
            }
            ("zone" | "zones", Some(_)) => {
                class.flaw =
                    Some(format!("parameter {key} conflicts with its other zones; use allowedTopologies alone"));
            }
            _ => drop(class.parameters.insert(key, value)),
        }
    }
    let unknown = |fs_type: &&str| !can.shared_filesystems && !["ext4", "xfs"].contains(fs_type);
    if let Some(fs_type) = class.fs_type.as_deref().filter(unknown) {
        class.flaw = Some(format!("parameter csi.storage.k8s.io/fstype is {fs_type:?}; use ext4 or xfs"));
    }
    Some(class)
}
