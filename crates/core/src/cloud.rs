//! What a cloud reports, what it can be asked, and how it fails, in terms common to all back ends.

use std::{collections::BTreeMap, time::Duration};

use crate::ids::{DiskId, Lun, VmId};

/// A disk as the cloud shows it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Disk {
    pub id: DiskId,
    /// The VMs that the disk itself names as its owners.
    pub holders: Vec<VmId>,
    pub max_shares: u32,
    /// Passed to the node beside the LUN.
    pub publish_context: BTreeMap<String, String>,
    /// Whatever else the back end needs to attach this disk. Nothing else reads it.
    pub traits: BTreeMap<String, String>,
    /// It can be used, and the cloud is still copying its source's data to it.
    pub copying: bool,
}

impl Disk {
    /// One of which nothing else is known.
    pub fn held_by(id: DiskId, holders: Vec<VmId>) -> Self {
        Self { id, holders, max_shares: 1, publish_context: BTreeMap::new(), traits: BTreeMap::new(), copying: false }
    }
}

/// A VM as the cloud shows it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Vm {
    pub id: VmId,
    /// Differs between two VMs that had the same `id` one after the other.
    pub unique_id: String,
    pub health: Health,
    /// The data disks in the VM's model. These are intent, not proof.
    pub entries: Vec<Entry>,
    /// The machine type, from which the back end knows the number of slots.
    pub size: Option<String>,
    /// The cloud has deleted its record of the VM, and nothing shows that the VM's host has stopped it. Its health is
    /// then [`Health::Deleting`], and it may still write to the disks that it had.
    pub deletion_unconfirmed: bool,
}

impl Vm {
    pub fn entry(&self, disk: &DiskId) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.disk.as_ref() == Some(disk))
    }
}

/// Whether a VM can write.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Power {
    pub unique_id: String,
    /// Stopped for good: its memory is lost, so it can write again only after a boot. A VM that is stopping,
    /// hibernated, paused or suspended is not off, and nor is one whose state is unknown.
    pub off: bool,
}

/// How the VM's last update stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    /// It ended well, so the model matches the machine.
    Settled,
    /// It is still running, or the cloud reports a state that we do not know.
    Busy,
    /// It ended badly: a listed disk may not be attached.
    Failed,
    Deleting,
}

/// One data disk in a VM's model.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// `None` for a disk without a handle, such as an unmanaged one. It still takes a slot.
    pub disk: Option<DiskId>,
    /// `None` where the node finds a disk by its serial.
    pub lun: Option<Lun>,
    /// A detach has been requested and has not ended.
    pub leaving: bool,
}

/// One write to one VM. An empty update makes the cloud apply the VM's model again.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Update {
    pub attach: Vec<Attach>,
    pub detach: Vec<Detach>,
    /// Listed disks that no longer exist. They are left out of the VM's model.
    pub deleted: Vec<DiskId>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attach {
    pub disk: Disk,
    /// A free one. A back end whose entries have none ignores it.
    pub lun: Lun,
    /// The volume's attributes, with keys in any case.
    pub context: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Detach {
    pub disk: DiskId,
    pub force: bool,
}

/// Who is served first when calls are scarce. The most urgent sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Priority {
    Fence,
    Primary,
    /// Never spends the last tokens of a bucket.
    Upkeep,
}

/// A failed cloud call. The message names the cause and the remedy, and holds no secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct CloudError {
    pub kind: ErrorKind,
    pub code: Code,
    pub blame: Blame,
    pub message: String,
}

impl CloudError {
    pub fn new(kind: ErrorKind, code: Code, message: impl Into<String>) -> Self {
        Self { kind, code, blame: Blame::NoDisk, message: message.into() }
    }

    /// Whether a creation that failed so has left nothing, whatever earlier attempts did.
    pub fn proves_absence(&self) -> bool {
        self.kind == ErrorKind::Final && !matches!(self.code, Code::PermissionDenied | Code::Unauthenticated)
    }

