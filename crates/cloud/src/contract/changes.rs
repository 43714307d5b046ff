//! The part of the suite for what a back end's capabilities may leave out: growth, changes, snapshots and copies.

use std::time::Duration;

use diskmoor_types::Priority::Primary;
use diskmoor_types::{
    CloudError, Code, ContentSource, ErrorKind, Expansion, Resize, Snapshot, SnapshotRequest, VolumeRequest, VolumeSpec,
};

use super::provisioning::plain_order;
use crate::{Cloud, Secrets};

const GIB: i64 = 1 << 30;

/// What is really so about disks and snapshots, by handle.
#[async_trait::async_trait]
pub trait Storage: Sync {
    async fn disk_bytes(&self, disk: &str) -> i64;
    /// The handle of the disk or snapshot that the disk was filled from.
    async fn disk_source(&self, disk: &str) -> Option<String>;
    /// The handles of all snapshots of the disk.
    async fn snapshots_of(&self, disk: &str) -> Vec<String>;
}

/// The checks that need no VM, for each operation that `cloud` says it has. Those that it lacks must be refused.
pub async fn run_storage(cloud: &dyn Cloud, truth: &dyn Storage) {
    let (suite, can) = (Changes { cloud, truth }, cloud.capabilities());
    suite.an_order_repeated_with_another_size_is_refused().await;
    if matches!(can.expansion, Expansion::Offline | Expansion::Online) {
        suite.a_disk_has_grown_on_return_and_never_shrinks().await;
    }
    suite.an_unknown_mutable_parameter_is_refused().await;
    if can.snapshot {
        suite.a_snapshot_is_taken_once_and_is_gone_on_return().await;
        suite.a_restored_disk_has_its_source_and_outlives_it().await;
    } else {
        let disk = suite.disk("pv-no-snapshot").await;
        assert_eq!(code(suite.take("snapshot-refused", &disk).await), Some(Code::Unimplemented));
    }
    if can.clone {
        suite.a_clone_has_its_source_and_outlives_it().await;
    }
}

struct Changes<'a> {
    cloud: &'a dyn Cloud,
    truth: &'a dyn Storage,
}

fn code<T>(outcome: Result<T, CloudError>) -> Option<Code> {
    outcome.err().map(|error| error.code)
}

fn volume_request(pv: &str, gib: i64, source: Option<ContentSource>) -> VolumeRequest {
    VolumeRequest { required_bytes: gib * GIB, source, ..plain_order(pv) }
}

