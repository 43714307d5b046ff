//! Lays a summary out. Its totals cover everything, and its tables the most pressing rows.

use diskmoor_core::objects::{AccessState, HandbackStage, Throttling};
use jiff::Timestamp;

use super::summary::{Controller, ControllerState, DiskRow, NodeRow, OtherDriver, Problem, State, Summary};
use crate::{
    finding::{Object, Verdict},
    page::{Mark, Page, Row, age, count},
};

const DISKS: usize = 8;
const NODES: usize = 5;
const PROBLEMS: usize = 50;
/// How many problems are shown with their cause. Each of the others has one line.
const PROBLEMS_IN_FULL: usize = 4;

pub fn draw(summary: &Summary, all: bool, page: &mut Page) {
    let (now, State { controllers, disks, other_drivers, nodes, problems, notes }) = (summary.time, &summary.state);
    let room = |rows| if all { usize::MAX } else { rows };
    let more = |page: &mut Page, total: usize, rows| {
        if total > room(rows) {
            page.aside(4, &format!("and {} more, which --all lists", total - rows));
        }
    };

    page.heading(&format!("Controllers at {now:.0}"));
    controllers.iter().for_each(|it| controller(it, now, page));
    if controllers.is_empty() {
        page.marked(2, Mark::Warning, "No diskmoor controller has left a Lease or a record that you may read.");
    }

    let sum = |part: fn(&DiskRow) -> usize| disks.iter().map(part).sum::<usize>();
    let replicas = count(sum(|disk| disk.replicas.len()), "replica");
    let (in_use, short) = (sum(|disk| disk.primaries.len().min(1)), sum(shortfall));
    let short = if short > 0 { format!(", {short} missing") } else { String::new() };
    page.heading(&match (disks.len(), other_drivers.iter().map(|other| other.disks).sum()) {
        (0, others @ 1usize..) => format!("Disks: {others}, all of other drivers"),
        (ours, _) => format!("Disks: {ours}, of which {in_use} with a Primary; {replicas}{short}"),
    });
    if !disks.is_empty() {
        let rows: Vec<_> = disks.iter().take(room(DISKS)).map(disk).collect();
        page.table(2, &["NAMESPACE", "VOLUME", "PRIMARY", "REPLICAS", "FAILOVER", "STATE"], &rows);
        more(page, disks.len(), DISKS);
    }
    for OtherDriver { driver, disks, attached } in other_drivers {
        let text = format!("{driver} has {}, {attached} attached. diskmoor does not serve it.", count(*disks, "disk"));
        page.marked(2, Mark::Neutral, &text);
    }

    if !nodes.is_empty() {
        let used: usize = nodes.iter().map(|node| node.slots_used).sum();
        let full = nodes.iter().filter(|node| node.free_slots() == Some(0)).count();
        page.heading(&format!("Nodes: {}, of which {full} full; {} in use", nodes.len(), count(used, "slot")));
        let columns = if nodes.iter().all(|node| node.driver == nodes[0].driver) { 5 } else { 6 };
        let rows: Vec<_> = nodes.iter().take(room(NODES)).map(|it| node(it, columns)).collect();
        page.table(2, &["NODE", "STATE", "SLOTS", "PRIMARIES", "REPLICAS", "DRIVER"][..columns], &rows);
        more(page, nodes.len(), NODES);
    }

    page.heading(&counts(&summary.state));
    for (index, it) in problems.iter().take(room(PROBLEMS)).enumerate() {
        problem(it, index < room(PROBLEMS_IN_FULL), now, page);
    }
    if problems.len() > room(PROBLEMS_IN_FULL) {
        page.aside(4, "--all gives the cause of each");
    }
    more(page, problems.len(), PROBLEMS);
    page.notes(notes);
}

