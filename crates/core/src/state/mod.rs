//! What a controller remembers about one key beyond Kubernetes. All of it can be lost without harm.

mod cloud_read;
mod operations;
mod rewordings;
mod sent_events;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeSet,
    fmt::Debug,
    sync::Arc,
    time::{Duration, Instant},
};

use diskmoor_types::{NodeName, Uid, VmId};
use jiff::Timestamp;

use self::{cloud_read::CloudRead, operations::Operations, rewordings::Rewordings, sent_events::SentEvents};
use crate::{
    backoff,
    objects::Kind,
    ops::{
        AttachmentResult, CallId, CloudObservation, CsiCall, DiskResult, OpState, Operation, PowerReading,
        SnapshotAction, SnapshotResult,
    },
    plan::{Change, Plan, Request, Write},
    view::{
        CachedObjects, DiskView, FreshRead, Key, NodeView, Pending, ProvisioningView, Round, SnapshotContentView,
        UnresolvedView, View,
    },
};

pub use self::sent_events::EVENT_REMINDER;

/// The most rounds in one reconcile. That is far more than any change needs, so a reconcile that reaches it is fighting
/// another writer, and backs off.
pub const MAX_ROUNDS: usize = 40;
/// The longest wait after reconciles in which a call to the API server failed.
const LONGEST_RETRY: Duration = Duration::from_secs(30);

/// The memory of one key. It has no clock and does no I/O: inputs and the time go in, and views and plans come out.
///
/// A reconcile drives it in rounds:
///
/// 1. [`view`](Self::view) joins the cached objects with this memory, for the planner.
/// 2. [`admit`](Self::admit) takes out of the plan what is already running or has just been done.
/// 3. The caller carries the rest out, and reports each result with [`handle`](Self::handle).
/// 4. [`end_round`](Self::end_round) says whether another round is needed.
///
/// After the last round, [`end_reconcile`](Self::end_reconcile) says when the next reconcile is due. Cloud work reports with
/// `handle` too, at any time.
#[derive(Clone, Debug, Default)]
pub struct KeyState {
    operations: Operations,
    cloud_read: CloudRead,
    suspected_drift: BTreeSet<NodeName>,
    csi_calls: Vec<Arc<CsiCall>>,
    power: PowerRead,
    sent_events: SentEvents,
    rewordings: Rewordings,
    /// How many reconciles in a row have had a call to the API server fail.
    failures: u32,
    /// The reconcile that is running. It is boxed, since most keys have none.
    reconcile: Option<Box<Reconcile>>,
}

/// The last reading of a VM's power state, which is made in a task of its own.
#[derive(Clone, Debug, Default)]
struct PowerRead {
    result: Option<PowerReading>,
    running: bool,
}

/// What lasts for one reconcile.
#[derive(Clone, Debug, Default)]
struct Reconcile {
    fresh: FreshRead,
    create_refusal: Option<String>,
    /// The objects that could not be written. Each is left alone for the rest of the reconcile, and the others go on.
    failed_writes: BTreeSet<(Kind, String)>,
    /// The suspected drift that the round's view had.
    drift_in_view: BTreeSet<NodeName>,
    /// The round's plan, without its writes and requests.
    plan: Plan,
    /// The round's plan writes to the API server or reads from it.
    uses_api_server: bool,
    awaits_cloud: bool,
}

/// Something that has happened to a key.
#[derive(Clone, Debug)]
pub enum Input {
    /// The attach or detach of the record with this uid has started, for this attempt.
    AttachmentOpStarted(Uid, Timestamp),
    /// The attach or detach of the record with this uid runs, waits, or has ended.
    AttachmentOp(Uid, OpState<AttachmentResult>),
    /// The disk operation of the AzVolume with this uid has started or ended.
    DiskOp(Uid, OpState<DiskResult>),
    SnapshotOpStarted(Uid, SnapshotAction),
    SnapshotOpDone(Uid, Timestamp, SnapshotResult),
    /// A read of the cloud has ended, or with `None` was given up.
    CloudRead(Option<Box<CloudObservation>>),
    PowerRead(Box<PowerReading>),
    ApiRead(Box<FreshRead>),
    WriteFailed {
        kind: Kind,
        name: String,
        /// The API server's words, if it has refused to create the object.
        create_refusal: Option<String>,
    },
    SuspectDrift(NodeName),
    CsiCall(Arc<CsiCall>),
    CsiCallEnded(CallId),
    /// etcd has been restored, so what was learnt about the key's objects may be of objects that have been replaced.
    EtcdRestored,
}

impl Input {
    /// The start of `operation`, whose intent has just been stored in the object with this uid.
    pub fn started(uid: &Uid, operation: &Operation) -> Self {
        match operation {
            Operation::Attachment(op) => Self::AttachmentOpStarted(uid.clone(), op.attempt),
            Operation::Disk(_) => Self::DiskOp(uid.clone(), OpState::Running(None)),
            Operation::Snapshot(op) => Self::SnapshotOpStarted(uid.clone(), op.action.clone()),
        }
    }

