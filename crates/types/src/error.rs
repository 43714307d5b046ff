//! How a call to a cloud fails, in terms common to all back ends.

use std::{fmt::Debug, time::Duration};

use crate::{DiskId, VmId};

/// A failed cloud call. The message names the cause and the remedy, and holds no secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct CloudError {
    pub kind: ErrorKind,
    pub code: Code,
    pub failed_disk: FailedDisk,
    pub message: String,
}

impl CloudError {
    pub fn new(kind: ErrorKind, code: Code, message: impl Into<String>) -> Self {
        Self { kind, code, failed_disk: FailedDisk::None, message: message.into() }
    }

    /// The error of a VM update that outlasted its deadline.
    pub fn update_deadline(timeout: Duration) -> Self {
        let message = format!("the VM's update did not end within {} s; see the VM's activity log", timeout.as_secs());
        Self::new(ErrorKind::Uncertain, Code::DeadlineExceeded, message)
    }

    /// The error of an operation that is given up so that a fence's detach can be sent.
    pub fn overtaken() -> Self {
        Self::new(ErrorKind::Uncertain, Code::Aborted, "a fence overtook this update; no action is needed")
    }

    /// The error of a detach from a VM that has [`deletion_unconfirmed`](crate::Vm::deletion_unconfirmed).
    pub fn deletion_unconfirmed(vm: &VmId) -> Self {
        let message = format!(
            "VM {vm} was deleted, and nothing shows that its host has stopped it, so it may still write to the disk; once \
             you know that the host is off, set the annotation diskmoor.io/force-detach=true on the AzVolumeAttachment"
        );
        Self::new(ErrorKind::VmGone, Code::FailedPrecondition, message)
    }

    /// Whether a create that failed with this error has left nothing, whatever earlier attempts did.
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
    pub fn with_failed_disk(self, failed_disk: FailedDisk) -> Self {
        Self { failed_disk, ..self }
    }
}

/// What a failure means for the next attempt. Every kind but `Uncertain` means that the call had no effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The same input will fail again until someone changes something.
    Final,
    /// The call lost a race, or met a passing fault: read again and retry.
    Retryable,
    /// The write may have taken effect. Every failure after the cloud has accepted a write is of this kind.
    Uncertain,
    Throttled {
        retry_after: Duration,
    },
    /// Another VM has the disk.
    Held,
    /// The VM is deleted or being deleted. Its disks come free without our help.
    VmGone,
}

/// Which disk of a VM update was at fault, so that one bad disk need not fail the others.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FailedDisk {
    Named(DiskId),
    /// One of the update's disks may be at fault, but the cloud did not say which.
    Unnamed,
    None,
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

    /// Whether the code tells a CSI caller that the work may go on.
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
