//! A change to an object's finalizers, labels and annotations.

use std::fmt::Debug;

use diskmoor_api::{FencedDisk, Role, keys};
use diskmoor_types::Attributes;

use crate::objects::Meta;

/// A patch of an object's metadata. Its labels and annotations are added to those that are there.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct MetadataPatch {
    pub finalizers: Option<Vec<String>>,
    pub labels: Attributes,
    pub dropped_labels: Vec<&'static str>,
    pub annotations: Attributes,
    pub dropped_annotations: Vec<&'static str>,
    /// A record's new `spec.role`, which changes together with its labels.
    pub role: Option<Role>,
}

impl MetadataPatch {
    pub fn adding_finalizer(meta: &Meta, name: &str) -> Self {
        let finalizers = (!meta.has_finalizer(name)).then(|| [meta.finalizers.as_slice(), &[name.into()]].concat());
        Self { finalizers, ..Self::default() }
    }

    pub fn removing_finalizer(meta: &Meta, name: &str) -> Self {
        let others = meta.finalizers.iter().filter(|finalizer| *finalizer != name).cloned().collect();
        Self { finalizers: meta.has_finalizer(name).then_some(others), ..Self::default() }
    }

    pub fn annotating(annotations: Attributes) -> Self {
        Self { annotations, ..Self::default() }
    }

    pub fn dropping_annotation(key: &'static str) -> Self {
        Self { dropped_annotations: vec![key], ..Self::default() }
    }

    /// Keeps an AzDriverNode from being deleted for as long as it lists a fenced disk.
    pub fn guarding_fenced(meta: &Meta, fenced: &[FencedDisk]) -> Self {
        match fenced {
            [] => Self::removing_finalizer(meta, keys::FENCED_FINALIZER),
            // The API server refuses a new finalizer on an object that is being deleted.
            _ if meta.deleting => Self::default(),
            _ => Self::adding_finalizer(meta, keys::FENCED_FINALIZER),
        }
    }
}
