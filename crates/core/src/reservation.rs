//! The commands that a node's plugin sends to a disk's persistent reservation, and their order.
//!
//! The real plugin, the sandbox, the simulator and the model check all run this code, each on its own [`Target`]. A node can be
//! paused between any two commands. So each command names the key that was read, and fails if that key has gone since.

use diskmoor_api::{ReservationAction as Action, ReservationReport, ReservationRequest, ReservationState as State};
use diskmoor_types::reservation::{Command, Error, Key, Status, Target};

use crate::safeguard::Safeguard;

/// How a disk's reservation stands, for one node.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Finding {
    Free,
    Held(Key),
    /// This node has taken the reservation from a fenced Primary, whose queued writes were aborted.
    Preempted(Key),
    /// The key holds the reservation, and this node has left it alone.
    Found(Key),
    Error(Error),
}

impl Finding {
    fn of(status: &Status) -> Self {
        status.holder.map_or(Self::Free, Self::Found)
    }

    pub fn report(&self, request: &ReservationRequest) -> ReservationReport {
        let (state, key, error) = match self {
            Self::Free => (State::Free, None, None),
            Self::Held(key) => (State::Held, Some(key), None),
            Self::Preempted(key) => (State::Preempted, Some(key), None),
            Self::Found(key) => (State::Found, Some(key), None),
            Self::Error(error @ Error::Unsupported(_)) => (State::Unsupported, None, Some(error)),
            Self::Error(error) => (State::Failed, None, Some(error)),
        };
        ReservationReport {
            action: request.action,
            epoch: request.epoch,
            id: request.id.clone(),
            state,
            key: key.map(Key::to_string),
            message: error.map(Error::to_string).unwrap_or_default(),
            probes_unanswered: false,
        }
    }

    /// Whether a later epoch than this one holds the reservation. A mount of this epoch can then never write again.
    pub fn supersedes(&self, epoch: i64) -> bool {
        matches!(self, Self::Found(key) if key.epoch() > Some(epoch))
    }
}

/// What a Primary's stage may do after [`before_mount`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Verdict {
    Mount,
    /// A key of this epoch or a later one is held from elsewhere. Only a higher epoch may take it.
    NeedsEpoch,
    Refuse,
}

/// What a Primary's node does before it mounts the disk in `epoch`. `action` is what its record asks for.
///
/// A key of diskmoor's is dealt with even if nothing is asked, since one can outlive its VM and its objects. Another program's
/// key is never touched.
pub fn before_mount(disk: &mut impl Target, epoch: i64, action: Option<Action>) -> (Finding, Verdict) {
    let (required, wanted) = (action == Some(Action::Require), matches!(action, Some(Action::Hold | Action::Require)));
    let holder = match disk.read() {
        Ok(status) => status.holder,
        Err(error) => return (Finding::Error(error), if required { Verdict::Refuse } else { Verdict::Mount }),
    };
    let found = match holder.map(|key| (key, key.epoch())) {
        // The mount does not wait for a first reservation, which is taken in the background.
        None if !required => Ok(Finding::Free),
        Some((key, None)) if !wanted => return (Finding::Found(key), Verdict::Mount),
        Some((_, Some(earlier))) if !wanted && earlier < epoch => release(disk, earlier),
        _ => match hold(disk, epoch, required) {
            Ok(Finding::Held(_)) if !wanted => release(disk, epoch),
            // This node's bus lacks the abort form. No fenced VM is attached, so the earlier key can be cleared.
            Err(Error::Unsupported(_)) if !required => release(disk, epoch - 1),
            found => found,
        },
    };
    let found = found.unwrap_or_else(Finding::Error);
    let verdict = match &found {
        Finding::Held(_) => Verdict::Mount,
        Finding::Free if !required => Verdict::Mount,
        Finding::Found(key) if key.epoch() >= Some(epoch) => Verdict::NeedsEpoch,
        _ => Verdict::Refuse,
    };
    (found, verdict)
}

/// Reads the reservation, and says whether the request needs [`carry_out`]. `last` is the previous finding for this attachment.
pub fn check(disk: &mut impl Target, request: &ReservationRequest, last: Option<&Finding>) -> (Finding, bool) {
    let status = match disk.read() {
        Ok(status) => status,
        Err(error) => return (Finding::Error(error), false),
    };
    let (own, has_test_key) = (Key::of_epoch(request.epoch), status.keys.contains(&Key::TEST));
    let needs_commands = match (request.action, status.holder) {
        // Only this node's own commands show that the key is held from here.
        (Action::Hold | Action::Require | Action::Preempt, Some(key)) if key == own => match last {
            Some(known @ (Finding::Held(key) | Finding::Preempted(key))) if *key == own => {
                return (known.clone(), false);
            }
            _ => request.action != Action::Preempt,
        },
        (Action::Hold, None) => has_test_key,
        (Action::Require, None) => true,
        (Action::Observe, holder) => holder.is_none() && !has_test_key,
        (Action::Preempt, holder) => holder.is_some() && holder == request.victim.map(Key::of_epoch),
        (Action::Hold | Action::Require | Action::Release, holder) => {
            holder.is_some_and(|key| may_take(key, request.epoch))
        }
    };
    (Finding::of(&status), needs_commands)
}

