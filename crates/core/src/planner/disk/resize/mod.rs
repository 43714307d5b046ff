//! The external-resizer's contract: a bound claim's requests become changes to the disk, and their outcome its status.
//!
//! The claim's status names a target before the disk is touched, and keeps it for as long as the outcome is uncertain.

mod draft;
mod expand;
mod modify;

use self::draft::PvcDraft;
use super::{disk_plan::DiskPlan, rules::DiskFacts};
use crate::plan::{Edit, Write};

/// An expansion's write to the claim goes before a modification's.
pub(super) fn plan_pvc(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>) {
    let Some(claim) = disk.pvc.as_deref().filter(|_| disk.config.sidecars.resizer) else { return };
    let Some(pv) = disk.pvs.iter().find(|pv| pv.meta.name == claim.pv) else { return };
    for rule in [expand::plan, modify::plan] {
        let mut draft = PvcDraft { claim, pv, status: claim.status.clone(), event: None, now: disk.now };
        rule(disk, out, &mut draft);
        if draft.status != claim.status {
            out.write(Write::edit(&claim.meta, Edit::PvcStatus(draft.status.into())).with_event(draft.event));
        }
    }
}
