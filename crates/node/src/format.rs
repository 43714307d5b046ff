//! Decides whether a device is mounted as it is, formatted first, or refused.

use diskmoor_api::Content;

use crate::{filesystem::Filesystem, probe::Found};

#[derive(Debug, PartialEq)]
pub enum Plan {
    Keep(Filesystem),
    Make(Filesystem),
}

/// Why a device is not formatted. Each continues a sentence that begins with the device's path.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("holds {found}, but the volume asks for {wanted}; set the PersistentVolume's fsType to {found}")]
    OtherFilesystem { found: Filesystem, wanted: Filesystem },
    #[error(
        "holds {0}, which diskmoor neither mounts nor overwrites; use the volume in block mode or name a `partition`, \
         or, if its data is not needed, run mkfs on the device yourself"
    )]
    Signature(String),
    #[error(
        "has been in use but shows no filesystem, and is never formatted again; take a snapshot and repair it with \
         e2fsck or xfs_repair, or, if its data is not needed, run mkfs on the device yourself"
    )]
    Used,
    #[error(
        "shows no filesystem but is not blank, so it is not formatted; take a snapshot and repair it with e2fsck or \
         xfs_repair, or, if its data is not needed, run mkfs on the device yourself"
    )]
    NotBlank,
    #[error("has no filesystem, and a read-only volume is not formatted; mount it for writing once")]
    ReadOnly,
    #[error("has no filesystem, and the mount option directmount rules out formatting it; remove that option")]
    DirectMount,
}

/// A disk's history, from what its record says and whether this node has listed that record as opened.
pub fn history(recorded: Option<Content>, is_opened: bool, is_partition: bool) -> Option<Content> {
    match recorded {
        // The controller has yet to say so, or a restore of etcd has taken its word back.
        _ if is_opened => Some(Content::Used),
        // Somebody has partitioned it.
        Some(Content::Blank) if is_partition => None,
        recorded => recorded,
    }
}

pub fn decide(
    found: Found,
    content: Option<Content>,
    wanted: Option<Filesystem>,
    read_only: bool,
) -> Result<Plan, Refusal> {
    match (found, content) {
        // A signature counts even on a Blank disk: another driver, or a person, may have put it to use.
        (Found::Filesystem(found), _) => match wanted {
            Some(wanted) if !wanted.accepts(found) => Err(Refusal::OtherFilesystem { found, wanted }),
            _ => Ok(Plan::Keep(found)),
        },
        (Found::Signature(name), _) => Err(Refusal::Signature(name)),
        (_, Some(Content::Used)) => Err(Refusal::Used),
        (Found::Data | Found::UnfinishedFormat, None) => Err(Refusal::NotBlank),
        _ if read_only => Err(Refusal::ReadOnly),
        (Found::Zeros, None) | (_, Some(Content::Blank)) => Ok(Plan::Make(wanted.unwrap_or(Filesystem::Ext4))),
    }
}

#[cfg(test)]
mod tests {
    use super::{Content::*, Filesystem::*, *};

    #[test]
    fn only_zeros_of_unknown_history_and_blank_disks_without_a_signature_are_formatted() {
        let finds = [
            Found::Filesystem(Ext4),
            Found::Signature("swap".into()),
            Found::UnfinishedFormat,
            Found::Data,
            Found::Zeros,
        ];
        let mut formatted = Vec::new();
        for found in finds {
            for content in [None, Some(Blank), Some(Used)] {
                assert!(!matches!(decide(found.clone(), content, None, true), Ok(Plan::Make(_))));
                if decide(found.clone(), content, Some(Xfs), false) == Ok(Plan::Make(Xfs)) {
                    formatted.push((found.clone(), content));
                }
            }
        }
        let blank = |found| (found, Some(Blank));
        assert_eq!(
            formatted,
            [blank(Found::UnfinishedFormat), blank(Found::Data), (Found::Zeros, None), blank(Found::Zeros)]
        );
    }

    #[test]
    fn a_disk_that_this_node_has_opened_is_used_whatever_its_record_says() {
        for recorded in [None, Some(Blank), Some(Used)] {
            assert_eq!([true, false].map(|is_opened| history(recorded, is_opened, false)), [Some(Used), recorded]);
        }
        assert_eq!([true, false].map(|is_opened| history(Some(Blank), is_opened, true)), [Some(Used), None]);
    }

    #[test]
    fn a_filesystem_is_kept_unless_the_volume_asks_for_another_family() {
        let plan = |found, wanted| decide(Found::Filesystem(found), Some(Used), wanted, false);
        assert_eq!(plan(Btrfs, Some(Xfs)), Err(Refusal::OtherFilesystem { found: Btrfs, wanted: Xfs }));
        assert_eq!(plan(Xfs, None), Ok(Plan::Keep(Xfs)));
        assert_eq!(plan(Ext3, Some(Ext4)), Ok(Plan::Keep(Ext3)));
        assert_eq!(plan(Xfs, Some(Ext4)), Err(Refusal::OtherFilesystem { found: Xfs, wanted: Ext4 }));
    }
}