/// Sends the request's commands.
///
/// For Hold and Require, the disk has to be staged in the request's epoch throughout, and the record has to have been read
/// just now. A Primary that was fenced long ago would otherwise reserve a disk whose key has vanished.
pub fn carry_out(disk: &mut impl Target, request: &ReservationRequest) -> Finding {
    let found = match request.action {
        Action::Hold => hold(disk, request.epoch, false),
        Action::Require => hold(disk, request.epoch, true),
        Action::Observe => offer_test_key(disk),
        Action::Preempt => preempt(disk, request.epoch, request.victim),
        Action::Release => release(disk, request.epoch),
    };
    found.unwrap_or_else(Finding::Error)
}

/// Whether a node with `epoch` may take or clear a reservation with this key.
fn may_take(key: Key, epoch: i64) -> bool {
    key.epoch().is_some_and(|held| held <= epoch || !Safeguard::ReservationEpoch.stands())
}

/// Takes the reservation for `epoch`. Unless it is `required`, a free disk is reserved only once preempt-and-abort has removed a
/// replica's test key, because without that command no successor could take the reservation over.
fn hold(disk: &mut impl Target, epoch: i64, required: bool) -> Result<Finding, Error> {
    let key = Key::of_epoch(epoch);
    let is_left_alone = |status: &Status| match status.holder {
        Some(holder) => !may_take(holder, epoch),
        None => !required && !status.keys.contains(&Key::TEST),
    };
    let status = disk.read()?;
    if is_left_alone(&status) {
        return Ok(Finding::of(&status));
    }
    disk.send(Command::Register { key })?;
    // If this node held the reservation, that now has the new key.
    let status = disk.read()?;
    if is_left_alone(&status) {
        return Ok(Finding::of(&status));
    }
    if status.holder.is_none() && !required {
        try_abort_form(disk, key)?;
    }
    let taken = match status.holder {
        Some(victim) if victim != key => disk.send(Command::PreemptAndAbort { key, victim }),
        // With this very key held from another node, or from this one before it restarted, the answer is a conflict.
        _ => disk.send(Command::Reserve { key }),
    };
    if taken == Err(Error::Conflict) {
        return Ok(Finding::of(&disk.read()?));
    }
    taken?;
    // A node that was paused in `release` could clear the reservation with an earlier key that is still registered.
    let is_earlier = |other: &&Key| other.epoch().is_some_and(|other| other < epoch) && Some(**other) != status.holder;
    for victim in status.keys.iter().filter(is_earlier).copied() {
        match disk.send(Command::PreemptAndAbort { key, victim }) {
            Ok(()) | Err(Error::Conflict) => {}
            Err(error) => return Err(error),
        }
    }
    read_back(disk, key, Finding::Held)
}

fn try_abort_form(disk: &mut impl Target, key: Key) -> Result<(), Error> {
    disk.send(Command::PreemptAndAbort { key, victim: Key::TEST })?;
    match disk.read()?.keys.contains(&Key::TEST) {
        true => Err(Error::Unsupported("the disk accepts preempt-and-abort, and keeps the key that it names".into())),
        false => Ok(()),
    }
}

/// A command that reports success may have been refused on its way, so only a read shows who holds the reservation.
fn read_back(disk: &mut impl Target, key: Key, success: fn(Key) -> Finding) -> Result<Finding, Error> {
    if !Safeguard::ReadBack.stands() {
        return Ok(success(key));
    }
    let status = disk.read()?;
    Ok(if status.holder == Some(key) { success(key) } else { Finding::of(&status) })
}

fn offer_test_key(disk: &mut impl Target) -> Result<Finding, Error> {
    let status = disk.read()?;
    if status.holder.is_none() {
        disk.send(Command::Register { key: Key::TEST })?;
    }
    Ok(Finding::of(&status))
}

/// Fences the Primary of epoch `victim`. If its key is gone, nothing can abort its queued writes, and the cloud has to fence it.
fn preempt(disk: &mut impl Target, epoch: i64, victim: Option<i64>) -> Result<Finding, Error> {
    let (key, status) = (Key::of_epoch(epoch), disk.read()?);
    let Some(victim) = victim.map(Key::of_epoch).filter(|victim| status.holder == Some(*victim)) else {
        return Ok(Finding::of(&status));
    };
    disk.send(Command::Register { key })?;
    disk.send(Command::PreemptAndAbort { key, victim })?;
    read_back(disk, key, Finding::Preempted)
}

/// Clears a reservation of `epoch` or an earlier one. It registers the holder's own key for that, so that whoever preempts
/// the holder meanwhile takes this node's right to clear away too.
fn release(disk: &mut impl Target, epoch: i64) -> Result<Finding, Error> {
    let status = disk.read()?;
    let Some(key) = status.holder.filter(|key| may_take(*key, epoch)) else { return Ok(Finding::of(&status)) };
    disk.send(Command::Register { key })?;
    if disk.read()?.holder == Some(key) {
        disk.send(Command::Clear { key })?;
    }
    Ok(Finding::of(&disk.read()?))
}
