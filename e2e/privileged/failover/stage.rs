//! What the failover tests share: the set-up, the wait for the successor, and the move back to the old node.

use std::{collections::BTreeSet, path::PathBuf, time::Instant};

use diskmoor_api::{
    AzDriverNode, AzVolumeAttachment, Role,
    keys::{AZURE_DRIVER, DEFAULT_NAMESPACE, FENCED_TAINT, REPLICA_NODES},
};
use diskmoor_emulator::{Call, Power};
use k8s_openapi::api::{coordination::v1::Lease, core::v1 as core, storage::v1::VolumeAttachment};
use kube::{Api, ResourceExt};

use super::{
    ledger::{self, CLAIM, POD, SET, Writer},
    timing::Stopwatch,
};
use crate::{
    cluster::{Node, TestNamespace},
    program::Program,
};

/// A pod that writes on `old`, with a replica on `replica`.
pub struct WritingPod {
    pub scene: TestNamespace,
    pub old: &'static Node,
    pub writer: Writer,
    pub replica: String,
    pub disk: String,
    pub uid: String,
}

impl WritingPod {
    /// The pod is put beside the leading controller. That is the hardest case, since the failover then also needs a
    /// new leader and a webhook that has lost an endpoint, and the scheduler would seldom choose it.
    pub async fn set(namespace: &'static str) -> Self {
        Self::start(TestNamespace::alone(namespace).await, true).await
    }

    pub async fn start(scene: TestNamespace, is_beside_leader: bool) -> Self {
        let leader = scene.until("a leader", async || leader(&scene).await).await;
        let home = scene.nodes.iter().map(Node::name).find(|name| (*name == leader) == is_beside_leader).unwrap();
        let others = all_but(&scene, home);
        scene.run(&format!("cordon {others}"));
        scene.apply(ledger::manifest());
        let (uid, node) = scheduled(&scene, "").await;
        assert_eq!(node, home);
        scene.run(&format!("uncordon {others}"));

        let old = scene.running(POD).await;
        let writer = Writer::of(&scene, old, &uid).await;
        writer.acknowledges(&scene, 5).await;
        let disk = scene.disk_of(CLAIM).await;
        let replica = scene.until("a replica", async || usable_as(&scene, &disk, Role::Replica).await.pop().ok_or(()));
        let replica = replica.await;
        Self { scene, old, writer, replica, disk, uid }
    }

    pub fn disk_file(&self) -> PathBuf {
        self.scene.azure.disk_file(&self.disk).unwrap()
    }

    /// The network and the disk go first, so that the node can neither say goodbye nor unmount. The VM is off only for an
    /// instant, which takes its devices away.
    pub fn cut_power(&self) {
        self.old.unplug().unwrap();
        self.scene.azure.set_power(&self.old.vm, Power::Stopped).unwrap();
        self.scene.azure.set_power(&self.old.vm, Power::Running).unwrap();
        self.old.kill().unwrap();
    }

    pub async fn boot_id(&self) -> String {
        self.old_node().await.status.unwrap().node_info.unwrap().boot_id
    }

    /// Where the old node's kubelet has the volume staged.
    pub fn staging_path(&self) -> String {
        let digest = Program::new("sha256sum").input(&self.disk).run().unwrap();
        format!("/var/lib/kubelet/plugins/kubernetes.io/csi/{AZURE_DRIVER}/{}/globalmount", &digest[..64])
    }

    /// Deletes the pod, and returns the uid of its successor once that is scheduled on the replica's node.
    pub async fn delete_pod(&self, flags: &str) -> String {
        let (scene, others) = (&self.scene, all_but(&self.scene, &self.replica));
        scene.run(&format!("annotate --overwrite pvc {CLAIM} {REPLICA_NODES}={},{}", self.old.name(), self.replica));
        scene.run(&format!("cordon {others}"));
        scene.run(&format!("delete pod {POD} --wait=false {flags}"));
        let (uid, node) = scheduled(scene, &self.uid).await;
        assert_eq!(node, self.replica);
        scene.run(&format!("uncordon {others}"));
        uid
    }

