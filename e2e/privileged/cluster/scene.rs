//! One test's namespace in the shared cluster, and the things that it can do and wait for there.

use std::{
    fmt::Debug,
    ops::Deref,
    time::{Duration, Instant},
};

use anyhow::Result;
use diskmoor_sandbox::objects;
use k8s_openapi::{
    NamespaceResourceScope,
    api::core::v1::{PersistentVolume, PersistentVolumeClaim, Pod, ServiceAccount},
};
use kube::{Api, Client, Resource};
use tokio::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};

use super::{Cluster, Node, WAIT_TIMEOUT, chart};

static TURNS: RwLock<()> = RwLock::const_new(());

enum ClusterAccess {
    Shared { _guard: RwLockReadGuard<'static, ()> },
    Alone { _guard: RwLockWriteGuard<'static, ()> },
}

/// Dereferences to the [`Cluster`].
pub struct TestNamespace {
    pub namespace: &'static str,
    pub client: Client,
    cluster: &'static Cluster,
    turn: ClusterAccess,
}

impl TestNamespace {
    /// A namespace for a test that runs beside others, and so must leave the nodes alone.
    pub async fn shared(namespace: &'static str) -> Self {
        Self::begin(namespace, ClusterAccess::Shared { _guard: TURNS.read().await }).await
    }

    /// A namespace for a test that has the cluster to itself. Nodes that it drains, taints, cuts off or kills are put
    /// right when it ends, and so is the chart if it fails.
    pub async fn alone(namespace: &'static str) -> Self {
        Self::begin(namespace, ClusterAccess::Alone { _guard: TURNS.write().await }).await
    }

    async fn begin(namespace: &'static str, turn: ClusterAccess) -> Self {
        let cluster = Cluster::shared();
        cluster.settle().unwrap();
        let client = cluster.plane.client().await.unwrap();
        Api::all(client.clone()).create(&Default::default(), &objects::namespace(namespace)).await.unwrap();
        let scene = Self { namespace, client, cluster, turn };
        let accounts = scene.api::<ServiceAccount>();
        scene.until("the service account that pods need", async || accounts.get("default").await).await;
        scene
    }

    pub fn api<K: Resource<DynamicType = (), Scope = NamespaceResourceScope>>(&self) -> Api<K> {
        Api::namespaced(self.client.clone(), self.namespace)
    }

    /// Runs kubectl in the test's namespace, and panics if it fails.
    pub fn run(&self, words: &str) -> String {
        self.kubectl(&format!("--namespace {} {words}", self.namespace)).run().unwrap()
    }

    /// YAML documents, or JSON objects one after another.
    pub fn apply(&self, manifest: impl ToString) {
        self.kubectl(&format!("apply --namespace {} --filename -", self.namespace)).input(manifest).run().unwrap();
    }

    pub fn shell(&self, pod: &str, script: &str) -> Result<String> {
        self.kubectl(&format!("exec --namespace {} {pod} -- sh -ec", self.namespace)).arg(script).run()
    }

    /// Repeats `probe` until it gives `Ok`. Its `Err` says what it saw instead.
    pub async fn until<T, E: Debug>(&self, what: &str, mut probe: impl AsyncFnMut() -> Result<T, E>) -> T {
        let deadline = Instant::now() + WAIT_TIMEOUT;
        loop {
            self.check().unwrap();
            match probe().await {
                Ok(value) => return value,
                Err(seen) if Instant::now() > deadline => panic!("gave up waiting for {what}; last saw {seen:?}"),
                Err(_) => tokio::time::sleep(Duration::from_millis(300)).await,
            }
        }
    }

    /// Waits until the pod runs, and returns its node.
    pub async fn running(&self, pod: &str) -> &'static Node {
        let probe = async || {
            let pod = self.api::<Pod>().get_opt(pod).await.unwrap().unwrap_or_default();
            let phase = pod.status.and_then(|status| status.phase);
            let running = phase.as_deref() == Some("Running") && pod.metadata.deletion_timestamp.is_none();
            pod.spec.and_then(|spec| spec.node_name).filter(|_| running).ok_or(phase)
        };
        self.cluster.node(&self.until(&format!("{pod} to run"), probe).await)
    }

    /// Waits until the pod's log is exactly these lines.
    pub async fn logs(&self, pod: &str, lines: &[&str]) {
        let probe = async || match self.api::<Pod>().logs(pod, &Default::default()).await {
            Ok(log) if log.lines().eq(lines.iter().copied()) => Ok(()),
            other => Err(other),
        };
        self.until(&format!("{pod} to print {lines:?}"), probe).await;
    }

    pub fn node(&self, name: &str) -> &'static Node {
        self.cluster.node(name)
    }

    /// The id of a bound claim's disk.
    pub async fn disk_of(&self, claim: &str) -> String {
        let claim = self.api::<PersistentVolumeClaim>().get(claim).await.unwrap();
        let name = claim.spec.unwrap().volume_name.expect("the claim is bound");
        let volume = Api::<PersistentVolume>::all(self.client.clone()).get(&name).await.unwrap();
        volume.spec.unwrap().csi.unwrap().volume_handle
    }

    /// The names of the nodes that the cloud really has the disk attached to, in order.
    pub fn holders(&self, disk: &str) -> Vec<&'static str> {
        self.cluster.nodes.iter().filter(|node| self.azure.is_attached(&node.vm, disk)).map(Node::name).collect()
    }

    /// Waits until the disk is gone from the cloud, and its data with it.
    pub async fn deleted(&self, disk: &str) {
        let probe = async || if self.azure.disk_exists(disk) { Err(self.holders(disk)) } else { Ok(()) };
        self.until(&format!("{disk} to be deleted"), probe).await;
        assert!(!self.azure.disk_file(disk).unwrap().exists());
    }

    fn end(&self) -> Result<()> {
        self.kubectl(&format!("delete namespace {} --wait=false", self.namespace)).run()?;
        if let ClusterAccess::Alone { .. } = self.turn {
            for node in &self.nodes {
                node.reconnect()?;
                node.boot()?;
                let untouched = r#"{"spec": {"unschedulable": null, "taints": null}}"#;
                self.kubectl(&format!("patch node {} --patch", node.name())).arg(untouched).run()?;
            }
        }
        self.check_permissions()
    }

    /// A test that fails halfway can leave a kubelet stopped or the chart changed, which would fail all the later ones.
    fn end_after_failure(&self) -> Result<()> {
        let ClusterAccess::Alone { .. } = self.turn else { return self.end() };
        for node in &self.nodes {
            // This fails for a node that was killed, whose boot starts the kubelet.
            let _ = node.start_kubelet();
        }
        let ended = self.end();
        chart::restore(self).and(ended)
    }
}

impl Deref for TestNamespace {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        self.cluster
    }
}

impl Drop for TestNamespace {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.describe(self.namespace));
            let _ = self.end_after_failure().inspect_err(|why| eprintln!("{why:#}"));
        } else {
            self.end().unwrap();
        }
    }
}
