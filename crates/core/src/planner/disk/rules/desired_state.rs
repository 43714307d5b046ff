//! The rules for letting go: what a record's requests add up to, given which nodes still require the disk.

use std::fmt::Debug;

use diskmoor_api::{Role, State, keys};
use diskmoor_types::NodeName;

use super::DiskFacts;
use crate::{
    objects::{AzAttachment, RecordOrigin, VolumeAttachment},
    reason::Blocked,
    safeguard::Safeguard,
};

/// The state that a record should come to.
#[derive(Clone, Debug, PartialEq)]
pub(in crate::planner) enum DesiredState {
    /// Nothing has asked for an attach.
    Idle,
    /// The disk should be attached, in this role.
    Attached(Role),
    /// The record should give up the Primary role, and keep the disk attached.
    Demoted(Unstaged),
    /// A detach or a demotion was asked for, and has to wait while the node requires the disk. With a role, the disk is
    /// wanted in that role meanwhile.
    Blocked(Option<Role>, Blocked),
    Detached,
}

/// Evidence that a node has stopped writing. Only this module can produce it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::planner) struct Unstaged(&'static str);

impl Unstaged {
    pub fn describe(self) -> &'static str {
        self.0
    }
}

impl DesiredState {
    pub const REPLICA: Self = Self::Attached(Role::Replica);

    /// The role in which the disk is wanted on the node, if it is.
    pub fn role(&self) -> Option<Role> {
        match self {
            Self::Attached(role) => Some(*role),
            Self::Blocked(role, _) => *role,
            Self::Idle | Self::Demoted(_) | Self::Detached => None,
        }
    }

    pub fn wants_primary(&self) -> bool {
        self.role() == Some(Role::Primary)
    }
}

impl<'a> DiskFacts<'a> {
    pub fn desired_state(&self, record: &AzAttachment) -> DesiredState {
        if record.detach_has_begun() || record.force_detach || record.status.fence.is_some() {
            return DesiredState::Detached;
        }
        if self.is_unanswerable_replica(record) {
            return DesiredState::Detached;
        }
        let released = self.is_released(record);
        let asked_to_detach = record.meta.deleting || record.detach_requested;
        // A replica that a VolumeAttachment promoted goes back to being one.
        let detail = record.status.detail.as_ref().filter(|_| record.state() == Some(State::Attached));
        let was_replica = record.may_have_asked_to_be_replica()
            && detail.is_some_and(|detail| {
                [Some(record.role), Some(detail.role), detail.previous_role].contains(&Some(Role::Replica))
            });
        let stays = self.has_roles() && (was_replica || (self.keeps_warm && detail.is_some()));
        let wanted = self.is_served_on(&record.node) || record.is_published();

        if asked_to_detach || (released && !stays) {
            return self.hold_back(record, "detach", wanted).unwrap_or(DesiredState::Detached);
        }
        let requested = record.attach_requested || record.has_begun() || self.grant_of(record).is_some();
        if !self.has_roles() && record.role == Role::Replica && (wanted || requested) {
            return DesiredState::Blocked(wanted.then_some(Role::Primary), Blocked::no_roles());
        }
        if record.effective_role() == Some(Role::Primary) && (released || record.role == Role::Replica) {
            let evidence = self.unstaged(record, released);
            return self
                .hold_back(record, "demotion", wanted)
                .unwrap_or(evidence.map_or(DesiredState::Detached, DesiredState::Demoted));
        }
        match (wanted, released) {
            (true, _) => DesiredState::Attached(Role::Primary),
            (_, true) => DesiredState::REPLICA,
            _ if requested => DesiredState::Attached(record.role),
            _ => DesiredState::Idle,
        }
    }

    /// What becomes of a request to let go while the node requires the disk. `None` if the node does not.
    fn hold_back(&self, record: &AzAttachment, request: &str, wanted: bool) -> Option<DesiredState> {
        if !self.is_required_on(&record.node) || !Safeguard::RequiredOnNode.stands() {
            return None;
        }
        if self.overrides_requirement(record) {
            return Some(DesiredState::Detached);
        }
        let attachment = self.live_attachment_on(&record.node).map(|attachment| attachment.meta.name.as_str());
        let pod = self.requesting_pod_on(&record.node).or_else(|| self.pod_with_unreported_mount(&record.node));
        let blocked = match (attachment, pod) {
            (None, _) if record.is_published() => Blocked::published(request, &record.node),
            (None, Some(pod)) => Blocked::required_by_pod(request, &record.node, &pod.meta.name),
            _ if self.awaits_only_release(record) => self.blocked_until_release(record),
            _ => Blocked::required_on_node(request, &record.node, attachment),
        };
        Some(DesiredState::Blocked(wanted.then_some(Role::Primary), blocked))
    }

