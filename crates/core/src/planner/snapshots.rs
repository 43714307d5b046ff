//! The external-snapshotter sidecar's contract, for VolumeSnapshotContents.
//!
//! A content is annotated before its snapshot is asked for, and stays so until no request can make one that the
//! status does not show. Until then it is not let go, and a request without an answer is repeated. So none is leaked.

use std::{fmt::Debug, time::Duration};

use diskmoor_types::{CloudError, ErrorKind, SnapshotRequest};
use jiff::Timestamp;
use k8s_openapi::serde_json::json;

use super::{
    builder::{Flow, PlanBuilder, Scope, Stop},
    now::Now,
};
use crate::{
    backoff,
    config::Config,
    names,
    objects::{
        Kind, SnapshotClass, SnapshotContent, SnapshotSource, SnapshotStatus,
        reserved::{self, SecretRefError},
    },
    ops::{Operation, SnapshotAction, SnapshotCall, SnapshotOp, SnapshotResult},
    plan::{Edit, Event, MetadataPatch, Plan, Write},
    reason::{Blocked, Reason},
    safeguard::Safeguard,
    view::{ReadSet, SnapshotCalls, SnapshotContentView, SnapshotView},
};

/// How long an error that may pass is kept out of `status.error`, which backup tools take as final.
const PASSING_ERROR_GRACE: Duration = Duration::from_secs(300);

const CREATION_FAILED: &str = "SnapshotCreationFailed";
const CHECK_FAILED: &str = "SnapshotContentCheckandUpdateFailed";

/// What the rules for one VolumeSnapshotContent read.
struct SnapshotFacts<'a> {
    content: &'a SnapshotContent,
    class: Option<&'a SnapshotClass>,
    in_use: bool,
    last_call: Option<&'a SnapshotCall>,
    config: &'a Config,
    now: Now,
}

/// Why a snapshot's class cannot be used.
#[derive(Clone, Debug, thiserror::Error)]
enum SnapshotClassError {
    #[error("in VolumeSnapshotClass {class}, {cause}")]
    Invalid { class: String, cause: String },
    #[error("VolumeSnapshotClass {0} does not exist or is another driver's; create it")]
    NotFound(String),
    #[error(transparent)]
    Secret(#[from] SecretRefError),
}

/// Plans for the content of a snapshot that was there before, which has no disk of ours.
pub(super) fn plan_existing(view: &SnapshotContentView, config: &Config, now: Now) -> Plan {
    let mut out = PlanBuilder::new(&view.round, now);
    plan_all(&view.snapshots, &view.snapshot_calls, Ok(()), config, now, &mut out);
    out.finish(|_| ReadSet::of_snapshots(&view.snapshots))
}

/// Plans for one disk's snapshots. A new snapshot is cut only if `disk_is_idle` passes.
pub(super) fn plan_all(
    snapshots: &[SnapshotView],
    calls: &SnapshotCalls,
    disk_is_idle: Flow,
    config: &Config,
    now: Now,
    out: &mut PlanBuilder<'_>,
) {
    // A disk has one new snapshot at a time.
    let mut taking = snapshots.iter().any(|it| is_being_taken(&it.content, calls.get(&it.content.meta.uid)));
    for SnapshotView { content, class, in_use } in snapshots.iter().filter(|_| config.sidecars.snapshotter) {
        let last_call = calls.get(&content.meta.uid);
        let snapshot = SnapshotFacts { content, class: class.as_deref(), in_use: *in_use, last_call, config, now };
        if let Err(Stop::Blocked(blocked)) = snapshot.decide(out, &disk_is_idle, &mut taking) {
            out.emit(Kind::SnapshotContent, &content.meta, Event::normal(blocked.reason.name(), blocked.message));
        }
    }
}

/// The wait for a snapshot that a resize or a deletion of its disk would spoil.
pub(super) fn blocked_by_snapshot(snapshots: &[SnapshotView], calls: &SnapshotCalls) -> Option<Blocked> {
    let content = snapshots.iter().map(|snapshot| &snapshot.content).find(|content| {
        let last_call = calls.get(&content.meta.uid);
        is_being_taken(content, last_call) || may_be_filling(content, last_call)
    })?;
    let message = format!(
        "VolumeSnapshot {} of this disk has to become ready first. Wait for that, or delete it.",
        content.owner.key()
    );
    Some(Blocked::new(Reason::DiskBusy, message))
}

impl SnapshotFacts<'_> {
    fn decide(&self, out: &mut PlanBuilder<'_>, disk_is_idle: &Flow, taking: &mut bool) -> Flow {
        let content = self.content;
        match self.last_call {
            Some(SnapshotCall { end: None, .. }) => return Ok(()),
            Some(SnapshotCall { action, end: Some((_, result)), .. }) => self.store_result(out, action, result)?,
            None => {}
        }
        let known = content.status.handle.as_ref();
        match self.unsettled_until() {
            Some(until) => {
                out.requeue_at(until);
                if content.is_pending_deletion() {
                    return Err(Blocked::create_may_land(until).into());
                }
            }
            None if known.is_some() => self.clear_being_created(out)?,
            None => {}
        }
        if content.is_pending_deletion() && !(content.being_created && is_ours_to_take(content)) {
            return self.delete(out);
        }
        let unprotected = content.meta.deleting && !content.meta.has_finalizer(names::CONTENT_FINALIZER);
        if content.is_ready() || unprotected {
            return Ok(());
        }
        let Some(op) = self.next_op_or_explain(out)? else { return Ok(()) };
        self.await_next_call(out, &op.action)?;
        let mut patch = MetadataPatch::default();
        if let (None, SnapshotAction::Create { request, mark, .. }) = (known, &op.action) {
            if std::mem::replace(taking, true) {
                return Ok(());
            }
            disk_is_idle.clone()?;
            // The cluster's snapshot-controller adds the finalizer too, but perhaps only after the content's deletion.
            patch = MetadataPatch::adding_finalizer(&content.meta, names::CONTENT_FINALIZER);
            patch.annotations.insert(names::BEING_CREATED.into(), "yes".into());
            patch.annotations.insert(names::LAST_REQUEST.into(), mark.clone());
            patch.annotations.insert(names::SNAPSHOT_PARAMETERS.into(), json!(request.parameters).to_string());
        }
        self.start(out, patch, op);
        Ok(())
    }

