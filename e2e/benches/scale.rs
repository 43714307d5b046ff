//! Memory and CPU while a cluster grows by a thousand attachments at a time, and what the attacher does once it is idle.

use std::time::Duration;

use diskmoor_emulator::{Bucket, CallKind, Options};
use diskmoor_sandbox::Signal;

use crate::{
    attacher::{Attacher, Program},
    memory,
    rig::create,
    row::Row,
    stage::{BenchCluster, Host, NAMESPACE, for_all},
};

pub const WAVE: usize = 1000;
/// The nodes of one wave.
pub const NODES: usize = 100;
const OTHER_PODS_PER_NODE: usize = 20;
/// How long the cluster is left idle, which is two of diskmoor's audits.
const IDLE: Duration = Duration::from_secs(120);

pub async fn run(program: &Program, waves: usize) -> Vec<Row> {
    // Under Azure's limits the reads alone would take ten minutes.
    let stage = BenchCluster::bare(program, Options::default()).await;
    let attacher = stage.lead().await;
    let (mut hosts, first_cpu) = wave(&stage, &attacher, 0).await;
    attacher.settle().await;
    let mut rows = vec![
        Row::new(format!("Peak RSS, {WAVE} attachments"), attacher.peak_mib(), "MiB")
            .at_most(40.0)
            .stated("V1", 185.0)
            .stated("V2", 250.0),
        Row::new(format!("CPU for each attach, at {WAVE}"), first_cpu, "ms"),
    ];

    // Before the last wave, so that it is measured among them.
    let (others, mut last_cpu) = (waves * NODES * OTHER_PODS_PER_NODE, first_cpu);
    for number in 1..waves {
        if number + 1 == waves {
            let pod = |index| memory::unrelated(NAMESPACE, index, &hosts[index % hosts.len()].name);
            for_all(0..others, async |index| drop(create(&stage.pods(), pod(index)).await)).await;
        }
        let more;
        (more, last_cpu) = wave(&stage, &attacher, number).await;
        hosts.extend(more);
    }
    attacher.settle().await;
    let total = waves * WAVE;
    let idle = stage.beside(&attacher, idle(&stage, &attacher, total)).await;
    let peak = attacher.peak_mib();

    attacher.signal(Signal::TERM);
    attacher.ended().await;
    let writes = stage.writes().await;
    let successor = stage.lead().await;
    successor.settle().await;
    let size = format!("{total} attachments, {} nodes, {others} other pods", hosts.len());
    rows.extend([
        Row::new(format!("Peak RSS, {size}"), peak, "MiB").at_most(150.0),
        Row::new(format!("CPU for each attach, at {total}"), last_cpu, "ms"),
        Row::new(format!("CPU for each attach, at {total} against {WAVE}"), last_cpu / first_cpu, "times").at_most(1.5),
        Row::new(format!("Restart at {total}: peak RSS"), successor.peak_mib(), "MiB").at_most(150.0),
        Row::count(format!("Restart at {total}: writes but Leases"), stage.writes().await - writes),
    ]);
    rows.extend(idle);
    rows
}

/// Returns its nodes, and the attacher's CPU time in milliseconds for each of its attaches.
async fn wave(stage: &BenchCluster<'_>, attacher: &Attacher, number: usize) -> (Vec<Host>, f64) {
    let hosts = stage.hosts(number * NODES..(number + 1) * NODES).await;
    let volumes = stage.volumes(number * WAVE..(number + 1) * WAVE).await;
    stage.use_in_pods(&volumes, &hosts).await;
    let before = attacher.cpu();
    let time = stage.beside(attacher, stage.attach(&volumes, &hosts)).await;
    let cpu = (attacher.cpu() - before).as_secs_f64() * 1000.0 / WAVE as f64;
    stage.mount(&volumes, &hosts).await;
    let (total, peak) = ((number + 1) * WAVE, attacher.peak_mib());
    eprintln!("  {total} attachments: the last {WAVE} took {time:.0?} and {cpu:.1} ms of CPU each; peak {peak:.1} MiB");
    (hosts, cpu)
}

async fn idle(stage: &BenchCluster<'_>, attacher: &Attacher, total: usize) -> [Row; 4] {
    let (writes, cpu) = (stage.writes().await, attacher.cpu());
    stage.azure.drain_journal();
    tokio::time::sleep(IDLE).await;
    let (reads, cpu) = (stage.calls(&[CallKind::Read, CallKind::Poll]), attacher.cpu() - cpu);
    let changes = stage.azure.journal().iter().filter(|call| call.is_write()).count();
    let budget = Bucket::ArmReads.documented_size().unwrap();
    let allowed = f64::from(budget.refill) * IDLE.div_duration_f64(budget.period);
    [
        Row::count(format!("Idle at {total}: Kubernetes writes but Leases"), stage.writes().await - writes)
            .at_most(0.0),
        Row::count(format!("Idle at {total}: cloud writes"), changes).at_most(0.0),
        Row::new(format!("Idle at {total}: share of the ARM read budget"), 100.0 * reads as f64 / allowed, "%")
            .at_most(5.0)
            .noting(format!("{reads} reads in {IDLE:?}")),
        Row::new(format!("Idle at {total}: share of one core"), 100.0 * cpu.div_duration_f64(IDLE), "%"),
    ]
}
