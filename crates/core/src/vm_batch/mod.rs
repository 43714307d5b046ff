//! The policy of one VM's queue: when to send an update, which operations go into it, and when each is over.
//!
//! A VM allows few updates, so its attaches and detaches are merged. A worker drives a [`VmQueue`] in rounds. It reads the VM,
//! and the disks that [`QueuedOp::needs_holders`] asks for; calls [`VmQueue::decide`]; sends the update, if any; and hands the
//! result to [`VmQueue::note_result`]. An operation's result therefore always rests on a read made after its last update.

mod batch;
mod linger;
mod queue;
mod queued_op;

pub use self::{
    batch::{Batch, BatchDecision, VmFacts},
    linger::*,
    queue::*,
    queued_op::{OpId, QueuedOp},
};