    /// Starts `op` once `patch` is stored. Even an empty patch shows that the content is still as it was seen.
    fn start(&self, out: &mut PlanBuilder<'_>, patch: MetadataPatch, op: SnapshotOp) {
        let write = Write::edit(&self.content.meta, Edit::Metadata(Kind::SnapshotContent, patch));
        out.write(write.then(Operation::Snapshot(op.into())));
    }

    /// The next call, if the snapshot's class allows one. Whatever is wrong with the class is reported.
    fn next_op_or_explain(&self, out: &mut PlanBuilder<'_>) -> Flow<Option<SnapshotOp>> {
        let content = self.content;
        let op = match self.next_op() {
            Ok(Some(op)) => op,
            Ok(None) => return Ok(None),
            Err(cause) => {
                let message = format!("The snapshot's class cannot be used: {cause}.");
                match self.last_call {
                    None => self.store_failure(out, CREATION_FAILED, message)?,
                    // The status is taken by the last call's result.
                    Some(_) => out.emit(Kind::SnapshotContent, &content.meta, Event::warning(CREATION_FAILED, message)),
                }
                return Ok(None);
            }
        };
        if let (Some(class), None, None) = (&content.class, self.class, &content.parameters)
            && is_ours_to_take(content)
        {
            let message =
                format!("VolumeSnapshotClass {class} is gone, so the snapshot may never be ready. Create it again.");
            out.emit(Kind::SnapshotContent, &content.meta, Event::warning(CREATION_FAILED, message));
        }
        Ok(Some(op))
    }

    /// Until when an unanswered request could still land, and make the snapshot again once it has been deleted. Any such
    /// request was sent before the snapshot was cut. A CSI driver answers for its earlier calls itself.
    fn unsettled_until(&self) -> Option<Timestamp> {
        let answered_at_once = matches!(
            self.last_call,
            Some(SnapshotCall { action: SnapshotAction::Create { first: true, mark, .. }, .. }) if is_latest(self.content, mark)
        );
        let may_land =
            self.content.being_created && !answered_at_once && !self.config.capabilities.attaches_by_publish();
        let taken = Timestamp::from_nanosecond(self.content.status.taken.filter(|_| may_land)?.into()).ok()?;
        taken.checked_add(self.config.cloud_timeout).ok().filter(|until| self.now.is_before(*until))
    }

