//! Whether the cloud can be used. The calls that are made anyway tell; a probe is sent only where they do not.

use std::{collections::BTreeMap, time::Duration};

use diskmoor_cloud::Cloud;
use diskmoor_core::objects::AccessState;
use diskmoor_types::{CloudError, Code, ErrorKind};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use super::cloud::CloudCall;
use crate::leadership::Leadership;

const TICK: Duration = Duration::from_millis(500);
/// A cloud that nothing has been asked of for this long is probed: a credential can expire meanwhile.
const LONGEST_SILENCE: Duration = Duration::from_secs(300);
const RETRY: Duration = Duration::from_secs(10);
const PROBE_TIMEOUT: Duration = Duration::from_secs(60);
/// Work that was denied and is still wanted is tried again sooner than this.
const DENIAL_STANDS: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(crate) struct CloudAccess(Mutex<Evidence>);

#[derive(Default)]
struct Evidence {
    last_success: Option<Instant>,
    last_probe: Option<Instant>,
    /// A call has failed since the last success, in a way that may or may not be that call's own.
    uncertain: bool,
    /// Why the last probe failed, unless something has succeeded since.
    outage: Option<String>,
    /// The last denial of each kind of call. Reads that work say nothing about a permission to write, so each kind has
    /// to clear its own.
    denials: BTreeMap<CloudCall, (Instant, String)>,
}

impl CloudAccess {
    pub(super) fn note(&self, operation: CloudCall, error: Option<&CloudError>) {
        let mut known = self.0.lock();
        match error.map(|error| (error.code, &error.message)) {
            None => {
                known.succeed();
                known.denials.remove(&operation);
            }
            Some((Code::PermissionDenied, cause)) => {
                known.denials.insert(operation, (Instant::now(), cause.clone()));
            }
            Some((Code::Unauthenticated | Code::Unavailable | Code::DeadlineExceeded | Code::Internal, _)) => {
                known.uncertain = true;
            }
            Some(_) => {}
        }
    }

    pub(super) fn note_abandoned(&self) {
        self.0.lock().uncertain = true;
    }

    /// Whether the cloud can be used, with the cause while it cannot.
    pub(crate) fn verdict(&self) -> (AccessState, Option<String>) {
        let known = self.0.lock();
        let denial = known.denials.values().filter(|(at, _)| at.elapsed() < DENIAL_STANDS).max();
        match known.outage.as_ref().or(denial.map(|(_, cause)| cause)) {
            Some(cause) => (AccessState::Failing, Some(cause.clone())),
            None if known.last_success.is_some() => (AccessState::Working, None),
            None => (AccessState::NotTried, None),
        }
    }

    fn wants_probe(&self) -> bool {
        let known = self.0.lock();
        let older = |moment: Option<Instant>, age| moment.is_none_or(|moment| moment.elapsed() >= age);
        let unsure = known.uncertain || known.outage.is_some() || older(known.last_success, LONGEST_SILENCE);
        unsure && older(known.last_probe, RETRY)
    }

    fn note_probe(&self, result: Result<(), CloudError>) {
        let mut known = self.0.lock();
        known.last_probe = Some(Instant::now());
        match result {
            Err(error) if !matches!(error.kind, ErrorKind::Throttled { .. }) => {
                if known.outage.as_ref() != Some(&error.message) {
                    warn!(%error, "the cloud cannot be used");
                }
                known.outage = Some(error.message);
            }
            _ => known.succeed(),
        }
    }
}

impl Evidence {
    fn succeed(&mut self) {
        (self.last_success, self.uncertain) = (Some(Instant::now()), false);
        if self.outage.take().is_some() {
            info!("the cloud can be used again");
        }
    }
}

/// Probes the cloud whenever the calls that are made anyway do not tell. Only the leader may call it.
pub(crate) async fn keep_probing(access: &CloudAccess, cloud: &dyn Cloud, leadership: &Leadership) {
    let late = |_| {
        let message = "the cloud did not answer in time; check the network and the cloud's status";
        Err(CloudError::new(ErrorKind::Retryable, Code::DeadlineExceeded, message))
    };
    loop {
        sleep(TICK).await;
        if leadership.is_leading() && access.wants_probe() {
            let result = timeout(PROBE_TIMEOUT, cloud.probe()).await.unwrap_or_else(late);
            if leadership.is_leading() {
                access.note_probe(result);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::{AccessState::*, *};

    fn error(code: Code) -> CloudError {
        CloudError::new(ErrorKind::Final, code, code.name())
    }

    #[tokio::test(start_paused = true)]
    async fn one_failed_call_is_no_outage_until_a_probe_fails_too() {
        let access = CloudAccess::default();
        assert!(access.verdict().0 == NotTried && access.wants_probe());
        access.note(CloudCall::Read, None);
        assert!(!access.wants_probe());
        access.note(CloudCall::UpdateVm, Some(&error(Code::Unavailable)));
        assert!(access.verdict().0 == Working && access.wants_probe());
        access.note_probe(Err(error(Code::Unauthenticated)));
        assert_eq!((access.verdict(), access.wants_probe()), ((Failing, Some("UNAUTHENTICATED".into())), false));
        advance(RETRY).await;
        assert!(access.wants_probe());
        access.note(CloudCall::Read, None);
        assert!(access.verdict().0 == Working && !access.wants_probe());
        advance(LONGEST_SILENCE).await;
        assert!(access.wants_probe());
    }

    #[tokio::test(start_paused = true)]
    async fn a_denied_write_stands_through_good_reads_until_it_works_or_is_given_up() {
        let access = CloudAccess::default();
        let deny = || access.note(CloudCall::UpdateVm, Some(&error(Code::PermissionDenied)));
        deny();
        access.note(CloudCall::Read, None);
        access.note_probe(Ok(()));
        assert_eq!(access.verdict().0, Failing);
        access.note(CloudCall::UpdateVm, None);
        assert_eq!(access.verdict().0, Working);
        deny();
        advance(DENIAL_STANDS).await;
        assert_eq!(access.verdict().0, Working);
    }
}
