//! What the command asks of the agent on a node, and what the agent answers.
//!
//! The two talk through one ConfigMap, which has a key for each node's latest request and one for its latest reply. No
//! verdict compares the clocks of two machines: the order of the requests is all that counts.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// How many writes the writer keeps in flight. Each has a block of its own.
pub const QUEUE_DEPTH: usize = 64;
/// The ConfigMap's key in which the command shows that it still runs.
pub const RENEWED_KEY: &str = "renewed";
/// A command that has not renewed its ConfigMap for this long counts as killed.
pub const ABANDONED_AFTER: Duration = Duration::from_secs(60);

/// One of a run's two nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Side {
    /// The node that writes, and is fenced.
    Writer,
    /// The node that takes the disk over.
    Successor,
}

impl Side {
    pub const BOTH: [Self; 2] = [Self::Writer, Self::Successor];

    pub fn name(self) -> &'static str {
        match self {
            Self::Writer => "writer",
            Self::Successor => "successor",
        }
    }

    pub(crate) fn request_key(self) -> String {
        format!("{}-request", self.name())
    }

    pub(crate) fn reply_key(self) -> String {
        format!("{}-reply", self.name())
    }
}

/// A request or its reply, which have the same number.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Numbered<T> {
    pub number: u64,
    pub body: T,
}

/// The value that the request names, or why the agent could not carry the request out.
pub(crate) type Reply = Result<Value, String>;

/// What a node needs to find a disk.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Attachment {
    pub handle: String,
    pub publish_context: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Request {
    Hello,
    /// Waits until the instance metadata has the disk if `listed`, or lacks it otherwise. Gives a [`Listing`].
    AwaitListing {
        attachment: Attachment,
        listed: bool,
        limit: Duration,
    },
    /// Opens the device exclusively. The first node marks it as this run's, and the second has to read that mark.
    Open {
        attachment: Attachment,
        first: bool,
    },
    /// Registers the key, and reserves the disk. Gives a [`ReservationResult`].
    Reserve {
        key: u64,
    },
    /// Registers the key, and preempts and aborts the victim. Gives a [`Takeover`].
    Preempt {
        key: u64,
        victim: u64,
    },
    /// Registers the key, and clears the disk. Gives a [`ReservationResult`].
    Clear {
        key: u64,
    },
    /// Gives a [`ReservationResult`].
    ReadReservation,
    /// Answers once each of the writer's blocks has been written.
    StartWriter {
        limit: Duration,
    },
    /// Has the writer try a few more writes to each block, and end. Gives a [`WriterReport`].
    StopWriter {
        limit: Duration,
    },
    /// Gives the [`Stamps`] that the disk has.
    ReadStamps,
    /// Writes one block. Gives the error's message, if there is one.
    WriteOnce,
    Close,
}

/// For each of the writer's blocks, the number of a write. Each write has a higher one than all before it.
pub(crate) type Stamps = Vec<u64>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Listing {
    pub waited: Duration,
    /// What the metadata showed instead, if it had not followed by the limit.
    pub obstacle: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Reservation {
    pub holder: Option<u64>,
    pub keys: Vec<u64>,
}

/// The reservation as read back after the commands, or which command failed and why.
pub(crate) type ReservationResult = Result<Reservation, String>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Takeover {
    pub reservation: ReservationResult,
    /// Read as soon as the preempt had returned.
    pub stamps: Stamps,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct WriterReport {
    /// The last write to each block that the disk acknowledged.
    pub acknowledged: Stamps,
    /// How many writes began after the request to stop, and were acknowledged.
    pub late_writes: usize,
    /// How many writes have had no answer.
    pub hung: usize,
}
