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
mod short;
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
use futures::future::join_all;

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
    /// Run each benchmark on diskmoor, and then on the attacher that this program starts
    #[arg(long, value_name = "PROGRAM")]
    external: Option<PathBuf>,
    /// Where results.json and the charts are kept up to date
    #[arg(long, value_name = "DIR", default_value = "target/benchmarks")]
    out: PathBuf,
    /// How many thousands of attachments `scale` grows to [default: 30], and `adoption` at most starts on and `protection`
    /// reads [default: 10]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u8).range(2..=100))]
    thousands: Option<u8>,
    /// Run a tiny form of each benchmark, false-failovers too, to see that it works. No figure is kept
    #[arg(long, conflicts_with_all = ["external", "out", "thousands", "minutes"])]
    short: bool,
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
        let thousands = |default| args.thousands.map_or(default, usize::from);
        match self {
            Self::Burst => burst::run(program).await,
            Self::Cold => cold::run(program).await,
            Self::Takeover => takeover::run(program).await,
            Self::Evacuation => evacuation::run(program).await,
            Self::Profiles => {
                let bursts = burst::run_profiles(program).await;
                bursts.into_iter().chain(evacuation::run_profiles(program).await).collect()
            }
            Self::Scale => scale::run(program, short::pick(thousands(30), 2)).await,
            Self::Adoption => adoption::run(program, thousands(10)).await,
            Self::Protection => protection::run(program, short::pick(thousands(10) * 1000, 20)).await,
            Self::Move => moves::run().await,
            Self::Attach => attach::run().await,
            Self::Failover => failover::run().await,
            Self::Steering => steering::run().await,
            Self::Memory => memory::run().await,
            Self::FalseFailovers => false_failovers::run(Duration::from_secs(short::pick(60 * args.minutes, 1))).await,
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
    let external = args.external.as_ref().map(|path| root.join(path));
    if let Some(path) = &external {
        let runs = path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0);
        ensure!(
            runs,
            "{} is not an executable file; --external takes a script that starts one replica",
            path.display()
        );
    }
    let programs = Vec::from_iter([Program::Diskmoor].into_iter().chain(external.map(Program::External)));
    let suits = |benchmark: &Benchmark| programs.iter().all(|program| benchmark.suits(program));
    if let Some(unfit) = args.benchmarks.iter().find(|benchmark| !suits(benchmark)) {
        bail!("`{}` measures diskmoor alone; leave it out, or drop --external", unfit.name());
    }
    let mut chosen = Benchmark::value_variants().to_vec();
    let is_default = |it: &Benchmark| args.benchmarks.is_empty() && (args.short || *it != Benchmark::FalseFailovers);
    chosen.retain(|it| suits(it) && (args.benchmarks.contains(it) || is_default(it)));
    if args.short {
        return try_out(&chosen, &Program::Diskmoor, args).await;
    }

    let out = root.join(&args.out);
    let mut results = Results::open(out.clone())?;
    for benchmark in &chosen {
        for program in &programs {
            let (name, start) = (benchmark.name(), Instant::now());
            eprintln!("{name}: running on {}", program.name());
            let rows = benchmark.run(program, args).await;
            eprintln!("{name}: took {:.0?}", start.elapsed());
            results.add(Run::new(name, program, rows))?;
        }
    }
    for attacher in programs.iter().map(Program::name) {
        println!("\n{attacher}:\n");
        row::print(chosen.iter().flat_map(|benchmark| results.rows(&benchmark.name(), &attacher)));
    }
    println!("\nThe JSON and the charts are in {}.", out.display());
    Ok(())
}

/// Runs the short forms, together since they mostly wait.
async fn try_out(chosen: &[Benchmark], program: &Program, args: &Args) -> Result<()> {
    short::turn_on();
    let start = Instant::now();
    let run = async |benchmark: Benchmark| {
        let rows = Box::pin(benchmark.run(program, args)).await;
        eprintln!("{}: ended after {:.0?}", benchmark.name(), start.elapsed());
        Run::new(benchmark.name(), program, rows)
    };
    // `memory` restarts the API server that it shares with others.
    let (last, together): (Vec<_>, Vec<_>) = chosen.iter().partition(|it| **it == Benchmark::Memory);
    let (shared, apart): (Vec<_>, Vec<_>) = together.into_iter().partition(|it: &Benchmark| *it >= Benchmark::Move);
    let on_shared_plane = async {
        let mut runs = join_all(shared.into_iter().map(&run)).await;
        runs.extend(join_all(last.into_iter().map(&run)).await);
        runs
    };
    let (shared, apart) = tokio::join!(on_shared_plane, join_all(apart.into_iter().map(&run)));

    let out = tempfile::tempdir()?;
    let mut results = Results::open(out.path().into())?;
    for run in apart.into_iter().chain(shared) {
        if let Some(row) = run.rows.iter().find(|row| row.value.is_none()) {
            bail!("`{}` did not finish this work: {}", run.benchmark, row.work);
        }
        results.add(run)?;
    }
    println!("The short forms of {} benchmarks ran.", chosen.len());
    Ok(())
}
