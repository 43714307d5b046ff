//! What a run will do: read from the cluster before anything is made, and told to the operator.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use diskmoor_api::{AzDriverNode, AzVolumeAttachment, keys};
use diskmoor_core::names;
use diskmoor_inspect::{
    cluster::{Cluster, Query},
    doctor::workload::{self, Flags},
    page::{Mark, Page, clean, shell},
    rights::{self, GROUP, Principal, Right},
};
use k8s_openapi::api::{
    core::v1::{Container, Node, Pod, PodSpec},
    storage::v1::{CSINode, StorageClass},
};
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use crate::{
    Args,
    checks::{Cloud, Subject},
    protocol::Side,
};

/// The free slots that a node needs: one for the scratch disk, and one so that no replica has to make room for a pod's disk.
const FREE_SLOTS: usize = 2;
/// The least size of a disk with `enablePerformancePlus`.
const PERFORMANCE_PLUS_GIB: u32 = 513;

/// Where a run's objects are. It is stored on the run's StorageClass, so that a later run can remove them.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Run {
    /// The name of each of its objects, or the start of it.
    pub name: String,
    pub driver: String,
    /// The plugin's namespace, which admits privileged pods and has the image's pull secrets.
    pub namespace: String,
    pub records_namespace: String,
    /// The node whose LUN is reserved.
    pub writer: String,
}

impl Run {
    /// The name of a node's pod, and of its record.
    pub(crate) fn name_for(&self, side: Side) -> String {
        format!("{}-{}", self.name, side.name())
    }
}

/// A node, and the plugin's pod there, after which the agent's pod is modelled.
pub(crate) struct PluginNode {
    pub name: String,
    pub boot_id: String,
    namespace: String,
    pub pod: PodSpec,
    pub container: Container,
    pub flags: Flags,
}

pub(crate) struct Plan {
    pub run: Run,
    pub class: StorageClass,
    pub cloud: Cloud,
    pub shared: bool,
    pub size_gib: u32,
    pub nodes: [PluginNode; 2],
    pub timeout: Duration,
    connection: Vec<String>,
}

impl Plan {
    pub(crate) async fn prepare(cluster: &Cluster, args: &Args) -> anyhow::Result<Self> {
        let class: Option<StorageClass> = cluster.get(None, &args.class).await?;
        let class = class.with_context(|| {
            format!("StorageClass {} does not exist; `kubectl get storageclasses` lists them", clean(&args.class))
        })?;
        let driver = &class.provisioner;
        let nodes = [
            PluginNode::read(cluster, &args.nodes[0], driver).await?,
            PluginNode::read(cluster, &args.nodes[1], driver).await?,
        ];
        let [writer, successor] = &nodes;
        ensure!(
            (&writer.namespace, writer.flags.namespace()) == (&successor.namespace, successor.flags.namespace()),
            "the plugins on nodes {} and {} use different namespaces; choose two nodes of one installation",
            writer.name,
            successor.name
        );
        let run = Run {
            name: format!("diskmoor-verify-{}", &uuid::Uuid::new_v4().simple().to_string()[..8]),
            driver: driver.clone(),
            namespace: writer.namespace.clone(),
            records_namespace: writer.flags.namespace().into(),
            writer: writer.name.clone(),
        };
        check_rights(cluster, &run).await?;
        for node in &nodes {
            node.check_room(cluster, &run).await?;
        }
        let shares = parameter(&class, "maxShares").and_then(|text| text.parse::<u32>().ok());
        let is_large = matches!(parameter(&class, "enablePerformancePlus").as_deref(), Some("true" | "t" | "1"));
        Ok(Self {
            cloud: if writer.flags.get("cloud") == Some("cinder") { Cloud::Cinder } else { Cloud::Azure },
            shared: args.shared || shares.is_some_and(|shares| shares > 1),
            size_gib: if is_large { args.size_gib.max(PERFORMANCE_PLUS_GIB) } else { args.size_gib },
            timeout: args.timeout,
            connection: args.connection.flags(),
            run,
            class,
            nodes,
        })
    }

    pub(crate) fn node(&self, side: Side) -> &PluginNode {
        &self.nodes[side as usize]
    }

    pub(crate) fn subject(&self) -> Subject {
        let nodes = self.nodes.each_ref().map(|node| node.name.clone());
        Subject { cloud: self.cloud, shared: self.shared, nodes, timeout: self.timeout }
    }

    pub(crate) fn kubectl(&self, words: &[&str]) -> String {
        shell(["kubectl"].into_iter().chain(self.connection.iter().map(String::as_str)).chain(words.iter().copied()))
    }

    /// The command that removes everything of the run with this name.
    pub(crate) fn removal_command(&self, run: &str) -> String {
        self.kubectl(&["delete", "storageclass", run])
    }

