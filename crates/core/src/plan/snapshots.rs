//! The external-snapshotter sidecar's contract, for VolumeSnapshotContents.
//!
//! A content is annotated before its snapshot is asked for, and stays so until no request can make one that the
//! status does not show. Until then it is not let go, and a request without an answer is repeated. So none is leaked.

use jiff::Timestamp;
use k8s_openapi::serde_json::json;

use super::{Flow, Planner, Stop};
use crate::{
    backoff,
    capabilities::Sight,
    cloud::{CloudError, ErrorKind},
    names,
    reserved::{self, Variables},
    snapshot::{
        Case, Errand, Snapshot, SnapshotOrder, SnapshotWork, Trip,
        objects::{Class, Content, Origin, Status},
    },
    step::{Change, Edit, Kind, Notice},
    wait::{Reason, Wait},
};

const CREATION_FAILED: &str = "SnapshotCreationFailed";
const CHECK_FAILED: &str = "SnapshotContentCheckandUpdateFailed";

impl<'a> Planner<'a> {
    pub(super) fn plan_snapshots(&mut self) {
        // A disk has one new snapshot at a time.
        let mut taking = self.view.snapshots.iter().any(is_being_taken);
        for case in self.view.snapshots.iter().filter(|_| self.policy.jobs.snapshotter) {
            if let Err(Stop::Wait(wait)) = self.plan_snapshot(case, &mut taking) {
                self.remark(Kind::Content, &case.content.meta, false, wait.reason.name(), wait.message);
            }
        }
    }

    /// A snapshot that a resize or a deletion of its disk would spoil.
    pub(super) fn pending_snapshot(&self) -> Option<Wait> {
        let case = self.view.snapshots.iter().find(|case| is_being_taken(case) || may_be_filling(case))?;
        let message = format!(
            "VolumeSnapshot {} of this disk has to become ready first. Wait for that, or delete it.",
            case.content.owner.key()
        );
        Some(Wait::new(Reason::DiskBusy, message))
    }

    fn plan_snapshot(&mut self, case: &'a Case, taking: &mut bool) -> Flow {
        let content = &*case.content;
        match &case.trip {
            Some(Trip { end: None, .. }) => return Ok(()),
            Some(Trip { work, end: Some((_, result)), .. }) => self.store_result(content, work, result)?,
            None => {}
        }
        let known = content.status.handle.as_ref();
        match self.unsettled_until(case) {
            Some(until) => {
                self.wake_at(until);
                if content.is_doomed() {
                    return Err(Wait::create_may_land(until).into());
                }
            }
            None if known.is_some() => self.clear_being_created(content)?,
            None => {}
        }
        if content.is_doomed() && !(content.being_created && is_ours_to_take(content)) {
            return self.delete_snapshot(case);
        }
        let unprotected = content.meta.deleting && !content.meta.has_finalizer(names::CONTENT_FINALIZER);
        if content.is_ready() || unprotected {
            return Ok(());
        }
        let errand = match next_errand(case) {
            Ok(Some(errand)) => errand,
            Ok(None) => return Ok(()),
            Err(cause) => {
                let message = format!("The snapshot's class cannot be used: {cause}.");
                if case.trip.is_none() {
                    return self.store_failure(content, CREATION_FAILED, message);
                }
                // The status is taken by the last call's result.
                self.remark(Kind::Content, &content.meta, true, CREATION_FAILED, message);
                return Ok(());
            }
        };
        if let (Some(class), None, None) = (&content.class, &case.class, &content.parameters)
            && is_ours_to_take(content)
        {
            let message =
                format!("VolumeSnapshotClass {class} is gone, so the snapshot may never be ready. Create it again.");
            self.remark(Kind::Content, &content.meta, true, CREATION_FAILED, message);
        }
        self.await_next_call(case, &errand.work)?;
        let mut edit = Edit::default();
        if let (None, SnapshotWork::Create { order, mark, .. }) = (known, &errand.work) {
            if std::mem::replace(taking, true) {
                return Ok(());
            }
            self.await_idle_disk()?;
            if self.view.volumes.iter().any(|volume| volume.is_altering()) {
                return Err(Wait::disk_at_work().into());
            }
            // The cluster's snapshot-controller adds the finalizer too, but perhaps only after the content's deletion.
            edit = Edit::adding_finalizer(&content.meta, names::CONTENT_FINALIZER);
            edit.annotations.insert(names::BEING_CREATED.into(), "yes".into());
            edit.annotations.insert(names::LAST_REQUEST.into(), mark.clone());
            edit.annotations.insert(names::SNAPSHOT_PARAMETERS.into(), json!(order.parameters).to_string());
        }
        self.change(Kind::Content, &content.meta, Change::Send(edit, errand.into()), None);
        Ok(())
    }

