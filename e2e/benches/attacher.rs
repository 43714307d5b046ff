//! The attacher that is measured, seen from outside: a group of processes, with their memory and CPU time.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use diskmoor_sandbox::{Process, Signal};
use rustix::process::{Pid, kill_process_group};

use crate::short;

/// Linux counts CPU time in these for every program, whatever the kernel's own tick.
const TICK: Duration = Duration::from_millis(10);

pub enum Program {
    /// The built controller, with its default flags.
    Diskmoor,
    External(PathBuf),
}

impl Program {
    pub fn name(&self) -> String {
        match self {
            Self::Diskmoor if cfg!(debug_assertions) => "diskmoor, unoptimised".into(),
            Self::Diskmoor => "diskmoor".into(),
            Self::External(path) => path.file_name().unwrap_or_default().to_string_lossy().into(),
        }
    }
}

/// One replica of the attacher under test. All of its processes are killed on drop.
pub struct Attacher(Process);

impl Attacher {
    /// Starts the attacher. It inherits only `PATH`: an `AZURE_*` or proxy variable of the user's could lead it to a
    /// real cloud.
    pub fn start(program: &Program, dir: &Path, env: Vec<(&str, PathBuf)>) -> Self {
        let mut command = match program {
            Program::Diskmoor => Command::new(env!("CARGO_BIN_EXE_diskmoor")),
            Program::External(path) => Command::new(path),
        };
        command.args(matches!(program, Program::Diskmoor).then_some("controller"));
        command.args(short::is_on().then(|| format!("--fence-after={}s", short::FENCE_AFTER.as_secs())));
        command.current_dir(dir).env_clear().envs(env).envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        Self(Process::spawn("the attacher", command, &dir.join("attacher.log")).unwrap())
    }

    pub fn signal(&self, signal: Signal) {
        self.check();
        kill_process_group(self.group(), signal).unwrap();
    }

    pub async fn ended(&self) {
        let ended = tokio::time::timeout(crate::feed::WAIT_TIMEOUT, self.0.wait()).await;
        ended.expect("the attacher did not end on a signal").unwrap();
    }

    pub fn check(&self) {
        self.0.check().unwrap();
    }

    /// The sum of its processes' peak resident sizes.
    pub fn peak_mib(&self) -> f64 {
        self.members().iter().filter_map(|(pid, _)| peak_mib(*pid)).sum()
    }

    pub fn cpu(&self) -> Duration {
        self.members().iter().map(|(_, cpu)| *cpu).sum()
    }

    /// Returns when it has used next to no CPU for two seconds, which is all that a standby shows of being ready.
    pub async fn settle(&self) {
        if short::is_on() {
            return;
        }
        for _ in 0..150 {
            let before = self.cpu();
            tokio::time::sleep(Duration::from_secs(2)).await;
            if self.cpu().saturating_sub(before) <= TICK * 10 {
                return;
            }
        }
        eprintln!("  the attacher is still busy after five minutes; going on");
    }

    fn group(&self) -> Pid {
        Pid::from_raw(self.0.id().cast_signed()).unwrap()
    }

    /// Each process, and the CPU time of it and of its children that have ended.
    fn members(&self) -> Vec<(u32, Duration)> {
        self.check();
        let member = |entry: fs::DirEntry| {
            let pid = entry.file_name().to_str()?.parse().ok()?;
            let stat = fs::read_to_string(entry.path().join("stat")).ok()?;
            let fields: Vec<&str> = stat.rsplit_once(") ")?.1.split(' ').collect();
            let ticks: u32 = fields.get(11..15)?.iter().filter_map(|field| field.parse::<u32>().ok()).sum();
            (fields[2].parse() == Ok(self.0.id())).then_some((pid, TICK * ticks))
        };
        fs::read_dir("/proc").unwrap().flatten().filter_map(member).collect()
    }
}

impl Drop for Attacher {
    fn drop(&mut self) {
        let _ = kill_process_group(self.group(), Signal::KILL);
    }
}

pub fn peak_mib(pid: u32) -> Option<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?.trim_end_matches("kB").trim();
    Some(kib.parse::<f64>().ok()? / 1024.0)
}
