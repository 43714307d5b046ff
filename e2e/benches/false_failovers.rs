//! Counts the failovers of fast, armed disks on nodes that only pause or restart their plugins, under load.

use std::time::{Duration, Instant};

use diskmoor_api::keys::{FAILOVER, REPLICAS};
use diskmoor_emulator::Profile;
use diskmoor_sandbox::{Signal, SimulatedNode, Unreachable};
use futures::future::join_all;
use serde_json::json;
use tokio::time::sleep;

use crate::{
    cluster::{self, ProbedNode},
    rig::Rig,
    row::Row,
    short,
};

const PAUSE: Duration = Duration::from_secs(2);
/// How long a plugin takes to restart. The simulated kubelet is away meanwhile too.
const RESTART: Duration = Duration::from_secs(5);
/// The disks that the load attaches and detaches at a time.
const LOAD: usize = 4;

pub async fn run(length: Duration) -> Vec<Row> {
    let mut rig = Rig::with(Default::default(), &cluster::flags().each_ref().map(String::as_str)).await;
    let mut nodes = join_all(["a", "b", "c", "d"].map(|short| ProbedNode::start(&rig, short))).await;
    let database = async |index| {
        let disk = rig.claimed_disk(&format!("d{index}"), 2, json!({FAILOVER: "fast", REPLICAS: "1"})).await;
        let pod = rig.database(&format!("db{index}"), &[&disk], json!({})).await;
        rig.until("the pod", async || rig.pods().get(&pod).await).await;
        rig.running(&pod).await;
        rig.shown_reservation(&disk, |shown| shown.is_some_and(|it| it.armed)).await;
        (rig.pod_uid(&pod).await, pod, disk)
    };
    let databases = join_all((0..short::pick(8, 1)).map(database)).await;
    let (_heartbeats, loaded) = cluster::idle_node(&rig, "load").await;
    rig.edit_node(&loaded, json!({"spec": {"unschedulable": true}})).await;
    let load = join_all((0..LOAD).map(async |index| rig.volume(&format!("load{index}")).await)).await;
    rig.azure.set_profile(short::pick(Profile::Recorded, Profile::Instant));

    let (end, mut random, mut counts) = (Instant::now() + length, fastrand::Rng::with_seed(1), [0; 3]);
    let mut attaches = 0;
    while Instant::now() < end {
        let move_disk = async |disk| {
            let name = rig.publish(disk, &loaded).await;
            rig.delete_va(&name).await;
            rig.va_gone(&name).await;
        };
        let disturb = async {
            for _ in 0..short::pick(4, 1) {
                let (index, is_pause) = (random.usize(..nodes.len()), random.u8(..3) != 0);
                if is_pause {
                    let began = Instant::now();
                    let _unreachable = Unreachable::at(nodes[index].address).await.unwrap();
                    sleep(PAUSE.saturating_sub(began.elapsed())).await;
                } else {
                    nodes[index].kubelet = None;
                    sleep(RESTART).await;
                    nodes[index].kubelet =
                        Some(SimulatedNode::start(rig.client.clone(), nodes[index].spec.clone()).await.unwrap());
                }
                counts[usize::from(is_pause)] += 1;
                sleep(Duration::from_millis(random.u64(1_000..4_000))).await;
            }
        };
        attaches += tokio::join!(join_all(load.iter().map(move_disk)), disturb).0.len();
        if random.u8(..3) == 0 {
            let controller = rig.controller.take().unwrap();
            controller.signal(if random.bool() { Signal::KILL } else { Signal::TERM }).unwrap();
            controller.wait().await.unwrap();
            rig.restart(&cluster::flags().each_ref().map(String::as_str)).await;
            counts[2] += 1;
        }
    }

    let mut moved = 0;
    for (uid, pod, disk) in &databases {
        rig.shown_reservation(disk, |shown| shown.is_some_and(|it| it.armed)).await;
        moved += usize::from(rig.pod_uid(pod).await != *uid);
    }
    let [plugins, pauses, controllers] = counts;
    let note =
        format!("{pauses} pauses, {plugins} plugin restarts, {controllers} controller restarts, {attaches} attaches");
    vec![
        Row::count(format!("Pods failed over falsely in {} minutes", length.as_secs() / 60), moved)
            .at_most(0.0)
            .noting(note),
    ]
}
