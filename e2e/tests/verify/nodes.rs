//! Two nodes for `diskmoor verify`: each has a plugin's pod, a kubelet that runs the command's pods, and a plugin's reports.

use std::{
    collections::HashMap,
    fs,
    path::PathBuf,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use diskmoor_api::AzDriverNode;
use diskmoor_node::{Azure, HostPaths};
use diskmoor_sandbox::{NodeSpec, SimulatedNode};
use diskmoor_verify::{
    agent::{self, Disk, Host, NodeHost},
    memory::MemoryDisk,
    protocol::{Attachment, Side},
};
use k8s_openapi::api::{
    authentication::v1::TokenRequest,
    core::v1::{Pod, ServiceAccount},
};
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, ListParams, Patch},
};
use serde_json::{Value, from_value, json};
use tokio::task::JoinSet;

use crate::rig::{Node, Rig, create};

/// Whether a VM has a disk, by their ids.
pub type IsAttached = Arc<dyn Fn(&str, &str) -> bool + Send + Sync>;

/// What a kubelet does with one of the command's pods.
#[derive(Clone)]
pub enum Runtime {
    /// Runs the agent in this process, on disks in memory that follow the cloud's attachments.
    Memory(IsAttached),
    /// Runs the built binary with the pod's arguments. Its device is a file, which no detach takes away.
    Binary,
    /// Ends the pod as a release without the agent would.
    OldImage,
}

type Disks = Arc<Mutex<HashMap<String, MemoryDisk>>>;

pub struct Nodes {
    pub writer: Node,
    pub successor: Node,
    /// While this is false, the plugins report no fenced disk as cleaned.
    pub plugins_clean: Arc<AtomicBool>,
    disks: Disks,
    _kubelets: JoinSet<()>,
    _heartbeats: Vec<SimulatedNode>,
}

impl Nodes {
    /// `cloud` is the plugin's flag.
    pub async fn start(rig: &Rig, nodes: [(Node, NodeSpec); 2], cloud: &str, runtime: Runtime) -> Self {
        let (plugins_clean, disks) = (Arc::new(AtomicBool::new(true)), Disks::default());
        let (mut kubelets, mut heartbeats) = (JoinSet::new(), Vec::new());
        let paths = HostPaths { dev: rig.dir.join("dev"), sys: rig.dir.join("sys") };
        let links = paths.dev.join("disk/azure/data/by-lun");
        fs::create_dir_all(&links).unwrap();
        fs::File::create(links.join("0")).unwrap().set_len(1 << 20).unwrap();
        for (node, spec) in &nodes {
            heartbeats.push(SimulatedNode::start_idle(rig.client.clone(), spec.clone()).await.unwrap());
            rig.plugin_starts(node, json!([])).await;
            let metadata = rig.azure.metadata_url(&node.name).unwrap_or("http://127.0.0.1:9".into());
            start_plugin_pod(rig, node, cloud, &metadata, &paths).await;
            let kubelet = Kubelet {
                node: node.name.clone(),
                vm: node.vm.id.clone(),
                namespace: rig.id.clone(),
                client: rig.client.clone(),
                admin_kubeconfig: rig.plane().kubeconfig().into(),
                dir: rig.dir.clone(),
                metadata: NodeHost::Azure(Azure::new(paths.clone(), &metadata.parse().unwrap()).unwrap().into()),
                runtime: runtime.clone(),
                plugins_clean: plugins_clean.clone(),
                disks: disks.clone(),
            };
            kubelets.spawn(Arc::new(kubelet).run());
        }
        let [(writer, _), (successor, _)] = nodes;
        Self { writer, successor, plugins_clean, disks, _kubelets: kubelets, _heartbeats: heartbeats }
    }

    pub fn is_writing(&self) -> bool {
        self.disks.lock().unwrap().values().any(MemoryDisk::is_being_written)
    }
}

