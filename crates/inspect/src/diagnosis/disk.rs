//! A disk that is asked about by its own name, or by that of its record, its AzVolume or its VolumeAttachment.

use super::{Diagnosis, conclude};
use crate::{
    facts::Disk,
    finding::{Finding, Kind, Object, Verdict},
};

impl Diagnosis<'_> {
    /// The findings for a disk, or for one of the objects that stand for a disk.
    pub fn disk_object(&self, object: &Object) -> Vec<Finding> {
        if let Some(home) = self.facts.misplaced.get(&object.key()) {
            let message = format!("The controller reads only namespace {home}, so nothing acts on {object}.");
            let finding = Finding::new(Verdict::Stuck, "WrongNamespace", object.clone(), message);
            return vec![finding.advise(format!("Create it in namespace {home}, and delete this one."))];
        }
        if let Some((namespace, volume)) = self.facts.provisioning_named(object) {
            let claim =
                volume.provisioning.as_ref().map(|it| Kind::PersistentVolumeClaim.keyed(&it.request.claim_key()));
            return vec![self.provisioning(namespace, volume, claim.as_ref().unwrap_or(object))];
        }
        let Some(disk) = self.facts.disks_named(object).into_iter().next() else { return self.without_disk(object) };
        let records = disk.view.records.iter().filter(|_| object.kind == Kind::AzVolumeAttachment);
        let own = records.filter(|record| record.meta.name == object.name).find_map(|record| self.record(disk, record));
        // A record's own trouble comes first, unless it follows from that of its node.
        match own.filter(|_| self.facts.is_ours(&disk.driver) && self.trouble_of_users(disk).is_empty()) {
            Some(own) => conclude(self.under(&disk.driver, object, Some(own)), None),
            None => self.whole_disk(disk, object),
        }
    }

    fn whole_disk(&self, disk: &Disk, object: &Object) -> Vec<Finding> {
        match disk.view.pvs.first().and_then(|pv| self.facts.pvs.get(&pv.meta.name)) {
            Some(pv) => self.pv(pv),
            None => {
                let pods = self
                    .facts
                    .pods
                    .values()
                    .filter(|pod| self.facts.inline_disks(pod).any(|inline| std::ptr::eq(inline, disk)));
                let findings = pods.flat_map(|pod| self.pod(pod)).filter(|finding| finding.verdict.holds_up());
                self.with_disk(findings.collect(), disk, object)
            }
        }
    }

    /// The findings for an object that exists, and names no disk. There are none if what names it could not be read.
    fn without_disk(&self, object: &Object) -> Vec<Finding> {
        match object.kind {
            Kind::AzVolume if self.facts.saw(Kind::AzVolume) => {
                let message = "It names no disk: no attachment has used it yet, or its disk has been deleted.";
                vec![Finding::new(Verdict::Healthy, "NoDisks", object.clone(), message)]
            }
            Kind::VolumeAttachment if self.facts.saw(Kind::PersistentVolume) && self.facts.saw(object.kind) => {
                let message = format!("{object} names a PersistentVolume that does not exist.");
                let finding = Finding::new(Verdict::Stuck, "VolumeMissing", object.clone(), message);
                vec![finding.advise("Create that PersistentVolume, with the handle of its disk.")]
            }
            _ => Vec::new(),
        }
    }
}
