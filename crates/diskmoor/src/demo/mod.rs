//! `diskmoor demo`: seven scenes on a temporary sandbox, each checked against what the emulated cloud really has.

mod moves;
mod observer;
mod scenes;
mod screen;
mod stage;

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use diskmoor_emulator::{Latencies, Profile};
use diskmoor_sandbox::{Binaries, CloudKind, Sandbox, interrupted};

use self::{screen::Screen, stage::Demo};

/// How long the emulated cloud takes: long enough that a state written too early would be caught, and short enough to
/// watch.
const CLOUD_TIME: Duration = Duration::from_secs(1);

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Which cloud to emulate: azure, or cinder for OpenStack
    #[arg(long, default_value = "azure")]
    cloud: CloudKind,
    /// Detach each scene's disk behind the controller's back, to show that the checks can fail
    #[arg(long)]
    tamper: bool,
}

pub async fn run(args: Args) -> Result<()> {
    let interrupted = interrupted()?;
    // Leaving `play` in any way drops the sandbox, which ends its processes and removes its folder.
    tokio::select! {
        result = play(args) => result,
        () = interrupted => Err(anyhow!("interrupted; the demo's sandbox was removed")),
    }
}

async fn play(args: Args) -> Result<()> {
    let screen = Screen::new();
    let cloud = args.cloud.title();
    screen.heading(&format!("Setting up: real Kubernetes, a real controller, simulated nodes and an emulated {cloud}"));
    let progress = |line: &str| screen.aside(line);
    let binaries = Binaries::find(progress).await?;
    let profile = Profile::Custom(Latencies::all(CLOUD_TIME));
    let sandbox = Sandbox::start_temporary(&binaries, args.cloud, profile, &progress).await?;
    progress("Starting the controller");
    let mut stage = Demo::new(&sandbox, &screen, args.tamper).await?;

    scenes::attach_from_a_record(&mut stage).await?;
    scenes::attach_for_a_pod(&mut stage).await?;
    scenes::clear_a_dangling_attachment(&mut stage).await?;
    scenes::promote_a_replica(&mut stage).await?;
    scenes::recover_from_a_crash(&mut stage).await?;
    let database = moves::drain_a_node(&mut stage).await?;
    moves::fail_a_node_over(&mut stage, &database).await?;
    scenes::compare_everything(&mut stage);

    let (checks, failures) = stage.score();
    ensure!(failures == 0, "{failures} of the demo's {checks} checks failed");
    screen.heading(&format!("All {checks} checks passed. For a sandbox that stays, run `diskmoor sandbox up`."));
    Ok(())
}
