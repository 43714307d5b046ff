//! Runs etcd, kube-apiserver, kube-controller-manager and kube-scheduler on free loopback ports, or with the API
//! server where real kubelets can reach it.

mod restarts;

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs,
    net::{Ipv4Addr, SocketAddr, TcpListener},
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use kube::{Client, Config, config::Kubeconfig, core::Request};

use crate::{
    Binaries, Version,
    credentials::{
        self, AUTHORITY, SERVING_CERTIFICATE, SERVING_KEY, SIGNING_KEY, TOKENS, VERIFYING_KEY, kubeconfig_path,
    },
    process::{Process, log_tail},
};

/// The user name in [`ControlPlane::controller_kubeconfig`], as the audit log shows it.
pub const CONTROLLER_USER: &str = "diskmoor-controller";
const ADMIN_USER: &str = "admin";
const ETCD: &str = "etcd";
const API_SERVER: &str = "kube-apiserver";
const CONTROLLER_MANAGER: &str = "kube-controller-manager";
const SCHEDULER: &str = "kube-scheduler";

const WAIT_TIMEOUT: Duration = Duration::from_secs(180);
const PORT_ATTEMPTS: u32 = 4;
/// The API server cannot ask an older etcd how far a watch has come. That one must tell it unasked, and
/// streaming lists must be off, or watches fail at random.
const ETCD_WITH_WATCH_PROGRESS: Version = Version(3, 5, 13);

/// The controllers that take part in a volume's or a pod's life. The other thirty would only cost CPU.
const KUBE_CONTROLLERS: [&str; 13] = [
    "deployment-controller",
    "garbage-collector-controller",
    "namespace-controller",
    "node-lifecycle-controller",
    "persistentvolume-attach-detach-controller",
    "persistentvolume-binder-controller",
    "persistentvolume-protection-controller",
    "persistentvolumeclaim-protection-controller",
    "pod-garbage-collector-controller",
    "replicaset-controller",
    "serviceaccount-controller",
    "statefulset-controller",
    "taint-eviction-controller",
];

const AUDIT_POLICY: &str = "apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules:
- level: Metadata
";
const AUDIT_WRITES: &str = "verbs: [create, update, patch, delete, deletecollection]";
const AUDIT_PODS: &str = r#"userGroups: ["system:serviceaccounts"]"#;

#[derive(Clone, Copy, Debug)]
pub struct ControlPlaneOptions {
    pub controller_manager: bool,
    pub scheduler: bool,
    /// Record every write, refused ones included, in [`ControlPlane::audit_log`].
    pub audit_log: bool,
}

impl Default for ControlPlaneOptions {
    fn default() -> Self {
        Self { controller_manager: true, scheduler: true, audit_log: false }
    }
}

/// Real nodes that will join. For them the control plane is set up as in production: every controller runs, pods get
/// service account tokens, and a node may touch only what is its own.
#[derive(Clone, Debug)]
pub struct Kubelets {
    /// Where the API server listens. The nodes must be able to reach it.
    pub api_server: SocketAddr,
    pub names: Vec<String>,
}

/// A running control plane. Its processes end on drop, and when the owning process dies. It is tied to no thread or
/// runtime.
#[derive(Debug)]
pub struct ControlPlane {
    dir: PathBuf,
    kubeconfig: PathBuf,
    controller_kubeconfig: PathBuf,
    audit_log: Option<PathBuf>,
    kubelets: Option<Kubelets>,
    processes: Vec<Process>,
    /// By process name, the program and its arguments.
    commands: BTreeMap<String, Vec<OsString>>,
    etcd_url: String,
}

impl ControlPlane {
    /// Starts an empty cluster and returns when all of it is ready. Its state and logs (`NAME.log`) go in `dir`,
    /// which the caller removes.
    pub async fn start(binaries: &Binaries, dir: impl AsRef<Path>, options: ControlPlaneOptions) -> Result<Self> {
        Self::launch(binaries, dir.as_ref(), options, None).await
    }

