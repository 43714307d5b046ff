//! The controller's peak memory with few volumes, before and after the cluster gains many pods that have none.

use diskmoor_emulator::Profile;
use diskmoor_sandbox::objects;
use futures::{StreamExt, future::join_all, stream};
use k8s_openapi::api::core::v1::Pod;
use serde_json::{from_value, json};

use crate::{
    attacher, cluster,
    rig::{Rig, create, plane},
    row::Row,
    short,
};

const LIMIT_MIB: f64 = 40.0;

pub async fn run() -> Vec<Row> {
    let (claims, others) = short::pick((20, 20_000), (1, 10));
    let mut rig = cluster::start(Profile::Instant).await;
    let (_kubelet, _) = cluster::node(&rig, "a").await;
    let (_heartbeat, crowded) = cluster::idle_node(&rig, "crowded").await;
    rig.edit_node(&crowded, json!({"spec": {"unschedulable": true}})).await;
    let disks = join_all((0..claims).map(async |index| rig.claimed_disk(&format!("d{index}"), 1, json!({})).await));
    rig.schedule("db", &Vec::from_iter(disks.await.iter().map(|disk| disk.name.as_str()))).await;
    rig.running("db").await;
    rig.restart(&[]).await;
    let alone = peak_mib(&rig);

    rig.kill().await;
    let pods = rig.pods();
    let crowd = stream::iter(0..others).map(|index| create(&pods, unrelated(&rig.id, index, &crowded.name)));
    crowd.buffer_unordered(16).count().await;
    rig.restart(&[]).await;
    relist(&rig).await;
    let among_pods = peak_mib(&rig);
    vec![
        Row::new(format!("Peak RSS, {claims} claims"), alone, "MiB"),
        Row::new(format!("Peak RSS, {claims} claims among {others} other pods"), among_pods, "MiB").at_most(LIMIT_MIB),
    ]
}

/// A pod that has nothing to do with disks, of about 4 KiB as JSON.
pub fn unrelated(namespace: &str, index: usize, node: &str) -> Pod {
    let mut pod = objects::pod(namespace, &format!("web-{index}"), &[], Some(node));
    let env = (0..30).map(|nth| json!({"name": format!("SETTING_{nth}"), "value": format!("{index:032}")}));
    let containers = json!([{"name": "web", "image": "simulated", "env": Vec::from_iter(env)}]);
    pod.spec.as_mut().unwrap().containers = from_value(containers).unwrap();
    pod
}

async fn relist(rig: &Rig) {
    let lists = || rig.controller.as_ref().unwrap().log().matches("listed kind=Pod").count();
    let before = lists();
    // The pods' last version has to be older than any that the next API server knows.
    rig.class("later", json!({})).await;
    plane::shared().restart_api_server().await.unwrap();
    rig.eventually("the pods to be listed again", || lists() > before).await;
}

fn peak_mib(rig: &Rig) -> f64 {
    attacher::peak_mib(rig.controller.as_ref().unwrap().id()).unwrap()
}
