//! Where the real scheduler puts the replacements of drained pods, with the webhook and without it.

use diskmoor_api::{Role, keys::REPLICAS};
use diskmoor_core::names;
use diskmoor_emulator::Profile;
use diskmoor_sandbox::objects;
use futures::future::join_all;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use kube::ResourceExt;
use serde_json::{Value, from_value, json};

use crate::{
    cluster,
    feed::Feed,
    rig::{Disk, Node, Rig, create},
    row::Row,
    short,
};

const TARGET: f64 = 95.0;

pub async fn run() -> Vec<Row> {
    let (with, without) = short::pick((100, 30), (1, 1));
    let rig = cluster::start(Profile::Recorded).await;
    let start_nodes = async |prefix: &str, count| {
        join_all((0..count).map(async |index| cluster::node(&rig, &format!("{prefix}{index}")).await)).await
    };
    let drained = start_nodes("old", short::pick(4, 1)).await;
    let workloads = workloads(&rig, with + without).await;
    for (pod, _) in &workloads {
        rig.until("the pod to exist", async || rig.pods().get(pod).await).await;
        rig.running(pod).await;
    }
    for (_, node) in &drained {
        rig.edit_node(node, json!({"spec": {"unschedulable": true}})).await;
    }
    let eligible = start_nodes("new", short::pick(10, 2)).await;
    for (tenths, (_, node)) in eligible.iter().enumerate() {
        load(&rig, node, tenths).await;
    }
    join_all(workloads.iter().map(|(_, disk)| rig.option(disk, json!({REPLICAS: "1"})))).await;
    rig.eventually("the replicas", || rig.azure.attachments().len() >= 2 * workloads.len()).await;

    let (steered, unsteered) = workloads.split_at(with);
    cluster::steer(&rig).await;
    let hits = replace(&rig, steered).await;
    stop_steering(&rig, &unsteered[0].1).await;
    let by_chance = replace(&rig, unsteered).await;
    vec![
        Row::count(format!("Replacement pods on their replica's node, of {with}"), hits).at_least(TARGET),
        Row::count(format!("The same without steering, of {without}"), by_chance),
    ]
}

/// StatefulSets' pods and their disks. The claims are bound first, so that the pods start together and their attaches
/// share the few updates that a VM is allowed.
async fn workloads(rig: &Rig, count: usize) -> Vec<(String, Disk)> {
    let disks: Vec<_> = (0..count).map(|index| rig.shared_disk(&format!("d{index}"), 2)).collect();
    join_all(disks.iter().map(|disk| rig.pv(disk, json!({})))).await;
    let claims = rig.claims();
    let made = join_all(disks.iter().map(|disk| create(&claims, objects::claim(&rig.id, &disk.name, &disk.name))));
    for claim in made.await {
        rig.bound(&claim).await;
    }
    let start = async |(index, disk): (usize, Disk)| {
        let small = json!({"containers": requesting(20, 64)});
        (rig.database(&format!("db{index}"), &[&disk], small).await, disk)
    };
    join_all(disks.into_iter().enumerate().map(start)).await
}

/// Takes about so many tenths of the node's 8 cores and 32 GiB.
async fn load(rig: &Rig, node: &Node, tenths: usize) {
    let mut pod = objects::pod(&rig.id, &format!("load-{}", node.name), &[], Some(&node.name));
    pod.spec.as_mut().unwrap().containers = from_value(requesting(tenths * 760, tenths * 3072)).unwrap();
    create(&rig.pods(), pod).await;
}

fn requesting(millicores: usize, mebibytes: usize) -> Value {
    let requests = json!({"cpu": format!("{millicores}m"), "memory": format!("{mebibytes}Mi")});
    json!([{"name": "app", "image": "simulated", "resources": {"requests": requests}}])
}

async fn stop_steering(rig: &Rig, disk: &Disk) {
    let configurations = rig.all::<MutatingWebhookConfiguration>();
    configurations.delete(&names::steering(&rig.driver), &Default::default()).await.unwrap();
    let probe = objects::pod(&rig.id, "probe", &[&disk.name], None);
    rig.until("steering to end", async || rig.admit(&probe).await.spec.unwrap().affinity.map_or(Ok(()), Err)).await;
}

/// Deletes the pods one by one, and counts the successors that are scheduled to their disk's replica.
async fn replace(rig: &Rig, workloads: &[(String, Disk)]) -> usize {
    let mut pods = Feed::open(rig.pods(), Default::default()).await;
    let mut hits = 0;
    for (pod, disk) in workloads {
        let replica = replica_of(rig, disk).await;
        rig.pods().delete(pod, &Default::default()).await.unwrap();
        pods.deleted(pod).await;
        let (_, node) =
            pods.applied("its successor", |it| (it.name_any() == *pod).then_some(it.spec?.node_name?)).await;
        hits += usize::from(node == replica);
    }
    hits
}

/// Reads one record, where the rig's own wait would list all of them for each pod.
async fn replica_of(rig: &Rig, disk: &Disk) -> String {
    let holders = rig.azure.holders(disk);
    let vm = rig.azure.vm(&holders.last().unwrap().vm).unwrap();
    let node = Node { name: vm.computer_name.clone(), vm };
    assert!(node.name.starts_with(&rig.name("new")), "{} has no replica on an eligible node", disk.name);
    rig.usable(&disk.on(&node), Role::Replica).await;
    node.name
}
