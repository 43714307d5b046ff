//! Faults that a test injects: which calls they hit, and what they do to them.

pub(crate) use crate::armed::FaultId;
use crate::{ArmError, Call, CallKind, armed::ArmedFaults};

/// An [`Effect`] and the calls that it applies to. Unless narrowed, it hits every VM update until it is cleared.
///
/// ```text
/// world.inject(Fault::reject(ArmError::throttled("UpdateVMResource", 1)).vm(&vm).times(2));
/// let held = world.inject(Fault::hold_operation().detaching(&disk));
/// held.reached().await;
/// held.release();
/// ```
#[derive(Clone, Debug)]
pub struct Fault {
    effect: Effect,
    kinds: Vec<CallKind>,
    vm: Option<String>,
    disk: Option<String>,
    snapshots: bool,
    direction: Option<Direction>,
    forced: Option<bool>,
    times: Option<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Effect {
    /// Answer with this error and change nothing.
    Reject(ArmError),
    /// Close the connection and change nothing.
    DropRequest,
    /// Carry out the call, then answer with this error.
    ErrorAfterEffect(ArmError),
    /// Carry out the call, then close the connection.
    DropAfterEffect,
    /// Accept the write and fail its operation. The model keeps the change, the real attachments stay as
    /// they were, and the VM is `Failed` until an update succeeds.
    FailOperation(ArmError),
    /// Accept the write, but do none of its work until release.
    HoldOperation,
    /// Accept the write and do its work, but keep the operation in progress until release.
    HoldResult,
    /// Keep the request from the cloud until release. It then lands, even if the client has gone.
    HoldRequest,
}

#[derive(Clone, Copy, Debug)]
enum Direction {
    Attach,
    Detach,
}

impl Fault {
    pub fn new(effect: Effect) -> Self {
        Self {
            effect,
            kinds: vec![CallKind::VmUpdate],
            vm: None,
            disk: None,
            snapshots: false,
            direction: None,
            forced: None,
            times: None,
        }
    }

    /// See [`Effect::Reject`].
    pub fn reject(error: ArmError) -> Self {
        Self::new(Effect::Reject(error))
    }

    /// See [`Effect::DropRequest`].
    pub fn drop_request() -> Self {
        Self::new(Effect::DropRequest)
    }

    /// The call takes effect, and is answered with a 500.
    pub fn error_after_effect() -> Self {
        Self::new(Effect::ErrorAfterEffect(ArmError::internal()))
    }

    /// See [`Effect::DropAfterEffect`].
    pub fn drop_after_effect() -> Self {
        Self::new(Effect::DropAfterEffect)
    }

    /// See [`Effect::FailOperation`].
    pub fn fail_operation(error: ArmError) -> Self {
        Self::new(Effect::FailOperation(error))
    }

    /// The disk never attaches, and fails every update of a VM that lists it until it is taken out.
    pub fn poisoned_disk(disk: impl AsRef<str>) -> Self {
        let message = format!("Failed to attach disk '{}' to the VM.", disk.as_ref());
        Self::fail_operation(ArmError::new(500, "AttachDiskFailed", message)).attaching(disk)
    }

    /// See [`Effect::HoldOperation`].
    pub fn hold_operation() -> Self {
        Self::new(Effect::HoldOperation)
    }

    /// See [`Effect::HoldResult`].
    pub fn hold_result() -> Self {
        Self::new(Effect::HoldResult)
    }

    /// See [`Effect::HoldRequest`].
    pub fn hold_request() -> Self {
        Self::new(Effect::HoldRequest)
    }

    /// Detaches stay in progress until a forced detach overtakes them.
    pub fn hang_detach() -> Self {
        Self::hold_operation().detaches().forced(false)
    }

    /// Hit this kind of call in place of VM updates.
    pub fn on(self, kind: CallKind) -> Self {
        Self { kinds: vec![kind], ..self }
    }

