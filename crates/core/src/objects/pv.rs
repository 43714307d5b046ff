//! The PersistentVolume, and the volume that it or an inline spec describes.

use std::fmt::Debug;

use diskmoor_api::keys;
use diskmoor_types::{AccessMode, Attributes, SecretRef, Uid, VolumeCapability};
use k8s_openapi::api::core::v1::{self as core, PersistentVolume, PersistentVolumeSpec};
use serde::{Deserialize, Serialize};

use super::{
    Meta,
    meta::{lookup, option_annotations, secret_in, storage_bytes},
};
use crate::{names, selector::NodeTerms};

/// A PersistentVolume of our driver.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pv {
    pub meta: Meta,
    pub source: VolumeSource,
    pub bytes: i64,
    /// An annotation notes the size before a resize that a node has yet to follow.
    pub awaits_node_expansion: bool,
    /// A label says that the cloud is converting the disk to another type.
    pub is_migrating: bool,
    /// The name of the VolumeAttributesClass.
    pub attributes_class: Option<String>,
    /// The name of the StorageClass.
    pub class: Option<String>,
    /// The volume's own annotations say which Secret its deletion needs, so its class does not.
    pub names_deletion_secret: bool,
    pub claim: Option<ClaimRef>,
    /// The volume's claim has been deleted.
    pub released: bool,
    pub reclaim: ReclaimAction,
    pub options: Attributes,
    pub node_affinity: Option<NodeTerms>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClaimRef {
    pub namespace: String,
    pub name: String,
    pub uid: Uid,
}

impl ClaimRef {
    pub fn key(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }
}

/// What a PersistentVolume's reclaim policy and phase mean for its disk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReclaimAction {
    #[default]
    Keep,
    /// The policy is Delete, but the volume has no claim whose end could set that off.
    Unclaimed,
    DeleteOnRelease,
    Delete,
    /// The disk's deletion is another provisioner's business.
    Foreign,
}

/// The volume that a PersistentVolume or an inline spec describes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct VolumeSource {
    pub handle: String,
    pub attributes: Attributes,
    pub capability: VolumeCapability,
    pub secrets: SecretRefs,
    /// Why the volume cannot be attached.
    pub validation_error: Option<String>,
}

/// A volume's Secrets, by the call that takes each.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SecretRefs {
    pub publish: Option<Box<SecretRef>>,
    pub expand: Option<Box<SecretRef>>,
    pub modify: Option<Box<SecretRef>>,
    pub delete: Option<Box<SecretRef>>,
}

impl Pv {
    pub fn trim(object: PersistentVolume, driver: &str) -> Option<Self> {
        let mut spec = object.spec?;
        let claim = spec.claim_ref.take().and_then(|claim| {
            Some(ClaimRef { namespace: claim.namespace?, name: claim.name?, uid: claim.uid.unwrap_or_default().into() })
        });
        let note = |key: &str| lookup(&object.metadata.annotations, key);
        // As for the external-provisioner, a CSI volume that was written by hand follows its policy too.
        let ours = note(names::MIGRATED_TO) == Some(driver)
            || note(names::PROVISIONED_BY).map_or(spec.csi.is_some(), |provisioner| provisioner == driver);
        let phase = object.status.and_then(|status| status.phase);
        let reclaim = match (spec.persistent_volume_reclaim_policy.as_deref(), &claim, phase.as_deref()) {
            _ if !ours => ReclaimAction::Foreign,
            (Some("Delete"), claim, _) if claim.as_ref().is_none_or(|claim| claim.uid.is_empty()) => {
                ReclaimAction::Unclaimed
            }
            (Some("Delete"), _, Some("Released")) => ReclaimAction::Delete,
            (Some("Delete"), ..) => ReclaimAction::DeleteOnRelease,
            _ => ReclaimAction::Keep,
        };
        let node_affinity = spec.node_affinity.take().and_then(|affinity| affinity.required).map(NodeTerms::of);
        let (bytes, attributes_class) =
            (storage_bytes(&spec.capacity).unwrap_or_default(), spec.volume_attributes_class_name.take());
        let class = spec.storage_class_name.take();
        let mut source = VolumeSource::trim(spec, driver)?;
        let secret = |namespace, name| secret_in(&object.metadata, namespace, name).map(Box::new);
        source.secrets.modify = secret(names::MODIFY_SECRET_NAMESPACE, names::MODIFY_SECRET_NAME);
        source.secrets.delete = secret(names::DELETION_SECRET_NAMESPACE, names::DELETION_SECRET_NAME);
        Some(Self {
            node_affinity,
            options: option_annotations(&object.metadata),
            source,
            bytes,
            attributes_class,
            class,
            names_deletion_secret: note(names::DELETION_SECRET_NAME).is_some(),
            awaits_node_expansion: note(names::PRE_RESIZE_CAPACITY).is_some(),
            is_migrating: lookup(&object.metadata.labels, names::MIGRATION_IN_PROGRESS) == Some("true"),
            meta: Meta::of(&object.metadata),
            claim,
            released: matches!(phase.as_deref(), Some("Released" | "Failed")),
            reclaim,
        })
    }
}

