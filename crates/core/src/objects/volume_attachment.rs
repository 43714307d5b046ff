//! Kubernetes' VolumeAttachment.

use std::fmt::Debug;

use diskmoor_api::keys;
use diskmoor_types::{Attributes, NodeName, PvName};
use jiff::Timestamp;
use k8s_openapi::api::storage::v1 as storage;
use serde::{Deserialize, Serialize};

use super::{Meta, VolumeSource, meta::lookup};
use crate::names;

/// A VolumeAttachment.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VolumeAttachment {
    pub meta: Meta,
    pub node: NodeName,
    pub pv: Option<PvName>,
    pub inline: Option<VolumeSource>,
    /// The node's CSI id, from the annotation that the attacher writes as it takes the VolumeAttachment on.
    pub node_id: Option<String>,
    pub handle: Option<String>,
    pub attached: bool,
    /// We have reported the VolumeAttachment as detached after it was attached, so Kubernetes may have lost track of it.
    pub was_reported_detached: bool,
    /// Since when a VolumeAttachment that was reported as detached has had no pod, on a node that is down.
    pub pods_gone_at: Option<Timestamp>,
    /// The publish context that the status shows.
    pub metadata: Attributes,
    pub attach_error: Option<String>,
    pub detach_error: Option<String>,
}

impl VolumeAttachment {
    pub fn trim(object: storage::VolumeAttachment, driver: &str) -> Option<Self> {
        let storage::VolumeAttachment { metadata, spec, status } = object;
        if spec.attacher != driver {
            return None;
        }
        let status = status.unwrap_or_default();
        Some(Self {
            meta: Meta::of(&metadata),
            node: spec.node_name.into(),
            pv: spec.source.persistent_volume_name.map(Into::into),
            inline: spec.source.inline_volume_spec.and_then(|spec| VolumeSource::trim(spec, driver)),
            node_id: lookup(&metadata.annotations, names::NODE_ID_ANNOTATION).map(Into::into),
            handle: lookup(&metadata.annotations, keys::VOLUME_ID).map(Into::into),
            attached: status.attached,
            was_reported_detached: lookup(&metadata.annotations, names::REPORTED_DETACHED).is_some(),
            pods_gone_at: lookup(&metadata.annotations, names::PODS_GONE_NOTE).and_then(|time| time.parse().ok()),
            metadata: status.attachment_metadata.unwrap_or_default(),
            attach_error: status.attach_error.map(|error| error.message.unwrap_or_default()),
            detach_error: status.detach_error.map(|error| error.message.unwrap_or_default()),
        })
    }
}
