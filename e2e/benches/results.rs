//! A folder of results: the latest run of each benchmark for each attacher, as JSON and as charts.

use std::{fs, io::ErrorKind, path::PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::{attacher::Program, chart, row::Row};

const FILE: &str = "results.json";

#[derive(Serialize, Deserialize)]
pub struct Run {
    pub benchmark: String,
    pub attacher: String,
    /// The attacher is not diskmoor.
    pub is_external: bool,
    machine: String,
    pub rows: Vec<Row>,
}

impl Run {
    pub fn new(benchmark: String, program: &Program, rows: Vec<Row>) -> Self {
        let is_external = matches!(program, Program::External(_));
        Self { benchmark, attacher: program.name(), is_external, machine: machine(), rows }
    }
}

pub struct Results {
    dir: PathBuf,
    runs: Vec<Run>,
}

impl Results {
    pub fn open(dir: PathBuf) -> Result<Self> {
        fs::create_dir_all(&dir).with_context(|| format!("cannot make {}; choose another --out", dir.display()))?;
        let file = dir.join(FILE);
        let unreadable = || format!("cannot read {}; remove it, or choose another --out", file.display());
        let runs = match fs::read(&file) {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            read => serde_json::from_slice(&read.with_context(unreadable)?).with_context(unreadable)?,
        };
        Ok(Self { dir, runs })
    }

    /// Writes at once, so that a later benchmark that goes wrong does not take this one with it.
    pub fn add(&mut self, run: Run) -> Result<()> {
        match self.runs.iter_mut().find(|old| (&old.benchmark, &old.attacher) == (&run.benchmark, &run.attacher)) {
            Some(old) => *old = run,
            None => self.runs.push(run),
        }
        let files = [
            (FILE, serde_json::to_string_pretty(&self.runs)? + "\n"),
            ("upstream.svg", chart::against_upstream(&self.runs)),
            ("targets.svg", chart::against_targets(&self.runs)),
        ];
        files.into_iter().try_for_each(|(name, text)| {
            let file = self.dir.join(name);
            fs::write(&file, text).with_context(|| format!("cannot write {}", file.display()))
        })
    }

    pub fn rows(&self, benchmark: &str, attacher: &str) -> impl Iterator<Item = &Row> + use<'_> {
        let run = self.runs.iter().find(|run| run.benchmark == benchmark && run.attacher == attacher);
        run.into_iter().flat_map(|run| &run.rows)
    }
}

fn machine() -> String {
    let info = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = info.lines().find_map(|line| Some(line.strip_prefix("model name")?.split_once(':')?.1.trim()));
    let cores = std::thread::available_parallelism().map_or(0, usize::from);
    format!("{cores} cores of {}", model.unwrap_or(std::env::consts::ARCH))
}