impl Changes<'_> {
    async fn create(&self, request: &VolumeRequest) -> Result<VolumeSpec, CloudError> {
        self.cloud.create_disk(request, &self.cloud.resolve_volume(request)?.handle, Secrets::NONE, Primary).await
    }

    /// Makes a disk of 2 GiB.
    async fn disk(&self, pv: &str) -> String {
        self.create(&volume_request(pv, 2, None)).await.expect("a plain disk can be made").handle
    }

    async fn delete(&self, disk: &str) {
        let id = self.cloud.disk_id(disk).expect("a handle is an id");
        assert_eq!(self.cloud.delete_disk(&id, None, Secrets::NONE, Primary).await, Ok(()));
    }

    async fn grow(&self, disk: &str, required_bytes: i64) -> Result<i64, CloudError> {
        let resize = Resize { required_bytes, limit_bytes: None, capability: None };
        Ok(self.cloud.resize_disk(&self.cloud.disk_id(disk)?, &resize, Secrets::NONE, Primary).await?.bytes)
    }

    async fn take(&self, name: &str, disk: &str) -> Result<Snapshot, CloudError> {
        let request = SnapshotRequest { name: name.into(), source: disk.into(), ..SnapshotRequest::default() };
        self.cloud.create_snapshot(&request, Secrets::NONE, Primary).await
    }

    async fn take_until_ready(&self, name: &str, disk: &str) -> Snapshot {
        for _ in 0..600 {
            match self.take(name, disk).await.expect("a snapshot can be taken") {
                snapshot if snapshot.ready => return snapshot,
                _ => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
        panic!("{name} never became ready");
    }

    async fn discard(&self, snapshot: &str) {
        assert_eq!(self.cloud.delete_snapshot(snapshot, Secrets::NONE, Primary).await, Ok(()));
    }

    async fn an_order_repeated_with_another_size_is_refused(&self) {
        let disk = self.disk("pv-sized").await;
        assert_eq!(code(self.create(&volume_request("pv-sized", 3, None)).await), Some(Code::AlreadyExists));
        let smaller = VolumeRequest { limit_bytes: Some(GIB), ..volume_request("pv-sized", 1, None) };
        assert_eq!(code(self.create(&smaller).await), Some(Code::AlreadyExists));
        assert_eq!(self.truth.disk_bytes(&disk).await, 2 * GIB);
    }

    async fn a_disk_has_grown_on_return_and_never_shrinks(&self) {
        let disk = self.disk("pv-growing").await;
        for required in [3 * GIB + 1, 3 * GIB + 1, GIB] {
            let reported = self.grow(&disk, required).await.expect("a detached disk can grow");
            let real = self.truth.disk_bytes(&disk).await;
            assert!(real > 3 * GIB && (required..=real).contains(&reported), "{reported} reported, {real} real");
        }
        self.delete(&disk).await;
        assert_eq!(code(self.grow(&disk, 5 * GIB).await), Some(Code::NotFound));
    }

    async fn an_unknown_mutable_parameter_is_refused(&self) {
        let disk = self.cloud.disk_id(&self.disk("pv-modified").await).expect("a handle is an id");
        let odd = [("noSuchSetting".into(), "1".into())].into();
        let error = self.cloud.modify_disk(&disk, &odd, Secrets::NONE, Primary).await.expect_err("it was ignored");
        let expected = if self.cloud.capabilities().modify { Code::InvalidArgument } else { Code::Unimplemented };
        assert_eq!((error.kind, error.code), (ErrorKind::Final, expected), "{error}");
    }

    async fn a_snapshot_is_taken_once_and_is_gone_on_return(&self) {
        let (disk, other) = (self.disk("pv-pictured").await, self.disk("pv-bystander").await);
        let first = self.take("snapshot-once", &disk).await.expect("a snapshot can be taken");
        let ready = self.take_until_ready("snapshot-once", &disk).await;
        assert_eq!((&ready.handle, ready.bytes), (&first.handle, 2 * GIB));
        assert_eq!(code(self.take("snapshot-once", &other).await), Some(Code::AlreadyExists));
        let real = self.truth.snapshots_of(&disk).await;
        assert!(matches!(&real[..], [only] if only.eq_ignore_ascii_case(&first.handle)), "{real:?}");

        let read = self.cloud.snapshot(&first.handle, Secrets::NONE, Primary).await;
        assert_eq!(read.map(|read| read.map(|it| (it.handle, it.ready))), Ok(Some((ready.handle, true))));
        for _ in 0..2 {
            self.discard(&first.handle).await;
            assert_eq!(self.truth.snapshots_of(&disk).await, [""; 0]);
        }
        self.delete(&other).await;
        assert_eq!(code(self.take("snapshot-of-nothing", &other).await), Some(Code::NotFound));
    }

    /// Makes a copy that is larger than its source, and returns its request.
    async fn copy(&self, pv: &str, source: ContentSource) -> VolumeRequest {
        let (ContentSource::Disk(handle) | ContentSource::Snapshot(handle)) = source.clone();
        let larger = volume_request(pv, 3, Some(source));
        let copy = self.create(&larger).await.expect("a copy can be made");
        assert_eq!((copy.bytes, self.truth.disk_bytes(&copy.handle).await), (3 * GIB, 3 * GIB));
        let real = self.truth.disk_source(&copy.handle).await;
        assert!(real.as_ref().is_some_and(|real| real.eq_ignore_ascii_case(&handle)), "filled from {real:?}");
        assert_eq!(code(self.create(&volume_request(pv, 3, None)).await), Some(Code::AlreadyExists));
        larger
    }

    /// Checks a copy whose source has been deleted: `made` can be repeated, and no other copy is made.
    async fn is_repeatable_but_no_other_is_made(&self, made: &VolumeRequest) {
        assert_eq!(self.create(made).await.map(|copy| copy.bytes), Ok(3 * GIB));
        let error = self.create(&VolumeRequest { pv: format!("{}-late", made.pv), ..made.clone() }).await;
        assert_eq!(error.map_err(|error| (error.kind, error.code)), Err((ErrorKind::Final, Code::NotFound)));
    }

    async fn a_restored_disk_has_its_source_and_outlives_it(&self) {
        let snapshot = self.take_until_ready("snapshot-restored", &self.disk("pv-saved").await).await;
        let made = self.copy("pv-restored", ContentSource::Snapshot(snapshot.handle.clone())).await;
        self.discard(&snapshot.handle).await;
        self.is_repeatable_but_no_other_is_made(&made).await;
    }

    async fn a_clone_has_its_source_and_outlives_it(&self) {
        let disk = self.disk("pv-original").await;
        let made = self.copy("pv-clone", ContentSource::Disk(disk.clone())).await;
        self.delete(&disk).await;
        self.is_repeatable_but_no_other_is_made(&made).await;
    }
}