    /// The failure of `write`. `refusal` is the API server's message, if it has answered.
    pub fn write_failed(write: &Write, refusal: Option<String>) -> Self {
        let (kind, name) = write.target();
        let create_refusal = refusal.filter(|_| matches!(write.change, Change::Create(_)));
        let create_refusal = create_refusal.map(|cause| {
            format!("The controller cannot create an object that it needs: {cause}. Remove that obstacle.")
        });
        Self::WriteFailed { kind, name: name.into(), create_refusal }
    }
}

/// How a reconcile has ended.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ReconcileEnd {
    /// A call to the API server has failed.
    pub failed: bool,
    /// The last plan waits for the cloud, so it has not yet come to whatever failed in an earlier reconcile.
    pub awaits_cloud: bool,
    pub requeue_at: Option<Timestamp>,
}

impl ReconcileEnd {
    pub const FAILED: Self = Self { failed: true, awaits_cloud: false, requeue_at: None };
}

/// The Nodes that a disk's view needs beside those that its objects name.
#[derive(Clone, Copy, Debug)]
pub struct MoreNodes<'a> {
    pub names: &'a BTreeSet<NodeName>,
    /// The VMs that the cloud showed to hold the disk.
    pub vms: &'a [VmId],
}

impl KeyState {
    /// Takes in one input, and says whether it was news.
    pub fn handle(&mut self, input: Input, now: Instant) -> bool {
        match input {
            Input::AttachmentOpStarted(uid, attempt) => {
                self.operations.note_attempt(uid.clone(), attempt);
                return self.handle(Input::AttachmentOp(uid, OpState::Running(None)), now);
            }
            Input::AttachmentOp(uid, state) => {
                if !self.operations.set_attachment_op(uid, state) {
                    return false;
                }
                self.cloud_read.outdate();
            }
            Input::DiskOp(uid, state) => self.operations.set_disk_op(uid, state),
            Input::SnapshotOpStarted(uid, action) => self.operations.begin_snapshot_call(uid, action),
            Input::SnapshotOpDone(uid, at, result) => self.operations.end_snapshot_call(&uid, at, result),
            Input::CloudRead(observation) => self.cloud_read.end(observation.map(|it| *it), now),
            Input::PowerRead(reading) => self.power = PowerRead { result: Some(*reading), running: false },
            Input::ApiRead(fresh) => self.reconcile.get_or_insert_default().fresh = *fresh,
            Input::WriteFailed { kind, name, create_refusal } => {
                let reconcile = self.reconcile.get_or_insert_default();
                reconcile.failed_writes.insert((kind, name));
                reconcile.create_refusal = create_refusal.or(reconcile.create_refusal.take());
            }
            Input::SuspectDrift(node) => {
                if self.suspected_drift.insert(node) {
                    self.cloud_read.outdate();
                }
            }
            Input::CsiCall(call) => self.csi_calls.push(call),
            Input::CsiCallEnded(id) => self.csi_calls.retain(|call| call.id != id),
            Input::EtcdRestored => {
                self.operations.forget_ended();
                self.cloud_read.outdate();
                self.sent_events = SentEvents::default();
                (self.power.result, self.failures) = (None, 0);
            }
        }
        true
    }

