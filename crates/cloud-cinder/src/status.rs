//! What the status of a volume or a snapshot means, and what to do about one that lasts.

use std::fmt;

use serde::Deserialize;

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub(crate) struct Status(String);

impl Status {
    pub(crate) fn is(&self, name: &str) -> bool {
        self.0 == name
    }

    pub(crate) fn is_settled(&self) -> bool {
        self.is("available") || self.is("in-use")
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.0.starts_with("error")
    }

    /// Whether Cinder is working on the volume. A status that we do not know counts as busy.
    pub(crate) fn is_busy(&self) -> bool {
        !self.is_settled() && !self.has_failed()
    }

    /// Between two sets of holders.
    pub(crate) fn is_changing_hands(&self) -> bool {
        self.is("reserved") || self.is("attaching") || self.is("detaching")
    }

    /// Whether the volume is not yet made, or soon gone.
    pub(crate) fn is_coming_or_going(&self) -> bool {
        self.is("creating") || self.is("downloading") || self.is("deleting")
    }

    /// A member of a project cannot reset a status, and diskmoor would not: the reset changes only the database.
    pub(crate) fn remedy(&self) -> &'static str {
        if self.has_failed() {
            "see `openstack volume message list`, and have the cloud's administrator repair it"
        } else {
            "wait for that to end, or have the cloud's administrator reset its state"
        }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{:.40}`", self.0)
    }
}