    /// While an unanswered request could still land, and make the snapshot again once it has been deleted. Any such was
    /// sent before the snapshot was cut. A CSI driver answers for its earlier calls itself.
    fn unsettled_until(&self, case: &Case) -> Option<Timestamp> {
        let at_once = matches!(
            &case.trip,
            Some(Trip { work: SnapshotWork::Create { first: true, mark, .. }, .. }) if is_latest(&case.content, mark)
        );
        let doubted = case.content.being_created && !at_once && self.policy.can.sight == Sight::Full;
        let taken = Timestamp::from_nanosecond(case.content.status.taken.filter(|_| doubted)?.into()).ok()?;
        taken.checked_add(self.policy.cloud_timeout).ok().filter(|until| *until > self.now)
    }

    fn delete_snapshot(&mut self, case: &'a Case) -> Flow {
        let (content, meta) = (&*case.content, &case.content.meta);
        if !meta.has_finalizer(names::CONTENT_FINALIZER) {
            return Ok(());
        }
        if case.in_use {
            let message = "A claim is being filled from this snapshot. It is deleted once that claim is bound or gone.";
            return Err(Wait::new(Reason::DiskBusy, message).into());
        }
        let Some(handle) = content.status.handle.clone().filter(|_| !content.retained && !content.in_group) else {
            return self.edit(Kind::Content, meta, Edit::removing_finalizer(meta, names::CONTENT_FINALIZER));
        };
        let errand = Errand { work: SnapshotWork::Delete(handle), secret: content.secret.clone() };
        self.await_next_call(case, &errand.work)?;
        self.change(Kind::Content, meta, Change::Send(Edit::default(), errand.into()), None);
        Ok(())
    }

    /// Passes once the content shows what the last call returned.
    fn store_result(
        &mut self,
        content: &Content,
        work: &SnapshotWork,
        result: &Result<Option<Snapshot>, CloudError>,
    ) -> Flow {
        match (work, result) {
            (_, Ok(Some(snapshot))) => {
                let status = Status {
                    handle: Some(snapshot.handle.clone()),
                    ready: Some(snapshot.ready),
                    taken: content.status.taken.or_else(|| nanoseconds(snapshot.taken.unwrap_or(self.stamp().0))),
                    bytes: Some(snapshot.bytes.max(0)),
                    error: None,
                };
                self.store_status(content, status, None)
            }
            (SnapshotWork::Delete(_), Ok(None)) => self.store_status(content, Status::default(), None),
            (_, Ok(None)) => {
                let message = "The snapshot does not exist. Check its handle, or delete this object.".into();
                self.store_failure(content, CHECK_FAILED, message)
            }
            (SnapshotWork::Delete(_), Err(error)) => {
                self.store_failure(content, "SnapshotDeleteError", format!("The snapshot was not deleted: {error}"))
            }
            (SnapshotWork::Create { first, mark, .. }, Err(error)) if content.status.handle.is_none() => {
                self.store_failure(content, CREATION_FAILED, format!("The snapshot was not taken: {error}"))?;
                let left_nothing = error.proves_absence() || (*first && error.kind != ErrorKind::Uncertain);
                if left_nothing && is_latest(content, mark) { self.clear_being_created(content) } else { Ok(()) }
            }
            (_, Err(error)) => {
                self.store_failure(content, CHECK_FAILED, format!("The snapshot cannot be read: {error}"))
            }
        }
    }

    fn store_failure(&mut self, content: &Content, reason: &'static str, message: String) -> Flow {
        let ready = content.status.ready.or(Some(false));
        let status = Status { error: Some(message.clone()), ready, ..content.status.clone() };
        self.store_status(content, status, Some(Notice { warning: true, reason, message }))
    }

    fn store_status(&mut self, content: &Content, status: Status, notice: Option<Notice>) -> Flow {
        if status == content.status {
            return Ok(());
        }
        self.change(Kind::Content, &content.meta, Change::ContentStatus(status.into(), self.stamp()), notice);
        Err(Stop::Later)
    }

