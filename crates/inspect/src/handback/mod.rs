//! `diskmoor handback`: leaves the cluster so that the upstream driver can resume, and touches no Primary.
//!
//! A [`cluster_state`] gives a [`plan`], and [`progress`] takes the controller through the stages until that is empty. The
//! command keeps no state but the stage on the Lease, so it can be killed at any point and run again.

mod cluster_state;
mod plan;
mod progress;
#[cfg(test)]
mod tests;
mod write;

use std::{process::ExitCode, time::Duration};

use anyhow::{Context, bail, ensure};
use diskmoor_core::objects::HandbackStage;

use self::{
    plan::{Action, Plan, Step},
    progress::{End, Handback},
};
use crate::{
    connection::Connection,
    leaders,
    page::{Mark, Output, Page, clean, count, program, shell},
    rights::{self, GROUP, Principal, Right},
    target::Target,
};

/// How many entries of a list the text shows. The JSON has them all.
const SHOWN: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    /// Print the plan and write nothing
    #[arg(long)]
    dry_run: bool,
    /// Call a handback off, or take the volumes over again after one
    #[arg(long)]
    undo: bool,
    /// How long to wait for the controller
    #[arg(long, value_name = "DURATION", default_value = "15m", value_parser = humantime::parse_duration)]
    timeout: Duration,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let cluster = args.connection.open().await?;
    let leaders =
        leaders::find(&cluster).await?.context("you may not list Leases; a handback needs an administrator")?;
    let driver = args.target.choose(&leaders, &[])?;
    let own = Vec::from_iter(leaders.iter().filter(|leader| leader.serves(&driver)));
    let unreleased = own.iter().filter(|leader| leader.handback != Some(HandbackStage::Released));
    let namespaces = Vec::from_iter(unreleased.clone().map(|leader| leader.namespace.as_str()));
    ensure!(
        namespaces.len() < 2,
        "driver {driver} has a Lease of diskmoor's in each of the namespaces {}, and a handback stops the controllers \
         of only one; stop the others and delete their Lease {}",
        namespaces.join(", "),
        diskmoor_core::names::own_lease(&driver)
    );
    // Without the report, the records would be looked for in a namespace that is only a guess.
    let chosen = unreleased.chain(&own).next();
    let Some((leader, report)) = chosen.and_then(|leader| Some((leader, leader.report.as_ref()?))) else {
        bail!(
            "no controller of driver {driver} has left a Lease; start one, with leader election, or see --driver-name"
        );
    };
    let progress = Handback { cluster: &cluster, driver: &driver, records: &report.namespace, leader };
    // The notes so far are about Leases, and each later one is taken for an object that could not be read.
    cluster.take_notes();

    let stage = HandbackStage::of(&progress.lease().await?);
    if !args.undo
        && stage != Some(HandbackStage::Released)
        && let Some(object) = progress.cluster_state().await?.direct_driver
    {
        return leave_direct_mode(&progress, &args, Plan::leaving_direct_mode(&driver, object)).await;
    }
    let plan = match (args.undo, stage) {
        (true, Some(HandbackStage::Released)) => Plan::taking_over(&progress.cluster_state().await?),
        (true, _) | (false, Some(HandbackStage::Released)) => Plan::empty(&driver),
        (false, _) => progress.plan().await?,
    };
    args.output.print(&plan, draw)?;
    if plan.is_refused() && (args.dry_run || stage.is_none()) {
        eprintln!("Refused. Nothing was changed.");
        return Ok(ExitCode::FAILURE);
    }
    if args.dry_run {
        eprintln!("Nothing was changed, since this is a dry run.");
        return Ok(ExitCode::SUCCESS);
    }
    if args.undo {
        progress.undo(&plan, stage).await?;
        eprintln!(
            "diskmoor's controller leads again once no other driver holds a Lease. See `{} doctor`.",
            shell(program())
        );
        return Ok(ExitCode::SUCCESS);
    }
    require_rights(&progress, &plan).await?;
    let obstacles = match progress.hand_back(args.timeout).await {
        Ok(End::Released) => {
            eprintln!("Handed back. Uninstall diskmoor and start the upstream driver: until then no disk moves.");
            return Ok(ExitCode::SUCCESS);
        }
        Ok(End::Stopped(obstacles)) => obstacles,
        Err(error) => return Err(error.context("not handed back; run this again, to go on or with --undo")),
    };
    eprintln!("Not handed back:");
    obstacles.iter().take(SHOWN).for_each(|obstacle| eprintln!("  {}", clean(obstacle)));
    eprintln!("Volumes get no replicas until `{} handback` is run again, to go on or with --undo.", shell(program()));
    Ok(ExitCode::FAILURE)
}

