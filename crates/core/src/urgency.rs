//! Which key is reconciled first when many are due. This decides only the order, never what a reconcile does.

use std::{fmt::Debug, sync::Arc};

use diskmoor_api::{Role, State};

use crate::objects::{AzAttachment, Pod, VolumeAttachment};

/// How soon a key's reconcile should run. The most urgent sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    Fence,
    /// A pod or a caller waits for the disk, or may be about to.
    Pod,
    /// Replicas, and whatever else no pod waits for.
    Background,
    /// The driver before us attached the disk, and nothing is asked but to take that over.
    Adoption,
}

impl Urgency {
    /// `pods` are those that ask for the disk themselves, in direct mode.
    pub fn of_disk(records: &[Arc<AzAttachment>], attachments: &[Arc<VolumeAttachment>], pods: &[Arc<Pod>]) -> Self {
        let is_confirmed =
            |record: &AzAttachment| record.state() == Some(State::Attached) && record.status.vm.is_some();
        let is_reported = |node: &str| attachments.iter().any(|va| va.node == node && va.attached);
        let awaits_role = |record: &Arc<AzAttachment>| {
            let is_writer = record.effective_role() == Some(Role::Primary);
            match record.is_staying() && record.role == Role::Primary {
                true => !is_writer && !is_reported(&record.node),
                false => is_writer,
            }
        };
        let is_inherited =
            |record: &Arc<AzAttachment>| record.state() == Some(State::Attached) && !is_confirmed(record);
        let lacks_record =
            |va: &Arc<VolumeAttachment>| !records.iter().any(|it| it.node == va.node && is_confirmed(it));
        let lacks_primary = |pod: &Arc<Pod>| {
            !is_reported(&pod.node)
                && !records.iter().any(|it| it.node == pod.node && it.effective_role() == Some(Role::Primary))
        };
        if records.iter().any(|record| record.status.fence.is_some()) {
            Self::Fence
        } else if attachments.iter().any(|va| !va.attached || va.meta.deleting)
            || records.iter().any(awaits_role)
            || pods.iter().any(lacks_primary)
        {
            Self::Pod
        } else if records.iter().all(|record| record.is_staying())
            && (attachments.iter().any(lacks_record) || records.iter().any(is_inherited))
        {
            Self::Adoption
        } else {
            Self::Background
        }
    }
}
