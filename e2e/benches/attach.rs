//! The controller's own share of an attach, with a cloud that takes no time.

use std::time::Instant;

use diskmoor_emulator::Profile;
use futures::future::join_all;

use crate::{cluster, row::Row, short};

pub async fn run() -> Vec<Row> {
    let rig = cluster::start(Profile::Instant).await;
    let nodes =
        join_all((0..short::pick(20, 1)).map(async |index| cluster::idle_node(&rig, &format!("n{index}")).await)).await;
    let mut disks = Vec::new();
    for index in 0..short::pick(100, 2) {
        disks.push(rig.volume(&format!("d{index}")).await);
    }

    let mut feed = cluster::attachments(&rig).await;
    let mut times = Vec::new();
    for (disk, (_, node)) in disks.iter().zip(nodes.iter().cycle()) {
        let start = Instant::now();
        times.push(cluster::attached(&mut feed, &rig.va(disk, node).await).await - start);
        assert!(rig.azure.is_attached(node, disk), "{} is reported attached, and is not", disk.name);
    }
    vec![Row::median("Attach, instant cloud", &times, 95).at_most(0.25)]
}