/// Kubernetes then takes minutes to make the VolumeAttachments, and the volumes keep their replicas meanwhile.
async fn leave_direct_mode(progress: &Handback<'_>, args: &Args, plan: Plan) -> anyhow::Result<ExitCode> {
    args.output.print(&plan, draw)?;
    if args.dry_run {
        eprintln!("Nothing was changed, since this is a dry run. The other steps show once this one is done.");
        return Ok(ExitCode::SUCCESS);
    }
    require_rights(progress, &plan).await?;
    write::carry_out(progress.cluster, progress.records, &plan).await?;
    eprintln!(
        "Direct attach is off. Not handed back yet: run `{} handback` again, which says what is left to do.",
        shell(program())
    );
    Ok(ExitCode::FAILURE)
}

/// Asked first, since finding out later would have cost the replicas for nothing.
async fn require_rights(progress: &Handback<'_>, plan: &Plan) -> anyhow::Result<()> {
    let kinds = "azvolumeattachments azvolumeattachments/status azvolumes azvolumes/status azdrivernodes";
    let mut needed = Right::each(Some(progress.records), GROUP, kinds, "patch");
    needed.extend(
        Right::each(Some(&progress.leader.namespace), "coordination.k8s.io", "leases", "update patch")
            .into_iter()
            .map(|right| right.on(&progress.leader.lease)),
    );
    if plan.with(Action::Untaint).next().is_some() {
        needed.extend(Right::each(None, "", "nodes", "patch"));
    }
    if plan.with(Action::RequireAttach).next().is_some() {
        needed.extend(Right::each(None, "storage.k8s.io", "csidrivers", "create delete"));
    }
    match rights::lacking(progress.cluster, Principal::Caller, needed).await?.first() {
        Some(right) => bail!("you may not {}; a handback needs an administrator", clean(&right.to_string())),
        None => Ok(()),
    }
}

fn draw(plan: &Plan, page: &mut Page) {
    let sections = [
        (Action::Refuse, Mark::Bad, "In the way"),
        (Action::RequireAttach, Mark::Neutral, "Make again with attachRequired: true"),
        (Action::Wait, Mark::Busy, "Wait for"),
        (Action::Detach, Mark::Neutral, "Detach"),
        (Action::Untaint, Mark::Neutral, "Take diskmoor's taint off"),
        (Action::Release, Mark::Neutral, "Remove diskmoor's finalizer from"),
        (Action::Keep, Mark::Warning, "Leave as it is"),
        (Action::Delete, Mark::Neutral, "Delete"),
    ];
    if plan.steps.is_empty() {
        page.paragraph(0, &format!("No object of driver {} needs a change.", plan.driver));
    }
    for (action, mark, title) in sections {
        let steps: Vec<&Step> = plan.with(action).collect();
        if steps.is_empty() {
            continue;
        }
        page.heading(title);
        steps.iter().take(SHOWN).for_each(|step| page.marked(2, mark, &step.to_string()));
        if steps.len() > SHOWN {
            page.aside(4, &format!("And {}, which -o json lists.", count(steps.len() - SHOWN, "other")));
        }
    }
    page.notes(&plan.notes);
    page.blank();
}
