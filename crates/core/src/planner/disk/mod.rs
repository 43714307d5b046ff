//! The planner of one disk, which decides all of that disk's objects together.
//!
//! [`rules`] answers questions about the disk and changes nothing. Every other module adds to the [`DiskPlan`].

mod attachment;
mod az_volume;
mod change;
mod contention;
mod csi_requests;
mod dangling;
mod direct;
mod disk_plan;
pub(super) mod epochs;
mod grants;
mod history;
mod migration;
mod observe;
mod orphaned;
mod protection;
mod reclaim;
mod release;
pub(super) mod replicas;
mod reservation;
mod resize;
pub(super) mod rules;
mod shares;
mod volume_attachment;

use self::{disk_plan::DiskPlan, rules::DiskFacts};
use super::{inline, now::Now, snapshots};
use crate::{config::Config, plan::Plan, view::DiskView};

/// Runs the disk's rules in their order of priority.
///
/// The order matters in three ways. Of two writes to one object the earlier is made, and the later is postponed. The first
/// rule to want the disk's one cloud operation gets it. And a later rule can read what an earlier one has decided.
pub(super) fn plan(view: &DiskView, config: &Config, now: Now) -> Plan {
    let disk = DiskFacts::new(view, config, now);
    let mut out = DiskPlan::new(view, config, now);

    // A refused inline volume is in no other rule's view, so its place does not matter.
    inline::refuse(&disk, &disk.attacher, &mut out);
    // Attaches and detaches get the operation slot before anything else, since pods wait for them. They also ask for grants.
    attachment::plan_all(&disk, &mut out);
    // Dangling attachments are judged by what the cloud has shown, and must not displace a write to a record that is wanted.
    dangling::clear(&disk, &mut out);
    // The claim's requests decide which changes the disk needs.
    resize::plan_pvc(&disk, &mut out);
    shares::plan(&disk, &mut out);
    // Replicas are released for a change that needs a detach, and their deletion outranks any other write to their records.
    let replicas = replicas::plan(&disk, &mut out);
    // The AzVolume has one write, which stores the grants, changes and replicas that the rules above have decided.
    az_volume::plan_all(&disk, &mut out, replicas);
    // A VolumeAttachment is never told to use a record that this same plan makes unusable.
    volume_attachment::plan_all(&disk, &mut out);
    // In direct mode pods get their records here. Any write to a VolumeAttachment goes before the deletion of one that is left.
    direct::plan_all(&disk, &mut out);
    // A VolumeAttachment that Kubernetes has lost track of is deleted only in a round with no other write to it.
    orphaned::delete_unused(&disk, &mut out);
    // A PersistentVolume's finalizers can wait a round for its other writes.
    reclaim::protect_pvs(&disk, &mut out);
    // A snapshot is cut only if nothing above has started an operation on the disk.
    let is_idle = out.await_idle_disk(&disk).and_then(|()| disk.check_not_changing());
    snapshots::plan_all(&disk.snapshots, &disk.pending.snapshot_calls, is_idle, config, now, &mut out);
    disk.attacher.release_pvs(&mut out, &disk);
    // A CSI caller is refused only once the rest of the plan has nothing left to try.
    csi_requests::plan_all(&disk, &mut out);
    // Nothing waits for the mark on a protected node, so it takes a round that has no other write.
    protection::mark_node(&disk, &mut out);

    out.finish(view, config)
}
