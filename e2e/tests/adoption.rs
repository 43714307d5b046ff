//! The first start on many attachments that the upstream driver made.

use diskmoor_api::Role::*;
use diskmoor_emulator::{CallKind, Options};
use futures::future::join_all;

use crate::{
    rig::{Disk, Node, Rig},
    volume_attachments::inherited,
};

/// How many disks are adopted: several times as many as are reconciled at once.
const DISKS: usize = 60;

async fn attach_as_upstream(rig: &Rig, number: usize, node: &Node) -> Disk {
    let disk = rig.volume(&format!("d{number:02}")).await;
    inherited(rig, &disk, node, rig.azure.attach(node, &disk).unwrap()).await;
    disk
}

#[tokio::test]
async fn a_waiting_pod_goes_before_adoption_which_reads_lists_and_no_single_disk() {
    let mut rig = Rig::idle(Options::default()).await;
    let nodes = join_all((0..15).map(async |number| rig.node(&format!("n{number}")).await)).await;
    let node_of = |number: usize| &nodes[number % nodes.len()];
    let disks = join_all((0..DISKS).map(|number| attach_as_upstream(&rig, number, node_of(number)))).await;
    // Its name sorts last.
    let (wanted, idle) = (rig.volume("z").await, rig.node("z").await);
    let va = rig.va(&wanted, &idle).await;
    // What upstream has stored proves nothing by itself.
    let lost = rig.volume("lost").await;
    inherited(&rig, &lost, &idle, 9).await;

    rig.restart(&[]).await;
    rig.va_attached(&va).await;
    for (number, disk) in disks.iter().enumerate() {
        rig.usable(&disk.on(node_of(number)), Primary).await;
    }
    rig.usable(&lost.on(&idle), Primary).await;
    assert!(rig.azure.is_attached(&idle, &lost));

    let journal = rig.azure.journal();
    let is_about = |path: &str, name: &str| path.to_lowercase().ends_with(&format!("/{name}"));
    let reads = journal.iter().filter(|call| call.kind == CallKind::Read);
    let single = reads.filter(|call| {
        disks.iter().any(|disk| is_about(&call.path, &disk.name))
            || nodes.iter().any(|node| is_about(&call.path, &node.name))
    });
    assert_eq!(Vec::from_iter(single.map(|call| &call.path)), [""; 0]);
    assert!(rig.updates().iter().all(|call| call.vm.as_ref() == Some(&idle.vm.id)));

    let log = rig.controller.as_ref().unwrap().log();
    let before_the_pod = log.lines().take_while(|line| !line.contains(&wanted.on(&idle)));
    let adopted_before = before_the_pod.filter(|line| line.contains("status stored") && line.contains("Attached"));
    assert!(adopted_before.count() < DISKS / 2, "{log}");
    // Beside the finalizer that upstream would have left on each PersistentVolume.
    let writes = rig.writes().into_iter().filter(|write| !write.contains("persistentvolumes")).count();
    assert!(writes <= 6 * DISKS + 40, "{:?}", rig.writes());
}
