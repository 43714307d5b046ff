//! The leader's right to act, which runs out by itself.

use std::sync::Arc;

use diskmoor_types::{CloudError, Code, ErrorKind};
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

/// Checked just before each request leaves. It is a deadline rather than a flag, so that a process which was
/// frozen past its Lease sends nothing when it wakes, even before its election loop has run.
#[derive(Clone, Debug, Default)]
pub struct Authority(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    term: Mutex<Term>,
    /// Notified when the term is resumed or revoked.
    decided: Notify,
}

#[derive(Clone, Copy, Debug, Default)]
enum Term {
    #[default]
    NotBegun,
    Until(Instant),
    Unlimited,
    Ended,
}

impl Authority {
    /// The authority of a process that runs without leader election.
    pub fn unlimited() -> Self {
        Self(Arc::new(Shared { term: Mutex::new(Term::Unlimited), decided: Notify::new() }))
    }

    /// Begins or prolongs the term. One that has run out or been revoked stays so.
    pub fn extend(&self, until: Instant) {
        let mut term = self.0.term.lock();
        *term = match *term {
            Term::NotBegun => Term::Until(until),
            Term::Until(end) if Instant::now() < end => Term::Until(until),
            unchanged => unchanged,
        };
    }

    /// Begins a term that has run out again, for a caller who knows that nobody else has led since.
    pub fn resume(&self, until: Instant) {
        if let Term::Until(end) = &mut *self.0.term.lock() {
            *end = until;
        }
        self.0.decided.notify_waiters();
    }

    pub fn revoke(&self) {
        *self.0.term.lock() = Term::Ended;
        self.0.decided.notify_waiters();
    }

    /// Waits while the term has run out and may yet be resumed. A read that waits here does not fail its operation for an
    /// outage of the API server. A write must not wait: what it was decided on would be old by then.
    pub async fn wait_out_lapse(&self) {
        loop {
            let decided = self.0.decided.notified();
            if !matches!(*self.0.term.lock(), Term::Until(end) if end <= Instant::now()) {
                return;
            }
            decided.await;
        }
    }

    pub fn is_held(&self) -> bool {
        match *self.0.term.lock() {
            Term::Until(end) => Instant::now() < end,
            Term::Unlimited => true,
            Term::NotBegun | Term::Ended => false,
        }
    }

    pub fn check(&self) -> Result<(), CloudError> {
        if self.is_held() {
            return Ok(());
        }
        let message = "this controller is not the leader; the leader will carry on";
        Err(CloudError::new(ErrorKind::Retryable, Code::Aborted, message))
    }
}

#[cfg(test)]
mod tests {
    use std::{
        pin::pin,
        task::{Context, Waker},
        time::Duration,
    };

    use super::*;

    #[test]
    fn a_term_that_ran_out_cannot_be_extended() {
        let later = Instant::now() + Duration::from_secs(3600);
        let authority = Authority::default();
        assert!(authority.check().is_err());
        authority.extend(later);
        assert!(authority.check().is_ok());
        authority.extend(Instant::now());
        authority.extend(later);
        assert!(authority.check().is_err());
    }

    #[test]
    fn a_term_that_ran_out_can_be_resumed_and_a_revoked_one_cannot() {
        let (authority, later) = (Authority::default(), Instant::now() + Duration::from_secs(3600));
        authority.extend(Instant::now());
        authority.resume(later);
        assert!(authority.is_held());
        authority.revoke();
        authority.resume(later);
        assert!(!authority.is_held());
    }

    #[tokio::test]
    async fn a_lapse_is_waited_out_until_the_term_is_resumed_or_revoked() {
        let resume = |authority: &Authority| authority.resume(Instant::now() + Duration::from_secs(3600));
        for decide in [resume, Authority::revoke] {
            let authority = Authority::default();
            authority.extend(Instant::now());
            let mut waiting = pin!(authority.wait_out_lapse());
            let mut is_over = || waiting.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready();
            assert!(!is_over());
            decide(&authority);
            assert!(is_over());
        }
    }
}
