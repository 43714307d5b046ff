//! What the probes report.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use tokio::sync::watch;

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Registration {
    #[default]
    Awaited,
    Accepted,
    Refused(String),
}

impl fmt::Display for Registration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Awaited => f.write_str("waiting for the kubelet; if this lasts, check --kubelet-dir"),
            Self::Accepted => f.write_str("registered with the kubelet"),
            Self::Refused(why) => write!(f, "the kubelet refused the plugin: {why}"),
        }
    }
}

#[derive(Clone, Default)]
pub struct Health {
    registration: watch::Sender<Registration>,
    reported: Arc<AtomicBool>,
}

/// Why a liveness or readiness probe fails.
#[derive(Debug, thiserror::Error)]
pub enum ProbeFailure {
    #[error("{0}")]
    Unregistered(Registration),
    #[error("cannot write this node's AzDriverNode yet; see the log")]
    Unreported,
}

impl Health {
    /// Fails once the kubelet has refused the plugin, so that it is restarted and offered again.
    pub fn live(&self) -> Result<(), ProbeFailure> {
        match &*self.registration.borrow() {
            refused @ Registration::Refused(_) => Err(ProbeFailure::Unregistered(refused.clone())),
            _ => Ok(()),
        }
    }

    pub fn ready(&self) -> Result<(), ProbeFailure> {
        match &*self.registration.borrow() {
            Registration::Accepted if self.reported.load(Ordering::Relaxed) => Ok(()),
            Registration::Accepted => Err(ProbeFailure::Unreported),
            other => Err(ProbeFailure::Unregistered(other.clone())),
        }
    }

    pub(crate) fn set_registration(&self, registration: Registration) {
        self.registration.send_replace(registration);
    }

    pub(crate) fn registrations(&self) -> watch::Receiver<Registration> {
        self.registration.subscribe()
    }

    pub(crate) fn set_reported(&self) {
        self.reported.store(true, Ordering::Relaxed);
    }
}
