//! Kubernetes objects, each reduced by its `trim` to the fields that decisions use.
//!
//! A `trim` gives `None` for another driver's object. The objects are serialised only to be packed in the cache. That form
//! may hold secrets, and is never stored or shown.

mod as_json;
mod az_attachment;
mod az_volume;
mod driver_node;
mod in_tree;
mod late_disks;
mod lease;
mod meta;
pub mod mistakes;
mod node;
mod pod;
mod pod_terms;
mod publication;
mod pv;
mod pvc;
pub mod reserved;
mod resources;
mod scheduled_pod;
mod snapshot;
pub mod snapshot_api;
mod storage_class;
mod volume_attachment;
mod wait;

pub use self::{
    az_attachment::*, az_volume::*, driver_node::*, late_disks::*, lease::*, meta::*, node::*, pod::*, pod_terms::*,
    publication::*, pv::*, pvc::*, resources::*, scheduled_pod::*, snapshot::*, storage_class::*, volume_attachment::*,
    wait::*,
};
