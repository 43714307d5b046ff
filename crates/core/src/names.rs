//! Names and labels of the objects that we make or look for.

use std::fmt::Debug;

use diskmoor_api::{Role, keys};
use diskmoor_types::{Attributes, DiskId, NAME_LIMIT, Sidecars, is_object_name};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use sha2::{Digest, Sha256};

const LABEL_LIMIT: usize = 63;

pub const NODE_ID_ANNOTATION: &str = "csi.alpha.kubernetes.io/node-id";
/// Values of the attach and detach requests that we make, by which we know our own records.
pub const VOLUME_ATTACHMENT_REQUESTER: &str = "diskmoor-volumeattachment";
pub const CSI_REQUESTER: &str = "diskmoor-csi";
pub const REPLICA_REQUESTER: &str = "diskmoor-replica";
pub const CLEANUP_REQUESTER: &str = "diskmoor-dangling";
/// The value of the attach request that we add to a record which is wanted and lacks one.
pub const CONTROLLER_REQUESTER: &str = "diskmoor";
/// In a record's `status.annotation`: the uids of the VolumeAttachments on its node.
pub const USERS_NOTE: &str = "diskmoor.io/volumeattachment-uids";
/// In a record's `status.annotation`: since when pods have asked for the disk on its node with no VolumeAttachment.
pub const DIRECT_NOTE: &str = "diskmoor.io/direct-since";
/// In a record's `status.annotation`: when the last pod that used the record with no VolumeAttachment was seen to have gone.
/// On a VolumeAttachment that has [`REPORTED_DETACHED`]: since when its node has been down with no pod for the disk.
pub const PODS_GONE_NOTE: &str = "diskmoor.io/pods-gone-at";
/// In a Primary's `status.annotation`: the node that contends with it, if that node's plugin has reported a mount.
pub const STAGED_ON_NOTE: &str = "diskmoor.io/also-staged-on";
/// In the `status.annotation` of a record that waits for an attach or a detach: when that operation was decided on.
pub const ATTEMPT_NOTE: &str = "diskmoor.io/attempt";
/// In a record's `status.annotation`, from an attach that finds the disk off the VM until the record is Attached.
pub const UNUSED_NOTE: &str = "diskmoor.io/not-yet-used";
/// In a record's `status.annotation`: until when a ControllerPublishVolume call that got no answer may still take
/// effect.
pub const LATE_PUBLISH_NOTE: &str = "diskmoor.io/publish-may-land-until";
/// In a record's `status.annotation`: until when a request to detach its disk that got no answer may still land.
pub const LATE_DETACH_NOTE: &str = "diskmoor.io/detach-may-land-until";
/// In a record's `status.annotation`: the Secret that the attach was made with, as `namespace/name`, for the detach.
pub const PUBLISH_SECRET_NOTE: &str = "diskmoor.io/publish-secret";
/// On the controller's own pods: the driver's name.
pub const CONTROLLER_LABEL: &str = "diskmoor.io/controller";
/// On an AzVolume that was made only to change or delete a disk for a CSI caller. It does not make the disk ours.
pub const BORROWED: &str = "diskmoor.io/borrowed";
/// On a record whose role we edited for a VolumeAttachment: the [`version`] that the edit gave it.
pub const PROMOTED_IN: &str = "diskmoor.io/promoted-in";
/// On a VolumeAttachment that was attached, and that we have since reported as detached.
pub const REPORTED_DETACHED: &str = "diskmoor.io/reported-detached";
pub const LAYOUT: &str = "v1beta2";
/// The Lease of the upstream V2 controller, whose name does not depend on the driver's.
pub const V2_LEASE: &str = "csi-azuredisk-controller";

/// On an AzVolume whose disk is being made for a claim, until a PersistentVolume stands for it.
pub const PROVISIONING_FINALIZER: &str = "diskmoor.io/provisioning";
/// On an AzVolume that was made for a claim: the claim, as `namespace/name`.
pub const CLAIM_ANNOTATION: &str = "diskmoor.io/claim";
pub const PROVISIONER_FINALIZER: &str = "external-provisioner.volume.kubernetes.io/finalizer";
pub const PROVISIONED_BY: &str = "pv.kubernetes.io/provisioned-by";
pub const MIGRATED_TO: &str = "pv.kubernetes.io/migrated-to";
pub const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";

pub const DELETION_SECRET_NAME: &str = "volume.kubernetes.io/provisioner-deletion-secret-name";
pub const DELETION_SECRET_NAMESPACE: &str = "volume.kubernetes.io/provisioner-deletion-secret-namespace";
pub const CLONING_FINALIZER: &str = "provisioner.storage.kubernetes.io/cloning-protection";
pub const RESTORING_FINALIZER: &str = "provisioner.storage.kubernetes.io/volumesnapshot-as-source-protection";

