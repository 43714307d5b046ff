//! What a back end has sent, and how much more the cloud's limits allow.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

/// How a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Ok,
    Throttled,
    /// The caller's identity was not accepted, or lacks the right.
    Denied,
    /// The request had any other fault. "Not found" is one, and is often the answer that was hoped for.
    Refused,
    /// A fault of the server.
    Failed,
    Unanswered,
}

impl Ending {
    pub const ALL: [Self; 6] = [Self::Ok, Self::Throttled, Self::Denied, Self::Refused, Self::Failed, Self::Unanswered];

    pub fn of_status(status: u16) -> Self {
        match status {
            200..300 => Self::Ok,
            429 => Self::Throttled,
            401 | 403 => Self::Denied,
            500.. => Self::Failed,
            _ => Self::Refused,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Throttled => "throttled",
            Self::Denied => "denied",
            Self::Refused => "refused",
            Self::Failed => "failed",
            Self::Unanswered => "unanswered",
        }
    }
}

/// Counts requests, polls and logins included. Its clones count together.
#[derive(Clone, Debug, Default)]
pub struct Requests(Arc<[AtomicU64; Ending::ALL.len()]>);

impl Requests {
    pub fn note(&self, ending: Ending) {
        self.0[ending as usize].fetch_add(1, Ordering::Relaxed);
    }

    pub fn count(&self, ending: Ending) -> u64 {
        self.0[ending as usize].load(Ordering::Relaxed)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Traffic {
    pub requests: Requests,
    /// The budget by kind of bucket, of which there are always the same few: the share that is left of the emptiest,
    /// from 0 to 1.
    pub budgets: Vec<(&'static str, f64)>,
    /// What remains of the longest pause that the cloud has asked for.
    pub pause: Duration,
    /// How many calls are waiting for the budget.
    pub waiting: usize,
}
