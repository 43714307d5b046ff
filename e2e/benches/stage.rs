//! A new cluster and cloud for any attacher of Azure disks. It is driven through built-in objects alone.

use std::{
    cell::Cell,
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    path::Path,
    time::{Duration, Instant},
};

use diskmoor_api::keys::{AZURE_DRIVER, DEFAULT_NAMESPACE};
use diskmoor_core::names;
use diskmoor_emulator::{
    CallKind, ConfigFiles, DiskSpec, Emulator, Latencies, Options, Profile, Throttling, Vm, VmSpec,
};
use diskmoor_sandbox::{Binaries, ControlPlane, ControlPlaneOptions, NodeSpec, SimulatedNode, install_crds, objects};
use futures::{StreamExt, stream};
use k8s_openapi::api::{
    coordination::v1::Lease,
    core::v1::{Node, PersistentVolume, PersistentVolumeClaim, Pod},
    storage::v1::VolumeAttachment,
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{Patch, PatchParams},
    core::Request,
    runtime::watcher::Config,
};
use serde_json::{Value, from_value, json};
use tempfile::TempDir;

use crate::{
    attacher::{Attacher, Program},
    cluster::heartbeat,
    feed::Feed,
    rig::create,
    short,
};

pub const NAMESPACE: &str = "default";
/// Azure's speeds, from the usual to the worst.
pub const PROFILES: [Profile; 3] = [Profile::Recorded, Profile::ScaleSet, Profile::Degraded];
/// A VM size that takes 32 disks.
const VM_SIZE: &str = "Standard_D16s_v5";
/// A VM size that takes 64 disks.
pub const LARGE_VM_SIZE: &str = "Standard_D32s_v6";
const SCALE_SET: usize = 100;
/// How many requests to the API server are open at once.
const WIDTH: usize = 16;
/// The API server holds back each create for 2 s until its CRD is 5 s old, by a time that it rounds to seconds.
const NEW_CRD: Duration = Duration::from_secs(6);
/// The one that every driver with an external-attacher holds.
const LEASE: &str = "external-attacher-leader-disk-csi-azure-com";

pub struct BenchCluster<'a> {
    pub client: Client,
    pub azure: Emulator,
    program: &'a Program,
    config: ConfigFiles,
    /// The cluster has the controller-manager and the scheduler, and nodes that run pods.
    whole: bool,
    replicas: Cell<u32>,
    plane: ControlPlane,
    dir: TempDir,
}

pub struct Host {
    pub name: String,
    pub vm: Vm,
    _kubelet: SimulatedNode,
}

/// The name of its disk, its PersistentVolume and its claim, and the disk's id.
pub struct Volume {
    pub name: String,
    pub id: String,
}

/// Azure's call limits, and the profile's times as they are.
pub fn exactly(profile: Profile) -> Options {
    let quick = Profile::Custom(Latencies::all(short::CLOUD_TIME.min(profile.latencies().attach)));
    Options { profile: short::pick(profile, quick), throttling: Throttling::enforced(), ..Options::default() }
}

/// Azure's call limits, and the profile's times spread evenly over 2 s around their value: one period of polling.
pub fn azure(profile: Profile) -> Options {
    let (mut times, second) = (profile.latencies(), Duration::from_secs(1));
    if times.jitter.is_zero() {
        times = Latencies { attach: times.attach - second, detach: times.detach - second, jitter: second * 2, ..times };
    }
    exactly(Profile::Custom(times))
}

/// Does `work` for each item, a few at a time and in order.
pub async fn for_all<T, U>(items: impl IntoIterator<Item = T>, work: impl AsyncFn(T) -> U) -> Vec<U> {
    stream::iter(items).map(|item| work(item)).buffered(WIDTH).collect().await
}

impl<'a> BenchCluster<'a> {
    /// An API server alone. The benchmark plays the rest of Kubernetes.
    pub async fn bare(program: &'a Program, cloud: Options) -> Self {
        Self::start(program, cloud, false).await
    }

