//! The node plugin on loop devices. The tests play the kubelet, the controller and the instance metadata.

mod block;
mod epochs;
mod faults;
mod fenced;
mod formatting;
mod lifecycle;
mod notices;
mod plugin;
mod read_only;
mod rig;
mod roles;
mod unstaging;
