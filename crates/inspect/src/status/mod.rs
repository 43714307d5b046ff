//! `diskmoor status`: the controllers, the disks, the nodes' slots and whatever is stuck, on one screen.

mod screen;
mod summary;

use std::time::{Duration, Instant};

use self::summary::Summary;
use crate::{
    cluster::{Cluster, Failure},
    connection::Connection,
    diagnosis::Diagnosis,
    facts::cluster_state,
    page::{self, Format, Output, Page},
    scope::Scope,
};

const REFRESH: Duration = Duration::from_secs(2);
/// How many times as long as its last read took a watch of a large cluster rests, since each read lists the disks'
/// objects anew.
const REST: u32 = 4;
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Args {
    /// Keep running, and show each change
    #[arg(short, long)]
    watch: bool,
    /// List every disk, node and problem, also if they do not fit on a screen
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let cluster = args.connection.open().await?;
    args.scope.require_namespace(&cluster).await?;
    let redraws = args.watch && args.output.output == Format::Text && page::is_capable_terminal();
    let mut shown: Option<Summary> = None;
    loop {
        let began = Instant::now();
        match look(&cluster, &args).await {
            Ok(summary) => {
                let is_news = redraws || shown.as_ref().is_none_or(|shown| summary.differs_from(shown));
                let lead = match (redraws, &shown, args.output.output) {
                    (true, ..) => CLEAR_SCREEN,
                    (_, Some(_), Format::Text) => "\n",
                    _ => "",
                };
                let draw = |summary: &Summary, page: &mut Page| screen::draw(summary, args.all, page);
                let is_read = !is_news || (page::print(lead)? && args.output.print(&summary, draw)?);
                if !is_read || !args.watch {
                    return Ok(());
                }
                shown = Some(summary);
            }
            Err(failure) if shown.is_none() => return Err(failure.into()),
            Err(failure) => eprintln!("error: {failure}. Trying again."),
        }
        tokio::time::sleep(REFRESH.max(began.elapsed() * REST).min(Duration::from_secs(60))).await;
    }
}

async fn look(cluster: &Cluster, args: &Args) -> Result<Summary, Failure> {
    let namespace = args.scope.namespace();
    let facts = cluster_state::read(cluster, namespace).await?;
    Ok(Summary::new(&Diagnosis { facts: &facts, flags: &args.connection.flags() }, namespace, cluster.take_notes()))
}
