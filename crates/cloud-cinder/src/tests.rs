//! The back end over HTTPS against the emulator.

mod attachments;
mod contract;
mod sessions;
mod storage;

use std::{ops::Deref, time::Duration};

use diskmoor_cloud::{Authority, Cloud};
use diskmoor_emulator::openstack::{ConfigFiles, Op, OpenStack, Options, ServerSpec, VolumeSpec, World};
use diskmoor_types::Priority::Primary;
use diskmoor_types::{Attach, CloudError, Code, Detach, DiskId, ErrorKind, Lun, Update, Vm, VmId};
use tempfile::TempDir;

use crate::{CinderCloud, Config, Environment};

/// An emulated cloud, and a back end on it.
struct TestCloud {
    stack: OpenStack,
    files: ConfigFiles,
    cloud: CinderCloud,
    authority: Authority,
    _dir: TempDir,
}

impl Deref for TestCloud {
    type Target = World;

    fn deref(&self) -> &World {
        &self.stack
    }
}

impl TestCloud {
    async fn new() -> Self {
        Self::with(Options::default()).await
    }

    async fn with(options: Options) -> Self {
        let (stack, dir) = (OpenStack::start(options).await.unwrap(), tempfile::tempdir().unwrap());
        let (files, authority) = (stack.write_config(dir.path()).unwrap(), Authority::unlimited());
        let config = Config::read(&files.cloud_conf, &Environment::default()).unwrap();
        let cloud = CinderCloud::new(config, authority.clone()).unwrap();
        Self {
            cloud: CinderCloud { wait_timeout: Duration::from_millis(200), ..cloud },
            stack,
            files,
            authority,
            _dir: dir,
        }
    }

    /// A server and a volume.
    fn pair(&self) -> (String, String) {
        (self.add_server(ServerSpec::new("node")).id, self.add_volume(VolumeSpec::new("data")))
    }

    fn attached_pair(&self) -> (String, String) {
        let (server, volume) = self.pair();
        self.attach(&server, &volume).unwrap();
        (server, volume)
    }

    async fn vm(&self, server: &str) -> Vm {
        self.cloud.vm(&VmId::new(server), Primary).await.unwrap().unwrap()
    }

    async fn plug(&self, server: &str, volume: &str) -> Result<(), CloudError> {
        let disk = self.cloud.disk(&DiskId::new(volume), Primary).await?.unwrap();
        let attach = vec![Attach { disk, lun: Lun::new(0), context: Default::default() }];
        self.cloud
            .update(&self.vm(server).await, &Update { attach, detach: Vec::new(), deleted: Vec::new() }, Primary)
            .await
    }

    async fn unplug(&self, server: &str, volume: &str) -> Result<(), CloudError> {
        let detach = vec![Detach { disk: DiskId::new(volume), force: false }];
        self.cloud
            .update(&self.vm(server).await, &Update { attach: Vec::new(), detach, deleted: Vec::new() }, Primary)
            .await
    }

    fn count(&self, op: Op) -> usize {
        self.journal().iter().filter(|call| call.op == op).count()
    }

    fn status(&self, volume: &str) -> String {
        self.volume(volume).unwrap().status
    }

    /// Waits until the back end has had time to draw a wrong conclusion.
    async fn polled(&self) {
        let before = self.count(Op::ReadVolume);
        while self.count(Op::ReadVolume) < before + 6 {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }
}

/// Moves the back end's clock on. The emulator's does not move.
async fn skip(time: Duration) {
    tokio::time::pause();
    tokio::time::advance(time).await;
    tokio::time::resume();
}

/// `work` must not end until `meanwhile` has.
async fn outlasting<T: std::fmt::Debug>(work: impl Future<Output = T>, meanwhile: impl Future<Output = ()>) -> T {
    let mut work = std::pin::pin!(work);
    tokio::select! {
        early = &mut work => panic!("it ended early, with {early:?}"),
        () = meanwhile => work.await,
    }
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T, CloudError>, kind: ErrorKind, code: Code, words: &str) {
    let fits = |error: &CloudError| (error.kind, error.code) == (kind, code) && error.message.contains(words);
    assert!(result.as_ref().is_err_and(fits), "{result:?}");
}
