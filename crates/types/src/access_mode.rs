//! CSI's access modes.

use std::fmt::Debug;

use serde::{Deserialize, Serialize};

/// How many nodes and pods may use a volume at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AccessMode {
    SingleNodeWriter,
    SingleNodeReaderOnly,
    MultiNodeReaderOnly,
    MultiNodeSingleWriter,
    MultiNodeMultiWriter,
    SingleNodeSingleWriter,
    SingleNodeMultiWriter,
    /// A number that CSI does not define, as in an AzVolume written by hand. It allows one node.
    Unknown(i32),
}

impl Default for AccessMode {
    fn default() -> Self {
        Self::Unknown(0)
    }
}

impl AccessMode {
    /// The modes in the order of their numbers, from 1.
    const DEFINED: [Self; 7] = [
        Self::SingleNodeWriter,
        Self::SingleNodeReaderOnly,
        Self::MultiNodeReaderOnly,
        Self::MultiNodeSingleWriter,
        Self::MultiNodeMultiWriter,
        Self::SingleNodeSingleWriter,
        Self::SingleNodeMultiWriter,
    ];

    pub fn from_number(number: i32) -> Self {
        (1..).zip(Self::DEFINED).find(|(defined, _)| *defined == number).map_or(Self::Unknown(number), |(_, mode)| mode)
    }

    /// The mode's number in CSI, which is also how an AzVolume stores it.
    pub fn number(self) -> i32 {
        match self {
            Self::Unknown(number) => number,
            _ => (1..).zip(Self::DEFINED).find(|(_, mode)| *mode == self).map_or(0, |(number, _)| number),
        }
    }

    /// The mode that the sidecars send for one of Kubernetes' access modes, such as `ReadWriteOnce`.
    pub fn from_kubernetes(mode: &str) -> Self {
        match mode {
            "ReadWriteMany" => Self::MultiNodeMultiWriter,
            "ReadOnlyMany" => Self::MultiNodeReaderOnly,
            "ReadWriteOncePod" => Self::SingleNodeSingleWriter,
            _ => Self::SingleNodeMultiWriter,
        }
    }

    /// Whether the mode asks for several nodes, which the volume may not allow.
    pub fn spans_nodes(self) -> bool {
        matches!(self, Self::MultiNodeReaderOnly | Self::MultiNodeSingleWriter | Self::MultiNodeMultiWriter)
    }

    /// Whether several nodes may be Primary at once. Two kernels that mount one ordinary filesystem corrupt it, so that
    /// takes `shareable` data: a raw block volume, or a filesystem made for sharing.
    pub fn is_multi_node(self, shareable: bool) -> bool {
        shareable && matches!(self, Self::MultiNodeReaderOnly | Self::MultiNodeMultiWriter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_mode_has_its_number_in_csi_and_any_other_number_survives() {
        assert_eq!([AccessMode::SingleNodeWriter.number(), AccessMode::MultiNodeMultiWriter.number()], [1, 5]);
        assert!((-1..10).all(|number| AccessMode::from_number(number).number() == number));
    }
}
