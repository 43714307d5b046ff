//! How long `diskmoor protection` takes to answer for a large cluster, before diskmoor is installed and after.

use std::time::{Duration, Instant};

use diskmoor_api::{
    AzVolume,
    keys::{DEFAULT_NAMESPACE, FAILOVER},
};
use diskmoor_emulator::Options;
use diskmoor_sandbox::objects;
use k8s_openapi::api::core::v1::{Namespace, Node, Pod};
use kube::Api;
use serde_json::{from_value, json};

use crate::{
    adoption::attach_as_upstream,
    attacher::Program,
    rig::{create, operator, patch},
    row::{Row, WORST},
    short,
    stage::{BenchCluster, Host, NAMESPACE, Volume, deal, for_all},
};

const VOLUMES_PER_NODE: usize = 10;
const TARGET_SECONDS: f64 = 5.0;

pub async fn run(program: &Program, count: usize) -> Vec<Row> {
    let stage = BenchCluster::bare(program, Options::default()).await;
    let (hosts, volumes) = (stage.hosts(0..count / VOLUMES_PER_NODE).await, stage.volumes(0..count).await);
    // No controller here takes off the taint that the API server gives a new Node.
    for_all(&hosts, async |host| patch(&stage.all::<Node>(), &host.name, json!({"spec": {"taints": null}})).await)
        .await;
    for_all(deal(&volumes, &hosts), async |(volume, host)| start_member(&stage, volume, host).await).await;
    stage.mount(&volumes, &hosts).await;
    patch(&stage.all::<Namespace>(), NAMESPACE, json!({"metadata": {"annotations": {FAILOVER: "true"}}})).await;
    let before = time(&stage, count, "Unprotected").await;

    let attacher = stage.lead().await;
    let stored = Api::<AzVolume>::namespaced(stage.client.clone(), DEFAULT_NAMESPACE);
    let adopted = async {
        while stored.list_metadata(&Default::default()).await.unwrap().items.len() < count {
            tokio::time::sleep(Duration::from_secs(short::pick(20, 1))).await;
        }
        attacher.settle().await;
    };
    stage.beside(&attacher, adopted).await;
    let after = time(&stage, count, "Protected").await;
    let row = |which, times: &[Duration]| Row::median(format!("`protection`, {count} volumes, {which}"), times, WORST);
    vec![
        row("under upstream", &before).at_most(TARGET_SECONDS),
        row("under diskmoor", &after).at_most(TARGET_SECONDS),
        Row::new(format!("Peak RSS, {count} pods with failover"), attacher.peak_mib(), "MiB").at_most(150.0),
    ]
}

/// Attaches the volume as upstream does, and gives it a pod of a StatefulSet of its own.
async fn start_member(stage: &BenchCluster<'_>, volume: &Volume, host: &Host) {
    attach_as_upstream(stage, volume, host).await;
    create(&stage.pods(), member_pod(volume, host)).await;
}

/// A pod on `host` that uses the volume, and belongs to a StatefulSet of its own.
pub fn member_pod(volume: &Volume, host: &Host) -> Pod {
    let mut pod = objects::pod(NAMESPACE, &volume.name, &[&volume.name], Some(&host.name));
    let owner = json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "name": volume.name, "uid": volume.name, "controller": true});
    pod.metadata.owner_references = from_value(json!([owner])).unwrap();
    pod
}

/// The times of several runs, each of which has to give `verdict` for `count` pods.
async fn time(stage: &BenchCluster<'_>, count: usize, verdict: &str) -> Vec<Duration> {
    let mut times = Vec::new();
    for _ in 0..short::pick(3, 1) {
        let start = Instant::now();
        let run = operator::run(stage.kubeconfig(), "protection -o json").await;
        times.push(start.elapsed());
        let report = run.json();
        let pods = report["pods"].as_array().unwrap();
        assert_eq!(pods.iter().filter(|pod| pod["verdict"] == verdict).count(), count, "{}", report["pods"][0]);
    }
    times
}