    pub async fn whole(program: &'a Program, cloud: Options) -> Self {
        Self::start(program, cloud, true).await
    }

    async fn start(program: &'a Program, cloud: Options, whole: bool) -> Self {
        let dir = tempfile::Builder::new().prefix("diskmoor-bench-").tempdir().unwrap();
        let binaries = Binaries::find(|step| eprintln!("{step}")).await.unwrap();
        let options = ControlPlaneOptions { controller_manager: whole, scheduler: whole, audit_log: false };
        let plane = ControlPlane::start(&binaries, dir.path().join("plane"), options).await.unwrap();
        let client = plane.client().await.unwrap();
        if matches!(program, Program::Diskmoor) {
            install_crds(&client).await.unwrap();
            tokio::time::sleep(short::pick(NEW_CRD, Duration::ZERO)).await;
        }
        create(&Api::all(client.clone()), objects::namespace(DEFAULT_NAMESPACE)).await;
        create(&Api::all(client.clone()), objects::csi_driver(AZURE_DRIVER)).await;
        let azure = Emulator::start(cloud).await.unwrap();
        let config = azure.write_config(dir.path()).unwrap();
        Self { client, azure, program, config, whole, replicas: Cell::new(0), plane, dir }
    }

    pub fn all<K: Resource<DynamicType = ()>>(&self) -> Api<K> {
        Api::all(self.client.clone())
    }

    /// An administrator's kubeconfig.
    pub fn kubeconfig(&self) -> &Path {
        self.plane.kubeconfig()
    }

    pub fn claims(&self) -> Api<PersistentVolumeClaim> {
        Api::namespaced(self.client.clone(), NAMESPACE)
    }

    pub fn pods(&self) -> Api<Pod> {
        Api::namespaced(self.client.clone(), NAMESPACE)
    }

    /// Starts a replica of the attacher, in an empty folder of its own.
    pub fn spawn(&self) -> Attacher {
        let dir = self.dir.path().join(format!("attacher-{}", self.replicas.replace(self.replicas.get() + 1)));
        std::fs::create_dir(&dir).unwrap();
        let mut env = self.config.env();
        env.extend([("KUBECONFIG", self.plane.controller_kubeconfig().into()), ("HOME", dir.clone())]);
        Attacher::start(self.program, &dir, env)
    }

    /// Starts the only replica, and returns the moment that it leads.
    pub async fn lead(&self) -> Attacher {
        let mut lease = self.lease().await;
        let attacher = self.spawn();
        let held = |lease: Lease| lease.spec?.holder_identity.filter(|holder| !holder.is_empty());
        let what = format!("the attacher to take Lease kube-system/{LEASE}");
        self.beside(&attacher, lease.applied(&what, held)).await;
        attacher
    }

    /// Waits for `work`, and fails at once if the attacher ends.
    pub async fn beside<T>(&self, attacher: &Attacher, work: impl Future<Output = T>) -> T {
        let watch = async {
            loop {
                tokio::time::sleep(Duration::from_secs(1)).await;
                attacher.check();
                self.plane.check().unwrap();
            }
        };
        tokio::select! { done = work => done, never = watch => never }
    }

    pub async fn lease(&self) -> Feed<Lease> {
        let only = Config::default().fields(&format!("metadata.name={LEASE}"));
        Feed::open(Api::namespaced(self.client.clone(), "kube-system"), only).await
    }

    /// Nodes on instances of uniform scale sets, as on AKS.
    pub async fn hosts(&self, numbers: Range<usize>) -> Vec<Host> {
        self.hosts_of_size(numbers, VM_SIZE).await
    }