    fn delete(&self, out: &mut PlanBuilder<'_>) -> Flow {
        let (content, meta) = (self.content, &self.content.meta);
        if !meta.has_finalizer(names::CONTENT_FINALIZER) {
            return Ok(());
        }
        if self.in_use {
            let message = "A claim is being filled from this snapshot. It is deleted once that claim is bound or gone.";
            return Err(Blocked::new(Reason::DiskBusy, message).into());
        }
        let Some(handle) = content.status.handle.clone().filter(|_| !content.retained && !content.in_group) else {
            self.confirm_unused(out)?;
            out.remove_finalizer(Kind::SnapshotContent, meta, names::CONTENT_FINALIZER);
            return Ok(());
        };
        let op = SnapshotOp { action: SnapshotAction::Delete(handle), secret: content.secret.clone() };
        self.await_next_call(out, &op.action)?;
        self.confirm_unused(out)?;
        self.start(out, MetadataPatch::default(), op);
        Ok(())
    }

    /// Passes once the VolumeSnapshot has been read afresh. Its finalizer says that a claim is being filled from it, and
    /// could not be removed once the content had gone. The conditional write covers the content itself.
    fn confirm_unused(&self, out: &mut PlanBuilder<'_>) -> Flow {
        if Safeguard::SnapshotInUse.stands() {
            out.require_fresh(Scope::Snapshot(&self.content.owner.key()))?;
        }
        Ok(())
    }

    /// Passes once the content shows what the last call returned.
    fn store_result(&self, out: &mut PlanBuilder<'_>, action: &SnapshotAction, result: &SnapshotResult) -> Flow {
        let content = self.content;
        match (action, result) {
            (_, Ok(Some(snapshot))) => {
                let taken = || snapshot.taken.unwrap_or(self.now.stamp().0).as_nanosecond().try_into().ok();
                let status = SnapshotStatus {
                    handle: Some(snapshot.handle.clone()),
                    ready: Some(snapshot.ready),
                    taken: content.status.taken.or_else(taken),
                    bytes: Some(snapshot.bytes.max(0)),
                    error: None,
                };
                self.store_status(out, status, None)
            }
            (SnapshotAction::Delete(_), Ok(None)) => self.store_status(out, SnapshotStatus::default(), None),
            (_, Ok(None)) => {
                let message = "The snapshot does not exist. Check its handle, or delete this object.".into();
                self.store_failure(out, CHECK_FAILED, message)
            }
            (SnapshotAction::Delete(_), Err(error)) => {
                self.store_failure(out, "SnapshotDeleteError", format!("The snapshot was not deleted: {error}"))
            }
            (SnapshotAction::Create { first, mark, .. }, Err(error)) if content.status.handle.is_none() => {
                self.report_error(out, CREATION_FAILED, "The snapshot was not taken", error)?;
                let left_nothing = error.proves_absence() || (*first && error.kind != ErrorKind::Uncertain);
                if left_nothing && is_latest(content, mark) { self.clear_being_created(out) } else { Ok(()) }
            }
            (_, Err(error)) => self.report_error(out, CHECK_FAILED, "The snapshot cannot be read", error),
        }
    }

    /// Stores an error that is final or has lasted. Any other gives only an event.
    fn report_error(&self, out: &mut PlanBuilder<'_>, reason: &'static str, what: &str, error: &CloudError) -> Flow {
        let message = format!("{what}: {error}");
        let failing = self.last_call.and_then(|call| Some((call.failing_since?, call.end.as_ref()?.0)));
        let has_lasted =
            failing.is_some_and(|(first, last)| last.duration_since(first).unsigned_abs() >= PASSING_ERROR_GRACE);
        if error.kind == ErrorKind::Final || has_lasted {
            return self.store_failure(out, reason, message);
        }
        out.emit(Kind::SnapshotContent, &self.content.meta, Event::warning(reason, message));
        Ok(())
    }

    fn store_failure(&self, out: &mut PlanBuilder<'_>, reason: &'static str, message: String) -> Flow {
        let ready = self.content.status.ready.or(Some(false));
        let status = SnapshotStatus { error: Some(message.clone()), ready, ..self.content.status.clone() };
        self.store_status(out, status, Some(Event::warning(reason, message)))
    }

    /// Passes once the content has this status.
    fn store_status(&self, out: &mut PlanBuilder<'_>, status: SnapshotStatus, event: Option<Event>) -> Flow {
        if status == self.content.status {
            return Ok(());
        }
        out.write(
            Write::edit(&self.content.meta, Edit::ContentStatus(status.into(), self.now.stamp())).with_event(event),
        );
        Err(Stop::AfterWrite)
    }

    fn clear_being_created(&self, out: &mut PlanBuilder<'_>) -> Flow {
        let content = self.content;
        let notes = [
            (content.being_created, names::BEING_CREATED),
            (content.last_request.is_some(), names::LAST_REQUEST),
            // With no snapshot made, the next request follows the class again.
            (content.parameters.is_some() && content.status.handle.is_none(), names::SNAPSHOT_PARAMETERS),
        ];
        let dropped_annotations = notes.into_iter().filter_map(|(present, key)| present.then_some(key)).collect();
        out.ensure(
            Kind::SnapshotContent,
            &content.meta,
            MetadataPatch { dropped_annotations, ..MetadataPatch::default() },
        )
    }

