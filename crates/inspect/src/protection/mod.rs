//! `diskmoor protection`: what each pod with disks survives, by the rules that the controller follows.
//!
//! [`snapshot`] reads the cluster, [`assess`] plays the loss of each node and each zone through, and `screen` prints the result.

pub(crate) mod assess;
mod estimate;
mod screen;
pub(crate) mod snapshot;

use std::{collections::BTreeSet, process::ExitCode};

use anyhow::ensure;
use serde::Serialize;

use self::{
    assess::PodReport,
    snapshot::{Controller, Snapshot},
};
use crate::{
    connection::Connection,
    page::{Output, clean},
    scope::Scope,
    target::Target,
};

#[derive(clap::Args)]
pub struct Args {
    /// Exit with 1 if a pod with a disk would not survive the loss of its node, or has no node yet
    #[arg(long)]
    check: bool,
    /// Answer for the cluster as it would be without this node or zone. The pods there are judged by its loss
    #[arg(long, value_name = "node/NAME|zone/NAME", value_parser = place)]
    without: Option<Place>,
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Clone)]
enum Place {
    Node(String),
    Zone(String),
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    driver: String,
    controller: Controller,
    /// The nodes that `--without` names.
    without: Vec<String>,
    pods: Vec<PodReport>,
    /// The pods that would have a disk of the driver and are on no node yet, as `namespace/name`.
    unscheduled: Vec<String>,
    notes: Vec<String>,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let cluster = args.connection.open().await?;
    args.scope.require_namespace(&cluster).await?;
    let mut snapshot = Snapshot::read(&cluster, &args.target).await?;
    let mut notes = std::mem::take(&mut snapshot.mistakes);
    let without = args.without.as_ref().map(|place| nodes_of(&snapshot, place)).transpose()?.unwrap_or_default();
    let mut pods = assess::assess(&snapshot, &without);
    pods.retain(|pod| args.scope.namespace().is_none_or(|namespace| pod.namespace == namespace));
    notes.extend(assess::shared_destinations(&pods).into_iter().chain(cluster.take_notes()));

    let mut unscheduled = snapshot.unscheduled.clone();
    unscheduled.retain(|pod| args.scope.namespace().is_none_or(|namespace| pod.split('/').next() == Some(namespace)));

    let fails = args.check && !(unscheduled.is_empty() && pods.iter().all(|pod| pod.node_loss.survives));
    let without = without.into_iter().map(Into::into).collect();
    let report =
        Report { driver: snapshot.driver.clone(), controller: snapshot.controller, without, pods, unscheduled, notes };
    args.output.print(&report, screen::draw)?;
    Ok(if fails { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn place(text: &str) -> Result<Place, &'static str> {
    match text
        .split_once('/')
        .filter(|(_, name)| !name.is_empty())
        .map(|(kind, name)| (kind.to_lowercase(), name.into()))
    {
        Some((kind, name)) if ["node", "nodes", "no"].contains(&kind.as_str()) => Ok(Place::Node(name)),
        Some((kind, name)) if ["zone", "zones"].contains(&kind.as_str()) => Ok(Place::Zone(name)),
        _ => Err("write it like node/node-a or zone/westeurope-1"),
    }
}

fn nodes_of<'a>(snapshot: &'a Snapshot, place: &Place) -> anyhow::Result<BTreeSet<&'a str>> {
    let is_there = |name: &str, zone: &str| match place {
        Place::Node(wanted) => name.eq_ignore_ascii_case(wanted),
        Place::Zone(wanted) => zone.eq_ignore_ascii_case(wanted),
    };
    let nodes = snapshot.nodes.iter().filter(|(name, info)| is_there(name, &info.zone));
    let nodes = BTreeSet::from_iter(nodes.map(|(name, _)| name.as_str()));
    let zones =
        BTreeSet::from_iter(snapshot.nodes.values().map(|info| info.zone.as_str()).filter(|zone| !zone.is_empty()));
    let refusal = match place {
        Place::Node(name) => format!("the cluster has no Node {name}; `kubectl get nodes` lists them"),
        Place::Zone(name) if zones.is_empty() => format!("no node is in zone {name}, or in any other"),
        Place::Zone(name) => format!("no node is in zone {name}; use one of {}", Vec::from_iter(zones).join(", ")),
    };
    ensure!(!nodes.is_empty(), clean(&refusal));
    Ok(nodes)
}
