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
