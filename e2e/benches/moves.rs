//! A move between a Primary and its replica, with the benchmark in the place of Kubernetes, the kubelets and the plugins.

use std::time::Instant;

use diskmoor_api::keys::REPLICAS;
use diskmoor_emulator::{Call, Profile};
use serde_json::json;

use crate::{cluster, row::Row, short};

pub async fn run() -> Vec<Row> {
    let rig = cluster::start(Profile::Recorded).await;
    let ((_a, a), (_b, b)) = (cluster::idle_node(&rig, "a").await, cluster::idle_node(&rig, "b").await);
    let disk = rig.claimed_disk("d", 2, json!({REPLICAS: "1"})).await;
    let mut attachment = rig.publish(&disk, &a).await;
    rig.stage(&disk, &a).await;
    rig.replicas_on(&disk, &[&b]).await;

    let mut feed = cluster::attachments(&rig).await;
    let (mut times, mut from, mut to) = (Vec::new(), &a, &b);
    rig.azure.drain_journal();
    for _ in 0..short::pick(100, 2) {
        rig.unstage(&disk, from).await;
        let start = Instant::now();
        rig.delete_va(&attachment).await;
        // Kubernetes makes the next one only when the last has gone.
        feed.deleted(&attachment).await;
        attachment = rig.va(&disk, to).await;
        times.push(cluster::attached(&mut feed, &attachment).await - start);

        assert!(rig.azure.is_attached(to, &disk), "the disk is reported on {}, and is not there", to.name);
        rig.stage(&disk, to).await;
        rig.replicas_on(&disk, &[from]).await;
        (from, to) = (to, from);
    }

    let writes = rig.azure.journal().into_iter().filter(Call::is_write).count();
    vec![Row::median("Move", &times, 95).at_most(0.1), Row::count("Move: cloud writes in all", writes).at_most(0.0)]
}
