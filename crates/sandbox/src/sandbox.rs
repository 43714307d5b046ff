//! The whole stage for a controller: a control plane with the CRDs, an emulated cloud, and nodes on its VMs.

use std::{
    fmt::Debug,
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use diskmoor_api::keys::DEFAULT_NAMESPACE;
use diskmoor_core::names::sanitized_driver;
use diskmoor_emulator::Profile;
use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, Client, Resource, ResourceExt, api::PostParams};
use serde::{Serialize, de::DeserializeOwned};
use tempfile::TempDir;

use crate::{
    Binaries, Cloud, CloudKind, ControlPlane, ControllerProcess, NodeSpec, Progress, SimulatedNode,
    control_plane::free_ports, install_crds, log_tail, objects,
};

const LEADER_TIMEOUT: Duration = Duration::from_secs(90);

/// Everything stops on drop.
pub struct Sandbox {
    client: Client,
    dir: PathBuf,
    /// Where each of the sandbox's controllers in turn serves the webhook.
    webhook: SocketAddr,
    nodes: Mutex<Vec<SimulatedNode>>,
    cloud: Cloud,
    plane: ControlPlane,
    /// Last, so that it is removed when nothing writes there any more.
    _temporary: Option<TempDir>,
}

impl Sandbox {
    /// How often its nodes renew their Leases. A kubelet takes 10 s, which would rule out a short `--fence-after`.
    pub const HEARTBEAT: Duration = Duration::from_secs(1);

    /// Starts all but the controller, with its state and logs in `dir`, which the caller removes.
    pub async fn start(
        binaries: &Binaries,
        dir: &Path,
        kind: CloudKind,
        profile: Profile,
        progress: Progress<'_>,
    ) -> Result<Self> {
        let Binaries { kubernetes_version, etcd_version, .. } = binaries;
        progress(&format!("Starting Kubernetes {kubernetes_version} on etcd {etcd_version}"));
        let plane = ControlPlane::start(binaries, dir, Default::default()).await?;
        let client = plane.client().await?;

        progress("Installing the CRDs");
        install_crds(&client).await?;
        create(Api::all(client.clone()), &objects::namespace(DEFAULT_NAMESPACE)).await?;
        create(Api::all(client.clone()), &objects::csi_driver(kind.driver())).await?;
        create(Api::all(client.clone()), &objects::default_class("standard", kind.driver())).await?;

        progress(&format!("Starting the {} emulator and three simulated nodes", kind.title()));
        let cloud = Cloud::start(kind, profile, dir).await?;
        let mut nodes = Vec::new();
        for spec in cloud.specs.clone() {
            let spec =
                NodeSpec { heartbeat: Self::HEARTBEAT, plugin_namespace: Some(DEFAULT_NAMESPACE.into()), ..spec };
            nodes.push(SimulatedNode::start(client.clone(), spec).await?);
        }
        let [port] = free_ports()?;
        let webhook = (Ipv4Addr::LOCALHOST, port).into();
        create(Api::all(client.clone()), &objects::steering(kind.driver(), webhook)).await?;
        Ok(Self { client, dir: dir.to_owned(), webhook, nodes: nodes.into(), cloud, plane, _temporary: None })
    }

    /// Starts a sandbox in a folder that goes with it.
    pub async fn start_temporary(
        binaries: &Binaries,
        kind: CloudKind,
        profile: Profile,
        progress: Progress<'_>,
    ) -> Result<Self> {
        let dir = tempfile::Builder::new().prefix("diskmoor-").tempdir();
        let dir = dir.context("cannot make a temporary folder; set TMPDIR to one that you can write")?;
        let sandbox = Self::start(binaries, dir.path(), kind, profile, progress).await?;
        Ok(Self { _temporary: Some(dir), ..sandbox })
    }

    pub fn client(&self) -> Client {
        self.client.clone()
    }

    pub fn control_plane(&self) -> &ControlPlane {
        &self.plane
    }

    pub fn cloud(&self) -> &Cloud {
        &self.cloud
    }

    /// Ends a node's kubelet and leaves its VM running, which is how a network partition looks from the cluster.
    pub fn silence(&self, node: &str) {
        self.nodes.lock().unwrap_or_else(PoisonError::into_inner).retain(|running| running.name() != node);
    }

    /// Makes a disk, and a PersistentVolume and a claim in `default` under the same name. Returns the disk's id.
    pub async fn add_volume(&self, name: &str, shares: u32) -> Result<String> {
        let id = self.cloud.add_disk(name, shares);
        let mut volume = objects::persistent_volume(name, self.cloud.kind().driver(), &id);
        if let Some(csi) = volume.spec.as_mut().and_then(|spec| spec.csi.as_mut()) {
            csi.volume_attributes = self.cloud.attributes(shares);
        }
        create(Api::all(self.client()), &volume).await?;
        create(Api::namespaced(self.client(), "default"), &objects::claim("default", name, name)).await?;
        Ok(id)
    }

    /// Starts a controller that, if it is killed, keeps the next one waiting for `lease` at most.
    pub fn start_controller(&self, executable: &Path, lease: Duration, flags: &[&str]) -> Result<ControllerProcess> {
        // Naming the file keeps the controller from preferring a cloud-provider Secret that a user has applied.
        let config = self.cloud.config.to_str().context("the sandbox's folder must have a UTF-8 name")?;
        let (lease, webhook) = (format!("{}s", lease.as_secs()), self.webhook.to_string());
        let args =
            ["--cloud-config", config, "--leader-election-lease-duration", &lease, "--webhook-endpoint", &webhook];
        let kind = format!("--cloud={}", self.cloud.kind());
        let args = [&args[..], &[&kind], flags].concat();
        let log = self.dir.join("controller.log");
        ControllerProcess::start(executable, self.plane.controller_kubeconfig(), self.cloud.env.clone(), &args, log)
    }

    /// Waits until the sandbox's first controller leads.
    pub async fn wait_for_leader(&self, controller: &ControllerProcess) -> Result<()> {
        let leases = Api::<Lease>::namespaced(self.client(), "kube-system");
        // The one that the external-attacher would hold.
        let name = format!("external-attacher-leader-{}", sanitized_driver(self.cloud.kind().driver()));
        let deadline = Instant::now() + LEADER_TIMEOUT;
        loop {
            self.plane.check()?;
            controller.check()?;
            if leases.get_opt(&name).await.context("cannot read the controller's Lease")?.is_some() {
                return Ok(());
            }
            ensure!(
                Instant::now() < deadline,
                "the controller does not lead after {LEADER_TIMEOUT:?}. {}",
                log_tail(controller.log_path())
            );
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }
}

async fn create<K>(api: Api<K>, object: &K) -> Result<()>
where
    K: Resource<DynamicType = ()> + Clone + Debug + Serialize + DeserializeOwned,
{
    let created = api.create(&PostParams::default(), object).await;
    created.map(drop).with_context(|| format!("cannot create {} {}", K::kind(&()), object.name_any()))
}