    pub async fn hosts_of_size(&self, numbers: Range<usize>, size: &str) -> Vec<Host> {
        let start = async |number: usize| {
            let spec = VmSpec::uniform(format!("pool{}-vmss", number / SCALE_SET), (number % SCALE_SET) as u32);
            let vm = self.azure.add_vm(spec.size(size));
            let spec = NodeSpec {
                slots: Some(vm.slots),
                labels: [("node.kubernetes.io/instance-type".into(), size.into())].into(),
                heartbeat: heartbeat(),
                ..NodeSpec::new(&vm.computer_name, &vm.provider_id)
            };
            let kubelet = match self.whole {
                true => SimulatedNode::start(self.client.clone(), spec).await,
                false => SimulatedNode::start_idle(self.client.clone(), spec).await,
            };
            Host { name: vm.computer_name.clone(), vm, _kubelet: kubelet.unwrap() }
        };
        for_all(numbers, start).await
    }

    /// Disks with bound claims, named as a provisioner names them.
    pub async fn volumes(&self, numbers: impl IntoIterator<Item = usize>) -> Vec<Volume> {
        let make = async |number: usize| {
            let name = format!("pvc-00000000-0000-4000-8000-{number:012}");
            let id = self.azure.add_disk(DiskSpec::new(&name));
            let mut claim = objects::claim(NAMESPACE, &name, &name);
            claim.annotations_mut().insert("volume.kubernetes.io/storage-provisioner".into(), AZURE_DRIVER.into());
            let claim = create(&self.claims(), claim).await;
            let mut pv = objects::persistent_volume(&name, AZURE_DRIVER, &id);
            let spec = pv.spec.as_mut().unwrap();
            spec.claim_ref = Some(claim.object_ref(&()));
            let attributes = json!({
                "csi.storage.k8s.io/pv/name": name,
                "csi.storage.k8s.io/pvc/name": name,
                "csi.storage.k8s.io/pvc/namespace": NAMESPACE,
                "requestedsizegib": "10",
                "skuName": "Premium_LRS",
            });
            spec.csi.as_mut().unwrap().volume_attributes = from_value(attributes).unwrap();
            create(&self.all(), pv).await;
            if !self.whole {
                let bound =
                    json!({"phase": "Bound", "accessModes": ["ReadWriteOnce"], "capacity": {"storage": "10Gi"}});
                set_status(self.claims(), &name, bound).await;
                set_status(self.all::<PersistentVolume>(), &name, json!({"phase": "Bound"})).await;
            }
            Volume { name, id }
        };
        for_all(numbers, make).await
    }

    /// Deals the volumes out to the hosts, asks for all of them at once, and gives the time until the last is attached.
    pub async fn attach(&self, volumes: &[Volume], hosts: &[Host]) -> Duration {
        let label = &volumes[0].name;
        let mut feed = Feed::open(self.all(), Config::default().labels(&format!("batch={label}"))).await;
        let ask = async |(volume, host): (&Volume, &Host)| {
            let attachment = json!({
                "metadata": {
                    "name": names::volume_attachment(AZURE_DRIVER, &volume.id, &host.name),
                    "labels": {"batch": label},
                },
                "spec": {"attacher": AZURE_DRIVER, "nodeName": host.name, "source": {"persistentVolumeName": volume.name}},
            });
            create::<VolumeAttachment>(&self.all(), from_value(attachment).unwrap()).await.name_any()
        };
        let start = Instant::now();
        let mut waiting = BTreeSet::from_iter(for_all(deal(volumes, hosts), ask).await);
        let mut end = start;
        while !waiting.is_empty() {
            let attached = |it: VolumeAttachment| it.status?.attached.then_some(it.metadata.name?);
            let (at, name) = feed.applied(&format!("{} more attaches", waiting.len()), attached).await;
            end = if waiting.remove(&name) { at } else { end };
        }
        // An attacher that reports early is timed until the cloud has done the work.
        let deadline = end + crate::feed::WAIT_TIMEOUT;
        for (volume, host) in deal(volumes, hosts) {
            while !self.azure.is_attached(&host.vm, &volume.id) {
                assert!(end < deadline, "{} is reported attached, and is not", volume.name);
                tokio::time::sleep(Duration::from_millis(20)).await;
                end = Instant::now();
            }
        }
        end - start
    }

