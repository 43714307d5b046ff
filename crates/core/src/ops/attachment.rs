//! Attaching one disk to one VM, or detaching it.

use std::fmt::Debug;

use diskmoor_api::{State, keys};
use diskmoor_types::{
    Attributes, CloudError, Disk, DiskId, Lun, NodeName, Priority, SecretRef, VmId, VolumeCapability,
};
use jiff::Timestamp;

use crate::objects::AzAttachment;

/// An attach or a detach, for one record.
#[derive(Clone, Debug, PartialEq)]
pub struct AttachmentOp {
    /// Identifies the operation. The record stores it as its [`attempt`](AzAttachment::attempt) while it waits for the result.
    pub attempt: Timestamp,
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
    /// An operation can wait long. Meanwhile another leader may have finished it or called it off, or a restore of etcd may
    /// have taken its intent back, and the disk may be in use again.
    pub fn may_detach(&self, record: &AzAttachment) -> bool {
        match self.action {
            AttachmentAction::Detach { .. } => {
                matches!(record.state(), Some(State::Detaching | State::DetachmentFailed | State::ForceDetachPending))
            }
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
        /// Nothing has the disk mounted: the plugin has just released it, or the record has found it off this VM and has not
        /// been Attached since.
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

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_detach_that_has_waited_is_sent_only_while_its_record_still_says_that_it_is_under_way() {
        let op = AttachmentOp {
            attempt: Timestamp::UNIX_EPOCH,
            disk: DiskId::new("/d"),
            node: "a".into(),
            vm: VmId::new("/vms/a"),
            unique_id: None,
            priority: Priority::Primary,
            action: AttachmentAction::Detach { force: false },
            publish_params: PublishParams::default(),
            node_may_write: false,
        };
        let allows = |state: &Option<State>| {
            let spec = json!({"volumeName": "d", "volume_id": "/d", "nodeName": "a", "role": "Primary"});
            let object = json!({"metadata": {"name": "d-a"}, "spec": spec, "status": {"state": state}});
            op.may_detach(&AzAttachment::trim(from_value(object).unwrap(), keys::AZURE_DRIVER).unwrap())
        };
        let allowed = Vec::from_iter(State::ALL.map(Some).into_iter().chain([None]).filter(allows).flatten());
        assert_eq!(allowed, [State::Detaching, State::DetachmentFailed, State::ForceDetachPending]);
        assert!(!allows(&None));
    }
}
