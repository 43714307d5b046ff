//! The annotations that a ControllerPublishVolume call leaves on a record.

use std::fmt::Debug;

use diskmoor_types::{AccessMode, Attributes, VolumeCapability};
use serde::{Deserialize, Serialize};

use super::meta::lookup;
use crate::names;

/// The annotation that holds the [`PublishState`].
const PUBLISHED: &str = "diskmoor.io/published";
/// The annotation that holds the [`PublishMode`]: the access mode's number and the access type, such as `7/mount`.
const PUBLISHED_AS: &str = "diskmoor.io/published-as";

/// How a volume is used: its access mode, and whether it is a raw block volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PublishMode {
    pub access: AccessMode,
    pub block: bool,
}

impl PublishMode {
    /// The mode of a disk that nothing describes: one node, and no assumption about its content.
    pub(crate) const UNDESCRIBED: Self = Self { access: AccessMode::SingleNodeMultiWriter, block: true };

    pub fn of(capability: &VolumeCapability) -> Self {
        Self { access: capability.access_mode, block: capability.block }
    }

    /// Whether several nodes can be Primary in this mode.
    pub fn is_multi_node(self, shared_filesystems: bool) -> bool {
        self.access.is_multi_node(self.block || shared_filesystems)
    }

    /// Whether one publication can serve both modes. The single-node modes differ only in what the node does.
    pub fn agrees_with(self, other: Self) -> bool {
        let spans_nodes = self.access.spans_nodes() || other.access.spans_nodes();
        self.block == other.block && (self.access == other.access || !spans_nodes)
    }
}

/// A publication does for a CSI caller what a VolumeAttachment does for Kubernetes: until it is withdrawn, it asks for a
/// Primary and keeps the disk on its node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Publication {
    pub state: PublishState,
    pub mode: Option<PublishMode>,
    pub node_id: Option<String>,
}

/// Whom a record is published for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PublishState {
    /// Only a call to unpublish ends the publication.
    ForCaller,
    /// The caller spoke for a VolumeAttachment, and will not call again once that is gone.
    ForAttachment,
    Withdrawn,
}

impl PublishState {
    fn text(self) -> &'static str {
        match self {
            Self::ForCaller => "caller",
            Self::ForAttachment => "volumeattachment",
            Self::Withdrawn => "withdrawn",
        }
    }

    pub(crate) fn annotations(self) -> Attributes {
        [(PUBLISHED.into(), self.text().into())].into()
    }
}

impl Publication {
    /// The keys of all of a publication's annotations.
    pub(crate) const ANNOTATIONS: [&str; 3] = [PUBLISHED, PUBLISHED_AS, names::NODE_ID_ANNOTATION];

    /// The publication in these annotations. One with a state that we did not write counts as standing.
    pub(crate) fn read(annotations: &Option<Attributes>) -> Option<Self> {
        let text = lookup(annotations, PUBLISHED)?;
        let state = [PublishState::ForAttachment, PublishState::Withdrawn].into_iter().find(|it| it.text() == text);
        let mode = lookup(annotations, PUBLISHED_AS).and_then(|text| {
            let (access, kind) = text.split_once('/')?;
            Some(PublishMode { access: AccessMode::from_number(access.parse().ok()?), block: kind == "block" })
        });
        let node_id = lookup(annotations, names::NODE_ID_ANNOTATION).map(Into::into);
        Some(Self { state: state.unwrap_or(PublishState::ForCaller), mode, node_id })
    }

    pub(crate) fn annotations(&self) -> Attributes {
        let mode =
            self.mode.map(|mode| format!("{}/{}", mode.access.number(), if mode.block { "block" } else { "mount" }));
        let details = [(PUBLISHED_AS, mode), (names::NODE_ID_ANNOTATION, self.node_id.clone())];
        let details = details.into_iter().filter_map(|(key, value)| Some((key.into(), value?)));
        self.state.annotations().into_iter().chain(details).collect()
    }
}
