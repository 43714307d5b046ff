//! Probes, lost zones and the cloud's notices. Nodes have loopback addresses, at which the kernel answers or is made not to.

use std::net::Ipv4Addr;

use diskmoor_api::{Role, keys::MAINTENANCE_TAINT};
use diskmoor_emulator::VmSpec;
use diskmoor_sandbox::{EmulatedVm, NodeSpec, PROBE_PORT, Unreachable, node_address};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use tokio::{net::TcpListener, time::timeout};

use super::*;

const ZONE_LABEL: &str = "topology.kubernetes.io/zone";

pub(super) async fn start(fence_after: &str) -> Rig {
    Rig::with(Options::default(), &[fence_after, &format!("--probe-port={PROBE_PORT}")]).await
}

/// A node with a plugin and an address.
pub(super) struct Host {
    pub(super) node: Node,
    address: Ipv4Addr,
    pub(super) kubelet: Option<SimulatedNode>,
    unreachable: Option<Unreachable>,
}

impl Host {
    pub(super) async fn start(rig: &Rig, short: &str, zone: &str) -> Self {
        let (vm, address) = (rig.azure.add_vm(VmSpec::standalone(rig.name(short))), node_address());
        let node = Node { name: vm.computer_name.clone(), vm };
        let mut spec =
            NodeSpec { plugin_namespace: Some(rig.id.clone()), address: Some(address), ..rig.live_spec(&node) };
        spec.vm = Some(EmulatedVm { world: rig.azure.world(), id: node.vm.id.clone() });
        spec.labels.insert(ZONE_LABEL.into(), zone.into());
        let kubelet = Some(SimulatedNode::start(rig.client.clone(), spec).await.unwrap());
        Self { node, address, kubelet, unreachable: None }
    }

    /// Waits until two probes have arrived, so that the controller has noted the answer to the first.
    pub(super) async fn probed(&self) {
        let listener = TcpListener::bind((self.address, PROBE_PORT)).await.unwrap();
        for _ in 0..2 {
            timeout(Duration::from_secs(60), listener.accept()).await.expect("no probe came").unwrap();
        }
    }

    pub(super) async fn lose(&mut self) {
        self.probed().await;
        (self.kubelet, self.unreachable) = (None, Some(Unreachable::at(self.address).await.unwrap()));
    }
}

/// A StatefulSet's pod that runs on `host`, with one disk.
pub(super) async fn database(rig: &Rig, short: &str, host: &Host, options: Value, spec: Value) -> (String, Disk) {
    let disk = rig.claimed_disk(short, if options.get(REPLICAS).is_some() { 2 } else { 1 }, options).await;
    let pod = rig.database(short, &[&disk], spec).await;
    rig.runs_on(&pod, &host.node).await;
    (pod, disk)
}

#[tokio::test]
async fn a_node_that_stops_answering_probes_loses_its_protected_pod_early_and_keeps_its_observed_one() {
    let rig = start(NEVER).await;
    let mut a = Host::start(&rig, "a", "1").await;
    let (protected, _) = database(&rig, "db", &a, opted_in(), json!({})).await;
    let (observed, disk) = database(&rig, "watched", &a, json!({FAILOVER: "observe"}), json!({})).await;
    let (b, uid) = (Host::start(&rig, "b", "1").await, rig.pod_uid(&observed).await);
    assert!(rig.driver_nodes().get_opt(&b.node.name).await.unwrap().is_none_or(|it| !it.spec.protected));

    a.lose().await;
    rig.runs_on(&protected, &b.node).await;
    assert!(rig.event(&observed, "FailoverObserved").await.contains(&a.node.name));
    assert!(rig.pod_uid(&observed).await == uid && rig.azure.is_attached(&a.node, &disk));
}

