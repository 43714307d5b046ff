//! A run in a real cluster: it asks the controller for each cloud operation through a claim and two records.

pub(crate) mod cleanup;
mod objects;
mod wait;

use std::{
    cell::{Cell, RefCell},
    convert::Infallible,
    fmt::Debug,
    time::Duration,
};

use diskmoor_api::{
    AzDriverNode, AzVolume, AzVolumeAttachment, AzVolumeAttachmentStatus, FencedDisk, Role, State, keys,
};
use diskmoor_inspect::{
    cluster::{Cluster, Failure, Kind, Query},
    doctor::{line::Line, workload},
};
use futures::StreamExt;
use k8s_openapi::{
    NamespaceResourceScope,
    api::{
        core::v1::{ConfigMap, Event, Node, PersistentVolume, PersistentVolumeClaim, Pod, ServiceAccount},
        rbac::v1::{ClusterRole, ClusterRoleBinding},
        storage::v1::StorageClass,
    },
};
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams, PostParams, WatchEvent, WatchParams},
};
use serde::Serialize;
use serde_json::{Value, json};

use self::{
    objects::Objects,
    wait::{Obstacle, until},
};
use crate::{
    checks::{Environment, Step},
    mailbox::await_change,
    plan::Plan,
    protocol::{Attachment, Numbered, RENEWED_KEY, Reply, Request, Side},
};

const RENEWAL_INTERVAL: Duration = Duration::from_secs(10);
/// How often a pod is looked at while its answer is awaited.
const POD_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// What to do about a cloud operation that has failed.
const CLOUD_REMEDY: &str = "If the cloud refuses the controller's identity, give that the role in the manual's page on your \
                            cloud. Otherwise mend what the message names; `diskmoor doctor` shows whether the controller works.";

pub(crate) struct Scratch<'a> {
    cluster: &'a Cluster,
    plan: &'a Plan,
    objects: Objects<'a>,
    /// The scratch PersistentVolume's attributes, once it exists.
    context: RefCell<Value>,
    requests: Cell<u64>,
}

fn failure(what: String, remedy: &str) -> impl FnOnce(String) -> Line {
    move |cause| Line::fail(format!("{what}: {}.", cause.trim_end_matches('.')), remedy)
}

impl<'a> Scratch<'a> {
    /// Creates the run's StorageClass, which is to own everything else.
    pub(crate) async fn begin(cluster: &'a Cluster, plan: &'a Plan) -> anyhow::Result<Self> {
        let (api, class) = (Api::<StorageClass>::all(cluster.client()), serde_json::from_value(objects::class(plan))?);
        let class = cluster.call("create the scratch StorageClass", api.create(&PostParams::default(), &class)).await?;
        let objects = Objects { plan, class_uid: class.uid().unwrap_or_default() };
        Ok(Self { cluster, plan, objects, context: RefCell::default(), requests: Cell::default() })
    }

    /// Shows the agents and later runs that this command still runs.
    pub(crate) async fn renew(&self) -> Infallible {
        loop {
            tokio::time::sleep(RENEWAL_INTERVAL).await;
            if let Ok(now) = self.cluster.now().await {
                let _ = self.post(RENEWED_KEY, now.to_string()).await;
            }
        }
    }

    fn mailboxes(&self) -> Api<ConfigMap> {
        Api::namespaced(self.cluster.client(), &self.plan.run.namespace)
    }

    async fn post(&self, key: &str, value: String) -> Result<ConfigMap, Failure> {
        let (api, params, patch) =
            (self.mailboxes(), PatchParams::default(), Patch::Merge(json!({"data": {key: value}})));
        self.cluster.call("write to the run's ConfigMap", api.patch(&self.plan.run.name, &params, &patch)).await
    }

    async fn wait<T>(&self, probe: impl AsyncFnMut() -> Result<T, Obstacle>) -> Result<T, String> {
        until(self.plan.timeout, probe).await
    }

    async fn create<K>(&self, namespace: &str, object: Value) -> Result<(), String>
    where
        K: Kind<Scope = NamespaceResourceScope> + Clone + Debug + Serialize,
    {
        self.create_in(Api::<K>::namespaced(self.cluster.client(), namespace), object).await
    }