    /// Starts a control plane for real nodes. Its audit log has every request that a pod makes, reads included.
    pub async fn start_for(kubelets: Kubelets, binaries: &Binaries, dir: impl AsRef<Path>) -> Result<Self> {
        let options = ControlPlaneOptions { audit_log: true, ..Default::default() };
        Self::launch(binaries, dir.as_ref(), options, Some(kubelets)).await
    }

    async fn launch(
        binaries: &Binaries,
        dir: &Path,
        options: ControlPlaneOptions,
        kubelets: Option<Kubelets>,
    ) -> Result<Self> {
        let dir = std::path::absolute(dir)?;
        fs::create_dir_all(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
        ensure!(!dir.join(ETCD).exists(), "{} holds an earlier control plane; use an empty folder", dir.display());
        let mut plane = Self {
            kubeconfig: kubeconfig_path(&dir, ADMIN_USER),
            controller_kubeconfig: kubeconfig_path(&dir, CONTROLLER_USER),
            audit_log: options.audit_log.then(|| dir.join("audit.jsonl")),
            kubelets,
            processes: Vec::new(),
            commands: BTreeMap::new(),
            etcd_url: String::new(),
            dir,
        };
        // These servers cannot be handed a socket, so a port can be taken between our choice and their bind.
        let mut attempt = 1;
        while let Err(error) = plane.start_api_server(binaries, options).await {
            if attempt == PORT_ATTEMPTS || !error.to_string().contains("address already in use") {
                return Err(error);
            }
            attempt += 1;
            plane.processes.clear();
            let _ = fs::remove_dir_all(plane.dir.join(ETCD));
            for name in [ETCD, API_SERVER] {
                let _ = fs::remove_file(plane.log(name));
            }
        }
        plane.start_controllers(binaries, options).await?;
        Ok(plane)
    }

    /// An administrator's kubeconfig.
    pub fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    /// A kubeconfig with the administrator's rights under the name [`CONTROLLER_USER`].
    pub fn controller_kubeconfig(&self) -> &Path {
        &self.controller_kubeconfig
    }

    /// The kubeconfig of `system:node:{name}`, for one of [`Kubelets::names`].
    pub fn kubelet_kubeconfig(&self, name: &str) -> PathBuf {
        kubeconfig_path(&self.dir, name)
    }

    /// The authority behind the API server's certificate, which the API server also shows to kubelets.
    pub fn authority(&self) -> PathBuf {
        self.dir.join(AUTHORITY)
    }

    /// One `audit.k8s.io/v1` Event in JSON on each line, written as each request completes.
    pub fn audit_log(&self) -> Option<&Path> {
        self.audit_log.as_deref()
    }

    /// A new administrator's client. It works only as long as the runtime that called this.
    pub async fn client(&self) -> Result<Client> {
        connect(&self.kubeconfig).await
    }

    /// Fails, with the end of its log, if one of the processes has ended.
    pub fn check(&self) -> Result<()> {
        self.processes.iter().try_for_each(Process::check)
    }

    pub fn etcd_url(&self) -> &str {
        &self.etcd_url
    }

    async fn start_api_server(&mut self, binaries: &Binaries, options: ControlPlaneOptions) -> Result<()> {
        let [client_port, peer_port, port] = free_ports()?;
        let [etcd_url, peer_url] = [client_port, peer_port].map(|port| format!("http://127.0.0.1:{port}"));
        let users = [ADMIN_USER, CONTROLLER_USER, CONTROLLER_MANAGER, SCHEDULER];
        let (address, nodes) = match &self.kubelets {
            Some(kubelets) => (kubelets.api_server, &kubelets.names[..]),
            None => ((Ipv4Addr::LOCALHOST, port).into(), &[][..]),
        };
        credentials::write(&self.dir, address, &users, nodes)?;
        self.spawn(ETCD, etcd(binaries, &etcd_url, &peer_url))?;

        let mut server = api_server(binaries, &etcd_url, address);
        server.args(if self.kubelets.is_some() { flags_for_real_nodes() } else { flags_for_simulated_nodes(options) });
        if let Some(log) = &self.audit_log {
            let policy = format!("{AUDIT_POLICY}  {}", if self.kubelets.is_some() { AUDIT_PODS } else { AUDIT_WRITES });
            fs::write(self.dir.join("audit-policy.yaml"), policy).context("cannot write the audit policy")?;
            server.args(["--audit-policy-file=audit-policy.yaml", "--audit-log-mode=blocking", "--audit-log-path"]);
            server.arg(log);
        }
        self.etcd_url = etcd_url;
        self.spawn(API_SERVER, server)?;
        // The system namespaces are made in the background, after the server calls itself ready.
        for path in ["/readyz", "/api/v1/namespaces/default", "/api/v1/namespaces/kube-node-lease"] {
            self.wait_until_served(API_SERVER, path).await?;
        }
        Ok(())
    }

    async fn start_controllers(&mut self, binaries: &Binaries, options: ControlPlaneOptions) -> Result<()> {
        if options.controller_manager {
            let mut manager = self.api_client_command(&binaries.controller_manager, CONTROLLER_MANAGER);
            manager.args(["--leader-elect=false", "--flex-volume-plugin-dir=flex", "--pvclaimbinder-sync-period=3s"]);
            if self.kubelets.is_some() {
                manager.arg(format!("--root-ca-file={AUTHORITY}"));
                manager.arg(format!("--service-account-private-key-file={SIGNING_KEY}"));
            } else {
                manager.arg(format!("--controllers={}", KUBE_CONTROLLERS.join(",")));
            }
            self.spawn(CONTROLLER_MANAGER, manager)?;
        }
        if options.scheduler {
            let mut scheduler = self.api_client_command(&binaries.scheduler, SCHEDULER);
            // It has no rival. Its Lease is only our sign that it has started, so it is seldom renewed.
            scheduler.args([
                "--leader-elect-lease-duration=48h",
                "--leader-elect-renew-deadline=24h",
                "--leader-elect-retry-period=30s",
            ]);
            self.spawn(SCHEDULER, scheduler)?;
            let lease = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/kube-scheduler";
            self.wait_until_served(SCHEDULER, lease).await?;
        }
        if options.controller_manager {
            self.wait_until_served(CONTROLLER_MANAGER, "/api/v1/namespaces/default/serviceaccounts/default").await?;
        }
        Ok(())
    }

    fn api_client_command(&self, program: &Path, user: &str) -> Command {
        let mut command = Command::new(program);
        command.arg("--kubeconfig").arg(kubeconfig_path(&self.dir, user));
        command.args(["--secure-port=0", "--kube-api-qps=200", "--kube-api-burst=400"]);
        command
    }

    fn spawn(&mut self, name: &str, command: Command) -> Result<()> {
        let words = [command.get_program()].into_iter().chain(command.get_args()).map(Into::into).collect();
        self.commands.insert(name.into(), words);
        self.processes.push(Process::spawn(name, self.isolate(name, command), &self.log(name))?);
        Ok(())
    }

    fn isolate(&self, name: &str, mut command: Command) -> Command {
        // `ETCD_*`, `KUBERNETES_*` and proxy variables would all change what these programs do.
        command.current_dir(&self.dir).env_clear();
        // Their heaps are small, and collecting them less often leaves more of the CPU to what is tested.
        command.env("GOGC", "300");
        // With 30,000 attachments the API server's heap is not small, and would grow past 22 GiB between collections.
        command.env("GOMEMLIMIT", "12GiB");
        if name == ETCD && cfg!(target_arch = "aarch64") {
            // etcd 3.4 refuses to start on Arm without it.
            command.env("ETCD_UNSUPPORTED_ARCH", "arm64");
        }
        command
    }

    fn log(&self, name: &str) -> PathBuf {
        self.dir.join(format!("{name}.log"))
    }

    /// Waits until a GET of `path` succeeds, which shows that the process `name` is at work.
    async fn wait_until_served(&self, name: &str, path: &str) -> Result<()> {
        let client = self.client().await?;
        let (collection, item) = path.rsplit_once('/').unwrap_or(("", path));
        let deadline = Instant::now() + WAIT_TIMEOUT;
        loop {
            let request = Request::new(collection).get(item, &Default::default())?;
            let answer = tokio::time::timeout(Duration::from_secs(5), client.request_text(request)).await;
            self.check()?;
            let problem = match answer {
                Ok(Ok(_)) => return Ok(()),
                Ok(Err(error)) => error.to_string(),
                Err(_) => "no answer".to_owned(),
            };
            if Instant::now() > deadline {
                bail!("{name} is not ready after {WAIT_TIMEOUT:?} ({path}: {problem}). {}", log_tail(&self.log(name)));
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
}

/// A client for a sandbox's kubeconfig. It ignores `HTTPS_PROXY`, since the server is on loopback.
pub async fn connect(kubeconfig: &Path) -> Result<Client> {
    let file = Kubeconfig::read_from(kubeconfig).with_context(|| format!("cannot read {}", kubeconfig.display()))?;
    let mut config = Config::from_custom_kubeconfig(file, &Default::default()).await?;
    config.proxy_url = None;
    Ok(Client::try_from(config)?)
}

fn etcd(binaries: &Binaries, url: &str, peer_url: &str) -> Command {
    let mut command = Command::new(&binaries.etcd);
    command.args([
        format!("--data-dir={ETCD}"),
        format!("--listen-client-urls={url}"),
        format!("--advertise-client-urls={url}"),
        format!("--listen-peer-urls={peer_url}"),
        format!("--initial-advertise-peer-urls={peer_url}"),
        format!("--initial-cluster=default={peer_url}"),
    ]);
    if binaries.etcd_version < ETCD_WITH_WATCH_PROGRESS {
        command.arg("--experimental-watch-progress-notify-interval=5s");
    }
    if binaries.etcd_version >= Version(3, 5, 0) {
        command.arg("--unsafe-no-fsync");
    }
    command
}

fn api_server(binaries: &Binaries, etcd_url: &str, address: SocketAddr) -> Command {
    let mut command = Command::new(&binaries.api_server);
    command.args([
        "--endpoint-reconciler-type=none",
        "--service-cluster-ip-range=10.96.0.0/24",
        "--authorization-mode=Node,RBAC",
        "--service-account-issuer=https://kubernetes.default.svc",
        "--allow-privileged",
        "--profiling=false",
    ]);
    command.args([
        format!("--etcd-servers={etcd_url}"),
        format!("--bind-address={}", address.ip()),
        format!("--advertise-address={}", address.ip()),
        format!("--secure-port={}", address.port()),
        format!("--tls-cert-file={SERVING_CERTIFICATE}"),
        format!("--tls-private-key-file={SERVING_KEY}"),
        format!("--token-auth-file={TOKENS}"),
        format!("--service-account-key-file={VERIFYING_KEY}"),
        format!("--service-account-signing-key-file={SIGNING_KEY}"),
    ]);
    if binaries.etcd_version < ETCD_WITH_WATCH_PROGRESS {
        command.arg("--feature-gates=WatchList=false");
    }
    command
}

fn flags_for_simulated_nodes(options: ControlPlaneOptions) -> Vec<String> {
    // No pod runs here, so none should have to wait for a new namespace's service account. The other two
    // plugins add a finalizer and a taint that only the controller-manager takes off again.
    let unattended =
        if options.controller_manager { "" } else { ",StorageObjectInUseProtection,TaintNodesByCondition" };
    vec![format!("--disable-admission-plugins=ServiceAccount{unattended}")]
}

fn flags_for_real_nodes() -> Vec<String> {
    vec![
        "--enable-admission-plugins=NodeRestriction".to_owned(),
        // Webhooks are called at their pods' addresses, since no kube-proxy routes to a Service.
        "--enable-aggregator-routing".to_owned(),
        // For logs and exec. No name server knows the nodes.
        "--kubelet-preferred-address-types=InternalIP".to_owned(),
        format!("--kubelet-client-certificate={SERVING_CERTIFICATE}"),
        format!("--kubelet-client-key={SERVING_KEY}"),
    ]
}

pub(crate) fn free_ports<const N: usize>() -> Result<[u16; N]> {
    // All stay open until the end, so that they differ.
    let (mut ports, mut open) = ([0; N], Vec::new());
    for port in &mut ports {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("cannot find a free port on 127.0.0.1")?;
        *port = listener.local_addr()?.port();
        open.push(listener);
    }
    Ok(ports)
}
