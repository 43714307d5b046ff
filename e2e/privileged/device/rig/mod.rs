//! One test's own node: a plugin process, its folders and metadata, and a namespace on a shared API server.

mod disk;
mod records;
mod volume;

use std::{
    fmt::Debug,
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Child, Command},
    sync::{
        Mutex, OnceLock,
        atomic::{AtomicU32, Ordering},
    },
    time::{Duration, Instant},
};

use axum::{Json, Router, routing::get};
use diskmoor_api::{AzDriverNode, AzVolumeAttachment};
use diskmoor_csi::v1::node_client::NodeClient;
use diskmoor_sandbox::{Binaries, ControlPlane, ControlPlaneOptions, install_crds, log_tail, objects};
use kube::Api;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{net::TcpListener, sync::watch};
use tonic::{
    Code, Status,
    transport::{Channel, Endpoint},
};

pub use self::{
    disk::{Disk, MIB},
    volume::Volume,
};

pub const NODE: &str = "node-a";
pub const DRIVER: &str = diskmoor_api::keys::AZURE_DRIVER;
const WAIT_TIMEOUT: Duration = Duration::from_secs(60);

pub struct PluginRig {
    /// A tmpfs, so that all that is mounted in it can be unmounted at once.
    dir: TempDir,
    namespace: String,
    pub records: Api<AzVolumeAttachment>,
    pub reports: Api<AzDriverNode>,
    listed: watch::Sender<Vec<Value>>,
    pub metadata_endpoint: String,
    plugin: Mutex<Option<Child>>,
}

impl PluginRig {
    pub async fn start() -> Self {
        assert!(rustix::process::geteuid().is_root(), "these tests need root; run them with e2e/privileged/run");
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let namespace = format!("device-{}", NEXT.fetch_add(1, Ordering::Relaxed));
        let client = plane().client().await.unwrap();
        Api::all(client.clone()).create(&Default::default(), &objects::namespace(&namespace)).await.unwrap();

        let listed = watch::Sender::new(Vec::new());
        let disks = listed.subscribe();
        let describe = async move || {
            let profile = json!({"dataDisks": *disks.borrow()});
            let size = "Standard_D4s_v5";
            Json(json!({"compute": {"location": "eastus", "zone": "1", "vmSize": size, "storageProfile": profile}}))
        };
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let metadata_endpoint = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, Router::new().route("/metadata/instance", get(describe))).into_future());

        // Not under the target folder: a socket's path has to be short.
        let dir = tempfile::tempdir().unwrap();
        run("mount -t tmpfs --make-private tmpfs", &[dir.path()]);
        let (records, reports) = (Api::namespaced(client.clone(), &namespace), Api::namespaced(client, &namespace));
        let rig = Self { dir, namespace, records, reports, listed, metadata_endpoint, plugin: Mutex::default() };
        rig.restart().await;
        rig
    }

    pub fn path(&self, rest: &str) -> PathBuf {
        self.dir.path().join(rest)
    }

    pub fn csi_socket(&self) -> PathBuf {
        self.path(&format!("kubelet/plugins/{DRIVER}/csi.sock"))
    }

    /// The plugin's command. It dies with the test's thread, and finds programs in `bin` first.
    pub fn command(&self) -> Command {
        let mut command = Command::new("setpriv");
        command.args(["--pdeathsig", "KILL", env!("CARGO_BIN_EXE_diskmoor"), "node", "--http-endpoint=127.0.0.1:0"]);
        command.args(["--namespace", &self.namespace, "--metadata-endpoint", &self.metadata_endpoint]);
        for (flag, folder) in [("--kubelet-dir", "kubelet"), ("--dev-root", "dev"), ("--sys-root", "sys")] {
            command.arg(flag).arg(self.path(folder));
        }
        command.arg("--kubeconfig").arg(plane().kubeconfig()).env_clear().env("NODE_NAME", NODE);
        command.env("RUST_LOG", "info,diskmoor=trace").env("PATH", format!("{}:/usr/bin", self.path("bin").display()));
        command
    }

    /// Kills the plugin, if there is one, and returns when a new one answers.
    pub async fn restart(&self) {
        self.restart_with(&[]).await;
    }

    pub async fn restart_with(&self, flags: &[&str]) {
        self.kill();
        let log = File::create(self.path("log")).unwrap();
        *self.plugin.lock().unwrap() = Some(self.command().args(flags).stderr(log).spawn().unwrap());
        connect(&self.csi_socket()).await;
    }

    fn kill(&self) {
        if let Some(mut plugin) = self.plugin.lock().unwrap().take() {
            plugin.kill().and_then(|()| plugin.wait()).unwrap();
        }
    }

    pub fn terminate(&self) {
        let plugin = rustix::process::Pid::from_child(self.plugin.lock().unwrap().as_ref().unwrap());
        rustix::process::kill_process(plugin, diskmoor_sandbox::Signal::TERM).unwrap();
    }

    pub async fn ended_well(&self) -> bool {
        let status = async || self.plugin.lock().unwrap().as_mut().unwrap().try_wait().unwrap().ok_or("running");
        until("the plugin to end", status).await.success()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap()
    }

    /// How many requests have tried to write the AzDriverNode.
    pub fn report_writes(&self) -> usize {
        let log = fs::read_to_string(plane().audit_log().unwrap()).unwrap();
        log.lines().filter(|line| line.contains(&format!("/{}/azdrivernodes", self.namespace))).count()
    }

    pub async fn node(&self) -> NodeClient<Channel> {
        NodeClient::new(connect(&self.csi_socket()).await)
    }

    /// Has the plugin run this script in place of a system tool.
    pub fn replace_tool(&self, name: &str, script: &str) -> PathBuf {
        let (text, tool) = (self.path("script"), self.path("bin").join(name));
        fs::write(&text, format!("#!/bin/sh\n{script}\n")).unwrap();
        run("install -D", &[&text, &tool]);
        tool
    }
}

