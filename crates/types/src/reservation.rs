//! Persistent reservations, as SCSI and NVMe disks both have them. diskmoor uses only the type Write Exclusive.

mod replay;
mod table;

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

pub use self::{
    replay::{Replay, Reply},
    table::Table,
};

/// The ASCII of `dmr`, with which each key of an epoch begins.
const EPOCH_PREFIX: u64 = 0x64_6d72;
const EPOCH_BITS: u32 = 40;

/// A reservation key.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Key(pub u64);

impl Key {
    /// The key that a replica registers so that the Primary can try preempt-and-abort on it. It never holds a reservation.
    pub const TEST: Self = Self(u64::from_be_bytes(*b"dmt\0\0\0\0\0"));

    pub fn of_epoch(epoch: i64) -> Self {
        Self(EPOCH_PREFIX << EPOCH_BITS | epoch.clamp(0, (1 << EPOCH_BITS) - 1).cast_unsigned())
    }

    /// The epoch that the key stands for, or `None` for a key that is not diskmoor's.
    pub fn epoch(self) -> Option<i64> {
        (self.0 >> EPOCH_BITS == EPOCH_PREFIX).then_some((self.0 & ((1 << EPOCH_BITS) - 1)).cast_signed())
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#018x}", self.0)
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Key {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        u64::from_str_radix(text.trim_start_matches("0x"), 16).map(Self)
    }
}

/// A disk's reservation and its registrations.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Status {
    /// The key that holds the reservation, if there is one.
    pub holder: Option<Key>,
    /// Every registered key.
    pub keys: Vec<Key>,
}

/// A change to a disk's reservation. Each but the first needs `key` to be this node's registered key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Command {
    /// Registers the key, in place of any that this node has. A reservation that this node holds goes on under the new key.
    Register { key: Key },
    /// Takes the reservation. It succeeds if the disk has none, or if this node holds it already.
    Reserve { key: Key },
    /// Removes the registrations with the key `victim`, and aborts their queued commands. If that key holds the
    /// reservation, this node takes it.
    PreemptAndAbort { key: Key, victim: Key },
    /// Removes the reservation and every registration.
    Clear { key: Key },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, thiserror::Error, Serialize, Deserialize)]
pub enum Error {
    #[error("the disk answers with a reservation conflict")]
    Conflict,
    /// The disk, its bus or the kernel does not have the command.
    #[error("{0}")]
    Unsupported(String),
    /// The command may or may not have had its effect.
    #[error("{0}")]
    Failed(String),
}

/// One node's path to one disk. The calls block, and can hang.
pub trait Target {
    fn read(&mut self) -> Result<Status, Error>;

    fn send(&mut self, command: Command) -> Result<(), Error>;
}

impl<T: Target + ?Sized> Target for Box<T> {
    fn read(&mut self) -> Result<Status, Error> {
        (**self).read()
    }

    fn send(&mut self, command: Command) -> Result<(), Error> {
        (**self).send(command)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_gives_back_its_epoch_and_other_keys_have_none() {
        assert_eq!(Key::of_epoch(7).to_string(), "0x646d720000000007");
        assert_eq!("0x646d720000000007".parse::<Key>().unwrap().epoch(), Some(7));
        assert_eq!([Key::TEST, Key(0), Key(7), Key(u64::MAX)].map(Key::epoch), [None; 4]);
    }
}