    /// Whether the request got no answer, so that it may reach the cloud later.
    pub fn is_unanswered(&self) -> bool {
        self.kind == ErrorKind::Uncertain && self.code.is_uncertain()
    }

    /// The code for a CSI caller, which reads from it alone whether the work may go on or is worth repeating.
    pub fn status_code(&self) -> Code {
        let stands = matches!(self.kind, ErrorKind::Final | ErrorKind::Held)
            || matches!(self.code, Code::AlreadyExists | Code::OutOfRange);
        if stands || self.code.is_uncertain() { self.code } else { Code::Unavailable }
    }

    #[must_use]
    pub fn blaming(self, blame: Blame) -> Self {
        Self { blame, ..self }
    }
}

/// Every kind but `Uncertain` means that the call had no effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The same input will fail again until someone changes something.
    Final,
    /// Lost a race, or met a passing fault: read again and retry.
    Retryable,
    /// The write may have taken effect. So is any failure after the cloud accepted it.
    Uncertain,
    Throttled {
        retry_after: Duration,
    },
    /// Another VM has the disk.
    Held,
    /// The VM is deleted or being deleted. Its disks come free without our help.
    VmGone,
}

/// Which part of an update was at fault, so that one bad disk need not fail the others.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Blame {
    Disk(DiskId),
    /// One of the disks may be, but the cloud did not say which.
    SomeDisk,
    NoDisk,
}

/// The gRPC status that a CSI driver would have returned. Kubernetes objects show it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    InvalidArgument = 3,
    DeadlineExceeded = 4,
    NotFound = 5,
    AlreadyExists = 6,
    PermissionDenied = 7,
    ResourceExhausted = 8,
    FailedPrecondition = 9,
    Aborted = 10,
    OutOfRange = 11,
    Unimplemented = 12,
    Internal = 13,
    Unavailable = 14,
    Unauthenticated = 16,
}

impl Code {
    const NAMES: [(Self, &'static str); 13] = [
        (Self::InvalidArgument, "INVALID_ARGUMENT"),
        (Self::DeadlineExceeded, "DEADLINE_EXCEEDED"),
        (Self::NotFound, "NOT_FOUND"),
        (Self::AlreadyExists, "ALREADY_EXISTS"),
        (Self::PermissionDenied, "PERMISSION_DENIED"),
        (Self::ResourceExhausted, "RESOURCE_EXHAUSTED"),
        (Self::FailedPrecondition, "FAILED_PRECONDITION"),
        (Self::Aborted, "ABORTED"),
        (Self::OutOfRange, "OUT_OF_RANGE"),
        (Self::Unimplemented, "UNIMPLEMENTED"),
        (Self::Internal, "INTERNAL"),
        (Self::Unavailable, "UNAVAILABLE"),
        (Self::Unauthenticated, "UNAUTHENTICATED"),
    ];

    pub fn name(self) -> &'static str {
        Self::NAMES.iter().find(|(code, _)| *code == self).map_or("INTERNAL", |(_, name)| name)
    }

    /// Whether it tells a CSI caller that the work may go on.
    pub fn is_uncertain(self) -> bool {
        matches!(self, Self::DeadlineExceeded | Self::Aborted | Self::Unavailable)
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::NAMES.iter().find(|(_, known)| *known == name).map(|(code, _)| *code)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_csi_caller_hears_a_final_code_only_where_nothing_is_left_to_happen() {
        let heard = |kind, code| CloudError::new(kind, code, "").status_code();
        let throttled = ErrorKind::Throttled { retry_after: Duration::ZERO };
        assert_eq!(heard(ErrorKind::Uncertain, Code::Internal), Code::Unavailable);
        assert_eq!(heard(throttled, Code::ResourceExhausted), Code::Unavailable);
        assert_eq!(heard(ErrorKind::Final, Code::ResourceExhausted), Code::ResourceExhausted);
        assert_eq!(heard(ErrorKind::Uncertain, Code::AlreadyExists), Code::AlreadyExists);
    }
}
