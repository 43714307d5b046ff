//! Kubernetes events.

use std::fmt::Debug;

use diskmoor_types::Uid;

use crate::objects::Kind;

/// The text of an event.
#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    pub warning: bool,
    pub reason: &'static str,
    pub message: String,
}

impl Event {
    pub fn normal(reason: &'static str, message: impl Into<String>) -> Self {
        Self { warning: false, reason, message: message.into() }
    }

    /// The event on a pod that waits for a claim's disk. Kubernetes passes a VolumeAttachment's error on with the same reason.
    pub(crate) fn failed_attach(claim: &str, cause: &str) -> Self {
        Self::warning("FailedAttachVolume", format!("Claim {claim}: {cause}"))
    }

    pub fn warning(reason: &'static str, message: impl Into<String>) -> Self {
        Self { warning: true, reason, message: message.into() }
    }
}

/// An event about something that holds now, on an object that has no condition of ours to say so. It is published when a
/// plan first has it, and again now and then for as long as plans do.
#[derive(Clone, Debug, PartialEq)]
pub struct RecurringEvent {
    pub kind: Kind,
    pub name: String,
    pub uid: Uid,
    pub event: Event,
}
