//! Two controllers, a control plane of their own and the emulator, while disks move and all of those break.
//!
//! `CHAOS_ROUNDS` says how many times each kind of fault strikes.

mod checker;
mod churn;

use std::cell::Cell;

use diskmoor_emulator::{ArmError, Fault, Options};
use diskmoor_sandbox::{ControllerProcess, Signal};
use futures::future::join_all;
use serde_json::{Value, json};

use self::churn::Churn;
use crate::rig::Rig;

/// After a detach that got no answer, a disk returns to the same node only once the cloud timeout has passed.
const FLAGS: [&str; 3] = ["--leader-election-lease-duration=6s", "--audit-interval=5s", "--cloud-timeout=20s"];

/// The two controllers. One that ends is started again, as its Deployment would do.
struct Controllers<'a> {
    rig: &'a Rig,
    processes: [ControllerProcess; 2],
}

impl Controllers<'_> {
    fn revive(&mut self) {
        for process in self.processes.iter_mut().filter(|process| process.check().is_err()) {
            assert!(!process.log().contains("panicked"), "{}", process.log());
            *process = self.rig.spawn(&FLAGS, &[]);
        }
    }

    async fn leader(&mut self, other_than: Option<usize>) -> usize {
        let rig = self.rig;
        rig.until("a leader", async || {
            self.revive();
            (0..2)
                .find(|index| Some(*index) != other_than && self.processes[*index].log().contains(": leading"))
                .ok_or(())
        })
        .await
    }

    async fn await_moves(&mut self, churn: &Churn<'_>, count: usize) {
        let (rig, goal) = (self.rig, churn.moves() + count);
        rig.until("disks to move", async || {
            self.revive();
            (churn.moves() >= goal).then_some(()).ok_or(churn.moves())
        })
        .await;
    }
}

/// Whatever a watch would resume from is then gone.
async fn compact_etcd(rig: &Rig) {
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let call = async |path: &str, body: Value| -> Value {
        let reply = client.post(format!("{}/v3/kv/{path}", rig.plane().etcd_url())).json(&body).send().await;
        reply.unwrap().error_for_status().unwrap().json().await.unwrap()
    };
    let revision = call("range", json!({"key": "AA=="})).await["header"]["revision"].clone();
    call("compaction", json!({"revision": revision})).await;
}

async fn break_things(pair: &mut Controllers<'_>, churn: &Churn<'_>) {
    let rig = pair.rig;
    let cloud_faults = [
        Fault::drop_after_effect(),
        Fault::error_after_effect(),
        Fault::fail_operation(ArmError::internal()),
        Fault::reject(ArmError::throttled("UpdateVMResource", 1)),
    ];
    for fault in cloud_faults {
        rig.azure.inject(fault.once());
    }
    pair.await_moves(churn, 4).await;

    // Each signal comes while the leader has an update in flight.
    for signal in [Signal::KILL, Signal::STOP] {
        let held = rig.azure.inject(Fault::hold_result().once());
        let reached = held.reached();
        tokio::select! {
            () = reached => {}
            () = async { loop { pair.await_moves(churn, 1).await } } => {}
        }
        let old = pair.leader(None).await;
        pair.processes[old].signal(signal).unwrap();
        held.release();
        if signal == Signal::KILL {
            pair.processes[old].wait().await.unwrap();
        }
        pair.leader((signal == Signal::STOP).then_some(old)).await;
        pair.await_moves(churn, 2).await;
        if signal == Signal::STOP {
            pair.processes[old].signal(Signal::CONT).unwrap();
            assert_eq!(pair.processes[old].wait().await.unwrap().code(), Some(1));
        }
    }

    compact_etcd(rig).await;
    rig.plane().restart_api_server().await.unwrap();
    pair.await_moves(churn, 4).await;
}

#[tokio::test]
async fn disks_keep_moving_and_never_have_two_writers_whatever_breaks() {
    let rounds = std::env::var("CHAOS_ROUNDS").map_or(1, |text| text.parse().expect("CHAOS_ROUNDS is a number"));
    let rig = Rig::on_own_plane(Options::default()).await;
    let (churn, foreign) = (Churn::set_up(&rig).await, rig.disk("foreign"));
    rig.azure.attach(&churn.nodes[0], &foreign).unwrap();

    let (mut pair, over) =
        (Controllers { rig: &rig, processes: [(); 2].map(|()| rig.spawn(&FLAGS, &[])) }, Cell::new(false));
    let storm = async {
        for _ in 0..rounds {
            break_things(&mut pair, &churn).await;
        }
        over.set(true);
        rig.until("only the foreign disk to be attached", async || {
            pair.revive();
            let records = rig.records.list(&Default::default()).await.map(|list| list.items.len());
            let left = (records.ok(), rig.azure.attachments().len(), churn.is_over());
            if left == (Some(0), 1, true) { Ok(()) } else { Err(left) }
        })
        .await;
    };
    tokio::join!(storm, join_all(churn.disks.iter().map(|disk| churn.keep_moving(disk, &over))));

    let mounts = churn.mounts.take();
    println!("{} mounts and {} VM updates were checked", mounts.len(), rig.updates().len());
    assert_eq!(checker::violations(&mounts, &rig.azure.history(), &rig.azure.journal(), &foreign.handle), [""; 0]);
}
