//! The planner in virtual time, on the harness in [`crate::testing`].

mod attachments;
mod csi_calls;
mod failover;
mod hand_over;
mod model;
mod properties;
mod provisioning;
mod publish;
mod resizing;
mod roles;
mod snapshots;
