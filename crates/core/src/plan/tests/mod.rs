//! The planner in virtual time.

mod callers;
mod failover;
mod hand_over;
mod model;
mod orders;
mod properties;
mod replies;
mod resizing;
mod scenarios;
mod snapshots;
mod world;
