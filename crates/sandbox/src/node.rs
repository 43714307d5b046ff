//! A node without a machine: it does the part of a kubelet's work that the attach-detach logic can see.
//!
//! The order is the kubelet's. A volume is listed in `volumesInUse` before its pod starts, the pod starts only
//! when the volume is in `volumesAttached`, and its plugin has staged it, and the entry goes only after the pod has
//! stopped and the plugin has unstaged it. A volume whose CSIDriver has `attachRequired: false` is neither listed nor waited for.

use std::{
    collections::{BTreeSet, HashMap},
    fmt::Debug,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use futures::{
    FutureExt, StreamExt,
    future::{OptionFuture, join},
    stream,
};
use k8s_openapi::api::{
    coordination::v1::Lease,
    core::v1::{Node, NodeStatus, PersistentVolume, PersistentVolumeClaim, Pod},
    storage::v1::CSIDriver,
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions},
    runtime::{WatchStreamExt, reflector, watcher},
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::json;
use tokio::task::JoinHandle;

use crate::{
    objects::{self, NodeSpec, now},
    plugin::SimulatedPlugin,
    resize,
};

const RETRY: Duration = Duration::from_millis(200);

/// A simulated node, which runs on the runtime that started it. Dropping it is a power cut: the heartbeats stop and the
/// objects stay.
#[derive(Debug)]
pub struct SimulatedNode {
    name: String,
    kubelet: JoinHandle<()>,
}

impl SimulatedNode {
    /// Registers the Node and its CSINode, or takes over existing ones as a restarted kubelet does.
    pub async fn start(client: Client, spec: NodeSpec) -> Result<Self> {
        let plugin = match &spec.plugin_namespace {
            Some(namespace) => Some(SimulatedPlugin::start(client.clone(), namespace, &spec).await?),
            None => None,
        };
        let reservations = OptionFuture::from(plugin.as_ref().map(SimulatedPlugin::follow_reservations));
        let kubelet = Kubelet {
            client: client.clone(),
            name: spec.name.clone(),
            volumes: HashMap::new(),
            direct: BTreeSet::new(),
            plugin,
            finishes_resizes: spec.finishes_resizes,
            has_synced: false,
        };
        Self::register(client, spec, join(kubelet.run(), reservations).map(drop)).await
    }

    /// A node that only sends heartbeats, and leaves its pods and `volumesInUse` to the caller.
    pub async fn start_idle(client: Client, spec: NodeSpec) -> Result<Self> {
        Self::register(client, spec, async {}).await
    }

    async fn register(client: Client, spec: NodeSpec, pods: impl Future<Output = ()> + Send + 'static) -> Result<Self> {
        // The CSINode comes first, so that whoever sees the Node can look up its id.
        create_if_missing(&client, &objects::csi_node(&spec)).await?;
        create_if_missing(&client, &objects::node(&spec)).await?;
        let name = spec.name;
        renew_lease(&client, &name).await.with_context(|| format!("cannot write the Lease of node {name}"))?;
        let heartbeats = send_heartbeats(client, name.clone(), spec.heartbeat);
        let kubelet = tokio::spawn(async {
            tokio::join!(heartbeats, pods);
        });
        Ok(Self { name, kubelet })
    }

    pub fn name(&self) -> &str {
        &self.name
    }
}

impl Drop for SimulatedNode {
    fn drop(&mut self) {
        self.kubelet.abort();
    }
}

async fn create_if_missing<K>(client: &Client, object: &K) -> Result<()>
where
    K: Resource<DynamicType = ()> + Clone + Debug + Serialize + DeserializeOwned,
{
    match Api::<K>::all(client.clone()).create(&PostParams::default(), object).await {
        Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(()),
        result => result.map(drop).with_context(|| format!("cannot create {} {}", K::kind(&()), object.name_any())),
    }
}

async fn send_heartbeats(client: Client, name: String, period: Duration) {
    loop {
        tokio::time::sleep(period).await;
        if let Err(error) = renew_lease(&client, &name).await {
            tracing::debug!(node = name, %error, "a heartbeat failed");
        }
    }
}

async fn renew_lease(client: &Client, name: &str) -> kube::Result<Lease> {
    let lease = json!({
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "metadata": {"name": name},
        "spec": {
            "holderIdentity": name,
            "leaseDurationSeconds": 40,
            "renewTime": format!("{:.6}", jiff::Timestamp::now()),
        },
    });
    let leases = Api::namespaced(client.clone(), "kube-node-lease");
    leases.patch(name, &PatchParams::apply("kubelet").force(), &Patch::Apply(lease)).await
}

struct Kubelet {
    client: Client,
    name: String,
    /// The unique names of each pod's volumes, by pod UID. A running pod keeps them even if its PV goes.
    volumes: HashMap<String, Vec<String>>,
    /// The volumes that needed no attach when this kubelet first met them.
    direct: BTreeSet<String>,
    plugin: Option<SimulatedPlugin>,
    finishes_resizes: bool,
    /// Whether a sync has succeeded since this kubelet started.
    has_synced: bool,
}

impl Kubelet {
    async fn run(mut self) {
        let only = |field: &str| watcher::Config::default().fields(&format!("{field}={}", self.name));
        let (pods, writer) = reflector::store::<Pod>();
        let pod_events = watcher(Api::all(self.client.clone()), only("spec.nodeName")).default_backoff();
        let node_events = watcher(Api::<Node>::all(self.client.clone()), only("metadata.name")).default_backoff();
        let reports = self.plugin.as_ref().map(|plugin| watcher(plugin.reports.clone(), only("metadata.name")));
        let report_events = stream::iter(reports).flat_map(WatchStreamExt::default_backoff);
        let (claims, claim_writer) = reflector::store::<PersistentVolumeClaim>();
        let all_claims = self.finishes_resizes.then(|| watcher(Api::all(self.client.clone()), Default::default()));
        let claim_events = stream::iter(all_claims).flat_map(WatchStreamExt::default_backoff).reflect(claim_writer);
        let mut changes = stream::select(
            pod_events.reflect(writer).map(|event| matches!(event, Ok(watcher::Event::InitDone))),
            stream::select(
                node_events.map(|_| false),
                stream::select(report_events.map(|_| false), claim_events.map(|_| false)),
            ),
        )
        .ready_chunks(256)
        .boxed();

        // Before the first list of pods, an empty store would release volumes that are in use.
        let (mut listed, mut settled) = (false, true);
        let disks = self.plugin.as_ref().and_then(SimulatedPlugin::disks);
        loop {
            tokio::select! {
                Some(()) = OptionFuture::from(disks.as_ref().map(|disks| disks.changed.notified())) => {}
                Some(batch) = changes.next() => listed |= batch.contains(&true),
                () = tokio::time::sleep(RETRY), if !settled => {}
                else => return,
            }
            if listed {
                let result = self.sync(&pods.state(), &claims.state()).await;
                settled = result.inspect_err(|error| tracing::debug!(node = self.name, "{error:#}")).is_ok();
                self.has_synced |= settled;
            }
        }
    }

    /// Brings the node in line with its pods. One pod's trouble does not hold up the others, but is returned so that
    /// the sync is repeated.
    async fn sync(&mut self, pods: &[Arc<Pod>], claims: &[Arc<PersistentVolumeClaim>]) -> Result<()> {
        let mut outcome = Ok(());
        let mut live = Vec::new();
        let mut volumes = HashMap::new();
        for pod in pods.iter().filter(|pod| pod.metadata.deletion_timestamp.is_none() && !has_finished(pod)) {
            let uid = pod.uid().unwrap_or_default();
            let names = match self.volumes.get(&uid) {
                Some(names) => Ok(names.clone()),
                None => self.look_up_volumes(pod).await,
            };
            match names {
                Ok(names) => {
                    volumes.insert(uid, names.clone());
                    live.push((pod, names));
                }
                Err(error) => outcome = Err(error),
            }
        }
        self.direct.retain(|name| volumes.values().flatten().any(|used| used == name));
        self.volumes = volumes;
        if let Some(plugin) = &mut self.plugin {
            plugin.unstage_all_but(self.volumes.values().flatten()).await;
            outcome = outcome.and(plugin.report().await);
        }
        for pod in pods.iter().filter(|pod| pod.metadata.deletion_grace_period_seconds.is_some_and(|grace| grace > 0)) {
            self.finish(pod).await?;
        }

        let Some(status) = self.report_status().await? else { return Ok(()) };
        let attached: BTreeSet<_> = status.volumes_attached.iter().flatten().map(|volume| &volume.name).collect();
        for (pod, names) in live {
            if phase(pod) == "Pending" && names.iter().all(|name| attached.contains(name) || self.direct.contains(name))
            {
                outcome = outcome.and(self.start_pod(pod, &names).await);
            } else if phase(pod) == "Running" {
                // Kubernetes marks the pods of a silent node as not ready, and their kubelet corrects that on its return.
                if !self.has_synced && !is_ready(pod) {
                    outcome = outcome.and(self.mark_running(pod).await);
                }
                for claim in claims.iter().filter(|claim| resize::awaits(claim, pod)) {
                    outcome = outcome.and(resize::finish(&self.client, claim).await);
                }
            }
        }
        outcome
    }

    async fn start_pod(&mut self, pod: &Pod, volumes: &[String]) -> Result<()> {
        if let Some(plugin) = self.plugin.as_mut().filter(|_| !volumes.is_empty()) {
            let mut staged = Ok(());
            for name in volumes {
                staged = staged.and(plugin.stage(name).await);
            }
            plugin.report().await.and(staged)?;
        }
        self.mark_running(pod).await
    }

    async fn look_up_volumes(&mut self, pod: &Pod) -> Result<Vec<String>> {
        let claims = self.beside::<PersistentVolumeClaim>(pod);
        let volumes = pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
        let wanted: Vec<_> = volumes.filter_map(|volume| volume.persistent_volume_claim.as_ref()).collect();
        let mut names = Vec::new();
        for source in wanted {
            let bound = claims.get(&source.claim_name).await?.spec.and_then(|spec| spec.volume_name);
            let bound = bound.with_context(|| format!("claim {} is not bound yet", source.claim_name))?;
            let volume = Api::<PersistentVolume>::all(self.client.clone()).get(&bound).await?;
            names.extend(objects::unique_name_of(&volume));
        }
        for name in &names {
            if !self.volumes.values().flatten().any(|known| known == name) && self.needs_no_attach(name).await? {
                self.direct.insert(name.clone());
            }
        }
        Ok(names)
    }

    async fn needs_no_attach(&self, unique_name: &str) -> Result<bool> {
        let driver = unique_name.strip_prefix("kubernetes.io/csi/").and_then(|rest| rest.split_once('^'));
        let Some((driver, _)) = driver else { return Ok(false) };
        let object = Api::<CSIDriver>::all(self.client.clone()).get_opt(driver).await?;
        Ok(object.is_some_and(|object| object.spec.attach_required == Some(false)))
    }

    /// Brings `volumesInUse` and the Ready condition up to date, and returns the status unless the Node is gone.
    async fn report_status(&self) -> Result<Option<NodeStatus>> {
        let nodes = Api::<Node>::all(self.client.clone());
        let Some(node) = nodes.get_opt(&self.name).await? else { return Ok(None) };
        let status = node.status.unwrap_or_default();
        let in_use: BTreeSet<_> = self.volumes.values().flatten().filter(|name| !self.direct.contains(*name)).collect();
        let mut changes = serde_json::Map::new();
        if in_use != status.volumes_in_use.iter().flatten().collect() {
            changes.insert("volumesInUse".to_owned(), json!(in_use));
        }
        if !status.conditions.iter().flatten().any(|condition| condition.type_ == "Ready" && condition.status == "True")
        {
            changes.insert("conditions".to_owned(), json!([objects::ready_condition()]));
        }
        if changes.is_empty() {
            return Ok(Some(status));
        }
        let patch = Patch::Strategic(json!({"status": changes}));
        Ok(nodes.patch_status(&self.name, &PatchParams::default(), &patch).await?.status)
    }

    async fn mark_running(&self, pod: &Pod) -> Result<()> {
        // Kubernetes takes a terminating pod with no running container for finished, and detaches too early.
        let containers: Vec<_> = (pod.spec.iter().flat_map(|spec| &spec.containers))
            .map(|container| {
                json!({
                    "name": container.name,
                    "image": container.image,
                    "imageID": "",
                    "ready": true,
                    "started": true,
                    "restartCount": 0,
                    "state": {"running": {"startedAt": now()}},
                })
            })
            .collect();
        let conditions = ["Initialized", "ContainersReady", "Ready"]
            .map(|kind| json!({"type": kind, "status": "True", "lastTransitionTime": now()}));
        let patch = Patch::Strategic(json!({
            "metadata": {"uid": pod.uid()},
            "status": {"phase": "Running", "startTime": now(), "conditions": conditions, "containerStatuses": containers},
        }));
        self.beside::<Pod>(pod).patch_status(&pod.name_any(), &PatchParams::default(), &patch).await?;
        Ok(())
    }

    async fn finish(&self, pod: &Pod) -> Result<()> {
        let this_one = Preconditions { uid: pod.uid(), resource_version: None };
        let params = DeleteParams::default().grace_period(0).preconditions(this_one);
        match self.beside::<Pod>(pod).delete(&pod.name_any(), &params).await {
            Err(kube::Error::Api(status)) if status.is_not_found() || status.is_conflict() => Ok(()),
            result => Ok(result.map(drop)?),
        }
    }

    /// The objects of one kind in the pod's namespace.
    fn beside<K>(&self, pod: &Pod) -> Api<K>
    where
        K: Resource<DynamicType = (), Scope = k8s_openapi::NamespaceResourceScope>,
    {
        Api::namespaced(self.client.clone(), &pod.namespace().unwrap_or_default())
    }
}

fn phase(pod: &Pod) -> &str {
    pod.status.as_ref().and_then(|status| status.phase.as_deref()).unwrap_or("Pending")
}

fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

fn has_finished(pod: &Pod) -> bool {
    matches!(phase(pod), "Succeeded" | "Failed")
}