pub const MODIFY_SECRET_NAME: &str = "volume.kubernetes.io/controller-modify-secret-name";
pub const MODIFY_SECRET_NAMESPACE: &str = "volume.kubernetes.io/controller-modify-secret-namespace";
pub const PRE_RESIZE_CAPACITY: &str = "volume.alpha.kubernetes.io/pre-resize-capacity";
/// The label of a PersistentVolume whose disk the cloud is converting to another type.
pub(crate) const MIGRATION_IN_PROGRESS: &str = "disk.csi.azure.com/migration-in-progress";
pub const NO_NODE_EXPANSION: &str = "volume.kubernetes.io/node-expansion-not-required";

pub const BEING_CREATED: &str = "snapshot.storage.kubernetes.io/volumesnapshot-being-created";
/// On a VolumeSnapshotContent: the resourceVersion on which the latest request to create the snapshot was decided.
pub const LAST_REQUEST: &str = "diskmoor.io/last-request";
/// On a VolumeSnapshotContent: the class's parameters with which its snapshot was asked for, as JSON.
pub const SNAPSHOT_PARAMETERS: &str = "diskmoor.io/snapshot-parameters";
pub const CONTENT_FINALIZER: &str = "snapshot.storage.kubernetes.io/volumesnapshotcontent-bound-protection";

/// An object's two possible names: the upstream driver's, and a spare that no other disk can have.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Names {
    pub plain: String,
    pub spare: String,
}

pub fn volume(driver: &str, disk: &DiskId) -> Names {
    names(disk.name(), "", &[driver, disk.as_str()])
}

/// The names of the AzVolume that holds the request for this PersistentVolume.
pub fn provisioning(driver: &str, pv: &str) -> Names {
    names(pv, "", &[driver, pv])
}

/// One generation of one object, which no copy of the object has.
pub fn version(uid: &str, generation: i64) -> String {
    format!("{uid}/{generation}")
}

/// The generation in a [`version`] of this object.
pub fn generation_in(version: &str, uid: &str) -> Option<i64> {
    version.strip_prefix(uid)?.strip_prefix('/')?.parse().ok()
}

/// The `namespace/name` of a claim or a pod.
pub fn key(object: &ObjectMeta) -> String {
    format!("{}/{}", object.namespace.as_deref().unwrap_or_default(), object.name.as_deref().unwrap_or_default())
}

pub fn record(driver: &str, disk: &DiskId, node: &str) -> Names {
    names(&format!("{}-{node}", disk.name()), "-attachment", &[driver, disk.as_str(), node])
}

/// The name that Kubernetes gives the VolumeAttachment for this spelling of a handle.
pub fn volume_attachment(driver: &str, handle: &str, node: &str) -> String {
    format!("csi-{}", hex(&Sha256::digest(format!("{handle}{driver}{node}"))))
}

/// The driver's name as the sidecars write it in finalizers and Lease names.
pub fn sanitized_driver(driver: &str) -> String {
    let name: String = driver.chars().map(|c| if c.is_ascii_alphanumeric() { c } else { '-' }).collect();
    if name.ends_with('-') { name + "X" } else { name }
}

/// The Leases that a leader holds. Our own comes first, so that two diskmoors exclude each other whichever sidecars'
/// work each does. Records are served in any case, so the V2 controller's Lease is always taken.
pub fn leases(driver: &str, sidecars: Sidecars) -> Vec<String> {
    let prefixes = [
        (sidecars.attacher, "external-attacher-leader-"),
        (sidecars.provisioner, ""),
        (sidecars.resizer, "external-resizer-"),
        (sidecars.snapshotter, "external-snapshotter-leader-"),
    ];
    let sanitized = sanitized_driver(driver).to_lowercase();
    let taken = prefixes.into_iter().filter(|(taken, _)| *taken).map(|(_, prefix)| format!("{prefix}{sanitized}"));
    let v2 = (driver == keys::AZURE_DRIVER).then(|| V2_LEASE.into());
    [own_lease(driver)].into_iter().chain(taken).chain(v2).collect()
}

/// The volume attribute that says which provisioner has made a PersistentVolume.
pub const PROVISIONER_IDENTITY: &str = "storage.kubernetes.io/csiProvisionerIdentity";

/// Our value for [`PROVISIONER_IDENTITY`].
pub fn provisioner_identity(driver: &str) -> String {
    format!("diskmoor-{driver}")
}

/// The name of diskmoor's own Lease, which is in the namespace of `--leader-election-namespace`.
pub fn own_lease(driver: &str) -> String {
    format!("diskmoor-{}", sanitized_driver(driver).to_lowercase())
}

/// Where [`records_lease`] is. No flag moves it, and unlike the records' namespace it cannot be deleted.
pub const RECORDS_LEASE_NAMESPACE: &str = "kube-system";

/// The Lease that keeps apart two controllers of the same records, wherever each has its other Leases.
pub fn records_lease(driver: &str, records_namespace: &str) -> String {
    format!("diskmoor.{records_namespace}.{}", sanitized_driver(driver).to_lowercase())
}

