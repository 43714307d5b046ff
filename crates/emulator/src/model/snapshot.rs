//! Snapshots: cutting one, the background copy that completes it, and copying it to another region.

use std::time::{Duration, Instant};

use serde_json::{Map, Value};

use super::{Model, OperationId, Work, disk::check_name};
use crate::{ArmError, DiskSku, LOCATION, Snapshot, id::Id};

/// The most snapshots of one Premium v2 or Ultra disk that may be copying at once.
const MOST_PENDING: usize = 3;
/// How many incremental snapshots a disk may have in what time. It holds only where call limits are enforced.
const PACE: (usize, Duration) = (7, Duration::from_secs(300));

/// What the PUT of a snapshot asks for.
pub(crate) struct ImageSpec {
    /// A snapshot only for `CopyStart`.
    pub source: Id,
    pub location: &'static str,
    pub incremental: bool,
    pub instant_access_minutes: Option<u32>,
    pub tags: Map<String, Value>,
    /// Properties that are only stored.
    pub settings: Map<String, Value>,
}

/// A snapshot, as the model keeps it.
pub(crate) struct Image {
    pub id: Id,
    pub spec: ImageSpec,
    pub size_gib: u32,
    pub created: Instant,
    /// The create or delete that is running.
    pub operation: Option<OperationId>,
    pub failed: bool,
    pub filling: Option<BackgroundCopy>,
}

/// How the background copy of a snapshot goes on.
#[derive(Clone, Copy)]
pub(crate) enum BackgroundCopy {
    Takes(Duration),
    StandsAt(f64),
}

impl Image {
    /// How far the background copy has come, or `None` for a snapshot that needs none.
    pub fn percent(&self, now: Instant) -> Option<f64> {
        self.filling.map(|filling| match filling {
            BackgroundCopy::Takes(time) if now >= self.created + time => 100.0,
            BackgroundCopy::Takes(time) => (100.0 * (now - self.created).div_duration_f64(time)).floor(),
            BackgroundCopy::StandsAt(percent) => percent,
        })
    }

    fn is_pending(&self, now: Instant) -> bool {
        !self.failed && self.percent(now).is_some_and(|percent| percent < 100.0)
    }

    fn is_complete(&self, now: Instant) -> bool {
        self.operation.is_none() && !self.failed && !self.is_pending(now)
    }

    fn is_ready(&self, now: Instant) -> bool {
        let lasts = |minutes| now < self.created + Duration::from_secs(60) * minutes;
        let instant = self.operation.is_none() && !self.failed && self.spec.instant_access_minutes.is_some_and(lasts);
        instant || self.is_complete(now)
    }

    pub fn summary(&self, now: Instant) -> Snapshot {
        Snapshot {
            id: self.id.to_string(),
            source: self.spec.source.to_string(),
            location: self.spec.location.into(),
            size_gib: self.size_gib,
            incremental: self.spec.incremental,
            tags: self.spec.tags.clone(),
            ready: self.is_ready(now),
        }
    }
}

fn incomplete(snapshot: &Image) -> ArmError {
    let message = format!("Source snapshot {} is not complete. Retry when its copy has ended.", snapshot.id.name());
    ArmError::new(409, "Conflict", message)
}

impl Model {
    pub fn snapshot(&self, id: &Id) -> Result<&Image, ArmError> {
        self.snapshots.get(id).ok_or_else(|| self.not_found(id))
    }

    /// Returns no operation where the snapshot is there already.
    pub fn put_snapshot(&mut self, id: &Id, spec: ImageSpec) -> Result<Option<OperationId>, ArmError> {
        if let Some(snapshot) = self.snapshots.get_mut(id) {
            if snapshot.operation.is_some() {
                return Err(ArmError::operation_in_progress());
            }
            let old = &snapshot.spec;
            if (&old.source, old.location, old.incremental) != (&spec.source, spec.location, spec.incremental) {
                return Err(ArmError::immutable("creationData"));
            }
            if !snapshot.failed {
                snapshot.spec = spec;
                return Ok(None);
            }
        }
        self.add_snapshot(id, spec)?;
        Ok(Some(self.start_disk_operation(id, Work::WriteSnapshot)))
    }

    /// The data is that of this moment.
    pub fn add_snapshot(&mut self, id: &Id, mut spec: ImageSpec) -> Result<(), ArmError> {
        if !self.has_group(id.group()) {
            return Err(ArmError::group_not_found(id.group()));
        }
        check_name(id.name())?;
        let in_background = if spec.source.is_snapshot() { self.check_copy(&spec)? } else { self.check_cut(&spec)? };
        let filling = match self.options.hold_snapshots {
            true => Some(BackgroundCopy::StandsAt(0.0)),
            false => in_background.then(|| BackgroundCopy::Takes(self.options.profile.latencies().background_copy)),
        };
        let size_gib = self.size_gib(&spec.source)?;
        spec.source = Id::new(&self.spelling(&spec.source));
        if let Some(backing) = &mut self.fabric.backing {
            backing.copy(&spec.source, id);
        }
        let image =
            Image { id: id.clone(), spec, size_gib, created: self.now, operation: None, failed: false, filling };
        self.snapshots.insert(id.clone(), image);
        Ok(())
    }

