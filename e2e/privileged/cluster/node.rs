//! One real node: its configuration, and the ways in which a test can break it. `scripts/boot` runs it.

use std::{
    env,
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
    sync::Mutex,
};

use anyhow::{Context, Result};
use diskmoor_emulator::{Emulator, LOCATION, Vm};
use diskmoor_sandbox::{ControlPlane, Process};
use rustix::process::{Resource, getrlimit};
use serde_json::{Value, json};

use super::{BUSYBOX, ZONE, network::Port};
use crate::program::Program;

/// Where `scripts/boot` puts the emulator's folder of device links. The node's `/dev` is the machine's.
pub const DEVICE_LINKS: &str = "/run/vm-dev";
const BOOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../e2e/privileged/scripts/boot");

pub struct Node {
    pub vm: Vm,
    port: Port,
    dir: PathBuf,
    dev_root: PathBuf,
    kubeconfig: PathBuf,
    process: Mutex<Option<Process>>,
}

impl Node {
    /// Returns while it is still starting.
    pub(super) fn create(number: u8, vm: Vm, azure: &Emulator, plane: &ControlPlane, parent: &Path) -> Result<Self> {
        let dir = parent.join(&vm.computer_name);
        let port = Port::create(&vm.computer_name, number)?;
        // Half a gigabyte of images, which on a disk is slow to sync and slow to delete.
        Program::new("mount --mkdir -t tmpfs tmpfs").arg(dir.join("state")).run()?;
        fs::create_dir_all(dir.join("cni"))?;
        fs::write(dir.join("cni/pods.conflist"), pod_network(&port).to_string())?;
        fs::write(dir.join("containerd.toml"), containerd_config(&dir))?;
        fs::write(dir.join("kubelet.json"), kubelet_config(&vm, &port, plane).to_string())?;
        let dev_root = azure.dev_root(&vm).context("the emulator has no backing")?;
        let kubeconfig = plane.kubelet_kubeconfig(&vm.computer_name);
        let node = Self { vm, port, dir, dev_root, kubeconfig, process: Mutex::default() };
        node.boot()?;
        Ok(node)
    }

    pub fn name(&self) -> &str {
        &self.vm.computer_name
    }

    /// Starts it, with a new boot id and the files that it had, unless it is running.
    pub fn boot(&self) -> Result<()> {
        let mut process = self.process.lock().unwrap();
        if process.is_none() {
            let mut command = Command::new("nsenter");
            command.current_dir(&self.dir).arg(format!("--net=/run/netns/{}", self.port.namespace));
            command.args([BOOT, self.name()]).arg(&self.dev_root).arg("--kubeconfig").arg(&self.kubeconfig);
            command.arg(format!("--node-ip={}", self.port.address));
            // On Azure, the cloud's node manager adds these.
            command.arg(format!(
                "--node-labels=topology.kubernetes.io/region={LOCATION},topology.kubernetes.io/zone={LOCATION}-{ZONE},\
                 node.kubernetes.io/instance-type={}",
                self.vm.size
            ));
            *process = Some(Process::spawn(self.name(), command, &self.dir.join("boot.log"))?);
        }
        Ok(())
    }

    /// Returns when its kubelet and containers have been killed. The cloud is not told, and it is no power cut: the
    /// kernel unmounts the node's filesystems cleanly unless their disks were detached first.
    pub fn kill(&self) -> Result<()> {
        self.process.lock().unwrap().take();
        // The node's first process has this file locked, and takes the others with it.
        Ok(File::open(self.dir.join("boot.log"))?.lock()?)
    }

    /// Returns when the kubelet has been killed. Its containers and mounts stay.
    pub fn stop_kubelet(&self) -> Result<()> {
        self.shell(
            "touch /run/kubelet.stopped; kill -KILL $(</run/kubelet.pid); \
             while [[ -e /run/kubelet.pid ]]; do sleep 0.1; done",
        )
        .map(drop)
    }

