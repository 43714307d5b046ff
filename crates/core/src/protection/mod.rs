//! Whether pods would survive the loss of their nodes. The planner, the controller's metric and `diskmoor protection` all
//! decide that here.
//!
//! [`obstacles`] says whether a pod's volumes can be fenced, and [`loss`] where the pod would then run.

mod loss;
pub mod obstacles;
mod survivors;
#[cfg(test)]
mod tests;

use std::fmt;

pub use self::loss::{Destination, Outcome, lose_nodes};
use crate::{
    objects::{Pod, Sharing},
    view::{
        DiskObjects, Review,
        options::{self, FailoverMode},
    },
};

macro_rules! gap_reasons {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// The kinds of [`Gap`].
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum GapReason { $($(#[$doc])* $name,)* }

        impl GapReason {
            pub const ALL: &[Self] = &[$(Self::$name,)*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$name => stringify!($name),)* }
            }
        }
    };
}

gap_reasons! {
    /// One of the pod's claims has no failover.
    FailoverOff,
    /// One of the pod's volumes cannot be fenced.
    CannotFence,
    /// The pod shares a disk with one that cannot be failed over.
    SharedWithOtherPod,
    /// No controller would replace the pod.
    NoOwner,
    /// The pod has more terms about other pods than are looked at, so it is unknown where it could run.
    TooManyTerms,
    /// The pod's successor could be put on the fenced node.
    ToleratesFence,
    /// No other node could run the pod.
    NoNode,
    ReplicaMissing,
    /// No node has a replica of each of the pod's disks.
    ReplicasSplit,
    /// The pod could not run on the node of its replicas.
    ReplicaMisplaced,
}

/// Something that a pod lacks to be protected.
#[derive(Clone, Debug, PartialEq)]
pub struct Gap {
    pub reason: GapReason,
    /// What is wrong, as a clause.
    pub cause: String,
    /// The one step that would change that, as a clause.
    pub remedy: String,
}

impl Gap {
    fn new(reason: GapReason, cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { reason, cause: cause.into(), remedy: remedy.into() }
    }
}

impl fmt::Display for Gap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.cause, self.remedy)
    }
}

/// A pod with its volumes.
pub struct PodVolumes<'a> {
    pub pod: &'a Pod,
    /// The pod's disks of our driver.
    pub disks: Vec<&'a DiskObjects>,
    /// The pod's other claims, as `namespace/name`.
    pub other_claims: Vec<(&'a str, Sharing)>,
}

impl<'a> PodVolumes<'a> {
    /// `disk_of` finds a claim's disk, and `sharing_of` describes a claim that has none.
    pub fn new(
        pod: &'a Pod,
        disk_of: impl Fn(&str) -> Option<&'a DiskObjects>,
        sharing_of: impl Fn(&str) -> Sharing,
    ) -> Self {
        let mut volumes = Self { pod, disks: Vec::new(), other_claims: Vec::new() };
        for claim in &pod.claims {
            match disk_of(claim) {
                Some(disk) if volumes.disks.iter().any(|known| known.id == disk.id) => {}
                Some(disk) => volumes.disks.push(disk),
                None => volumes.other_claims.push((claim, sharing_of(claim))),
            }
        }
        volumes
    }

    /// The disks that a failover has to fence.
    pub fn single_node_disks(&self) -> impl Iterator<Item = &'a DiskObjects> + Clone {
        self.disks.iter().copied().filter(|disk| !disk.is_multi_node())
    }

    /// Whether one of the pod's disks asks for failover, or has a value for it that cannot be read.
    pub fn asks_for_failover(&self) -> bool {
        self.single_node_disks().any(|disk| options::failover_mode(disk).map_or(true, FailoverMode::fences))
    }

    /// What to store about the pod, given what would become of it if its node were lost.
    pub fn review(&self, outcome: &Outcome) -> Review {
        let gap = if self.asks_for_failover() { outcome.gap() } else { outcome.replica_gap.as_ref() };
        let message = |gap: &Gap| {
            format!("Pod {} is not protected: {}. To change that, {}.", self.pod.meta.name, gap.cause, gap.remedy)
        };
        Review {
            pod: self.pod.meta.uid.clone(),
            is_protected: outcome.gap().is_none(),
            gap: gap.map(|gap| (gap.reason.name(), message(gap))),
        }
    }
}
