//! Runs the simulator over a range of seeds.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use clap::{Parser, builder::PossibleValuesParser};
use diskmoor_simulator::{SeedResults, action_names, run_favouring};

/// The allocator. With the C library's allocator, a quarter of a run goes on making and freeing JSON.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Runs the controller in virtual time against models that go wrong, and checks its promises after every step.
#[derive(Parser)]
struct Args {
    #[arg(long, value_name = "N", default_value_t = 0)]
    first_seed: u64,
    /// How many seeds to run
    #[arg(long, value_name = "K", default_value_t = 1000)]
    seeds: u64,
    /// Print the first seed's trace even if it breaks no promise
    #[arg(long)]
    trace: bool,
    /// Have this action happen far more often. A seed replays only with the same ones
    #[arg(long, value_name = "ACTION", value_parser = PossibleValuesParser::new(action_names()))]
    favour: Vec<String>,
}

fn main() -> ExitCode {
    let args = Args::parse();
    let favoured = Vec::from_iter(args.favour.iter().map(String::as_str));
    let run = |seed, traced| run_favouring(seed, traced, &favoured);
    let seed_results = SeedResults::of(args.first_seed, args.seeds, args.trace, run);
    // A reader that has gone, as under `| head`, does not change the verdict.
    let _ = writeln!(io::stdout(), "{seed_results}");
    if seed_results.passed() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