impl Drop for PluginRig {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            eprintln!("{}", log_tail(&self.path("log")));
        }
        let _ = Command::new("umount").arg("--lazy").arg(self.dir.path()).status();
    }
}

fn plane() -> &'static ControlPlane {
    static PLANE: OnceLock<ControlPlane> = OnceLock::new();
    let start = async {
        let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join("device-plane");
        let _ = fs::remove_dir_all(&dir);
        let binaries = Binaries::find(|step| eprintln!("{step}")).await.unwrap();
        let options = ControlPlaneOptions { controller_manager: false, scheduler: false, audit_log: true };
        let plane = ControlPlane::start(&binaries, dir, options).await.unwrap();
        install_crds(&plane.client().await.unwrap()).await.unwrap();
        plane
    };
    PLANE.get_or_init(|| std::thread::spawn(|| tokio::runtime::Runtime::new().unwrap().block_on(start)).join().unwrap())
}

pub async fn connect(socket: &Path) -> Channel {
    let endpoint = Endpoint::from_shared(format!("unix://{}", socket.display())).unwrap();
    until("the socket", async || endpoint.connect().await).await
}

/// Repeats `probe` until it gives `Ok`.
pub async fn until<T, E: Debug>(what: &str, mut probe: impl AsyncFnMut() -> Result<T, E>) -> T {
    let deadline = Instant::now() + WAIT_TIMEOUT;
    loop {
        match probe().await {
            Ok(value) => return value,
            Err(seen) if Instant::now() > deadline => panic!("gave up waiting for {what}; last saw {seen:?}"),
            Err(_) => tokio::time::sleep(Duration::from_millis(20)).await,
        }
    }
}

pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    until(what, async || holds().await.then_some(()).ok_or(false)).await;
}

/// Runs the words of `line`, then `paths`, and returns the output.
#[track_caller]
pub fn run(line: &str, paths: &[&Path]) -> String {
    let mut words = line.split(' ');
    let output = Command::new(words.next().unwrap()).args(words).args(paths).output().expect(line);
    assert!(output.status.success(), "{line} {paths:?}: {output:?}");
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}

/// The type and options of each mount at `path`, one to a line.
pub fn mounts_at(path: &Path) -> String {
    let table = run("findmnt --raw --output TARGET,FSTYPE,OPTIONS", &[]);
    let prefix = format!("{} ", path.display());
    table.lines().filter_map(|line| line.strip_prefix(&prefix)).collect::<Vec<_>>().join("\n")
}

#[track_caller]
pub fn assert_refused<T: Debug>(result: Result<T, Status>, code: Code, words: &str) {
    let status = result.expect_err(words);
    assert!(status.code() == code && status.message().contains(words), "wanted {code:?} with {words:?}: {status:?}");
}
