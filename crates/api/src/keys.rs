//! Names of finalizers, labels, annotations and conditions.
//!
//! Those under `disk.csi.azure.com/` mean what they mean to the Azure Disk CSI driver.

/// The CSI driver that a record belongs to unless [`DRIVER_LABEL`] names another.
pub const AZURE_DRIVER: &str = "disk.csi.azure.com";
/// The CSI driver of OpenStack Cinder's volumes.
pub const CINDER_DRIVER: &str = "cinder.csi.openstack.org";
/// Where the records live by default.
pub const DEFAULT_NAMESPACE: &str = "azure-disk-csi";

pub const ATTACHMENT_FINALIZER: &str = "disk.csi.azure.com/azvolumeattachment-finalizer";
pub const VOLUME_FINALIZER: &str = "disk.csi.azure.com/azvolume-finalizer";
/// On an AzDriverNode while its `spec.fenced` lists a disk.
pub const FENCED_FINALIZER: &str = "diskmoor.io/fenced";

pub const NODE_LABEL: &str = "disk.csi.azure.com/node-name";
pub const VOLUME_LABEL: &str = "disk.csi.azure.com/volume-name";
/// A copy of `spec.role`.
pub const ROLE_LABEL: &str = "disk.csi.azure.com/requested-role";
/// `promoted` or `demoted`, after the last change of `spec.role`.
pub const ROLE_CHANGE_LABEL: &str = "disk.csi.azure.com/role-change";
pub const PV_LABEL: &str = "disk.csi.azure.com/pv";
pub const PVC_LABEL: &str = "disk.csi.azure.com/pvc";
pub const PVC_NAMESPACE_LABEL: &str = "disk.csi.azure.com/pvc-namespace";
/// The CSI driver whose controller handles this record.
pub const DRIVER_LABEL: &str = "diskmoor.io/driver";
/// A digest of the disk's handle: the same on all of one disk's objects, whatever they call it.
pub const DISK_LABEL: &str = "diskmoor.io/disk";

/// Asks for the attach. Its value names the requester.
pub const ATTACH_REQUEST: &str = "disk.csi.azure.com/volume-attach-request";
/// Asks for the detach, in the metadata or in `status.annotation`. Its value names the requester.
pub const DETACH_REQUEST: &str = "disk.csi.azure.com/volume-detach-request";
/// `"true"` detaches the disk even while the node uses it.
pub const FORCE_DETACH: &str = "diskmoor.io/force-detach";
/// Marks a record as being in the current layout.
pub const API_VERSION: &str = "disk.csi.azure.com/apiversion";
/// In `status.annotation`: the VolumeAttachment that uses the record.
pub const VOLUME_ATTACHMENT: &str = "disk.csi.azure.com/volumeattachment";
/// On a VolumeAttachment or an AzVolume: the disk's handle, so that it outlives the PersistentVolume.
pub const VOLUME_ID: &str = "diskmoor.io/volume-id";

/// On a claim, else its PersistentVolume, its AzVolume, its Namespace or its StorageClass: how many replicas to keep.
pub const REPLICAS: &str = "diskmoor.io/replicas";
/// In the same places: the only nodes that may have them, separated by commas.
pub const REPLICA_NODES: &str = "diskmoor.io/replica-nodes";
/// In the same places: a label selector for those nodes.
pub const REPLICA_NODE_SELECTOR: &str = "diskmoor.io/replica-node-selector";
/// In the same places: the `maxShares` that the disk is given, the next time that it is detached.
pub const MAX_SHARES: &str = "diskmoor.io/max-shares";
/// In the same places: `"true"` lets the controller fence a silent node and force-delete the
/// claim's pod. Only on the PersistentVolume or the StorageClass does it also allow a power-off. With `"fast"`, an armed
/// disk's node is fenced after 3 s without an answer. With `"observe"`, an event says when `"true"` would have fenced it.
pub const FAILOVER: &str = "diskmoor.io/failover";
/// The NoSchedule taint on a node from which disks were taken, until it is back and clean. Its value is the driver.
pub const FENCED_TAINT: &str = "diskmoor.io/fenced";
/// The NoSchedule taint on a node whose pods are evicted before the cloud stops its VM. Its value is the driver.
pub const MAINTENANCE_TAINT: &str = "diskmoor.io/maintenance";
/// On a record, as `UID@TIME`: asks for a failover of the pod with that uid, if it can begin before that time. Also the
/// NoSchedule taint that a node has beside [`FENCED_TAINT`] while it is fenced only for that.
pub const DRILL: &str = "diskmoor.io/drill";
/// The label with which `"false"` keeps a pod from the webhook.
pub const STEERING_LABEL: &str = "diskmoor.io/steering";
/// On a Node: the driver, and the annotations that its controller has set to keep autoscalers from removing the node.
pub const HOLDS_REPLICAS: &str = "diskmoor.io/holds-replicas";

/// The slot, in `status.detail.publish_context` and in a VolumeAttachment's `attachmentMetadata`.
pub const LUN: &str = "LUN";

/// True while the disk is attached and may be used in the role that `status.detail.role` gives.
pub const READY_CONDITION: &str = "Ready";
/// Present while a request waits. Its message names the cause and the next safe step.
pub const BLOCKED_CONDITION: &str = "Blocked";
/// Present while the node reports that it cannot read the disk.
pub const IO_FAULT_CONDITION: &str = "IoFault";
