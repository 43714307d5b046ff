//! Does what this node's records ask about their disks' persistent reservations, and reports what it finds.
//!
//! The commands and their order are in [`diskmoor_core::reservation`]. A command can hang, so each disk has a task of its
//! own, and its commands run on a thread that keeps that disk's lock until they return.

mod disk_task;
mod probes;
mod watch;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use diskmoor_api::{AzVolumeAttachment, ReservationAction, ReservationReport, ReservationRequest};
use diskmoor_core::reservation::{self, Finding, Verdict};
use diskmoor_types::{
    DiskId,
    reservation::{Error, Target},
};
use kube::Api;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, OwnedMutexGuard},
    time::timeout,
};

use self::probes::Probes;
use crate::tool::blocking;

/// How long a caller waits for a disk's commands. They go on after that, and no others are sent until they have ended.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(20);

pub type BoxedTarget = Box<dyn Target + Send>;
pub type OpenTarget = Arc<dyn Fn(&DiskId) -> BoxedTarget + Send + Sync>;

/// One attachment of a disk to this node.
#[derive(Clone, Debug, PartialEq)]
pub struct Attachment {
    pub disk: DiskId,
    /// The uid of the record.
    pub uid: String,
    pub publish_context: BTreeMap<String, String>,
}

/// What [`Reservations`] needs of the node. The sandbox's nodes have one too.
#[async_trait::async_trait]
pub trait Host: Send + Sync {
    fn disk_id(&self, handle: &str) -> DiskId;

    /// Opens the attachment's device, on evidence that it is this disk.
    async fn target(&self, attachment: &Attachment) -> Result<BoxedTarget, Error>;

    /// The epoch in which the attachment is staged, unless that has been released. A mount that was made without an epoch
    /// counts as of the `requested` one.
    fn staged_epoch(&self, attachment: &Attachment, requested: i64) -> Option<i64>;

    /// Whether a record may get a request although the node has no Replica.
    fn is_protected(&self) -> bool;

    fn report(&self, disk: &DiskId, report: Option<ReservationReport>);

    /// Ends the use of a staged disk whose reservation a later epoch has taken.
    async fn clean_up(&self, attachment: &Attachment);
}

/// The last finding for a disk, with the uid of the record that it was made under.
type LastFinding = Option<(String, Finding)>;

/// While this lives, no command is sent to the disk.
pub struct Idle(#[expect(dead_code, reason = "it is held for its lock")] OwnedMutexGuard<LastFinding>);

pub struct Reservations {
    api: Api<AzVolumeAttachment>,
    node: String,
    driver: String,
    findings: Mutex<HashMap<DiskId, Arc<tokio::sync::Mutex<LastFinding>>>>,
    probes: Probes,
    /// Notified when a record may have a request, or may soon get one.
    wanted: Notify,
    /// Notified when a disk has been staged.
    staged: tokio::sync::watch::Sender<()>,
}

impl Reservations {
    pub fn new(api: Api<AzVolumeAttachment>, node: &str, driver: &str) -> Self {
        Self {
            api,
            node: node.into(),
            driver: driver.into(),
            findings: Mutex::default(),
            probes: Probes::default(),
            wanted: Notify::new(),
            staged: Default::default(),
        }
    }

    /// Has [`Self::follow`] watch the records, if it does not already.
    pub fn wake(&self) {
        self.wanted.notify_one();
    }

    /// Deals with the disk's reservation before a mount in `epoch`. The disk has to be listed as staged already.
    pub async fn before_mount(
        &self,
        host: &dyn Host,
        attachment: &Attachment,
        epoch: i64,
        request: Option<&ReservationRequest>,
    ) -> (Finding, Verdict) {
        let action = request.map(|request| request.action);
        let work =
            move |mut target: BoxedTarget, _: Option<&Finding>| reservation::before_mount(&mut target, epoch, action);
        let (finding, verdict) = self.run(host, attachment, work).await.unwrap_or_else(|error| {
            let verdict = if action == Some(ReservationAction::Require) { Verdict::Refuse } else { Verdict::Mount };
            (Finding::Error(error), verdict)
        });
        if verdict == Verdict::NeedsEpoch {
            // The controller has to know the key, to grant an epoch above it.
            let unasked = ReservationRequest::new(ReservationAction::Observe, epoch);
            host.report(&attachment.disk, Some(finding.report(&unasked)));
        }
        if request.is_some() || verdict == Verdict::NeedsEpoch {
            self.wake();
            self.staged.send_replace(());
        }
        (finding, verdict)
    }

    /// Waits until no command to the disk is under way. `None` if one still is after `wait`.
    pub async fn idle(&self, disk: &DiskId, wait: Duration) -> Option<Idle> {
        timeout(wait, self.lock_of(disk).lock_owned()).await.ok().map(Idle)
    }

    /// Forgets a disk that has no record here any more.
    fn forget(&self, host: &dyn Host, disk: &DiskId) {
        self.findings.lock().retain(|other, lock| other != disk || Arc::strong_count(lock) > 1);
        host.report(disk, None);
    }

    fn lock_of(&self, disk: &DiskId) -> Arc<tokio::sync::Mutex<LastFinding>> {
        let mut findings = self.findings.lock();
        // Only a disk that this node may hold is worth remembering while nothing works on it.
        findings.retain(|_, lock| {
            let may_hold = |last: &LastFinding| matches!(last, Some((_, Finding::Held(_) | Finding::Preempted(_))));
            Arc::strong_count(lock) > 1 || lock.try_lock().is_ok_and(|last| may_hold(&last))
        });
        findings.entry(disk.clone()).or_default().clone()
    }

    /// Runs `work` on the disk, with the last finding for this attachment, and remembers the finding that it gives.
    async fn run<T: Send + 'static>(
        &self,
        host: &dyn Host,
        attachment: &Attachment,
        work: impl FnOnce(BoxedTarget, Option<&Finding>) -> (Finding, T) + Send + 'static,
    ) -> Result<(Finding, T), Error> {
        self.run_if(host, attachment, || true, work).await?.ok_or_else(hung)
    }

    /// As [`Self::run`], if `is_allowed` holds once the disk's lock has been taken.
    async fn run_if<T: Send + 'static>(
        &self,
        host: &dyn Host,
        attachment: &Attachment,
        is_allowed: impl FnOnce() -> bool,
        work: impl FnOnce(BoxedTarget, Option<&Finding>) -> (Finding, T) + Send + 'static,
    ) -> Result<Option<(Finding, T)>, Error> {
        let (target, uid) = (host.target(attachment).await?, attachment.uid.clone());
        let commands = async {
            let mut last = self.lock_of(&attachment.disk).lock_owned().await;
            if !is_allowed() {
                return None;
            }
            let work = move || {
                let known = last.as_ref().filter(|(under, _)| *under == uid).map(|(_, finding)| finding);
                let (finding, value) = work(target, known);
                *last = Some((uid, finding.clone()));
                (finding, value)
            };
            Some(blocking(work).await)
        };
        timeout(COMMAND_TIMEOUT, commands).await.map_err(|_| hung())
    }
}

fn hung() -> Error {
    Error::Failed(format!("a reservation command has had no answer for {COMMAND_TIMEOUT:?}"))
}
