//! Memory and CPU while a cluster grows by a thousand attachments at a time, and what the attacher does once it is idle.

use std::{slice::from_ref, time::Duration};

use diskmoor_api::keys::FAILOVER;
use diskmoor_emulator::{Bucket, CallKind, Options};
use diskmoor_sandbox::Signal;
use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, runtime::watcher::Config};
use serde_json::json;

use crate::{
    attacher::{Attacher, Program},
    cluster::fence_after,
    feed::Feed,
    memory,
    protection::member_pod,
    rig::{create, patch},
    row::Row,
    short,
    stage::{BenchCluster, Host, NAMESPACE, for_all},
};

const OTHER_PODS_PER_NODE: usize = 20;
const MOST_OTHER_PODS: usize = 20_000;
/// By how many seconds two failovers can differ by chance, since a silence is looked for at intervals.
const FAILOVER_NOISE: f64 = 0.5;

/// The attachments of one wave.
pub fn wave_size() -> usize {
    short::pick(1000, 4)
}

/// The nodes of one wave.
pub fn nodes() -> usize {
    short::pick(100, 2)
}

pub async fn run(program: &Program, waves: usize) -> Vec<Row> {
    // Under Azure's limits the reads alone would take ten minutes.
    let stage = BenchCluster::bare(program, Options::default()).await;
    let (attacher, first) = (stage.lead().await, wave_size());
    let (mut hosts, first_cost) = wave(&stage, &attacher, 0).await;
    let first_cpu = first_cost.cpu_ms;
    attacher.settle().await;
    let mut rows = vec![
        Row::new(format!("Peak RSS, {first} attachments"), attacher.peak_mib(), "MiB").at_most(30.0),
        Row::new(format!("CPU for each attach, at {first}"), first_cpu, "ms"),
    ];
    let has_failover = matches!(program, Program::Diskmoor);
    let failover = async |attacher: &Attacher, spare: usize| match has_failover {
        true => Some(stage.beside(attacher, fail_over(&stage, waves * wave_size() + spare)).await),
        false => None,
    };
    // The short form has time for one.
    let first_failover = if short::is_on() { None } else { failover(&attacher, 0).await };

    // Before the last wave, so that it is measured among them.
    let (others, mut last_cost) = (MOST_OTHER_PODS.min(waves * nodes() * OTHER_PODS_PER_NODE), first_cost);
    for number in 1..waves {
        if number + 1 == waves {
            let pod = |index| memory::unrelated(NAMESPACE, index, &hosts[index % hosts.len()].name);
            for_all(0..others, async |index| drop(create(&stage.pods(), pod(index)).await)).await;
        }
        let more;
        (more, last_cost) = wave(&stage, &attacher, number).await;
        hosts.extend(more);
    }
    attacher.settle().await;
    let total = waves * wave_size();
    let (idle, idle_share) = stage.beside(&attacher, idle(&stage, &attacher, total)).await;
    let (peak, last_cpu) = (attacher.peak_mib(), last_cost.cpu_ms);

    attacher.signal(Signal::TERM);
    attacher.ended().await;
    let writes = stage.writes().await;
    let successor = stage.lead().await;
    successor.settle().await;
    let most_mib = if total <= 10_000 { 150.0 } else { 250.0 };
    let size = format!("{total} attachments, {} nodes, {others} other pods", hosts.len());
    rows.extend([
        Row::new(format!("Peak RSS, {size}"), peak, "MiB").at_most(most_mib),
        Row::new(format!("CPU for each attach, at {total}"), last_cpu, "ms")
            .noting(format!("{:.1} ms is what it uses when idle for as long", idle_share * last_cost.elapsed_ms)),
        Row::new(format!("CPU for each attach, at {total} against {first}"), last_cpu / first_cpu, "times")
            .at_most(1.3),
        Row::new(format!("Restart at {total}: peak RSS"), successor.peak_mib(), "MiB").at_most(most_mib),
        Row::count(format!("Restart at {total}: writes but Leases"), stage.writes().await - writes),
    ]);
    rows.extend(idle);
    let row =
        |size, seconds| Row::new(format!("Failover at {size}: from the wait's end to the pod's release"), seconds, "s");
    let last = failover(&successor, 1).await.map(|seconds| row(total, seconds));
    rows.extend(first_failover.map(|seconds| row(first, seconds)));
    rows.extend(last.map(|row| first_failover.iter().fold(row, |row, first| row.at_most(first + FAILOVER_NOISE))));
    rows
}