    /// Waits until the pod with this uid has written on the replica's node, and swaps the two nodes. Returns the last writer.
    pub async fn follow(&mut self, uid: String) -> Writer {
        let successor = self.successor(&uid).await;
        self.assert_old_writer_stopped_before(&successor);
        (self.old, self.replica, self.uid) = (self.scene.node(&self.replica), self.old.name().into(), uid);
        std::mem::replace(&mut self.writer, successor)
    }

    /// Waits until the pod with this uid has written on the replica's node.
    pub async fn successor(&self, uid: &str) -> Writer {
        let successor = Writer::of(&self.scene, self.scene.node(&self.replica), uid).await;
        successor.acknowledges(&self.scene, 1).await;
        successor
    }

    /// Waits until the old node has renewed its Lease this often. Probes count only once they have worked up to a heartbeat.
    pub async fn await_heartbeats(&self, count: usize) {
        let (leases, mut seen) =
            (Api::<Lease>::namespaced(self.scene.client.clone(), "kube-node-lease"), BTreeSet::new());
        let probe = async || {
            seen.extend(leases.get(self.old.name()).await.unwrap().resource_version());
            if seen.len() > count { Ok(()) } else { Err(seen.len()) }
        };
        self.scene.until("heartbeats", probe).await;
    }

    pub async fn is_listed_in_use(&self) -> bool {
        let listed = self.old_node().await.status.unwrap().volumes_in_use;
        listed.iter().flatten().any(|name| name.ends_with(&self.disk))
    }

    /// The calls since `began` that attached or detached the disk. An earlier test's disks may be on their way out.
    pub fn cloud_writes_since(&self, began: Instant) -> Vec<Call> {
        let is_ours = |disk: &String| disk.eq_ignore_ascii_case(&self.disk);
        let mut writes = self.scene.azure.journal();
        writes.retain(|call| call.at > began && call.attached.iter().chain(&call.detached).any(is_ours));
        writes
    }

    /// Watches without acting, until the pod's successor has written on the replica's node.
    pub async fn fail_over(&self) -> Writer {
        let (scene, replica) = (&self.scene, self.scene.node(&self.replica));
        let mut stopwatch = Stopwatch::start(scene);
        let (uid, node) = scheduled(scene, &self.uid).await;
        stopwatch.mark("pod scheduled");
        assert_eq!(node, replica.name(), "the pod was not steered to its replica");
        self.attached_to(&[replica.name()]).await;
        stopwatch.mark("attached");

        let successor = self.successor(&uid).await;
        stopwatch.mark_at("first write", successor.acknowledged()[0].ended);
        stopwatch.print(self.old).await;
        assert!(self.is_tainted().await);
        successor
    }

    /// `run --no-fence` looks for this message.
    pub fn assert_old_writer_stopped_before(&self, successor: &Writer) {
        let last = self.writer.acknowledged().pop().unwrap();
        let started = successor.started;
        assert!(last.ended < started, "the old writer wrote after the new one started at {started}: {last:?}");
    }

    /// Waits until the old node is taken back, then moves the pod to it. The disk is examined on the way.
    pub async fn move_back(&self, successor: &Writer) {
        let Self { scene, old, .. } = self;
        let replica = scene.node(&self.replica);
        scene.run(&format!("annotate --overwrite pvc {CLAIM} {REPLICA_NODES}={},{}", old.name(), replica.name()));
        scene.until("the taint to go", async || if self.is_tainted().await { Err(()) } else { Ok(()) }).await;
        let report = Api::<AzDriverNode>::namespaced(scene.client.clone(), DEFAULT_NAMESPACE).get(old.name()).await;
        assert_eq!(report.unwrap().spec.fenced, []);
        self.holds(old, Role::Replica).await;
        let began = Instant::now();

        scene.run(&format!("scale statefulset {SET} --replicas 0"));
        self.attached_to(&[]).await;
        self.holds(replica, Role::Replica).await;
        let records = ledger::read_disk(&self.disk_file());
        ledger::audit(&records, &self.writer, successor);
        self.assert_old_writer_stopped_before(successor);

        scene.run(&format!("cordon {}", all_but(scene, old.name())));
        scene.run(&format!("scale statefulset {SET} --replicas 1"));
        let (uid, _) = scheduled(scene, "").await;
        Writer::of(scene, old, &uid).await.acknowledges(scene, 1).await;
        scene.running(POD).await;
        let seen = scene.shell(POD, &format!("head -n {} /data/records", records.lines().count())).unwrap();
        assert_eq!(seen, records);

        self.holds(old, Role::Primary).await;
        let writes = self.cloud_writes_since(began);
        assert!(writes.is_empty(), "the move wrote to the cloud: {writes:?}");
    }