    pub(crate) fn describe(&self, page: &mut Page) {
        let ([writer, successor], size) = (self.nodes.each_ref().map(|node| &node.name), self.size_gib);
        let kind = if self.shared { "shared disk" } else { "disk" };
        let mut steps = vec![
            format!("Create one {kind} of {size} GiB with the parameters of StorageClass {}.", self.class.name_any()),
            format!(
                "Run a privileged pod of the plugin's image on {writer} and on {successor}, in {}.",
                self.run.namespace
            ),
            format!(
                "Attach the disk to both, and take it from {writer} by a {} while that node writes to it.",
                self.cloud.fence_method()
            ),
            format!(
                "Meanwhile {writer} can have the taint {}. It then takes no new pods, and keeps its own.",
                keys::FENCED_TAINT
            ),
            "Remove all of that, also after Ctrl-C, and whatever a killed run has left. No other disk is touched."
                .into(),
        ];
        if self.shared && self.cloud == Cloud::Azure {
            steps.insert(3, format!("Before that, reserve the disk for {writer} and have {successor} preempt it."));
        }
        page.heading("This will");
        steps.iter().for_each(|step| page.marked(2, Mark::Neutral, step));
        page.heading("It costs");
        let costs = [
            "The disk for a few minutes, which the cloud may bill as an hour, with any charge for its mounts and its writes."
                .to_owned(),
            "One disk slot on each node, and two updates of each VM, behind which its other attaches may wait.".into(),
            format!("About a minute of small writes at the disk's full speed, which count against the IOPS of {writer}."),
        ];
        costs.iter().for_each(|cost| page.marked(2, Mark::Neutral, cost));
        page.blank();
        page.paragraph(0, "If this command is killed, its pods remove the rest after a minute. To do that at once:");
        page.command(2, &self.removal_command(&self.run.name));
    }
}

/// A class's parameter in lower case. Keys match in any case.
fn parameter(class: &StorageClass, key: &str) -> Option<String> {
    let mut parameters = class.parameters.iter().flatten();
    parameters.find(|(name, _)| name.trim().eq_ignore_ascii_case(key)).map(|(_, value)| value.trim().to_lowercase())
}

impl PluginNode {
    async fn read(cluster: &Cluster, name: &str, driver: &str) -> anyhow::Result<Self> {
        let node: Option<Node> = cluster.get(None, name).await?;
        let node = node.with_context(|| format!("node {name} does not exist; `kubectl get nodes` lists them"))?;
        let status = node.status.unwrap_or_default();
        let is_ready = status.conditions.iter().flatten().any(|it| it.type_ == "Ready" && it.status == "True");
        ensure!(is_ready, "node {name} is not Ready; choose another");

        let plugin = |pod: Pod| {
            let found = workload::plugin_container(&pod, driver).filter(|_| pod.metadata.deletion_timestamp.is_none());
            found.map(|found| (workload::trouble(&pod), pod, found))
        };
        let plugins = cluster.gather(Query::default().field("spec.nodeName", name), plugin).await?;
        let Some((trouble, pod, (container, flags))) =
            plugins.into_iter().min_by_key(|(trouble, ..)| trouble.is_some())
        else {
            bail!(
                "node {name} has no pod of diskmoor's plugin for {}, the class's provisioner; choose a class that \
                 diskmoor serves, or run `diskmoor doctor`",
                clean(driver)
            );
        };
        if let Some(trouble) = trouble {
            bail!("the plugin on node {name} is not ready: {}; run `diskmoor doctor`", clean(&trouble));
        }
        Ok(Self {
            name: name.into(),
            boot_id: status.node_info.map(|info| info.boot_id).unwrap_or_default(),
            namespace: pod.namespace().unwrap_or_default(),
            pod: pod.spec.unwrap_or_default(),
            container,
            flags,
        })
    }

    async fn check_room(&self, cluster: &Cluster, run: &Run) -> anyhow::Result<()> {
        let (name, namespace) = (&self.name, &run.records_namespace);
        let report: Option<AzDriverNode> = cluster.get(Some(namespace), name).await?;
        let report = report.with_context(|| format!("node {name} has no AzDriverNode; run `diskmoor doctor`"))?;
        let registration: Option<CSINode> = cluster.get(None, name).await?;
        let mut drivers = registration.into_iter().flat_map(|node| node.spec.drivers);
        let slots =
            drivers.find(|it| it.name == run.driver).and_then(|it| usize::try_from(it.allocatable?.count?).ok());
        let query = Query::within(namespace).label(keys::NODE_LABEL, &names::label_value(name));
        let used = cluster.list::<AzVolumeAttachment>(query).await?.len() + report.spec.fenced.len();
        match slots.filter(|slots| used + FREE_SLOTS > *slots) {
            Some(slots) => {
                bail!("node {name} uses {used} of its {slots} disk slots; choose one with {FREE_SLOTS} free")
            }
            None => Ok(()),
        }
    }
}

/// Refuses a run that could make something and then not remove it.
async fn check_rights(cluster: &Cluster, run: &Run) -> anyhow::Result<()> {
    let (pods, records) = (Some(run.namespace.as_str()), Some(run.records_namespace.as_str()));
    let needed = [
        Right::each(None, "storage.k8s.io", "storageclasses", "get list create delete"),
        Right::each(None, "", "persistentvolumes", "get list"),
        Right::each(pods, "", "pods persistentvolumeclaims serviceaccounts configmaps", "get create delete"),
        Right::each(None, "", "configmaps", "get watch patch"),
        Right::each(None, "rbac.authorization.k8s.io", "clusterroles clusterrolebindings", "create delete"),
        Right::each(records, GROUP, "azvolumeattachments", "get watch create delete"),
        Right::each(records, GROUP, "azvolumeattachments/status azdrivernodes", "patch"),
        Right::each(records, GROUP, "azvolumes", "get"),
    ];
    let lacking = rights::lacking(cluster, Principal::Caller, needed.concat()).await?;
    let lacking = Vec::from_iter(lacking.iter().map(Right::to_string));
    ensure!(lacking.is_empty(), "you may not {}; run this as an administrator", clean(&lacking.join(", ")));
    Ok(())
}