    /// Hit every call to ARM: reads, writes and polls.
    pub fn on_every_arm_call(self) -> Self {
        use CallKind::*;
        Self { kinds: vec![Read, VmUpdate, PowerOff, DiskWrite, SnapshotWrite, Poll], ..self }
    }

    pub fn vm(self, vm: impl AsRef<str>) -> Self {
        Self { vm: Some(vm.as_ref().into()), ..self }
    }

    /// Limits the fault to calls that attach, detach, read, write or take a snapshot of this disk.
    pub fn disk(self, disk: impl AsRef<str>) -> Self {
        Self { disk: Some(disk.as_ref().into()), ..self }
    }

    /// Limits the fault to calls about a snapshot.
    pub fn snapshots(self) -> Self {
        Self { snapshots: true, ..self }
    }

    /// Limits the fault to updates that attach something.
    pub fn attaches(self) -> Self {
        Self { direction: Some(Direction::Attach), ..self }
    }

    /// Limits the fault to updates that detach something.
    pub fn detaches(self) -> Self {
        Self { direction: Some(Direction::Detach), ..self }
    }

    pub fn attaching(self, disk: impl AsRef<str>) -> Self {
        self.attaches().disk(disk)
    }

    pub fn detaching(self, disk: impl AsRef<str>) -> Self {
        self.detaches().disk(disk)
    }

    /// Limits the fault to updates that force a detach, or to those that do not.
    pub fn forced(self, forced: bool) -> Self {
        Self { forced: Some(forced), ..self }
    }

    pub fn times(self, times: usize) -> Self {
        Self { times: Some(times), ..self }
    }

    pub fn once(self) -> Self {
        self.times(1)
    }

    fn matches(&self, call: &Call) -> bool {
        let is_ours = |disk: &String| self.disk.as_ref().is_none_or(|ours| ours.eq_ignore_ascii_case(disk));
        let names_ours = |disks: &[String]| disks.iter().any(is_ours);
        let disks_match = match self.direction {
            Some(Direction::Attach) => names_ours(&call.attached),
            Some(Direction::Detach) => names_ours(&call.detached),
            None => self.disk.is_none() || call.disk.iter().chain(&call.attached).chain(&call.detached).any(is_ours),
        };
        self.kinds.contains(&call.kind)
            && self.vm.as_ref().is_none_or(|ours| call.vm.as_ref().is_some_and(|vm| vm.eq_ignore_ascii_case(ours)))
            && self.forced.is_none_or(|forced| forced == names_ours(&call.forced))
            && (!self.snapshots || call.snapshot.is_some())
            && disks_match
    }
}

/// The points in a call's life at which a fault can strike. A call that never reaches a fault's stage does not
/// use that fault up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    InTransit,
    Arrival,
    Work,
    Outcome,
    Completion,
    Answer,
}

impl Effect {
    fn stage(&self) -> Stage {
        match self {
            Self::HoldRequest => Stage::InTransit,
            Self::Reject(_) | Self::DropRequest => Stage::Arrival,
            Self::HoldOperation => Stage::Work,
            Self::FailOperation(_) => Stage::Outcome,
            Self::HoldResult => Stage::Completion,
            Self::ErrorAfterEffect(_) | Self::DropAfterEffect => Stage::Answer,
        }
    }
}

pub(crate) struct Hit {
    pub id: FaultId,
    pub effect: Effect,
    pub disk: Option<String>,
}

pub(crate) type Faults = ArmedFaults<Fault>;

impl Faults {
    /// Uses the oldest fault of this stage that matches.
    pub fn strike(&mut self, stage: Stage, call: &Call) -> Option<Hit> {
        let (id, fault) = self.hit(|fault, hits| {
            fault.effect.stage() == stage && fault.times.is_none_or(|times| hits < times) && fault.matches(call)
        })?;
        Some(Hit { id, effect: fault.effect.clone(), disk: fault.disk.clone() })
    }
}
