//! How long a new attach waits when the leader of a busy cluster ends, with a standby running.

use std::{slice::from_ref, time::Instant};

use diskmoor_emulator::Options;
use diskmoor_sandbox::Signal;

use crate::{
    attacher::Program,
    row::Row,
    scale::{NODES, WAVE},
    stage::BenchCluster,
};

const SIGNALS: [(Signal, usize); 2] = [(Signal::KILL, 3), (Signal::TERM, 5)];

pub async fn run(program: &Program) -> Vec<Row> {
    let stage = BenchCluster::bare(program, Options::default()).await;
    let (hosts, volumes) = (stage.hosts(0..NODES).await, stage.volumes(0..WAVE).await);
    let spares = stage.volumes(WAVE..WAVE + SIGNALS.iter().map(|(_, runs)| runs).sum::<usize>()).await;
    stage.use_in_pods(&volumes, &hosts).await;
    let mut leader = stage.lead().await;
    stage.beside(&leader, stage.attach(&volumes, &hosts)).await;
    stage.mount(&volumes, &hosts).await;

    let (mut spares, mut times, mut lease_seconds) = (spares.iter().zip(&hosts), [Vec::new(), Vec::new()], 0);
    for ((signal, runs), times) in SIGNALS.into_iter().zip(&mut times) {
        for (volume, host) in spares.by_ref().take(runs) {
            let standby = stage.spawn();
            tokio::join!(leader.settle(), standby.settle());
            // Just after a renewal, when the Lease has longest to run.
            (_, lease_seconds) = stage.lease().await.applied("a renewal", |it| it.spec?.lease_duration_seconds).await;
            let start = Instant::now();
            leader.signal(signal);
            // A leader that is stopping must not be the one that does the work.
            leader.ended().await;
            stage.beside(&standby, stage.attach(from_ref(volume), from_ref(host))).await;
            times.push(start.elapsed());
            leader = standby;
        }
    }
    let [killed, stopped] = times;
    vec![
        Row::worst(format!("Leader killed, {WAVE} attachments: next attach done"), &killed)
            .at_most(f64::from(lease_seconds) + 1.0)
            .stated("V1", 19.0)
            .stated("V2", 331.0),
        Row::worst("Leader sent SIGTERM: next attach done", &stopped).at_most(1.0),
    ]
}
