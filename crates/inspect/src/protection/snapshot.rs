//! Reads all that decides where pods could run, and arranges it as the controller's cache does.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use anyhow::bail;
use diskmoor_api::{AzDriverNode, AzVolume, AzVolumeAttachment, keys};
use diskmoor_core::{
    names,
    objects::{
        self, AzAttachment, DriverNode, HandbackStage, LeaderStatus, NodeFields, NodeScheduling, Pod, Pv, Registration,
        ScheduledPod, Sharing,
    },
    view::{DiskObjects, NodeInfo, NodeInfos, VolumeObjects},
};
use diskmoor_types::{Attributes, Capabilities, DiskId, NodeName};
use k8s_openapi::api::{
    core::v1 as core,
    storage::v1::{CSIDriver, CSINode, StorageClass, VolumeAttachment},
};
use kube::{ResourceExt, core::PartialObjectMeta};
use serde::Serialize;

use crate::{
    cluster::{Cluster, Failure, Kind, Query},
    leaders::{self, Leader},
    mistakes::Mistakes,
    target::Target,
};

/// Who would fail the driver's pods over.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub(crate) enum Controller {
    Running,
    Stopped,
    /// Another attacher serves the driver.
    NotInstalled,
    /// diskmoor serves the driver through another CSI driver's node plugin, which cannot be fenced.
    NoPlugin,
}

pub(crate) struct Snapshot {
    pub(crate) driver: String,
    pub(crate) controller: Controller,
    /// What the leader says of its settings, or else the defaults.
    pub(crate) settings: LeaderStatus,
    /// The namespace of the driver's records.
    pub(crate) namespace: String,
    pub(crate) nodes: NodeInfos,
    pub(crate) driver_nodes: HashMap<String, DriverNode>,
    /// The nodes that run the driver's controller.
    pub(crate) controller_nodes: BTreeSet<String>,
    /// The pods that have a disk of the driver, by name.
    pub(crate) pods: Vec<Arc<Pod>>,
    /// The pods on no node that have a disk of the driver or wait for one, as `namespace/name`.
    pub(crate) unscheduled: Vec<String>,
    pub(crate) disks: HashMap<DiskId, DiskObjects>,
    pub(crate) disk_of_claim: HashMap<String, DiskId>,
    /// Every claim's options, and how nodes can share it.
    pub(crate) claims: HashMap<String, (Attributes, Sharing)>,
    pub(crate) mistakes: Vec<String>,
}

/// Lists kinds, and notes each object's misspelt keys on the way.
struct Lister<'a> {
    cluster: &'a Cluster,
    mistakes: Mistakes,
}

impl Lister<'_> {
    /// A kind that is not installed has no objects. An answer without a kind that is forbidden would be a guess.
    async fn list<K: Kind, T>(&self, query: Query, mut keep: impl FnMut(K) -> Option<T>) -> anyhow::Result<Vec<T>> {
        let keep = |object: K| {
            self.mistakes.check_keys(&object);
            keep(object)
        };
        match self.cluster.gather(query, keep).await {
            Err(Failure::NotFound(_)) => Ok(Vec::new()),
            Err(Failure::Forbidden(action)) => bail!("you may not {action} in the whole cluster; ask for the right to"),
            listed => Ok(listed?),
        }
    }

    async fn all<K: Kind, T>(&self, keep: impl FnMut(K) -> Option<T>) -> anyhow::Result<Vec<T>> {
        self.list(Query::default(), keep).await
    }
}

/// All that is kept of the cluster's pods.
#[derive(Default)]
struct Pods {
    with_claims: Vec<Arc<Pod>>,
    unscheduled: Vec<Pod>,
    by_node: HashMap<String, Vec<ScheduledPod>>,
    controller_nodes: BTreeSet<String>,
}

impl Pods {
    fn add(&mut self, mut object: core::Pod, driver: &str) -> Option<()> {
        let node = object.spec.as_mut()?.node_name.get_or_insert_default().clone();
        if node.is_empty() {
            self.unscheduled.extend(Pod::trim(object).filter(|pod| !pod.meta.deleting));
            return None;
        }
        let scheduled = ScheduledPod::trim(&object)?;
        let is_controller = object.labels().get(names::CONTROLLER_LABEL).is_some_and(|label| label == driver);
        self.controller_nodes.extend((is_controller && !scheduled.deleting).then(|| node.clone()));
        self.by_node.entry(node).or_default().push(scheduled);
        self.with_claims.extend(Pod::trim(object).map(Arc::new));
        None
    }
}

