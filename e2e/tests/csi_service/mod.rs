//! The CSI Controller service, called as sidecars and conformance suites call it.

mod attacher;
mod changes;
mod cinder;
mod lists;
mod publishing;
mod serving;
mod volumes;