    /// Passes once the next call is due. Only the clock brings it, never the watch event of our own write.
    fn await_next_call(&self, out: &mut PlanBuilder<'_>, action: &SnapshotAction) -> Flow {
        let Some(call) = self.last_call.filter(|call| call.is_like(action)) else { return Ok(()) };
        let Some((ended, result)) = &call.end else { return Ok(()) };
        let (meta, since_end) = (&self.content.meta, self.now.since(*ended));
        let delay = match result {
            Ok(_) => backoff::after_waiting(self.now.since(meta.created).saturating_sub(since_end)),
            Err(error) => backoff::after_error(error, call.failures, backoff::LONGEST, &meta.uid),
        };
        if delay <= since_end {
            return Ok(());
        }
        out.requeue_after(delay - since_end);
        Err(Stop::AfterTimer)
    }

    /// The call that brings the snapshot closer to being ready.
    fn next_op(&self) -> Result<Option<SnapshotOp>, SnapshotClassError> {
        let (content, none) = (self.content, SnapshotClass::default());
        let class = match (&content.class, self.class) {
            (Some(name), Some(SnapshotClass { validation_error: Some(cause), .. })) => {
                Err(SnapshotClassError::Invalid { class: name.clone(), cause: cause.clone() })
            }
            (Some(name), None) => Err(SnapshotClassError::NotFound(name.clone())),
            (_, class) => Ok(class.unwrap_or(&none)),
        };
        let parameters = content.parameters.as_ref().map_or_else(|| class.clone().map(|class| &class.parameters), Ok);
        let handle = match (&content.source, &content.status.handle) {
            (SnapshotSource::Existing(handle), _) => handle,
            (SnapshotSource::Disk(source), known) if !content.in_group && (known.is_none() || parameters.is_ok()) => {
                let request = SnapshotRequest {
                    name: format!(
                        "snapshot-{}",
                        if content.owner.uid.is_empty() { &content.meta.uid } else { &content.owner.uid }
                    ),
                    source: source.clone(),
                    known: known.clone(),
                    parameters: parameters?.clone(),
                    snapshot_namespace: content.owner.namespace.clone(),
                    snapshot_name: content.owner.name.clone(),
                    content_name: content.meta.name.clone(),
                };
                let first = known.is_none() && !content.being_created;
                let action = SnapshotAction::Create { request, first, mark: content.meta.version.clone() };
                return Ok(Some(SnapshotOp { action, secret: content.secret.clone() }));
            }
            (_, Some(handle)) => handle,
            (_, None) => return Ok(None),
        };
        let entry = |key: &str, value: &String| (key.to_owned(), value.clone());
        let variables = reserved::Variables {
            anywhere: [
                entry("volumesnapshotcontent.name", &content.meta.name),
                entry("volumesnapshot.namespace", &content.owner.namespace),
            ]
            .into(),
            in_names: [entry("volumesnapshot.name", &content.owner.name)].into(),
        };
        let secret = reserved::secret(&class.unwrap_or(&none).reserved, "snapshotter-list-", &variables)?;
        Ok(Some(SnapshotOp { action: SnapshotAction::Read(handle.clone()), secret }))
    }
}

fn is_ours_to_take(content: &SnapshotContent) -> bool {
    matches!(content.source, SnapshotSource::Disk(_)) && !content.in_group
}

/// Whether `mark` is that of the latest request to create the snapshot.
fn is_latest(content: &SnapshotContent, mark: &str) -> bool {
    content.last_request.as_deref() == Some(mark)
}

fn is_being_taken(content: &SnapshotContent, last_call: Option<&SnapshotCall>) -> bool {
    let running = matches!(last_call, Some(SnapshotCall { action: SnapshotAction::Create { .. }, end: None, .. }));
    running && content.status.handle.is_none()
}

/// Whether a snapshot that is wanted may exist and lack some of its data. One that is known to be lost does not count.
fn may_be_filling(content: &SnapshotContent, last_call: Option<&SnapshotCall>) -> bool {
    let lost = match last_call.and_then(|call| call.end.as_ref()) {
        Some((_, Ok(found))) => found.is_none(),
        Some((_, Err(error))) => error.proves_absence(),
        None => false,
    };
    (content.being_created || content.status.handle.is_some()) && !content.is_ready() && !content.meta.deleting && !lost
}