impl Snapshot {
    pub(crate) async fn read(cluster: &Cluster, target: &Target) -> anyhow::Result<Self> {
        let lister = Lister { cluster, mistakes: Mistakes::default() };
        let leaders = leaders::find(cluster).await?.unwrap_or_default();
        let driver = &choose_driver(&lister, target, &leaders).await?;
        let leader = leaders.iter().find(|leader| leader.serves(driver));
        let settings = leader.and_then(|leader| leader.report.clone());
        let stated_namespace = settings.as_ref().map(|it| it.namespace.clone()).filter(|name| !name.is_empty());
        let is_read =
            |object: &kube::core::ObjectMeta| stated_namespace.is_none() || object.namespace == stated_namespace;

        let (mut pods, mut class_of_unbound) = (Pods::default(), HashMap::new());
        let (records, volumes, pvs, claims, ..) = futures::try_join!(
            lister.all(|it: AzVolumeAttachment| {
                if let Some(namespace) = stated_namespace.as_ref().filter(|_| it.status.is_none()) {
                    lister.mistakes.check_place(&it, driver, namespace);
                }
                AzAttachment::trim(Some(it).filter(|it| is_read(&it.metadata))?, driver).map(Arc::new)
            }),
            lister.all(|it: AzVolume| {
                let namespace = it.namespace().filter(|_| is_read(&it.metadata) && it.status.is_some())?;
                Some((namespace, Arc::new(objects::AzVolume::trim(it, driver)?)))
            }),
            lister.all(|it: core::PersistentVolume| Pv::trim(it, driver).map(Arc::new)),
            lister.all(|it: core::PersistentVolumeClaim| {
                let unbound = it.spec.as_ref().filter(|spec| spec.volume_name.is_none());
                let class = unbound.and_then(|spec| spec.storage_class_name.clone());
                class_of_unbound.extend(class.map(|class| (names::key(&it.metadata), class)));
                Some((names::key(&it.metadata), (objects::option_annotations(&it.metadata), Sharing::of(&it))))
            }),
            lister.all(|it| pods.add(it, driver)),
            async { Ok(lister.mistakes.check_workloads(cluster).await?) },
        )?;
        let controller = controller_of(leader, !volumes.is_empty());
        let namespace = stated_namespace.or_else(|| Some(volumes.first()?.0.clone()));
        let namespace = namespace.unwrap_or_else(|| keys::DEFAULT_NAMESPACE.into());
        // Records say all that VolumeAttachments do, but for inline volumes.
        let needs_attachments = records.is_empty() || pods.with_claims.iter().any(|pod| pod.inline_disk.is_some());
        let attachments = match needs_attachments {
            true => {
                lister.all(|it: VolumeAttachment| objects::VolumeAttachment::trim(it, driver).map(Arc::new)).await?
            }
            false => Vec::new(),
        };
        let (driver_nodes, classes, namespaces) = futures::try_join!(
            lister.list(Query::within(&namespace), |it: AzDriverNode| Some((it.name_any(), DriverNode::trim(it)))),
            lister.all(|it: StorageClass| {
                Some((it.name_any(), Arc::new(objects::StorageClass::trim(it, driver, &Capabilities::BASIC)?)))
            }),
            lister.all(|it: PartialObjectMeta<core::Namespace>| {
                Some((it.name_any(), Arc::new(objects::option_annotations(&it.metadata))))
            }),
        )?;

        let mut snapshot = Self {
            driver: driver.clone(),
            controller,
            settings: settings.unwrap_or_default(),
            namespace,
            nodes: NodeInfos::default(),
            driver_nodes: driver_nodes.into_iter().collect(),
            controller_nodes: pods.controller_nodes,
            pods: pods.with_claims,
            unscheduled: Vec::new(),
            disks: HashMap::new(),
            disk_of_claim: HashMap::new(),
            claims: claims.into_iter().collect(),
            mistakes: Vec::new(),
        };
        snapshot.nodes = snapshot.read_nodes(&lister, &records, &attachments, pods.by_node).await?;
        let classes = HashMap::from_iter(classes);
        snapshot.add_disks(pvs, &classes, &namespaces.into_iter().collect());
        let is_ours = |claim: &String| {
            snapshot.disk_of_claim.contains_key(claim)
                || class_of_unbound.get(claim).is_some_and(|it| classes.contains_key(it))
        };
        let unscheduled = pods.unscheduled.into_iter().filter(|pod| pod.claims.iter().any(is_ours));
        snapshot.unscheduled = unscheduled.map(|pod| pod.meta.name).collect();
        for record in records {
            snapshot.disk_mut(&record.handle).into_iter().for_each(|disk| disk.records.push(record.clone()));
        }
        for (_, volume) in volumes {
            let disk = volume.handle.as_ref().and_then(|handle| snapshot.disk_mut(handle));
            disk.into_iter().for_each(|disk| disk.volumes.push(volume.clone()));
        }
        for attachment in attachments {
            let disk = attachment.inline.as_ref().and_then(|source| snapshot.disk_mut(&source.handle));
            disk.into_iter().for_each(|disk| disk.volume_attachments.push(attachment.clone()));
        }
        snapshot.mistakes = lister.mistakes.into_lines();
        Ok(snapshot)
    }

