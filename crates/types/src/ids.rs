//! Identities of disks, VMs and slots. Two spellings of one thing compare equal by construction.

use std::{fmt, sync::Arc};

macro_rules! folded_id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(Arc<str>);

        impl $name {
            /// Folds the case of `id`. The back end checks its syntax.
            pub fn new(id: &str) -> Self {
                Self(id.to_lowercase().into())
            }

            /// Takes `id` as it is, for an id that is canonical already or whose case matters.
            pub fn exact(id: &str) -> Self {
                Self(id.into())
            }

            pub fn as_str(&self) -> &str {
                &self.0
            }

            /// The last path segment.
            pub fn name(&self) -> &str {
                self.0.rsplit('/').next().unwrap_or_default()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&self.0)
            }
        }
    };
}

folded_id! {
    /// A cloud disk's canonical handle.
    DiskId
}

folded_id! {
    /// A VM's canonical address. A replacement VM can reuse it: see [`crate::Vm::unique_id`].
    VmId
}

/// A data-disk slot of one VM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Lun(u8);

impl Lun {
    pub const fn new(number: u8) -> Self {
        Self(number)
    }

    pub const fn number(self) -> u8 {
        self.0
    }

    /// Every LUN that a VM can have, lowest first.
    pub fn all() -> impl Iterator<Item = Self> {
        (0..64).map(Self)
    }
}

impl fmt::Display for Lun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