    async fn create_in<K: Kind + Clone + Debug + Serialize>(&self, api: Api<K>, object: Value) -> Result<(), String> {
        let object: K = serde_json::from_value(object).map_err(|cause| cause.to_string())?;
        // An admission policy refuses with 403 and gives its reason, which `Cluster::call` would leave out.
        let create = async || match api.create(&PostParams::default(), &object).await {
            Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(None),
            Err(kube::Error::Api(status)) if [400, 403, 422].contains(&status.code) => Ok(Some(status.message)),
            result => result.map(|_| None),
        };
        let action = format!("create {} {}", K::kind(&()), object.name_any());
        self.wait(async || match self.cluster.call(&action, create()).await? {
            Some(refusal) => Err(Obstacle::Lasting(refusal)),
            None => Ok(()),
        })
        .await
    }

    async fn get<K: Kind>(&self, namespace: Option<&str>, name: &str) -> Result<K, Obstacle> {
        let object = self.cluster.get(namespace, name).await?;
        object.ok_or_else(|| Obstacle::Lasting(format!("{} {name} has been deleted", K::kind(&()))))
    }

    fn records(&self) -> Api<AzVolumeAttachment> {
        Api::namespaced(self.cluster.client(), &self.plan.run.records_namespace)
    }

    async fn record(&self, side: Side) -> Result<AzVolumeAttachment, Obstacle> {
        self.get(Some(&self.plan.run.records_namespace), &self.plan.run.name_for(side)).await
    }

    async fn patch_status(&self, side: Side, status: Value) -> Result<AzVolumeAttachment, Obstacle> {
        let (api, name, params) = (self.records(), self.plan.run.name_for(side), PatchParams::default());
        let patch = Patch::Merge(json!({"status": status}));
        Ok(self.cluster.call("write the record's status", api.patch_status(&name, &params, &patch)).await?)
    }

    async fn attached(&self, side: Side) -> Result<AzVolumeAttachmentStatus, String> {
        self.wait(async || {
            let record = self.record(side).await?;
            let usable = record.status.clone().filter(|it| it.usable_as() == Some(Role::Primary) && it.vm.is_some());
            usable.ok_or_else(|| Obstacle::of_record(&record))
        })
        .await
    }

    /// The controller deletes a record once the cloud has confirmed its detach.
    async fn detached(&self, side: Side) -> Result<(), String> {
        let (namespace, name) = (&self.plan.run.records_namespace, self.plan.run.name_for(side));
        self.wait(async || match self.cluster.get::<AzVolumeAttachment>(Some(namespace), &name).await? {
            Some(record) if record.status.as_ref().and_then(|status| status.state()) != Some(State::Detached) => {
                Err(Obstacle::of_record(&record))
            }
            _ => Ok(()),
        })
        .await
    }

    /// Why the claim is not bound yet.
    async fn claim_obstacle(&self, claim: &PersistentVolumeClaim) -> Obstacle {
        let run = &self.plan.run;
        let volume = self.get::<AzVolume>(Some(&run.records_namespace), &cleanup::volume_name(claim)).await;
        if let Some(error) = volume.ok().and_then(|volume| volume.status?.error) {
            return Obstacle::of_error(&error);
        }
        let query = Query::within(&run.namespace).field("involvedObject.name", &run.name);
        let events = self.cluster.list::<Event>(query.field("reason", "ProvisioningFailed")).await.unwrap_or_default();
        let cause = events.into_iter().rev().find_map(|event| event.message);
        Obstacle::Passing(cause.unwrap_or_else(|| "the claim is still Pending".into()))
    }

    /// Why the node's agent has not answered yet.
    async fn pod_obstacle(&self, side: Side) -> Obstacle {
        let pod: Pod = match self.get(Some(&self.plan.run.namespace), &self.plan.run.name_for(side)).await {
            Ok(pod) => pod,
            Err(obstacle) => return obstacle,
        };
        let status = pod.status.clone().unwrap_or_default();
        if !matches!(status.phase.as_deref(), Some("Failed" | "Succeeded")) {
            return Obstacle::Passing(workload::trouble(&pod).unwrap_or_else(|| "it has not answered".into()));
        }
        let said = status.container_statuses.into_iter().flatten().find_map(|it| it.state?.terminated?.message);
        let cause = said.and_then(|text| Some(text.lines().find(|line| !line.trim().is_empty())?.to_owned()));
        Obstacle::Lasting(format!("it has ended: {}", cause.or(status.message).unwrap_or("no cause is given".into())))
    }

