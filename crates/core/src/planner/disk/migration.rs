//! Shows how far the cloud has converted a disk to another type, by the label and the events of the upstream driver.

use std::time::Duration;

use diskmoor_api::{AzVolumeStatus, Migration};

use super::{disk_plan::DiskPlan, observe, rules::DiskFacts};
use crate::{
    names,
    objects::{Kind, Meta},
    plan::{Event, MetadataPatch},
};

const POLL: Duration = Duration::from_secs(30);
/// An event reports each multiple of this many percent.
const STEP: u8 = 20;
const COMPLETE: u8 = 100;

/// Whether a PersistentVolume shows a migration as running. The upstream driver may have begun it.
pub(super) fn is_labelled(disk: &DiskFacts<'_>) -> bool {
    disk.config.sidecars.resizer && disk.pvs.iter().any(|pv| pv.is_migrating)
}

/// Takes the migration in `status`, which is the AzVolume's next status, one step on.
pub(super) fn report(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, status: &mut AzVolumeStatus) {
    let inherited = is_labelled(disk).then_some(Migration { percent: Some(0) });
    // Beside the stock sidecars, claims and PersistentVolumes are theirs to write.
    status.migration = status.migration.or(inherited).filter(|_| disk.config.sidecars.resizer);
    let Some(migration) = &mut status.migration else { return };
    set_labels(disk, out, migration.percent != Some(COMPLETE));
    match migration.percent {
        None => {
            migration.percent = Some(0);
            emit(
                disk,
                out,
                "SKUMigrationStarted",
                "The cloud is converting the disk to its new type. It can be used meanwhile.",
            );
        }
        Some(COMPLETE) if is_labelled(disk) => {}
        Some(COMPLETE) => status.migration = None,
        Some(reported) => {
            out.requeue_after(POLL);
            match observe::disk_alone(disk, out).map(|found| found.map(|found| found.copy_percent)) {
                Ok(Some(Some(percent))) if percent / STEP > reported / STEP => {
                    migration.percent = Some(percent);
                    emit(disk, out, "SKUMigrationProgress", &format!("The disk is {percent}% converted."));
                }
                Ok(Some(None)) => {
                    migration.percent = Some(COMPLETE);
                    emit(disk, out, "SKUMigrationCompleted", "The disk is converted to its new type.");
                }
                // The disk has been deleted.
                Ok(None) => migration.percent = Some(COMPLETE),
                Ok(Some(Some(_))) | Err(_) => {}
            }
        }
    }
}

fn set_labels(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, is_running: bool) {
    for pv in disk.pvs.iter().filter(|pv| pv.is_migrating != is_running) {
        let mut patch = MetadataPatch::default();
        if is_running {
            patch.labels.insert(names::MIGRATION_IN_PROGRESS.into(), "true".into());
        } else {
            patch.dropped_labels.push(names::MIGRATION_IN_PROGRESS);
        }
        out.patch(Kind::Pv, &pv.meta, patch);
    }
}

fn emit(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>, reason: &'static str, message: &str) {
    for claim in disk.pvs.iter().filter_map(|pv| pv.claim.as_ref()) {
        out.emit(Kind::Pvc, &Meta::named(&claim.key(), claim.uid.clone()), Event::normal(reason, message));
    }
}
