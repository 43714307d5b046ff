//! What a pod sees of a move and of a failover, in both modes. `e2e/privileged/run --benchmark` runs this with a release
//! build, and with kubelets that report their status at the default rate.

use std::{env, net::TcpListener, time::Instant};

use diskmoor_api::keys::FAILOVER;
use diskmoor_emulator::Profile;
use diskmoor_sandbox::{EmulatedVm, remote_disks};

use super::{
    ledger::CLAIM,
    stage::{WritingPod, scheduled},
    timing::wall_time,
};
use crate::cluster::{GATEWAY, TestNamespace, chart};

#[tokio::test]
#[ignore = "a benchmark"]
async fn benchmark() {
    let runs: usize = env::var("PRIVILEGED_BENCHMARK").expect("use e2e/privileged/run --benchmark").parse().unwrap();
    let flag = serve_reservations().await;
    for (mode, is_direct) in [("direct", true), ("attach-required", false)] {
        chart::upgrade(&*TestNamespace::alone(mode).await, is_direct, Some(&flag)).unwrap();
        let (mut moves, mut deaths) = (Vec::new(), [Vec::new(), Vec::new()]);
        for run in 0..2 * runs {
            let (scene, is_beside_leader) = (TestNamespace::alone(format!("{mode}-{run}").leak()).await, run % 2 == 1);
            let mut stage = WritingPod::start(scene, is_beside_leader).await;
            stage.scene.run(&format!("annotate --overwrite pvc {CLAIM} {FAILOVER}=fast"));
            stage.scene.azure.set_profile(Profile::Recorded);
            // Two moves bring the pod back to its node.
            moves.extend([move_pod(&mut stage).await, move_pod(&mut stage).await]);
            deaths[usize::from(is_beside_leader)].push(die(&stage).await);
            stage.scene.azure.set_profile(Profile::Instant);
        }
        let [elsewhere, beside_leader] = deaths;
        for (work, mut times) in
            [("Planned move", moves), ("Death", elsewhere), ("Death with the leader", beside_leader)]
        {
            times.sort_by(f64::total_cmp);
            println!("{work}, {mode}: median {:.1} s of {times:.1?}", times[times.len() / 2]);
        }
    }
}

/// Gives the flag that sends a plugin's reservation commands to the emulator.
async fn serve_reservations() -> String {
    let scene = TestNamespace::alone("reservations").await;
    let listener = TcpListener::bind((GATEWAY, 0)).unwrap();
    let flag = format!("--emulated-reservations={}", listener.local_addr().unwrap());
    let vms = scene
        .nodes
        .iter()
        .map(|node| (node.name().to_owned(), EmulatedVm { world: scene.azure.world(), id: node.vm.id.clone() }));
    remote_disks::serve(listener, vms.collect());
    flag
}

async fn await_armed(stage: &WritingPod) {
    let is_armed = async || {
        let shown = stage.scene.diskmoor(&format!("protection -n {} -o json", stage.scene.namespace)).run().unwrap();
        let report: serde_json::Value = serde_json::from_str(&shown).unwrap();
        let is_fast = report["pods"][0]["expectedSeconds"].as_u64().is_some_and(|seconds| seconds <= 5);
        if is_fast { Ok(()) } else { Err(report["pods"][0].clone()) }
    };
    stage.scene.until("the disk to be armed", is_armed).await;
}

/// The seconds from the old container's last write to its successor's first.
async fn move_pod(stage: &mut WritingPod) -> f64 {
    await_armed(stage).await;
    let old = stage.follow(stage.delete_pod("").await).await;
    stage.writer.acknowledged()[0].ended - old.attempts().last().unwrap().ended
}

/// The seconds from the loss of the pod's node to its successor's first write.
async fn die(stage: &WritingPod) -> f64 {
    await_armed(stage).await;
    stage.await_heartbeats(1).await;
    let died = wall_time(Instant::now());
    stage.cut_power();
    let (uid, node) = scheduled(&stage.scene, &stage.uid).await;
    let scheduled_after = wall_time(Instant::now()) - died;
    assert_eq!(node, stage.replica);
    let seconds = stage.successor(&uid).await.acknowledged()[0].ended - died;
    println!("{}: scheduled after {scheduled_after:.1} s, first write after {seconds:.1} s", stage.scene.namespace);
    seconds
}
