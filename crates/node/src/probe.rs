//! Reads a device to learn what is on it. A failed read is an error, and never "nothing".

use std::{
    fs::File,
    io::{self, Seek, SeekFrom},
    ops::Range,
    os::unix::fs::FileExt,
    path::Path,
};

use crate::{
    error::{Error, Result},
    filesystem::Filesystem,
    tool::{Tool, blocking},
};

const MIB: u64 = 1 << 20;
/// Partition tables, RAID and volume managers keep their labels this close to an end.
const EDGE: u64 = 4 * MIB;
/// `sb_inprogress`, which mkfs.xfs sets first and clears last. mke2fs writes its signature last instead.
const XFS_UNFINISHED_AT: usize = 126;

#[derive(Clone, Debug, PartialEq)]
pub enum Found {
    Filesystem(Filesystem),
    /// A partition table, an encrypted volume, a filesystem that we do not mount, or the like.
    Signature(String),
    /// What an interrupted mkfs.xfs leaves.
    UnfinishedFormat,
    /// The device has no signature, but not zeros either.
    Data,
    /// Zeros at both ends and wherever a filesystem keeps a spare superblock.
    Zeros,
}

pub async fn probe(device: &Path) -> Result<Found> {
    let unreadable = |cause: String| Error::Unreadable { device: device.into(), cause };
    // blkid answers a read error as it does a blank disk. So we read first, and keep the device open so that it
    // is served the same bytes from the cache.
    let path = device.to_owned();
    let (file, size, head) = blocking(move || open(&path)).await.map_err(|error| unreadable(error.to_string()))?;
    let blkid = Tool::new("blkid", &["--probe", "--output", "export"]).arg(device).output().await?;
    let value = |key: &str| blkid.stdout.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('='));
    match (blkid.status.code(), value("TYPE"), value("PTTYPE")) {
        (Some(0), Some("xfs"), _) if head.get(XFS_UNFINISHED_AT) == Some(&1) => Ok(Found::UnfinishedFormat),
        (Some(0), Some(name), _) => {
            Ok(Filesystem::named(name).map_or_else(|| Found::Signature(name.into()), Found::Filesystem))
        }
        (Some(0), None, Some(table)) => Ok(Found::Signature(format!("a {table} partition table"))),
        (Some(8), ..) => Ok(Found::Signature("several signatures".into())),
        // For an empty partition it succeeds, and describes the table's entry.
        (Some(0 | 2), None, None) if blkid.stderr.is_empty() => {
            blocking(move || sample(&file, size)).await.map_err(|error| unreadable(error.to_string()))
        }
        _ => Err(unreadable(format!("blkid ended with {}", blkid.summary_line()))),
    }
}

fn open(path: &Path) -> io::Result<(File, u64, Vec<u8>)> {
    let mut file = File::open(path)?;
    let size = file.seek(SeekFrom::End(0))?;
    if size == 0 {
        return Err(io::Error::other("its size is zero"));
    }
    let head = read(&file, 0..size.min(MIB))?;
    Ok((file, size, head))
}

/// Reads every place, also after the answer is known: a device is formatted only if all of them can be read.
fn sample(file: &File, size: u64) -> io::Result<Found> {
    let mut found = Found::Zeros;
    for place in places(size) {
        let bytes = read(file, place)?;
        if bytes != vec![0; bytes.len()] {
            found = Found::Data;
        }
    }
    Ok(found)
}

fn places(size: u64) -> impl Iterator<Item = Range<u64>> {
    let edges = [0..EDGE, size.saturating_sub(EDGE)..size];
    // A group has as many blocks as one block has bits.
    let ext =
        [1024, 2048, 4096].into_iter().flat_map(|block| [1, 3, 5, 7, 9, 25, 27, 49].map(|n| n * 8 * block * block));
    let btrfs = [64 * MIB, 256 << 30];
    // XFS divides a disk evenly into groups of at most 1 TiB, give or take some rounding.
    let xfs = [size / 32, size / 16, size / 8, size / 4, size / 2, size / 4 * 3, 1 << 40];
    let exact = ext.chain(btrfs).map(|start| start..start + 4096);
    let rough = xfs.map(|middle| middle.saturating_sub(MIB / 2)..middle + MIB / 2);
    let all = edges.into_iter().chain(exact).chain(rough);
    all.map(move |place| place.start..place.end.min(size)).filter(|place| !place.is_empty())
}

fn read(file: &File, place: Range<u64>) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; (place.end - place.start) as usize];
    file.read_exact_at(&mut bytes, place.start)?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use tempfile::NamedTempFile;

    use super::*;

    const SIZE: u64 = 600 * MIB;

    fn image() -> NamedTempFile {
        let image = NamedTempFile::new().unwrap();
        image.as_file().set_len(SIZE).unwrap();
        image
    }

    #[tokio::test]
    async fn one_byte_at_either_end_or_at_a_spare_superblock_is_data() {
        assert_eq!(probe(image().path()).await.unwrap(), Found::Zeros);
        for offset in [0, EDGE - 1, SIZE - 1, 8 * MIB + 1024, 128 * MIB, SIZE / 4] {
            let image = image();
            image.as_file().write_all_at(&[1], offset).unwrap();
            assert_eq!(probe(image.path()).await.unwrap(), Found::Data, "at {offset}");
        }
    }

    #[tokio::test]
    async fn ext4_is_recognised_and_is_still_data_with_both_ends_erased() {
        let image = image();
        Filesystem::Ext4.make(image.path()).await.unwrap();
        assert_eq!(probe(image.path()).await.unwrap(), Found::Filesystem(Filesystem::Ext4));
        for offset in [0, SIZE - EDGE] {
            image.as_file().write_all_at(&vec![0; EDGE as usize], offset).unwrap();
        }
        assert_eq!(probe(image.path()).await.unwrap(), Found::Data);
    }

    #[tokio::test]
    async fn a_signature_that_is_no_filesystem_is_named() {
        let image = image();
        Tool::new("mkswap", &[]).arg(image.path()).run().await.unwrap();
        assert_eq!(probe(image.path()).await.unwrap(), Found::Signature("swap".into()));
    }

    #[tokio::test]
    async fn what_cannot_be_read_or_has_no_size_is_an_error() {
        let (folder, empty) = (tempfile::tempdir().unwrap(), NamedTempFile::new().unwrap());
        for path in [folder.path(), empty.path(), &folder.path().join("missing")] {
            assert!(matches!(probe(path).await, Err(Error::Unreadable { .. })), "{path:?}");
        }
    }
}
