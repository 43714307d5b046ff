//! From a node's death, just after a heartbeat, until its StatefulSet pods' disks are attached on other nodes.

use std::time::{Duration, Instant};

use diskmoor_api::keys::{FAILOVER, REPLICAS};
use diskmoor_emulator::{Power, Profile, WriteOutcome};
use diskmoor_sandbox::Unreachable;
use futures::future::join_all;
use k8s_openapi::api::{coordination::v1::Lease, core::v1 as core, storage::v1::VolumeAttachment};
use kube::{Api, runtime::watcher::Config};
use serde_json::json;

use crate::{
    cluster::{self, ProbedNode},
    feed::Feed,
    rig::{Disk, Rig},
    row::{Row, WORST},
    short,
};

/// Long enough for both observers to have had an answer to their probes.
const PROBES_SETTLE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy)]
struct Case {
    name: &'static str,
    option: &'static str,
    fence: Fence,
    loss: Loss,
    /// How many pods the node has, each with one disk.
    pods: usize,
    target: Option<f64>,
}

const ARMED: Case = Case { name: "", option: "true", fence: Fence::Armed, loss: Loss::Network, pods: 1, target: None };
/// The cases that mostly wait. Their runs overlap.
const SLOW: [Case; 5] = [
    Case { name: "Failover, armed", target: Some(14.0), ..ARMED },
    Case { name: "Failover, armed, only the kubelet silent", loss: Loss::Kubelet, ..ARMED },
    Case { name: "Failover with a replica, not armed", fence: Fence::NoAbortForm, ..ARMED },
    Case {
        name: "Failover with a replica, VM off",
        fence: Fence::NoAbortForm,
        loss: Loss::Power,
        target: Some(17.0),
        ..ARMED
    },
    Case { name: "Failover without a replica", fence: Fence::NoReplica, target: Some(30.0), ..ARMED },
];
/// The cases in which a few tenths of a second count. Each run has the control plane to itself.
const FAST: [Case; 2] = [
    Case { name: "Failover, fast, armed", option: "fast", target: Some(5.0), ..ARMED },
    Case { name: "Failover, fast, 32 armed disks", option: "fast", pods: 32, target: Some(7.0), ..ARMED },
];

#[derive(Clone, Copy, PartialEq)]
enum Fence {
    Armed,
    NoAbortForm,
    NoReplica,
}

/// What the node loses. Only with `Kubelet` does it go on answering probes.
#[derive(Clone, Copy, PartialEq)]
enum Loss {
    Kubelet,
    Network,
    Power,
}

/// Pods that run on `old`, with two other nodes to go to.
struct Run {
    case: Case,
    rig: Rig,
    disks: Vec<Disk>,
    old: ProbedNode,
    others: [ProbedNode; 2],
}

pub async fn run() -> Vec<Row> {
    let (mut times, (fast, slow, repeats)) = (Vec::new(), short::pick((&FAST[..], &SLOW[..], 3), (&FAST[..1], &[], 1)));
    for case in fast.iter().flat_map(|case| vec![*case; repeats]) {
        times.push(Run::set_up(case).await.time().await);
    }
    // All are set up before any is timed, so that the timed ones have the machine to themselves.
    let runs = join_all(slow.iter().flat_map(|case| vec![*case; repeats]).map(Run::set_up)).await;
    times.extend(join_all(runs.into_iter().map(Run::time)).await);
    let row = |(case, times): (Case, &[Duration])| {
        case.target.into_iter().fold(Row::median(case.name, times, WORST), Row::at_most)
    };
    fast.iter().chain(slow).copied().zip(times.chunks(repeats)).map(row).collect()
}

impl Run {
    async fn set_up(case: Case) -> Self {
        let rig = cluster::start(Profile::Recorded).await;
        rig.azure.configure(|options| options.switches.no_abort_form = case.fence == Fence::NoAbortForm);
        cluster::steer(&rig).await;
        let old = ProbedNode::start(&rig, "a").await;
        let replicas = u32::from(case.fence != Fence::NoReplica);
        let database = async |index| {
            let options = json!({FAILOVER: case.option, REPLICAS: replicas.to_string()});
            let disk = rig.claimed_disk(&format!("d{index}"), 1 + replicas, options).await;
            rig.runs_on(&rig.database(&format!("db{index}"), &[&disk], json!({})).await, &old.node).await;
            disk
        };
        let disks = join_all((0..case.pods).map(database)).await;
        let others = [ProbedNode::start(&rig, "b").await, ProbedNode::start(&rig, "c").await];
        for disk in &disks {
            rig.replicas_of(disk, replicas as usize).await;
            rig.shown_reservation(disk, |shown| shown.is_some_and(|it| it.armed == (case.fence == Fence::Armed))).await;
        }
        tokio::time::sleep(PROBES_SETTLE).await;
        Self { case, rig, disks, old, others }
    }

    async fn time(self) -> Duration {
        let Self { case, rig, disks, old: ProbedNode { kubelet, node: old, address, .. }, others } = self;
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
        let released = pods.deleted(&format!("{}-0", rig.name("db0"))).await;
        let (mut waiting, mut end) = (Vec::from_iter(&disks), start);
        while !waiting.is_empty() {
            let is_new = |it: &VolumeAttachment| it.spec.attacher == rig.driver && it.spec.node_name != old.name;
            let attached = |it: VolumeAttachment| (is_new(&it) && it.status?.attached).then_some(it.spec);
            let (at, new) = attachments.applied("a new VolumeAttachment to be attached", attached).await;
            let node = &others.iter().find(|other| other.node.name == new.node_name).unwrap().node;
            for disk in waiting.extract_if(.., |disk| new.source.persistent_volume_name.as_ref() == Some(&disk.name)) {
                assert!(rig.azure.is_attached(node, disk), "the disk is reported on {}, and is not there", node.name);
                assert_ne!(rig.azure.disk_path(&old, disk).write(), WriteOutcome::Lands, "the old node was not fenced");
                end = at;
            }
        }
        let last = leases.get(&old.name).await.unwrap().spec.unwrap().renew_time;
        assert_eq!(last, Some(renewed), "the node sent another heartbeat");

        let [tainted, released, attached] = [tainted, released, end].map(|at| (at - start).as_secs_f64());
        eprintln!(
            "  {}: tainted at {tainted:.1} s, a pod deleted {released:.1}, all attached {attached:.1}",
            case.name
        );
        end - start
    }
}