fn controller(controller: &Controller, now: Timestamp, page: &mut Page) {
    let Controller { driver, state, leader, version, cloud, cloud_access, throttling, handback } = controller;
    let is_handed_back = *handback == Some(HandbackStage::Released);
    let (mark, mut text) = match (state, leader) {
        (ControllerState::Replaced, _) if is_handed_back => {
            (Mark::Neutral, "handed back, and served by another attacher".into())
        }
        _ if is_handed_back => (Mark::Bad, "handed back, and no other attacher has started".into()),
        (_, Some(leader)) if handback.is_some() => (Mark::Warning, format!("being handed back by {leader}")),
        (ControllerState::Running, Some(leader)) => (Mark::Good, format!("led by {leader}")),
        (ControllerState::Replaced, _) => (Mark::Neutral, "served by another attacher".into()),
        (ControllerState::Unknown, _) => (Mark::Neutral, "no Lease shows whether a controller runs".into()),
        _ => (Mark::Bad, "no controller is running".into()),
    };
    text.extend(version.iter().zip(cloud).map(|(version, cloud)| format!("; version {version} on {cloud}")));
    page.marked(2, mark, &format!("{driver}: {text}"));
    match cloud_access {
        Some(AccessState::Working) => page.marked(4, Mark::Good, "Cloud access works"),
        Some(AccessState::Failing) => page.marked(4, Mark::Bad, "Cloud access fails"),
        _ => {}
    }
    if let Some(Throttling { budgets, paused_until, waiting }) = throttling {
        let pause = paused_until.filter(|until| *until > now);
        let pause = pause.map(|until| format!("the cloud has asked for a pause of {} more", age(now, until)));
        let queue = (*waiting > 0).then(|| format!("{} waiting", count(*waiting as usize, "call")));
        let signs: Vec<_> = pause.into_iter().chain(queue).collect();
        let (mark, mut text) = match signs.is_empty() {
            true => (Mark::Good, "Not throttled".to_owned()),
            false => (Mark::Warning, format!("Throttled: {}", signs.join(", "))),
        };
        let budgets: Vec<_> = budgets.iter().map(|it| format!("{} {}%", it.name, it.percent_left)).collect();
        text.extend((!budgets.is_empty()).then(|| format!("; budget left: {}", budgets.join(", "))));
        page.marked(4, mark, &text);
    }
}

/// A disk that no pod uses keeps no replicas.
fn shortfall(disk: &DiskRow) -> usize {
    if disk.primaries.is_empty() { 0 } else { (disk.replicas_wanted as usize).saturating_sub(disk.replicas.len()) }
}

fn disk(disk: &DiskRow) -> Row {
    let list = |nodes: &[String]| if nodes.is_empty() { "-".into() } else { nodes.join(",") };
    let mut replicas = list(&disk.replicas);
    replicas.extend((shortfall(disk) > 0).then(|| format!(" ({} wanted)", disk.replicas_wanted)));
    let state = match (&disk.reason, disk.verdict) {
        (Some(reason), _) => reason,
        (_, Verdict::Unknown) => "Unknown",
        _ if disk.primaries.is_empty() => "Idle",
        _ => "Attached",
    };
    let namespace = disk.object.namespace.clone().unwrap_or("-".into());
    let (object, failover) = (disk.object.to_string(), disk.failover.clone());
    (Some(disk.verdict.mark()), vec![namespace, object, list(&disk.primaries), replicas, failover, state.into()])
}

fn node(node: &NodeRow, columns: usize) -> Row {
    let (mark, state) = match (node.fenced, node.ready) {
        (true, _) => (Mark::Warning, "Fenced"),
        (_, Some(false)) => (Mark::Bad, "NotReady"),
        (_, None) => (Mark::Warning, "Unknown"),
        _ if node.silent => (Mark::Bad, "Silent"),
        _ if node.free_slots() == Some(0) => (Mark::Warning, "Full"),
        _ => (Mark::Good, "Ready"),
    };
    let slots = node.slots.map_or(node.slots_used.to_string(), |slots| format!("{}/{slots}", node.slots_used));
    let (primaries, replicas) = (node.primaries.to_string(), node.replicas.to_string());
    let cells = [node.name.clone(), state.into(), slots, primaries, replicas, node.driver.clone()];
    (Some(mark), cells[..columns].to_vec())
}

fn counts(State { problems, other_drivers, notes, .. }: &State) -> String {
    if problems.is_empty() {
        let ours = if other_drivers.is_empty() { "" } else { " of diskmoor's" };
        let seen = if notes.is_empty() { "" } else { " that could be read" };
        return format!("Nothing{ours}{seen} is stuck");
    }
    let parts = [Verdict::Stuck, Verdict::Unknown, Verdict::Waiting, Verdict::Degraded].map(|verdict| {
        let number = problems.iter().filter(|problem| problem.finding.verdict == verdict).count();
        (number > 0).then(|| format!("{number} {}", format!("{verdict:?}").to_lowercase()))
    });
    format!("Problems: {}", parts.into_iter().flatten().collect::<Vec<_>>().join(", "))
}

fn problem(Problem { affects, finding, explain }: &Problem, in_full: bool, now: Timestamp, page: &mut Page) {
    let first = affects.first().unwrap_or(&finding.object);
    let mut subject = first.to_string();
    subject.extend(first.namespace.iter().map(|namespace| format!(" in {namespace}")));
    let others = affects.iter().skip(1).filter(|other: &&Object| other.kind == first.kind).count();
    subject.extend((others > 0).then(|| format!(" and {others} more")));
    page.marked(2, finding.verdict.mark(), &format!("{subject}: {}", finding.title(now)));
    if !in_full {
        return;
    }
    page.paragraph(4, &finding.message);
    let own_steps = finding.next.iter().flat_map(|step| &step.commands);
    explain.iter().chain(own_steps).take(1).for_each(|line| page.command(6, line));
}
