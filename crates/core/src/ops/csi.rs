//! The calls to the CSI Controller service that go through a disk's planner, and their replies.

use std::fmt::Debug;

use diskmoor_types::{Attributes, Code, NodeName, Resized};

use super::VolumeChange;
use crate::objects::PublishMode;

/// Tells one call from every other of this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CallId(pub u64);

/// A call whose caller is waiting. What the planner has stored for it goes on if the caller gives up.
#[derive(Clone, Debug, PartialEq)]
pub struct CsiCall {
    pub id: CallId,
    /// The disk's handle as the caller spells it.
    pub handle: String,
    pub request: CsiRequest,
}

#[derive(Clone, Debug, PartialEq)]
pub enum CsiRequest {
    Publish {
        to: CsiNodeRef,
        mode: PublishMode,
        context: Attributes,
    },
    /// Takes back a publication that was refused, so that it is not met later, when nobody expects it.
    Retract(CsiNodeRef),
    Unpublish(CsiNodeRef),
    /// Makes one attempt to grow or modify the disk.
    Change(VolumeChange),
    Delete,
}

impl CsiRequest {
    pub fn node(&self) -> Option<&NodeName> {
        match self {
            Self::Publish { to: target, .. } | Self::Retract(target) | Self::Unpublish(target) => Some(&target.node),
            Self::Change(_) | Self::Delete => None,
        }
    }

    /// Whether the two requests cannot be pursued at once for one disk.
    pub fn clashes_with(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Delete, _) | (_, Self::Delete) => true,
            _ => self.node() == other.node(),
        }
    }
}

/// The node that a call is about.
#[derive(Clone, Debug, PartialEq)]
pub struct CsiNodeRef {
    pub node: NodeName,
    /// The node's CSI id, as the caller gave it.
    pub id: String,
}

#[derive(Clone, Debug, PartialEq)]
pub enum CsiReply {
    /// The call goes on. The text says what it waits for.
    Waiting(String),
    Done(CsiOutput),
    Refused(Code, String),
}

impl CsiReply {
    pub(crate) const DONE: Self = Self::Done(CsiOutput::Nothing);

    pub fn is_final(&self) -> bool {
        !matches!(self, Self::Waiting(_))
    }
}

/// What a call that has succeeded gives.
#[derive(Clone, Debug, PartialEq)]
pub enum CsiOutput {
    Nothing,
    PublishContext(Attributes),
    Resized(Resized),
}
