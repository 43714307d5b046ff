//! The node's side of persistent reservations: its devices, its staged volumes, and the check before a mount.

use diskmoor_api::ReservationReport;
use diskmoor_core::reservation::{Finding, Verdict};
use diskmoor_types::{DiskId, reservation};
use tracing::warn;

use super::Volumes;
use crate::{
    BlockTarget,
    device::Device,
    error::{Error, Result},
    kill,
    records::Grant,
    reservations::{Attachment, BoxedTarget, Host},
    staged_volume::StagedVolume,
    tool::blocking,
};

impl Volumes {
    /// Passes if the disk's reservation lets this node write. The disk is listed as staged, and nothing has read it yet.
    pub(super) async fn reserve(&self, disk: &DiskId, grant: &Grant, whole: &Device) -> Result<()> {
        if !self.platform.has_reservations() {
            return Ok(());
        }
        let attachment =
            Attachment { disk: disk.clone(), uid: grant.uid.clone(), publish_context: grant.publish_context.clone() };
        self.note_device(&attachment, whole);
        match self.reservations.before_mount(self, &attachment, grant.epoch, grant.reservation.as_ref()).await {
            // The writes of the last holder may have landed up to this moment.
            (Finding::Held(_), Verdict::Mount) => whole.flush().await,
            (_, Verdict::Mount) => Ok(()),
            (_, Verdict::NeedsEpoch) => {
                if let Some(staged_volume) = self.staged_volumes.get(disk)? {
                    self.let_go(&staged_volume).await?;
                }
                self.store_released(disk, grant.epoch).await?;
                Err(Error::EpochReleased { record: grant.record.clone(), released: grant.epoch })
            }
            (Finding::Found(key), Verdict::Refuse) if key.epoch().is_none() => {
                Err(Error::ForeignReservation { device: whole.path.clone(), key })
            }
            (finding, Verdict::Refuse) => {
                let cause = match finding {
                    Finding::Error(error) => error.to_string(),
                    other => format!("the commands have left it as {other:?}"),
                };
                Err(Error::NotReserved { device: whole.path.clone(), cause })
            }
        }
    }

    fn note_device(&self, attachment: &Attachment, whole: &Device) {
        let found = StagedVolume::new(attachment.disk.as_str(), Some((&attachment.uid, 0)), whole, None);
        let mut devices = self.found_devices.lock();
        devices.retain(|_, earlier| earlier.is_present());
        devices.insert(attachment.disk.clone(), found);
    }

    /// The attachment's device. It is remembered, so that a fence does not wait for the instance metadata.
    async fn device_of(&self, attachment: &Attachment) -> Result<Device> {
        let known = self.found_devices.lock().get(&attachment.disk).cloned();
        if let Some(known) = known.filter(|it| it.uid.as_ref() == Some(&attachment.uid) && it.is_present()) {
            return Ok(known.device);
        }
        let device = Device::at(&self.platform.device(&attachment.disk, &attachment.publish_context).await?)?;
        self.note_device(attachment, &device);
        Ok(device)
    }

    fn staged_under(&self, attachment: &Attachment) -> Option<StagedVolume> {
        let staged_volume = self.staged_volumes.get(&attachment.disk).ok()??;
        staged_volume.uid.as_ref().is_none_or(|uid| *uid == attachment.uid).then_some(staged_volume)
    }
}

#[async_trait::async_trait]
impl Host for Volumes {
    fn disk_id(&self, handle: &str) -> DiskId {
        self.platform.disk_id(handle)
    }

    async fn target(&self, attachment: &Attachment) -> Result<BoxedTarget, reservation::Error> {
        let device = self.device_of(attachment).await.map_err(|error| reservation::Error::Failed(error.to_string()))?;
        if let Some(open) = &self.emulated_reservations {
            return Ok(open(&attachment.disk));
        }
        Ok(Box::new(blocking(move || BlockTarget::open(&device.path)).await?))
    }

    fn staged_epoch(&self, attachment: &Attachment, requested: i64) -> Option<i64> {
        let staged_volume = self.staged_under(attachment)?;
        let epoch = if staged_volume.is_without_epoch() { requested } else { staged_volume.epoch() };
        (self.released.get(&attachment.disk).ok()? < Some(epoch)).then_some(epoch)
    }

    fn is_protected(&self) -> bool {
        self.report.objects().borrow().as_ref().is_some_and(|object| object.spec.protected)
    }

    fn report(&self, disk: &DiskId, report: Option<ReservationReport>) {
        self.disks.set_reservation(disk, report);
    }

    async fn clean_up(&self, attachment: &Attachment) {
        let cleaned = async {
            let _lock = self.locks.take(&attachment.disk)?;
            let Some(staged_volume) = self.staged_under(attachment) else { return Ok(()) };
            kill::users_of(self, &staged_volume).await?;
            self.evict(&staged_volume).await
        };
        cleaned.await.unwrap_or_else(|error| warn!("the disk is not cleaned up yet: {error}"));
    }
}

/// Runs for ever, and serves the records' requests.
pub async fn follow_reservations(volumes: &std::sync::Arc<Volumes>) {
    let wake_when_protected = async {
        let mut objects = volumes.report.objects();
        while objects.changed().await.is_ok() {
            if volumes.is_protected() {
                volumes.reservations.wake();
            }
        }
    };
    if volumes.platform.has_reservations() {
        tokio::join!(volumes.reservations.follow(volumes.clone()), wake_when_protected);
    }
    std::future::pending().await
}
