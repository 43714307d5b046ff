//! The read-only rules of one disk. They answer questions about a [`DiskFacts`], and can add nothing to a plan.

mod cleanups;
mod content;
mod deletion;
mod desired_state;
mod direct;
mod hold;
mod late_detach;
mod plugin;
mod reservation;
mod vms;
mod writers;

use std::{ops::Deref, sync::LazyLock};

use diskmoor_api::keys;
use diskmoor_types::{Disk, NodeName};

use crate::{
    config::Config,
    objects::AzVolume,
    planner::{
        builder::{Flow, Stop},
        now::Now,
        volume_attachment_status::Attacher,
    },
    reason::{self, Blocked, Reason},
    view::{DiskObjects, DiskView, Pending, Round, options},
};

pub(in crate::planner) use self::{
    desired_state::{DesiredState, Unstaged},
    direct::{ASK_AFTER, MAX_WAIT_FOR_UNMOUNT},
    hold::LONGEST_HOLD,
    plugin::REPLY_TIMEOUT,
    reservation::holder,
};

/// All that a disk's rules may read. It dereferences to the disk's objects.
pub(in crate::planner) struct DiskFacts<'a> {
    pub objects: &'a DiskObjects,
    pub pending: &'a Pending,
    pub round: &'a Round,
    pub config: &'a Config,
    pub now: Now,
    pub attacher: Attacher,
    /// A Primary whose pod has gone stays attached, as a replica.
    pub keeps_warm: bool,
}

impl Deref for DiskFacts<'_> {
    type Target = DiskObjects;

    fn deref(&self) -> &DiskObjects {
        self.objects
    }
}

impl<'a> DiskFacts<'a> {
    pub fn new(view: &'a DiskView, config: &'a Config, now: Now) -> Self {
        Self::of_parts(&view.objects, &view.pending, &view.round, config, now)
    }

    /// The facts of a disk as the cache alone shows them.
    pub fn of_objects(objects: &'a DiskObjects, config: &'a Config, now: Now) -> Self {
        static NOTHING: LazyLock<(Pending, Round)> = LazyLock::new(Default::default);
        Self::of_parts(objects, &NOTHING.0, &NOTHING.1, config, now)
    }

    fn of_parts(
        objects: &'a DiskObjects,
        pending: &'a Pending,
        round: &'a Round,
        config: &'a Config,
        now: Now,
    ) -> Self {
        let mut disk =
            Self { objects, pending, round, config, now, attacher: Attacher::new(config, now), keeps_warm: false };
        disk.keeps_warm = objects.replicas().and_then(|replicas| replicas.max_shares).is_some_and(|shares| shares > 1)
            && !round.handing_back
            && disk.replica_obstacle().is_none()
            && options::wants_replicas(objects);
        disk
    }

    /// Whether the node plugin uses a disk only as a Primary.
    pub fn has_roles(&self) -> bool {
        self.config.capabilities.roles
    }

    pub fn attaches_by_publish(&self) -> bool {
        self.config.capabilities.attaches_by_publish()
    }

    /// The disk's handle as its objects or a CSI caller spell it.
    pub fn spelled_handle(&self) -> &'a str {
        let called = self.pending.csi_calls.first().map(|call| call.handle.as_str());
        self.objects.handle().or(called).unwrap_or(self.objects.id.as_str())
    }

    /// The disk as the cloud has just shown it, if it was read and exists.
    pub fn observed_disk(&self) -> Option<&'a Disk> {
        self.pending.observation.as_ref()?.found_disk()
    }

    pub fn suspects_drift_on(&self, node: &NodeName) -> bool {
        self.pending.suspected_drift.contains(node)
    }

    /// The AzVolume that takes new grants.
    pub fn volume_for_grants(&self) -> Flow<&'a AzVolume> {
        match (self.objects.volumes.first(), &self.round.create_refusal) {
            _ if self.is_being_provisioned() => Err(Stop::AfterOtherRule),
            (Some(volume), _) if volume.meta.deleting || volume.meta.has_finalizer(keys::VOLUME_FINALIZER) => {
                Ok(volume)
            }
            (None, Some(refusal)) => Err(Blocked::new(Reason::VolumeUnavailable, refusal).into()),
            // The AzVolume's own rule creates it, or adds its finalizer.
            _ => Err(Stop::AfterOtherRule),
        }
    }

    /// Whether the AzVolume still holds the request for the disk. Until then only provisioning writes it.
    pub fn is_being_provisioned(&self) -> bool {
        self.volumes.iter().any(|volume| volume.provisioning.is_some())
    }

    /// Passes unless an AzVolume shows a resize or a modification as running.
    pub fn check_not_changing(&self) -> Flow {
        if self.volumes.iter().any(|volume| volume.is_changing()) {
            Err(Blocked::disk_changing().into())
        } else {
            Ok(())
        }
    }

    /// Why the volume cannot have replicas, as a clause with the cause and the remedy.
    pub fn replica_obstacle(&self) -> Option<String> {
        if !self.has_roles() {
            return Some(format!("{}; remove the request", reason::NO_ROLES));
        }
        if self.is_multi_node() {
            return Some("every node may write to a multi-node volume, so it needs none; remove the request".into());
        }
        // Whoever asks for the disk to be shared gives up what only an unshared one has.
        let is_shared_in_place = options::max_shares(self).is_ok_and(|it| it.is_some_and(|request| request.shares > 1))
            || self.status().is_some_and(|status| status.max_shares > Some(1))
            || self
                .attribute_classes
                .values()
                .any(|class| class.keys().any(|key| key.eq_ignore_ascii_case("maxShares")));
        self.sources()
            .filter(|_| !is_shared_in_place)
            .find_map(|it| self.config.backend.sharing_obstacle(&it.attributes))
    }

    /// Whether an inline volume that names the disk has been refused on `node`.
    pub fn has_refused_inline_on(&self, node: &NodeName) -> bool {
        self.refused_inline.iter().any(|attachment| attachment.node == *node)
    }
}