    async fn old_node(&self) -> core::Node {
        Api::all(self.scene.client.clone()).get(self.old.name()).await.unwrap()
    }

    pub async fn is_tainted(&self) -> bool {
        self.old_node().await.spec.unwrap().taints.iter().flatten().any(|taint| taint.key == FENCED_TAINT)
    }

    pub async fn holds(&self, node: &Node, role: Role) {
        let probe = async || {
            let names = usable_as(&self.scene, &self.disk, role).await;
            if names.iter().any(|name| name == node.name()) { Ok(()) } else { Err(names) }
        };
        self.scene.until(&format!("a {role} on {}", node.name()), probe).await;
    }

    /// Waits until Kubernetes has the volume attached to just these nodes.
    pub async fn attached_to(&self, nodes: &[&str]) {
        let claim = self.scene.api::<core::PersistentVolumeClaim>().get(CLAIM).await.unwrap();
        let volume = claim.spec.unwrap().volume_name;
        let probe = async || {
            let all = Api::<VolumeAttachment>::all(self.scene.client.clone()).list(&Default::default()).await.unwrap();
            let ours = all.into_iter().filter(|it| it.spec.source.persistent_volume_name == volume);
            let attached = ours.filter(|it| it.status.as_ref().is_some_and(|status| status.attached));
            let names: Vec<_> = attached.map(|it| it.spec.node_name).collect();
            if names == nodes { Ok(()) } else { Err(names) }
        };
        self.scene.until(&format!("the volume to be attached to {nodes:?}"), probe).await;
    }
}

/// The name of the leading controller's node.
async fn leader(scene: &TestNamespace) -> anyhow::Result<String> {
    let lease = Api::<Lease>::namespaced(scene.client.clone(), "kube-system").get("disk-csi-azure-com").await?;
    let holder = lease.spec.and_then(|spec| spec.holder_identity).unwrap_or_default();
    let (pod, _) = holder.split_once('_').ok_or_else(|| anyhow::anyhow!("the Lease is held by {holder:?}"))?;
    let pod = Api::<core::Pod>::namespaced(scene.client.clone(), "kube-system").get(pod).await?;
    Ok(pod.spec.unwrap().node_name.unwrap())
}

fn all_but(scene: &TestNamespace, node: &str) -> String {
    Vec::from_iter(scene.nodes.iter().map(Node::name).filter(|name| *name != node)).join(" ")
}

/// Waits until a pod with another uid than `former` has a node, and returns its uid and that node's name.
pub async fn scheduled(scene: &TestNamespace, former: &str) -> (String, String) {
    let probe = async || {
        let pod = scene.api::<core::Pod>().get_opt(POD).await.unwrap().ok_or("no pod")?;
        // A pod's VolumeAttachment can go before the pod does.
        let is_new = |uid: &String| uid != former && pod.metadata.deletion_timestamp.is_none();
        let uid = pod.uid().filter(is_new).ok_or("the former pod")?;
        pod.spec.unwrap().node_name.map(|node| (uid, node)).ok_or("a pod with no node")
    };
    scene.until("a new pod to be scheduled", probe).await
}

pub async fn usable_as(scene: &TestNamespace, disk: &str, role: Role) -> Vec<String> {
    let records = Api::<AzVolumeAttachment>::namespaced(scene.client.clone(), DEFAULT_NAMESPACE);
    let records = records.list(&Default::default()).await.unwrap().into_iter();
    let ours = records.filter(|record| record.spec.volume_id.eq_ignore_ascii_case(disk));
    let usable = ours.filter(|record| record.status.as_ref().and_then(|status| status.usable_as()) == Some(role));
    usable.map(|record| record.spec.node_name).collect()
}
