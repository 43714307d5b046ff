//! The planner: from a view and a time, the next writes and reads.
//!
//! Each kind of [`View`] has a planner of its own. [`disk`] decides all of one disk's objects together, [`provisioning`]
//! makes a disk for a claim, and [`failover`] decides for a whole node. The caller carries a plan out and plans again, until
//! the plan is empty.
//!
//! A rule is a function that takes what it reads and adds to a [`builder::PlanBuilder`]. It returns a [`builder::Flow`], so
//! that `?` ends it at the first thing that is not yet so. Every write is conditional on the version in the view, so a stale
//! view can only fail. Whatever lets go of a disk also needs a [`builder::Fresh`], which only a fresh read gives.

mod builder;
mod conditions;
mod data_source;
mod disk;
mod failover;
mod inline;
mod new_objects;
mod now;
mod provisioning;
mod retry;
mod snapshots;
#[cfg(test)]
mod tests;
mod unresolved;
mod volume_attachment_status;
mod volume_draft;

use jiff::Timestamp;

use self::now::Now;
use crate::{config::Config, plan::Plan, view::View};

pub fn plan(view: &View, config: &Config, now: Timestamp) -> Plan {
    let now = Now(now);
    match &*inline::set_aside(view, config) {
        View::Disk(view) => disk::plan(view, config, now),
        View::Provisioning(view) => provisioning::plan(view, config, now),
        View::Node(view) => failover::plan(view, config, now),
        View::SnapshotContent(view) => snapshots::plan_existing(view, config, now),
        View::DataSource(unused) => data_source::plan(unused.as_ref(), config, now),
        View::Unresolved(view) => unresolved::plan(view, config, now),
    }
}
