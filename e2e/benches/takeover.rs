//! How long a new attach waits when the leader of a busy cluster ends, with a standby running.

use std::{slice::from_ref, time::Instant};

use diskmoor_emulator::Options;
use diskmoor_sandbox::Signal;

use crate::{
    attacher::Program,
    row::Row,
    scale::{nodes, wave_size},
    short,
    stage::BenchCluster,
};

pub async fn run(program: &Program) -> Vec<Row> {
    let (wave, signals) = (wave_size(), [(Signal::KILL, short::pick(3, 1)), (Signal::TERM, short::pick(5, 1))]);
    let stage = BenchCluster::bare(program, Options::default()).await;
    let (hosts, volumes) = (stage.hosts(0..nodes()).await, stage.volumes(0..wave).await);
    let spares = stage.volumes(wave..wave + signals.iter().map(|(_, runs)| runs).sum::<usize>()).await;
    stage.use_in_pods(&volumes, &hosts).await;
    let mut leader = stage.lead().await;
    stage.beside(&leader, stage.attach(&volumes, &hosts)).await;
    stage.mount(&volumes, &hosts).await;

    let (mut spares, mut times) = (spares.iter().zip(&hosts), [Vec::new(), Vec::new()]);
    for ((signal, runs), times) in signals.into_iter().zip(&mut times) {
        for (volume, host) in spares.by_ref().take(runs) {
            let standby = stage.spawn();
            tokio::join!(leader.settle(), standby.settle());
            // Just after a renewal, when the Lease has longest to run.
            stage.lease().await.applied("a renewal", |it| it.spec?.renew_time).await;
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
        Row::worst(format!("Leader killed, {wave} attachments: next attach done"), &killed).at_most(7.0),
        Row::worst("Leader sent SIGTERM: next attach done", &stopped).at_most(1.0),
    ]
}