async fn start_plugin_pod(rig: &Rig, node: &Node, cloud: &str, metadata: &str, paths: &HostPaths) {
    let args = [
        "node".to_owned(),
        format!("--driver-name={}", rig.driver),
        format!("--namespace={}", rig.id),
        format!("--cloud={cloud}"),
        format!("--metadata-endpoint={metadata}"),
        format!("--dev-root={}", paths.dev.display()),
        format!("--sys-root={}", paths.sys.display()),
    ];
    let folders = [("dev", "/dev"), ("kubelet", "/var/lib/kubelet")];
    let mounts = folders.map(|(name, path)| json!({"name": name, "mountPath": path}));
    let volumes = folders.map(|(name, path)| json!({"name": name, "hostPath": {"path": path}}));
    let container = json!({"name": "node", "image": "example.test/diskmoor:1", "args": args, "volumeMounts": mounts});
    let pod = json!({
        "metadata": {"name": node.name},
        "spec": {"nodeName": node.name, "hostNetwork": true, "containers": [container], "volumes": volumes},
    });
    create(&rig.pods(), from_value(pod).unwrap()).await;
    let ready =
        Patch::Merge(json!({"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}}));
    rig.pods().patch_status(&node.name, &Default::default(), &ready).await.unwrap();
}

struct Kubelet {
    node: String,
    vm: String,
    namespace: String,
    client: kube::Client,
    admin_kubeconfig: PathBuf,
    dir: PathBuf,
    metadata: NodeHost,
    runtime: Runtime,
    plugins_clean: Arc<AtomicBool>,
    disks: Disks,
}

impl Kubelet {
    async fn run(self: Arc<Self>) {
        let pods = Api::<Pod>::namespaced(self.client.clone(), &self.namespace);
        let own = ListParams::default().labels("diskmoor.io/verify").fields(&format!("spec.nodeName={}", self.node));
        let mut containers: HashMap<String, JoinSet<()>> = HashMap::new();
        loop {
            for pod in pods.list(&own).await.unwrap() {
                let name = pod.name_any();
                if pod.metadata.deletion_timestamp.is_some() {
                    containers.entry(name.clone()).or_default().shutdown().await;
                    // The garbage collector may have been quicker.
                    let _ = pods.delete(&name, &DeleteParams::default().grace_period(0)).await;
                } else {
                    containers.entry(name).or_insert_with(|| JoinSet::from_iter([self.clone().run_container(pod)]));
                }
            }
            if self.plugins_clean.load(SeqCst) {
                self.report_cleaned().await;
            }
            tokio::time::sleep(Duration::from_millis(400)).await;
        }
    }

    async fn report_cleaned(&self) {
        let reports = Api::<AzDriverNode>::namespaced(self.client.clone(), &self.namespace);
        let report = reports.get(&self.node).await.unwrap();
        let fenced = Vec::from_iter(report.spec.fenced.into_iter().map(|entry| entry.uid));
        if fenced != report.status.unwrap_or_default().cleaned {
            let patch = Patch::Merge(json!({"status": {"cleaned": fenced}}));
            reports.patch_status(&self.node, &Default::default(), &patch).await.unwrap();
        }
    }

    async fn run_container(self: Arc<Self>, pod: Pod) {
        let (name, spec) = (pod.name_any(), pod.spec.unwrap());
        let (args, run) = (spec.containers[0].args.clone().unwrap(), spec.service_account_name.unwrap());
        let kubeconfig = self.kubeconfig_of(&run).await;
        match self.runtime {
            Runtime::Memory(_) => {
                let side = Side::BOTH.into_iter().find(|side| args.contains(&format!("--side={}", side.name())));
                let mailbox = Api::namespaced(diskmoor_sandbox::connect(&kubeconfig).await.unwrap(), &self.namespace);
                if let Err(error) = agent::serve(mailbox, run, side.unwrap(), self).await {
                    eprintln!("pod {name} has ended: {error:#}");
                }
            }
            Runtime::Binary => {
                assert!(args.iter().any(|arg| arg.starts_with("--metadata-endpoint=http://127.0.0.1:")), "{args:?}");
                let mut command = tokio::process::Command::new(env!("CARGO_BIN_EXE_diskmoor"));
                command.args(args).env_clear().env("KUBECONFIG", kubeconfig).kill_on_drop(true).status().await.unwrap();
            }
            Runtime::OldImage => {
                let ended = json!({"exitCode": 2, "message": "error: unrecognized subcommand 'verify-agent'\n\nUsage: diskmoor"});
                let container = json!({
                    "name": "agent", "image": "", "imageID": "", "ready": false, "restartCount": 0, "state": {"terminated": ended},
                });
                let patch = Patch::Merge(json!({"status": {"phase": "Failed", "containerStatuses": [container]}}));
                let pods = Api::<Pod>::namespaced(self.client.clone(), &self.namespace);
                // The other node's pod may have ended the run already.
                let _ = pods.patch_status(&name, &Default::default(), &patch).await;
            }
        }
    }

    /// A kubeconfig with the account's token, so that the agent has only the rights that the command gives it.
    async fn kubeconfig_of(&self, account: &str) -> PathBuf {
        let accounts = Api::<ServiceAccount>::namespaced(self.client.clone(), &self.namespace);
        let request: TokenRequest = from_value(json!({"spec": {"audiences": []}})).unwrap();
        let reply = accounts.create_token_request(account, &Default::default(), &request).await.unwrap();
        let mut kubeconfig: Value =
            serde_saphyr::from_str(&fs::read_to_string(&self.admin_kubeconfig).unwrap()).unwrap();
        kubeconfig["users"][0]["user"] = json!({"token": reply.status.unwrap().token});
        let path = self.dir.join(format!("{account}-{}.kubeconfig", self.node));
        fs::write(&path, kubeconfig.to_string()).unwrap();
        path
    }
}

#[async_trait::async_trait]
impl Host for Kubelet {
    async fn lists(&self, attachment: &Attachment) -> Result<bool, String> {
        self.metadata.lists(attachment).await
    }

    async fn open(&self, attachment: &Attachment) -> Result<Arc<dyn Disk>, String> {
        let Runtime::Memory(is_attached) = self.runtime.clone() else {
            unreachable!("only that runtime uses this host")
        };
        let (vm, handle) = (self.vm.clone(), attachment.handle.clone());
        Ok(self.disks.lock().unwrap().entry(handle.clone()).or_default().path(move || is_attached(&vm, &handle)))
    }

    fn new_disks_are_blank(&self) -> bool {
        true
    }
}
