//! Growing a disk, and changing its type or its performance.

use super::{Disk, Model, OperationId, Work, disk::check_spec};
use crate::{ArmError, Caching, DiskSku, DiskSpec, id::Id};

/// The size above which all but Premium v2 and Ultra disks are stored in another way.
const LARGE_GIB: u32 = 4096;
/// The tiers of Premium SSD, each with the largest disk that it can serve.
const TIERS: [(&str, u32); 14] = [
    ("P1", 4),
    ("P2", 8),
    ("P3", 16),
    ("P4", 32),
    ("P6", 64),
    ("P10", 128),
    ("P15", 256),
    ("P20", 512),
    ("P30", 1024),
    ("P40", 2048),
    ("P50", 4096),
    ("P60", 8192),
    ("P70", 16_384),
    ("P80", 32_767),
];

fn serves(tier: &str, size_gib: u32) -> bool {
    let fits = |largest: u32| size_gib <= largest && (largest > LARGE_GIB) == (size_gib > LARGE_GIB);
    TIERS.iter().any(|(name, largest)| *name == tier && fits(*largest))
}

pub(super) fn check_performance(spec: &DiskSpec) -> Result<(), ArmError> {
    if spec.tier.as_ref().is_some_and(|tier| !spec.sku.is_premium_ssd() || !serves(tier, spec.size_gib)) {
        return Err(ArmError::invalid("disk.tier", "The tier is not valid for a disk of this type and size."));
    }
    let (iops, mbps) = match spec.sku {
        DiskSku::PremiumV2Lrs => (3000..=(spec.size_gib * 500).clamp(3000, 80_000), 125..=1200),
        DiskSku::UltraSsdLrs => (spec.size_gib.max(100)..=(spec.size_gib * 1000).min(400_000), 1..=10_000),
        _ if spec.iops.or(spec.mbps).is_none() => return Ok(()),
        _ => {
            let message = "IOPS and throughput can be set only on UltraSSD_LRS and PremiumV2_LRS disks.";
            return Err(ArmError::invalid("disk.diskIOPSReadWrite", message));
        }
    };
    for (name, value, range) in [("diskIOPSReadWrite", spec.iops, iops), ("diskMBpsReadWrite", spec.mbps, mbps)] {
        if let Some(value) = value.filter(|value| !range.contains(value)) {
            let message = format!(
                "The value {value} of parameter disk.{name} is not valid. The supported range for a disk of size {} \
                 GB is between {} and {}.",
                spec.size_gib,
                range.start(),
                range.end()
            );
            return Err(ArmError::new(400, "BadRequest", message));
        }
    }
    Ok(())
}

impl Model {
    /// Returns no operation where nothing changes.
    pub fn change_disk(&mut self, id: &Id, mut spec: DiskSpec) -> Result<Option<OperationId>, ArmError> {
        let disk = self.disk(id)?;
        // A tier that the disk outgrows gives way to that of its new size.
        if spec.tier == disk.spec.tier {
            spec.tier.take_if(|tier| !spec.sku.is_premium_ssd() || !serves(tier, spec.size_gib));
        }
        self.check_change(disk, &spec)?;
        let needs_work = disk.failed || disk.spec != spec;
        Ok(needs_work.then(|| self.start_disk_operation(id, Work::ChangeDisk(spec))))
    }

    pub(super) fn finish_change(&mut self, id: &Id, spec: &DiskSpec) {
        let Some(disk) = self.disks.get_mut(id) else { return };
        if disk.spec.sku != spec.sku && spec.sku == DiskSku::PremiumV2Lrs {
            disk.completion = Some(if self.options.hold_copies { 0.0 } else { 100.0 });
        }
        if disk.spec.size_gib != spec.size_gib {
            self.spoil_pending_snapshots(id);
        }
        self.add_disk(spec.clone());
    }

    pub(super) fn check_change(&self, disk: &Disk, new: &DiskSpec) -> Result<(), ArmError> {
        let old = &disk.spec;
        if disk.operation.is_some() {
            return Err(ArmError::operation_in_progress());
        }
        if old.zone != new.zone {
            return Err(ArmError::immutable("zones"));
        }
        if old.source != new.source {
            return Err(ArmError::immutable("creationData"));
        }
        if new.size_gib < old.size_gib {
            return Err(ArmError::new(400, "InvalidResizeWithName", "The size of a disk can only be increased."));
        }
        if old.sku != new.sku && (old.sku.is_tunable() || new.sku == DiskSku::UltraSsdLrs) {
            let [from, to] = [old.sku, new.sku].map(|sku| serde_json::json!(sku).to_string().replace('"', "'"));
            let message = format!("Changing a disk's account type from {from} to {to} is not supported.");
            return Err(ArmError::new(400, "OperationNotAllowed", message));
        }
        check_spec(new)?;
        if old != new && self.running.values().any(|operation| operation.work.moves(&disk.id)) {
            return Err(ArmError::disk_in_use(disk.id.as_str()));
        }
        self.check_quota(new.size_gib - old.size_gib)?;
        if old.max_shares != new.max_shares {
            self.check_unheld(disk)?;
        }
        self.check_online(disk, new)
    }

    /// The limits for a disk that a VM holds, unless that VM is deallocated.
    fn check_online(&self, disk: &Disk, new: &DiskSpec) -> Result<(), ArmError> {
        let deallocated = |vm: &Id| self.vms.get(vm).is_some_and(|vm| vm.power.is_deallocated());
        let Some(holder) = self.owners(disk).into_iter().find(|owner| !deallocated(&owner.vm)) else { return Ok(()) };
        let old = &disk.spec;
        let listed = self.vms.get(&holder.vm).and_then(|vm| vm.entry(&disk.id));
        if new.size_gib >= LARGE_GIB && listed.is_some_and(|entry| entry.caching != Caching::None) {
            let message = "Only Disk CachingType 'None' is supported for disk with size greater than 4095 GB.";
            return Err(ArmError::new(400, "BadRequest", message));
        }
        let change = if old.sku != new.sku {
            "change the account type of"
        } else if disk.is_shared() && old.size_gib != new.size_gib {
            let error = ArmError::only_while_detached("resize", disk.id.as_str(), &holder.uri);
            return Err(error.inner_code("LiveResizeSharedDiskNotAllowed"));
        } else if disk.is_shared() && old.tier != new.tier {
            "change the tier of"
        } else if !old.sku.is_tunable() && old.size_gib <= LARGE_GIB && new.size_gib > LARGE_GIB {
            let message = format!("A disk that is in use cannot be expanded beyond {LARGE_GIB} GB.");
            return Err(ArmError::new(409, "InvalidResizeForLargeDisks", message));
        } else {
            return Ok(());
        };
        Err(ArmError::only_while_detached(change, disk.id.as_str(), &holder.uri))
    }

    pub(super) fn check_quota(&self, more_gib: u32) -> Result<(), ArmError> {
        let Some(limit) = self.options.disk_quota_gib.filter(|_| more_gib > 0) else { return Ok(()) };
        let used = self.disks.values().map(|disk| u64::from(disk.spec.size_gib)).sum();
        let more = u64::from(more_gib);
        if used + more > limit { Err(ArmError::quota_exceeded(limit, used, more)) } else { Ok(()) }
    }
}
