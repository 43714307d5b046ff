//! The interface between the controller and a cloud.
//!
//! Internal to diskmoor: nothing here is stable between releases.

mod authority;
pub mod budget;
#[cfg(feature = "contract")]
pub mod contract;
pub mod http;
mod secrets;
pub mod text;
pub mod traffic;

use std::{collections::BTreeMap, time::Duration};

use async_trait::async_trait;
use diskmoor_types::{
    Attributes, Capabilities, CloudError, Code, Disk, DiskId, ErrorKind, Modified, Power, Priority, Resize, Resized,
    SizeLimits, Snapshot, SnapshotRequest, Update, Vm, VmId, VolumeCapability, VolumeRequest, VolumeSpec,
};

pub use self::{
    authority::Authority,
    secrets::{Secret, Secrets},
};

/// A cloud that has disks and VMs.
///
/// Reads are never served from a cache, and `Ok(None)` means that the cloud said "no such resource": an
/// error is never turned into absence. A write is sent once; the caller decides whether to send it again.
/// The caller sets every deadline, and a future may be dropped at any point.
#[async_trait]
pub trait Cloud: Send + Sync + 'static {
    fn capabilities(&self) -> Capabilities;

    /// Makes no call, and is cheap.
    fn traffic(&self) -> traffic::Traffic {
        traffic::Traffic::default()
    }

    /// Whether it signs in with the identity of the VM that it runs on, which any process there can ask for.
    fn uses_node_identity(&self) -> bool {
        false
    }

    /// The cheapest call that shows whether the back end can be reached and accepts our identity. It needs no disk,
    /// changes nothing, and counts as background work.
    async fn probe(&self) -> Result<(), CloudError> {
        Ok(())
    }

    /// The identity behind a volume handle, or why the text is not one.
    fn disk_id(&self, handle: &str) -> Result<DiskId, CloudError>;

    /// The identity behind a Node's `spec.providerID`, or why the text is not one.
    fn vm_id(&self, provider_id: &str) -> Result<VmId, CloudError>;

    /// Looks a VM up by CSI node id, for a Node that is gone or has no provider id.
    async fn find_vm(&self, node_id: &str, priority: Priority) -> Result<Option<VmId>, CloudError>;

    async fn disk(&self, disk: &DiskId, priority: Priority) -> Result<Option<Disk>, CloudError>;

    /// Reads a VM. Gives `None` only for a VM that can no longer write: see [`Vm::deletion_unconfirmed`].
    async fn vm(&self, vm: &VmId, priority: Priority) -> Result<Option<Vm>, CloudError>;

    /// Reads many VMs in as few calls as the cloud allows, in the background. One that could not be read has an error
    /// of its own and does not hide the others.
    async fn list_vms(&self, vms: &[VmId]) -> Vec<(VmId, Result<Option<Vm>, CloudError>)>;

    /// Reads many disks by listing them, in the background. A disk that is left out may still exist: the back end skips
    /// whatever is cheaper to read singly.
    async fn list_disks(&self, _: &[DiskId]) -> Result<Vec<Disk>, CloudError> {
        Ok(Vec::new())
    }

    /// For how many disks like this one [`Self::list_for_burst`] would now make a list, or `None` if it would for no
    /// number. Makes no call.
    fn fewest_to_list(&self, _: &DiskId, _: Priority) -> Option<usize> {
        None
    }

    /// Reads disks and VMs for callers who are waiting, by lists that begin after this call and take a few seconds at
    /// most. It leaves out whatever is cheaper to read singly or could not be listed, so it never shows an absence.
    async fn list_for_burst(&self, _: &[DiskId], _: &[VmId], _: Priority) -> (Vec<Disk>, Vec<Vm>) {
        (Vec::new(), Vec::new())
    }

    /// The handle and size of every disk where new ones go by default, for CSI's ListVolumes.
    async fn all_disks(&self) -> Result<Vec<(String, i64)>, CloudError> {
        Err(unsupported("list its disks"))
    }

    /// Every snapshot that can be listed, for CSI's ListSnapshots.
    async fn all_snapshots(&self) -> Result<Vec<Snapshot>, CloudError> {
        Err(unsupported("list its snapshots"))
    }

    /// The limits of `size`, which is the size of `vm`. `None` where the cloud does not say, or has not answered yet.
    /// Repeating it makes no further call.
    async fn size_limits(&self, _vm: &VmId, _size: &str) -> Option<SizeLimits> {
        None
    }

    /// How long an update of this VM would now have to wait for the call budget. Spends nothing.
    fn update_delay(&self, vm: &VmId, priority: Priority) -> Duration;

    /// Sends `update` and follows it until the cloud says that it has ended. `vm` is the read that it was
    /// decided on. Disks that it does not name stay as they are.
    async fn update(&self, vm: &Vm, update: &Update, priority: Priority) -> Result<(), CloudError>;

    /// Frees a disk that still names a deleted VM, in a cloud that can fail to do so by itself. The caller confirms
    /// with [`Self::disk`].
    async fn release(&self, _: &DiskId, _deleted: &VmId, _: Priority) -> Result<(), CloudError> {
        Ok(())
    }

    /// Where replies are the proof, this takes the place of reading and updating a VM, whose id is the CSI node id. It
    /// can be repeated. It succeeds once the node can use the disk, and gives the publish context.
    async fn publish(
        &self,
        _: &DiskId,
        _: &VmId,
        _: &VolumeCapability,
        _context: &Attributes,
        _: &Secrets,
    ) -> Result<Attributes, CloudError> {
        Err(unsupported("attach a disk in one call"))
    }

    /// Undoes [`Self::publish`], and succeeds too if there is nothing to undo.
    async fn unpublish(&self, _: &DiskId, _: &VmId, _: &Secrets) -> Result<(), CloudError> {
        Err(unsupported("detach a disk in one call"))
    }

    /// The VMs that hold each disk. Where only holders are listed, this takes the place of [`Self::list_vms`]. A disk
    /// that could not be read is left out.
    async fn holders(&self, _: &[DiskId]) -> Result<BTreeMap<DiskId, Vec<VmId>>, CloudError> {
        Err(unsupported("list the holders of disks"))
    }

    /// Whether the VM is off, in one call. A VM that an operation may be starting is not off, so `off` can be
    /// false for a stopped VM while its disks are being updated.
    async fn power(&self, vm: &VmId, priority: Priority) -> Result<Option<Power>, CloudError>;

    /// Stops the VM without a shutdown, and follows that to its end. Does nothing to a VM that is gone or off,
    /// or that is not the one with `unique_id`. The caller confirms with [`Self::power`].
    async fn power_off(&self, vm: &VmId, unique_id: Option<&str>, priority: Priority) -> Result<(), CloudError>;

    /// Why a volume with these attributes cannot have replicas, as a clause with the cause and the remedy. Keys
    /// and values may be in any case. Makes no call.
    fn sharing_obstacle(&self, attributes: &Attributes) -> Option<String>;

    /// The disk that the request yields. Makes no call, and gives the same answer under the same configuration. A
    /// parameter that the back end does not support is refused by name.
    fn resolve_volume(&self, request: &VolumeRequest) -> Result<VolumeSpec, CloudError>;

    /// Makes the disk as the request says, marked with its PV name, and succeeds only once it is provisioned and all of
    /// its source's data can be read from it. It can be repeated. `handle` is that of an earlier
    /// [`Self::resolve_volume`], and wins over today's. A disk without that mark is never changed or adopted. `Final`
    /// means that no disk is left, and with `ResourceExhausted` that this place has no room.
    async fn create_disk(
        &self,
        request: &VolumeRequest,
        handle: &str,
        secrets: &Secrets,
        priority: Priority,
    ) -> Result<VolumeSpec, CloudError>;

    /// The disks that requests to create PersistentVolume `pv` may have made, read in the background. `handle` is the
    /// one that the request resolved to. A back end that answers for its earlier requests itself gives none.
    async fn disks_made_for(&self, _pv: &str, _handle: &str) -> Result<Vec<DiskId>, CloudError> {
        Ok(Vec::new())
    }

    /// Succeeds only once the cloud shows `disk` gone, or, with `made_for`, not marked with that PV name: such a
    /// disk is left alone. One that a VM holds is refused as `Held`.
    async fn delete_disk(
        &self,
        disk: &DiskId,
        made_for: Option<&str>,
        secrets: &Secrets,
        priority: Priority,
    ) -> Result<(), CloudError>;

    /// Succeeds once the disk has at least that size. It can be repeated, and never shrinks a disk.
    /// `FailedPrecondition` means that it can grow only while detached. `OutOfRange`, `InvalidArgument` and
    /// `NotFound` mean that this size cannot be had, as when it is over a quota.
    async fn resize_disk(&self, _: &DiskId, _: &Resize, _: &Secrets, _: Priority) -> Result<Resized, CloudError> {
        Err(unsupported("grow a disk"))
    }

    /// Applies the parameters of a VolumeAttributesClass. It can be repeated. `InvalidArgument` means that these
    /// cannot be had, and that nothing has changed; `FailedPrecondition` that the disk has to be detached.
    async fn modify_disk(&self, _: &DiskId, _: &Attributes, _: &Secrets, _: Priority) -> Result<Modified, CloudError> {
        Err(unsupported("modify a disk"))
    }

    /// Returns once the snapshot is cut, which may be long before it is ready. It is repeated until then, and
    /// gives the same snapshot each time, even if the disk has gone since. `Final` means that none is left, unless
    /// the code is `PermissionDenied` or `Unauthenticated`.
    async fn create_snapshot(&self, _: &SnapshotRequest, _: &Secrets, _: Priority) -> Result<Snapshot, CloudError> {
        Err(unsupported("take a snapshot"))
    }

    /// False only for text that no snapshot can have as its handle. Makes no call.
    fn is_snapshot_handle(&self, _handle: &str) -> bool {
        true
    }

    async fn snapshot(&self, _handle: &str, _: &Secrets, _: Priority) -> Result<Option<Snapshot>, CloudError> {
        Err(unsupported("read a snapshot"))
    }

    /// Succeeds only once the snapshot is gone, with whatever was made on the way to it.
    async fn delete_snapshot(&self, _handle: &str, _: &Secrets, _: Priority) -> Result<(), CloudError> {
        Err(unsupported("delete a snapshot"))
    }
}

/// The error for an operation that the back end's capabilities leave out.
pub fn unsupported(what: &str) -> CloudError {
    let message = format!("this back end cannot {what}; use a volume of one that can");
    CloudError::new(ErrorKind::Final, Code::Unimplemented, message)
}
