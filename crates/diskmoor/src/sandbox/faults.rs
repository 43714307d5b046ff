//! `sandbox fault` and `sandbox heal`: their arguments, and what the supervisor does with them.

use std::{collections::BTreeSet, str::FromStr};

use anyhow::{Result, bail, ensure};
use diskmoor_inspect::page;
use diskmoor_sandbox::{CloudFault, Home, NodeFault, Sandbox};
use serde::{Deserialize, Serialize};

use super::{Place, control};

#[derive(Debug, clap::Args)]
pub struct FaultArgs {
    /// What goes wrong
    fault: Option<Fault>,
    /// node/NAME or zone/NAME. A fault of the cloud needs none
    target: Option<Target>,
    #[command(flatten)]
    place: Place,
}

#[derive(Debug, clap::Args)]
pub struct HealArgs {
    /// node/NAME, zone/NAME or cloud [default: all of them]
    target: Option<Target>,
    #[command(flatten)]
    place: Place,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum, Serialize, Deserialize)]
pub enum Fault {
    /// The node sends no heartbeats. Its VM runs, and answers probes
    Silence,
    /// The node sends no heartbeats and answers no probes. Its VM runs
    CutOff,
    /// The node's VM is off
    Stop,
    /// The cloud answers every call with 429
    Throttle,
    /// The cloud answers every call with 403
    Refuse,
    /// The cloud accepts writes, and finishes none
    Hang,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Target {
    Node(String),
    Zone(String),
    Cloud,
}

impl FromStr for Target {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.split_once('/') {
            Some(("node", name)) => Ok(Self::Node(name.into())),
            Some(("zone", name)) => Ok(Self::Zone(name.into())),
            None if text == "cloud" => Ok(Self::Cloud),
            _ => Err("write node/NAME, zone/NAME or cloud"),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    List,
    Break(Fault, Option<Target>),
    Heal(Option<Target>),
}

pub async fn fault(FaultArgs { fault, target, place }: FaultArgs) -> Result<()> {
    send(place, fault.map_or(Request::List, |fault| Request::Break(fault, target))).await
}

pub async fn heal(HealArgs { target, place }: HealArgs) -> Result<()> {
    send(place, Request::Heal(target)).await
}

async fn send(place: Place, request: Request) -> Result<()> {
    page::print(&control::ask(&Home::new(place.dir)?, &request).await?)?;
    Ok(())
}

/// Carries the request out, and describes the faults that are then in force.
pub async fn handle(sandbox: &Sandbox, request: Request) -> Result<String> {
    let mut said = String::new();
    match request {
        Request::List => {}
        Request::Break(fault, target) => match fault {
            Fault::Silence => break_nodes(sandbox, NodeFault::Silence, target).await?,
            Fault::CutOff => break_nodes(sandbox, NodeFault::CutOff, target).await?,
            Fault::Stop => break_nodes(sandbox, NodeFault::Stop, target).await?,
            Fault::Throttle => break_cloud(sandbox, CloudFault::Throttle, target)?,
            Fault::Refuse => break_cloud(sandbox, CloudFault::Refuse, target)?,
            Fault::Hang => break_cloud(sandbox, CloudFault::Hang, target)?,
        },
        Request::Heal(target) => {
            let nodes =
                target.as_ref().map_or(Ok(sandbox.cloud().nodes().into()), |target| nodes_of(sandbox, target))?;
            let broken = sandbox.node_faults().await.into_iter().map(|(node, _)| node.to_string());
            let broken = broken.filter(|node| nodes.contains(&node.as_str()));
            said.extend(broken.map(|node| format!("node/{node} is healed.\n")));
            if matches!(target, None | Some(Target::Cloud)) {
                said.extend(sandbox.cloud_fault().map(|_| "The cloud is healed.\n"));
                sandbox.set_cloud_fault(None);
            }
            for node in nodes {
                sandbox.set_node_fault(node, None).await?;
            }
        }
    }
    Ok(said + &describe(sandbox).await)
}

async fn break_nodes(sandbox: &Sandbox, fault: NodeFault, target: Option<Target>) -> Result<()> {
    let Some(target @ (Target::Node(_) | Target::Zone(_))) = target else {
        bail!("this fault needs a node or a zone; name one of {}", targets(sandbox));
    };
    for node in nodes_of(sandbox, &target)? {
        sandbox.set_node_fault(node, Some(fault)).await?;
    }
    Ok(())
}

fn break_cloud(sandbox: &Sandbox, fault: CloudFault, target: Option<Target>) -> Result<()> {
    ensure!(matches!(target, None | Some(Target::Cloud)), "this fault hits the whole cloud; name no node or zone");
    sandbox.set_cloud_fault(Some(fault));
    Ok(())
}

fn nodes_of(sandbox: &Sandbox, target: &Target) -> Result<Vec<&'static str>> {
    let cloud = sandbox.cloud();
    let (kind, name, names) = match target {
        Target::Node(name) => ("node", name, cloud.nodes()),
        Target::Zone(name) => ("zone", name, cloud.zones()),
        Target::Cloud => return Ok(Vec::new()),
    };
    let found: Vec<_> =
        cloud.nodes().into_iter().zip(names).filter(|(_, it)| it == name).map(|(node, _)| node).collect();
    ensure!(!found.is_empty(), "the sandbox has no {kind} {name:?}; name one of {}", targets(sandbox));
    Ok(found)
}

fn targets(sandbox: &Sandbox) -> String {
    let nodes = sandbox.cloud().nodes().map(|node| format!("node/{node}"));
    let zones = BTreeSet::from(sandbox.cloud().zones()).into_iter().map(|zone| format!("zone/{zone}"));
    nodes.into_iter().chain(zones).collect::<Vec<_>>().join(", ")
}

async fn describe(sandbox: &Sandbox) -> String {
    let of_nodes = sandbox.node_faults().await.into_iter().map(|(node, fault)| match fault {
        NodeFault::Silence => {
            format!("node/{node} is silent: it sends no heartbeats, and its VM runs and answers probes.\n")
        }
        NodeFault::CutOff => {
            format!("node/{node} is cut off: it sends no heartbeats and answers no probes, and its VM runs.\n")
        }
        NodeFault::Stop => format!("node/{node} is stopped: its VM is off.\n"),
    });
    let of_cloud = sandbox.cloud_fault().map(|fault| match fault {
        CloudFault::Throttle => "The cloud throttles: it answers every call with 429.\n",
        CloudFault::Refuse => "The cloud refuses: it answers every call with 403.\n",
        CloudFault::Hang => "The cloud hangs: it accepts writes, and finishes none.\n",
    });
    let text: String = of_nodes.chain(of_cloud.map(String::from)).collect();
    if text.is_empty() { "No fault is in force.\n".into() } else { text }
}