    /// Follows the record from this version on, until the controller has found its VM again or has found the disk gone from it.
    async fn is_adopted_again(&self, record: &AzVolumeAttachment) -> Result<bool, Obstacle> {
        let params = WatchParams::default().fields(&format!("metadata.name={}", record.name_any()));
        let (api, version) = (self.records(), record.resource_version().unwrap_or_default());
        let mut events = Box::pin(self.cluster.call("watch the record", api.watch(&params, &version)).await?);
        let mut obstacle = Obstacle::Passing("no controller has taken its record up".into());
        while let Ok(Some(Ok(event))) = tokio::time::timeout(self.plan.timeout, events.next()).await {
            let WatchEvent::Modified(record) = event else { continue };
            match &record.status {
                Some(status) if status.state() != Some(State::Attached) => return Ok(false),
                Some(status) if status.vm.is_some() => return Ok(true),
                _ => obstacle = Obstacle::of_record(&record),
            }
        }
        Err(obstacle)
    }

    /// Passes once the AzDriverNode lists the entry.
    async fn list_as_fenced(&self, entry: &FencedDisk) -> Result<(), Obstacle> {
        let run = &self.plan.run;
        let node: AzDriverNode = self.get(Some(&run.records_namespace), &run.writer).await?;
        let (version, mut fenced) = (node.resource_version(), node.spec.fenced);
        fenced.retain(|other| other.uid != entry.uid);
        fenced.push(entry.clone());
        let patch = Patch::Merge(json!({"metadata": {"resourceVersion": version}, "spec": {"fenced": fenced}}));
        let (api, params) =
            (Api::<AzDriverNode>::namespaced(self.cluster.client(), &run.records_namespace), PatchParams::default());
        self.cluster.call("write the AzDriverNode", api.patch(&run.writer, &params, &patch)).await?;
        Ok(())
    }
}

