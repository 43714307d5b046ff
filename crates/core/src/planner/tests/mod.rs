//! The planner in virtual time, on the harness in [`crate::testing`].

mod attachments;
mod csi_calls;
mod detection;
mod direct;
mod direct_mounts;
mod drills;
mod failover;
mod half_detached;
mod hand_over;
mod holds;
mod inline;
mod maintenance;
mod model;
mod orphaned;
mod properties;
mod provisioning;
mod publish;
mod reservations;
mod resizing;
mod restore;
mod roles;
mod second_volume;
mod snapshots;
mod stale_nodes;