/// The finalizer on VolumeAttachments and PersistentVolumes.
pub fn attacher_finalizer(driver: &str) -> String {
    format!("external-attacher/{}", sanitized_driver(driver))
}

pub fn disk_digest(driver: &str, disk: &DiskId) -> String {
    digest(&[driver, disk.as_str()], 16)
}

pub fn disk_labels(driver: &str, disk: &DiskId) -> Attributes {
    [(keys::DRIVER_LABEL.into(), driver.into()), (keys::DISK_LABEL.into(), disk_digest(driver, disk))].into()
}

pub fn record_labels(driver: &str, disk: &DiskId, volume_name: &str, node: &str, role: Role) -> Attributes {
    let mut labels = disk_labels(driver, disk);
    labels.insert(keys::NODE_LABEL.into(), label_value(node));
    labels.insert(keys::VOLUME_LABEL.into(), label_value(&volume_name.to_lowercase()));
    labels.insert(keys::ROLE_LABEL.into(), role.to_string());
    labels
}

/// `text` itself where a label can hold it, otherwise its beginning and a digest.
pub fn label_value(text: &str) -> String {
    let inner = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    if text.len() <= LABEL_LIMIT && text.chars().all(inner) && is_bounded(text) {
        return text.into();
    }
    with_digest(text, "", &[text], LABEL_LIMIT)
}

fn names(stem: &str, suffix: &str, identity: &[&str]) -> Names {
    let spare = with_digest(stem, suffix, identity, NAME_LIMIT);
    let plain = format!("{stem}{suffix}");
    Names { plain: if is_object_name(&plain) { plain } else { spare.clone() }, spare }
}

fn is_bounded(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric()) && text.ends_with(|c: char| c.is_ascii_alphanumeric())
}

fn with_digest(stem: &str, suffix: &str, identity: &[&str], limit: usize) -> String {
    let digest = digest(identity, 6);
    let safe = stem.chars().map(|c| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '-' });
    let stem: String = safe.take(limit - suffix.len() - digest.len() - 1).collect();
    format!("{stem}-{digest}{suffix}").trim_start_matches('-').into()
}

fn digest(parts: &[&str], bytes: usize) -> String {
    hex(&Sha256::digest(parts.join("\0"))[..bytes])
}

fn hex(bytes: &[u8]) -> String {
    let digits = bytes.iter().flat_map(|byte| [byte >> 4, byte & 0xf]);
    digits.map(|digit| char::from(b"0123456789abcdef"[usize::from(digit)])).collect()
}

/// The name of the webhook's MutatingWebhookConfiguration, and of its Secret in the records' namespace.
pub fn steering(driver: &str) -> String {
    format!("diskmoor-steering-{driver}")
}

/// The scheduling gate that a new pod has until the driver's controller has nominated a node for it.
pub fn steering_gate(driver: &str) -> String {
    format!("{}/steering", driver.to_lowercase())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn ordinary_names_are_the_upstream_ones() {
        let disk = DiskId::new("/subscriptions/s/resourceGroups/RG/providers/Microsoft.Compute/disks/Shared-0");
        assert_eq!(volume(keys::AZURE_DRIVER, &disk).plain, "shared-0");
        assert_eq!(record(keys::AZURE_DRIVER, &disk, "aks-1").plain, "shared-0-aks-1-attachment");
        assert_eq!(attacher_finalizer(keys::AZURE_DRIVER), "external-attacher/disk-csi-azure-com");
    }

    #[test]
    fn the_volume_attachment_name_is_the_one_that_kubernetes_gives() {
        let handle = "/subscriptions/00000000-0000-0000-0000-000000000001/resourceGroups/rg/providers/Microsoft.Compute/disks/shared-0";
        assert_eq!(
            volume_attachment(keys::AZURE_DRIVER, handle, "aks-pool-1-vmss00000u"),
            "csi-c671abbee4068f59baf3f0f932a4118b7eb662ab084ae9d09bc3002a42773535"
        );
    }

    #[test]
    fn spare_names_tell_apart_what_plain_names_confuse() {
        let one = record("d", &DiskId::new("/g1/a-b"), "c");
        for other in [record("d", &DiskId::new("/g2/a-b"), "c"), record("d", &DiskId::new("/g1/a"), "b-c")] {
            assert_eq!(one.plain, other.plain);
            assert_ne!(one.spare, other.spare);
        }
    }

    proptest! {
        #[test]
        fn any_text_gives_valid_names_and_labels(disk in "[a-zA-Z0-9_.é -]{0,90}", node in "[a-z0-9.-]{0,253}") {
            let names = record("d", &DiskId::new(&disk), &node);
            for name in [names.plain, names.spare] {
                prop_assert!(name.len() <= 253 && name.split('.').all(is_bounded), "{name}");
                prop_assert!(name.bytes().all(|b| matches!(b, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.')), "{name}");
            }
            for label in [label_value(&disk), label_value(&node)] {
                prop_assert!(label.len() <= 63 && is_bounded(&label) && label.is_ascii() && !label.contains(' '));
            }
        }
    }
}
