//! Calls as the journal records them, and the faults that a test aims at them.

use std::time::Instant;

use super::ApiError;
use crate::armed::{ArmedFaults, FaultId};

/// One request, recorded when it was acted on. It holds no token or body, and so no secret.
#[derive(Clone, Debug)]
pub struct Call {
    pub at: Instant,
    pub method: String,
    pub path: String,
    /// Decoded, as `a=b&c=d`.
    pub query: String,
    /// The microversion as the client sent it, such as `compute 2.60`.
    pub microversion: Option<String>,
    pub op: Op,
    pub server: Option<String>,
    /// The volume that the call is about, also through a snapshot or an attachment.
    pub volume: Option<String>,
    /// The HTTP status, or 0 where a fault dropped the connection.
    pub status: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Op {
    Token,
    /// A read of a version document.
    Discovery,
    /// Any other GET from Nova.
    ReadServer,
    /// Any other GET from Cinder, but for snapshots.
    ReadVolume,
    ReadSnapshot,
    Attach,
    Detach,
    Stop,
    Start,
    CreateVolume,
    DeleteVolume,
    Extend,
    /// A change of a volume's metadata.
    UpdateVolume,
    CreateSnapshot,
    DeleteSnapshot,
    /// A deletion of Cinder's attachment.
    DeleteAttachment,
    /// Something that the emulator does not serve.
    Unknown,
}

impl Call {
    /// Whether the call asked for a change to the cloud.
    pub fn is_write(&self) -> bool {
        self.op != Op::Token && self.method != "GET"
    }
}

/// What goes wrong, and for which calls. Unless narrowed, it hits every attach and detach until it is released.
///
/// ```text
/// world.inject(Fault::reject(ApiError::throttled(1)).on(Op::ReadVolume).times(2));
/// let lag = world.inject(Fault::nova_lags().volume(&volume));
/// lag.reached().await;
/// lag.release();
/// ```
#[derive(Clone, Debug)]
pub struct Fault {
    effect: Effect,
    /// The calls that the fault hits. `None` is everything but a login.
    ops: Option<Vec<Op>>,
    server: Option<String>,
    volume: Option<String>,
    times: Option<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Effect {
    HoldRequest,
    /// The call fails before it has any effect. `None` closes the connection.
    Before(Option<ApiError>),
    After(Option<ApiError>),
    HoldOperation,
    Deviation(Deviation),
}

/// How an accepted operation departs from its course.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Deviation {
    Fail,
    LeaveReserved,
    NovaLags,
}

impl Fault {
    fn new(effect: Effect) -> Self {
        Self { effect, ops: Some(vec![Op::Attach, Op::Detach]), server: None, volume: None, times: None }
    }

    /// Answer with this error and change nothing.
    pub fn reject(error: ApiError) -> Self {
        Self::new(Effect::Before(Some(error)))
    }

    /// Close the connection and change nothing.
    pub fn drop_request() -> Self {
        Self::new(Effect::Before(None))
    }

    /// Carry out the call, then answer with a 500.
    pub fn error_after_effect() -> Self {
        Self::new(Effect::After(Some(ApiError::internal())))
    }

    /// Carry out the call, then close the connection.
    pub fn drop_after_effect() -> Self {
        Self::new(Effect::After(None))
    }

    /// Keep the request from the cloud until release. It then lands, even if the client has gone.
    pub fn hold_request() -> Self {
        Self::new(Effect::HoldRequest)
    }

    /// Accept the write, but do none of its work until release.
    pub fn hold_operation() -> Self {
        Self::new(Effect::HoldOperation)
    }

    /// Accept the write and fail its work. An attach, a detach, a stop and a delete go back to where they were. A new
    /// volume or snapshot ends in `error`, and an extend in `error_extending`.
    pub fn fail_operation() -> Self {
        Self::new(Effect::Deviation(Deviation::Fail))
    }

    /// A detach ends, but Cinder keeps a record for the server, and the volume is `reserved`.
    pub fn leave_reserved() -> Self {
        Self::new(Effect::Deviation(Deviation::LeaveReserved)).on(Op::Detach)
    }

    /// Cinder shows a detached volume free, while Nova lists it until release.
    pub fn nova_lags() -> Self {
        Self::new(Effect::Deviation(Deviation::NovaLags)).on(Op::Detach)
    }

    pub fn on(self, op: Op) -> Self {
        self.on_any([op])
    }

    pub fn on_any(self, ops: impl IntoIterator<Item = Op>) -> Self {
        Self { ops: Some(ops.into_iter().collect()), ..self }
    }

    /// Hit everything but a login.
    pub fn on_every_call(self) -> Self {
        Self { ops: None, ..self }
    }

    pub fn server(self, id: &str) -> Self {
        Self { server: Some(id.into()), ..self }
    }

    pub fn volume(self, id: &str) -> Self {
        Self { volume: Some(id.into()), ..self }
    }

    pub fn times(self, times: usize) -> Self {
        Self { times: Some(times), ..self }
    }

    pub fn once(self) -> Self {
        self.times(1)
    }
}

impl ArmedFaults<Fault> {
    /// Uses the oldest fault that matches the call and whose effect is of this `stage` of it.
    pub(super) fn strike_at(&mut self, call: &Call, stage: fn(&Effect) -> bool) -> Option<(FaultId, Effect)> {
        let (id, fault) = self.hit(|fault, hits| {
            stage(&fault.effect)
                && fault.times.is_none_or(|times| hits < times)
                && fault.ops.as_ref().map_or(call.op != Op::Token, |ops| ops.contains(&call.op))
                && (fault.server.is_none() || fault.server == call.server)
                && (fault.volume.is_none() || fault.volume == call.volume)
        })?;
        Some((id, fault.effect.clone()))
    }
}