    /// Deletes the volume's VolumeAttachment, and returns once it has gone.
    pub async fn detach(&self, volume: &Volume, node: &str) {
        let name = names::volume_attachment(AZURE_DRIVER, &volume.id, node);
        let only = Config::default().fields(&format!("metadata.name={name}"));
        let mut feed = Feed::<VolumeAttachment>::open(self.all(), only).await;
        self.all::<VolumeAttachment>().delete(&name, &Default::default()).await.unwrap();
        feed.deleted(&name).await;
    }

    /// Gives each volume a pod on the host that [`Self::attach`] deals it to.
    pub async fn use_in_pods(&self, volumes: &[Volume], hosts: &[Host]) {
        let start = async |(volume, host): (&Volume, &Host)| {
            create(&self.pods(), objects::pod(NAMESPACE, &volume.name, &[&volume.name], Some(&host.name))).await;
        };
        for_all(deal(volumes, hosts), start).await;
    }

    /// What the hosts' kubelets would report once they have mounted the volumes.
    pub async fn mount(&self, volumes: &[Volume], hosts: &[Host]) {
        let report = async |host: &Host| {
            let own = deal(volumes, hosts).filter(|(_, holder)| holder.name == host.name);
            let names: Vec<_> = own.map(|(volume, _)| objects::unique_volume_name(AZURE_DRIVER, &volume.id)).collect();
            set_status(self.all::<Node>(), &host.name, json!({"volumesInUse": names})).await;
        };
        for_all(hosts, report).await;
    }

    /// The writes that the API server has been asked for by anyone, Leases aside.
    pub async fn writes(&self) -> usize {
        self.writes_by_resource().await.values().sum()
    }

    /// The same writes as [`Self::writes`], counted for each resource.
    pub async fn writes_by_resource(&self) -> BTreeMap<String, usize> {
        let request = Request::new("").get("metrics", &Default::default()).unwrap();
        let metrics = self.client.request_text(request).await.unwrap();
        let verbs = ["POST", "PUT", "PATCH", "APPLY", "DELETE", "DELETECOLLECTION"].map(|it| format!("verb=\"{it}\""));
        let series = metrics.lines().filter(|line| line.starts_with("apiserver_request_total{"));
        let writes = series.filter(|line| verbs.iter().any(|it| line.contains(it)) && !line.contains("\"leases\""));
        let mut totals = BTreeMap::new();
        for line in writes {
            let resource = line.split(",resource=\"").nth(1).and_then(|rest| rest.split('"').next()).unwrap();
            let count = line.rsplit(' ').next().unwrap().parse::<f64>().unwrap() as usize;
            *totals.entry(resource.to_owned()).or_default() += count;
        }
        assert!(!totals.is_empty(), "the API server's metrics do not show the benchmark's own writes");
        totals
    }

    pub fn calls(&self, kinds: &[CallKind]) -> usize {
        self.azure.journal().iter().filter(|call| kinds.contains(&call.kind)).count()
    }
}

impl Drop for BenchCluster<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.dir.disable_cleanup(true);
            eprintln!("logs are in {}", self.dir.path().display());
        }
    }
}

pub fn deal<'a>(volumes: &'a [Volume], hosts: &'a [Host]) -> impl Iterator<Item = (&'a Volume, &'a Host)> {
    volumes.iter().zip(hosts.iter().cycle())
}

pub async fn set_status<K: serde::de::DeserializeOwned>(api: Api<K>, name: &str, status: Value) {
    api.patch_status(name, &PatchParams::default(), &Patch::Merge(json!({"status": status}))).await.unwrap();
}