impl Environment for Scratch<'_> {
    async fn start_agents(&self) -> Step {
        let (objects, namespace) = (&self.objects, &self.plan.run.namespace);
        let start = async {
            let now = self.wait(async || Ok(self.cluster.now().await?)).await?;
            self.create::<ConfigMap>(namespace, objects.mailbox(now)).await?;
            self.create::<ServiceAccount>(namespace, objects.account()).await?;
            self.create_in(Api::<ClusterRole>::all(self.cluster.client()), objects.cluster_role()).await?;
            self.create_in(Api::<ClusterRoleBinding>::all(self.cluster.client()), objects.binding()).await?;
            self.create::<Pod>(namespace, objects.pod(Side::Writer)).await?;
            self.create::<Pod>(namespace, objects.pod(Side::Successor)).await
        };
        let remedy = format!("Let namespace {namespace} admit pods like the plugin's, named diskmoor-verify-*.");
        start.await.map_err(failure("The pods cannot be created".into(), &remedy))
    }

    async fn create_disk(&self) -> Step<String> {
        let run = &self.plan.run;
        let bound = async || {
            let claim: PersistentVolumeClaim = self.get(Some(&run.namespace), &run.name).await?;
            let Some(name) = claim.spec.as_ref().and_then(|spec| spec.volume_name.as_ref()) else {
                return Err(self.claim_obstacle(&claim).await);
            };
            // Only a volume that was provisioned for this very claim is known to be nobody else's.
            let volume: PersistentVolume = self.get(None, name).await?;
            let source = volume.spec.and_then(|spec| spec.csi).filter(|_| *name == cleanup::volume_name(&claim));
            source.ok_or_else(|| {
                Obstacle::Lasting(format!("the claim was bound to PersistentVolume {name}, which is not new"))
            })
        };
        let create = async {
            self.create::<PersistentVolumeClaim>(&run.namespace, self.objects.claim()).await?;
            self.wait(bound).await
        };
        let source = create.await.map_err(failure("No disk was created".into(), CLOUD_REMEDY))?;
        self.context.replace(json!(source.volume_attributes));
        Ok(source.volume_handle)
    }

    async fn attach(&self, side: Side, handle: &str) -> Step<Attachment> {
        let record = self.objects.record(side, handle, &self.context.borrow());
        let attach = async {
            self.create::<AzVolumeAttachment>(&self.plan.run.records_namespace, record).await?;
            self.attached(side).await
        };
        let what = format!("The disk was not attached to {}", self.plan.node(side).name);
        let detail = attach.await.map_err(failure(what, CLOUD_REMEDY))?.detail;
        Ok(Attachment {
            handle: handle.into(),
            publish_context: detail.map(|it| it.publish_context).unwrap_or_default(),
        })
    }

    /// The controller takes a record without a VM for another driver's, and adopts it only if the disk names the node's VM.
    async fn is_named_as_holder(&self, side: Side) -> Step<bool> {
        let read = async {
            let record = self.wait(async || self.patch_status(side, json!({"vm": null})).await).await?;
            self.wait(async || self.is_adopted_again(&record).await).await
        };
        let what = format!("The cloud has not shown the disk on {}", self.plan.node(side).name);
        read.await.map_err(failure(what, CLOUD_REMEDY))
    }

    /// The entry names no record, so it ends as soon as the plugin finds the device unused, whatever becomes of this command.
    async fn reserve_lun(&self) -> Step {
        let (run, node) = (&self.plan.run, self.plan.node(Side::Writer));
        let reserve = async {
            let record = self.wait(async || self.record(Side::Writer).await).await?;
            let status = record.status.unwrap_or_default();
            let lun = status.detail.and_then(|detail| detail.publish_context.get(keys::LUN)?.parse().ok());
            if lun.is_none() {
                return Ok(());
            }
            let (uid, boot_id) = (run.name.clone(), node.boot_id.clone());
            let entry = FencedDisk { uid, volume_id: record.spec.volume_id, lun, boot_id, vm: status.vm };
            self.wait(async || self.list_as_fenced(&entry).await).await?;
            // The taint shows that the controller has seen the entry. One that has ended already was not needed.
            self.wait(async || {
                let is_tainted = cleanup::has_taint(&self.get::<Node>(None, &node.name).await?, run);
                let report: AzDriverNode = self.get(Some(&run.records_namespace), &node.name).await?;
                let is_listed = report.spec.fenced.iter().any(|other| other.uid == entry.uid);
                if is_tainted || !is_listed { Ok(()) } else { Err(Obstacle::Passing("the node has no taint".into())) }
            })
            .await
        };
        let what = format!("The disk's slot on {} was not reserved, so no writer was started", node.name);
        reserve.await.map_err(failure(what, "`diskmoor doctor` shows whether the controller works."))
    }

    async fn fence(&self) -> Step {
        let fence = async {
            let now = self.wait(async || Ok(self.cluster.now().await?)).await?;
            let status = json!({"fence": {"since": format!("{now:.0}"), "step": "Detach"}});
            self.wait(async || self.patch_status(Side::Writer, status.clone()).await).await?;
            self.detached(Side::Writer).await
        };
        let what = format!("The {} from {} has not ended", self.plan.cloud.fence_method(), self.plan.run.writer);
        fence.await.map_err(failure(what, CLOUD_REMEDY))
    }

    async fn detach(&self, side: Side) -> Step {
        let detach = async {
            let name = self.plan.run.name_for(side);
            self.wait(async || cleanup::delete(self.cluster, &self.records(), &name).await).await?;
            self.detached(side).await
        };
        detach
            .await
            .map_err(failure(format!("The disk was not detached from {}", self.plan.node(side).name), CLOUD_REMEDY))
    }

    async fn ask(&self, side: Side, body: Request) -> Step<Value> {
        let (run, node, number) = (&self.plan.run, &self.plan.node(side).name, self.requests.get() + 1);
        self.requests.set(number);
        let request = json!(Numbered { number, body }).to_string();
        let exchange = async {
            let mut mailbox = self.wait(async || Ok(self.post(&side.request_key(), request.clone()).await?)).await?;
            self.wait(async || {
                await_change(&self.mailboxes(), &mailbox, POD_CHECK_INTERVAL).await;
                mailbox = self.get(Some(&run.namespace), &run.name).await?;
                let text = mailbox.data.as_ref().and_then(|data| data.get(&side.reply_key()));
                match text.and_then(|text| serde_json::from_str::<Numbered<Reply>>(text).ok()) {
                    Some(reply) if reply.number == number => Ok(reply.body),
                    _ => Err(self.pod_obstacle(side).await),
                }
            })
            .await
        };
        let remedy = "The nodes have to run the same release of diskmoor as this command. If they do, read the node's kernel log.";
        let reply = exchange.await.map_err(failure(format!("No answer from the pod on {node}"), remedy))?;
        reply.map_err(failure(
            format!("On {node}"),
            "Read the node's kernel log, and compare the VM's disks with its devices.",
        ))
    }
}
