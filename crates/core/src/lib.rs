//! Every decision that diskmoor makes, as pure functions of a view and a time.
//!
//! Data flows one way. [`trim`] reduces Kubernetes objects to the parts of a [`view::View`], [`plan::plan`] turns
//! a view into [`step::Step`]s, and [`batch`] turns the cloud jobs among them into VM updates.
//!
//! Internal to diskmoor: nothing here is stable between releases.

pub mod alteration;
mod as_json;
pub mod audit;
pub mod backoff;
pub mod batch;
pub mod bound;
pub mod budget;
pub mod call;
pub mod capabilities;
pub mod claim;
pub mod cloud;
pub mod copy;
pub mod foreign;
pub mod handback;
pub mod heartbeats;
pub mod ids;
mod in_tree;
pub mod names;
pub mod offer;
pub mod order;
pub mod placement;
pub mod plan;
pub mod pod;
pub mod quantity;
pub mod report;
pub mod reserved;
pub mod safeguard;
pub mod selector;
pub mod sighting;
pub mod site;
pub mod snapshot;
pub mod steer;
pub mod step;
pub mod trim;
pub mod urgency;
pub mod usage;
pub mod view;
pub mod vigil;
pub mod wait;
pub mod wishes;

// The feature exists to show that the failover tests can fail.
#[cfg(all(feature = "no-fence", not(debug_assertions)))]
compile_error!("the feature no-fence lets two nodes write to one disk, and is for debug builds only");
