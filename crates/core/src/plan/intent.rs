//! The rules for letting go: what a record's requests add up to, given who still claims the disk.

use diskmoor_api::{Role, State, keys};

use super::Planner;
use crate::{
    safeguard::Safeguard,
    view::{Attachment, Origin, Record},
    wait::Wait,
};

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Intent {
    /// Nothing has asked for an attach.
    Idle,
    /// Have the disk attached, in this role.
    Keep(Role),
    /// Give up the Primary role and keep the disk attached.
    Demote(Unstaged),
    /// A detach or demotion was asked for and has to wait for a claim. With a role, the disk is wanted meanwhile.
    Held(Option<Role>, Wait),
    Leave,
}

/// Evidence that a node has stopped writing. Only this module can produce it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Unstaged(&'static str);

impl Unstaged {
    pub(super) fn describe(self) -> &'static str {
        self.0
    }
}

impl Intent {
    pub(super) fn role(&self) -> Option<Role> {
        match self {
            Self::Keep(role) => Some(*role),
            Self::Held(role, _) => *role,
            Self::Idle | Self::Demote(_) | Self::Leave => None,
        }
    }
}

impl<'a> Planner<'a> {
    pub(super) fn intent(&self, record: &Record) -> Intent {
        if record.detach_has_begun() || record.force_detach || record.status.fence.is_some() {
            return Intent::Leave;
        }
        if self.is_unanswerable_replica(record) {
            return Intent::Leave;
        }
        let released = self.is_released(record);
        let asked_to_detach = record.meta.deleting || record.detach_requested;
        // A replica that a VolumeAttachment promoted goes back to being one.
        let detail = record.status.detail.as_ref().filter(|_| record.state() == Some(State::Attached));
        let was_replica = record.may_have_asked_to_be_replica()
            && detail.is_some_and(|detail| {
                [Some(record.role), Some(detail.role), detail.previous_role].contains(&Some(Role::Replica))
            });
        let stays = self.policy.can.roles && (was_replica || (self.keeps_warm && detail.is_some()));
        let wanted = self.user_of(&record.node).is_some() || record.is_published();

        if asked_to_detach || (released && !stays) {
            return self.hold(record, "detach", wanted).unwrap_or(Intent::Leave);
        }
        let granted = self.view.writers().any(|writer| writer.uid == record.meta.uid);
        let requested = record.attach_requested || record.has_begun() || granted;
        if !self.policy.can.roles && record.role == Role::Replica && (wanted || requested) {
            return Intent::Held(wanted.then_some(Role::Primary), Wait::no_roles());
        }
        if record.acting() == Some(Role::Primary) && (released || record.role == Role::Replica) {
            let proof = self.unstaged(record, released);
            return self.hold(record, "demotion", wanted).unwrap_or(proof.map_or(Intent::Leave, Intent::Demote));
        }
        match (wanted, released) {
            (true, _) => Intent::Keep(Role::Primary),
            (_, true) => Intent::Keep(Role::Replica),
            _ if requested => Intent::Keep(record.role),
            _ => Intent::Idle,
        }
    }

    /// What a claim makes of a request to let go. `None` if there is no claim.
    fn hold(&self, record: &Record, request: &str, wanted: bool) -> Option<Intent> {
        if !self.is_claimed(&record.node) || !Safeguard::Claim.stands() {
            return None;
        }
        if self.overrides_claim(record) {
            return Some(Intent::Leave);
        }
        let attachment = self.live_on(&record.node).map(|attachment| attachment.meta.name.as_str());
        let wait = match attachment {
            None if record.is_published() => Wait::published(request, &record.node),
            _ => Wait::claimed(request, &record.node, attachment),
        };
        Some(Intent::Held(wanted.then_some(Role::Primary), wait))
    }

    /// Called only where there is no claim.
    fn unstaged(&self, record: &Record, released: bool) -> Option<Unstaged> {
        if self.has_released_record(record) || !Safeguard::UnstageEvidence.stands() {
            return Some(Unstaged("its plugin has released the device"));
        }
        let never_used = !released && !self.is_staged(&record.node);
        never_used.then_some(Unstaged("no VolumeAttachment used it, and spec.role was edited"))
    }

    pub(super) fn is_claimed(&self, node: &str) -> bool {
        let disk_is_gone = self.view.sighting.as_ref().is_some_and(|sighting| sighting.disk == Ok(None));
        !disk_is_gone && self.view.is_claimed(node)
    }

    /// The cases in which a claim does not stop a detach.
    pub(super) fn overrides_claim(&self, record: &Record) -> bool {
        let node_is_down = self.view.nodes.get(&record.node).is_none_or(|node| !node.ready);
        record.force_detach
            || record.status.fence.is_some()
            || (node_is_down && self.is_released(record))
            || self.is_unanswerable_replica(record)
    }

    pub(super) fn is_in_use(&self, node: &str) -> bool {
        self.view.nodes.get(node).is_some_and(|node| node.in_use)
    }

    /// Whether VolumeAttachments or a publication used the record, and the last of them has ended.
    pub(super) fn is_released(&self, record: &Record) -> bool {
        let used = record.status.annotation.contains_key(keys::VOLUME_ATTACHMENT)
            || record.promoted_in == Some(record.meta.generation)
            || record.publication.is_some()
            || (record.origin == Origin::Bridge && record.state().is_none());
        !record.is_published()
            && self.live_on(&record.node).is_none()
            && (used || self.departing_on(&record.node).is_some())
    }

    fn attachment_on(&self, node: &str, pick: impl Fn(&Attachment) -> bool) -> Option<&'a Attachment> {
        self.view.attachments.iter().map(AsRef::as_ref).find(|attachment| attachment.node == node && pick(attachment))
    }

    pub(super) fn live_on(&self, node: &str) -> Option<&'a Attachment> {
        self.attachment_on(node, |attachment| !attachment.meta.deleting)
    }

    /// A live VolumeAttachment that we have taken on.
    pub(super) fn user_of(&self, node: &str) -> Option<&'a Attachment> {
        self.attachment_on(node, |va| !va.meta.deleting && va.meta.has_finalizer(&self.attacher_finalizer))
    }

    /// A deleted VolumeAttachment that waits for us.
    pub(super) fn departing_on(&self, node: &str) -> Option<&'a Attachment> {
        self.attachment_on(node, |va| va.meta.deleting && va.meta.has_finalizer(&self.attacher_finalizer))
    }
}
