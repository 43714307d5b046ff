//! Measures an attacher against diskmoor's targets. A missed target is reported; only a run that went wrong fails.

mod adoption;
mod attach;
mod attacher;
mod burst;
mod chart;
mod cluster;
mod cold;
mod evacuation;
mod failover;
mod false_failovers;
mod feed;
mod memory;
mod moves;
mod protection;
mod results;
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../tests/rig/mod.rs"]
mod rig;
mod row;
mod scale;
mod stage;
mod steering;
mod takeover;

use std::{
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::ExitCode,
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};
use clap::{Parser, ValueEnum};

use crate::{
    attacher::Program,
    results::{Results, Run},
    row::Row,
};

/// Paths are taken from the repository's root. docs/internals/benchmarks.md has the methods.
#[derive(Parser)]
#[command(bin_name = "cargo bench -p diskmoor --bench targets --")]
struct Args {
    /// What to run [default: all that the attacher can, but false-failovers]
    benchmarks: Vec<Benchmark>,
    /// Measure the attacher that this program starts, in place of diskmoor
    #[arg(long, value_name = "PROGRAM")]
    external: Option<PathBuf>,
    /// Where results.json and the charts are kept up to date
    #[arg(long, value_name = "DIR", default_value = "target/benchmarks")]
    out: PathBuf,
    /// How many thousands of attachments `scale` grows to, `adoption` at most starts on, and `protection` reads
    #[arg(long, value_name = "COUNT", default_value = "10", value_parser = clap::value_parser!(u8).range(2..=100))]
    thousands: u8,
    /// How long `false-failovers` runs
    #[arg(long, value_name = "COUNT", default_value = "60", value_parser = clap::value_parser!(u64).range(1..=1440))]
    minutes: u64,
    /// Cargo adds it.
    #[arg(long, hide = true)]
    bench: bool,
}

/// The benchmarks, in the order in which they run.
#[derive(Clone, Copy, PartialEq, PartialOrd, ValueEnum)]
enum Benchmark {
    Burst,
    Cold,
    Takeover,
    Evacuation,
    Profiles,
    Scale,
    // The rest use diskmoor's own objects.
    Adoption,
    Protection,
    // These share a control plane, and each leaves more behind than the last.
    Move,
    Attach,
    Failover,
    Steering,
    Memory,
    // It runs only if it is named.
    FalseFailovers,
}

impl Benchmark {
    fn name(self) -> String {
        self.to_possible_value().unwrap().get_name().into()
    }

    fn suits(self, program: &Program) -> bool {
        self < Self::Adoption || matches!(program, Program::Diskmoor)
    }

    async fn run(self, program: &Program, args: &Args) -> Vec<Row> {
        match self {
            Self::Burst => burst::run(program).await,
            Self::Cold => cold::run(program).await,
            Self::Takeover => takeover::run(program).await,
            Self::Evacuation => evacuation::run(program).await,
            Self::Profiles => {
                let bursts = burst::run_profiles(program).await;
                bursts.into_iter().chain(evacuation::run_profiles(program).await).collect()
            }
            Self::Scale => scale::run(program, args.thousands.into()).await,
            Self::Adoption => adoption::run(program, args.thousands.into()).await,
            Self::Protection => protection::run(program, args.thousands.into()).await,
            Self::Move => moves::run().await,
            Self::Attach => attach::run().await,
            Self::Failover => failover::run().await,
            Self::Steering => steering::run().await,
            Self::Memory => memory::run().await,
            Self::FalseFailovers => false_failovers::run(Duration::from_secs(60 * args.minutes)).await,
        }
    }
}

#[tokio::main]
async fn main() -> ExitCode {
    let args = Args::parse();
    // An attacher's further processes end only when it is dropped.
    let result = tokio::select! {
        result = Box::pin(measure(&args)) => result,
        _ = tokio::signal::ctrl_c() => return ExitCode::from(130),
    };
    result.inspect_err(|error| eprintln!("error: {error:#}")).map_or(ExitCode::from(2), |()| ExitCode::SUCCESS)
}

async fn measure(args: &Args) -> Result<()> {
    // Cargo runs a benchmark in its package's folder.
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap();
    let program = args.external.as_ref().map_or(Program::Diskmoor, |path| Program::External(root.join(path)));
    if let Program::External(path) = &program {
        let runs = path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0);
        ensure!(
            runs,
            "{} is not an executable file; --external takes a script that starts one replica",
            path.display()
        );
    }
    if let Some(unfit) = args.benchmarks.iter().find(|benchmark| !benchmark.suits(&program)) {
        bail!("`{}` measures diskmoor alone; leave it out, or drop --external", unfit.name());
    }
    let mut chosen = Benchmark::value_variants().to_vec();
    chosen.retain(|it| {
        it.suits(&program)
            && (args.benchmarks.contains(it) || (args.benchmarks.is_empty() && *it != Benchmark::FalseFailovers))
    });

    let (attacher, out) = (program.name(), root.join(&args.out));
    let mut results = Results::open(out.clone())?;
    for benchmark in &chosen {
        let (name, start) = (benchmark.name(), Instant::now());
        eprintln!("{name}: running");
        let rows = benchmark.run(&program, args).await;
        eprintln!("{name}: took {:.0?}", start.elapsed());
        results.add(Run { benchmark: name, attacher: attacher.clone(), machine: results::machine(), rows })?;
    }
    row::print(chosen.iter().flat_map(|benchmark| results.rows(&benchmark.name(), &attacher)));
    println!("\nThese are of {attacher}. The JSON and the charts are in {}.", out.display());
    Ok(())
}
