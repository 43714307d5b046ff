//! Attaching one disk to one VM, or detaching it.

use std::fmt::Debug;

use diskmoor_api::{State, keys};
use diskmoor_types::{
    Attributes, CloudError, Disk, DiskId, Lun, NodeName, Priority, SecretRef, VmId, VolumeCapability,
};

use crate::objects::AzAttachment;

/// An attach or a detach, for one record.
#[derive(Clone, Debug, PartialEq)]
pub struct AttachmentOp {
    pub disk: DiskId,
    pub node: NodeName,
    pub vm: VmId,
    pub unique_id: Option<String>,
    pub priority: Priority,
    pub action: AttachmentAction,
    pub publish_params: PublishParams,
    /// The node may have the disk mounted, and no operator has forced its detach.
    pub node_may_write: bool,
}

impl AttachmentOp {
    /// Whether the record still lets this operation take the disk off the VM, as a detach does, or an attach that gives up.
    /// An operation can wait long. Meanwhile another leader may have finished it, and the disk may be in use again.
    pub fn may_detach(&self, record: &AzAttachment) -> bool {
        match self.action {
            AttachmentAction::Detach { .. } => record.state() != Some(State::Detached),
            AttachmentAction::Attach { .. } => record.state() != Some(State::Attached),
        }
    }

    pub fn is_attach(&self) -> bool {
        matches!(self.action, AttachmentAction::Attach { .. })
    }
}

/// What a publish or unpublish call needs beside the disk and the node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PublishParams {
    pub capability: VolumeCapability,
    pub secret: Option<SecretRef>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum AttachmentAction {
    Attach {
        disk: Disk,
        /// The volume's attributes.
        context: Attributes,
        /// The record has found the disk off this VM and has not been Attached since, so nothing has the disk mounted.
        unused: bool,
    },
    Detach {
        force: bool,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub enum AttachmentResult {
    /// The disk is attached, with this publish context.
    Attached(Attributes),
    Detached,
    Failed(CloudError),
    /// The operation failed, and a request of its own to take the disk off the VM got no answer and may yet land.
    DetachMayLand(CloudError),
}

/// What a node needs to find `disk` at `lun`.
pub(crate) fn publish_context(disk: &Disk, lun: Option<Lun>) -> Attributes {
    let mut context = disk.publish_context.clone();
    context.extend(lun.map(|lun| (keys::LUN.into(), lun.to_string())));
    context
}
