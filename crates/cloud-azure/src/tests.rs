//! The whole client over real HTTPS against the emulator. This file is the rig; each child module has a topic.

mod budget;
mod changes;
mod contract;
mod errors;
mod identities;
mod inputs;
mod power;
pub(crate) mod provisioning;
mod reads;
mod role;
mod scripted;
mod snapshots;
mod specification;
mod updates;

use std::{ops::Deref, time::Duration};

use diskmoor_cloud::{Authority, Cloud};
use diskmoor_emulator::{
    self as emulator, ArmError, CallKind, DiskSpec, Emulator, Fault, Options, Post, Switches, VmSpec,
};
use diskmoor_types::Priority::Primary;
use diskmoor_types::{Attach, CloudError, Code, Detach, DiskId, ErrorKind, FailedDisk, Lun, Update, Vm, VmId};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{AzureCloud, Config, ConfigError, Environment};

/// An emulator, and the configuration that points at it.
struct TestCloud {
    azure: Emulator,
    folder: TempDir,
    config: Value,
    env: Environment,
}

impl TestCloud {
    async fn new(options: Options) -> Self {
        let (azure, folder) = (Emulator::start(options).await.unwrap(), TempDir::new().unwrap());
        let files = azure.write_config(folder.path()).unwrap();
        let config = serde_json::from_slice(&std::fs::read(files.azure_json).unwrap()).unwrap();
        let env = Environment {
            environment_file: Some(files.environment),
            ssl_cert_file: Some(files.ca_cert),
            ..Environment::default()
        };
        Self { azure, folder, config, env }
    }

    /// The configuration with some keys changed. `null` unsets one.
    fn config(&self, changes: Value) -> Config {
        let mut config = self.config.clone();
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        Config::parse(config.to_string().as_bytes(), "azure.json").unwrap()
    }

    async fn connect(&self, changes: Value) -> Result<AzureCloud, ConfigError> {
        AzureCloud::connect(self.config(changes), &self.env, Authority::unlimited()).await
    }

    fn file(&self, name: &str, content: impl AsRef<[u8]>) -> std::path::PathBuf {
        let path = self.folder.path().join(name);
        std::fs::write(&path, content).unwrap();
        path
    }

    /// The status of each call of this kind so far.
    fn statuses(&self, kind: CallKind) -> Vec<u16> {
        self.journal().iter().filter(|call| call.kind == kind).map(|call| call.status).collect()
    }

    /// The method of each write so far.
    fn writes(&self) -> Vec<String> {
        self.journal().into_iter().filter(emulator::Call::is_write).map(|call| call.method).collect()
    }
}

impl Deref for TestCloud {
    type Target = Emulator;

    fn deref(&self) -> &Emulator {
        &self.azure
    }
}

/// A client on an emulated cloud that has one VM and one disk.
struct AttachFixture {
    test_cloud: TestCloud,
    cloud: AzureCloud,
    authority: Authority,
    vm: emulator::Vm,
    disk: String,
}

impl AttachFixture {
    async fn new() -> Self {
        Self::with(Switches::default()).await
    }

    /// The same fixture on a cloud where only list updates work.
    async fn without_post() -> Self {
        Self::with(Switches { post: Post::Unsupported, ..Switches::default() }).await
    }

    async fn with(switches: Switches) -> Self {
        Self::on(TestCloud::new(Options { switches, ..Options::default() }).await, json!({})).await
    }

    async fn on(test_cloud: TestCloud, changes: Value) -> Self {
        let authority = Authority::unlimited();
        let cloud = AzureCloud::connect(test_cloud.config(changes), &test_cloud.env, authority.clone()).await.unwrap();
        let (vm, disk) =
            (test_cloud.add_vm(VmSpec::standalone("Node-A")), test_cloud.add_disk(DiskSpec::new("Data-1")));
        Self { test_cloud, cloud, authority, vm, disk }
    }

    async fn read(&self, vm: &emulator::Vm) -> Vm {
        self.cloud.vm(&VmId::new(&vm.id), Primary).await.unwrap().unwrap()
    }

    async fn slots(&self, vm: &Vm) -> Option<u32> {
        Some(self.cloud.size_limits(&vm.id, vm.size.as_deref()?).await?.slots)
    }

    async fn attaching(&self, disk: &str, lun: u8) -> Update {
        let disk = self.cloud.disk(&DiskId::new(disk), Primary).await.unwrap().unwrap();
        Update {
            attach: vec![Attach { disk, lun: Lun::new(lun), context: [].into() }],
            detach: Vec::new(),
            deleted: Vec::new(),
        }
    }

    /// Applies `update` to the rig's VM, freshly read.
    async fn apply(&self, update: Update) -> Result<(), CloudError> {
        self.cloud.update(&self.read(&self.vm).await, &update, Primary).await
    }

    /// Attaches the rig's disk to the rig's VM.
    async fn attach_own(&self) -> Result<(), CloudError> {
        self.apply(self.attaching(&self.disk, 0).await).await
    }
}

impl Deref for AttachFixture {
    type Target = TestCloud;

    fn deref(&self) -> &TestCloud {
        &self.test_cloud
    }
}

fn detaching(disk: &str, force: bool) -> Update {
    Update { attach: Vec::new(), detach: vec![Detach { disk: DiskId::new(disk), force }], deleted: Vec::new() }
}

fn blaming(disk: &str) -> FailedDisk {
    FailedDisk::Named(DiskId::new(disk))
}

fn kind<T>(outcome: Result<T, CloudError>) -> Option<ErrorKind> {
    outcome.err().map(|error| error.kind)
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: Result<T, CloudError>, code: Code, words: &str) {
    let error = outcome.unwrap_err();
    assert!((error.kind, error.code) == (ErrorKind::Final, code) && error.message.contains(words), "{error:?}");
}

/// Moves the client's clock on. The emulator keeps real time.
async fn pass_time(seconds: u64) {
    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(seconds)).await;
    tokio::time::resume();
}

async fn until(condition: impl Fn() -> bool) {
    let waiting = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), waiting).await.expect("the condition never came true");
}