    fn clear_being_created(&mut self, content: &Content) -> Flow {
        let notes = [
            (content.being_created, names::BEING_CREATED),
            (content.last_request.is_some(), names::LAST_REQUEST),
            // With no snapshot made, the next request follows the class again.
            (content.parameters.is_some() && content.status.handle.is_none(), names::SNAPSHOT_PARAMETERS),
        ];
        let dropped_annotations = notes.into_iter().filter_map(|(present, key)| present.then_some(key)).collect();
        self.edit(Kind::Content, &content.meta, Edit { dropped_annotations, ..Edit::default() })
    }

    /// Only the clock brings the next call, never the watch event of our own write.
    fn await_next_call(&mut self, case: &Case, work: &SnapshotWork) -> Flow {
        let Some(trip) = case.trip.as_ref().filter(|trip| trip.is_like(work)) else { return Ok(()) };
        let Some((ended, result)) = &trip.end else { return Ok(()) };
        let meta = &case.content.meta;
        let delay = match result {
            Ok(_) => backoff::after_waiting(self.since(meta.created).saturating_sub(self.since(*ended))),
            Err(error) => backoff::after_error(error, trip.failures, backoff::LONGEST, &meta.uid),
        };
        let left = delay.saturating_sub(self.since(*ended));
        if left.is_zero() {
            return Ok(());
        }
        self.wake_at(self.after(left));
        Err(Stop::Later)
    }
}

fn is_ours_to_take(content: &Content) -> bool {
    matches!(content.origin, Origin::Disk(_)) && !content.in_group
}

fn is_latest(content: &Content, mark: &str) -> bool {
    content.last_request.as_deref() == Some(mark)
}

fn is_being_taken(case: &Case) -> bool {
    let running = matches!(case.trip, Some(Trip { work: SnapshotWork::Create { .. }, end: None, .. }));
    running && case.content.status.handle.is_none()
}

/// Whether a snapshot that is wanted may exist and lack some of its data. One that is known to be lost does not count.
fn may_be_filling(case: &Case) -> bool {
    let content = &case.content;
    let lost = match case.trip.as_ref().and_then(|trip| trip.end.as_ref()) {
        Some((_, Ok(found))) => found.is_none(),
        Some((_, Err(error))) => error.proves_absence(),
        None => false,
    };
    (content.being_created || content.status.handle.is_some()) && !content.is_ready() && !content.meta.deleting && !lost
}

/// The call that brings a snapshot closer to being ready.
fn next_errand(case: &Case) -> Result<Option<Errand>, String> {
    let content = &*case.content;
    let none = Class::default();
    let class = match (&content.class, case.class.as_deref()) {
        (Some(name), Some(Class { flaw: Some(flaw), .. })) => Err(format!("in VolumeSnapshotClass {name}, {flaw}")),
        (Some(name), None) => {
            Err(format!("VolumeSnapshotClass {name} does not exist or is another driver's; create it"))
        }
        (_, class) => Ok(class.unwrap_or(&none)),
    };
    let parameters = content.parameters.as_ref().map_or_else(|| class.clone().map(|class| &class.parameters), Ok);
    let handle = match (&content.origin, &content.status.handle) {
        (Origin::Existing(handle), _) => handle,
        (Origin::Disk(source), known) if !content.in_group && (known.is_none() || parameters.is_ok()) => {
            let order = SnapshotOrder {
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
            let work = SnapshotWork::Create { order, first, mark: content.meta.version.clone() };
            return Ok(Some(Errand { work, secret: content.secret.clone() }));
        }
        (_, Some(handle)) => handle,
        (_, None) => return Ok(None),
    };
    let entry = |key: &str, value: &String| (key.to_owned(), value.clone());
    let variables = Variables {
        anywhere: [
            entry("volumesnapshotcontent.name", &content.meta.name),
            entry("volumesnapshot.namespace", &content.owner.namespace),
        ]
        .into(),
        in_names: [entry("volumesnapshot.name", &content.owner.name)].into(),
    };
    let secret = reserved::secret(&class.unwrap_or(&none).reserved, "snapshotter-list-", &variables)?;
    Ok(Some(Errand { work: SnapshotWork::Read(handle.clone()), secret }))
}

fn nanoseconds(time: Timestamp) -> Option<i64> {
    time.as_nanosecond().try_into().ok()
}
