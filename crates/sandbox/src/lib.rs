//! A real Kubernetes control plane on one machine, without root or containers, and the simulated nodes and
//! controller process that go with it. The `sandbox` and `demo` commands and the end-to-end tests stand on it.

mod binaries;
mod cloud;
mod control_plane;
mod controller;
mod crds;
mod credentials;
mod faults;
mod home;
mod interrupt;
mod node;
pub mod objects;
mod plugin;
mod plugin_disks;
mod probes;
mod process;
pub mod remote_disks;
mod resize;
mod sandbox;
mod snapshots;
#[cfg(test)]
mod tests;

pub use binaries::{Binaries, Version, cache_dir, find_helm};
pub use cloud::{Cloud, CloudKind, Link};
pub use control_plane::{CONTROLLER_USER, ControlPlane, ControlPlaneOptions, Kubelets, connect};
pub use controller::ControllerProcess;
pub use crds::{apply_crds, install_crds};
pub use faults::{CloudFault, NodeFault};
pub use home::{Home, Launch, Removal};
pub use interrupt::interrupted;
pub use node::SimulatedNode;
pub use objects::NodeSpec;
pub use probes::{PROBE_PORT, Unreachable, node_address};
pub use process::{Process, log_tail};
pub use rustix::process::Signal;
pub use sandbox::Sandbox;

/// Told, one line at a time, about each step that can take a while.
pub type Progress<'a> = &'a (dyn Fn(&str) + Sync);
pub use plugin_disks::EmulatedVm;
