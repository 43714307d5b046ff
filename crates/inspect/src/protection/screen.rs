//! Lays the report out: one row for each pod, and then each cause with its next step.

use std::collections::BTreeMap;

use super::{
    Report,
    assess::{Finding, Loss, PodReport, Verdict},
    snapshot::Controller,
};
use crate::page::{Mark, Page, Row, count};

/// How many causes of one reason are spelt out.
const SHOWN_CAUSES: usize = 5;

pub(super) fn draw(report: &Report, page: &mut Page) {
    let Report { driver, pods, .. } = report;
    let is_trial = report.controller == Controller::NotInstalled;
    // Where diskmoor is not installed nothing survives, so the table shows what would.
    let shown = |pod| losses(pod, is_trial);
    let survivors = |pick: &dyn Fn(&PodReport) -> bool| pods.iter().filter(|pod| pick(pod)).count();
    let of_node = survivors(&|pod| losses(pod, is_trial).0.survives);
    let of_zone = survivors(&|pod| losses(pod, is_trial).1.is_some_and(|loss| loss.survives));
    // Pods that are in no zone, or whose zone is left out, have no answer to count.
    let has_zones = pods.iter().any(|pod| losses(pod, is_trial).1.is_some());
    let of_zone = |joint: &str| if has_zones { format!("{joint} {of_zone} that of their zone") } else { String::new() };
    if !report.without.is_empty() {
        draw_departure(report, page);
    }
    page.heading(&match is_trial {
        true => format!(
            "{} with disks of {driver}, which diskmoor does not serve. With it, and with failover on, {of_node} would survive \
             the loss of their node{}",
            count(pods.len(), "pod"),
            of_zone(" and")
        ),
        false => format!(
            "{} with disks of {driver}: {of_node} would survive the loss of their node{}",
            count(pods.len(), "pod"),
            of_zone(",")
        ),
    });
    let mut sorted = Vec::from_iter(pods);
    sorted.sort_by_key(|pod| pod.verdict);
    let header = ["NAMESPACE", "POD", "NODE", "NODE LOSS", "ZONE LOSS", "FENCE", "TIME", "SLOTS", "BILLED"];
    if !pods.is_empty() {
        page.table(2, &header, &Vec::from_iter(sorted.iter().map(|pod| row(pod, is_trial))));
    }

    if let Some(first) = report.unscheduled.first() {
        let pods = count(report.unscheduled.len(), "pod");
        let text =
            format!("This leaves out {pods} with no node yet, such as {first}. Wait, or see `diskmoor explain`.");
        page.marked(2, Mark::Busy, &text);
    }

    let of_nodes = sorted.iter().filter_map(|pod| Some((*pod, shown(pod).0.finding.as_ref()?)));
    draw_causes(page, "If their node is lost", of_nodes);
    // A pod that does not survive its node has had its cause.
    let of_zones = sorted.iter().filter(|pod| shown(pod).0.survives);
    let of_zones =
        of_zones.filter_map(|pod| Some((*pod, shown(pod).1.filter(|loss| !loss.survives)?.finding.as_ref()?)));
    draw_causes(page, "If their zone is lost", of_zones);
    page.notes(&report.notes);
}

fn losses(pod: &PodReport, is_trial: bool) -> (&Loss, Option<&Loss>) {
    match pod.with_failover.as_ref().filter(|_| is_trial) {
        Some(possible) => (&possible.node_loss, possible.zone_loss.as_ref()),
        None => (&pod.node_loss, pod.zone_loss.as_ref()),
    }
}

fn draw_departure(report: &Report, page: &mut Page) {
    let there = Vec::from_iter(report.pods.iter().filter(|pod| report.without.contains(&pod.node)));
    let movable = there.iter().filter(|pod| losses(pod, true).0.to_node.is_some()).count();
    page.heading(&format!("Without {}", report.without.join(", ")));
    if there.is_empty() {
        return page.marked(2, Mark::Good, "No pod there has a disk.");
    }
    let mark = if movable == there.len() { Mark::Good } else { Mark::Bad };
    page.marked(
        2,
        mark,
        &format!("A drain would find another node for {movable} of the {} there.", count(there.len(), "pod")),
    );
}

fn row(pod: &PodReport, is_trial: bool) -> Row {
    let (of_node, of_zone) = losses(pod, is_trial);
    let mark = match pod.verdict {
        _ if is_trial => Mark::Neutral,
        Verdict::Protected => Mark::Good,
        Verdict::Degraded => Mark::Warning,
        Verdict::Unprotected => Mark::Bad,
    };
    let cell = |loss: &Loss| match (&loss.finding, loss.to_node.as_deref().filter(|_| loss.warm)) {
        (Some(finding), _) if !loss.survives => finding.reason.to_owned(),
        (_, Some(node)) => format!("to {node}"),
        _ => "attaches anew".into(),
    };
    let if_it_survives = |text: Option<String>| text.filter(|_| of_node.survives).unwrap_or_else(|| "-".into());
    let cells = [
        pod.namespace.clone(),
        pod.name.clone(),
        pod.node.clone(),
        cell(of_node),
        of_zone.map_or_else(|| "-".into(), cell),
        if_it_survives(pod.fence.map(|fence| format!("{fence:?}"))),
        if_it_survives(pod.expected_seconds.map(|seconds| format!("{seconds}s"))),
        pod.cost.replica_slots.to_string(),
        pod.cost.billed_mounts.to_string(),
    ];
    (Some(mark), cells.into())
}

/// Pods with the same cause and the same step get one paragraph.
fn draw_causes<'a>(page: &mut Page, title: &str, findings: impl Iterator<Item = (&'a PodReport, &'a Finding)>) {
    let mut by_reason = BTreeMap::<&str, BTreeMap<(&str, &str), Vec<&PodReport>>>::new();
    for (pod, finding) in findings {
        by_reason.entry(finding.reason).or_default().entry((&finding.cause, &finding.next)).or_default().push(pod);
    }
    if !by_reason.is_empty() {
        page.heading(title);
    }
    for (reason, causes) in by_reason {
        for ((cause, next), pods) in causes.iter().take(SHOWN_CAUSES) {
            let more = if pods.len() > 1 { format!(" and {} more", pods.len() - 1) } else { String::new() };
            page.paragraph(2, &format!("{}/{}{more}: {reason}: {cause}.", pods[0].namespace, pods[0].name));
            page.aside(4, &format!("Next: {next}."));
        }
        let left: usize = causes.values().skip(SHOWN_CAUSES).map(Vec::len).sum();
        if left > 0 {
            page.aside(2, &format!("{reason} also applies to {}. -o json has each.", count(left, "other pod")));
        }
    }
}