    /// Without records, the slots in use are those of `attachments`.
    async fn read_nodes(
        &self,
        lister: &Lister<'_>,
        records: &[Arc<AzAttachment>],
        attachments: &[Arc<objects::VolumeAttachment>],
        mut pods: HashMap<String, Vec<ScheduledPod>>,
    ) -> anyhow::Result<NodeInfos> {
        let (nodes, registrations) = futures::try_join!(
            lister.all(|it: core::Node| {
                let fields = NodeFields::of(&it, &self.driver);
                Some((it.name_any(), fields.csi_id.is_some(), Arc::new(NodeScheduling::of(it, fields.ready))))
            }),
            lister.all(|it: CSINode| Some((it.name_any(), Registration::trim(it, &self.driver)?))),
        )?;
        let registrations = HashMap::<_, _>::from_iter(registrations);
        let (mut records_on, mut attached) =
            (HashMap::<&str, Vec<&AzAttachment>>::new(), HashMap::<&str, usize>::new());
        records.iter().for_each(|record| records_on.entry(&record.node).or_default().push(record));
        attachments.iter().filter(|_| records.is_empty()).for_each(|it| *attached.entry(&it.node).or_default() += 1);
        let info = |(name, has_csi_id, scheduling): (String, bool, _)| {
            let records = records_on.get(name.as_str()).map_or(&[][..], Vec::as_slice);
            let mut info = NodeInfo::new(scheduling, registrations.get(&name), self.driver_nodes.get(&name), records);
            info.registered |= has_csi_id;
            info.pods = pods.remove(&name).into_iter().flatten().collect();
            let attached = attached.get(name.as_str()).copied().unwrap_or_default();
            info.free_slots = info.free_slots.map(|free| free.saturating_sub(attached));
            (NodeName::from(name), Arc::new(info))
        };
        Ok(Arc::new(BTreeMap::from_iter(nodes.into_iter().map(info))))
    }

    /// Adds each PersistentVolume's disk with its options and its pods, and drops the pods that have none.
    fn add_disks(
        &mut self,
        pvs: Vec<Arc<Pv>>,
        classes: &HashMap<String, Arc<objects::StorageClass>>,
        namespaces: &HashMap<String, Arc<Attributes>>,
    ) {
        let shared_filesystems = self.controller == Controller::NoPlugin;
        for pv in pvs {
            let id = DiskId::new(&pv.source.handle);
            let empty = || DiskObjects::new(id.clone(), VolumeObjects::default(), shared_filesystems);
            let disk = self.disks.entry(id.clone()).or_insert_with(empty);
            disk.classes.extend(pv.class.iter().filter_map(|name| Some((name.clone(), classes.get(name)?.clone()))));
            if let Some(claim) = pv.claim.as_ref().filter(|_| !pv.released) {
                if disk.claim().is_none() {
                    disk.pvc_options =
                        self.claims.get(&claim.key()).map(|(options, _)| options.clone()).unwrap_or_default();
                    disk.namespace_options = namespaces.get(&claim.namespace).cloned();
                }
                self.disk_of_claim.insert(claim.key(), id);
            }
            disk.pvs.push(pv);
        }
        self.pods.retain(|pod| !pod.meta.deleting && pod.claims.iter().any(|it| self.disk_of_claim.contains_key(it)));
        self.pods.sort_by(|one, other| one.meta.name.cmp(&other.meta.name));
        for pod in &self.pods {
            for id in pod.claims.iter().filter_map(|claim| self.disk_of_claim.get(claim)) {
                self.disks.get_mut(id).into_iter().for_each(|disk| disk.pods.push(pod.clone()));
            }
        }
    }

    fn disk_mut(&mut self, handle: &str) -> Option<&mut DiskObjects> {
        self.disks.get_mut(&DiskId::new(handle))
    }
}

/// On a cluster that has nothing of ours, the driver is the cloud's own.
async fn choose_driver(lister: &Lister<'_>, target: &Target, leaders: &[Leader]) -> anyhow::Result<String> {
    let is_native =
        |name: &String| leaders.is_empty() && [keys::AZURE_DRIVER, keys::CINDER_DRIVER].contains(&name.as_str());
    let native = lister.cluster.gather(Query::default(), |it: CSIDriver| it.metadata.name.filter(is_native)).await;
    let native = native.unwrap_or_default();
    target.choose(leaders, &Vec::from_iter(native.iter().map(String::as_str)))
}

/// A controller that runs without an election has no Lease, and shows itself by its AzVolumes.
fn controller_of(leader: Option<&Leader>, has_volumes: bool) -> Controller {
    match leader {
        None if has_volumes => Controller::Running,
        None => Controller::NotInstalled,
        Some(leader) if leader.successor.is_some() || leader.handback == Some(HandbackStage::Paused) => {
            Controller::NotInstalled
        }
        Some(leader) if leader.report.as_ref().is_some_and(|report| !report.node_plugin) => Controller::NoPlugin,
        Some(leader) if leader.holder.is_none() || leader.handback.is_some() => Controller::Stopped,
        Some(_) => Controller::Running,
    }
}
