//! `diskmoor explain`: what holds one object up, the next safe step, the chain to its disks, and what has happened.

mod chain;
mod history;
mod subject;
mod timeline;

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde::Serialize;

pub use self::subject::KINDS;
use self::{chain::Link, history::PastFailover, timeline::Entry};
use crate::{
    cluster::Cluster,
    connection::Connection,
    diagnosis::Diagnosis,
    facts::{Facts, trace},
    finding::{Finding, Kind, Object, Verdict},
    page::{Mark, Output, Page, age},
    scope::Scope,
};

/// The JSON has the whole timeline.
const LATEST_ENTRIES: usize = 12;

#[derive(clap::Args)]
pub struct Args {
    /// pod/NAME, or likewise sts, pvc, pv, node, volumesnapshot, disk, azva, azv, volumeattachment or lease
    #[arg(value_name = "KIND/NAME")]
    object: String,
    /// The name, if the first word is only the kind
    #[arg(hide = true)]
    name: Option<String>,
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Serialize)]
struct Explanation {
    time: Timestamp,
    object: Object,
    /// The verdict of the first finding.
    verdict: Verdict,
    findings: Vec<Finding>,
    chain: Vec<Link>,
    failovers: Vec<PastFailover>,
    timeline: Vec<Entry>,
    notes: Vec<String>,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let (kind, name) = subject::parse(&args.object, args.name.as_deref())?;
    let cluster = args.connection.open().await?;
    let (object, start) = subject::find(&cluster, kind, name, &args.scope).await?;
    let facts = match start {
        Some(start) => trace::read(&cluster, start, &object).await?,
        None => Facts::without(object.kind, cluster.now().await?),
    };
    if object.kind == Kind::Disk {
        subject::require_one_disk(&facts, &object)?;
    }
    let explanation = explain(&cluster, facts, object, &args.connection.flags()).await?;
    args.output.print(&explanation, draw)?;
    Ok(())
}

async fn explain(cluster: &Cluster, facts: Facts, object: Object, flags: &[String]) -> anyhow::Result<Explanation> {
    let chain = chain::follow(&facts, &object);
    let told = chain.iter().filter(|link| link.has_news).map(|link| (link.object.clone(), link.uid.clone()));
    let facts = trace::read_events(cluster, facts, told.collect()).await?;
    let (diagnosis, key) = (Diagnosis { facts: &facts, flags }, object.key());
    let findings = match object.kind {
        Kind::Pod => facts.pods.get(&key).map(|pod| diagnosis.pod(pod)),
        Kind::PersistentVolumeClaim => facts.claims.get(&key).map(|claim| diagnosis.claim(claim)),
        Kind::PersistentVolume => facts.pvs.get(&key).map(|pv| diagnosis.pv(pv)),
        Kind::Node => facts.nodes.get(&key).map(|node| diagnosis.node(node)),
        Kind::StatefulSet => facts.stateful_sets.get(&key).map(|set| diagnosis.stateful_set(set)),
        Kind::VolumeSnapshot => facts.snapshots.get(&key).map(|snapshot| diagnosis.snapshot(snapshot)),
        Kind::Lease => facts.saw(Kind::Lease).then(|| diagnosis.lease(&object)),
        _ => Some(diagnosis.disk_object(&object)),
    };
    let mut findings =
        findings.filter(|all| !all.is_empty()).unwrap_or_else(|| vec![diagnosis.unreadable(object.clone())]);
    // Each of a pod's disks stores the same review of that pod.
    let mut said = BTreeSet::new();
    findings.retain(|finding| finding.verdict != Verdict::Degraded || said.insert(finding.message.clone()));
    Ok(Explanation {
        time: facts.now,
        verdict: findings[0].verdict,
        failovers: history::of(&facts, &object),
        timeline: timeline::of(&facts, &chain),
        notes: cluster.take_notes(),
        object,
        findings,
        chain,
    })
}

fn draw(explanation: &Explanation, page: &mut Page) {
    let Explanation { time, object, findings, chain, failovers, timeline, notes, .. } = explanation;
    for (index, finding) in findings.iter().enumerate() {
        let title = match (index, finding.verdict) {
            (0, Verdict::Healthy) if matches!(object.kind, Kind::Pod | Kind::Node | Kind::StatefulSet) => {
                format!("{object} has no trouble with disks")
            }
            (0, Verdict::Healthy) => format!("{object} {}", finding.verdict.phrase()),
            (0, verdict) => format!("{object} {}: {}", verdict.phrase(), finding.title(*time)),
            (_, Verdict::Healthy) => "Otherwise".into(),
            _ => format!("Also: {}", finding.title(*time)),
        };
        page.blank();
        page.marked(0, finding.verdict.mark(), &title);
        page.paragraph(2, &finding.message);
        finding.draw_steps(page);
    }

    if !chain.is_empty() {
        let row = |link: &Link| {
            let cause = findings.iter().find(|it| it.object == link.object && it.verdict > Verdict::Healthy);
            let own = if link.ready { Mark::Good } else { Mark::Busy };
            let cells = vec![link.object.kind.short().into(), format!("{}: {}", link.object.name, link.state)];
            (Some(cause.map_or(own, |cause| cause.verdict.mark())), cells)
        };
        page.heading("Chain");
        page.table(2, &[], &chain.iter().map(row).collect::<Vec<_>>());
    }

    history::draw(failovers, *time, page);
    if !timeline.is_empty() {
        let row = |entry: &Entry| {
            let times = if entry.count > 1 { format!(" ({} times)", entry.count) } else { String::new() };
            let text = [&*entry.reason, &entry.message].into_iter().filter(|part| !part.is_empty());
            let text = text.collect::<Vec<_>>().join(": ") + &times;
            let cells = vec![
                format!("{}, {} ago", clock_time(entry.time, *time), age(entry.time, *time)),
                entry.label.clone(),
                text,
            ];
            (entry.warning.then_some(Mark::Warning), cells)
        };
        let (earlier, latest) = timeline.split_at(timeline.len().saturating_sub(LATEST_ENTRIES));
        page.heading("Timeline");
        if !earlier.is_empty() {
            page.aside(2, &format!("-o json shows {} more, which came earlier.", earlier.len()));
        }
        page.table(2, &[], &latest.iter().map(row).collect::<Vec<_>>());
    }
    page.notes(notes);
}

/// The time in UTC, with its date unless that is today's.
fn clock_time(time: Timestamp, now: Timestamp) -> String {
    let (text, now) = (format!("{time:.0}"), format!("{now:.0}"));
    let today = now.split_inclusive('T').next().unwrap_or_default();
    text.strip_prefix(today).unwrap_or(&text).into()
}