impl VolumeSource {
    /// The attribute with this key in any case, as the upstream driver reads it.
    pub fn attribute(&self, key: &str) -> Option<&str> {
        self.attributes.iter().find(|(name, _)| name.eq_ignore_ascii_case(key)).map(|(_, value)| value.trim())
    }

    pub(super) fn trim(spec: PersistentVolumeSpec, driver: &str) -> Option<Self> {
        let has = |mode: &str| spec.access_modes.iter().flatten().any(|listed| listed == mode);
        let widest =
            ["ReadWriteMany", "ReadWriteOnce", "ReadOnlyMany", "ReadWriteOncePod"].into_iter().find(|mode| has(mode));
        let access_mode = AccessMode::from_kubernetes(widest.unwrap_or_default());
        let mut validation_error = (widest == Some("ReadWriteOnce") && has("ReadOnlyMany"))
            .then(|| "CSI cannot express ReadOnlyMany together with ReadWriteOnce; keep one of the two".into());
        let (block, mount_flags) =
            (spec.volume_mode.as_deref() == Some("Block"), spec.mount_options.unwrap_or_default());
        let (mut capability, mut secrets) = (
            VolumeCapability { access_mode, block, mount_flags, ..VolumeCapability::default() },
            SecretRefs::default(),
        );
        let (handle, attributes) = match (spec.csi, spec.azure_disk, spec.cinder) {
            (Some(csi), ..) if csi.driver == driver => {
                let secret = |it: core::SecretReference| SecretRef::new(it.namespace.as_deref(), it.name.as_deref());
                secrets.publish = csi.controller_publish_secret_ref.and_then(secret).map(Box::new);
                secrets.expand = csi.controller_expand_secret_ref.and_then(secret).map(Box::new);
                (capability.fs_type, capability.read_only) = (csi.fs_type, csi.read_only == Some(true));
                (csi.volume_handle, csi.volume_attributes.unwrap_or_default())
            }
            (None, Some(disk), _) if driver == keys::AZURE_DRIVER => {
                if let Some(kind) = disk.kind.filter(|kind| !kind.eq_ignore_ascii_case("Managed")) {
                    validation_error = Some(format!(
                        "azureDisk.kind is {kind}; convert the disk to a managed one and use kind Managed"
                    ));
                }
                capability.read_only = disk.read_only == Some(true);
                let given =
                    [("kind", Some("Managed".into())), ("cachingmode", disk.caching_mode), ("fstype", disk.fs_type)];
                let given =
                    given.into_iter().filter_map(|(key, value)| Some((key.into(), value.filter(|v| !v.is_empty())?)));
                (disk.disk_uri, given.collect())
            }
            (None, _, Some(volume)) if driver == keys::CINDER_DRIVER => {
                (capability.fs_type, capability.read_only) = (volume.fs_type, volume.read_only == Some(true));
                (volume.volume_id, Attributes::new())
            }
            _ => return None,
        };
        Some(Self { handle, attributes, capability, secrets, validation_error })
    }
}