/// Lets a new node with one pod fall silent, and gives the seconds beyond `--fence-after` until that pod is deleted. The node
/// and the volume get this `number`.
async fn fail_over(stage: &BenchCluster<'_>, number: usize) -> f64 {
    let (host, volume) = (stage.hosts(number..number + 1).await.remove(0), stage.volumes([number]).await.remove(0));
    patch(&stage.claims(), &volume.name, json!({"metadata": {"annotations": {FAILOVER: "true"}}})).await;
    create(&stage.pods(), member_pod(&volume, &host)).await;
    stage.attach(from_ref(&volume), from_ref(&host)).await;
    stage.mount(from_ref(&volume), from_ref(&host)).await;

    let named = |name: &str| Config::default().fields(&format!("metadata.name={name}"));
    let mut pods = Feed::open(stage.pods(), named(&volume.name)).await;
    let leases = Api::<Lease>::namespaced(stage.client.clone(), "kube-node-lease");
    let (heard, ()) = Feed::open(leases, named(&host.name)).await.applied("a heartbeat", |_| Some(())).await;
    let (node, vm) = (host.name.clone(), host.vm.clone());
    drop(host);
    let released = pods.deleted(&volume.name).await;
    assert!(!stage.azure.is_attached(&vm, &volume.id), "the pod was released, and its disk is on the dead node");
    // This cluster has no controller manager to delete the VolumeAttachment. diskmoor would do that a minute later, which
    // would count as idle writes.
    stage.detach(&volume, &node).await;
    (released - heard).saturating_sub(fence_after()).as_secs_f64()
}

/// What a wave took, divided by the number of its attaches.
#[derive(Clone, Copy)]
struct CostPerAttach {
    /// All of the attacher's CPU time, whatever it was spent on.
    cpu_ms: f64,
    elapsed_ms: f64,
}

/// Adds nodes, attaches disks to them, and returns those nodes.
async fn wave(stage: &BenchCluster<'_>, attacher: &Attacher, number: usize) -> (Vec<Host>, CostPerAttach) {
    let (hosts, size) = (stage.hosts(number * nodes()..(number + 1) * nodes()).await, wave_size());
    let volumes = stage.volumes(number * size..(number + 1) * size).await;
    stage.use_in_pods(&volumes, &hosts).await;
    let before = attacher.cpu();
    let time = stage.beside(attacher, stage.attach(&volumes, &hosts)).await;
    let cpu = (attacher.cpu() - before).as_secs_f64() * 1000.0 / size as f64;
    stage.mount(&volumes, &hosts).await;
    let (total, peak) = ((number + 1) * size, attacher.peak_mib());
    eprintln!("  {total} attachments: the last {size} took {time:.0?} and {cpu:.1} ms of CPU each; peak {peak:.1} MiB");
    (hosts, CostPerAttach { cpu_ms: cpu, elapsed_ms: time.as_secs_f64() * 1000.0 / size as f64 })
}

/// Returns the rows, and the share of one core that the attacher used.
async fn idle(stage: &BenchCluster<'_>, attacher: &Attacher, total: usize) -> ([Row; 4], f64) {
    // Two of diskmoor's audits.
    let length = Duration::from_secs(short::pick(120, 1));
    let (before, cpu) = (stage.writes_by_resource().await, attacher.cpu());
    stage.azure.drain_journal();
    tokio::time::sleep(length).await;
    let (reads, cpu) = (stage.calls(&[CallKind::Read, CallKind::Poll]), attacher.cpu() - cpu);
    let changes = stage.azure.journal().iter().filter(|call| call.is_write()).count();
    let mut writes = stage.writes_by_resource().await;
    writes.retain(|resource, count| {
        *count -= before.get(resource).unwrap_or(&0);
        *count > 0
    });
    let budget = Bucket::ArmReads.documented_size().unwrap();
    let allowed = f64::from(budget.refill) * length.div_duration_f64(budget.period);
    let share = cpu.div_duration_f64(length);
    let rows = [
        Row::count(format!("Idle at {total}: Kubernetes writes but Leases"), writes.values().sum::<usize>())
            .at_most(0.0)
            .noting(Vec::from_iter(writes.iter().map(|(resource, count)| format!("{count} of {resource}"))).join(", ")),
        Row::count(format!("Idle at {total}: cloud writes"), changes).at_most(0.0),
        Row::new(format!("Idle at {total}: share of the ARM read budget"), 100.0 * reads as f64 / allowed, "%")
            .at_most(5.0)
            .noting(format!("{reads} reads in {length:?}")),
        Row::new(format!("Idle at {total}: share of one core"), 100.0 * share, "%"),
    ];
    (rows, share)
}