    /// Says whether the data is copied in the background.
    fn check_cut(&self, spec: &ImageSpec) -> Result<bool, ArmError> {
        let disk = self.disk(&spec.source)?;
        let tunable = disk.spec.sku.is_tunable();
        let siblings = || self.snapshots.values().filter(|it| it.spec.source == disk.id && it.spec.incremental);
        let recent = || siblings().filter(|it| self.now < it.created + PACE.1);
        if spec.location != LOCATION {
            return Err(ArmError::invalid("location", "A snapshot must be in the region of its disk."));
        }
        if tunable && !spec.incremental {
            let message = "Only incremental snapshots are supported for disks of this type.";
            return Err(ArmError::invalid("snapshot.incremental", message));
        }
        if spec.instant_access_minutes.is_some_and(|minutes| !tunable || !(60..=300).contains(&minutes)) {
            let message = "Instant access lasts 60 to 300 minutes, and is for Premium v2 and Ultra disks.";
            return Err(ArmError::invalid("instantAccessDurationMinutes", message));
        }
        if disk.operation.is_some() {
            return Err(ArmError::operation_in_progress());
        }
        if tunable && siblings().filter(|it| it.is_pending(self.now)).count() >= MOST_PENDING {
            return Err(ArmError::not_allowed(format!("The disk has {MOST_PENDING} snapshots in progress.")));
        }
        if self.options.throttling.enforced
            && spec.incremental
            && recent().count() >= PACE.0
            && let Some(oldest) = recent().map(|it| it.created).min()
        {
            let message = "Too many incremental snapshots of this disk were created in the last 5 minutes.";
            let wait = (oldest + PACE.1 - self.now).as_secs() + 1;
            return Err(ArmError::new(429, "OperationNotAllowed", message).retry_after(wait));
        }
        Ok(tunable)
    }

    fn check_copy(&self, spec: &ImageSpec) -> Result<bool, ArmError> {
        let source = self.snapshot(&spec.source)?;
        if !source.spec.incremental || !spec.incremental || source.spec.location == spec.location {
            let message = "CopyStart copies an incremental snapshot to an incremental snapshot in another region.";
            return Err(ArmError::invalid("creationData.createOption", message));
        }
        if source.is_complete(self.now) { Ok(true) } else { Err(incomplete(source)) }
    }

    pub(super) fn check_restorable(&self, snapshot: &Image, sku: DiskSku) -> Result<(), ArmError> {
        if snapshot.spec.location != LOCATION {
            return Err(ArmError::invalid("sourceResourceId", "The source must be in the region of the disk."));
        }
        if sku.is_tunable() && !snapshot.spec.incremental {
            return Err(ArmError::invalid("sourceResourceId", "A disk of this type needs an incremental snapshot."));
        }
        if snapshot.is_ready(self.now) { Ok(()) } else { Err(incomplete(snapshot)) }
    }

    pub fn set_completion(&mut self, id: &Id, percent: f64) -> Result<(), ArmError> {
        if let Some(disk) = self.disks.get_mut(id) {
            disk.completion = Some(percent);
            return Ok(());
        }
        let missing = self.not_found(id);
        self.snapshots.get_mut(id).ok_or(missing)?.filling = Some(BackgroundCopy::StandsAt(percent));
        Ok(())
    }

    pub(super) fn spoil_pending_snapshots(&mut self, disk: &Id) {
        let now = self.now;
        for snapshot in self.snapshots.values_mut().filter(|it| it.spec.source == *disk && it.is_pending(now)) {
            (snapshot.filling, snapshot.failed) = (snapshot.percent(now).map(BackgroundCopy::StandsAt), true);
        }
    }

    /// Returns no operation where there is no such snapshot.
    pub fn delete_snapshot(&mut self, id: &Id) -> Result<Option<OperationId>, ArmError> {
        let Some(snapshot) = self.snapshots.get(id) else { return Ok(None) };
        let being_copied = self.snapshots.values().any(|copy| copy.spec.source == *id && copy.is_pending(self.now));
        if snapshot.operation.is_some() || being_copied {
            return Err(ArmError::operation_in_progress());
        }
        Ok(Some(self.start_disk_operation(id, Work::DeleteSnapshot)))
    }

    pub fn remove_snapshot(&mut self, id: &Id) {
        if let Some((_, backing)) = self.snapshots.remove(id).zip(self.fabric.backing.as_mut()) {
            backing.remove_disk(id);
        }
    }
}
