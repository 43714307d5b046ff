//! From a node's last heartbeat to its StatefulSet pod's disk being attached on another node.

use std::{
    net::Ipv4Addr,
    time::{Duration, Instant},
};

use diskmoor_api::keys::{FAILOVER, REPLICAS};
use diskmoor_emulator::{Power, Profile};
use diskmoor_sandbox::{SimulatedNode, Unreachable, node_address};
use futures::future::join_all;
use k8s_openapi::api::{coordination::v1::Lease, core::v1 as core, storage::v1::VolumeAttachment};
use kube::{Api, api::Patch, runtime::watcher::Config};
use serde_json::json;

use crate::{
    cluster,
    feed::Feed,
    rig::{Disk, Node, Rig},
    row::{Row, WORST},
};

const RUNS: usize = 3;

struct Case {
    name: &'static str,
    replica: bool,
    loss: Loss,
    target: f64,
}

const CASES: [Case; 4] = [
    Case { name: "Failover with a replica", replica: true, loss: Loss::Network, target: 14.0 },
    Case { name: "Failover with a replica, VM off", replica: true, loss: Loss::Power, target: 17.0 },
    Case { name: "Failover with a replica, only the kubelet silent", replica: true, loss: Loss::Kubelet, target: 30.0 },
    Case { name: "Failover without a replica", replica: false, loss: Loss::Network, target: 30.0 },
];

/// What the node loses. Only with `Kubelet` does it go on answering probes.
#[derive(Clone, Copy, PartialEq)]
enum Loss {
    Kubelet,
    Network,
    Power,
}

/// A pod that runs on `old`, with two other nodes to go to.
struct Run {
    case: &'static Case,
    rig: Rig,
    disk: Disk,
    pod: String,
    old: (SimulatedNode, Node),
    address: Ipv4Addr,
    others: [(SimulatedNode, Node); 2],
}

pub async fn run() -> Vec<Row> {
    // All are set up before any is timed, so that the timed ones have the machine to themselves.
    let runs = join_all(CASES.iter().flat_map(|case| [case; RUNS]).map(Run::set_up)).await;
    let times = join_all(runs.into_iter().map(Run::time)).await;
    let rows = CASES.iter().zip(times.chunks(RUNS));
    rows.map(|(case, times)| Row::median(case.name, times, WORST).at_most(case.target)).collect()
}

impl Run {
    async fn set_up(case: &'static Case) -> Self {
        let rig = cluster::start(Profile::Recorded).await;
        cluster::steer(&rig).await;
        let old = cluster::node(&rig, "a").await;
        let address = node_address();
        let status = json!({"status": {"addresses": [{"type": "InternalIP", "address": address}]}});
        rig.all::<core::Node>().patch_status(&old.1.name, &Default::default(), &Patch::Merge(status)).await.unwrap();
        // Probes count only for a node whose plugin rules a freeze out.
        rig.plugin_starts(&old.1, json!([])).await;
        rig.plugin_reports(&old.1, json!({"knowsScheduledEvents": true})).await;
        let replicas = u32::from(case.replica);
        let disk = rig.claimed_disk("d", 1 + replicas, json!({FAILOVER: "true", REPLICAS: replicas.to_string()})).await;
        let pod = rig.database("db", &[&disk], json!({})).await;
        rig.runs_on(&pod, &old.1).await;
        let others = [cluster::node(&rig, "b").await, cluster::node(&rig, "c").await];
        rig.replicas_of(&disk, replicas as usize).await;
        Self { case, rig, disk, pod, old, address, others }
    }

    async fn time(self) -> Duration {
        let Self { case, rig, disk, pod, old: (kubelet, old), address, others } = self;
        let only_old = || Config::default().fields(&format!("metadata.name={}", old.name));
        let mut nodes = Feed::<core::Node>::open(rig.all(), only_old()).await;
        let mut pods = Feed::open(rig.pods(), Config::default()).await;
        let mut attachments = cluster::attachments(&rig).await;
        let leases = Api::<Lease>::namespaced(rig.client.clone(), "kube-node-lease");
        let mut renewals = Feed::open(leases.clone(), only_old()).await;

        let (_, renewed) = renewals.applied("a heartbeat", |lease| lease.spec?.renew_time).await;
        drop(kubelet);
        let _unreachable =
            if case.loss == Loss::Kubelet { None } else { Some(Unreachable::at(address).await.unwrap()) };
        if case.loss == Loss::Power {
            rig.azure.set_power(&old, Power::Stopped).unwrap();
        }
        // From when it was sent, which is a little before anyone saw it.
        let start = Instant::now() - jiff::Timestamp::now().duration_since(renewed.0).unsigned_abs();

        let (tainted, _) = nodes.applied("the taint", |node| node.spec?.taints?.pop()).await;
        let released = pods.deleted(&pod).await;
        let is_new = |it: &VolumeAttachment| it.spec.attacher == rig.driver && it.spec.node_name != old.name;
        let (asked, new) = attachments.applied("a new VolumeAttachment", |it| Some(it).filter(is_new)).await;
        let end = cluster::attached(&mut attachments, new.metadata.name.as_ref().unwrap()).await;

        let (_, node) = others.iter().find(|(_, node)| node.name == new.spec.node_name).unwrap();
        assert!(rig.azure.is_attached(node, &disk), "the disk is reported on {}, and is not there", node.name);
        assert!(case.loss == Loss::Power || !rig.azure.is_attached(&old, &disk), "the old node was not fenced");
        let last = leases.get(&old.name).await.unwrap().spec.unwrap().renew_time;
        assert_eq!(last, Some(renewed), "the node sent another heartbeat");

        let [tainted, released, asked, attached] = [tainted, released, asked, end].map(|at| (at - start).as_secs_f64());
        eprintln!(
            "  {}: tainted at {tainted:.1} s, pod deleted {released:.1}, new VolumeAttachment {asked:.1}, attached \
             {attached:.1}",
            case.name
        );
        end - start
    }
}
