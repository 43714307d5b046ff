//! Safeguards that a test can take out, to show that the checks would notice. A release build has no way to.

use std::fmt::Debug;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Safeguard {
    /// A failover waits until the cloud confirms that the node cannot write.
    Fence,
    /// A VM that the cloud does not find is gone only once the disk has stopped naming it.
    DiskConfirmsVmGone,
    /// Silence counts only while the watch of Leases is up to date.
    CurrentWatch,
    /// Nodes' silences are compared by the controller's clock.
    OwnClock,
    /// Unanswered probes count only if the node answered them until its last heartbeat.
    WorkingProbes,
    /// Unanswered probes do not count while the cloud has announced a freeze of the VM.
    AnnouncedFreeze,
    /// A node takes a persistent reservation only from an earlier epoch.
    ReservationEpoch,
    /// A reservation counts as taken only once a read has shown it.
    ReadBack,
    /// A preempt aborts the victim's queued writes. The models of disks have this switch, since diskmoor has no plain preempt.
    Abort,
    /// A reservation is neither released nor left to a detach while a VM that it fences has the disk.
    KeptReservation,
    /// Probes alone fence a node only if a replica's plugin gets no answer either.
    SecondObserver,
    /// A Primary is demoted in place only on its plugin's word that it has released the disk.
    UnstageEvidence,
    /// In direct mode, a disk that no pod asks for any more stays until its plugin has released it.
    DirectRelease,
    /// Nobody mounts a disk while another node that has it attached may have it mounted.
    Contention,
    /// A disk is not detached in one Node's name from a VM that another Node uses it on.
    SameVm,
    /// A disk that the node's plugin finds open is not detached as dangling.
    OpenDevice,
    /// A detach that overrides a use keeps the disk's LUN from other disks until the node is clean.
    ReservedLun,
    /// A disk is let go only after its objects were read from the API server.
    FreshRead,
    /// A node's need for the disk holds a detach or a demotion back.
    RequiredOnNode,
    /// The right to write is given only while nothing shows another writer.
    SoleWriter,
    /// The watches list again after an outage of the API server or a restore of etcd.
    Relist,
    /// A reply counts only if its request was sent after the last list began.
    ReplySinceList,
    /// A record's Blocked condition is rewritten only so often.
    FewRewordings,
    /// A disk that a VM lists is not taken for attached.
    ProofOfAttach,
    /// A disk that a VM was told to drop is not taken for detached.
    ProofOfDetach,
    /// A disk that nothing in the cluster names is left alone.
    Ownership,
    /// A copy is never called blank.
    CopyHasData,
    /// A deletion outwaits an unanswered request to create the disk.
    LateCreate,
    /// For a day after an unanswered request to create a disk, a disk that it makes late is looked for.
    LateDiskSearch,
    /// A disk returns to a VM only once an unanswered request to detach it from there can no longer land.
    LateDetach,
    /// A VolumeSnapshot is read afresh before its content is let go.
    SnapshotInUse,
    /// A wait is written down.
    Explanation,
}

#[cfg(debug_assertions)]
thread_local! {
    static REMOVED: std::cell::Cell<Option<Safeguard>> = const { std::cell::Cell::new(None) };
}

impl Safeguard {
    #[cfg(not(debug_assertions))]
    pub const fn stands(self) -> bool {
        true
    }

    #[cfg(debug_assertions)]
    pub fn stands(self) -> bool {
        REMOVED.get() != Some(self) && !(cfg!(feature = "no-fence") && self == Self::Fence)
    }

    /// Runs `work` without this safeguard, on this thread alone.
    #[cfg(debug_assertions)]
    pub fn removed_for<T>(self, work: impl FnOnce() -> T) -> T {
        let before = REMOVED.replace(Some(self));
        let result = work();
        REMOVED.set(before);
        result
    }
}
