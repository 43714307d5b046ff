//! How far a handback to the upstream driver has come. It is stored on diskmoor's own Lease, so that every
//! controller reads it before it can act.

use std::fmt::Debug;

use k8s_openapi::api::coordination::v1::Lease;

/// The stage of a handback. The command writes each stage by compare-and-swap, except that a live holder of the Lease
/// begins the pause, and ends one that is abandoned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HandbackStage {
    /// The leader works as ever, but releases every replica and places none.
    Draining,
    /// The leader is asked to stop, so that the objects can be judged at rest.
    Pausing,
    /// The leader starts nothing and writes no object. It keeps the Leases, and so keeps the upstream driver out.
    Paused,
    /// No controller takes any Lease.
    Released,
}

impl HandbackStage {
    pub const ANNOTATION: &str = "diskmoor.io/handback";
    /// An annotation that `diskmoor handback` keeps changing during the pause. If it stays the same, the controller resumes.
    pub const HEARTBEAT: &str = "diskmoor.io/handback-pulse";
    const ALL: [Self; 4] = [Self::Draining, Self::Pausing, Self::Paused, Self::Released];

    pub fn name(self) -> &'static str {
        match self {
            Self::Draining => "draining",
            Self::Pausing => "pausing",
            Self::Paused => "paused",
            Self::Released => "released",
        }
    }

    pub fn of(lease: &Lease) -> Option<Self> {
        let value = lease.metadata.annotations.as_ref()?.get(Self::ANNOTATION)?;
        Self::ALL.into_iter().find(|stage| stage.name() == value)
    }

    /// Puts the stage in the Lease. `None` calls the handback off.
    pub fn store(stage: Option<Self>, lease: &mut Lease) {
        let annotations = lease.metadata.annotations.get_or_insert_default();
        annotations.remove(Self::HEARTBEAT);
        match stage {
            Some(stage) => annotations.insert(Self::ANNOTATION.into(), stage.name().into()),
            None => annotations.remove(Self::ANNOTATION),
        };
    }
}
