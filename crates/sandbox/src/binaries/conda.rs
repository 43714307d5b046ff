//! Takes the programs from conda-forge, with whichever of micromamba, mamba and conda the machine has.

use std::{
    fs,
    path::Path,
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};

use super::NO_CONDA_VARIABLE;
use crate::{
    Progress,
    process::{Process, log_tail},
};

pub(super) struct Wanted {
    /// What the progress line calls the download.
    pub(super) title: String,
    pub(super) packages: Vec<String>,
    pub(super) programs: Vec<&'static str>,
}

/// Makes an environment under `work` and keeps only its programs, which need nothing else from it, in `bin`.
pub(super) async fn install(
    tool: &Path,
    wanted: Wanted,
    work: &Path,
    bin: &Path,
    progress: Progress<'_>,
) -> Result<()> {
    extract(tool, wanted, work, bin, progress).await.with_context(|| {
        format!("conda-forge did not work; set {NO_CONDA_VARIABLE}=1 to download the official releases instead")
    })
}

async fn extract(tool: &Path, wanted: Wanted, work: &Path, bin: &Path, progress: Progress<'_>) -> Result<()> {
    let name = tool.file_name().unwrap_or_default().to_string_lossy();
    progress(&format!("Installing {} from conda-forge with {name} (once only)", wanted.title));

    let (prefix, log) = (work.join("environment"), work.join("conda.log"));
    let conda = || {
        let mut command = Command::new(tool);
        // Keeps a gigabyte of unpacked packages out of the user's own package cache.
        command.env("CONDA_PKGS_DIRS", work.join("packages"));
        command
    };
    let mut command = conda();
    command.args(["create", "--yes", "--quiet", "-c", "conda-forge", "--override-channels", "--prefix"]).arg(&prefix);
    command.args(wanted.packages);

    let process = Process::spawn(&name, command, &log)?;
    let started = Instant::now();
    let status = loop {
        match tokio::time::timeout(Duration::from_secs(15), process.wait()).await {
            Ok(status) => break status?,
            Err(_) => progress(&format!("{name} is still at work ({} s)", started.elapsed().as_secs())),
        }
    };
    ensure!(status.success(), "{name} ended ({status}). {}", log_tail(&log));

    for program in wanted.programs {
        // Depending on its settings, the tool may have put a symbolic link there.
        fs::canonicalize(prefix.join("bin").join(program))
            .and_then(|file| fs::hard_link(file, bin.join(program)))
            .with_context(|| format!("{name} did not install {program}"))?;
    }

    // This takes the environment off the user's list of them. The files would go with `work` anyway.
    let mut command = conda();
    command.args(["env", "remove", "--yes", "--quiet", "--prefix"]).arg(&prefix);
    Process::spawn(&name, command, &log)?.wait().await?;
    Ok(())
}
