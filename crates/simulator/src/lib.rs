//! Deterministic simulation of the whole controller.
//!
//! The production code runs on one thread in virtual time. Its Kubernetes client talks to a model of the [`api`]
//! server, and its back end is a model of a [`cloud`]. Models of the [`cluster`]'s kubelets and controllers react to
//! it, while [`actions`] drive the workload and break things. The [`checks`] judge by the models' own truth. One seed
//! decides everything, so a run can be repeated exactly.
//!
//! Internal to diskmoor: nothing here is stable between releases.

mod actions;
mod api;
mod checks;
mod cloud;
mod cluster;
mod coverage;
mod fault_rates;
mod process;
mod run;
mod seed_results;
#[cfg(test)]
mod tests;
mod world;

pub use crate::{
    actions::action_names,
    checks::{Promise, Violation},
    coverage::Coverage,
    run::{Outcome, run, run_favouring},
    seed_results::SeedResults,
};