    /// The evidence that the record's node has stopped writing. It counts only while the node does not require the disk.
    fn unstaged(&self, record: &AzAttachment, released: bool) -> Option<Unstaged> {
        if self.has_released_record(record) || !Safeguard::UnstageEvidence.stands() {
            return Some(Unstaged("its plugin has released the device"));
        }
        let never_used = !released && !self.is_staged(&record.node);
        never_used.then_some(Unstaged("no VolumeAttachment used it, and spec.role was edited"))
    }

    /// Whether `node` requires the disk. No node requires a disk that the cloud has shown not to exist.
    pub fn is_required_on(&self, node: &str) -> bool {
        let disk_is_gone = self.pending.observation.as_ref().is_some_and(|observation| observation.disk == Ok(None));
        !disk_is_gone && (self.objects.is_required_on(node) || self.pod_with_unreported_mount(node).is_some())
    }

    /// Whether the record is detached even if its node requires the disk.
    pub fn overrides_requirement(&self, record: &AzAttachment) -> bool {
        // Kubernetes waits for a node that is down before it deletes a VolumeAttachment. In direct mode we do that waiting.
        let is_given_up = match self.awaits_release_on(&record.node) {
            true => self.is_abandoned(record) && self.is_release_overdue(record),
            false => {
                self.is_down(&record.node)
                    && self.is_released(record)
                    && self.pod_with_unreported_mount(&record.node).is_none()
            }
        };
        record.force_detach || record.status.fence.is_some() || is_given_up || self.is_unanswerable_replica(record)
    }

    /// Whether the record is a replica of ours that shows a use on a node that is down, while a pod waits elsewhere. Nobody
    /// on that node can answer, so the disk has to be detached.
    fn is_unanswerable_replica(&self, record: &AzAttachment) -> bool {
        let node = &record.node;
        let awaited = self.requesting_nodes().any(|other| other != node);
        (record.origin, record.state(), record.effective_role())
            == (RecordOrigin::Replica, Some(State::Attached), Some(Role::Replica))
            && self.is_down(node)
            && awaited
            && self.shows_use(node)
            && !self.is_requested_on(node)
            && !record.is_published()
    }

    pub fn is_down(&self, node: &NodeName) -> bool {
        self.nodes.get(node).is_none_or(|node| !node.ready)
    }

    /// Whether VolumeAttachments, pods or a publication used the record, and the last of them has ended.
    pub fn is_released(&self, record: &AzAttachment) -> bool {
        // What we made a record for can be gone before the record has noted it. Only an edit makes that record an operator's.
        let is_unedited = record.state().is_none() || !record.may_have_asked_to_be_replica();
        let used = record.status.annotation.contains_key(keys::VOLUME_ATTACHMENT)
            || record.is_used_directly()
            || record.promoted_in == Some(record.meta.generation)
            || record.publication.is_some()
            || (record.origin == RecordOrigin::VolumeAttachment && is_unedited);
        !record.is_published()
            && !self.is_requested_on(&record.node)
            && (used || self.deleted_attachment_on(&record.node).is_some())
    }

    /// Whether the record is a replica that we placed, and that we may therefore release. If its node reports a leftover
    /// mount, the detach still waits for the plugin.
    pub fn is_spare(&self, record: &AzAttachment) -> bool {
        record.origin == RecordOrigin::Replica
            && self.desired_state(record) == DesiredState::REPLICA
            && (!self.is_required_on(&record.node) || self.awaits_only_release(record))
    }

    /// A VolumeAttachment on `node` that has not been deleted.
    pub fn live_attachment_on(&self, node: &NodeName) -> Option<&'a VolumeAttachment> {
        self.attachment_on(node, |va| !va.meta.deleting)
    }

    /// Whether a VolumeAttachment that the attacher has taken on, or a pod, asks for a Primary on `node`.
    pub fn is_served_on(&self, node: &NodeName) -> bool {
        self.served_attachment_on(node).is_some() || self.requesting_pod_on(node).is_some()
    }

    /// A live VolumeAttachment on `node` that the attacher has taken on.
    pub fn served_attachment_on(&self, node: &NodeName) -> Option<&'a VolumeAttachment> {
        self.attachment_on(node, |va| !va.meta.deleting && va.meta.has_finalizer(&self.attacher.finalizer))
    }

    /// A deleted VolumeAttachment on `node` that waits for the attacher.
    pub fn deleted_attachment_on(&self, node: &NodeName) -> Option<&'a VolumeAttachment> {
        self.attachment_on(node, |va| va.meta.deleting && va.meta.has_finalizer(&self.attacher.finalizer))
    }

    fn attachment_on(&self, node: &NodeName, pick: impl Fn(&VolumeAttachment) -> bool) -> Option<&'a VolumeAttachment> {
        self.objects.volume_attachments.iter().map(AsRef::as_ref).find(|va| va.node == *node && pick(va))
    }
}