    /// The view for the next round. `cached` gives the key's objects. A fresh read serves this one view.
    pub fn view(
        &mut self,
        cached: impl FnOnce(MoreNodes<'_>) -> CachedObjects,
        handing_back: bool,
        now: Instant,
    ) -> View {
        let observation = self.cloud_read.take_for_view(now);
        let disk = observation.as_ref().and_then(CloudObservation::found_disk);
        let cached =
            cached(MoreNodes { names: &self.suspected_drift, vms: disk.map_or(&[], |disk| &disk.attached_to) });
        self.operations.forget_stored(&cached);

        let reconcile = self.reconcile.get_or_insert_default();
        reconcile.drift_in_view.clone_from(&self.suspected_drift);
        let (fresh, create_refusal) = (std::mem::take(&mut reconcile.fresh), reconcile.create_refusal.clone());
        let round = Round { fresh, create_refusal, handing_back };
        let Operations { attachment_ops, disk_ops, snapshot_calls, .. } = self.operations.clone();
        match cached {
            CachedObjects::Disk(objects) => {
                let pending = Pending {
                    attachment_ops,
                    disk_ops,
                    snapshot_calls,
                    observation,
                    suspected_drift: self.suspected_drift.clone(),
                    csi_calls: self.csi_calls.clone(),
                };
                View::Disk(DiskView { objects: *objects, pending, round }.into())
            }
            CachedObjects::Provisioning(objects) => {
                View::Provisioning(ProvisioningView { objects: *objects, disk_ops, round }.into())
            }
            CachedObjects::Node(objects) => {
                View::Node(NodeView { objects: *objects, power: self.power.result.clone(), round }.into())
            }
            CachedObjects::SnapshotContent(snapshots) => {
                View::SnapshotContent(SnapshotContentView { snapshots, snapshot_calls, round }.into())
            }
            CachedObjects::DataSource(source) => View::DataSource(source),
            CachedObjects::Unresolved(objects) => {
                View::Unresolved(UnresolvedView { objects: *objects, snapshot_calls, round }.into())
            }
        }
    }

    /// The part of `plan` to carry out now. It leaves out the writes that have failed in this reconcile or only reword a
    /// condition too often, the reads that are running, and the events that have been published lately.
    pub fn admit(&mut self, view: &View, mut plan: Plan, now: Instant) -> Plan {
        let mut reconcile = self.reconcile.take().unwrap_or_default();
        let has_failed =
            |write: &Write| reconcile.failed_writes.iter().any(|(kind, name)| write.target() == (*kind, name));
        plan.writes.retain(|write| !has_failed(write) && self.rewordings.admit(view, write, now));
        reconcile.uses_api_server = !plan.writes.is_empty() || plan.api_read().is_some();
        reconcile.awaits_cloud = plan.cloud_read().is_some();
        plan.requests = plan.requests.into_iter().filter_map(|request| self.admit_request(request)).collect();

        let due = self.sent_events.admit(&plan.events, now);
        let events = std::mem::replace(&mut plan.events, due);
        reconcile.plan =
            Plan { events, still_suspect: plan.still_suspect.clone(), requeue_at: plan.requeue_at, ..Plan::default() };
        self.reconcile = Some(reconcile);
        plan
    }

    /// A read that is running is not started again, since its end brings another reconcile.
    fn admit_request(&mut self, request: Request) -> Option<Request> {
        let running = match &request {
            Request::ReadCloud(query) if self.cloud_read.is_less_urgent_than(query.priority) => {
                return Some(Request::CancelCloudRead);
            }
            Request::ReadCloud(query) => !self.cloud_read.begin(query.priority),
            Request::ReadPower(_) | Request::PowerOff(_) => std::mem::replace(&mut self.power.running, true),
            Request::Reply(id, reply) => {
                self.csi_calls.retain(|call| call.id != *id || !reply.is_final());
                false
            }
            Request::CancelCloudRead
            | Request::CancelDiskOp
            | Request::StepDown
            | Request::Evict(_)
            | Request::ReadApi(_) => false,
        };
        (!running).then_some(request)
    }

    /// Gives the reconcile's end if the round's plan had nothing left to do, and `None` if another round is needed.
    pub fn end_round(&mut self) -> Option<ReconcileEnd> {
        let reconcile = self.reconcile.get_or_insert_default();
        if reconcile.uses_api_server {
            return None;
        }
        let (failed, awaits_cloud) = (!reconcile.failed_writes.is_empty(), reconcile.awaits_cloud);
        // A plan with nothing left to ask or do has resolved the suspicions that its view had, unless it says otherwise.
        let is_resolved =
            |node: &NodeName| reconcile.drift_in_view.contains(node) && !reconcile.plan.still_suspect.contains(node);
        if !failed && !awaits_cloud && self.suspected_drift.extract_if(.., is_resolved).count() > 0 {
            return None;
        }
        self.sent_events.keep_only(&reconcile.plan.events);
        Some(ReconcileEnd { failed, awaits_cloud, requeue_at: reconcile.plan.requeue_at })
    }

    /// Gives the time until the key's next reconcile is due, if one is. `time` is the time of day at `now`.
    pub fn end_reconcile(&mut self, key: &Key, end: ReconcileEnd, now: Instant, time: Timestamp) -> Option<Duration> {
        self.reconcile = None;
        self.cloud_read.end_reconcile();
        if end.failed {
            self.failures = self.failures.saturating_add(1);
        } else if !end.awaits_cloud {
            self.failures = 0;
        }
        let retry = end.failed.then(|| backoff::after_failures(self.failures, LONGEST_RETRY, &key.to_string()));
        let asked = end.requeue_at.map(|due| time.duration_until(due).try_into().unwrap_or_default());
        [retry, asked, self.sent_events.next_reminder(now), self.rewordings.expire(now)].into_iter().flatten().min()
    }

    /// Ends the backoff after failed reconciles, and says whether there was one.
    pub fn reset_backoff(&mut self) -> bool {
        std::mem::take(&mut self.failures) > 0
    }

    /// The CSI calls whose callers are waiting.
    pub fn csi_calls(&self) -> &[Arc<CsiCall>] {
        &self.csi_calls
    }

    /// Whether there is nothing to remember, so that the state can be dropped.
    pub fn is_idle(&self) -> bool {
        self.operations.is_empty()
            && self.cloud_read.is_idle()
            && self.suspected_drift.is_empty()
            && self.csi_calls.is_empty()
            && self.sent_events.is_empty()
            && !self.power.running
    }
}
