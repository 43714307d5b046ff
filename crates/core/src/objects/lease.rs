//! What diskmoor's own Lease carries in its annotations.

mod handback;
mod leader_status;

pub use self::{handback::*, leader_status::*};