    pub fn start_kubelet(&self) -> Result<()> {
        self.shell("rm -f /run/kubelet.stopped").map(drop)
    }

    /// Runs a bash script among the node's own mounts and processes, and returns its output.
    pub fn shell(&self, script: &str) -> Result<String> {
        Program::new(&self.enter()?).arg(script).run()
    }

    /// Runs a script on the node in the background, until the result is dropped.
    pub fn spawn(&self, script: &str, log: &Path) -> Result<Process> {
        let mut command = Command::new("env");
        command.args(self.enter()?.split(' ')).arg(script);
        Process::spawn("a script", command, log)
    }

    fn enter(&self) -> Result<String> {
        let id = self.process.lock().unwrap().as_ref().context("the node is not running")?.id();
        let namespaces = format!("--mount=/proc/{id}/ns/mnt --pid=/proc/{id}/ns/pid_for_children");
        Ok(format!("nsenter {namespaces} setpriv --pdeathsig KILL bash -ec"))
    }

    /// Cuts the node off from the API server. Its pods go on running, and writing.
    pub fn cut_off(&self) -> Result<()> {
        self.port.reach_api_server(false)
    }

    pub fn unplug(&self) -> Result<()> {
        self.port.plug(false)
    }

    pub fn reconnect(&self) -> Result<()> {
        self.port.plug(true)?;
        self.port.reach_api_server(true)
    }

    /// Fails if it has ended without being killed.
    pub(super) fn check(&self) -> Result<()> {
        self.process.lock().unwrap().as_ref().map_or(Ok(()), Process::check)
    }

    /// The files, which can be read whatever state the node is in.
    pub fn container_logs(&self, namespace: &str) -> Vec<PathBuf> {
        let entries = |dir: PathBuf| fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
        let pods = entries(self.dir.join("log/pods"));
        let pods = pods.filter(|pod| pod.to_string_lossy().contains(&format!("/pods/{namespace}_")));
        pods.flat_map(entries).flat_map(entries).collect()
    }
}

fn pod_network(port: &Port) -> Value {
    let addresses = json!({"type": "host-local", "subnet": port.pod_subnet, "routes": [{"dst": "10.0.0.0/8"}]});
    json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": addresses}]})
}

fn containerd_config(dir: &Path) -> String {
    format!(
        r#"version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{BUSYBOX}"
# Root in a container may lack CAP_SYS_RESOURCE.
restrict_oom_score_adj = true
# Its profile would be loaded for the whole machine.
disable_apparmor = true
cni = {{ bin_dir = "/usr/lib/cni", conf_dir = {:?} }}
"#,
        dir.join("cni")
    )
}

fn kubelet_config(vm: &Vm, port: &Port, plane: &ControlPlane) -> Value {
    json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "providerID": vm.provider_id,
        "address": port.address,
        "healthzPort": 0,
        "authentication": {
            "x509": {"clientCAFile": plane.authority()},
            "webhook": {"enabled": false},
            "anonymous": {"enabled": false},
        },
        "authorization": {"mode": "AlwaysAllow"},
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "volumePluginDir": "/var/lib/flex",
        "resolvConf": "",
        // Nothing answers there. Without it, every pod gets a warning.
        "clusterDNS": ["10.96.0.10"],
        // A volume is mounted only after a status update has reported it in use. The benchmark keeps the default.
        "nodeStatusUpdateFrequency": if env::var_os("PRIVILEGED_BENCHMARK").is_some() { "10s" } else { "2s" },
        "nodeStatusReportFrequency": "5m",
        // The rest keeps the kubelet from managing the machine, which is not its own.
        "protectKernelDefaults": true,
        "makeIPTablesUtilChains": false,
        "cgroupDriver": "cgroupfs",
        "enforceNodeAllocatable": [],
        "failSwapOn": false,
        "oomScoreAdj": 0,
        "maxOpenFiles": getrlimit(Resource::Nofile).maximum,
        "evictionHard": {"memory.available": "0%"},
        "imageGCHighThresholdPercent": 100,
    })
}