#[tokio::test]
async fn a_pod_on_a_node_that_still_answers_waits_until_its_anti_affinity_leaves_it_another_node() {
    let rig = start(SOON).await;
    let term = json!({"labelSelector": {"matchLabels": {"app": "rival"}}, "topologyKey": "kubernetes.io/hostname"});
    let apart = json!({"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}});
    let b = Host::start(&rig, "b", "1").await;
    database(&rig, "rival", &b, json!({}), json!({})).await;
    let mut a = Host::start(&rig, "a", "1").await;
    let (pod, _) = database(&rig, "db", &a, opted_in(), apart).await;
    a.probed().await;

    a.kubelet = None;
    assert!(rig.event(&pod, "FailoverBlocked").await.contains("no other node could run it"));
    assert!(!rig.is_tainted(&a.node).await);
    let c = Host::start(&rig, "c", "1").await;
    rig.runs_on(&pod, &c.node).await;
}

#[tokio::test]
async fn the_loss_of_one_zone_of_two_moves_the_pods_that_can_run_in_the_other() {
    let rig = start(SOON).await;
    let mut a = Host::start(&rig, "a", "1").await;
    let (pod, _) = database(&rig, "db", &a, opted_in(), json!({})).await;
    let in_zone = json!({"nodeSelector": {"test": rig.id, ZONE_LABEL: "1"}});
    let (tied, disk) = database(&rig, "tied", &a, opted_in(), in_zone).await;
    let (mut b, c) = (Host::start(&rig, "b", "1").await, Host::start(&rig, "c", "2").await);
    rig.edit_node(&b.node, json!({"spec": {"unschedulable": true}})).await;

    // Node a goes last, so that it is never due while the rest of its zone still looks alive.
    b.kubelet = None;
    a.lose().await;
    rig.runs_on(&pod, &c.node).await;
    rig.event_saying(&tied, "FailoverBlocked", "its whole zone is lost").await;
    assert!(rig.azure.is_attached(&a.node, &disk));
}

#[tokio::test]
async fn a_successor_is_not_steered_into_the_lost_zone_and_is_failed_over_again_if_it_lands_there() {
    let mut rig = Rig::idle(Options::default()).await;
    rig.restart_steering(&[SOON, &format!("--probe-port={PROBE_PORT}")]).await;
    let mut a = Host::start(&rig, "a", "1").await;
    let in_zone = json!({"matchExpressions": [{"key": ZONE_LABEL, "operator": "In", "values": ["1"]}]});
    let preferred =
        json!({"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": in_zone}]});
    let (pod, _) = database(&rig, "db", &a, opted_in(), json!({"affinity": {"nodeAffinity": preferred}})).await;
    let (mut b, c) = (Host::start(&rig, "b", "1").await, Host::start(&rig, "c", "2").await);
    let idle = rig.claimed_disk("idle", 2, json!({})).await;
    rig.attach(&idle, &b.node, Role::Replica).await;
    let is_steered_to_b = async |wanted: bool| {
        let admitted = rig.admit(&diskmoor_sandbox::objects::pod(&rig.id, "next", &[&idle.name], None)).await;
        (json!(admitted.spec).to_string().contains(&b.node.name) == wanted).then_some(()).ok_or(())
    };
    rig.until("a pod to be steered to its replica", async || is_steered_to_b(true).await).await;

    // Node b has no disk with failover, so it has never been probed.
    (b.kubelet, b.unreachable) = (None, Some(Unreachable::at(b.address).await.unwrap()));
    a.lose().await;
    rig.until("the silent node to lose its weight", async || is_steered_to_b(false).await).await;
    let conditions = rig.all::<core::Node>().get(&b.node.name).await.unwrap().status.unwrap().conditions.unwrap();
    assert!(conditions.iter().any(|it| it.type_ == "Ready" && it.status == "True"), "Kubernetes noticed first");
    rig.runs_on(&pod, &c.node).await;
    assert!(rig.is_tainted(&b.node).await, "the successor never landed on node b");
}

#[tokio::test]
async fn before_a_reboot_the_pod_is_evicted_to_its_replica_once_its_budget_allows() {
    let rig = start(NEVER).await;
    let a = Host::start(&rig, "a", "1").await;
    let (pod, disk) = database(&rig, "db", &a, with_replica(), json!({})).await;
    let b = Host::start(&rig, "b", "1").await;
    rig.replicas_on(&disk, &[&b.node]).await;
    let budgets = Api::<PodDisruptionBudget>::namespaced(rig.client.clone(), &rig.id);
    let budget = json!({"metadata": {"name": "db"}, "spec": {"minAvailable": 1, "selector": {}}});
    create(&budgets, serde_json::from_value(budget).unwrap()).await;
    let (uid, updates) = (rig.pod_uid(&pod).await, rig.updates().len());

    rig.plugin_reports(&a.node, json!({"scheduledEvents": [{"eventType": "Reboot"}]})).await;
    assert!(rig.event(&pod, "EvictionRefused").await.contains("disruption budget"));
    assert_eq!(rig.pod_uid(&pod).await, uid);
    budgets.delete("db", &Default::default()).await.unwrap();
    rig.runs_on(&pod, &b.node).await;
    assert!(rig.updates()[updates..].iter().all(|call| call.attached.is_empty() && call.forced.is_empty()));

    rig.plugin_reports(&a.node, json!({"scheduledEvents": null})).await;
    rig.event(&a.node.name, "MaintenanceEnded").await;
    let taints = json!(rig.all::<core::Node>().get(&a.node.name).await.unwrap().spec.unwrap().taints);
    assert!(!taints.to_string().contains(MAINTENANCE_TAINT));
}
