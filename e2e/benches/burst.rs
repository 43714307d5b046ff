//! Many attaches at once, asked of an attacher that has just started.

use std::time::Duration;

use diskmoor_emulator::{CallKind, Latencies, Options, Profile, Throttling};

use crate::{
    attacher::Program,
    row::{Row, WORST},
    stage::{self, BenchCluster, PROFILES},
};

pub const ATTACHES: usize = 200;
pub const NODES: usize = 25;
const RUNS: u64 = 5;

struct Outcome {
    time: Duration,
    updates: usize,
    reads: usize,
    refusals: usize,
    writes: usize,
}

pub async fn run(program: &Program) -> Vec<Row> {
    let times = Latencies {
        jitter: Duration::from_millis(400),
        first_retry_after: Some(1),
        poll_retry_after: Some(1),
        ..Latencies::all(Duration::from_millis(1800))
    };
    let mut runs = Vec::new();
    for seed in 1..=RUNS {
        let (profile, throttling) = (Profile::Custom(times), Throttling::enforced());
        runs.push(burst(program, Options { profile, throttling, seed, ..Options::default() }).await);
    }
    let times: Vec<_> = runs.iter().map(|run| run.time).collect();
    let most = |what: &str, count: fn(&Outcome) -> usize| {
        let row = Row::count(format!("Burst: {what}"), runs.iter().map(count).max().unwrap());
        Row { samples: runs.iter().map(|run| count(run) as f64).collect(), ..row.noting(format!("most of {RUNS}")) }
    };
    vec![
        Row::median(format!("Burst: {ATTACHES} attaches on {NODES} nodes, cloud takes 2 s"), &times, WORST)
            .at_most(7.0)
            .stated("V1 just started", 48.0)
            .stated("V1 warm", 12.7)
            .stated("V2 at best", 13.7),
        most("VM updates", |run| run.updates).at_most(35.0).stated("V1 at best", 50.0).stated("V2 at best", 53.0),
        most("replies of 429", |run| run.refusals).at_most(0.0),
        most("ARM reads and polls", |run| run.reads),
        most("Kubernetes writes", |run| run.writes),
    ]
}

/// Runs the burst at each of Azure's speeds.
pub async fn run_profiles(program: &Program) -> Vec<Row> {
    let mut rows = Vec::new();
    for profile in PROFILES {
        let Outcome { time, updates, refusals, .. } = burst(program, stage::azure(profile)).await;
        let note = format!("{updates} VM updates, {refusals} replies of 429");
        rows.push(Row::new(format!("Burst, {profile}"), time.as_secs_f64(), "s").noting(note));
    }
    rows
}

async fn burst(program: &Program, cloud: Options) -> Outcome {
    let stage = BenchCluster::bare(program, cloud).await;
    let (hosts, volumes) = (stage.hosts(0..NODES).await, stage.volumes(0..ATTACHES).await);
    let before = stage.writes().await;
    let attacher = stage.lead().await;
    let time = stage.beside(&attacher, stage.attach(&volumes, &hosts)).await;
    let outcome = Outcome {
        time,
        updates: stage.calls(&[CallKind::VmUpdate]),
        reads: stage.calls(&[CallKind::Read, CallKind::Poll]),
        refusals: stage.azure.journal().iter().filter(|call| call.status == 429).count(),
        writes: stage.writes().await - before - ATTACHES,
    };
    let Outcome { updates, reads, .. } = outcome;
    eprintln!("  {time:.2?}, {updates} VM updates, {reads} reads, {:.2?} of the attacher's CPU", attacher.cpu());
    outcome
}
