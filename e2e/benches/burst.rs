//! Many attaches at once, asked of an attacher that has just started, and then again and again.

use std::time::Duration;

use diskmoor_emulator::{Call, CallKind, Latencies, Options, Profile};

use crate::{
    attacher::Program,
    row::{Row, WORST},
    short,
    stage::{self, BenchCluster, LARGE_VM_SIZE, PROFILES},
};

pub fn attaches() -> usize {
    short::pick(200, 6)
}

pub fn nodes() -> usize {
    short::pick(25, 3)
}

struct Outcome {
    time: Duration,
    updates: usize,
    /// All calls to Azure Resource Manager.
    calls: usize,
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
    let (mut first, mut later) = (Vec::new(), Vec::new());
    for seed in 1..=short::pick(5, 1) {
        let cloud = Options { seed, ..stage::exactly(Profile::Custom(times)) };
        let mut outcomes = in_a_row(program, cloud, short::pick(5, 2)).await.into_iter();
        first.extend(outcomes.next());
        later.extend(outcomes);
    }
    let time = |work: String, bursts: &[Outcome]| {
        Row::median(work, &Vec::from_iter(bursts.iter().map(|burst| burst.time)), WORST).at_most(5.0)
    };
    let most = |work: &str, bursts: &[Outcome], count: fn(&Outcome) -> f64| {
        let samples = Vec::from_iter(bursts.iter().map(count));
        let row = Row::new(work, samples.iter().copied().reduce(f64::max), "");
        Row { samples, ..row.noting(format!("most of {}", bursts.len())) }
    };
    let mut rows = vec![
        time(format!("First burst: {} attaches on {} nodes, cloud takes 2 s", attaches(), nodes()), &first),
        time("Second to fifth burst in a row".into(), &later),
        most("First burst: cloud calls", &first, |it| it.calls as f64).at_most(150.0),
        most("Second to fifth burst: cloud calls", &later, |it| it.calls as f64).at_most(150.0),
    ];
    let all = Vec::from_iter(first.into_iter().chain(later));
    rows.extend([
        most("Burst: VM updates", &all, |it| it.updates as f64).at_most(35.0),
        most("Burst: replies of 429", &all, |it| it.refusals as f64).at_most(0.0),
        most("Kubernetes writes for an attach", &all, |it| it.writes as f64 / attaches() as f64).at_most(5.0),
    ]);
    rows
}

/// Runs one burst at each of Azure's speeds.
pub async fn run_profiles(program: &Program) -> Vec<Row> {
    let mut rows = Vec::new();
    for profile in PROFILES.into_iter().take(short::pick(PROFILES.len(), 1)) {
        let Outcome { time, updates, refusals, .. } = in_a_row(program, stage::azure(profile), 1).await.remove(0);
        let note = format!("{updates} VM updates, {refusals} replies of 429");
        rows.push(Row::new(format!("Burst, {profile}"), time.as_secs_f64(), "s").noting(note));
    }
    rows
}

/// Runs `count` bursts on the same nodes, each as soon as the last has ended.
async fn in_a_row(program: &Program, cloud: Options, count: usize) -> Vec<Outcome> {
    let stage = BenchCluster::bare(program, cloud).await;
    let (hosts, mut bursts) = (stage.hosts_of_size(0..nodes(), LARGE_VM_SIZE).await, Vec::new());
    for burst in 0..count {
        // Each burst's disks are spread over the cloud's list of disks, as those with random names are.
        bursts.push(stage.volumes((burst..count * attaches()).step_by(count)).await);
    }
    let (mut outcomes, mut written) = (Vec::new(), stage.writes().await);
    let attacher = stage.lead().await;
    for volumes in &bursts {
        let cpu = attacher.cpu();
        let time = stage.beside(&attacher, stage.attach(volumes, &hosts)).await;
        let journal = stage.azure.drain_journal();
        let calls = |counts: fn(&Call) -> bool| journal.iter().filter(|call| counts(call)).count();
        let before = std::mem::replace(&mut written, stage.writes().await);
        let outcome = Outcome {
            time,
            updates: calls(|call| call.kind == CallKind::VmUpdate),
            calls: calls(|call| !matches!(call.kind, CallKind::Token | CallKind::Discovery)),
            refusals: calls(|call| call.status == 429),
            writes: written - before - volumes.len(),
        };
        eprintln!(
            "  {time:.2?}, {:.2?} of the attacher's CPU; {} calls: {} VM updates, {} polls, {} reads of disks, {} of VMs",
            attacher.cpu().saturating_sub(cpu),
            outcome.calls,
            outcome.updates,
            calls(|call| call.kind == CallKind::Poll),
            calls(|call| call.kind == CallKind::Read && call.disk.is_some()),
            calls(|call| call.kind == CallKind::Read && call.vm.is_some()),
        );
        outcomes.push(outcome);
    }
    outcomes
}
